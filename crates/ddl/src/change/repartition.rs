//! A repartition: new regions gather the rows of the old ones, which take writes until the commit switches the routes.
//!
//! | Step | Phase | Does |
//! |---|---|---|
//! | `DatanodeCopyRows` | Stage | [copies](catch_up) until the new regions are close behind |
//! | `UpdateMetadata` or `Barrier` | Commit | [closes](cut_over) the old regions, copies the rest, and switches the routes |
//! | `DatanodeApplyRegions`, `DatanodeDropRegions` | Finish | [activates](activate) the new regions, and drops the old |
//!
//! As in a move, every attempt begins by opening the old regions again, so no back-off leaves writers shut out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::job::{ActorState, Job, JobWork};
use metasrv_catalog::region::{GatherSource, Gathering, MoveAction, MovePhase, MoveProgress, RegionAction};
use metasrv_catalog::{Repartition, Route};
use metasrv_procedure::{Context, ProcedureId, StepError};

use super::replace_stream_job;
use crate::datanodes::{self, Answer, CallError, Order, Work, by_node, change_id, refusal_of};
use crate::limits::CLOSE_SINK_LAG_BYTES;
use crate::state::TermState;

const JOB_POLL: Duration = Duration::from_millis(50);

/// The calls of one repartition.
struct Calls<'a> {
    state: &'a TermState,
    plan: &'a Repartition,
    id: String,
}

impl<'a> Calls<'a> {
    fn new(state: &'a TermState, plan: &'a Repartition, planner: ProcedureId) -> Self {
        Self { state, plan, id: change_id(planner) }
    }

    async fn send(
        &self,
        context: &mut Context,
        routes: &[Route],
        action: MoveAction,
        verb: &str,
    ) -> Answer<MoveProgress> {
        let task = format!("{verb} its regions of table {}", self.plan.table);
        let order = |(node, regions)| Order { node, regions, action: action.clone(), task: task.clone() };
        datanodes::send_orders(self.state, context, &self.id, by_node(routes).into_iter().map(order).collect()).await
    }

    async fn open(&self, context: &mut Context) -> Answer {
        self.send(context, &self.plan.sources, MoveAction::Capture, "hand over").await.map(drop)
    }

    /// Has these targets copy until they have caught up.
    async fn gather(&self, context: &mut Context, targets: &[Route]) -> Answer {
        let Repartition { schema, partition, regions, sources, .. } = self.plan;
        let source = |(node, regions): (_, Vec<_>)| {
            let address = datanodes::source_address(self.state, Route { region: regions[0], node })?;
            Ok(GatherSource { node, address, regions })
        };
        let new: BTreeSet<_> = self.plan.targets.iter().map(|route| route.region).collect();
        let action = MoveAction::Gather(Gathering {
            sources: by_node(sources).into_iter().map(source).collect::<Answer<_>>()?,
            schema: schema.clone(),
            partition: partition.clone(),
            regions: regions.clone(),
            kept: regions.iter().copied().filter(|region| !new.contains(region)).collect(),
        });
        loop {
            let progress = self.send(context, targets, action.clone(), "fill").await?;
            if progress.caught_up {
                return Ok(());
            }
            context.report_progress(progress.rows_copied, progress.rows_copied.max(progress.rows_expected));
        }
    }

    async fn finish(&self, context: &mut Context, targets: &[Route]) -> Answer {
        let progress = self.send(context, targets, MoveAction::Finish, "complete").await?;
        let lost = || StepError::retry(format!("the copy of table {} was lost, and starts again", self.plan.table));
        Ok(progress.caught_up.then_some(()).ok_or_else(lost)?)
    }

    fn jobs(&self) -> Vec<Arc<Job>> {
        let catalog = &self.state.catalog.read().catalog;
        catalog.jobs_using(self.plan.schema.table.into()).filter(|job| job.actor().is_some()).cloned().collect()
    }

    /// Whether no job copies its source, and no sink is far behind. It starts those that an earlier attempt has left
    /// stopped, which the supervisor cannot do while their locks are held.
    async fn are_jobs_ready(&self, context: &mut Context) -> Result<bool, StepError> {
        let (mut is_ready, mut missing) = (true, Vec::new());
        for job in self.jobs() {
            let Ok(actors) = datanodes::actors_on(self.state, job.node).await else { continue };
            let reads = job.merge().is_some_and(|merge| merge.table.id == self.plan.schema.table);
            match actors.into_iter().find(|actor| Some(actor.actor) == job.actor()) {
                Some(actor) if actor.state == ActorState::Stopped && reads && actor.lag_bytes > 0 => {
                    let message = format!(
                        "sink {} must read what is left of table {}, and is stopped",
                        job.name, self.plan.table
                    );
                    return Err(StepError::retry(message + ". See: metasrv job list"));
                }
                Some(actor) if actor.state != ActorState::Idle => {
                    is_ready &=
                        actor.state != ActorState::Snapshotting && !(reads && actor.lag_bytes > CLOSE_SINK_LAG_BYTES);
                }
                _ => missing.push(job),
            }
        }
        datanodes::start_actors(self.state, context, missing).await.map(|()| is_ready)
    }
}

