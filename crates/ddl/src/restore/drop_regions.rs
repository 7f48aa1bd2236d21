//! DropRegions: deletes the copies of regions that no table routes to, when an operator asks.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::{RegionWork, Route, WorkAction};
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::{QualifiedName, RegionId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::inventory::{Held, Inventory, inventory};
use super::mark::adopt_command;
use crate::common::{self, DUMP_VERSION};
use crate::datanodes;
use crate::state::TermState;

/// Held by all who give orphans to a table or delete them.
pub(super) const ORPHANS_LOCK: &str = "orphan-regions";

#[derive(Serialize, Deserialize)]
enum Step {
    /// `in_use` is any of the regions that another procedure was working on at submission.
    Prepare {
        regions: Vec<RegionId>,
        in_use: Option<RegionId>,
    },
    DatanodeDropRegions(Vec<RegionWork>),
}

pub(crate) struct DropRegions {
    state: Arc<TermState>,
    step: Step,
}

impl DropRegions {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::DropRegions";

    pub(crate) fn new(mut regions: Vec<RegionId>, in_use: Option<RegionId>, state: &Arc<TermState>) -> Self {
        regions.sort_unstable();
        regions.dedup();
        Self { state: state.clone(), step: Step::Prepare { regions, in_use } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), step: dump.read_any(1..=DUMP_VERSION)? })
    }

    /// The spare copies of one region. A table's region has some only while the copy at its route is in order.
    fn spares(&self, context: &Context, inventory: &Inventory, region: RegionId) -> Result<RegionWork, String> {
        let table = self.state.catalog.read().catalog.table_by_region(region).cloned();
        let mut routes: Vec<Route> = inventory.copies(region).iter().map(|held| held.route).collect();
        let Some(table) = table else {
            let table = QualifiedName::new("none", "none", "orphan");
            let work = (!routes.is_empty()).then_some(RegionWork::new(table, routes, WorkAction::Drop));
            return work.ok_or_else(|| format!("no node holds region {region}. See: metasrv verify"));
        };
        if let Some(poison) = context.poisons().iter().find(|poison| poison.key == table_key(&table.name)) {
            return Err(poison.to_string());
        }
        let mut own = table.routes.iter().filter(|route| route.region == region);
        if !routes.is_empty() && !own.any(|route| inventory.at(*route).is_some_and(|held| held.serves())) {
            let (name, adopt) = (&table.name, adopt_command(&table.name));
            return Err(format!(
                "region {region} is not where table {name} has it, so a copy may be its last. Run: {adopt}"
            ));
        }
        routes.retain(|route| !table.routes.contains(route));
        if routes.is_empty() {
            return Err(format!(
                "region {region} is no orphan: it belongs to table {}, and goes with DROP TABLE",
                table.name
            ));
        }
        Ok(RegionWork::new(table.name.clone(), routes, WorkAction::Drop))
    }
}

/// Refuses to drop a physical region unless the logical ones in it are dropped too.
fn spare_hosted(inventory: &Inventory, works: &[RegionWork]) -> Result<(), StepError> {
    let routes: BTreeSet<_> = works.iter().flat_map(|work| &work.routes).collect();
    for Held { route, report } in inventory.all().filter(|held| routes.contains(&held.route)) {
        if let Some(logical) = report.hosted.iter().find(|&&region| !routes.contains(&Route { region, ..*route })) {
            return Err(StepError::refused(format!(
                "region {} holds the rows of logical region {logical}. Adopt both, or name both. See: metasrv verify",
                route.region
            )));
        }
    }
    Ok(())
}

#[async_trait]
impl Procedure for DropRegions {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare { .. } => "Prepare",
            Step::DatanodeDropRegions(_) => "DatanodeDropRegions",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Prepare { in_use: Some(region), .. } => Err(StepError::refused(format!(
                "a procedure is working on region {region}. See: metasrv procedure list"
            ))),
            Step::Prepare { regions, .. } => {
                let inventory = inventory(&self.state, Some(regions)).await?;
                let works = regions.iter().map(|region| self.spares(context, &inventory, *region));
                let works = works.collect::<Result<Vec<_>, _>>().map_err(StepError::refused)?;
                spare_hosted(&inventory, &works)?;
                self.step = Step::DatanodeDropRegions(works);
                context.pass_point_of_no_return();
                Ok(Status::next())
            }
            // An unreachable node is retried. A refusal pauses, since there is no way back.
            Step::DatanodeDropRegions(works) => {
                datanodes::drop_regions(&self.state, context, works.iter().collect()).await?;
                Ok(Status::done(json!({ "dropped": works.iter().flat_map(|work| &work.routes).collect::<Vec<_>>() })))
            }
        }
    }

    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn lock_key(&self) -> LockKey {
        let Step::Prepare { regions, .. } = &self.step else { return LockKey::new() };
        let cached = self.state.catalog.read();
        let tables = regions.iter().filter_map(|region| cached.catalog.table_by_region(*region));
        common::lock_key(tables.flat_map(|table| metasrv_plan::table_locks(&cached.catalog, &table.name)).collect())
            .exclusive(ORPHANS_LOCK)
    }

    fn summary(&self) -> String {
        let Step::Prepare { regions, .. } = &self.step else { return String::new() };
        format!("drop orphan region {}", regions.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
    }
}
