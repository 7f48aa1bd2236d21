//! CreateStreamJob and ReplaceStreamJob. A statement becomes one of these once its plan turns out to concern jobs.
//!
//! Up to the barrier all is reversible: regions are created or prepared, state tables attached, slots made, and new
//! actors built but left idle. The barrier stops the old readers and seals their regions, and one transaction then
//! switches the catalog, the fragments and their wiring. After it the regions alter, the new actors start at the
//! boundary, and what the old plan leaves is removed. A create is the same with no old job to stop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::job::{Job, JobWork, ReplaceStreamJobPlan};
use metasrv_catalog::region::RegionAction;
use metasrv_catalog::{Change, Edit, Object, RegionWork, Route, WorkAction};
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::alter_table::{Decided, works_of};
use super::doubt::Doubt;
use super::{DUMP_VERSION, create_table, planning, type_name};
use crate::datanodes::Refusal;
use crate::jobs::Cleanup;
use crate::state::TermState;

const CREATE: &str = "CreateStreamJob";
const REPLACE: &str = "ReplaceStreamJob";

#[derive(Serialize, Deserialize)]
enum Step {
    DatanodePrepareRegions(Arc<Change>),
    BuildActors(Arc<Change>),
    Barrier(Arc<Change>),
    DatanodeApplyRegions(Arc<Switched>),
    StartActors(Arc<Switched>),
    DropOldActors(Arc<Switched>),
}

/// A change that the catalog already shows.
#[derive(Serialize, Deserialize)]
struct Switched {
    regions: Decided,
    /// Every job that is new or was changed.
    jobs: Vec<Arc<Job>>,
    cleanup: Cleanup,
    doubts: Vec<PoisonKey>,
    output: Value,
}

pub(crate) struct StreamJob {
    state: Arc<TermState>,
    type_name: String,
    step: Step,
}

fn replacements(change: &Change) -> impl Iterator<Item = &ReplaceStreamJobPlan> {
    change.jobs.iter().filter_map(|work| if let JobWork::Replace(plan) = work { Some(&**plan) } else { None })
}

fn created(change: &Change) -> Vec<&Arc<Job>> {
    change.jobs.iter().filter_map(|work| if let JobWork::Create(job) = work { Some(job) } else { None }).collect()
}

/// What to remove if the change is undone.
fn cleanup_on_undo(change: &Change) -> Cleanup {
    Cleanup {
        undone: created(change).into_iter().cloned().collect(),
        retired: replacements(change).map(|plan| (Arc::new(plan.temporary_job()), Vec::new())).collect(),
        temporary: replacements(change).map(|plan| plan.tmp_id).collect(),
        ..Cleanup::default()
    }
}

/// What to remove once the change is made.
pub(super) fn cleanup_after(change: &Change) -> Cleanup {
    let mut cleanup = Cleanup::default();
    for work in &change.jobs {
        match work {
            JobWork::Create(_) => {}
            JobWork::Drop(job) => cleanup.dropped.push(job.clone()),
            JobWork::Replace(plan) => {
                let old = Arc::new(plan.old_job());
                if old.source().is_some() && plan.temporary_job().source().is_none() {
                    cleanup.disconnected.push(old.clone());
                }
                cleanup.retired.push((old, plan.to_drop_state_table_ids.clone()));
            }
        }
    }
    cleanup
}

/// A key for each table whose regions the change touches, under its name before the switch or after it.
fn doubts(change: &Change, cleanup: &Cleanup, state: &TermState, switched: bool) -> Vec<PoisonKey> {
    let cached = state.catalog.read();
    let mut regions = BTreeMap::<_, Vec<Route>>::new();
    let jobs: Vec<Job> = replacements(change).map(ReplaceStreamJobPlan::new_job).collect();
    let materialized = jobs.iter().filter_map(Job::materialize).map(|fragment| &fragment.table);
    let attached = created(change).into_iter().flat_map(|job| job.state_tables()).map(|state| state.table);
    let tables = materialized.chain(attached).map(|table| (&table.name, &table.routes));
    for (name, routes) in tables.chain(change.regions.iter().map(|work| (&work.table, &work.routes))) {
        let current = routes.first().and_then(|route| cached.catalog.table_by_region(route.region));
        let renamed = replacements(change)
            .map(|plan| &plan.streaming_job.table)
            .find(|table| switched && table.routes == *routes);
        regions.entry(renamed.or(current).map_or(name, |table| &table.name).clone()).or_insert_with(|| routes.clone());
    }
    regions
        .into_iter()
        .map(|(table, regions)| Doubt { regions, cleanup: cleanup.clone(), ..Doubt::default() }.key(&table))
        .collect()
}

