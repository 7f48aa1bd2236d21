//! Wakes the reads that wait on a region's outbox. A region that nobody watches has no entry.

use std::collections::HashMap;
use std::sync::Arc;

use metasrv_types::RegionId;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// For each region, its signal and how many watch it.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<RegionId, (Arc<Notify>, usize)>>);

pub(super) struct Watcher<'a> {
    all: &'a Watchers,
    region: RegionId,
    signal: Arc<Notify>,
}

impl Watchers {
    pub fn wake(&self, region: RegionId) {
        if let Some((signal, _)) = self.0.lock().get(&region) {
            signal.notify_waiters();
        }
    }

    pub(super) fn watch(&self, region: RegionId) -> Watcher<'_> {
        let mut all = self.0.lock();
        let (signal, count) = all.entry(region).or_default();
        *count += 1;
        Watcher { all: self, region, signal: signal.clone() }
    }
}

impl Watcher<'_> {
    /// Ends at the first wake after this call, even one that comes before it is polled.
    pub fn changed(&self) -> Notified<'_> {
        self.signal.notified()
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        let mut all = self.all.0.lock();
        match all.get_mut(&self.region) {
            Some((_, count)) if *count > 1 => *count -= 1,
            _ => drop(all.remove(&self.region)),
        }
    }
}
