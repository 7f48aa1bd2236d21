//! Calls about a fleet's site, which any datanode can serve.

use metasrv_catalog::fleet::{Cause, ShardCall, ShardReply, ShardRequest, Stop};
use metasrv_catalog::job::Connection;
use metasrv_catalog::region::RegionErrorKind;
use metasrv_types::{NodeId, ObjectId};

use super::{address, within};
use crate::limits::{SHARD_CALL_NODES, SHARD_CALL_TIMEOUT};
use crate::state::TermState;

/// Tries the node that last served the site, and then others. Every leader tries them in the same order, so that a new
/// one finds the transaction that its predecessor staged.
pub(crate) async fn ask_about_site(
    state: &TermState,
    fleet: ObjectId,
    connection: &Connection,
    request: impl Fn() -> ShardRequest,
) -> Result<(NodeId, ShardReply), Stop> {
    let (mut nodes, site) = (state.nodes.alive_for_jobs(), (fleet, connection.clone()));
    let turn = connection.url.bytes().map(usize::from).sum::<usize>() % nodes.len().max(1);
    nodes.rotate_left(turn);
    let host = state.fleets.hosts.lock().get(&site).copied();
    nodes.sort_by_key(|node| Some(*node) != host);
    let mut failure =
        Stop::new(Cause::Unreachable, "no datanode is alive to reach it. Start one with: metasrv datanode");
    let mut is_from_site = false;
    for node in nodes.into_iter().take(SHARD_CALL_NODES) {
        match ask_node_about_site(state, node, fleet, connection, request()).await {
            // Another node may hold the secret, or have a route.
            Ok(ShardReply::Stopped(stop)) if stop.cause == Cause::Unreachable => (failure, is_from_site) = (stop, true),
            Ok(ShardReply::Stopped(stop)) => return Err(stop),
            Ok(reply) => {
                state.fleets.hosts.lock().insert(site, node);
                return Ok((node, reply));
            }
            Err(stop) if stop.cause != Cause::Unreachable => return Err(stop),
            Err(stop) if !is_from_site => failure = stop,
            Err(_) => {}
        }
    }
    Err(failure)
}

/// An error is about the node, and a reply that has stopped is about the site.
pub(crate) async fn ask_node_about_site(
    state: &TermState,
    node: NodeId,
    fleet: ObjectId,
    connection: &Connection,
    request: ShardRequest,
) -> Result<ShardReply, Stop> {
    let is_survey = matches!(request, ShardRequest::Survey(_));
    let limit = if is_survey { state.options.procedures.step_timeout } else { SHARD_CALL_TIMEOUT };
    let call = ShardCall { cluster_id: state.cluster_id.clone(), node, fleet, connection: connection.clone(), request };
    let asking = async { within(limit, state.datanodes.shards(&address(state, node)?, call)).await };
    asking.await.map_err(|error| {
        let cause = match error.kind {
            RegionErrorKind::StaleTerm => Cause::Fenced(state.term.number() + 1),
            _ => Cause::Unreachable,
        };
        Stop::new(cause, format!("node {node}: {error}"))
    })
}
