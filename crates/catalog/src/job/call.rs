//! The calls that a leader makes to a datanode about jobs, and their answers. Every action is idempotent.

use std::sync::Arc;

use metasrv_types::{FragmentId, JobId, NodeId, RegionId, StateTableId, TypeName};
use serde::{Deserialize, Serialize};

use super::{Connection, ExternalName, Job, Position, StateTableKind};
use crate::object::is_default;
use crate::region::Fence;

#[derive(Clone, Debug, PartialEq)]
pub struct StreamCall {
    pub cluster_id: String,
    pub node: NodeId,
    pub fence: Fence,
    /// The lowest fence that the sender still waits on.
    pub floor: Fence,
    pub action: StreamAction,
}

/// The first three are fenced on each region, like region calls. The rest are fenced on the job, whose id no region
/// has: durably where they reach outside the node, and in memory for actors, which do not outlive the process.
#[derive(Clone, Debug, PartialEq)]
pub enum StreamAction {
    /// Creates a state table on each region that lacks it.
    Attach { state: StateTableId, kind: StateTableKind, regions: Vec<RegionId> },
    /// Makes each region refuse the input's writers that started under a lower fence. Answers where each stands.
    Seal { state: StateTableId, regions: Vec<RegionId> },
    /// Removes a state table. An actor that needs it then ends by itself. A missing region counts as done.
    Detach { state: StateTableId, regions: Vec<RegionId> },
    /// Makes what the job needs outside the cluster: a reader's publication and slot, or a sink's file or table.
    Provision(Arc<Job>),
    /// Removes a reader's slot and publication. With `undo`, also what `Provision` made for a sink; without, the
    /// sink's output stays and only its cursor goes.
    Release { job: Arc<Job>, undo: bool },
    /// Makes the job's actor, idle, and checks that it can run here.
    Build(Arc<Job>),
    /// Runs the job's actor with the call's fence as its epoch, in place of any with the same id. It need not have
    /// been built, and the call does not wait for other nodes.
    Start(Arc<Job>),
    /// Ends and forgets an actor. A reader first gets a moment to bring every region to one commit boundary.
    Stop { job: JobId, actor: FragmentId },
}

/// Where an input stands on one region.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InputState {
    pub region: RegionId,
    pub position: Position,
    /// What the writer stored with the position. Empty if it has written nothing.
    pub progress: String,
    /// The position of the writer's last truncate.
    #[serde(default, skip_serializing_if = "is_default")]
    pub truncated: Option<Position>,
    /// A TRUNCATE statement has removed every row that the writer wrote.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_emptied: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActorState {
    Idle,
    Snapshotting,
    Running,
    /// It has an error, and tries again from time to time.
    Stopped,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ActorStatus {
    pub job: JobId,
    pub actor: FragmentId,
    /// Of the job as the actor was given it.
    pub version: u64,
    pub state: ActorState,
    /// A reader's distance from the end of the source's log, or the outbox that a sink has yet to read.
    pub lag_bytes: u64,
    /// The log that the slot keeps the source from removing.
    pub retained_wal_bytes: u64,
    /// The actor cannot measure those two just now, so they say nothing.
    pub is_stale: bool,
    pub snapshot: Option<SnapshotStatus>,
    /// The last one. An actor that only waits, as for a full outbox, reports that here and keeps its state.
    pub error: Option<JobError>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotStatus {
    pub splits_done: u64,
    pub splits_total: u64,
    pub rows_copied: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobError {
    pub cause: String,
    /// What to do about it.
    pub fix: String,
}

/// What a plan needs to know of a source, which only datanodes connect to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceQuery {
    pub connection: Connection,
    pub table: Option<ExternalName>,
    /// A slot that must be there, or at least its publication, as when a source moves to another address.
    pub slot: Option<String>,
}

/// A source that can feed a job. One that cannot is an error that says how to mend it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceDescription {
    pub table: Option<SourceTable>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceTable {
    pub columns: Vec<SourceColumn>,
    pub primary_key: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceColumn {
    pub name: String,
    /// A built-in type. A domain is given as its base type, and any other as text.
    pub data_type: TypeName,
    pub not_null: bool,
}
