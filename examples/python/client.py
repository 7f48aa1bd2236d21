"""Creates a partitioned table through the metasrv API, writes rows straight to its regions, and reads them back."""

import argparse
import json
import sys

import grpc
import metasrv
from metasrv.v1 import catalog_pb2, region_pb2

import rows
from rows import Row

CREATE_TABLE = """
    CREATE TABLE IF NOT EXISTS greetings (id bigint PRIMARY KEY, word text) PARTITION BY HASH (id) PARTITIONS 4
"""
GREETINGS: list[Row] = [["1", "hello"], ["2", "hola"], ["3", "bonjour"], ["4", "こんにちは"], ["5", None]]


def row_hash(texts: Row) -> int:
    """The hash of a row's partition columns, as docs/datanodes.md specifies it."""
    data = b"".join(b"\0" if text is None else b"\1" + text.encode() + b"\0" for text in texts)
    h = 0xCBF29CE484222325
    for byte in data:
        h = (h ^ byte) * 0x100000001B3 % 2**64
    for multiplier in 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53:
        h = (h ^ h >> 33) * multiplier % 2**64
    return h ^ h >> 33


def write_and_read(client: metasrv.Client, found: catalog_pb2.GetTableResponse, partition: int) -> list[Row]:
    """Writes the greetings that belong in one partition, and returns all that it holds."""
    table, route = found.table, found.table.routes[partition]
    own = [rows.to_message(row) for row in GREETINGS if row_hash(row[:1]) % len(table.routes) == partition]
    scan = region_pb2.ScanRowsRequest(
        cluster_id=found.cluster_id,
        node_id=route.node_id,
        region_id=route.region_id,
        schema_version=table.region_version,
    )
    put = region_pb2.PutRowsRequest(
        cluster_id=scan.cluster_id,
        node_id=scan.node_id,
        region_id=scan.region_id,
        schema_version=scan.schema_version,
        rows=own,
    )
    node = next(node.address for node in found.nodes if node.id == route.node_id)
    written = client.call("RegionService/PutRows", put, region_pb2.PutRowsResponse, node=node)
    if written.HasField("refusal"):
        sys.exit(f"error: region {route.region_id} refused a row: {written.refusal.reason}")
    pages = client.stream("RegionService/ScanRows", scan, region_pb2.ScanRowsResponse, node=node)
    return [rows.from_message(row) for page in pages for row in page.rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:3002", metavar="ADDRS", help="the metadata servers")
    client = metasrv.Client(parser.parse_args().server)
    try:
        client.sql(CREATE_TABLE)
        found = client.table("greetings")
        for partition, route in enumerate(found.table.routes):
            for row in write_and_read(client, found, partition):
                print(json.dumps({"region": route.region_id, "node": route.node_id, "row": row}))
    except metasrv.Error as error:
        sys.exit(f"error: {error}")
    except grpc.RpcError as error:
        sys.exit(f"error: {error.code().name}: {error.details()}")


if __name__ == "__main__":
    main()
