//! A job's replication slot.

use metasrv_catalog::job::Lsn;
use tokio::time::{Instant, sleep};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{PgLsn, Type};

use super::RECREATE_FIX;
use crate::limits::{SLOT_RELEASE_POLL, SOURCE_LOCK_TIMEOUT};
use crate::{Error, Result};

const OF_THIS_DATABASE: &str = "FROM pg_replication_slots WHERE slot_name = $1 AND database = current_database()";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// The slot has forgotten the transactions that committed before this.
    pub confirmed: Lsn,
    /// The end of the source's log.
    pub log_end: Lsn,
    pub retained_bytes: u64,
    pub is_active: bool,
    is_lost: bool,
}

impl Slot {
    pub async fn load(client: &Client, name: &str) -> Result<Option<Self>> {
        let query = format!(
            "SELECT confirmed_flush_lsn, restart_lsn, active, wal_status = 'lost', pg_current_wal_flush_lsn()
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
            is_lost: row.try_get::<_, Option<bool>>(3)?.unwrap_or(false),
        }))
    }

    /// The slot, which must still have its log.
    pub async fn require(client: &Client, name: &str) -> Result<Self> {
        match Self::load(client, name).await? {
            None => {
                let cause = format!("replication slot {name} is missing at the source, and with it the unread changes");
                Err(Error::refused(cause, RECREATE_FIX))
            }
            Some(Self { is_lost: true, .. }) => {
                let cause = format!("replication slot {name} fell behind max_slot_wal_keep_size and lost its log");
                Err(Error::refused(cause, RECREATE_FIX))
            }
            Some(slot) => Ok(slot),
        }
    }

    /// Like [`Self::require`], once whoever reads the slot has been ended.
    pub async fn take(client: &Client, name: &str) -> Result<Self> {
        let deadline = Instant::now() + SOURCE_LOCK_TIMEOUT;
        loop {
            let slot = Self::require(client, name).await?;
            if !slot.is_active {
                return Ok(slot);
            }
            evict(client, name, deadline).await?;
        }
    }

    /// Checks that the slot can send all that follows `lowest`, in the log that led to `highest`.
    pub fn check_covers(&self, name: &str, lowest: Lsn, highest: Lsn) -> Result<()> {
        let Self { confirmed, log_end, .. } = *self;
        if confirmed > lowest {
            let cause = format!(
                "replication slot {name} is at {confirmed}, beyond a region at {lowest}: it was recreated or read by \
                 someone else, and the changes in between are lost"
            );
            return Err(Error::refused(cause, RECREATE_FIX));
        }
        if highest > log_end {
            let cause = format!(
                "the source's log ends at {log_end}, before a region at {highest}: it is another server, or was restored"
            );
            return Err(Error::refused(cause, RECREATE_FIX));
        }
        Ok(())
    }
}

/// Held until the session ends, so that an undo cannot overtake a creation whose caller has given up.
pub(super) async fn lock(client: &Client, name: &str) -> Result<()> {
    client.query_typed("SELECT pg_advisory_lock(hashtextextended($1, 0))", &[(&name, Type::TEXT)]).await?;
    Ok(())
}

pub(super) async fn create(client: &Client, name: &str) -> Result<()> {
    if Slot::load(client, name).await?.is_some() {
        return Ok(());
    }
    match client.query_typed("SELECT pg_create_logical_replication_slot($1, 'pgoutput')", &[(&name, Type::NAME)]).await
    {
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
