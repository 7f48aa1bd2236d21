//! Every bound of the command line, in one place.

use std::time::Duration;

/// The largest configuration file.
pub(crate) const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// The largest SQL file, which is the most that a server parses.
pub(crate) const MAX_SQL_BYTES: u64 = 16 << 20;
/// The longest line of JSON Lines.
pub(crate) const MAX_LINE_BYTES: usize = 16 << 20;

/// `rows put` sends a batch once it holds this many rows...
pub(crate) const BATCH_ROWS: usize = 2_000;
/// ...or this much text.
pub(crate) const BATCH_BYTES: usize = 2 << 20;
/// How many bad rows `rows put` lists before it only counts them.
pub(crate) const MAX_LISTED_BAD_ROWS: usize = 20;

/// How many events and children `procedure show` prints for people; `--json` has them all.
pub(crate) const MAX_SHOWN_ITEMS: usize = 10;
/// How much SQL it prints: this many lines, each of this length.
pub(crate) const MAX_SHOWN_SQL_LINES: usize = 20;
pub(crate) const MAX_SHOWN_SQL_CHARS: usize = 200;
/// The longest text in one cell of a list.
pub(crate) const MAX_CELL_CHARS: usize = 80;

/// How many procedures `procedure list` prints for people, without `--limit`.
pub(crate) const DEFAULT_LISTED_PROCEDURES: u32 = 50;

/// How long `conformance` waits for each answer, without `--timeout`.
pub(crate) const DATANODE_PATIENCE: Duration = Duration::from_secs(30);

/// How often a wait looks at its procedure, to report progress and trouble.
pub(crate) const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// How long a procedure may be blocked or retrying before a wait mentions it.
pub(crate) const QUIET_WAIT: Duration = Duration::from_secs(1);
/// How long a call in flight may still take after Ctrl-C or `--timeout`, so that its outcome can be told.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
/// How long `demo` and `dev` wait for their own processes.
pub(crate) const STARTUP_PATIENCE: Duration = Duration::from_secs(60);

/// How many rows `query` prints without `--limit`: for people, and as JSON.
pub(crate) const DEFAULT_SHOWN_QUERY_ROWS: u64 = 10_000;
pub(crate) const DEFAULT_QUERY_ROWS: u64 = 1_000_000;
pub(crate) const MAX_QUERY_ROWS: u64 = 1_000_000_000;
/// How long a ClickHouse query may take without `--timeout`.
pub(crate) const DEFAULT_WORKER_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const DEFAULT_POOL_SIZE: u32 = 4;
pub(crate) const MAX_POOL_SIZE: i64 = 64;

/// The most datanodes that `dev` runs.
pub(crate) const MAX_DEV_DATANODES: u64 = 64;
/// The most concurrent clients of `bench`.
pub(crate) const MAX_BENCH_CLIENTS: u64 = 4_096;
/// `bench alter-table` moves to a new table after this many changes: PostgreSQL counts dropped columns towards its 1,600.
pub(crate) const BENCH_ALTERS_PER_TABLE: u64 = 2_000;
/// The longest duration that a flag accepts, so that deadlines cannot overflow.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
/// How often a backup starts over after losing its leader.
pub(crate) const BACKUP_ATTEMPTS: usize = 5;
/// The most entries that a folder of migrations may have, how deep Flyway's may lie, and how much text they may hold.
pub(crate) const MAX_MIGRATION_ENTRIES: usize = 100_000;
pub(crate) const MAX_MIGRATION_DEPTH: usize = 16;
pub(crate) const MAX_MIGRATIONS_BYTES: usize = 1 << 30;
