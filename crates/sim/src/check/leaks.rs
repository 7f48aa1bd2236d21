//! A cluster at rest: the catalog equals the datanodes, and nothing is left over.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::{Catalog, Object, Route};
use metasrv_ddl::Leader;
use metasrv_kv::WriteBatch;
use metasrv_procedure::Filter;

use crate::Cluster;
use crate::world::{Node, State};

/// It ends with a handover to a server that has no copy of the catalog, so that the rest is judged on what was stored.
pub(crate) async fn at_rest(cluster: &Cluster) {
    let leader = cluster.leader().await;
    let mut failures = held_by(&leader);
    let mut all = Filter::default();
    all.limit = usize::MAX;
    let ended = leader.procedures().list(&all).await.expect("the term is current");
    let warnings: Vec<_> = ended.iter().flat_map(|info| info.warnings.clone()).collect();
    let followers = std::mem::take(&mut cluster.world.lock().followers);
    leader.term().resign().await;
    // An empty write waits for the new term's tidying.
    let tidied = cluster.ask(async |leader| leader.term().commit(WriteBatch::new()).await).await;
    failures.extend(tidied.err().map(|error| error.to_string()));
    let catalog = cluster.catalog().await;
    cluster.set_followers(followers);

    failures.extend(super::job_faults(&catalog, &mut cluster.world.lock(), &warnings));
    let State { nodes, ledger, journal, .. } = &mut *cluster.world.lock();
    failures.extend(regions_differing(&catalog, nodes));
    failures.extend(catalog.objects().filter(|it| !is_whole(it, &catalog)).map(|it| format!("{it} dangles")));
    let keys: BTreeSet<_> = ledger.copy.keys().map(|key| key.trim_start_matches("data/")).collect();
    let blobs: Vec<_> = ledger.copy.values().filter_map(|value| value.strip_prefix(b"\xffblob:")).collect();
    let is_of_value = |key: &str| key.split('/').nth(1).is_some_and(|blob| blobs.contains(&blob.as_bytes()));
    let leaked = keys.iter().filter(|key| !belongs(key, &catalog) && !is_of_value(key));
    failures.extend(leaked.map(|key| format!("store key {key} leaked")));
    let count = |prefix| keys.iter().filter(|key| key.starts_with(prefix)).count();
    if count("procedure/finished/") != count("procedure/index/") {
        failures.push("finished procedures and their index differ in number".into());
    }
    failures.into_iter().for_each(|failure| journal.violation(failure));
}

fn held_by(leader: &Leader) -> Vec<String> {
    let procedures = leader.procedures();
    let locks = procedures.locks().expect("the term is current").into_iter();
    let poisons = procedures.poisons().expect("the term is current").into_iter();
    locks.map(|lock| format!("{lock:?} leaked")).chain(poisons.map(|poison| format!("still {poison}"))).collect()
}

fn regions_differing(catalog: &Catalog, nodes: &[Node]) -> Vec<String> {
    let mut held = BTreeMap::new();
    for node in nodes.iter().filter(|node| node.up) {
        let states = node.entries.iter().filter_map(|(region, entry)| Some((*region, entry.state.as_ref()?)));
        held.extend(states.map(|(region, state)| (Route { region, node: node.id }, state)));
    }
    let mut failures = Vec::new();
    for table in catalog.tables() {
        let schema = table.region_schema();
        for route in &table.routes {
            match held.remove(route) {
                Some(state) if *state.schema == schema && state.prepared.is_none() && state.moving.is_none() => {}
                state => failures.push(format!("{route:?} of {} should hold {schema:?}: {state:?}", table.name)),
            }
        }
    }
    failures.extend(held.keys().map(|route| format!("{route:?} is an orphan")));
    failures
}

/// Whether all that the object refers to exists, as the object knows it.
fn is_whole(object: &Object, catalog: &Catalog) -> bool {
    match object {
        Object::Database(_) => true,
        Object::Schema(schema) => catalog.database(&schema.name.database).is_some(),
        Object::Enum(definition) => catalog.schema(&definition.name.schema_name()).is_some(),
        Object::Source(source) => catalog.schema(&source.name.schema_name()).is_some(),
        Object::Job(job) => catalog.job(&job.name) == Some(job),
        Object::Sequence(sequence) => sequence.owner.is_none_or(|owner| {
            catalog.table_by_id(owner.table).is_some_and(|table| table.column_by_id(owner.column).is_some())
        }),
        Object::Table(table) => {
            let mut enums = table.columns.iter().filter_map(|column| column.data_type.enum_ref());
            let mut sequences = table.columns.iter().flat_map(|column| &column.default).flat_map(|it| it.sequences());
            let is_hosted =
                |(route, host): (&Route, _)| catalog.region_group(host).first().map(|it| it.1.node) == Some(route.node);
            catalog.table(&table.name) == Some(table)
                && table.routes.iter().zip(table.hosts().iter().copied()).all(is_hosted)
                && enums.all(|used| {
                    catalog
                        .enum_type(&used.name)
                        .filter(|it| it.id == used.id)
                        .map_or(table.dropped.is_some(), |it| it.labels == used.labels)
                })
                && sequences.all(|name| catalog.sequence(name).is_some())
        }
    }
}

/// Whether the key has a reason to exist with no procedure live and nothing poisoned.
fn belongs(key: &str, catalog: &Catalog) -> bool {
    const LASTING: &[&str] = &[
        "ddl/change/",
        "ddl/cluster",
        "ddl/drained-node/",
        "ddl/epochs",
        "ddl/findings",
        "ddl/large-changes",
        "ddl/next-id",
        "ddl/node/",
        "ddl/removed-node/",
        "ddl/restore/",
        "ddl/revision",
        "ddl/servers",
        "ddl/values-served",
        "procedure/counters",
        "procedure/finished/",
        "procedure/index/",
    ];
    let object = ["ddl/object/", "ddl/sequence-position/", "ddl/sequence-restart/"];
    match object.iter().find_map(|prefix| key.strip_prefix(prefix)) {
        Some(id) => id.parse().is_ok_and(|id| catalog.object(metasrv_types::ObjectId(id)).is_some()),
        None => LASTING.iter().any(|prefix| key.starts_with(prefix)),
    }
}
