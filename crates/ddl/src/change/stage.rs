//! Stage: does all that can fail, for real, beside the live data. Nothing of it shows, and [`undo`] takes it all back.
//!
//! In every step an unreachable node or source is retried, and any refusal rolls back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::job::{Job, StateTable};
use metasrv_catalog::region::{RegionAction, RegionDone};
use metasrv_catalog::{Catalog, Change, Edit, Object, RegionWork, Route};
use metasrv_procedure::Context;
use metasrv_types::{QualifiedName, RegionId};
use serde::{Deserialize, Serialize};

use super::{create_table, repartition, replace_stream_job};
use crate::datanodes::{self, Answer, CallError, Cleanup, Work};
use crate::poison::PoisonDetail;
use crate::state::TermState;

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) enum StageStep {
    CreateRegions,
    PrepareRegions,
    BuildActors,
    CopyRows,
}

impl StageStep {
    /// The next step that has work.
    pub fn after(done: Option<Self>, change: &Change) -> Option<Self> {
        let has_work = |step: &Self| match step {
            Self::CreateRegions => change.regions.iter().any(RegionWork::creates),
            Self::PrepareRegions => alters(change).next().is_some(),
            Self::BuildActors => change.created_jobs().next().is_some() || change.replacements().next().is_some(),
            Self::CopyRows => change.repartition.is_some(),
        };
        [Self::CreateRegions, Self::PrepareRegions, Self::BuildActors, Self::CopyRows]
            .into_iter()
            .filter(|step| Some(*step) > done)
            .find(has_work)
    }
}

fn alters(change: &Change) -> impl Iterator<Item = &RegionWork> {
    change.regions.iter().filter(|work| work.is_staged())
}

pub(super) async fn run(step: StageStep, state: &TermState, context: &mut Context, change: &Change) -> Answer {
    match step {
        StageStep::CreateRegions => create_table::create_regions(state, context, change).await,
        StageStep::PrepareRegions => prepare_regions(state, context, alters(change).collect()).await.map(drop),
        StageStep::BuildActors => build_actors(state, context, change).await,
        StageStep::CopyRows => match &change.repartition {
            Some(plan) => repartition::catch_up(state, context, plan).await,
            None => Ok(()),
        },
    }
}

/// Has the regions whose rows are to be numbered hold writes off, and returns how many rows each has.
pub(super) async fn count_rows(
    state: &TermState,
    context: &mut Context,
    change: &Change,
) -> Answer<BTreeMap<RegionId, u64>> {
    let uncounted = change.regions.iter().filter(|work| work.is_uncounted()).collect();
    let counted = prepare_regions(state, context, uncounted).await?;
    Ok(counted.into_iter().map(|(region, done)| (region, done.rows)).collect())
}

/// Has each region build its next version. A region answers after a slice of that work, and is asked until it is done.
async fn prepare_regions(
    state: &TermState,
    context: &mut Context,
    alters: Vec<&RegionWork>,
) -> Answer<BTreeMap<RegionId, RegionDone>> {
    let mut reports = BTreeMap::<RegionId, RegionDone>::new();
    let mut pending: Vec<_> =
        alters.into_iter().filter_map(|work| Some((work, work.alter()?, work.routes.clone()))).collect();
    loop {
        let mut works = Vec::new();
        for (work, alter, routes) in &pending {
            let prepare = Work::new(&work.table, routes, RegionAction::Prepare(Arc::clone(alter)));
            works.push(Work { first_values: &work.first_values, lines: &work.lines, ..prepare });
        }
        reports.extend(datanodes::dispatch(state, context, &works).await?);
        pending.retain_mut(|(_, _, routes)| {
            routes.retain(|route| reports[&route.region].rows_left.is_some());
            !routes.is_empty()
        });
        if pending.is_empty() {
            return Ok(reports);
        }
        let total: u64 = reports.values().map(|done| done.rows).sum();
        let left: u64 = reports.values().filter_map(|done| done.rows_left).sum();
        context.report_progress(total.saturating_sub(left), total);
    }
}

/// The state tables of new jobs on tables that the change alters. A job must not see such a table as it was before, so
/// Finish attaches these, after the swap.
pub(super) fn late_state_tables(change: &Change) -> Vec<(&Arc<Job>, StateTable<'_>)> {
    let altered: BTreeSet<_> = change.regions.iter().filter_map(RegionWork::alter).map(|it| it.target.table).collect();
    let tables = change.created_jobs().flat_map(|job| job.state_tables().map(move |table| (job, table)));
    tables.filter(|(_, table)| altered.contains(&table.table.id)).collect()
}

