//! Writes that apply together.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use snafu::ensure;

use crate::error::{Result, TooLargeSnafu};
use crate::limits::{MAX_KEY_BYTES, MAX_WRITE_BYTES, MAX_WRITE_KEYS};

pub(crate) type Callback = Box<dyn FnOnce() + Send>;

/// Puts and deletes that apply all together or not at all. The last operation on a key wins.
#[derive(Default)]
pub struct WriteBatch {
    pub(crate) ops: BTreeMap<String, Option<Bytes>>,
    // The mutex is never locked: it lets a batch be `Sync` although its callbacks are not.
    pub(crate) callbacks: parking_lot::Mutex<Vec<Callback>>,
}

impl WriteBatch {
    /// An empty batch. Committing it still proves that the term leads.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key.
    pub fn put(&mut self, key: impl Into<String>, value: impl Into<Bytes>) -> &mut Self {
        self.ops.insert(key.into(), Some(value.into()));
        self
    }

    /// Removes a key, if it exists.
    pub fn delete(&mut self, key: impl Into<String>) -> &mut Self {
        self.ops.insert(key.into(), None);
        self
    }

    /// Adds the operations and callbacks of `other` after this batch's own.
    pub fn append(&mut self, other: WriteBatch) -> &mut Self {
        self.ops.extend(other.ops);
        self.callbacks.get_mut().extend(other.callbacks.into_inner());
        self
    }

    /// Runs `callback` once the batch is known to have applied, before its [`Pending`](crate::Pending) resolves, and
    /// never otherwise. Callbacks run in submit order and hold up later commits, so keep them short. A panic in one
    /// ends the term.
    pub fn on_applied(&mut self, callback: impl FnOnce() + Send + 'static) -> &mut Self {
        self.callbacks.get_mut().push(Box::new(callback));
        self
    }

    /// The number of keys written.
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    /// Whether no key is written. The batch may still have callbacks.
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    /// Fails with [`Error::TooLarge`](crate::Error::TooLarge) if a term would refuse this batch.
    pub fn check(&self) -> Result<()> {
        let longest_key = self.ops.keys().map(String::len).max().unwrap_or(0);
        let value_bytes = self.ops.values().flatten().map(Bytes::len).sum();
        for (unit, size, limit) in [
            ("keys", self.len(), MAX_WRITE_KEYS),
            ("bytes in one key", longest_key, MAX_KEY_BYTES),
            ("bytes of values", value_bytes, MAX_WRITE_BYTES),
        ] {
            ensure!(size <= limit, TooLargeSnafu { unit, size, limit });
        }
        Ok(())
    }
}

impl fmt::Debug for WriteBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteBatch").field("keys", &self.ops.keys()).finish_non_exhaustive()
    }
}
