//! The two writes of a procedure's life: a checkpoint, and its end. Each is one transaction.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use metasrv_kv::{Pending, WriteBatch};
use serde_json::Value;

use super::{Shared, Update};
use crate::history::Entry;
use crate::limits::clip;
use crate::live::Live;
use crate::poison::{PoisonEdit, PoisonLists, PoisonTable};
use crate::record::{End, Record};
use crate::runner::Signal;
use crate::stored::{self, Counters};
use crate::{PoisonKey, Procedure, ProcedureId, ProcedureInfo, Result, State};

type StagedWrite = Box<dyn FnOnce(&mut WriteBatch) + Send>;

/// What a step wants committed with its checkpoint.
#[derive(Default)]
pub(crate) struct Staged {
    pub(crate) writes: Vec<StagedWrite>,
    pub(crate) poison: PoisonEdit,
    pub(crate) point_of_no_return: bool,
    pub(crate) keeps_work: Option<bool>,
    pub(crate) warnings: Vec<String>,
    pub(crate) child_order: Vec<Vec<usize>>,
    pub(crate) compensations: Vec<Box<dyn Procedure>>,
}

impl Staged {
    pub(crate) fn needs_commit(&self) -> bool {
        !self.writes.is_empty() || self.point_of_no_return || self.poison.set.is_some() || !self.poison.lift.is_empty()
    }
}

pub(crate) struct Ending {
    pub(crate) state: State,
    pub(crate) error: Option<String>,
    pub(crate) output: Value,
}

impl Ending {
    pub(crate) fn stopped(state: State, error: impl AsRef<str>) -> Self {
        Self { state, error: Some(clip(error)), output: Value::Null }
    }
}

/// The store as it will be once all that was submitted has applied. Its lock fixes the order of commits.
pub(super) struct CommitOrder {
    pub(super) finished: u64,
    pub(super) poisons: PoisonTable,
}

impl Shared {
    pub(crate) async fn store_if_changed(self: &Arc<Self>, live: &Arc<Live>) -> Result<()> {
        let changed = {
            let live = live.lock();
            live.stored_version < live.version
        };
        if changed {
            self.checkpoint(live, Staged::default())?.await?;
        }
        Ok(())
    }

    /// Sends the record as it now is. An error means that nothing was sent.
    pub(crate) fn checkpoint(self: &Arc<Self>, live: &Arc<Live>, staged: Staged) -> Result<Pending> {
        let (bytes, version, poison_keys) = {
            let live = live.lock();
            let poison_keys = staged.poison.set.as_ref().map(|_| live.record.header.poison_keys.clone());
            (live.record.encode(), live.version, poison_keys.unwrap_or_default())
        };
        let mut order = self.order.lock();
        let (mut batch, poisons) = self.assemble(&order, staged, live.id, &poison_keys, order.finished);
        batch.put(stored::live_key(live.id), bytes);
        let (shared, stored) = (self.clone(), live.clone());
        batch.on_applied(move || {
            stored.lock().mark_stored(version);
            shared.publish(&stored);
        });
        let pending = self.term.submit(batch)?;
        order.poisons.apply(&poisons);
        live.lock().written = true;
        Ok(pending)
    }

    /// Sends the procedure's move to history. An error means that nothing was sent.
    pub(crate) fn finish(self: &Arc<Self>, live: &Arc<Live>, mut staged: Staged, ending: Ending) -> Result<Pending> {
        let now_ms = self.now_ms();
        let (mut record, written) = {
            let live = live.lock();
            (live.record.clone(), live.written)
        };
        record.warn(std::mem::take(&mut staged.warnings));
        let poison_keys = staged.poison.set.as_ref().map(|_| record.header.poison_keys.clone()).unwrap_or_default();
        record.close(now_ms, ending.state, ending.error);

        let mut order = self.order.lock();
        let end = End { state: ending.state, at_ms: now_ms, order: order.finished + 1, output: ending.output };
        let mut entry = Entry::new(&record, &end);
        let (mut batch, poisons) = self.assemble(&order, staged, live.id, &poison_keys, end.order);
        record.body.end = Some(end);
        let bytes = record.encode();
        entry.bytes = bytes.len() as u64;
        batch.put(stored::finished_key(live.id), bytes).put(entry.key(), stored::encode(&entry));
        if written {
            batch.delete(stored::live_key(live.id));
        }
        let (shared, live) = (self.clone(), live.clone());
        batch.on_applied(move || shared.retire(&live, &record, entry));
        let pending = self.term.submit(batch)?;
        order.finished += 1;
        order.poisons.apply(&poisons);
        Ok(pending)
    }

    fn assemble(
        self: &Arc<Self>,
        order: &CommitOrder,
        staged: Staged,
        id: ProcedureId,
        poison_keys: &[PoisonKey],
        finished: u64,
    ) -> (WriteBatch, PoisonLists) {
        let mut batch = WriteBatch::new();
        for write in staged.writes {
            write(&mut batch);
        }
        let counters = Counters { submitted: self.last_ticket.load(Ordering::Relaxed), finished };
        batch.put(stored::COUNTERS, stored::encode(&counters));
        let poisons = order.poisons.plan(&staged.poison, id, poison_keys, self.now_ms());
        for (owner, list) in &poisons {
            match list.is_empty() {
                true => batch.delete(stored::poison_key(*owner)),
                false => batch.put(stored::poison_key(*owner), stored::encode(list)),
            };
        }
        if !poisons.is_empty() {
            let (shared, poisons) = (self.clone(), poisons.clone());
            batch.on_applied(move || shared.state.lock().poisons.apply(&poisons));
        }
        (batch, poisons)
    }

    /// The end has applied: frees the locks and tells everyone.
    fn retire(&self, live: &Live, record: &Record, entry: Entry) {
        let info = Arc::new(ProcedureInfo::detailed(record, entry.state));
        let took = self.options.clock.since_epoch().saturating_sub(Duration::from_millis(info.submitted_ms));
        self.options.observer.ended(&info, took);
        self.live_index.lock().remove(live);
        let mut state = self.state.lock();
        state.live.remove(&live.id);
        state.by_ticket.remove(&live.ticket);
        state.awaited.remove(&live.ticket);
        if let Some(request) = &entry.request {
            state.requests.remove(&request.id);
        }
        state.last_finished = entry.order;
        state.history.remember_result(&info, entry.bytes);
        state.history.insert(entry);
        let granted = state.locks.release(live.ticket);
        state.notify_granted(granted);
        if let Some(parent) = live.parent.and_then(|parent| state.live.get(&parent)) {
            parent.signal(Signal::ChildEnded(info.clone()));
        }
        let _ = self.updates.send(Update { cursor: state.last_finished, procedure: info.clone() });
        drop(state);

        let mut live = live.lock();
        live.mark_stored(u64::MAX);
        for waiter in live.on_end.drain(..) {
            let _ = waiter.send(info.clone());
        }
    }
}
