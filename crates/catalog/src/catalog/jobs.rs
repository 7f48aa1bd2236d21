//! Finding sources and jobs. Only [`Catalog::job_by_id`] finds the temporary job of a replacement.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use metasrv_types::{JobId, ObjectId, QualifiedName, SourceId, TableId};

use super::{Catalog, Direction, Relation};
use crate::Object;
use crate::job::{Job, SinkFragment, Source};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct JobIndex {
    ids: OrdSet<JobId>,
    /// Each job under every source and table that it reads or writes.
    links: OrdSet<(ObjectId, JobId)>,
    /// By [`Catalog::file_identity`].
    files: OrdMap<String, ObjectId>,
}

impl Catalog {
    pub fn source(&self, name: &QualifiedName) -> Option<&Arc<Source>> {
        if let Relation::Source(source) = self.relation(name)? { Some(source) } else { None }
    }

    pub fn source_by_id(&self, id: SourceId) -> Option<&Arc<Source>> {
        if let Object::Source(source) = self.object(id)? { Some(source) } else { None }
    }

    /// The job of the table or the sink that has this name.
    pub fn job(&self, name: &QualifiedName) -> Option<&Arc<Job>> {
        match self.relation(name)? {
            Relation::Table(table) => self.table_job(table.id),
            Relation::Sink(job) => Some(job),
            _ => None,
        }
    }

    pub fn job_by_id(&self, id: JobId) -> Option<&Arc<Job>> {
        if let Object::Job(job) = self.object(id)? { Some(job) } else { None }
    }

    /// Every job, in order of id. That of a plain table has no actor.
    pub fn jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.ids.iter().filter_map(|id| self.job_by_id(*id))
    }

    pub fn table_job(&self, table: TableId) -> Option<&Arc<Job>> {
        self.jobs_using(table.into()).find(|job| job.materialize().is_some())
    }

    /// The jobs that read a source, or that read or write a table, in order of id.
    pub fn jobs_using(&self, id: ObjectId) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.links.range((id, JobId(0))..=(id, JobId(u64::MAX))).filter_map(|(_, job)| self.job_by_id(*job))
    }

    pub fn sink_of_file(&self, path: &str) -> Option<&Object> {
        self.object(*self.jobs.files.get(&Self::file_identity(path))?)
    }

    /// Some file systems ignore letter case.
    pub fn file_identity(path: &str) -> String {
        path.to_lowercase()
    }

    pub(super) fn index_job(&mut self, job: &Job, direction: Direction) {
        if job.replaces.is_some() {
            return;
        }
        direction.member(&mut self.jobs.ids, job.id);
        let tables =
            [job.materialize().map(|own| &own.table), job.merge().map(|merge| &merge.table), job.target_table()];
        let tables = tables.into_iter().flatten().map(|table| ObjectId::from(table.id));
        for used in tables.chain(job.source().map(|reader| reader.source.into())) {
            direction.member(&mut self.jobs.links, (used, job.id));
        }
        let Some(sink) = job.sink() else { return };
        self.index_relation(&job.name, job.id.into(), direction);
        if let SinkFragment::Jsonl { path, .. } = sink {
            direction.name(&mut self.jobs.files, &Self::file_identity(path), job.id.into());
        }
    }
}
