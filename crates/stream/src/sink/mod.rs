//! A sink's actor: it merges a table's outboxes, projects the changes, and writes them out.
//!
//! Every output stores the offsets that it has reached in one atomic step with what it writes, and regions are told to
//! forget records only after that. So the actor may be dropped at any moment.

mod cursor;
mod file;
mod jsonl;
mod merge;
mod postgres;
mod project;
mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::try_join_all;
use metasrv_catalog::job::{ActorState, ActorStatus, Epoch, Job, Lsn, MergeFragment, ProjectFragment, SinkFragment};
use metasrv_catalog::region::RegionSchema;
use metasrv_types::{QualifiedName, RegionId, Value};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::jsonl::JsonlSink;
use self::merge::{Cursors, Event, Merge};
use self::postgres::PostgresSink;
use self::project::Projection;
use self::table::TableSink;
use crate::error::{Error, Result};
use crate::health::Health;
use crate::host::{Folders, idle_status};
use crate::limits::ACKNOWLEDGE_INTERVAL;
use crate::regions::Regions;

/// The last record taken from each upstream region. A missing one stands at 0.
type Offsets = BTreeMap<RegionId, u64>;

/// An insert has no old row, and a delete no new one.
struct Change<Row = Vec<Value>> {
    old: Option<Row>,
    new: Option<Row>,
    origin: Origin,
}

#[derive(Clone, Copy)]
struct Origin {
    region: RegionId,
    offset: u64,
    lsn: Lsn,
    snapshot: bool,
}

/// One kind of sink. `provision` and `release` are idempotent.
#[async_trait]
trait Target: Send + Sync {
    /// Refuses a definition that cannot work, and changes nothing.
    async fn check(&self) -> Result<()>;
    async fn provision(&self) -> Result<()>;
    async fn release(&self, undo: bool) -> Result<()>;
    async fn open<'a>(&'a self, epoch: Epoch) -> Result<Box<dyn Output + 'a>>;
}

/// An open target. After an error it is dropped.
#[async_trait]
trait Output: Send + Sync {
    /// Where to go on from.
    fn offsets(&self) -> Offsets;
    /// The furthest that any part of the output has come.
    fn furthest(&self) -> Offsets {
        self.offsets()
    }
    /// Whether it holds what the sink wrote before its last snapshot. The first write must then be a truncate.
    fn is_outdated(&self) -> bool;
    /// Fails if the output must be opened again. With nothing to write, nothing else would show that it went back in time.
    fn check_open(&self) -> Result<()> {
        Ok(())
    }
    /// Comes first, and after each barrier. It may have been given the same schema before a crash.
    async fn reshape(&mut self, schema: &Arc<RegionSchema>) -> Result<Projection>;
    async fn write(&mut self, changes: Vec<Change>, offsets: Offsets) -> Result<()>;
    async fn truncate(&mut self, lsn: Lsn, offsets: Offsets) -> Result<()>;
}

/// What every kind of sink is told.
struct Definition {
    name: QualifiedName,
    /// Marks what is this job's outside the cluster, where other clusters use the same ids.
    owner: String,
    merge: MergeFragment,
    project: Option<ProjectFragment>,
}

impl Definition {
    /// For an error after which the output can no longer be told to match the table.
    fn diverged(&self, cause: impl Into<String>) -> Error {
        Error::refused(cause, format!("To write the output anew, run: metasrv job snapshot {}", self.name))
    }

    /// Why the sink is to remove its rows.
    fn why_emptied(&self, is_outdated: bool) -> String {
        if is_outdated {
            "a snapshot was asked for".to_owned()
        } else {
            format!("{} was truncated", self.merge.table.name)
        }
    }

    /// For an error that no retry can mend.
    fn broken(&self, cause: impl Into<String>) -> Error {
        Error::refused(cause, format!("Drop the sink, and create it again. Run: DROP SINK {}", self.name))
    }
}

pub(crate) struct Sink {
    definition: Arc<Definition>,
    target: Box<dyn Target>,
    regions: Arc<dyn Regions>,
    status: Mutex<(ActorStatus, Health)>,
    /// Held during a write. One that is cut short leaves the regions of a target table at different offsets.
    writing: tokio::sync::Mutex<()>,
}

impl Sink {
    pub fn new(cluster_id: &str, job: &Job, regions: Arc<dyn Regions>, folders: Folders) -> Result<Self> {
        let (Some(actor), Some(merge), Some(sink)) = (job.actor(), job.merge(), job.sink()) else {
            let cause = format!("job {} is neither a reader nor a sink", job.name);
            return Err(Error::refused(cause, "Run the same version of metasrv on servers and datanodes"));
        };
        let definition = Arc::new(Definition {
            name: job.name.clone(),
            owner: format!("{cluster_id}/{}", job.id),
            merge: merge.clone(),
            project: job.project().cloned(),
        });
        // Until its output is open, a sink that was asked for a snapshot cannot tell whether that is done.
        let state = if merge.snapshots > 0 { ActorState::Snapshotting } else { ActorState::Running };
        let status = ActorStatus { state, ..idle_status(job, actor) };
        let status = Mutex::new((status, Health::default()));
        let target = target(definition.clone(), sink.clone(), &regions, folders);
        Ok(Self { definition, target, regions, status, writing: ().into() })
    }

