//! A region's manifest entry, and what each action does to it.

use std::sync::Arc;

use metasrv_types::RegionId;
use serde::{Deserialize, Serialize};

use super::{
    Fence, RegionAction, RegionCall, RegionChange, RegionError, RegionErrorKind, RegionMove, RegionReport, RegionSchema,
};

/// All that a node remembers of a region, rows aside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionEntry {
    /// The highest fence of a call that succeeded.
    pub fence: Fence,
    /// `None` is a tombstone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<RegionState>,
    /// The physical region of a logical one. A tombstone keeps it, so that its data can still be found and removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<RegionId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionState {
    pub schema: Arc<RegionSchema>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepared: Option<PreparedChange>,
    /// The id of the last change applied. The version alone would not tell a repeated insert from a new one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<RegionMove>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreparedChange {
    pub id: String,
    pub change: Arc<RegionChange>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub first_values: Vec<i64>,
}

impl PreparedChange {
    /// Whether the region takes no writes, because the leader reserves a number for each row that it has.
    pub fn holds_writes(&self) -> bool {
        self.change.serial_fills().next().is_some()
    }

    /// Whether the leader has yet to say where the numbers start, so that nothing can be staged.
    pub fn awaits_first_values(&self) -> bool {
        self.holds_writes() && self.first_values.is_empty()
    }
}

impl RegionState {
    pub fn new(schema: Arc<RegionSchema>) -> Self {
        Self { schema, prepared: None, applied: None, moving: None }
    }

    /// The report of a region in this state whose engine differs from it by `drift`.
    pub fn report(&self, region: RegionId, drift: Vec<String>) -> RegionReport {
        let prepared = self.prepared.as_ref().map(|prepared| prepared.id.clone());
        let prepared_change = self.prepared.as_ref().map(|prepared| prepared.change.clone());
        RegionReport {
            prepared_change: prepared_change.filter(|change| change.target.version != change.from_version),
            region,
            schema: Some(RegionSchema::clone(&self.schema)),
            prepared,
            moving: self.moving.clone(),
            state_tables: Vec::new(),
            hosted: Vec::new(),
            dependents: Vec::new(),
            drift,
            damaged: false,
            broken_keys: Vec::new(),
        }
    }
}

impl RegionReport {
    /// Says why the region must not be dropped, by a statement or at the end of a move.
    pub fn check_droppable(&self) -> Result<(), String> {
        if self.dependents.is_empty() {
            return Ok(());
        }
        Err(format!("removing it would break {}. Drop that in its engine first", self.dependents.join(", ")))
    }

    /// Of engine data that has no manifest entry.
    pub fn without_entry(region: RegionId, drift: Vec<String>) -> Self {
        Self {
            region,
            schema: None,
            prepared: None,
            prepared_change: None,
            moving: None,
            state_tables: Vec::new(),
            hosted: Vec::new(),
            dependents: Vec::new(),
            drift,
            damaged: false,
            broken_keys: Vec::new(),
        }
    }
}

/// The entry to store, and the work to commit with it. If the work fails, the old entry stays.
#[derive(Clone, Debug, PartialEq)]
pub struct Transition {
    pub entry: RegionEntry,
    pub effect: RegionEffect,
}

/// An engine's share of a transition.
#[derive(Clone, Debug, PartialEq)]
pub enum RegionEffect {
    /// Only the fence moves. After a repeated `Prepare`, the engine goes on with any staging that is unfinished.
    None,
    Create(Arc<RegionSchema>),
    /// Remove whatever data there is, even if the manifest knew of none.
    Drop,
    /// Replaces any change that was prepared before.
    Prepare {
        from: Arc<RegionSchema>,
        change: Arc<RegionChange>,
    },
    /// The change need not have been prepared.
    Apply {
        from: Arc<RegionSchema>,
        change: Arc<RegionChange>,
    },
    Undo,
    Mend(Arc<RegionSchema>),
}

pub(super) type Step = Result<(Option<RegionState>, RegionEffect), String>;

