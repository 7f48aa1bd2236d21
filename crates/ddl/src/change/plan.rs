//! Plan: folds a transaction's statements into one change. It changes nothing but counters, so it may run before its
//! procedure is stored. A dry run, and the check of a file before it is submitted, are the same fold with no effect.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::Connection;
use metasrv_catalog::{Change, Edit, Object, RegionWork, Task};
use metasrv_plan::{Effect, Fold, Lock, PlanError, PlanErrorKind};
use metasrv_procedure::{Context, LockKey, Poison, StepError};
use metasrv_types::{QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use crate::common::{self, lock_key};
use crate::datanodes::{self, Undescribed};
use crate::limits::{MAX_DRY_RUN_REGIONS, MAX_STATEMENTS, STATEMENTS_PER_YIELD};
use crate::state::{LiveEnvironment, Placement, TermState, node_resource};
use crate::{Error, Problem, Statement, Transaction, poison};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Planned {
    pub change: Change,
    /// The poisoned names that it drops.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lifted: Vec<QualifiedName>,
    /// How many statements it sums up, if not just one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub statements: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<Box<super::LogMark>>,
}

pub(super) enum Outcome {
    /// With the room that its new regions take on their nodes until the catalog shows them.
    Ready(Planned, Vec<Placement>),
    /// The catalog changed after the locks were forecast.
    NeedsLocks(LockKey),
    NeedsCounts {
        statements: Arc<[Statement]>,
        planned: Planned,
    },
}

/// A fold, and what it needs from outside.
struct Planning<'a> {
    state: &'a Arc<TermState>,
    fold: Fold,
    environment: LiveEnvironment,
    /// A source that was slow to fail is not asked again for each of its tables.
    slow_sources: BTreeMap<Connection, Undescribed>,
    planned: usize,
}

impl Planning<'_> {
    /// The task must come from [`Fold::qualify`].
    async fn add(&mut self, task: &Task, line: u32) -> Result<Effect, Undescribed> {
        self.planned += 1;
        if self.planned.is_multiple_of(STATEMENTS_PER_YIELD) {
            tokio::task::yield_now().await;
        }
        for query in metasrv_plan::source_queries(self.fold.catalog(), task) {
            if let Some(failure) = self.slow_sources.get(&query.connection) {
                return Err(failure.clone());
            }
            let asked_at = Instant::now();
            let description = datanodes::describe(self.state, &query).await.inspect_err(|failure| {
                if asked_at.elapsed() > self.state.options.node_timeout {
                    self.slow_sources.insert(query.connection.clone(), failure.clone());
                }
            })?;
            self.environment.descriptions.insert(query, description);
        }
        Ok(self.fold.add(task, line, &mut self.environment)?)
    }
}

/// `rows` has the counts of the regions that have been counted.
pub(super) async fn run(
    state: &Arc<TermState>,
    context: &mut Context,
    statements: &Arc<[Statement]>,
    rows: BTreeMap<RegionId, u64>,
) -> Result<Outcome, StepError> {
    let poisons = context.poisons();
    let fold = Fold::new(state.catalog.snapshot(), statements.len()).with_poisoned(poison::refusals(&poisons));
    let mut planning =
        Planning { state, fold, environment: LiveEnvironment::new(state), slow_sources: BTreeMap::new(), planned: 0 };
    planning.environment.rows = rows;
    let (mut warnings, mut failure) = (Vec::new(), None);
    for (index, statement) in statements.iter().enumerate() {
        let task = planning.fold.qualify(&statement.task, &statement.settings);
        // A source may be slow, and whoever submitted the statement must not wait for that to get its id.
        if !metasrv_plan::source_queries(planning.fold.catalog(), &task).is_empty() {
            context.checkpoint().await?;
        }
        if let Task::Insert(insert) = &*task {
            state.restore_hook.raise_sequences(state, &insert.table, &poisons).await;
        }
        match planning.add(&task, statement.line).await {
            Ok(effect) => warnings.extend(effect.warnings),
            Err(error) => {
                failure = Some(failure_at(index, statement.line, error));
                break;
            }
        }
    }
    let Planning { fold, environment, .. } = planning;
    // Even a refusal counts only if it rests on what the locks held still.
    let locks = lock_key(fold.locks());
    if !context.holds(&locks) {
        return Ok(Outcome::NeedsLocks(locks));
    }
    failure.map_or(Ok(()), Err)?;
    let (lifted, count) = (fold.lifted().to_vec(), Some(statements.len()).filter(|count| *count != 1));
    let planned = Planned { change: fold.finish(), lifted, statements: count, mark: None };
    check_job_nodes(state, &planned.change).map_err(common::refusal)?;
    check_dropped_fleets(state, &planned.change).map_err(common::refusal)?;
    for source in planned.change.repartition.iter().flat_map(|plan| &plan.sources) {
        poison::require_no_leftovers(&poisons, source.region).map_err(common::refusal)?;
    }
    state.restore_hook.review_plan(state, context, &planned.change).await?;
    datanodes::require_droppable(state, &planned.change.regions).await?;
    let is_uncounted = planned.change.regions.iter().any(RegionWork::is_uncounted);
    if is_uncounted && count.is_some() {
        let regions = planned.change.regions.into_iter().filter(RegionWork::is_uncounted).collect();
        let planned = Planned { change: Change { regions, ..Change::default() }, ..Planned::default() };
        return Ok(Outcome::NeedsCounts { statements: statements.clone(), planned });
    }
    warnings.into_iter().for_each(|warning| context.warn(warning));
    let placements = environment.keep()?;
    Ok(if is_uncounted {
        Outcome::NeedsCounts { statements: Arc::default(), planned }
    } else {
        Outcome::Ready(planned, placements)
    })
}

