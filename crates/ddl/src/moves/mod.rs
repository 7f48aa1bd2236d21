//! The leader's side of moving a region, apart from its procedures: calls, routes, and settling a move that stopped.
//!
//! The catalog's route alone says who owns a region. The source is sealed before the route changes, and the target is
//! activated after, so whoever finds a move half done reads the route and goes on from there.

mod calls;
mod routes;
mod settle;

use metasrv_types::{NodeId, QualifiedName, RegionId};
pub(crate) use routes::{locks, owner, reroute};
use serde::{Deserialize, Serialize};
pub(crate) use settle::Settled;

/// One region, with the logical regions that it hosts, on its way between two nodes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Move {
    /// By which the regions know it.
    pub(crate) id: String,
    pub(crate) table: QualifiedName,
    pub(crate) region: RegionId,
    pub(crate) from: NodeId,
    pub(crate) to: NodeId,
}
