"""Changes, waits and watches, at whichever server leads."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc
from google.protobuf.message import Message
from metasrv.connection import Connection, Tls
from metasrv.errors import ProcedureError, UnavailableError
from metasrv.v1 import catalog_pb2, ddl_pb2
from metasrv.v1 import procedure_pb2 as pb

Reply = TypeVar("Reply", bound=Message)

# How long one call of a wait lasts. The next follows at once.
WAIT_SECONDS = 5


class Client:
    """`servers` is HOST:PORT, or several with commas. `timeout` is how long a call looks for a leader, in seconds."""

    def __init__(
        self,
        servers: str = "127.0.0.1:3002",
        *,
        tls: Tls | None = None,
        token: str | None = None,
        insecure: bool = False,
        requester: str = "",
        timeout: float = 60.0,
    ) -> None:
        self._connection = Connection(servers.replace(",", " ").split(), tls, token, insecure)
        self._requester, self._timeout = requester, timeout

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def sql(self, text: str, *, database: str = "", request_id: str | None = None, wait: bool = True) -> pb.Procedure:
        """Runs SQL as one transaction, and once, through any failover."""
        request = ddl_pb2.ExecuteSqlRequest(sql=text, database=database, options=self._options(request_id))
        return self._start("DdlService/ExecuteSql", request, ddl_pb2.ExecuteResponse, wait)

    def submit(
        self, type_name: str, input: object, *, request_id: str | None = None, wait: bool = True
    ) -> pb.Procedure:
        """Starts a procedure of a type that the server's program has registered."""
        options = self._options(request_id)
        request = pb.SubmitProcedureRequest(type=type_name, input_json=json.dumps(input), options=options)
        return self._start("ProcedureService/SubmitProcedure", request, pb.SubmitResponse, wait)

    def wait(self, procedure_id: str, timeout: float | None = None) -> pb.Procedure:
        """Returns the procedure once it is done. Raises ProcedureError if it ends otherwise, or TimeoutError."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            request, left = pb.WaitProcedureRequest(id=procedure_id), max(deadline - time.monotonic(), 0)
            request.timeout.FromMilliseconds(int(min(left, WAIT_SECONDS) * 1000))
            procedure = self.call("ProcedureService/WaitProcedure", request, pb.WaitProcedureResponse).procedure
            if procedure.state == pb.PROCEDURE_STATE_DONE:
                return procedure
            if procedure.HasField("finished_at"):
                raise ProcedureError(procedure)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"procedure {procedure_id} is still at step {procedure.step}")

    def procedure(self, procedure_id: str) -> pb.Procedure:
        request = pb.GetProcedureRequest(id=procedure_id)
        return self.call("ProcedureService/GetProcedure", request, pb.GetProcedureResponse).procedure

    def cancel(self, procedure_id: str) -> pb.CancelOutcome:
        request = pb.ControlProcedureRequest(id=procedure_id, requester=self._requester)
        return self.call("ProcedureService/CancelProcedure", request, pb.CancelProcedureResponse).outcome

    def table(self, name: str, *, schema: str = "", database: str = "") -> catalog_pb2.GetTableResponse:
        """A table, with its routes and their datanodes."""
        request = catalog_pb2.GetTableRequest(name={"database": database, "schema": schema, "name": name})
        return self.call("CatalogService/GetTable", request, catalog_pb2.GetTableResponse)

    def watch_procedures(self, after_cursor: int | None = None) -> Iterator[pb.WatchProceduresResponse]:
        """Each change of a procedure. The first message of each connection has only a cursor."""

        def request() -> Message:
            return pb.WatchProceduresRequest(after_cursor=after_cursor)

        for update in self._watch("ProcedureService/WatchProcedures", request, pb.WatchProceduresResponse):
            if update is not None:
                after_cursor = update.cursor
                yield update

    def watch_catalog(self, after_revision: int | None = None) -> Iterator[catalog_pb2.WatchCatalogResponse]:
        """Each whole snapshot or change, as one message."""

        def request() -> Message:
            return catalog_pb2.WatchCatalogRequest(after_revision=after_revision)

        change = catalog_pb2.WatchCatalogResponse()
        for part in self._watch("CatalogService/WatchCatalog", request, catalog_pb2.WatchCatalogResponse):
            if part is not None:
                change.MergeFrom(part)
            if change.HasField("revision"):
                after_revision = change.revision
                yield change
            if part is None or part.HasField("revision"):
                change = catalog_pb2.WatchCatalogResponse()

    def call(self, method: str, request: Message, reply: type[Reply], *, node: str | None = None) -> Reply:
        """Any call with one reply, such as "ClusterService/ListNodes". It is sent until the leader answers, so it must
        be safe to repeat. With `node`, it goes once to the datanode at that address, and raises gRPC's own errors."""
        deadline, body = time.monotonic() + self._timeout, request.SerializeToString()
        while True:
            channel = self._connection.channel(node) if node else self._connection.leader()
            try:
                send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/metasrv.v1.{method}")
                return reply.FromString(send(body, self._timeout + WAIT_SECONDS, self._connection.metadata))
            except grpc.RpcError as error:
                if node:
                    raise
                self._connection.move_on(error, deadline)

    def stream(self, method: str, request: Message, reply: type[Reply], *, node: str | None = None) -> Iterator[Reply]:
        """One attempt at a call with many replies, at the server that last answered or at `node`."""
        channel = self._connection.channel(node) if node else self._connection.leader()
        send: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/metasrv.v1.{method}")
        replies = send(request.SerializeToString(), metadata=self._connection.metadata)
        try:
            yield from map(reply.FromString, replies)
        finally:
            replies.cancel()

    def _watch(self, method: str, request: Callable[[], Message], reply: type[Reply]) -> Iterator[Reply | None]:
        """Gives None where the stream broke."""
        deadline = time.monotonic() + self._timeout
        while True:
            was_served = False
            try:
                for message in self.stream(method, request(), reply):
                    was_served = True
                    yield message
            except grpc.RpcError as error:
                deadline = time.monotonic() + self._timeout if was_served else deadline
                self._connection.move_on(error, deadline)
            yield None

    def _options(self, request_id: str | None) -> pb.SubmitOptions:
        return pb.SubmitOptions(request_id=request_id or str(uuid.uuid4()), requester=self._requester)

    def _start(
        self,
        method: str,
        request: ddl_pb2.ExecuteSqlRequest | pb.SubmitProcedureRequest,
        reply: type[ddl_pb2.ExecuteResponse] | type[pb.SubmitResponse],
        wait: bool,
    ) -> pb.Procedure:
        request.options.wait = wait
        request.options.wait_timeout.FromSeconds(WAIT_SECONDS)
        try:
            procedure = self.call(method, request, reply).procedure
            return self.wait(procedure.id) if wait and procedure.state != pb.PROCEDURE_STATE_DONE else procedure
        except UnavailableError as error:
            error.request_id = request.options.request_id
            raise
