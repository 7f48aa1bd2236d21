"""Fleets, each measure beside psql doing the same work on the same PostgreSQL server."""

import subprocess
import sys
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cluster import Cluster, new_cluster
from processes import ENVIRONMENT, Site, Word, postgres_program, run, seconds_of
from report import Report

LITELLM = "litellm-proxy-extras==0.4.126.post2"
READER_SHARDS = 16
ORDERS = "CREATE TABLE orders (id bigint PRIMARY KEY, total numeric); INSERT INTO orders VALUES (1, 1);"
TENANT = f"{ORDERS} CREATE TABLE lines (id serial PRIMARY KEY, order_id bigint REFERENCES orders, note text);"


def psql(url: str, script: str) -> None:
    run(postgres_program("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", url, stdin=script)


def databases(server: str, name: str, count: int, schema: str = "") -> list[str]:
    urls = [f"{server.rpartition('/')[0]}/{name}{number}" for number in range(count)]
    for url in urls:
        psql(server, f"CREATE DATABASE {url.rpartition('/')[2]};")
        psql(url, schema)
    psql(server, "CHECKPOINT;")
    return urls


def join(cluster: Cluster, name: str, urls: list[str]) -> Callable[..., object]:
    """Makes a fleet, and returns its command line."""
    cluster.sql(f"CREATE DATABASE {name} WITH (fleet = true)")
    for number, url in enumerate(urls):
        cluster.cli("--db", name, "shard", "add", f"s{number}", "--url", url)
    return partial(cluster.cli, "--db", name)


def included(file: Path) -> str:
    """As one transaction, unless PostgreSQL would refuse that."""
    return f"\\i '{file}'\n" if "CONCURRENTLY" in file.read_text() else f"BEGIN;\n\\i '{file}'\nCOMMIT;\n"


def history(options: Namespace, report: Report) -> None:
    """LiteLLM's 278 migrations on three shards, against one psql session for each shard in turn."""
    with new_cluster("sqlite") as cluster:
        folder, server = cluster.site.folder, cluster.site.start_postgres("shards")
        run(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, LITELLM)
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
        migrations = folder / "litellm_proxy_extras/migrations"
        script = "".join(map(included, sorted(migrations.glob("*/migration.sql"))))
        for turn in range(options.runs):
            plain = databases(server, f"plain{turn}_", 3)
            report.add("psql, s", sum(seconds_of(partial(psql, url, script)) for url in plain))
            fleet = join(cluster, f"app{turn}", databases(server, f"fleet{turn}_", 3))
            report.add("migrate, s", seconds_of(partial(fleet, "migrate", migrations)))
        report.add_ratio("migrate over psql", "migrate, s", "psql, s")


def longest_read_ms(site: Site, urls: list[str], seconds: int, work: Callable[[], object]) -> float:
    """Runs `work` while a client reads each of these shards, for that long in all."""
    script, readers = site.folder / "read.sql", []
    script.write_text("SELECT total FROM orders;\n\\sleep 1 ms\n")
    for number, url in enumerate(urls):
        flags: list[Word] = ["-n", "-T", seconds, "-f", script, "-l", "--log-prefix", site.folder / f"reads{number}"]
        command = list(map(str, [postgres_program("pgbench"), *flags, url]))
        readers.append(subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL))
    time.sleep(0.5)
    began = time.time()
    work()
    if any(reader.poll() is not None for reader in readers) or any(reader.wait() for reader in readers):
        raise RuntimeError("a reader ended before the change did")
    logs = list(site.folder.glob("reads*"))
    reads = [line.split() for log in logs for line in log.read_text().splitlines()]
    for log in logs:
        log.unlink()
    return max(int(read[2]) for read in reads if int(read[4]) + int(read[5]) / 1e6 > began) / 1000


def two_phases(urls: list[str], statement: str) -> None:
    """The connections are open before the first lock is taken, as a careful script's would be."""
    command = [str(postgres_program("psql")), "-XqAt", "-v", "ON_ERROR_STOP=1"]
    pipe = subprocess.PIPE
    sessions = [subprocess.Popen([*command, url], env=ENVIRONMENT, stdin=pipe, stdout=pipe, text=True) for url in urls]
    for step in "", f"BEGIN; {statement}; PREPARE TRANSACTION '@';", "COMMIT PREPARED '@';":
        for number, session in enumerate(sessions):
            print(step.replace("@", f"plain{number}"), "SELECT 1;", file=session.stdin, flush=True)
        if not all(session.stdout and session.stdout.readline() for session in sessions):
            raise RuntimeError("psql has failed")
    for session in sessions:
        session.communicate()


def behind_a_transaction(url: str, change: Callable[[], object]) -> None:
    command = [str(postgres_program("psql")), "-Xq", url, "-c", "SELECT pg_sleep(5) FROM orders"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL):
        time.sleep(0.2)
        change()


def readers(options: Namespace, report: Report) -> None:
    """The longest read while ADD COLUMN runs on 16 shards, against a two-phase commit of it from 16 psql at once."""
    with new_cluster("sqlite") as cluster:
        server = cluster.site.start_postgres("shards", f"max_prepared_transactions={READER_SHARDS}")
        plain, shards = (databases(server, name, READER_SHARDS, ORDERS) for name in ("plain", "fleet"))
        fleet, measure = join(cluster, "app", shards), partial(longest_read_ms, cluster.site)
        for turn in range(options.runs):
            add = f"ALTER TABLE orders ADD c{turn} int"
            report.add("psql, ms", measure([plain[0], plain[-1]], 2, partial(two_phases, plain, add)))
            report.add("metasrv, ms", measure([shards[0], shards[-1]], 2, partial(fleet, "sql", add)))
            held = partial(behind_a_transaction, shards[-1], partial(fleet, "sql", f"ALTER TABLE orders DROP c{turn}"))
            report.add("behind a 5 s transaction, ms", measure([shards[0], shards[-1]], 10, held))
        report.add_ratio("metasrv over psql", "metasrv, ms", "psql, ms")


def tenants(options: Namespace, report: Report) -> None:
    """A rollout of a column and an index to 100 and 1,000 schemas, against one psql session."""
    for count in 100, 1000:
        with new_cluster("sqlite") as cluster:
            server, names = cluster.site.start_postgres("shards"), [f"tenant{number}" for number in range(count)]
            schemas = "".join(f"CREATE SCHEMA {name}; SET search_path = {name}; {TENANT}\n" for name in names)
            (plain,), (url,) = (databases(server, name, 1, schemas) for name in ("plain", "fleet"))
            fleet, processes = join(cluster, "app", []), [cluster.server, *cluster.nodes]
            before = sum(process.resident_kib() for process in processes)
            for name in names:
                fleet("shard", "add", name, "--url", url, "--schema", name)
            for turn in range(options.runs):
                change = f"ALTER TABLE orders ADD c{turn} int; CREATE INDEX ON orders (c{turn});"
                script = "".join(f"BEGIN; SET search_path = {name}; {change} COMMIT;\n" for name in names)
                report.add(f"{count}: psql, s", seconds_of(partial(psql, plain, script)))
                report.add(f"{count}: rollout, s", seconds_of(partial(fleet, "sql", "--rolling", change)))
            report.add_ratio(f"{count}: rollout over psql", f"{count}: rollout, s", f"{count}: psql, s")
            report.add(f"{count}: verify, s", seconds_of(partial(fleet, "verify")))
            report.add(f"{count}: memory grew by, MiB", (sum(it.resident_kib() for it in processes) - before) / 1024)
