//! Finding the blobs that no key points to any more. The committer deletes them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Shared;
use super::layout::{BLOBS, Blob};
use super::reader::{Cursor, stored_value};
use crate::backend::View;
use crate::{Error, Result};

/// Knows which keys have blobs, so that overwriting a key takes no read.
#[derive(Default)]
pub(super) struct Ledger {
    state: Mutex<State>,
    pub garbage_found: Notify,
}

#[derive(Default)]
struct State {
    blobs: BTreeMap<String, Vec<Blob>>,
    /// Keys to delete, in order.
    garbage: VecDeque<String>,
}

impl State {
    fn discard(&mut self, key: &str, is_dead: impl Fn(&Blob) -> bool) {
        let Some(blobs) = self.blobs.get_mut(key) else { return };
        for blob in blobs.extract_if(.., |blob| is_dead(blob)) {
            self.garbage.extend(blob.part_keys().chain([blob.marker_key()]));
        }
        if blobs.is_empty() {
            self.blobs.remove(key);
        }
    }
}

impl Ledger {
    pub fn track(&self, key: &str, blob: Blob) {
        self.state.lock().blobs.entry(key.to_owned()).or_default().push(blob);
    }

    /// Discards the blobs that these applied writes have replaced.
    pub fn written(&self, ops: &[(String, Option<Bytes>)]) {
        let mut state = self.state.lock();
        for (key, value) in ops {
            state.discard(key, |blob| value.as_deref().and_then(Blob::from_pointer) != Some(*blob));
        }
    }

    pub fn garbage_keys(&self) -> usize {
        self.state.lock().garbage.len()
    }

    pub fn next_garbage(&self) -> Option<String> {
        self.state.lock().garbage.pop_front()
    }
}

/// Goes through the blobs of earlier terms in the background. The first page is read at once, so that a store without
/// blobs sees no read that its caller did not ask for after the election.
pub(super) async fn start_sweep(shared: Arc<Shared>) -> Result<()> {
    let mut cursor = Cursor::new(BLOBS.to_owned());
    let markers = cursor.next(&shared).await?;
    if !markers.is_empty() {
        tokio::spawn(async move {
            if let Err(error @ Error::Corrupt { .. }) = sweep(&shared, cursor, markers).await {
                tracing::warn!("unused parts of large values are not collected: {error}");
            }
        });
    }
    Ok(())
}

async fn sweep(shared: &Shared, mut cursor: Cursor, mut markers: Vec<(String, Bytes)>) -> Result<()> {
    while !markers.is_empty() {
        for (marker, owner) in markers {
            match (Blob::from_marker_key(&marker), str::from_utf8(&owner)) {
                (Some(blob), Ok(key)) if blob.term < shared.claim.term => adopt(shared, key, blob).await?,
                (Some(_), Ok(_)) => {}
                _ => tracing::warn!("the store's key {marker:?} is damaged, and is left as it is"),
            }
        }
        markers = cursor.next(shared).await?;
    }
    Ok(())
}

/// The blob's term is fenced, so if its key does not point to it now, it never will.
async fn adopt(shared: &Shared, key: &str, blob: Blob) -> Result<()> {
    // Tracked before the read, so that a write that lands after the read finds it.
    shared.ledger.track(key, blob);
    let (value, _) = stored_value(shared, key, View::Latest).await?;
    if value.as_deref().and_then(Blob::from_pointer) != Some(blob) {
        shared.ledger.state.lock().discard(key, |other| *other == blob);
        shared.ledger.garbage_found.notify_one();
    }
    Ok(())
}
