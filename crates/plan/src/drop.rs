//! Dropping objects. Each is removed with all that depends on it, and the dependents then decide by `CASCADE`.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::{DropObjects, Object, Sequence, Table, bound_sequences, enums_in, list};
use metasrv_types::{EnumId, Expr, QualifiedName, TableId, quote_identifier};

use super::draft::{Draft, column_of, constraint_of};
use super::error::{Result, refuse};
use super::fold::check_count;
use super::{PlanErrorKind, Planner};

impl Planner<'_> {
    pub(super) fn drop_tables(&mut self, task: &DropObjects) -> Result {
        // A poisoned name may have no table, after an abandoned create or drop, or only one that is dropped already.
        // Dropping it lifts the poison.
        let catalog = self.draft.catalog;
        let (leftovers, names): (Vec<_>, _) = task.names.iter().cloned().partition(|name| {
            self.memory.poisoned.contains_key(name) && catalog.table(name).is_none_or(|it| it.dropped.is_some())
        });
        leftovers.iter().filter_map(|name| catalog.table(name)).for_each(|table| self.purge(table.id));
        let task = DropObjects { names, ..*task };
        let tables = self.find_all(&task, |draft, name| Ok(draft.find_table(name)?.id))?;
        let dependents = self.remove_tables(tables.values().map(|id| self.stored_table(*id)).collect())?;
        tables.keys().try_for_each(|name| self.require_no_logical_tables(name))?;
        self.settle_drop(subject("table", &tables), &dependents, task.cascade)
    }

    /// Removes tables with their jobs and sequences, and describes what else had to go.
    fn remove_tables(&mut self, tables: Vec<&Table>) -> Result<Vec<String>> {
        self.draft.only_removes = true;
        tables.iter().for_each(|table| self.draft.remove(table.id));
        let mut dependents = Vec::new();
        for table in tables {
            self.draft.check_size()?;
            dependents.extend(self.remove_jobs_of(table.id));
            dependents.extend(self.remove_broken_foreign_keys(table.id, &table.name));
            for sequence in self.draft.owned_sequences(table.id) {
                dependents.extend(self.remove_sequence(&sequence));
            }
        }
        Ok(dependents)
    }

    /// Removes the objects as `CASCADE` does: also the tables that the sources feed, and the logical tables of all.
    pub(super) fn remove_with_dependents(&mut self, objects: &[&Object]) -> Result {
        check_count(objects.len())?;
        let catalog = self.draft.catalog;
        let mut tables = BTreeMap::<TableId, &Table>::new();
        for object in objects {
            match object {
                Object::Table(table) => tables.extend([(table.id, &**table)]),
                Object::Source(source) => {
                    let fed = catalog.jobs_using(source.id.into()).filter_map(|job| catalog.table(&job.name));
                    tables.extend(fed.map(|table| (table.id, &**table)));
                }
                _ => {}
            }
        }
        let named: BTreeSet<_> = objects.iter().map(|object| object.id()).collect();
        let logical = tables.values().flat_map(|table| catalog.logical_tables(&table.name));
        let logical: Vec<_> = logical.filter(|table| table.dropped.is_none()).collect();
        let unnamed = logical.iter().filter(|table| !named.contains(&table.id.into()));
        let mut dependents: Vec<_> = unnamed.map(|table| format!("logical table {}", table.name)).collect();
        tables.extend(logical.into_iter().map(|table| (table.id, &**table)));
        dependents.extend(self.remove_tables(tables.into_values().collect())?);
        for object in objects {
            match object {
                _ if self.draft.object(object.id()).is_none() => {}
                Object::Sequence(sequence) => dependents.extend(self.remove_sequence(sequence)),
                Object::Enum(definition) => dependents.extend(self.remove_enum(definition.id)?),
                Object::Job(sink) => self.remove_sink(sink),
                _ => self.draft.remove(object.id()),
            }
        }
        self.settle_drop(String::new(), &dependents, true)
    }

    pub(super) fn drop_indexes(&mut self, task: &DropObjects) -> Result {
        let indexes = self.find_all(task, |draft, name| {
            let table = draft.find_index(name)?;
            if table.index(&name.name).is_none() {
                let (table, constraint) = (&table.name, quote_identifier(&name.name));
                refuse!(InUse, "index {name} belongs to a key. Run: ALTER TABLE {table} DROP CONSTRAINT {constraint}");
            }
            Ok(table.id)
        })?;
        let mut dependents = Vec::new();
        for (name, id) in &indexes {
            let table = self.draft.table_mut(*id);
            let was_unique = table.index(&name.name).is_some_and(|index| index.unique);
            table.indexes.retain(|index| index.name != name.name);
            if was_unique {
                let table_name = table.name.clone();
                dependents.extend(self.remove_broken_foreign_keys(*id, &table_name));
            }
            self.draft.check_size()?;
        }
        self.settle_drop(subject("index", &indexes), &dependents, task.cascade)
    }

    pub(super) fn drop_sequences(&mut self, task: &DropObjects) -> Result {
        let sequences = self.find_all(task, |draft, name| {
            let sequence = draft.find_sequence(name)?;
            if sequence.is_identity() {
                refuse!(InUse, "sequence {name} belongs to an identity column. Use ALTER COLUMN ... DROP IDENTITY");
            }
            Ok(sequence.clone())
        })?;
        let mut dependents = Vec::new();
        for sequence in sequences.values() {
            dependents.extend(self.remove_sequence(sequence));
            self.draft.check_size()?;
        }
        self.settle_drop(subject("sequence", &sequences), &dependents, task.cascade)
    }

    pub(super) fn drop_enums(&mut self, task: &DropObjects) -> Result {
        let enums = self.find_all(task, |draft, name| Ok(draft.find_enum(name)?.id))?;
        let mut dependents = Vec::new();
        for id in enums.values() {
            dependents.extend(self.remove_enum(*id)?);
        }
        self.settle_drop(subject("type", &enums), &dependents, task.cascade)
    }

    fn remove_enum(&mut self, id: EnumId) -> Result<Vec<String>> {
        self.draft.only_removes = true;
        self.draft.remove(id);
        let mut users = self.draft.enum_users(id);
        users.retain(|table| self.draft.table(*table).dropped.is_none());
        let uses = users.into_iter().map(|table| self.remove_uses_of_enum(table, id));
        Ok(uses.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Removes a column with its constraints, indexes and sequences, and describes what else had to go.
    pub(super) fn remove_column(&mut self, table: TableId, name: &str) -> Result<Vec<String>> {
        let column = self.draft.column(table, name)?.id;
        let current = self.draft.table(table);
        let table_name = current.name.clone();
        if current.partition.columns().iter().any(|column| column == name) {
            refuse!(InUse, "cannot drop {}: the table is partitioned on it", column_of(&table_name, name));
        }
        if current.time_index.as_deref() == Some(name) {
            refuse!(InUse, "cannot drop {}: it is the TIME INDEX", column_of(&table_name, name));
        }
        let edited = self.draft.table_mut(table);
        let index_count = edited.index_names().count();
        edited.columns.retain(|kept| kept.id != column);
        edited.constraints.retain(|constraint| !constraint.uses_column(name));
        edited.indexes.retain(|index| !index.uses_column(name));
        let lost_index = edited.index_names().count() < index_count;
        let mut dependents = if lost_index { self.remove_broken_foreign_keys(table, &table_name) } else { Vec::new() };
        for sequence in self.draft.owned_sequences(table) {
            if sequence.owner.is_some_and(|owner| owner.column == column) {
                dependents.extend(self.remove_sequence(&sequence));
            }
        }
        Ok(dependents)
    }

    /// Removes a sequence, and removes and describes the defaults that draw on it.
    pub(super) fn remove_sequence(&mut self, sequence: &Sequence) -> Vec<String> {
        self.draft.remove(sequence.id);
        let uses = |default: &Expr| bound_sequences(default).contains(&&sequence.name);
        let referrers = self.draft.referrers(&sequence.name);
        referrers.into_iter().flat_map(|table| self.remove_defaults(table, uses)).collect()
    }

    /// Refuses a drop that has dependents, or with `CASCADE` tells of them.
    pub(super) fn settle_drop(&mut self, subject: String, dependents: &[String], cascade: bool) -> Result {
        if !cascade && !dependents.is_empty() {
            refuse!(InUse, "cannot drop {subject}: it is needed by {}. Add CASCADE to drop that too", list(dependents));
        }
        self.outcome.warnings.extend(dependents.iter().map(|dependent| format!("drop cascades to {dependent}")));
        Ok(())
    }

    fn remove_defaults(&mut self, table: TableId, is_broken: impl Fn(&Expr) -> bool) -> Vec<String> {
        let table = self.draft.table_mut(table);
        let mut removed = Vec::new();
        for column in &mut table.columns {
            if column.default.take_if(|default| is_broken(default)).is_some() {
                removed.push(format!("the default of {}", column_of(&table.name, &column.name)));
            }
        }
        removed
    }

    fn remove_uses_of_enum(&mut self, id: TableId, dropped: EnumId) -> Result<Vec<String>> {
        let table = self.draft.table(id);
        let columns = table.columns.iter().filter(|c| c.data_type.enum_ref().is_some_and(|found| found.id == dropped));
        let columns: Vec<_> = columns.map(|column| column.name.clone()).collect();
        let mut removed: Vec<_> = columns.iter().map(|column| column_of(&table.name, column)).collect();
        for column in &columns {
            removed.extend(self.remove_column(id, column)?);
        }
        let uses = |expr: &Expr| enums_in(expr).any(|found| found == dropped);
        removed.extend(self.remove_defaults(id, uses));
        let table = self.draft.table_mut(id);
        let checks = table.constraints.extract_if(.., |constraint| constraint.check().is_some_and(uses));
        removed.extend(checks.map(|check| constraint_of(&table.name, &check.name)));
        let indexes = table.indexes.extract_if(.., |index| index.exprs().any(uses));
        removed.extend(indexes.map(|index| format!("index {}", table.name.sibling(index.name))));
        Ok(removed)
    }

    /// Looks every name up before anything is dropped, so that a name may be given twice.
    pub(super) fn find_all<'t, T>(
        &mut self,
        task: &'t DropObjects,
        find: impl Fn(&Draft<'_>, &QualifiedName) -> Result<T>,
    ) -> Result<BTreeMap<&'t QualifiedName, T>> {
        let mut found = BTreeMap::new();
        for name in &task.names {
            match find(&self.draft, name) {
                Ok(object) => drop(found.insert(name, object)),
                Err(error) => self.skip_if(task.if_exists && error.kind() == PlanErrorKind::NotFound, error)?,
            }
        }
        Ok(found)
    }
}

pub(super) fn subject<T>(kind: &str, found: &BTreeMap<&QualifiedName, T>) -> String {
    format!("{kind} {}", list(&found.keys().collect::<Vec<_>>()))
}
