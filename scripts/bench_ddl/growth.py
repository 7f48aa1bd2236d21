"""What grows with the tables, the datanodes and the queue."""

import signal
import time
from argparse import Namespace
from functools import partial

import grpc

from cluster import Cluster, Etcd, new_cluster
from processes import seconds_of, wait_for
from report import Report

FEW_TABLES, MANY_TABLES = 1_000, 100_000
WINDOW_TABLES = 5_000
CHURN_ROUNDS, CHURN_TABLES = 15, 10_000
MANY_NODES = 200
QUEUES = 1_000, 10_000
SUBMITTERS = 500


def tables(options: Namespace, report: Report) -> None:
    """Rate, memory, idle cost and takeover at 100,000 tables"""
    for store in options.stores:
        few, many = f"{store}, {FEW_TABLES:,} tables", f"{store}, {MANY_TABLES:,} tables"
        with new_cluster(store) as large:
            large.create_exactly(FEW_TABLES)
            measure_idle(large, few, options, report)
            base_kib = large.server.resident_kib()
            large.create_exactly(MANY_TABLES - FEW_TABLES)
            growth_kib = large.server.resident_kib() - base_kib
            report.add(f"{few}: server MiB", base_kib / 1024)
            report.add(f"{many}: server KiB a table", growth_kib / (MANY_TABLES - FEW_TABLES))
            measure_idle(large, many, options, report)
            # In turns, since a machine's speed drifts.
            for _ in range(options.runs):
                with new_cluster(store) as small:
                    small.create_exactly(FEW_TABLES)
                    report.add(f"{few}: creates a second", small.create_exactly(WINDOW_TABLES))
                report.add(f"{many}: creates a second", large.create_exactly(WINDOW_TABLES))
            report.add_ratio(f"{many}: ratio of rates", f"{many}: creates a second", f"{few}: creates a second")
            if large.etcd:
                measure_takeover(large, options, report)


def measure_idle(cluster: Cluster, label: str, options: Namespace, report: Report) -> None:
    # Lets the store finish with the load that came before.
    time.sleep(2)
    cpu, received = cluster.cpu_seconds(), cluster.server.bytes_received()
    time.sleep(options.seconds)
    each = (cluster.server.bytes_received() - received) / options.seconds / len(cluster.nodes)
    report.add(f"{label}: idle, bytes a second from a datanode", each)
    for part, seconds in cluster.cpu_seconds().items():
        report.add(f"{label}: idle, % of a core, {part}", (seconds - cpu[part]) / options.seconds * 100)


def measure_takeover(cluster: Cluster, options: Namespace, report: Report) -> None:
    """From the end of a killed leader's lease until a create is done."""
    etcd = Etcd(cluster)

    def creates(table: str) -> bool:
        try:
            cluster.sql(f"CREATE TABLE IF NOT EXISTS {table} (id int)")
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
            return False
        return True

    def take_over(table: str) -> float:
        old, lease = cluster.server, etcd.leader()
        cluster.lead_by(cluster.start_server(next(address for address in cluster.servers if address != old.address)))
        old.stop()
        wait_for("the lease to end", lambda: etcd.leader() != lease, pause=0.005)
        return seconds_of(lambda: wait_for("a leader", partial(creates, table), pause=0.005))

    objects = etcd.page_objects()
    if objects < MANY_TABLES:
        raise RuntimeError(f"etcd holds only {objects} objects under the expected prefix")
    report.add("objects at takeover", objects)
    for number in range(options.runs):
        report.add("ms to page them out of etcd", seconds_of(etcd.page_objects) * 1e3)
        report.add("ms to take over", take_over(f"after_{number}") * 1e3)
        # The new leader goes on to load its history, which would slow the next paging down.
        time.sleep(3)
    report.add_ratio("ratio of takeover to paging", "ms to take over", "ms to page them out of etcd")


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
