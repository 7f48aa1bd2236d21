//! What callers see of a procedure.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::limits::clip;
use crate::record::Record;
use crate::{Dump, Error, Event, LockKey, PoisonKey, ProcedureId};

/// Where a procedure is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waits for its locks.
    Queued,
    /// Runs a step, or waits for its children.
    Running,
    /// Waits out a back-off.
    Retrying,
    /// Undoes its work.
    RollingBack,
    /// Stopped, with its locks kept, until it is resumed.
    Paused,
    /// Ended, with its output.
    Done,
    /// Refused before any effect.
    Failed,
    /// Failed or cancelled, and wholly undone.
    RolledBack,
    /// Stopped partway. What it finished stays done.
    Partial,
    /// Cannot go on. Its locks are free and its poison keys are set.
    Poisoned,
    /// Given up by an operator.
    Abandoned,
}

const STATE_NAMES: [(State, &str); 11] = [
    (State::Queued, "queued"),
    (State::Running, "running"),
    (State::Retrying, "retrying"),
    (State::RollingBack, "rolling_back"),
    (State::Paused, "paused"),
    (State::Done, "done"),
    (State::Failed, "failed"),
    (State::RolledBack, "rolled_back"),
    (State::Partial, "partial"),
    (State::Poisoned, "poisoned"),
    (State::Abandoned, "abandoned"),
];

impl State {
    /// Whether it will never change again.
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Queued | Self::Running | Self::Retrying | Self::RollingBack | Self::Paused)
    }

    /// Whether it ended and left nothing behind.
    pub fn is_undone(self) -> bool {
        matches!(self, Self::Failed | Self::RolledBack)
    }

    /// Its name in snake case.
    pub fn as_str(self) -> &'static str {
        STATE_NAMES.iter().find(|(state, _)| *state == self).expect("every state has a name").1
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = STATE_NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(state, _)| *state).ok_or_else(|| Error::Invalid {
            message: format!("{text:?} is not a state: use one of {}", STATE_NAMES.map(|(_, name)| name).join(", ")),
        })
    }
}

/// One procedure at one moment. Times are milliseconds since the Unix epoch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProcedureInfo {
    /// Its id.
    pub id: ProcedureId,
    /// Its place in submission order, for [`Filter::before`](crate::Filter::before).
    pub sequence: u64,
    /// From [`Procedure::type_name`](crate::Procedure::type_name).
    pub type_name: String,
    /// From [`Procedure::summary`](crate::Procedure::summary).
    pub summary: String,
    /// From [`Procedure::sql`](crate::Procedure::sql). Past [`MAX_TEXT_BYTES`](crate::limits::MAX_TEXT_BYTES) it is cut
    /// and ends in `…`, and only [`Detail::sql`] has all of it.
    pub sql: String,
    /// From [`Procedure::subjects`](crate::Procedure::subjects).
    pub subjects: Vec<String>,
    /// Who asked for it.
    pub requester: String,
    /// The request id that it was submitted under.
    pub request_id: Option<String>,
    /// The procedure that started it.
    pub parent: Option<ProcedureId>,
    /// Where it is in its life.
    pub state: State,
    /// The step that it is at, or ended at.
    pub step: String,
    /// From [`Procedure::activity`](crate::Procedure::activity).
    pub activity: Option<String>,
    /// What the running step last [reported](crate::Context::report_progress).
    pub progress: Option<Progress>,
    /// Whatever else the running step last [reported](crate::Context::report).
    pub report: Option<Arc<Value>>,
    /// Attempts of that step, or of the rollback.
    pub attempts: u32,
    /// The last error, or why it stopped.
    pub error: Option<String>,
    /// Those whose locks it waits for, or its paused children.
    pub blocked_by: Vec<ProcedureId>,
    /// The unreachable resource whose return makes it go on.
    pub waiting_for: Option<String>,
    /// Whether a cancel would be accepted.
    pub cancellable: bool,
    /// Whether it has turned back. A paused one then resumes its rollback.
    pub undoing: bool,
    /// Whether it can only go forward.
    pub past_point_of_no_return: bool,
    /// Whether a cancel would leave some of its work in place.
    pub keeps_work: bool,
    /// Whether its rollback undoes what its children have done.
    pub undoes_children: bool,
    /// When it was submitted.
    pub submitted_ms: u64,
    /// When it reached its step.
    pub step_since_ms: u64,
    /// When its back-off ends.
    pub next_attempt_ms: Option<u64>,
    /// When it ended.
    pub finished_ms: Option<u64>,
    /// How many of its children are done.
    pub children_done: usize,
    /// How many children it has, started or not.
    pub children_total: usize,
    /// Its output, once done; or that of the error that it failed with.
    pub output: Value,
    /// Its warnings and its children's.
    pub warnings: Vec<String>,
    /// The bulky parts. Lists and watches may leave them out.
    pub detail: Option<Detail>,
}

