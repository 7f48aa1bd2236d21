//! Repair: brings a table's regions and the catalog back together, and lifts its poison.
//!
//! A change or a move that stopped after its commit is finished, by the same [`Finish`]. One that stopped before it is
//! undone. A region that has missed changes is brought level. Then every region is mended to the catalog's schema, where that loses no data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::region::{RegionAction, RegionReport, RegionSchema};
use metasrv_catalog::{Edit, Object, Route, Table};
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Dump, LockKey, Poison, PoisonKey, Procedure, ProcedureId, Status, StepError};
use metasrv_types::{QualifiedName, RegionId, quote_identifier};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::level::{Leveller, Missed};
use super::migrate_region::{self, Settled};
use crate::change::{Finish, FinishStep};
use crate::common::{self, DUMP_VERSION};
use crate::datanodes::{self, Answer, CallError, Move, Work, refusal_of};
use crate::poison::{PoisonDetail, table_of_key};
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
struct Stored {
    table: QualifiedName,
    /// The other tables that the same procedure had poisoned at submission. They are repaired together.
    siblings: Vec<QualifiedName>,
    /// Whether a move had poisoned it at submission. Settling that takes the locks of the table's jobs too.
    after_move: bool,
    /// Whether to empty a region whose rows do not fit the changes that it has missed.
    #[serde(default)]
    lose_data: bool,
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
    /// The procedure that set the poisons.
    owner: Option<ProcedureId>,
    poisons: Vec<String>,
    /// What that procedure left to do.
    finish: Finish,
    /// The tables to mend.
    tables: Vec<Arc<Table>>,
    /// A repartition that never committed may have left their regions closed.
    #[serde(default)]
    reopens: bool,
}

pub(crate) struct Repair {
    state: Arc<TermState>,
    stored: Stored,
}

/// The poison on `table`, and every other that its procedure set.
fn poisons_with<'a>(poisons: &'a [Poison], table: &QualifiedName) -> Vec<(QualifiedName, &'a Poison)> {
    let owner = poisons.iter().find(|poison| poison.key == table_key(table)).map(|poison| poison.procedure_id);
    let owned = poisons.iter().filter(|poison| Some(poison.procedure_id) == owner);
    owned.filter_map(|poison| Some((table_of_key(&poison.key)?, poison))).collect()
}

/// The move that poisoned the table, and where it may have left regions.
fn stopped_move(poisons: &[Poison], table: &QualifiedName) -> Option<(Move, Vec<Route>)> {
    let PoisonDetail { moving, regions, .. } =
        PoisonDetail::glimpse(&poisons.iter().find(|poison| poison.key == table_key(table))?.detail);
    Some((moving?, regions))
}

impl Repair {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::Repair";

    pub(crate) fn new(table: QualifiedName, poisons: &[Poison], state: &Arc<TermState>) -> Self {
        let siblings =
            poisons_with(poisons, &table).into_iter().map(|(name, _)| name).filter(|name| *name != table).collect();
        let after_move = stopped_move(poisons, &table).is_some();
        Self::of(table, siblings, after_move, state)
    }

    pub(crate) fn of(
        table: QualifiedName,
        siblings: Vec<QualifiedName>,
        after_move: bool,
        state: &Arc<TermState>,
    ) -> Self {
        Self {
            state: state.clone(),
            stored: Stored { table, siblings, after_move, lose_data: false, step: Step::Prepare },
        }
    }

