//! The bounds of an outbox.

/// A region whose sinks have left this much unacknowledged takes no more rows.
pub const MAX_OUTBOX_BYTES: u64 = 256 << 20;
/// A page of an outbox ends with the chunk that takes it past either of these.
pub const PAGE_BYTES: u64 = 512 << 10;
pub const PAGE_CHUNKS: usize = 512;
/// A chunk ends with the record that takes it past this.
pub(super) const CHUNK_BYTES: usize = 128 << 10;
pub const MARKS_AT_ONCE: usize = 1000;
