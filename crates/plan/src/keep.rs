//! Keeping a dropped table, bringing it back, and purging it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::{
    Constraint, ConstraintKind, Dropped, Edit, Enum, MAX_NAME_BYTES, Object, PurgeScope, PurgeTable, Sequence, Table,
    UndropTable, bound_sequences,
};
use metasrv_types::{ColumnId, EnumRef, Expr, QualifiedName, TableId, quote_identifier};

use super::Planner;
use super::draft::{column_of, constraint_of};
use super::error::{Result, refusal, refuse};
use super::naming::{Generated, clip};

impl<'a> Planner<'a> {
    /// Follows any drop. The tables that it has removed come back under other names, where they can be kept.
    pub(super) fn keep_dropped(&mut self, may_keep: bool) -> Result {
        let catalog = self.draft.catalog;
        let removed = self.draft.edits.values().filter_map(|edit| match edit {
            Edit::Remove(Object::Table(table)) => catalog.table_by_id(table.id),
            _ => None,
        });
        let mut removed: Vec<_> = removed.collect();
        // A logical table can be kept only where its physical table stays.
        removed.sort_by_key(|table| table.physical.is_some());
        let (mut renamed, mut gone) = (BTreeMap::new(), BTreeSet::new());
        for table in &removed {
            let is_wanted = may_keep && table.dropped.is_none() && self.memory.base.table_by_id(table.id).is_some();
            match self.obstacle(table, &gone).filter(|_| is_wanted) {
                None if is_wanted => drop(renamed.insert(&table.name, self.keep(table))),
                obstacle => {
                    let warning = |obstacle| format!("table {} cannot be brought back: {obstacle}", table.name);
                    self.outcome.warnings.extend(obstacle.map(warning));
                    gone.insert(&table.name);
                }
            }
            self.draft.check_size()?;
        }
        for table in removed {
            for logical in catalog.logical_tables(&table.name) {
                match renamed.get(&table.name) {
                    _ if self.draft.table_if_present(logical.id).is_none() => {}
                    Some(name) => self.draft.table_mut(logical.id).rename_reference(&table.name, name),
                    None => self.purge(logical.id),
                }
            }
        }
        Ok(())
    }

    /// Why the table cannot be kept.
    fn obstacle(&self, table: &Table, gone: &BTreeSet<&QualifiedName>) -> Option<String> {
        let physical = table.physical.as_ref().map(|physical| &physical.name);
        let nodes = || table.routes.iter().map(|route| route.node);
        if let Some(name) = physical.into_iter().chain([&table.name]).find(|it| self.memory.poisoned.contains_key(it)) {
            Some(format!("{name} is poisoned"))
        } else if let Some(name) = physical.filter(|name| gone.contains(name)) {
            Some(format!("its physical table {name} cannot"))
        } else if let Some(node) = nodes().find(|node| !self.environment.has_node(*node)) {
            Some(format!("node {node} was removed"))
        } else {
            let node = nodes().find(|node| !self.environment.runs_steps(*node))?;
            Some(format!("node {node} cannot keep a dropped table"))
        }
    }

    /// Returns the name under which it is kept.
    fn keep(&mut self, old: &Table) -> QualifiedName {
        let (catalog, mut table) = (self.draft.catalog, old.clone());
        let sequences: Vec<_> = catalog.owned_sequences(old.id).collect();
        let is_foreign = |default: &Expr| {
            bound_sequences(default).into_iter().any(|name| sequences.iter().all(|it| it.name != *name))
        };
        let defaults =
            table.columns.iter_mut().filter_map(|it| Some((it.id, *it.default.take_if(|it| is_foreign(it))?)));
        let defaults = defaults.collect();
        let foreign_keys = table.constraints.extract_if(.., |it| it.foreign_key().is_some()).collect();
        let mut taken = BTreeSet::new();
        let name = self.name_to_keep(&old.name, old.id, &mut taken);
        for sequence in sequences {
            let (name, dropped_as) =
                (self.name_to_keep(&sequence.name, old.id, &mut taken), sequence.name.name.clone());
            table.rename_reference(&sequence.name, &name);
            let kept = Sequence { name, dropped_as: Some(dropped_as), ..Sequence::clone(sequence) };
            self.draft.put(Object::Sequence(Arc::new(kept)));
        }
        // The last to be dropped must also seem so, whatever the clocks of two leaders say.
        let earlier = catalog.dropped_as(&old.name).last().and_then(|it| Some(it.dropped.as_ref()?.at_micros + 1));
        let (at_micros, version) =
            (self.environment.now_micros().max(earlier.unwrap_or(0)), self.memory.next_version(old.id));
        table.dropped =
            Some(Box::new(Dropped { name: old.name.name.clone(), at_micros, version, foreign_keys, defaults }));
        self.raised.insert(old.id);
        self.draft.put(Object::Table(Arc::new(Table { name: name.clone(), ..table })));
        name
    }

