//! The calls that a leader makes to a datanode, and their answers.

use std::fmt;
use std::sync::Arc;

use metasrv_types::{NodeId, RegionId, StateTableId};
use serde::{Deserialize, Serialize};
use snafu::Snafu;

use super::{MoveStep, RegionChange, RegionMove, RegionSchema, is_default};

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

/// Every action is idempotent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegionAction {
    Create(Arc<RegionSchema>),
    Drop,
    /// Stages the change: builds the region's next version beside the live one, and from then on refuses writes that
    /// the change would refuse. With serial fills and no first values, it only holds writes off and counts the rows.
    Prepare(Arc<RegionChange>),
    /// Swaps the next version in, after staging whatever is missing.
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
    /// Lets a `Prepare` answer after about a second, even if unfinished. See [`RegionDone::rows_left`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_slices: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionTarget {
    pub region: RegionId,
    /// For `Prepare` and `Apply`: the first value of each of the change's [fills](RegionChange::serial_fills).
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
    /// After a `Prepare`: about how many rows staging must visit in all. If it only holds writes off, exactly how many
    /// the region has.
    pub rows: u64,
    /// Present while a `Prepare` in slices is unfinished. The leader then repeats the call.
    pub rows_left: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Snafu)]
#[snafu(display("{message}"))]
pub struct RegionError {
    pub kind: RegionErrorKind,
    pub message: String,
    /// The position of the change's step that refused, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<u32>,
}

impl RegionError {
    pub fn new(kind: RegionErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), step: None }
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
    /// Some of the objects that others have built on it in the engine, which a drop would break.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dependents: Vec<String>,
    /// How the engine's real schema differs from `schema`.
    pub drift: Vec<String>,
    /// Whether its data cannot all be read, or is an older copy. `drift` says how.
    #[serde(default, skip_serializing_if = "is_default")]
    pub damaged: bool,
    /// The valid foreign keys that some of its rows break, because their parent has lost rows.
    pub broken_keys: Vec<String>,
}
