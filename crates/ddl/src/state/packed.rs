//! Changes of more objects than one transaction has room for.
//!
//! Such a change is committed by its entry in the change log, which is one value, and a marker. The next change first
//! unpacks it: writes each object under its own key, and then removes the marker. The store keeps the order of writes,
//! so at most one change is packed, and it is the last. A new term lays it over the objects that it has loaded.

use std::sync::Arc;

use metasrv_catalog::Edit;
use metasrv_kv::{Term, WriteBatch};
use parking_lot::Mutex;

use super::catalog::Logged;
use super::sequences::Sequences;
use super::stored;
use crate::limits::MAX_CHANGE_KEYS;
use crate::{Error, Result};

/// The packed change, from when it is sent to the store.
pub(super) struct Packed(Arc<Mutex<Option<Logged>>>);

impl Packed {
    pub(super) async fn load(term: &Term) -> Result<Self> {
        let Some(revision) = stored::get::<u64>(term, stored::PACKED_REVISION).await? else {
            return Ok(Self(Arc::default()));
        };
        let key = stored::change_log_key(revision);
        match Logged::read(term, revision).await? {
            Some(change) => Ok(Self(Arc::new(Mutex::new(Some(change))))),
            None => Err(Error::unreadable(&key, format!("it should hold revision {revision} of the catalog"))),
        }
    }

    pub(super) fn change(&self) -> Option<Logged> {
        self.0.lock().clone()
    }

    /// Makes `batch`, which holds the change's log entry, commit the change. It must run in commit order.
    pub(super) fn pack(&self, change: &Logged, batch: &mut WriteBatch) {
        batch.put(stored::PACKED_REVISION, stored::encode(&change.revision));
        *self.0.lock() = Some(change.clone());
        let unless_applied = Withdrawal(Some(self.0.clone()));
        batch.on_applied(move || unless_applied.cancel());
    }

    /// Sends the objects of the packed change, if there is one, ahead of the next change. It must run in commit order.
    pub(super) fn unpack(&self, term: &Term) {
        let Some(Logged { revision, edits, restarts }) = self.0.lock().take() else { return };
        let objects = edits.chunks(MAX_CHANGE_KEYS).map(object_writes);
        let restarts = restarts.chunks(MAX_CHANGE_KEYS).map(|restarts| Sequences::restart_writes(restarts, revision));
        let mut unmark = WriteBatch::new();
        unmark.delete(stored::PACKED_REVISION);
        // Each is smaller than the log entry was, so only the end of the term refuses one, and then all that follow.
        for batch in objects.chain(restarts).chain([unmark]) {
            drop(term.submit(batch));
        }
    }
}

pub(super) fn object_writes(edits: &[Edit]) -> WriteBatch {
    let mut batch = WriteBatch::new();
    for edit in edits {
        let key = stored::key(stored::OBJECTS, edit.object().id().0);
        match edit {
            Edit::Put(object) => batch.put(key, stored::encode(object)),
            Edit::Remove(_) => batch.delete(key),
        };
    }
    batch
}

/// Forgets a packed change whose batch the store refused, which would otherwise be unpacked as if it had happened.
struct Withdrawal(Option<Arc<Mutex<Option<Logged>>>>);

impl Withdrawal {
    fn cancel(mut self) {
        self.0 = None;
    }
}

impl Drop for Withdrawal {
    fn drop(&mut self) {
        if let Some(packed) = &self.0 {
            *packed.lock() = None;
        }
    }
}
