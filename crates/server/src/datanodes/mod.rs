//! The leader's calls to datanodes, over gRPC.
//!
//! Creates and drops are quick and many, so those of concurrent procedures travel to a node together. The other
//! actions may read every row, and go alone.

mod batch;
mod link;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_catalog::fleet::{ShardCall, ShardReply};
use metasrv_catalog::job::{ActorStatus, InputState, SourceDescription, SourceQuery, StreamCall};
use metasrv_catalog::region::{
    MoveCall, MoveProgress, NodeMarks, RegionAction, RegionCall, RegionError, RegionOutcome, RegionReport, StoreMark,
};
use metasrv_ddl::{Sizes, TextRow};
use metasrv_net::Connector;
use metasrv_procedure::ProcedureId;
use metasrv_proto::{PROCEDURE_METADATA_KEY, v1};
use metasrv_types::{NodeId, RegionId};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::batch::Batcher;
use self::link::Link;
use crate::limits::NODE_IDLE_TIMEOUT;

type Result<T> = std::result::Result<T, RegionError>;

/// The connections of one term, by address.
#[derive(Default)]
pub(crate) struct GrpcDatanodes {
    connector: Connector,
    peers: Mutex<HashMap<String, Peer>>,
}

#[derive(Clone)]
struct Peer {
    link: Arc<Link>,
    batcher: Batcher,
    used: Instant,
}

impl GrpcDatanodes {
    pub fn new(connector: Connector) -> Self {
        Self { connector, peers: Mutex::default() }
    }

    fn peer(&self, address: &str) -> Result<Peer> {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get_mut(address).filter(|peer| !peer.link.is_broken()) {
            peer.used = Instant::now();
            return Ok(peer.clone());
        }
        peers.retain(|_, peer| peer.used.elapsed() < NODE_IDLE_TIMEOUT);
        let link = Arc::new(Link::new(address, &self.connector)?);
        let peer = Peer { batcher: Batcher::spawn(link.clone()), link, used: Instant::now() };
        peers.insert(address.to_owned(), peer.clone());
        Ok(peer)
    }
}

fn inspect_request(
    cluster_id: &str,
    node: NodeId,
    regions: Option<&[RegionId]>,
    read_data: bool,
) -> v1::InspectRequest {
    v1::InspectRequest {
        cluster_id: cluster_id.to_owned(),
        node_id: node.0,
        all: regions.is_none(),
        region_ids: regions.unwrap_or_default().iter().map(|region| region.0).collect(),
        read_data,
    }
}

/// Tells the node's log which procedure calls, if this task is a procedure's.
fn naming_procedure<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    if let Some(id) = ProcedureId::current().and_then(|id| id.to_string().parse().ok()) {
        request.metadata_mut().insert(PROCEDURE_METADATA_KEY, id);
    }
    request
}

#[async_trait]
impl metasrv_ddl::Datanodes for GrpcDatanodes {
    async fn execute(&self, address: &str, call: RegionCall) -> Result<Vec<RegionOutcome>> {
        let Peer { link, batcher, .. } = self.peer(address)?;
        match call.action {
            RegionAction::Create(_) | RegionAction::Drop => batcher.execute((&call).into()).await,
            _ => batch::execute_alone(&link, (&call).into()).await,
        }
    }

    async fn inspect(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>> {
        self.peer(address)?.link.inspect(inspect_request(cluster_id, node, regions, false)).await
    }

    async fn inspect_data(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>> {
        self.peer(address)?.link.inspect(inspect_request(cluster_id, node, regions, true)).await
    }

    async fn exchange_marks(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        store: Option<StoreMark>,
    ) -> Result<NodeMarks> {
        let store_mark = store.as_ref().map(Into::into);
        let request = v1::ExchangeMarksRequest { cluster_id: cluster_id.to_owned(), node_id: node.0, store_mark };
        self.peer(address)?.link.exchange_marks(request).await
    }

    async fn scan(
        &self,
        address: &str,
        cluster_id: &str,
        route: Route,
        schema_version: u64,
        visit: &mut (dyn FnMut(TextRow) -> bool + Send),
    ) -> Result<bool> {
        let (node_id, region_id) = (route.node.0, route.region.0);
        let request = v1::ScanRowsRequest { cluster_id: cluster_id.to_owned(), node_id, region_id, schema_version };
        self.peer(address)?.link.scan(request, visit).await
    }

    async fn stream(&self, address: &str, call: StreamCall) -> Result<Vec<InputState>> {
        let request = naming_procedure(v1::StreamCall::from(&call));
        self.peer(address)?.link.about_jobs(|mut node| async move { node.execute(request).await }).await?.into()
    }

    async fn actors(&self, address: &str, cluster_id: &str, node: NodeId) -> Result<Vec<ActorStatus>> {
        let request = v1::ListActorsRequest { cluster_id: cluster_id.to_owned(), node_id: node.0 };
        self.peer(address)?.link.about_jobs(|mut node| async move { node.list_actors(request).await }).await?.into()
    }

    async fn describe(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        query: &SourceQuery,
    ) -> Result<SourceDescription> {
        let request =
            v1::DescribeSourceRequest { cluster_id: cluster_id.to_owned(), node_id: node.0, query: Some(query.into()) };
        self.peer(address)?.link.about_jobs(|mut node| async move { node.describe_source(request).await }).await?.into()
    }

    async fn move_regions(&self, address: &str, call: MoveCall) -> Result<MoveProgress> {
        self.peer(address)?.link.move_regions((&call).into()).await?.into()
    }

    async fn measure(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Sizes> {
        let v1::InspectRequest { cluster_id, node_id, all, region_ids, .. } =
            inspect_request(cluster_id, node, regions, false);
        let sizes =
            self.peer(address)?.link.measure(v1::MeasureRequest { cluster_id, node_id, all, region_ids }).await?;
        let regions = sizes.bytes.into_iter().map(|(region, bytes)| (RegionId(region), bytes)).collect();
        Ok(Sizes { total: sizes.total_bytes, regions })
    }

    async fn shards(&self, address: &str, call: ShardCall) -> Result<ShardReply> {
        self.peer(address)?.link.shards(&call).await
    }
}
