//! What may run after a restore.
//!
//! A restored procedure may have finished or been cancelled since the backup, and rows may have been written after
//! that. So it goes on, or back, only where the regions show that this destroys nothing.

use async_trait::async_trait;
use metasrv_catalog::job::JobWork;
use metasrv_catalog::region::RegionChange;
use metasrv_catalog::{Change, RegionWork, Route, WorkAction};
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Direction, Poison, ProcedureId, ProcedureInfo, RestorePolicy, StepError};
use metasrv_types::{QualifiedName, RegionId};
use tokio::time::Instant;

use super::holdings::{Held, Holdings};
use super::mark::adopt_command;
use super::survey::LOOK_INTERVAL;
use super::{MarkDiverged, StopActors, is_set_by_restore};
use crate::datanodes::change_id;
use crate::limits::{RESTORE_NODE_WAIT, RESTORE_SURVEY_WAIT};
use crate::procedures::doubt::{Doubt, shell_word, table_of_key};
use crate::procedures::{self, RemoveNode};
use crate::state::TermState;

/// The change that a procedure has planned and not finished with.
pub(super) fn change_of(procedure: &ProcedureInfo) -> Option<Change> {
    procedures::change_in(&procedure.type_name, &procedure.detail.as_ref()?.dump)
}

fn regions_of<'a>(works: impl IntoIterator<Item = &'a RegionWork>) -> Vec<RegionId> {
    works.into_iter().flat_map(|work| &work.routes).map(|route| route.region).collect()
}

fn place(Route { region, node }: Route, table: &QualifiedName) -> String {
    format!("region {region} of table {table} on node {node}")
}

/// Whether only the id of the last change tells a region that has applied this one.
fn keeps_version(alter: &RegionChange) -> bool {
    alter.from_version == alter.target.version
}

#[async_trait]
impl RestorePolicy for TermState {
    async fn admit(&self, type_name: &str) -> Result<(), String> {
        match type_name {
            RemoveNode::TYPE_NAME | MarkDiverged::TYPE_NAME | StopActors::TYPE_NAME => Ok(()),
            _ => self.await_survey().await,
        }
    }

    async fn review(&self, procedure: &ProcedureInfo, direction: Direction, poisons: &[Poison]) -> Result<(), String> {
        RestorePolicy::admit(self, &procedure.type_name).await?;
        if direction == Direction::Start {
            return Ok(());
        }
        let locks = || procedure.detail.iter().flat_map(|detail| detail.locks.iter());
        let changed: Vec<_> = locks().filter(|(_, exclusive)| *exclusive).map(|(key, _)| key).collect();
        if let Some(poison) = poisons.iter().find(|poison| is_set_by_restore(poison) && changed.contains(&&*poison.key))
        {
            let table = table_of_key(&poison.key).unwrap_or(&poison.key);
            return Err(format!("it is out of date, since for table {table} {}. {}", poison.cause, poison.remedy));
        }
        if let Some(objection) = self.moved_since(&changed).await.map_err(|error| error.to_string())? {
            return Err(objection);
        }
        // A rollback that the backup shows can only have gone on, so no table came of it.
        let change = change_of(procedure).filter(|_| !procedure.undoing && !procedure.past_point_of_no_return);
        let Some(change) = change else { return Ok(()) };
        let objection = async |to| self.objection(procedure.id, &change, to).await.map_err(|error| error.to_string());
        // One that cannot be cancelled has run since the backup, so it does not act on the outdated table again.
        let is_relied_on = |poison: &&Poison| is_set_by_restore(poison) && locks().any(|(key, _)| key == poison.key);
        if let Some(poison) = poisons.iter().find(is_relied_on).filter(|_| direction == Direction::Forward)
            && objection(Direction::Back).await?.is_none()
        {
            let (table, id) = (table_of_key(&poison.key).unwrap_or(&poison.key), procedure.id);
            return Err(format!(
                "it relies on table {table}, and {}. Run: metasrv procedure cancel {id}",
                poison.cause
            ));
        }
        objection(direction).await?.map_or(Ok(()), Err)
    }
}

