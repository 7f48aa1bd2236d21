//! Moves regions between nodes while they take writes.
//!
//! The source spools a snapshot of each region, and beside it every write that follows. The target fetches both and
//! runs the writes again, through the same rules, so that its outbox gets the same offsets. Only the regions' entries
//! are durable: if either process ends, or a write's outcome is unknown, the copy starts over.

mod audit;
mod chunk;
mod fetcher;
mod gather;
mod incoming;
mod outgoing;
mod pacer;
mod scans;
mod service;
mod spool;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use metasrv_catalog::region::{
    MoveAction, MoveCall, MovePhase, MoveProgress, MoveStep, RegionAction, RegionCall, RegionError, RegionErrorKind,
    RegionOutcome, RegionState,
};
use metasrv_stream::regions::state::StateChange;
use metasrv_stream::regions::{Access, Reply, Request};
use metasrv_types::RegionId;
use parking_lot::Mutex;

pub(crate) use self::audit::has_loose_key;
pub(crate) use self::chunk::{
    CopyChunk, CopyChunks, Pause, Transfer, check_final, export, export_read, receiving, store, values,
};
use self::gather::Gatherer;
use self::incoming::{Copier, Incoming};
use self::outgoing::Outgoing;
use self::scans::Scans;
pub(crate) use self::service::MoveService;
use crate::Datanode;
use crate::engine::{Pages, TextRow};
use crate::fault::{Fault, Result};
use crate::limits::REGIONS_AT_ONCE;
use crate::locks::RegionLocks;

/// A copy, with the id and the regions of its move.
type Kept = (String, Vec<RegionId>, Incoming);

#[derive(Default)]
pub(crate) struct Moves {
    /// Held from before a write until it is spooled, and while a snapshot is pinned.
    write_order: RegionLocks,
    /// Under each region of the group. A repartition has a copy for each node that gathers.
    outgoing: Mutex<HashMap<RegionId, Vec<Arc<Outgoing>>>>,
    /// Under the first region of the group. A call takes its copy out, and puts it back only if it can go on.
    incoming: Mutex<HashMap<RegionId, Kept>>,
    /// Held for the whole of a `Copy` or a `Finish`.
    pulls: RegionLocks,
    scans: Scans,
}

impl Moves {
    fn outgoing(&self, region: RegionId) -> Vec<Arc<Outgoing>> {
        self.outgoing.lock().get(&region).cloned().unwrap_or_default()
    }

    /// Ends the copy of a region that has changed in a way that the spool does not show.
    fn interrupt(&self, region: RegionId) {
        self.outgoing(region).iter().for_each(|outgoing| outgoing.close());
    }

    /// A repartition's barrier seals the jobs' inputs. Its copies do not mind, since they read the ledgers last.
    pub fn after_state_change(&self, region: RegionId, change: StateChange) {
        let minds = |copy: &&Arc<Outgoing>| copy.gatherer.is_none() || !matches!(change, StateChange::Seal(_));
        self.outgoing(region).iter().filter(minds).for_each(|copy| copy.close());
    }

    pub fn after_call(&self, call: &RegionCall, outcomes: &[RegionOutcome]) {
        let is_late =
            |error: &RegionError| matches!(error.kind, RegionErrorKind::StaleFence | RegionErrorKind::StaleTerm);
        for RegionOutcome { region, .. } in outcomes.iter().filter(|it| !it.result.as_ref().is_err_and(is_late)) {
            match call.action {
                RegionAction::Move(MoveStep::Seal | MoveStep::Close) => {
                    self.outgoing(*region).iter().for_each(|it| it.pacer.stop())
                }
                RegionAction::Move(MoveStep::Release) => self.interrupt(*region),
                RegionAction::Move(_) | RegionAction::Undo => {}
                _ => {
                    self.interrupt(*region);
                    self.incoming.lock().remove(region);
                }
            }
        }
    }

    pub fn close(&self) {
        self.outgoing.lock().values().flatten().for_each(|outgoing| outgoing.close());
    }

