//! The space that regions take. Nodes are asked when it is wanted, so that no heartbeat grows with the regions.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use metasrv_types::{NodeId, RegionId};

use super::within;
use crate::Sizes;
use crate::limits::CONCURRENT_CALLS;
use crate::state::TermState;

/// Asks each live node about these of its regions, or about all. A node that does not say in time is left out.
pub(crate) async fn measure(
    state: &TermState,
    mut wanted: BTreeMap<NodeId, Option<Vec<RegionId>>>,
    limit: Duration,
) -> BTreeMap<NodeId, Sizes> {
    let alive = state.nodes.alive();
    wanted.retain(|node, _| alive.contains(node));
    let ask = |(node, regions): (NodeId, Option<Vec<RegionId>>)| async move {
        let address = state.nodes.address(node)?;
        let sizes = within(limit, state.datanodes.measure(&address, &state.cluster_id, node, regions.as_deref())).await;
        Some((node, sizes.ok()?))
    };
    futures::stream::iter(wanted).map(ask).buffered(CONCURRENT_CALLS).filter_map(std::future::ready).collect().await
}
