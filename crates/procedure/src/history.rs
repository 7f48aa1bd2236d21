//! The in-memory index of finished procedures. Their records stay in the store.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::{RECENT_RESULT_BYTES, RECENT_RESULTS};
use crate::locks::Ticket;
use crate::record::{End, Record, RequestKey};
use crate::{ProcedureId, ProcedureInfo, State, stored};

/// Enough of a finished procedure to filter it, match a resend, and decide when to forget it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) id: ProcedureId,
    pub(crate) ticket: Ticket,
    pub(crate) order: u64,
    pub(crate) state: State,
    pub(crate) finished_ms: u64,
    /// The size of its record.
    pub(crate) bytes: u64,
    pub(crate) subjects: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) root: Option<ProcedureId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<RequestKey>,
}

impl Entry {
    pub(crate) fn new(record: &Record, end: &End) -> Self {
        Self {
            id: record.header.id,
            ticket: record.header.ticket,
            order: end.order,
            state: end.state,
            finished_ms: end.at_ms,
            bytes: 0,
            subjects: record.body.subjects.clone(),
            root: record.header.family.map(|family| family.root),
            request: record.header.request.clone(),
        }
    }

    pub(crate) fn key(&self) -> String {
        stored::index_key(self.id, self.request.as_ref().map(|request| request.id.as_str()))
    }
}

#[derive(Default)]
pub(crate) struct History {
    /// Until then it knows only what finished in this term.
    pub(crate) loaded: bool,
    /// The size of all their records.
    pub(crate) bytes: u64,
    by_ticket: BTreeMap<Ticket, Entry>,
    by_order: BTreeMap<u64, Ticket>,
    by_request: HashMap<String, Ticket>,
    recent: HashMap<ProcedureId, Arc<ProcedureInfo>>,
    recent_order: VecDeque<ProcedureId>,
}

impl History {
    pub(crate) fn insert(&mut self, entry: Entry) {
        if let Some(request) = &entry.request {
            self.by_request.insert(request.id.clone(), entry.ticket);
        }
        self.by_order.insert(entry.order, entry.ticket);
        let bytes = self.bytes.saturating_add(entry.bytes);
        self.bytes = bytes.saturating_sub(self.by_ticket.insert(entry.ticket, entry).map_or(0, |known| known.bytes));
    }

    pub(crate) fn remove(&mut self, ticket: Ticket) {
        let Some(entry) = self.by_ticket.remove(&ticket) else { return };
        self.bytes = self.bytes.saturating_sub(entry.bytes);
        self.by_order.remove(&entry.order);
        self.recent.remove(&entry.id);
        if let Some(request) = &entry.request {
            self.by_request.remove(&request.id);
        }
    }

    pub(crate) fn remember_result(&mut self, info: &Arc<ProcedureInfo>, stored_bytes: u64) {
        if stored_bytes > RECENT_RESULT_BYTES {
            return;
        }
        if self.recent_order.len() == RECENT_RESULTS
            && let Some(oldest) = self.recent_order.pop_front()
        {
            self.recent.remove(&oldest);
        }
        self.recent_order.push_back(info.id);
        self.recent.insert(info.id, info.clone());
    }

    pub(crate) fn recent_result(&self, id: ProcedureId) -> Option<Arc<ProcedureInfo>> {
        self.recent.get(&id).cloned()
    }

    pub(crate) fn by_request(&self, request_id: &str) -> Option<&Entry> {
        self.by_ticket.get(self.by_request.get(request_id)?)
    }

    pub(crate) fn len(&self) -> usize {
        self.by_ticket.len()
    }

    pub(crate) fn newest_first(&self, before: Ticket) -> impl Iterator<Item = &Entry> {
        self.by_ticket.range(..before).rev().map(|(_, entry)| entry)
    }

    pub(crate) fn finished_after(&self, order: u64) -> impl Iterator<Item = &Entry> {
        self.by_order.range(order.saturating_add(1)..).filter_map(|(_, ticket)| self.by_ticket.get(ticket))
    }
}
