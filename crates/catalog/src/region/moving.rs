//! Moving regions between nodes: the leader's calls, and what each does to a region's state.
//!
//! The source goes from `Leaving` to `Sealed` and is dropped. The target goes from `Incoming` to `Complete`, and is
//! activated only once the route names it. So at most one of them ever takes writes.
//!
//! A repartition is a move with many sources and many targets, and its sources are `Closed` in place of `Sealed`.

use std::fmt;
use std::sync::Arc;

use metasrv_types::{NodeId, PartitionRule, RegionId};
use serde::{Deserialize, Serialize};

use super::entry::Step;
use super::{Fence, RegionAction, RegionCall, RegionEffect, RegionSchema, RegionState, RegionTarget};

/// Every action is idempotent, and is fenced on each region.
#[derive(Clone, Debug, PartialEq)]
pub struct MoveCall {
    pub cluster_id: String,
    pub node: NodeId,
    pub fence: Fence,
    /// The lowest fence that the sender still waits on.
    pub floor: Fence,
    /// The procedure that planned the move.
    pub move_id: String,
    /// The regions that move together, in the same order in every call. A host comes before its logical regions.
    pub regions: Vec<RegionId>,
    pub action: MoveAction,
}

/// Only a `Copy` takes back an earlier `Finish`. So after a `Capture`, one must succeed before the next `Seal`.
#[derive(Clone, Debug, PartialEq)]
pub enum MoveAction {
    /// Asks whether the node can move regions, and changes nothing.
    Check,
    /// Lets the target copy from the source, which goes on taking writes. It takes back this move's `Seal`.
    Capture,
    /// Makes the regions on the target if need be, and copies for a moment. Repeat it until it has caught up.
    Copy(MoveSource),
    /// Like `Copy`, for new regions that each take a share of the rows of several sources.
    Gather(Gathering),
    /// Makes the source refuse clients and actors.
    Seal,
    /// Like `Seal`, but sinks may still read what is left in the outbox.
    Close,
    /// Copies the rest from a sealed source. If that has not caught up, the copy was lost: go back to `Capture`.
    Finish,
    /// Lets the target serve.
    Activate,
    /// Takes back `Capture` and `Seal`.
    Release,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MoveSource {
    pub node: NodeId,
    pub address: String,
    /// One for each region of the call.
    pub schemas: Vec<Arc<RegionSchema>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gathering {
    pub sources: Vec<GatherSource>,
    /// Of the new regions. The sources have the same columns.
    pub schema: Arc<RegionSchema>,
    pub partition: PartitionRule,
    /// The region of each partition.
    pub regions: Vec<RegionId>,
    /// Those of them that are not new, and so can take no row.
    pub kept: Vec<RegionId>,
}

/// The sources on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct GatherSource {
    pub node: NodeId,
    pub address: String,
    pub regions: Vec<RegionId>,
}

/// The answer to `Copy` and `Finish`. The counts start again if the copy does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveProgress {
    pub rows_copied: u64,
    /// The writes since the copy began that the target has yet to take.
    pub lag_bytes: u64,
    pub caught_up: bool,
    /// About how many rows a `Gather` will copy.
    #[serde(skip)]
    pub rows_expected: u64,
}

/// What a [`MoveAction`] does to one region's entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveStep {
    Capture,
    Receive(Arc<RegionSchema>),
    Seal,
    Close,
    /// Marks a copy as holding everything that its sealed source holds.
    Complete,
    Activate,
    Release,
}

/// A region's part in a move.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionMove {
    pub id: String,
    pub phase: MovePhase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MovePhase {
    Leaving,
    Sealed,
    Closed,
    Incoming,
    Complete,
}

impl fmt::Display for RegionMove {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let phase = match self.phase {
            MovePhase::Leaving => "being copied to another node",
            MovePhase::Sealed => "sealed while it moves to another node",
            MovePhase::Closed => "closed while its table is repartitioned",
            MovePhase::Incoming => "an unfinished copy from another node",
            MovePhase::Complete => "a copy from another node that is not active yet",
        };
        write!(f, "{phase}, for procedure {}", self.id)
    }
}

