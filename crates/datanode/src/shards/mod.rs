//! The Shard service: runs a leader's orders on the sites of fleets. A datanode stores nothing about them, so any
//! datanode can take a site over.
//!
//! | Module | Holds |
//! |---|---|
//! | `link` | connections, and what PostgreSQL's errors mean |
//! | `record` | the schema `metasrv` at a site, and the fence in it |
//! | `run`, `alone`, `rehearsal` | a file's statements: in a transaction, outside one, and on trial |
//! | `watch` | what a statement is waiting for, and when it gives way |
//! | `survey` | what a site holds |

mod alone;
mod link;
mod record;
mod rehearsal;
mod run;
mod survey;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use metasrv_catalog::fleet::{Cause, Order, ShardCall, ShardReply, ShardRequest, ShardRun, Stop, Ticket, fleet_key};
use metasrv_catalog::job::Connection;
use metasrv_catalog::region::{RegionError, RegionErrorKind};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::shard_service_server::{ShardService, ShardServiceServer};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status};

use self::link::{Halt, Link, Links, Result};
use self::run::{Runner, Staged};
use self::watch::Watch;
use crate::Datanode;
use crate::limits::{SHARD_CALL_SLICE, SHARD_LEADER_SILENCE};

/// A PostgreSQL database, as one fleet uses it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Site {
    fleet: String,
    connection: Connection,
}

#[derive(Clone)]
pub(crate) struct Shards {
    node: Datanode,
    links: Links,
    /// The last order for each site, until its leader stops asking.
    orders: Arc<Mutex<BTreeMap<Site, Running>>>,
}

type Running = (Arc<Errand>, AbortHandle);

/// One order, and how it stands.
struct Errand {
    ticket: Ticket,
    asked: Mutex<Instant>,
    watch: Watch,
    outcome: SetOnce<ShardReply>,
    staged: tokio::sync::Mutex<Option<(Link, Staged)>>,
}

impl Shards {
    pub fn server(node: Datanode, secrets: Option<PathBuf>) -> ShardServiceServer<Self> {
        let shards = Self { node, links: Links::new(secrets), orders: Arc::default() };
        ShardServiceServer::new(shards).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    async fn answer(&self, call: ShardCall) -> Result<ShardReply, RegionError> {
        let ShardCall { cluster_id, node, fleet, connection, request } = call;
        self.node.admission().check_identity(&cluster_id, node)?;
        let site = Site { fleet: fleet_key(&cluster_id, fleet), connection };
        let ticket = match request {
            ShardRequest::Survey(survey) => {
                let report = survey::run(&self.links, &site, &survey).await;
                return Ok(report.map_or_else(|Halt(stop)| ShardReply::Stopped(*stop), ShardReply::Report));
            }
            ShardRequest::Start { ticket, floor, order } => {
                self.node.admit(&cluster_id, node, ticket.fence, floor).await?;
                self.start(&site, ticket, order);
                ticket
            }
            ShardRequest::Poll(ticket) => ticket,
        };
        let errand = self.orders.lock().get(&site).map(|(errand, _)| errand.clone());
        let Some(errand) = errand.filter(|errand| errand.ticket == ticket) else {
            return Ok(ShardReply::Stopped(Stop::new(Cause::Lost, format!("node {node} has given the order up"))));
        };
        *errand.asked.lock() = Instant::now();
        let outcome = timeout(SHARD_CALL_SLICE, errand.outcome.wait()).await;
        Ok(outcome.cloned().unwrap_or_else(|_| ShardReply::Running(errand.watch.activity())))
    }

    fn start(&self, site: &Site, ticket: Ticket, order: Arc<Order>) {
        let mut orders = self.orders.lock();
        if orders.get(site).is_some_and(|(errand, _)| errand.ticket >= ticket) {
            return;
        }
        let (watch, outcome, staged) = Default::default();
        let errand = Arc::new(Errand { ticket, asked: Mutex::new(Instant::now()), watch, outcome, staged });
        let earlier = orders.remove(site).map(|(errand, task)| {
            task.abort();
            errand
        });
        let task = tokio::spawn(self.clone().see_through(site.clone(), errand.clone(), order, earlier));
        orders.insert(site.clone(), (errand, task.abort_handle()));
    }

    async fn see_through(self, site: Site, errand: Arc<Errand>, order: Arc<Order>, earlier: Option<Arc<Errand>>) {
        let work = async {
            let outcome = self.carry_out(&site, &errand, &order, earlier).await;
            let _ = errand.outcome.set(outcome.map_or_else(|Halt(stop)| ShardReply::Stopped(*stop), ShardReply::Done));
            // PostgreSQL ends a transaction that it hears nothing of.
            loop {
                sleep(SHARD_LEADER_SILENCE / 4).await;
                if let Some((link, _)) = &*errand.staged.lock().await
                    && link.batch_execute("SELECT").await.is_err()
                {
                    return;
                }
            }
        };
        let silence = async {
            let left = || SHARD_LEADER_SILENCE.checked_sub(errand.asked.lock().elapsed());
            while let Some(left) = left() {
                sleep(left).await;
            }
        };
        tokio::select! {
            () = work => {}
            () = silence => {}
        }
        let mut orders = self.orders.lock();
        if orders.get(&site).is_some_and(|(last, _)| last.ticket == errand.ticket) {
            orders.remove(&site);
        }
    }

    async fn carry_out(
        &self,
        site: &Site,
        errand: &Errand,
        order: &Order,
        earlier: Option<Arc<Errand>>,
    ) -> Result<Vec<ShardRun>> {
        let held = match earlier {
            Some(earlier) => earlier.staged.lock().await.take(),
            None => None,
        };
        if let Some((link, staged)) = held {
            let commits = matches!(order, Order::Settle { commit } if commit.contains(&staged.change));
            if staged.end(&link, commits).await.is_ok() {
                self.links.release(site, link).await;
                // The session still held the site, and its record now turns any late Stage away.
                if commits {
                    return Ok(Vec::new());
                }
            }
        }
        let link = self.links.take(site).await?;
        let runner = Runner { link: &link, fleet: &site.fleet, ticket: errand.ticket, watch: &errand.watch };
        let outcome = tokio::select! {
            outcome = runner.obey(order) => outcome,
            stop = errand.watch.give_way(&self.links, site, link.process) => return Err(errand.watch.locate(stop)),
        };
        match outcome {
            Ok((runs, Some(staged))) => {
                *errand.staged.lock().await = Some((link, staged));
                Ok(runs)
            }
            Ok((runs, None)) => {
                self.links.release(site, link).await;
                Ok(runs)
            }
            Err(halt) => {
                // The application need not wait until the server has noticed that the connection is closed.
                let _ = timeout(SHARD_CALL_SLICE, link.batch_execute("ROLLBACK")).await;
                Err(errand.watch.locate(halt))
            }
        }
    }
}

#[tonic::async_trait]
impl ShardService for Shards {
    async fn execute(&self, request: Request<v1::ShardMessage>) -> Result<Response<v1::ShardMessage>, Status> {
        let answer = match serde_json::from_slice(&request.get_ref().json) {
            Ok(call) => self.answer(call).await,
            Err(error) => {
                let message = format!("malformed call, at column {}. Is the node of another version?", error.column());
                Err(RegionError::new(RegionErrorKind::Failed, message))
            }
        };
        Ok(Response::new(v1::ShardMessage { json: serde_json::to_vec(&answer).expect("a reply serializes") }))
    }
}
