//! Stream jobs: what feeds a table from a source, and what carries its changes on to a sink.
//!
//! A job is a chain of fragments, which one actor runs on one datanode. It is self-contained, so it is also all that
//! the actor is told. Jobs join into a graph where a merge or a sink names a table's materialize fragment.

mod call;
mod event;
mod external;
mod position;
mod replace;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use call::{
    ActorState, ActorStatus, InputState, JobError, SnapshotStatus, SourceColumn, SourceDescription, SourceQuery,
    SourceTable, StreamAction, StreamCall,
};
pub use event::{ChangeEvent, EventColumn, EventRow, EventTable, EventType, ReplicaIdentity};
pub use external::{check_secret_name, check_url};
pub use position::{Epoch, Lsn, Position, ReaderProgress, SnapshotAssignment, SnapshotSplit, SplitAssignment};
pub use replace::{FragmentChange, JobFragments, JobWork, ReplaceStreamJobPlan, Repoint, StreamingJob};

use crate::Table;
use crate::object::is_default;
use metasrv_types::{ColumnId, Expr, FragmentId, JobId, NodeId, QualifiedName, SourceId, StateTableId};

/// How a datanode reaches a PostgreSQL server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Connection {
    /// Never holds a password.
    pub url: String,
    /// The name of a file in the datanode's secrets folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub password_secret: Option<String>,
}

/// A table in another PostgreSQL server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ExternalName {
    pub schema: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub id: SourceId,
    pub name: QualifiedName,
    pub connection: Connection,
}

/// A table's job bears the table's name and is `[Source, Materialize]`, or `[Materialize]` alone, with no actor, for a
/// plain table that sinks read or write. A sink's job is `[Merge, Project, Sink]`, its `Project` only if it has a query.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub name: QualifiedName,
    /// Starts at 1, and rises whenever the actor must be started afresh from this definition.
    pub version: u64,
    /// Where the actor runs.
    pub node: NodeId,
    /// In the order in which changes flow.
    pub fragments: Vec<Fragment>,
    /// Set on the temporary job that holds a replacement's fragments. No name or list shows such a job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<JobId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fragment {
    pub id: FragmentId,
    pub kind: FragmentKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FragmentKind {
    Source(SourceFragment),
    Materialize(MaterializeFragment),
    Merge(MergeFragment),
    Project(ProjectFragment),
    Sink(SinkFragment),
}

/// Reads one table of a source. Its columns are matched to the materialized table's by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceFragment {
    pub source: SourceId,
    pub connection: Connection,
    pub table: ExternalName,
    /// The table joins two others, and is snapshotted as graph edges.
    #[serde(default, skip_serializing_if = "is_default")]
    pub relation: bool,
    /// The slot, and where to start in it. A replacement has none until its barrier.
    pub split: Option<SplitAssignment>,
    /// How many snapshots have been asked for: the first, each backfill, and each ad-hoc one.
    pub snapshot_requests: u64,
    /// The number of the last request that an operator made. Only for such a request is a lost log given up.
    #[serde(default, skip_serializing_if = "is_default")]
    pub operator_request: u64,
    /// Where snapshots stood when this fragment took over.
    pub snapshot: SnapshotAssignment,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaterializeFragment {
    pub table: Arc<Table>,
    /// Holds the reader's position. `None` for a plain table.
    pub input: Option<StateTableId>,
}

/// Reads the outboxes of a table's regions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MergeFragment {
    pub upstream: FragmentId,
    /// The merge stops at a barrier to a later schema version than this one's, until its job is repointed.
    pub table: Arc<Table>,
    pub cursor: StateTableId,
    /// How often an operator has had the sink start over, each time with a new cursor.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshots: u64,
}

/// Its expressions name the columns of the merge's table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProjectFragment {
    pub filter: Option<Expr>,
    /// One for each of the sink's `columns`.
    pub outputs: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SinkFragment {
    /// `path` lies inside the node's sink folder, so the job never moves.
    Jsonl {
        path: String,
        schema: SinkSchema,
    },
    Postgres {
        connection: Connection,
        table: ExternalName,
        schema: SinkSchema,
    },
    Table {
        downstream: FragmentId,
        table: Arc<Table>,
        /// The columns that the projection fills. The others take their defaults.
        columns: Vec<ColumnId>,
        /// Holds the sink's position on each region of `table`.
        input: StateTableId,
    },
}

