"""How fast DDL is on a new cluster."""

import json
import os
import shlex
from argparse import Namespace
from functools import partial

from cluster import new_cluster
from processes import Site, postgres_program, run, seconds_of
from report import Report

LOADS = (64, "per_second", "creates a second, 64 clients"), (1, "p50_ms", "p50 ms, 1 client")
WIDE_REGIONS = 1024


def rate(options: Namespace, report: Report) -> None:
    """Creates a second and latency, on each store, in turns with the peers"""
    for _ in range(options.runs):
        for clients, field, label in LOADS:
            for store in options.stores:
                with new_cluster(store) as cluster:
                    before = cluster.cpu_seconds()
                    result = cluster.create_tables(clients, "--seconds", options.seconds)
                    report.add(f"{label}: {store}", result[field])
                    for part, seconds in cluster.cpu_seconds().items() if clients > 1 else ():
                        each = (seconds - before[part]) / result["operations"]
                        report.add(f"CPU µs a create, {store} store: {part}", each * 1e6)
            for peer in options.beside:
                output = run(*shlex.split(peer), "--clients", clients, "--seconds", options.seconds)
                report.add(f"{label}: {os.path.basename(peer)}", json.loads(output.splitlines()[-1])[field])
    for _, _, label in LOADS if {"postgres", "etcd"} <= set(options.stores) else ():
        report.add_ratio(f"{label}: postgres over etcd", f"{label}: postgres", f"{label}: etcd")


def shards(options: Namespace, report: Report) -> None:
    """The same on three PostgreSQL datanodes"""
    for _ in range(options.runs):
        with new_cluster("sqlite", engine="postgres") as cluster:
            for clients, field, label in reversed(LOADS):
                result = cluster.create_tables(clients, "--seconds", options.seconds)
                report.add(f"{label}: PostgreSQL datanodes", result[field])


def wide(options: Namespace, report: Report) -> None:
    """Creating and altering a table of 1,024 regions, against one of 3"""
    with new_cluster("sqlite") as cluster:

        def measure(name: str, statement: str) -> None:
            report.add(name, seconds_of(partial(cluster.sql, statement)) * 1e3)

        for number in range(options.runs):
            for regions in 3, WIDE_REGIONS:
                table, size = f"t{regions}_{number}", f"{regions:,} regions"
                partition = f"PARTITION BY HASH (id) PARTITIONS {regions}"
                measure(f"ms to create {size}", f"CREATE TABLE {table} (id bigint PRIMARY KEY, a text) {partition}")
                measure(f"ms to alter {size}", f"ALTER TABLE {table} ADD COLUMN b text")
                # Twenty for each region leave none empty, but for a chance in a million.
                cluster.cli("rows", "put", table, stdin="".join(f'{{"id":{id}}}\n' for id in range(20 * regions)))
                measure(f"ms to alter, with rows, {size}", f"ALTER TABLE {table} ADD COLUMN c text")
    for verb in "create", "alter", "alter, with rows,":
        wide, narrow = f"ms to {verb} {WIDE_REGIONS:,} regions", f"ms to {verb} 3 regions"
        report.add_ratio(f"ratio to {verb} {WIDE_REGIONS:,} regions against 3", wide, narrow)


def schema(options: Namespace, report: Report) -> None:
    """Applying Zabbix's schema file, against psql"""
    file = os.environ["METASRV_TEST_SCHEMA"]
    for _ in range(options.runs):
        with new_cluster("sqlite") as cluster:
            report.add("s for sql -f", seconds_of(partial(cluster.cli, "sql", "-f", file, "--skip-unsupported")))
        with Site() as site:
            psql = postgres_program("psql"), site.start_postgres("postgres"), "-Xq", "-v", "ON_ERROR_STOP=1", "-f", file
            os.sync()
            report.add("s for psql -f", seconds_of(partial(run, *psql)))
    report.add_ratio("ratio of sql -f to psql -f", "s for sql -f", "s for psql -f")
