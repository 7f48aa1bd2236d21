//! A gRPC proxy in front of datanodes. It stops a procedure at a step by catching the call that the step makes.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::Response;
use metasrv_proto::v1;
use metasrv_testing::{PATIENCE, free_address, until};
use prost::Message;
use tokio::runtime::Runtime;
use tonic::Status;
use tonic::transport::{Channel, Endpoint, Server};
use tower::ServiceExt;

/// After this long without a call, whatever the trap did not catch has ended.
const QUIET: Duration = Duration::from_millis(400);
/// A gRPC message follows a flag and its length.
const FRAME_HEADER_BYTES: usize = 5;

/// The calls to catch, and what becomes of them.
#[derive(Clone, Copy, Debug)]
pub struct Trap {
    /// An action as the protocol names it, such as `Apply`, or the method of a call that has no action.
    action: &'static str,
    node: Option<u64>,
    skipped: usize,
    fate: Fate,
}

#[derive(Clone, Copy, Debug)]
enum Fate {
    Held,
    Unanswered,
    Refused,
}

/// The call never arrives, and is never answered.
pub fn hold(action: &'static str) -> Trap {
    Trap { action, node: None, skipped: 0, fate: Fate::Held }
}

/// The call takes effect, and is never answered.
pub fn hold_reply(action: &'static str) -> Trap {
    Trap { fate: Fate::Unanswered, ..hold(action) }
}

/// The call is refused, as by a node whose storage is damaged.
pub fn refuse(action: &'static str) -> Trap {
    Trap { fate: Fate::Refused, ..hold(action) }
}

impl Trap {
    /// Lets the calls to other nodes pass, so that the step is half done.
    pub fn on(self, node: u64) -> Self {
        Self { node: Some(node), ..self }
    }

    /// Lets the first matching calls pass.
    pub fn after(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }
}

struct Watch {
    trap: Option<Trap>,
    matched: usize,
    last_call: Instant,
}

impl Watch {
    fn fate_of(&mut self, node: u64, action: &str) -> Option<Fate> {
        // The leader and the actors make these two calls all the time.
        if !["ListActors", "Access"].contains(&action) {
            self.last_call = Instant::now();
        }
        let trap = self.trap.filter(|trap| trap.action == action && trap.node.is_none_or(|only| only == node))?;
        self.matched += 1;
        (self.matched > trap.skipped).then_some(trap.fate)
    }
}

pub struct Relay {
    runtime: Runtime,
    watch: Arc<Mutex<Watch>>,
}

impl Relay {
    pub fn new() -> Self {
        let watch = Watch { trap: None, matched: 0, last_call: Instant::now() };
        Self { runtime: Runtime::new().unwrap(), watch: Arc::new(Mutex::new(watch)) }
    }

    /// Forwards to a node's address, and returns the address that the node is to advertise.
    pub fn serve(&self, node: u64, target: &str) -> String {
        let (address, watch, _entered) = (free_address(), self.watch.clone(), self.runtime.enter());
        let channel = Endpoint::from_shared(format!("http://{target}")).unwrap().connect_lazy();
        let routes = axum::Router::new().fallback(move |request| forward(node, channel, watch, request));
        self.runtime.spawn(Server::builder().add_routes(routes.into()).serve(address.parse().unwrap()));
        address
    }

    /// Runs `start`, and returns once the trap has caught a call. A caught call stays caught, and later calls pass.
    #[track_caller]
    pub fn catch<T>(&self, trap: Trap, start: impl FnOnce() -> T) -> T {
        *self.watch.lock().unwrap() = Watch { trap: Some(trap), matched: 0, last_call: Instant::now() };
        let started = start();
        until(PATIENCE, || {
            let watch = self.watch.lock().unwrap();
            watch.matched > trap.skipped && watch.last_call.elapsed() > QUIET
        });
        self.watch.lock().unwrap().trap = None;
        started
    }
}

async fn forward(node: u64, channel: Channel, watch: Arc<Mutex<Watch>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let action = action_of(head.uri.path(), body.get(FRAME_HEADER_BYTES..).unwrap_or_default());
    let fate = watch.lock().unwrap().fate_of(node, &action);
    let send = async {
        match channel.oneshot(Request::from_parts(head, tonic::body::Body::new(Body::from(body)))).await {
            Ok(response) => response.map(Body::new),
            Err(error) => Status::unavailable(error.to_string()).into_http(),
        }
    };
    match fate {
        None => return send.await,
        Some(Fate::Refused) => return Status::invalid_argument("the disk is damaged").into_http(),
        Some(Fate::Unanswered) => drop(to_bytes(send.await.into_body(), usize::MAX).await),
        Some(Fate::Held) => {}
    }
    std::future::pending().await
}

fn action_of(path: &str, message: &[u8]) -> String {
    fn name(action: Option<impl Debug>) -> String {
        action.map(|action| format!("{action:?}").split('(').take(1).collect()).unwrap_or_default()
    }
    match path.trim_start_matches("/metasrv.v1.") {
        "RegionService/Execute" => name(v1::ExecuteCallsRequest::decode(message).unwrap().calls.pop().unwrap().action),
        "ActorService/Execute" => name(v1::StreamCall::decode(message).unwrap().action),
        "RegionMoveService/Execute" => name(v1::MoveCall::decode(message).unwrap().action),
        other => other.rsplit('/').take(1).collect(),
    }
}
