//! The PostgreSQL back end. Every write is one statement, so a server that freezes holds no lock.
//!
//! The leader key is a row that refers to a lease. Leases run out by the database's clock, and the key is free once the
//! lease's row is deleted. That waits for a renewal under way, so a renewal that succeeds was in time.

mod link;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use snafu::ensure;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_postgres::Row;

use self::link::{Link, Links};
use super::{Backend, Claim, Keys, Leader, Lease, LeaseId, Page, Read, Transaction, View, prefix_end};
use crate::error::TermEndedSnafu;
use crate::limits::postgres::{HEAD_BYTES, READS, VACANCY_POLL};
use crate::limits::{OPEN_WAIT, PAGE_BYTES, VACANCY_WAIT};
use crate::{Error, Result};

/// The statements below take a claim as $1 and $2, and as $3 the last sequence number that was acknowledged. A database
/// that has lost that transaction in a failover thereby ends the term.
macro_rules! holds {
    () => {
        "election.lease = $1 AND term = $2 AND sequence >= $3"
    };
}

const HOLDS: &str = concat!("SELECT FROM election WHERE ", holds!());
const RENEW: &str = concat!(
    "UPDATE lease SET expires = clock_timestamp() + ttl FROM election
      WHERE id = $1 AND expires > clock_timestamp() AND ",
    holds!(),
    " RETURNING id"
);
const PASS_TERM: &str =
    concat!("UPDATE election SET passed_term = greatest(passed_term, $4) WHERE ", holds!(), " RETURNING term");
/// A resend writes too, so that it waits for the synchronous standbys as the first sending did.
const COMMIT: &str = concat!(
    "WITH turn AS (UPDATE election SET is_new = sequence < $4, sequence = greatest(sequence, $4) WHERE ",
    holds!(),
    " RETURNING is_new),
     ops AS (SELECT ops.* FROM turn, unnest($5::bytea[], $6::bytea[], $7::bytea[]) ops (head, tail, value) WHERE is_new),
     deleted AS (DELETE FROM entry USING ops WHERE ops.value IS NULL AND entry.head = ops.head AND entry.tail = ops.tail),
     put AS (INSERT INTO entry SELECT * FROM ops WHERE value IS NOT NULL
                 ON CONFLICT (head, sha256(tail)) DO UPDATE SET value = excluded.value)
     SELECT FROM turn"
);
const LEADER: &str = "SELECT address, term FROM election JOIN lease ON id = lease WHERE expires > clock_timestamp()";
const GRANT: &str = "INSERT INTO lease (ttl, expires)
    SELECT ttl, clock_timestamp() + ttl FROM make_interval(secs => $1) ttl RETURNING id";
const EXPIRE: &str = "DELETE FROM lease WHERE expires <= clock_timestamp()";
const DEPOSE: &str = "DELETE FROM lease USING election WHERE id = election.lease AND term = $1";
const ELECT: &str = "UPDATE election
       SET term = CASE WHEN lease = $1 THEN term ELSE greatest(term, passed_term) + 1 END,
           sequence = CASE WHEN lease = $1 THEN sequence ELSE 0 END, lease = $1, address = $2
     WHERE coalesce(lease, $1) = $1 AND $1 IN (SELECT id FROM lease) RETURNING term";
/// Values past a full page are not sent.
const SELECT: &str = "SELECT head || tail,
           CASE WHEN sum(length(value)) OVER (ORDER BY head, tail ROWS UNBOUNDED PRECEDING) - length(value) < $6::bigint
                THEN value ELSE '' END
      FROM entry WHERE head BETWEEN $1 AND $2 AND head || tail >= $3 AND head || tail < $4 ORDER BY head, tail LIMIT $5";

pub(crate) struct PostgresBackend {
    links: Arc<Links>,
    reads: Semaphore,
    /// The last transaction that was acknowledged, with its claim.
    applied: Mutex<Option<(Claim, u64)>>,
}

impl PostgresBackend {
    pub async fn open(url: &str) -> Result<Self> {
        let links = Links::new(url)?;
        links.check(OPEN_WAIT).await?;
        Ok(Self { links: links.into(), reads: Semaphore::new(READS), applied: Mutex::default() })
    }

    /// Runs a statement that returns a row if the claim holds the leader key.
    async fn fenced(&self, claim: Claim, sql: &'static str, more: link::Parameters<'_>) -> Result<()> {
        let applied = self.applied.lock().filter(|(own, _)| *own == claim).map_or(0, |(_, sequence)| sequence);
        let (term, applied) = (claim.term.cast_signed(), applied.cast_signed());
        let fence: link::Parameters = &[&claim.lease.0, &term, &applied];
        ensure!(!self.links.query(sql, &[fence, more].concat()).await?.is_empty(), TermEndedSnafu);
        Ok(())
    }

    async fn pin(&self, keys: &Keys) -> Result<Page> {
        let mut link = self.links.take().await?;
        link.query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", &[]).await?;
        let page = select(&mut link, keys).await?;
        let snapshot = Pinned { link: Some(link).into(), links: self.links.clone() };
        Ok(Page { snapshot: Some(Arc::new(snapshot)), ..page })
    }
}

