//! Loading the history index in the background, and keeping history within its age, count and size.

use std::sync::Arc;
use std::time::Duration;

use metasrv_kv::WriteBatch;

use super::Shared;
use crate::history::Entry;
use crate::limits::TRIM_BATCH_PROCEDURES;
use crate::{Result, stored};

/// Trimming on a timer, and not at each end, keeps its deletes out of a procedure's own commits.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

impl Shared {
    /// `finished_before` is the cursor at which this term began.
    pub(super) fn start_history(self: &Arc<Self>, finished_before: u64) {
        let any_stored = finished_before > 0;
        self.state.lock().history.loaded = !any_stored;
        let shared = self.clone();
        self.spawn(async move {
            if any_stored && let Err(error) = shared.load_history(finished_before).await {
                tracing::warn!(%error, "history is incomplete, so request ids are looked up in the store");
            }
            shared.history_ready.cancel();
            loop {
                tokio::time::sleep(TRIM_INTERVAL).await;
                if shared.trim().await.is_err() {
                    return;
                }
            }
        });
    }

    async fn load_history(&self, finished_before: u64) -> Result<()> {
        let mut pages = self.term.pages(stored::INDEX);
        let mut first_error = None;
        while let Some(page) = pages.next().await? {
            let entries: Vec<Result<Entry>> = page.iter().map(|(key, bytes)| stored::decode(key, bytes)).collect();
            for entry in entries.iter().flatten().filter(|entry| entry.order <= finished_before) {
                self.options.observer.found_in_history(entry.state, entry.finished_ms);
            }
            let mut state = self.state.lock();
            for entry in entries {
                match entry {
                    Ok(entry) => state.history.insert(entry),
                    Err(error) => first_error = first_error.or(Some(error)),
                }
            }
        }
        self.state.lock().history.loaded = first_error.is_none();
        first_error.map_or(Ok(()), Err)
    }

    async fn trim(self: &Arc<Self>) -> Result<()> {
        for entries in self.expired().chunks(TRIM_BATCH_PROCEDURES) {
            let mut batch = WriteBatch::new();
            for entry in entries {
                batch.delete(entry.key()).delete(stored::finished_key(entry.id));
            }
            let (shared, tickets) = (self.clone(), entries.iter().map(|entry| entry.ticket).collect::<Vec<_>>());
            batch.on_applied(move || {
                let mut state = shared.state.lock();
                tickets.into_iter().for_each(|ticket| state.history.remove(ticket));
            });
            self.term.commit(batch).await?;
        }
        Ok(())
    }

    /// A poison's owner and the descendants of a live procedure stay, and push nothing else out.
    fn expired(&self) -> Vec<Entry> {
        let oldest_ms = self.now_ms().saturating_sub(self.options.history_age.as_millis() as u64);
        let state = self.state.lock();
        let surplus = state.history.len().saturating_sub(self.options.history_count);
        let is_pinned = |entry: &Entry| {
            state.poisons.is_owner(entry.id) || entry.root.is_some_and(|root| state.live.contains_key(&root))
        };
        let mut surplus_bytes = state.history.bytes.saturating_sub(self.options.history_bytes);
        let expired = state.history.finished_after(0).enumerate().take_while(|(rank, entry)| {
            let is_surplus = *rank < surplus || surplus_bytes > 0;
            surplus_bytes = surplus_bytes.saturating_sub(entry.bytes);
            is_surplus || entry.finished_ms < oldest_ms
        });
        expired.map(|(_, entry)| entry).filter(|entry| !is_pinned(entry)).cloned().collect()
    }
}
