//! From a finished draft to its change: versions, work on regions, warnings and lost data.

use std::mem;
use std::sync::Arc;

use metasrv_catalog::job::JobWork;
use metasrv_catalog::region::{RegionChange, RegionStep};
use metasrv_catalog::{Change, Edit, MAX_CHANGE_EDITS, Object, RegionWork, Table, WorkAction};

use super::Planner;
use super::draft::column_of;
use super::error::{Result, refuse};

impl Planner<'_> {
    pub(super) fn finish(mut self) -> Result<Change> {
        self.draft.check_size()?;
        let catalog = self.draft.catalog;
        for (id, mut edit) in mem::take(&mut self.draft.edits) {
            let old = catalog.object(id);
            match (old, &mut edit) {
                (Some(Object::Table(old)), Edit::Put(Object::Table(new))) => self.finish_alter(old, Arc::make_mut(new)),
                (_, Edit::Put(Object::Table(new))) => {
                    self.warn_unenforced(new, 0);
                    self.add_work(new, WorkAction::Create(new.id));
                }
                (_, Edit::Remove(Object::Table(old))) => {
                    self.change.data_loss.push(format!("all rows of table {}", old.name));
                    self.add_work(old, WorkAction::Drop);
                }
                (None, Edit::Put(Object::Job(job))) if job.actor().is_some() => {
                    self.change.jobs.push(JobWork::Create(job.clone()));
                }
                (_, Edit::Remove(Object::Job(job))) => self.change.jobs.push(JobWork::Drop(job.clone())),
                _ => {}
            }
            if !matches!(&edit, Edit::Put(new) if old == Some(new)) {
                self.change.edits.push(edit);
            }
        }
        self.plan_replacements()?;
        let edits =
            if self.change.jobs.is_empty() { self.change.edits.len() } else { self.change.all_edits(catalog).len() };
        if edits + self.change.sequence_restarts.len() > MAX_CHANGE_EDITS {
            refuse!(TooLarge, "the statement would change or restart more than {MAX_CHANGE_EDITS} objects. Split it");
        }
        Ok(self.change)
    }

    pub(super) fn add_work(&mut self, table: &Table, action: WorkAction) {
        self.change.regions.push(RegionWork { table: table.name.clone(), routes: table.routes.clone(), action });
    }

    fn finish_alter(&mut self, old: &Table, new: &mut Table) {
        let fills = self.fills.remove(&new.id);
        let mut target = new.region_schema();
        if fills.is_some() || target != old.region_schema() {
            new.region_version += 1;
            target.version = new.region_version;
            let fills = fills.unwrap_or_default();
            let step =
                RegionStep::Alter { schema: target.clone(), sources: fills.sources, serial_fills: fills.serials };
            let change = RegionChange { from_version: old.region_version, target, steps: vec![step] };
            self.add_work(new, WorkAction::Alter(Arc::new(change)));
        }
        if new != old {
            new.version += 1;
        }
        for column in old.columns.iter().filter(|column| new.column_by_id(column.id).is_none()) {
            self.change.data_loss.push(format!("all values of {}", column_of(&old.name, &column.name)));
        }
        self.warn_unenforced(new, old.last_constraint_id);
    }

    fn warn_unenforced(&mut self, table: &Table, after_id: u32) {
        let unenforced = table.unenforced(|node| self.environment.engine(node));
        for new in unenforced.into_iter().filter(|found| found.id > after_id) {
            self.warn(format!("table {}: {new}", table.name));
        }
    }
}
