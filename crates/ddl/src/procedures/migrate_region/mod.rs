//! MigrateRegion: copies a region while it takes writes, seals it, switches its route, and drops the source.
//!
//! The route commit is the point of no return. Writes are refused from the seal to the activation, so all that lies
//! between them is the last of the copy and that one commit.

mod prepare;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::region::{MoveAction, MoveProgress};
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Status, StepError};
use metasrv_types::{NodeId, QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::doubt::Doubt;
use super::{DUMP_VERSION, planning};
use crate::datanodes::Refusal;
use crate::moves::{self, Move};
use crate::state::{Placement, TermState};

/// More than the calls that one attempt of a step makes.
const CALLS_PER_STEP: u32 = 8;

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(Order),
    DatanodeCopyRegion(Moving),
    DatanodeActivateRegion(Moving),
    StartActors(Moving),
    DatanodeDropSource(Moving),
}

#[derive(Serialize, Deserialize)]
struct Order {
    region: RegionId,
    goal: Goal,
}

#[derive(Serialize, Deserialize)]
enum Goal {
    To(NodeId),
    /// To the least loaded other node. The catalog may not show the region yet: `table` is the lock of its maker.
    Off {
        node: NodeId,
        table: QualifiedName,
    },
}

#[derive(Clone, Serialize, Deserialize)]
struct Moving {
    plan: Move,
    copied: MoveProgress,
}

pub(crate) struct MigrateRegion {
    state: Arc<TermState>,
    step: Step,
    /// False after any failure or failover, either of which may have left the source sealed.
    source_is_open: bool,
    placement: Option<Placement>,
}

impl MigrateRegion {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::MigrateRegion";

    pub(crate) fn new(region: RegionId, to: NodeId, state: &Arc<TermState>) -> Self {
        Self::at(Step::Prepare(Order { region, goal: Goal::To(to) }), state)
    }

    /// One that is done as soon as the region is not on the drained `node`, whyever.
    pub(super) fn off(node: NodeId, region: RegionId, table: QualifiedName, state: &Arc<TermState>) -> Self {
        Self::at(Step::Prepare(Order { region, goal: Goal::Off { node, table } }), state)
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::at(dump.read(DUMP_VERSION)?, state))
    }

    fn at(step: Step, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), step, source_is_open: false, placement: None }
    }

    fn moving(&self) -> Option<&Moving> {
        match &self.step {
            Step::Prepare(_) => None,
            Step::DatanodeCopyRegion(moving)
            | Step::DatanodeActivateRegion(moving)
            | Step::StartActors(moving)
            | Step::DatanodeDropSource(moving) => Some(moving),
        }
    }

    fn table(&self) -> Option<QualifiedName> {
        let Step::Prepare(Order { region, goal }) = &self.step else { return Some(self.moving()?.plan.table.clone()) };
        let known = self.state.catalog.read().catalog.table_by_region(*region).map(|table| table.name.clone());
        known.or_else(|| if let Goal::Off { table, .. } = goal { Some(table.clone()) } else { None })
    }

    /// Copies for a moment, and switches the route if that catches up. An unreachable node or a lost copy is retried.
    /// Any refusal, a row that the target does not take included, rolls back.
    async fn on_datanode_copy_region(&mut self, context: &mut Context, plan: Move) -> Result<Step, StepError> {
        let state = self.state.clone();
        if !self.source_is_open {
            state.move_call(context, &plan, MoveAction::Capture).await??;
            self.source_is_open = true;
        }
        let copied = state.copy(context, &plan).await??;
        if !copied.caught_up {
            state.revive_jobs_on(context, plan.region).await?;
            return Ok(Step::DatanodeCopyRegion(Moving { plan, copied }));
        }
        let edits = moves::reroute(&state.catalog.read().catalog, plan.region, plan.to);
        match seal_and_finish(&state, context, &plan).await {
            Ok(copied) => {
                state.stage_change(context, edits, Vec::new());
                context.pass_point_of_no_return();
                Ok(Step::DatanodeActivateRegion(Moving { plan, copied }))
            }
            Err(error) => {
                // Writers must not wait out a back-off. If this fails too, the next attempt or the undo begins with it.
                let _ = state.move_call(context, &plan, MoveAction::Capture).await;
                Err(error)
            }
        }
    }
}

async fn seal_and_finish(state: &TermState, context: &mut Context, plan: &Move) -> Result<MoveProgress, StepError> {
    state.move_call(context, plan, MoveAction::Seal).await??;
    let copied = state.move_call(context, plan, MoveAction::Finish).await??;
    let lost = || StepError::retry(format!("the copy of region {} was lost, and starts again", plan.region));
    Some(copied).filter(|copied| copied.caught_up).ok_or_else(lost)
}

