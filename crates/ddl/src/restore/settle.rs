//! Ending what was under way on a table's regions when the store was lost, from what the regions alone tell.

use metasrv_catalog::Route;
use metasrv_catalog::job::StreamAction;
use metasrv_catalog::region::{RegionAction, RegionSchema};
use metasrv_procedure::{Context, StepError};
use metasrv_types::{QualifiedName, StateTableId, TableId};

use super::inventory::Held;
use crate::common::shell_word;
use crate::datanodes::{self, Work};
use crate::state::TermState;

/// Makes each copy an ordinary region. A change that any region has applied had committed, so it is finished. Any
/// other is undone.
pub(super) async fn settle_regions(
    state: &TermState,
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
            (false, ..) => context.warn(format!(
                "region {} on node {} is behind the others. Bring it level with: metasrv repair {}",
                route.region,
                route.node,
                shell_word(&table.to_string())
            )),
        }
    }
    for Held { route, report } in copies.iter().copied() {
        if let Some(moving) = &report.moving {
            datanodes::end_move(state, context, *route, moving).await?;
        }
    }
    for (route, id, action) in calls {
        let verb = if action == RegionAction::Undo { "undid" } else { "finished" };
        context.warn(format!("{verb} change {id} on region {}", route.region));
        let work = Work::new(table, std::slice::from_ref(route), action);
        datanodes::dispatch_for(state, context, id, &[work]).await?;
    }
    // A job that was created after the backup is gone. Its cursor would let the outbox fill up, and its input would
    // keep clients from writing.
    for (Route { region, node }, id) in unknown_state_tables(state, newest.table, copies) {
        context.warn(format!("region {region} no longer serves a job that was created after the backup"));
        datanodes::send_all(state, context, vec![(node, StreamAction::Detach { state: id, regions: vec![region] })])
            .await?;
    }
    Ok(())
}

/// The state tables on a table's regions that no job in the catalog has.
pub(super) fn unknown_state_tables(state: &TermState, table: TableId, copies: &[&Held]) -> Vec<(Route, StateTableId)> {
    let cached = state.catalog.read();
    let known: Vec<_> =
        cached.catalog.jobs_using(table.into()).flat_map(|job| job.state_tables()).map(|known| known.id).collect();
    let held = copies.iter().flat_map(|held| held.report.state_tables.iter().map(|id| (held.route, *id)));
    held.filter(|(_, id)| !known.contains(id)).collect()
}
