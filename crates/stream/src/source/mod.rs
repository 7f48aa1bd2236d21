//! A PostgreSQL source: whether it can feed a job, and the publication and slot that a job keeps there.

mod publication;
mod server;
mod shape;
mod slot;
mod table;

use std::path::Path;

use metasrv_catalog::Table;
use metasrv_catalog::job::{Connection, Job, SourceDescription, SourceFragment, SourceQuery};
use metasrv_pg::Profile;
use metasrv_types::{quote_identifier, quote_literal};
use tokio::time::{Instant, timeout_at};

pub(crate) use publication::keep_harmless;
pub(crate) use server::check_server;
pub(crate) use shape::Shape;
pub(crate) use slot::Slot;
pub(crate) use table::{TableFacts, run_at_source};

use crate::limits::{DESCRIBE_TIMEOUT, SOURCE_IDLE_TRANSACTION_TIMEOUT, SOURCE_LOCK_TIMEOUT};
use crate::postgres::Session;
use crate::{Error, Obstacle, Result, postgres};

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

async fn read_description(client: &Session, query: &SourceQuery) -> Result<SourceDescription> {
    check_server(client).await?;
    if let Some(name) = &query.slot
        && !publication::exists(client, name).await?
    {
        let fix = "A source can move only to an address of the same database, or of a copy of it";
        return Err(Error::refused(format!("the database has no publication {name}"), fix));
    }
    let Some(name) = &query.table else { return Ok(SourceDescription::default()) };
    Ok(SourceDescription { table: Some(TableFacts::load(client, name, None).await?.describe()) })
}

/// Makes the job's publication and then its slot, since decoding fails on log that is older than the publication.
pub async fn provision(job: &Job, secrets: Option<&Path>) -> Result<()> {
    let feed = Feed::of(job)?;
    let (client, slot) = (publish(feed, secrets).await?, feed.slot()?);
    if Slot::load(&client, slot).await?.is_some() {
        return Ok(());
    }
    // The reader may start much later, and must know what has changed since the start of its log.
    let shape = quote_literal(&Shape::load(&client, feed).await?.0.to_json());
    client.batch_execute(&format!("COMMENT ON PUBLICATION {slot} IS {shape}")).await?;
    slot::create(&client, slot).await
}

/// Gives up what the job has not read. Making a slot waits for the open transactions, so that whatever a copy cannot yet
/// see is in the new log. Advancing the old slot would not.
pub(crate) async fn renew(feed: Feed<'_>, secrets: Option<&Path>) -> Result<()> {
    let (client, slot) = (publish(feed, secrets).await?, feed.slot()?);
    slot::remove(&client, slot).await?;
    slot::create(&client, slot).await
}

/// Returns a session that holds the slot's lock.
async fn publish(feed: Feed<'_>, secrets: Option<&Path>) -> Result<Session> {
    let (client, slot) = (connect_checked(&feed.source.connection, secrets).await?, feed.slot()?);
    slot::lock(&client, slot).await?;
    let facts = TableFacts::load(&client, &feed.source.table, Some(slot)).await?;
    facts.check_feeds(feed)?;
    publication::publish(&client, feed, &facts).await?;
    Ok(client)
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
    TableFacts::load(&client, &feed.source.table, None).await?.check_feeds(feed)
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

    pub fn snapshot_command(self) -> String {
        format!("metasrv job snapshot {}", self.table.name)
    }

    pub fn blocked(self, obstacle: Obstacle, cause: impl Into<String>) -> Error {
        let fix = format!("To make the table equal to the source as it is now, run: {}", self.snapshot_command());
        Error { obstacle: Some(obstacle), ..Error::refused(cause, fix) }
    }

    pub fn key(self) -> &'a [String] {
        self.table.primary_key().map_or(&[], |key| &key.columns)
    }
}

pub(crate) fn malformed(problem: &str) -> Error {
    let fix = "Drop the streamed table and create it again, which copies the source afresh";
    Error::refused(format!("the job cannot run: {problem}"), fix)
}

/// A session with a source, as a job's reader has it.
pub async fn connect(connection: &Connection, secrets: Option<&Path>) -> Result<Session> {
    const PROFILE: Profile = Profile {
        lock_timeout: SOURCE_LOCK_TIMEOUT,
        idle_transaction_timeout: SOURCE_IDLE_TRANSACTION_TIMEOUT,
        // A marker reaches the reader only once it is flushed, and need not wait for a standby.
        // Compiling the query of a table's facts would take far longer than running it.
        settings: &[("synchronous_commit", "local"), ("default_transaction_read_only", "off"), ("jit", "off")],
    };
    postgres::connect(connection, secrets, &PROFILE).await
}

async fn connect_checked(connection: &Connection, secrets: Option<&Path>) -> Result<Session> {
    let client = connect(connection, secrets).await?;
    check_server(&client).await?;
    Ok(client)
}
