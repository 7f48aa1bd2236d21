//! Keeps the change log's bytes in proportion to the catalog.
//!
//! The ring bounds the number of entries. Large ones are deleted early, and whoever needs one then gets a snapshot.

use std::collections::VecDeque;

use metasrv_kv::{MAX_WRITE_KEYS, Term, WriteBatch};
use parking_lot::Mutex;

use super::stored;
use crate::Result;
use crate::limits::{
    CHANGE_LOG_REVISIONS, LARGE_CHANGE_BYTES, LARGE_CHANGES_BASE_BYTES, LARGE_CHANGES_BYTES_PER_TABLE,
    MAX_LARGE_CHANGES,
};

/// The revision and the size of each, the oldest first.
pub(super) struct LargeChanges(Mutex<VecDeque<(u64, usize)>>);

impl LargeChanges {
    pub(super) async fn load(term: &Term) -> Result<Self> {
        Ok(Self(Mutex::new(stored::get(term, stored::LARGE_CHANGES).await?.unwrap_or_default())))
    }

    /// Makes room for the entry that `batch` logs. It must run in commit order, after any packed change is unpacked.
    pub(super) fn admit(
        &self,
        term: &Term,
        batch: &mut WriteBatch,
        revision: u64,
        bytes: usize,
        tables: impl FnOnce() -> usize,
    ) {
        if bytes <= LARGE_CHANGE_BYTES {
            return;
        }
        let mut large = self.0.lock();
        large.retain(|(earlier, _)| earlier + CHANGE_LOG_REVISIONS > revision);
        let budget = LARGE_CHANGES_BASE_BYTES + tables() * LARGE_CHANGES_BYTES_PER_TABLE;
        let (mut total, mut deleted) = (bytes + large.iter().map(|(_, bytes)| bytes).sum::<usize>(), Vec::new());
        while (total > budget || large.len() >= MAX_LARGE_CHANGES)
            && let Some((oldest, bytes)) = large.pop_front()
        {
            total -= bytes;
            deleted.push(stored::change_log_key(oldest));
        }
        // They go ahead of the list that forgets them, so a crash leaks none.
        for keys in deleted.chunks(MAX_WRITE_KEYS) {
            let mut deletes = WriteBatch::new();
            keys.iter().for_each(|key| _ = deletes.delete(key));
            drop(term.submit(deletes));
        }
        large.push_back((revision, bytes));
        batch.put(stored::LARGE_CHANGES, stored::encode(&*large));
    }
}
