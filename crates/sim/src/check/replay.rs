//! Plays the transactions on the reference model, in the order of their commits. Each must have been accepted or
//! refused as the model would, whole, and the model must end equal to the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_procedure::{ProcedureInfo, State};
use metasrv_types::DEFAULT_DATABASE;

use super::kind;
use crate::Model;
use crate::workload::{History, Op};
use crate::world::ROW_REFUSES;

/// Refusals that rest on more than the model knows.
const CIRCUMSTANCES: [&str; 7] = [
    "no dropped table",
    "it is the physical table of",
    "poisoned",
    "no datanode",
    "is drained",
    "asked from node",
    "Put a COMMIT between",
];

#[derive(Default)]
struct Replay {
    model: Model,
    /// The locks and poison keys of stopped changes. A name under one may be poisoned, and so can be dropped without
    /// being a table.
    poisoned: BTreeSet<String>,
}

pub(super) fn matches_model(history: &History, ended: &[Arc<ProcedureInfo>], mut found: Model) -> Result<(), String> {
    let mut replay = Replay::default();
    replay.model.apply(&Op::CreateDatabase(DEFAULT_DATABASE.into()));
    let mut committed: Vec<_> = ended.iter().collect();
    committed.sort_by_key(|info| decided_at(info));
    for info in committed {
        if let Some(ops) = ops_of(info, history, ended) {
            replay.transaction(info, &ops)?;
        }
        if matches!(info.state, State::Abandoned | State::Poisoned) {
            let locks = info.detail.iter().flat_map(|detail| detail.locks.iter());
            replay.poisoned.extend(
                locks
                    .filter(|(key, is_exclusive)| *is_exclusive || key.starts_with("table/"))
                    .map(|(key, _)| key.to_string()),
            );
            replay.poisoned.extend(info.detail.iter().flat_map(|detail| &detail.poison_keys).map(|it| it.key.clone()));
        }
    }
    replay.model.forget_rows(&history.lost_rows);
    replay.model.follow_purges(&found);
    found.forget_rows(&history.lost_rows);
    if replay.model == found { Ok(()) } else { Err(format!("expected {:?}\n   found {found:?}", replay.model)) }
}

/// When a procedure committed, or else ended. One that has work left after its commit may end after a later one.
fn decided_at(info: &ProcedureInfo) -> Option<u64> {
    let mut events = info.detail.iter().flat_map(|detail| &detail.events);
    events.find(|event| event.kind == "point_of_no_return").map(|event| event.at_ms).or(info.finished_ms)
}

/// The statements of the transaction that a procedure ran, if it ran one, each with its line.
fn ops_of<'a>(
    info: &ProcedureInfo,
    history: &'a History,
    ended: &[Arc<ProcedureInfo>],
) -> Option<Vec<(&'a Op, usize)>> {
    let parent = ended.iter().find(|parent| Some(parent.id) == info.parent);
    let ops = history.requests.get(parent.map_or(info, |parent| parent).request_id.as_ref()?)?;
    let position = match parent {
        Some(parent) => parent.detail.as_ref()?.children.iter().position(|child| child.id == info.id)?,
        None if kind(info) == "Script" => return None,
        None => 0,
    };
    let numbered: Vec<_> = ops.iter().zip(1..).collect();
    numbered.split(|(op, _)| matches!(op, Op::Commit)).nth(position).map(<[_]>::to_vec)
}

impl Replay {
    /// A change that has committed counts even if it then stopped, since its repair finishes it.
    fn transaction(&mut self, info: &ProcedureInfo, ops: &[(&Op, usize)]) -> Result<(), String> {
        let (id, error, mut model) = (info.id, info.error.as_deref().unwrap_or_default(), self.model.clone());
        let drops_leftovers = |op: &Op| {
            let Op::DropTable(name) = op else { return false };
            let (schema, database) = (name.schema_name(), &name.database);
            let keys = [format!("table/{name}"), format!("schema/{schema}"), format!("database/{database}")];
            keys.iter().any(|key| self.poisoned.contains(key))
        };
        if info.state == State::Done || info.past_point_of_no_return {
            if let Some((op, _)) = ops.iter().find(|(op, _)| !model.apply(op) && !drops_leftovers(op)) {
                return Err(format!("{id} did what the model refuses: {op}"));
            }
            self.model = model;
        } else if error.contains(ROW_REFUSES)
            || (info.state == State::Failed && !CIRCUMSTANCES.iter().any(|it| error.contains(it)))
        {
            let mut refused = ops.iter().filter(|(op, _)| !model.apply(op));
            if !refused.any(|(_, line)| ops.len() == 1 || error.contains(&format!("line {line}: "))) {
                return Err(format!("{id} refused what the model accepts: {ops:?}: {error}"));
            }
        }
        Ok(())
    }
}
