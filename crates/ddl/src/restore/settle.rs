//! Ending what was under way on a table's regions when the store was lost, from what the regions alone tell.

use metasrv_catalog::Route;
use metasrv_catalog::job::StreamAction;
use metasrv_catalog::region::{MoveAction, MoveCall, MovePhase, RegionAction, RegionMove, RegionSchema};
use metasrv_procedure::{Context, StepError};
use metasrv_types::{QualifiedName, StateTableId, TableId};

use super::holdings::Held;
use crate::datanodes::{Work, fences, gone, within};
use crate::state::TermState;

impl TermState {
    /// Makes each copy an ordinary region. A change that any region has applied is finished, since it had passed its
    /// point of no return, and any other is undone.
    pub(super) async fn settle_regions(
        &self,
        context: &mut Context,
        table: &QualifiedName,
        copies: &[&Held],
        newest: &RegionSchema,
    ) -> Result<(), StepError> {
        let mut calls = Vec::new();
        for Held { route, report } in copies.iter().copied() {
            let change = report.prepared_change.as_ref();
            let change = change.filter(|change| change.target == *newest && change.serial_fills().next().is_none());
            match (report.schema.as_ref() == Some(newest), &report.prepared, change) {
                (true, None, _) => {}
                (true, Some(id), _) => calls.push((route, id, RegionAction::Undo)),
                (false, Some(id), Some(change)) => calls.push((route, id, RegionAction::Apply(change.clone()))),
                (false, ..) => {
                    return Err(StepError::refused(format!(
                        "region {} of table {table} on node {} is behind the others, by a change that cannot be made \
                         again. Restore a later backup, or copy the rows out of the engines and drop the table",
                        route.region, route.node
                    )));
                }
            }
        }
        for Held { route, report } in copies.iter().copied() {
            if let Some(moving) = &report.moving {
                self.end_move(context, *route, moving).await?;
            }
        }
        for (route, id, action) in calls {
            let verb = if action == RegionAction::Undo { "undid" } else { "finished" };
            context.warn(format!("{verb} change {id} on region {}", route.region));
            let work = Work { table, routes: std::slice::from_ref(route), hosts: &[], action };
            self.dispatch_for(context, id, &[work], &Vec::new()).await?.require_all()?;
        }
        // Nobody would read such a cursor's outbox, or write to such an input, and both hold up other writers.
        for (Route { region, node }, state) in self.unknown_state_tables(newest.table, copies) {
            context.warn(format!("region {region} no longer serves a job that was created after the backup"));
            self.send_all(context, vec![(node, StreamAction::Detach { state, regions: vec![region] })]).await?;
        }
        Ok(())
    }

    /// The state tables on a table's regions that no job in the catalog has.
    pub(super) fn unknown_state_tables(&self, table: TableId, copies: &[&Held]) -> Vec<(Route, StateTableId)> {
        let cached = self.catalog.read();
        let known: Vec<_> =
            cached.catalog.jobs_using(table.into()).flat_map(|job| job.state_tables()).map(|state| state.id).collect();
        let held = copies.iter().flat_map(|held| held.report.state_tables.iter().map(|state| (held.route, *state)));
        held.filter(|(_, state)| !known.contains(state)).collect()
    }

    async fn end_move(&self, context: &mut Context, route: Route, moving: &RegionMove) -> Result<(), StepError> {
        let Route { region, node } = route;
        let address = self.nodes.address(node).ok_or_else(|| StepError::fatal(gone(node)))?;
        let (fence, floor) = fences(context).await?;
        let action = if moving.phase == MovePhase::Complete { MoveAction::Activate } else { MoveAction::Release };
        let (cluster_id, move_id) = (self.cluster_id.clone(), moving.id.clone());
        let call = MoveCall { cluster_id, node, fence, floor, move_id, regions: vec![region], action };
        let ended = within(self.options.procedures.step_timeout, self.datanodes.move_regions(&address, call)).await;
        ended.map(drop).map_err(|error| StepError::retry(format!("cannot end the move of region {region}: {error}")))
    }
}
