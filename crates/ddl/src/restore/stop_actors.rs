//! StopActors: ends the actors that the lost store started on some nodes, and moves ids past those that the nodes use.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::StreamAction;
use metasrv_catalog::region::RegionErrorKind;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::NodeId;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::DUMP_VERSION;
use crate::datanodes;
use crate::limits::{MAX_REPORTED_ID, RESTORE_ID_GAP};
use crate::state::{TermState, node_resource};

#[derive(Serialize, Deserialize)]
struct Stored {
    nodes: Vec<NodeId>,
    /// Of their regions and tables.
    highest_id: u64,
}

pub(super) struct StopActors {
    state: Arc<TermState>,
    stored: Stored,
}

impl StopActors {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::StopActors";

    pub(super) fn new(nodes: Vec<NodeId>, highest_id: u64, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), stored: Stored { nodes, highest_id } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), stored: dump.read_any(1..=DUMP_VERSION)? })
    }
}

#[async_trait]
impl Procedure for StopActors {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "StopActors"
    }

    /// An unreachable node is retried. One that was removed, or runs no jobs, has no actors.
    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let (mut highest_id, mut stops) = (self.stored.highest_id, Vec::new());
        for &node in &self.stored.nodes {
            let actors = match datanodes::actors_on(&self.state, node).await {
                Err(error) if error.kind == RegionErrorKind::Failed => Vec::new(),
                actors => actors
                    .map_err(|error| StepError::unreachable(node_resource(node), format!("node {node}: {error}")))?,
            };
            for actor in actors {
                let job = actor.job;
                if self.state.catalog.read().catalog.job_by_id(job).is_none() {
                    context.warn(format!("stopped job {job} on node {node}, which was created after the backup"));
                }
                highest_id =
                    [job.0, actor.actor.0].into_iter().filter(|id| *id <= MAX_REPORTED_ID).fold(highest_id, u64::max);
                stops.push((node, StreamAction::Stop { job, actor: actor.actor }));
            }
        }
        let stopped = stops.len();
        datanodes::send_all(&self.state, context, stops).await?;
        // What was created and dropped again after the backup is on no node, so the gap is for its ids.
        self.state.catalog.skip_ids_below(highest_id + RESTORE_ID_GAP);
        self.state.stage_ids(context);
        Ok(Status::done(json!({ "stopped_actors": stopped, "next_id": self.state.catalog.first_free_id() })))
    }

    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.stored)
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn summary(&self) -> String {
        "stop the actors from before the restore".into()
    }
}
