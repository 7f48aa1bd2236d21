//! `CREATE`, `ALTER` and `DROP SOURCE`.

use std::sync::Arc;

use metasrv_catalog::job::{Connection, Source, SourceQuery, SourceTable};
use metasrv_catalog::{AlterSource, CreateSource, DropObjects, Object};
use metasrv_types::{QualifiedName, SourceId};

use super::drop::subject;
use super::error::{Result, refuse};
use super::feed::check_against_source;
use super::{PlanError, PlanErrorKind, Planner};

impl Planner<'_> {
    pub(super) fn create_source(&mut self, task: &CreateSource) -> Result {
        let CreateSource { name, if_not_exists, connection } = task;
        self.draft.require_schema(&name.schema_name())?;
        if let Err(taken) = self.claim_relation_name("source", name) {
            return self.skip_if(*if_not_exists && taken.kind() == PlanErrorKind::AlreadyExists, taken);
        }
        let id = SourceId(self.environment.next_id());
        self.put_source(Source { id, name: name.clone(), connection: connection.clone() })
    }

    pub(super) fn alter_source(&mut self, task: &AlterSource) -> Result {
        let old = match self.draft.find_source(&task.name) {
            Ok(old) => old,
            Err(error) => return self.skip_if(task.if_exists && error.kind() == PlanErrorKind::NotFound, error),
        };
        let secret = task.password_secret.as_ref().or(old.connection.password_secret.as_ref());
        let connection = Connection {
            url: task.url.as_ref().unwrap_or(&old.connection.url).clone(),
            password_secret: secret.filter(|name| !name.is_empty()).cloned(),
        };
        if connection == old.connection {
            return Ok(());
        }
        self.put_source(Source { connection: connection.clone(), ..Source::clone(&old) })?;
        for job in self.draft.catalog.jobs_using(old.id.into()) {
            let (Some(reader), Some(own)) = (job.source(), job.materialize()) else { continue };
            self.replace_job_of(own.table.id);
            let slot = reader.split.as_ref().map(|split| split.slot.clone());
            let query = SourceQuery { connection: connection.clone(), table: Some(reader.table.clone()), slot };
            if let Some(found) = self.source_table(query)? {
                check_against_source(&own.table, &own.table.columns, &reader.table, &found)?;
            }
        }
        Ok(())
    }

    /// With `CASCADE`, the tables that the sources feed go too.
    pub(super) fn drop_sources(&mut self, task: &DropObjects) -> Result {
        let catalog = self.draft.catalog;
        let sources = self.find_all(task, |draft, name| Ok(draft.find_source(name)?.id))?;
        let jobs = sources.values().flat_map(|id| catalog.jobs_using((*id).into()));
        let tables: Vec<&QualifiedName> = jobs.map(|job| &job.name).collect();
        let dependents: Vec<_> = tables.iter().map(|name| format!("table {name}")).collect();
        self.settle_drop(subject("source", &sources), &dependents, task.cascade)?;
        self.remove_with_dependents(&Vec::from_iter(sources.values().filter_map(|id| catalog.object(*id))))
    }

    /// What the source says of the table. `None` while only the locks and the queries are wanted.
    pub(super) fn source_table(&mut self, query: SourceQuery) -> Result<Option<SourceTable>> {
        if self.draft.only_locks {
            self.queries.push(query);
            return Ok(None);
        }
        match self.environment.described(&query).and_then(|description| description.table.clone()) {
            Some(found) => Ok(Some(found)),
            None => refuse!(Invalid, "the source has not described its table. Run the statement again"),
        }
    }

    fn put_source(&mut self, source: Source) -> Result {
        let about = |error| PlanError::from(error).about(format_args!("source {}", source.name));
        source.connection.check().map_err(about)?;
        self.queries.push(SourceQuery { connection: source.connection.clone(), table: None, slot: None });
        self.draft.put(Object::Source(Arc::new(source)));
        Ok(())
    }
}
