//! Opening a store, and campaigning to lead it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::backend::{Backend, Claim, Leader, MemoryBackend};
use crate::limits::{DEFAULT_LEASE_TTL, MAX_LEASE_TTL, MIN_LEASE_TTL};
use crate::retry::{Backoff, bounded, within};
use crate::term::HeldLease;
use crate::{Error, Observer, Result, Term};

/// A server that wants to lead.
#[derive(Clone, Debug)]
pub struct Candidate {
    address: String,
    lease_ttl: Duration,
}

impl Candidate {
    /// A candidate that others can reach at `address`, with a lease of 3 seconds.
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), lease_ttl: DEFAULT_LEASE_TTL }
    }

    /// How long the leader key stays taken after its holder goes silent. It is kept between 100 ms and a day, and etcd rounds
    /// it up to whole seconds and to its own minimum, 2 seconds by default.
    #[must_use]
    pub fn lease_ttl(mut self, ttl: Duration) -> Self {
        self.lease_ttl = ttl.clamp(MIN_LEASE_TTL, MAX_LEASE_TTL);
        self
    }
}

/// A cheap handle on a store. To read or write, win a [`Term`] with [`campaign`](Self::campaign).
#[derive(Clone)]
pub struct Store {
    backend: Arc<dyn Backend>,
    trouble: Arc<Mutex<Option<String>>>,
    observer: Arc<dyn Observer>,
}

impl Store {
    /// A store on any back end.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, trouble: Arc::default(), observer: Arc::new(()) }
    }

    /// Has the terms that this handle and its clones win report their commits.
    #[must_use]
    pub fn with_observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer, ..self }
    }

    /// An empty store that lasts as long as its handles.
    pub fn memory() -> Self {
        Self::new(Arc::new(MemoryBackend::new()))
    }

    /// Opens the store that a URL names.
    ///
    /// | URL | Store |
    /// |---|---|
    /// | `sqlite:FILE` | A file, made if it is missing, for one process at a time. |
    /// | `postgres://USER@HOST:PORT/DATABASE` | The schema `metasrv_store` of a PostgreSQL database, made if it is missing. |
    /// | `etcd://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...][/PREFIX]` | An etcd cluster. Needs the feature `etcd`. |
    ///
    /// For TLS to etcd add `?cacert=FILE`, and for a client certificate `&cert=FILE&key=FILE`.
    ///
    /// The prefix is `metasrv` by default, and the user and password may be percent-encoded. A server that does not
    /// answer yet is no error: [`campaign`](Self::campaign) waits for it.
    pub async fn open(url: impl AsRef<str>) -> Result<Self> {
        crate::backend::open(url.as_ref()).await.map(Self::new)
    }

    /// Whether [`open`](Self::open) would send the URL's password off this machine without TLS.
    pub fn exposes_password(url: &str) -> bool {
        match url.trim().split_once(':') {
            #[cfg(feature = "etcd")]
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("etcd") => crate::backend::exposes_etcd_password(rest),
            _ => false,
        }
    }

    /// The back end, for wrapping.
    pub fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    /// Who leads now, if anyone. Asks the store once.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        bounded(self.backend.leader()).await
    }

    /// The first keys with a prefix, up to `limit`, without an election and so without any write. A leader may change
    /// them at any moment. Asks the store once.
    pub async fn first_keys(&self, prefix: &str, limit: usize) -> Result<Vec<String>> {
        bounded(crate::term::first_keys(&*self.backend, prefix, limit)).await
    }

    /// Why the last attempt of a [`campaign`](Self::campaign) on this handle or a clone failed, if it did.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    /// Waits until the candidate is elected. It outlasts a store that is unavailable, and fails only where retrying
    /// cannot help. Dropping the future withdraws the candidate.
    pub async fn campaign(&self, candidate: &Candidate) -> Result<Term> {
        let mut backoff = Backoff::new("campaign");
        loop {
            let outcome = self.try_to_win(candidate).await;
            *self.trouble.lock() = outcome.as_ref().err().map(ToString::to_string);
            match outcome {
                Ok(Some(term)) => return Ok(term),
                Ok(None) => backoff = Backoff::new("campaign"),
                Err(error @ (Error::Unavailable { .. } | Error::TermEnded)) => backoff.after(&error).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// One attempt to be elected. Unless it wins, its lease is released, even if the attempt is dropped. That undoes an
    /// election whose reply was lost, and stops an election that is still on its way.
    async fn try_to_win(&self, candidate: &Candidate) -> Result<Option<Term>> {
        if !bounded(self.backend.vacancy()).await? {
            return Ok(None);
        }
        let asked = Instant::now();
        let lease = bounded(self.backend.grant(candidate.lease_ttl)).await?;
        let held = HeldLease::new(self.backend(), lease);
        let Some(term) = within(lease.ttl, self.backend.elect(lease.id, &candidate.address)).await? else {
            return Ok(None);
        };
        let claim = Claim { lease: lease.id, term };
        Term::start(self.backend(), self.observer.clone(), claim, held, asked).await.map(Some)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