    pub(crate) fn losing_data(mut self, lose_data: bool) -> Self {
        self.stored.lose_data = lose_data;
        self
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read_any(1..=DUMP_VERSION)? })
    }

    fn names(&self) -> impl Iterator<Item = &QualifiedName> {
        std::iter::once(&self.stored.table).chain(&self.stored.siblings)
    }

    async fn first_step(&self, context: &mut Context) -> Result<Step, StepError> {
        let (name, plan) = (&self.stored.table, self.on_prepare(context).await?);
        let Some((moving, touched)) = stopped_move(&context.poisons(), name) else {
            return Ok(Step::DatanodeRepairRegions(Arc::new(plan)));
        };
        if !self.stored.after_move
            && migrate_region::jobs_on(&self.state, moving.region).iter().any(|job| job.name != *name)
        {
            return Err(StepError::refused(format!("a move of {name} stopped while this repair waited. Run it again")));
        }
        Ok(Step::DatanodeSettleMove(moving, touched))
    }

    /// Each move is given the places of all but the other moves' regions.
    async fn settle_moves(&self, context: &mut Context, first: &Move, touched: &[Route]) -> Answer<Settled> {
        let poison = context.poisons().into_iter().find(|poison| poison.key == table_key(&first.table));
        let mut moves = poison.map(|poison| PoisonDetail::glimpse(&poison.detail).also_moving).unwrap_or_default();
        moves.push(first.clone());
        for moving in &moves {
            let others = moves.iter().filter(|other| other.region != moving.region);
            let others: BTreeSet<_> = others.flat_map(|it| datanodes::moving_regions(&self.state, it.region)).collect();
            let own: Vec<_> = touched.iter().copied().filter(|route| !others.contains(&route.region)).collect();
            if let Settled::RoutedBack = migrate_region::settle_move(&self.state, context, moving, &own).await? {
                return Ok(Settled::RoutedBack);
            }
        }
        Ok(Settled::Wholly)
    }

    async fn on_prepare(&self, context: &mut Context) -> Result<Plan, StepError> {
        let name = &self.stored.table;
        self.state.restore_hook.review_repair(&self.state, context, name).await?;
        let all = context.poisons();
        let poisons = poisons_with(&all, name);
        let locked: BTreeSet<_> = self.names().collect();
        if let Some((other, _)) = poisons.iter().find(|(other, _)| !locked.contains(other)) {
            return Err(StepError::refused(format!(
                "{other} was poisoned with {name} while this repair waited. Run it again"
            )));
        }
        let (mut plan, catalog) = (Plan::default(), self.state.catalog.snapshot());
        if poisons.is_empty() {
            let table =
                catalog.table(name).ok_or_else(|| StepError::refused(format!("table {name} does not exist")))?;
            plan.tables.push(table.clone());
        }
        for (table, poison) in poisons {
            plan.finish.add_poison(&table, poison, &catalog)?;
            plan.tables.extend(catalog.table(&table).cloned());
            plan.reopens |= plan.finish.repartition.is_none() && PoisonDetail::of(poison)?.repartition.is_some();
            plan.owner = Some(poison.procedure_id);
            plan.poisons.push(poison.key.clone());
        }
        Ok(plan)
    }

    /// An unreachable node is retried. A refusal keeps the poison only while regions may still differ from each other.
    async fn on_datanode_repair_regions(&self, context: &mut Context, plan: &Plan) -> Result<Status, StepError> {
        let state = &self.state;
        let routes: Vec<Route> = plan.tables.iter().flat_map(|table| table.routes.iter().copied()).collect();
        // A region that refuses this refuses what follows too, and that refusal says more.
        refusal_of(datanodes::shut_out_late_calls(state, context, &self.stored.table, &routes).await)?;
        let reports = datanodes::inspect_routes(state, &routes, true).await?;
        if let Some(cause) = refusal_of(self.settle_change(context, plan, &reports).await)? {
            return Ok(if plan.poisons.is_empty() { Status::Partial { cause } } else { Status::Poisoned { cause } });
        }
        let mends = plan.tables.iter().map(|table| mend(table, &table.routes, table.hosts(), table.region_schema()));
        let mut unmended = refusal_of(datanodes::dispatch(state, context, &mends.collect::<Vec<_>>()).await)?;
        if unmended.is_none() {
            unmended = damage_left(state, &routes, &reports).await?;
        }
        if unmended.is_none() {
            // A region that was made anew lacks its jobs' state tables. With them, each job can say what it lost.
            let (jobs, mended) = (state.jobs_with_actors(), BTreeSet::from_iter(plan.tables.iter().map(|it| it.id)));
            let state_tables =
                jobs.iter().flat_map(|job| job.state_tables()).filter(|it| mended.contains(&it.table.id));
            datanodes::attach(state, context, state_tables.collect()).await?;
            let mended: BTreeSet<_> = routes.iter().collect();
            state.findings.replace(&state.term, |route| mended.contains(&route), &[]);
            for Route { region, node } in &routes {
                match reports.get(region).map(|report| report.drift.join("; ")) {
                    None => context.warn(format!("region {region} was missing on node {node}, and is now empty")),
                    Some(drift) if drift.is_empty() => {}
                    Some(drift) => context.warn(format!("mended region {region} on node {node}, where {drift}")),
                }
            }
        }
        let mut edits = state.removals_of(&plan.finish.cleanup.temporary);
        edits.extend(plan.tables.iter().filter_map(|table| invalidate_broken_keys(state, context, table, &reports)));
        state.stage_change(context, edits, Vec::new());
        plan.poisons.iter().for_each(|key| context.lift_poison(key));
        let finished = plan.owner.filter(|_| !plan.finish.alters.is_empty() || plan.finish.repartition.is_some());
        Ok(match unmended {
            None => Status::done(json!({ "lifted": plan.poisons, "finished": finished })),
            Some(cause) => Status::Partial { cause },
        })
    }

    /// Leaves no change half made: ends the stray ones, and finishes what the poisons' owner left.
    async fn settle_change(
        &self,
        context: &mut Context,
        plan: &Plan,
        reports: &BTreeMap<RegionId, RegionReport>,
    ) -> Answer {
        let (state, planner) = (&self.state, plan.owner.unwrap_or(context.procedure_id()));
        let to_finish = Some(datanodes::change_id(planner)).filter(|_| !plan.finish.alters.is_empty());
        for table in &plan.tables {
            if plan.poisons.is_empty() || plan.reopens {
                migrate_region::end_stray_moves(state, context, table, reports).await?;
            }
            for (index, route) in table.routes.iter().enumerate() {
                let Some(report) = reports.get(&route.region) else { continue };
                // A damaged region takes no change until it is mended. If that is refused, so is what follows.
                if let Some(held) = report.schema.as_ref().filter(|_| report.damaged) {
                    refusal_of(datanodes::dispatch(state, context, &[mend_one(table, index, held.clone())]).await)?;
                }
                let Some(id) = report.prepared.as_ref().filter(|id| Some(*id) != to_finish.as_ref()) else { continue };
                let work = Work::new(&table.name, std::slice::from_ref(route), end_of_stray(table, report));
                datanodes::dispatch_for(state, context, id, &[work]).await?;
            }
        }
        for table in &plan.tables {
            self.level(context, plan, table, reports).await?;
        }
        // Drift is the usual reason why a swap failed. If mending is refused, the swap says whether that matters.
        let unmended = refusal_of(datanodes::dispatch(state, context, &mends_before(plan, reports)).await)?;
        if let Some(cause) = refusal_of(plan.finish.run(FinishStep::ApplyRegions, state, context, planner).await)? {
            let also = unmended.map(|unmended| format!("; mending failed too: {unmended}"));
            return Err(CallError::Refused(cause + &also.unwrap_or_default()));
        }
        plan.finish.run(FinishStep::DropRemains, state, context, planner).await
    }

    /// Brings the table's regions to its version, or to where the change that is left to finish starts.
    async fn level(
        &self,
        context: &mut Context,
        plan: &Plan,
        table: &Table,
        reports: &BTreeMap<RegionId, RegionReport>,
    ) -> Answer {
        let unfinished = plan.finish.alters.iter().filter_map(|work| work.alter());
        let starts = unfinished.filter(|alter| alter.target.table == table.id).map(|alter| alter.from_version);
        let (state, goal) = (&*self.state, starts.min().unwrap_or(table.region_version));
        let behind = |reports: &BTreeMap<RegionId, RegionReport>, route: &Route| {
            reports.get(&route.region)?.schema.clone().filter(|held| held.table == table.id && held.version < goal)
        };
        let Some(oldest) = table.routes.iter().filter_map(|route| Some(behind(reports, route)?.version)).min() else {
            return Ok(());
        };
        // Ending a stray change may have moved a region on.
        let (missed, reports) =
            (Missed::read(context, table, oldest).await?, datanodes::inspect(state, &table.routes).await?);
        for (index, &route) in table.routes.iter().enumerate() {
            let Some(held) = behind(&reports, &route) else { continue };
            datanodes::dispatch(state, context, &[mend_one(table, index, held.clone())]).await?;
            Leveller { state, table, route, missed: &missed }.run(context, held, goal, self.stored.lose_data).await?;
        }
        Ok(())
    }
}

