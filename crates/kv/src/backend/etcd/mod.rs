//! The etcd back end. Beside the keys of [`Term`](crate::Term), it keeps these under the URL's prefix:
//!
//! | Key | Value |
//! |---|---|
//! | `format` | the version of this layout |
//! | `term` | the number of the last term |
//! | `leader` | `TERM ADDRESS`, attached to the leader's lease |
//! | `sequence` | `TERM SEQUENCE` of the last transaction, which the next one compares and raises |

mod members;
mod tls;
mod url;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use etcd_client::{
    Client, Compare, CompareOp, GetOptions, GetResponse, KeyValue, PutOptions, Txn, TxnOp, TxnOpResponse, TxnResponse,
};
use snafu::{OptionExt, ensure};

use self::members::{Members, Pace, Reply, says};
pub(super) use self::url::Url;
use super::{Backend, Claim, Keys, Leader, Lease, LeaseId, Page, Read, Snapshot, Transaction, View};
use crate::error::{CorruptSnafu, Error, Result, TermEndedSnafu};
use crate::limits::VACANCY_WAIT;
use crate::limits::etcd::{OPEN_WAIT, REPLY_BYTES};
use crate::retry::within;

const FORMAT_VERSION: i64 = 1;

const FORMAT: &str = "format";
const TERM: &str = "term";
const LEADER: &str = "leader";
const SEQUENCE: &str = "sequence";

pub(crate) struct EtcdBackend {
    members: Members,
    root: String,
}

impl EtcdBackend {
    /// Opens what follows `etcd:` in a URL.
    pub async fn open(url: &str) -> Result<Self> {
        let url = Url::parse(url).map_err(|reason| Error::Unusable { store: "etcd://".into(), reason })?;
        let backend = Self { root: url.root.clone(), members: Members::new(url) };
        match within(OPEN_WAIT, backend.last_term()).await {
            Ok(_) => Ok(backend),
            // Servers must be able to start during an outage. Each election makes the same check.
            Err(Error::Unavailable { .. }) => backend.members.check_tls().await.map(|()| backend),
            Err(error) => Err(error),
        }
    }

    fn key(&self, name: &str) -> Vec<u8> {
        [&self.root, name].concat().into_bytes()
    }

    fn get(&self, name: &str) -> TxnOp {
        TxnOp::get(self.key(name), None)
    }

    async fn send(&self, txn: impl Fn() -> Txn) -> Result<TxnResponse> {
        let txn = &txn;
        self.members.ask(Pace::PROMPT, |client| async move { client.kv_client().txn(txn()).await }).await
    }

    /// Not a transaction, which etcd may refuse once its file is over the quota even if it only reads. A leader then
    /// keeps its lease, and goes on serving the catalog.
    async fn leader_key(&self) -> Result<Option<KeyValue>> {
        let get = |client: Arc<Client>| async move { client.kv_client().get(self.key(LEADER), None).await };
        Ok(self.members.ask(Pace::PROMPT, get).await?.take_kvs().pop())
    }

    /// The last term and the revision at which it was stored, both 0 in an empty store. Checks the format.
    async fn last_term(&self) -> Result<(u64, i64)> {
        let [format, term] = found(&self.send(|| Txn::new().and_then([self.get(FORMAT), self.get(TERM)])).await?);
        let (format, term) = match (format, term) {
            (None, None) => return Ok((0, 0)),
            (format, term) => (format.and_then(|format| format.value_str().ok()?.parse().ok()), term),
        };
        match format {
            Some(FORMAT_VERSION) => {}
            Some(format) if format > FORMAT_VERSION => {
                return Err(self.members.unusable(super::newer_format(format, FORMAT_VERSION)));
            }
            _ => return Err(self.members.unusable("its keys are not those of a metasrv store. Choose another prefix")),
        }
        let term = term.and_then(|term| Some((term.value_str().ok()?.parse().ok()?, term.mod_revision())));
        term.context(CorruptSnafu { key: [&self.root, TERM].concat(), reason: "it is missing or not a number" })
    }

    fn is_leader(&self, claim: Claim) -> Compare {
        Compare::lease(self.key(LEADER), CompareOp::Equal, claim.lease.0)
    }

    fn fenced(&self, claim: Claim, transaction: &Transaction) -> Txn {
        let mark = |sequence| format!("{} {sequence}", claim.term);
        let is_next = Compare::value(self.key(SEQUENCE), CompareOp::Equal, mark(transaction.sequence - 1));
        let writes = transaction.ops.iter().map(|(key, value)| match value {
            Some(value) => TxnOp::put(self.key(key), &value[..], None),
            None => TxnOp::delete(self.key(key), None),
        });
        let raise = TxnOp::put(self.key(SEQUENCE), mark(transaction.sequence), None);
        Txn::new()
            .when([self.is_leader(claim), is_next])
            .and_then(writes.chain([raise]).collect::<Vec<_>>())
            .or_else([self.get(LEADER), self.get(SEQUENCE)])
    }

