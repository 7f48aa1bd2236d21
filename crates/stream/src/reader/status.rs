//! What a reader tells of itself. It outlasts the reader's attempts.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::{ActorState, ActorStatus, Job, Lsn, SnapshotAssignment, SnapshotStatus};
use metasrv_types::RegionId;
use parking_lot::Mutex;

use crate::Error;
use crate::health::Health;
use crate::host::idle_status;
use crate::source::Slot;

#[derive(Default)]
pub(super) struct Status(Mutex<State>);

#[derive(Default)]
struct State {
    snapshot: SnapshotAssignment,
    /// How many snapshots have been asked for, by anyone.
    requests: u64,
    /// Every region has the changes before this.
    reached: Lsn,
    slot: Option<Slot>,
    health: Health,
    waits: BTreeMap<RegionId, Error>,
}

/// Shows why a region holds the flow, until it is dropped.
pub(super) struct Waiting(Arc<Status>, RegionId);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.0.lock().waits.remove(&self.1);
    }
}

impl Status {
    pub fn resumed(&self, snapshot: &SnapshotAssignment, requests: u64) {
        let mut state = self.0.lock();
        (state.snapshot, state.requests) = (snapshot.clone(), requests);
    }

    /// A new slot may begin before where the old one had come.
    pub fn start_from(&self, lsn: Lsn, is_new_slot: bool) {
        let mut state = self.0.lock();
        state.reached = if is_new_slot { lsn } else { state.reached.max(lsn) };
    }

    pub fn requested(&self, requests: u64) {
        self.0.lock().requests = requests;
    }

    /// Whether a snapshot has been asked for, and no region has any of it.
    pub fn is_pending(&self) -> bool {
        let state = self.0.lock();
        state.snapshot.request < state.requests
    }

    pub fn confirmed(&self) -> Lsn {
        self.0.lock().slot.map_or(Lsn::default(), |slot| slot.confirmed)
    }

    /// A chunk or a marker is sunk.
    pub fn copied(&self, snapshot: &SnapshotAssignment) {
        let mut state = self.0.lock();
        state.snapshot.clone_from(snapshot);
        state.health.recovered();
    }

    /// Clears the last failure once the reader gets past where it failed, or reaches the end of the log.
    pub fn reached(&self, lsn: Lsn) {
        let mut state = self.0.lock();
        if lsn > state.reached || state.slot.is_some_and(|slot| lsn >= slot.log_end) {
            state.health.recovered();
        }
        state.reached = state.reached.max(lsn);
    }

    pub fn sampled(&self, slot: Slot) {
        let mut state = self.0.lock();
        state.slot = Some(slot);
        state.health.measured();
    }

    pub fn failed(&self, error: Error) {
        self.0.lock().health.failed(error);
    }

    pub fn waiting_for(self: &Arc<Self>, region: RegionId, reason: Error) -> Waiting {
        self.0.lock().waits.insert(region, reason);
        Waiting(self.clone(), region)
    }

    pub fn report(&self, job: &Job) -> ActorStatus {
        let State { snapshot, requests, reached, slot, health, waits } = &*self.0.lock();
        let has_copied = snapshot.ready && snapshot.splits.is_empty() && snapshot.request >= *requests;
        let status = ActorStatus {
            state: if has_copied { ActorState::Running } else { ActorState::Snapshotting },
            lag_bytes: slot.map_or(0, |slot| slot.log_end.0.saturating_sub(slot.confirmed.max(*reached).0)),
            retained_wal_bytes: slot.map_or(0, |slot| slot.retained_bytes),
            snapshot: (snapshot.splits_total > 0).then(|| SnapshotStatus {
                splits_done: snapshot.splits_total.saturating_sub(snapshot.splits.len() as u64),
                splits_total: snapshot.splits_total,
                rows_copied: snapshot.rows_copied,
            }),
            error: waits.values().next().cloned().map(Into::into),
            ..idle_status(job, job.actor().unwrap_or_default())
        };
        health.amend(status, "its source and its regions")
    }
}
