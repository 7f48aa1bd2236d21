//! `node`, `leader`, `server list`, `freeze`, `rebalance` and `region migrate`.

use std::convert::Infallible;

use metasrv_client::v1::{
    DrainNodeRequest, EngineKind, FreezeRequest, Leader, ListNodesRequest, MigrateRegionRequest, RebalanceRequest,
    RemoveNodeRequest, Server, UndrainNodeRequest, UnfreezeRequest,
};
use serde::Serialize;
use serde_json::json;

use super::follow::start_and_follow;
use super::{Context, qualified};
use crate::args::{NodeArgs, SubmitArgs};
use crate::error::{Error, Result};
use crate::limits::QUIET_WAIT;
use crate::output::{Listed, listing, note, one_line, size};

#[derive(Serialize)]
struct NodeLine {
    id: u64,
    address: String,
    alive: bool,
    regions: u64,
    engine: &'static str,
    drained: bool,
    condition: Option<String>,
    bytes: Option<u64>,
    version: Option<String>,
}

impl Listed for NodeLine {
    const HEADER: &'static [&'static str] =
        &["ID", "ADDRESS", "ENGINE", "ALIVE", "REGIONS", "DRAINED", "BYTES", "VERSION", "CONDITION"];

    fn cells(&self) -> Vec<String> {
        let alive = if self.alive { "yes" } else { "NO" };
        let drained = match (self.drained, self.regions) {
            (false, _) => "no",
            (true, 0) => "yes",
            (true, _) => "partly",
        };
        let (id, regions) = (self.id.to_string(), self.regions.to_string());
        vec![
            id,
            self.address.clone(),
            self.engine.into(),
            alive.into(),
            regions,
            drained.into(),
            size(self.bytes),
            self.version.clone().unwrap_or_default(),
            self.condition.clone().unwrap_or_default(),
        ]
    }
}

pub(super) fn engine_name(engine: EngineKind) -> &'static str {
    match engine {
        EngineKind::Sqlite => "sqlite",
        EngineKind::Postgres => "postgres",
        _ => "other",
    }
}

pub(super) async fn nodes(context: &Context) -> Result {
    let when_empty = format!("no datanodes. Start one with: {} datanode --id 1 --engine sqlite:DIR", context.program);
    context.output.list(&node_lines(context).await?, &when_empty)
}

pub(super) async fn node_lines(context: &Context) -> Result<Vec<impl Listed>> {
    let nodes =
        context.read(context.client.list_nodes(ListNodesRequest { with_bytes: true })).await?.into_iter().map(|node| {
            NodeLine {
                engine: engine_name(node.engine()),
                id: node.id,
                address: node.address,
                alive: node.alive,
                regions: node.regions,
                drained: node.drained,
                condition: Some(node.condition).filter(|condition| !condition.is_empty()),
                bytes: node.bytes,
                version: Some(node.version).filter(|version| !version.is_empty()),
            }
        });
    Ok(nodes.collect())
}

pub(super) async fn migrate_region(context: &Context, region_id: u64, node_id: u64, args: SubmitArgs) -> Result {
    let request = |options| MigrateRegionRequest { region_id, node_id, options: Some(options) };
    start_and_follow(context, args, async |options| context.client.migrate_region(request(options)).await).await
}

pub(super) async fn drain_node(context: &Context, NodeArgs { node: node_id, submit }: NodeArgs) -> Result {
    let send = async |options| context.client.drain_node(DrainNodeRequest { node_id, options: Some(options) }).await;
    start_and_follow(context, submit, send).await
}

pub(super) async fn undrain_node(context: &Context, NodeArgs { node: node_id, submit }: NodeArgs) -> Result {
    let send =
        async |options| context.client.undrain_node(UndrainNodeRequest { node_id, options: Some(options) }).await;
    start_and_follow(context, submit, send).await
}

pub(super) async fn remove_node(
    context: &Context,
    NodeArgs { node: node_id, submit }: NodeArgs,
    lose_data: bool,
) -> Result {
    let request = |options| RemoveNodeRequest { node_id, lose_data, options: Some(options) };
    start_and_follow(context, submit, async |options| context.client.remove_node(request(options)).await).await
}

