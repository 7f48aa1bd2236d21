//! One fair lock for each region that is in use.

use std::collections::HashMap;
use std::sync::Arc;

use metasrv_types::RegionId;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::fault::{Fault, Result};
use crate::limits::REGION_WAIT;

#[derive(Clone, Default)]
pub(crate) struct RegionLocks {
    slots: Arc<Mutex<HashMap<RegionId, Slot>>>,
}

#[derive(Default)]
struct Slot {
    lock: Arc<tokio::sync::Mutex<()>>,
    tickets: usize,
}

/// Keeps a region's slot for its holder or a waiter.
struct Ticket {
    locks: RegionLocks,
    region: RegionId,
}

pub(crate) struct RegionGuard {
    // Released before the ticket, or a new slot could be locked while this one still is.
    _guard: OwnedMutexGuard<()>,
    ticket: Ticket,
}

impl RegionGuard {
    /// Whether another request waits for the region.
    pub fn is_awaited(&self) -> bool {
        let Ticket { locks, region } = &self.ticket;
        locks.slots.lock().get(region).is_some_and(|slot| slot.tickets > 1)
    }
}

impl RegionLocks {
    pub async fn lock(&self, region: RegionId) -> Result<RegionGuard> {
        let (ticket, lock) = self.ticket(region);
        match tokio::time::timeout(REGION_WAIT, lock.lock_owned()).await {
            Ok(guard) => Ok(RegionGuard { _guard: guard, ticket }),
            Err(_) => Err(Fault::busy("an earlier request is still at work on it")),
        }
    }

    pub fn try_lock(&self, region: RegionId) -> Option<RegionGuard> {
        let (ticket, lock) = self.ticket(region);
        Some(RegionGuard { _guard: lock.try_lock_owned().ok()?, ticket })
    }

    fn ticket(&self, region: RegionId) -> (Ticket, Arc<tokio::sync::Mutex<()>>) {
        let mut slots = self.slots.lock();
        let slot = slots.entry(region).or_default();
        slot.tickets += 1;
        (Ticket { locks: self.clone(), region }, slot.lock.clone())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut slots = self.locks.slots.lock();
        if let Some(slot) = slots.get_mut(&self.region) {
            slot.tickets -= 1;
            if slot.tickets == 0 {
                slots.remove(&self.region);
            }
        }
    }
}
