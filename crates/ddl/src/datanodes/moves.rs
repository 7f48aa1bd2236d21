//! Calls to the datanodes of a move or a repartition.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use metasrv_catalog::Route;
use metasrv_catalog::region::{
    Fence, MoveAction, MoveCall, MovePhase, MoveProgress, MoveSource, RegionAction, RegionError, RegionErrorKind,
    RegionMove,
};
use metasrv_procedure::Context;
use metasrv_types::{NodeId, QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use super::errors::{Answer, CallError, Gravity, refusal_of};
use super::regions::{Work, dispatch, inspect};
use super::{fences, within};
use crate::state::TermState;

/// What each region of a group adds to a call's time-out.
const TIME_PER_REGION: Duration = Duration::from_millis(20);
const KEEP_UP_INTERVAL: Duration = Duration::from_millis(20);
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);

/// One region, with the logical regions that it hosts, on its way between two nodes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Move {
    /// The id by which the regions know the move.
    pub id: String,
    pub table: QualifiedName,
    pub region: RegionId,
    pub from: NodeId,
    pub to: NodeId,
}

impl Move {
    /// The action, for the node that it concerns.
    fn order(&self, state: &TermState, action: MoveAction) -> Order {
        let (node, verb) = match action {
            MoveAction::Check | MoveAction::Capture => (self.from, "hand over"),
            MoveAction::Seal | MoveAction::Close => (self.from, "seal"),
            MoveAction::Release => (self.from, "take back"),
            MoveAction::Copy(_) | MoveAction::Gather(_) | MoveAction::Finish => (self.to, "copy"),
            MoveAction::Activate => (self.to, "activate"),
        };
        let task = format!("{verb} region {} of table {}", self.region, self.table);
        Order { node, regions: moving_regions(state, self.region), action, task }
    }
}

/// What one node is to do to some regions.
pub(crate) struct Order {
    pub node: NodeId,
    pub regions: Vec<RegionId>,
    pub action: MoveAction,
    /// Follows "did not".
    pub task: String,
}

fn removed() -> RegionError {
    RegionError::new(RegionErrorKind::Failed, "the node was removed")
}

/// `what` says which node failed at what.
fn judge<T>(node: NodeId, what: &str, answer: Result<T, RegionError>) -> Answer<T> {
    answer.map_err(|error| CallError::new(node, &error, format!("{what}: {error}")))
}

/// The region, and then those that it hosts.
pub(crate) fn moving_regions(state: &TermState, region: RegionId) -> Vec<RegionId> {
    state.catalog.read().catalog.region_group(region).iter().map(|(_, route)| route.region).collect()
}

/// Where the group's regions lie on `node`, or would.
pub(crate) fn routes_on(state: &TermState, region: RegionId, node: NodeId) -> Vec<Route> {
    moving_regions(state, region).into_iter().map(|region| Route { region, node }).collect()
}

pub(crate) fn move_call_timeout(state: &TermState, regions: usize) -> Duration {
    state.options.procedures.step_timeout / 2 + TIME_PER_REGION * regions as u32
}

/// Refuses if the node lacks the calls of a move, which are optional. It changes nothing, and takes no fence.
pub(crate) async fn check_can_move(state: &TermState, node: NodeId) -> Answer {
    let (fence, floor) = (Fence::default(), Fence::default());
    let (cluster_id, action) = (state.cluster_id.clone(), MoveAction::Check);
    let call = MoveCall { cluster_id, node, fence, floor, move_id: String::new(), regions: Vec::new(), action };
    let answer = send_move(state, call, state.options.node_timeout).await;
    judge(node, &format!("node {node} cannot take part in a move"), answer.map(drop))
}

/// Sends one action, under a new fence, to the node that it concerns in each of these moves of one procedure.
pub(crate) async fn move_calls(
    state: &TermState,
    context: &mut Context,
    moves: &[Move],
    action: MoveAction,
) -> Answer<MoveProgress> {
    let orders = moves.iter().map(|moving| moving.order(state, action.clone())).collect();
    send_orders(state, context, &moves[0].id, orders).await
}

pub(crate) async fn move_call(
    state: &TermState,
    context: &mut Context,
    moving: &Move,
    action: MoveAction,
) -> Answer<MoveProgress> {
    move_calls(state, context, std::slice::from_ref(moving), action).await
}

