//! Which statements of a long file may run at the same time, so that they share commits.
//!
//! Only those that add to the file's own, still empty tables do, since no row can refuse them and none is at stake. Each
//! follows the earlier ones whose locks conflict with its own, so the result is that of running them in order. Any other
//! statement runs alone.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::{AlterAction, Catalog, Change, Edit, Object, Task, WorkAction};
use metasrv_plan::Lock;
use metasrv_types::TableId;

#[derive(Default)]
pub(crate) struct Overlap {
    /// For each statement, the earlier ones that must be done before it starts.
    pub(crate) after: Vec<Vec<usize>>,
    last_alone: Option<usize>,
    /// Since that one.
    holders: BTreeMap<String, Holders>,
    empty_tables: BTreeSet<TableId>,
}

#[derive(Default)]
struct Holders {
    exclusive: Option<usize>,
    shared_since: Vec<usize>,
}

impl Overlap {
    /// The locks of a statement that may overlap others, on the catalog that it will find.
    pub(crate) fn locks(&self, catalog: &Catalog, task: &Task) -> Option<Vec<Lock>> {
        let is_empty = |name| catalog.table(name).is_some_and(|table| self.empty_tables.contains(&table.id));
        let only_adds = match task {
            Task::CreateTable(_) => true,
            Task::CreateIndex(create) => is_empty(&create.table),
            Task::AlterTable(alter) => {
                is_empty(&alter.name) && alter.actions.iter().all(|it| matches!(it, AlterAction::AddConstraint(_)))
            }
            _ => false,
        };
        only_adds.then(|| metasrv_plan::locks(catalog, task))
    }

    /// Adds the next statement, with its [`locks`](Self::locks) and its plan.
    pub(crate) fn push(&mut self, task: &Task, locks: Option<Vec<Lock>>, change: &Change) {
        let created = change.regions.iter().map(|work| &work.action);
        self.empty_tables
            .extend(created.filter_map(|it| if let WorkAction::Create(id) = it { Some(id) } else { None }));
        if matches!(task, Task::Insert(_)) || !change.jobs.is_empty() {
            self.empty_tables.clear();
        }
        let after = match locks.filter(|_| change.jobs.is_empty()) {
            Some(locks) => self.take(locks.into_iter().chain(constraint_names(change))),
            None => {
                self.holders.clear();
                (self.last_alone.replace(self.after.len()).unwrap_or(0)..self.after.len()).collect()
            }
        };
        self.after.push(after);
    }

    fn take(&mut self, locks: impl Iterator<Item = Lock>) -> Vec<usize> {
        let (own, mut after) = (self.after.len(), BTreeSet::from_iter(self.last_alone));
        for Lock { key, exclusive } in locks {
            let holders = self.holders.entry(key).or_default();
            after.extend(holders.exclusive.filter(|holder| *holder != own));
            if exclusive {
                after.extend(holders.shared_since.drain(..));
                holders.exclusive = Some(own);
            } else {
                holders.shared_since.push(own);
            }
        }
        after.into_iter().collect()
    }
}

/// A generated constraint name avoids the others in its schema by a number, and no lock covers them. So names that
/// differ only by a number conflict here, and so do all that are long enough to be cut for one.
fn constraint_names(change: &Change) -> impl Iterator<Item = Lock> {
    const UNCUT_BYTES: usize = 56;
    let tables = change.edits.iter().filter_map(|edit| match edit {
        Edit::Put(Object::Table(table)) => Some(table),
        _ => None,
    });
    tables.flat_map(|table| &table.constraints).map(|constraint| {
        let stem = constraint.name.trim_end_matches(|letter: char| letter.is_ascii_digit());
        Lock { key: format!("constraint/{}", if stem.len() < UNCUT_BYTES { stem } else { "" }), exclusive: true }
    })
}