    /// As in `orders_dropped_17`. The name is locked, so it must come out the same each time that the file is planned. The
    /// table's id does, and that of a sequence which the file itself has made does not.
    fn name_to_keep(&self, name: &QualifiedName, table: TableId, taken: &mut BTreeSet<QualifiedName>) -> QualifiedName {
        let mut suffix = format!("_dropped_{table}");
        loop {
            let kept = name.sibling(format!("{}{suffix}", clip(&name.name, MAX_NAME_BYTES - suffix.len())));
            self.draft.note_read(&kept);
            if self.draft.catalog.relation(&kept).is_none() && taken.insert(kept.clone()) {
                return kept;
            }
            suffix.push('_');
        }
    }

    /// The tables that were dropped under the name, or else the one that is kept under it. The oldest comes first.
    fn find_dropped(&self, name: &QualifiedName) -> Result<Vec<&'a Arc<Table>>> {
        let catalog = self.draft.catalog;
        self.draft.note_read(name);
        let mut found: Vec<_> = catalog.dropped_as(name).collect();
        found.extend(catalog.table(name).filter(|table| table.dropped.is_some() && found.is_empty()));
        if found.is_empty() {
            refuse!(NotFound, "no dropped table {name} is kept. See: metasrv table list --dropped");
        }
        Ok(found)
    }

    pub(super) fn purge_tables(&mut self, PurgeTable { tables, scope }: &PurgeTable) -> Result {
        if *scope == PurgeScope::Live {
            return self.drop_tables(tables);
        }
        for name in &tables.names {
            match self.find_dropped(name) {
                Ok(found) => found.into_iter().filter(|it| self.is_due(it, name, *scope)).collect(),
                Err(error) => self.skip_if(tables.if_exists, error).map(|()| Vec::new())?,
            }
            .into_iter()
            .for_each(|table: &Arc<Table>| self.purge(table.id));
            self.draft.check_size()?;
        }
        Ok(())
    }

    /// After a restore, a poison may mean that the table was brought back and written to since the backup.
    fn is_due(&self, table: &Table, name: &QualifiedName, scope: PurgeScope) -> bool {
        let PurgeScope::Expired { through_micros } = scope else { return true };
        let mut group = self.draft.catalog.logical_tables(&table.name).map(|it| &it.name).chain([&table.name]);
        table.name == *name
            && table.dropped.as_ref().is_some_and(|dropped| dropped.at_micros <= through_micros)
            && !group.any(|name| self.memory.poisoned.contains_key(name))
    }

    pub(super) fn purge(&mut self, table: TableId) {
        self.draft.remove(table);
        self.draft.catalog.owned_sequences(table).for_each(|sequence| self.draft.remove(sequence.id));
    }

    pub(super) fn undrop_table(&mut self, task: &UndropTable) -> Result {
        let old = self.find_dropped(&task.name)?.pop().expect("at least one was found");
        let (id, own_name) = (old.id, old.own_name());
        let name = &own_name.sibling(task.to.as_ref().unwrap_or(&own_name.name));
        self.draft.claim(&old.name);
        self.draft.require_schema(&name.schema_name())?;
        if self.draft.relation(name).is_some() {
            refuse!(AlreadyExists, "{name} exists again. Give the dropped table another name, with AS");
        }
        self.claim_relation_name("table", name)?;
        self.require_no_enum(name)?;
        let physical = old.physical.as_ref().and_then(|physical| self.draft.catalog.table(&physical.name));
        if let Some(physical) = physical.filter(|physical| physical.dropped.is_some()) {
            refuse!(Invalid, "table {own_name} lives in a dropped table. First run: UNDROP TABLE {}", physical.name);
        }
        old.enum_refs().into_values().try_for_each(|used| self.restore_enum(&own_name, used))?;

        self.draft.table_mut(id).name = name.clone();
        let is_taken = |index: &&str| self.draft.relation(&name.sibling(*index)).is_some() || *index == name.name;
        let taken: Vec<_> = old.index_names().filter(is_taken).collect();
        let Dropped { foreign_keys, defaults, .. } = *self.draft.table_mut(id).dropped.take().expect("it is dropped");
        taken.into_iter().for_each(|index| self.rename_restored_index(id, index));
        self.draft.catalog.owned_sequences(id).try_for_each(|sequence| self.restore_sequence(id, sequence))?;
        for logical in self.draft.catalog.logical_tables(&old.name) {
            self.draft.table_mut(logical.id).rename_reference(&old.name, name);
        }
        defaults.into_iter().for_each(|(column, default)| self.restore_default(id, column, default));
        foreign_keys.into_iter().for_each(|key| self.restore_foreign_key(id, &own_name, key));
        self.raised.insert(id);
        Ok(())
    }

    /// An enum that was dropped since comes back as the table knows it.
    fn restore_enum(&mut self, table: &QualifiedName, EnumRef { id, name, labels }: &EnumRef) -> Result {
        self.draft.note_read(name);
        if self.draft.catalog.object(*id).is_some() {
            return Ok(());
        }
        self.draft.require_schema(&name.schema_name())?;
        self.claim_enum_name(name).map_err(|_| {
            refusal!(
                AlreadyExists,
                "table {table} needs type {name}, and something else has that name now. Rename that"
            )
        })?;
        self.warn(format!("type {name} is back too"));
        let definition = Enum { id: *id, name: name.clone(), labels: labels.clone(), comment: None };
        self.draft.put(Object::Enum(Arc::new(definition)));
        Ok(())
    }

    fn rename_restored_index(&mut self, id: TableId, from: &str) {
        let table = self.draft.table(id);
        let kind = match table.constraint(from).filter(|it| it.key().is_some()) {
            Some(key) if key.is_primary_key() => Generated::PrimaryKey,
            Some(_) => Generated::Unique,
            None => Generated::Index,
        };
        let to = self.generate_name(&table.name.clone(), &[], kind);
        self.warn(format!("index {} is now {}: its name is taken", quote_identifier(from), quote_identifier(&to)));
        let table = self.draft.table_mut(id);
        let keys = table.constraints.iter_mut().filter(|it| it.key().is_some()).map(|it| &mut it.name);
        let names = keys.chain(table.indexes.iter_mut().map(|it| &mut it.name));
        names.filter(|name| *name == from).for_each(|name| name.clone_from(&to));
    }

    fn restore_sequence(&mut self, id: TableId, sequence: &Sequence) -> Result {
        let table = self.draft.table(id);
        let (table_name, mut name) =
            (table.name.clone(), table.name.sibling(sequence.dropped_as.as_deref().unwrap_or_default()));
        if self.draft.relation(&name).is_some() {
            let owner = sequence.owner.and_then(|owner| table.column_by_id(owner.column));
            let to =
                self.generate_name(&table_name, &Vec::from_iter(owner.map(|it| it.name.clone())), Generated::Sequence);
            self.warn(format!("sequence {name} is now {}: its name is taken", quote_identifier(&to)));
            name.name = to;
        }
        self.move_sequence(sequence, &name)?;
        self.draft.sequence_mut(sequence.id).dropped_as = None;
        Ok(())
    }

    fn restore_default(&mut self, id: TableId, column: ColumnId, default: Expr) {
        let table = self.draft.table(id);
        let Some(column) = table.column_by_id(column).map(|column| column.name.clone()) else { return };
        match bound_sequences(&default).into_iter().find_map(|name| self.draft.find_sequence(name).err()) {
            Some(error) => {
                self.warn(format!("{} has lost its default, {default}: {error}", column_of(&table.name, &column)))
            }
            None => {
                self.draft.table_mut(id).column_mut(&column).expect("it was just found").default = Some(default.into())
            }
        }
    }

    /// Its parent may have lost rows meanwhile, so it comes back NOT VALID.
    fn restore_foreign_key(&mut self, id: TableId, own_name: &QualifiedName, mut constraint: Constraint) {
        let table = self.draft.table(id);
        let (subject, is_enforced) = (constraint_of(&table.name, &constraint.name), !constraint.not_enforced);
        let Some(mut key) = constraint.foreign_key().cloned() else { return };
        if key.referenced_table == *own_name {
            key.referenced_table = table.name.clone();
        }
        let resolved = self.resolve_foreign_key(table, &key).and_then(|key| {
            let parent = self.draft.find_table(&key.referenced_table)?;
            if is_enforced { self.require_enforceable(table, &constraint, parent) } else { Ok(()) }.map(|()| key)
        });
        match resolved {
            Err(error) => self.warn(format!("{subject}, a foreign key to {}, is lost: {error}", key.referenced_table)),
            Ok(key) => {
                if is_enforced && !std::mem::replace(&mut constraint.not_valid, true) {
                    self.warn(format!("{subject} is NOT VALID until you run ALTER TABLE ... VALIDATE CONSTRAINT"));
                }
                let constraints = &mut self.draft.table_mut(id).constraints;
                constraints.push(Constraint { kind: ConstraintKind::ForeignKey(key.into()), ..constraint });
                constraints.sort_by_key(|constraint| constraint.id);
            }
        }
    }
}
