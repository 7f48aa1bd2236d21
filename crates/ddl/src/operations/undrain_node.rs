//! UndrainNode: lets a drained node take regions and actors again. Nothing moves back by itself.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::NodeId;
use serde_json::json;

use super::remove_node::node_lock;
use crate::common::{DUMP_VERSION, refuse};
use crate::state::TermState;

pub(crate) struct UndrainNode {
    state: Arc<TermState>,
    node: NodeId,
}

impl UndrainNode {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::UndrainNode";

    pub(crate) fn new(node: NodeId, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), node }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self::new(dump.read_any(1..=DUMP_VERSION)?, state))
    }
}

#[async_trait]
impl Procedure for UndrainNode {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "UndrainNode"
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let node = self.node;
        if self.state.nodes.address(node).is_none() {
            return Err(refuse(PlanErrorKind::NotFound, format!("there is no node {node}. See: metasrv node list")));
        }
        self.state.stage_drained(context, node, None);
        Ok(Status::done(json!({ "node": node, "changed": self.state.nodes.is_drained(node) })))
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.node)
    }

    fn lock_key(&self) -> LockKey {
        node_lock(self.node)
    }

    fn summary(&self) -> String {
        format!("undrain node {}", self.node)
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