/// Rows whose parent was lost are kept, so the catalog must stop claiming that there are none.
fn invalidate_broken_keys(
    state: &TermState,
    context: &mut Context,
    table: &Table,
    reports: &BTreeMap<RegionId, RegionReport>,
) -> Option<Edit> {
    let broken: BTreeSet<_> =
        table.routes.iter().filter_map(|route| reports.get(&route.region)).flat_map(|it| &it.broken_keys).collect();
    let mut table = Table::clone(state.catalog.read().catalog.table_by_id(table.id).filter(|_| !broken.is_empty())?);
    for constraint in table.constraints.iter_mut().filter(|it| broken.contains(&it.name)) {
        constraint.not_valid = true;
        let name = quote_identifier(&constraint.name);
        context.warn(format!("foreign key {name} is now NOT VALID. Put its parent's rows back, and VALIDATE it"));
    }
    table.version += 1;
    Some(Edit::Put(Object::Table(Arc::new(table))))
}

/// Not every engine can mend damage, so the regions that had some are read again.
async fn damage_left(
    state: &TermState,
    routes: &[Route],
    before: &BTreeMap<RegionId, RegionReport>,
) -> Result<Option<String>, StepError> {
    let was_damaged = |route: &Route| before.get(&route.region).is_some_and(|report| report.damaged);
    let damaged: Vec<_> = routes.iter().copied().filter(was_damaged).collect();
    let left = datanodes::inspect_routes(state, &damaged, true).await?.into_values().find(|report| report.damaged);
    Ok(left.map(|report| format!("region {} cannot be mended: {}", report.region, report.drift.join("; "))))
}

