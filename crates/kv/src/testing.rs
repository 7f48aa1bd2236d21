//! Fault injection, for testing what is built on a store.
//!
//! ```
//! use std::sync::Arc;
//!
//! use metasrv_kv::testing::{Call, CallKind, Fault, FaultyBackend};
//! use metasrv_kv::{Candidate, Store, WriteBatch};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> metasrv_kv::Result<()> {
//! let mut faults = vec![Fault::LoseReply, Fault::LoseRequest];
//! let script = move |call: &Call| match call.kind {
//!     CallKind::Commit => faults.pop().unwrap_or(Fault::None),
//!     _ => Fault::None,
//! };
//! let store = Store::new(Arc::new(FaultyBackend::new(Store::memory().backend(), script)));
//! let term = store.campaign(&Candidate::new("a")).await?;
//! term.commit(WriteBatch::new()).await?;
//! assert_eq!(term.stats().transactions, 1);
//! # Ok(())
//! # }
//! ```

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::backend::{Backend, Claim, Keys, Leader, Lease, LeaseId, Page, Read, Transaction};
use crate::{Error, Result};

/// A call that is about to be made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// What it does.
    pub kind: CallKind,
    /// The caller's term, for a commit, a read or a renewal.
    pub term: Option<u64>,
    /// The claim that goes with `term`, with which a test can take the lease away or replay a call.
    pub claim: Option<Claim>,
    /// What a commit writes. The keys of a batch appear under `data/`. A resend has the same sequence number.
    pub transaction: Option<Arc<Transaction>>,
}

/// The kinds of [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallKind {
    /// Writes one transaction.
    Commit,
    /// Reads one key or page.
    Read,
    /// Renews the lease.
    Renew,
    /// One of the steps of a campaign: waiting for the leader key, getting a lease, or taking the key.
    Campaign,
    /// Gives a lease back.
    Release,
    /// Asks who leads.
    Leader,
}

/// What happens to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It goes through.
    None,
    /// It has no effect, and the caller sees an unknown outcome.
    LoseRequest,
    /// It takes effect, and the caller sees an unknown outcome.
    LoseReply,
    /// It takes effect after a delay, unless the caller has given up.
    DelayRequest(Duration),
    /// It takes effect, and the answer comes after a delay.
    DelayReply(Duration),
    /// The caller sees an unknown outcome now, and the call arrives after a delay.
    Late(Duration),
    /// It arrives twice, and the caller gets the second answer.
    Duplicate,
    /// It has no effect, and is never answered. A term tries again after 10 seconds.
    HangBefore,
    /// It takes effect, and is never answered. A term tries again after 10 seconds.
    HangAfter,
}

type Script = Box<dyn FnMut(&Call) -> Fault + Send>;

/// Wraps a back end, and asks a script what happens to each call.
pub struct FaultyBackend {
    inner: Arc<dyn Backend>,
    script: Mutex<Script>,
}

impl FaultyBackend {
    /// Several wrappers may share one `inner`, to give each candidate faults of its own.
    pub fn new(inner: Arc<dyn Backend>, script: impl FnMut(&Call) -> Fault + Send + 'static) -> Self {
        Self { inner, script: Mutex::new(Box::new(script)) }
    }

    async fn run<T, F>(&self, call: Call, send: impl Fn(Arc<dyn Backend>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let fault = (self.script.lock())(&call);
        let send = move || send(self.inner.clone());
        match fault {
            Fault::None => return send().await,
            Fault::LoseRequest => {}
            Fault::LoseReply => drop(send().await),
            Fault::DelayRequest(delay) => {
                sleep(delay).await;
                return send().await;
            }
            Fault::DelayReply(delay) => {
                let reply = send().await;
                sleep(delay).await;
                return reply;
            }
            Fault::Late(delay) => {
                let request = send();
                tokio::spawn(async move {
                    sleep(delay).await;
                    drop(request.await);
                });
            }
            Fault::Duplicate => {
                drop(send().await);
                return send().await;
            }
            Fault::HangBefore => std::future::pending().await,
            Fault::HangAfter => {
                drop(send().await);
                std::future::pending().await
            }
        }
        Err(Error::unavailable(format!("injected fault {fault:?}")))
    }
}

fn call(kind: CallKind, claim: Option<Claim>) -> Call {
    Call { kind, term: claim.map(|claim| claim.term), claim, transaction: None }
}

#[async_trait]
impl Backend for FaultyBackend {
    async fn leader(&self) -> Result<Option<Leader>> {
        self.run(call(CallKind::Leader, None), |inner| async move { inner.leader().await }).await
    }

    async fn vacancy(&self) -> Result<bool> {
        self.run(call(CallKind::Campaign, None), |inner| async move { inner.vacancy().await }).await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        self.run(call(CallKind::Campaign, None), |inner| async move { inner.grant(ttl).await }).await
    }

    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>> {
        let send = |inner: Arc<dyn Backend>| {
            let address = address.to_owned();
            async move { inner.elect(lease, &address).await }
        };
        self.run(call(CallKind::Campaign, None), send).await
    }

    async fn renew(&self, claim: Claim) -> Result<()> {
        self.run(call(CallKind::Renew, Some(claim)), |inner| async move { inner.renew(claim).await }).await
    }

    async fn release(&self, lease: LeaseId) -> Result<()> {
        self.run(call(CallKind::Release, None), |inner| async move { inner.release(lease).await }).await
    }

    async fn depose(&self, term: u64) -> Result<()> {
        self.run(call(CallKind::Campaign, None), |inner| async move { inner.depose(term).await }).await
    }

    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()> {
        let send = |inner: Arc<dyn Backend>| {
            let transaction = transaction.clone();
            async move { inner.commit(claim, &transaction).await }
        };
        self.run(Call { transaction: Some(transaction.clone()), ..call(CallKind::Commit, Some(claim)) }, send).await
    }

    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        let send = |inner: Arc<dyn Backend>| {
            let read = read.clone();
            async move { inner.read(claim, &read).await }
        };
        self.run(call(CallKind::Read, Some(claim)), send).await
    }

    async fn peek(&self, keys: &Keys) -> Result<Page> {
        let send = |inner: Arc<dyn Backend>| {
            let keys = keys.clone();
            async move { inner.peek(&keys).await }
        };
        self.run(call(CallKind::Read, None), send).await
    }

    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        self.run(call(CallKind::Campaign, Some(claim)), |inner| async move { inner.pass_term(claim, term).await }).await
    }
}
