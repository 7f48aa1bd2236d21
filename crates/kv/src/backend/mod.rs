//! What a store is built on. Only those who write or wrap a back end need this module.

mod election;
#[cfg(feature = "etcd")]
mod etcd;
mod memory;
mod postgres;
mod sqlite;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::memory::MemoryBackend;
use crate::{Error, Result};

/// Leases, the leader key, and keys that only the leader may touch.
///
/// Each method makes one attempt; time-outs, retries, merging and large values are the caller's work. Any call may be
/// dropped, repeated or overtaken by later ones. [`Error::Unavailable`] means that the
/// outcome is unknown, and [`Error::TermEnded`] that the claim no longer holds the leader key.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Who holds the leader key.
    async fn leader(&self) -> Result<Option<Leader>>;

    /// Waits until the leader key is free, and says so. May give up with `false`, and should within a few seconds.
    async fn vacancy(&self) -> Result<bool>;

    /// Starts a lease, which may be longer than was asked for.
    async fn grant(&self, ttl: Duration) -> Result<Lease>;

    /// Takes the leader key, if it is free, for as long as the lease lasts, raises the stored term and returns it. A repeat returns the
    /// same term. `None` if another holds the leader key or the lease is gone.
    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>>;

    /// Restarts the lease of a claim that still holds the leader key, for the TTL that was granted.
    async fn renew(&self, claim: Claim) -> Result<()>;

    /// Ends a lease, if it exists, and frees the leader key if it holds it.
    async fn release(&self, lease: LeaseId) -> Result<()>;

    /// Ends the lease that holds the leader key for `term`, if one does. A back end that cannot leaves it to run out.
    async fn depose(&self, _term: u64) -> Result<()> {
        Ok(())
    }

    /// Applies a transaction atomically and durably, if the claim holds the leader key. One whose sequence number has already
    /// applied in this term succeeds and changes nothing.
    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()>;

    /// Reads in key order, if the claim holds the leader key. `None` if the snapshot that was asked for is no longer kept.
    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>>;

    /// Reads the present in key order, whoever holds the leader key, and writes nothing.
    async fn peek(&self, keys: &Keys) -> Result<Page>;

    /// Durably makes every later term higher than `term`, if the claim holds the leader key.
    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()>;
}

/// The elected server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leader {
    /// The address that it campaigned with.
    pub address: String,
    /// The number of its term.
    pub term: u64,
}

impl Leader {
    /// The server at `address`, elected for `term`.
    pub fn new(address: impl Into<String>, term: u64) -> Self {
        Self { address: address.into(), term }
    }
}

/// Names a lease. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(pub i64);

/// A lease as it was granted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lease {
    /// Its name.
    pub id: LeaseId,
    /// How long it lasts unless renewed.
    pub ttl: Duration,
}

impl Lease {
    /// A lease that lasts for `ttl`.
    pub fn new(id: LeaseId, ttl: Duration) -> Self {
        Self { id, ttl }
    }
}

/// A caller's claim to be the leader, which the back end checks on each use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The lease that won the election.
    pub lease: LeaseId,
    /// The term that it won.
    pub term: u64,
}

/// Writes that fit one etcd transaction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transaction {
    /// Counts from 1 in each term. The next is sent only once this one is known to have applied.
    pub sequence: u64,
    /// At most one for each key. `None` deletes.
    pub ops: Vec<(String, Option<Bytes>)>,
}

/// One request for keys and their values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Read {
    /// Which keys.
    pub keys: Keys,
    /// As of when.
    pub view: View,
}

/// The keys that a [`Read`] asks for.
#[derive(Clone, Debug)]
pub enum Keys {
    /// Exactly this one.
    One(String),
    /// Those with a prefix. A back end may return fewer than `limit`, but at least one if there is one.
    Range {
        /// What they begin with.
        prefix: String,
        /// The lowest that is wanted. It has the prefix, and need not exist.
        from: String,
        /// The most that are wanted.
        limit: usize,
    },
}

/// The moment that a [`Read`] sees.
#[derive(Clone, Debug)]
pub enum View {
    /// The present.
    Latest,
    /// The present, which the page must return as a snapshot for later reads.
    Pin,
    /// The moment of an earlier read.
    At(Snapshot),
}

/// Whatever a back end needs to read one moment again. Dropping it frees that moment.
pub type Snapshot = Arc<dyn Any + Send + Sync>;

/// The answer to a [`Read`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Page {
    /// In key order.
    pub entries: Vec<(String, Bytes)>,
    /// Whether the range goes on after the last entry.
    pub more: bool,
    /// Set in answer to [`View::Pin`].
    pub snapshot: Option<Snapshot>,
}

impl Page {
    /// Takes entries until there are `limit` of them or the page is full.
    fn fill<E>(entries: impl Iterator<Item = Result<(String, Bytes), E>>, limit: usize) -> Result<Self, E> {
        let mut page = Self::default();
        let mut bytes = 0;
        for entry in entries {
            if page.entries.len() >= limit || bytes >= crate::limits::PAGE_BYTES {
                page.more = true;
                break;
            }
            let (key, value) = entry?;
            bytes += key.len() + value.len();
            page.entries.push((key, value));
        }
        Ok(page)
    }
}

/// A bound above every key with the prefix and below all later keys. No UTF-8 text holds the byte 0xff.
fn prefix_end(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), b"\xff"].concat()
}

fn newer_format(found: i64, known: i64) -> String {
    format!("it has format {found}, and this version of metasrv reads format {known}. Upgrade metasrv")
}

#[cfg(feature = "etcd")]
pub(crate) fn exposes_etcd_password(url: &str) -> bool {
    etcd::Url::parse(url).is_ok_and(|url| url.exposes_password())
}

/// Opens the back end that a URL names.
pub(crate) async fn open(url: &str) -> Result<Arc<dyn Backend>> {
    let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
    // A URL may hold a password, so an error quotes only its scheme, and only if that scheme is known.
    let unusable = |store: &str, reason: &str| Err(Error::Unusable { store: store.into(), reason: reason.into() });
    match scheme.to_ascii_lowercase().as_str() {
        "sqlite" => match rest.strip_prefix("//").unwrap_or(rest) {
            "" | ":memory:" => unusable("sqlite:", "it names no file. Write sqlite:FILE"),
            path => Ok(Arc::new(sqlite::SqliteBackend::open(path.as_ref()).await?)),
        },
        "postgres" | "postgresql" => Ok(Arc::new(postgres::PostgresBackend::open(&format!("postgres:{rest}")).await?)),
        #[cfg(feature = "etcd")]
        "etcd" => Ok(Arc::new(etcd::EtcdBackend::open(rest).await?)),
        #[cfg(not(feature = "etcd"))]
        "etcd" => unusable(
            "etcd://",
            "this build has no etcd support. Install protoc (Debian: apt-get install protobuf-compiler libprotobuf-dev), \
             then run in metasrv's source folder: cargo install --locked --path . --features etcd",
        ),
        _ => unusable(
            "URL",
            "write sqlite:FILE, postgres://USER@HOST:PORT/DATABASE or etcd://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...][/PREFIX]",
        ),
    }
}
