//! MigrateRegion: copies a region while it takes writes, seals it, switches its route, and drops the source.
//!
//! The route commit is the point of no return. Writes are refused from the seal to the activation, so all that lies
//! between them is the last of the copy and that one commit.
//!
//! For a rebalance it moves several regions of one table side by side, and switches their routes together.
//!
//! The catalog's route alone says who owns a region. The source is sealed before the route changes, and the target is
//! activated after, so whoever finds a move half done reads the route and goes on from there.

mod prepare;
mod routes;
mod settle;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_catalog::job::Job;
use metasrv_catalog::region::{MoveAction, MoveProgress};
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Status, StepError};
use metasrv_types::{NodeId, QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(super) use self::prepare::check_fit;
pub(super) use self::routes::locks;
pub(super) use self::settle::{Settled, end_stray_moves, settle_move};
use super::PlannedMove;
use super::restart_job::needs_restart;
use crate::common::{self, DUMP_VERSION};
use crate::datanodes;
use crate::datanodes::{Move, refusal_of};
use crate::poison::PoisonDetail;
use crate::state::{Placement, TermState};

/// More than the calls that one attempt of a step makes.
const CALLS_PER_STEP: u32 = 8;

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(Request),
    DatanodeCopyRegion(Moving),
    DatanodeActivateRegion(Moving),
    StartActors(Moving),
    DatanodeDropSource(Moving),
}

#[derive(Serialize, Deserialize)]
struct Request {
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
    /// These regions of one table, of which the request's is the first.
    Planned(Vec<PlannedMove>),
}

#[derive(Clone, Serialize, Deserialize)]
struct Moving {
    plan: Move,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    others: Vec<Move>,
    copied: MoveProgress,
}

impl Moving {
    fn all(&self) -> Vec<Move> {
        [&self.plan].into_iter().chain(&self.others).cloned().collect()
    }
}

pub(crate) struct MigrateRegion {
    state: Arc<TermState>,
    step: Step,
    /// False after any failure or failover, either of which may have left the source sealed.
    source_is_open: bool,
    placements: Vec<Placement>,
}

impl MigrateRegion {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::MigrateRegion";

    pub(crate) fn new(region: RegionId, to: NodeId, state: &Arc<TermState>) -> Self {
        Self::at(Step::Prepare(Request { region, goal: Goal::To(to) }), state)
    }

    /// A move for a drain. It succeeds once the region has left `node`, even if a DROP or another move took it away.
    pub(super) fn off(node: NodeId, region: RegionId, table: QualifiedName, state: &Arc<TermState>) -> Self {
        Self::at(Step::Prepare(Request { region, goal: Goal::Off { node, table } }), state)
    }

    pub(super) fn planned(moves: Vec<PlannedMove>, state: &Arc<TermState>) -> Self {
        Self::at(Step::Prepare(Request { region: moves[0].region, goal: Goal::Planned(moves) }), state)
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::at(dump.read_any(1..=DUMP_VERSION)?, state))
    }

    fn at(step: Step, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), step, source_is_open: false, placements: Vec::new() }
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
        let Step::Prepare(Request { region, goal }) = &self.step else {
            return Some(self.moving()?.plan.table.clone());
        };
        let known = self.state.catalog.read().catalog.table_by_region(*region).map(|table| table.name.clone());
        known.or_else(|| match goal {
            Goal::To(_) => None,
            Goal::Off { table, .. } => Some(table.clone()),
            Goal::Planned(moves) => Some(moves.first()?.table.clone()),
        })
    }

    /// Copies for a moment, and switches the route if that catches up. An unreachable node or a lost copy is retried.
    /// Any refusal, a row that the target does not take included, rolls back.
    async fn on_datanode_copy_region(&mut self, context: &mut Context, moving: Moving) -> Result<Step, StepError> {
        let (state, moves) = (&self.state, moving.all());
        if !self.source_is_open {
            datanodes::move_calls(state, context, &moves, MoveAction::Capture).await?;
            self.source_is_open = true;
        }
        let copied = datanodes::copy(state, context, &moves).await?;
        if !copied.caught_up {
            revive_jobs_on(state, context, moving.plan.region).await?;
            return Ok(Step::DatanodeCopyRegion(Moving { copied, ..moving }));
        }
        let routes: Vec<_> = moves.iter().map(|it| Route { region: it.region, node: it.to }).collect();
        let edits = routes::reroute(&state.catalog.read().catalog, &routes);
        match seal_and_finish(state, context, &moves).await {
            Ok(copied) => {
                state.stage_change(context, edits, Vec::new());
                context.pass_point_of_no_return();
                Ok(Step::DatanodeActivateRegion(Moving { copied, ..moving }))
            }
            Err(error) => {
                // Writers must not wait out a back-off. If this fails too, the next attempt or the undo begins with it.
                let _ = datanodes::move_calls(state, context, &moves, MoveAction::Capture).await;
                Err(error)
            }
        }
    }
}

