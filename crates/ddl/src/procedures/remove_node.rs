//! RemoveNode: forgets a datanode that will never return, so that nothing waits for it any longer.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::NodeId;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use serde_json::json;

use super::DUMP_VERSION;
use crate::state::TermState;

pub(crate) struct RemoveNode {
    state: Arc<TermState>,
    node: NodeId,
}

impl RemoveNode {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::RemoveNode";

    pub(crate) fn new(node: NodeId, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), node }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::new(dump.read(DUMP_VERSION)?, state))
    }
}

#[async_trait]
impl Procedure for RemoveNode {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "RemoveNode"
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let node = self.node;
        if self.state.nodes.address(node).is_none() {
            return Err(StepError::refused(format!("there is no node {node}. See: metasrv node list")));
        }
        // A node that has only just stopped still counts as alive, so ask it.
        if self.state.nodes.alive().contains(&node) && self.state.answers_probe(node).await {
            return Err(StepError::refused(format!(
                "node {node} is alive, and removing it loses its regions. Stop it first"
            )));
        }
        let regions = self.state.catalog.read().catalog.region_counts().get(&node).copied().unwrap_or(0);
        if regions > 0 {
            context
                .warn(format!("{regions} regions were on node {node}, and their rows are lost. See: metasrv verify"));
        }
        self.state.stage_node_removal(context, node);
        Ok(Status::done(json!({ "node": node, "lost_regions": regions })))
    }

    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.node)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new().exclusive(format!("node/{}", self.node))
    }

    fn summary(&self) -> String {
        format!("remove node {}", self.node)
    }
}
