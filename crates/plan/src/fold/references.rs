//! A transaction's checks of foreign keys. Only at its end is it known which parents it changes, and so how each is read.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::region::{Reference, ReferenceCheck, StagedReferences};
use metasrv_types::{ColumnId, TableId};

use super::size::stored_bytes;
use crate::{Check, Memory};

/// The foreign keys that the steps of one table check, each once.
#[derive(Default)]
pub(super) struct Checks(Vec<Reference>);

impl Checks {
    /// What a stored [`ReferenceCheck`] and its statement's number take, at most.
    pub const BYTES_EACH: usize = 80;

    /// Returns each check's place and whether it is deferred, and the stored bytes of the keys that are new.
    pub fn add(&mut self, checks: Vec<Check>) -> (Vec<(u32, bool)>, usize) {
        let (mut places, mut bytes) = (Vec::new(), 0);
        for Check { reference, deferred } in checks {
            let place = self.0.iter().rposition(|known| *known == reference).unwrap_or_else(|| {
                bytes += stored_bytes(&reference);
                self.0.push(reference);
                self.0.len() - 1
            });
            places.push((place as u32, deferred));
        }
        places.sort_unstable();
        places.dedup();
        (places, bytes)
    }
}

pub(super) struct Parents<'a> {
    memory: &'a Memory,
    /// Every table that has steps, with its keys that the transaction looks up.
    staged: BTreeMap<TableId, BTreeSet<Vec<ColumnId>>>,
}

impl<'a> Parents<'a> {
    pub fn of<'c>(memory: &'a Memory, tables: impl Iterator<Item = (TableId, &'c Checks)> + Clone) -> Self {
        let mut staged: BTreeMap<_, _> = tables.clone().map(|(id, _)| (id, BTreeSet::new())).collect();
        for reference in tables.flat_map(|(_, checks)| &checks.0) {
            staged.entry(reference.parent).and_modify(|keys| keys.extend([reference.parent_key()]));
        }
        Self { memory, staged }
    }

    /// The part of a region whose steps belong to these statements, and have these checks.
    pub fn staged<'s>(
        &self,
        table: TableId,
        keys: &Checks,
        steps: impl Iterator<Item = (u32, &'s [(u32, bool)])>,
    ) -> Option<Box<StagedReferences>> {
        let mut staged = StagedReferences::default();
        for (step, (statement, checks)) in (0..).zip(steps) {
            staged.statements.push(statement);
            for &(reference, deferred) in checks {
                let due = || self.memory.deferrals.due_after(&keys.0[reference as usize].name, statement);
                staged.checks.push(ReferenceCheck { step, reference, deferred_to: deferred.then(due) });
            }
        }
        if !staged.checks.is_empty() {
            staged.references = keys.0.iter().map(|reference| self.as_found(reference)).collect();
        }
        staged.referenced.extend(self.staged.get(&table).into_iter().flatten().cloned());
        (!staged.checks.is_empty() || !staged.referenced.is_empty()).then(|| staged.into())
    }

    /// Until the commit, a parent's regions stay as the transaction found or made them.
    fn as_found(&self, reference: &Reference) -> Reference {
        let found = self.memory.base.table_by_id(reference.parent).or(self.memory.filled.get(&reference.parent));
        Reference {
            parent_routes: found.map(|parent| parent.routes.clone()).unwrap_or_default(),
            parent_version: found.map_or(0, |parent| parent.region_version),
            parent_is_staged: self.staged.contains_key(&reference.parent),
            ..reference.clone()
        }
    }
}
