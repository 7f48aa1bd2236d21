//! The node's side of its regions' state tables: the leader's calls, and the accesses of actors.

mod peers;
mod service;
mod watchers;
pub(crate) mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, stream};
use metasrv_catalog::job::{InputState, StreamAction, StreamCall};
use metasrv_catalog::region::{Fence, RegionAction, RegionCall, RegionError, RegionErrorKind};
use metasrv_client::Client;
use metasrv_stream::regions::limits::MAX_OUTBOX_BYTES;
use metasrv_stream::regions::state::StateChange;
use metasrv_stream::regions::{Access, Regions, RegionsError, RegionsErrorKind, Reply, Request};
use metasrv_types::{JobId, NodeId, RegionId, StateTableId};
use tokio::time::{Instant, timeout_at};

use self::peers::Peers;
pub(crate) use self::service::StateService;
use self::watchers::Watchers;
use crate::Datanode;
use crate::directory::Addresses;
use crate::fault::Fault;
use crate::limits::{OUTBOX_WAIT, REGIONS_AT_ONCE};
use crate::locks::{RegionGuard, RegionLocks};
use crate::metrics::rows_in;

pub(crate) struct Streams {
    pub watchers: Watchers,
    jobs: RegionLocks,
    max_outbox_bytes: AtomicU64,
}

impl Default for Streams {
    fn default() -> Self {
        Self { watchers: Watchers::default(), jobs: RegionLocks::default(), max_outbox_bytes: MAX_OUTBOX_BYTES.into() }
    }
}

/// While it is held, no other fenced call about the job runs on this node.
pub struct JobGuard {
    _guard: RegionGuard,
}

impl Datanode {
    /// Runs an `Attach`, a `Seal` or a `Detach`, to its end even if this future is dropped.
    pub async fn stream_state(&self, call: StreamCall) -> Result<Vec<InputState>, RegionError> {
        let node = self.clone();
        let ended = tokio::spawn(async move { node.stream_state_here(call).await }).await;
        ended.map_err(|error| RegionError::new(RegionErrorKind::Unavailable, Fault::from(error).to_string()))?
    }

    /// Checks a call's node, term and floor, and raises the node's floor by it.
    pub async fn admit_stream(&self, call: &StreamCall) -> Result<(), RegionError> {
        self.admit(&call.cluster_id, call.node, call.fence, call.floor).await
    }

    pub(crate) async fn admit(
        &self,
        cluster: &str,
        node: NodeId,
        fence: Fence,
        floor: Fence,
    ) -> Result<(), RegionError> {
        self.execute(fencing(cluster, node, fence, floor, &[])).await.map(drop)
    }

    /// Admits a call about a job, and durably shuts out the job's calls with lower fences.
    pub async fn fence_job(&self, call: &StreamCall, job: JobId) -> Result<JobGuard, RegionError> {
        let id = RegionId(job.0);
        let guard = self.streams().jobs.lock(id).await;
        let guard = guard.map_err(|fault| RegionError::new(fault.kind(), format!("job {job}: {fault}")))?;
        for outcome in self.execute(fencing(&call.cluster_id, call.node, call.fence, call.floor, &[id])).await? {
            outcome.result?;
        }
        Ok(JobGuard { _guard: guard })
    }

    /// Every region of the cluster: this node's directly, and the others' at the addresses that `client` gives.
    pub fn regions(&self, client: Client) -> Arc<dyn Regions> {
        Arc::new(Peers::new(self.clone(), Addresses::Leader(client)))
    }

    /// Like [`Self::regions`], for a node without a leader.
    pub fn regions_at(&self, addresses: Vec<(NodeId, String)>) -> Arc<dyn Regions> {
        Arc::new(Peers::new(self.clone(), Addresses::Fixed(addresses)))
    }

    /// The size at which an outbox is full, for the cursors that are attached from now on.
    pub fn limit_outbox(&self, bytes: u64) {
        self.streams().max_outbox_bytes.store(bytes, Ordering::Relaxed);
    }