impl StreamJob {
    pub(super) const KINDS: [&str; 2] = [CREATE, REPLACE];

    /// Ends a statement's `Prepare`: stores the replacements' fragments under their temporary ids, and hands over.
    pub(super) fn take_over(context: &mut Context, change: Change, state: &Arc<TermState>) -> Status {
        let temporary: Vec<_> =
            replacements(&change).map(|plan| Edit::Put(Object::Job(Arc::new(plan.temporary_job())))).collect();
        let type_name = type_name(if temporary.is_empty() { CREATE } else { REPLACE });
        state.stage_ids(context);
        state.stage_change(context, temporary, Vec::new());
        Status::Become(Box::new(Self {
            state: state.clone(),
            type_name,
            step: Step::DatanodePrepareRegions(Arc::new(change)),
        }))
    }

    pub(super) fn from_json(kind: &str, dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), type_name: type_name(kind), step: dump.read(DUMP_VERSION)? })
    }

    /// The region work in the dump of a procedure that stopped after its barrier, if it is one of these.
    pub(super) fn unfinished_in(type_name: &str, dump: &Dump) -> Result<Option<Decided>, StepError> {
        if !Self::KINDS.iter().any(|kind| super::type_name(kind) == type_name) {
            return Ok(None);
        }
        Ok(match dump.read(DUMP_VERSION)? {
            Step::DatanodeApplyRegions(switched) => Some(switched.regions.clone()),
            _ => None,
        })
    }

    pub(super) fn change_in(dump: &Dump) -> Option<Change> {
        match dump.read(DUMP_VERSION).ok()? {
            Step::DatanodePrepareRegions(change) | Step::BuildActors(change) | Step::Barrier(change) => {
                Some(Arc::unwrap_or_clone(change))
            }
            Step::DatanodeApplyRegions(switched) => Some(switched.regions.change().clone()),
            Step::StartActors(_) | Step::DropOldActors(_) => None,
        }
    }

    /// An unreachable node is retried. Any refusal rolls back.
    async fn on_datanode_prepare_regions(&self, context: &mut Context, change: &Change) -> Result<(), StepError> {
        let mut works = create_table::creates_of(change)?;
        works.extend(works_of(&change.regions, RegionAction::Prepare));
        self.state.dispatch(context, &works).await?.require_all().map(drop)
    }

    /// An unreachable node or source is retried. Any refusal rolls back.
    async fn on_build_actors(&self, context: &mut Context, change: &Change) -> Result<(), StepError> {
        let created = created(change);
        self.state.provision(context, &created).await?;
        let temporary = replacements(change).map(|plan| Arc::new(plan.temporary_job()));
        self.state.build_actors(context, created.into_iter().cloned().chain(temporary).collect()).await
    }

    /// A region that cannot be sealed is retried. The switch is staged, to commit as the point of no return.
    async fn on_barrier(&self, context: &mut Context, change: &Change) -> Result<Switched, StepError> {
        let mut change = change.clone();
        for work in &mut change.jobs {
            if let JobWork::Replace(plan) = work {
                let sealed = self.state.seal(context, &plan.old_job()).await?;
                plan.hand_over(&sealed);
            }
        }
        let mut edits = change.all_edits(&self.state.catalog.read().catalog);
        let jobs = edits
            .iter()
            .filter_map(|edit| if let Edit::Put(Object::Job(job)) = edit { Some(job.clone()) } else { None });
        let jobs = jobs.collect();
        let output = planning::output(&Change { edits: edits.clone(), ..Change::default() });
        edits.extend(self.state.removals_of(&cleanup_on_undo(&change).temporary));
        self.state.stage_change(context, edits, change.sequence_restarts.clone());

        let cleanup = cleanup_after(&change);
        let doubts = doubts(&change, &cleanup, &self.state, true);
        let is_alter = |work: &RegionWork| matches!(work.action, WorkAction::Alter(_));
        let regions = Decided::of_regions(change.regions.into_iter().filter(is_alter).collect());
        Ok(Switched { regions, jobs, cleanup, doubts, output })
    }
}

