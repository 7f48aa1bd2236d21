//! The actors of one datanode, and the leader's calls that make, start and stop them.

mod actor;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use metasrv_catalog::job::{ActorStatus, Job, SourceDescription, SourceQuery, StreamAction, StreamCall};
use metasrv_catalog::region::{Fence, RegionError, RegionErrorKind};
use metasrv_types::{FragmentId, JobId};
use parking_lot::Mutex;

pub(crate) use self::actor::idle_status;
use self::actor::{Actor, Work};
use crate::limits::{SETTLE_GRACE, STOP_GRACE};
use crate::reader::Reader;
use crate::regions::Regions;
use crate::sink::Sink;
use crate::{Error, ErrorKind, source};

type Result<T> = std::result::Result<T, RegionError>;

/// A job that needs a folder that the node lacks is refused.
#[derive(Clone, Debug, Default)]
pub struct Folders {
    /// `--sink-dir`.
    pub sinks: Option<PathBuf>,
    /// `--secrets-dir`.
    pub secrets: Option<PathBuf>,
}

/// A cheap handle. Dropping the last one stops the actors.
#[derive(Clone)]
pub struct Host {
    regions: Arc<dyn Regions>,
    folders: Folders,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    actors: BTreeMap<FragmentId, Actor>,
    /// The last call about each job, back to `floor`.
    fences: BTreeMap<JobId, Fence>,
    floor: Fence,
    is_shut_down: bool,
}

impl Host {
    pub fn new(regions: Arc<dyn Regions>, folders: Folders) -> Self {
        Self { regions, folders, state: Arc::default() }
    }

    /// Carries out any action but those on state tables. It is safe to repeat, and to drop halfway.
    ///
    /// The fences here are lost with the process, so the caller must also fence `Provision` and `Release` durably.
    pub async fn execute(&self, call: &StreamCall) -> Result<()> {
        match &call.action {
            StreamAction::Provision(job) => self.provision(call, job).await,
            StreamAction::Release { job, undo } => self.release(call, job, *undo).await,
            StreamAction::Build(job) => self.build(call, job).await,
            StreamAction::Start(job) => self.start(call, job),
            StreamAction::Stop { job, actor } => self.stop(call, *job, Some(*actor), SETTLE_GRACE).await,
            StreamAction::Attach { .. } | StreamAction::Seal { .. } | StreamAction::Detach { .. } => {
                Err(RegionError::new(RegionErrorKind::Failed, "a call about a state table must go to its regions"))
            }
        }
    }

    pub fn actors(&self) -> Vec<ActorStatus> {
        let mut state = self.state.lock();
        state.actors.retain(|_, actor| !actor.has_ended());
        state.actors.iter().map(|(id, actor)| actor.status(*id)).collect()
    }

    /// `Unavailable` means that this node cannot answer, and the leader may ask again. Whatever goes wrong at the
    /// source, even if it might pass, is `BadData`, which refuses the statement that asks.
    pub async fn describe(&self, query: &SourceQuery) -> Result<SourceDescription> {
        let described = source::describe(query, self.folders.secrets.as_deref()).await;
        // A shutdown cuts connections, and the source is not to blame for that.
        self.state.lock().check_running()?;
        described.map_err(|error| match error.kind {
            ErrorKind::Passing => {
                Error::refused(error.cause, "Check that the datanodes can reach the url, and try again").into()
            }
            _ => error.into(),
        })
    }

    /// Stops every actor, and refuses all later calls.
    pub async fn shutdown(&self) {
        let actors = {
            let mut state = self.state.lock();
            state.is_shut_down = true;
            std::mem::take(&mut state.actors)
        };
        join_all(actors.into_values().map(Actor::stop)).await;
    }

    async fn provision(&self, call: &StreamCall, job: &Arc<Job>) -> Result<()> {
        self.state.lock().admit(call, job.id)?;
        if job.source().is_some() {
            source::provision(job, self.folders.secrets.as_deref()).await?;
        } else if job.actor().is_some() {
            self.sink(call, job)?.provision().await?;
        }
        Ok(())
    }

