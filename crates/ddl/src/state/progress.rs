//! The store's mark of progress, which the datanodes remember.
//!
//! Its count is the sum of three stored counters: ids, catalog revisions and sequence values. So it costs no commit of
//! its own. A term joins the history of epochs with its first write to one of them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use metasrv_catalog::region::{History, Mark, StoreMark};
use metasrv_kv::{Term, WriteBatch};
use metasrv_types::NodeId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::stored;
use crate::Result;

#[derive(Clone, Copy)]
pub(super) enum Counter {
    Ids,
    Revisions,
    Values,
}

/// In the order of [`Counter`].
const KEYS: [&str; 3] = [stored::NEXT_ID, stored::REVISION, stored::VALUES_SERVED];

pub(crate) struct Progress {
    applied: Mutex<Applied>,
    /// The sequence values taken so far, stored or not.
    values_taken: AtomicU64,
    pub(crate) advanced: Notify,
    /// Whether a datanode has shown that the store is not behind it, or none could.
    is_confirmed: AtomicBool,
    confirmed_by: Mutex<BTreeSet<NodeId>>,
}

struct Applied {
    counters: [u64; 3],
    history: History,
    /// The history with this term in it, until that has been stored.
    with_this_term: Option<History>,
}

impl Progress {
    pub(super) async fn load(term: &Term, nonce: u64) -> Result<Arc<Self>> {
        let counters = futures::future::try_join_all(KEYS.map(|key| stored::get::<u64>(term, key)));
        let (counters, history) = futures::future::try_join(counters, stored::get(term, stored::EPOCHS)).await?;
        let counters: [u64; 3] = std::array::from_fn(|index| counters[index].unwrap_or(0));
        let mut history: History = history.unwrap_or_default();
        history.set_count(counters.iter().sum());
        let mut with_this_term = history.clone();
        with_this_term.begin(term.number(), nonce);
        Ok(Arc::new(Self {
            applied: Mutex::new(Applied { counters, history, with_this_term: Some(with_this_term) }),
            values_taken: counters[Counter::Values as usize].into(),
            advanced: Notify::new(),
            is_confirmed: false.into(),
            confirmed_by: Mutex::default(),
        }))
    }

    /// Only what has applied is in it, so no later leader of this store lacks it.
    pub(crate) fn mark(&self) -> Option<StoreMark> {
        let applied = self.applied.lock();
        Some(StoreMark { mark: applied.history.last()?, values: applied.counters[Counter::Values as usize] })
    }

    pub(super) fn counter(&self, counter: Counter) -> u64 {
        self.applied.lock().counters[counter as usize]
    }

    pub(super) fn contains(&self, mark: Mark) -> bool {
        self.applied.lock().history.contains(mark)
    }

    pub(crate) fn lacks(&self, mark: Mark) -> bool {
        self.applied.lock().history.lacks(mark)
    }

    pub(crate) fn confirm(&self) {
        self.is_confirmed.store(true, Relaxed);
    }

    pub(crate) fn confirm_by(&self, node: NodeId) {
        self.confirmed_by.lock().insert(node);
        self.confirm();
    }

    pub(crate) fn is_confirmed_by(&self, node: NodeId) -> bool {
        self.confirmed_by.lock().contains(&node)
    }

    pub(crate) fn is_confirmed(&self) -> bool {
        self.is_confirmed.load(Relaxed)
    }

    pub(super) fn count_values(&self, count: u64) {
        self.values_taken.fetch_add(count, Relaxed);
    }

    pub(super) fn raise_values(&self, to: u64) {
        self.values_taken.fetch_max(to, Relaxed);
    }

    pub(super) fn write_values(self: &Arc<Self>, batch: &mut WriteBatch) {
        self.write(batch, Counter::Values, self.values_taken.load(Relaxed));
    }

    /// The caller sees to it that the writes of one counter reach the store in order.
    pub(super) fn write(self: &Arc<Self>, batch: &mut WriteBatch, counter: Counter, value: u64) {
        batch.put(KEYS[counter as usize], stored::encode(&value));
        if let Some(history) = &self.applied.lock().with_this_term {
            batch.put(stored::EPOCHS, stored::encode(history));
        }
        let progress = self.clone();
        batch.on_applied(move || {
            let Applied { counters, history, with_this_term } = &mut *progress.applied.lock();
            if let Some(stored) = with_this_term.take() {
                *history = stored;
            }
            counters[counter as usize] = value;
            history.set_count(counters.iter().sum());
            progress.advanced.notify_one();
        });
    }
}
