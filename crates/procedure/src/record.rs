//! The stored form of one procedure.
//!
//! It is two lines of JSON. The first, the header, holds what a leader needs to keep others out of the procedure's
//! way, so a record whose second line is damaged or too new still gets its locks back.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::events::EventLog;
use crate::limits::{MAX_DUMP_BYTES, MAX_SQL_BYTES, MAX_WARNINGS, clip};
use crate::locks::Ticket;
use crate::{Dump, LockKey, PoisonKey, Procedure, ProcedureId, Result, State, StepError, stored};

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub(crate) header: Header,
    pub(crate) body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) id: ProcedureId,
    pub(crate) ticket: Ticket,
    #[serde(rename = "type")]
    pub(crate) type_name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) family: Option<Family>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<RequestKey>,
    pub(crate) locks: LockKey,
    pub(crate) holds_locks: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) poison_keys: Vec<PoisonKey>,
}

/// A child's place among its relatives.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Family {
    pub(crate) parent: ProcedureId,
    pub(crate) root: ProcedureId,
    /// The nearest ancestor that holds locks.
    pub(crate) lock_scope: Option<ProcedureId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RequestKey {
    pub(crate) id: String,
    /// Tells a resend from another request under the same id.
    pub(crate) digest: u64,
    /// The version of the dump that the digest is of, if it is of one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) version: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Body {
    pub(crate) summary: String,
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub(crate) sql: Arc<str>,
    pub(crate) subjects: Vec<String>,
    pub(crate) requester: String,
    pub(crate) submitted_ms: u64,
    pub(crate) step: String,
    pub(crate) step_since_ms: u64,
    pub(crate) attempts: u32,
    #[serde(rename = "progress")]
    pub(crate) effects: Effects,
    pub(crate) rollback_supported: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) activity: Option<String>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) outlasts_failed_children: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) forgets_dump: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) past_point_of_no_return: bool,
    /// Its rollback leaves some of its work in place.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) keeps_work: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) cancelled: bool,
    /// Set once it turns back: the failure or the cancel that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) undoing: Option<String>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) paused: bool,
    /// It came back from a backup, so the outside world may be ahead of this record.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) restored: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) waiting_for: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) children: Vec<Child>,
    /// Its rollback undoes the children that are done.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) undoes_children: bool,
    /// While it waits for the children of its rollback: the index of the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) compensating: Option<usize>,
    /// While it waits for children: how many may be live at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) suspended: Option<usize>,
    /// While it waits for children: the failure or the cancel after which no more of them start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stopped_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) end: Option<End>,
    pub(crate) events: EventLog,
    pub(crate) dump: Dump,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

/// How much a procedure may have done, which decides whether ending it takes a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Effects {
    Untouched,
    /// Its first step may have begun.
    Begun,
    /// It took a fence, or finished a step.
    Acted,
}

/// A parent stores its children once. Each then has a record of its own, so the parent is not rewritten as they end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Child {
    pub(crate) id: ProcedureId,
    #[serde(rename = "type")]
    pub(crate) type_name: String,
    pub(crate) summary: String,
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub(crate) sql: Arc<str>,
    /// What to start it from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) dump: Option<Dump>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ended: Option<State>,
    /// The earlier children that must have ended before it starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) after: Vec<usize>,
}

impl Child {
    /// Drops what is only needed to start the child, once it has ended or never will start.
    pub(crate) fn release(&mut self) {
        (self.sql, self.dump, self.after) = Default::default();
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) state: State,
    pub(crate) at_ms: u64,
    /// Its place in the order in which procedures finished.
    pub(crate) order: u64,
    pub(crate) output: Value,
}

/// All that the framework asks of a procedure between steps, so that the record never calls into it.
pub(crate) struct Snapshot {
    type_name: String,
    dump: Dump,
    step: String,
    rollback_supported: bool,
    activity: Option<String>,
    outlasts_failed_children: bool,
    keeps_dump: bool,
    poison_keys: Vec<PoisonKey>,
    user_metadata: Option<Value>,
}

impl Snapshot {
    pub(crate) fn of(procedure: &dyn Procedure) -> Result<Self, StepError> {
        let dump = procedure.dump()?;
        check_dump_size(dump.json().len())?;
        Ok(Self {
            type_name: procedure.type_name().to_owned(),
            dump,
            step: procedure.step().to_owned(),
            rollback_supported: procedure.rollback_supported(),
            activity: procedure.activity().map(clip),
            outlasts_failed_children: procedure.outlasts_failed_children(),
            keeps_dump: procedure.keeps_dump(),
            poison_keys: procedure.poison_keys(),
            user_metadata: procedure.user_metadata(),
        })
    }
}

