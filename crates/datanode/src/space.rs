//! The space that regions take, and what could be purged to free some.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::RegionError;
use metasrv_types::RegionId;
use tokio::time::Instant;

use crate::Datanode;
use crate::fault::{Fault, Result};
use crate::limits::SIZES_REUSE_FACTOR;

/// Ends the message of an engine that has run out of space.
macro_rules! way_to_space {
    () => {
        "Free some space there, or run DROP TABLE ... PURGE"
    };
}
pub(crate) use way_to_space;

type Sizes = Arc<BTreeMap<RegionId, u64>>;

#[derive(Default)]
pub(crate) struct Space {
    /// With the time until which they may be used. Whoever measures holds the lock.
    sizes: tokio::sync::Mutex<Option<(Instant, Sizes)>>,
    /// From the last heartbeat.
    pub purgeable: parking_lot::Mutex<Vec<String>>,
}

impl Space {
    pub fn name_purgeable(&self, error: &mut RegionError) {
        let tables = self.purgeable.lock();
        if error.message.ends_with(way_to_space!()) && !tables.is_empty() {
            error.message += &format!(
                ". Dropped tables have regions there: PURGE TABLE {}. See: metasrv table list --dropped",
                tables.join(", ")
            );
        }
    }
}

impl Datanode {
    /// It goes on if its caller gives up, so that the next caller finds the answer.
    pub(crate) async fn sizes(&self) -> Result<Sizes> {
        let node = self.clone();
        let measure = async move {
            let mut known = node.space().sizes.lock().await;
            if let Some((_, sizes)) = known.as_ref().filter(|(until, _)| Instant::now() < *until) {
                return Ok(sizes.clone());
            }
            let started = Instant::now();
            let sizes = Sizes::new(node.engine().sizes().await?.into_iter().collect());
            *known = Some((Instant::now() + started.elapsed() * SIZES_REUSE_FACTOR, sizes.clone()));
            Ok(sizes)
        };
        tokio::spawn(measure).await.map_err(Fault::from)?
    }

    /// Regions have come or gone.
    pub(crate) fn forget_sizes(&self) {
        if let Ok(mut known) = self.space().sizes.try_lock() {
            *known = None;
        }
    }
}
