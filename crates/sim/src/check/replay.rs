//! Plays the procedures on the reference model, in the order in which they ended. Each must have been accepted or
//! refused as the model would, and the model must end equal to the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_procedure::{ProcedureId, ProcedureInfo, State};
use metasrv_types::DEFAULT_DATABASE;

use super::kind;
use crate::Model;
use crate::workload::{History, Op};

#[derive(Default)]
struct Replay {
    model: Model,
    /// Changes that stopped after their point of no return. They take effect when they are repaired.
    unfinished: BTreeMap<ProcedureId, Op>,
    /// Names that may be poisoned, and so can be dropped without being tables.
    doubted: BTreeSet<String>,
}

pub(super) fn matches_model(history: &History, ended: &[Arc<ProcedureInfo>], mut found: Model) -> Result<(), String> {
    let mut replay = Replay::default();
    replay.model.apply(&Op::CreateDatabase(DEFAULT_DATABASE.into()));
    for info in ended {
        match op_of(info, history, ended) {
            Some(op) => replay.statement(info, op)?,
            None => replay.rescue(info)?,
        }
        if matches!(info.state, State::Abandoned | State::Poisoned) {
            let locks = info.detail.iter().flat_map(|detail| detail.locks.iter());
            replay.doubted.extend(locks.filter_map(|(key, _)| key.strip_prefix("table/")).map(String::from));
        }
    }
    replay.model.forget_rows(&history.lost_rows);
    found.forget_rows(&history.lost_rows);
    if replay.model == found { Ok(()) } else { Err(format!("expected {:?}\n   found {found:?}", replay.model)) }
}

/// The statement that a procedure ran, if it ran exactly one.
fn op_of(info: &ProcedureInfo, history: &History, ended: &[Arc<ProcedureInfo>]) -> Option<Op> {
    let ops_of = |info: &ProcedureInfo| history.requests.get(info.request_id.as_ref()?);
    let Some(parent) = ended.iter().find(|parent| Some(parent.id) == info.parent) else {
        return ops_of(info).filter(|ops| ops.len() == 1).map(|ops| ops[0].clone());
    };
    if kind(parent) == "Script" {
        let position = parent.detail.as_ref()?.children.iter().position(|child| child.id == info.id)?;
        return ops_of(parent)?.get(position).cloned();
    }
    let name = info.summary.split(' ').find(|word| word.contains('.'))?.parse().ok()?;
    match kind(info) {
        "DropTable" => Some(Op::DropTable(name)),
        "DropEnum" => Some(Op::DropEnum(name)),
        "DropSequence" => Some(Op::DropSequence(name)),
        "DropSink" => Some(Op::DropSink(name)),
        "DropSource" => Some(Op::DropSource(name)),
        _ => None,
    }
}

impl Replay {
    fn statement(&mut self, info: &ProcedureInfo, op: Op) -> Result<(), String> {
        let error = info.error.as_deref().unwrap_or_default();
        let is_circumstantial =
            ["poisoned", "no datanode", "is drained", "asked from node"].iter().any(|why| error.contains(why));
        let commits_first = matches!(kind(info), "DropTable" | "DropSink" | "CreateStreamJob" | "ReplaceStreamJob");
        if info.state == State::Done || (info.past_point_of_no_return && commits_first) {
            let drops_leftovers = matches!(&op, Op::DropTable(name) if self.doubted.contains(&name.to_string()));
            if !self.model.apply(&op) && !drops_leftovers {
                return Err(format!("{} did what the model refuses: {op}", info.id));
            }
        } else if info.past_point_of_no_return {
            self.unfinished.insert(info.id, op);
        } else if info.state == State::Failed && !is_circumstantial && self.model.clone().apply(&op) {
            return Err(format!("{} refused what the model accepts: {op}: {error}", info.id));
        }
        Ok(())
    }

    /// A repair finishes the change that it names, even if some mending then fails. A poison that clears without
    /// force had a change of rows behind it that every region applied, or a change of schema that none holds.
    fn rescue(&mut self, info: &ProcedureInfo) -> Result<(), String> {
        let named_in = |text: &str| self.unfinished.keys().copied().find(|id| text.contains(&id.to_string()));
        let finished = match (kind(info), info.state) {
            ("Repair", State::Done | State::Partial) => info.detail.as_ref().and_then(|it| named_in(it.dump.json())),
            ("ClearPoison", State::Done) => named_in(&info.output.to_string())
                .filter(|id| matches!(self.unfinished[id], Op::Insert { .. } | Op::Truncate(_))),
            _ => None,
        };
        match finished.and_then(|id| self.unfinished.remove(&id)) {
            Some(op) if !self.model.apply(&op) => Err(format!("{} finished what the model refuses: {op}", info.id)),
            _ => Ok(()),
        }
    }
}
