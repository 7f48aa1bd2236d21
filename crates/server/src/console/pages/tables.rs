//! Tables, and where their regions lie.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::{Catalog, Table};
use metasrv_ddl::{Finding, Leader, NodeInfo, Sizes};
use metasrv_explain::{Move, constraint_text, identity_text, index_text, shell_word};
use metasrv_plan::table_key;
use metasrv_types::{NodeId, QualifiedName};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Visit, concerns, hosts};
use crate::console::limits::{DATANODES_TIMEOUT, MAX_CONCERNS, MAX_SEARCHES};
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
pub(super) async fn in_background<I: Send + 'static, T: Send + 'static>(
    input: I,
    search: impl FnOnce(I) -> T + Send + 'static,
) -> Result<T> {
    let permit = SEARCHES.acquire().await;
    let search = move || {
        let _permit = permit;
        search(input)
    };
    Ok(tokio::task::spawn_blocking(search).await?)
}

pub(super) async fn list(visit: Visit) -> Result<Value> {
    let leader = visit.leader.clone();
    let (mut page, shown) = in_background(visit, |visit| search(&visit)).await??;
    add_sizes(&leader, &mut page["tables"], &shown).await;
    Ok(page)
}

/// Sizes that the nodes do not tell in time are left out.
async fn sizes(leader: &Leader, tables: &[Arc<Table>]) -> BTreeMap<NodeId, Sizes> {
    timeout(DATANODES_TIMEOUT, catalog::sizes_of(leader, tables)).await.unwrap_or_default()
}

/// `slice` has a row for each of the tables.
async fn add_sizes(leader: &Leader, slice: &mut Value, tables: &[Arc<Table>]) {
    let sizes = sizes(leader, tables).await;
    for (index, table) in tables.iter().enumerate() {
        slice["rows"][index]["bytes"] = json!(catalog::table_bytes(table, &sizes));
    }
}

pub(super) async fn dropped(visit: &Visit) -> Result<Value> {
    let (catalog, nodes) = (visit.leader.read(|catalog, _| catalog.clone())?, nodes(&visit.leader)?);
    let mut shown = Vec::new();
    let mut page = visit.slice("offset", catalog.dropped_tables(), |table| {
        shown.push(table.clone());
        let at = table.dropped.as_ref().map_or(0, |dropped| dropped.at_micros / 1_000);
        let command = |verb: &str| format!("sql {}", shell_word(&format!("{verb} TABLE {}", table.name)));
        json!({
            "name": table.own_name().to_string(),
            "keptAs": table.name.to_string(),
            "at": at,
            "until": at + visit.leader.keep_dropped().as_millis() as i64,
            "spread": spread(table, &nodes),
            "moves": visit.moves([Move::new("Bring it back", command("UNDROP")), Move::new("Free its space", command("PURGE"))]),
        })
    })?;
    add_sizes(&visit.leader, &mut page, &shown).await;
    Ok(page)
}

/// Returns the page, and the tables on it.
fn search(visit: &Visit) -> Result<(Value, Vec<Arc<Table>>)> {
    let wanted = visit.optional::<String>("search")?.unwrap_or_default().replace('"', "").to_lowercase();
    let node = visit.optional("node")?.map(NodeId);
    let (nodes, procedures) = (nodes(&visit.leader)?, visit.leader.procedures());
    let poisons = procedures.poisons()?.into_iter().filter(|poison| !procedures.is_live(poison.procedure_id));
    let poisoned: BTreeSet<_> = poisons.map(|poison| poison.key).collect();
    let mut buffer = String::new();
    let matches = |table: &&Arc<Table>| {
        node.is_none_or(|node| table.routes.iter().any(|route| route.node == node))
            && (wanted.is_empty() || spell(&table.name, &mut buffer).contains(&wanted))
    };
    let mut shown = Vec::new();
    let row = |table: &Arc<Table>| {
        shown.push(table.clone());
        json!({
            "name": table.name.to_string(),
            "version": table.version,
            "columns": table.columns.len(),
            "spread": spread(table, &nodes),
            "poisoned": poisoned.contains(&table_key(&table.name)),
        })
    };
    let ids: Vec<_> = nodes.keys().map(ToString::to_string).collect();
    let catalog = visit.leader.read(|catalog, _| catalog.clone())?;
    let tables = visit.slice("offset", by_name(&catalog).filter(matches), row)?;
    Ok((
        json!({ "tables": tables, "total": catalog.table_count(), "dropped": catalog.dropped_count(), "nodes": ids }),
        shown,
    ))
}

fn by_name(catalog: &Catalog) -> impl Iterator<Item = &Arc<Table>> {
    let schemas = catalog.databases().flat_map(|database| catalog.schemas(&database.name));
    schemas.flat_map(|schema| catalog.tables_in(&schema.name))
}

/// The name in lower case and without quotes. The usual name allocates nothing.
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

pub(super) async fn one(visit: &Visit) -> Result<Value> {
    let name: QualifiedName = visit.required("name")?;
    let (table, jobs) = visit.leader.read(|catalog, _| {
        catalog::table(catalog, &name).map(|table| {
            let running = catalog.jobs_using(table.id.into()).filter(|job| job.actor().is_some());
            let names: Vec<_> = running.map(|job| job.name.to_string()).collect();
            (table, names)
        })
    })??;
    let sizes = sizes(&visit.leader, std::slice::from_ref(&table)).await;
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
    let regions = visit.slice("regions", catalog::placements(&table, &nodes, &sizes), |region| {
        let node = host(NodeId(region.node_id), &nodes);
        json!({ "id": region.id.to_string(), "node": node, "address": region.address, "location": region.location, "bytes": region.bytes })
    })?;
    let columns = visit.slice("columns", &table.columns, |column| {
        json!({
            "name": column.name,
            "type": column.data_type.to_string(),
            "nullable": !column.not_null,
            "default": column.default.as_ref().map(ToString::to_string),
            "identity": column.identity.map(identity_text),
            "comment": column.comment,
        })
    })?;
    let constraints = visit.slice(
        "constraints",
        &table.constraints,
        |it| json!({ "name": it.name, "definition": constraint_text(it), "comment": it.comment }),
    )?;
    let indexes = visit.slice(
        "indexes",
        &table.indexes,
        |it| json!({ "name": it.name, "definition": index_text(it), "comment": it.comment }),
    )?;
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
        "constraints": constraints,
        "indexes": indexes,
        "bytes": catalog::table_bytes(&table, &sizes),
        "isDropped": table.dropped.is_some(),
    }))
}
