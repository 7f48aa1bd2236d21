//! Repair: brings a table's regions and the catalog back together, and lifts its poison.
//!
//! A change that stopped after its point of no return is finished. One that stopped before it is undone, and so with
//! a move. Then every region is mended to the catalog's schema, where that loses no data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::job::StateTable;
use metasrv_catalog::region::{RegionAction, RegionReport};
use metasrv_catalog::{RegionWork, Route, Table, WorkAction};
use metasrv_plan::table_key;
use metasrv_procedure::{
    Context, Dump, LockKey, Poison, PoisonKey, Procedure, ProcedureId, ProcedureInfo, Status, StepError,
};
use metasrv_types::{QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::alter_table::Decided;
use super::doubt::{self, Doubt};
use super::stream_job::StreamJob;
use super::{DUMP_VERSION, planning};
use crate::datanodes::{Refusal, Work};
use crate::jobs::Cleanup;
use crate::moves::{self, Move, Settled};
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
struct Stored {
    table: QualifiedName,
    /// The other tables that the same procedure had poisoned at submission. They are repaired together.
    siblings: Vec<QualifiedName>,
    /// Whether a move had poisoned it at submission. Settling that takes the locks of the table's jobs too.
    after_move: bool,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare,
    DatanodeSettleMove(Move, Vec<Route>),
    DatanodeRepairRegions(Arc<Plan>),
}

#[derive(Default, Serialize, Deserialize)]
struct Plan {
    /// The change to finish, and the procedure that planned it.
    unfinished: Option<(ProcedureId, Decided)>,
    /// The regions of an abandoned create or drop.
    leftovers: Vec<RegionWork>,
    /// The tables to mend, as the catalog has them now.
    tables: Vec<Arc<Table>>,
    poisons: Vec<String>,
    cleanup: Cleanup,
}

pub(crate) struct Repair {
    state: Arc<TermState>,
    stored: Stored,
}

/// The poison on `table`, and every other that its procedure set.
fn poisons_with<'a>(poisons: &'a [Poison], table: &QualifiedName) -> Vec<(QualifiedName, &'a Poison)> {
    let owner = poisons.iter().find(|poison| poison.key == table_key(table)).map(|poison| poison.procedure_id);
    let owned = poisons.iter().filter(|poison| Some(poison.procedure_id) == owner);
    owned.filter_map(|poison| Some((doubt::table_of_key(&poison.key)?.parse().ok()?, poison))).collect()
}

/// The move that poisoned the table, and where it may have left regions.
fn stopped_move(poisons: &[Poison], table: &QualifiedName) -> Option<(Move, Vec<Route>)> {
    let Doubt { moving, regions, .. } =
        Doubt::of(&poisons.iter().find(|poison| poison.key == table_key(table))?.detail);
    Some((moving?, regions))
}

/// The change that a stopped procedure had begun to apply to its regions.
fn unfinished_in(owner: &ProcedureInfo) -> Result<Option<Decided>, StepError> {
    let Some(detail) = &owner.detail else { return Ok(None) };
    Ok(Decided::in_dump(&owner.type_name, &detail.dump)?.or(StreamJob::unfinished_in(&owner.type_name, &detail.dump)?))
}

impl Repair {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::Repair";

