//! The one client of the datanodes. A call that changes anything takes the step's [`Context`], for its fence.

mod cleanup;
mod errors;
mod jobs;
mod moves;
mod regions;
mod shards;
mod sizes;
mod sources;

use std::collections::BTreeMap;
use std::time::Duration;

use metasrv_catalog::Route;
use metasrv_catalog::region::{Fence, RegionError, RegionErrorKind};
use metasrv_procedure::{Context, StepError};
use metasrv_types::{NodeId, RegionId};

pub(crate) use self::cleanup::{Cleanup, clean_up};
pub(crate) use self::errors::{Answer, CallError, place, refusal_of};
pub(crate) use self::jobs::{
    actors_on, attach, build_actor, detach, provision, seal, send_all, start_actors, stop_actors, try_build,
};
pub(crate) use self::moves::{
    Move, Order, check_can_move, copy, drop_copies, drop_moved, end_move, move_call, move_call_timeout, move_calls,
    moving_regions, routes_on, send_orders, source_address, undo_move,
};
pub(crate) use self::regions::{
    Work, answers_probe, change_id, dispatch, dispatch_for, drop_regions, exchange_marks, inspect, inspect_data,
    inspect_node, inspect_routes, require_droppable, scan, shut_out_late_calls,
};
pub(crate) use self::shards::{ask_about_site, ask_node_about_site};
pub(crate) use self::sizes::measure;
pub(crate) use self::sources::{Undescribed, describe};
use crate::state::TermState;

pub(crate) fn by_node(routes: &[Route]) -> BTreeMap<NodeId, Vec<RegionId>> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for route in routes {
        nodes.entry(route.node).or_default().push(route.region);
    }
    nodes
}

fn address(state: &TermState, node: NodeId) -> Result<String, RegionError> {
    state.nodes.address(node).ok_or_else(|| {
        let message = format!(
            "node {node} was removed. If its storage is left, run `metasrv node accept {node}` and start it. If not, \
             drop the table, or start an empty node {node} and repair it"
        );
        RegionError::new(RegionErrorKind::Failed, message)
    })
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, RegionError>>) -> Result<T, RegionError> {
    let late = |_| RegionError::new(RegionErrorKind::Unavailable, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, call).await.map_err(late)?
}

/// A new fence, and the floor that goes with it.
pub(crate) async fn fences(context: &mut Context) -> Result<(Fence, Fence), StepError> {
    let permit = context.fence().await?;
    Ok((Fence { term: permit.term, sequence: permit.sequence }, Fence { term: permit.term, sequence: permit.floor }))
}
