//! What the datanodes hold, wherever the catalog thinks it is.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt};
use metasrv_catalog::region::{MovePhase, RegionReport};
use metasrv_catalog::{Route, Table};
use metasrv_procedure::StepError;
use metasrv_types::{NodeId, RegionId, TableId};

use crate::datanodes;
use crate::limits::CONCURRENT_CALLS;
use crate::state::{TermState, node_resource};

/// One node's copy of a region.
pub(super) struct Held {
    pub(super) route: Route,
    pub(super) report: RegionReport,
}

impl Held {
    /// Whether it takes writes, and so may have rows that no other copy has.
    pub(super) fn serves(&self) -> bool {
        self.report.schema.is_some() && matches!(self.phase(), None | Some(MovePhase::Leaving))
    }

    pub(super) fn phase(&self) -> Option<MovePhase> {
        self.report.moving.as_ref().map(|moving| moving.phase)
    }
}

/// By region, and the regions that serve for each table.
#[derive(Default)]
pub(super) struct Inventory(BTreeMap<RegionId, Vec<Held>>, BTreeMap<TableId, Vec<RegionId>>);

impl Inventory {
    pub(super) fn all(&self) -> impl Iterator<Item = &Held> {
        self.0.values().flatten()
    }

    pub(super) fn copies(&self, region: RegionId) -> &[Held] {
        self.0.get(&region).map_or(&[], Vec::as_slice)
    }

    pub(super) fn at(&self, route: Route) -> Option<&Held> {
        self.copies(route.region).iter().find(|held| held.route == route)
    }

    /// A region that serves for the table, at a later version, and that it does not have.
    pub(super) fn serving_beside(&self, table: &Table) -> Option<RegionId> {
        let own: BTreeSet<_> = table.routes.iter().map(|route| route.region).collect();
        let is_later = |held: &Held| held.report.schema.as_ref().is_some_and(|it| it.version > table.region_version);
        let mut serving = self.1.get(&table.id)?.iter().copied();
        serving.find(|region| !own.contains(region) && self.copies(*region).iter().any(is_later))
    }

    /// The copy that has the region's rows. If none serves, a move's sealed source and its complete copy are equal.
    pub(super) fn truth(&self, route: Route) -> Option<&Held> {
        let whole = self.copies(route.region).iter().filter(|held| held.report.schema.is_some());
        let whole = whole.filter(|held| held.phase() != Some(MovePhase::Incoming));
        whole.max_by_key(|held| (held.serves(), held.route == route, held.phase() == Some(MovePhase::Sealed)))
    }
}

fn silent(node: NodeId, error: impl std::fmt::Display) -> StepError {
    let way_on = format!("Start it, or only if its storage is lost run: metasrv node remove {node} --lose-data");
    StepError::unreachable(node_resource(node), format!("node {node} did not answer: {error}. {way_on}"))
}

/// Asks every node about these regions, or about all. Any node may have the only copy, so each must answer.
pub(super) async fn inventory(state: &TermState, regions: Option<&[RegionId]>) -> Result<Inventory, StepError> {
    let nodes = state.nodes.list(&BTreeMap::new()).into_iter().map(|node| node.id).collect();
    inventory_of(state, nodes, regions).await
}

pub(super) async fn inventory_of(
    state: &TermState,
    nodes: Vec<NodeId>,
    regions: Option<&[RegionId]>,
) -> Result<Inventory, StepError> {
    let looks = futures::stream::iter(nodes).map(|node| async move {
        datanodes::inspect_node(state, node, regions)
            .await
            .map(|reports| (node, reports))
            .map_err(|error| silent(node, error))
    });
    let mut inventory = Inventory::default();
    for (node, reports) in looks.buffered(CONCURRENT_CALLS).try_collect::<Vec<_>>().await? {
        for report in reports {
            let route = Route { region: report.region, node };
            let held = Held { route, report };
            if let Some(schema) = held.report.schema.as_ref().filter(|_| held.serves()) {
                inventory.1.entry(schema.table).or_default().push(route.region);
            }
            inventory.0.entry(route.region).or_default().push(held);
        }
    }
    Ok(inventory)
}

/// A logical region that no table has, and whose rows would go with this one.
pub(super) fn hosted_orphan(state: &TermState, host: &RegionReport) -> Option<RegionId> {
    let cached = state.catalog.read();
    host.hosted.iter().copied().find(|region| cached.catalog.table_by_region(*region).is_none())
}

/// The first of these that has a row, hosts an orphan, or has data that cannot be read to tell.
pub(super) async fn first_with_rows(state: &TermState, copies: Vec<&Held>) -> Result<Option<Route>, StepError> {
    for held in copies {
        match &held.report.schema {
            _ if hosted_orphan(state, &held.report).is_some() => return Ok(Some(held.route)),
            Some(schema) if held.serves() && datanodes::scan(state, held.route, schema.version, |_| false).await? => {}
            _ => return Ok(Some(held.route)),
        }
    }
    Ok(None)
}
