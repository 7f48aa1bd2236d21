//! What a leader and a datanode agree on: region schemas, the calls that change them, and the rules that every
//! datanode applies to those calls. Nothing here does I/O, so real engines and simulated ones share it.

mod admission;
mod call;
mod change;
mod entry;
mod mark;
mod moving;
mod references;
mod schema;
#[cfg(test)]
mod tests;

pub use admission::Admission;
pub use call::{
    EngineKind, Fence, RegionAction, RegionCall, RegionDone, RegionError, RegionErrorKind, RegionOutcome, RegionReport,
    RegionTarget,
};
pub use change::{ColumnSource, FlatChange, OnConflict, RegionChange, RegionStep, SerialFill};
pub use entry::{PreparedChange, RegionEffect, RegionEntry, RegionState, Transition};
pub use mark::{History, Mark, NodeMarks, StoreMark};
pub use moving::{
    GatherSource, Gathering, MoveAction, MoveCall, MovePhase, MoveProgress, MoveSource, MoveStep, RegionMove,
};
pub use references::{Reference, ReferenceCheck, RowRules, StagedReferences, enforces_foreign_keys};
pub use schema::{
    RegionCheck, RegionColumn, RegionIndex, RegionIndexKey, RegionIndexTarget, RegionKey, RegionSchema, WalOptions,
};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
