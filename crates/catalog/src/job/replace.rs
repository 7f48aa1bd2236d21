//! The plan that changes a running job, and the catalog edits that follow from it.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_types::{FragmentId, JobId, NodeId, QualifiedName, StateTableId};
use serde::{Deserialize, Serialize};

use super::{
    Fragment, FragmentKind, InputState, Job, ReaderProgress, SinkFragment, SnapshotAssignment, SplitAssignment,
};
use crate::Table;

/// What a change does to one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobWork {
    /// The job is put by the change's edits.
    Create(Arc<Job>),
    /// The job is removed by the change's edits.
    Drop(Arc<Job>),
    /// The new job, and the wiring of its sinks, [follow from the plan](crate::Change::all_edits).
    Replace(Box<ReplaceStreamJobPlan>),
}

/// The fragments of one job, and the node that runs them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobFragments {
    pub node: NodeId,
    pub fragments: Vec<Fragment>,
}

/// A table and its job as the catalog will have them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamingJob {
    pub id: JobId,
    pub name: QualifiedName,
    pub version: u64,
    pub table: Arc<Table>,
}

/// A fragment of another job that must name the new materialize fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repoint {
    pub job: JobId,
    pub fragment: FragmentId,
    pub to: FragmentId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FragmentChange {
    New,
    Removed,
    /// It stays, and reads from or writes to this fragment from now on.
    Repointed(FragmentId),
}

/// Replaces a table's job with a new one at a barrier.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplaceStreamJobPlan {
    /// The actor to stop and drop. Empty for a table that has had no job.
    pub old_fragments: JobFragments,
    /// The actor to build and start.
    pub new_fragments: JobFragments,
    /// The id that the new fragments are stored and built under until the barrier.
    pub tmp_id: JobId,
    /// The new catalog entry, under the real id.
    pub streaming_job: StreamingJob,
    /// The merges of downstream jobs.
    pub replace_upstream: Vec<Repoint>,
    /// The sinks into this table, including one that the same change creates.
    pub upstream_fragment_downstreams: Vec<Repoint>,
    /// The slot and the boundary for the new reader. Final only after [`Self::hand_over`].
    pub init_split_assignment: Option<SplitAssignment>,
    /// The unfinished key ranges for the new reader. Final only after [`Self::hand_over`].
    pub cdc_table_snapshot_split_assignment: SnapshotAssignment,
    /// The sinks that change their target at the barrier.
    pub auto_refresh_schema_sinks: Vec<JobId>,
    /// The old fragments' state tables that the new ones lack.
    pub to_drop_state_table_ids: Vec<StateTableId>,
}

impl ReplaceStreamJobPlan {
    /// What becomes of every fragment that the plan concerns.
    pub fn fragment_changes(&self) -> BTreeMap<FragmentId, FragmentChange> {
        let removed = self.old_fragments.fragments.iter().map(|old| (old.id, FragmentChange::Removed));
        let new = self.new_fragments.fragments.iter().map(|new| (new.id, FragmentChange::New));
        let repointed = self.repoints().map(|repoint| (repoint.fragment, FragmentChange::Repointed(repoint.to)));
        removed.chain(new).chain(repointed).collect()
    }

    /// The new fragment that takes over from each old one. An old one with no successor is left out.
    pub fn fragment_replacements(&self) -> BTreeMap<FragmentId, FragmentId> {
        let successor = |old: &Fragment| {
            let new = self.new_fragments.fragments.iter().find(|new| new.kind.name() == old.kind.name())?;
            Some((old.id, new.id))
        };
        self.old_fragments.fragments.iter().filter_map(successor).collect()
    }

    pub fn repoints(&self) -> impl Iterator<Item = &Repoint> {
        self.replace_upstream.iter().chain(&self.upstream_fragment_downstreams)
    }

    /// The job as it ran before.
    pub fn old_job(&self) -> Job {
        self.job(&self.old_fragments, self.streaming_job.version.saturating_sub(1))
    }

