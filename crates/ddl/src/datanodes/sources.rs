//! Asking about a source, which only datanodes connect to.

use metasrv_catalog::job::{SourceDescription, SourceQuery};
use metasrv_catalog::region::RegionErrorKind;
use metasrv_plan::{PlanError, PlanErrorKind};
use metasrv_types::NodeId;

use super::errors::Gravity;
use super::{address, within};
use crate::limits::NODE_RESTART_WAIT;
use crate::state::TermState;

/// A source that these many nodes cannot describe is taken to be at fault.
const ATTEMPTS: usize = 3;

#[derive(Clone)]
pub(crate) struct Undescribed {
    pub refusal: PlanError,
    /// A node that did not answer. It may be the only one that holds the secret or reaches the source.
    pub silent: Option<NodeId>,
}

impl From<PlanError> for Undescribed {
    fn from(refusal: PlanError) -> Self {
        Self { refusal, silent: None }
    }
}

pub(crate) async fn describe(state: &TermState, query: &SourceQuery) -> Result<SourceDescription, Undescribed> {
    let (mut failures, mut nodes) = (Vec::new(), state.nodes.alive_for_jobs());
    nodes.extend(state.nodes.silent_within(NODE_RESTART_WAIT));
    for node in nodes.into_iter().take(ATTEMPTS) {
        let Ok(address) = address(state, node) else { continue };
        let limit = state.options.procedures.step_timeout / (ATTEMPTS as u32 + 1);
        match within(limit, state.datanodes.describe(&address, &state.cluster_id, node, query)).await {
            Ok(description) => return Ok(description),
            Err(error) => failures.push((node, error)),
        }
    }
    // Only bad data is the source's own fault. Any other refusal may be that node's, which says more than silence does.
    let is_final = failures.iter().any(|(_, error)| error.kind == RegionErrorKind::BadData);
    let silent = failures.iter().find(|(_, error)| !is_final && Gravity::of(error) == Gravity::Unreachable);
    let telling = failures
        .iter()
        .min_by_key(|(_, error)| (error.kind != RegionErrorKind::BadData, Gravity::of(error) == Gravity::Unreachable));
    let refusal = match telling {
        Some((node, error)) => PlanError::new(PlanErrorKind::Invalid, format!("{error} (asked from node {node})")),
        None => PlanError::new(
            PlanErrorKind::NoDatanode,
            "no datanode that runs stream jobs is alive to reach the source. Start one with: metasrv datanode",
        ),
    };
    Err(Undescribed { refusal, silent: silent.map(|(node, _)| *node) })
}
