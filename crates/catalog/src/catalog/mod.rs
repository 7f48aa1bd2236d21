//! Every object in memory, with the indexes that let a plan find names and dependents without a scan.

mod dropped;
mod jobs;
mod logical;

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use metasrv_types::{EnumId, NodeId, ObjectId, QualifiedName, RegionId, SchemaName, SequenceId, TableId};

use self::dropped::DroppedIndex;
use self::jobs::JobIndex;
use crate::job::{Job, Source};
use crate::{Database, Edit, Enum, Object, Schema, Sequence, Table};

/// The objects of a cluster. It checks nothing: edits come from the planner, and may arrive in any order.
///
/// A clone shares its maps with the original, so a snapshot copies nothing and holds up no commit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    objects: OrdMap<ObjectId, Object>,
    databases: OrdMap<String, ObjectId>,
    /// By database, then by schema.
    namespaces: OrdMap<String, OrdMap<String, Namespace>>,
    /// The tables whose foreign keys or defaults name a table or a sequence.
    referrers: OrdMap<QualifiedName, OrdSet<TableId>>,
    /// By the name of their physical table.
    logical_tables: OrdMap<QualifiedName, OrdSet<TableId>>,
    enum_users: OrdSet<(EnumId, TableId)>,
    owned_sequences: OrdSet<(TableId, SequenceId)>,
    regions: OrdMap<RegionId, TableId>,
    region_counts: BTreeMap<NodeId, usize>,
    table_count: usize,
    jobs: JobIndex,
    dropped: DroppedIndex,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Namespace {
    schema: Option<ObjectId>,
    /// Tables, sequences, sources and sinks, and each index under the id of its table.
    relations: OrdMap<String, ObjectId>,
    enums: OrdMap<String, ObjectId>,
    /// How many checks and foreign keys bear each name.
    constraint_counts: OrdMap<String, usize>,
}