#[async_trait]
impl Procedure for StreamJob {
    fn type_name(&self) -> &str {
        &self.type_name
    }

    fn step(&self) -> &str {
        match self.step {
            Step::DatanodePrepareRegions(_) => "DatanodePrepareRegions",
            Step::BuildActors(_) => "BuildActors",
            Step::Barrier(_) if self.type_name.ends_with(CREATE) => "CreateMetadata",
            Step::Barrier(_) => "Barrier",
            Step::DatanodeApplyRegions(_) => "DatanodeApplyRegions",
            Step::StartActors(_) => "StartActors",
            Step::DropOldActors(_) => "DropOldActors",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        self.step = match &self.step {
            Step::DatanodePrepareRegions(change) => {
                self.on_datanode_prepare_regions(context, change).await?;
                Step::BuildActors(change.clone())
            }
            Step::BuildActors(change) => {
                self.on_build_actors(context, change).await?;
                Step::Barrier(change.clone())
            }
            Step::Barrier(change) => {
                let switched = Arc::new(self.on_barrier(context, change).await?);
                context.pass_point_of_no_return();
                if switched.regions.change().regions.is_empty() {
                    Step::StartActors(switched)
                } else {
                    context.set_poison("the change is being applied to its regions");
                    Step::DatanodeApplyRegions(switched)
                }
            }
            Step::DatanodeApplyRegions(switched) => {
                if let Err(Refusal(cause)) =
                    switched.regions.apply(&self.state, context, context.procedure_id()).await?
                {
                    return Ok(Status::Poisoned { cause });
                }
                switched.doubts.iter().for_each(|doubt| context.lift_poison(&doubt.key));
                Step::StartActors(switched.clone())
            }
            Step::StartActors(switched) => {
                self.state.start_actors(context, switched.jobs.clone()).await?;
                Step::DropOldActors(switched.clone())
            }
            Step::DropOldActors(switched) => {
                self.state.clean_up(context, &switched.cleanup, false).await?;
                return Ok(Status::done(switched.output.clone()));
            }
        };
        Ok(Status::next())
    }

    /// Starting the old reader under a new fence is what unseals its regions. That comes first, to end the pause.
    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        let (Step::DatanodePrepareRegions(change) | Step::BuildActors(change) | Step::Barrier(change)) = &self.step
        else {
            return Err(StepError::fatal("it has passed its barrier"));
        };
        if let Step::Barrier(_) = self.step {
            let old_jobs = replacements(change).map(|plan| Arc::new(plan.old_job())).collect();
            self.state.start_actors(context, old_jobs).await?;
        }
        let mut cleanup = cleanup_on_undo(change);
        if let Step::DatanodePrepareRegions(_) = self.step {
            cleanup.undone.clear();
        }
        let cleaned = self.state.clean_up(context, &cleanup, false).await;
        let (creates, alters): (Vec<_>, Vec<_>) =
            change.regions.iter().cloned().partition(|work| matches!(work.action, WorkAction::Create(_)));
        self.state.drop_regions(context, &creates).await?;
        self.state.dispatch(context, &works_of(&alters, |_| RegionAction::Undo)).await?.require_all()?;
        self.state.stage_change(context, self.state.removals_of(&cleanup.temporary), Vec::new());
        cleaned
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    /// It runs under the locks of the statement that it took over from.
    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        match &self.step {
            Step::DatanodePrepareRegions(change) | Step::BuildActors(change) | Step::Barrier(change) => {
                doubts(change, &cleanup_on_undo(change), &self.state, false)
            }
            Step::DatanodeApplyRegions(switched) | Step::StartActors(switched) | Step::DropOldActors(switched) => {
                switched.doubts.clone()
            }
        }
    }

    fn user_metadata(&self) -> Option<Value> {
        let keys = self.poison_keys();
        let tables: Vec<_> = keys.iter().filter_map(|key| super::doubt::table_of_key(&key.key)?.parse().ok()).collect();
        planning::metadata(&tables)
    }

    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }
}