#[async_trait]
impl Procedure for MigrateRegion {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare(_) => "Prepare",
            Step::DatanodeCopyRegion(_) => "DatanodeCopyRegion",
            Step::DatanodeActivateRegion(_) => "DatanodeActivateRegion",
            Step::StartActors(_) => "StartActors",
            Step::DatanodeDropSource(_) => "DatanodeDropSource",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        self.step = match &self.step {
            Step::Prepare(order) => {
                let Some((plan, placement)) = prepare::plan(&self.state, context, order).await? else {
                    return Ok(Status::done(json!({ "region": order.region, "moved": false })));
                };
                self.placement = Some(placement);
                Step::DatanodeCopyRegion(Moving { plan, copied: MoveProgress::default() })
            }
            Step::DatanodeCopyRegion(moving) => {
                let plan = moving.plan.clone();
                self.on_datanode_copy_region(context, plan).await?
            }
            // An unreachable target is retried. After a refusal the source is kept, for `repair` to go back to.
            Step::DatanodeActivateRegion(moving) => {
                self.placement = None;
                if let Err(Refusal(cause)) = self.state.move_call(context, &moving.plan, MoveAction::Activate).await? {
                    return Ok(Status::Poisoned { cause });
                }
                match self.state.jobs_on(moving.plan.region).is_empty() {
                    true => Step::DatanodeDropSource(moving.clone()),
                    false => Step::StartActors(moving.clone()),
                }
            }
            Step::StartActors(moving) => {
                self.state.start_actors(context, self.state.jobs_on(moving.plan.region)).await?;
                Step::DatanodeDropSource(moving.clone())
            }
            // An unreachable source is retried. A refusal pauses, since there is no way back.
            Step::DatanodeDropSource(Moving { plan, copied }) => {
                // The target may have been lost while the source was down, and then the source has the last copy.
                if let Err(Refusal(cause)) = self.state.move_call(context, plan, MoveAction::Activate).await? {
                    return Ok(Status::Poisoned { cause });
                }
                let Move { table, region, from, to, .. } = plan;
                self.state.drop_moved(context, plan, &self.state.routes_on(*region, *from)).await??;
                let (table, rows) = (table.to_string(), copied.rows_copied);
                return Ok(Status::done(
                    json!({ "region": region, "moved": true, "table": table, "from": from, "to": to, "rows_copied": rows }),
                ));
            }
        };
        Ok(Status::next())
    }

    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        match &self.step {
            Step::Prepare(_) => Ok(()),
            Step::DatanodeCopyRegion(Moving { plan, .. }) => {
                Ok(self.state.undo_move(context, plan, self.state.routes_on(plan.region, plan.to)).await??)
            }
            _ => Err(StepError::fatal("its route has changed")),
        }
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn recover(&mut self) -> Result<(), StepError> {
        if let Step::DatanodeCopyRegion(Moving { plan, .. }) = &self.step {
            let regions = self.state.moving_regions(plan.region).len();
            self.placement = Some(Placement::new(&self.state, vec![plan.to; regions]));
        }
        Ok(())
    }

    fn lock_key(&self) -> LockKey {
        let locks = self.table().map(|table| moves::locks(&self.state.catalog.read().catalog, &table));
        planning::lock_key(locks.unwrap_or_default())
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        let Some(Moving { plan, .. }) = self.moving() else { return Vec::new() };
        let regions = [plan.from, plan.to].map(|node| self.state.routes_on(plan.region, node)).concat();
        vec![Doubt { regions, moving: Some(plan.clone()), ..Doubt::default() }.key(&plan.table)]
    }

    fn activity(&self) -> Option<String> {
        let Moving { plan: Move { from, to, .. }, copied: MoveProgress { rows_copied, lag_bytes, .. } } =
            self.moving()?;
        let lag = if *lag_bytes > 0 { format!(", {lag_bytes} bytes of writes behind") } else { String::new() };
        Some(format!("{rows_copied} rows copied from node {from} to node {to}{lag}"))
    }

    fn user_metadata(&self) -> Option<Value> {
        planning::metadata(&self.table())
    }

    fn summary(&self) -> String {
        let Step::Prepare(Order { region, goal }) = &self.step else { return String::new() };
        let of_table = self.table().map(|table| format!(" of {table}")).unwrap_or_default();
        match goal {
            Goal::To(node) => format!("migrate region {region}{of_table} to node {node}"),
            Goal::Off { node, .. } => format!("migrate region {region}{of_table} off node {node}"),
        }
    }

    fn subjects(&self) -> Vec<String> {
        self.table().iter().map(ToString::to_string).collect()
    }

    fn starts_in_memory(&self) -> bool {
        true
    }

    fn step_timeout(&self) -> Option<Duration> {
        let regions = self.moving().map_or(0, |moving| self.state.moving_regions(moving.plan.region).len());
        Some(self.state.move_call_timeout(regions) * CALLS_PER_STEP)
    }
}
