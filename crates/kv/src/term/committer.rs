//! Group commit. One task sends whatever has gathered while its last transaction was in flight, and sends nothing else
//! until that one is known to have applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Shared;
use super::layout::{Blob, data_key, is_pointer};
use crate::backend::Transaction;
use crate::batch::Callback;
use crate::limits::{INLINE_VALUE_BYTES, PART_BYTES, POINTER_BYTES, TRANSACTION_BYTES, TRANSACTION_OPS};
use crate::{Error, Result, WriteBatch};

type Op = (String, Option<Bytes>);

fn bytes_of((key, value): &Op) -> usize {
    key.len() + value.as_ref().map_or(0, Bytes::len)
}

/// A submitted batch, under the keys of the back end.
pub(super) struct Write {
    /// What can go in its transaction as it is.
    ops: Vec<Op>,
    /// What has to be stored in parts first.
    large: Vec<(String, Bytes)>,
    waiter: Waiter,
}

struct Waiter {
    callbacks: Vec<Callback>,
    applied: oneshot::Sender<()>,
}

impl Write {
    pub fn new(batch: WriteBatch, applied: oneshot::Sender<()>) -> Self {
        let mut ops: Vec<Op> = batch.ops.into_iter().map(|(key, value)| (data_key(&key), value)).collect();
        let large = take_large(&mut ops);
        Self { ops, large, waiter: Waiter { callbacks: batch.callbacks.into_inner(), applied } }
    }
}

