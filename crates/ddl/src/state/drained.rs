//! The stored marks that keep new regions and actors off nodes.

use std::sync::Arc;

use metasrv_kv::WriteBatch;
use metasrv_plan::{PlanError, PlanErrorKind};
use metasrv_procedure::{Context, ProcedureId};
use metasrv_types::NodeId;

use super::nodes::Nodes;
use super::{TermState, stored};

impl Nodes {
    /// The last procedure that drained the node, unless it was undrained since.
    pub(crate) fn drained_by(&self, node: NodeId) -> Option<ProcedureId> {
        self.drained.lock().get(&node).copied()
    }

    pub(crate) fn is_drained(&self, node: NodeId) -> bool {
        self.drained_by(node).is_some()
    }

    /// The live nodes that take new regions.
    pub(crate) fn open(&self) -> Vec<NodeId> {
        self.alive().into_iter().filter(|node| !self.is_drained(*node)).collect()
    }

    /// Why nothing can be placed, if live nodes are there and every one is drained.
    pub(crate) fn all_drained(&self) -> Option<PlanError> {
        let node = self.alive().into_iter().next().filter(|_| self.open().is_empty())?;
        let message = format!("every live datanode is drained. Start another, or run: metasrv node undrain {node}");
        Some(PlanError::new(PlanErrorKind::NoDatanode, message))
    }

    /// Whether a procedure has chosen the node for a region that the catalog does not show yet.
    pub(crate) fn is_being_placed_on(&self, node: NodeId) -> bool {
        self.placing.lock().get(&node).is_some_and(|count| *count > 0)
    }
}

impl TermState {
    /// Sets or lifts the node's mark, with the step's checkpoint.
    pub(crate) fn stage_drained(self: &Arc<Self>, context: &mut Context, node: NodeId, by: Option<ProcedureId>) {
        let (mut batch, key) = (WriteBatch::new(), stored::key(stored::DRAINED_NODES, node.0));
        match by {
            Some(procedure) => batch.put(key, stored::encode(&procedure)),
            None => batch.delete(key),
        };
        let state = self.clone();
        batch.on_applied(move || {
            let mut drained = state.nodes.drained.lock();
            match by {
                Some(procedure) => drained.insert(node, procedure),
                None => drained.remove(&node),
            };
        });
        context.stage(batch);
    }
}
