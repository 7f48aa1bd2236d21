//! The locks that a task needs, found by planning it and recording every name that it reads or writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use metasrv_catalog::job::SourceQuery;
use metasrv_catalog::{
    Catalog, CommentTarget, Edit, MAX_NAME_BYTES, MAX_STATEMENT_NAMES, Object, PurgeScope, Table, Task,
};
use metasrv_types::{DatabaseName, QualifiedName, SchemaName};

use super::draft::Draft;
use super::error::{Result, refuse};
use super::naming::check_name;
use super::{Memory, Planner, ScratchEnvironment};

/// Above every id that a cluster gives out.
const FIRST_SCRATCH_ID: u64 = 1 << 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lock {
    pub resource: Resource,
    pub exclusive: bool,
}

/// What a lock is on. It displays as the lock's key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Database(String),
    /// A file in the sink folder, which belongs to no database.
    File(String),
    Schema(SchemaName),
    /// A table, or any other name in a schema.
    Name(QualifiedName),
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Database(name) => write!(f, "database/{}", DatabaseName(name)),
            Self::File(path) => write!(f, "file/{path}"),
            Self::Schema(name) => write!(f, "schema/{name}"),
            Self::Name(name) => f.write_str(&table_key(name)),
        }
    }
}

/// The key of a table's lock and poison.
pub fn table_key(name: &QualifiedName) -> String {
    format!("table/{name}")
}

/// Covers all that planning the tasks in turn reads, shared, and all that it writes, exclusively.
///
/// A schema or database that is held exclusively covers all inside it. A task that would be refused still locks its
/// own names and the cause. The answer depends on the catalog and on what sources say, so it is only a forecast:
/// [`Fold::locks`](crate::Fold::locks) has the last word.
pub fn locks<'t>(catalog: &Catalog, tasks: impl ExactSizeIterator<Item = &'t Task>, keeps_dropped: bool) -> Vec<Lock> {
    let mut memory = Memory::new(catalog.clone(), tasks.len());
    let mut environment = ScratchEnvironment::new(FIRST_SCRATCH_ID, Vec::new());
    environment.keeps_dropped = keeps_dropped;
    let (mut catalog, mut all, mut edits) = (catalog.clone(), LockSet::default(), BTreeMap::new());
    for task in tasks {
        edits.values().for_each(|edit| catalog.apply(edit));
        let mut planner = forecaster(&catalog, &mut memory, &mut environment);
        // What was read up to a refusal is all that the refusal depends on.
        let is_refused = planner.run(task).is_err();
        all.merge(planner.draft.take_locks());
        edits = if is_refused { BTreeMap::new() } else { planner.draft.edits };
    }
    all.list()
}

/// The locks for changing this table and nothing else, whether or not it exists.
pub fn table_locks(catalog: &Catalog, name: &QualifiedName) -> Vec<Lock> {
    let mut draft = Draft::new(catalog);
    draft.claim(name);
    draft.take_locks().list()
}

/// What must be asked of sources before the task can be planned. See [`Environment::described`](super::Environment).
pub fn source_queries(catalog: &Catalog, task: &Task) -> Vec<SourceQuery> {
    let may_ask = match task {
        Task::CreateTable(task) => task.from.is_some(),
        Task::AlterTable(task) => catalog.job(&task.name).is_some(),
        _ => matches!(task, Task::CreateSource(_) | Task::AlterSource(_)),
    };
    if !may_ask {
        return Vec::new();
    }
    let (mut memory, mut environment) = (Memory::default(), ScratchEnvironment::new(FIRST_SCRATCH_ID, Vec::new()));
    let mut planner = forecaster(catalog, &mut memory, &mut environment);
    // The real plan meets the same refusal, and reports it.
    let _ = planner.run(task);
    planner.queries
}

fn forecaster<'a>(
    catalog: &'a Catalog,
    memory: &'a mut Memory,
    environment: &'a mut ScratchEnvironment,
) -> Planner<'a> {
    let mut draft = Draft::new(catalog);
    draft.only_locks = true;
    Planner::new(draft, memory, environment)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Default)]
