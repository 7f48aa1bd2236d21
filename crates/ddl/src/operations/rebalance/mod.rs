//! Rebalance: measures the regions, has children move some, and looks again until the nodes are even.
//!
//! Like a drain it holds no locks, and what has moved stays where it is.

mod balance;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Dump, LockKey, Poison, Procedure, State, Status, StepError};
use metasrv_types::{NodeId, QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::balance::{Transfer, balance};
use super::MigrateRegion;
use super::migrate_region::check_fit;
use crate::common::DUMP_VERSION;
use crate::datanodes;
use crate::limits::{CONCURRENT_MOVES, EMPTY_REGION_BYTES, MAX_REBALANCE_ROUNDS};
use crate::state::TermState;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedMove {
    pub region: RegionId,
    pub table: QualifiedName,
    pub from: NodeId,
    pub to: NodeId,
    /// With the logical regions that it hosts.
    pub bytes: u64,
}

/// Only the live nodes that are not drained, and that tell their sizes, take part. Those that do not tell come second.
pub(crate) async fn plan_rebalance(state: &TermState, poisons: &[Poison]) -> (Vec<PlannedMove>, Vec<NodeId>) {
    let mut open = state.nodes.open();
    let wanted = open.iter().map(|node| (*node, None)).collect();
    let sizes = datanodes::measure(state, wanted, state.options.procedures.step_timeout / 2).await;
    open.retain(|node| !sizes.contains_key(node));
    let (catalog, poisoned) = (state.catalog.snapshot(), BTreeSet::from_iter(poisons.iter().map(|it| &it.key)));
    let mut bytes = BTreeMap::<RegionId, (NodeId, u64)>::new();
    for table in catalog.tables() {
        for (index, route) in table.routes.iter().enumerate() {
            let Some(own) = sizes.get(&route.node).map(|sizes| sizes.of(route.region)) else { continue };
            let host = table.hosts().get(index).unwrap_or(&route.region);
            bytes.entry(*host).or_insert((route.node, 0)).1 += if own > EMPTY_REGION_BYTES { own } else { 0 };
        }
        tokio::task::consume_budget().await;
    }
    let mut regions: BTreeMap<_, _> = sizes.keys().map(|node| (*node, BTreeSet::new())).collect();
    bytes.iter().for_each(|(region, (node, bytes))| _ = regions.entry(*node).or_default().insert((*bytes, *region)));
    let fits = |region, to| {
        let is_sound = catalog.table_by_region(region).is_some_and(|it| !poisoned.contains(&table_key(&it.name)));
        is_sound && check_fit(state, region, to).is_ok()
    };
    let describe = |Transfer { region, from, to }| {
        Some(PlannedMove {
            region,
            table: catalog.table_by_region(region)?.name.clone(),
            from,
            to,
            bytes: bytes[&region].1,
        })
    };
    (balance(regions, fits).into_iter().filter_map(describe).collect(), open)
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    rounds: usize,
    moves: usize,
}

pub(crate) struct Rebalance {
    state: Arc<TermState>,
    stored: Stored,
}

impl Rebalance {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::Rebalance";

    pub(crate) fn new(state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), stored: Stored::default() }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read(DUMP_VERSION)? })
    }

    /// A table's moves need its lock, so they go together, and the tables take turns.
    fn children(&self, moves: Vec<PlannedMove>) -> Vec<Box<dyn Procedure>> {
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        moves.into_iter().for_each(|planned| tables.entry(planned.table.clone()).or_default().push(planned));
        let mut batches: Vec<_> = tables.values().flat_map(|own| own.chunks(CONCURRENT_MOVES).enumerate()).collect();
        batches.sort_by_key(|(turn, _)| *turn);
        batches
            .into_iter()
            .map(|(_, batch)| Box::new(MigrateRegion::planned(batch.to_vec(), &self.state)) as _)
            .collect()
    }
}

#[async_trait]
impl Procedure for Rebalance {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        if self.stored.rounds == 0 { "Prepare" } else { "MoveRegions" }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let failed = context.child_states().into_iter().filter(|state| *state != Some(State::Done)).count();
        if failed > 0 {
            let id = context.procedure_id();
            return Ok(Status::Partial {
                cause: format!("{failed} of its moves did not succeed. See: metasrv procedure show {id}"),
            });
        }
        let (moves, silent) = plan_rebalance(&self.state, &context.poisons()).await;
        if moves.is_empty() || self.stored.rounds == MAX_REBALANCE_ROUNDS {
            silent.iter().for_each(|node| context.warn(format!("node {node} did not tell its size, and was left out")));
            let cause = format!("{} more moves would be needed. See: metasrv rebalance --dry-run", moves.len());
            return Ok(if moves.is_empty() {
                Status::done(json!({ "moves": self.stored.moves }))
            } else {
                Status::Partial { cause }
            });
        }
        self.stored = Stored { rounds: self.stored.rounds + 1, moves: self.stored.moves + moves.len() };
        Ok(Status::Suspended { children: self.children(moves), concurrency: CONCURRENT_MOVES })
    }

    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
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
        "rebalance the datanodes".to_owned()
    }
}
