//! Every fixed bound of the framework. The adjustable ones are in [`Options`](crate::Options).

use std::time::Duration;

/// The largest dump of one procedure, or of all the children that one step starts.
pub const MAX_DUMP_BYTES: usize = 64 << 20;
/// The most SQL that one record keeps, counted as JSON; the rest is cut.
pub const MAX_SQL_BYTES: usize = 32 << 20;
/// The longest request id.
pub const MAX_REQUEST_ID_BYTES: usize = 200;
/// The most events kept for one procedure. Routine ones make way for newer ones.
pub const MAX_EVENTS: usize = 64;
/// The most warnings kept for one procedure, its children's included.
pub const MAX_WARNINGS: usize = 1_000;
/// The longest error, reason or requester that is stored, and the most SQL that a list shows; the rest is cut.
pub const MAX_TEXT_BYTES: usize = 4_096;
/// The most blockers named for one waiter.
pub const MAX_BLOCKERS: usize = 16;
/// The most waiters that may be letting others pass at once. Each is looked at whenever its key is released.
pub const MAX_PASSED_WAITERS: usize = 256;
/// How often in a row a step may [ask for more locks](crate::Status::Relock) before it counts as failed.
pub const MAX_RELOCKS: u32 = 100;
/// How long a pause waits for [`Procedure::before_pause`](crate::Procedure::before_pause).
pub const PAUSE_WAIT: Duration = Duration::from_secs(2);

/// A procedure with a larger dump runs off the async workers.
pub(crate) const LARGE_DUMP_BYTES: usize = 256 << 10;
/// Updates that a watcher may fall behind before it has to catch up from history.
pub(crate) const WATCH_BUFFER_UPDATES: usize = 4_096;
/// Results kept in memory, so that a wait that follows its submission reads nothing.
pub(crate) const RECENT_RESULTS: usize = 1_024;
pub(crate) const RECENT_RESULT_BYTES: u64 = 64 << 10;
/// Each trimmed procedure costs two deletes.
pub(crate) const TRIM_BATCH_PROCEDURES: usize = 50;

const _: () = assert!(2 * TRIM_BATCH_PROCEDURES <= metasrv_kv::MAX_WRITE_KEYS);
const _: () = assert!(MAX_DUMP_BYTES + MAX_SQL_BYTES < metasrv_kv::MAX_WRITE_BYTES);

/// Cuts `text` to [`MAX_TEXT_BYTES`], and marks the cut.
pub(crate) fn clip(text: impl AsRef<str>) -> String {
    let text = text.as_ref();
    match (0..=MAX_TEXT_BYTES.min(text.len())).rfind(|&end| text.is_char_boundary(end)) {
        Some(end) if end < text.len() => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}