/// How far a step has come, in units of its own choice, such as rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The units that are done.
    pub done: u64,
    /// The units in all.
    pub total: u64,
}

/// The bulky parts of a [`ProcedureInfo`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Detail {
    /// The whole of [`ProcedureInfo::sql`].
    pub sql: Arc<str>,
    /// The locks that it holds, waits for, or held.
    pub locks: LockKey,
    /// What it may leave in doubt, while it is live or once it is abandoned.
    pub poison_keys: Vec<PoisonKey>,
    /// Its children, in the order in which they start.
    pub children: Vec<ChildInfo>,
    /// What happened to it, oldest first.
    pub events: Vec<Event>,
    /// How many routine events made way for newer ones.
    pub dropped_events: u64,
    /// Its state at its current or last step. Null once it has ended, unless it [keeps it](crate::Procedure::keeps_dump).
    pub dump: Dump,
}

/// One child of a procedure.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChildInfo {
    /// Its id, which exists as a procedure only once it has started.
    pub id: ProcedureId,
    /// Its type.
    pub type_name: String,
    /// What it does.
    pub summary: String,
    /// `None` if it has not started.
    pub state: Option<State>,
}

/// One lock of one procedure.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LockInfo {
    /// The lock's name.
    pub key: String,
    /// Who holds it or waits for it.
    pub procedure_id: ProcedureId,
    /// Exclusive, or shared.
    pub exclusive: bool,
    /// Held, or waited for.
    pub held: bool,
}

impl ProcedureInfo {
    /// What the record alone tells. The manager adds what only it knows of a live procedure.
    pub(crate) fn brief(record: &Record, state: State) -> Self {
        let Record { header, body } = record;
        Self {
            id: header.id,
            sequence: header.ticket,
            type_name: header.type_name.clone(),
            summary: body.summary.clone(),
            sql: clip(&body.sql),
            subjects: body.subjects.clone(),
            requester: body.requester.clone(),
            request_id: header.request.as_ref().map(|request| request.id.clone()),
            parent: record.parent(),
            state,
            step: body.step.clone(),
            activity: body.activity.clone(),
            progress: None,
            report: None,
            attempts: body.attempts,
            error: body.error.clone().or_else(|| body.undoing.clone()),
            blocked_by: Vec::new(),
            waiting_for: body.waiting_for.clone(),
            cancellable: body.end.is_none() && record.is_cancellable(),
            undoing: body.undoing.is_some(),
            past_point_of_no_return: body.past_point_of_no_return,
            keeps_work: body.keeps_work,
            undoes_children: body.undoes_children,
            submitted_ms: body.submitted_ms,
            step_since_ms: body.step_since_ms,
            next_attempt_ms: None,
            finished_ms: body.end.as_ref().map(|end| end.at_ms),
            children_done: record.children_done(),
            children_total: body.children.len(),
            output: body.end.as_ref().map(|end| end.output.clone()).unwrap_or_default(),
            warnings: body.warnings.clone(),
            detail: None,
        }
    }

    pub(crate) fn detailed(record: &Record, state: State) -> Self {
        Self { detail: Some(Detail::of(record)), ..Self::brief(record, state) }
    }
}

impl Detail {
    pub(crate) fn of(record: &Record) -> Self {
        let children = record.body.children.iter().map(|child| ChildInfo {
            id: child.id,
            type_name: child.type_name.clone(),
            summary: child.summary.clone(),
            state: child.ended,
        });
        Self {
            sql: record.body.sql.clone(),
            locks: record.header.locks.clone(),
            poison_keys: record.header.poison_keys.clone(),
            children: children.collect(),
            events: record.body.events.expanded(),
            dropped_events: record.body.events.dropped,
            dump: record.body.dump.clone(),
        }
    }
}
