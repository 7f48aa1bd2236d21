//! The concerns about datanodes that cannot serve their regions.

use metasrv_ddl::NodeInfo;
use metasrv_explain::{Move, count};
use metasrv_types::NodeId;
use serde_json::json;

use super::Visit;
use super::concerns::Concern;

/// No command here gives up rows: the one that does is in the runbook, with what to check first.
pub(super) fn silent(visit: &Visit, node: &NodeInfo) -> Concern {
    let mut moves = vec![
        Move::remark("Start it again, with the same --id and --engine. What waits for it then resumes by itself."),
        Move::new("See whether it is back", "node list"),
    ];
    moves.push(match node.regions {
        0 => Move::new("If it is no longer wanted", format!("node remove {}", node.id)),
        _ => Move::remark("Only if its storage is lost for good, follow \"A dead or wiped node\" in the runbook."),
    });
    let cause = format!("It was last heard at {}, and holds {}.", node.address, count(node.regions, "region"));
    concern(visit, node.id, "down", "sends no heartbeat", cause, moves)
}

pub(super) fn unreachable(visit: &Visit, node: NodeId, cause: &str) -> Concern {
    let moves = [
        Move::remark("Check that it runs, and that its --advertise, TLS and auth file let the servers in."),
        Move::new("See its address", "node list"),
    ];
    concern(visit, node, "unreachable", "does not answer the leader", cause.to_owned(), moves)
}

pub(super) fn removed(visit: &Visit, node: NodeId, regions: usize) -> Concern {
    let moves = [
        Move::new("List the lost regions and their tables", "verify"),
        Move::new("If its storage is left, take it back and start it", format!("node accept {node}")),
        Move::remark(format!(
            "If not, drop those tables. Or start a datanode with --id {node} on empty storage, and repair each table, \
             which makes its lost regions again, empty."
        )),
    ];
    let cause = format!("It held {}. A table with a region there cannot be read.", count(regions, "region"));
    concern(visit, node, "lost", "was removed, and its regions with it", cause, moves)
}

fn concern(
    visit: &Visit,
    node: NodeId,
    label: &'static str,
    predicate: &str,
    cause: String,
    moves: impl IntoIterator<Item = Move>,
) -> Concern {
    Concern {
        label,
        subject: format!("Node {node}"),
        predicate: predicate.into(),
        cause: Some(cause),
        link: json!(["tables", { "node": node.to_string() }]),
        moves: visit.moves(moves),
        ..Concern::default()
    }
}
