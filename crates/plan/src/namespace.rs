//! Databases and schemas.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_catalog::{CreateDatabase, CreateSchema, Database, DropDatabase, DropSchema, Object, Schema, list};
use metasrv_types::{DEFAULT_DATABASE, DEFAULT_SCHEMA, DatabaseName, ObjectId, SchemaName};

use super::error::{Result, refusal, refuse};
use super::{Environment, Planner};

pub(super) fn new_database(name: &str, environment: &mut dyn Environment) -> [Object; 2] {
    let database = Database { id: ObjectId(environment.next_id()), name: name.to_owned(), comment: None, fleet: false };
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
        if task.fleet {
            let id = ObjectId(self.environment.next_id());
            let fleet = Database { id, name: task.name.clone(), comment: None, fleet: true };
            self.draft.put(Object::Database(Arc::new(fleet)));
            return Ok(());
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
        if self.draft.only_locks {
            return Ok(());
        }
        let schemas: Vec<_> = catalog.schemas(&task.name).collect();
        if !task.cascade {
            let others = schemas.iter().filter(|schema| schema.name.schema != DEFAULT_SCHEMA);
            let contents = schemas.iter().flat_map(|schema| catalog.objects_in(&schema.name));
            require_empty(
                format!("database {name}"),
                others.filter_map(|schema| catalog.object(schema.id)).chain(contents),
            )?;
        }
        self.draft.remove(database.id);
        self.remove_schemas(&schemas)
    }

    pub(super) fn drop_schemas(&mut self, task: &DropSchema) -> Result {
        let catalog = self.draft.catalog;
        let mut schemas = Vec::new();
        for name in task.names.iter().collect::<BTreeSet<_>>() {
            match catalog.schema(name) {
                Some(schema) => schemas.push(schema),
                None => self.skip_if(task.if_exists, refusal!(NotFound, "schema {name} does not exist"))?,
            }
            if !task.cascade {
                require_empty(format!("schema {name}"), catalog.objects_in(name))?;
            }
        }
        self.remove_schemas(&schemas)
    }

    fn remove_schemas(&mut self, schemas: &[&Arc<Schema>]) -> Result {
        let catalog = self.draft.catalog;
        schemas.iter().for_each(|schema| self.draft.remove(schema.id));
        self.remove_with_dependents(&Vec::from_iter(schemas.iter().flat_map(|schema| catalog.objects_in(&schema.name))))
    }
}

fn require_empty<'a>(subject: String, contents: impl Iterator<Item = &'a Object>) -> Result {
    let contents: Vec<_> = contents.collect();
    if !contents.is_empty() {
        refuse!(InUse, "cannot drop {subject}: it holds {}. Add CASCADE to drop all that it holds", list(&contents));
    }
    Ok(())
}
