//! AdoptTable: makes the catalog say of a table what the datanodes hold, and lifts its poison. It deletes no row.
//!
//! The first step looks, decides and commits, so each attempt starts from what the nodes hold then.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::{
    Change, DropObjects, Edit, Object, PurgeScope, PurgeTable, RegionWork, Route, Table, Task, WorkAction,
};
use metasrv_plan::{Fold, check_size, table_key};
use metasrv_procedure::{Context, Dump, LockKey, Procedure, ProcedureId, Status, StepError};
use metasrv_types::{QualifiedName, RegionId, TableId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::drop_regions::ORPHANS_LOCK;
use super::inventory::{Held, Inventory, first_with_rows, inventory};
use super::mark::adopt_command;
use super::orphans;
use super::orphans::check_placement;
use super::sequences::{furthest_value, sequences_of};
use super::settle::settle_regions;
use crate::common::{self, DUMP_VERSION};
use crate::datanodes;
use crate::poison::PoisonDetail;
use crate::state::{LiveEnvironment, TermState};

#[derive(Serialize, Deserialize)]
struct Stored {
    table: QualifiedName,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Adopt(Request),
    /// The empty regions that the table had before it took orphans.
    DatanodeDropRegions(Vec<Route>),
}

#[derive(Serialize, Deserialize)]
struct Request {
    /// The table id of the orphans to take.
    from: Option<TableId>,
    /// The restored procedures that had the table locked.
    abandoned: Vec<ProcedureId>,
    /// The regions that other procedures were working on.
    claimed: Vec<RegionId>,
}

/// A definition of the table, and those of its sequences that only a procedure's plan has.
struct Definition {
    table: Arc<Table>,
    sequences: Vec<Object>,
}

pub(crate) struct AdoptTable {
    state: Arc<TermState>,
    stored: Stored,
}

fn regions(routes: &[Route]) -> Vec<RegionId> {
    routes.iter().map(|route| route.region).collect()
}

impl AdoptTable {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::AdoptTable";

    pub(crate) fn new(
        table: QualifiedName,
        from: Option<TableId>,
        abandoned: Vec<ProcedureId>,
        claimed: Vec<RegionId>,
        state: &Arc<TermState>,
    ) -> Self {
        Self { state: state.clone(), stored: Stored { table, step: Step::Adopt(Request { from, abandoned, claimed }) } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read_any(1..=DUMP_VERSION)? })
    }

    /// A drop of the table. Its locks cover all that an adoption can change: referring tables, sequences and jobs.
    fn drop_task(&self) -> Task {
        let tables = DropObjects { names: vec![self.stored.table.clone()], if_exists: true, cascade: true };
        let is_dropped =
            self.state.catalog.read().catalog.table(&self.stored.table).is_some_and(|it| it.dropped.is_some());
        Task::PurgeTable(PurgeTable { tables, scope: if is_dropped { PurgeScope::Dropped } else { PurgeScope::Live } })
    }

    /// The catalog's definition, and then those that stopped procedures had planned, which know of new defaults.
    async fn definitions(&self, context: &mut Context, request: &Request) -> Vec<Definition> {
        let (name, key) = (&self.stored.table, table_key(&self.stored.table));
        let stored = self.state.catalog.read().catalog.table(name).cloned();
        let mut details = Vec::new();
        for id in &request.abandoned {
            let keys =
                context.procedure(*id).await.ok().and_then(|info| Some(info.detail.as_ref()?.poison_keys.clone()));
            details.extend(keys.into_iter().flatten().filter(|own| own.key == key).map(|own| own.detail));
        }
        details.extend(context.poisons().into_iter().filter(|poison| poison.key == key).map(|poison| poison.detail));
        let mut definitions = Vec::from_iter(stored.clone().map(|table| Definition { table, sequences: Vec::new() }));
        for detail in &details {
            let planned = PoisonDetail::glimpse(detail).planned;
            let Some((Object::Table(table), sequences)) = planned.split_first() else { continue };
            let is_ahead = |table: &Arc<Table>| {
                stored.as_ref().is_none_or(|known| known.id == table.id && known.region_version < table.region_version)
            };
            definitions
                .extend(is_ahead(table).then(|| Definition { table: table.clone(), sequences: sequences.to_vec() }));
        }
        definitions
    }

    /// Stages the adoption, and returns the regions that the table gives up for it.
    async fn on_adopt(&self, context: &mut Context, request: &Request) -> Result<Vec<Route>, StepError> {
        let (state, name) = (&self.state, &self.stored.table);
        let mut definitions = self.definitions(context, request).await;
        let own = definitions.first().map(|known| known.table.clone());
        let takes_orphans = own.as_ref().is_none_or(|own| request.from.is_some_and(|from| from != own.id));
        let own_routes = own.as_ref().map_or(Vec::new(), |own| own.routes.clone());
        let inventory = inventory(state, None).await?;
        if let Some(own) = own.as_ref().filter(|own| !takes_orphans && inventory.serving_beside(own).is_some()) {
            return self.release_repartitioned(context, own).map(|()| Vec::new());
        }
        let known_routes = match takes_orphans {
            false => own_routes.clone(),
            true if definitions.is_empty() && request.from.is_none() && self.has_only_a_poison(context, &inventory) => {
                return self.stage(context, Vec::new(), Vec::new()).map(|()| Vec::new());
            }
            true => orphans::find(state, &inventory, name, request.from, &request.claimed)?,
        };
        let copies: Vec<_> = known_routes.iter().filter_map(|route| inventory.truth(*route)).collect();
        let held = copies.iter().filter_map(|held| held.report.schema.as_ref()).max_by_key(|schema| schema.version);
        let Some(schema) = held else { return self.adopt_absence(context, &known_routes).map(|()| Vec::new()) };

        if takes_orphans {
            self.check_hosts(&inventory, definitions.first().map(|own| &*own.table), &known_routes)?;
        }
        let given_up = if takes_orphans { self.require_empty(&inventory, own_routes).await? } else { Vec::new() };
        let is_reached = |known: &Definition| !takes_orphans && known.table.region_version <= schema.version;
        let best = definitions.iter().rposition(is_reached).unwrap_or(0);
        let Definition { table, sequences } = match definitions.is_empty() {
            false => definitions.swap_remove(best),
            true => {
                let table = orphans::guess(name, schema, known_routes.len())?;
                context.warn(format!("table {name} has no defaults, comments or foreign keys: regions keep none"));
                Definition { table: Arc::new(table), sequences: Vec::new() }
            }
        };
        let mut routes = self.routes(context, &inventory, &known_routes);
        if takes_orphans {
            orphans::arrange(state, &table, &copies, &mut routes).await?;
        }
        let table = self.keep_anew(context, table);
        let adoption = metasrv_plan::adopt(
            &state.catalog.snapshot(),
            &table,
            &sequences,
            schema,
            routes,
            &mut LiveEnvironment::new(state),
        );
        let (edits, warnings) = adoption.map_err(common::refusal)?;
        let change = Change { edits, ..Change::default() };
        let adopted = change.table(schema.table).cloned().unwrap_or(table);
        settle_regions(state, context, name, &copies, schema).await?;
        if takes_orphans {
            self.take_in_rows(&adopted, &copies).await?;
        }
        self.stage(context, change.edits, warnings).map(|()| given_up)
    }

    /// Whether the name's poison is all that is left of it, as after a drop that finished since the backup.
    fn has_only_a_poison(&self, context: &Context, inventory: &Inventory) -> bool {
        let poison = context.poisons().into_iter().find(|poison| poison.key == table_key(&self.stored.table));
        let is_gone = |route: &Route| inventory.copies(route.region).is_empty();
        poison.is_some_and(|poison| PoisonDetail::glimpse(&poison.detail).regions.iter().all(is_gone))
    }

    /// A table none of whose regions is anywhere was dropped, unless a lost node explains that.
    fn adopt_absence(&self, context: &mut Context, routes: &[Route]) -> Result<(), StepError> {
        let name = &self.stored.table;
        if routes.iter().all(|route| self.state.nodes.address(route.node).is_none()) {
            context.warn(format!("every region of table {name} was on a node that was removed. See: metasrv verify"));
            return self.stage(context, Vec::new(), Vec::new());
        }
        let mut fold = Fold::new(self.state.catalog.snapshot(), 1);
        let dropped =
            fold.add(&self.drop_task(), 0, &mut LiveEnvironment::new(&self.state)).map_err(common::refusal)?;
        context.warn(format!("no datanode holds table {name} any more, so it is gone from the catalog too"));
        self.stage(context, fold.finish().edits, dropped.warnings)
    }

    /// Regions do not know their table's partition rule, so those of a later one are adopted as orphans are.
    fn release_repartitioned(&self, context: &mut Context, table: &Table) -> Result<(), StepError> {
        let mut fold = Fold::new(self.state.catalog.snapshot(), 1);
        let dropped =
            fold.add(&self.drop_task(), 0, &mut LiveEnvironment::new(&self.state)).map_err(common::refusal)?;
        context.warn(format!(
            "table {} was repartitioned after the backup. Its rows are untouched, and it has left the catalog. Create it \
             as it is now, and run: {} --from {}",
            table.own_name(),
            adopt_command(&table.own_name()),
            table.id
        ));
        self.stage(context, fold.finish().edits, dropped.warnings)
    }

    /// A dropped table that has changed since the backup was most likely brought back, so its time starts again.
    fn keep_anew(&self, context: &mut Context, mut table: Arc<Table>) -> Arc<Table> {
        if let Some(dropped) = &mut Arc::make_mut(&mut table).dropped {
            dropped.at_micros = self.state.now_micros();
            let name = &self.stored.table;
            context.warn(format!(
                "table {name} was dropped when the backup was made. To use it, run: UNDROP TABLE {name}"
            ));
        }
        table
    }

    /// A logical table stays in the regions where it was created, so a physical table must take its orphans first.
    fn check_hosts(&self, inventory: &Inventory, own: Option<&Table>, orphans: &[Route]) -> Result<(), StepError> {
        let name = &self.stored.table;
        if let Some(logical) = self.state.catalog.read().catalog.logical_tables(name).next() {
            return Err(StepError::refused(format!(
                "logical table {} lives in the regions that table {name} would give up. Run {}, adopt {name}, and \
                 then create it again",
                logical.name,
                if logical.dropped.is_some() { "PURGE TABLE on it" } else { "DROP TABLE ... PURGE on it" }
            )));
        }
        let hosts_one = |held: &&Held| orphans.iter().any(|route| held.report.hosted.contains(&route.region));
        let is_own = |held: &&Held| own.is_none_or(|own| own.hosts().contains(&held.route.region));
        match inventory.all().filter(hosts_one).find(|held| !is_own(held)) {
            None => Ok(()),
            Some(host) => Err(StepError::refused(format!(
                "the orphans live in region {}, where table {name} does not. Adopt their physical table first, and \
                 then create {name} on it. See: metasrv verify",
                host.route.region
            ))),
        }
    }

    async fn require_empty(&self, inventory: &Inventory, routes: Vec<Route>) -> Result<Vec<Route>, StepError> {
        match first_with_rows(&self.state, routes.iter().filter_map(|route| inventory.at(*route)).collect()).await? {
            None => Ok(routes),
            Some(_) => Err(StepError::refused(format!(
                "table {} has rows of its own, so it cannot take other regions. Adopt them under another name",
                self.stored.table
            ))),
        }
    }

    /// Where each region is. One that is nowhere keeps its route, for a plain repair to make it anew.
    fn routes(&self, context: &mut Context, inventory: &Inventory, known: &[Route]) -> Vec<Route> {
        let mut routes = Vec::new();
        for &Route { region, node } in known {
            let Some(found) = inventory.truth(Route { region, node }).map(|held| held.route) else {
                context.warn(format!("no node holds region {region}, which was on node {node}. See: metasrv verify"));
                routes.push(Route { region, node });
                continue;
            };
            for spare in inventory.copies(region).iter().filter(|held| held.route != found) {
                context.warn(format!(
                    "region {region} is on node {}, and node {} has a spare copy. Delete that with: metasrv region drop \
                     {region}",
                    found.node, spare.route.node
                ));
            }
            routes.push(found);
        }
        routes
    }

    /// Checks that orphans' rows lie where the table looks for them, and raises its sequences above them.
    async fn take_in_rows(&self, table: &Table, copies: &[&Held]) -> Result<(), StepError> {
        check_placement(&self.state, table, copies).await?;
        for sequence in sequences_of(&self.state, table) {
            let furthest = furthest_value(&self.state, &sequence, table).await?;
            self.state.sequences.raise(&sequence, furthest.as_slice());
            drop(self.state.sequences.store(&self.state.term, sequence.id)?);
        }
        Ok(())
    }

    fn stage(&self, context: &mut Context, mut edits: Vec<Edit>, warnings: Vec<String>) -> Result<(), StepError> {
        let key = table_key(&self.stored.table);
        for poison in context.poisons().iter().filter(|poison| poison.key == key) {
            edits.extend(self.state.removals_of(&PoisonDetail::glimpse(&poison.detail).cleanup.temporary));
        }
        check_size(&edits).map_err(common::refusal)?;
        warnings.into_iter().for_each(|warning| context.warn(warning));
        self.state.stage_change(context, edits, Vec::new());
        context.lift_poison(key);
        Ok(())
    }

    /// A client may have written to the old regions until the commit, and then they stay, as orphans.
    async fn on_datanode_drop_regions(&self, context: &mut Context, routes: &[Route]) -> Result<(), StepError> {
        let inventory = inventory(&self.state, Some(&regions(routes))).await?;
        if let Some(Route { region, .. }) = first_with_rows(&self.state, inventory.all().collect()).await? {
            context.warn(format!("the table's former region {region} got rows meanwhile. See: metasrv verify"));
            return Ok(());
        }
        let work = RegionWork::new(self.stored.table.clone(), routes.to_vec(), WorkAction::Drop);
        Ok(datanodes::drop_regions(&self.state, context, vec![&work]).await?)
    }
}