/// The jobs whose actors read or write the region.
pub(super) fn jobs_on(state: &TermState, region: RegionId) -> Vec<Arc<Job>> {
    let catalog = &state.catalog.read().catalog;
    let jobs = catalog.table_by_region(region).into_iter().flat_map(|table| catalog.jobs_using(table.id.into()));
    jobs.filter(|job| job.actor().is_some()).cloned().collect()
}

/// Starts the region's actors that their nodes have lost. The supervisor cannot, while a long copy holds their locks.
async fn revive_jobs_on(state: &TermState, context: &mut Context, region: RegionId) -> Result<(), StepError> {
    let (alive, mut missing) = (state.nodes.alive(), Vec::new());
    for job in jobs_on(state, region).into_iter().filter(|job| alive.contains(&job.node)) {
        if needs_restart(&job, Some(&datanodes::actors_on(state, job.node).await), &alive) {
            missing.push(job);
        }
    }
    datanodes::start_actors(state, context, missing).await
}

async fn seal_and_finish(state: &TermState, context: &mut Context, moves: &[Move]) -> Result<MoveProgress, StepError> {
    datanodes::move_calls(state, context, moves, MoveAction::Seal).await?;
    let copied = datanodes::move_calls(state, context, moves, MoveAction::Finish).await?;
    let lost = || StepError::retry(format!("the copy of region {} was lost, and starts again", moves[0].region));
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
            Step::Prepare(request) => {
                let planned = prepare::plan(&self.state, context, request).await?;
                let (mut others, placements): (Vec<_>, _) = planned.into_iter().unzip();
                if others.is_empty() {
                    return Ok(Status::done(json!({ "region": request.region, "moved": false })));
                }
                self.placements = placements;
                Step::DatanodeCopyRegion(Moving { plan: others.remove(0), others, copied: MoveProgress::default() })
            }
            Step::DatanodeCopyRegion(moving) => {
                let moving = moving.clone();
                self.on_datanode_copy_region(context, moving).await?
            }
            // An unreachable target is retried. After a refusal the source is kept, for `repair` to go back to.
            Step::DatanodeActivateRegion(moving) => {
                self.placements.clear();
                if let Some(cause) =
                    refusal_of(datanodes::move_calls(&self.state, context, &moving.all(), MoveAction::Activate).await)?
                {
                    return Ok(Status::Poisoned { cause });
                }
                match jobs_on(&self.state, moving.plan.region).is_empty() {
                    true => Step::DatanodeDropSource(moving.clone()),
                    false => Step::StartActors(moving.clone()),
                }
            }
            Step::StartActors(moving) => {
                datanodes::start_actors(&self.state, context, jobs_on(&self.state, moving.plan.region)).await?;
                Step::DatanodeDropSource(moving.clone())
            }
            // An unreachable source is retried. A refusal pauses, since there is no way back.
            Step::DatanodeDropSource(moving @ Moving { plan, copied, .. }) => {
                // The target may have been lost while the source was down, and then the source has the last copy.
                if let Some(cause) =
                    refusal_of(datanodes::move_calls(&self.state, context, &moving.all(), MoveAction::Activate).await)?
                {
                    return Ok(Status::Poisoned { cause });
                }
                let Move { table, region, from, to, .. } = plan;
                let sources =
                    moving.all().into_iter().flat_map(|it| datanodes::routes_on(&self.state, it.region, it.from));
                datanodes::drop_moved(&self.state, context, plan, &sources.collect::<Vec<_>>()).await?;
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
            Step::DatanodeCopyRegion(moving) => {
                let mut undone = Ok(());
                for plan in moving.all() {
                    let copies = datanodes::routes_on(&self.state, plan.region, plan.to);
                    undone = undone.and(datanodes::undo_move(&self.state, context, &plan, copies).await);
                }
                Ok(undone?)
            }
            _ => Err(StepError::fatal("its route has changed")),
        }
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    /// From the seal to the activation, the region takes no writes.
    async fn before_pause(&mut self, context: &mut Context) -> Result<(), StepError> {
        let (moving, action) = match &self.step {
            Step::DatanodeCopyRegion(moving) if !context.is_undoing() => (moving, MoveAction::Capture),
            Step::DatanodeCopyRegion(moving) => (moving, MoveAction::Release),
            Step::DatanodeActivateRegion(moving) => (moving, MoveAction::Activate),
            _ => return Ok(()),
        };
        Ok(datanodes::move_calls(&self.state, context, &moving.all(), action).await.map(drop)?)
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn recover(&mut self) -> Result<(), StepError> {
        if let Step::DatanodeCopyRegion(moving) = &self.step {
            let room = |plan: Move| vec![plan.to; datanodes::moving_regions(&self.state, plan.region).len()];
            self.placements = vec![Placement::new(&self.state, moving.all().into_iter().flat_map(room).collect())];
        }
        Ok(())
    }

    fn lock_key(&self) -> LockKey {
        let held = self.table().map(|table| locks(&self.state.catalog.read().catalog, &table));
        common::lock_key(held.unwrap_or_default())
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        let Some(moving @ Moving { plan, others, .. }) = self.moving() else { return Vec::new() };
        let places = moving.all().into_iter().flat_map(|it| [(it.region, it.from), (it.region, it.to)]);
        let regions = places.flat_map(|(region, node)| datanodes::routes_on(&self.state, region, node)).collect();
        let detail =
            PoisonDetail { moving: Some(plan.clone()), also_moving: others.clone(), ..PoisonDetail::on(regions) };
        vec![detail.key(&plan.table)]
    }

    fn activity(&self) -> Option<String> {
        let Moving { plan: Move { from, to, .. }, others, copied: MoveProgress { rows_copied, lag_bytes, .. } } =
            self.moving()?;
        let way = if others.is_empty() {
            format!("from node {from} to node {to}")
        } else {
            format!("of {} regions", others.len() + 1)
        };
        let lag = if *lag_bytes > 0 { format!(", {lag_bytes} bytes of writes behind") } else { String::new() };
        Some(format!("{rows_copied} rows copied {way}{lag}"))
    }

    fn user_metadata(&self) -> Option<Value> {
        common::metadata(&self.table())
    }

    fn summary(&self) -> String {
        let Step::Prepare(Request { region, goal }) = &self.step else { return String::new() };
        let of_table = self.table().map(|table| format!(" of {table}")).unwrap_or_default();
        match goal {
            Goal::To(node) => format!("migrate region {region}{of_table} to node {node}"),
            Goal::Off { node, .. } => format!("migrate region {region}{of_table} off node {node}"),
            Goal::Planned(moves) => {
                let each: Vec<_> = moves.iter().map(|it| format!("region {} to node {}", it.region, it.to)).collect();
                format!("migrate {}{of_table}", each.join(", "))
            }
        }
    }

    fn subjects(&self) -> Vec<String> {
        self.table().iter().map(ToString::to_string).collect()
    }

    fn starts_in_memory(&self) -> bool {
        true
    }

    fn step_timeout(&self) -> Option<Duration> {
        let regions =
            self.moving().map_or(0, |moving| datanodes::moving_regions(&self.state, moving.plan.region).len());
        Some(datanodes::move_call_timeout(&self.state, regions) * CALLS_PER_STEP)
    }
}
