//! The adapter against a node that the test plays by hand.

use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use metasrv_catalog::region::{Fence, RegionDone, RegionErrorKind};
use metasrv_ddl::Datanodes;
use metasrv_proto::v1::region_service_server::{RegionService, RegionServiceServer};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use super::*;
use crate::limits::{BATCH_BYTES, MAX_BATCH_CALLS};

type Reply<T> = std::result::Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, std::result::Result<T, Status>>;

/// One Execute request, to be answered by the test.
struct Batch {
    calls: Vec<v1::RegionCall>,
    results: mpsc::UnboundedSender<std::result::Result<v1::ExecuteCallsResponse, Status>>,
}

impl Batch {
    fn answer(&self, call: usize, result: Result<Vec<RegionOutcome>>) {
        let results = vec![v1::RegionCallResult::new(call as u32, result)];
        self.results.send(Ok(v1::ExecuteCallsResponse { results })).unwrap();
    }

    fn succeed(&self, call: usize) {
        self.answer(call, Ok(done(self.calls[call].regions[0].region_id)));
    }
}

struct Puppet(mpsc::UnboundedSender<Batch>);

#[async_trait]
impl RegionService for Puppet {
    type ExecuteStream = Stream<v1::ExecuteCallsResponse>;
    type InspectStream = Stream<v1::InspectResponse>;
    type ScanRowsStream = Stream<v1::ScanRowsResponse>;

    async fn execute(&self, request: Request<v1::ExecuteCallsRequest>) -> Reply<Self::ExecuteStream> {
        let (results, stream) = mpsc::unbounded_channel();
        let _ = self.0.send(Batch { calls: request.into_inner().calls, results });
        Ok(Response::new(UnboundedReceiverStream::new(stream).boxed()))
    }

    async fn identify(&self, _: Request<v1::IdentifyRequest>) -> Reply<v1::IdentifyResponse> {
        Err(Status::unimplemented("a leader knows its nodes"))
    }

    async fn exchange_marks(&self, _: Request<v1::ExchangeMarksRequest>) -> Reply<v1::ExchangeMarksResponse> {
        Err(Status::unimplemented("it keeps no marks"))
    }

    async fn inspect(&self, _: Request<v1::InspectRequest>) -> Reply<Self::InspectStream> {
        Err(Status::failed_precondition("this is node 9"))
    }

    async fn put_rows(&self, _: Request<v1::PutRowsRequest>) -> Reply<v1::PutRowsResponse> {
        Err(Status::unimplemented("a leader writes no rows"))
    }

    async fn scan_rows(&self, _: Request<v1::ScanRowsRequest>) -> Reply<Self::ScanRowsStream> {
        Err(Status::unimplemented("a leader reads no rows"))
    }
}

struct Bench {
    datanodes: Arc<GrpcDatanodes>,
    address: String,
}

impl Bench {
    async fn new() -> (Self, TcpListener) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        (Self { datanodes: Arc::default(), address: listener.local_addr().unwrap().to_string() }, listener)
    }

    async fn with_puppet() -> (Self, mpsc::UnboundedReceiver<Batch>) {
        let (bench, listener) = Self::new().await;
        let (sender, batches) = mpsc::unbounded_channel();
        let server = tonic::transport::Server::builder();
        tokio::spawn(server.serve_with_incoming(RegionServiceServer::new(Puppet(sender)), TcpIncoming::from(listener)));
        (bench, batches)
    }

    fn send(&self, call: RegionCall) -> JoinHandle<Result<Vec<RegionOutcome>>> {
        let (datanodes, address) = (self.datanodes.clone(), self.address.clone());
        tokio::spawn(async move { datanodes.execute(&address, call).await })
    }
}

fn call(action: RegionAction, region: u64) -> RegionCall {
    RegionCall {
        cluster_id: "cluster".to_owned(),
        node: NodeId(1),
        fence: Fence::default(),
        floor: Fence::default(),
        change_id: String::new(),
        action,
        regions: vec![RegionId(region).into()],
        in_slices: false,
    }
}

fn done(region: u64) -> Vec<RegionOutcome> {
    vec![RegionOutcome { region: RegionId(region), result: Ok(RegionDone::default()) }]
}

