//! Every bound and period of a datanode.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A node with more regions counts them for its metrics only once in this period.
pub(crate) const REGIONS_COUNTED_AT_EACH_SCRAPE: usize = 1_000;
pub(crate) const RECOUNT_PERIOD: Duration = Duration::from_secs(60);

/// A call that takes this long is logged even if it succeeds.
pub(crate) const SLOW_CALL: Duration = Duration::from_secs(5);

pub(crate) const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// A write is counted in the node's marks, and told to the leader, at once, but no more often than this.
pub(crate) const MARKS_GAP: Duration = Duration::from_millis(200);
/// How long one heartbeat looks for a leader before the engine is probed again.
pub(crate) const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a request waits for the node to join its cluster: the leader's first call may outrun its first answer.
pub(crate) const JOIN_WAIT: Duration = Duration::from_secs(1);
/// How often the floor is stored, and the tombstones below it forgotten.
pub(crate) const SWEEP_PERIOD: Duration = Duration::from_secs(5);
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long open requests may run on after a shutdown begins.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to wait for a process that was just killed to let go of the node's storage.
pub(crate) const OWNERSHIP_WAIT: Duration = Duration::from_secs(2);

/// How long a request waits for an earlier one on the same region before it is told to retry.
pub(crate) const REGION_WAIT: Duration = Duration::from_secs(10);
pub(crate) const MAX_RUNNING_CALLS: usize = 16_384;
/// How many of one request's regions an engine works on at once. The rest of its capacity is left to other requests.
pub(crate) const REGIONS_AT_ONCE: usize = 4;

/// How long a Prepare in slices works before it reports its progress.
pub(crate) const PREPARE_SLICE: Duration = Duration::from_secs(1);

pub(crate) const MAX_COLUMNS: usize = 1600;
pub(crate) const PAGE_REPORTS: usize = 128;
pub(crate) const PAGE_ROWS: usize = 1000;
/// A page of rows ends with the row that takes it past this.
pub(crate) const PAGE_BYTES: usize = 1 << 20;
/// How long a scan waits for its reader to take a page.
pub(crate) const SCAN_STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// The longest that a read waits for an outbox to grow. It is short so that no read outlasts a shutdown's drain.
pub(crate) const OUTBOX_WAIT: Duration = Duration::from_secs(2);
pub(crate) const PEER_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const PEER_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Pings find a node that has died or frozen, so the time-outs of calls are left to find only a stuck engine.
pub(crate) const PEER_PING_PERIOD: Duration = Duration::from_secs(2);
pub(crate) const PEER_PING_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const PEER_CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// For a batch that marks, sweeps or truncates every row.
pub(crate) const PEER_WHOLE_REGION_TIMEOUT: Duration = Duration::from_secs(3600);

/// How many tables' row rules a node keeps.
pub(crate) const KEPT_ROW_RULES: usize = 65_536;
/// How many regions check their rows against a foreign key at once.
pub(crate) const VALIDATIONS_AT_ONCE: usize = 2;
/// A lookup of parent rows has at most this many keys, and ends with the key that takes it past [`PAGE_BYTES`].
pub(crate) const LOOKUP_KEYS: usize = 1000;
/// The memory for the values of one key that a transaction both makes and refers to, in one region.
pub(crate) const STAGED_KEY_BYTES: usize = 256 << 20;

