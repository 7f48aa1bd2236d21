//! What a move locks and changes in the catalog.

use std::sync::Arc;

use metasrv_catalog::job::{FragmentKind, Job, MaterializeFragment, MergeFragment, SinkFragment};
use metasrv_catalog::{Catalog, Edit, Object, Table};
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

/// The edits that route a region's group to `node`, in its tables and in every job that names it.
pub(crate) fn reroute(catalog: &Catalog, region: RegionId, node: NodeId) -> Vec<Edit> {
    let point = |table: &mut Arc<Table>, region| {
        if let Some(index) = table.routes.iter().position(|route| route.region == region) {
            Arc::make_mut(table).routes[index].node = node;
        }
    };
    let mut edits = Vec::new();
    for (table, route) in catalog.region_group(region) {
        let mut moved = Arc::new(Table { version: table.version + 1, ..Table::clone(table) });
        point(&mut moved, route.region);
        edits.push(Edit::Put(Object::Table(moved)));
        for job in catalog.jobs_using(table.id.into()) {
            let mut job = Job { version: job.version + 1, ..Job::clone(job) };
            tables_in(&mut job).for_each(|table| point(table, route.region));
            edits.push(Edit::Put(Object::Job(Arc::new(job))));
        }
    }
    edits
}

fn tables_in(job: &mut Job) -> impl Iterator<Item = &mut Arc<Table>> {
    job.fragments.iter_mut().filter_map(|fragment| match &mut fragment.kind {
        FragmentKind::Materialize(MaterializeFragment { table, .. })
        | FragmentKind::Merge(MergeFragment { table, .. })
        | FragmentKind::Sink(SinkFragment::Table { table, .. }) => Some(table),
        FragmentKind::Source(_) | FragmentKind::Project(_) | FragmentKind::Sink(_) => None,
    })
}
