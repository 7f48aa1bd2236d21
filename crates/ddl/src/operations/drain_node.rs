//! DrainNode: marks a node so that it gets nothing new, and has children move its regions and then its actors.
//!
//! It holds no locks, so each child queues like a root. A region that cannot move holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::Job;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, State, Status, StepError};
use metasrv_types::{JobId, NodeId, QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{MigrateRegion, Restart, RestartJob};
use crate::common::{DUMP_VERSION, refuse};
use crate::datanodes;
use crate::limits::{CONCURRENT_MOVES, MAX_DRAIN_MOVES};
use crate::poison::{PoisonDetail, table_of_key};
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
struct Stored {
    node: NodeId,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare,
    /// It looks at the node again after each round of children, for what has arrived meanwhile.
    MoveRegions(Rounds),
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Rounds {
    was_drained: bool,
    /// The regions and jobs that a child has tried to move. Each gets one try.
    regions: BTreeSet<RegionId>,
    jobs: BTreeSet<JobId>,
}

pub(crate) struct DrainNode {
    state: Arc<TermState>,
    stored: Stored,
}

/// The regions that the catalog routes to the node, with their tables. Logical ones go with their hosts.
fn regions_on(state: &TermState, node: NodeId) -> BTreeMap<RegionId, QualifiedName> {
    let mut regions = BTreeMap::new();
    for table in state.catalog.read().catalog.tables().filter(|table| table.physical.is_none()) {
        let routes = table.routes.iter().filter(|route| route.node == node);
        regions.extend(routes.map(|route| (route.region, table.name.clone())));
    }
    regions
}

/// The tables that live procedures are changing, and the physical tables of those that are logical.
fn busy_tables(state: &TermState, context: &Context) -> BTreeSet<QualifiedName> {
    let names = context.in_flux().into_iter().filter_map(|key| table_of_key(&key.key));
    let cached = state.catalog.read();
    let host = |name: &QualifiedName| Some(cached.catalog.table(name)?.physical.as_ref()?.name.clone());
    names.map(|name| host(&name).unwrap_or(name)).collect()
}

pub(super) fn jobs_running_on(state: &TermState, node: NodeId) -> Vec<Arc<Job>> {
    state.jobs_with_actors().into_iter().filter(|job| job.node == node).collect()
}

/// The regions on the node that live procedures may be making, changing or dropping, with the tables that they lock.
pub(super) fn in_flux_on(node: NodeId, context: &Context) -> BTreeMap<RegionId, QualifiedName> {
    let mut regions = BTreeMap::new();
    for key in context.in_flux() {
        let Some(table) = table_of_key(&key.key) else {
            continue;
        };
        let routes = PoisonDetail::glimpse(&key.detail).regions.into_iter().filter(|route| route.node == node);
        regions.extend(routes.map(|route| (route.region, table.clone())));
    }
    regions
}

/// A table's regions move one after another, so the list takes the tables in turn.
fn interleaved(regions: BTreeMap<RegionId, QualifiedName>) -> Vec<(RegionId, QualifiedName)> {
    let mut turns = BTreeMap::<QualifiedName, usize>::new();
    let mut numbered = Vec::with_capacity(regions.len());
    for (region, table) in regions {
        numbered.push((*turns.entry(table.clone()).and_modify(|turn| *turn += 1).or_default(), region, table));
    }
    numbered.sort();
    numbered.into_iter().map(|(_, region, table)| (region, table)).collect()
}

impl DrainNode {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::DrainNode";

    pub(crate) fn new(node: NodeId, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), stored: Stored { node, step: Step::Prepare } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read_any(1..=DUMP_VERSION)? })
    }

    fn on_prepare(&self, context: &mut Context) -> Result<Rounds, StepError> {
        let (node, nodes) = (self.stored.node, &self.state.nodes);
        if nodes.address(node).is_none() {
            return Err(refuse(PlanErrorKind::NotFound, format!("there is no node {node}. See: metasrv node list")));
        }
        if self.state.catalog.read().catalog.region_counts().contains_key(&node) {
            let unfit = |message| Err(refuse(PlanErrorKind::NoDatanode, message));
            if !nodes.alive().contains(&node) {
                return unfit(format!(
                    "node {node} is not alive, so its regions cannot be copied. Start it, or give them up with: \
                     metasrv node remove {node} --lose-data"
                ));
            }
            if nodes.open().iter().all(|other| *other == node) {
                return unfit(format!(
                    "no other node can take the regions of node {node}. Start a datanode, or undrain one. See: \
                     metasrv node list"
                ));
            }
        }
        let was_drained = nodes.is_drained(node);
        self.state.stage_drained(context, node, Some(context.procedure_id()));
        Ok(Rounds { was_drained, ..Rounds::default() })
    }

    /// The children of the next round, if there is anything left to try.
    async fn next_round(&self, context: &Context, rounds: &mut Rounds) -> Result<Vec<Box<dyn Procedure>>, StepError> {
        let (node, state) = (self.stored.node, &self.state);
        // A new region is first being placed, then in flux, then routed. Looking in that order lets none slip through.
        let is_placing = state.nodes.is_being_placed_on(node);
        let mut regions = in_flux_on(node, context);
        let routed = regions_on(state, node);
        if rounds.regions.is_empty() && !routed.is_empty() {
            datanodes::check_can_move(state, node).await?;
        }
        regions.extend(routed);
        let is_logical =
            |region| state.catalog.read().catalog.table_by_region(region).is_some_and(|table| table.physical.is_some());
        regions.retain(|region, _| !rounds.regions.contains(region) && !is_logical(*region));
        // Children that wait for a stuck table would take every place, so tables that are being changed go last.
        let busy = busy_tables(state, context);
        if regions.values().any(|table| !busy.contains(table)) {
            regions.retain(|_, table| !busy.contains(table));
        }
        let mut children = Vec::<Box<dyn Procedure>>::new();
        for (region, table) in interleaved(regions).into_iter().take(MAX_DRAIN_MOVES - rounds.regions.len()) {
            rounds.regions.insert(region);
            children.push(Box::new(MigrateRegion::off(node, region, table, state)));
        }
        if !children.is_empty() {
            return Ok(children);
        }
        if is_placing {
            return Err(StepError::retry(format!("a region was just placed on node {node}")));
        }
        for job in jobs_running_on(state, node).iter().filter(|job| job.is_movable() && rounds.jobs.insert(job.id)) {
            children.push(Box::new(RestartJob::new(Restart::Move, job.name.clone(), state)));
        }
        Ok(children)
    }

    async fn conclude(&self, context: &mut Context, rounds: &Rounds) -> Result<Status, StepError> {
        let node = self.stored.node;
        for job in jobs_running_on(&self.state, node) {
            let why = if job.is_movable() { "no other node could start it" } else { "its file is there" };
            context.warn(format!("job {} stays on node {node}, because {why}", job.name));
        }
        let left = regions_on(&self.state, node).len();
        if left == 0 {
            return Ok(Status::done(json!({ "node": node, "regions": rounds.regions.len() })));
        }
        let reason = match self.first_failure(context).await? {
            Some(failure) => failure,
            None if rounds.regions.len() == MAX_DRAIN_MOVES => format!("One drain moves at most {MAX_DRAIN_MOVES}"),
            None => "They came back after they had moved".to_owned(),
        };
        let count = if left == 1 { "1 region is".to_owned() } else { format!("{left} regions are") };
        let cause = format!("{count} still on node {node}. {reason}. To go on, run: metasrv node drain {node}");
        Ok(Status::Partial { cause })
    }

    async fn first_failure(&self, context: &Context) -> Result<Option<String>, StepError> {
        let own = context.procedure(context.procedure_id()).await?;
        let mut children = own.detail.iter().flat_map(|detail| &detail.children);
        let Some(id) = children.find(|child| child.state != Some(State::Done)).map(|child| child.id) else {
            return Ok(None);
        };
        let child = context.procedure(id).await?;
        Ok(Some(format!("Procedure {id} ended {}: {}", child.state, child.error.as_deref().unwrap_or_default())))
    }
}

