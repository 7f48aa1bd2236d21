"""A datanode apart from the network: admission, the actions, and their storage.

A region's entry and rows are one record in SQLite, so each action is one atomic write. The caller holds `Node.lock`.
"""

import bisect
import json
import sqlite3
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from metasrv.v1 import region_pb2 as pb

import rows
from rows import MisfitError, Row

# (term, sequence)
Fence = tuple[int, int]

FIRST_TRIAL_REGION = 2**62


class RefusalError(Exception):
    """The request had no effect."""

    def __init__(self, kind: pb.RegionErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Region:
    schema: pb.RegionSchema
    rows: list[Row] = field(default_factory=list)
    prepared_id: str | None = None
    prepared: pb.RegionChange | None = None
    applied_id: str | None = None


class Node:
    def __init__(self, node_id: int, path: str) -> None:
        self.lock = threading.Lock()
        self._db = sqlite3.connect(path, check_same_thread=False)
        # The exclusive mode keeps a second process off the file. A region without a schema is a tombstone.
        self._db.executescript("""
            PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE TABLE IF NOT EXISTS node (id, instance, cluster_id, term, sequence);
            CREATE TABLE IF NOT EXISTS regions (
                id INTEGER PRIMARY KEY, term, sequence, schema, rows, prepared_id, prepared, applied_id);
            CREATE INDEX IF NOT EXISTS tombstones ON regions (term, sequence) WHERE schema IS NULL;
        """)
        with self._db:
            first_start = "INSERT INTO node SELECT ?, ?, '', 0, 0 WHERE NOT EXISTS (SELECT * FROM node)"
            self._db.execute(first_start, (node_id, str(uuid.uuid4())))
        self.id, self.instance = self._db.execute("SELECT id, instance FROM node").fetchone()
        if self.id != node_id:
            raise ValueError(f"it holds the data of node {self.id}. Start it with --id {self.id}")

    @property
    def cluster_id(self) -> str:
        return str(self._db.execute("SELECT cluster_id FROM node").fetchone()[0])

    @property
    def floor(self) -> Fence:
        term, sequence = self._db.execute("SELECT term, sequence FROM node").fetchone()
        return term, sequence

    def join(self, cluster_id: str) -> None:
        """Binds the node to its first cluster, and forgets what `metasrv conformance` did before."""
        if not self.cluster_id:
            with self._db:
                self._db.execute("DELETE FROM regions WHERE id >= ? OR schema IS NULL", (FIRST_TRIAL_REGION,))
                self._db.execute("UPDATE node SET cluster_id = ?, term = 0, sequence = 0", (cluster_id,))

    def check_identity(self, cluster_id: str, node_id: int) -> None:
        if cluster_id and not self.cluster_id:
            raise RefusalError(pb.REGION_ERROR_KIND_UNAVAILABLE, f"node {self.id} has not joined a cluster yet")
        if cluster_id != self.cluster_id or node_id != self.id:
            raise RefusalError(pb.REGION_ERROR_KIND_WRONG_NODE, f"this is node {self.id} of cluster {self.cluster_id}")

    def execute(self, call: pb.RegionCall) -> list[pb.RegionOutcome]:
        """Runs a call in one transaction, which is durable on return. The numbers are the steps of admission."""
        fence = (call.fence.term, call.fence.sequence)
        self.check_identity(call.cluster_id, call.node_id)  # 1
        if call.fence.term < self.floor[0]:  # 2
            raise RefusalError(pb.REGION_ERROR_KIND_STALE_TERM, f"node {self.id} has seen term {self.floor[0]}")
        if fence < self.floor:  # 3
            raise RefusalError(pb.REGION_ERROR_KIND_STALE_FENCE, f"fence {fence} is below floor {self.floor}")
        floor = max(self.floor, (call.fence.term, 0), min((call.floor.term, call.floor.sequence), fence))  # 4
        with self._db:
            self._db.execute("UPDATE node SET term = ?, sequence = ?", floor)
            self._db.execute("DELETE FROM regions WHERE schema IS NULL AND (term, sequence) <= (?, ?)", floor)
            return [self._execute_on(call, fence, target) for target in call.regions]

    def _execute_on(self, call: pb.RegionCall, fence: Fence, target: pb.RegionTarget) -> pb.RegionOutcome:
        region_id = target.region_id
        highest, region = self._load(region_id)
        try:
            if fence < highest:  # 5
                raise RefusalError(pb.REGION_ERROR_KIND_STALE_FENCE, f"fence {fence} is below its fence {highest}")
            region = _act(call, region, target.first_values)
        except (RefusalError, MisfitError) as error:
            kind = error.kind if isinstance(error, RefusalError) else pb.REGION_ERROR_KIND_BAD_DATA
            return pb.RegionOutcome(
                region_id=region_id, error={"kind": kind, "message": f"region {region_id}: {error}"}
            )
        self._store(region_id, fence, region)  # 6
        return pb.RegionOutcome(
            region_id=region_id, rows=len(region.rows) if region and call.prepare.serial_fills else 0
        )

    def region_ids(self) -> list[int]:
        return [region_id for (region_id,) in self._db.execute("SELECT id FROM regions")]

    def report(self, region_id: int) -> pb.RegionReport | None:
        _, region = self._load(region_id)
        if region is None:
            return None
        return pb.RegionReport(region_id=region_id, schema=region.schema, prepared_change_id=region.prepared_id)

    def scan(self, region_id: int, version: int) -> list[Row]:
        return self._load_at(region_id, version)[1].rows

    def put(self, region_id: int, version: int, new_rows: list[Row]) -> pb.RowRefusal | None:
        fence, region = self._load_at(region_id, version)
        if region.prepared is not None and region.prepared.serial_fills:
            raise RefusalError(pb.REGION_ERROR_KIND_BUSY, f"the rows of region {region_id} are being numbered")

        def attempt(count: int) -> list[Row] | MisfitError:
            try:
                result = rows.upsert(region.schema, region.rows, new_rows[:count])
                if region.prepared is not None:
                    rows.changed(region.schema, result, region.prepared, ())
                return result
            except MisfitError as misfit:
                return misfit

        result = attempt(len(new_rows))
        if isinstance(result, MisfitError):
            bad = bisect.bisect(range(len(new_rows)), False, key=lambda row: isinstance(attempt(row + 1), MisfitError))
            first = attempt(bad + 1)
            misfit = first if isinstance(first, MisfitError) else result
            return pb.RowRefusal(row=bad, column=misfit.column, reason=misfit.reason)
        with self._db:
            self._store(region_id, fence, replace(region, rows=result))
        return None

    def _load_at(self, region_id: int, version: int) -> tuple[Fence, Region]:
        fence, region = self._load(region_id)
        if region is None or region.schema.version != version:
            raise RefusalError(pb.REGION_ERROR_KIND_WRONG_NODE, f"there is no region {region_id} at version {version}")
        return fence, region

    def _load(self, region_id: int) -> tuple[Fence, Region | None]:
        record = self._db.execute("SELECT * FROM regions WHERE id = ?", (region_id,)).fetchone()
        if record is None:
            return (0, 0), None
        _, term, sequence, schema, texts, prepared_id, prepared, applied_id = record
        if schema is None:
            return (term, sequence), None
        change = None if prepared is None else pb.RegionChange.FromString(prepared)
        return (term, sequence), Region(
            pb.RegionSchema.FromString(schema), json.loads(texts), prepared_id, change, applied_id
        )

    def _store(self, region_id: int, fence: Fence, region: Region | None) -> None:
        state: tuple[bytes | str | None, ...] = (None,) * 5
        if region is not None:
            prepared = None if region.prepared is None else region.prepared.SerializeToString()
            state = (
                region.schema.SerializeToString(),
                json.dumps(region.rows),
                region.prepared_id,
                prepared,
                region.applied_id,
            )
        self._db.execute("REPLACE INTO regions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (region_id, *fence, *state))


def _act(call: pb.RegionCall, region: Region | None, first_values: Sequence[int]) -> Region | None:
    """The region after the call. None is a tombstone."""
    match call.WhichOneof("action"), region:
        case ("drop", _) | ("undo", None):
            return None
        case "create", None:
            return Region(call.create)
        case "mend", None:
            return Region(call.mend)
        case "create", Region() as held:
            _require(held, call.create.table_id, call.create.version)
            return held
        case "mend", Region() as held:
            _require(held, call.mend.table_id, call.mend.version)
            return replace(held, schema=call.mend)
        case "prepare", Region() as held:
            if _has_applied(held, call.change_id, call.prepare):
                return held
            _require(held, call.prepare.target.table_id, call.prepare.from_version)
            rows.changed(held.schema, held.rows, call.prepare, first_values)
            return replace(held, prepared_id=call.change_id, prepared=call.prepare)
        case "apply", Region() as held:
            if _has_applied(held, call.change_id, call.apply):
                return held
            _require(held, call.apply.target.table_id, call.apply.from_version)
            changed = rows.changed(held.schema, held.rows, call.apply, first_values)
            return Region(call.apply.target, changed, applied_id=call.change_id)
        case "undo", Region() as held:
            if held.applied_id == call.change_id:
                raise RefusalError(pb.REGION_ERROR_KIND_FAILED, f"change {call.change_id} is already applied")
            return replace(held, prepared_id=None, prepared=None) if held.prepared_id == call.change_id else held
        case "prepare" | "apply", None:
            raise RefusalError(pb.REGION_ERROR_KIND_FAILED, "it does not exist")
    raise RefusalError(pb.REGION_ERROR_KIND_FAILED, "this datanode does not know the action")


def _has_applied(region: Region, change_id: str, change: pb.RegionChange) -> bool:
    is_at_target = region.schema.version != change.from_version and region.schema == change.target
    return region.applied_id == change_id or is_at_target


def _require(region: Region, table_id: int, version: int) -> None:
    held = region.schema
    if (held.table_id, held.version) != (table_id, version):
        raise RefusalError(pb.REGION_ERROR_KIND_FAILED, f"it is of table {held.table_id}, at version {held.version}")
