//! The catalog with a task's edits laid over it. Every read and write goes through here, and so can be recorded.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::job::{Job, Source};
use metasrv_catalog::{Catalog, Column, Edit, Enum, Object, Relation, Sequence, Table};
use metasrv_types::{EnumId, ObjectId, QualifiedName, SchemaName, SequenceId, TableId, quote_identifier};

use super::error::{Result, refusal, refuse};
use super::locks::{Access, LockSet};
use crate::PlanError;
use crate::fold::check_count;

pub(super) struct Draft<'a> {
    pub catalog: &'a Catalog,
    pub edits: BTreeMap<ObjectId, Edit>,
    locks: RefCell<LockSet>,
    /// Only the locks are wanted, so work that touches no further name may be left out.
    pub only_locks: bool,
    /// The task gives no table a reference and no sequence an owner, so the catalog's indexes list all that remain.
    pub only_removes: bool,
}

impl<'a> Draft<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, edits: BTreeMap::new(), locks: RefCell::default(), only_locks: false, only_removes: false }
    }

    pub fn record(&self, record: impl FnOnce(&mut LockSet)) {
        record(&mut self.locks.borrow_mut());
    }

    /// The locks on all that the task has read and written so far.
    pub fn take_locks(&mut self) -> LockSet {
        let mut locks = self.locks.take();
        self.edits.iter().for_each(|(id, edit)| locks.edit(self.catalog.object(*id), edit));
        locks
    }

    /// Records that the task changes what the name stands for.
    pub fn claim(&self, name: &QualifiedName) {
        self.record(|locks| match self.catalog.table(name) {
            Some(table) => locks.table(table),
            None => locks.name(name, Access::Write),
        });
    }

    pub fn note_read(&self, name: &QualifiedName) {
        self.record(|locks| locks.name(name, Access::Read));
    }

    pub fn put(&mut self, object: Object) {
        self.edits.insert(object.id(), Edit::Put(object));
    }

    pub fn remove(&mut self, id: impl Into<ObjectId>) {
        let id = id.into();
        match self.catalog.object(id) {
            Some(object) => self.edits.insert(id, Edit::Remove(object.clone())),
            None => self.edits.remove(&id),
        };
    }

    pub fn check_size(&self) -> Result {
        check_count(self.edits.len())
    }

    pub fn require_database(&self, name: &str) -> Result {
        let (database, name) = (self.catalog.database(name), quote_identifier(name));
        match database {
            None => refuse!(NotFound, "database {name} does not exist. Create it with: CREATE DATABASE {name}"),
            Some(database) if database.fleet => {
                refuse!(Invalid, "database {name} is a fleet, whose shards run SQL themselves. Name it with --db")
            }
            Some(_) => Ok(()),
        }
    }

    pub fn require_schema(&self, name: &SchemaName) -> Result {
        self.record(|locks| locks.schema(name, Access::Read));
        if self.catalog.schema(name).is_none() {
            self.require_database(&name.database)?;
            let schema = quote_identifier(&name.schema);
            refuse!(NotFound, "schema {name} does not exist. Create it with: CREATE SCHEMA {schema}");
        }
        Ok(())
    }

    /// No statement finds a dropped table by the name under which it is kept.
    pub fn relation(&self, name: &QualifiedName) -> Option<Relation<'_>> {
        self.note_read(name);
        let edited = self.put_objects().filter(|object| !object.is_dropped()).find_map(|object| match object {
            Object::Table(table) if table.name == *name => Some(Relation::Table(table)),
            Object::Table(table) if same_schema(&table.name, name) && table.index_names().any(|n| n == name.name) => {
                Some(Relation::Index(table))
            }
            Object::Sequence(sequence) if sequence.name == *name => Some(Relation::Sequence(sequence)),
            _ => None,
        });
        let stored = || self.catalog.relation(name).filter(|found| !self.edits.contains_key(&holder(*found)));
        edited.or_else(|| stored().filter(|_| !self.is_name_of_dropped(name)))
    }

    pub fn is_name_of_dropped(&self, name: &QualifiedName) -> bool {
        self.catalog.relation(name).and_then(|found| self.object(holder(found))).is_some_and(Object::is_dropped)
    }

    pub fn enum_type(&self, name: &QualifiedName) -> Option<&Arc<Enum>> {
        self.note_read(name);
        self.catalog.enum_type(name)
    }

    pub fn find_table(&self, name: &QualifiedName) -> Result<&Table> {
        match self.relation(name) {
            Some(Relation::Table(table)) => Ok(table),
            found => Err(self.wrong_relation("table", name, found)),
        }
    }

    /// The table that has the index.
    pub fn find_index(&self, name: &QualifiedName) -> Result<&Table> {
        match self.relation(name) {
            Some(Relation::Index(table)) => {
                self.note_read(&table.name);
                Ok(table)
            }
            found => Err(self.wrong_relation("index", name, found)),
        }
    }

    pub fn find_sequence(&self, name: &QualifiedName) -> Result<&Sequence> {
        match self.relation(name) {
            Some(Relation::Sequence(sequence)) => Ok(sequence),
            found => Err(self.wrong_relation("sequence", name, found)),
        }
    }

    pub fn find_source(&self, name: &QualifiedName) -> Result<Arc<Source>> {
        match self.relation(name) {
            Some(Relation::Source(source)) => Ok(source.clone()),
            found => Err(self.wrong_relation("source", name, found)),
        }
    }

    pub fn find_sink(&self, name: &QualifiedName) -> Result<Arc<Job>> {
        match self.relation(name) {
            Some(Relation::Sink(job)) => Ok(job.clone()),
            found => Err(self.wrong_relation("sink", name, found)),
        }
    }

    /// The table's stored job, unless the task drops it. The table's lock covers it.
    pub fn table_job(&self, table: TableId) -> Option<&'a Arc<Job>> {
        self.catalog.table_job(table).filter(|job| self.object(job.id.into()).is_some())
    }

    /// The stored sinks from and into the table that the task keeps. They change only under the table's lock.
    pub fn sinks(&self, table: TableId) -> Vec<&'a Arc<Job>> {
        let jobs = self.catalog.jobs_using(table.into());
        jobs.filter(|job| job.sink().is_some() && self.object(job.id.into()).is_some()).collect()
    }

    pub fn find_enum(&self, name: &QualifiedName) -> Result<&Arc<Enum>> {
        self.enum_type(name).ok_or_else(|| {
            let table = self.relation(name).filter(|found| matches!(found, Relation::Table(_)));
            self.wrong_relation("type", name, table)
        })
    }

    /// Only what `IF EXISTS` covers is `NotFound`.
    pub fn wrong_relation(&self, wanted: &str, name: &QualifiedName, found: Option<Relation<'_>>) -> PlanError {
        match found {
            Some(found) => refusal!(Invalid, "{name} is no {wanted}: it is {}", describe(found)),
            None => refusal!(NotFound, "{wanted} {name} does not exist"),
        }
    }

    /// Whether a constraint of any table in the schema has the name. No lock is needed: a clash does no harm.
    pub fn has_constraint_named(&self, name: &QualifiedName) -> bool {
        let has = |object: &Object| matches!(object, Object::Table(t) if t.dropped.is_none() && same_schema(&t.name, name) && t.constraint(&name.name).is_some());
        let stored_key = match self.catalog.relation(name) {
            Some(Relation::Index(table)) => table.constraint(&name.name).and_then(|found| found.key()).is_some(),
            _ => false,
        };
        let stored = self.catalog.constraint_count(name) + usize::from(stored_key);
        let replaced = self.edits.keys().filter_map(|id| self.catalog.object(*id)).filter(|old| has(old)).count();
        stored > replaced || self.put_objects().any(has)
    }

    pub fn table_if_present(&self, id: TableId) -> Option<&Table> {
        match self.object(id.into())? {
            Object::Table(table) => Some(table),
            _ => None,
        }
    }

    /// The id must come from a lookup in this draft.
    pub fn table(&self, id: TableId) -> &Table {
        self.table_if_present(id).expect("the id is that of a table in the draft")
    }

    pub fn table_mut(&mut self, id: TableId) -> &mut Table {
        match self.object_mut(id.into()) {
            Some(Object::Table(table)) => Arc::make_mut(table),
            _ => unreachable!("the id is that of a table in the draft"),
        }
    }

    pub fn sequence_mut(&mut self, id: SequenceId) -> &mut Sequence {
        match self.object_mut(id.into()) {
            Some(Object::Sequence(sequence)) => Arc::make_mut(sequence),
            _ => unreachable!("the id is that of a sequence in the draft"),
        }
    }

    pub fn column(&self, table: TableId, name: &str) -> Result<&Column> {
        let table = self.table(table);
        table.column(name).ok_or_else(|| no_column(&table.name, name))
    }

    pub fn column_mut(&mut self, table: TableId, name: &str) -> Result<&mut Column> {
        self.column(table, name)?;
        Ok(self.table_mut(table).column_mut(name).expect("the column was just found"))
    }

    /// The tables that refer to the table or sequence of this name.
    pub fn referrers(&self, name: &QualifiedName) -> Vec<TableId> {
        let stored = self.catalog.referrers(name).filter(|table| self.keeps_links(table.id.into()));
        let edited = self.relinked().filter_map(|object| match object {
            Object::Table(table) if table.referenced_names().contains(name) => Some(table),
            _ => None,
        });
        self.read_tables(stored.chain(edited))
    }

    pub fn enum_users(&self, id: EnumId) -> Vec<TableId> {
        self.read_tables(self.catalog.enum_users(id).filter(|table| self.object(table.id.into()).is_some()))
    }

    pub fn owned_sequences(&self, table: TableId) -> Vec<Arc<Sequence>> {
        let stored = self.catalog.owned_sequences(table).filter(|found| self.keeps_links(found.id.into()));
        let edited = self.relinked().filter_map(|object| match object {
            Object::Sequence(sequence) if sequence.owner.is_some_and(|owner| owner.table == table) => Some(sequence),
            _ => None,
        });
        stored.chain(edited).inspect(|sequence| self.note_read(&sequence.name)).cloned().collect()
    }

    fn read_tables<'t>(&self, tables: impl Iterator<Item = &'t Arc<Table>>) -> Vec<TableId> {
        let ids: BTreeSet<_> = tables.inspect(|table| self.note_read(&table.name)).map(|table| table.id).collect();
        ids.into_iter().collect()
    }

    fn put_objects(&self) -> impl Iterator<Item = &Object> {
        self.edits.values().filter_map(Edit::put)
    }

    /// Whether the catalog's indexes still tell what the object refers to.
    fn keeps_links(&self, id: ObjectId) -> bool {
        self.edits.get(&id).is_none_or(|edit| self.only_removes && edit.put().is_some())
    }

    /// The objects that must be searched instead.
    fn relinked(&self) -> impl Iterator<Item = &Object> {
        (!self.only_removes).then(|| self.put_objects()).into_iter().flatten()
    }

    pub fn object(&self, id: ObjectId) -> Option<&Object> {
        match self.edits.get(&id) {
            Some(Edit::Put(object)) => Some(object),
            Some(Edit::Remove(_)) => None,
            None => self.catalog.object(id),
        }
    }

    fn object_mut(&mut self, id: ObjectId) -> Option<&mut Object> {
        if !self.edits.contains_key(&id) {
            self.put(self.catalog.object(id)?.clone());
        }
        if let Edit::Put(object) = self.edits.get_mut(&id)? { Some(object) } else { None }
    }
}

