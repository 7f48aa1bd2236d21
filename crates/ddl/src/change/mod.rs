//! A transaction as a procedure. Every statement, file and list of tasks runs through the same four phases.
//!
//! | Phase | Does | On failure |
//! |---|---|---|
//! | [`plan`] | folds the statements into one change, under their locks | `failed` |
//! | [`stage`] | all that can fail, beside the live data | undone; `rolled_back` |
//! | [`commit`] | one store transaction, which is the point of no return | the next leader reads which side it is on |
//! | [`finish`] | only what no row can refuse: swaps, starts and drops | repeated, or poisoned for `repair` |
//!
//! A step with nothing to do is left out, and costs no commit. [`create_table`], [`replace_stream_job`] and
//! [`repartition`] hold what is particular to those.

mod commit;
mod create_table;
mod finish;
mod kind;
mod log_mark;
mod plan;
mod repartition;
mod replace_stream_job;
mod script;
mod stage;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::{Change, Task};
use metasrv_plan::{Lock, Resource};
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Registry, Status, StepError};
use metasrv_types::QualifiedName;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::commit::output;
pub(crate) use self::finish::{Finish, FinishStep};
pub(crate) use self::kind::Kind;
pub(crate) use self::log_mark::LogMark;
use self::plan::Outcome;
pub(crate) use self::plan::{Checked, Planned, check};
pub(crate) use self::script::Script;
pub(crate) use self::stage::StageStep;
use crate::common::{self, DUMP_VERSION};
use crate::datanodes::refusal_of;
use crate::limits::MAX_KEPT_ITEMS;
use crate::state::{Placement, TermState};
use crate::{Statement, Transaction};

#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Plan {
        summary: String,
        statements: Arc<[Statement]>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mark: Option<Box<LogMark>>,
    },
    /// A new column numbers the rows that are there, so they are counted first. The statements are then planned again.
    /// Without any, the change is a lone statement's, and needs only its numbers.
    CountRows {
        statements: Arc<[Statement]>,
        planned: Arc<Planned>,
    },
    Stage(StageStep, Arc<Planned>),
    Commit(Arc<Planned>),
    Finish {
        step: FinishStep,
        work: Arc<Finish>,
        output: Value,
    },
}

pub(crate) struct ChangeProcedure {
    state: Arc<TermState>,
    kind: Kind,
    type_name: String,
    step: Step,
    sql: String,
    /// A forecast, made once. Plan finds out whether it was right.
    locks: OnceLock<Vec<Lock>>,
    placements: Vec<Placement>,
}

pub(crate) fn register(mut registry: Registry, state: &Arc<TermState>) -> Registry {
    for kind in Kind::all() {
        let load = common::loader(state, move |dump, state| {
            Ok(ChangeProcedure::at(kind, dump.read_any(1..=DUMP_VERSION)?, state))
        });
        registry = registry.register(kind.type_name(), load);
    }
    let sql = common::loader(state, |dump, state| Ok(Script::child(dump.read(DUMP_VERSION)?, state)));
    registry
        .register(Script::TYPE_NAME, common::loader(state, Script::from_json))
        .register(crate::SqlChild::TYPE_NAME, sql)
}

impl ChangeProcedure {
    pub fn new(Transaction { statements, sql }: Transaction, summary: String, state: &Arc<TermState>) -> Self {
        let kind = Kind::of(&statements);
        Self { sql, ..Self::at(kind, Step::Plan { summary, statements: statements.into(), mark: None }, state) }
    }

    pub fn at(kind: Kind, step: Step, state: &Arc<TermState>) -> Self {
        let (sql, locks, placements) = Default::default();
        Self { state: state.clone(), kind, type_name: kind.type_name(), step, sql, locks, placements }
    }

    /// With the locks that a check of its statements has found.
    pub fn locking(self, locks: Vec<Lock>) -> Self {
        Self { locks: locks.into(), ..self }
    }

    /// As a transaction of a migration.
    pub fn marked(mut self, new: Option<LogMark>) -> Self {
        if let Step::Plan { mark, .. } = &mut self.step {
            *mark = new.map(Box::new);
        }
        self
    }

    fn mark(&self) -> Option<&LogMark> {
        if let Step::Plan { mark, .. } = &self.step { mark.as_deref() } else { self.planned()?.mark.as_deref() }
    }

