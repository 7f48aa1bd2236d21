//! Tables, and where their regions lie.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::{Catalog, Table};
use metasrv_ddl::{Finding, Leader, NodeInfo};
use metasrv_plan::table_key;
use metasrv_types::{NodeId, QualifiedName};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{Visit, concerns, hosts};
use crate::console::limits::{MAX_CONCERNS, MAX_SEARCHES};
use crate::grpc::catalog;
use crate::grpc::refusal::Result;

type Nodes = BTreeMap<NodeId, NodeInfo>;

static SEARCHES: Semaphore = Semaphore::const_new(MAX_SEARCHES);

pub(super) fn nodes(leader: &Leader) -> Result<Nodes> {
    Ok(leader.nodes()?.into_iter().map(|node| (node.id, node)).collect())
}

/// A node as the holder of a region.
pub(super) fn host(id: NodeId, nodes: &Nodes) -> Value {
    let state = nodes.get(&id).map_or("removed", |node| if node.alive { "alive" } else { "down" });
    json!({ "id": id.to_string(), "state": state })
}

/// A search may look at every name, which is too long for a thread that also renews the lease.
pub(super) async fn list(visit: Visit) -> Result<Value> {
    let permit = SEARCHES.acquire().await;
    let search = move || {
        let _permit = permit;
        search(&visit)
    };
    tokio::task::spawn_blocking(search).await?
}

fn search(visit: &Visit) -> Result<Value> {
    let wanted = visit.optional::<String>("search")?.unwrap_or_default().replace('"', "").to_lowercase();
    let node = visit.optional("node")?.map(NodeId);
    let (nodes, procedures) = (nodes(&visit.leader)?, visit.leader.procedures());
    let poisons = procedures.poisons()?.into_iter().filter(|poison| !procedures.is_live(poison.procedure_id));
    let poisoned: BTreeSet<_> = poisons.map(|poison| poison.key).collect();
    let mut buffer = String::new();
    let matches = |table: &&Table| {
        node.is_none_or(|node| table.routes.iter().any(|route| route.node == node))
            && (wanted.is_empty() || spell(&table.name, &mut buffer).contains(&wanted))
    };
    let row = |table: &Table| {
        json!({
            "name": table.name.to_string(),
            "version": table.version,
            "columns": table.columns.len(),
            "spread": spread(table, &nodes),
            "poisoned": poisoned.contains(&table_key(&table.name)),
        })
    };
    let ids: Vec<_> = nodes.keys().map(ToString::to_string).collect();
    visit.leader.read(|catalog, _| {
        let tables = visit.slice("offset", by_name(catalog).filter(matches), row)?;
        Ok(json!({ "tables": tables, "total": catalog.table_count(), "nodes": ids }))
    })?
}

fn by_name(catalog: &Catalog) -> impl Iterator<Item = &Table> {
    let schemas = catalog.databases().flat_map(|database| catalog.schemas(&database.name));
    schemas.flat_map(|schema| catalog.tables_in(&schema.name)).map(|table| &**table)
}

/// The name in lower case and without quotes. Commits wait during a search, so the usual name allocates nothing.
fn spell<'a>(name: &QualifiedName, buffer: &'a mut String) -> &'a str {
    buffer.clear();
    buffer.extend([&name.database, ".", &name.schema, ".", &name.name]);
    match buffer.is_ascii() {
        true => buffer.make_ascii_lowercase(),
        false => *buffer = buffer.to_lowercase(),
    }
    buffer.retain(|character| character != '"');
    buffer
}

/// How many of its regions each node holds.
fn spread(table: &Table, nodes: &Nodes) -> Value {
    let mut counts = BTreeMap::<_, usize>::new();
    table.routes.iter().for_each(|route| *counts.entry(route.node).or_default() += 1);
    counts.into_iter().map(|(node, regions)| json!({ "node": host(node, nodes), "regions": regions })).collect()
}

pub(super) fn one(visit: &Visit) -> Result<Value> {
    let name: QualifiedName = visit.required("name")?;
    let (table, jobs) = visit.leader.read(|catalog, _| {
        catalog::table(catalog, &name).map(|table| {
            let running = catalog.jobs_using(table.id.into()).filter(|job| job.actor().is_some());
            let names: Vec<_> = running.map(|job| job.name.to_string()).collect();
            (table, names)
        })
    })??;
    let (nodes, key) = (nodes(&visit.leader)?, table_key(&name));
    let poison = visit.leader.procedures().poisons()?.into_iter().find(|poison| poison.key == key);
    let removed: BTreeMap<_, _> = visit.leader.removed_hosts()?.into_iter().collect();
    let findings = visit.leader.known_findings()?;
    let fault = |id: NodeId| {
        let is_relevant = |found: &&Finding| found.node == id && found.table.as_ref().is_none_or(|it| *it == name);
        findings.iter().find(is_relevant).map(|found| concerns::storage(visit, found.clone()))
    };
    let trouble = |id: NodeId| match nodes.get(&id) {
        Some(node) => fault(id).or_else(|| (!node.alive).then(|| hosts::silent(visit, node))),
        None => Some(hosts::removed(visit, id, *removed.get(&id)?)),
    };
    let holders: BTreeSet<_> = table.routes.iter().map(|route| route.node).collect();
    let troubles = holders.into_iter().filter_map(trouble).take(MAX_CONCERNS);
    let concerns: Vec<_> = troubles.chain(poison.map(|poison| concerns::poison(visit, &poison))).collect();
    let regions = visit.slice("regions", catalog::placements(&table, &nodes), |region| {
        let node = host(NodeId(region.node_id), &nodes);
        json!({ "id": region.id.to_string(), "node": node, "address": region.address, "location": region.location })
    })?;
    let columns = visit.slice("columns", &table.columns, |column| {
        json!({
            "name": column.name,
            "type": column.data_type.to_string(),
            "nullable": !column.not_null,
            "default": column.default.as_ref().map(ToString::to_string),
        })
    })?;
    Ok(json!({
        "name": name.to_string(),
        "id": table.id.to_string(),
        "version": table.version,
        "comment": table.comment,
        "partition": table.partition.to_string(),
        "physical": table.physical.as_ref().map(|physical| physical.name.to_string()),
        "primaryKey": table.primary_key().map(|key| key.columns.join(", ")),
        "jobs": jobs,
        "concerns": concerns,
        "spread": spread(&table, &nodes),
        "regions": regions,
        "columns": columns,
    }))
}