pub(super) async fn catch_up(state: &TermState, context: &mut Context, plan: &Repartition) -> Answer {
    let calls = Calls::new(state, plan, context.procedure_id());
    calls.open(context).await?;
    loop {
        let is_ready = calls.are_jobs_ready(context).await?;
        calls.gather(context, &plan.targets).await?;
        if is_ready {
            return Ok(());
        }
        tokio::time::sleep(JOB_POLL).await;
    }
}

/// Leaves the old regions closed, and the new ones complete. It takes the place of a plain barrier's seal.
pub(super) async fn cut_over(
    state: &TermState,
    context: &mut Context,
    plan: &Repartition,
    jobs: &mut [JobWork],
) -> Answer {
    catch_up(state, context, plan).await?;
    let calls = Calls::new(state, plan, context.procedure_id());
    let close = async {
        let running = calls.jobs();
        let writers = running.iter().filter(|job| job.target_table().is_some_and(|it| it.id == plan.schema.table));
        datanodes::stop_actors(state, context, &writers.map(Arc::as_ref).collect::<Vec<_>>()).await?;
        replace_stream_job::seal(state, context, jobs).await?;
        calls.send(context, &plan.sources, MoveAction::Close, "close").await?;
        calls.finish(context, &plan.targets).await
    };
    let closed = close.await;
    if closed.is_err() {
        // If this fails too, the next attempt or the undo begins with it.
        let _ = reopen(state, context, plan).await;
    }
    closed
}

/// Lets clients and jobs write to the old regions again.
pub(super) async fn reopen(state: &TermState, context: &mut Context, plan: &Repartition) -> Answer {
    let calls = Calls::new(state, plan, context.procedure_id());
    let opened = match context.is_undoing() {
        true => calls.send(context, &plan.sources, MoveAction::Release, "take back").await.map(drop),
        false => calls.open(context).await,
    };
    datanodes::start_actors(state, context, calls.jobs()).await?;
    opened
}

/// Neither side waits for the other, and writers are let in first.
pub(super) async fn undo(state: &TermState, context: &mut Context, plan: &Repartition) -> Answer {
    let opened = reopen(state, context, plan).await;
    let dropped =
        datanodes::dispatch(state, context, &[Work::new(&plan.table, &plan.targets, RegionAction::Drop)]).await;
    opened.and(dropped.map(drop))
}

/// Lets the new regions serve. One that was lost since the commit is filled again, while the old ones are all there.
pub(super) async fn activate(
    state: &TermState,
    context: &mut Context,
    plan: &Repartition,
    planner: ProcedureId,
) -> Answer {
    let calls = Calls::new(state, plan, planner);
    if refusal_of(calls.send(context, &plan.targets, MoveAction::Activate, "activate").await)?.is_none() {
        return Ok(());
    }
    let held = datanodes::inspect(state, &[&plan.sources[..], &plan.targets].concat()).await?;
    let phase = |route: &Route| {
        Some(held.get(&route.region).filter(|it| it.schema.is_some())?.moving.as_ref().map(|it| it.phase))
    };
    let (lost, mut whole): (Vec<Route>, Vec<_>) =
        plan.targets.iter().partition(|route| matches!(phase(route), None | Some(Some(MovePhase::Incoming))));
    if let Some(Route { region, node }) = lost.first() {
        if plan.sources.iter().all(|route| phase(route) == Some(Some(MovePhase::Closed))) {
            if let Some(Route { region, node }) = lost.iter().find(|route| state.nodes.address(route.node).is_none()) {
                return Err(CallError::Refused(format!(
                    "node {node} was removed with region {region}, whose rows the old regions still hold. Start an \
                     empty node {node}, and a repair fills the region again"
                )));
            }
            calls.gather(context, &lost).await?;
            calls.finish(context, &lost).await?;
            context.warn(format!(
                "node {node} had lost region {region}, so it was filled again from the old regions. Any rows that it took \
                 after the switch are lost"
            ));
            whole.extend(&lost);
        } else {
            datanodes::dispatch(state, context, &[Work::new(&plan.table, &lost, RegionAction::Drop)]).await?;
            context.warn(format!("node {node} has lost region {region}. See: metasrv verify"));
        }
    }
    calls.send(context, &whole, MoveAction::Activate, "activate").await.map(drop)
}
