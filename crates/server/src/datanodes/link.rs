//! One connection to one datanode, and what its failures mean to a procedure.

use std::error::Error as _;
use std::sync::OnceLock;

use futures::TryFutureExt;
use metasrv_catalog::fleet::{ShardCall, ShardReply};
use metasrv_catalog::region::{NodeMarks, RegionError, RegionErrorKind, RegionReport};
use metasrv_ddl::TextRow;
use metasrv_net::{Channel, Connector};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::actor_service_client::ActorServiceClient;
use metasrv_proto::v1::region_move_service_client::RegionMoveServiceClient;
use metasrv_proto::v1::region_service_client::RegionServiceClient;
use metasrv_proto::v1::shard_service_client::ShardServiceClient;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Response, Status, Streaming};

use super::{Result, naming_procedure};

/// A link that breaks fails all its calls at once, and is replaced. Left to itself, a channel would try to connect
/// for each queued call in turn.
pub(super) struct Link {
    address: String,
    client: RegionServiceClient<Channel>,
    actors: ActorServiceClient<Channel>,
    moves: RegionMoveServiceClient<Channel>,
    shards: ShardServiceClient<Channel>,
    broken: CancellationToken,
    cause: OnceLock<RegionError>,
}

impl Link {
    /// Connects on first use.
    pub fn new(address: &str, connector: &Connector) -> Result<Self> {
        let invalid = || RegionError::new(RegionErrorKind::Unavailable, format!("{address:?} is not HOST:PORT"));
        let channel = crate::peer::channel(connector, address).ok_or_else(invalid)?;
        let actors = ActorServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let moves = RegionMoveServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let shards = ShardServiceClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let client = RegionServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self {
            address: address.to_owned(),
            client,
            actors,
            moves,
            shards,
            broken: CancellationToken::new(),
            cause: OnceLock::new(),
        })
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_cancelled()
    }

    pub async fn execute(&self, calls: Vec<v1::RegionCall>) -> Result<Streaming<v1::ExecuteCallsResponse>> {
        let mut client = self.client.clone();
        let kind = |code| match code {
            Code::InvalidArgument | Code::OutOfRange => RegionErrorKind::Failed,
            _ => RegionErrorKind::Unavailable,
        };
        Ok(self
            .unless_broken(client.execute(naming_procedure(v1::ExecuteCallsRequest { calls })), kind)
            .await?
            .into_inner())
    }

    /// The next results of [`execute`](Self::execute), when some are still owed. The calls have begun, so whatever
    /// goes wrong leaves their outcome unknown.
    pub async fn results(&self, stream: &mut Streaming<v1::ExecuteCallsResponse>) -> Result<Vec<v1::RegionCallResult>> {
        let response = self.unless_broken(stream.message(), |_| RegionErrorKind::Unavailable).await?;
        Ok(response.ok_or_else(|| self.error(RegionErrorKind::Unavailable, "it left a call unanswered"))?.results)
    }

    pub async fn inspect(&self, request: v1::InspectRequest) -> Result<Vec<RegionReport>> {
        let mut client = self.client.clone();
        let kind = |code| match code {
            Code::Aborted => RegionErrorKind::Busy,
            Code::Internal | Code::InvalidArgument | Code::OutOfRange => RegionErrorKind::Failed,
            _ => RegionErrorKind::Unavailable,
        };
        let mut pages = self.unless_broken(client.inspect(request), kind).await?.into_inner();
        let mut reports = Vec::new();
        while let Some(page) = self.unless_broken(pages.message(), kind).await? {
            for report in page.reports {
                let invalid = |error| self.error(RegionErrorKind::Failed, &format!("its report is invalid: {error}"));
                reports.push(report.try_into().map_err(invalid)?);
            }
        }
        Ok(reports)
    }

    pub async fn exchange_marks(&self, request: v1::ExchangeMarksRequest) -> Result<NodeMarks> {
        let answer = self.optional(self.client.clone().exchange_marks(request), "the datanode keeps no marks").await?;
        let invalid = |error| self.error(RegionErrorKind::Failed, &format!("its marks are invalid: {error}"));
        answer.marks.unwrap_or_default().try_into().map_err(invalid)
    }

    pub async fn scan(&self, request: v1::ScanRowsRequest, mut visit: impl FnMut(TextRow) -> bool) -> Result<bool> {
        let (mut client, kind) = (self.client.clone(), |_| RegionErrorKind::Unavailable);
        let mut pages = self.unless_broken(client.scan_rows(request), kind).await?.into_inner();
        while let Some(page) = self.unless_broken(pages.message(), kind).await? {
            if !page.rows.into_iter().all(|row| visit(row.cells.into_iter().map(|cell| cell.text).collect())) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes a call to the Actor service, which a datanode need not have.
    pub async fn about_jobs<T, F>(&self, call: impl FnOnce(ActorServiceClient<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<Response<T>, Status>>,
    {
        self.optional(call(self.actors.clone()), "the datanode does not run stream jobs").await
    }

    pub async fn move_regions(&self, call: v1::MoveCall) -> Result<v1::MoveCallResult> {
        self.optional(self.moves.clone().execute(naming_procedure(call)), "the datanode cannot move regions").await
    }

    pub async fn measure(&self, request: v1::MeasureRequest) -> Result<v1::MeasureResponse> {
        self.optional(self.moves.clone().measure(request), "the datanode does not tell its size").await
    }

    pub async fn shards(&self, call: &ShardCall) -> Result<ShardReply> {
        let request = v1::ShardMessage { json: serde_json::to_vec(call).expect("a call serializes") };
        let answer = self.optional(self.shards.clone().execute(request), "the datanode does not serve fleets").await?;
        let invalid = |error| self.error(RegionErrorKind::Failed, &format!("its answer is invalid: {error}"));
        serde_json::from_slice(&answer.json).map_err(invalid)?
    }

    /// Awaits a call to a service that the node may lack, which `absence` then says.
    async fn optional<T>(
        &self,
        call: impl Future<Output = std::result::Result<Response<T>, Status>>,
        absence: &'static str,
    ) -> Result<T> {
        let answer = call.map_err(|status| match status.code() {
            Code::Unimplemented => Status::unimplemented(absence),
            _ => status,
        });
        let kind = |code| match code {
            Code::Unimplemented | Code::InvalidArgument | Code::OutOfRange => RegionErrorKind::Failed,
            _ => RegionErrorKind::Unavailable,
        };
        Ok(self.unless_broken(answer, kind).await?.into_inner())
    }

    /// Awaits a step of a call. `kind` says what a status from the node itself means.
    async fn unless_broken<T>(
        &self,
        step: impl Future<Output = std::result::Result<T, Status>>,
        kind: impl Fn(Code) -> RegionErrorKind,
    ) -> Result<T> {
        let status = match self.broken.run_until_cancelled(step).await {
            Some(Ok(value)) => return Ok(value),
            Some(Err(status)) => status,
            None => return Err(self.cause.get().expect("a link breaks with a cause").clone()),
        };
        // Only a status made by the local transport has a source.
        let Some(cause) = std::iter::successors(status.source(), |&cause| cause.source()).last() else {
            return Err(self.error(kind(status.code()), status.message()));
        };
        let error = self.error(RegionErrorKind::Unavailable, &cause.to_string());
        if status.code() == Code::Unavailable {
            self.cause.get_or_init(|| error.clone());
            self.broken.cancel();
        }
        Err(error)
    }

    fn error(&self, kind: RegionErrorKind, cause: &str) -> RegionError {
        RegionError::new(kind, format!("the call to {} failed: {cause}", self.address))
    }
}
