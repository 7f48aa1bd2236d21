//! The fixed bounds of this crate.

use std::time::Duration;

/// Statements in one request.
pub(crate) const MAX_STATEMENTS: usize = 50_000;
/// Objects written and sequences restarted in one transaction. A change of more is committed by its log entry alone.
pub(crate) const MAX_CHANGE_KEYS: usize = 104;
/// A change whose log entry is larger is committed that way too, so that its commit does not hold the objects twice.
pub(crate) const MAX_UNPACKED_BYTES: usize = 1 << 20;
/// History keeps no dump of more statements, objects or regions, and events name no more tables.
pub(crate) const MAX_KEPT_ITEMS: usize = 1_000;
/// The tables that a procedure's output lists.
pub(crate) const MAX_OUTPUT_TABLES: usize = 10_000;
/// The regions that a dry run lists, each counted once for every statement that reaches it.
pub(crate) const MAX_DRY_RUN_REGIONS: usize = 1_000_000;
/// Statements that are planned between two looks for a cancel.
pub(crate) const STATEMENTS_PER_YIELD: usize = 16;
/// Catalog changes kept for watchers to resume from. An older watcher gets a snapshot.
pub(crate) const CHANGE_LOG_REVISIONS: u64 = 16_384;
/// Larger entries of that log are kept only while they are few, and take about as much room as the catalog does.
pub(crate) const LARGE_CHANGE_BYTES: usize = 4 << 10;
pub(crate) const MAX_LARGE_CHANGES: usize = 256;
pub(crate) const LARGE_CHANGES_BASE_BYTES: usize = 1 << 20;
pub(crate) const LARGE_CHANGES_BYTES_PER_TABLE: usize = 1 << 10;
/// The entries that a takeover reads at once.
pub(crate) const CONCURRENT_LOG_READS: usize = 32;
/// The size that a piece of the catalog for a follower aims for.
pub(crate) const REPLICA_PIECE_BYTES: usize = 256 << 10;
/// Changes that a watcher may fall behind before it has to catch up from the store.
pub(crate) const WATCH_BUFFER_CHANGES: usize = 4_096;
/// Datanode calls that one step has in flight.
pub(crate) const CONCURRENT_CALLS: usize = 64;
/// The moves that one drain or rebalance runs at once. Each of a rebalance's may take as many regions of its table.
pub(crate) const CONCURRENT_MOVES: usize = 4;
/// Regions that one drain moves in all. Its record lists each.
pub(crate) const MAX_DRAIN_MOVES: usize = 50_000;
/// A rebalance starts once a node is this far from the mean, in bytes or in regions, and aims for the second.
pub(crate) const REBALANCE_TRIGGER: f64 = 0.08;
pub(crate) const REBALANCE_GOAL: f64 = 0.03;
/// A smaller region is taken to be empty. An empty one takes no space on SQLite, and some pages on PostgreSQL.
pub(crate) const EMPTY_REGION_BYTES: u64 = 32 << 10;
/// How often one rebalance measures and moves, since a region changes its size when it is copied.
pub(crate) const MAX_REBALANCE_ROUNDS: usize = 4;
/// How long a listing waits for a node's sizes.
pub(crate) const SIZES_TIMEOUT: Duration = Duration::from_secs(2);
/// A repartition does not close the old regions while a sink has more than this left to read.
pub(crate) const CLOSE_SINK_LAG_BYTES: u64 = 1 << 20;
/// Past this many dropped tables, the oldest are purged early.
pub(crate) const MAX_DROPPED_TABLES: usize = 50_000;
/// A purge that failed is tried again after this long.
pub(crate) const PURGE_RETRY: Duration = Duration::from_secs(600);
/// The dropped tables that are looked through for a heartbeat's answer, and those that it names.
pub(crate) const PURGEABLE_EXAMINED: usize = 200;
pub(crate) const PURGEABLE_NAMED: usize = 3;
pub(crate) const MAX_FREEZE_REASON_BYTES: usize = 1_000;
pub(crate) const MAX_SERVERS: usize = 100;
/// A silent server counts as dead after the first, and is forgotten after the second.
pub(crate) const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const SERVER_MEMORY: Duration = Duration::from_secs(3600);
pub(crate) const MAX_NODES: usize = 10_000;
/// A node that has been silent for less than this is taken to be restarting, and a statement waits for its answer.
pub(crate) const NODE_RESTART_WAIT: Duration = Duration::from_secs(60);
/// The longest address, location or instance id of a node.
pub(crate) const MAX_NODE_TEXT_BYTES: usize = 1_024;

