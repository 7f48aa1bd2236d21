//! A datanode apart from the network: its engine, its identity, and the admission of calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt, stream};
use metasrv_catalog::region::{
    Admission, RegionAction, RegionCall, RegionError, RegionErrorKind, RegionOutcome, RegionReport,
};
use metasrv_guard::{Guard, Security};
use metasrv_net::Connector;
use metasrv_types::{NodeId, RegionId};
use snafu::ensure;
use tokio::sync::{Mutex, RwLock, SetOnce};
use tokio::time::timeout;

use crate::engine::{Engine, Opened, SharedAdmission};
use crate::error::{Error, RefusedSnafu, StorageSnafu, UsageSnafu};
use crate::fault::{Fault, Result};
use crate::limits::{JOIN_WAIT, PROBE_TIMEOUT, REGIONS_AT_ONCE};
use crate::marks::Marks;
use crate::metrics::Activity;
use crate::moves::Moves;
use crate::references::References;
use crate::space::Space;
use crate::state::Streams;
use crate::{postgres, sqlite, trial, validate};

/// A cheap handle on a datanode that holds its storage.
#[derive(Clone)]
pub struct Datanode(Arc<Shared>);

struct Shared {
    engine: Box<dyn Engine>,
    admission: SharedAdmission,
    instance: String,
    joined: SetOnce<()>,
    marks: Marks,
    /// Shared by the calls that carry no cluster id, so that none is at work while the node joins.
    trial: RwLock<()>,
    streams: Streams,
    moves: Moves,
    space: Space,
    references: References,
    activity: Activity,
    security: Security,
    /// The admission state that is durable.
    saved: Mutex<Admission>,
    /// Its term, to be read without waiting for a save.
    saved_term: AtomicU64,
}

impl Datanode {
    /// Takes hold of `sqlite:DIR` or `postgres://...`, setting it up if it is new.
    pub async fn open(node: NodeId, engine: &str) -> Result<Self, Error> {
        Self::open_secured(node, engine, Security::default()).await
    }

    /// [`open`](Self::open), with the TLS and the tokens that the node is to serve and call with.
    pub async fn open_secured(node: NodeId, engine: &str, security: Security) -> Result<Self, Error> {
        let Opened { engine, admission, instance } = match engine.split_once(':') {
            Some(("sqlite", folder)) if !folder.is_empty() => sqlite::open(node, folder.into()).await?,
            Some(("postgres" | "postgresql", _)) => postgres::open(node, engine).await?,
            _ => {
                let message = "the engine must be sqlite:DIR or postgres://USER@HOST:PORT/DATABASE";
                return UsageSnafu { message }.fail();
            }
        };
        let unusable = |fault: Fault| Error::Storage { storage: "the engine".into(), reason: fault.to_string() };
        let marks = Marks::new(engine.marks().await.map_err(unusable)?);
        let saved = admission.read().clone();
        let joined = SetOnce::new_with((!saved.cluster_id.is_empty()).then_some(()));
        let saved_term = AtomicU64::new(saved.floor.term);
        Ok(Self(Arc::new(Shared {
            engine,
            admission,
            instance,
            joined,
            marks,
            trial: RwLock::default(),
            streams: Streams::default(),
            moves: Moves::default(),
            space: Space::default(),
            references: References::default(),
            activity: Activity::default(),
            security,
            saved: Mutex::new(saved),
            saved_term,
        })))
    }

    /// How this node calls servers and its peers.
    pub fn connector(&self) -> &Connector {
        &self.0.security.connector
    }

    /// What every listener of this node is served through.
    pub fn guard(&self) -> &Guard {
        &self.0.security.guard
    }

