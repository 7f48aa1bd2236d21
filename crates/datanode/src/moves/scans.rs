//! The scans that are under way, so that a region which has moved is not dropped from under them at once.

use std::collections::HashMap;

use metasrv_types::RegionId;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::fault::{Fault, Result};
use crate::limits::MOVE_SCAN_GRACE;

/// Each scan holds a receiver, and ends when it is sent anything.
#[derive(Default)]
pub(super) struct Scans(Mutex<HashMap<RegionId, watch::Sender<()>>>);

impl Scans {
    pub async fn run(&self, region: RegionId, scan: impl Future<Output = Result<()>>) -> Result<()> {
        let mut evicted = self.0.lock().entry(region).or_default().subscribe();
        let result = tokio::select! {
            result = scan => result,
            _ = evicted.changed() => Err(Fault::Stale("it has moved to another node".to_owned())),
        };
        drop(evicted);
        let mut all = self.0.lock();
        if all.get(&region).is_some_and(watch::Sender::is_closed) {
            all.remove(&region);
        }
        result
    }

    pub fn reads(&self, region: RegionId) -> bool {
        self.0.lock().contains_key(&region)
    }

    /// Waits for the region's scans, and ends those that take too long.
    pub async fn end(&self, region: RegionId) {
        let Some(scans) = self.0.lock().get(&region).cloned() else { return };
        if timeout(MOVE_SCAN_GRACE, scans.closed()).await.is_err() {
            scans.send_replace(());
        }
    }
}