/// How far a restore moves past the highest id and the term that it knows of, for those that no node can report.
pub(crate) const RESTORE_ID_GAP: u64 = 1_000_000;
pub(crate) const RESTORE_TERM_GAP: u64 = 1_000;
/// A restore ignores higher ids, which no leader gave out, and refuses higher terms.
pub(crate) const MAX_REPORTED_ID: u64 = 1 << 52;
pub(crate) const MAX_REPORTED_TERM: u64 = 1 << 52;
pub(crate) const RESTORE_BATCH_BYTES: usize = 1 << 20;
pub(crate) const RESTORE_BATCHES_IN_FLIGHT: usize = 4;
/// How long a restore waits for the lease of one that was killed.
pub(crate) const RESTORE_LEASE_WAIT: Duration = Duration::from_secs(10);
/// How long DDL waits after a restore before it is refused: for nodes to register, and for their regions to be compared.
pub(crate) const RESTORE_NODE_WAIT: Duration = Duration::from_secs(2);
pub(crate) const RECONCILE_WAIT: Duration = Duration::from_secs(20);
/// Restored sequences whose regions are read at once.
pub(crate) const CONCURRENT_RAISES: usize = 8;

/// How long a datanode has to give or take a mark. A new leader waits less for the others once one has answered.
pub(crate) const MARK_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const MARK_STRAGGLER_WAIT: Duration = Duration::from_millis(100);
/// The nodes that hear of the store's progress at once, though no more often than this. The rest hear each second.
pub(crate) const WITNESSES: usize = 3;
pub(crate) const WITNESS_GAP: Duration = Duration::from_millis(100);
/// A node's mark is stored once it has stood still for a while, and at this period while it moves.
pub(crate) const NODE_MARK_REST: Duration = Duration::from_millis(1_200);
pub(crate) const NODE_MARK_PERIOD: Duration = Duration::from_secs(5);
/// A node of another cluster is reported for this long after its last heartbeat.
pub(crate) const FOREIGN_NODE_MEMORY: Duration = Duration::from_secs(10);
/// The findings of `verify` that are stored, for the console and `node list`.
pub(crate) const MAX_KEPT_FINDINGS: usize = 100;
/// How many of a table's procedures a repair looks through for the changes that a region has missed.
pub(crate) const MAX_REPLAYED_PROCEDURES: usize = 1_000;

/// The rest is for the change log, the counters, and the procedure's own record and poisons.
const _: () = assert!(MAX_CHANGE_KEYS + 16 <= metasrv_kv::MAX_WRITE_KEYS);

/// Before a drop, a node is asked about this many regions at a time, so that each answer comes soon.
pub(crate) const DROP_CHECK_REGIONS: usize = 64;

pub(crate) const MAX_FLEET_SHARDS: usize = 10_000;
/// The text of a fleet's latest changes, which is kept to bring shards forward.
pub(crate) const MAX_KEPT_SCRIPT_BYTES: usize = 128 << 20;
/// The version, file name or checksum of a migration.
pub(crate) const MAX_MIGRATION_TEXT_BYTES: usize = 1_024;
/// The shards that a procedure shows at once, and whose times it keeps.
pub(crate) const MAX_SHOWN_SHARDS: usize = 100;
/// The differences that `verify` names for one shard.
pub(crate) const MAX_SHARD_DIFFERENCES: usize = 200;
/// The shards of one site that one call surveys.
pub(crate) const SURVEY_SHARDS: usize = 1_000;
/// Files of one `migrate` that follow each other within this time are checked for drift as one.
pub(crate) const SEQUEL_GAP: Duration = Duration::from_millis(250);
/// The entries that one commit takes from the shards' logs.
pub(crate) const MAX_ADOPTED_ENTRIES: usize = 48;
/// How long a datanode has to say how an order stands, and how many nodes are tried for one site.
pub(crate) const SHARD_CALL_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const SHARD_CALL_NODES: usize = 3;
/// How often a staged site is told that the leader is still there.
pub(crate) const STAGED_POLL_PERIOD: Duration = Duration::from_secs(1);
/// The first and the longest pause after a change has given way to the application.
pub(crate) const LOCK_BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(3));
/// How often an idle fleet's shards are looked at, for the metrics and the console.
pub(crate) const FLEET_CHECK_PERIOD: Duration = Duration::from_secs(15);
