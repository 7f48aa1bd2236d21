//! Databases and schemas. Dropping one that holds objects takes rounds of child tasks, each of bounded size.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_catalog::{
    Catalog, CreateDatabase, CreateSchema, Database, DropDatabase, DropObjects, DropSchema, MAX_CHANGE_CHILDREN,
    MAX_CHANGE_EDITS, Object, Schema, Table, Task, list,
};
use metasrv_types::{DEFAULT_DATABASE, DEFAULT_SCHEMA, DatabaseName, ObjectId, QualifiedName, SchemaName};

use super::error::{Result, refusal, refuse};
use super::{Environment, Planner, locks};

pub(super) fn new_database(name: &str, environment: &mut dyn Environment) -> [Object; 2] {
    let database = Database { id: ObjectId(environment.next_id()), name: name.to_owned(), comment: None };
    [Object::Database(Arc::new(database)), new_schema(SchemaName::new(name, DEFAULT_SCHEMA), environment)]
}

fn new_schema(name: SchemaName, environment: &mut dyn Environment) -> Object {
    Object::Schema(Arc::new(Schema { id: ObjectId(environment.next_id()), name, comment: None }))
}

impl Planner<'_> {
    pub(super) fn create_database(&mut self, task: &CreateDatabase) -> Result {
        if self.draft.catalog.database(&task.name).is_some() {
            let exists = refusal!(AlreadyExists, "database {} already exists", DatabaseName(&task.name));
            return self.skip_if(task.if_not_exists, exists);
        }
        for object in new_database(&task.name, self.environment) {
            self.draft.put(object);
        }
        Ok(())
    }

    pub(super) fn create_schema(&mut self, task: &CreateSchema) -> Result {
        let name = &task.name;
        if name.schema.starts_with("pg_") || name.schema == "information_schema" {
            refuse!(Invalid, "schema {name} has a name that PostgreSQL reserves. Choose another");
        }
        if self.draft.catalog.schema(name).is_some() {
            return self.skip_if(task.if_not_exists, refusal!(AlreadyExists, "schema {name} already exists"));
        }
        self.draft.put(new_schema(name.clone(), self.environment));
        Ok(())
    }

    pub(super) fn drop_database(&mut self, task: &DropDatabase) -> Result {
        let (catalog, name) = (self.draft.catalog, DatabaseName(&task.name));
        let Some(database) = catalog.database(&task.name) else {
            return self.skip_if(task.if_exists, refusal!(NotFound, "database {name} does not exist"));
        };
        if task.name == DEFAULT_DATABASE {
            refuse!(Invalid, "database {name} cannot be dropped. To empty it, drop its schemas with CASCADE");
        }
        if self.draft.only_locks() {
            return Ok(());
        }
        let schemas: Vec<_> = catalog.schemas(&task.name).collect();
        if !task.cascade {
            let others = schemas.iter().filter(|schema| schema.name.schema != DEFAULT_SCHEMA);
            let others: Vec<_> = others.map(|schema| Object::Schema(Arc::clone(schema))).collect();
            require_empty(format!("database {name}"), others.iter().chain(contents(catalog, &schemas)))?;
        }
        if self.remove_schemas(&schemas) {
            self.draft.remove(database.id);
        }
        Ok(())
    }

    pub(super) fn drop_schemas(&mut self, task: &DropSchema) -> Result {
        let catalog = self.draft.catalog;
        let mut schemas = Vec::new();
        for name in task.names.iter().collect::<BTreeSet<_>>() {
            match catalog.schema(name) {
                Some(schema) => schemas.push(schema),
                None => self.skip_if(task.if_exists, refusal!(NotFound, "schema {name} does not exist"))?,
            }
        }
        // A child that dropped one of these schemas would make the next round miss it.
        if schemas.len() >= MAX_CHANGE_EDITS {
            refuse!(TooLarge, "the statement drops {MAX_CHANGE_EDITS} schemas or more. Split it");
        }
        if !task.cascade {
            for schema in &schemas {
                require_empty(format!("schema {}", schema.name), catalog.objects_in(&schema.name))?;
            }
        }
        if self.draft.only_locks() {
            self.lock_outside_dependents(&schemas);
        } else {
            self.remove_schemas(&schemas);
        }
        Ok(())
    }

    /// Removes the schemas and answers true, or plans the next round of children that empty them.
    fn remove_schemas(&mut self, schemas: &[&Arc<Schema>]) -> bool {
        let catalog = self.draft.catalog;
        let tables = schemas.iter().flat_map(|schema| catalog.tables_in(&schema.name));
        let mut children = self.drop_logical_tables_of(tables.map(|table| &table.name));
        if children.is_empty() {
            children = drop_tables(catalog, schemas);
        }
        if children.is_empty() {
            children = contents(catalog, schemas).filter_map(drop_task).take(MAX_CHANGE_CHILDREN).collect();
        }
        if children.is_empty() && schemas.len() >= MAX_CHANGE_EDITS {
            let drop = |name| Task::DropSchema(DropSchema { names: vec![name], if_exists: true, cascade: false });
            children = schemas.iter().map(|schema| drop(schema.name.clone())).take(MAX_CHANGE_CHILDREN).collect();
        }
        if children.is_empty() {
            schemas.iter().for_each(|schema| self.draft.remove(schema.id));
        }
        self.change.children = children;
        self.change.children.is_empty()
    }

    /// A parent holds every key that its children need, and their cascades can reach other schemas.
    fn lock_outside_dependents(&self, schemas: &[&Arc<Schema>]) {
        let catalog = self.draft.catalog;
        let outside = |table: &Arc<Table>| !is_inside(&table.name, schemas);
        let reaches_outside = |object: &&Object| match object {
            Object::Table(table) => {
                catalog.table_job(table.id).is_some()
                    || table.physical.as_ref().is_some_and(|physical| !is_inside(&physical.name, schemas))
                    || catalog.referrers(&table.name).chain(catalog.logical_tables(&table.name)).any(outside)
            }
            Object::Source(_) | Object::Job(_) => true,
            Object::Sequence(sequence) => catalog.referrers(&sequence.name).any(outside),
            Object::Enum(definition) => {
                catalog.enum_users(definition.id).any(|table| outside(table) || catalog.table_job(table.id).is_some())
            }
            Object::Database(_) | Object::Schema(_) => false,
        };
        for child in contents(catalog, schemas).filter(reaches_outside).filter_map(drop_task) {
            locks::record_child(&self.draft, &child);
        }
        // An identity sequence goes with its table, and cannot be planned for alone.
        for object in contents(catalog, schemas) {
            if let Object::Sequence(sequence) = object {
                let referrers = catalog.referrers(&sequence.name).filter(|table| outside(table));
                referrers.for_each(|table| self.draft.claim(&table.name));
            }
        }
    }
}

