//! All that a plan needs from outside the catalog, so that planning itself is pure.

use std::collections::BTreeMap;

use metasrv_catalog::job::{SourceDescription, SourceQuery};
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Change, CheckSupport, Route, Sequence, SequencePosition};
use metasrv_types::{NodeId, ObjectId, RegionId, SequenceId};

use super::error::refuse;
use crate::PlanError;

pub trait Environment {
    /// An id that no object or region has ever had.
    fn next_id(&mut self) -> u64;
    /// A node for each of this many new regions.
    fn place(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError>;
    /// The same for a table that a source feeds, which only nodes that run jobs can hold.
    fn place_streamed(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError> {
        self.place(regions)
    }
    /// The same for a table with checks, on nodes that can enforce them if there are any.
    fn place_enforcing(&mut self, regions: usize, _needed: CheckSupport) -> Result<Vec<NodeId>, PlanError> {
        self.place(regions)
    }
    /// The same for the new regions of a repartition, on nodes that can fill them and enforce this much.
    fn place_gathering(&mut self, regions: usize, _needed: CheckSupport) -> Result<Vec<NodeId>, PlanError> {
        self.place(regions)
    }
    /// Whether a dropped table is kept for a while.
    fn keeps_dropped(&self) -> bool;
    /// False for a node that was removed.
    fn has_node(&self, _node: NodeId) -> bool {
        true
    }
    fn engine(&self, node: NodeId) -> EngineKind;
    fn check_support(&self, node: NodeId) -> CheckSupport {
        CheckSupport::of(self.engine(node), true)
    }
    /// Whether the node takes several steps in one change.
    fn runs_steps(&self, _node: NodeId) -> bool {
        true
    }
    /// Since the Unix epoch.
    fn now_micros(&self) -> i64;
    fn random_uuid(&mut self) -> [u8; 16];
    /// Takes the sequence's next `count` values, at least one, and returns the first.
    fn take_values(&mut self, sequence: &Sequence, count: u64) -> Result<i64, PlanError>;
    /// Keeps a sequence that has served nothing at its start, which is about to change.
    fn pin(&mut self, sequence: &Sequence);
    /// How many rows the region has, once it has counted them and holds writes off.
    fn rows(&self, _region: RegionId) -> Option<u64> {
        None
    }
    /// The value that the sequence served last or was restarted with, if that is known.
    fn current_value(&self, _sequence: &Sequence) -> Option<i64> {
        None
    }
    /// A node to run an actor: the first of `near` that is alive, or else any live one.
    fn place_actor(&mut self, near: &[Route]) -> Result<NodeId, PlanError>;
    /// The answer to one of the task's [`source_queries`](super::source_queries), if it has been asked.
    fn described(&self, _query: &SourceQuery) -> Option<&SourceDescription> {
        None
    }
}

/// An environment with no effect outside itself, for finding locks and for tests.
#[derive(Clone, Debug)]
pub struct ScratchEnvironment {
    next_id: u64,
    nodes: Vec<(NodeId, EngineKind)>,
    placed: usize,
    now_micros: i64,
    uuids: u64,
    positions: BTreeMap<SequenceId, SequencePosition>,
    descriptions: BTreeMap<SourceQuery, SourceDescription>,
    pub keeps_dropped: bool,
}

impl Default for ScratchEnvironment {
    /// For an empty catalog, with one PostgreSQL node.
    fn default() -> Self {
        Self::new(1, vec![(NodeId(1), EngineKind::Postgres)])
    }
}

impl ScratchEnvironment {
    /// Gives out ids from `first_id`, and places regions on the nodes in turn.
    pub fn new(first_id: u64, nodes: Vec<(NodeId, EngineKind)>) -> Self {
        let (positions, descriptions) = Default::default();
        Self {
            next_id: first_id,
            nodes,
            placed: 0,
            now_micros: 0,
            uuids: 0,
            positions,
            descriptions,
            keeps_dropped: false,
        }
    }

    /// Gives out ids above all those in the catalog.
    pub fn after(catalog: &Catalog, nodes: Vec<(NodeId, EngineKind)>) -> Self {
        let objects = catalog.objects().map(|object| object.id()).map(|ObjectId(id)| id);
        let regions = catalog.tables().flat_map(|table| &table.routes).map(|route| route.region.0);
        let fragments = catalog.jobs().flat_map(|job| &job.fragments).map(|fragment| fragment.id.0);
        let states = catalog.jobs().flat_map(|job| job.state_tables()).map(|state| state.id.0);
        Self::new(objects.chain(regions).chain(fragments).chain(states).max().unwrap_or(0) + 1, nodes)
    }

    pub fn at_micros(self, now_micros: i64) -> Self {
        Self { now_micros, ..self }
    }

    /// Records what a source answered.
    pub fn describe(&mut self, query: SourceQuery, description: SourceDescription) {
        self.descriptions.insert(query, description);
    }

    /// Plays a change: edits the catalog, and restarts the sequences.
    pub fn apply(&mut self, catalog: &mut Catalog, change: &Change) {
        change.all_edits(catalog).iter().for_each(|edit| catalog.apply(edit));
        self.positions.extend(change.sequence_restarts.iter().copied());
    }
}

impl Environment for ScratchEnvironment {
    fn next_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    fn place(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError> {
        if self.nodes.is_empty() {
            refuse!(NoDatanode, "no datanode is alive to hold a region. Start one with: metasrv datanode");
        }
        let turns = self.placed..self.placed + regions;
        self.placed = turns.end;
        Ok(turns.map(|turn| self.nodes[turn % self.nodes.len()].0).collect())
    }

    fn keeps_dropped(&self) -> bool {
        self.keeps_dropped
    }

    fn engine(&self, node: NodeId) -> EngineKind {
        self.nodes.iter().find(|(id, _)| *id == node).map_or(EngineKind::Other, |(_, engine)| *engine)
    }

    fn now_micros(&self) -> i64 {
        self.now_micros
    }

    fn random_uuid(&mut self) -> [u8; 16] {
        self.uuids += 1;
        uuid::Builder::from_random_bytes(u128::from(self.uuids).to_be_bytes()).into_uuid().into_bytes()
    }

    fn take_values(&mut self, sequence: &Sequence, count: u64) -> Result<i64, PlanError> {
        let position = self.positions.entry(sequence.id).or_insert(SequencePosition::Next(sequence.start));
        position.take(sequence, count).ok_or_else(|| PlanError::used_up(sequence))
    }

    fn pin(&mut self, sequence: &Sequence) {
        self.positions.entry(sequence.id).or_insert(SequencePosition::Next(sequence.start));
    }

    fn place_actor(&mut self, near: &[Route]) -> Result<NodeId, PlanError> {
        let alive = || self.nodes.iter().map(|(node, _)| *node);
        match near.iter().map(|route| route.node).chain(alive()).find(|node| alive().any(|live| live == *node)) {
            Some(node) => Ok(node),
            None => refuse!(NoDatanode, "no datanode is alive to run the job. Start one with: metasrv datanode"),
        }
    }

    fn described(&self, query: &SourceQuery) -> Option<&SourceDescription> {
        self.descriptions.get(query)
    }
}
