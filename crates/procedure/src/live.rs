//! A procedure that has not ended, as its runner and the manager share it.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot};

use crate::locks::Ticket;
use crate::record::{Effects, Record};
use crate::runner::Signal;
use crate::{ProcedureId, ProcedureInfo, Progress, State};

pub(crate) struct Live {
    pub(crate) id: ProcedureId,
    pub(crate) ticket: Ticket,
    pub(crate) parent: Option<ProcedureId>,
    mailbox: mpsc::UnboundedSender<Signal>,
    inner: Mutex<LiveState>,
}

/// Only the runner changes the record. Take this lock last: never the manager's while holding it.
pub(crate) struct LiveState {
    pub(crate) record: Record,
    /// Rises with each change that must be stored before the procedure next acts.
    pub(crate) version: u64,
    /// The newest version known to be in the store; 0 until the procedure is durable.
    pub(crate) stored_version: u64,
    /// Whether a record was ever sent to the store.
    pub(crate) written: bool,
    pub(crate) next_attempt_ms: Option<u64>,
    /// What the running step last reported. It is never stored.
    pub(crate) progress: Option<Progress>,
    pub(crate) report: Option<Arc<serde_json::Value>>,
    pub(crate) on_stored: Vec<oneshot::Sender<()>>,
    pub(crate) on_end: Vec<oneshot::Sender<Arc<ProcedureInfo>>>,
}

impl Live {
    pub(crate) fn new(record: Record, stored: bool) -> (Arc<Self>, mpsc::UnboundedReceiver<Signal>) {
        let (mailbox, signals) = mpsc::unbounded_channel();
        let (id, ticket, parent) = (record.header.id, record.header.ticket, record.parent());
        let inner = LiveState {
            record,
            version: 1,
            stored_version: stored.into(),
            written: stored,
            next_attempt_ms: None,
            progress: None,
            report: None,
            on_stored: Vec::new(),
            on_end: Vec::new(),
        };
        (Arc::new(Self { id, ticket, parent, mailbox, inner: Mutex::new(inner) }), signals)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, LiveState> {
        self.inner.lock()
    }

    /// Changes the record in a way that must be stored before the procedure next acts.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Record) -> T) -> T {
        let mut live = self.lock();
        live.version += 1;
        change(&mut live.record)
    }

    pub(crate) fn advance(&self, effects: Effects) {
        if self.lock().record.body.effects < effects {
            self.change(|record| record.body.effects = effects);
        }
    }

    /// A signal to a runner that has ended is dropped, with any reply channel in it.
    pub(crate) fn signal(&self, signal: Signal) {
        let _ = self.mailbox.send(signal);
    }
}

impl LiveState {
    pub(crate) fn is_stored(&self) -> bool {
        self.stored_version > 0
    }

    /// Resolves once the procedure is durable.
    pub(crate) fn stored(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.on_stored.retain(|waiter| !waiter.is_closed());
        self.on_stored.push(sender);
        self.mark_stored(0);
        receiver
    }

    pub(crate) fn mark_stored(&mut self, version: u64) {
        self.stored_version = self.stored_version.max(version);
        if self.is_stored() {
            for waiter in self.on_stored.drain(..) {
                let _ = waiter.send(());
            }
        }
    }

    pub(crate) fn state(&self) -> State {
        let Record { header, body } = &self.record;
        if body.paused {
            State::Paused
        } else if body.undoing.is_some() {
            State::RollingBack
        } else if self.next_attempt_ms.is_some() {
            State::Retrying
        } else if header.holds_locks {
            State::Running
        } else {
            State::Queued
        }
    }
}
