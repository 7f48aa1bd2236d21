//! What `repair` does about a move that stopped: it keeps the copy that the route names, and drops the other.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::{MoveAction, MovePhase, RegionReport};
use metasrv_catalog::{Route, Table};
use metasrv_procedure::Context;
use metasrv_types::RegionId;

use super::routes::{owner, reroute};
use crate::datanodes::{self, Answer, CallError, Move, refusal_of};
use crate::state::TermState;

pub(crate) enum Settled {
    Wholly,
    /// The route is staged to name the source again. Once that has committed, settle once more.
    RoutedBack,
}

/// `touched` is where the move may have left regions. The caller holds its [`locks`](super::locks).
pub(crate) async fn settle_move(
    state: &Arc<TermState>,
    context: &mut Context,
    moving: &Move,
    touched: &[Route],
) -> Answer<Settled> {
    let Move { region, from, to, .. } = *moving;
    let on = |node| touched.iter().copied().filter(|route| route.node == node).collect::<Vec<_>>();
    if owner(&state.catalog.read().catalog, region) != Some(to) {
        return datanodes::undo_move(state, context, moving, on(to)).await.map(|()| Settled::Wholly);
    }
    if let Some(cause) = refusal_of(datanodes::move_call(state, context, moving, MoveAction::Activate).await)? {
        if datanodes::inspect(state, &[Route { region, node: to }]).await?.contains_key(&region) {
            return Err(CallError::Refused(cause));
        }
        datanodes::shut_out_late_calls(state, context, &moving.table, &on(from)).await?;
        let source = datanodes::inspect(state, &[Route { region, node: from }]).await?.remove(&region);
        if source.and_then(|report| report.moving).is_some_and(|sealed| sealed.id == moving.id) {
            context.warn(format!(
                "node {to} has lost region {region}, so it is back on node {from} as it was when it was sealed. \
                 Any rows that node {to} took after that are lost"
            ));
            let edits = reroute(&state.catalog.read().catalog, &[Route { region, node: from }]);
            state.stage_change(context, edits, Vec::new());
            return Ok(Settled::RoutedBack);
        }
    }
    datanodes::drop_copies(state, context, moving, on(from)).await.map(|()| Settled::Wholly)
}

/// Lets the table's own regions serve again after a repartition that was given up, or a move whose poison was cleared
/// by force.
pub(crate) async fn end_stray_moves(
    state: &TermState,
    context: &mut Context,
    table: &Table,
    reports: &BTreeMap<RegionId, RegionReport>,
) -> Answer {
    for &Route { region, node } in &table.routes {
        let Some(stray) = reports.get(&region).and_then(|report| report.moving.as_ref()) else { continue };
        let action = match stray.phase {
            MovePhase::Leaving | MovePhase::Sealed | MovePhase::Closed => MoveAction::Release,
            MovePhase::Incoming | MovePhase::Complete => MoveAction::Activate,
        };
        let moving = Move { id: stray.id.clone(), table: table.name.clone(), region, from: node, to: node };
        datanodes::move_call(state, context, &moving, action).await?;
        context.warn(format!("region {region} on node {node} was {stray}, and now serves. See: metasrv verify"));
    }
    Ok(())
}
