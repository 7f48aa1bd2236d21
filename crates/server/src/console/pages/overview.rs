//! The first page: what needs attention, and the cluster in figures.

use metasrv_procedure::limits::TALLY_MS;
use serde_json::{Value, json};

use super::{Visit, concerns, jobs, procedures};
use crate::console::limits::{JOBS_TIMEOUT, MAX_CONCERNS, SURVEYED_PER_STATE};
use crate::grpc::refusal::Result;

pub(super) async fn page(visit: &Visit) -> Result<Value> {
    let leader = &visit.leader;
    let jobs = tokio::time::timeout(JOBS_TIMEOUT, leader.jobs()).await.ok().transpose()?;
    let (survey, nodes) = (leader.procedures().survey(SURVEYED_PER_STATE)?, leader.nodes()?);
    let groups = concerns::all(visit, &survey, &nodes, jobs.as_deref())?;
    let node_rows = nodes.iter().map(|node| {
        json!({
            "id": node.id.to_string(),
            "address": node.address,
            "engine": node.engine.to_string(),
            "alive": node.alive,
            "drained": node.drained,
            "regions": node.regions,
        })
    });
    Ok(json!({
        "groups": groups,
        "nodes": node_rows.collect::<Value>(),
        "tables": leader.read(|catalog, _| catalog.table_count())?,
        "live": procedures::live_counts(visit)?,
        "oldest": survey.oldest.iter().take(MAX_CONCERNS).map(procedures::brief).collect::<Value>(),
        "jobs": jobs.map(|jobs| jobs::totals(&jobs)),
        "tallyMs": TALLY_MS,
        "tallies": survey.tallies.iter().map(|tally| json!([tally.done, tally.other])).collect::<Value>(),
    }))
}