/// A snapshot is a link that is left inside a transaction.
struct Pinned {
    link: tokio::sync::Mutex<Option<Link>>,
    links: Arc<Links>,
}

impl Pinned {
    /// `None` once a read has failed or was dropped.
    async fn read(&self, keys: &Keys) -> Option<Page> {
        let mut slot = self.link.lock().await;
        let mut link = slot.take()?;
        let page = select(&mut link, keys).await.ok()?;
        *slot = Some(link);
        Some(page)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let (Some(mut link), Ok(runtime)) = (self.link.get_mut().take(), tokio::runtime::Handle::try_current()) {
            let links = self.links.clone();
            runtime.spawn(async move { link.query("ROLLBACK", &[]).await.map(|_| links.give_back(link)) });
        }
    }
}

#[async_trait]
impl Backend for PostgresBackend {
    async fn leader(&self) -> Result<Option<Leader>> {
        let _turn = self.reads.acquire().await;
        let leader = |row: &Row| Leader::new(row.get::<_, &str>(0), row.get::<_, i64>(1).cast_unsigned());
        Ok(self.links.query(LEADER, &[]).await?.first().map(leader))
    }

    async fn vacancy(&self) -> Result<bool> {
        let deadline = Instant::now() + VACANCY_WAIT;
        while self.leader().await?.is_some() {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            sleep(VACANCY_POLL).await;
        }
        Ok(true)
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        Ok(Lease::new(LeaseId(self.links.query(GRANT, &[&ttl.as_secs_f64()]).await?[0].get(0)), ttl))
    }

    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>> {
        self.links.query(EXPIRE, &[]).await?;
        let won = self.links.query(ELECT, &[&lease.0, &address]).await?;
        Ok(won.first().map(|row| row.get::<_, i64>(0).cast_unsigned()))
    }

    async fn renew(&self, claim: Claim) -> Result<()> {
        self.fenced(claim, RENEW, &[]).await
    }

    async fn release(&self, lease: LeaseId) -> Result<()> {
        self.links.query("DELETE FROM lease WHERE id = $1", &[&lease.0]).await.map(drop)
    }

    async fn depose(&self, term: u64) -> Result<()> {
        self.links.query(DEPOSE, &[&term.cast_signed()]).await.map(drop)
    }

    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()> {
        let (heads, tails): (Vec<_>, Vec<_>) = transaction.ops.iter().map(|(key, _)| split(key.as_bytes())).unzip();
        let values: Vec<_> = transaction.ops.iter().map(|(_, value)| value.as_deref()).collect();
        self.fenced(claim, COMMIT, &[&transaction.sequence.cast_signed(), &heads, &tails, &values]).await?;
        let mut applied = self.applied.lock();
        if applied.is_none_or(|(own, sequence)| own != claim || sequence < transaction.sequence) {
            *applied = Some((claim, transaction.sequence));
        }
        Ok(())
    }

    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        let _turn = self.reads.acquire().await;
        let page = match &read.view {
            View::Latest => Some(self.peek(&read.keys).await?),
            View::Pin => Some(self.pin(&read.keys).await?),
            View::At(snapshot) => match snapshot.downcast_ref::<Pinned>() {
                Some(pinned) => pinned.read(&read.keys).await,
                None => None,
            },
        };
        // A claim that holds now has held throughout the read.
        self.fenced(claim, HOLDS, &[]).await?;
        Ok(page)
    }

    async fn peek(&self, keys: &Keys) -> Result<Page> {
        let mut link = self.links.take().await?;
        let page = select(&mut link, keys).await?;
        self.links.give_back(link);
        Ok(page)
    }

    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        self.fenced(claim, PASS_TERM, &[&term.cast_signed()]).await
    }
}

fn split(key: &[u8]) -> (&[u8], &[u8]) {
    key.split_at(key.len().min(HEAD_BYTES))
}

async fn select(link: &mut Link, keys: &Keys) -> Result<Page> {
    let (from, end, limit) = match keys {
        Keys::One(key) => (key.as_bytes(), [key.as_bytes(), b"\0"].concat(), 1),
        Keys::Range { prefix, from, limit } => (from.as_bytes(), prefix_end(prefix), *limit),
    };
    let (count, bytes) = (i64::try_from(limit).unwrap_or(i64::MAX).saturating_add(1), PAGE_BYTES as i64);
    let rows = link.query(SELECT, &[&split(from).0, &split(&end).0, &from, &end, &count, &bytes]).await?;
    let entry = |row: Row| match String::from_utf8(row.get(0)) {
        Ok(key) => Ok((key, Bytes::from(row.get::<_, Vec<u8>>(1)))),
        Err(error) => Err(Error::Corrupt { key: "metasrv_store.entry".into(), reason: error.to_string() }),
    };
    Page::fill(rows.into_iter().map(entry), limit)
}