#[derive(Serialize)]
struct MoveLine {
    region: u64,
    table: String,
    from: u64,
    to: u64,
    bytes: u64,
}

impl Listed for MoveLine {
    const HEADER: &'static [&'static str] = &["REGION", "TABLE", "FROM NODE", "TO NODE", "BYTES"];

    fn cells(&self) -> Vec<String> {
        let [region, from, to] = [self.region, self.from, self.to].map(|id| id.to_string());
        vec![region, self.table.clone(), from, to, size(Some(self.bytes))]
    }
}

pub(super) async fn rebalance(context: &Context, dry_run: bool, submit: SubmitArgs) -> Result {
    let moves = context.read(context.client.plan_rebalance()).await?.into_iter().map(|planned| MoveLine {
        region: planned.region_id,
        table: qualified(planned.table.as_ref()),
        from: planned.from_node_id,
        to: planned.to_node_id,
        bytes: planned.bytes,
    });
    let (moves, when_even) = (Vec::from_iter(moves), "no move would make the nodes more even");
    if dry_run {
        return context.output.list(&moves, when_even);
    }
    note(if moves.is_empty() { when_even.to_owned() } else { listing(&moves) });
    let send = async |options| context.client.rebalance(RebalanceRequest { options: Some(options) }).await;
    start_and_follow(context, submit, send).await
}

pub(super) async fn freeze(context: &Context, reason: String, submit: SubmitArgs) -> Result {
    let send = async |options| context.client.freeze(FreezeRequest { reason, options: Some(options) }).await;
    start_and_follow(context, submit, send).await
}

pub(super) async fn unfreeze(context: &Context, submit: SubmitArgs) -> Result {
    let send = async |options| context.client.unfreeze(UnfreezeRequest { options: Some(options) }).await;
    start_and_follow(context, submit, send).await
}

#[derive(Serialize)]
struct ServerLine {
    address: String,
    alive: bool,
    leader: bool,
    version: String,
}

impl Listed for ServerLine {
    const HEADER: &'static [&'static str] = &["ADDRESS", "ALIVE", "LEADER", "VERSION"];

    fn cells(&self) -> Vec<String> {
        let (alive, leader) = (if self.alive { "yes" } else { "NO" }, if self.leader { "yes" } else { "no" });
        vec![self.address.clone(), alive.into(), leader.into(), self.version.clone()]
    }
}

pub(super) async fn servers(context: &Context) -> Result {
    let line = |Server { address, alive, leader, version }| ServerLine { address, alive, leader, version };
    let lines: Vec<_> = context.read(context.client.servers()).await?.into_iter().map(line).collect();
    context.output.list(&lines, "no servers")
}

pub(super) async fn leader(context: &Context) -> Result {
    print_leader(context, &context.read(context.client.leader()).await?)
}

pub(super) async fn resign(context: &Context) -> Result {
    let former = context.change(context.client.resign()).await?;
    note(format_args!("{} resigned from term {}", one_line(&former.address), former.term));
    let no_successor = |error| Error::unfinished(format!("no successor yet: {error}"));
    print_leader(context, &context.read(context.client.leader()).await.map_err(no_successor)?)
}

fn print_leader(context: &Context, leader: &Leader) -> Result {
    let Leader { address, term, trouble } = leader;
    let item = json!({ "address": address, "term": term, "trouble": Some(trouble).filter(|text| !text.is_empty()) });
    context.output.item(&item, format_args!("{} leads, in term {term}", one_line(address)))?;
    warn_of_stall(leader);
    Ok(())
}

/// Runs beside a command, which would otherwise wait in silence while the leader cannot write.
pub(super) async fn report_stalls(context: &Context) -> Infallible {
    let mut last_trouble = String::new();
    loop {
        tokio::time::sleep(QUIET_WAIT).await;
        if let Ok(leader) = context.client.leader().await
            && leader.trouble != last_trouble
        {
            warn_of_stall(&leader);
            last_trouble = leader.trouble;
        }
    }
}

fn warn_of_stall(leader: &Leader) {
    if !leader.trouble.is_empty() {
        note(format_args!("warning: the leader cannot store any change: {}", one_line(&leader.trouble)));
    }
}