pub(super) fn no_column(table: &QualifiedName, column: &str) -> PlanError {
    refusal!(NotFound, "column {} of table {table} does not exist", quote_identifier(column))
}

/// `column c of table d.s.t`, for messages.
pub(super) fn column_of(table: &QualifiedName, column: &str) -> String {
    format!("column {} of table {table}", quote_identifier(column))
}

/// `constraint c of table d.s.t`, for messages.
pub(super) fn constraint_of(table: &QualifiedName, constraint: &str) -> String {
    format!("constraint {} of table {table}", quote_identifier(constraint))
}

pub(super) fn describe(relation: Relation<'_>) -> String {
    match relation {
        Relation::Table(_) => "a table".to_owned(),
        Relation::Index(table) => format!("an index of table {}", table.name),
        Relation::Sequence(_) => "a sequence".to_owned(),
        Relation::Source(_) => "a source".to_owned(),
        Relation::Sink(_) => "a sink".to_owned(),
    }
}

fn holder(relation: Relation<'_>) -> ObjectId {
    match relation {
        Relation::Table(table) | Relation::Index(table) => table.id.into(),
        Relation::Sequence(sequence) => sequence.id.into(),
        Relation::Source(source) => source.id.into(),
        Relation::Sink(job) => job.id.into(),
    }
}

fn same_schema(left: &QualifiedName, right: &QualifiedName) -> bool {
    left.schema == right.schema && left.database == right.database
}
