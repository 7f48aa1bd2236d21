//! What the tests share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metasrv_kv::backend::{Claim, Transaction};
use metasrv_kv::testing::{Call, CallKind, Fault, FaultyBackend};
use metasrv_kv::{Bytes, Candidate, Store, Term, WriteBatch};
use metasrv_testing::PATIENCE;
use parking_lot::Mutex;

/// Longer than any test waits, so a test that sees a handover has not seen a lease run out.
pub const LONG_LEASE: Duration = Duration::from_secs(600);
pub const SHORT_LEASE: Duration = Duration::from_secs(2);

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it happens before the deadline")
}

pub async fn lead_for(store: &Store, address: &str, ttl: Duration) -> Term {
    soon(store.campaign(&Candidate::new(address).lease_ttl(ttl))).await.unwrap()
}

pub async fn lead(store: &Store) -> Term {
    lead_for(store, "a", LONG_LEASE).await
}

pub fn put(key: impl Into<String>, value: impl Into<Bytes>) -> WriteBatch {
    let mut batch = WriteBatch::new();
    batch.put(key, value);
    batch
}

pub fn delete(key: &str) -> WriteBatch {
    let mut batch = WriteBatch::new();
    batch.delete(key);
    batch
}

/// Bytes whose period divides no part's length, so that swapped parts show.
pub fn pattern(seed: u8, length: usize) -> Bytes {
    let period: Vec<u8> = (0..251).map(|byte| byte ^ seed).collect();
    Bytes::from(period.repeat(length.div_ceil(period.len()))).slice(..length)
}

/// Writes `k/00000` and onwards.
pub async fn fill(term: &Term, count: usize, value: impl Into<Bytes>) {
    let value = value.into();
    let writes: Vec<_> = (0..count).map(|n| term.submit(put(format!("k/{n:05}"), value.clone())).unwrap()).collect();
    for write in writes {
        soon(write).await.unwrap();
    }
}

pub fn wrap(store: &Store, script: impl FnMut(&Call) -> Fault + Send + 'static) -> Store {
    Store::new(Arc::new(FaultyBackend::new(store.backend(), script)))
}

/// The first calls of one kind meet these faults.
pub fn with_faults(store: &Store, kind: CallKind, faults: impl Into<Vec<Fault>>) -> Store {
    let mut faults = faults.into().into_iter();
    wrap(store, move |call| if call.kind == kind { faults.next().unwrap_or(Fault::None) } else { Fault::None })
}

/// Records the calls to a back end.
#[derive(Clone, Default)]
pub struct Spy(Arc<Mutex<Vec<Call>>>);

impl Spy {
    pub fn watch(&self, store: &Store) -> Store {
        let calls = self.0.clone();
        wrap(store, move |call| {
            calls.lock().push(call.clone());
            Fault::None
        })
    }

    /// The claim that was used last.
    pub fn claim(&self) -> Claim {
        self.0.lock().iter().rev().find_map(|call| call.claim).unwrap()
    }

    pub fn transactions(&self) -> Vec<Arc<Transaction>> {
        self.0.lock().iter().filter_map(|call| call.transaction.clone()).collect()
    }
}

/// The back end's keys, as the commits that were let through have left them.
#[derive(Clone, Default)]
pub struct Mirror(Arc<Mutex<BTreeMap<String, usize>>>);

impl Mirror {
    /// Lets `commits` commits through, and hangs the rest.
    pub fn watch(&self, store: &Store, mut commits: usize) -> Store {
        let mirror = self.clone();
        wrap(store, move |call| {
            let Some(transaction) = &call.transaction else { return Fault::None };
            let Some(left) = commits.checked_sub(1) else { return Fault::HangBefore };
            commits = left;
            for (key, value) in &transaction.ops {
                match value {
                    Some(value) => mirror.0.lock().insert(key.clone(), value.len()),
                    None => mirror.0.lock().remove(key),
                };
            }
            Fault::None
        })
    }

    pub fn keys(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    pub fn part_bytes(&self) -> usize {
        self.0.lock().iter().filter(|(key, _)| key.starts_with("part/")).map(|(_, bytes)| bytes).sum()
    }
}