    async fn release(&self, call: &StreamCall, job: &Arc<Job>, undo: bool) -> Result<()> {
        self.stop(call, job.id, job.actor(), STOP_GRACE).await?;
        if job.source().is_some() {
            source::release(job, self.folders.secrets.as_deref()).await?;
        } else if let Ok(sink) = self.sink(call, job) {
            sink.release(undo).await?;
        }
        Ok(())
    }

    async fn build(&self, call: &StreamCall, job: &Arc<Job>) -> Result<()> {
        self.state.lock().admit(call, job.id)?;
        let Some(id) = job.actor() else { return Ok(()) };
        if job.source().is_some() {
            source::check(job, self.folders.secrets.as_deref()).await?;
        } else {
            self.sink(call, job)?.check().await?;
        }
        // The check took time, in which a later call may have come.
        let mut state = self.state.lock();
        state.admit(call, job.id)?;
        if let Some(real) = job.replaces {
            state.check(call, real)?;
        }
        state.actors.entry(id).or_insert_with(|| Actor::idle(job.clone()));
        Ok(())
    }

    fn start(&self, call: &StreamCall, job: &Arc<Job>) -> Result<()> {
        let mut state = self.state.lock();
        state.admit(call, job.id)?;
        let Some(id) = job.actor() else { return Ok(()) };
        if state.actors.get(&id).is_some_and(|actor| actor.runs_under(call.fence)) {
            return Ok(());
        }
        let work = match job.source() {
            Some(_) => {
                Work::Reader(Box::new(Reader::new(job.clone(), self.regions.clone(), self.folders.secrets.clone())))
            }
            None => Work::Sink(Box::new(self.sink(call, job)?)),
        };
        let predecessors = state.remove(|other, actor| other == id || actor.job() == job.id);
        state.actors.insert(id, Actor::start(job.clone(), work, call.fence, predecessors));
        Ok(())
    }

    async fn stop(&self, call: &StreamCall, job: JobId, id: Option<FragmentId>, grace: Duration) -> Result<()> {
        let actors = {
            let mut state = self.state.lock();
            state.admit(call, job)?;
            state.remove(|other, actor| Some(other) == id && actor.job() == job)
        };
        join_all(actors.into_iter().map(|actor| actor.stop_within(grace))).await;
        Ok(())
    }

    fn sink(&self, call: &StreamCall, job: &Arc<Job>) -> crate::Result<Sink> {
        Sink::new(&call.cluster_id, job, self.regions.clone(), self.folders.clone())
    }
}

impl State {
    fn admit(&mut self, call: &StreamCall, job: JobId) -> Result<()> {
        self.check(call, job)?;
        self.fences.insert(job, call.fence);
        if call.floor > self.floor {
            self.floor = call.floor;
            self.fences.retain(|_, fence| *fence > call.floor);
        }
        Ok(())
    }

    fn check_running(&self) -> Result<()> {
        if self.is_shut_down {
            return Err(RegionError::new(RegionErrorKind::Unavailable, "the datanode is shutting down"));
        }
        Ok(())
    }

    fn check(&self, call: &StreamCall, job: JobId) -> Result<()> {
        self.check_running()?;
        let last = self.fences.get(&job).map_or(self.floor, |last| self.floor.max(*last));
        if call.fence < last {
            let message = format!("a call about job {job} has fence {}, and {last} has been seen", call.fence);
            return Err(RegionError::new(RegionErrorKind::StaleFence, message));
        }
        Ok(())
    }

    fn remove(&mut self, matches: impl Fn(FragmentId, &Actor) -> bool) -> Vec<Actor> {
        let ids: Vec<_> = self.actors.iter().filter(|(id, actor)| matches(**id, actor)).map(|(id, _)| *id).collect();
        ids.iter().filter_map(|id| self.actors.remove(id)).collect()
    }
}