    /// Binds the node to a cluster for good, as the first answer to a heartbeat does.
    pub async fn join(&self, cluster_id: &str) -> Result<(), Error> {
        let _no_trial_calls = self.0.trial.write().await;
        let mut saved = self.0.saved.lock().await;
        if saved.cluster_id.is_empty() && !cluster_id.is_empty() {
            let joined = Admission::new(cluster_id, saved.node);
            if let Err(fault) = trial::end(self.engine(), &self.0.admission, &joined).await {
                return StorageSnafu { storage: "the engine", reason: fault.to_string() }.fail();
            }
            self.0.saved_term.store(0, Ordering::Release);
            *self.0.admission.write() = joined.clone();
            *saved = joined;
            self.0.joined.set(()).ok();
        }
        let reason = format!("its storage belongs to cluster {}, not cluster {cluster_id}", saved.cluster_id);
        ensure!(saved.cluster_id == cluster_id, RefusedSnafu { node: saved.node, reason });
        Ok(())
    }

    /// Runs a call as the Region service does. It runs to its end even if this future is dropped.
    pub async fn execute(&self, call: RegionCall) -> Result<Vec<RegionOutcome>, RegionError> {
        let node = self.clone();
        let ended = tokio::spawn(async move { node.execute_here(call).await }).await;
        ended.map_err(|error| whole_node(error.into()))?
    }

