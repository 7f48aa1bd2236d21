//! From a finished draft to its outcome: versions, steps for regions, work on jobs, warnings and lost data.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::JobWork;
use metasrv_catalog::region::{RegionStep, SerialFill};
use metasrv_catalog::{Edit, MAX_FORMER_NAMES, Object, Table};
use metasrv_types::{ColumnId, SequenceId};

use super::draft::column_of;
use super::error::{Result, refuse};
use super::{Outcome, Planner, TableStep};

impl Planner<'_> {
    pub(super) fn finish(mut self) -> Result<Outcome> {
        let catalog = self.draft.catalog;
        for (id, mut edit) in self.draft.edits.clone() {
            let old = catalog.object(id);
            if let Edit::Put(Object::Table(new)) = &edit {
                self.require_portable(catalog.table_by_id(new.id).map(Arc::as_ref), new)?;
            }
            match (old, &mut edit) {
                (Some(Object::Table(old)), Edit::Put(Object::Table(new))) => {
                    self.require_enforcement(Some(old), new)?;
                    self.finish_alter(old, Arc::make_mut(new));
                }
                (_, Edit::Put(Object::Table(new))) => self.require_enforcement(None, new)?,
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
        self.attach_checks();
        self.warn_of_unevaluable();
        if !self.replaced.is_empty() {
            self.plan_replacements()?;
            self.outcome.change.edits = self.outcome.change.all_edits(catalog);
        }
        Ok(self.outcome)
    }

    /// Whether the table's regions get an alter step, and with it a new version.
    pub(super) fn alters_regions(&self, old: &Table, new: &Table) -> bool {
        self.fills.contains_key(&new.id)
            || new.region_schema() != old.region_schema()
            || (misleads_writers(old, new) && self.runs_steps(new))
            || validates_held_check(old, new)
    }

    fn finish_alter(&mut self, old: &Table, new: &mut Table) {
        if old.own_name() != new.own_name() {
            new.former_names.push((old.own_name(), self.environment.now_micros()));
            new.former_names.drain(..new.former_names.len().saturating_sub(MAX_FORMER_NAMES));
        }
        let is_dropped = old.dropped.is_none() && new.dropped.is_some();
        self.outcome.data_loss.extend(is_dropped.then(|| format!("all rows of table {}", old.name)));
        let alters = !is_dropped && self.alters_regions(old, new);
        if alters || self.raised.contains(&new.id) {
            new.region_version = self.memory.next_region_version(new.id);
        }
        if alters {
            self.settle_held_checks(old, new);
            let fills = self.fills.remove(&new.id).unwrap_or_default();
            let serial_fills = fills.serials.iter().filter_map(|serial| self.serial_fill(new, *serial)).collect();
            let step = RegionStep::Alter { schema: new.region_schema(), sources: fills.sources, serial_fills };
            self.outcome.steps.push(TableStep::new(new.id, None, step));
        }
        if new != old {
            new.version = self.memory.next_version(new.id);
        }
        for column in old.columns.iter().filter(|column| new.column_by_id(column.id).is_none()) {
            self.outcome.data_loss.push(format!("all values of {}", column_of(&old.name, &column.name)));
        }
    }

    /// Tells the regions, in a step of its own, that the checks which they hold as valid are not known to be. The task's
    /// step then validates them, or exempts the old rows, as it would for any other check.
    fn settle_held_checks(&mut self, old: &Table, new: &mut Table) {
        if old.constraints.iter().any(|it| it.held_as_valid.is_some())
            && (self.runs_steps(new) || validates_held_check(old, new))
        {
            let mut settled = Table { region_version: new.region_version, ..old.clone() };
            settled.constraints.iter_mut().chain(&mut new.constraints).for_each(|it| it.held_as_valid = None);
            let step =
                RegionStep::Alter { schema: settled.region_schema(), sources: Vec::new(), serial_fills: Vec::new() };
            self.outcome.steps.push(TableStep::new(new.id, None, step));
        }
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

    /// Refuses a check or a unique index that one of the table's nodes cannot enforce. What format 1 stored so may stay,
    /// but cannot be validated.
    fn require_enforcement(&self, old: Option<&Table>, new: &Table) -> Result {
        let nodes: BTreeMap<_, _> =
            new.routes.iter().map(|it| (self.environment.check_support(it.node), it.node)).collect();
        let is_valid = |table: &Table, id| table.constraints.iter().any(|it| it.id == id && !it.not_valid);
        for (support, node) in nodes {
            for found in new.unenforceable(support) {
                let is_stored = old.is_some_and(|old| {
                    let is_validated = is_valid(new, found.id) && !is_valid(old, found.id);
                    !is_validated && old.unenforceable(support).iter().any(|it| it.id == found.id)
                });
                if !is_stored {
                    refuse!(Unsupported, "table {}: {}", new.name, found.refusal(node));
                }
            }
        }
        Ok(())
    }
}

/// A client finds a table by its name, and fills in its defaults. It keeps both until a region refuses its version.
fn misleads_writers(old: &Table, new: &Table) -> bool {
    let mut kept = old.columns.iter().filter_map(|old| Some((old, new.column_by_id(old.id)?)));
    old.name != new.name || kept.any(|(old, new)| old.default != new.default || old.identity != new.identity)
}

fn validates_held_check(old: &Table, new: &Table) -> bool {
    let is_valid = |id| new.constraints.iter().any(|it| it.id == id && !it.not_valid && !it.not_enforced);
    old.constraints.iter().any(|it| it.held_as_valid == Some(true) && is_valid(it.id))
}
