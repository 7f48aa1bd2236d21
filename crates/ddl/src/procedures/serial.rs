//! Numbering the rows that a table already has when it gains a column fed by a sequence.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::RegionDone;
use metasrv_catalog::{Change, Edit, Object, Sequence, WorkAction};
use metasrv_plan::PlanError;
use metasrv_procedure::StepError;
use metasrv_types::{RegionId, SequenceId};

use crate::datanodes::FirstValues;
use crate::state::{TermState, last_of_run};

/// Gives each region a run of values for each of its serial fills, as long as the rows that it counted.
pub(super) fn number_rows(
    state: &TermState,
    change: &mut Change,
    prepared: &BTreeMap<RegionId, RegionDone>,
) -> Result<FirstValues, StepError> {
    let mut first_values = FirstValues::new();
    for work in change.regions.clone() {
        let WorkAction::Alter(alter) = &work.action else { continue };
        for route in work.routes.iter().filter(|_| alter.serial_fills().next().is_some()) {
            let rows = prepared.get(&route.region).map_or(0, |done| done.rows);
            let firsts = alter.serial_fills().map(|fill| take_run(state, change, fill.sequence, rows));
            first_values.push((route.region, firsts.collect::<Result<_, _>>()?));
        }
    }
    Ok(first_values)
}

fn take_run(state: &TermState, change: &mut Change, id: SequenceId, rows: u64) -> Result<i64, StepError> {
    let existing = state.catalog.read().catalog.sequence_by_id(id).cloned();
    let sequence =
        put_by(change, id).or(existing.clone()).ok_or_else(|| StepError::fatal(format!("sequence {id} is gone")))?;
    if rows == 0 {
        return Ok(sequence.start);
    }
    if existing.is_none() || change.sequence_restarts.iter().any(|(restarted, _)| *restarted == id) {
        return take_from_plan(change, &sequence, rows).map_err(StepError::fatal);
    }
    let first = state.sequences.take_run(&sequence, rows).map_err(StepError::fatal)?;
    drop(state.sequences.store(&state.term, id)?);
    Ok(first)
}

/// Nobody else can see a sequence that the change creates or restarts, so its position travels with the change.
fn take_from_plan(change: &mut Change, sequence: &Sequence, rows: u64) -> Result<i64, PlanError> {
    let restarts = &mut change.sequence_restarts;
    let first = restarts.iter().find(|(id, _)| *id == sequence.id).map_or(sequence.start, |(_, next)| *next);
    let last = last_of_run(sequence, first, rows)?;
    restarts.retain(|(id, _)| *id != sequence.id);
    restarts.push((sequence.id, sequence.after(last).unwrap_or(last.saturating_add(sequence.increment))));
    Ok(first)
}

fn put_by(change: &Change, id: SequenceId) -> Option<Arc<Sequence>> {
    change.edits.iter().find_map(|edit| match edit {
        Edit::Put(Object::Sequence(sequence)) if sequence.id == id => Some(sequence.clone()),
        _ => None,
    })
}