/// A staged change that no poison tells of is undone, unless the catalog shows that it had committed.
fn end_of_stray(table: &Table, report: &RegionReport) -> RegionAction {
    match &report.prepared_change {
        Some(change) if change.from_version < table.region_version && change.target == table.region_schema() => {
            RegionAction::Apply(change.clone())
        }
        _ => RegionAction::Undo,
    }
}

fn mend<'a>(table: &'a Table, routes: &'a [Route], hosts: &'a [RegionId], schema: RegionSchema) -> Work<'a> {
    Work { hosts, ..Work::new(&table.name, routes, RegionAction::Mend(Arc::new(schema))) }
}

fn mend_one(table: &Table, index: usize, schema: RegionSchema) -> Work<'_> {
    mend(table, &table.routes[index..=index], table.hosts().get(index..=index).unwrap_or(&[]), schema)
}

/// Mends each region that the change has yet to reach to its own schema, and a missing one to the catalog's.
fn mends_before<'a>(plan: &'a Plan, reports: &BTreeMap<RegionId, RegionReport>) -> Vec<Work<'a>> {
    let mut from_versions = BTreeMap::new();
    for (work, alter) in plan.finish.alters.iter().filter_map(|work| Some((work, work.alter()?))) {
        from_versions.extend(work.routes.iter().map(|route| (route.region, alter.from_version)));
    }
    let mut mends = Vec::new();
    for table in &plan.tables {
        for (index, route) in table.routes.iter().enumerate() {
            let Some(from_version) = from_versions.get(&route.region) else { continue };
            let schema = match reports.get(&route.region).and_then(|report| report.schema.as_ref()) {
                Some(held) if held.version == *from_version => held.clone(),
                Some(_) => continue,
                None => table.region_schema(),
            };
            mends.push(mend_one(table, index, schema));
        }
    }
    mends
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
                match self.settle_moves(context, moving, touched).await {
                    Err(CallError::Refused(cause)) => return Ok(Status::Poisoned { cause }),
                    Err(CallError::Interrupted(error)) => return Err(error),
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

    fn keeps_dump(&self) -> bool {
        !matches!(&self.stored.step, Step::DatanodeRepairRegions(plan) if !plan.finish.may_be_kept())
    }

    fn lock_key(&self) -> LockKey {
        let mut locks: Vec<_> = self.names().flat_map(|name| self.state.table_locks(name)).collect();
        if self.stored.after_move {
            locks.extend(migrate_region::locks(&self.state.catalog.read().catalog, &self.stored.table));
        }
        common::lock_key(locks)
    }

    /// A procedure whose keys are poisoned is refused at its start. So it has none until its first step is done.
    fn poison_keys(&self) -> Vec<PoisonKey> {
        let plan = match &self.stored.step {
            Step::Prepare => return Vec::new(),
            Step::DatanodeSettleMove(moving, touched) => {
                return vec![PoisonDetail::on(touched.clone()).key(&moving.table)];
            }
            Step::DatanodeRepairRegions(plan) => plan,
        };
        let mended = plan.tables.iter().map(|table| (&table.name, &table.routes));
        let mut regions = BTreeMap::<_, Vec<Route>>::new();
        for (table, routes) in mended.chain(plan.finish.drops.iter().map(|work| (&work.table, &work.routes))) {
            regions.entry(table).or_default().extend(routes);
        }
        regions.into_iter().map(|(table, regions)| PoisonDetail::on(regions).key(table)).collect()
    }

    fn user_metadata(&self) -> Option<Value> {
        common::metadata(self.names())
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