/// Sends orders for different regions at once, under one new fence, and sums up the answers.
///
/// A source paces its writers by its target's fetches. So a target that has caught up goes on fetching while it waits
/// for the others.
pub(crate) async fn send_orders(
    state: &TermState,
    context: &mut Context,
    move_id: &str,
    orders: Vec<Order>,
) -> Answer<MoveProgress> {
    let (fence, floor) = fences(context).await?;
    let unanswered = &watch::Sender::new(orders.len());
    let send = |Order { node, regions, action, task }| async move {
        let (limit, holds_up_writers) = (move_call_timeout(state, regions.len()), action == MoveAction::Finish);
        let copies = matches!(action, MoveAction::Copy(_) | MoveAction::Gather(_));
        let (cluster_id, move_id) = (state.cluster_id.clone(), move_id.to_owned());
        let call = MoveCall { cluster_id, node, fence, floor, move_id, regions, action };
        let mut answer = tokio::select! {
            biased;
            answer = send_move(state, call.clone(), limit) => answer,
            silent = until_silent(state, node), if holds_up_writers => Err(silent),
        };
        unanswered.send_modify(|count| *count -= 1);
        while copies && answer.as_ref().is_ok_and(|progress| progress.caught_up) {
            if timeout(KEEP_UP_INTERVAL, unanswered.subscribe().wait_for(|count| *count == 0)).await.is_ok() {
                break;
            }
            answer = send_move(state, call.clone(), limit).await;
        }
        (node, task, answer)
    };
    let mut answers = join_all(orders.into_iter().map(send)).await;
    answers.sort_by_key(|(.., answer)| Reverse(answer.as_ref().err().map(Gravity::of)));
    let mut sum = MoveProgress { caught_up: true, ..MoveProgress::default() };
    for (node, task, answer) in answers {
        let MoveProgress { rows_copied, lag_bytes, caught_up, rows_expected } =
            judge(node, &format!("node {node} did not {task}"), answer)?;
        sum = MoveProgress {
            rows_copied: sum.rows_copied + rows_copied,
            lag_bytes: sum.lag_bytes + lag_bytes,
            caught_up: sum.caught_up && caught_up,
            rows_expected: sum.rows_expected + rows_expected,
        };
    }
    Ok(sum)
}

async fn send_move(state: &TermState, call: MoveCall, limit: Duration) -> Result<MoveProgress, RegionError> {
    match state.nodes.address(call.node) {
        Some(address) => within(limit, state.datanodes.move_regions(&address, call)).await,
        None if call.action == MoveAction::Release => Ok(MoveProgress::default()),
        None => Err(removed()),
    }
}

async fn until_silent(state: &TermState, node: NodeId) -> RegionError {
    while state.nodes.alive().contains(&node) {
        tokio::time::sleep(LIVENESS_INTERVAL).await;
    }
    RegionError::new(RegionErrorKind::Unavailable, "its heartbeats have stopped")
}

pub(crate) fn source_address(state: &TermState, Route { region, node }: Route) -> Answer<String> {
    let removed = || CallError::Refused(format!("node {node}, which held region {region}, was removed"));
    state.nodes.address(node).ok_or_else(removed)
}

/// Has the targets copy for a moment.
pub(crate) async fn copy(state: &TermState, context: &mut Context, moves: &[Move]) -> Answer<MoveProgress> {
    let order = |moving: &Move| {
        let address = source_address(state, Route { region: moving.region, node: moving.from })?;
        let catalog = state.catalog.snapshot();
        let schemas =
            catalog.region_group(moving.region).iter().map(|(table, _)| Arc::new(table.region_schema())).collect();
        Ok(moving.order(state, MoveAction::Copy(MoveSource { node: moving.from, address, schemas })))
    };
    let orders = moves.iter().map(order).collect::<Answer<_>>()?;
    send_orders(state, context, &moves[0].id, orders).await
}

/// Undoes a move whose route has not changed. Neither node waits for the other, and writers are let in first.
pub(crate) async fn undo_move(state: &TermState, context: &mut Context, moving: &Move, copies: Vec<Route>) -> Answer {
    let released = move_call(state, context, moving, MoveAction::Release).await;
    let dropped = drop_copies(state, context, moving, copies).await;
    let refusal = refusal_of(released)?.or(refusal_of(dropped)?);
    refusal.map_or(Ok(()), |cause| Err(CallError::Refused(cause)))
}

/// Drops what the move has left at these places. A region that serves there is not its to drop: after a restore,
/// it may hold the only rows.
pub(crate) async fn drop_copies(
    state: &TermState,
    context: &mut Context,
    moving: &Move,
    mut copies: Vec<Route>,
) -> Answer {
    let reports = inspect(state, &copies).await?;
    copies.retain(|Route { region, node }| {
        let held = reports.get(region).filter(|report| report.schema.is_some());
        let is_own = held.is_none_or(|report| report.moving.as_ref().is_some_and(|it| it.id == moving.id));
        if !is_own {
            context.warn(format!("node {node} has a region {region} of its own, which stays. See: metasrv verify"));
        }
        is_own
    });
    drop_moved(state, context, moving, &copies).await
}

pub(crate) async fn drop_moved(state: &TermState, context: &mut Context, moving: &Move, routes: &[Route]) -> Answer {
    dispatch(state, context, &[Work::new(&moving.table, routes, RegionAction::Drop)]).await.map(drop)
}

/// Ends a move on one region whose other side is unknown, so that the region serves.
pub(crate) async fn end_move(state: &TermState, context: &mut Context, route: Route, moving: &RegionMove) -> Answer {
    let Route { region, node } = route;
    let (fence, floor) = fences(context).await?;
    let action = if moving.phase == MovePhase::Complete { MoveAction::Activate } else { MoveAction::Release };
    let (cluster_id, move_id) = (state.cluster_id.clone(), moving.id.clone());
    let call = MoveCall { cluster_id, node, fence, floor, move_id, regions: vec![region], action };
    let ended = send_move(state, call, state.options.procedures.step_timeout).await;
    judge(node, &format!("cannot end the move of region {region}"), ended.map(drop))
}