    pub(crate) fn new(table: QualifiedName, poisons: &[Poison], state: &Arc<TermState>) -> Self {
        let siblings =
            poisons_with(poisons, &table).into_iter().map(|(name, _)| name).filter(|name| *name != table).collect();
        let after_move = stopped_move(poisons, &table).is_some();
        Self { state: state.clone(), stored: Stored { table, siblings, after_move, step: Step::Prepare } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read(DUMP_VERSION)? })
    }

    fn names(&self) -> impl Iterator<Item = &QualifiedName> {
        std::iter::once(&self.stored.table).chain(&self.stored.siblings)
    }

    async fn first_step(&self, context: &mut Context) -> Result<Step, StepError> {
        let (name, plan) = (&self.stored.table, self.on_prepare(context).await?);
        let Some((moving, touched)) = stopped_move(&context.poisons(), name) else {
            return Ok(Step::DatanodeRepairRegions(Arc::new(plan)));
        };
        if !self.stored.after_move && self.state.jobs_on(moving.region).iter().any(|job| job.name != *name) {
            return Err(StepError::refused(format!("a move of {name} stopped while this repair waited. Run it again")));
        }
        Ok(Step::DatanodeSettleMove(moving, touched))
    }

    async fn on_prepare(&self, context: &mut Context) -> Result<Plan, StepError> {
        let name = &self.stored.table;
        self.state.review_repair(context, name).await?;
        let all = context.poisons();
        let poisons = poisons_with(&all, name);
        if let Some((other, _)) = poisons.iter().find(|(other, _)| !self.names().any(|locked| locked == other)) {
            return Err(StepError::refused(format!(
                "{other} was poisoned with {name} while this repair waited. Run it again"
            )));
        }
        let mut plan = Plan::default();
        if let Some((_, poison)) = poisons.first() {
            let owner = context.procedure(poison.procedure_id).await?;
            let unreadable = |_| {
                StepError::refused(format!(
                    "cannot tell what procedure {} left to do, because this build cannot read its record. Repair with \
                     a build that can, or drop the table. To give its change up, run `metasrv poison clear --force` \
                     on {}, and repair again",
                    owner.id, poison.key
                ))
            };
            let decided = unfinished_in(&owner).map_err(unreadable)?;
            plan.unfinished = decided.map(|decided| (owner.id, decided.without_dropped(&self.state)));
        }
        let cached = self.state.catalog.read();
        if poisons.is_empty() {
            let table = cached.catalog.table(name);
            plan.tables.push(table.ok_or_else(|| StepError::refused(format!("table {name} does not exist")))?.clone());
        }
        for (table, poison) in poisons {
            let Doubt { regions: mut routes, cleanup, .. } = Doubt::of(&poison.detail);
            plan.cleanup.extend(cleanup);
            routes.retain(|route| cached.catalog.table_by_region(route.region).is_none());
            plan.tables.extend(cached.catalog.table(&table).cloned());
            plan.leftovers.extend((!routes.is_empty()).then_some(RegionWork {
                table,
                routes,
                action: WorkAction::Drop,
            }));
            plan.poisons.push(poison.key.clone());
        }
        Ok(plan)
    }

    /// An unreachable node is retried. A refusal keeps the poison only while regions may still differ from each other.
    async fn on_datanode_repair_regions(&self, context: &mut Context, plan: &Plan) -> Result<Status, StepError> {
        let routes: Vec<Route> = plan.tables.iter().flat_map(|table| table.routes.iter().copied()).collect();
        // A region that refuses this refuses what follows too, which then says what that means.
        let _ = self.state.shut_out_late_calls(context, &self.stored.table, &routes).await?.verdict()?;
        let reports = self.state.inspect(&routes).await?;
        if let Err(Refusal(cause)) = self.settle_change(context, plan, &reports).await? {
            return Ok(if plan.poisons.is_empty() { Status::Partial { cause } } else { Status::Poisoned { cause } });
        }
        self.state.clean_up(context, &plan.cleanup, true).await?;
        let mends = plan.tables.iter().map(|table| Work {
            table: &table.name,
            routes: &table.routes,
            hosts: table.hosts(),
            action: RegionAction::Mend(Arc::new(plan.outcome_of(table).region_schema())),
        });
        let mends: Vec<_> = mends.collect();
        let mended = self.state.dispatch(context, &mends).await?.verdict()?;
        if mended.is_ok() {
            // A region that was made anew lacks its jobs' state tables. With them, each job can say what it lost.
            let jobs = self.state.jobs_with_actors();
            let is_mended = |state: &StateTable| plan.tables.iter().any(|table| table.id == state.table.id);
            self.state
                .attach(context, jobs.iter().flat_map(|job| job.state_tables()).filter(is_mended).collect())
                .await?;
        }

        for Route { region, node } in routes.iter().filter(|_| mended.is_ok()) {
            match reports.get(region).map(|report| report.drift.join("; ")) {
                None => context.warn(format!("region {region} was missing on node {node}, and is now empty")),
                Some(drift) if drift.is_empty() => {}
                Some(drift) => context.warn(format!("mended region {region} on node {node}, where {drift}")),
            }
        }
        if let Some((_, decided)) = &plan.unfinished {
            decided.commit(&self.state, context);
        }
        self.state.stage_change(context, self.state.removals_of(&plan.cleanup.temporary), Vec::new());
        plan.poisons.iter().for_each(|key| context.lift_poison(key));
        Ok(match mended {
            Ok(()) => {
                Status::done(json!({ "lifted": plan.poisons, "finished": plan.unfinished.as_ref().map(|(id, _)| id) }))
            }
            Err(Refusal(cause)) => Status::Partial { cause },
        })
    }

    /// Leaves no change half made: drops leftover regions, undoes stray prepares, and finishes what must go forward.
    async fn settle_change(
        &self,
        context: &mut Context,
        plan: &Plan,
        reports: &BTreeMap<RegionId, RegionReport>,
    ) -> Result<Result<(), Refusal>, StepError> {
        for table in plan.tables.iter().filter(|_| plan.poisons.is_empty()) {
            if let refused @ Err(_) = self.state.end_stray_moves(context, table, reports).await? {
                return Ok(refused);
            }
        }
        let drops: Vec<_> = plan.leftovers.iter().map(|work| Work::of(work, RegionAction::Drop)).collect();
        if let refused @ Err(_) = self.state.dispatch(context, &drops).await?.verdict()? {
            return Ok(refused);
        }
        let to_finish = plan.unfinished.as_ref().map(|(id, _)| crate::datanodes::change_id(*id));
        for table in &plan.tables {
            let mut strays = BTreeMap::<&String, Vec<Route>>::new();
            for route in &table.routes {
                let prepared = reports.get(&route.region).and_then(|report| report.prepared.as_ref());
                if let Some(change) = prepared.filter(|change| Some(*change) != to_finish.as_ref()) {
                    strays.entry(change).or_default().push(*route);
                }
            }
            for (change, routes) in strays {
                let undo = [Work { table: &table.name, routes: &routes, hosts: &[], action: RegionAction::Undo }];
                if let refused @ Err(_) =
                    self.state.dispatch_for(context, change, &undo, &Vec::new()).await?.verdict()?
                {
                    return Ok(refused);
                }
            }
        }
        let Some((planner, decided)) = &plan.unfinished else { return Ok(Ok(())) };
        // Drift is the usual reason why the apply failed. If mending is refused, the apply says whether that matters.
        let mends = mends_before(decided, &plan.tables, reports);
        let mended = self.state.dispatch(context, &mends).await?.verdict()?;
        let applied = decided.apply(&self.state, context, *planner).await?;
        Ok(applied.map_err(|Refusal(cause)| match mended {
            Ok(()) => Refusal(cause),
            Err(Refusal(unmended)) => Refusal(format!("{cause}; mending failed too: {unmended}")),
        }))
    }
}