fn contents<'a>(catalog: &'a Catalog, schemas: &[&Arc<Schema>]) -> impl Iterator<Item = &'a Object> {
    schemas.iter().flat_map(|schema| catalog.objects_in(&schema.name))
}

fn is_inside(name: &QualifiedName, schemas: &[&Arc<Schema>]) -> bool {
    schemas.iter().any(|schema| schema.name.schema == name.schema && schema.name.database == name.database)
}

fn require_empty<'a>(subject: String, contents: impl Iterator<Item = &'a Object>) -> Result {
    let contents: Vec<_> = contents.collect();
    if !contents.is_empty() {
        refuse!(InUse, "cannot drop {subject}: it holds {}. Add CASCADE to drop all that it holds", list(&contents));
    }
    Ok(())
}

/// Referrers come first, so that a table has few foreign keys left to take with it.
fn drop_tables(catalog: &Catalog, schemas: &[&Arc<Schema>]) -> Vec<Task> {
    let mut tasks = Vec::new();
    let mut seen = BTreeSet::new();
    for root in schemas.iter().flat_map(|schema| catalog.tables_in(&schema.name)) {
        let mut path = Vec::new();
        if seen.insert(root.id) {
            path.push((root, catalog.referrers(&root.name)));
        }
        while let Some((table, referrers)) = path.last_mut() {
            if let Some(next) = referrers.find(|next| is_inside(&next.name, schemas) && seen.insert(next.id)) {
                path.push((next, catalog.referrers(&next.name)));
                continue;
            }
            tasks.push(Task::DropTable(cascading(&table.name)));
            if tasks.len() == MAX_CHANGE_CHILDREN {
                return tasks;
            }
            path.pop();
        }
    }
    tasks
}

fn drop_task(object: &Object) -> Option<Task> {
    match object {
        Object::Table(table) => Some(Task::DropTable(cascading(&table.name))),
        Object::Sequence(sequence) => Some(Task::DropSequence(cascading(&sequence.name))),
        Object::Enum(definition) => Some(Task::DropEnum(cascading(&definition.name))),
        Object::Source(source) => Some(Task::DropSource(cascading(&source.name))),
        Object::Job(sink) => Some(Task::DropSink(cascading(&sink.name))),
        Object::Database(_) | Object::Schema(_) => None,
    }
}

pub(super) fn cascading(name: &QualifiedName) -> DropObjects {
    DropObjects { names: vec![name.clone()], if_exists: true, cascade: true }
}
