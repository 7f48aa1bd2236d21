//! Gives sites their orders under one fence, follows those to their ends, and shows what each shard is doing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use metasrv_catalog::fleet::{Cause, Order, ShardReply, ShardRequest, ShardRun, ShardScript, Stop, Ticket, Work};
use metasrv_catalog::region::Fence;
use metasrv_procedure::{Context, StepError};
use metasrv_types::NodeId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Halted, Site};
use crate::datanodes::{self, ask_about_site, ask_node_about_site};
use crate::limits::{LOCK_BACKOFF, MAX_SHOWN_SHARDS, STAGED_POLL_PERIOD};
use crate::state::{Fleet, TermState};

/// A report goes to every watcher.
const REPORT_GAP: Duration = Duration::from_millis(150);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ShardActivity {
    pub shard: String,
    /// `running`, `blocked`, `staged`, `released`, `done` or `rehearsed`.
    pub state: String,
    pub line: u32,
    pub statement: String,
    pub millis: u64,
    pub blocker: Option<String>,
    /// These name tables, after a rehearsal.
    pub blocks_reads: Vec<String>,
    pub blocks_writes: Vec<String>,
    pub rewrites: Vec<String>,
}

pub(super) struct Orders<'a> {
    pub state: &'a TermState,
    pub fleet: &'a Fleet,
    context: &'a Context,
    fences: (Fence, Fence),
    serial: AtomicU64,
    board: Mutex<(BTreeMap<String, ShardActivity>, Option<Instant>)>,
    /// The script that was last used, by id.
    pub script: Mutex<Option<(u64, Arc<ShardScript>)>>,
}

impl<'a> Orders<'a> {
    pub async fn begin(state: &'a TermState, fleet: &'a Fleet, context: &'a mut Context) -> Result<Self, StepError> {
        let (fences, (serial, board, script)) = (datanodes::fences(context).await?, Default::default());
        Ok(Self { state, fleet, context, fences, serial, board, script })
    }

    /// What each shard did last.
    pub fn end(self) -> Vec<ShardActivity> {
        self.board.into_inner().0.into_values().collect()
    }

    pub async fn or_error<T>(&self, result: Result<T, Halted>) -> Result<T, StepError> {
        match result {
            Ok(value) => Ok(value),
            Err(halted) => Err(halted.into_error(self.state, self.fleet).await),
        }
    }

    /// Follows an order to its end, which leaves the site's shards in the state `outcome`.
    pub async fn give(&self, site: &Site, order: Order, outcome: &str) -> Result<(NodeId, Ticket), Halted> {
        let (order, (fence, floor), ticket) = (Arc::new(order), self.fences, Mutex::new(Ticket::default()));
        // A node that seemed to fail may yet act, so each gets a ticket of its own.
        let start = || {
            let next = Ticket { fence, serial: self.serial.fetch_add(1, Relaxed) };
            *ticket.lock() = next;
            ShardRequest::Start { ticket: next, floor, order: order.clone() }
        };
        let follow = async {
            let (node, mut reply) = ask_about_site(self.state, self.fleet.id, site.connection(), start).await?;
            let ticket = *ticket.lock();
            loop {
                match reply {
                    ShardReply::Done(runs) => {
                        self.note_runs(site, runs, outcome);
                        return Ok((node, ticket));
                    }
                    ShardReply::Running(activity) => self.note(site.name_of(Some(&activity.schema)), |row| {
                        let state = if activity.blocker.is_some() { "blocked" } else { "running" };
                        (row.state, row.line, row.statement) = (state.into(), activity.line, activity.statement);
                        (row.millis, row.blocker) = (activity.millis, activity.blocker);
                    }),
                    ShardReply::Stopped(stop) => return Err(stop),
                    ShardReply::Report(_) => return Err(Stop::new(Cause::Lost, format!("node {node} answered amiss"))),
                }
                reply = self.poll(site, node, ticket).await?;
            }
        };
        follow.await.map_err(|stop| site.halted(stop))
    }

    async fn poll(&self, site: &Site, node: NodeId, ticket: Ticket) -> Result<ShardReply, Stop> {
        match ask_node_about_site(self.state, node, self.fleet.id, site.connection(), ShardRequest::Poll(ticket))
            .await?
        {
            ShardReply::Stopped(stop) => Err(stop),
            reply => Ok(reply),
        }
    }

