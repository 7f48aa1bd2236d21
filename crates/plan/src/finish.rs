//! From a finished draft to its outcome: versions, steps for regions, work on jobs, warnings and lost data.

use std::sync::Arc;

use metasrv_catalog::job::JobWork;
use metasrv_catalog::region::{RegionStep, SerialFill};
use metasrv_catalog::{Edit, Object, Table};
use metasrv_types::{ColumnId, SequenceId};

use super::draft::column_of;
use super::error::Result;
use super::{Outcome, Planner, TableStep};

impl Planner<'_> {
    pub(super) fn finish(mut self) -> Result<Outcome> {
        let catalog = self.draft.catalog;
        for (id, mut edit) in self.draft.edits.clone() {
            let old = catalog.object(id);
            match (old, &mut edit) {
                (Some(Object::Table(old)), Edit::Put(Object::Table(new))) => self.finish_alter(old, Arc::make_mut(new)),
                (_, Edit::Put(Object::Table(new))) => self.warn_unenforced(new, 0),
                (_, Edit::Remove(Object::Table(old))) => {
                    self.outcome.data_loss.push(format!("all rows of table {}", old.name));
                }
                (None, Edit::Put(Object::Job(job))) if job.actor().is_some() => {
                    self.outcome.change.jobs.push(JobWork::Create(job.clone()));
                }
                (_, Edit::Remove(Object::Job(job))) => self.outcome.change.jobs.push(JobWork::Drop(job.clone())),
                _ => {}
            }
            if edit.put().is_none() || edit.put() != old {
                self.outcome.change.edits.push(edit);
            }
        }
        if !self.replaced.is_empty() {
            self.plan_replacements()?;
            self.outcome.change.edits = self.outcome.change.all_edits(catalog);
        }
        Ok(self.outcome)
    }

    fn finish_alter(&mut self, old: &Table, new: &mut Table) {
        let (fills, mut schema) = (self.fills.remove(&new.id), new.region_schema());
        let alters =
            fills.is_some() || schema != old.region_schema() || (misleads_writers(old, new) && self.runs_steps(new));
        if alters || self.raised.contains(&new.id) {
            new.region_version = self.memory.next_region_version(new.id);
        }
        if alters {
            let fills = fills.unwrap_or_default();
            let serial_fills = fills.serials.iter().filter_map(|serial| self.serial_fill(new, *serial)).collect();
            schema.version = new.region_version;
            let step = RegionStep::Alter { schema, sources: fills.sources, serial_fills };
            self.outcome.steps.push(TableStep { table: new.id, route: None, step });
        }
        if new != old {
            new.version = self.memory.next_version(new.id);
        }
        for column in old.columns.iter().filter(|column| new.column_by_id(column.id).is_none()) {
            self.outcome.data_loss.push(format!("all values of {}", column_of(&old.name, &column.name)));
        }
        self.warn_unenforced(new, old.last_constraint_id);
    }

    /// A datanode that knows only single steps cannot wrap around, so there the sequence must have room.
    fn serial_fill(&self, table: &Table, (column, sequence): (ColumnId, SequenceId)) -> Option<SerialFill> {
        let Object::Sequence(sequence) = self.draft.object(sequence.into())? else { return None };
        let fill = sequence.fill(column);
        Some(SerialFill { cycle: fill.cycle.filter(|_| self.runs_steps(table)), ..fill })
    }

    pub(super) fn runs_steps(&self, table: &Table) -> bool {
        table.routes.iter().all(|route| self.environment.runs_steps(route.node))
    }

    fn warn_unenforced(&mut self, table: &Table, after_id: u32) {
        let unenforced = table.unenforced(|node| self.environment.engine(node));
        for new in unenforced.into_iter().filter(|found| found.id > after_id) {
            self.warn(format!("table {}: {new}", table.name));
        }
    }
}

/// A client finds a table by its name, and fills in its defaults. It keeps both until a region refuses its version.
pub(super) fn misleads_writers(old: &Table, new: &Table) -> bool {
    let mut kept = old.columns.iter().filter_map(|old| Some((old, new.column_by_id(old.id)?)));
    old.name != new.name || kept.any(|(old, new)| old.default != new.default || old.identity != new.identity)
}