pub(super) struct LockSet(pub BTreeMap<Resource, Access>);

impl LockSet {
    pub fn list(&self) -> Vec<Lock> {
        let lock = |(resource, access): (&Resource, &Access)| Lock {
            resource: resource.clone(),
            exclusive: *access == Access::Write,
        };
        self.0.iter().map(lock).collect()
    }

    pub fn name(&mut self, name: &QualifiedName, access: Access) {
        if self.enter_schema(&name.schema_name()) && name.name.len() <= MAX_NAME_BYTES {
            self.add(Resource::Name(name.clone()), access);
        }
    }

    /// For a change of the table. A logical table must stay on its nodes meanwhile.
    pub fn table(&mut self, table: &Table) {
        self.name(&table.name, Access::Write);
        if let Some(physical) = &table.physical {
            self.name(&physical.name, Access::Read);
        }
    }

    pub fn schema(&mut self, name: &SchemaName, access: Access) {
        if self.enter_schema(name) {
            self.add(Resource::Schema(name.clone()), access);
        }
    }

    pub fn database(&mut self, name: &str, access: Access) {
        self.add(Resource::Database(name.to_owned()), access);
    }

    pub fn file(&mut self, path: &str) {
        self.add(Resource::File(Catalog::file_identity(path)), Access::Write);
    }

    pub fn merge(&mut self, other: Self) {
        for (resource, access) in other.0 {
            self.add(resource, access);
        }
    }

    /// Shares the schema and its database. False if what is inside needs no key, being covered or impossible.
    fn enter_schema(&mut self, name: &SchemaName) -> bool {
        name.database.len().max(name.schema.len()) <= MAX_NAME_BYTES
            && self.add(Resource::Database(name.database.clone()), Access::Read) == Access::Read
            && self.add(Resource::Schema(name.clone()), Access::Read) == Access::Read
    }

    fn add(&mut self, resource: Resource, access: Access) -> Access {
        let held = self.0.entry(resource).or_insert(access);
        *held = access.max(*held);
        *held
    }

    /// Locks the object under both its names, and the index names that it takes or gives up.
    pub fn edit(&mut self, old: Option<&Object>, edit: &Edit) {
        let new = edit.put();
        for object in old.into_iter().chain(new) {
            match object {
                Object::Database(database) => self.database(&database.name, Access::Write),
                Object::Schema(schema) => self.schema(&schema.name, Access::Write),
                Object::Table(table) => self.table(table),
                Object::Sequence(sequence) => self.name(&sequence.name, Access::Write),
                Object::Enum(definition) => self.name(&definition.name, Access::Write),
                Object::Source(source) => self.name(&source.name, Access::Write),
                Object::Job(job) => self.name(&job.name, Access::Write),
            }
        }
        for name in index_names(old).symmetric_difference(&index_names(new)) {
            self.name(name, Access::Write);
        }
    }
}

fn index_names(object: Option<&Object>) -> BTreeSet<QualifiedName> {
    match object {
        Some(Object::Table(table)) => table.taken_index_names().map(|name| table.name.sibling(name)).collect(),
        _ => BTreeSet::new(),
    }
}