/// Gives new jobs their state tables and what they need outside the cluster, and builds every new actor, idle.
async fn build_actors(state: &TermState, context: &mut Context, change: &Change) -> Answer {
    let late: BTreeSet<_> = late_state_tables(change).into_iter().map(|(_, table)| table.id).collect();
    let lines: BTreeMap<_, _> = change.job_lines.iter().copied().collect();
    let temporary: Vec<_> = change.replacements().map(|plan| Arc::new(plan.temporary_job())).collect();
    for job in change.created_jobs().chain(&temporary).collect::<Vec<_>>() {
        let build = async {
            if job.replaces.is_none() {
                let tables = job.state_tables().filter(|table| !late.contains(&table.id)).collect();
                datanodes::attach(state, context, tables).await?;
                datanodes::provision(state, context, job).await?;
            }
            datanodes::build_actor(state, context, job).await
        };
        let place = datanodes::place(lines.get(&job.replaces.unwrap_or(job.id)).copied().as_slice());
        build.await.map_err(|error| match error {
            CallError::Refused(cause) => CallError::Refused(place + &cause),
            interrupted => interrupted,
        })?;
    }
    Ok(())
}

/// Goes to every planned region, since a call that timed out may have landed, or may yet.
pub(super) async fn undo(state: &Arc<TermState>, context: &mut Context, change: &Change, has_built: bool) -> Answer {
    let reopened = match &change.repartition {
        Some(plan) => repartition::undo(state, context, plan).await,
        None => Ok(()),
    };
    let mut cleanup = Cleanup::default();
    cleanup.undone.extend(change.created_jobs().filter(|_| has_built).cloned());
    change.replacements().for_each(|plan| replace_stream_job::add_undo(plan, &mut cleanup));
    // A source that is down must not keep the regions staged, nor a node that is down a slot.
    let cleaned = datanodes::clean_up(state, context, &cleanup, false).await;

    let catalog = state.catalog.snapshot();
    let of_stored_table =
        |work: &&RegionWork| work.alter().is_some_and(|it| catalog.table_by_id(it.target.table).is_some());
    let staged = alters(change).filter(of_stored_table).cloned().collect();
    let staged = state.restore_hook.unapplied(state, context.procedure_id(), staged).await?;
    let undos: Vec<_> = staged.iter().map(|work| Work::of(work, RegionAction::Undo)).collect();
    let undone = datanodes::dispatch(state, context, &undos).await;
    let dropped =
        datanodes::drop_regions(state, context, change.regions.iter().filter(|it| it.creates()).collect()).await;
    state.stage_change(context, state.removals_of(&cleanup.temporary), Vec::new());
    reopened.and(undone).and(dropped).and(cleaned)
}

/// The tables whose regions or jobs the change touches.
pub(super) fn tables(change: &Change) -> impl Iterator<Item = &QualifiedName> {
    let attached = change.created_jobs().flat_map(|job| job.state_tables()).map(|state| &state.table.name);
    let replaced = change.replacements().map(|plan| &plan.streaming_job.name);
    change.regions.iter().map(|work| &work.table).chain(attached).chain(replaced)
}

/// What the change leaves behind if it stops before its commit. A table goes by the name that the catalog has for it.
pub(super) fn poison_details(
    change: &Change,
    catalog: &Catalog,
    in_full: bool,
) -> BTreeMap<QualifiedName, PoisonDetail> {
    let stored_name = |name: &QualifiedName, routes: &[Route]| {
        routes.first().and_then(|route| catalog.table_by_region(route.region)).map_or(name, |table| &table.name).clone()
    };
    let mut details = BTreeMap::<_, PoisonDetail>::new();
    for work in &change.regions {
        details.entry(stored_name(&work.table, &work.routes)).or_default().add(work, catalog);
    }
    if let Some(plan) = &change.repartition {
        details.entry(plan.table.clone()).or_default().add_repartition(plan);
    }
    for job in change.created_jobs() {
        for StateTable { table, .. } in job.state_tables() {
            let detail = details.entry(stored_name(&table.name, &table.routes)).or_default();
            detail.regions.extend(&table.routes);
            detail.cleanup.undone.push(job.clone());
        }
    }
    for plan in change.replacements() {
        let table = &plan.streaming_job.table;
        let detail = details.entry(stored_name(&table.name, &table.routes)).or_default();
        detail.regions.extend(&table.routes);
        replace_stream_job::add_undo(plan, &mut detail.cleanup);
    }
    if in_full {
        add_definitions(change, catalog, &mut details);
    }
    details
}

/// After a restore, the regions may turn out to have the planned schema, and only the plan knows its defaults.
fn add_definitions(change: &Change, catalog: &Catalog, details: &mut BTreeMap<QualifiedName, PoisonDetail>) {
    let new_sequences = change.edits.iter().filter_map(Edit::put).filter_map(|object| match object {
        Object::Sequence(new) if catalog.object(new.id).is_none() => Some((&new.name, object)),
        _ => None,
    });
    let new_sequences: BTreeMap<_, _> = new_sequences.collect();
    for table in change.tables() {
        let Some(detail) = details.get_mut(&table.name) else { continue };
        let sequences = table.referenced_names().into_iter().filter_map(|name| new_sequences.get(&name).copied());
        detail.planned.extend([Object::Table(table.clone())].into_iter().chain(sequences.cloned()));
    }
}
