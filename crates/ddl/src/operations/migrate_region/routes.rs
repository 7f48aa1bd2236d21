//! What a move locks and changes in the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::{FragmentKind, Job, MaterializeFragment, MergeFragment, SinkFragment};
use metasrv_catalog::{Catalog, Edit, Object, Route, Table};
use metasrv_plan::{Lock, table_locks};
use metasrv_types::{NodeId, QualifiedName, RegionId};

pub(crate) fn owner(catalog: &Catalog, region: RegionId) -> Option<NodeId> {
    let routes = &catalog.table_by_region(region)?.routes;
    routes.iter().find(|route| route.region == region).map(|route| route.node)
}

/// The table's locks, which every change of a logical table shares, and those of the jobs that hold its routes.
pub(crate) fn locks(catalog: &Catalog, table: &QualifiedName) -> Vec<Lock> {
    let jobs = catalog.table(table).into_iter().flat_map(|table| catalog.jobs_using(table.id.into()));
    jobs.map(|job| &job.name).chain([table]).flat_map(|name| table_locks(catalog, name)).collect()
}

/// The edits that route each region's group to its node, in its tables and in every job that names it.
pub(crate) fn reroute(catalog: &Catalog, routes: &[Route]) -> Vec<Edit> {
    let (mut tables, mut nodes) = (BTreeMap::new(), BTreeMap::new());
    for Route { region, node } in routes {
        for (table, route) in catalog.region_group(*region) {
            tables.insert(table.id, table);
            nodes.insert(route.region, *node);
        }
    }
    let point = |table: &mut Arc<Table>| {
        for route in &mut Arc::make_mut(table).routes {
            route.node = nodes.get(&route.region).copied().unwrap_or(route.node);
        }
    };
    let jobs: BTreeMap<_, _> =
        tables.keys().flat_map(|id| catalog.jobs_using((*id).into())).map(|job| (job.id, job)).collect();
    let tables = tables.into_values().map(|table| {
        let mut moved = Arc::new(Table { version: table.version + 1, ..Table::clone(table) });
        point(&mut moved);
        Object::Table(moved)
    });
    let jobs = jobs.into_values().map(|job| {
        let mut job = Job { version: job.version + 1, ..Job::clone(job) };
        tables_in(&mut job).for_each(point);
        Object::Job(Arc::new(job))
    });
    tables.chain(jobs).map(Edit::Put).collect()
}

fn tables_in(job: &mut Job) -> impl Iterator<Item = &mut Arc<Table>> {
    job.fragments.iter_mut().filter_map(|fragment| match &mut fragment.kind {
        FragmentKind::Materialize(MaterializeFragment { table, .. })
        | FragmentKind::Merge(MergeFragment { table, .. })
        | FragmentKind::Sink(SinkFragment::Table { table, .. }) => Some(table),
        FragmentKind::Source(_) | FragmentKind::Project(_) | FragmentKind::Sink(_) => None,
    })
}