pub(crate) fn check_dump_size(bytes: usize) -> Result<(), StepError> {
    if bytes > MAX_DUMP_BYTES {
        return Err(StepError::fatal(format!("its state takes {bytes} bytes, and the limit is {MAX_DUMP_BYTES}")));
    }
    Ok(())
}

/// Cuts `sql`, and marks the cut, where its JSON form would pass [`MAX_SQL_BYTES`].
pub(crate) fn storable_sql(mut sql: String) -> Arc<str> {
    let mut json_bytes = 0;
    let overflow = sql.char_indices().find(|(_, character)| {
        json_bytes += match character {
            '"' | '\\' | '\n' | '\r' | '\t' => 2,
            ..' ' => 6,
            other => other.len_utf8(),
        };
        json_bytes > MAX_SQL_BYTES
    });
    if let Some((end, _)) = overflow {
        sql.replace_range(end.., "…");
    }
    sql.into()
}

impl Record {
    /// The record of a procedure that has not been given a ticket yet.
    pub(crate) fn new(
        id: ProcedureId,
        procedure: &dyn Procedure,
        sql: Arc<str>,
        requester: &str,
        now_ms: u64,
    ) -> Result<Self, StepError> {
        let snapshot = Snapshot::of(procedure)?;
        let header = Header { locks: procedure.lock_key(), ..Header::blank(id, procedure.type_name()) };
        let mut record = Self { header, body: Body::blank(snapshot.dump.clone(), now_ms) };
        record.body.summary = clip(procedure.summary());
        record.body.sql = sql;
        record.body.subjects = procedure.subjects();
        record.body.requester = clip(requester);
        record.adopt(snapshot);
        record.body.events.push(now_ms, "submitted", "", requester);
        Ok(record)
    }

    /// Stands in for a record that cannot be read, with whatever its header still tells.
    pub(crate) fn of_unreadable(id: ProcedureId, bytes: &[u8], now_ms: u64) -> Self {
        let salvaged = stored::salvage::<Header>(split(bytes).0).filter(|header| header.id == id);
        let mut body = Body::blank(Dump::of_unreadable(&String::from_utf8_lossy(bytes)), now_ms);
        body.effects = Effects::Acted;
        body.summary = match salvaged {
            Some(_) => "an unreadable record".into(),
            None => "an unreadable record, whose locks are unknown".into(),
        };
        Self { header: salvaged.unwrap_or_else(|| Header::blank(id, "unknown")), body }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = stored::encode(&self.header);
        bytes.reserve(self.body.dump.json().len() + self.body.sql.len() + 1_024);
        bytes.push(b'\n');
        serde_json::to_writer(&mut bytes, &self.body).expect("stored types serialize");
        bytes
    }

    pub(crate) fn decode(key: &str, bytes: &[u8]) -> Result<Self> {
        let (header, body) = split(bytes);
        let header = stored::decode(key, header)?;
        let unreadable =
            |error: serde_json::Error| crate::Error::Unreadable { key: key.into(), reason: error.to_string() };
        Ok(Self { header, body: serde_json::from_slice(body).map_err(unreadable)? })
    }

    /// Moves on to the step after the one that just succeeded.
    pub(crate) fn complete_step(&mut self, now_ms: u64, next: Snapshot, point_of_no_return: bool) {
        let finished = std::mem::take(&mut self.body.step);
        self.adopt(next);
        if self.body.activity.is_none() || self.body.step != finished {
            self.body.events.push(now_ms, "step", &finished, "");
            self.body.step_since_ms = now_ms;
        }
        if point_of_no_return && !self.body.past_point_of_no_return {
            self.body.past_point_of_no_return = true;
            self.body.events.push(now_ms, "point_of_no_return", &finished, "");
        }
        self.restart_attempts();
        self.body.effects = Effects::Acted;
        self.body.error = None;
    }

    pub(crate) fn replace(&mut self, procedure: &dyn Procedure) -> Result<(), StepError> {
        Snapshot::of(procedure).map(|snapshot| self.adopt(snapshot))
    }

    pub(crate) fn restart_attempts(&mut self) {
        self.body.attempts = 0;
        self.body.paused = false;
        self.body.waiting_for = None;
    }

