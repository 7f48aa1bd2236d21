//! The planner's view of a live term: real ids, real sequences, and placement on the least loaded nodes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use metasrv_catalog::job::{SourceDescription, SourceQuery};
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Route, Sequence};
use metasrv_plan::{Environment, PlanError, PlanErrorKind};
use metasrv_types::{NodeId, SequenceId};

use super::TermState;
use super::nodes::Nodes;
use crate::jobs::Descriptions;

/// Counts regions that are being created towards their nodes' load, until it is dropped.
pub(crate) struct Placement {
    state: Arc<TermState>,
    nodes: Vec<NodeId>,
}

impl Placement {
    pub(crate) fn new(state: &Arc<TermState>, nodes: Vec<NodeId>) -> Self {
        let mut placing = state.nodes.placing.lock();
        nodes.iter().for_each(|node| *placing.entry(*node).or_default() += 1);
        Self { state: state.clone(), nodes }
    }

    /// Room for `regions` together, on the least loaded of the candidates that is not drained.
    pub(crate) fn on_lightest(state: &Arc<TermState>, candidates: &[NodeId], regions: usize) -> Option<(NodeId, Self)> {
        let cached = state.catalog.read();
        let mut placing = state.nodes.placing.lock();
        let count = |counts: &BTreeMap<NodeId, usize>, node| counts.get(&node).copied().unwrap_or(0);
        let open = candidates.iter().copied().filter(|node| !state.nodes.is_drained(*node));
        let node = open.min_by_key(|node| count(cached.catalog.region_counts(), *node) + count(&placing, *node))?;
        *placing.entry(node).or_default() += regions;
        Some((node, Self { state: state.clone(), nodes: vec![node; regions] }))
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        let mut placing = self.state.nodes.placing.lock();
        for node in &self.nodes {
            placing.entry(*node).and_modify(|count| *count -= 1);
        }
    }
}

pub(crate) struct LiveEnvironment<'a> {
    state: &'a Arc<TermState>,
    /// From the catalog that is being planned on.
    region_counts: Option<&'a BTreeMap<NodeId, usize>>,
    now_micros: i64,
    pub(crate) descriptions: Descriptions,
    pub(crate) placements: Vec<Placement>,
    /// The sequences that moved, whose positions the caller must store.
    pub(crate) sequences: BTreeSet<SequenceId>,
}

impl<'a> LiveEnvironment<'a> {
    pub(crate) fn new(state: &'a Arc<TermState>) -> Self {
        let now_micros = state.now_micros();
        Self {
            state,
            region_counts: None,
            now_micros,
            descriptions: Descriptions::new(),
            placements: Vec::new(),
            sequences: BTreeSet::new(),
        }
    }

    pub(crate) fn with_load(self, region_counts: &'a BTreeMap<NodeId, usize>) -> Self {
        Self { region_counts: Some(region_counts), ..self }
    }

    fn place_among(&mut self, regions: usize, fit: impl Fn(&Nodes, NodeId) -> bool) -> Result<Vec<NodeId>, PlanError> {
        // A drain that finds nothing being placed knows that later placements see its mark.
        let mut placing = self.state.nodes.placing.lock();
        let open = self.state.nodes.open().into_iter().filter(|node| fit(&self.state.nodes, *node));
        let count = |counts: Option<&BTreeMap<_, usize>>, node| counts.and_then(|counts| counts.get(&node).copied());
        let load = |node| count(self.region_counts, node).unwrap_or(0) + count(Some(&placing), node).unwrap_or(0);
        let mut lightest: BinaryHeap<_> = open.map(|node| Reverse((load(node), node))).collect();
        let mut nodes = Vec::with_capacity(regions);
        for _ in 0..regions {
            let Some(Reverse((load, node))) = lightest.pop() else {
                let message = "no datanode is alive to hold a region. Start one with: metasrv datanode";
                let none_alive = || PlanError::new(PlanErrorKind::NoDatanode, message);
                return Err(self.state.nodes.all_drained().unwrap_or_else(none_alive));
            };
            lightest.push(Reverse((load + 1, node)));
            *placing.entry(node).or_default() += 1;
            nodes.push(node);
        }
        drop(placing);
        self.placements.push(Placement { state: self.state.clone(), nodes: nodes.clone() });
        Ok(nodes)
    }
}

impl Environment for LiveEnvironment<'_> {
    fn next_id(&mut self) -> u64 {
        self.state.catalog.next_id()
    }

    fn place(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError> {
        self.place_among(regions, |_, _| true)
    }

    fn place_streamed(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError> {
        self.place_among(regions, |nodes, node| !nodes.lacks_jobs(node))
    }

    fn place_actor(&mut self, near: &[Route]) -> Result<NodeId, PlanError> {
        let mut alive = self.state.nodes.alive_for_jobs();
        // A job on a drained node is better than one that cannot run.
        if !alive.iter().all(|node| self.state.nodes.is_drained(*node)) {
            alive.retain(|node| !self.state.nodes.is_drained(*node));
        }
        let node = near.iter().map(|route| route.node).find(|node| alive.contains(node));
        let message = "no datanode that runs stream jobs is alive. Start one with: metasrv datanode";
        node.or(alive.into_iter().next()).ok_or_else(|| PlanError::new(PlanErrorKind::NoDatanode, message))
    }

    fn described(&self, query: &SourceQuery) -> Option<&SourceDescription> {
        self.descriptions.get(query)
    }

    fn engine(&self, node: NodeId) -> EngineKind {
        self.state.nodes.engine(node)
    }

    fn now_micros(&self) -> i64 {
        self.now_micros
    }

    fn random_uuid(&mut self) -> [u8; 16] {
        self.state.random.lock().u128(..).to_be_bytes()
    }

    fn current_value(&self, sequence: &Sequence) -> Option<i64> {
        Some(self.state.sequences.current(sequence))
    }

    fn next_value(&mut self, sequence: &Sequence) -> Result<i64, PlanError> {
        self.sequences.insert(sequence.id);
        self.state.sequences.take(sequence)
    }
}
