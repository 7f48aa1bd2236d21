//! All that a leader holds in memory. It is built from the store at election and dropped with the term.

mod catalog;
mod drained;
mod environment;
mod findings;
mod fleets;
mod freeze;
mod heartbeat;
mod hook;
mod large_changes;
mod nodes;
mod packed;
mod progress;
mod replica;
pub(crate) mod restored;
mod sequences;
mod servers;
mod storage;
pub(crate) mod stored;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use catalog::CatalogCache;
pub(crate) use environment::{LiveEnvironment, Placement};
use findings::Findings;
pub use findings::{Finding, FindingKind};
use fleets::Fleets;
pub(crate) use fleets::{Fleet, Seen, Shard};
pub use fleets::{FleetStatus, ShardStatus, Standing};
pub use freeze::Freeze;
pub(crate) use heartbeat::Arrival;
pub(crate) use hook::RestoreHook;
use metasrv_catalog::job::{ActorStatus, Job};
use metasrv_kv::{Term, WriteBatch};
use metasrv_plan::Lock;
use metasrv_types::{JobId, QualifiedName};
use nodes::Nodes;
pub use nodes::{Heartbeat, NodeInfo};
pub(crate) use nodes::{node_of_resource, node_resource};
use parking_lot::Mutex;
use progress::Progress;
pub use replica::{Replica, ReplicaFeed, ReplicaPiece};
use restored::Restored;
use sequences::Sequences;
pub use servers::ServerInfo;
use servers::Servers;
use stored::Cluster;
use tokio::time::Instant;
pub use watch::{CatalogUpdate, CatalogWatch};

use crate::{Datanodes, Error, Options, Result};

/// A job, and its actor if a node reported one.
pub type JobSighting = (Arc<Job>, Option<ActorStatus>);

pub(crate) struct TermState {
    pub(crate) term: Term,
    pub(crate) options: Options,
    pub(crate) datanodes: Arc<dyn Datanodes>,
    pub(crate) cluster_id: String,
    /// Whether the store was of an earlier format when the term began.
    pub(crate) needs_upgrade: bool,
    pub(crate) catalog: CatalogCache,
    pub(crate) nodes: Nodes,
    pub(crate) sequences: Sequences,
    pub(crate) progress: Arc<Progress>,
    pub(crate) findings: Findings,
    pub(crate) fleets: Fleets,
    pub(crate) servers: Servers,
    pub(crate) freeze: Mutex<Option<Freeze>>,
    /// Present if the store was ever restored from a backup.
    pub(crate) restored: Option<Restored>,
    pub(crate) restore_hook: &'static dyn RestoreHook,
    pub(crate) actors_last_seen: Mutex<Option<(Instant, BTreeMap<JobId, ActorStatus>)>>,
    random: Mutex<fastrand::Rng>,
}

impl TermState {
    /// Reads the cluster from the store. An empty store gets a new one.
    pub(crate) async fn load(
        term: Term,
        datanodes: Arc<dyn Datanodes>,
        options: Options,
        replica: Replica,
        restore_hook: &'static dyn RestoreHook,
    ) -> Result<Arc<Self>> {
        let mut random = fastrand::Rng::with_seed(!options.procedures.seed ^ term.number().rotate_left(32));
        // A store that was wiped or put back is led in the same term again, and perhaps with the same seed.
        let salt = options.procedures.clock.since_epoch().as_micros() as u64;
        let (restored, cluster, progress, servers, freeze) = futures::future::try_join5(
            Restored::load(&term),
            Cluster::read(&term),
            Progress::load(&term, random.u64(..) ^ salt),
            Servers::load(&term),
            stored::get(&term, stored::FREEZE),
        )
        .await?;
        let replica = if cluster.as_ref().is_some_and(Cluster::needs_upgrade) { Replica::default() } else { replica };
        let (catalog, nodes, sequences, findings, fleets) = futures::future::try_join5(
            CatalogCache::load(&term, &progress, replica),
            Nodes::load(&term, options.node_timeout),
            Sequences::load(&term, restored.as_ref(), progress.clone()),
            Findings::load(&term),
            Fleets::load(&term),
        )
        .await?;
        if let Some(change) = catalog.packed.change() {
            sequences.restart_unless_moved(&change.restarts, change.revision);
        }
        let is_new = cluster.is_none();
        let cluster = cluster.unwrap_or_else(|| Cluster::new(format!("{:016x}", random.u64(..) ^ salt)));
        let (cluster_id, needs_upgrade) = (cluster.id.clone(), cluster.needs_upgrade());
        let (random, actors_last_seen) = (Mutex::new(random), Mutex::default());
        let state = Arc::new(Self {
            term,
            options,
            datanodes,
            cluster_id,
            needs_upgrade,
            catalog,
            nodes,
            sequences,
            progress,
            findings,
            fleets,
            servers,
            freeze: Mutex::new(freeze),
            restored,
            restore_hook,
            actors_last_seen,
            random,
        });
        if is_new {
            let mut batch = WriteBatch::new();
            batch.put(stored::CLUSTER, stored::encode(&cluster));
            let edits = metasrv_plan::bootstrap(&mut LiveEnvironment::new(&state));
            state.change_writer(edits, Vec::new())(&mut batch);
            state.term.commit(batch).await?;
        }
        state.sequences.forget_dropped(&state.term, &state.catalog.read().catalog);
        state.forget_dropped_logs();
        Ok(state)
    }

    /// Passes on what was read from memory, unless another leader may have changed it since.
    pub(crate) fn if_current<T>(&self, value: T) -> Result<T> {
        if self.term.is_current() { Ok(value) } else { Err(Error::TermEnded) }
    }

    /// For a step with calls that may take the whole rewrite time-out. They end first, so that errors name a node.
    pub(crate) fn long_step_timeout(&self) -> Duration {
        self.options.rewrite_timeout + self.options.procedures.step_timeout
    }

    pub(crate) fn keeps_dropped(&self) -> bool {
        !self.options.keep_dropped.is_zero()
    }

    pub(crate) fn jobs_with_actors(&self) -> Vec<Arc<Job>> {
        self.catalog.read().catalog.jobs().filter(|job| job.actor().is_some()).cloned().collect()
    }

    /// The locks for changing this table and nothing else.
    pub(crate) fn table_locks(&self, table: &QualifiedName) -> Vec<Lock> {
        metasrv_plan::table_locks(&self.catalog.read().catalog, table)
    }

    pub(crate) fn random_fraction(&self) -> f64 {
        self.random.lock().f64()
    }

    pub(crate) fn now_micros(&self) -> i64 {
        self.options.procedures.clock.since_epoch().as_micros() as i64
    }
}
