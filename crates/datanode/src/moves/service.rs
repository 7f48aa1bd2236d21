//! The RegionMove service: the leader's calls, and the target's fetches.

use metasrv_catalog::region::{MoveCall, RegionError, RegionErrorKind};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::region_move_service_server::{RegionMoveService, RegionMoveServiceServer};
use metasrv_types::{NodeId, RegionId};
use tonic::{Request, Response, Status};

use crate::Datanode;
use crate::log::{CallLog, move_action_name, procedure_of};
use crate::node::whole_node;
use crate::service::status;

pub(crate) struct MoveService(Datanode);

impl MoveService {
    pub fn server(node: Datanode) -> RegionMoveServiceServer<Self> {
        RegionMoveServiceServer::new(Self(node)).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[tonic::async_trait]
impl RegionMoveService for MoveService {
    async fn execute(&self, request: Request<v1::MoveCall>) -> Result<Response<v1::MoveCallResult>, Status> {
        let procedure = procedure_of(&request);
        let result = match MoveCall::try_from(request.into_inner()) {
            Ok(call) => {
                let log = CallLog::begin(procedure, self.0.id(), move_action_name(&call.action));
                let result = self.0.move_regions(call).await;
                log.end(&result);
                result
            }
            Err(error) => Err(RegionError::new(RegionErrorKind::Failed, format!("malformed call: {error}"))),
        };
        Ok(Response::new(result.into()))
    }

    async fn measure(&self, request: Request<v1::MeasureRequest>) -> Result<Response<v1::MeasureResponse>, Status> {
        let v1::MeasureRequest { cluster_id, node_id, all, region_ids } = request.into_inner();
        self.0.check_identity(&cluster_id, NodeId(node_id)).await.map_err(status)?;
        let sizes = self.0.sizes().await.map_err(|fault| status(whole_node(fault)))?;
        let bytes = match all {
            true => sizes.iter().map(|(region, bytes)| (region.0, *bytes)).collect(),
            false => region_ids.into_iter().filter_map(|id| Some((id, *sizes.get(&RegionId(id))?))).collect(),
        };
        Ok(Response::new(v1::MeasureResponse { total_bytes: sizes.values().sum(), bytes }))
    }

    async fn fetch(&self, request: Request<v1::MoveFetchRequest>) -> Result<Response<v1::MoveFetchResponse>, Status> {
        let request = request.into_inner();
        self.0.check_identity(&request.cluster_id, NodeId(request.node_id)).await.map_err(status)?;
        self.0.fetch(request).await.map(Response::new).map_err(status)
    }
}