impl MoveCall {
    /// What the call does to the regions' entries, to be admitted and run in order like any other calls.
    pub fn region_calls(&self) -> Vec<RegionCall> {
        let call = |step, regions| RegionCall {
            cluster_id: self.cluster_id.clone(),
            node: self.node,
            fence: self.fence,
            floor: self.floor,
            change_id: self.move_id.clone(),
            action: RegionAction::Move(step),
            regions,
            in_slices: false,
        };
        let step = match &self.action {
            MoveAction::Check => return Vec::new(),
            MoveAction::Copy(source) => {
                let receive = |(region, schema): (&RegionId, &Arc<RegionSchema>)| {
                    let host = self.regions.first().copied().filter(|_| schema.logical);
                    call(MoveStep::Receive(schema.clone()), vec![RegionTarget { host, ..(*region).into() }])
                };
                return self.regions.iter().zip(&source.schemas).map(receive).collect();
            }
            MoveAction::Capture => MoveStep::Capture,
            MoveAction::Gather(gathering) => MoveStep::Receive(gathering.schema.clone()),
            MoveAction::Seal => MoveStep::Seal,
            MoveAction::Close => MoveStep::Close,
            MoveAction::Finish => MoveStep::Complete,
            MoveAction::Activate => MoveStep::Activate,
            MoveAction::Release => MoveStep::Release,
        };
        vec![call(step, self.regions.iter().copied().map(Into::into).collect())]
    }
}

impl RegionState {
    /// Says why the region takes nothing from clients and actors just now.
    pub fn check_serves(&self) -> Result<(), String> {
        match &self.moving {
            Some(moving) if moving.phase != MovePhase::Leaving => Err(format!("it is {moving}")),
            _ => Ok(()),
        }
    }

    /// Where the region stands in move `id`, if it is part of it.
    pub fn phase_in(&self, id: &str) -> Option<MovePhase> {
        self.moving.as_ref().filter(|moving| moving.id == id).map(|moving| moving.phase)
    }

    /// The state without its move, for a call whose higher fence shows that the move has lost the table's lock. It
    /// fails once the move has gone so far that only its procedure knows whether the source or the copy owns the rows.
    pub(super) fn settled(&self) -> Result<Self, String> {
        match &self.moving {
            Some(moving) if moving.phase != MovePhase::Leaving => Err(format!("is {moving}")),
            _ => Ok(Self { moving: None, ..self.clone() }),
        }
    }
}

impl MoveStep {
    pub(super) fn take(&self, id: &str, state: Option<&RegionState>) -> Step {
        use MovePhase::*;
        let in_phase = |state: &RegionState, phase: Option<MovePhase>| {
            Some(RegionState { moving: phase.map(|phase| RegionMove { id: id.to_owned(), phase }), ..state.clone() })
        };
        let state = match (self, state) {
            (_, Some(state)) => state,
            (Self::Release, None) => return Ok((None, RegionEffect::None)),
            (Self::Receive(schema), None) => {
                let incoming = in_phase(&RegionState::new(schema.clone()), Some(Incoming));
                return Ok((incoming, RegionEffect::Create(schema.clone())));
            }
            (_, None) => return Err("does not exist".to_owned()),
        };
        let phase = match (self, state.phase_in(id)) {
            (Self::Capture, Some(Leaving | Sealed | Closed)) => Some(Leaving),
            (Self::Capture, _) => match state.settled()?.prepared {
                Some(prepared) => return Err(format!("has change {} prepared and not finished", prepared.id)),
                None => Some(Leaving),
            },
            (Self::Seal, Some(Leaving | Sealed)) => Some(Sealed),
            (Self::Close, Some(Leaving | Closed)) => Some(Closed),
            (Self::Seal | Self::Close, _) => return Err("has changed since it was copied".to_owned()),
            (Self::Release, Some(Leaving | Sealed | Closed)) => None,
            (Self::Release, _) => return Ok((Some(state.clone()), RegionEffect::None)),
            (Self::Receive(schema), Some(Incoming | Complete)) if *schema == state.schema => Some(Incoming),
            (Self::Receive(_), _) => return Err("is on this node already".to_owned()),
            (Self::Complete, Some(Incoming | Complete)) => Some(Complete),
            (Self::Activate, Some(Complete)) => None,
            (Self::Activate, None) if state.moving.is_none() => None,
            (Self::Complete | Self::Activate, _) => return Err("is not a finished copy of this move".to_owned()),
        };
        Ok((in_phase(state, phase), RegionEffect::None))
    }
}