    fn forecast(&self) -> &[Lock] {
        let Step::Plan { statements, .. } = &self.step else { return &[] };
        self.locks.get_or_init(|| {
            let catalog = self.state.catalog.snapshot();
            let tasks: Vec<_> = statements.iter().map(|statement| statement.forecast(&catalog)).collect();
            metasrv_plan::locks(&catalog, tasks.iter().map(AsRef::as_ref), self.state.keeps_dropped())
        })
    }

    fn planned(&self) -> Option<&Planned> {
        match &self.step {
            Step::CountRows { planned, .. } | Step::Stage(_, planned) | Step::Commit(planned) => Some(planned),
            Step::Plan { .. } | Step::Finish { .. } => None,
        }
    }

    /// Goes on from a plan to the first step that has work.
    async fn follow(&mut self, context: &mut Context, outcome: Outcome) -> Result<Status, StepError> {
        let mark = self.mark().cloned().map(Box::new);
        let planned = match outcome {
            Outcome::NeedsLocks(locks) => return Ok(Status::Relock(locks)),
            Outcome::NeedsCounts { statements, planned } => {
                self.state.stage_ids(context);
                self.step = Step::CountRows { statements, planned: Planned { mark, ..planned }.into() };
                return Ok(Status::next());
            }
            Outcome::Ready(planned, placements) => {
                self.placements = placements;
                Arc::new(Planned { mark, ..planned })
            }
        };
        self.kind = self.kind.for_change(&planned.change);
        self.type_name = self.kind.type_name();
        let Some(step) = StageStep::after(None, &planned.change) else { return self.commit(context, &planned).await };
        self.state.stage_ids(context);
        self.state.stage_change(context, replace_stream_job::temporary_jobs(&planned.change), Vec::new());
        self.step = Step::Stage(step, planned);
        Ok(Status::next())
    }

    async fn commit(&mut self, context: &mut Context, planned: &Planned) -> Result<Status, StepError> {
        let (work, output) = commit::run(&self.state, context, planned).await?;
        Ok(self.finish_after(None, Arc::new(work), output, context))
    }

    fn finish_after(
        &mut self,
        done: Option<FinishStep>,
        work: Arc<Finish>,
        output: Value,
        context: &mut Context,
    ) -> Status {
        let Some(step) = work.step_after(done) else {
            if let (Step::Finish { work: stored, .. }, Some(kept)) = (&mut self.step, work.without_rows()) {
                *stored = kept.into();
            }
            return Status::done(output);
        };
        if done.is_none() {
            context.pass_point_of_no_return();
        }
        self.step = Step::Finish { step, work, output };
        Status::next()
    }

    fn keys(&self, in_full: bool) -> Vec<PoisonKey> {
        let catalog = self.state.catalog.snapshot();
        let details = match (&self.step, self.planned()) {
            (Step::Finish { work, .. }, _) => work.poison_details(&catalog, in_full),
            (_, Some(planned)) => stage::poison_details(&planned.change, &catalog, in_full),
            (_, None) => return Vec::new(),
        };
        details.into_iter().map(|(table, detail)| detail.key(&table)).collect()
    }
}

#[async_trait]
impl Procedure for ChangeProcedure {
    fn type_name(&self) -> &str {
        &self.type_name
    }

