//! `CREATE SINK` and `DROP SINK`, and the sinks that write outside the cluster.

use std::sync::Arc;

use metasrv_catalog::job::{FragmentKind, Job, MaterializeFragment, MergeFragment, SinkFragment, SinkSchema};
use metasrv_catalog::{CreateSink, DropObjects, MAX_FILE_NAME_BYTES, Object, SinkTarget, Table};
use metasrv_types::{FragmentId, JobId, QualifiedName, StateTableId, TableId, quote_identifier, quote_literal};

use super::constraint::first_repeat;
use super::error::{Result, refuse};
use super::feed::{check_external_name, check_same_database, key_columns};
use super::rows::find_columns;
use super::{PlanErrorKind, Planner};

impl Planner<'_> {
    pub(super) fn create_sink(&mut self, task: &CreateSink) -> Result {
        self.draft.require_schema(&task.name.schema_name())?;
        if let Err(taken) = self.claim_relation_name("sink", &task.name) {
            return self.skip_if(task.if_not_exists && taken.kind() == PlanErrorKind::AlreadyExists, taken);
        }
        self.define_sink(task).map_err(|error| error.about(format_args!("sink {}", task.name)))
    }

    fn define_sink(&mut self, task: &CreateSink) -> Result {
        let table = self.claim_sink_end(task, &task.from)?;
        if let Some(column) = first_repeat(&task.columns) {
            refuse!(Invalid, "column {} is specified more than once", quote_identifier(column));
        }
        let stages = match &task.target {
            SinkTarget::Jsonl { path, auto_refresh_schema } => {
                self.claim_file(path)?;
                let schema = sink_schema(&table, &task.columns, *auto_refresh_schema)?;
                vec![FragmentKind::Sink(SinkFragment::Jsonl { path: path.clone(), schema })]
            }
            SinkTarget::Postgres { connection, table: external, auto_refresh_schema } => {
                connection.check()?;
                check_external_name(external)?;
                check_writes_key(&table, &task.columns)?;
                let schema = sink_schema(&table, &task.columns, *auto_refresh_schema)?;
                let (connection, table) = (connection.clone(), external.clone());
                vec![FragmentKind::Sink(SinkFragment::Postgres { connection, table, schema })]
            }
            SinkTarget::Table { table: target, outputs, filter } => {
                let target = self.claim_sink_end(task, target)?;
                self.table_sink(&table, target, &task.columns, outputs, filter.as_deref())?
            }
        };
        if self.draft.only_locks {
            return Ok(());
        }
        let (upstream, node) = (self.materialize_fragment(&table), self.environment.place_actor(&table.routes)?);
        let (id, cursor) = (JobId(self.environment.next_id()), StateTableId(self.environment.next_id()));
        let merge = FragmentKind::Merge(MergeFragment { upstream, table, cursor, snapshots: 0 });
        let (name, fragments) = (task.name.clone(), self.fragments([merge].into_iter().chain(stages)));
        self.draft.put(Object::Job(Arc::new(Job { id, name, version: 1, node, fragments, replaces: None })));
        Ok(())
    }

    /// A table that the sink reads or writes. Its regions get a state table, so it is locked as for a change.
    fn claim_sink_end(&self, task: &CreateSink, name: &QualifiedName) -> Result<Arc<Table>> {
        check_same_database(&task.name, name)?;
        self.draft.claim(name);
        let table = self.draft.find_table(name)?;
        if table.wal.skip_wal {
            refuse!(Invalid, "table {name} has skip_wal, so a crash could lose the sink's place. Use a logged table");
        }
        if table.physical.is_some() {
            refuse!(Unsupported, "table {name} is logical, so no sink can read or write it. Use an ordinary table");
        }
        Ok(Arc::new(table.clone()))
    }

    /// The fragment for a merge to name. A plain table that has no job yet gets one.
    fn materialize_fragment(&mut self, table: &Arc<Table>) -> FragmentId {
        if let Some(last) = self.draft.table_job(table.id).and_then(|job| job.fragments.last()) {
            return last.id;
        }
        let id = JobId(self.environment.next_id());
        let own = MaterializeFragment { table: table.clone(), input: None };
        let fragments = self.fragments([FragmentKind::Materialize(own)]);
        let (fragment, name, node) = (fragments[0].id, table.name.clone(), table.routes[0].node);
        self.draft.put(Object::Job(Arc::new(Job { id, name, version: 1, node, fragments, replaces: None })));
        fragment
    }

    fn claim_file(&self, path: &str) -> Result {
        if path.len() > MAX_FILE_NAME_BYTES {
            refuse!(TooLarge, "its path is longer than {MAX_FILE_NAME_BYTES} bytes. Shorten it");
        }
        let is_plain = |part: &str| {
            !part.is_empty() && !part.starts_with('.') && !part.contains(|c: char| c == '\\' || c.is_control())
        };
        if !path.split('/').all(is_plain) {
            refuse!(
                Invalid,
                "its path must lie inside the datanode's --sink-dir. Write a relative one, such as 'audit/orders.jsonl', \
                 in which no name starts with a dot"
            );
        }
        self.draft.record(|locks| locks.file(path));
        if let Some(other) = self.draft.catalog.sink_of_file(path) {
            refuse!(InUse, "{other} already writes to {}. Choose another path", quote_literal(path));
        }
        Ok(())
    }

    pub(super) fn drop_sinks(&mut self, task: &DropObjects) -> Result {
        self.find_all(task, |draft, name| draft.find_sink(name))?.values().for_each(|sink| self.remove_sink(sink));
        Ok(())
    }

    /// Removes the jobs of a table that is dropped, and describes the sinks among them.
    pub(super) fn remove_jobs_of(&mut self, table: TableId) -> Vec<String> {
        if let Some(job) = self.draft.table_job(table) {
            self.note_source_of(job);
            self.draft.remove(job.id);
        }
        let sinks = self.draft.sinks(table);
        sinks.iter().for_each(|sink| self.remove_sink(sink));
        sinks.iter().map(|sink| format!("sink {}", sink.name)).collect()
    }

    /// A plain table's job goes with its last sink.
    pub(super) fn remove_sink(&mut self, sink: &Job) {
        self.draft.remove(sink.id);
        for table in sink.state_tables().map(|state| state.table) {
            self.draft.claim(&table.name);
            if let Some(job) = self.draft.table_job(table.id).filter(|job| job.actor().is_none())
                && self.draft.sinks(table.id).is_empty()
            {
                self.draft.remove(job.id);
            }
        }
    }
}

fn sink_schema(table: &Table, listed: &[String], auto_refresh: bool) -> Result<SinkSchema> {
    if auto_refresh && !listed.is_empty() {
        refuse!(Invalid, "with auto_refresh_schema it writes every column. Remove the option, or the column list");
    }
    let columns = if listed.is_empty() { table.columns.iter().collect() } else { find_columns(table, listed)? };
    let columns = columns.iter().map(|column| column.id).collect();
    Ok(SinkSchema { columns, refresh_through: auto_refresh.then_some(table.region_version) })
}

fn check_writes_key(table: &Table, listed: &[String]) -> Result {
    require_primary_key(table)?;
    let is_left_out = |column: &&str| !listed.is_empty() && !listed.iter().any(|name| name == column);
    if let Some(column) = key_columns(table).into_iter().find(is_left_out) {
        refuse!(Invalid, "it finds rows by the key of table {}. Add column {}", table.name, quote_identifier(column));
    }
    Ok(())
}

pub(super) fn require_primary_key(table: &Table) -> Result {
    if table.primary_key().is_none() {
        refuse!(Invalid, "table {} has no primary key to tell its rows apart by. Add one", table.name);
    }
    Ok(())
}