    fn adopt(&mut self, snapshot: Snapshot) {
        self.header.type_name = snapshot.type_name;
        self.header.poison_keys = snapshot.poison_keys;
        self.body.dump = snapshot.dump;
        self.body.step = snapshot.step;
        self.body.rollback_supported = snapshot.rollback_supported;
        self.body.activity = snapshot.activity;
        self.body.outlasts_failed_children = snapshot.outlasts_failed_children;
        self.body.forgets_dump = !snapshot.keeps_dump;
        self.body.events.set_metadata(snapshot.user_metadata);
    }

    pub(crate) fn log(&mut self, now_ms: u64, kind: &str, detail: &str) {
        self.body.events.push(now_ms, kind, &self.body.step, detail);
    }

    pub(crate) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        let kept = &mut self.body.warnings;
        kept.extend(warnings.into_iter().take((MAX_WARNINGS + 1).saturating_sub(kept.len())).map(clip));
        if let Some(last) = kept.get_mut(MAX_WARNINGS) {
            *last = format!("there are more than {MAX_WARNINGS} warnings, and the rest are not kept");
        }
    }

    /// Drops what only a live procedure needs, and logs the end.
    pub(crate) fn close(&mut self, now_ms: u64, state: State, error: Option<String>) {
        self.log(now_ms, state.as_str(), error.as_deref().unwrap_or_default());
        self.end_suspension();
        self.header.holds_locks = false;
        if self.body.forgets_dump {
            self.body.dump = self.body.dump.emptied();
        }
        // An abandoned procedure's keys may be all that tells what it was doing, since an earlier poison outranks them.
        if self.body.forgets_dump || state != State::Abandoned {
            self.header.poison_keys = Vec::new();
        }
        self.body.error = error;
        self.body.undoing = None;
        self.body.paused = false;
        self.body.waiting_for = None;
    }

    pub(crate) fn end_suspension(&mut self) {
        (self.body.suspended, self.body.compensating) = (None, None);
        self.body.children.iter_mut().for_each(Child::release);
    }

    /// A parent that keeps its children's work has nothing left to stop once they are all done.
    pub(crate) fn is_cancellable(&self) -> bool {
        let Body { children, undoes_children, .. } = &self.body;
        self.can_turn_back() && (*undoes_children || children.is_empty() || self.children_done() < children.len())
    }

    /// Whether a rollback leaves nothing. Where the children's work is kept, a child that failed by itself also makes it
    /// `partial`.
    pub(crate) fn ends_wholly_undone(&self) -> bool {
        let Body { children, undoes_children, cancelled, keeps_work, .. } = &self.body;
        let leaves_nothing = |state: State| match undoes_children {
            true => state.is_undone() || state == State::Done,
            false => state.is_undone() && *cancelled,
        };
        !keeps_work && children.iter().filter_map(|child| child.ended).all(leaves_nothing)
    }

    pub(crate) fn parent(&self) -> Option<ProcedureId> {
        self.header.family.map(|family| family.parent)
    }

    pub(crate) fn lock_scope(&self) -> Option<ProcedureId> {
        self.header.family.and_then(|family| family.lock_scope)
    }

    pub(crate) fn children_done(&self) -> usize {
        self.body.children.iter().filter(|child| child.ended == Some(State::Done)).count()
    }

    /// Whether its own effects can still be undone.
    pub(crate) fn can_turn_back(&self) -> bool {
        let body = &self.body;
        body.effects == Effects::Untouched || (body.rollback_supported && !body.past_point_of_no_return)
    }
}

fn split(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().position(|byte| *byte == b'\n').unwrap_or(bytes.len()))
}

impl Header {
    fn blank(id: ProcedureId, type_name: &str) -> Self {
        Self {
            id,
            ticket: 0,
            type_name: type_name.to_owned(),
            family: None,
            request: None,
            locks: LockKey::new(),
            holds_locks: false,
            poison_keys: Vec::new(),
        }
    }
}

impl Body {
    fn blank(dump: Dump, now_ms: u64) -> Self {
        Self {
            summary: String::new(),
            sql: Arc::default(),
            subjects: Vec::new(),
            requester: String::new(),
            submitted_ms: now_ms,
            step: String::new(),
            step_since_ms: now_ms,
            attempts: 0,
            effects: Effects::Untouched,
            rollback_supported: false,
            activity: None,
            outlasts_failed_children: false,
            forgets_dump: false,
            past_point_of_no_return: false,
            keeps_work: false,
            cancelled: false,
            undoing: None,
            paused: false,
            restored: false,
            waiting_for: None,
            error: None,
            warnings: Vec::new(),
            children: Vec::new(),
            undoes_children: false,
            compensating: None,
            suspended: None,
            stopped_by: None,
            end: None,
            events: EventLog::default(),
            dump,
        }
    }
}