impl Transition {
    pub(super) fn of(call: &RegionCall, region: RegionId, old: Option<&RegionEntry>) -> Result<Self, RegionError> {
        let (id, state) = (call.change_id.as_str(), old.and_then(|entry| entry.state.as_ref()));
        let target = || call.regions.iter().find(|target| target.region == region);
        let host = old.and_then(|entry| entry.host).or_else(|| target()?.host);
        let failed = |cause| RegionError::new(RegionErrorKind::Failed, format!("region {region} {cause}"));
        let keeps_move = matches!(call.action, RegionAction::Drop | RegionAction::Undo | RegionAction::Move(_));
        let settled = state.filter(|_| !keeps_move).map(RegionState::settled).transpose().map_err(failed)?;
        let step = match (&call.action, settled.as_ref().or(state)) {
            (RegionAction::Move(step), state) => step.take(id, state),
            (RegionAction::Drop, _) => Ok((None, RegionEffect::Drop)),
            (RegionAction::Undo, None) => Ok((None, RegionEffect::None)),
            (RegionAction::Undo, Some(state)) => undo(state, id),
            (RegionAction::Create(schema), None) => {
                Ok((Some(RegionState::new(schema.clone())), RegionEffect::Create(schema.clone())))
            }
            (RegionAction::Create(schema), Some(state)) => {
                expect(state, schema, schema.version).and_then(|()| unchanged(state))
            }
            (RegionAction::Mend(schema), state) => mend(state, schema),
            (RegionAction::Prepare(_) | RegionAction::Apply(_), None) => Err("does not exist".to_owned()),
            (RegionAction::Prepare(change), Some(state)) => {
                let first_values = target().map(|target| target.first_values.clone()).unwrap_or_default();
                prepare(state, PreparedChange { id: id.to_owned(), change: change.clone(), first_values })
            }
            (RegionAction::Apply(change), Some(state)) => apply(state, id, change),
        };
        let (state, effect) = step.map_err(failed)?;
        Ok(Self { entry: RegionEntry { fence: call.fence, state, host }, effect })
    }
}

fn prepare(state: &RegionState, prepared: PreparedChange) -> Step {
    let change = &prepared.change;
    if has_applied(state, &prepared.id, change) {
        return unchanged(state);
    }
    expect(state, &change.target, change.from_version)?;
    // Staging a large region takes many calls, so a repeat must not start over.
    if state.prepared.as_ref() == Some(&prepared) && !prepared.awaits_first_values() {
        return unchanged(state);
    }
    // The higher fence shows that the owner of any other prepared change no longer holds the table's lock.
    let effect = RegionEffect::Prepare { from: state.schema.clone(), change: change.clone() };
    Ok((Some(RegionState { prepared: Some(prepared), ..state.clone() }), effect))
}

fn apply(state: &RegionState, id: &str, change: &Arc<RegionChange>) -> Step {
    if has_applied(state, id, change) {
        return unchanged(state);
    }
    expect(state, &change.target, change.from_version)?;
    let next = RegionState { applied: Some(id.to_owned()), ..RegionState::new(Arc::new(change.target.clone())) };
    Ok((Some(next), RegionEffect::Apply { from: state.schema.clone(), change: change.clone() }))
}

fn undo(state: &RegionState, id: &str) -> Step {
    if state.applied.as_deref() == Some(id) {
        return Err(format!("has already applied change {id}, which cannot be undone"));
    }
    match &state.prepared {
        Some(prepared) if prepared.id == id => {
            Ok((Some(RegionState { prepared: None, ..state.clone() }), RegionEffect::Undo))
        }
        _ => unchanged(state),
    }
}

fn mend(state: Option<&RegionState>, schema: &Arc<RegionSchema>) -> Step {
    let next = match state {
        None => RegionState::new(schema.clone()),
        Some(state) => {
            // Only the change itself knows how to carry rows from one version to the next.
            expect(state, schema, schema.version)?;
            RegionState { schema: schema.clone(), ..state.clone() }
        }
    };
    Ok((Some(next), RegionEffect::Mend(schema.clone())))
}

/// A region that was lost and then mended to the target has the change's result without its id.
fn has_applied(state: &RegionState, id: &str, change: &RegionChange) -> bool {
    state.applied.as_deref() == Some(id)
        || (state.schema.version != change.from_version && *state.schema == change.target)
}

fn expect(state: &RegionState, schema: &RegionSchema, version: u64) -> Result<(), String> {
    let held = &state.schema;
    if held.table != schema.table {
        Err(format!("belongs to table {}, not table {}", held.table, schema.table))
    } else if held.version != version {
        Err(format!("is at schema version {}, not {version}", held.version))
    } else {
        Ok(())
    }
}

fn unchanged(state: &RegionState) -> Step {
    Ok((Some(state.clone()), RegionEffect::None))
}
