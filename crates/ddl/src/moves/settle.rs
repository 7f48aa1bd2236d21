//! What `repair` does about a move that stopped: it keeps the copy that the route names, and drops the other.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::{MoveAction, MovePhase, RegionReport};
use metasrv_catalog::{Route, Table};
use metasrv_procedure::Context;
use metasrv_types::RegionId;

use super::calls::Answer;
use super::{Move, owner, reroute};
use crate::state::TermState;

pub(crate) enum Settled {
    Wholly,
    /// The route is staged to name the source again. Once that has committed, settle once more.
    RoutedBack,
}

impl TermState {
    /// `touched` is where the move may have left regions. The caller holds its [`locks`](super::locks).
    pub(crate) async fn settle_move(
        self: &Arc<Self>,
        context: &mut Context,
        moving: &Move,
        touched: &[Route],
    ) -> Answer<Settled> {
        let Move { region, from, to, .. } = *moving;
        let on = |node| touched.iter().copied().filter(|route| route.node == node).collect::<Vec<_>>();
        if owner(&self.catalog.read().catalog, region) != Some(to) {
            return Ok(self.undo_move(context, moving, on(to)).await?.map(|()| Settled::Wholly));
        }
        if let Err(refusal) = self.move_call(context, moving, MoveAction::Activate).await? {
            if self.inspect(&[Route { region, node: to }]).await?.contains_key(&region) {
                return Ok(Err(refusal));
            }
            if let Err(refusal) = self.shut_out_late_calls(context, &moving.table, &on(from)).await?.verdict()? {
                return Ok(Err(refusal));
            }
            let source = self.inspect(&[Route { region, node: from }]).await?.remove(&region);
            if source.and_then(|report| report.moving).is_some_and(|sealed| sealed.id == moving.id) {
                context.warn(format!(
                    "node {to} has lost region {region}, so it is back on node {from} as it was when it was sealed. \
                     Any rows that node {to} took after that are lost"
                ));
                let edits = reroute(&self.catalog.read().catalog, region, from);
                self.stage_change(context, edits, Vec::new());
                return Ok(Ok(Settled::RoutedBack));
            }
        }
        Ok(self.drop_copies(context, moving, on(from)).await?.map(|()| Settled::Wholly))
    }

    /// Lets the table's own regions serve again after a move whose poison was cleared by force.
    pub(crate) async fn end_stray_moves(
        &self,
        context: &mut Context,
        table: &Table,
        reports: &BTreeMap<RegionId, RegionReport>,
    ) -> Answer<()> {
        for &Route { region, node } in &table.routes {
            let Some(stray) = reports.get(&region).and_then(|report| report.moving.as_ref()) else { continue };
            let action = match stray.phase {
                MovePhase::Leaving | MovePhase::Sealed => MoveAction::Release,
                MovePhase::Incoming | MovePhase::Complete => MoveAction::Activate,
            };
            let moving = Move { id: stray.id.clone(), table: table.name.clone(), region, from: node, to: node };
            if let Err(refusal) = self.move_call(context, &moving, action).await? {
                return Ok(Err(refusal));
            }
            context.warn(format!("region {region} on node {node} was {stray}, and now serves. See: metasrv verify"));
        }
        Ok(Ok(()))
    }
}
