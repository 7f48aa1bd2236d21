"""A metasrv datanode with the required calls alone. docs/datanodes.md specifies them."""

import argparse
import contextlib
import os
import signal
import sqlite3
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import metasrv
from metasrv.v1 import cluster_pb2, common_pb2, region_pb2_grpc
from metasrv.v1 import region_pb2 as pb

import rows
from node import Node, RefusalError

HEARTBEAT_SECONDS = 1.0
PAGE_ROWS = 1000

STATUSES = {
    pb.REGION_ERROR_KIND_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.REGION_ERROR_KIND_BUSY: grpc.StatusCode.ABORTED,
    pb.REGION_ERROR_KIND_WRONG_NODE: grpc.StatusCode.FAILED_PRECONDITION,
}

SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", 128 << 20),
    # The leader pings every second, which gRPC by default answers by hanging up.
    ("grpc.http2.max_ping_strikes", 0),
    # Without this a second process would share the port in silence.
    ("grpc.so_reuseport", 0),
]


class RegionService(region_pb2_grpc.RegionServiceServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    def Identify(self, request: pb.IdentifyRequest, context: grpc.ServicerContext) -> pb.IdentifyResponse:
        with self._node.lock:
            term, sequence = self._node.floor
            floor = pb.Fence(term=term, sequence=sequence)
            return pb.IdentifyResponse(cluster_id=self._node.cluster_id, node_id=self._node.id, floor=floor)

    def Execute(
        self, request: pb.ExecuteCallsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ExecuteCallsResponse]:
        for position, call in enumerate(request.calls):
            try:
                with self._node.lock:
                    result = pb.RegionCallResult(call=position, regions=self._node.execute(call))
            except RefusalError as refusal:
                result = pb.RegionCallResult(
                    call=position, error=pb.RegionError(kind=refusal.kind, message=str(refusal))
                )
            yield pb.ExecuteCallsResponse(results=[result])

    def Inspect(self, request: pb.InspectRequest, context: grpc.ServicerContext) -> Iterator[pb.InspectResponse]:
        with self._serving(request.cluster_id, request.node_id, context) as node:
            reports = [
                node.report(region_id) for region_id in (node.region_ids() if request.all else request.region_ids)
            ]
        for report in reports:
            if report is not None:
                yield pb.InspectResponse(reports=[report])

    def PutRows(self, request: pb.PutRowsRequest, context: grpc.ServicerContext) -> pb.PutRowsResponse:
        new_rows = [rows.from_message(row) for row in request.rows]
        with self._serving(request.cluster_id, request.node_id, context) as node:
            return pb.PutRowsResponse(refusal=node.put(request.region_id, request.schema_version, new_rows))

    def ScanRows(self, request: pb.ScanRowsRequest, context: grpc.ServicerContext) -> Iterator[pb.ScanRowsResponse]:
        with self._serving(request.cluster_id, request.node_id, context) as node:
            found = node.scan(request.region_id, request.schema_version)
        for start in range(0, len(found), PAGE_ROWS):
            yield pb.ScanRowsResponse(rows=[rows.to_message(row) for row in found[start : start + PAGE_ROWS]])

    @contextlib.contextmanager
    def _serving(self, cluster_id: str, node_id: int, context: grpc.ServicerContext) -> Iterator[Node]:
        """Holds the node for a request that is meant for it, and turns a refusal into a status."""
        try:
            with self._node.lock:
                self._node.check_identity(cluster_id, node_id)
                yield self._node
        except RefusalError as refusal:
            context.abort(STATUSES[refusal.kind], str(refusal))


def beat(node: Node, leader: metasrv.Client, address: str, path: str, accepted_before: bool) -> bool:
    """Sends one heartbeat, and says whether it was accepted. Exits if the cluster refuses the node for good."""
    with node.lock:
        request = cluster_pb2.HeartbeatRequest(
            node_id=node.id,
            address=address,
            engine=common_pb2.ENGINE_KIND_OTHER,
            location_template=os.path.abspath(path) + "#{id}",
            cluster_id=node.cluster_id,
            instance=node.instance,
            highest_term=node.floor[0],
            accepted_before=accepted_before,
        )
    try:
        answer = leader.call("ClusterService/Heartbeat", request, cluster_pb2.HeartbeatResponse)
    except metasrv.Error as error:
        if error.reason in ("WRONG_STATE", "INVALID"):
            sys.exit(f"error: node {node.id} cannot join the cluster: {error}")
        print(f"no heartbeat: {error}", file=sys.stderr)
        return False
    with node.lock:
        node.join(answer.cluster_id)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", type=int, required=True, help="this node's number, unique in the cluster")
    parser.add_argument("--data", required=True, metavar="FILE", help="the SQLite file that holds everything")
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="ADDR", help="port 0 picks a free one")
    parser.add_argument("--server", metavar="ADDRS", help="the metadata servers; without them it joins no cluster")
    args = parser.parse_args()
    try:
        node = Node(args.id, args.data)
    except (sqlite3.Error, ValueError) as error:
        sys.exit(f"error: cannot use {args.data}: {error}")

    server = grpc.server(ThreadPoolExecutor(max_workers=16), options=SERVER_OPTIONS)
    region_pb2_grpc.add_RegionServiceServicer_to_server(RegionService(node), server)
    try:
        address = f"{args.listen.rpartition(':')[0]}:{server.add_insecure_port(args.listen)}"
    except RuntimeError:
        sys.exit(f"error: cannot listen on {args.listen}. Choose another HOST:PORT with --listen")
    server.start()
    print(f"datanode {node.id} is listening on {address}", flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    leader = metasrv.Client(args.server, timeout=HEARTBEAT_SECONDS) if args.server else None
    accepted = False
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                if leader:
                    accepted |= beat(node, leader, address, args.data, accepted)
                time.sleep(HEARTBEAT_SECONDS)
    finally:
        server.stop(grace=1).wait()


if __name__ == "__main__":
    main()