    fn step(&self) -> &str {
        self.kind.step_name(&self.step)
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Plan { statements, mark, .. } => {
                crate::extension::require_enclosed(context)?;
                if !mark.as_ref().map_or(Ok(true), |mark| mark.is_due(&self.state)).map_err(common::refusal)? {
                    return Ok(Status::done(json!({ "changed": false, "already_applied": true })));
                }
                let outcome = plan::run(&self.state, context, statements, Default::default()).await?;
                self.follow(context, outcome).await
            }
            Step::CountRows { statements, planned } => {
                let rows = stage::count_rows(&self.state, context, &planned.change).await?;
                let outcome = plan::with_counts(&self.state, context, statements, planned, rows).await?;
                self.follow(context, outcome).await
            }
            Step::Stage(step, planned) => {
                stage::run(*step, &self.state, context, &planned.change).await?;
                let (next, planned) = (StageStep::after(Some(*step), &planned.change), planned.clone());
                self.step = next.map_or(Step::Commit(planned.clone()), |next| Step::Stage(next, planned));
                // Staging twice does no harm, so Commit needs no checkpoint before it.
                Ok(Status::Executing { persist: next.is_some() })
            }
            Step::Commit(planned) => {
                let planned = planned.clone();
                self.commit(context, &planned).await
            }
            Step::Finish { step, work, output } => {
                let answer = work.run(*step, &self.state, context, context.procedure_id()).await;
                // A refused drop leaves every table whole, so it only pauses. A repartition may lack a new region.
                if *step == FinishStep::DropRemains && work.repartition.is_none() {
                    answer?;
                } else if let Some(cause) = refusal_of(answer)? {
                    return Ok(Status::Poisoned { cause });
                }
                Ok(self.finish_after(Some(*step), work.clone(), output.clone(), context))
            }
        }
    }

    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        let (planned, has_built) = match &self.step {
            Step::Plan { .. } => return Ok(()),
            Step::CountRows { planned, .. } => (planned, false),
            Step::Stage(step, planned) => (planned, *step >= StageStep::BuildActors),
            Step::Commit(planned) => {
                replace_stream_job::unseal(&self.state, context, &planned.change).await?;
                (planned, true)
            }
            Step::Finish { .. } => return Err(StepError::fatal("it has committed")),
        };
        Ok(stage::undo(&self.state, context, &planned.change, has_built).await?)
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    /// From a barrier until its commit, a reader stands still. From the commit until the swap, a table cannot be used.
    async fn before_pause(&mut self, context: &mut Context) -> Result<(), StepError> {
        match &self.step {
            Step::Commit(planned) => match &planned.change.repartition {
                Some(plan) => Ok(repartition::reopen(&self.state, context, plan).await?),
                None => replace_stream_job::unseal(&self.state, context, &planned.change).await,
            },
            Step::Finish { step: step @ FinishStep::ApplyRegions, work, .. } => {
                Ok(work.run(*step, &self.state, context, context.procedure_id()).await?)
            }
            _ => Ok(()),
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn keeps_dump(&self) -> bool {
        let is_plain = |statements: &[Statement]| {
            statements.len() <= MAX_KEPT_ITEMS && !statements.iter().any(|it| matches!(it.task, Task::Insert(_)))
        };
        let is_small = |change: &Change| change.edits.len() <= MAX_KEPT_ITEMS && finish::may_be_kept(&change.regions);
        match &self.step {
            Step::Plan { statements, .. } => is_plain(statements),
            Step::CountRows { statements, planned } => is_plain(statements) && is_small(&planned.change),
            Step::Stage(_, planned) | Step::Commit(planned) => is_small(&planned.change),
            Step::Finish { work, .. } => work.may_be_kept(),
        }
    }

    fn recover(&mut self) -> Result<(), StepError> {
        self.placements = Vec::from_iter(self.planned().map(|it| create_table::placement(&self.state, &it.change)));
        Ok(())
    }

    fn lock_key(&self) -> LockKey {
        self.mark().into_iter().fold(common::lock_key(self.forecast().to_vec()), |locks, mark| mark.locks(locks))
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        self.keys(false)
    }

    fn poison_keys_in_full(&self) -> Vec<PoisonKey> {
        self.keys(true)
    }

    fn summary(&self) -> String {
        if let Step::Plan { summary, .. } = &self.step { summary.clone() } else { String::new() }
    }

    fn sql(&self) -> String {
        self.sql.clone()
    }

    /// The tables that the statements name, and those that they reach, as `DROP INDEX` does.
    fn subjects(&self) -> Vec<String> {
        let Step::Plan { statements, .. } = &self.step else { return Vec::new() };
        let catalog = self.state.catalog.snapshot();
        let mut tables: Vec<_> = statements.iter().flat_map(|it| it.forecast(&catalog).tables()).collect();
        if statements.len() > 1 || tables.is_empty() {
            tables.extend(self.forecast().iter().filter_map(|lock| match &lock.resource {
                Resource::Name(name) if lock.exclusive => Some(catalog.table(name)?.name.clone()),
                _ => None,
            }));
            tables.sort_unstable();
            tables.dedup();
        }
        tables.iter().map(ToString::to_string).collect()
    }

    fn user_metadata(&self) -> Option<Value> {
        let tables: Vec<QualifiedName> = match &self.step {
            Step::Plan { statements, .. } => {
                let catalog = self.state.catalog.snapshot();
                statements.iter().take(MAX_KEPT_ITEMS).flat_map(|it| it.forecast(&catalog).tables()).collect()
            }
            Step::Finish { work, .. } => return common::metadata(work.tables()),
            _ => return common::metadata(stage::tables(&self.planned()?.change)),
        };
        common::metadata(&tables)
    }

    fn starts_in_memory(&self) -> bool {
        true
    }

    /// Every call has a time-out of its own.
    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }
}