/// Sends the calls at once, answers each batch back to front, and returns the batches' sizes.
async fn batch_sizes(calls: Vec<RegionCall>) -> Vec<usize> {
    let (bench, mut batches) = Bench::with_puppet().await;
    let expected: Vec<_> = calls.iter().map(|call| Ok(done(call.regions[0].region.0))).collect();
    let answers = join_all(calls.into_iter().map(|call| bench.send(call)));
    let mut sizes = Vec::new();
    while sizes.iter().sum::<usize>() < expected.len() {
        let batch = batches.recv().await.unwrap();
        (0..batch.calls.len()).rev().for_each(|call| batch.succeed(call));
        sizes.push(batch.calls.len());
    }
    assert_eq!(answers.await.into_iter().map(|answer| answer.unwrap()).collect::<Vec<_>>(), expected);
    sizes
}

#[tokio::test]
async fn concurrent_drops_travel_together_and_each_gets_its_own_result() {
    let sizes = batch_sizes((0..2000).map(|region| call(RegionAction::Drop, region)).collect()).await;
    assert!(sizes.len() < 100 && sizes.iter().all(|&size| size <= MAX_BATCH_CALLS), "{sizes:?}");
}

#[tokio::test]
async fn a_batch_is_bounded_in_bytes() {
    let large = |region| RegionCall { change_id: "x".repeat(BATCH_BYTES / 2), ..call(RegionAction::Drop, region) };
    let sizes = batch_sizes((0..10).map(large).collect()).await;
    assert!(sizes.iter().all(|&size| size <= 2), "{sizes:?}");
}

#[tokio::test]
async fn other_actions_go_alone() {
    assert_eq!(batch_sizes((0..5).map(|region| call(RegionAction::Undo, region)).collect()).await, [1; 5]);
}

#[tokio::test]
async fn a_call_that_hangs_holds_up_no_other_and_is_withdrawn_with_its_caller() {
    let (bench, mut batches) = Bench::with_puppet().await;
    let (hung, beside) = (bench.send(call(RegionAction::Drop, 1)), bench.send(call(RegionAction::Drop, 2)));
    let first = batches.recv().await.unwrap();
    first.succeed(1);
    assert_eq!(beside.await.unwrap(), Ok(done(2)));

    let behind = bench.send(call(RegionAction::Drop, 3));
    batches.recv().await.unwrap().succeed(0);
    assert_eq!(behind.await.unwrap(), Ok(done(3)));

    assert!(!hung.is_finished());
    hung.abort();
    first.results.closed().await;
}

#[tokio::test]
async fn refusals_keep_their_kind_except_that_a_wrong_node_is_unavailable() {
    use RegionErrorKind::{BadData, StaleTerm, Unavailable, WrongNode};
    let (bench, mut batches) = Bench::with_puppet().await;
    for (sent, seen) in [(WrongNode, Unavailable), (StaleTerm, StaleTerm), (BadData, BadData)] {
        let answer = bench.send(call(RegionAction::Drop, 1));
        batches.recv().await.unwrap().answer(0, Err(RegionError::new(sent, "why")));
        assert_eq!(answer.await.unwrap(), Err(RegionError::new(seen, "why")));
    }
    let error = bench.datanodes.inspect(&bench.address, "cluster", NodeId(1), Some(&[])).await.unwrap_err();
    assert_eq!(error.kind, Unavailable);
    assert!(error.message.contains("this is node 9"), "{error}");
}

#[tokio::test]
async fn a_stream_that_ends_early_leaves_the_outcome_unknown() {
    let (bench, mut batches) = Bench::with_puppet().await;
    for end in [None, Some(Status::internal("crashed"))] {
        let answer = bench.send(call(RegionAction::Drop, 1));
        let batch = batches.recv().await.unwrap();
        end.into_iter().for_each(|status| batch.results.send(Err(status)).unwrap());
        drop(batch);
        assert_eq!(answer.await.unwrap().unwrap_err().kind, RegionErrorKind::Unavailable);
    }
}

#[tokio::test]
async fn a_frozen_node_and_a_dead_one_are_unavailable() {
    // The kernel completes connections to a listener that accepts none, as it does for a stopped process.
    let (bench, frozen) = Bench::new().await;
    let answers = [bench.send(call(RegionAction::Drop, 1)), bench.send(call(RegionAction::Undo, 2))];
    for answer in answers {
        assert_eq!(answer.await.unwrap().unwrap_err().kind, RegionErrorKind::Unavailable);
    }

    // Bound but not listening, so that connections are refused and nobody else takes the port.
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = dead.local_addr().unwrap().to_string();
    let error = bench.datanodes.execute(&address, call(RegionAction::Drop, 1)).await.unwrap_err();
    assert_eq!(error.kind, RegionErrorKind::Unavailable);
    assert!(error.message.contains(&address) && error.message.contains("refused"), "{error}");
    drop(frozen);
}