    /// Watches first and looks second, so that no deletion falls in between.
    async fn watch_leader_key(&self, client: &Client) -> Reply<bool> {
        let is_free = || async { Ok(client.kv_client().get(self.key(LEADER), None).await?.kvs().is_empty()) };
        let mut watch = client.watch_client().watch(self.key(LEADER), None).await?;
        let created = watch.message().await?;
        if let free @ (Ok(true) | Err(_)) = is_free().await {
            return free;
        }
        if created.is_none_or(|created| created.canceled()) {
            return Err(etcd_client::Error::WatchError("the watch of the leader key was refused".into()));
        }
        // An event or a cancellation, compaction included, is only a reason to look again.
        match tokio::time::timeout(VACANCY_WAIT, watch.message()).await {
            Ok(message) => message.and(is_free().await),
            Err(_) => Ok(false),
        }
    }

    /// Asks for no order, because etcd loads a whole range to sort it, and returns keys in order anyway.
    async fn range(
        &self,
        client: &Client,
        claim: Option<Claim>,
        keys: &Keys,
        revision: i64,
    ) -> Reply<Option<TxnResponse>> {
        let options = GetOptions::new().with_revision(revision);
        let (key, options, mut limit) = match keys {
            Keys::One(key) => (key, options, 1),
            Keys::Range { prefix, from, limit } => {
                (from, options.with_range(super::prefix_end(&[&self.root, prefix.as_str()].concat())), *limit as i64)
            }
        };
        let mut kv = client.kv_client().max_decoding_message_size(REPLY_BYTES);
        loop {
            let get = TxnOp::get(self.key(key), Some(options.clone().with_limit(limit)));
            let fence = Vec::from_iter(claim.map(|claim| self.is_leader(claim)));
            match kv.txn(Txn::new().when(fence).and_then([get])).await {
                Err(error) if says(&error, "has been compacted") => return Ok(None),
                Err(error) if says(&error, "message length too large") && limit > 1 => limit = (limit / 8).max(1),
                reply => return reply.map(Some),
            }
        }
    }

    fn page(&self, mut range: GetResponse, view: &View) -> Result<Page> {
        let entries = range.take_kvs().into_iter().map(|entry| {
            let (mut key, value) = entry.into_key_value();
            key.drain(..self.root.len());
            let key = String::from_utf8(key).map_err(|error| Error::Corrupt {
                key: String::from_utf8_lossy(error.as_bytes()).into_owned(),
                reason: "its key is not UTF-8".into(),
            })?;
            Ok((key, value.into()))
        });
        let revision = range.header().ok_or_else(|| Error::unavailable("etcd's reply has no header"))?.revision();
        let snapshot = matches!(view, View::Pin).then(|| Arc::new(revision) as Snapshot);
        Ok(Page { entries: entries.collect::<Result<_>>()?, more: range.more(), snapshot })
    }
}

#[async_trait]
impl Backend for EtcdBackend {
    async fn leader(&self) -> Result<Option<Leader>> {
        let Some(leader) = self.leader_key().await? else { return Ok(None) };
        let damaged = CorruptSnafu { key: [&self.root, LEADER].concat(), reason: "it is not a term and an address" };
        split_term(&leader).map(|(term, address)| Some(Leader::new(address, term))).context(damaged)
    }

    async fn vacancy(&self) -> Result<bool> {
        self.members.ask(Pace::WATCH, |client| async move { self.watch_leader_key(&client).await }).await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let seconds = ttl.as_secs_f64().ceil() as i64;
        let grant = |client: Arc<Client>| async move { client.lease_client().grant(seconds, None).await };
        let lease = self.members.ask(Pace::PROMPT, grant).await?;
        Ok(Lease::new(LeaseId(lease.id()), Duration::from_secs(lease.ttl().unsigned_abs())))
    }

    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>> {
        let (last, revision) = self.last_term().await?;
        let term = last + 1;
        let txn = &Txn::new()
            .when([
                Compare::version(self.key(LEADER), CompareOp::Equal, 0),
                Compare::mod_revision(self.key(TERM), CompareOp::Equal, revision),
            ])
            .and_then([
                TxnOp::put(self.key(LEADER), format!("{term} {address}"), Some(PutOptions::new().with_lease(lease.0))),
                TxnOp::put(self.key(TERM), term.to_string(), None),
                TxnOp::put(self.key(SEQUENCE), format!("{term} 0"), None),
                TxnOp::put(self.key(FORMAT), FORMAT_VERSION.to_string(), None),
            ])
            .or_else([self.get(LEADER)]);
        let elect =
            |client: Arc<Client>| async move { unless_lease_is_gone(client.kv_client().txn(txn.clone()).await) };
        let Some(reply) = self.members.ask(Pace::PROMPT, elect).await? else { return Ok(None) };
        if reply.succeeded() {
            return Ok(Some(term));
        }
        // Another copy of this request may be the one that won.
        let [leader] = found(&reply);
        Ok(leader.filter(|leader| leader.lease() == lease.0).and_then(|leader| Some(split_term(&leader)?.0)))
    }