/// How long one `Copy` works before it reports its progress.
pub(crate) const MOVE_SLICE: Duration = Duration::from_secs(1);
/// The pages of a snapshot that a target writes in one transaction, while it fetches as many more.
pub(crate) const MOVE_BATCH_PAGES: usize = 6;
/// The size of each of a copy's two spools: snapshots, whose reader waits for room, and writes, which fail the move.
pub(crate) const MOVE_SPOOL_BYTES: u64 = 1 << 30;
/// Pages of writes are small, because a paced writer waits for the target to apply one.
pub(crate) const MOVE_WRITES_PAGE_BYTES: usize = 128 << 10;
/// The most that is left to copy when a region is sealed, one write aside.
pub(crate) const MOVE_CAUGHT_UP_BYTES: u64 = 64 << 10;
/// How much a target fetches beyond three times its first lag before it stops trying to catch up.
pub(crate) const MOVE_CHASE_BYTES: u64 = 16 << 20;
/// A paced writer waits for the next fetch for twice as long as the last took to come, within these.
pub(crate) const MOVE_SHORTEST_PAUSE: Duration = Duration::from_secs(1);
pub(crate) const MOVE_LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How many regions of a group the target reads back at once, and how long it waits for that between fetches.
pub(crate) const MOVE_AUDITS: usize = 2;
pub(crate) const MOVE_AUDIT_PAUSE: Duration = Duration::from_millis(20);
/// How long either side may take to count a region's rows while the region is sealed.
pub(crate) const MOVE_SEALED_COUNT_TIMEOUT: Duration = Duration::from_secs(10);
/// The rows that a node holds for the new regions of a repartition before it writes them.
pub(crate) const GATHER_BUFFER_BYTES: usize = 8 << 20;
/// How long a repartition keeps writers out for sinks to read the last changes, and how often it looks.
pub(crate) const GATHER_SINK_WAIT: Duration = Duration::from_secs(2);
pub(crate) const GATHER_SINK_POLL: Duration = Duration::from_millis(10);
/// Sizes are used again for this many times as long as they took to measure.
pub(crate) const SIZES_REUSE_FACTOR: u32 = 10;
/// A source gives up a copy from which nothing was fetched for this long.
pub(crate) const MOVE_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the drop of a region that has moved waits for the scans that began before it was sealed.
pub(crate) const MOVE_SCAN_GRACE: Duration = Duration::from_secs(10);

/// A salvage tries this many row ids one by one past a damaged page, and then takes growing steps.
pub(crate) const SQLITE_SALVAGE_SEEKS: i64 = 65_536;
/// Each open SQLite file takes three descriptors, and several nodes may share a process limited to 1,024.
pub(crate) const SQLITE_IDLE_FILES: usize = 32;
pub(crate) const SQLITE_BUSY_FILES: usize = 16;
pub(crate) const SQLITE_LOCK_TIMEOUT: Duration = Duration::from_millis(250);
/// A mend grows a region's log to the size of its table. After a checkpoint it is cut back to this.
pub(crate) const SQLITE_KEPT_LOG_BYTES: i64 = 8 << 20;
/// SQLite's own limit, less the row id. A table's key columns and dropped columns count against it too.
pub(crate) const SQLITE_MAX_COLUMNS: usize = 1999;
/// Staging looks this often for a request that waits for the region, and if there is one commits and lets it in.
pub(crate) const SQLITE_ROUND_TIME: Duration = Duration::from_millis(4);
/// A round has at least this many rows, however slow the machine.
pub(crate) const SQLITE_ROUND_ROWS: u64 = 16;
/// A chunk of rounds ends at these even if nobody waits, because the next request may have to wait for its commit.
pub(crate) const SQLITE_CHUNK_TIME: Duration = Duration::from_millis(40);
pub(crate) const SQLITE_CHUNK_BYTES: u64 = 2 << 20;
/// Rows enter a new index in blocks that are sorted in memory. A block ends at so many rows, or after so long a read.
pub(crate) const SQLITE_BLOCK_ROWS: usize = 32 << 10;
pub(crate) const SQLITE_BLOCK_TIME: Duration = Duration::from_millis(20);
pub(crate) const SQLITE_SORT_KEY_BYTES: usize = 64;
pub(crate) const SQLITE_QUEUE_BATCH_ROWS: usize = 64;
/// A file's page cache: SQLite's default, and its size while an index is being filled in no order.
pub(crate) const SQLITE_CACHE_KIB: i64 = 2000;
pub(crate) const SQLITE_STAGING_CACHE_KIB: i64 = 32 << 10;
/// The disk space that a node sets aside for Apply, Undo and Drop.
pub(crate) const SQLITE_RESERVE_BYTES: u64 = 4 << 20;
/// An Apply that may need more than this has space set aside for it alone.
pub(crate) const SQLITE_SMALL_APPLY_BYTES: u64 = 256 << 10;
/// Create and Prepare are refused with less free space than this, so that they do not fill the disk.
pub(crate) const SQLITE_MIN_FREE_BYTES: u64 = 1 << 20;

