//! Following procedures as they change.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::broadcast::Receiver;

use super::{Manager, Shared};
use crate::live::Live;
use crate::{ProcedureId, ProcedureInfo, Result};

/// A procedure's state after a change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// How many procedures have ever finished. Give the last one seen to [`Manager::watch`] to carry on.
    pub cursor: u64,
    /// The procedure.
    pub procedure: Arc<ProcedureInfo>,
}

/// A stream of [`Update`]s. Each end comes once. States in between may be repeated, or skipped by a slow reader.
pub struct Watch {
    shared: Arc<Shared>,
    cursor: u64,
    finished: VecDeque<(u64, ProcedureId)>,
    live: VecDeque<Arc<ProcedureInfo>>,
    /// The cursor at which `live` was taken and `updates` begins.
    subscribed_at: u64,
    updates: Receiver<Update>,
}

impl Manager {
    /// Gives the procedures that ended after the cursor `after`, as far as history keeps them; then those that are
    /// live; then each change. A cursor holds across terms.
    pub async fn watch(&self, after: Option<u64>) -> Result<Watch> {
        Watch::open(self.shared.clone(), after).await
    }
}

impl Watch {
    async fn open(shared: Arc<Shared>, after: Option<u64>) -> Result<Self> {
        if after.is_some() {
            shared.within_term(shared.history_ready.cancelled()).await?;
        }
        let state = shared.state.lock();
        let cursor = after.unwrap_or(u64::MAX).min(state.last_finished);
        let stored = state.by_ticket.values().filter(|live| live.lock().is_stored());
        let watch = Self {
            shared: shared.clone(),
            cursor,
            finished: state.history.finished_after(cursor).map(|entry| (entry.order, entry.id)).collect(),
            live: stored.map(|live| Arc::new(state.describe(live, false))).collect(),
            subscribed_at: state.last_finished,
            updates: shared.updates.subscribe(),
        };
        shared.if_current(watch)
    }

    /// Where to carry on from, in this term or a later one.
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// The next update. It fails when the term ends. Dropping the call loses nothing.
    pub async fn next(&mut self) -> Result<Update> {
        loop {
            while let Some(&(order, id)) = self.finished.front() {
                let procedure = self.shared.finished(id).await?;
                self.finished.pop_front();
                self.cursor = order;
                if let Some(procedure) = procedure {
                    return Ok(Update { cursor: order, procedure });
                }
            }
            self.cursor = self.cursor.max(self.subscribed_at);
            if let Some(procedure) = self.live.pop_front() {
                return Ok(Update { cursor: self.cursor, procedure });
            }
            match self.shared.within_term(self.updates.recv()).await? {
                Ok(update) => {
                    self.cursor = update.cursor;
                    return Ok(update);
                }
                Err(_fell_behind) => *self = Self::open(self.shared.clone(), Some(self.cursor)).await?,
            }
        }
    }
}

impl Shared {
    /// Tells the watchers how a live procedure now stands.
    pub(crate) fn publish(&self, live: &Live) {
        if self.updates.receiver_count() > 0 {
            let state = self.state.lock();
            if state.live.contains_key(&live.id) && live.lock().is_stored() {
                let procedure = Arc::new(state.describe(live, false));
                let _ = self.updates.send(Update { cursor: state.last_finished, procedure });
            }
        }
    }
}
