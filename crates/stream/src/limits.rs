//! The bounds on what actors hold and wait for.

use std::time::Duration;

/// How long a statement at a source waits for a lock, or a new slot for the transactions that are open.
pub(crate) const SOURCE_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const SOURCE_IDLE_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(90);
/// How long a description of a source may take in all. By default the leader waits longer, so it hears the cause.
pub(crate) const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(6);
pub(crate) const SOURCE_QUERY_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const SLOT_RELEASE_POLL: Duration = Duration::from_millis(2);
/// Well under any workable `wal_sender_timeout`.
pub(crate) const SLOT_FEEDBACK_INTERVAL: Duration = Duration::from_millis(250);
/// Received and not yet decoded. They may be large, and only their number is bounded.
pub(crate) const LOG_BUFFER_MESSAGES: usize = 128;
/// One poll of a driver ends with the row that takes it past either of these.
pub(crate) const POLL_BYTES: usize = 1 << 20;
pub(crate) const POLL_ROWS: usize = 4096;
/// How long a poll waits for the log while nothing is in flight, and while something is.
pub(crate) const IDLE_POLL_WAIT: Duration = Duration::from_millis(100);
pub(crate) const BUSY_POLL_WAIT: Duration = Duration::from_millis(10);
/// A reader merges the batches that wait for a region until they pass this.
pub(crate) const REGION_WRITE_BYTES: usize = 2 << 20;
/// A reader stops reading while this much is not yet stored on every region.
pub(crate) const WINDOW_BYTES: usize = 8 << 20;
pub(crate) const WINDOW_BATCHES: usize = 256;
pub(crate) const OUTBOX_FULL_PAUSE: Duration = Duration::from_millis(100);
/// How often the regions are told that the log has moved on without a change for them.
pub(crate) const IDLE_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const LAG_SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
pub(crate) const LAG_SAMPLES_PER_TABLE_CHECK: u64 = 5;
/// How long a measured lag counts as current. It outlasts the pause between two attempts.
pub(crate) const MEASUREMENT_LIFE: Duration = Duration::from_secs(3);
/// An actor that has neither measured nor failed for this long reports that as its error.
pub(crate) const SILENCE_PATIENCE: Duration = Duration::from_secs(10);
/// An actor shows as stopped once an error that may pass has lasted this long.
pub(crate) const PASSING_ERROR_PATIENCE: Duration = Duration::from_secs(3);
pub(crate) const MAX_SNAPSHOT_SPLITS: u64 = 16;
pub(crate) const MIN_SPLIT_PAGES: u64 = 128;
pub(crate) const SPLIT_SAMPLE_PAGES: u64 = 64;
/// A snapshot's chunks grow from this to a poll's size, as it learns how wide the rows are.
pub(crate) const FIRST_CHUNK_ROWS: usize = 256;
/// How many of the last transactions a chunk must be able to see.
pub(crate) const RECENT_TRANSACTIONS: usize = 4096;

const _: () = assert!(POLL_BYTES <= REGION_WRITE_BYTES && 2 * REGION_WRITE_BYTES <= WINDOW_BYTES);

pub(crate) const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
pub(crate) const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);
/// An actor that has not ended this long after it was told to is dropped.
pub(crate) const STOP_GRACE: Duration = Duration::from_millis(150);
/// The same when the leader stops it, since a repartition needs a table's regions level. The leader waits 4 s.
pub(crate) const SETTLE_GRACE: Duration = Duration::from_secs(3);

/// How long one read of an outbox waits for a record.
pub(crate) const OUTBOX_WAIT: Duration = Duration::from_secs(5);
/// A sink's write ends with the page that takes it past this.
pub(crate) const MAX_MERGED_BYTES: u64 = 2 << 20;
/// How often a merge with nothing to take reports why.
pub(crate) const MERGE_IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// Each acknowledgement costs a region a commit.
pub(crate) const ACKNOWLEDGE_INTERVAL: Duration = Duration::from_millis(200);
/// Leaves room, in a name of 255 bytes, for the side file's prefix and suffix.
pub(crate) const MAX_SINK_FILE_NAME_BYTES: usize = 240;
pub(crate) const FILE_TAIL_BYTES: usize = 128;
pub(crate) const SINK_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const SINK_IDLE_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(15);
