//! The calls that a leader makes to a datanode, and their answers.

use std::fmt;
use std::sync::Arc;

use metasrv_types::{ColumnId, Expr, NodeId, RegionId, SequenceId, StateTableId, Value};
use serde::{Deserialize, Serialize};
use snafu::Snafu;

use super::{MoveStep, RegionMove, RegionSchema, is_default};

/// Orders calls across leaders. The sender draws a higher one for every attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fence {
    pub term: u64,
    pub sequence: u64,
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.term, self.sequence)
    }
}

/// The storage behind a datanode, which decides the constraints that it enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineKind {
    Sqlite,
    Postgres,
    Other,
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgres",
            Self::Other => "other",
        })
    }
}

/// One step in a region's life. It changes either the schema or, by `truncate` and `insert`, the rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionChange {
    pub from_version: u64,
    pub target: RegionSchema,
    /// An added column without a source is null. A retyped one is its old value, assigned to the new type. An enum
    /// that keeps its id needs none: its labels were renamed in place if there are as many as before, else added to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<ColumnSource>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub serial_fills: Vec<SerialFill>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub truncate: bool,
    /// Whole rows, for every region that the call names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub insert: Vec<Vec<Value>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_conflict: OnConflict,
}

impl RegionChange {
    /// A change to `target` that computes no values.
    pub fn new(from_version: u64, target: RegionSchema) -> Self {
        Self {
            from_version,
            target,
            sources: Vec::new(),
            serial_fills: Vec::new(),
            truncate: false,
            insert: Vec::new(),
            on_conflict: OnConflict::Refuse,
        }
    }
}

/// The value of an added or retyped column in the rows that are already there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnSource {
    pub column: ColumnId,
    /// Over the old columns, with `now()` folded to a literal. Its result is assigned to the column's type.
    pub expr: Expr,
}

/// An added column that numbers the rows that are already there, from [`RegionTarget::first_values`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SerialFill {
    pub column: ColumnId,
    pub sequence: SequenceId,
    pub increment: i64,
}

/// What an insert does with a row whose key is taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    #[default]
    Refuse,
    /// Skips the row if it conflicts on the key of these columns; with no columns, on any key.
    DoNothing(Vec<ColumnId>),
}

/// Every action is idempotent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegionAction {
    Create(Arc<RegionSchema>),
    Drop,
    /// Checks the rows against the change, and from then on refuses writes that would make `Apply` fail.
    Prepare(Arc<RegionChange>),
    Apply(Arc<RegionChange>),
    /// Takes back the `Prepare` of the call's `change_id`.
    Undo,
    /// Brings the engine's real schema back to this one, which must have the region's version, if that loses no
    /// data. A missing region is created empty. A prepared change stays prepared.
    Mend(Arc<RegionSchema>),
    /// A node makes these for itself, from a [`MoveCall`](super::MoveCall).
    Move(MoveStep),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionCall {
    pub cluster_id: String,
    pub node: NodeId,
    pub fence: Fence,
    /// The lowest fence that the sender still waits on.
    pub floor: Fence,
    /// The procedure that planned the change.
    pub change_id: String,
    pub action: RegionAction,
    pub regions: Vec<RegionTarget>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionTarget {
    pub region: RegionId,
    /// For `Apply`: the first value of each serial fill.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_values: Vec<i64>,
    /// For `Create` and `Mend` of a logical table: the physical region, on the same node, that this one lives in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<RegionId>,
}

impl From<RegionId> for RegionTarget {
    fn from(region: RegionId) -> Self {
        Self { region, first_values: Vec::new(), host: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionOutcome {
    pub region: RegionId,
    pub result: Result<RegionDone, RegionError>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionDone {
    /// After a `Prepare` with a serial fill: the rows to number. The region takes no writes until `Apply` or `Undo`.
    pub rows: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Snafu)]
#[snafu(display("{message}"))]
pub struct RegionError {
    pub kind: RegionErrorKind,
    pub message: String,
}

impl RegionError {
    pub fn new(kind: RegionErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegionErrorKind {
    /// The outcome is unknown. Retry.
    Unavailable,
    /// Someone holds a lock, and the message says who. Retry.
    Busy,
    /// Another node answers at this address. Look the address up and retry.
    WrongNode,
    /// The node has heard from a later leader. End the term and undo nothing.
    StaleTerm,
    /// A later call has overtaken this one.
    StaleFence,
    /// The user's rows or definitions do not fit. Nothing changed.
    BadData,
    /// The region cannot do it, and retrying will not help.
    Failed,
}

/// What a datanode really holds for a region.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionReport {
    pub region: RegionId,
    /// The schema in the manifest; `None` for engine data without a manifest entry.
    pub schema: Option<RegionSchema>,
    /// The id of a change that is prepared and neither applied nor undone.
    pub prepared: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<RegionMove>,
    /// That change, if it leads to another schema version.
    pub prepared_change: Option<Arc<RegionChange>>,
    /// Those that jobs have on it.
    pub state_tables: Vec<StateTableId>,
    /// The logical regions whose rows a drop of this one would delete.
    pub hosted: Vec<RegionId>,
    /// How the engine's real schema differs from `schema`.
    pub drift: Vec<String>,
}
