//! Calls about jobs.

use std::cmp::Reverse;
use std::sync::Arc;

use futures::StreamExt;
use metasrv_catalog::Route;
use metasrv_catalog::job::{ActorStatus, InputState, Job, StateTable, StreamAction, StreamCall};
use metasrv_catalog::region::RegionError;
use metasrv_procedure::{Context, StepError};
use metasrv_types::{NodeId, RegionId, StateTableId};

use super::errors::{Answer, CallError, Gravity};
use super::{address, by_node, fences, within};
use crate::limits::CONCURRENT_CALLS;
use crate::state::TermState;

pub(crate) type Call = (NodeId, StreamAction);
type Outcome = (NodeId, Result<Vec<InputState>, RegionError>);

/// One call to each node that holds some of `routes`.
fn on_regions(routes: &[Route], action: impl Fn(Vec<RegionId>) -> StreamAction) -> Vec<Call> {
    by_node(routes).into_iter().map(|(node, regions)| (node, action(regions))).collect()
}

fn failure(node: NodeId, error: &RegionError) -> CallError {
    let verb = if Gravity::of(error) == Gravity::Refused { " refused" } else { "" };
    CallError::new(node, error, format!("node {node}{verb}: {error}"))
}

/// Sends the calls at once under one new fence, so none may concern what another does.
async fn send(state: &TermState, context: &mut Context, calls: Vec<Call>) -> Result<Vec<Outcome>, StepError> {
    if calls.is_empty() {
        return Ok(Vec::new());
    }
    let (fence, floor) = fences(context).await?;
    let send = |(node, action): Call| async move {
        let limit = match action {
            // Making a slot waits for the source's open transactions.
            StreamAction::Provision(_) | StreamAction::Release { .. } => state.options.rewrite_timeout,
            StreamAction::Start(_) | StreamAction::Stop { .. } => state.options.node_timeout,
            _ => state.options.procedures.step_timeout / 2,
        };
        let answer = match (address(state, node), action) {
            (Err(_), StreamAction::Detach { .. } | StreamAction::Stop { .. }) => Ok(Vec::new()),
            (Err(removed), _) => Err(removed),
            // A node that runs no jobs holds nothing of any, so an undo has nothing to ask of it.
            (_, StreamAction::Detach { .. }) if state.nodes.lacks_jobs(node) => Ok(Vec::new()),
            (Ok(address), action) => {
                let call = StreamCall { cluster_id: state.cluster_id.clone(), node, fence, floor, action };
                within(limit, state.datanodes.stream(&address, call)).await
            }
        };
        (node, answer)
    };
    let outcomes: Vec<_> = futures::stream::iter(calls).map(send).buffered(CONCURRENT_CALLS).collect().await;
    let mut errors = outcomes.iter().filter_map(|(_, answer)| answer.as_ref().err());
    match errors.find(|error| Gravity::of(error) == Gravity::Superseded) {
        Some(error) => Err(StepError::superseded(error)),
        None => Ok(outcomes),
    }
}

pub(crate) async fn send_all(state: &TermState, context: &mut Context, calls: Vec<Call>) -> Answer<Vec<InputState>> {
    let outcomes = send(state, context, calls).await?;
    let failures = outcomes.iter().filter_map(|(node, answer)| Some((*node, answer.as_ref().err()?)));
    match failures.min_by_key(|(_, error)| Reverse(Gravity::of(error))) {
        Some((node, error)) => Err(failure(node, error)),
        None => Ok(outcomes.into_iter().filter_map(|(_, answer)| answer.ok()).flatten().collect()),
    }
}

/// Returns each call's failure, if any, for calls that the step can do without.
pub(super) async fn try_all(
    state: &TermState,
    context: &mut Context,
    calls: Vec<Call>,
) -> Result<Vec<Option<StepError>>, StepError> {
    let outcomes = send(state, context, calls).await?;
    Ok(outcomes.into_iter().map(|(node, answer)| answer.err().map(|error| failure(node, &error).into())).collect())
}

pub(crate) async fn attach(state: &TermState, context: &mut Context, tables: Vec<StateTable<'_>>) -> Answer {
    for StateTable { id, kind, table } in tables {
        let attach = |regions| StreamAction::Attach { state: id, kind, regions };
        send_all(state, context, on_regions(&table.routes, attach)).await?;
    }
    Ok(())
}

pub(crate) async fn detach(state: &TermState, context: &mut Context, id: StateTableId, routes: &[Route]) -> Answer {
    send_all(state, context, on_regions(routes, |regions| StreamAction::Detach { state: id, regions })).await.map(drop)
}

/// Gives a new job what it needs outside the cluster.
pub(crate) async fn provision(state: &TermState, context: &mut Context, job: &Arc<Job>) -> Answer {
    send_all(state, context, vec![(job.node, StreamAction::Provision(job.clone()))]).await.map(drop)
}

/// Has the job's node make its actor, idle, and so show that it can run it.
pub(crate) async fn build_actor(state: &TermState, context: &mut Context, job: &Arc<Job>) -> Answer {
    let build = job.actor().map(|_| (job.node, StreamAction::Build(job.clone())));
    send_all(state, context, Vec::from_iter(build)).await.map(drop)
}

/// Why the job's node cannot run it, if it cannot.
pub(crate) async fn try_build(
    state: &TermState,
    context: &mut Context,
    job: &Arc<Job>,
) -> Result<Option<StepError>, StepError> {
    Ok(try_all(state, context, vec![(job.node, StreamAction::Build(job.clone()))]).await?.pop().flatten())
}

/// An actor that cannot be started now is left to the supervisor, which may move it. Waiting here would hold the very
/// lock that the move needs.
pub(crate) async fn start_actors(
    state: &TermState,
    context: &mut Context,
    mut jobs: Vec<Arc<Job>>,
) -> Result<(), StepError> {
    jobs.retain(|job| job.actor().is_some());
    state.stage_jobs_resumed(context, &jobs);
    let calls = jobs.iter().map(|job| (job.node, StreamAction::Start(job.clone()))).collect();
    for (job, failure) in jobs.iter().zip(try_all(state, context, calls).await?) {
        if let Some(error) = failure {
            context.warn(format!("job {} has not started yet, and will once it can: {error}", job.name));
        }
    }
    Ok(())
}

/// Stops a table's reader at a commit boundary if it can be reached, and then seals each region where it stands.
pub(crate) async fn seal(state: &TermState, context: &mut Context, job: &Job) -> Answer<Vec<InputState>> {
    stop_actors(state, context, &[job]).await?;
    let Some(input) = job.state_tables().next() else { return Ok(Vec::new()) };
    send_all(state, context, on_regions(&input.table.routes, |regions| StreamAction::Seal { state: input.id, regions }))
        .await
}

/// An actor that is not reached ends by itself, once its regions refuse it.
pub(crate) async fn stop_actors(state: &TermState, context: &mut Context, jobs: &[&Job]) -> Result<(), StepError> {
    let alive = state.nodes.alive_for_jobs();
    let reachable = jobs.iter().filter(|job| alive.contains(&job.node));
    let calls = reachable.filter_map(|job| Some((job.node, StreamAction::Stop { job: job.id, actor: job.actor()? })));
    try_all(state, context, calls.collect()).await.map(drop)
}

pub(crate) async fn actors_on(state: &TermState, node: NodeId) -> Result<Vec<ActorStatus>, RegionError> {
    within(state.options.node_timeout, state.datanodes.actors(&address(state, node)?, &state.cluster_id, node)).await
}
