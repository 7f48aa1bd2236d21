//! RemoveNode: forgets a datanode that will never return, so that nothing waits for it any longer, or one that a
//! drain has emptied.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::NodeId;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::drain_node::{in_flux_on, jobs_running_on};
use crate::common::DUMP_VERSION;
use crate::datanodes;
use crate::state::TermState;

pub(crate) struct RemoveNode {
    state: Arc<TermState>,
    node: NodeId,
    lose_data: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Removal {
        node: NodeId,
        lose_data: bool,
    },
    /// From format 1, where every removal gave the rows up.
    Node(NodeId),
}

pub(super) fn node_lock(node: NodeId) -> LockKey {
    LockKey::new().exclusive(format!("node/{node}"))
}

impl RemoveNode {
    pub(crate) const TYPE_NAME: &str = "metasrv-procedure::RemoveNode";

    pub(crate) fn new(node: NodeId, lose_data: bool, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), node, lose_data }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(match dump.read_any(1..=DUMP_VERSION)? {
            Stored::Removal { node, lose_data } => Self::new(node, lose_data, state),
            Stored::Node(node) => Self::new(node, true, state),
        })
    }

    /// What removing the node would cost, and how to avoid that. `None` if a drain has emptied it.
    fn loss(&self, context: &Context) -> Option<String> {
        let (node, state) = (self.node, &self.state);
        let is_empty = state.nodes.is_drained(node)
            && !state.nodes.is_being_placed_on(node)
            && in_flux_on(node, context).is_empty()
            && !state.catalog.read().catalog.region_counts().contains_key(&node);
        if !is_empty {
            return Some(format!("loses its regions. Empty it with: metasrv node drain {node}"));
        }
        let job = jobs_running_on(state, node).pop()?;
        Some(format!("stops job {}, which runs there. Drop that, or stop the node first", job.name))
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
        if let Some(loss) = self.loss(context)
            && self.state.nodes.alive().contains(&node)
            && datanodes::answers_probe(&self.state, node).await
        {
            return Err(StepError::refused(format!("node {node} is alive, and removing it {loss}")));
        }
        let regions = self.state.catalog.read().catalog.region_counts().get(&node).copied().unwrap_or(0);
        if regions > 0 && !self.lose_data {
            return Err(StepError::refused(format!(
                "node {node} holds {regions} regions, whose rows are nowhere else. Start it again, and empty it with \
                 `metasrv node drain {node}`. Only if its storage is lost, give them up with: metasrv node remove \
                 {node} --lose-data"
            )));
        }
        if regions > 0 {
            context.warn(format!(
                "{regions} regions were on node {node}, and their rows are lost. See: metasrv verify. If its storage \
                 turns up, take it back with: metasrv node accept {node}"
            ));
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
        Dump::new(DUMP_VERSION, &Stored::Removal { node: self.node, lose_data: self.lose_data })
    }

    fn lock_key(&self) -> LockKey {
        node_lock(self.node)
    }

    fn summary(&self) -> String {
        format!("remove node {}", self.node)
    }
}
