//! A hook for metrics.

use std::time::Duration;

/// Hears of the commits of every term won through a [`Store`](crate::Store::with_observer). It is called between one
/// transaction and the next, so it must not block.
pub trait Observer: Send + Sync {
    /// A transaction that carried `writes` batches has applied. `took` includes its failed attempts.
    fn committed(&self, _writes: usize, _took: Duration) {}

    /// An attempt to commit failed or timed out, and will be repeated.
    fn commit_failed(&self) {}
}

impl Observer for () {}