    /// Ends whatever is staged or running on these sites. Each site that can be reached is settled, even on an error.
    pub async fn settle(&self, sites: &[Site], commit: &[String]) -> Vec<Result<(), Halted>> {
        let settle = async |site| self.give(site, Order::Settle { commit: commit.to_vec() }, "").await.map(drop);
        join_all(sites.iter().map(settle)).await
    }

    /// Stages the work on every site at once. While one of them cannot have its locks, all let go and try again.
    pub async fn stage(&self, sites: &[Site], work: impl Fn(&Site) -> Work) -> Result<(), Halted> {
        for attempt in 0.. {
            let staged = Mutex::new(Vec::new());
            let stage = async |site| {
                let (node, ticket) = self.give(site, Order::Run(work(site)), "staged").await?;
                staged.lock().push((site, node, ticket));
                Ok(())
            };
            let keep_alive = async {
                loop {
                    sleep(STAGED_POLL_PERIOD).await;
                    let polls = staged.lock().clone().into_iter().map(async |(site, node, ticket)| {
                        self.poll(site, node, ticket).await.map_err(|stop| site.halted(stop))
                    });
                    try_join_all(polls).await?;
                }
            };
            let outcome: Result<_, Halted> = tokio::select! {
                biased;
                outcome = try_join_all(sites.iter().map(stage)) => outcome,
                lost = keep_alive => lost,
            };
            match outcome {
                Err(halted) if halted.stop.cause == Cause::Blocked => {
                    self.settle(sites, &[]).await;
                    for row in self.board.lock().0.values_mut() {
                        (row.state, row.blocker) = ("released".into(), None);
                    }
                    self.back_off(&halted, attempt).await;
                }
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }

    /// Gives an order again and again while it is blocked.
    pub async fn insist(&self, site: &Site, work: &Work, outcome: &str) -> Result<(), Halted> {
        for attempt in 0.. {
            match self.give(site, Order::Run(work.clone()), outcome).await {
                Err(halted) if halted.stop.cause == Cause::Blocked => self.back_off(&halted, attempt).await,
                ended => return ended.map(drop),
            }
        }
        Ok(())
    }

    async fn back_off(&self, Halted { shard, stop }: &Halted, attempt: u32) {
        tracing::debug!(shard, blocker = stop.message, "giving way");
        self.board.lock().1 = None;
        self.note(shard, |row| {
            (row.state, row.blocker) = ("blocked".into(), Some(stop.message.clone()));
            row.line = stop.place.as_ref().map_or(row.line, |(_, line)| *line);
        });
        let pause = LOCK_BACKOFF.0.saturating_mul(1 << attempt.min(16)).min(LOCK_BACKOFF.1);
        sleep(pause.mul_f64(0.5 + self.state.random_fraction() / 2.)).await;
    }

    fn note_runs(&self, site: &Site, runs: Vec<ShardRun>, state: &str) {
        let names: BTreeMap<_, _> = site.0.iter().map(|shard| (&shard.schema, &shard.name)).collect();
        for ShardRun { schema, millis, blocks_reads, blocks_writes, rewrites } in runs {
            let Some(&shard) = names.get(&schema) else { continue };
            let (shard, state) = (shard.clone(), state.to_owned());
            let row =
                ShardActivity { shard, state, millis, blocks_reads, blocks_writes, rewrites, ..Default::default() };
            self.board.lock().0.insert(row.shard.clone(), row);
        }
    }

    fn note(&self, shard: &str, edit: impl FnOnce(&mut ShardActivity)) {
        let (rows, reported) = &mut *self.board.lock();
        edit(
            rows.entry(shard.to_owned()).or_insert_with(|| ShardActivity { shard: shard.into(), ..Default::default() }),
        );
        if reported.is_none_or(|at| at.elapsed() >= REPORT_GAP) {
            let mut shown: Vec<_> = rows.values().collect();
            shown.sort_by_key(|row| (row.state != "blocked", row.state != "running"));
            shown.truncate(MAX_SHOWN_SHARDS);
            shown.sort_by_key(|row| &row.shard);
            self.context.report(json!({ "shards": shown }));
            *reported = Some(Instant::now());
        }
    }
}
