//! The limits of objects and statements. Those on names, columns and index keys are PostgreSQL's.

/// The longest name or enum label.
pub const MAX_NAME_BYTES: usize = 63;
/// The columns that a table may ever have had: as in PostgreSQL, dropped ones count.
pub const MAX_TABLE_COLUMNS: usize = 1600;
/// The constraints and indexes of a table, together.
pub const MAX_TABLE_CONSTRAINTS: usize = 1000;
pub const MAX_TABLE_REGIONS: usize = 4096;
/// The columns of an index or a key, included ones too.
pub const MAX_KEY_COLUMNS: usize = 32;
pub const MAX_ENUM_LABELS: usize = 10_000;
pub const MAX_COMMENT_BYTES: usize = 64 << 10;
pub const MAX_ALTER_ACTIONS: usize = 2000;
pub const MAX_INSERT_ROWS: usize = 100_000;
/// The values of one `INSERT` once defaults and padding are filled in, which can make a short statement very large.
pub const MAX_INSERT_BYTES: usize = 24 << 20;
/// The names in one `DROP` or `TRUNCATE`.
pub const MAX_STATEMENT_NAMES: usize = 1000;
/// The objects that one transaction edits or restarts.
pub const MAX_CHANGE_EDITS: usize = 100_000;
/// The stored size of one transaction's plan: its objects, its work on regions, and its inserted rows.
pub const MAX_CHANGE_BYTES: usize = 60 << 20;
/// The logical tables on one physical table. Creates that run side by side do not count each other.
pub const MAX_LOGICAL_TABLES: usize = 5_000;
/// The URL of a source or a sink.
pub const MAX_URL_BYTES: usize = 2048;
/// The name of a secret, or the path of a sink's file. It leaves room for a suffix within a file system's 255.
pub const MAX_FILE_NAME_BYTES: usize = 200;

const _: () = assert!(MAX_ALTER_ACTIONS >= MAX_TABLE_COLUMNS, "one statement can alter every column");
const _: () = assert!(MAX_CHANGE_EDITS > MAX_LOGICAL_TABLES, "one change moves a region with all that it hosts");

/// The terms of the store, and the runs of a datanode, whose last marks are kept.
pub const MAX_HISTORY_EPOCHS: usize = 64;

/// The earlier names by which a table's history is found.
pub const MAX_FORMER_NAMES: usize = 8;
