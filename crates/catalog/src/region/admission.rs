//! The rule by which a datanode refuses calls that are late, or meant for another node.

use metasrv_types::{NodeId, RegionId};
use serde::{Deserialize, Serialize};

use super::{Fence, RegionCall, RegionEntry, RegionError, RegionErrorKind, Transition};

/// A node's identity and its floor, the fence below which it refuses everything.
///
/// A node calls [`admit`](Self::admit) once for a call. Then, for each region, it reads the entry, asks for the
/// [`transition`](Self::transition), and stores the new entry atomically with the effect, letting nothing else touch
/// that region meanwhile. A higher term must be stored no later than the call's first effect, and the floor no later
/// than the removal of the entries that it no longer [`keeps`](Self::keeps).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    pub cluster_id: String,
    pub node: NodeId,
    /// Its term is the highest that the node has seen.
    pub floor: Fence,
}

impl Admission {
    pub fn new(cluster_id: impl Into<String>, node: NodeId) -> Self {
        Self { cluster_id: cluster_id.into(), node, floor: Fence::default() }
    }

    /// Refuses a request that is meant for another node.
    pub fn check_identity(&self, cluster_id: &str, node: NodeId) -> Result<(), RegionError> {
        if cluster_id == self.cluster_id && node == self.node {
            return Ok(());
        }
        let message = format!(
            "this is node {} of cluster {}, not node {node} of cluster {cluster_id}",
            self.node, self.cluster_id
        );
        Err(RegionError::new(RegionErrorKind::WrongNode, message))
    }

    /// Admits a call and raises the floor by it, or refuses it and changes nothing.
    pub fn admit(&mut self, call: &RegionCall) -> Result<(), RegionError> {
        self.check(call)?;
        let start_of_term = Fence { term: call.fence.term, sequence: 0 };
        self.floor = self.floor.max(call.floor.clamp(start_of_term, call.fence));
        Ok(())
    }

    /// Decides what an admitted call does to one region. An equal fence is a duplicate, and is let in.
    ///
    /// Read `entry` before `self`: a tombstone is gone only once the floor has passed it.
    pub fn transition(
        &self,
        call: &RegionCall,
        region: RegionId,
        entry: Option<&RegionEntry>,
    ) -> Result<Transition, RegionError> {
        // The floor may have risen while the call waited for its region.
        self.check(call)?;
        if let Some(entry) = entry.filter(|entry| call.fence < entry.fence) {
            let message = format!("fence {} is below fence {} of region {region}", call.fence, entry.fence);
            return Err(RegionError::new(RegionErrorKind::StaleFence, message));
        }
        Transition::of(call, region, entry)
    }

    /// Whether an entry must stay stored. A tombstone need not, once the floor refuses every call that it would.
    pub fn keeps(&self, entry: &RegionEntry) -> bool {
        entry.state.is_some() || entry.fence > self.floor
    }

    fn check(&self, call: &RegionCall) -> Result<(), RegionError> {
        self.check_identity(&call.cluster_id, call.node)?;
        let Self { node, floor, .. } = self;
        if call.fence.term < floor.term {
            let message = format!("term {} is over: node {node} has seen term {}", call.fence.term, floor.term);
            return Err(RegionError::new(RegionErrorKind::StaleTerm, message));
        }
        if call.fence < *floor {
            let message = format!("fence {} is below floor {floor} of node {node}", call.fence);
            return Err(RegionError::new(RegionErrorKind::StaleFence, message));
        }
        Ok(())
    }
}
