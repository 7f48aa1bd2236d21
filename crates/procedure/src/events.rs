//! A procedure's bounded log of what happened to it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::limits::{MAX_EVENTS, clip};

/// One thing that happened to a procedure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// When, in milliseconds since the Unix epoch.
    pub at_ms: u64,
    /// `submitted`, `step`, `retry`, `point_of_no_return`, `recovered`, `paused`, `resumed`, `retry_requested`,
    /// `cancelled`, `rolling_back`, or the state that it ended in.
    pub kind: String,
    /// The step that it concerns.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub step: String,
    /// The error, the reason, or who asked.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// The procedure's [`user_metadata`](crate::Procedure::user_metadata) at the time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_metadata: Option<Value>,
}

/// To stay small, a stored event carries metadata only where that changed; `Null` marks its removal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct EventLog {
    events: Vec<Event>,
    /// Events that made way for newer ones.
    pub(crate) dropped: u64,
    #[serde(skip)]
    changed_metadata: Option<Value>,
}

impl EventLog {
    /// Sets what the next events carry.
    pub(crate) fn set_metadata(&mut self, metadata: Option<Value>) {
        let current = self.events.iter().rev().find_map(|event| event.user_metadata.as_ref());
        let metadata = metadata.unwrap_or_default();
        self.changed_metadata = (*current.unwrap_or(&Value::Null) != metadata).then_some(metadata);
    }

    pub(crate) fn push(&mut self, at_ms: u64, kind: &str, step: &str, detail: &str) {
        if self.events.len() >= MAX_EVENTS {
            self.make_room();
        }
        let user_metadata = self.changed_metadata.take();
        self.events.push(Event { at_ms, kind: kind.into(), step: step.into(), detail: clip(detail), user_metadata });
    }

    pub(crate) fn expanded(&self) -> Vec<Event> {
        let mut current = None;
        let expand = |event: &Event| {
            if let Some(metadata) = &event.user_metadata {
                current = Some(metadata.clone()).filter(|metadata| !metadata.is_null());
            }
            Event { user_metadata: current.clone(), ..event.clone() }
        };
        self.events.iter().map(expand).collect()
    }

    /// Drops the oldest routine event, so that what operators did outlasts any number of retries.
    fn make_room(&mut self) {
        let older = &self.events[..self.events.len() - 1];
        let is_routine = |event: &Event| matches!(event.kind.as_str(), "retry" | "step" | "recovered");
        let index = older.iter().position(is_routine).unwrap_or(1);
        let removed = self.events.remove(index);
        let next = &mut self.events[index].user_metadata;
        *next = next.take().or(removed.user_metadata);
        self.dropped = self.dropped.saturating_add(1);
    }
}
