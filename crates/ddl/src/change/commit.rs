//! Commit: stages the one store transaction that shows the whole change, and works out what is left to finish.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::job::JobWork;
use metasrv_catalog::{Change, Edit, Object, RegionWork, WorkAction};
use metasrv_plan::table_key;
use metasrv_procedure::{Context, StepError};
use metasrv_types::{JobId, QualifiedName};
use serde_json::{Value, json};

use super::{Finish, Planned, repartition, replace_stream_job, stage};
use crate::limits::MAX_OUTPUT_TABLES;
use crate::poison::PoisonDetail;
use crate::state::TermState;

/// Returns what is left to finish, and the procedure's output.
pub(super) async fn run(
    state: &Arc<TermState>,
    context: &mut Context,
    planned: &Planned,
) -> Result<(Finish, Value), StepError> {
    let mut change = planned.change.clone();
    match &change.repartition {
        Some(plan) => repartition::cut_over(state, context, plan, &mut change.jobs).await?,
        None => replace_stream_job::seal(state, context, &mut change.jobs).await?,
    }
    change.edits = change.all_edits(&state.catalog.snapshot());

    let mut finish = remainder(&change);
    let mut temporary = lift_poisons(context, &planned.lifted, &mut finish);
    temporary.extend(change.replacements().map(|plan| plan.tmp_id));
    let mut output = output(&change);
    output["changed"] = (!change.is_empty() || !planned.lifted.is_empty()).into();
    if let Some(count) = planned.statements {
        output["statements"] = count.into();
    }
    change.edits.extend(state.removals_of(&temporary));
    // First, so that whoever sees the change also finds it in the log.
    planned.mark.as_ref().map_or(Ok(()), |mark| mark.stage(state, context)).map_err(StepError::fatal)?;
    state.stage_change(context, change.edits, change.sequence_restarts);
    Ok((finish, output))
}

/// The tables that a change leaves behind.
pub(crate) fn output(change: &Change) -> Value {
    let tables = change.tables().filter(|table| table.dropped.is_none()).take(MAX_OUTPUT_TABLES);
    let tables =
        tables.map(|table| json!({ "name": table.name.to_string(), "id": table.id, "version": table.version }));
    json!({ "changed": true, "tables": tables.collect::<Vec<_>>() })
}

fn remainder(change: &Change) -> Finish {
    let drops = || change.regions.iter().filter(|work| work.drops());
    let dropped: BTreeSet<_> = drops().flat_map(|work| &work.routes).collect();
    let is_kept = |work: &&RegionWork| work.alter().is_some() && !work.routes.iter().any(|it| dropped.contains(it));
    let jobs = change.edits.iter().filter_map(|edit| match edit {
        Edit::Put(Object::Job(job)) if job.actor().is_some() => Some(job.clone()),
        _ => None,
    });
    let mut finish = Finish {
        alters: change.regions.iter().filter(is_kept).cloned().collect(),
        late_state_tables: stage::late_state_tables(change).into_iter().map(|(_, table)| table.id).collect(),
        jobs: jobs.collect(),
        drops: drops().cloned().collect(),
        repartition: change.repartition.clone(),
        ..Finish::default()
    };
    for work in &change.jobs {
        match work {
            JobWork::Create(_) => {}
            JobWork::Drop(job) => finish.cleanup.dropped.push(job.clone()),
            JobWork::Replace(plan) => replace_stream_job::add_retirement(plan, &mut finish.cleanup),
        }
    }
    finish
}

/// A dropped table takes along all that its poison says was left behind. Returns the temporary jobs among that.
fn lift_poisons(context: &mut Context, lifted: &[QualifiedName], finish: &mut Finish) -> Vec<JobId> {
    if lifted.is_empty() {
        return Vec::new();
    }
    let poisons: BTreeMap<_, _> = context.poisons().into_iter().map(|poison| (poison.key.clone(), poison)).collect();
    let mut dropped: BTreeSet<_> = finish.drops.iter().flat_map(|work| &work.routes).copied().collect();
    for (table, poison) in lifted.iter().filter_map(|table| Some((table, poisons.get(&table_key(table))?))) {
        context.lift_poison(&poison.key);
        let Ok(PoisonDetail { mut regions, cleanup, .. }) = PoisonDetail::of(poison) else {
            context.warn(format!(
                "the poison of table {table} is unreadable, so it may leave regions. See: metasrv verify"
            ));
            continue;
        };
        regions.retain(|route| dropped.insert(*route));
        finish.drops.push(RegionWork::new(table.clone(), regions, WorkAction::Drop));
        finish.cleanup.extend(cleanup);
    }
    finish.was_poisoned = true;
    std::mem::take(&mut finish.cleanup.temporary)
}
