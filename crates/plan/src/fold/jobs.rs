//! A transaction's work on jobs. A job is created, replaced or dropped once, whatever its statements did in between.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::{FragmentKind, Job, JobWork, ReplaceStreamJobPlan, SinkFragment};
use metasrv_catalog::{Catalog, Change, Edit, Object};
use metasrv_types::JobId;

use super::size::stored_bytes;
use crate::error::{Result, refuse};

#[derive(Default)]
pub(super) struct Jobs {
    replacements: BTreeMap<JobId, Box<ReplaceStreamJobPlan>>,
    /// The stored sinks that are dropped.
    dropped: Vec<Arc<Job>>,
    lines: BTreeMap<JobId, u32>,
    pub bytes: usize,
}

impl Jobs {
    pub fn add(&mut self, works: &[JobWork], line: u32, base: &Catalog) -> Result {
        for work in works {
            self.bytes += stored_bytes(work);
            match work {
                JobWork::Create(job) => {
                    // The new sink is set up before the commit, while the old one still writes.
                    if let Some(old) = self.dropped.iter().find(|old| has_same_output(old, job)) {
                        let (new, old) = (&job.name, &old.name);
                        refuse!(
                            InUse,
                            "sink {new} has the output of sink {old}, which is dropped only at the commit. Put a COMMIT between the two"
                        );
                    }
                    self.lines.insert(job.id, line);
                }
                JobWork::Drop(job) => {
                    self.replacements.remove(&job.id);
                    self.dropped.extend(base.job_by_id(job.id).filter(|job| job.sink().is_some()).cloned());
                }
                JobWork::Replace(plan) if base.table_by_id(plan.streaming_job.table.id).is_some() => {
                    let (id, mut plan) = (plan.streaming_job.id, plan.clone());
                    if let Some(earlier) = self.replacements.remove(&id) {
                        plan.follow(*earlier);
                    }
                    self.replacements.insert(id, plan);
                    self.lines.insert(id, line);
                }
                JobWork::Replace(_) => {}
            }
        }
        Ok(())
    }

    /// Gives a change that has its edits its work on jobs.
    pub fn finish(self, base: &Catalog, change: &mut Change) {
        for edit in &mut change.edits {
            match edit {
                Edit::Put(Object::Job(job)) if job.actor().is_some() && base.job_by_id(job.id).is_none() => {
                    start_afresh(Arc::make_mut(job));
                    change.jobs.push(JobWork::Create(job.clone()));
                }
                Edit::Remove(Object::Job(job)) => change.jobs.push(JobWork::Drop(job.clone())),
                _ => {}
            }
        }
        // What follows from the replacements is stored once, in their plans.
        let replacements =
            Change { jobs: self.replacements.into_values().map(JobWork::Replace).collect(), ..Change::default() };
        let derived: BTreeMap<_, _> =
            replacements.all_edits(base).into_iter().map(|it| (it.object().id(), it)).collect();
        change.edits.retain(|edit| derived.get(&edit.object().id()) != Some(edit));
        change.jobs.extend(replacements.jobs);
        change.job_lines = self.lines.into_iter().filter(|(_, line)| *line > 0).collect();
    }
}

/// A new job never sees its table as it was before the transaction's later statements, so it has nothing to catch up on.
fn start_afresh(job: &mut Job) {
    let upstream = job.merge().map(|merge| merge.table.clone());
    job.version = 1;
    for fragment in &mut job.fragments {
        match (&mut fragment.kind, &upstream) {
            (FragmentKind::Source(reader), _) => reader.snapshot_requests = 1,
            (
                FragmentKind::Sink(SinkFragment::Jsonl { schema, .. } | SinkFragment::Postgres { schema, .. }),
                Some(table),
            ) if schema.refresh_through.is_some() => {
                schema.columns = table.columns.iter().map(|column| column.id).collect();
                schema.refresh_through = Some(table.region_version);
            }
            _ => {}
        }
    }
}

fn has_same_output(left: &Job, right: &Job) -> bool {
    use SinkFragment::{Jsonl, Postgres};
    match (left.sink(), right.sink()) {
        (Some(Jsonl { path, .. }), Some(Jsonl { path: other, .. })) => {
            Catalog::file_identity(path) == Catalog::file_identity(other)
        }
        (Some(Postgres { connection, table, .. }), Some(Postgres { connection: other, table: same, .. })) => {
            connection.url == other.url && table == same
        }
        _ => false,
    }
}
