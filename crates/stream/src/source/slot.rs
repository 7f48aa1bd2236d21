//! A job's replication slot.

use metasrv_catalog::job::Lsn;
use metasrv_pg::Version;
use tokio::time::{Instant, sleep};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{PgLsn, Type};

use super::Feed;
use crate::limits::{SLOT_RELEASE_POLL, SOURCE_LOCK_TIMEOUT};
use crate::postgres::Session;
use crate::{Error, Obstacle, Result};

const OF_THIS_DATABASE: &str = "FROM pg_replication_slots s WHERE slot_name = $1 AND database = current_database()";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// The slot has forgotten the transactions that committed before this.
    pub confirmed: Lsn,
    /// The end of the source's log.
    pub log_end: Lsn,
    pub retained_bytes: u64,
    pub is_active: bool,
    /// Why the source has given up its log, if it has.
    loss: Option<&'static str>,
}

impl Slot {
    pub async fn load(client: &Client, name: &str) -> Result<Option<Self>> {
        let query = format!(
            "SELECT confirmed_flush_lsn, restart_lsn, active, coalesce(to_jsonb(s) ->> 'invalidation_reason', wal_status),
                    pg_current_wal_flush_lsn()
             {OF_THIS_DATABASE}"
        );
        let Some(row) = client.query_typed_opt(&query, &[(&name, Type::TEXT)]).await? else { return Ok(None) };
        let lsn = |index| row.try_get::<_, Option<PgLsn>>(index).map(|lsn| lsn.map(|lsn| Lsn(lsn.into())));
        let log_end = lsn(4)?.unwrap_or_default();
        Ok(Some(Self {
            confirmed: lsn(0)?.unwrap_or_default(),
            log_end,
            retained_bytes: lsn(1)?.map_or(0, |restart| log_end.0.saturating_sub(restart.0)),
            is_active: row.try_get(2)?,
            loss: match row.try_get::<_, Option<&str>>(3)? {
                None | Some("reserved" | "extended" | "unreserved") => None,
                Some("lost" | "wal_removed") => Some("it fell behind max_slot_wal_keep_size"),
                Some("idle_timeout") => Some("it was unused for longer than idle_replication_slot_timeout"),
                Some(_) => Some("see its invalidation_reason in pg_replication_slots"),
            },
        }))
    }

    /// The job's slot, which must still have its log.
    pub async fn require(client: &Client, feed: Feed<'_>) -> Result<Self> {
        let name = feed.slot()?;
        let problem = match Self::load(client, name).await? {
            None => "is missing at the source, and with it the unread changes".to_owned(),
            Some(Self { loss: Some(reason), .. }) => format!("has lost its log: {reason}"),
            Some(slot) => return Ok(slot),
        };
        Err(feed.blocked(Obstacle::Gap, format!("replication slot {name} {problem}")))
    }

    /// Like [`Self::require`], once whoever reads the slot has been ended.
    pub async fn take(client: &Client, feed: Feed<'_>) -> Result<Self> {
        let deadline = Instant::now() + SOURCE_LOCK_TIMEOUT;
        loop {
            let slot = Self::require(client, feed).await?;
            if !slot.is_active {
                return Ok(slot);
            }
            evict(client, feed.slot()?, deadline).await?;
        }
    }

    /// Checks that the slot can send all that follows `lowest`.
    pub fn check_covers(&self, feed: Feed<'_>, lowest: Lsn) -> Result<()> {
        if self.confirmed <= lowest {
            return Ok(());
        }
        let cause = format!(
            "replication slot {} is at {}, beyond a region at {lowest}. Either that region went back in time, or the \
             slot was recreated or read by someone else",
            feed.slot()?,
            self.confirmed
        );
        Err(feed.blocked(Obstacle::Gap, cause))
    }
}

/// Held until the session ends, so that an undo cannot overtake a creation whose caller has given up.
pub(super) async fn lock(client: &Client, name: &str) -> Result<()> {
    client.query_typed("SELECT pg_advisory_lock(hashtextextended($1, 0))", &[(&name, Type::TEXT)]).await?;
    Ok(())
}

/// Where it can, it makes a failover slot, which standbys copy, so that the job outlives a switchover.
pub(super) async fn create(client: &Session, name: &str) -> Result<()> {
    let failover = if client.version() >= Version(17) { ", failover => true" } else { "" };
    let query = format!("SELECT pg_create_logical_replication_slot($1, 'pgoutput'{failover})");
    match client.query_typed(&query, &[(&name, Type::NAME)]).await {
        Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            let cause = format!("replication slot {name} cannot be made until the source's open transactions end");
            Err(Error { cause, ..error.into() })
        }
        created => Ok(created.map(drop)?),
    }
}

pub(super) async fn remove(client: &Client, name: &str) -> Result<()> {
    let query = format!("SELECT pg_drop_replication_slot(slot_name) {OF_THIS_DATABASE}");
    let deadline = Instant::now() + SOURCE_LOCK_TIMEOUT;
    loop {
        match client.query_typed(&query, &[(&name, Type::TEXT)]).await {
            Err(error) if error.code() == Some(&SqlState::OBJECT_IN_USE) => evict(client, name, deadline).await?,
            dropped => return Ok(dropped.map(drop)?),
        }
    }
}

async fn evict(client: &Client, name: &str, deadline: Instant) -> Result<()> {
    if Instant::now() > deadline {
        return Err(Error::passing(format!("another session keeps hold of replication slot {name}")));
    }
    let query = format!("SELECT pg_terminate_backend(active_pid) {OF_THIS_DATABASE}");
    client.query_typed(&query, &[(&name, Type::TEXT)]).await?;
    sleep(SLOT_RELEASE_POLL).await;
    Ok(())
}
