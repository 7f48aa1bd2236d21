//! A node whose drain ended `done` holds no region for as long as it stays drained.

use std::sync::Arc;

use metasrv_ddl::NodeInfo;
use metasrv_procedure::{ProcedureInfo, State};

pub(super) fn drained_nodes_are_empty(nodes: &[NodeInfo], ended: &[Arc<ProcedureInfo>]) -> Result<(), String> {
    for node in nodes.iter().filter(|node| node.drained && node.regions > 0) {
        let (drain, undrain) = (format!("drain node {}", node.id), format!("undrain node {}", node.id));
        // A repair returns a region to its old node if its new one is lost.
        let back = format!("is back on node {}", node.id);
        let refills =
            |info: &ProcedureInfo| info.summary == undrain || info.warnings.iter().any(|it| it.contains(&back));
        let mut since = ended.iter().rev().take_while(|info| !refills(info));
        if let Some(done) = since.find(|info| info.summary == drain && info.state == State::Done) {
            return Err(format!("node {} holds {} regions after its drain {}", node.id, node.regions, done.id));
        }
    }
    Ok(())
}