#[cfg(test)]
mod tests {
    use super::MovePhase::*;
    use super::*;
    use crate::region::{Admission, RegionEntry, RegionErrorKind};
    use metasrv_types::TableId;

    struct Node(Option<RegionEntry>);

    impl Node {
        fn run(&mut self, sequence: u64, id: &str, action: RegionAction) -> Result<Option<MovePhase>, RegionErrorKind> {
            let (node, fence) = (NodeId(1), Fence { term: 1, sequence });
            let (floor, change_id) = (Fence::default(), id.to_owned());
            let call = RegionCall {
                cluster_id: "c".into(),
                node,
                fence,
                floor,
                change_id,
                action,
                regions: vec![],
                in_slices: false,
            };
            let step = Admission::new("c", node).transition(&call, RegionId(7), self.0.as_ref());
            let entry = self.0.insert(step.map_err(|error| error.kind)?.entry);
            Ok(entry.state.as_ref().and_then(|state| Some(state.moving.as_ref()?.phase)))
        }

        fn step(&mut self, sequence: u64, id: &str, step: MoveStep) -> Result<Option<MovePhase>, RegionErrorKind> {
            self.run(sequence, id, RegionAction::Move(step))
        }
    }

    fn schema() -> Arc<RegionSchema> {
        Arc::new(RegionSchema::new(TableId(1), 1, Vec::new()))
    }

    #[test]
    fn only_its_own_move_unseals_a_source() {
        let mut source = Node(None);
        source.run(1, "create", RegionAction::Create(schema())).unwrap();
        assert_eq!(source.step(2, "a", MoveStep::Seal), Err(RegionErrorKind::Failed));
        assert_eq!(source.step(3, "a", MoveStep::Capture), Ok(Some(Leaving)));
        assert_eq!(source.step(4, "a", MoveStep::Seal), Ok(Some(Sealed)));
        assert_eq!(source.step(3, "a", MoveStep::Capture), Err(RegionErrorKind::StaleFence));
        assert_eq!(source.step(5, "b", MoveStep::Capture), Err(RegionErrorKind::Failed));
        assert_eq!(source.step(6, "b", MoveStep::Release), Ok(Some(Sealed)));
        assert_eq!(source.run(7, "b", RegionAction::Mend(schema())), Err(RegionErrorKind::Failed));
        assert_eq!(source.step(8, "a", MoveStep::Release), Ok(None));
        assert_eq!(source.step(4, "a", MoveStep::Seal), Err(RegionErrorKind::StaleFence));
    }

    #[test]
    fn another_change_ends_a_move_that_has_not_sealed() {
        let mut source = Node(None);
        source.run(1, "create", RegionAction::Create(schema())).unwrap();
        source.step(2, "a", MoveStep::Capture).unwrap();
        assert_eq!(source.run(3, "b", RegionAction::Mend(schema())), Ok(None));
        assert_eq!(source.step(4, "a", MoveStep::Seal), Err(RegionErrorKind::Failed));
    }

    #[test]
    fn a_target_serves_only_once_it_is_complete_and_activated() {
        let mut target = Node(None);
        assert_eq!(target.step(1, "a", MoveStep::Receive(schema())), Ok(Some(Incoming)));
        assert_eq!(target.step(2, "a", MoveStep::Activate), Err(RegionErrorKind::Failed));
        assert_eq!(target.step(3, "a", MoveStep::Complete), Ok(Some(Complete)));
        assert_eq!(target.step(4, "a", MoveStep::Receive(schema())), Ok(Some(Incoming)));
        assert_eq!(target.step(3, "a", MoveStep::Complete), Err(RegionErrorKind::StaleFence));
        target.step(5, "a", MoveStep::Complete).unwrap();
        assert_eq!(target.step(6, "b", MoveStep::Activate), Err(RegionErrorKind::Failed));
        assert_eq!(target.step(7, "a", MoveStep::Activate), Ok(None));
        assert_eq!(target.step(8, "a", MoveStep::Activate), Ok(None));
        assert_eq!(target.step(9, "a", MoveStep::Receive(schema())), Err(RegionErrorKind::Failed));
    }
}