#[async_trait]
impl Procedure for AdoptTable {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.stored.step {
            Step::Adopt(_) => "Adopt",
            Step::DatanodeDropRegions(_) => "DatanodeDropRegions",
        }
    }

    /// An unreachable node is retried, since it may hold a region.
    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.stored.step {
            Step::Adopt(request) => {
                let given_up = self.on_adopt(context, request).await?;
                if !given_up.is_empty() {
                    context.pass_point_of_no_return();
                    self.stored.step = Step::DatanodeDropRegions(given_up);
                    return Ok(Status::next());
                }
            }
            Step::DatanodeDropRegions(routes) => self.on_datanode_drop_regions(context, routes).await?,
        }
        Ok(Status::done(json!({ "adopted": self.stored.table.to_string() })))
    }

    /// What it finished on regions had to be finished anyway, and the poison stays.
    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.stored)
    }

    fn lock_key(&self) -> LockKey {
        let locks = common::lock_key(metasrv_plan::locks(
            &self.state.catalog.snapshot(),
            [&self.drop_task()].into_iter(),
            false,
        ));
        let exists = self.state.catalog.read().catalog.table(&self.stored.table).is_some();
        match &self.stored.step {
            Step::Adopt(request) if !exists || request.from.is_some() => locks.exclusive(ORPHANS_LOCK),
            _ => locks,
        }
    }

    fn summary(&self) -> String {
        format!("adopt {} from the datanodes", self.stored.table)
    }

    fn subjects(&self) -> Vec<String> {
        vec![self.stored.table.to_string()]
    }

    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }
}
