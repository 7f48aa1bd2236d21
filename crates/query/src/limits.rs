//! Every fixed bound of the engines.

use std::time::Duration;

/// A worker gets its query in one argument, and Linux admits 128 KiB.
pub const MAX_QUERY_BYTES: usize = 64 << 10;
/// About the most text that one run delivers.
pub const MAX_RESULT_BYTES: usize = 256 << 20;
/// What an engine may allocate, its copy of the tables included.
pub(crate) const MAX_MEMORY_BYTES: usize = 1 << 30;
/// The longest string that SQLite builds.
pub(crate) const MAX_VALUE_BYTES: i32 = 64 << 20;

/// SQLite sends a frame once it has about this much.
pub(crate) const FRAME_BYTES: usize = 64 << 10;
/// Frames that wait for a slow reader.
pub(crate) const BUFFERED_FRAMES: usize = 2;
/// SQLite reports progress, and notices a kill, once in this many instructions.
pub(crate) const STEPS_PER_CHECK: u16 = 1_000;

/// How often a run that waits for a place in its pool tries again.
pub(crate) const POOL_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// How long `clickhouse` may take to show that it has a local mode. A new download first unpacks itself.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker ends by itself this long after its time-out, should nobody be left to kill it.
pub(crate) const ORPHAN_GRACE: Duration = Duration::from_secs(5);
/// How much of a worker's standard error is read.
pub(crate) const MAX_DIAGNOSTIC_BYTES: usize = 1 << 20;
pub(crate) const MAX_POOL_NAME_BYTES: usize = 64;