#[async_trait]
impl Procedure for DrainNode {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.stored.step {
            Step::Prepare => "Prepare",
            Step::MoveRegions(_) => "MoveRegions",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let node = self.stored.node;
        let Step::MoveRegions(rounds) = &self.stored.step else {
            self.stored.step = Step::MoveRegions(self.on_prepare(context)?);
            return Ok(Status::next());
        };
        if !self.state.nodes.is_drained(node) {
            return Ok(Status::Partial { cause: format!("node {node} was undrained or removed meanwhile") });
        }
        let mut rounds = rounds.clone();
        let children = self.next_round(context, &mut rounds).await?;
        if children.is_empty() {
            return self.conclude(context, &rounds).await;
        }
        self.stored.step = Step::MoveRegions(rounds);
        Ok(Status::Suspended { children, concurrency: CONCURRENT_MOVES })
    }

    /// Regions that have moved stay where they are, and then so does the mark.
    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        let (id, node) = (context.procedure_id(), self.stored.node);
        let Step::MoveRegions(Rounds { was_drained: false, .. }) = self.stored.step else { return Ok(()) };
        let own = context.procedure(id).await?;
        let mut ended = own.detail.iter().flat_map(|detail| &detail.children).filter_map(|child| child.state);
        if ended.all(State::is_undone) && self.state.nodes.drained_by(node) == Some(id) {
            self.state.stage_drained(context, node, None);
        }
        Ok(())
    }

    fn keeps_finished_children(&self) -> bool {
        true
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn outlasts_failed_children(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.stored)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn summary(&self) -> String {
        format!("drain node {}", self.stored.node)
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
