//! The Region service: messages in and out of a [`Datanode`].

use std::sync::Arc;

use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{StreamExt, TryStreamExt};
use metasrv_catalog::region::{Admission, RegionCall, RegionError, RegionErrorKind, RegionOutcome, StoreMark};
use metasrv_proto::status::bounded;
use metasrv_proto::v1;
use metasrv_proto::v1::region_service_server::RegionService;
use metasrv_types::{NodeId, RegionId};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status};

use crate::Datanode;
use crate::engine::{Page, Pages};
use crate::fault::{Fault, Misfit};
use crate::limits::{MAX_RUNNING_CALLS, PAGE_REPORTS};
use crate::log::{CallLog, procedure_of};
use crate::metrics::action_name;
use crate::node::whole_node;

type Answer<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub(crate) struct Service {
    node: Datanode,
    running: Arc<Semaphore>,
}

impl Service {
    pub fn new(node: Datanode) -> Self {
        Self { node, running: Arc::new(Semaphore::new(MAX_RUNNING_CALLS)) }
    }

    async fn call(self, call: v1::RegionCall, procedure: Option<String>) -> Result<Vec<RegionOutcome>, RegionError> {
        let Ok(_permit) = self.running.try_acquire() else {
            let message = format!("node {} is already running {MAX_RUNNING_CALLS} calls", self.node.id());
            return Err(RegionError::new(RegionErrorKind::Busy, message));
        };
        let call = RegionCall::try_from(call)
            .map_err(|error| RegionError::new(RegionErrorKind::Failed, format!("malformed call: {error}")))?;
        // A batch mixes procedures, so it names none. Its calls are made under their own procedures' change ids.
        let procedure = procedure.unwrap_or_else(|| call.change_id.clone());
        let action = action_name(&call.action);
        let log = CallLog::begin(Some(procedure), self.node.id(), action);
        let result = self.node.activity().record_call(action, self.node.execute(call)).await;
        log.end_on_regions(&result);
        result
    }

    async fn check_identity(&self, cluster_id: &str, node: u64) -> Result<(), Status> {
        self.node.check_identity(cluster_id, NodeId(node)).await.map_err(status)
    }
}

#[tonic::async_trait]
impl RegionService for Service {
    type ExecuteStream = Stream<v1::ExecuteCallsResponse>;
    type InspectStream = Stream<v1::InspectResponse>;
    type ScanRowsStream = Stream<v1::ScanRowsResponse>;

    async fn execute(&self, request: Request<v1::ExecuteCallsRequest>) -> Answer<Self::ExecuteStream> {
        let (procedure, calls) = (procedure_of(&request), request.into_inner().calls);
        let count = calls.len().max(1);
        let results = (0..).zip(calls).map(|(position, call)| {
            let (service, procedure) = (self.clone(), procedure.clone());
            async move { v1::RegionCallResult::new(position, service.call(call, procedure).await) }
        });
        let ended = results.collect::<FuturesUnordered<_>>().ready_chunks(count);
        Ok(Response::new(ended.map(|results| v1::ExecuteCallsResponse { results }).map(Ok).boxed()))
    }

    async fn identify(&self, _: Request<v1::IdentifyRequest>) -> Answer<v1::IdentifyResponse> {
        let Admission { cluster_id, node, floor } = self.node.admission();
        let floor = Some(v1::Fence { term: floor.term, sequence: floor.sequence });
        Ok(Response::new(v1::IdentifyResponse { cluster_id, node_id: node.0, floor, runs_steps: true }))
    }

    async fn exchange_marks(&self, request: Request<v1::ExchangeMarksRequest>) -> Answer<v1::ExchangeMarksResponse> {
        let v1::ExchangeMarksRequest { cluster_id, node_id, store_mark } = request.into_inner();
        self.node.admission().check_identity(&cluster_id, NodeId(node_id)).map_err(status)?;
        if let Some(mark) = store_mark.map(StoreMark::try_from).transpose()? {
            self.node.marks().note_store_mark(mark);
            // The leader hangs up once another node has answered.
            let node = self.node.clone();
            let stored = tokio::spawn(async move { node.marks().update(node.engine()).await }).await;
            stored.unwrap_or_else(|error| Err(error.into())).map_err(|fault| status(whole_node(fault)))?;
        }
        Ok(Response::new(v1::ExchangeMarksResponse { marks: Some((&self.node.marks().durable()).into()) }))
    }

