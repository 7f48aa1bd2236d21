//! The planner's view of a live term: real ids, real sequences, and placement on the least loaded nodes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use metasrv_catalog::job::{SourceDescription, SourceQuery};
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{CheckSupport, Route, Sequence, SequencePosition};
use metasrv_plan::{Environment, PlanError, PlanErrorKind};
use metasrv_types::{NodeId, RegionId, SequenceId};

use super::TermState;
use super::nodes::Nodes;
use super::sequences::Taken;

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

/// Dropping it gives back the sequence values that it took, unless the plan is [kept](Self::keep).
pub(crate) struct LiveEnvironment {
    state: Arc<TermState>,
    /// From the catalog that is being planned on.
    region_counts: BTreeMap<NodeId, usize>,
    now_micros: i64,
    dry_run: Option<DryRun>,
    placements: Vec<Placement>,
    taken: Vec<Taken>,
    /// The sequences whose positions must be stored.
    moved: BTreeSet<SequenceId>,
    pub(crate) descriptions: BTreeMap<SourceQuery, SourceDescription>,
    pub(crate) rows: BTreeMap<RegionId, u64>,
}

/// A dry run's own copies of what a real plan would change.
#[derive(Default)]
struct DryRun {
    next_id: u64,
    placing: BTreeMap<NodeId, usize>,
    positions: BTreeMap<SequenceId, SequencePosition>,
}

impl LiveEnvironment {
    pub(crate) fn new(state: &Arc<TermState>) -> Self {
        let (region_counts, now_micros) = (state.catalog.read().catalog.region_counts().clone(), state.now_micros());
        let (dry_run, placements, taken, moved, descriptions, rows) = Default::default();
        Self { state: state.clone(), region_counts, now_micros, dry_run, placements, taken, moved, descriptions, rows }
    }

    /// An environment with no effect outside itself. Make it after the snapshot that it plans on, so that its ids are new.
    pub(crate) fn dry(state: &Arc<TermState>) -> Self {
        let mut environment = Self::new(state);
        environment.dry_run = Some(DryRun { next_id: state.catalog.first_free_id(), ..DryRun::default() });
        environment
    }

    /// Stores where the sequences stand, and returns the room that new regions take until the catalog shows them.
    pub(crate) fn keep(mut self) -> metasrv_kv::Result<Vec<Placement>> {
        self.taken.clear();
        // The store keeps the order of writes, so these apply no later than the checkpoint that uses the values.
        for sequence in &self.moved {
            drop(self.state.sequences.store(&self.state.term, *sequence)?);
        }
        Ok(std::mem::take(&mut self.placements))
    }

    fn place_among(&mut self, regions: usize, fit: impl Fn(&Nodes, NodeId) -> bool) -> Result<Vec<NodeId>, PlanError> {
        // The drain marks are read under this lock. So a drain that finds nothing being placed knows that every later
        // placement sees its mark.
        let mut shared = self.state.nodes.placing.lock();
        let placing = self.dry_run.as_mut().map_or(&mut *shared, |dry_run| &mut dry_run.placing);
        let open = self.state.nodes.open().into_iter().filter(|node| fit(&self.state.nodes, *node));
        let load = |node| self.region_counts.get(&node).unwrap_or(&0) + placing.get(&node).unwrap_or(&0);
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
        drop(shared);
        if self.dry_run.is_none() {
            self.placements.push(Placement { state: self.state.clone(), nodes: nodes.clone() });
        }
        Ok(nodes)
    }

    /// Where the sequence stands in a dry run.
    fn own_position(&mut self, sequence: &Sequence) -> Option<&mut SequencePosition> {
        let positions = &mut self.dry_run.as_mut()?.positions;
        Some(positions.entry(sequence.id).or_insert_with(|| self.state.sequences.position(sequence)))
    }
}

impl Drop for LiveEnvironment {
    fn drop(&mut self) {
        self.taken.iter().rev().for_each(|taken| self.state.sequences.give_back(taken));
    }
}

impl Environment for LiveEnvironment {
    fn next_id(&mut self) -> u64 {
        let Some(DryRun { next_id, .. }) = &mut self.dry_run else { return self.state.catalog.next_id() };
        *next_id += 1;
        *next_id - 1
    }

    fn place(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError> {
        self.place_among(regions, |_, _| true)
    }

    fn place_streamed(&mut self, regions: usize) -> Result<Vec<NodeId>, PlanError> {
        self.place_among(regions, |nodes, node| !nodes.lacks_jobs(node))
    }

    fn place_enforcing(&mut self, regions: usize, needed: CheckSupport) -> Result<Vec<NodeId>, PlanError> {
        self.place_among(regions, |nodes, node| nodes.check_support(node) >= needed).or_else(|_| self.place(regions))
    }

    fn place_gathering(&mut self, regions: usize, needed: CheckSupport) -> Result<Vec<NodeId>, PlanError> {
        self.place_among(regions, |nodes, node| {
            nodes.runs_steps(node) && !nodes.lacks_jobs(node) && nodes.check_support(node) >= needed
        })
    }

    fn keeps_dropped(&self) -> bool {
        self.state.keeps_dropped()
    }

    fn has_node(&self, node: NodeId) -> bool {
        self.state.nodes.address(node).is_some()
    }

    fn check_support(&self, node: NodeId) -> CheckSupport {
        self.state.nodes.check_support(node)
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

    fn runs_steps(&self, node: NodeId) -> bool {
        self.state.nodes.runs_steps(node)
    }

    fn rows(&self, region: RegionId) -> Option<u64> {
        self.rows.get(&region).copied()
    }

    fn current_value(&self, sequence: &Sequence) -> Option<i64> {
        let own = self.dry_run.as_ref().and_then(|dry_run| dry_run.positions.get(&sequence.id).copied());
        Some(own.unwrap_or_else(|| self.state.sequences.position(sequence)).value())
    }

    fn pin(&mut self, sequence: &Sequence) {
        if self.own_position(sequence).is_none() {
            self.state.sequences.pin(sequence);
            self.moved.insert(sequence.id);
        }
    }

    fn take_values(&mut self, sequence: &Sequence, count: u64) -> Result<i64, PlanError> {
        if let Some(position) = self.own_position(sequence) {
            return position.take(sequence, count).ok_or_else(|| PlanError::used_up(sequence));
        }
        let taken = self.state.sequences.take(sequence, count)?;
        let first = taken.first;
        self.taken.push(taken);
        self.moved.insert(sequence.id);
        Ok(first)
    }
}
