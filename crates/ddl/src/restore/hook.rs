//! What a restore has to say inside the procedures.

use async_trait::async_trait;
use metasrv_catalog::{Change, RegionWork, Route};
use metasrv_plan::{PlanErrorKind, table_key};
use metasrv_procedure::{Context, Poison, ProcedureId, StepError};
use metasrv_types::QualifiedName;

use super::inventory::{Inventory, first_with_rows, hosted_orphan, inventory};
use super::mark::adopt_command;
use super::review::place;
use super::sequences::raise_sequences_of;
use crate::common::{refuse, shell_word};
use crate::datanodes::{self, change_id};
use crate::poison::{PoisonDetail, is_set_by_restore, rewrites_rows};
use crate::state::{RestoreHook, TermState, node_resource};

pub(crate) struct Hook;

#[async_trait]
impl RestoreHook for Hook {
    async fn raise_sequences(&self, state: &TermState, table: &QualifiedName, poisons: &[Poison]) {
        if state.restored.is_some() {
            raise_sequences_of(state, table, poisons).await;
        }
    }

    async fn review_plan(&self, state: &TermState, context: &mut Context, change: &Change) -> Result<(), StepError> {
        if let Some((node, message)) = super::awaited_witness(state) {
            return Err(StepError::unreachable(node_resource(node), message));
        }
        if !state.is_from_backup(context.root_id()) {
            return Ok(());
        }
        let refuse = |harm: String| {
            Err(StepError::refused(format!(
                "the statement was restored from a backup, and may have run or been cancelled since. It would {harm}. \
                 Submit it again if that is wanted"
            )))
        };
        let catalog = state.catalog.snapshot();
        if let Some(sequence) = change.sequence_restarts.iter().find_map(|(id, _)| catalog.sequence_by_id(*id)) {
            return refuse(format!("set sequence {} back", sequence.name));
        }
        let does_harm = |work: &&RegionWork| {
            work.drops() || work.hides || work.alter().is_some_and(|it| rewrites_rows(it, &catalog))
        };
        for work in change.regions.iter().filter(does_harm).collect::<Vec<_>>() {
            context.checkpoint().await?;
            let inventory =
                inventory(state, Some(&Vec::from_iter(work.routes.iter().map(|route| route.region)))).await?;
            if let Some(route) = first_with_rows(state, inventory.all().collect()).await? {
                return refuse(format!("change the rows in {}", place(route, &work.table)));
            }
        }
        Ok(())
    }

    /// An alter that keeps the version leaves no lasting trace where it was applied after the backup. So it concerns
    /// only the regions that still have it staged.
    async fn unapplied(
        &self,
        state: &TermState,
        planner: ProcedureId,
        mut alters: Vec<RegionWork>,
    ) -> Result<Vec<RegionWork>, StepError> {
        for work in alters.iter_mut().filter(|_| state.is_from_backup(planner)) {
            if work.alter().is_some_and(|alter| alter.from_version == alter.target.version) {
                let (reports, prepared) = (datanodes::inspect(state, &work.routes).await?, Some(change_id(planner)));
                work.routes.retain(|route| reports.get(&route.region).is_none_or(|report| report.prepared == prepared));
            }
        }
        Ok(alters)
    }

    async fn review_repair(
        &self,
        state: &TermState,
        context: &mut Context,
        table: &QualifiedName,
    ) -> Result<(), StepError> {
        let poisons = context.poisons();
        let Some(own) = poisons.iter().find(|poison| poison.key == table_key(table)) else { return Ok(()) };
        if is_set_by_restore(own) {
            return Err(StepError::refused(own));
        }
        if !state.is_from_backup(own.procedure_id) {
            return Ok(());
        }
        context.checkpoint().await?;
        for poison in poisons.iter().filter(|poison| poison.procedure_id == own.procedure_id) {
            let PoisonDetail { regions, cleanup, .. } = PoisonDetail::of(poison)?;
            let mut leftovers: Vec<_> = regions.iter().map(|route| route.region).collect();
            leftovers.retain(|region| state.catalog.read().catalog.table_by_region(*region).is_none());
            let inventory =
                if leftovers.is_empty() { Inventory::default() } else { inventory(state, Some(&leftovers)).await? };
            let at_stake = match first_with_rows(state, inventory.all().collect()).await? {
                Some(Route { region, node }) => format!("the rows in region {region} on node {node}"),
                None if !cleanup.undone.is_empty() => "the output of a job".to_owned(),
                None => continue,
            };
            return Err(StepError::refused(format!(
                "a repair would delete {at_stake}, which may be newer than the backup. To keep that, run `{}`. To \
                 delete it, run: metasrv sql {}",
                adopt_command(table),
                shell_word(&format!("DROP TABLE {table}"))
            )));
        }
        Ok(())
    }

    async fn review_move(&self, state: &TermState, source: Route) -> Result<(), StepError> {
        if state.restored.is_none() {
            return Ok(());
        }
        let reports = datanodes::inspect(state, &[source]).await?;
        let Some(orphan) = reports.values().find_map(|report| hosted_orphan(state, report)) else { return Ok(()) };
        let message = format!(
            "region {} holds the rows of logical region {orphan}, which no table has. Adopt or drop that first. See: \
             metasrv verify",
            source.region
        );
        Err(refuse(PlanErrorKind::InUse, message))
    }
}
