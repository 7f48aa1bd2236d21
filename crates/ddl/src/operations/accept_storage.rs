//! AcceptStorage: ends a state of the store or of a node's storage on an operator's word. It deletes nothing.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::NodeId;
use serde_json::json;

use super::remove_node::node_lock;
use crate::common::{DUMP_VERSION, refuse};
use crate::state::TermState;

pub(crate) struct AcceptStorage {
    state: Arc<TermState>,
    /// `None` is the store.
    node: Option<NodeId>,
}

impl AcceptStorage {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::AcceptStorage";

    pub(crate) fn new(node: Option<NodeId>, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), node }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::new(dump.read_any(1..=DUMP_VERSION)?, state))
    }
}

#[async_trait]
impl Procedure for AcceptStorage {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "AcceptStorage"
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let state = &self.state;
        let Some(node) = self.node else {
            return Ok(Status::done(json!({ "changed": state.stage_store_acceptance(context) })));
        };
        if state.nodes.address(node).is_none() && !state.nodes.is_removed(node) {
            return Err(refuse(PlanErrorKind::NotFound, format!("there is no node {node}. See: metasrv node list")));
        }
        let changed = state.stage_node_acceptance(context, node);
        if changed && !state.nodes.alive().contains(&node) {
            context.warn(format!("start node {node}, and repair each table that `metasrv verify` then names"));
        }
        Ok(Status::done(json!({ "node": node, "changed": changed })))
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.node)
    }

    fn lock_key(&self) -> LockKey {
        self.node.map_or_else(LockKey::new, node_lock)
    }

    fn summary(&self) -> String {
        self.node
            .map_or("accept the store as it is".into(), |node| format!("accept the storage of node {node} as it is"))
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