    pub async fn check(&self) -> Result<()> {
        self.target.check().await
    }

    pub async fn provision(&self) -> Result<()> {
        self.target.provision().await
    }

    pub async fn release(&self, undo: bool) -> Result<()> {
        self.target.release(undo).await
    }

    pub fn status(&self) -> ActorStatus {
        let (status, health) = &*self.status.lock();
        health.amend(status.clone(), "its table's regions and its output")
    }

    /// One attempt, which goes on until it fails, is dropped, or is between two writes after `stop` has fired.
    pub async fn run(&self, epoch: Epoch, stop: &CancellationToken) -> Result<()> {
        let stopped = async {
            stop.cancelled().await;
            self.writing.lock().await
        };
        let ended = tokio::select! {
            biased;
            _ = stopped => Ok(()),
            ended = self.attempt(epoch) => ended,
        };
        ended.inspect_err(|error| {
            let (status, health) = &mut *self.status.lock();
            status.error = None;
            health.failed(error.clone());
        })
    }

    async fn attempt(&self, epoch: Epoch) -> Result<()> {
        let cursors = Cursors { regions: self.regions.clone(), id: self.definition.merge.cursor, epoch };
        let mut merge = Merge::open(self.definition.clone(), cursors.clone()).await?;
        let output = self.target.open(epoch).await;
        match &output {
            Ok(output) if output.is_outdated() => merge.seek(&Offsets::new(), &Offsets::new()).await?,
            Ok(output) => merge.seek(&output.offsets(), &output.furthest()).await?,
            // With its output out of reach, a sink can still tell how far behind it is.
            Err(_) => merge.peek().await?,
        }
        self.measure(&merge);
        let (stored, to_acknowledge) = watch::channel(merge.offsets());
        tokio::try_join!(self.carry(merge, output?, stored), self.acknowledge(cursors, to_acknowledge)).map(drop)
    }

    async fn carry(
        &self,
        mut merge: Merge,
        mut output: Box<dyn Output + '_>,
        stored: watch::Sender<Offsets>,
    ) -> Result<()> {
        if output.is_outdated() {
            output.truncate(Lsn::default(), Offsets::new()).await?;
        }
        let mut projection = output.reshape(merge.schema()).await?;
        self.status.lock().0.state = state_of(&merge);
        loop {
            let event = merge.next().await?;
            let _writing = self.writing.lock().await;
            match event {
                Event::Schema => projection = output.reshape(merge.schema()).await?,
                Event::Changes(changes) => output.write(projection.apply(changes)?, merge.offsets()).await?,
                Event::Truncate(lsn) => output.truncate(lsn, merge.offsets()).await?,
                Event::Idle => {
                    output.check_open()?;
                    self.report(&merge, merge.waits_for());
                    continue;
                }
            }
            stored.send_replace(merge.offsets());
            self.report(&merge, None);
        }
    }

    async fn acknowledge(&self, cursors: Cursors, mut stored: watch::Receiver<Offsets>) -> Result<()> {
        let mut acknowledged = Offsets::new();
        loop {
            let offsets = stored.borrow_and_update().clone();
            let calls = self.definition.merge.table.routes.iter().filter_map(|route| {
                let through = offsets.get(&route.region).filter(|new| Some(*new) != acknowledged.get(&route.region))?;
                Some(cursors.regions.acknowledge(*route, cursors.id, cursors.epoch, *through))
            });
            try_join_all(calls).await?;
            acknowledged = offsets;
            sleep(ACKNOWLEDGE_INTERVAL).await;
            if stored.changed().await.is_err() {
                return Ok(());
            }
        }
    }

    fn measure(&self, merge: &Merge) {
        let (status, health) = &mut *self.status.lock();
        status.lag_bytes = merge.lag_bytes();
        health.measured();
    }

    fn report(&self, merge: &Merge, wait: Option<Error>) {
        self.measure(merge);
        let (status, health) = &mut *self.status.lock();
        health.recovered();
        status.snapshot = merge.copy_status();
        status.state = state_of(merge);
        status.error = wait.map(Into::into);
    }
}

fn state_of(merge: &Merge) -> ActorState {
    if merge.copy_status().is_some() { ActorState::Snapshotting } else { ActorState::Running }
}

fn target(
    definition: Arc<Definition>,
    sink: SinkFragment,
    regions: &Arc<dyn Regions>,
    folders: Folders,
) -> Box<dyn Target> {
    match sink {
        SinkFragment::Jsonl { path, schema } => Box::new(JsonlSink { definition, folder: folders.sinks, path, schema }),
        SinkFragment::Postgres { connection, table, schema } => {
            Box::new(PostgresSink { definition, secrets: folders.secrets, connection, table, schema })
        }
        SinkFragment::Table { table, columns, input, .. } => {
            Box::new(TableSink { definition, regions: regions.clone(), table, columns, input })
        }
    }
}

/// Passes a task's panic on to the actor.
fn task_failed(error: tokio::task::JoinError) -> Error {
    match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Error::passing("the datanode is shutting down"),
    }
}