/// Takes out the values that cannot be stored inline, and then the longest until the rest fits one transaction.
fn take_large(ops: &mut Vec<Op>) -> Vec<(String, Bytes)> {
    let never_inline = |value: &Bytes| value.len() > INLINE_VALUE_BYTES || is_pointer(value);
    let mut large: Vec<Op> = ops.extract_if(.., |(_, value)| value.as_ref().is_some_and(never_inline)).collect();
    let pointer_bytes = |(key, _): &Op| key.len() + POINTER_BYTES;
    let mut bytes = ops.iter().map(bytes_of).chain(large.iter().map(pointer_bytes)).sum::<usize>();
    if bytes > TRANSACTION_BYTES {
        ops.sort_by_key(|(_, value)| value.as_ref().map(Bytes::len));
    }
    while bytes > TRANSACTION_BYTES
        && let Some(longest) = ops.pop()
    {
        bytes = bytes + pointer_bytes(&longest) - bytes_of(&longest);
        large.push(longest);
    }
    large.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// The next transaction, as it gathers.
#[derive(Default)]
struct Group {
    ops: BTreeMap<String, Option<Bytes>>,
    /// Counts overwritten operations too, so it errs on the safe side.
    bytes: usize,
    waiters: Vec<Waiter>,
}

impl Group {
    fn has_room_for(&self, ops: &[Op]) -> bool {
        let new_keys = || ops.iter().filter(|(key, _)| !self.ops.contains_key(key)).count();
        (self.ops.len() + ops.len() <= TRANSACTION_OPS || self.ops.len() + new_keys() <= TRANSACTION_OPS)
            && self.bytes + ops.iter().map(bytes_of).sum::<usize>() <= TRANSACTION_BYTES
    }

    fn add(&mut self, op: Op) {
        self.bytes += bytes_of(&op);
        self.ops.insert(op.0, op.1);
    }
}

pub(super) struct Committer {
    shared: Arc<Shared>,
    queue: mpsc::UnboundedReceiver<Write>,
    group: Group,
    sequence: u64,
    blobs_written: u64,
}

impl Committer {
    pub fn new(shared: Arc<Shared>, queue: mpsc::UnboundedReceiver<Write>) -> Self {
        Self { shared, queue, group: Group::default(), sequence: 0, blobs_written: 0 }
    }

    /// Returns why it cannot go on.
    pub async fn run(mut self) -> String {
        loop {
            if let Err(error) = self.round().await {
                let reason = error.to_string();
                self.shared.step_down(&reason);
                return reason;
            }
        }
    }

    /// Waits for work, and commits all that there is.
    async fn round(&mut self) -> Result<()> {
        let mut next = tokio::select! {
            biased;
            write = self.queue.recv() => Some(write.ok_or(Error::TermEnded)?),
            () = self.shared.ledger.garbage_found.notified() => None,
        };
        while let Some(write) = next {
            self.add(write).await?;
            next = self.queue.try_recv().ok();
        }
        if !self.group.waiters.is_empty() || self.shared.ledger.garbage_keys() > 0 {
            self.flush().await?;
        }
        if self.shared.ledger.garbage_keys() > 0 {
            self.shared.ledger.garbage_found.notify_one();
        }
        Ok(())
    }

    async fn add(&mut self, mut write: Write) -> Result<()> {
        // Garbage normally rides in spare room. A backlog gets transactions of its own, or it could grow without bound.
        while self.shared.ledger.garbage_keys() >= TRANSACTION_OPS {
            self.flush().await?;
        }
        // An earlier write to the same key must apply before the blob is tracked, or it would discard the blob.
        if !write.large.is_empty() && !self.group.waiters.is_empty() {
            self.flush().await?;
        }
        for (key, value) in write.large {
            let blob = self.add_blob(&key, value).await?;
            write.ops.push((key, Some(blob.pointer())));
        }
        self.make_room_for(&write.ops).await?;
        write.ops.into_iter().for_each(|op| self.group.add(op));
        self.group.waiters.push(write.waiter);
        Ok(())
    }

    /// The last parts may share a transaction with the pointer, so a value of moderate size costs no extra one.
    async fn add_blob(&mut self, key: &str, value: Bytes) -> Result<Blob> {
        self.blobs_written += 1;
        let blob = Blob { term: self.shared.claim.term, number: self.blobs_written, bytes: value.len() };
        self.shared.ledger.track(key, blob);
        let marker = (blob.marker_key(), Bytes::copy_from_slice(key.as_bytes()));
        let parts = blob.part_keys().zip(value.chunks(PART_BYTES).map(|part| value.slice_ref(part)));
        for (key, value) in [marker].into_iter().chain(parts).collect::<Vec<_>>() {
            let op = (key, Some(value));
            self.make_room_for(std::slice::from_ref(&op)).await?;
            self.group.add(op);
        }
        Ok(blob)
    }

    async fn make_room_for(&mut self, ops: &[Op]) -> Result<()> {
        if self.group.has_room_for(ops) { Ok(()) } else { self.flush().await }
    }

    /// Commits the group, and answers its waiters.
    async fn flush(&mut self) -> Result<()> {
        let shared = &*self.shared;
        while self.group.ops.len() < TRANSACTION_OPS
            && self.group.bytes + POINTER_BYTES <= TRANSACTION_BYTES
            && let Some(key) = shared.ledger.next_garbage()
        {
            self.group.add((key, None));
        }
        self.sequence += 1;
        self.group.bytes = 0;
        let ops = std::mem::take(&mut self.group.ops).into_iter().collect();
        let transaction = Arc::new(Transaction { sequence: self.sequence, ops });

        let commit = || shared.backend.commit(shared.claim, &transaction);
        let failed = |error: &Error| {
            *shared.trouble.lock() = Some(error.to_string());
            shared.observer.commit_failed();
        };
        let started = Instant::now();
        shared.persist("commit", commit, failed).await?;

        shared.observer.committed(self.group.waiters.len(), started.elapsed());
        *shared.trouble.lock() = None;
        shared.ledger.written(&transaction.ops);
        {
            let mut stats = shared.stats.lock();
            stats.transactions += 1;
            stats.writes += self.group.waiters.len() as u64;
        }
        for waiter in self.group.waiters.drain(..) {
            if shared.ended.is_cancelled() {
                return Err(Error::TermEnded);
            }
            waiter.callbacks.into_iter().for_each(|callback| callback());
            let _ = waiter.applied.send(());
        }
        Ok(())
    }
}
