//! Takes an actor's accesses to their regions, on this node or on another.

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1::region_stream_service_client::RegionStreamServiceClient;
use metasrv_stream::regions::{Access, RegionsError, RegionsErrorKind, Reply, Request, Transport, WriteOp};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::wire;
use crate::Datanode;
use crate::directory::{Addresses, Directory, Peer};
use crate::limits::{PEER_CALL_TIMEOUT, PEER_WHOLE_REGION_TIMEOUT};

type Result<T> = std::result::Result<T, RegionsError>;

pub(super) struct Peers {
    node: Datanode,
    directory: Directory,
}

impl Peers {
    pub fn new(node: Datanode, addresses: Addresses) -> Self {
        Self { directory: Directory::new(addresses, node.connector()), node }
    }

    async fn send(&self, route: Route, access: Access) -> Result<Reply> {
        let peer = self.directory.peer(route.node).await;
        let Peer { address, channel, .. } = peer.map_err(|cause| RegionsError::new(RegionsErrorKind::Retry, cause))?;
        let mut service = RegionStreamServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let patience = if covers_region(&access.request) { PEER_WHOLE_REGION_TIMEOUT } else { PEER_CALL_TIMEOUT };
        let request = wire::encode_access(self.node.admission().cluster_id, route, access);
        let answer = timeout(patience, service.access(request)).await;
        let status = match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("it does not answer"))) {
            Ok(response) => return wire::decode_reply(route.region, response.into_inner()),
            Err(status) => status,
        };
        self.directory.note_failure(route.node);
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
