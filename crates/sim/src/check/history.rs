//! What clients and operators were told, against how the procedures ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_procedure::{Cancellation, ProcedureId, ProcedureInfo, State};

use crate::workload::History;

pub(super) fn answers_hold(history: &History, ended: &[Arc<ProcedureInfo>]) -> Result<(), String> {
    let mut owners = BTreeMap::new();
    for (request_id, id) in ended.iter().filter_map(|info| Some((info.request_id.as_ref()?, info.id))) {
        if let Some(other) = owners.insert(request_id, id) {
            return Err(format!("{request_id} ran twice, as {other} and {id}"));
        }
    }
    if let Some((request_id, id)) = history.acknowledged.iter().find(|(request, id)| owners.get(request) != Some(id)) {
        return Err(format!("{request_id} was acknowledged as {id}, and history has {:?}", owners.get(request_id)));
    }
    let events = ended.iter().flat_map(|info| &info.detail).flat_map(|detail| &detail.events);
    if let Some(event) = events.into_iter().find(|event| event.detail.contains("panicked")) {
        return Err(event.detail.clone());
    }
    let state_of = |id: ProcedureId| ended.iter().find(|info| info.id == id).map(|info| info.state);
    if let Some((id, state)) = history.results.iter().find(|(id, state)| state_of(*id) != Some(*state)) {
        return Err(format!("{id} was reported {state}, and history has {:?}", state_of(*id)));
    }
    for &(id, answer) in &history.cancels {
        let state = state_of(id).ok_or_else(|| format!("{id} was cancelled, and is not in history"))?;
        let holds = match answer {
            Cancellation::WillUndo => state.is_undone() || was_abandoned(id, ended),
            Cancellation::TooLate => !state.is_undone(),
            _ => true,
        };
        if !holds {
            return Err(format!("the cancel of {id} was answered {answer:?}, and it ended {state}"));
        }
    }
    Ok(())
}

/// Whether an operator gave up on it or on a descendant, which stops an undo.
fn was_abandoned(id: ProcedureId, ended: &[Arc<ProcedureInfo>]) -> bool {
    ended.iter().any(|info| {
        (info.id == id && info.state == State::Abandoned) || (info.parent == Some(id) && was_abandoned(info.id, ended))
    })
}

/// Nothing that needs a table may be done before an earlier procedure that named that table has ended.
pub(super) fn ran_in_submission_order(ended: &[Arc<ProcedureInfo>]) -> Result<(), String> {
    let lock = |info: &ProcedureInfo, table: &str| {
        let mut locks = info.detail.iter().flat_map(|detail| detail.locks.iter());
        locks.find(|(key, _)| key.strip_prefix("table/") == Some(table)).map(|(_, exclusive)| exclusive)
    };
    for (position, first) in ended.iter().enumerate().filter(|(_, info)| info.state == State::Done) {
        for passed in ended[position..].iter().filter(|it| it.sequence < first.sequence) {
            if let Some(table) =
                passed.subjects.iter().find(|it| lock(passed, it) == Some(true) && lock(first, it).is_some())
            {
                return Err(format!("{} passed {} on {table}", first.id, passed.id));
            }
        }
    }
    Ok(())
}
