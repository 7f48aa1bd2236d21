"""What grows with the tables, the datanodes and the queue."""

import signal
import time
from argparse import Namespace
from functools import partial

from cluster import Cluster, new_cluster
from processes import seconds_of
from report import Report

FEW_TABLES = 1_000
SMALL_FILES = 200
WINDOW_TABLES = 5_000
CHURN_ROUNDS, CHURN_TABLES = 15, 10_000
MANY_NODES = 200
QUEUES = 1_000, 10_000
SUBMITTERS = 500


def tables(options: Namespace, report: Report) -> None:
    """Rate, memory, idle cost and a small file, with many tables"""
    for store in options.stores:
        few, many = f"{store}, {FEW_TABLES:,} tables", f"{store}, {options.tables:,} tables"
        with new_cluster(store) as large:
            large.create_exactly(FEW_TABLES)
            measure_idle(large, few, options, report)
            base_kib = large.server.resident_kib()
            large.create_exactly(options.tables - FEW_TABLES)
            growth_kib = large.server.resident_kib() - base_kib
            report.add(f"{few}: server MiB", base_kib / 1024)
            report.add(f"{many}: server KiB a table", growth_kib / (options.tables - FEW_TABLES))
            measure_idle(large, many, options, report)
            # In turns, since a machine's speed drifts.
            for _ in range(options.runs):
                with new_cluster(store) as small:
                    small.create_exactly(FEW_TABLES)
                    report.add(f"{few}: ms for a small file", small_file_ms(small))
                    report.add(f"{few}: creates a second", small.create_exactly(WINDOW_TABLES))
                report.add(f"{many}: ms for a small file", small_file_ms(large))
                report.add(f"{many}: creates a second", large.create_exactly(WINDOW_TABLES))
            report.add_ratio(f"{many}: ratio of rates", f"{many}: creates a second", f"{few}: creates a second")
            report.add_ratio(
                f"{many}: ratio of small files", f"{many}: ms for a small file", f"{few}: ms for a small file"
            )


def small_file_ms(cluster: Cluster) -> float:
    def run() -> None:
        for _ in range(SMALL_FILES):
            name = f"small_{time.monotonic_ns()}"
            cluster.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, a text); CREATE INDEX ON {name} (a)")

    return seconds_of(run) / SMALL_FILES * 1e3


def measure_idle(cluster: Cluster, label: str, options: Namespace, report: Report) -> None:
    # Lets the store finish with the load that came before.
    time.sleep(2)
    cpu, received = cluster.cpu_seconds(), cluster.server.bytes_received()
    time.sleep(options.seconds)
    each = (cluster.server.bytes_received() - received) / options.seconds / len(cluster.nodes)
    report.add(f"{label}: idle, bytes a second from a datanode", each)
    for part, seconds in cluster.cpu_seconds().items():
        report.add(f"{label}: idle, % of a core, {part}", (seconds - cpu[part]) / options.seconds * 100)


def churn(_: Namespace, report: Report) -> None:
    """Server memory while tables are created and dropped, well past the point where history is full"""
    with new_cluster("sqlite") as cluster:
        for number in range(1, CHURN_ROUNDS + 1):
            cluster.sql("CREATE DATABASE churn")
            cluster.create_exactly(CHURN_TABLES, "--db", "churn")
            cluster.sql("DROP DATABASE churn CASCADE")
            if number % 3 == 0:
                label = f"server MiB after {number * CHURN_TABLES:,} creates and drops"
                report.add(label, cluster.server.resident_kib() / 1024)


def nodes(options: Namespace, report: Report) -> None:
    """Idle cost and rate with 200 datanodes, against 20"""
    for count in MANY_NODES // 10, MANY_NODES:
        with new_cluster("sqlite", nodes=count) as cluster:
            measure_idle(cluster, f"{count} datanodes", options, report)
            for _ in range(options.runs):
                before = cluster.server.cpu_seconds()
                report.add(f"{count} datanodes: creates a second", cluster.create_exactly(WINDOW_TABLES))
                each = (cluster.server.cpu_seconds() - before) / WINDOW_TABLES
                report.add(f"{count} datanodes: server CPU µs a create", each * 1e6)


def queue(options: Namespace, report: Report) -> None:
    """10,000 procedures queued on one lock, against 1,000"""
    for _ in range(options.runs):
        for length in QUEUES:
            with new_cluster("sqlite", nodes=1) as cluster:
                measure_queue(cluster, length, report)


def measure_queue(cluster: Cluster, length: int, report: Report) -> None:
    comment = "COMMENT ON TABLE warm_up IS '{}'".format

    def fill() -> None:
        for first in range(0, length, SUBMITTERS):
            for answer in [cluster.send(comment(first + number), wait=False) for number in range(SUBMITTERS)]:
                answer.result()

    def drain() -> None:
        cluster.nodes[0].handle.send_signal(signal.SIGCONT)
        cluster.sql(comment("last"))

    # An ALTER that waits for its frozen datanode holds the lock.
    cluster.nodes[0].handle.send_signal(signal.SIGSTOP)
    cluster.send("ALTER TABLE warm_up ADD COLUMN a text", wait=False).result()
    listing = partial(cluster.cli, "procedure", "list", "--state", "queued", "--limit", length)
    for verb, work in ("queue", fill), ("list", listing), ("run", drain):
        before, seconds = cluster.server.cpu_seconds(), seconds_of(work)
        report.add(f"{length:,} on one lock: µs to {verb} each", seconds / length * 1e6)
        report.add(
            f"{length:,} on one lock: server CPU µs to {verb} each",
            (cluster.server.cpu_seconds() - before) / length * 1e6,
        )
