//! Simulated moves of regions, under the real transitions.
//!
//! After each call of a move, a client with any route writes to whichever node takes the region. So a second owner, or
//! a write that the move leaves behind, shows at once.

use std::collections::BTreeMap;

use metasrv_catalog::Route;
use metasrv_catalog::region::{
    Gathering, MoveAction, MoveCall, MovePhase, MoveProgress, MoveSource, RegionError, RegionErrorKind, RegionState,
};
use metasrv_types::{NodeId, RegionId};
use tokio::time::Instant;

use super::datanode::listening;
use super::{Node, State};

/// A node's part in moves.
#[derive(Default)]
pub(crate) struct Moves {
    /// It lacks the calls, as a third party's node may.
    pub(crate) unsupported: bool,
    /// The source of each copy under way, by its move and its first region. It lives in memory.
    pub(super) sources: BTreeMap<(String, Option<RegionId>), NodeId>,
    pub(super) gatherings: BTreeMap<String, Gathering>,
    /// The regions from which each one was gathered. Only the checks read it.
    pub(super) origins: BTreeMap<RegionId, Vec<Route>>,
    /// How many of the client's writes each region holds.
    pub(super) writes: BTreeMap<RegionId, u64>,
}

/// One procedure may copy to a node from several others.
fn copy_of(call: &MoveCall) -> (String, Option<RegionId>) {
    (call.move_id.clone(), call.regions.first().copied())
}

/// What the client knows of one region.
pub(crate) struct Written {
    writes: u64,
    /// The node that took the last, and its instance then.
    on: (NodeId, u32),
    refused_since: Option<Instant>,
}

impl Node {
    pub(super) fn region(&self, region: RegionId) -> Option<&RegionState> {
        self.entries.get(&region)?.state.as_ref()
    }

    pub(crate) fn serves(&self, region: RegionId) -> bool {
        self.region(region).is_some_and(|state| state.check_serves().is_ok())
    }

    fn has_all_in(&self, phase: MovePhase, call: &MoveCall) -> bool {
        call.regions.iter().all(|id| self.region(*id).and_then(|it| it.phase_in(&call.move_id)) == Some(phase))
    }
}

impl State {
    pub(super) fn deliver_move(&mut self, address: &str, call: &MoveCall) -> Result<MoveProgress, RegionError> {
        let node = listening(&mut self.nodes, address)?;
        node.admission()?.check_identity(&call.cluster_id, call.node)?;
        if node.moves.unsupported {
            return Err(RegionError::new(RegionErrorKind::Failed, "the datanode cannot move regions"));
        }
        let answer = match &call.action {
            MoveAction::Copy(source) => self.copy(address, call, source),
            MoveAction::Gather(gathering) => self.gather(address, call, gathering),
            MoveAction::Finish if node.moves.gatherings.contains_key(&call.move_id) => {
                self.finish_gathering(address, call)
            }
            MoveAction::Finish => self.finish(address, call),
            _ => self.take_steps(address, call).map(|()| MoveProgress::default()),
        };
        call.regions.iter().for_each(|region| self.write_to_owner(*region));
        self.check_gathered();
        answer
    }

    pub(super) fn take_steps(&mut self, address: &str, call: &MoveCall) -> Result<(), RegionError> {
        for step in call.region_calls() {
            self.deliver(address, &step)?.into_iter().try_for_each(|outcome| outcome.result.map(drop))?;
        }
        Ok(())
    }

    /// A copy of any rows takes two calls.
    fn copy(&mut self, address: &str, call: &MoveCall, from: &MoveSource) -> Result<MoveProgress, RegionError> {
        self.take_steps(address, call)?;
        let source = self.node(from.node);
        if !source.up || source.address != from.address {
            return Err(RegionError::new(RegionErrorKind::Busy, "the source does not answer"));
        }
        if !source.has_all_in(MovePhase::Leaving, call) {
            return Err(RegionError::new(RegionErrorKind::Failed, "the source is not leaving"));
        }
        let has_begun = self.node(call.node).moves.sources.insert(copy_of(call), from.node).is_some();
        let rows_copied = self.transfer(from.node, call);
        Ok(MoveProgress { rows_copied, caught_up: has_begun || rows_copied == 0, ..MoveProgress::default() })
    }

    fn finish(&mut self, address: &str, call: &MoveCall) -> Result<MoveProgress, RegionError> {
        let source = self.node(call.node).moves.sources.get(&copy_of(call)).copied();
        let Some(source) = source.filter(|it| self.node(*it).up && self.node(*it).has_all_in(MovePhase::Sealed, call))
        else {
            return Ok(MoveProgress::default());
        };
        self.take_steps(address, call)?;
        Ok(MoveProgress { rows_copied: self.transfer(source, call), caught_up: true, ..MoveProgress::default() })
    }

    /// Returns the number of rows.
    fn transfer(&mut self, from: NodeId, call: &MoveCall) -> u64 {
        let mut count = 0;
        for region in &call.regions {
            let source = self.node(from);
            let (rows, writes) = (source.rows.get(region).cloned(), source.moves.writes.get(region).copied());
            let states = source.streams.states.iter().filter(|((on, _), _)| on == region);
            let states: Vec<_> = states.map(|(key, held)| (*key, held.clone())).collect();
            count += rows.as_ref().map_or(0, Vec::len) as u64;
            let target = self.node(call.node);
            target.rows.insert(*region, rows.unwrap_or_default());
            target.moves.writes.insert(*region, writes.unwrap_or(0));
            target.streams.states.retain(|(on, _), _| on != region);
            target.streams.states.extend(states);
        }
        count
    }

    fn write_to_owner(&mut self, region: RegionId) {
        let Self { nodes, written, journal, .. } = self;
        let is_kept = |(id, instance)| nodes.iter().any(|it| it.id == id && it.instance == instance && !it.lost);
        let last = written.get_mut(&region).filter(|last| is_kept(last.on));
        let mut owners = nodes.iter_mut().filter(|node| !node.lost && node.serves(region));
        let Some(owner) = owners.next() else {
            last.into_iter().for_each(|last| _ = last.refused_since.get_or_insert_with(Instant::now));
            return;
        };
        if let Some(other) = owners.next() {
            journal.violation(format!("region {region} has two writable owners: nodes {} and {}", owner.id, other.id));
        }
        let writes = owner.moves.writes.entry(region).or_default();
        if let Some(last) = last {
            if last.writes != *writes {
                let (node, acknowledged) = (owner.id, last.writes);
                journal.violation(format!("region {region} has {writes} of its {acknowledged} writes on node {node}"));
            }
            if last.refused_since.is_some_and(|since| !since.elapsed().is_zero()) {
                journal.count("writers waited");
            }
        }
        *writes += 1;
        written.insert(region, Written { writes: *writes, on: (owner.id, owner.instance), refused_since: None });
    }
}