    async fn stream_state_here(&self, call: StreamCall) -> Result<Vec<InputState>, RegionError> {
        let max_outbox_bytes = self.streams().max_outbox_bytes.load(Ordering::Relaxed);
        let (state, change, regions) = match call.action.clone() {
            StreamAction::Attach { state, kind, regions } => {
                (state, StateChange::Attach { kind, max_outbox_bytes }, regions)
            }
            StreamAction::Seal { state, regions } => (state, StateChange::Seal(call.fence), regions),
            StreamAction::Detach { state, regions } => (state, StateChange::Detach, regions),
            _ => return Err(RegionError::new(RegionErrorKind::Failed, "the call is not about a state table")),
        };
        self.admit_stream(&call).await?;
        let call = &Arc::new(fencing(&call.cluster_id, call.node, call.fence, call.floor, &[]));
        let one = |region| async move {
            let changed = self.engine().change_state(call, region, state, change).await;
            self.moves().after_state_change(region, change);
            self.streams().watchers.wake(region);
            changed.map_err(|fault| fault.in_region(region))
        };
        let results: Vec<_> = stream::iter(regions).map(one).buffered(REGIONS_AT_ONCE).collect().await;
        results.into_iter().filter_map(Result::transpose).collect()
    }

    /// Serves an access to one of this node's regions, waiting for records if it asks to.
    async fn access(&self, region: RegionId, access: Access) -> Result<Reply, RegionsError> {
        let access = Arc::new(access);
        if access.request.wait().is_zero() {
            return self.access_now(region, access).await;
        }
        let deadline = Instant::now() + access.request.wait().min(OUTBOX_WAIT);
        let watcher = self.streams().watchers.watch(region);
        loop {
            let changed = watcher.changed();
            let reply = self.access_now(region, access.clone()).await?;
            if !reply.is_empty_page() || timeout_at(deadline, changed).await.is_err() {
                return Ok(reply);
            }
        }
    }

    async fn access_now(&self, region: RegionId, access: Arc<Access>) -> Result<Reply, RegionsError> {
        let node = self.clone();
        let task = tokio::spawn(async move {
            let wakes = matches!(access.request, Request::Write(_) | Request::OpenCursor);
            let rows = rows_in(&access.request);
            let reply = node.access_region(region, access).await;
            node.activity().rows_streamed.add(if reply.is_ok() { rows } else { 0 });
            if reply.is_ok() && rows > 0 {
                node.marks().note_write();
            }
            if wakes {
                node.streams().watchers.wake(region);
            }
            reply
        });
        task.await.unwrap_or_else(|error| Err(error.into())).map_err(|fault| refusal(fault).in_region(region))
    }
}

/// A region call that moves fences and does nothing else, since no change has its id.
fn fencing(cluster_id: &str, node: NodeId, fence: Fence, floor: Fence, regions: &[RegionId]) -> RegionCall {
    RegionCall {
        cluster_id: cluster_id.to_owned(),
        node,
        fence,
        floor,
        change_id: "(stream call)".to_owned(),
        action: RegionAction::Undo,
        regions: regions.iter().copied().map(Into::into).collect(),
        in_slices: false,
    }
}

fn refusal(fault: Fault) -> RegionsError {
    match fault {
        Fault::Stream(error) => error,
        other if other.is_transient() => RegionsError::new(RegionsErrorKind::Retry, other.to_string()),
        other => RegionsError::new(RegionsErrorKind::BadData, other.to_string()),
    }
}

/// The refusal of an actor or a leader that needs a region which is not here.
pub(crate) fn no_region() -> Fault {
    RegionsError::new(RegionsErrorKind::Gone, "this node does not hold it").into()
}

pub(crate) fn no_state_table(id: StateTableId) -> Fault {
    RegionsError::new(RegionsErrorKind::Gone, format!("it has no state table {id}")).into()
}

/// The refusal of a client's rows.
pub(crate) fn fed_by_source() -> Fault {
    let reason = "the table is fed by a source. Write the row there, or first run ALTER TABLE ... DROP CONNECTOR";
    Fault::misfit(None, reason)
}
