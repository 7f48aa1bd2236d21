//! A PostgreSQL source: whether it can feed a job, and the publication and slot that a job keeps there.

mod shape;
mod slot;
mod table;

use std::path::Path;

use metasrv_catalog::Table;
use metasrv_catalog::job::{Connection, Job, SourceDescription, SourceFragment, SourceQuery};
use metasrv_pg::Profile;
use metasrv_types::quote_identifier;
use tokio::time::{Instant, timeout_at};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

pub(crate) use shape::Shape;
pub(crate) use slot::Slot;
pub(crate) use table::TableFacts;

use crate::limits::{DESCRIBE_TIMEOUT, SOURCE_IDLE_TRANSACTION_TIMEOUT, SOURCE_LOCK_TIMEOUT};
use crate::postgres::Session;
use crate::{Error, Result, postgres};

/// Refuses a source that cannot feed a job, or that does not answer in time.
pub async fn describe(query: &SourceQuery, secrets: Option<&Path>) -> Result<SourceDescription> {
    let deadline = Instant::now() + DESCRIBE_TIMEOUT;
    let client = connect(&query.connection, secrets).await?;
    let Ok(described) = timeout_at(deadline, read_description(&client, query)).await else {
        let address = postgres::target(&query.connection, secrets)?.address();
        return Err(Error::passing(format!("the source at {address} has not answered in {DESCRIBE_TIMEOUT:?}")));
    };
    described
}

async fn read_description(client: &Client, query: &SourceQuery) -> Result<SourceDescription> {
    check_server(client).await?;
    if let Some(name) = &query.slot
        && Slot::load(client, name).await?.is_none()
    {
        let fix = "A source can move only to an address of the same database, or of a copy that has its slots";
        return Err(Error::refused(format!("the database has no replication slot {name}"), fix));
    }
    let Some(name) = &query.table else { return Ok(SourceDescription::default()) };
    Ok(SourceDescription { table: Some(TableFacts::load(client, name, None).await?.describe()) })
}

/// Makes the job's publication and then its slot, since decoding fails on log that is older than the publication.
pub async fn provision(job: &Job, secrets: Option<&Path>) -> Result<()> {
    let feed = Feed::of(job)?;
    let slot = feed.slot()?;
    let client = connect_checked(&feed.source.connection, secrets).await?;
    slot::lock(&client, slot).await?;
    let facts = TableFacts::load(&client, &feed.source.table, Some(slot)).await?;
    facts.check_feeds(feed)?;
    if facts.publication.is_none() {
        facts.check_publishable()?;
        let statement = format!("CREATE PUBLICATION {slot} FOR TABLE ONLY {}", postgres::quoted(&feed.source.table));
        client.batch_execute(&statement).await?;
    } else {
        facts.membership(feed)?;
    }
    slot::create(&client, slot).await
}

/// Removes the job's slot and publication, ending any reader of them.
pub async fn release(job: &Job, secrets: Option<&Path>) -> Result<()> {
    let feed = Feed::of(job)?;
    let slot = feed.slot()?;
    let client = match connect(&feed.source.connection, secrets).await {
        // A database takes its slots and publications with it.
        Err(error) if error.is_missing_database() => return Ok(()),
        connected => connected?,
    };
    slot::lock(&client, slot).await?;
    slot::remove(&client, slot).await?;
    Ok(client.batch_execute(&format!("DROP PUBLICATION IF EXISTS {slot}")).await?)
}

/// Checks that the job's reader could run on this node. It disturbs no reader that does.
pub async fn check(job: &Job, secrets: Option<&Path>) -> Result<()> {
    let feed = Feed::of(job)?;
    let client = connect_checked(&feed.source.connection, secrets).await?;
    TableFacts::load(&client, &feed.source.table, None).await?.check_feeds(feed)?;
    if feed.source.split.is_some() {
        Slot::require(&client, feed.slot()?).await?;
    }
    Ok(())
}

/// The two ends of a table's job.
#[derive(Clone, Copy)]
pub(crate) struct Feed<'a> {
    pub source: &'a SourceFragment,
    pub table: &'a Table,
}

impl<'a> Feed<'a> {
    pub fn of(job: &'a Job) -> Result<Self> {
        match (job.source(), job.materialize()) {
            (Some(source), Some(materialize)) => Ok(Self { source, table: &materialize.table }),
            _ => Err(malformed("it has no source, or no table")),
        }
    }

    /// The name is checked because the replication protocol takes it unquoted.
    pub fn slot(self) -> Result<&'a str> {
        let name = &self.source.split.as_ref().ok_or_else(|| malformed("it has no slot"))?.slot;
        let is_plain = name.len() < 64 && quote_identifier(name) == *name && !name.contains('$') && name.is_ascii();
        if is_plain { Ok(name) } else { Err(malformed(&format!("{name:?} cannot name a slot"))) }
    }

    /// How a fix ends when the table may have missed changes.
    pub fn snapshot_fix(self) -> String {
        format!("then copy the table again with: metasrv job snapshot {}", self.table.name)
    }

    /// An error that a new snapshot mends.
    pub fn outdated(self, cause: String) -> Error {
        Error::refused(cause, format!("Make sure that the table can hold the source's rows, {}", self.snapshot_fix()))
    }

    pub fn key(self) -> &'a [String] {
        self.table.primary_key().map_or(&[], |key| &key.columns)
    }
}

pub(crate) const RECREATE_FIX: &str = "Drop the streamed table and create it again, which copies the source afresh";

pub(crate) fn malformed(problem: &str) -> Error {
    Error::refused(format!("the job cannot run: {problem}"), RECREATE_FIX)
}

/// A session with a source, as a job's reader has it.
pub async fn connect(connection: &Connection, secrets: Option<&Path>) -> Result<Session> {
    const PROFILE: Profile = Profile {
        lock_timeout: SOURCE_LOCK_TIMEOUT,
        idle_transaction_timeout: SOURCE_IDLE_TRANSACTION_TIMEOUT,
        // A marker reaches the reader only once it is flushed, and need not wait for a standby.
        settings: &[("synchronous_commit", "local"), ("default_transaction_read_only", "off")],
    };
    postgres::connect(connection, secrets, &PROFILE).await
}

async fn connect_checked(connection: &Connection, secrets: Option<&Path>) -> Result<Session> {
    let client = connect(connection, secrets).await?;
    check_server(&client).await?;
    Ok(client)
}

async fn check_server(client: &Client) -> Result<()> {
    const QUERY: &str = "
        SELECT current_setting('wal_level'), rolname::text, rolsuper OR rolreplication OR EXISTS (
                   SELECT FROM pg_roles hosted WHERE rolname = $1 AND pg_has_role(hosted.oid, 'MEMBER'))
        FROM pg_roles WHERE rolname = session_user";
    // Amazon RDS grants the right through a role.
    let row = client.query_typed_one(QUERY, &[(&"rds_replication", Type::TEXT)]).await?;
    let (wal_level, user): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
    let user = quote_identifier(user);
    if wal_level != "logical" {
        let fix = "Run this at the source, and then restart it: ALTER SYSTEM SET wal_level = logical;";
        return Err(Error::refused(format!("the source has wal_level = {wal_level}"), fix));
    }
    if !row.try_get::<_, bool>(2)? {
        let fix = format!("Run at the source: ALTER ROLE {user} REPLICATION;");
        return Err(Error::refused(format!("user {user} may not replicate"), fix));
    }
    Ok(())
}