    /// The new fragments as they are stored and built before the barrier.
    pub fn temporary_job(&self) -> Job {
        let replaces = Some(self.streaming_job.id);
        Job { id: self.tmp_id, replaces, ..self.job(&self.new_fragments, self.streaming_job.version) }
    }

    /// The job as it runs afterwards, with both assignments given to its reader.
    pub fn new_job(&self) -> Job {
        let mut job = self.job(&self.new_fragments, self.streaming_job.version);
        if let Some(source) = job.source_mut() {
            source.split = self.init_split_assignment.clone();
            source.snapshot = self.cdc_table_snapshot_split_assignment.clone();
        }
        job
    }

    /// Completes both assignments from the sealed regions. The one that is furthest behind sets the boundary, and
    /// the others skip what they already hold.
    pub fn hand_over(&mut self, sealed: &[InputState]) {
        let Some(lowest) = sealed.iter().min_by_key(|input| input.position) else { return };
        if let Some(split) = &mut self.init_split_assignment {
            split.boundary = split.boundary.max(lowest.position);
        }
        let progress = serde_json::from_str::<ReaderProgress>(&lowest.progress).ok();
        if let Some(progress) =
            progress.filter(|progress| Some(progress.reader) == super::actor_of(&self.old_fragments.fragments))
        {
            self.cdc_table_snapshot_split_assignment = progress.snapshot;
        }
    }

    /// Whether the old job has a reader that no new fragment takes over from, so that its slot must go.
    pub fn ends_feed(&self) -> bool {
        let successors = self.fragment_replacements();
        let mut old = self.old_fragments.fragments.iter();
        old.any(|old| matches!(old.kind, FragmentKind::Source(_)) && !successors.contains_key(&old.id))
    }

    /// Takes in an `earlier` replacement of the same job in the same transaction, so that one barrier serves both.
    pub fn follow(&mut self, earlier: Self) {
        self.old_fragments = earlier.old_fragments;
        self.streaming_job.version = earlier.streaming_job.version;
        self.to_drop_state_table_ids.extend(earlier.to_drop_state_table_ids);
        self.auto_refresh_schema_sinks.extend(earlier.auto_refresh_schema_sinks);
        self.auto_refresh_schema_sinks.sort_unstable();
        self.auto_refresh_schema_sinks.dedup();
    }

    /// Wires another job to the new fragments, as the plan's [`Self::fragment_changes`] say. Returns whether it changed.
    pub fn rewire(&self, changes: &BTreeMap<FragmentId, FragmentChange>, job: &mut Job) -> bool {
        let new_table = &self.streaming_job.table;
        let refreshes = self.auto_refresh_schema_sinks.contains(&job.id);
        let before = job.fragments.clone();
        for fragment in &mut job.fragments {
            match (&mut fragment.kind, changes.get(&fragment.id)) {
                (FragmentKind::Merge(merge), Some(FragmentChange::Repointed(to))) => {
                    (merge.upstream, merge.table) = (*to, new_table.clone());
                }
                (
                    FragmentKind::Sink(SinkFragment::Table { downstream, table, .. }),
                    Some(FragmentChange::Repointed(to)),
                ) => {
                    (*downstream, *table) = (*to, new_table.clone());
                }
                (FragmentKind::Sink(SinkFragment::Jsonl { schema, .. } | SinkFragment::Postgres { schema, .. }), _)
                    if refreshes =>
                {
                    schema.refresh_through = Some(new_table.region_version);
                }
                _ => {}
            }
        }
        job.fragments != before
    }

    fn job(&self, JobFragments { node, fragments }: &JobFragments, version: u64) -> Job {
        let StreamingJob { id, name, .. } = &self.streaming_job;
        Job { id: *id, name: name.clone(), version, node: *node, fragments: fragments.clone(), replaces: None }
    }
}