/// Completes a plan, now that its regions have counted their rows and hold writes off.
pub(super) async fn with_counts(
    state: &Arc<TermState>,
    context: &mut Context,
    statements: &Arc<[Statement]>,
    planned: &Planned,
    rows: BTreeMap<RegionId, u64>,
) -> Result<Outcome, StepError> {
    if !statements.is_empty() {
        return match run(state, context, statements, rows).await? {
            ready @ Outcome::Ready(..) => Ok(ready),
            _ => Err(StepError::fatal("the catalog changed while the rows were counted. Submit the file again")),
        };
    }
    let (mut planned, mut environment) = (planned.clone(), LiveEnvironment::new(state));
    environment.rows = rows;
    metasrv_plan::number_rows(&mut planned.change, &state.catalog.snapshot(), &mut environment).map_err(|error| {
        failure_at(
            0,
            planned.change.regions.iter().find_map(|work| work.lines.first().copied()).unwrap_or(0),
            error.into(),
        )
    })?;
    Ok(Outcome::Ready(planned, environment.keep()?))
}

fn failure_at(index: usize, line: u32, Undescribed { refusal, silent }: Undescribed) -> StepError {
    let message = format!("{}{refusal}", datanodes::place(Some(line).filter(|line| *line > 0).as_slice()));
    match (silent, index) {
        (Some(node), _) => StepError::unreachable(node_resource(node), message),
        (None, 0) => common::refuse(refusal.kind(), message),
        (None, _) => StepError::refused(message).output(json!({ "refusal": refusal.kind(), "statement": index })),
    }
}

/// Some state tables are attached only after the commit, where it would be too late to learn that a node has none.
fn check_job_nodes(state: &TermState, change: &Change) -> Result<(), PlanError> {
    for (job, table) in super::stage::late_state_tables(change) {
        if let Some(route) = table.table.routes.iter().find(|route| state.nodes.lacks_jobs(route.node)) {
            let message = format!(
                "job {} uses region {}, and its node {} runs no stream jobs",
                job.name, route.region, route.node
            );
            return Err(PlanError::new(PlanErrorKind::Unsupported, message));
        }
    }
    Ok(())
}

/// Each shard must be told that it leaves.
fn check_dropped_fleets(state: &TermState, change: &Change) -> Result<(), PlanError> {
    for edit in &change.edits {
        if let Edit::Remove(database @ Object::Database(dropped)) = edit
            && state.fleets.with_shards().contains(&dropped.id)
        {
            let message =
                format!("cannot drop {database}: it has shards. Let each go first, with: metasrv shard remove");
            return Err(PlanError::new(PlanErrorKind::InUse, message));
        }
    }
    Ok(())
}

/// What a check found.
#[derive(Default)]
pub(crate) struct Checked {
    /// Of each statement, in a dry run.
    pub effects: Vec<Effect>,
    /// Of the last transaction.
    pub locks: Vec<Lock>,
}

/// Plans a whole request on a snapshot, and finds every problem. A refused statement is left out of what later ones see.
pub(crate) async fn check(
    state: &Arc<TermState>,
    transactions: &[Transaction],
    poisons: &[Poison],
    is_dry_run: bool,
) -> Result<Checked, Error> {
    let count: usize = transactions.iter().map(|transaction| transaction.statements.len()).sum();
    if count > MAX_STATEMENTS {
        let message = format!("the request has {count} statements, and the limit is {MAX_STATEMENTS}. Split it");
        return Err(Error::refused(PlanErrorKind::TooLarge, message));
    }
    let fold = Fold::new(state.catalog.snapshot(), 0).with_poisoned(poison::refusals(poisons));
    let mut planning =
        Planning { state, fold, environment: LiveEnvironment::dry(state), slow_sources: BTreeMap::new(), planned: 0 };
    let (mut effects, mut problems, mut regions) = (Vec::new(), Vec::new(), 0);
    'request: for Transaction { statements, .. } in transactions {
        planning.fold = planning.fold.then(statements.len());
        for statement in statements {
            let task = planning.fold.qualify(&statement.task, &statement.settings);
            match planning.add(&task, statement.line).await {
                Ok(effect) if is_dry_run => {
                    regions += effect.regions.iter().map(|(_, _, routes)| routes.len()).sum::<usize>();
                    effects.push(effect);
                }
                Ok(_) => {}
                Err(Undescribed { refusal, .. }) => {
                    let (kind, message) = (refusal.kind(), refusal.to_string());
                    problems.push(Problem { statement: planning.planned - 1, line: statement.line, kind, message });
                }
            }
            if regions > MAX_DRY_RUN_REGIONS {
                let message = format!("the dry run would list more than {MAX_DRY_RUN_REGIONS} regions. Split it");
                return Err(Error::refused(PlanErrorKind::TooLarge, message));
            }
            if planning.fold.is_too_large() {
                break 'request;
            }
        }
    }
    state.if_current(())?;
    if problems.is_empty() {
        Ok(Checked { effects, locks: planning.fold.locks() })
    } else {
        Err(Error::Problems { problems })
    }
}