/// Which of the upstream table's columns an outside sink writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SinkSchema {
    /// As the sink was created.
    pub columns: Vec<ColumnId>,
    /// Set with `auto_refresh_schema`: at each barrier up to this schema version, the sink takes on the barrier's
    /// columns and alters its target.
    pub refresh_through: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateTableKind {
    /// Where a writer stands in what it feeds to the region.
    Input,
    /// The input of a source's reader. A region that has one refuses rows from clients.
    Feed,
    /// Where a reader stands in the region's outbox. A region writes an outbox while it has one of these.
    Cursor,
}

/// A state table, and the table on whose regions it lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateTable<'a> {
    pub id: StateTableId,
    pub kind: StateTableKind,
    pub table: &'a Arc<Table>,
}

impl Fragment {
    pub fn state_table(&self) -> Option<StateTable<'_>> {
        let (id, kind, table) = match &self.kind {
            FragmentKind::Materialize(MaterializeFragment { table, input }) => ((*input)?, StateTableKind::Feed, table),
            FragmentKind::Merge(MergeFragment { table, cursor, .. }) => (*cursor, StateTableKind::Cursor, table),
            FragmentKind::Sink(SinkFragment::Table { table, input, .. }) => (*input, StateTableKind::Input, table),
            FragmentKind::Source(_) | FragmentKind::Project(_) | FragmentKind::Sink(_) => return None,
        };
        Some(StateTable { id, kind, table })
    }
}

impl FragmentKind {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Source(_) => "source",
            Self::Materialize(_) => "materialize",
            Self::Merge(_) => "merge",
            Self::Project(_) => "project",
            Self::Sink(_) => "sink",
        }
    }
}

macro_rules! fragment_of_kind {
    ($name:ident, $variant:ident, $fragment:ty) => {
        pub fn $name(&self) -> Option<&$fragment> {
            self.fragments.iter().find_map(|fragment| match &fragment.kind {
                FragmentKind::$variant(found) => Some(found),
                _ => None,
            })
        }
    };
}

impl Job {
    fragment_of_kind!(source, Source, SourceFragment);
    fragment_of_kind!(materialize, Materialize, MaterializeFragment);
    fragment_of_kind!(merge, Merge, MergeFragment);
    fragment_of_kind!(project, Project, ProjectFragment);
    fragment_of_kind!(sink, Sink, SinkFragment);

    pub fn source_mut(&mut self) -> Option<&mut SourceFragment> {
        self.fragments.iter_mut().find_map(|fragment| match &mut fragment.kind {
            FragmentKind::Source(source) => Some(source),
            _ => None,
        })
    }

    /// An actor is known by its first fragment. A plain table's job has none.
    pub fn actor(&self) -> Option<FragmentId> {
        actor_of(&self.fragments)
    }

    /// Whether the actor may run on another node.
    pub fn is_movable(&self) -> bool {
        !matches!(self.sink(), Some(SinkFragment::Jsonl { .. }))
    }

    /// The table that a sink's job writes into.
    pub fn target_table(&self) -> Option<&Arc<Table>> {
        if let SinkFragment::Table { table, .. } = self.sink()? { Some(table) } else { None }
    }

    /// The table whose rows the job writes, from a source or as a sink.
    pub fn written_table(&self) -> Option<&Arc<Table>> {
        self.state_tables().find(|state| state.kind != StateTableKind::Cursor).map(|state| state.table)
    }

    pub fn state_tables(&self) -> impl Iterator<Item = StateTable<'_>> {
        self.fragments.iter().filter_map(Fragment::state_table)
    }
}

fn actor_of(fragments: &[Fragment]) -> Option<FragmentId> {
    fragments.first().filter(|first| !matches!(first.kind, FragmentKind::Materialize(_))).map(|first| first.id)
}