    /// Reports on some regions, or with `None` on all. `Some(&[])` only probes the engine.
    pub async fn inspect(
        &self,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>, RegionError> {
        self.check_identity(cluster_id, node).await?;
        self.reports(&self.regions_to_inspect(regions).await?, false).await
    }

    /// Whether the engine answers.
    pub async fn is_healthy(&self) -> bool {
        self.probe().await.is_ok()
    }

    /// Why the node would not serve a call just now, if it would not.
    pub async fn readiness(&self) -> Result<(), String> {
        self.probe().await.map_err(|fault| format!("the engine is down: {fault}"))?;
        let is_accepted = self.0.joined.initialized() && self.marks().is_accepted();
        is_accepted.then_some(()).ok_or_else(|| "no leader has answered a heartbeat yet".to_owned())
    }

    /// Lets go of the storage. [`Self::run`] does so when it ends.
    pub async fn close(&self) {
        self.0.moves.close();
        self.0.references.close();
        self.sweep().await;
        self.0.engine.close().await;
    }

    async fn execute_here(&self, call: RegionCall) -> Result<Vec<RegionOutcome>, RegionError> {
        let _trial = if call.cluster_id.is_empty() { Some(self.0.trial.read().await) } else { None };
        self.check_identity(&call.cluster_id, call.node).await?;
        validate::call(&call)
            .map_err(|problem| RegionError::new(RegionErrorKind::Failed, format!("malformed call: {problem}")))?;
        self.0.admission.write().admit(&call)?;
        // Within a term the regions' own fences suffice until tombstones are forgotten, so the floor can wait.
        if call.fence.term > self.0.saved_term.load(Ordering::Acquire) {
            self.save().await.map_err(whole_node)?;
        }
        self.await_last_scans(&call).await;
        let call = Arc::new(call);
        let mut outcomes = self.0.engine.execute(&call).await;
        if matches!(&call.action, RegionAction::Apply(change) if change.inserted_rows().next().is_some()) {
            self.marks().note_write();
        }
        self.0.moves.after_call(&call, &outcomes);
        if matches!(call.action, RegionAction::Drop | RegionAction::Move(_)) {
            self.forget_sizes();
        }
        outcomes.iter_mut().filter_map(|it| it.result.as_mut().err()).for_each(|it| self.0.space.name_purgeable(it));
        self.stage_references(&call, &mut outcomes).await;
        outcomes.iter().for_each(|outcome| self.0.streams.watchers.wake(outcome.region));
        Ok(outcomes)
    }

    pub(crate) async fn check_identity(&self, cluster_id: &str, node: NodeId) -> Result<(), RegionError> {
        let is_early = !cluster_id.is_empty() && !self.0.joined.initialized();
        if is_early && timeout(JOIN_WAIT, self.0.joined.wait()).await.is_err() {
            let message = format!("node {} has not joined a cluster yet", self.id());
            return Err(RegionError::new(RegionErrorKind::Unavailable, message));
        }
        self.0.admission.read().check_identity(cluster_id, node)?;
        if cluster_id.is_empty() {
            Ok(())
        } else {
            self.marks().await_accepted(self.engine()).await.map_err(whole_node)
        }
    }

    pub(crate) async fn regions_to_inspect(&self, regions: Option<&[RegionId]>) -> Result<Vec<RegionId>, RegionError> {
        self.probe().await.map_err(whole_node)?;
        let mut regions = match regions {
            Some(regions) => regions.to_vec(),
            None => self.0.engine.regions().await.map_err(whole_node)?,
        };
        regions.sort_unstable();
        regions.dedup();
        Ok(regions)
    }

    pub(crate) async fn reports(
        &self,
        regions: &[RegionId],
        read_data: bool,
    ) -> Result<Vec<RegionReport>, RegionError> {
        let report = |region| async move { self.report(region, read_data).await.map_err(|it| it.in_region(region)) };
        let reports: Vec<_> =
            stream::iter(regions.iter().copied()).map(report).buffered(REGIONS_AT_ONCE).try_collect().await?;
        Ok(reports.into_iter().flatten().collect())
    }

    async fn report(&self, region: RegionId, read_data: bool) -> Result<Option<RegionReport>> {
        let Some(mut report) = self.0.engine.inspect(region).await? else { return Ok(None) };
        if read_data
            && report.schema.is_some()
            && let Some(damage) = self.0.engine.find_damage(region).await?
        {
            report.drift.push(damage);
            report.damaged = true;
        }
        if let Some(schema) = report.schema.as_ref().filter(|_| read_data && !report.damaged) {
            report.broken_keys = self.broken_keys(region, schema).await;
        }
        Ok(Some(report))
    }

    pub(crate) async fn probe(&self) -> Result<()> {
        let answer = timeout(PROBE_TIMEOUT, self.0.engine.probe()).await;
        let answer = answer.unwrap_or_else(|_| Err(Fault::unavailable("the engine does not answer")));
        answer.inspect_err(|_| self.marks().note_engine_down())
    }

    /// Stores the floor and forgets the tombstones below it.
    pub(crate) async fn sweep(&self) {
        match timeout(PROBE_TIMEOUT, self.save()).await {
            Ok(Ok(())) => {}
            Ok(Err(fault)) => tracing::warn!(node = %self.id(), "cannot store the floor: {fault}"),
            Err(_) => tracing::warn!(node = %self.id(), "cannot store the floor: the engine does not answer"),
        }
    }

    async fn save(&self) -> Result<()> {
        let mut saved = self.0.saved.lock().await;
        let current = self.admission();
        if current != *saved {
            self.0.engine.save(&current).await?;
            self.0.saved_term.store(current.floor.term, Ordering::Release);
            *saved = current;
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> NodeId {
        self.0.admission.read().node
    }

    pub(crate) fn admission(&self) -> Admission {
        self.0.admission.read().clone()
    }

    pub(crate) fn instance(&self) -> &str {
        &self.0.instance
    }

    pub(crate) fn marks(&self) -> &Marks {
        &self.0.marks
    }

    pub(crate) fn streams(&self) -> &Streams {
        &self.0.streams
    }

    pub(crate) fn moves(&self) -> &Moves {
        &self.0.moves
    }

    pub(crate) fn space(&self) -> &Space {
        &self.0.space
    }

    pub(crate) fn references(&self) -> &References {
        &self.0.references
    }

    pub(crate) fn activity(&self) -> &Activity {
        &self.0.activity
    }

    pub(crate) fn engine(&self) -> &dyn Engine {
        &*self.0.engine
    }
}

pub(crate) fn whole_node(fault: Fault) -> RegionError {
    RegionError::new(fault.kind(), fault.to_string())
}
