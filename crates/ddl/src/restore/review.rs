//! What may run after a restore.
//!
//! A restored procedure may have finished or been cancelled since the backup, and rows may have been written after
//! that. So it goes on, or back, only where the regions show that this destroys nothing.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_procedure::{Direction, Poison, ProcedureId, ProcedureInfo, RestorePolicy, StepError};
use metasrv_types::QualifiedName;

use super::inventory::{Held, first_with_rows, inventory};
use super::mark::adopt_command;
use super::{MarkDiverged, StopActors};
use crate::datanodes::change_id;
use crate::operations::{AcceptStorage, RemoveNode};
use crate::poison::{Intent, PoisonDetail, is_set_by_restore, table_of_key};
use crate::state::TermState;

pub(super) struct Policy(pub Arc<TermState>);

pub(super) fn place(Route { region, node }: Route, table: &QualifiedName) -> String {
    format!("region {region} of table {table} on node {node}")
}

#[async_trait]
impl RestorePolicy for Policy {
    async fn admit(&self, type_name: &str) -> Result<(), String> {
        match type_name {
            AcceptStorage::TYPE_NAME | RemoveNode::TYPE_NAME | MarkDiverged::TYPE_NAME | StopActors::TYPE_NAME => {
                Ok(())
            }
            _ => super::await_reconciled(&self.0).await,
        }
    }

    async fn review(&self, procedure: &ProcedureInfo, direction: Direction, poisons: &[Poison]) -> Result<(), String> {
        self.admit(&procedure.type_name).await?;
        if direction == Direction::Start {
            return Ok(());
        }
        let locks = || procedure.detail.iter().flat_map(|detail| detail.locks.iter());
        let changed: Vec<_> = locks().filter(|(_, exclusive)| *exclusive).map(|(key, _)| key).collect();
        if let Some(poison) = poisons.iter().find(|poison| is_set_by_restore(poison) && changed.contains(&&*poison.key))
        {
            let table = name_in(poison);
            return Err(format!("it is out of date, since for table {table} {}. {}", poison.cause, poison.remedy));
        }
        if let Some(objection) = moved_since(&self.0, &changed).await.map_err(|error| error.to_string())? {
            return Err(objection);
        }
        let keys = procedure.detail.iter().flat_map(|detail| &detail.poison_keys);
        let tables = keys.filter_map(|key| Some((table_of_key(&key.key)?, PoisonDetail::glimpse(&key.detail))));
        let tables: Vec<_> = tables.filter(|(_, detail)| detail.moving.is_none()).collect();
        // A procedure that the backup shows rolling back, or committed, can only have gone on in the same direction.
        if tables.is_empty() || procedure.undoing || procedure.past_point_of_no_return {
            return Ok(());
        }
        let objection =
            async |to| objection(&self.0, procedure.id, &tables, to).await.map_err(|error| error.to_string());
        // If the regions forbid a cancel, the change has already run, and will not act on the outdated table again.
        let is_relied_on = |poison: &&Poison| is_set_by_restore(poison) && locks().any(|(key, _)| key == poison.key);
        if let Some(poison) = poisons.iter().find(is_relied_on).filter(|_| direction == Direction::Forward)
            && objection(Direction::Back).await?.is_none()
        {
            let (table, id) = (name_in(poison), procedure.id);
            return Err(format!(
                "it relies on table {table}, and {}. Run: metasrv procedure cancel {id}",
                poison.cause
            ));
        }
        objection(direction).await?.map_or(Ok(()), Err)
    }
}

fn name_in(poison: &Poison) -> String {
    table_of_key(&poison.key).map_or_else(|| poison.key.clone(), |table| table.to_string())
}

/// Undoing a move that has ended would delete the only copy. The table's poison may have been cleared by force, so
/// this looks at the nodes again.
async fn moved_since(state: &TermState, locks: &[&str]) -> Result<Option<String>, StepError> {
    let names = locks.iter().filter_map(|key| table_of_key(key));
    let tables: Vec<_> = names.filter_map(|name| state.catalog.read().catalog.table(&name).cloned()).collect();
    for table in tables {
        let regions: Vec<_> = table.routes.iter().map(|route| route.region).collect();
        let inventory = inventory(state, Some(&regions)).await?;
        if let Some(held) = inventory.all().find(|held| held.serves() && !table.routes.contains(&held.route)) {
            let (place, adopt) = (place(held.route, &table.name), adopt_command(&table.name));
            return Ok(Some(format!("{place} came there after the backup. Run: {adopt}")));
        }
    }
    Ok(None)
}

/// What speaks against moving a change that the backup shows before its commit.
async fn objection(
    state: &TermState,
    id: ProcedureId,
    tables: &[(QualifiedName, PoisonDetail)],
    to: Direction,
) -> Result<Option<String>, StepError> {
    let resume = format!("Finish it with: metasrv procedure resume {id}");
    if to == Direction::Back && tables.iter().any(|(_, detail)| !detail.cleanup.undone.is_empty()) {
        return Ok(Some(format!("its job may have run since the backup, and a cancel deletes its output. {resume}")));
    }
    let regions: Vec<_> = tables.iter().flat_map(|(_, detail)| &detail.regions).map(|route| route.region).collect();
    let inventory = inventory(state, Some(&regions)).await?;
    for (name, PoisonDetail { regions, intents, .. }) in tables {
        let copies_of = |table| {
            let copies = regions.iter().flat_map(|route| inventory.copies(route.region));
            copies.filter(move |held| held.report.schema.as_ref().is_none_or(|schema| schema.table == table))
        };
        let has_applied = |held: &&Held| {
            held.report.schema.as_ref().is_some_and(|schema| intents.iter().any(|it| it.is_applied_to(schema)))
        };
        for intent in intents {
            let objection = match (intent, to) {
                (&Intent::Create { table }, _) => {
                    let is_as_created =
                        |held: &&Held| held.report.schema.as_ref().is_some_and(|schema| schema.version == 1);
                    let differs =
                        |held: &&Held| !regions.contains(&held.route) || !(is_as_created(held) || has_applied(held));
                    if let Some(held) = copies_of(table).find(differs) {
                        let (place, adopt) = (place(held.route, name), adopt_command(name));
                        return Ok(Some(format!("{place} was moved or altered after the backup. Run: {adopt}")));
                    }
                    let used =
                        first_with_rows(state, copies_of(table).filter(|_| to == Direction::Back).collect()).await?;
                    used.map(|route| {
                        format!("{} has rows that were written after the backup. {resume}", place(route, name))
                    })
                }
                (&Intent::Alter { table, .. }, Direction::Back) => copies_of(table)
                    .find(has_applied)
                    .map(|held| format!("{} applied the change after the backup. {resume}", place(held.route, name))),
                (&(Intent::Alter { table, rewrites_rows: true, .. } | Intent::Drop { table }), Direction::Forward) => {
                    let prepared = Some(change_id(id));
                    let unsure = copies_of(table).filter(|held| held.report.prepared != prepared && !has_applied(held));
                    first_with_rows(state, unsure.collect()).await?.map(|route| {
                        format!(
                            "it may have ended after the backup, and {} has rows that it would change. Submit the \
                             statement again if it is still wanted, after: metasrv procedure cancel {id}",
                            place(route, name)
                        )
                    })
                }
                _ => None,
            };
            if objection.is_some() {
                return Ok(objection);
            }
        }
    }
    Ok(None)
}
