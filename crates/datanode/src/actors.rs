//! The Actor service: the leader's calls about jobs, admitted and then handed to the regions or to the actors' host.

use metasrv_catalog::job::{InputState, SourceQuery, StreamAction, StreamCall};
use metasrv_catalog::region::{RegionError, RegionErrorKind};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1::actor_service_server::{ActorService, ActorServiceServer};
use metasrv_proto::{InvalidMessage, v1};
use metasrv_stream::Host;
use metasrv_types::NodeId;
use tonic::{Request, Response, Status};

use crate::Datanode;
use crate::log::{CallLog, procedure_of, stream_action_name};

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Actors {
    node: Datanode,
    host: Host,
}

impl Actors {
    pub fn server(node: Datanode, host: Host) -> ActorServiceServer<Self> {
        ActorServiceServer::new(Self { node, host }).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    async fn run_logged(&self, request: Request<v1::StreamCall>) -> Result<Vec<InputState>, RegionError> {
        let procedure = procedure_of(&request);
        let call = StreamCall::try_from(request.into_inner()).map_err(malformed)?;
        let log = CallLog::begin(procedure, self.node.id(), stream_action_name(&call.action));
        let result = self.run(call).await;
        log.end(&result);
        result
    }

    async fn run(&self, call: StreamCall) -> Result<Vec<InputState>, RegionError> {
        let _guard = match &call.action {
            StreamAction::Attach { .. } | StreamAction::Seal { .. } | StreamAction::Detach { .. } => {
                return self.node.stream_state(call).await;
            }
            // These calls' effects outlive the process, so their fences must be stored too.
            StreamAction::Provision(job) | StreamAction::Release { job, .. } => {
                Some(self.node.fence_job(&call, job.id).await?)
            }
            StreamAction::Build(_) | StreamAction::Start(_) | StreamAction::Stop { .. } => {
                self.node.admit_stream(&call).await?;
                None
            }
        };
        self.host.execute(&call).await?;
        Ok(Vec::new())
    }
}

#[tonic::async_trait]
impl ActorService for Actors {
    async fn execute(&self, request: Request<v1::StreamCall>) -> Answer<v1::StreamCallResult> {
        Ok(Response::new(self.run_logged(request).await.into()))
    }

    async fn list_actors(&self, request: Request<v1::ListActorsRequest>) -> Answer<v1::ListActorsResponse> {
        let v1::ListActorsRequest { cluster_id, node_id } = request.into_inner();
        let admitted = self.node.check_identity(&cluster_id, NodeId(node_id)).await;
        Ok(Response::new(admitted.map(|()| self.host.actors()).into()))
    }

    async fn describe_source(&self, request: Request<v1::DescribeSourceRequest>) -> Answer<v1::DescribeSourceResponse> {
        let v1::DescribeSourceRequest { cluster_id, node_id, query } = request.into_inner();
        let describe = async {
            self.node.check_identity(&cluster_id, NodeId(node_id)).await?;
            self.host.describe(&SourceQuery::try_from(query.unwrap_or_default()).map_err(malformed)?).await
        };
        Ok(Response::new(describe.await.into()))
    }
}

fn malformed(error: InvalidMessage) -> RegionError {
    RegionError::new(RegionErrorKind::Failed, format!("malformed call: {error}"))
}