/// What a task is about, as far as the task alone tells.
enum Subjects<'a> {
    Database(&'a str),
    Schemas(&'a [SchemaName]),
    Names(&'a [QualifiedName]),
    /// Of dropped tables. Another table may have such a name by now, and their database may be gone.
    Dropped(&'a [QualifiedName]),
}

fn subjects(task: &Task) -> Subjects<'_> {
    use std::slice::from_ref;
    let one = |name| Subjects::Names(from_ref(name));
    match task {
        Task::CreateDatabase(task) => Subjects::Database(&task.name),
        Task::DropDatabase(task) => Subjects::Database(&task.name),
        Task::CreateSchema(task) => Subjects::Schemas(from_ref(&task.name)),
        Task::DropSchema(task) => Subjects::Schemas(&task.names),
        Task::DropTable(task) | Task::DropIndex(task) | Task::DropSequence(task) | Task::DropEnum(task) => {
            Subjects::Names(&task.names)
        }
        Task::DropSource(task) | Task::DropSink(task) => Subjects::Names(&task.names),
        Task::PurgeTable(task) if task.scope == PurgeScope::Live => Subjects::Names(&task.tables.names),
        Task::PurgeTable(task) => Subjects::Dropped(&task.tables.names),
        Task::UndropTable(task) => Subjects::Dropped(from_ref(&task.name)),
        Task::CreateSource(task) => one(&task.name),
        Task::AlterSource(task) => one(&task.name),
        Task::CreateSink(task) => one(&task.name),
        Task::Truncate(task) => Subjects::Names(&task.names),
        Task::CreateTable(task) => one(&task.name),
        Task::AlterTable(task) => one(&task.name),
        Task::CreateIndex(task) => one(&task.table),
        Task::RenameIndex(task) => one(&task.name),
        Task::CreateSequence(task) => one(&task.name),
        Task::AlterSequence(task) => one(&task.name),
        Task::CreateEnum(task) => one(&task.name),
        Task::AlterEnum(task) => one(&task.name),
        Task::Insert(task) => one(&task.table),
        Task::Update(task) => one(&task.table),
        Task::Comment(task) => match &task.target {
            CommentTarget::Database(name) => Subjects::Database(name),
            CommentTarget::Schema(name) => Subjects::Schemas(from_ref(name)),
            CommentTarget::Table(name)
            | CommentTarget::Column { table: name, .. }
            | CommentTarget::Constraint { table: name, .. }
            | CommentTarget::Index(name)
            | CommentTarget::Sequence(name)
            | CommentTarget::Enum(name) => one(name),
        },
    }
}

impl Planner<'_> {
    /// Checks the task's own names and locks them, before anything that the catalog could refuse.
    pub(super) fn claim_subjects(&self, task: &Task) -> Result {
        let databases: Vec<&str> = match subjects(task) {
            Subjects::Database(name) => {
                check_name("database", name)?;
                self.draft.record(|locks| locks.database(name, Access::Write));
                return Ok(());
            }
            Subjects::Schemas(names) => {
                check_count(names.len())?;
                for name in names {
                    check_schema_name(&name.database, &name.schema)?;
                    self.draft.record(|locks| locks.schema(name, Access::Write));
                }
                names.iter().map(|name| name.database.as_str()).collect()
            }
            Subjects::Dropped(names) => return check_count(names.len()),
            Subjects::Names(names) => {
                check_count(names.len())?;
                for name in names {
                    check_schema_name(&name.database, &name.schema)?;
                    check_name("object", &name.name)?;
                    self.draft.claim(name);
                }
                // A poison may outlast its table's database, and dropping the name must still lift it.
                let is_lifted = |name: &&_| {
                    matches!(task, Task::DropTable(_) | Task::PurgeTable(_)) && self.memory.poisoned.contains_key(*name)
                };
                names.iter().filter(|name| !is_lifted(name)).map(|name| name.database.as_str()).collect()
            }
        };
        if let Task::CreateIndex(task) = task
            && !task.index.name.is_empty()
        {
            self.draft.claim(&task.table.sibling(&task.index.name));
        }
        databases.into_iter().try_for_each(|database| self.draft.require_database(database))
    }
}

fn check_schema_name(database: &str, schema: &str) -> Result {
    check_name("database", database)?;
    check_name("schema", schema)
}

fn check_count(names: usize) -> Result {
    match names {
        0 => refuse!(Invalid, "the statement names no object"),
        1..=MAX_STATEMENT_NAMES => Ok(()),
        _ => refuse!(TooLarge, "the statement names {names} objects, and the limit is {MAX_STATEMENT_NAMES}. Split it"),
    }
}