/// What a name in a schema stands for. As in PostgreSQL, these share one namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation<'a> {
    Table(&'a Arc<Table>),
    /// An index of this table, or the index of one of its keys.
    Index(&'a Arc<Table>),
    Sequence(&'a Arc<Sequence>),
    Source(&'a Arc<Source>),
    Sink(&'a Arc<Job>),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Add,
    Remove,
}

impl Catalog {
    pub fn apply(&mut self, edit: &Edit) {
        let (old, new) = match edit {
            Edit::Put(object) => (self.objects.insert(object.id(), object.clone()), Some(object)),
            Edit::Remove(object) => (self.objects.remove(&object.id()), None),
        };
        // A table may have thousands of routes, and few edits change them.
        let routes = |object: Option<_>| object.and_then(as_table).map(|table| &table.routes);
        let reroutes = routes(old.as_ref()) != routes(new);
        for (object, direction) in [(old.as_ref(), Direction::Remove), (new, Direction::Add)] {
            object.into_iter().for_each(|object| self.index(object, direction));
            if let Some(table) = object.and_then(as_table).filter(|_| reroutes) {
                self.index_routes(table, direction);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    /// Every object, in order of id.
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    pub fn object(&self, id: impl Into<ObjectId>) -> Option<&Object> {
        self.objects.get(&id.into())
    }

    /// In order of name.
    pub fn databases(&self) -> impl Iterator<Item = &Arc<Database>> {
        self.databases.keys().filter_map(|name| self.database(name))
    }

    pub fn database(&self, name: &str) -> Option<&Arc<Database>> {
        match self.object(*self.databases.get(name)?)? {
            Object::Database(database) => Some(database),
            _ => None,
        }
    }

    /// The schemas of a database, in order of name.
    pub fn schemas<'a>(&'a self, database: &str) -> impl Iterator<Item = &'a Arc<Schema>> + use<'a> {
        self.namespaces.get(database).into_iter().flat_map(OrdMap::values).filter_map(|found| self.schema_of(found))
    }

    pub fn schema(&self, name: &SchemaName) -> Option<&Arc<Schema>> {
        self.schema_of(self.namespace(&name.database, &name.schema)?)
    }

    /// The enums of a schema and then its tables, sequences, sources and sinks, each in order of name.
    pub fn objects_in<'a>(&'a self, schema: &SchemaName) -> impl Iterator<Item = &'a Object> + use<'a> {
        let names = self.namespace(&schema.database, &schema.schema).into_iter();
        names.flat_map(|namespace| namespace.enums.iter().chain(&namespace.relations)).filter_map(|(name, id)| {
            let is_index = |object: &Object| matches!(object, Object::Table(table) if table.name.name != *name);
            self.object(*id).filter(|object| !is_index(object) && !object.is_dropped())
        })
    }

    /// Every table, dropped ones included, in order of id.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.objects().filter_map(as_table)
    }

    /// The tables of a schema, in order of name.
    pub fn tables_in<'a>(&'a self, schema: &SchemaName) -> impl Iterator<Item = &'a Arc<Table>> + use<'a> {
        self.objects_in(schema).filter_map(as_table)
    }

    pub fn table_count(&self) -> usize {
        self.table_count - self.dropped_count()
    }

    pub fn relation(&self, name: &QualifiedName) -> Option<Relation<'_>> {
        match self.object(*self.namespace(&name.database, &name.schema)?.relations.get(&name.name)?)? {
            Object::Table(table) if table.name.name == name.name => Some(Relation::Table(table)),
            Object::Table(table) => Some(Relation::Index(table)),
            Object::Sequence(sequence) => Some(Relation::Sequence(sequence)),
            Object::Source(source) => Some(Relation::Source(source)),
            Object::Job(job) => Some(Relation::Sink(job)),
            _ => None,
        }
    }

    pub fn table(&self, name: &QualifiedName) -> Option<&Arc<Table>> {
        match self.relation(name)? {
            Relation::Table(table) => Some(table),
            _ => None,
        }
    }

    pub fn table_by_id(&self, id: TableId) -> Option<&Arc<Table>> {
        self.object(id).and_then(as_table)
    }

    pub fn table_by_region(&self, region: RegionId) -> Option<&Arc<Table>> {
        self.table_by_id(*self.regions.get(&region)?)
    }

    pub fn sequence(&self, name: &QualifiedName) -> Option<&Arc<Sequence>> {
        match self.relation(name)? {
            Relation::Sequence(sequence) => Some(sequence),
            _ => None,
        }
    }

    pub fn sequence_by_id(&self, id: SequenceId) -> Option<&Arc<Sequence>> {
        match self.object(id)? {
            Object::Sequence(sequence) => Some(sequence),
            _ => None,
        }
    }

    pub fn enum_type(&self, name: &QualifiedName) -> Option<&Arc<Enum>> {
        match self.object(*self.namespace(&name.database, &name.schema)?.enums.get(&name.name)?)? {
            Object::Enum(definition) => Some(definition),
            _ => None,
        }
    }

    /// The sequences that the table's columns own.
    pub fn owned_sequences(&self, table: TableId) -> impl Iterator<Item = &Arc<Sequence>> {
        let pairs = self.owned_sequences.range((table, SequenceId(0))..=(table, SequenceId(u64::MAX)));
        pairs.filter_map(|(_, sequence)| self.sequence_by_id(*sequence))
    }

    /// The tables that refer to this table or sequence. A table may refer to itself.
    pub fn referrers<'a>(&'a self, name: &QualifiedName) -> impl Iterator<Item = &'a Arc<Table>> + use<'a> {
        self.referrers.get(name).into_iter().flatten().filter_map(|id| self.table_by_id(*id))
    }

    /// The tables that use the enum in a column or an expression.
    pub fn enum_users(&self, id: EnumId) -> impl Iterator<Item = &Arc<Table>> {
        let pairs = self.enum_users.range((id, TableId(0))..=(id, TableId(u64::MAX)));
        pairs.filter_map(|(_, table)| self.table_by_id(*table))
    }

    /// How many regions each node holds. A node with none is left out.
    pub fn region_counts(&self) -> &BTreeMap<NodeId, usize> {
        &self.region_counts
    }

    /// How many checks and foreign keys in the name's schema bear it.
    pub fn constraint_count(&self, name: &QualifiedName) -> usize {
        let namespace = self.namespace(&name.database, &name.schema);
        namespace.and_then(|namespace| namespace.constraint_counts.get(&name.name)).copied().unwrap_or(0)
    }

    fn namespace(&self, database: &str, schema: &str) -> Option<&Namespace> {
        self.namespaces.get(database)?.get(schema)
    }

    fn schema_of(&self, namespace: &Namespace) -> Option<&Arc<Schema>> {
        match self.object(namespace.schema?)? {
            Object::Schema(schema) => Some(schema),
            _ => None,
        }
    }

    fn index(&mut self, object: &Object, direction: Direction) {
        let id = object.id();
        match object {
            Object::Database(database) => direction.name(&mut self.databases, &database.name, id),
            Object::Schema(schema) => self.edit_namespace(&schema.name.database, &schema.name.schema, |namespace| {
                namespace.schema = match direction {
                    Direction::Add => Some(id),
                    Direction::Remove => namespace.schema.filter(|holder| *holder != id),
                };
            }),
            Object::Table(table) => {
                self.index_table_names(table, direction);
                self.index_table_links(table, direction);
                self.index_dropped(table, direction);
            }
            Object::Sequence(sequence) => {
                self.index_relation(&sequence.name, id, direction);
                if let Some(owner) = sequence.owner {
                    direction.member(&mut self.owned_sequences, (owner.table, sequence.id));
                }
            }
            Object::Enum(definition) => {
                let QualifiedName { database, schema, name } = &definition.name;
                self.edit_namespace(database, schema, |namespace| direction.name(&mut namespace.enums, name, id));
            }
            Object::Source(source) => self.index_relation(&source.name, id, direction),
            Object::Job(job) => self.index_job(job, direction),
        }
    }

    fn index_relation(&mut self, name: &QualifiedName, id: ObjectId, direction: Direction) {
        let QualifiedName { database, schema, name } = name;
        self.edit_namespace(database, schema, |namespace| direction.name(&mut namespace.relations, name, id));
    }

    fn index_table_names(&mut self, table: &Table, direction: Direction) {
        self.edit_namespace(&table.name.database, &table.name.schema, |namespace| {
            for name in table.taken_index_names().chain([table.name.name.as_str()]) {
                direction.name(&mut namespace.relations, name, table.id.into());
            }
            for constraint in table.constraints.iter().filter(|it| it.key().is_none() && table.dropped.is_none()) {
                if direction.count(namespace.constraint_counts.entry(constraint.name.clone()).or_default()) == 0 {
                    namespace.constraint_counts.remove(&constraint.name);
                }
            }
        });
    }

    fn index_table_links(&mut self, table: &Table, direction: Direction) {
        for name in table.referenced_names() {
            direction.link(&mut self.referrers, &name, table.id);
        }
        if let Some(physical) = &table.physical {
            direction.link(&mut self.logical_tables, &physical.name, table.id);
        }
        for id in table.enums() {
            direction.member(&mut self.enum_users, (id, table.id));
        }
    }

    fn index_routes(&mut self, table: &Table, direction: Direction) {
        for route in &table.routes {
            if direction.count(self.region_counts.entry(route.node).or_default()) == 0 {
                self.region_counts.remove(&route.node);
            }
            match direction {
                Direction::Add => self.regions.insert(route.region, table.id),
                Direction::Remove => self.regions.remove(&route.region),
            };
        }
        match direction {
            Direction::Add => self.table_count += 1,
            Direction::Remove => self.table_count -= 1,
        }
    }

    /// Makes the namespace on demand, since an object may be loaded before its schema, and forgets an empty one.
    fn edit_namespace(&mut self, database: &str, schema: &str, edit: impl FnOnce(&mut Namespace)) {
        let schemas = self.namespaces.entry(database.to_owned()).or_default();
        let namespace = schemas.entry(schema.to_owned()).or_default();
        edit(namespace);
        if namespace.schema.is_none()
            && namespace.enums.is_empty()
            && namespace.relations.is_empty()
            && namespace.constraint_counts.is_empty()
        {
            schemas.remove(schema);
            if schemas.is_empty() {
                self.namespaces.remove(database);
            }
        }
    }
}

impl Direction {
    /// A name is given up only by its holder: within one change, another object may already have taken it.
    fn name(self, names: &mut OrdMap<String, ObjectId>, name: &str, id: ObjectId) {
        if self == Self::Add {
            names.insert(name.to_owned(), id);
        } else if names.get(name) == Some(&id) {
            names.remove(name);
        }
    }

    fn member<T: Ord + Clone>(self, set: &mut OrdSet<T>, item: T) {
        match self {
            Self::Add => set.insert(item),
            Self::Remove => set.remove(&item),
        };
    }

    fn link(self, links: &mut OrdMap<QualifiedName, OrdSet<TableId>>, name: &QualifiedName, table: TableId) {
        let tables = links.entry(name.clone()).or_default();
        self.member(tables, table);
        if tables.is_empty() {
            links.remove(name);
        }
    }

    fn count(self, count: &mut usize) -> usize {
        *count = if self == Self::Add { *count + 1 } else { count.saturating_sub(1) };
        *count
    }
}

fn as_table(object: &Object) -> Option<&Arc<Table>> {
    match object {
        Object::Table(table) => Some(table),
        _ => None,
    }
}
