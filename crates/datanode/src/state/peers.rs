//! Takes an actor's accesses to their regions, on this node or on another.

use std::collections::HashMap;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_client::Client;
use metasrv_net::{Channel, Connector};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1::region_stream_service_client::RegionStreamServiceClient;
use metasrv_stream::regions::{Access, RegionsError, RegionsErrorKind, Reply, Request, Transport, WriteOp};
use metasrv_types::NodeId;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::wire;
use crate::Datanode;
use crate::limits::{
    PEER_CALL_TIMEOUT, PEER_CONNECT_TIMEOUT, PEER_LOOKUP_TIMEOUT, PEER_PING_PERIOD, PEER_PING_TIMEOUT,
    PEER_WHOLE_REGION_TIMEOUT,
};

type Result<T> = std::result::Result<T, RegionsError>;

/// Where the nodes' addresses come from.
pub(super) enum Directory {
    Leader(Client),
    Fixed(Vec<(NodeId, String)>),
}

pub(super) struct Peers {
    node: Datanode,
    directory: Directory,
    known: Mutex<HashMap<NodeId, Peer>>,
}

#[derive(Clone)]
struct Peer {
    address: String,
    service: RegionStreamServiceClient<Channel>,
    /// A call has failed since its address was looked up.
    is_doubted: bool,
}

impl Directory {
    async fn address(&self, node: NodeId) -> Result<String> {
        let addresses = match self {
            Self::Fixed(addresses) => addresses.clone(),
            Self::Leader(client) => {
                let failure = |cause: String| retry(format!("cannot look up the address of node {node}: {cause}"));
                let nodes = timeout(PEER_LOOKUP_TIMEOUT, client.nodes()).await;
                let nodes = nodes.map_err(|_| failure("no leader answers".to_owned()))?;
                let nodes = nodes.map_err(|error| failure(error.to_string()))?;
                nodes.into_iter().map(|node| (NodeId(node.id), node.address)).collect()
            }
        };
        let found = addresses.into_iter().find_map(|(id, address)| (id == node).then_some(address));
        found.ok_or_else(|| retry(format!("node {node} is not registered")))
    }
}

/// The way to another node. It connects at its first use.
pub(crate) fn peer_channel(node: NodeId, address: &str, connector: &Connector) -> std::result::Result<Channel, String> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| format!("node {node} advertises {address:?}, which is not HOST:PORT"))?
        .connect_timeout(PEER_CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PEER_PING_PERIOD)
        .keep_alive_timeout(PEER_PING_TIMEOUT);
    Ok(connector.channel(endpoint))
}

impl Peer {
    fn new(node: NodeId, address: String, connector: &Connector) -> Result<Self> {
        let channel = peer_channel(node, &address, connector).map_err(retry)?;
        let service = RegionStreamServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { address, service, is_doubted: false })
    }
}

impl Peers {
    pub fn new(node: Datanode, directory: Directory) -> Self {
        Self { node, directory, known: Mutex::default() }
    }

    async fn peer(&self, node: NodeId) -> Result<Peer> {
        let known = self.known.lock().get(&node).cloned();
        if let Some(peer) = known.clone().filter(|peer| !peer.is_doubted) {
            return Ok(peer);
        }
        let peer = match (self.directory.address(node).await, known) {
            (Ok(address), Some(peer)) if address == peer.address => peer,
            (Ok(address), _) => Peer::new(node, address, self.node.connector())?,
            // Rows keep flowing while there is no leader.
            (Err(_), Some(peer)) => peer,
            (Err(error), None) => return Err(error),
        };
        self.known.lock().insert(node, Peer { is_doubted: false, ..peer.clone() });
        Ok(peer)
    }

    async fn send(&self, route: Route, access: Access) -> Result<Reply> {
        let Peer { address, mut service, .. } = self.peer(route.node).await?;
        let patience = if covers_region(&access.request) { PEER_WHOLE_REGION_TIMEOUT } else { PEER_CALL_TIMEOUT };
        let request = wire::encode_access(self.node.admission().cluster_id, route, access);
        let answer = timeout(patience, service.access(request)).await;
        let status = match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("it does not answer"))) {
            Ok(response) => return wire::decode_reply(route.region, response.into_inner()),
            Err(status) => status,
        };
        if let Some(peer) = self.known.lock().get_mut(&route.node) {
            peer.is_doubted = true;
        }
        let is_too_large = status.code() == Code::OutOfRange;
        let kind = if is_too_large { RegionsErrorKind::BadData } else { RegionsErrorKind::Retry };
        let message = format!("node {} at {address}: {}", route.node, status.message());
        Err(RegionsError::new(kind, message).in_region(route.region))
    }
}

#[async_trait]
impl Transport for Peers {
    async fn access(&self, route: Route, access: Access) -> Result<Reply> {
        if route.node == self.node.id() {
            self.node.access(route.region, access).await
        } else {
            self.send(route, access).await
        }
    }
}

/// Whether the work grows with the region, and not with the request.
fn covers_region(request: &Request) -> bool {
    let Request::Write(batch) = request else { return false };
    batch.writes.iter().any(|write| matches!(write.op, WriteOp::Mark | WriteOp::Sweep | WriteOp::Truncate(_)))
}

fn retry(message: String) -> RegionsError {
    RegionsError::new(RegionsErrorKind::Retry, message)
}
