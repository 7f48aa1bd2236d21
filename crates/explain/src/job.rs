//! A stream job's state, and its fragments as a graph.

use metasrv_catalog::job::{Fragment, FragmentKind, Job, SinkFragment};
use metasrv_proto::v1::{ActorState, ActorStatus};
use serde::Serialize;

use crate::{count, join};

#[derive(Serialize)]
pub struct FragmentLine {
    pub id: u64,
    pub kind: &'static str,
    /// The fragments whose changes flow into it.
    pub upstream: Vec<u64>,
    pub job: String,
    pub detail: String,
}

/// `actor` is absent while none answers.
pub fn job_state(actor: Option<&ActorStatus>) -> &'static str {
    match actor.map(ActorStatus::state) {
        Some(ActorState::Snapshotting) => "snapshotting",
        Some(ActorState::Running) => "running",
        _ => "stopped",
    }
}

/// Every fragment of some jobs that are wired to each other.
pub fn fragments(graph: &[Job]) -> Vec<FragmentLine> {
    let mut lines = Vec::new();
    for job in graph {
        let mut previous = None;
        for fragment in &job.fragments {
            let merged = if let FragmentKind::Merge(merge) = &fragment.kind { Some(merge.upstream) } else { None };
            let sinks = graph.iter().flat_map(|job| &job.fragments).filter(|sink| writes_into(sink, fragment));
            let upstream = previous.replace(fragment.id).into_iter().chain(merged).chain(sinks.map(|sink| sink.id));
            lines.push(FragmentLine {
                id: fragment.id.0,
                kind: fragment.kind.name(),
                upstream: upstream.map(|id| id.0).collect(),
                job: job.name.to_string(),
                detail: detail(&fragment.kind),
            });
        }
    }
    lines
}

fn writes_into(sink: &Fragment, fragment: &Fragment) -> bool {
    matches!(sink.kind, FragmentKind::Sink(SinkFragment::Table { downstream, .. }) if downstream == fragment.id)
}

fn detail(kind: &FragmentKind) -> String {
    match kind {
        FragmentKind::Source(source) => match &source.split {
            Some(split) => format!("{}, through slot {}", source.table, split.slot),
            None => source.table.to_string(),
        },
        FragmentKind::Materialize(own) => count(own.table.routes.len(), "region"),
        FragmentKind::Merge(merge) => format!("{} of {}", count(merge.table.routes.len(), "region"), merge.table.name),
        FragmentKind::Project(project) => {
            let filter = project.filter.as_ref().map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
            format!("SELECT {}{filter}", join(&project.outputs))
        }
        FragmentKind::Sink(SinkFragment::Jsonl { path, .. }) => format!("file {path}"),
        FragmentKind::Sink(SinkFragment::Postgres { table, .. }) => format!("PostgreSQL table {table}"),
        FragmentKind::Sink(SinkFragment::Table { table, .. }) => format!("table {}", table.name),
    }
}
