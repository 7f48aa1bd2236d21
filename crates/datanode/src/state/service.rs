//! The RegionStream service, by which actors on other nodes reach this one's regions.

use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::region_stream_service_server::{RegionStreamService, RegionStreamServiceServer};
use metasrv_types::{NodeId, RegionId};
use tonic::{Request, Response, Status};

use super::wire;
use crate::Datanode;
use crate::service::status;

pub(crate) struct StateService(Datanode);

impl StateService {
    pub fn server(node: Datanode) -> RegionStreamServiceServer<Self> {
        RegionStreamServiceServer::new(Self(node)).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[tonic::async_trait]
impl RegionStreamService for StateService {
    async fn access(
        &self,
        request: Request<v1::StateAccessRequest>,
    ) -> Result<Response<v1::StateAccessResponse>, Status> {
        let request = request.into_inner();
        self.0.check_identity(&request.cluster_id, NodeId(request.node_id)).await.map_err(status)?;
        let region = RegionId(request.region_id);
        let reply = self.0.access(region, wire::decode_access(request)?).await;
        Ok(Response::new(wire::encode_reply(reply)))
    }
}
