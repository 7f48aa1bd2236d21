//! The back end for tests and simulations.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::election::Election;
use super::{Backend, Claim, Keys, Leader, Lease, LeaseId, Page, Read, Snapshot, Transaction, View};
use crate::Result;

type Entries = BTreeMap<String, Bytes>;

/// A store in this process's memory, with real leases and any number of candidates. It is deterministic, and takes its
/// time from `tokio::time`.
#[derive(Default)]
pub struct MemoryBackend {
    election: Election,
    data: Mutex<Data>,
}

#[derive(Default)]
struct Data {
    /// Copied on write while a snapshot shares it.
    entries: Arc<Entries>,
    /// The term and sequence number of the last transaction.
    applied: (u64, u64),
}

impl MemoryBackend {
    /// An empty store.
    pub fn new() -> Self {
        Self { election: Election::after_term(0), data: Mutex::default() }
    }
}

#[async_trait]
impl Backend for MemoryBackend {
    async fn leader(&self) -> Result<Option<Leader>> {
        Ok(self.election.leader())
    }

    async fn vacancy(&self) -> Result<bool> {
        Ok(self.election.vacancy().await)
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        Ok(self.election.grant(ttl))
    }

    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>> {
        Ok(self.election.elect(lease, address))
    }

    async fn renew(&self, claim: Claim) -> Result<()> {
        self.election.renew(claim)
    }

    async fn release(&self, lease: LeaseId) -> Result<()> {
        self.election.release(lease);
        Ok(())
    }

    async fn depose(&self, term: u64) -> Result<()> {
        self.election.depose(term);
        Ok(())
    }

    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()> {
        // Locked before the check, so that a successor cannot read between the check and the write.
        let mut data = self.data.lock();
        self.election.check(claim)?;
        if (claim.term, transaction.sequence) <= data.applied {
            return Ok(());
        }
        data.applied = (claim.term, transaction.sequence);
        let entries = Arc::make_mut(&mut data.entries);
        for (key, value) in &transaction.ops {
            match value {
                Some(value) => entries.insert(key.clone(), value.clone()),
                None => entries.remove(key),
            };
        }
        Ok(())
    }

    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        let data = self.data.lock();
        self.election.check(claim)?;
        let snapshot = || Some(data.entries.clone() as Snapshot);
        Ok(match &read.view {
            View::Latest => Some(select(&data.entries, &read.keys)),
            View::Pin => Some(Page { snapshot: snapshot(), ..select(&data.entries, &read.keys) }),
            View::At(snapshot) => snapshot.downcast_ref().map(|entries| select(entries, &read.keys)),
        })
    }

    async fn peek(&self, keys: &Keys) -> Result<Page> {
        Ok(select(&self.data.lock().entries, keys))
    }

    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        self.election.pass_term(claim, term)
    }
}

fn select(entries: &Entries, keys: &Keys) -> Page {
    let owned = |(key, value): (&String, &Bytes)| Ok::<_, std::convert::Infallible>((key.clone(), value.clone()));
    let Ok(page) = match keys {
        Keys::One(key) => Page::fill(entries.get_key_value(key).into_iter().map(owned), 1),
        Keys::Range { prefix, from, limit } => {
            let rest = entries.range::<String, _>((Bound::Included(from), Bound::Unbounded));
            Page::fill(rest.take_while(|(key, _)| key.starts_with(prefix)).map(owned), *limit)
        }
    };
    page
}
