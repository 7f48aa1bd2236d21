//! The first page: what needs attention, and the cluster in figures.

use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Visit, concerns, jobs, now_ms, procedures};
use crate::console::Chart;
use crate::console::limits::{CHART_PERIOD_MS, DATANODES_TIMEOUT, EXAMINED_PER_STATE, MAX_CONCERNS};
use crate::grpc::cluster;
use crate::grpc::refusal::Result;

pub(super) async fn page(visit: &Visit, chart: &Chart, address: &str) -> Result<Value> {
    let leader = &visit.leader;
    let (jobs, unreachable, sizes, servers) = tokio::join!(
        timeout(DATANODES_TIMEOUT, leader.jobs()),
        timeout(DATANODES_TIMEOUT, leader.unreachable_nodes()),
        timeout(DATANODES_TIMEOUT, leader.node_sizes()),
        cluster::servers(leader, address),
    );
    let (sizes, servers) = (sizes.unwrap_or_default(), servers?);
    let (jobs, unreachable) = (jobs.ok().transpose()?, unreachable.ok());
    let (oldest, nodes) = (leader.procedures().oldest(EXAMINED_PER_STATE)?, leader.nodes()?);
    let groups = concerns::all(visit, &oldest, &servers, &nodes, jobs.as_deref(), unreachable.as_deref())?;
    let node_rows = nodes.iter().map(|node| {
        json!({
            "id": node.id.to_string(),
            "address": node.address,
            "engine": node.engine.to_string(),
            "alive": node.alive,
            "drained": node.drained,
            "regions": node.regions,
            "bytes": sizes.get(&node.id).map(|sizes| sizes.total),
            "version": node.version,
        })
    });
    let server_rows = servers
        .iter()
        .map(|it| json!({ "address": it.address, "alive": it.alive, "leader": it.leader, "version": it.version }));
    Ok(json!({
        "groups": groups,
        "servers": server_rows.collect::<Value>(),
        "dropped": leader.read(|catalog, _| catalog.dropped_count())?,
        "nodes": node_rows.collect::<Value>(),
        "tables": leader.read(|catalog, _| catalog.table_count())?,
        "live": procedures::live_counts(visit)?,
        "oldest": oldest.iter().take(MAX_CONCERNS).map(procedures::brief).collect::<Value>(),
        "jobs": jobs.map(|jobs| jobs::totals(&jobs)),
        "periodMs": CHART_PERIOD_MS,
        "periods": chart.until(now_ms()).iter().map(|ends| json!([ends.done, ends.other])).collect::<Value>(),
    }))
}
