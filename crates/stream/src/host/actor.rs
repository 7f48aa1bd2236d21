//! One actor's task, which starts over after every error until it is stopped or superseded.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use metasrv_catalog::job::{ActorState, ActorStatus, Epoch, Job};
use metasrv_catalog::region::Fence;
use metasrv_types::{FragmentId, JobId};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::error::{Error, ErrorKind, Result};
use crate::limits::{FIRST_RETRY_DELAY, MAX_RETRY_DELAY, STOP_GRACE};
use crate::reader::Reader;
use crate::sink::Sink;

pub(super) enum Work {
    Reader(Box<Reader>),
    Sink(Box<Sink>),
}

/// Dropping it stops the task.
pub(super) struct Actor {
    job: Arc<Job>,
    running: Option<Running>,
}

struct Running {
    fence: Fence,
    worker: Arc<Worker>,
    task: JoinHandle<()>,
    /// Tells the task to stop, and how long it has for that.
    grace: oneshot::Sender<Duration>,
}

struct Worker {
    work: Work,
    /// Work that panics cannot report it. This stands in until an attempt has outlived it.
    panic: Mutex<Option<(Instant, Error)>>,
}

impl Actor {
    pub fn idle(job: Arc<Job>) -> Self {
        Self { job, running: None }
    }

    pub fn start(job: Arc<Job>, work: Work, fence: Fence, predecessors: Vec<Self>) -> Self {
        let (worker, (grace, told)) = (Arc::new(Worker { work, panic: Mutex::default() }), oneshot::channel());
        let task = tokio::spawn({
            let (job, worker, stop) = (job.clone(), worker.clone(), CancellationToken::new());
            async move {
                join_all(predecessors.into_iter().map(Self::stop)).await;
                let overdue = async {
                    let grace = told.await.unwrap_or(STOP_GRACE);
                    stop.cancel();
                    sleep(grace).await;
                };
                tokio::select! {
                    biased;
                    () = overdue => {}
                    () = worker.run(&job, fence, &stop) => {}
                }
            }
        });
        Self { job, running: Some(Running { fence, worker, task, grace }) }
    }

    pub async fn stop(self) {
        self.stop_within(STOP_GRACE).await;
    }

    /// Stops it between two writes, or wherever it is once `time` is up.
    pub async fn stop_within(self, time: Duration) {
        if let Some(Running { task, grace, .. }) = self.running {
            // The task may have ended by itself.
            let _ = grace.send(time);
            // It fails only as the runtime shuts down.
            let _ = task.await;
        }
    }

    pub fn job(&self) -> JobId {
        self.job.id
    }

    pub fn runs_under(&self, fence: Fence) -> bool {
        self.running.as_ref().is_some_and(|running| running.fence == fence)
    }

    pub fn has_ended(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.task.is_finished())
    }

    pub fn status(&self, id: FragmentId) -> ActorStatus {
        self.running.as_ref().map_or_else(|| idle_status(&self.job, id), |running| running.worker.status())
    }
}

pub(crate) fn idle_status(job: &Job, actor: FragmentId) -> ActorStatus {
    ActorStatus {
        job: job.id,
        actor,
        version: job.version,
        state: ActorState::Idle,
        lag_bytes: 0,
        retained_wal_bytes: 0,
        is_stale: true,
        snapshot: None,
        error: None,
    }
}

impl Worker {
    async fn run(&self, job: &Job, fence: Fence, stop: &CancellationToken) {
        let (mut epoch, mut delay, mut logged) = (Epoch { fence, attempt: 0 }, FIRST_RETRY_DELAY, None);
        while !stop.is_cancelled() {
            let started = Instant::now();
            let Err(error) = self.attempt(epoch, stop).await else { return };
            if error.kind == ErrorKind::Ended {
                return info!(job = %job.name, "the actor ends: {}", error.cause);
            }
            if logged.as_ref() != Some(&error) {
                warn!(job = %job.name, "{}", error.without_key());
                logged = Some(error);
            }
            if started.elapsed() > MAX_RETRY_DELAY {
                delay = FIRST_RETRY_DELAY;
            }
            stop.run_until_cancelled(sleep(delay)).await;
            delay = MAX_RETRY_DELAY.min(delay * 2);
            epoch.attempt += 1;
        }
    }

    async fn attempt(&self, epoch: Epoch, stop: &CancellationToken) -> Result<()> {
        let attempt = async {
            match &self.work {
                Work::Reader(reader) => reader.run(epoch, stop).await,
                Work::Sink(sink) => sink.run(epoch, stop).await,
            }
        };
        AssertUnwindSafe(attempt).catch_unwind().await.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let cause = format!("the actor panicked: {}", text.unwrap_or("no reason given"));
            let error = Error::refused(cause, "This is a bug in metasrv. Report it, with the datanode's log");
            *self.panic.lock() = Some((Instant::now(), error.clone()));
            Err(error)
        })
    }

    fn status(&self) -> ActorStatus {
        let status = match &self.work {
            Work::Reader(reader) => reader.status(),
            Work::Sink(sink) => sink.status(),
        };
        match self.panic.lock().clone().filter(|(at, _)| at.elapsed() < 2 * MAX_RETRY_DELAY) {
            Some((_, error)) => ActorStatus { state: ActorState::Stopped, error: Some(error.into()), ..status },
            None => status,
        }
    }
}