/// Mends each region that the change has yet to reach to its own schema, and a missing one to the catalog's.
fn mends_before<'a>(
    decided: &'a Decided,
    tables: &'a [Arc<Table>],
    reports: &BTreeMap<RegionId, RegionReport>,
) -> Vec<Work<'a>> {
    let mut mends = Vec::new();
    for work in &decided.change().regions {
        let WorkAction::Alter(change) = &work.action else { continue };
        let table = tables.iter().find(|table| table.id == change.target.table);
        for route in &work.routes {
            let host = table.and_then(|table| table.routes.iter().zip(table.hosts()).find(|(own, _)| *own == route));
            let schema = match reports.get(&route.region).and_then(|report| report.schema.as_ref()) {
                Some(held) => (held.version == change.from_version).then(|| held.clone()),
                None => table.map(|table| table.region_schema()),
            };
            let mend = |schema| Work {
                table: &work.table,
                routes: std::slice::from_ref(route),
                hosts: host.map_or(&[], |(_, host)| std::slice::from_ref(host)),
                action: RegionAction::Mend(Arc::new(schema)),
            };
            mends.extend(schema.map(mend));
        }
    }
    mends
}

impl Plan {
    /// The table as it will be once the unfinished change is committed.
    fn outcome_of<'a>(&'a self, table: &'a Arc<Table>) -> &'a Arc<Table> {
        self.unfinished.as_ref().and_then(|(_, decided)| decided.change().table(table.id)).unwrap_or(table)
    }
}

#[async_trait]
impl Procedure for Repair {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.stored.step {
            Step::Prepare => "Prepare",
            Step::DatanodeSettleMove(..) => "DatanodeSettleMove",
            Step::DatanodeRepairRegions(_) => "DatanodeRepairRegions",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.stored.step {
            Step::Prepare => {
                self.stored.step = self.first_step(context).await?;
                context.pass_point_of_no_return();
                Ok(Status::next())
            }
            // An unreachable node is retried. A refusal keeps the poison.
            Step::DatanodeSettleMove(moving, touched) => {
                match self.state.settle_move(context, moving, touched).await? {
                    Err(Refusal(cause)) => return Ok(Status::Poisoned { cause }),
                    Ok(Settled::RoutedBack) => {}
                    Ok(Settled::Wholly) => {
                        self.stored.step = Step::DatanodeRepairRegions(Arc::new(self.on_prepare(context).await?));
                    }
                }
                Ok(Status::next())
            }
            Step::DatanodeRepairRegions(plan) => self.on_datanode_repair_regions(context, plan).await,
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.stored)
    }

    fn lock_key(&self) -> LockKey {
        let mut locks: Vec<_> = self.names().flat_map(|name| self.state.locks(&doubt::touch(name))).collect();
        if self.stored.after_move {
            locks.extend(moves::locks(&self.state.catalog.read().catalog, &self.stored.table));
        }
        planning::lock_key(locks)
    }

    /// None before its first step, which is how it is admitted on a poisoned table.
    fn poison_keys(&self) -> Vec<PoisonKey> {
        let plan = match &self.stored.step {
            Step::Prepare => return Vec::new(),
            Step::DatanodeSettleMove(moving, touched) => {
                return vec![Doubt { regions: touched.clone(), ..Doubt::default() }.key(&moving.table)];
            }
            Step::DatanodeRepairRegions(plan) => plan,
        };
        let mended = plan
            .tables
            .iter()
            .map(|table| Doubt { regions: table.routes.clone(), ..Doubt::default() }.key(&table.name));
        mended.chain(doubt::keys(&plan.leftovers, &doubt::Guards::new())).collect()
    }

    fn user_metadata(&self) -> Option<Value> {
        planning::metadata(self.names())
    }

    fn summary(&self) -> String {
        format!("repair {}", self.stored.table)
    }

    fn subjects(&self) -> Vec<String> {
        self.names().map(ToString::to_string).collect()
    }

    fn starts_in_memory(&self) -> bool {
        true
    }

    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }
}
