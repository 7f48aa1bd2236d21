//! What a task must have its regions check, so that every enforced foreign key holds after it.
//!
//! A datanode keeps a table's rules until its regions' version changes. So a new foreign key raises the version of its
//! table, and of its parent if that must now keep a key from being replaced. A key that goes with its parent raises
//! nothing: a datanode asks for the rules again before it refuses a row.

use std::sync::Arc;

use metasrv_catalog::job::Job;
use metasrv_catalog::region::{Reference, RegionStep, enforces_foreign_keys};
use metasrv_catalog::{Column, Constraint, Edit, ForeignKey, Object, Table, Task};
use metasrv_types::{DataType, NodeId, QualifiedName, TableId, quote_identifier};

use super::draft::constraint_of;
use super::error::{Result, refuse};
use super::{Planner, TableStep};

/// A foreign key that the task's step on a table must check.
#[derive(Clone)]
pub(crate) struct Check {
    pub reference: Reference,
    pub deferred: bool,
}

impl Planner<'_> {
    pub(super) fn follow_references(&mut self, task: &Task) -> Result {
        match task {
            Task::Insert(task) => self.check_written_rows(self.draft.find_table(&task.table)?.id),
            Task::Update(task) => self.check_written_rows(self.draft.find_table(&task.table)?.id),
            _ => {
                if let Task::AlterTable(task) = task {
                    self.note_lifted_keys(&task.name);
                }
                let edited: Vec<_> = self.draft.edits.values().filter_map(Edit::put).cloned().collect();
                edited.iter().try_for_each(|object| match object {
                    Object::Table(table) => self.check_own_keys(table).and_then(|()| self.check_referrers(table)),
                    Object::Job(job) if self.draft.catalog.job_by_id(job.id).is_none() => self.check_new_job(job),
                    _ => Ok(()),
                })
            }
        }
    }

    fn check_written_rows(&mut self, table: TableId) -> Result {
        let table = self.stored_table(table);
        for (constraint, key) in table.enforced_foreign_keys() {
            let is_assigned = table.column_ids(&key.columns).iter().any(|id| self.updated.contains(id));
            if self.updated.is_empty() || is_assigned {
                let parent = self.draft.find_table(&key.referenced_table)?;
                // During an upgrade the key is NOT VALID, and binds writes once its datanodes can enforce it.
                if self.node_without_foreign_keys([table, parent]).is_none() {
                    let reference = Reference::new(table, constraint, key, parent);
                    let deferred = self.memory.deferrals.is_deferred(&constraint.name, key.deferral);
                    self.checks.entry(table.id).or_default().push(Check { reference, deferred });
                }
            }
        }
        Ok(())
    }

    /// From now on rows may break the key. The new version tells that to a leader that is restored from before.
    fn note_lifted_keys(&mut self, name: &QualifiedName) {
        let Some(old) = self.draft.catalog.table(name).filter(|old| self.runs_steps(old)) else { return };
        let kept: Vec<_> = self.draft.table(old.id).enforced_foreign_keys().map(|(it, _)| it.id).collect();
        if old.enforced_foreign_keys().any(|(it, _)| !kept.contains(&it.id)) {
            self.add_step(old.id);
        }
    }

    fn check_own_keys(&mut self, table: &Table) -> Result {
        let old = self.draft.catalog.table_by_id(table.id);
        for (constraint, key) in table.enforced_foreign_keys() {
            let earlier = old.and_then(|old| old.constraints.iter().find(|it| it.id == constraint.id));
            let is_new = earlier.is_none_or(|earlier| earlier.not_enforced);
            if is_new {
                self.start_enforcing(table, constraint, key)?;
            }
            let was_valid = !is_new && earlier.is_some_and(|earlier| !earlier.not_valid);
            if old.is_some() && !constraint.not_valid && (!was_valid || self.recomputes(table, &key.columns)) {
                self.validate(table, constraint, key)?;
            }
        }
        Ok(())
    }

    fn start_enforcing(&mut self, table: &Table, constraint: &Constraint, key: &ForeignKey) -> Result {
        let parent = self.draft.find_table(&key.referenced_table)?;
        self.require_enforceable(table, constraint, parent)?;
        let (parent, columns) = (parent.id, parent.column_ids(&key.referenced_columns));
        let is_guarded =
            |stored: &Arc<Table>| self.draft.catalog.replaceable_referenced_keys(stored).contains(&columns);
        if self.draft.table(parent).replacing_may_change(&key.referenced_columns)
            && !self.draft.catalog.table_by_id(parent).is_some_and(is_guarded)
        {
            self.add_step(parent);
        }
        self.add_step(table.id);
        Ok(())
    }

    /// The rows that refer to a key must be checked again if the key's values may change.
    fn check_referrers(&mut self, table: &Table) -> Result {
        let is_same = self.draft.catalog.table_by_id(table.id).is_none_or(|old| old.columns == table.columns);
        let is_recomputed = |column: &Column| self.recomputes(table, std::slice::from_ref(&column.name));
        if (is_same && !self.fills.contains_key(&table.id)) || !table.columns.iter().any(is_recomputed) {
            return Ok(());
        }
        for id in self.draft.referrers(&table.name) {
            let referrer = self.draft.table(id).clone();
            for (constraint, key) in referrer.enforced_foreign_keys().filter(|(it, _)| !it.not_valid) {
                if key.referenced_table == table.name && self.recomputes(table, &key.referenced_columns) {
                    self.validate(&referrer, constraint, key)?;
                }
            }
        }
        Ok(())
    }

    fn validate(&mut self, table: &Table, constraint: &Constraint, key: &ForeignKey) -> Result {
        let parent = self.draft.find_table(&key.referenced_table)?;
        self.require_enforceable(table, constraint, parent)?;
        let check = Check { reference: Reference::new(table, constraint, key, parent), deferred: false };
        self.checks.entry(table.id).or_default().push(check);
        self.add_step(table.id);
        Ok(())
    }

    /// Gives the table's regions an alter step and a new version, even if their schema stays.
    fn add_step(&mut self, table: TableId) {
        if self.draft.catalog.table_by_id(table).is_some() {
            self.draft.table_mut(table);
            self.fills.entry(table).or_default();
        }
    }

    /// Whether the task may give one of these columns values that compare differently.
    fn recomputes(&self, table: &Table, columns: &[String]) -> bool {
        let Some(old) = self.draft.catalog.table_by_id(table.id) else { return false };
        let sources = self.fills.get(&table.id).map_or(&[][..], |fills| &fills.sources);
        columns.iter().filter_map(|name| table.column(name)).any(|new| {
            old.column_by_id(new.id).is_some_and(|old| {
                sources.iter().any(|source| source.column == new.id) || !keeps_keys(&old.data_type, &new.data_type)
            })
        })
    }

    pub(super) fn require_enforceable(&self, table: &Table, constraint: &Constraint, parent: &Table) -> Result {
        let subject = || constraint_of(&table.name, &constraint.name);
        if let Some(node) = self.node_without_foreign_keys([table, parent]) {
            refuse!(
                Unsupported,
                "{} cannot be enforced: node {node} holds a region of the two tables, and enforces no foreign keys. \
                 Upgrade that datanode if it is metasrv's, or declare the key NOT ENFORCED",
                subject()
            );
        }
        // A job that the transaction drops writes until its commit.
        let (catalog, base) = (self.draft.catalog, &self.memory.base);
        for end in [table, parent] {
            let mut jobs = catalog.jobs_using(end.id.into()).chain(base.jobs_using(end.id.into()));
            if let Some(job) = jobs.find(|job| job.written_table().is_some_and(|it| it.id == end.id)) {
                refuse!(
                    Invalid,
                    "{} cannot be enforced: job {} writes table {}. Declare the key NOT ENFORCED, or end the job in an \
                     earlier transaction",
                    subject(),
                    job.name,
                    end.name
                );
            }
        }
        Ok(())
    }

    /// A job deletes rows and writes them in any order, so no foreign key can lead from or to its table.
    fn check_new_job(&self, job: &Job) -> Result {
        let Some(written) = job.written_table() else { return Ok(()) };
        for table in self.draft.referrers(&written.name).into_iter().chain([written.id]).map(|id| self.draft.table(id))
        {
            let concerns = |key: &ForeignKey| table.id == written.id || key.referenced_table == written.name;
            if let Some((constraint, _)) = table.enforced_foreign_keys().find(|(_, key)| concerns(key)) {
                refuse!(
                    Invalid,
                    "{} cannot be enforced while job {} writes table {}. Declare the key NOT ENFORCED, or if it exists: \
                     ALTER TABLE {} ALTER CONSTRAINT {} NOT ENFORCED",
                    constraint_of(&table.name, &constraint.name),
                    job.name,
                    written.name,
                    table.name,
                    quote_identifier(&constraint.name)
                );
            }
        }
        Ok(())
    }

    fn node_without_foreign_keys(&self, tables: [&Table; 2]) -> Option<NodeId> {
        let mut nodes = tables.into_iter().flat_map(|table| &table.routes).map(|route| route.node);
        let environment = &self.environment;
        let lacks = |node: &NodeId| !enforces_foreign_keys(environment.engine(*node), environment.runs_steps(*node));
        nodes.find(lacks).filter(|_| !self.draft.only_locks)
    }

    /// Hands each table's checks to its last step, or to each of its inserts.
    pub(super) fn attach_checks(&mut self) {
        for TableStep { table, step, checks, .. } in self.outcome.steps.iter_mut().rev() {
            *checks = match step {
                RegionStep::Insert { .. } => self.checks.get(table).cloned(),
                _ => self.checks.remove(table),
            }
            .unwrap_or_default();
        }
    }
}

/// Whether values that are equal stay so, and no others become so.
fn keeps_keys(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Enum(from), DataType::Enum(to)) => from.id == to.id,
        (DataType::Array(from), DataType::Array(to)) => keeps_keys(from, to),
        (DataType::Varchar(Some(from)), DataType::Varchar(Some(to))) => from <= to,
        (DataType::Varchar(_), DataType::Text) => true,
        _ => from == to || from.unconstrained() == *to || (from.is_integer() && to.is_integer()),
    }
}
