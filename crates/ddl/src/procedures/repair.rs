//! Repair: brings a table's regions and the catalog back together, and lifts its poison.
//!
//! A change that stopped after its point of no return is finished. One that stopped before it is undone. Then every
//! region is mended to the catalog's schema, where that loses no data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::{
    QualifiedName, RegionAction, RegionId, RegionReport, RegionWork, Route, Table, WorkAction, table_key,
};
use metasrv_procedure::{Context, Dump, LockKey, Poison, PoisonKey, Procedure, ProcedureId, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::alter_table::Decided;
use super::doubt::{self, Doubt};
use super::{DUMP_VERSION, planning};
use crate::datanodes::{Refusal, Work};
use crate::state::TermState;

#[derive(Serialize, Deserialize)]
struct Stored {
    table: QualifiedName,
    /// The other tables that the same procedure had poisoned at submission. They are repaired together.
    siblings: Vec<QualifiedName>,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare,
    DatanodeRepairRegions(Arc<Plan>),
}

#[derive(Serialize, Deserialize)]
struct Plan {
    /// The change to finish, and the procedure that planned it.
    unfinished: Option<(ProcedureId, Decided)>,
    /// The regions of an abandoned create or drop.
    leftovers: Vec<RegionWork>,
    /// The tables to mend, as the catalog has them now.
    tables: Vec<Arc<Table>>,
    poisons: Vec<String>,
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

impl Repair {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::Repair";

    pub(crate) fn new(table: QualifiedName, poisons: &[Poison], state: &Arc<TermState>) -> Self {
        let siblings =
            poisons_with(poisons, &table).into_iter().map(|(name, _)| name).filter(|name| *name != table).collect();
        Self { state: state.clone(), stored: Stored { table, siblings, step: Step::Prepare } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read(DUMP_VERSION)? })
    }

    fn names(&self) -> impl Iterator<Item = &QualifiedName> {
        std::iter::once(&self.stored.table).chain(&self.stored.siblings)
    }

    async fn on_prepare(&self, context: &mut Context) -> Result<Plan, StepError> {
        let name = &self.stored.table;
        let all = context.poisons();
        let poisons = poisons_with(&all, name);
        if let Some((other, _)) = poisons.iter().find(|(other, _)| !self.names().any(|locked| locked == other)) {
            return Err(StepError::refused(format!(
                "{other} was poisoned with {name} while this repair waited. Run it again"
            )));
        }
        let mut plan = Plan { unfinished: None, leftovers: Vec::new(), tables: Vec::new(), poisons: Vec::new() };
        if let Some((_, poison)) = poisons.first() {
            let owner = context.procedure(poison.procedure_id).await?;
            let unreadable =
                |error| StepError::refused(format!("cannot tell what procedure {} left to do: {error}", owner.id));
            let decided = owner.detail.as_ref().map(|detail| Decided::in_dump(&owner.type_name, &detail.dump));
            let decided = decided.transpose().map_err(unreadable)?.flatten();
            plan.unfinished = decided.map(|decided| (owner.id, decided.without_dropped(&self.state)));
        }
        let cached = self.state.catalog.read();
        if poisons.is_empty() {
            let table = cached.catalog.table(name);
            plan.tables.push(table.ok_or_else(|| StepError::refused(format!("table {name} does not exist")))?.clone());
        }
        for (table, poison) in poisons {
            let mut routes = Doubt::of(&poison.detail).regions;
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
        let tables: Vec<_> = plan.tables.iter().map(|table| plan.outcome_of(table)).collect();
        let mended = self.mend(context, &tables, |_, _| true).await?;

        for route in routes.iter().filter(|route| !reports.contains_key(&route.region) && mended.is_ok()) {
            context.warn(format!("region {} was missing on node {}, and is now empty", route.region, route.node));
        }
        if let Some((_, decided)) = &plan.unfinished {
            decided.commit(&self.state, context);
        }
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
                let undo = [Work { table: &table.name, routes: &routes, action: RegionAction::Undo }];
                if let refused @ Err(_) =
                    self.state.dispatch_for(context, change, &undo, &Vec::new()).await?.verdict()?
                {
                    return Ok(refused);
                }
            }
        }
        let Some((planner, decided)) = &plan.unfinished else { return Ok(Ok(())) };
        // Drift is the usual reason why the apply failed. If mending is refused, the apply says whether that matters.
        let is_behind = |table: &Table, route: &Route| {
            let schema = reports.get(&route.region).and_then(|report| report.schema.as_ref());
            schema.is_none_or(|schema| schema.version == table.region_version)
        };
        let tables: Vec<_> = plan.tables.iter().collect();
        let mended = self.mend(context, &tables, is_behind).await?;
        let applied = decided.apply(&self.state, context, *planner).await?;
        Ok(applied.map_err(|Refusal(cause)| match mended {
            Ok(()) => Refusal(cause),
            Err(Refusal(unmended)) => Refusal(format!("{cause}; mending failed too: {unmended}")),
        }))
    }

    async fn mend(
        &self,
        context: &mut Context,
        tables: &[&Arc<Table>],
        wanted: impl Fn(&Table, &Route) -> bool,
    ) -> Result<Result<(), Refusal>, StepError> {
        let routes_of = |table: &Table| table.routes.iter().copied().filter(|route| wanted(table, route)).collect();
        let routes: Vec<Vec<Route>> = tables.iter().map(|table| routes_of(table)).collect();
        let mut works = Vec::new();
        for (table, routes) in tables.iter().zip(&routes) {
            works.push(Work {
                table: &table.name,
                routes,
                action: RegionAction::Mend(Arc::new(table.region_schema())),
            });
        }
        self.state.dispatch(context, &works).await?.verdict()
    }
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
            Step::DatanodeRepairRegions(_) => "DatanodeRepairRegions",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.stored.step {
            Step::Prepare => {
                self.stored.step = Step::DatanodeRepairRegions(Arc::new(self.on_prepare(context).await?));
                context.pass_point_of_no_return();
                Ok(Status::next())
            }
            Step::DatanodeRepairRegions(plan) => self.on_datanode_repair_regions(context, plan).await,
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.stored)
    }

    fn lock_key(&self) -> LockKey {
        planning::lock_key(self.names().flat_map(doubt::table_locks).collect())
    }

    /// None before its first step, which is how it is admitted on a poisoned table.
    fn poison_keys(&self) -> Vec<PoisonKey> {
        let Step::DatanodeRepairRegions(plan) = &self.stored.step else { return Vec::new() };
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
        Some(self.state.options.rewrite_timeout + self.state.options.procedures.step_timeout)
    }
}
