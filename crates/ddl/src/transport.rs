//! How a leader reaches datanodes. A server passes in gRPC, and the simulation its own network.

use std::collections::BTreeMap;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_catalog::fleet::{ShardCall, ShardReply};
use metasrv_catalog::job::{ActorStatus, InputState, SourceDescription, SourceQuery, StreamCall};
use metasrv_catalog::region::{
    MoveCall, MoveProgress, NodeMarks, RegionCall, RegionError, RegionErrorKind, RegionOutcome, RegionReport, StoreMark,
};
use metasrv_types::{NodeId, RegionId};

/// PostgreSQL's text form of each value of a row.
pub type TextRow = Vec<Option<String>>;

/// The bytes that a node's regions take.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub total: u64,
    /// One that takes no space of its own is left out.
    pub regions: BTreeMap<RegionId, u64>,
}

impl Sizes {
    pub fn of(&self, region: RegionId) -> u64 {
        self.regions.get(&region).copied().unwrap_or(0)
    }
}

/// The transport to datanodes. Every transport failure is [`RegionErrorKind::Unavailable`].
#[async_trait]
pub trait Datanodes: Send + Sync {
    /// An outcome for each region of the call, or one error for them all.
    async fn execute(&self, address: &str, call: RegionCall) -> Result<Vec<RegionOutcome>, RegionError>;

    /// What the node holds of these regions, or of all. With an empty list it is a probe, and must reach the engine.
    async fn inspect(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>, RegionError>;

    /// Like [`Self::inspect`], and has the node read the regions' data through, to find damage.
    async fn inspect_data(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>, RegionError> {
        self.inspect(address, cluster_id, node, regions).await
    }

    /// Has the node store the store's mark, if one is given, and returns the node's marks.
    async fn exchange_marks(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        store: Option<StoreMark>,
    ) -> Result<NodeMarks, RegionError>;

    /// Shows `visit` a region's rows until it returns false, and says whether it saw them all. Only a leader that was
    /// restored from a backup reads rows.
    async fn scan(
        &self,
        _address: &str,
        _cluster_id: &str,
        _route: Route,
        _schema_version: u64,
        _visit: &mut (dyn FnMut(TextRow) -> bool + Send),
    ) -> Result<bool, RegionError> {
        Err(RegionError::new(RegionErrorKind::Failed, "the datanode does not show its rows"))
    }

    /// Only a seal answers with states. Stream jobs are optional, so this and the next two refuse by default.
    async fn stream(&self, _address: &str, _call: StreamCall) -> Result<Vec<InputState>, RegionError> {
        Err(runs_no_jobs())
    }

    async fn actors(&self, _address: &str, _cluster_id: &str, _node: NodeId) -> Result<Vec<ActorStatus>, RegionError> {
        Err(runs_no_jobs())
    }

    async fn describe(
        &self,
        _address: &str,
        _cluster_id: &str,
        _node: NodeId,
        _query: &SourceQuery,
    ) -> Result<SourceDescription, RegionError> {
        Err(runs_no_jobs())
    }

    /// Moving regions is optional too.
    async fn move_regions(&self, _address: &str, _call: MoveCall) -> Result<MoveProgress, RegionError> {
        Err(RegionError::new(RegionErrorKind::Failed, "the datanode cannot move regions"))
    }

    /// So is telling the sizes of these regions, or of all.
    async fn measure(
        &self,
        _address: &str,
        _cluster_id: &str,
        _node: NodeId,
        _regions: Option<&[RegionId]>,
    ) -> Result<Sizes, RegionError> {
        Err(RegionError::new(RegionErrorKind::Failed, "the datanode does not tell its size"))
    }

    /// So is reaching the shards of fleets.
    async fn shards(&self, _address: &str, _call: ShardCall) -> Result<ShardReply, RegionError> {
        Err(RegionError::new(RegionErrorKind::Failed, "the datanode does not serve fleets"))
    }
}

fn runs_no_jobs() -> RegionError {
    RegionError::new(RegionErrorKind::Failed, "the datanode does not run stream jobs")
}
