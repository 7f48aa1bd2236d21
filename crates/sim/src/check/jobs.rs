//! Jobs at rest: each is wholly wired to the catalog's tables and has one actor, and no other left anything behind.

use std::collections::BTreeSet;

use metasrv_catalog::job::{Job, SinkFragment};
use metasrv_catalog::{Catalog, Object, Table};
use metasrv_types::FragmentId;

use crate::world::State;

/// A slot may stay only if one of `warnings` names it.
pub(crate) fn job_faults(catalog: &Catalog, state: &mut State, warnings: &[String]) -> Vec<String> {
    let up: Vec<_> = state.nodes.iter().filter(|node| node.up).map(|node| node.id).collect();
    up.iter().for_each(|node| state.run_actors(*node));
    let nodes = || state.nodes.iter().filter(|node| node.up);
    let mut faults: Vec<_> = catalog
        .jobs()
        .filter(|job| !is_wired(job, catalog))
        .map(|job| format!("job {} is miswired", job.name))
        .collect();
    let temporary = catalog.objects().filter(|it| matches!(it, Object::Job(job) if job.replaces.is_some()));
    faults.extend(temporary.map(|job| format!("the temporary {job} is left over")));

    let running = nodes().flat_map(|node| {
        let started = node.streams.actors.iter().filter(|(_, actor)| actor.epoch.is_some());
        started.map(|(id, actor)| (*id, node.id, actor.job.version))
    });
    let actors = catalog.jobs().filter_map(|job| Some((job.actor()?, job.node, job.version)));
    faults.extend(differences("actor", running.collect(), actors.collect()));

    let states = catalog.jobs().flat_map(|job| job.state_tables());
    let states = states.flat_map(|state| state.table.routes.iter().map(move |route| (route.region, state.id)));
    faults.extend(differences(
        "state table",
        nodes().flat_map(|node| node.streams.states.keys().copied()).collect(),
        states.collect(),
    ));

    let slots: BTreeSet<_> = catalog.jobs().filter_map(|job| Some(&job.source()?.split.as_ref()?.slot)).collect();
    let is_announced = |slot: &String| !slots.contains(slot) && warnings.iter().any(|warning| warning.contains(slot));
    faults.extend(differences("slot", state.slots.iter().filter(|slot| !is_announced(slot)).collect(), slots.clone()));
    faults
}

fn differences<T: Ord + std::fmt::Debug>(what: &str, found: BTreeSet<T>, expected: BTreeSet<T>) -> Vec<String> {
    let stray = found.difference(&expected).map(|stray| format!("{what} {stray:?} is left over"));
    stray.chain(expected.difference(&found).map(|missing| format!("{what} {missing:?} is missing"))).collect()
}

fn is_wired(job: &Job, catalog: &Catalog) -> bool {
    let is_current = |table: &Table| {
        catalog
            .table(&table.name)
            .is_some_and(|it| it.region_schema() == table.region_schema() && it.routes == table.routes)
    };
    let leads_to = |fragment: FragmentId, table: &Table| {
        is_current(table)
            && catalog.job(&table.name).and_then(|job| job.fragments.last()).is_some_and(|last| last.id == fragment)
    };
    let sink_follows = match (job.sink(), job.merge()) {
        (Some(SinkFragment::Table { downstream, table, .. }), _) => leads_to(*downstream, table),
        (Some(SinkFragment::Jsonl { schema, .. }), Some(merge)) => {
            schema.refresh_through.is_none_or(|version| version == merge.table.region_version)
        }
        _ => true,
    };
    let source_holds = job
        .source()
        .is_none_or(|reader| catalog.source_by_id(reader.source).is_some_and(|it| it.connection == reader.connection));
    sink_follows
        && source_holds
        && job.materialize().is_none_or(|fragment| is_current(&fragment.table))
        && job.merge().is_none_or(|merge| leads_to(merge.upstream, &merge.table))
}