    async fn renew(&self, claim: Claim) -> Result<()> {
        let renew = |client: Arc<Client>| async move {
            unless_lease_is_gone(client.lease_client().keep_alive(claim.lease.0).await.map(drop))
        };
        // A lease outlives a deleted key, and a member that has lost its quorum may still renew it. The read sees both.
        let (renewed, leader) = tokio::try_join!(self.members.ask(Pace::PROMPT, renew), self.leader_key())?;
        ensure!(renewed.is_some() && leader.is_some_and(|leader| leader.lease() == claim.lease.0), TermEndedSnafu);
        Ok(())
    }

    async fn release(&self, lease: LeaseId) -> Result<()> {
        let revoke =
            |client: Arc<Client>| async move { unless_lease_is_gone(client.lease_client().revoke(lease.0).await) };
        self.members.ask(Pace::PROMPT, revoke).await.map(drop)
    }

    async fn depose(&self, term: u64) -> Result<()> {
        match self.leader_key().await?.filter(|leader| split_term(leader).is_some_and(|(held, _)| held == term)) {
            Some(leader) => self.release(LeaseId(leader.lease())).await,
            None => Ok(()),
        }
    }

    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()> {
        let reply = self.send(|| self.fenced(claim, transaction)).await?;
        if reply.succeeded() {
            return Ok(());
        }
        let [leader, mark] = found(&reply);
        let leads = leader.is_some_and(|leader| leader.lease() == claim.lease.0);
        let applied = mark.as_ref().and_then(split_term).is_some_and(|(term, sequence)| {
            term == claim.term && sequence.parse().is_ok_and(|sequence: u64| sequence >= transaction.sequence)
        });
        ensure!(leads && applied, TermEndedSnafu);
        Ok(())
    }

    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        let revision = match &read.view {
            View::Latest | View::Pin => 0,
            View::At(snapshot) => match snapshot.downcast_ref() {
                Some(revision) => *revision,
                None => return Ok(None),
            },
        };
        let pace = if matches!(read.keys, Keys::One(_)) { Pace::PROMPT } else { Pace::HEAVY };
        let range = |client: Arc<Client>| async move { self.range(&client, Some(claim), &read.keys, revision).await };
        let Some(reply) = self.members.ask(pace, range).await? else { return Ok(None) };
        // Only a claim that holds the leader key gets a range back.
        let range = ranges(&reply).next().context(TermEndedSnafu)?;
        self.page(range, &read.view).map(Some)
    }

    async fn peek(&self, keys: &Keys) -> Result<Page> {
        let range = |client: Arc<Client>| async move { self.range(&client, None, keys, 0).await };
        let range = self.members.ask(Pace::HEAVY, range).await?.and_then(|reply| ranges(&reply).next());
        self.page(range.ok_or_else(|| Error::unavailable("etcd's reply has no range"))?, &View::Latest)
    }

    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        let (last, revision) = self.last_term().await?;
        let raise = || {
            Txn::new()
                .when([self.is_leader(claim), Compare::mod_revision(self.key(TERM), CompareOp::Equal, revision)])
                .and_then([TxnOp::put(self.key(TERM), last.max(term).to_string(), None)])
                .or_else([self.get(LEADER)])
        };
        let reply = self.send(raise).await?;
        if reply.succeeded() {
            return Ok(());
        }
        let [leader] = found(&reply);
        ensure!(leader.is_some_and(|leader| leader.lease() == claim.lease.0), TermEndedSnafu);
        Err(Error::unavailable("another request raised the term meanwhile"))
    }
}

fn ranges(reply: &TxnResponse) -> impl Iterator<Item = GetResponse> {
    reply.op_responses().into_iter().filter_map(|response| match response {
        TxnOpResponse::Get(range) => Some(range),
        _ => None,
    })
}

/// What each of a transaction's gets found.
fn found<const N: usize>(reply: &TxnResponse) -> [Option<KeyValue>; N] {
    let mut ranges = ranges(reply);
    std::array::from_fn(|_| ranges.next()?.take_kvs().pop())
}

fn split_term(entry: &KeyValue) -> Option<(u64, &str)> {
    let (term, rest) = entry.value_str().ok()?.split_once(' ')?;
    Some((term.parse().ok()?, rest))
}

fn unless_lease_is_gone<T>(reply: Reply<T>) -> Reply<Option<T>> {
    match reply {
        // How the client reports a renewal that etcd answered with TTL 0.
        Err(etcd_client::Error::LeaseKeepAliveError(reason)) if reason.contains("lease not found") => Ok(None),
        Err(error) if says(&error, "lease not found") => Ok(None),
        reply => reply.map(Some),
    }
}