    async fn inspect(&self, request: Request<v1::InspectRequest>) -> Answer<Self::InspectStream> {
        let v1::InspectRequest { cluster_id, node_id, all, region_ids, read_data } = request.into_inner();
        self.check_identity(&cluster_id, node_id).await?;
        let named: Vec<_> = region_ids.into_iter().map(RegionId).collect();
        let regions = self.node.regions_to_inspect((!all).then_some(&named)).await.map_err(status)?;
        let node = self.node.clone();
        let pages = stream::iter(regions).chunks(PAGE_REPORTS).then(move |regions| {
            let node = node.clone();
            async move { node.reports(&regions, read_data).await }
        });
        let pages = pages.map_ok(|reports| v1::InspectResponse { reports: reports.iter().map(Into::into).collect() });
        Ok(Response::new(pages.map_err(status).boxed()))
    }

    async fn put_rows(&self, request: Request<v1::PutRowsRequest>) -> Answer<v1::PutRowsResponse> {
        let v1::PutRowsRequest { cluster_id, node_id, region_id, schema_version, rows } = request.into_inner();
        self.check_identity(&cluster_id, node_id).await?;
        let (node, region) = (self.node.clone(), RegionId(region_id));
        let count = rows.len();
        let rows = rows.into_iter().map(v1::RegionRow::into_texts).collect();
        let written = tokio::spawn(async move { node.put_checked(region, schema_version, rows).await }).await;
        self.node.streams().watchers.wake(region);
        let refusal = match written.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => {
                self.node.activity().rows_put.add(count);
                None
            }
            Err(Fault::Misfit(Misfit { row, column, reason, .. })) => {
                Some(v1::RowRefusal { row: row.try_into().unwrap_or(u32::MAX), column, reason })
            }
            Err(stale @ Fault::Stale(_)) => return Err(rows_status(stale, region)),
            Err(fault) => {
                let mut error = fault.in_region(region);
                self.node.space().name_purgeable(&mut error);
                return Err(status(error));
            }
        };
        Ok(Response::new(v1::PutRowsResponse { refusal }))
    }

    async fn scan_rows(&self, request: Request<v1::ScanRowsRequest>) -> Answer<Self::ScanRowsStream> {
        let v1::ScanRowsRequest { cluster_id, node_id, region_id, schema_version } = request.into_inner();
        self.check_identity(&cluster_id, node_id).await?;
        let (node, region) = (self.node.clone(), RegionId(region_id));
        let (sender, receiver) = mpsc::channel(1);
        let scan = tokio::spawn(async move { node.scan_rows(region, schema_version, &Pages(sender)).await });
        // The stream ends as the task did, so that a scan cut short never looks complete.
        let end = async { scan.await.unwrap_or_else(|error| Err(error.into())).err().map(Err) };
        let pages = ReceiverStream::new(receiver).map(Ok).chain(stream::once(end).filter_map(std::future::ready));
        let node = self.node.clone();
        let message = move |page: Page| {
            node.activity().rows_scanned.add(page.rows.len());
            v1::ScanRowsResponse { rows: page.rows.into_iter().map(v1::RegionRow::from_iter).collect() }
        };
        Ok(Response::new(pages.map_ok(message).map_err(move |fault| rows_status(fault, region)).boxed()))
    }
}

pub(crate) fn rows_status(fault: Fault, region: RegionId) -> Status {
    match fault {
        Fault::Stale(_) => bounded(Code::FailedPrecondition, fault.in_region(region).message),
        other => status(other.in_region(region)),
    }
}

pub(crate) fn status(error: RegionError) -> Status {
    let code = match error.kind {
        RegionErrorKind::Unavailable => Code::Unavailable,
        RegionErrorKind::Busy => Code::Aborted,
        RegionErrorKind::WrongNode | RegionErrorKind::StaleTerm | RegionErrorKind::StaleFence => {
            Code::FailedPrecondition
        }
        RegionErrorKind::BadData | RegionErrorKind::Failed => Code::Internal,
    };
    bounded(code, error.message)
}
