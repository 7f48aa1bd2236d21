//! Building the plan that replaces a table's job, once the table has its final form.

use std::mem;
use std::sync::Arc;

use metasrv_catalog::job::{
    Fragment, FragmentKind, Job, JobFragments, JobWork, MaterializeFragment, ReplaceStreamJobPlan, Repoint,
    SinkFragment, SnapshotAssignment, SourceFragment, StreamingJob,
};
use metasrv_catalog::{Edit, Object, Route, Table};
use metasrv_types::{FragmentId, JobId, TableId};

use super::Planner;
use super::error::Result;
use super::follow::is_retyped;

impl Planner<'_> {
    pub(super) fn fragments(&mut self, kinds: impl IntoIterator<Item = FragmentKind>) -> Vec<Fragment> {
        kinds.into_iter().map(|kind| Fragment { id: FragmentId(self.environment.next_id()), kind }).collect()
    }

    /// Notes that the table's job is to be replaced, and locks all that the replacement rewires.
    pub(super) fn replace_job_of(&mut self, table: TableId) {
        self.replaced.insert(table);
        self.draft.claim(&self.stored_table(table).name);
        self.draft.table_job(table).into_iter().for_each(|job| self.note_source_of(job));
        self.draft.sinks(table).into_iter().for_each(|sink| self.draft.claim(&sink.name));
    }

    pub(super) fn note_source_of(&self, job: &Job) {
        if let Some(source) = job.source().and_then(|reader| self.draft.catalog.source_by_id(reader.source)) {
            self.draft.note_read(&source.name);
        }
    }

    pub(super) fn plan_replacements(&mut self) -> Result {
        for id in mem::take(&mut self.replaced) {
            let table =
                self.outcome.change.table(id).cloned().unwrap_or_else(|| Arc::new(self.stored_table(id).clone()));
            let mut plan = self.replacement(table)?;
            self.repoint_sinks(&mut plan);
            self.outcome.change.jobs.push(JobWork::Replace(Box::new(plan)));
        }
        Ok(())
    }

    fn replacement(&mut self, table: Arc<Table>) -> Result<ReplaceStreamJobPlan> {
        let old = self.draft.table_job(table.id);
        let old_reader = self.reader(table.id).cloned();
        let old_input = old.and_then(|job| job.materialize()?.input);
        let input = old_input.filter(|_| old_reader.is_some());
        let node = match old.filter(|_| old_reader.is_some()) {
            Some(job) => {
                let stay = Route { node: job.node, ..table.routes[0] };
                self.environment.place_actor(&[&[stay], &table.routes[..]].concat())?
            }
            None => table.routes[0].node,
        };
        let reader = old_reader.as_ref().map(|old| FragmentKind::Source(self.successor(old, &table)));
        let own = FragmentKind::Materialize(MaterializeFragment { table: table.clone(), input });
        let id = old.map_or_else(|| JobId(self.environment.next_id()), |job| job.id);
        let old_fragments = old.map(|job| JobFragments { node: job.node, fragments: job.fragments.clone() });
        let (split, snapshot) = old_reader.map(|reader| (reader.split, reader.snapshot)).unwrap_or_default();
        let version = old.map_or(1, |job| job.version + 1);
        Ok(ReplaceStreamJobPlan {
            old_fragments: old_fragments.unwrap_or_default(),
            new_fragments: JobFragments { node, fragments: self.fragments(reader.into_iter().chain([own])) },
            tmp_id: JobId(self.environment.next_id()),
            streaming_job: StreamingJob { id, name: table.name.clone(), version, table },
            replace_upstream: Vec::new(),
            upstream_fragment_downstreams: Vec::new(),
            init_split_assignment: split,
            cdc_table_snapshot_split_assignment: snapshot,
            auto_refresh_schema_sinks: Vec::new(),
            to_drop_state_table_ids: old_input.filter(|_| input.is_none()).into_iter().collect(),
        })
    }

    /// The new reader, which gets its slot and its unfinished snapshot only at the barrier.
    fn successor(&self, old: &SourceFragment, table: &Table) -> SourceFragment {
        let altered = self.outcome.change.edits.iter().find_map(|edit| match edit {
            Edit::Put(Object::Source(source)) if source.id == old.source => Some(&source.connection),
            _ => None,
        });
        let stored = self.stored_table(table.id);
        let backfills =
            table.columns.iter().any(|new| stored.column_by_id(new.id).is_none_or(|old| is_retyped(old, new)));
        SourceFragment {
            connection: altered.unwrap_or(&old.connection).clone(),
            split: None,
            snapshot_requests: old.snapshot_requests + u64::from(backfills),
            snapshot: SnapshotAssignment::default(),
            ..old.clone()
        }
    }

    fn repoint_sinks(&mut self, plan: &mut ReplaceStreamJobPlan) {
        let table = plan.streaming_job.table.clone();
        let has_barrier = table.region_version > self.stored_table(table.id).region_version;
        for sink in self.draft.sinks(table.id) {
            add_repoints(plan, sink);
            if has_barrier && refreshes(sink) {
                plan.auto_refresh_schema_sinks.push(sink.id);
            }
        }
        // A sink that this change creates is wired at once, so that it can be built as it is.
        for work in &mut self.outcome.change.jobs {
            let JobWork::Create(sink) = work else { continue };
            add_repoints(plan, sink);
            plan.rewire(&plan.fragment_changes(), Arc::make_mut(sink));
            for edit in self.outcome.change.edits.iter_mut().filter(|edit| edit.object().id() == sink.id.into()) {
                *edit = Edit::Put(Object::Job(sink.clone()));
            }
        }
    }
}

fn add_repoints(plan: &mut ReplaceStreamJobPlan, sink: &Job) {
    let Some(to) = plan.new_fragments.fragments.last().map(|materialize| materialize.id) else { return };
    let replaced = plan.streaming_job.table.id;
    for fragment in &sink.fragments {
        let repoints = match &fragment.kind {
            FragmentKind::Merge(merge) if merge.table.id == replaced => &mut plan.replace_upstream,
            FragmentKind::Sink(SinkFragment::Table { table, .. }) if table.id == replaced => {
                &mut plan.upstream_fragment_downstreams
            }
            _ => continue,
        };
        repoints.push(Repoint { job: sink.id, fragment: fragment.id, to });
    }
}

fn refreshes(sink: &Job) -> bool {
    match sink.sink() {
        Some(SinkFragment::Jsonl { schema, .. } | SinkFragment::Postgres { schema, .. }) => {
            schema.refresh_through.is_some()
        }
        _ => false,
    }
}
