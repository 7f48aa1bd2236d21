"""A new cluster of separate processes, and the calls that the measurements make to it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from processes import PATIENCE_SECONDS, Process, Site, Word, run, wait_for

BINARY = os.environ["METASRV_BIN"]

ddl, ddl_grpc = grpc.protos_and_services("metasrv/v1/ddl.proto")

# As for pgbench's own creates, which these are compared with.
SHARD_SETTINGS = "wal_level=minimal", "max_wal_senders=0", "max_wal_size=8GB", "shared_buffers=1GB"


class Cluster:
    def __init__(self, site: Site, store: str, nodes: int, engine: str) -> None:
        self.site = site
        self.etcd = site.start_etcd() if store == "etcd" else None
        self.store = site.start_postgres("store") if store == "postgres" else f"sqlite:{site.folder}/db"
        self.server = self.start_server()
        self.nodes = [self.start_node(number, engine) for number in range(1, nodes + 1)]
        wait_for("the datanodes", lambda: sum(node["alive"] for node in self.cli("node", "list")) == nodes)
        self.service = ddl_grpc.DdlServiceStub(self.channel(self.server))
        self.sql("CREATE TABLE warm_up (id int)")
        os.sync()

    def start_server(self) -> Process:
        address = self.site.address()
        store = f"etcd://{self.etcd.address}" if self.etcd else self.store
        flags = "--json", "--store", store, "--listen", address, "--http", f"{self.site.host}:0"
        server = self.site.start(f"server-{address}", address, BINARY, "server", *flags)
        server.await_log('"address"')
        return server

    def start_node(self, number: int, engine: str) -> Process:
        name, address = f"node{number}", self.site.address()
        url = f"sqlite:{self.site.folder / name}"
        if engine == "postgres":
            url = self.site.start_postgres(f"shard{number}", *SHARD_SETTINGS)
        flags = "--id", number, "--server", self.server.address, "--listen", address, "--engine", url
        return self.site.start(name, address, BINARY, "datanode", *flags)

    def channel(self, process: Process) -> grpc.Channel:
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        channel = self.site.enter_context(grpc.insecure_channel(process.address, options))
        grpc.channel_ready_future(channel).result(PATIENCE_SECONDS)
        return channel

    def cli(self, *words: Word, stdin: str = "") -> list[dict[str, Any]]:
        lines = run(BINARY, "--server", self.server.address, "--json", *words, stdin=stdin).splitlines()
        return [json.loads(line) for line in lines]

    def create_tables(self, clients: int, *flags: Word) -> dict[str, float]:
        return self.cli("bench", "create-table", "--clients", clients, *flags)[-1]

    def create_exactly(self, tables: int, *flags: Word) -> float:
        """Returns the rate."""
        return self.create_tables(64, "--operations", tables, "--seconds", "1h", *flags)["per_second"]

    def send(self, statement: str, wait: bool) -> Any:
        request = ddl.ExecuteSqlRequest(sql=statement, options={"wait": wait})
        return self.service.ExecuteSql.future(request, timeout=PATIENCE_SECONDS)

    def sql(self, statement: str) -> None:
        procedure = self.send(statement, wait=True).result().procedure
        if procedure.error:
            raise RuntimeError(f"{statement}: {procedure.error}")

    def cpu_seconds(self) -> dict[str, float]:
        parts = {"server": [self.server], "datanodes": self.nodes} | ({"etcd": [self.etcd]} if self.etcd else {})
        return {name: sum(process.cpu_seconds() for process in processes) for name, processes in parts.items()}


@contextmanager
def new_cluster(store: str, nodes: int = 3, engine: str = "sqlite") -> Iterator[Cluster]:
    with Site() as site:
        yield Cluster(site, store, nodes, engine)