    /// Runs a write, and spools it if the region is being copied.
    async fn write<W, T, F: Future<Output = Result<T>>>(
        &self,
        region: RegionId,
        write: W,
        describe: fn(&W) -> CopyChunk,
        perform: impl FnOnce(W) -> F,
    ) -> Result<T> {
        let paced = self.outgoing(region);
        let mut _turns = Vec::new();
        for outgoing in &paced {
            _turns.push(outgoing.turn().await);
        }
        let _order = self.write_order.lock(region).await?;
        let mut copies = self.outgoing(region);
        copies.retain(|outgoing| outgoing.follows(region));
        let chunks: Vec<_> = copies.iter().map(|_| describe(&write)).collect();
        let result = perform(write).await;
        for (outgoing, chunk) in copies.iter().zip(chunks) {
            match result.as_ref().map(drop).map_err(Fault::kind) {
                Ok(()) => outgoing.record(region, chunk).await,
                Err(RegionErrorKind::Unavailable) => outgoing.close(),
                Err(_) => {}
            }
        }
        result
    }
}

impl Datanode {
    /// Runs a call as the RegionMove service does, to its end even if this future is dropped.
    pub async fn move_regions(&self, call: MoveCall) -> Result<MoveProgress, RegionError> {
        let node = self.clone();
        let ended = tokio::spawn(async move { node.move_here(&call).await }).await;
        ended.map_err(|error| RegionError::new(RegionErrorKind::Unavailable, Fault::from(error).to_string()))?
    }

    async fn move_here(&self, call: &MoveCall) -> Result<MoveProgress, RegionError> {
        self.check_identity(&call.cluster_id, call.node).await?;
        match (&call.action, call.regions.first()) {
            (MoveAction::Copy(source), Some(first)) => {
                self.copy(call, *first, || Copier::new(self, call, source).map(|it| Incoming::Copy(it.into()))).await
            }
            (MoveAction::Gather(plan), Some(first)) => {
                self.copy(call, *first, || Gatherer::new(self, call, plan).map(|it| Incoming::Gather(it.into()))).await
            }
            (MoveAction::Finish, Some(first)) => self.finish(call, *first).await,
            _ => self.take_steps(call.region_calls()).await.map(|()| MoveProgress::default()),
        }
    }

    /// The first goes alone, because it may create the region that hosts the others.
    async fn take_steps(&self, mut calls: Vec<RegionCall>) -> Result<(), RegionError> {
        let take = |call: RegionCall| async move {
            self.execute(call).await?.into_iter().try_for_each(|outcome| outcome.result.map(drop))
        };
        if calls.is_empty() {
            return Ok(());
        }
        take(calls.remove(0)).await?;
        stream::iter(calls).map(take).buffer_unordered(REGIONS_AT_ONCE).try_collect().await
    }

    async fn phase(&self, region: RegionId, move_id: &str) -> Result<Option<MovePhase>> {
        Ok(self.state(region).await?.and_then(|state| state.phase_in(move_id)))
    }

    async fn state(&self, region: RegionId) -> Result<Option<RegionState>> {
        Ok(self.engine().peek(region).await?.and_then(|entry| entry.state))
    }

    pub(crate) async fn put_rows(&self, region: RegionId, version: u64, rows: Vec<TextRow>) -> Result<()> {
        let put = |rows| self.engine().put(region, version, rows);
        let written = self.moves().write(region, rows, |rows| CopyChunk::Put(rows.clone()), put).await;
        written.inspect(|()| self.marks().note_write())
    }

    pub(crate) async fn access_region(&self, region: RegionId, access: Arc<Access>) -> Result<Reply> {
        let serve = |access| self.engine().access(region, access);
        if matches!(access.request, Request::Read { .. }) {
            return serve(access).await;
        }
        self.moves().write(region, access, |access| CopyChunk::Access(Access::clone(access)), serve).await
    }

    /// A scan that began before a seal goes on, since a sealed region holds all that it must return.
    pub(crate) async fn scan_rows(&self, region: RegionId, version: u64, pages: &Pages) -> Result<()> {
        let scan = async {
            self.state(region).await?.iter().try_for_each(RegionState::check_serves).map_err(Fault::Stale)?;
            self.engine().scan(region, version, pages).await
        };
        self.moves().scans.run(region, scan).await
    }

    /// Gives the scans of regions that have moved away some time to end, before the regions are dropped.
    pub(crate) async fn await_last_scans(&self, call: &RegionCall) {
        let scans = &self.moves().scans;
        let wait = |region: RegionId| async move {
            if self.state(region).await.is_ok_and(|state| state.is_some_and(|it| it.check_serves().is_err())) {
                scans.end(region).await;
            }
        };
        if call.action == RegionAction::Drop {
            let scanned: Vec<_> = call.regions.iter().map(|it| it.region).filter(|id| scans.reads(*id)).collect();
            join_all(scanned.into_iter().map(wait)).await;
        }
    }
}