impl TermState {
    /// Gives nodes that are running a moment to register, and the comparison a while to end.
    pub(super) async fn await_survey(&self) -> Result<(), String> {
        let Some(restored) = &self.restored else { return Ok(()) };
        let asked = Instant::now();
        while let Some(outstanding) = restored.outstanding() {
            let absent = self.absent(&outstanding);
            if let Some(first) = absent.first().filter(|_| asked.elapsed() > RESTORE_NODE_WAIT) {
                let nodes: Vec<_> = absent.iter().map(|node| format!("node {node}")).collect();
                return Err(format!(
                    "the cluster was restored from a backup, and takes no DDL until it has heard from {}. Start each, \
                     or if one is lost for good run: metasrv node remove {first}",
                    nodes.join(", ")
                ));
            }
            if asked.elapsed() > RESTORE_SURVEY_WAIT {
                let trouble = restored.trouble.lock().clone().unwrap_or_else(|| "Try again shortly".into());
                return Err(format!(
                    "the cluster was restored from a backup, and takes no DDL until that is compared with the \
                     datanodes. {trouble}"
                ));
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }

    /// Looks again, since a poison can be cleared by force, and undoing a move that has ended deletes the only copy.
    async fn moved_since(&self, locks: &[&str]) -> Result<Option<String>, StepError> {
        let names = locks.iter().filter_map(|key| table_of_key(key)?.parse().ok());
        let tables: Vec<_> = names.filter_map(|name| self.catalog.read().catalog.table(&name).cloned()).collect();
        for table in tables {
            let regions: Vec<_> = table.routes.iter().map(|route| route.region).collect();
            let holdings = self.holdings(Some(&regions)).await?;
            if let Some(held) = holdings.all().find(|held| held.serves() && !table.routes.contains(&held.route)) {
                let (place, adopt) = (place(held.route, &table.name), adopt_command(&table.name));
                return Ok(Some(format!("{place} came there after the backup. Run: {adopt}")));
            }
        }
        Ok(None)
    }

    /// What speaks against moving a change that the backup shows before its point of no return.
    async fn objection(&self, id: ProcedureId, change: &Change, to: Direction) -> Result<Option<String>, StepError> {
        let resume = format!("Finish it with: metasrv procedure resume {id}");
        if to == Direction::Back && change.jobs.iter().any(|work| matches!(work, JobWork::Create(_))) {
            return Ok(Some(format!(
                "its job may have run since the backup, and a cancel deletes its output. {resume}"
            )));
        }
        let holdings = self.holdings(Some(&regions_of(&change.regions))).await?;
        for work in &change.regions {
            let copies = || work.routes.iter().flat_map(|route| holdings.copies(route.region));
            let objection = match (&work.action, to) {
                (WorkAction::Create(table), _) => {
                    let planned = change.table(*table).map(|table| table.region_schema());
                    let differs = |held: &&Held| !work.routes.contains(&held.route) || held.report.schema != planned;
                    if let Some(held) = copies().find(differs) {
                        let (place, adopt) = (place(held.route, &work.table), adopt_command(&work.table));
                        return Ok(Some(format!("{place} was moved or altered after the backup. Run: {adopt}")));
                    }
                    let to_drop = copies().filter(|_| to == Direction::Back).collect();
                    self.first_with_rows(to_drop).await?.map(|route| {
                        format!("{} has rows that were written after the backup. {resume}", place(route, &work.table))
                    })
                }
                (WorkAction::Alter(alter), Direction::Back) => {
                    copies().find(|held| has_applied(held, alter)).map(|held| {
                        format!("{} applied the change after the backup. {resume}", place(held.route, &work.table))
                    })
                }
                (WorkAction::Alter(alter), _) if self.rewrites_rows(work) => {
                    let prepared = Some(change_id(id));
                    let unsure = copies().filter(|held| held.report.prepared != prepared && !has_applied(held, alter));
                    self.first_with_rows(unsure.collect()).await?.map(|route| {
                        format!(
                            "it may have ended after the backup, and {} has rows that it would change. Submit the \
                             statement again if it is still wanted, after: metasrv procedure cancel {id}",
                            place(route, &work.table)
                        )
                    })
                }
                _ => None,
            };
            if objection.is_some() {
                return Ok(objection);
            }
        }
        Ok(None)
    }

    /// Whether the work deletes or replaces values, or adds rows that may be there already.
    fn rewrites_rows(&self, work: &RegionWork) -> bool {
        let WorkAction::Alter(alter) = &work.action else { return work.action == WorkAction::Drop };
        let cached = self.catalog.read();
        let mut columns = cached.catalog.table_by_id(alter.target.table).into_iter().flat_map(|table| &table.columns);
        keeps_version(alter)
            || columns.any(|old| {
                alter.target.column(old.id).is_none() || matches!(&alter.steps[..], [metasrv_catalog::region::RegionStep::Alter { sources, .. }] if sources.iter().any(|source| source.column == old.id))
            })
    }

    /// Refuses what a statement that waited in the backup has now planned, if running it twice could do harm.
    pub(crate) async fn spare_later_rows(&self, context: &mut Context, change: &Change) -> Result<(), StepError> {
        if !self.is_from_backup(context.root_id()) {
            return Ok(());
        }
        let refuse = |harm: String| {
            Err(StepError::refused(format!(
                "the statement was restored from a backup, and may have run or been cancelled since. It would {harm}. \
                 Submit it again if that is wanted"
            )))
        };
        let restarted = change.sequence_restarts.iter();
        let restarted = restarted.filter_map(|(id, _)| self.catalog.read().catalog.sequence_by_id(*id).cloned()).next();
        if let Some(sequence) = restarted {
            return refuse(format!("set sequence {} back", sequence.name));
        }
        for work in change.regions.iter().filter(|work| self.rewrites_rows(work)) {
            context.checkpoint().await?;
            let holdings = self.holdings(Some(&regions_of([work]))).await?;
            if let Some(route) = self.first_with_rows(holdings.all().collect()).await? {
                return refuse(format!("change the rows in {}", place(route, &work.table)));
            }
        }
        Ok(())
    }

    /// The regions on which a change is still to be applied or undone. A restored TRUNCATE or INSERT leaves no lasting
    /// trace where it was applied after the backup, so it concerns only the regions that still have it prepared.
    pub(crate) async fn not_yet_applied(
        &self,
        planner: ProcedureId,
        works: &[RegionWork],
    ) -> Result<Vec<RegionWork>, StepError> {
        let mut works = works.to_vec();
        for work in works.iter_mut().filter(|_| self.is_from_backup(planner)) {
            if matches!(&work.action, WorkAction::Alter(alter) if keeps_version(alter)) {
                let (reports, prepared) = (self.inspect(&work.routes).await?, Some(change_id(planner)));
                work.routes.retain(|route| reports.get(&route.region).is_none_or(|report| report.prepared == prepared));
            }
        }
        Ok(works)
    }

    /// Refuses a plain repair that would act on what the backup knew against what the datanodes hold now.
    pub(crate) async fn review_repair(&self, context: &mut Context, table: &QualifiedName) -> Result<(), StepError> {
        let poisons = context.poisons();
        let Some(own) = poisons.iter().find(|poison| poison.key == table_key(table)) else { return Ok(()) };
        if is_set_by_restore(own) {
            return Err(StepError::refused(own));
        }
        if !self.is_from_backup(own.procedure_id) {
            return Ok(());
        }
        context.checkpoint().await?;
        for poison in poisons.iter().filter(|poison| poison.procedure_id == own.procedure_id) {
            let Doubt { regions, cleanup, .. } = Doubt::of(&poison.detail);
            let mut leftovers: Vec<_> = regions.iter().map(|route| route.region).collect();
            leftovers.retain(|region| self.catalog.read().catalog.table_by_region(*region).is_none());
            let holdings =
                if leftovers.is_empty() { Holdings::default() } else { self.holdings(Some(&leftovers)).await? };
            let at_stake = match self.first_with_rows(holdings.all().collect()).await? {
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
}

fn has_applied(held: &Held, alter: &RegionChange) -> bool {
    !keeps_version(alter) && held.report.schema.as_ref() == Some(&alter.target)
}