/// Besides the one that holds the node's lock, and one for each build.
pub(crate) const POSTGRES_CONNECTIONS: usize = 10;
/// How many regions are read whole for a move at once. Each such read keeps a connection.
pub(crate) const POSTGRES_SNAPSHOTS: usize = 4;
/// How many regions build an index or validate a check in the background at once.
pub(crate) const POSTGRES_BUILDS: usize = 2;
/// A table up to this size builds and validates while it is locked, which takes a few milliseconds.
pub(crate) const POSTGRES_SMALL_TABLE_BYTES: u64 = 256 << 10;
/// A rewrite holds writers off for about this long at a time, and copies this many pages of the table meanwhile.
pub(crate) const POSTGRES_CHUNK_TIME: Duration = Duration::from_millis(20);
pub(crate) const POSTGRES_CHUNK_PAGES: RangeInclusive<u64> = 2..=64;
/// A replacement takes a node over once the process that serves it has sent PostgreSQL nothing for this long.
pub(crate) const POSTGRES_OWNER_SILENCE: Duration = Duration::from_secs(10);
pub(crate) const POSTGRES_OWNER_POLL: Duration = Duration::from_millis(20);
pub(crate) const POSTGRES_POOL_WAIT: Duration = Duration::from_secs(20);
/// Readers queue behind DDL that waits for a lock, so this is the longest that it can stall them.
pub(crate) const POSTGRES_DDL_LOCK_TIMEOUT: Duration = Duration::from_millis(100);
pub(crate) const POSTGRES_ROWS_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// After this the server ends a transaction whose datanode has frozen or vanished, and frees its locks.
pub(crate) const POSTGRES_IDLE_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(90);
pub(crate) const POSTGRES_ROWS_PER_STATEMENT: usize = 500;
/// A scan asks for this many rows before it knows how wide they are.
pub(crate) const POSTGRES_FIRST_PAGE_ROWS: usize = 64;
/// How many of the objects that others have built on a table are named in a message.
pub(crate) const POSTGRES_DEPENDENTS_NAMED: usize = 5;
/// How many of those objects a swap drops one by one before it gives up.
pub(crate) const POSTGRES_LATECOMERS: usize = 32;
pub(crate) const POSTGRES_NAME_BYTES: usize = 63;

const _: () = assert!(POSTGRES_SNAPSHOTS + REGIONS_AT_ONCE < POSTGRES_CONNECTIONS);
const _: () = assert!(REGIONS_AT_ONCE < SQLITE_BUSY_FILES);
const _: () = assert!(MAX_COLUMNS < SQLITE_MAX_COLUMNS);
const _: () = assert!(HEARTBEAT_TIMEOUT.as_secs() + PROBE_TIMEOUT.as_secs() < POSTGRES_OWNER_SILENCE.as_secs());
const _: () = assert!(OUTBOX_WAIT.as_secs() < DRAIN_TIMEOUT.as_secs());
const _: () = assert!(MOVE_LONGEST_PAUSE.as_secs() < REGION_WAIT.as_secs());

/// How long a call about a shard waits for its order to end, before it answers with how that stands.
pub(crate) const SHARD_CALL_SLICE: Duration = Duration::from_millis(200);
/// How often a statement that runs on a shard is checked for what blocks it.
pub(crate) const SHARD_WATCH_PERIOD: Duration = Duration::from_millis(50);
/// How long a change waits for a lock on a shard, with the application queued behind it.
pub(crate) const SHARD_LOCK_WAIT: Duration = Duration::from_millis(200);
/// PostgreSQL cancels an autovacuum only for a statement that has waited `deadlock_timeout`, by default a second.
pub(crate) const SHARD_AUTOVACUUM_WAIT: Duration = Duration::from_millis(1_200);
/// After this long without a call from the leader, an order is given up and its open transaction rolled back.
pub(crate) const SHARD_LEADER_SILENCE: Duration = Duration::from_secs(10);
/// PostgreSQL itself ends a wait for a lock, or an open transaction, after this long, should the datanode freeze.
pub(crate) const SHARD_NODE_SILENCE: Duration = Duration::from_secs(15);
/// An unused connection to a shard is closed after this long, so that it holds up no `DROP DATABASE`.
pub(crate) const SHARD_IDLE_TIME: Duration = Duration::from_secs(3);
/// The same between two parts of a file, which may share temporary tables.
pub(crate) const SHARD_SEQUEL_TIME: Duration = Duration::from_secs(600);
