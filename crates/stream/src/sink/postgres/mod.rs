//! The sink that keeps a copy of a table in another PostgreSQL server.
//!
//! Its cursor is a row of `metasrv_sink_cursors`, in the copy's schema. Every transaction begins by updating that row
//! under the actor's epoch, so a predecessor that still runs on another node can commit nothing.

mod statements;
mod table;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::{Connection, Epoch, ExternalName, Lsn, SinkSchema};
use metasrv_catalog::region::RegionSchema;
use metasrv_pg::Profile;
use metasrv_types::quote_identifier;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, GenericClient, Transaction};

use self::statements::Layout;
use self::table::TargetFacts;
use self::writer::Writer;
use super::cursor::{Cursor, Shape, decode, differ, encode};
use super::project::Projection;
use super::{Change, Definition, Offsets, Output, Target};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{SINK_IDLE_TRANSACTION_TIMEOUT, SINK_LOCK_TIMEOUT};
use crate::postgres::{Session, connect, quoted};

const CURSORS: &str = "metasrv_sink_cursors";
const LOCK_CURSORS: &str = "SELECT pg_advisory_xact_lock(hashtext('metasrv_sink_cursors'))";

pub(super) struct PostgresSink {
    pub definition: Arc<Definition>,
    pub secrets: Option<PathBuf>,
    pub connection: Connection,
    pub table: ExternalName,
    pub schema: SinkSchema,
}

impl PostgresSink {
    async fn connect(&self) -> Result<Session> {
        // The time-outs keep a frozen predecessor from holding the lock on the cursor.
        const PROFILE: Profile = Profile {
            lock_timeout: SINK_LOCK_TIMEOUT,
            idle_transaction_timeout: SINK_IDLE_TRANSACTION_TIMEOUT,
            settings: &[],
        };
        connect(&self.connection, self.secrets.as_deref(), &PROFILE).await
    }

    fn cursors(&self) -> String {
        format!("{}.{CURSORS}", quote_identifier(&self.table.schema))
    }

    fn key<'a>(&self, shape: &'a Shape) -> Result<&'a [usize]> {
        shape.key.as_deref().ok_or_else(|| {
            let cause = format!("the sink leaves out part of the primary key of {}", self.definition.merge.table.name);
            Error::refused(cause, "Create the sink with every column of the key")
        })
    }

    /// Checks that the table can take the rows.
    async fn check_table(&self, client: &(impl GenericClient + Sync), layout: &Layout<'_>) -> Result<TargetFacts> {
        let table = layout.table;
        if !exists(client, table).await? {
            return Err(self.definition.broken(format!("PostgreSQL table {table} is gone")));
        }
        let facts = TargetFacts::load(client, layout).await?;
        match client.batch_execute(&layout.rehearse()).await {
            Ok(()) => Ok(facts),
            Err(error) if error.code() == Some(&SqlState::INVALID_COLUMN_REFERENCE) => {
                let key = layout.key_names();
                let fix = format!("In PostgreSQL, run: ALTER TABLE {table} ADD UNIQUE ({key})");
                Err(Error::refused(format!("PostgreSQL table {table} has no key on ({key})"), fix))
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    /// Whether this sink has its cursor already. Refuses a table that is another sink's.
    async fn has_cursor(&self, transaction: &Transaction<'_>) -> Result<bool> {
        let (cursors, table) = (self.cursors(), quoted(&self.table));
        if !exists(transaction, &cursors).await? {
            let create = format!(
                "CREATE TABLE {cursors} (owner text PRIMARY KEY, sink text NOT NULL, target text NOT NULL UNIQUE,
                 made_target boolean NOT NULL, had_rows boolean NOT NULL, epoch text COLLATE \"C\" NOT NULL, state text NOT NULL)"
            );
            transaction.batch_execute(&create).await.map_err(|error| self.failure(error))?;
        }
        let query = format!("SELECT owner, sink FROM {cursors} WHERE target = $1");
        let Some(row) = transaction.query_opt(&query, &[&self.table.name]).await? else { return Ok(false) };
        if row.try_get::<_, &str>(0)? == self.definition.owner {
            return Ok(true);
        }
        let cause = format!("PostgreSQL table {table} is written by sink {}", row.try_get::<_, &str>(1)?);
        Err(Error::refused(
            cause,
            format!("Choose another table or, if that sink is gone, delete its row in {cursors}"),
        ))
    }

    async fn remove_cursor(&self, undo: bool) -> Result<()> {
        let (mut client, cursors) = (self.connect().await?, self.cursors());
        let transaction = client.transaction().await?;
        transaction.batch_execute(LOCK_CURSORS).await?;
        if !exists(&transaction, &cursors).await? {
            return Ok(());
        }
        let delete = format!("DELETE FROM {cursors} WHERE owner = $1 RETURNING made_target");
        let Some(row) = transaction.query_opt(&delete, &[&self.definition.owner]).await? else { return Ok(()) };
        let made = (undo && row.try_get(0)?).then(|| quoted(&self.table));
        let unused = (!has_rows(&transaction, &cursors).await?).then_some(cursors);
        for table in made.into_iter().chain(unused) {
            // A table stays if it is another user's, or if someone has built on it.
            let drop = format!("SAVEPOINT dropping; DROP TABLE IF EXISTS {table}");
            match transaction.batch_execute(&drop).await.map_err(Error::from) {
                Err(error) if error.kind == ErrorKind::Refused => {
                    transaction.batch_execute("ROLLBACK TO dropping").await?
                }
                dropped => dropped?,
            }
        }
        Ok(transaction.commit().await?)
    }

    fn failure(&self, error: tokio_postgres::Error) -> Error {
        // Changes from different regions come in any order, and a snapshot's in that of the key.
        let is_clash = error.code() == Some(&SqlState::UNIQUE_VIOLATION);
        let mut error = Error::from(error);
        if is_clash {
            error.fix = format!("Drop that key in PostgreSQL, or run: metasrv job snapshot {}", self.definition.name);
        }
        Error { cause: format!("cannot write table {}: {}", quoted(&self.table), error.cause), ..error }
    }

    fn lost_cursor(&self) -> Error {
        self.definition.broken(format!("the sink's row in PostgreSQL table {} is gone", self.cursors()))
    }

    /// Begins a transaction that moves the cursor.
    async fn begin<'a>(&self, client: &'a mut Client, epoch: &str, cursor: &Cursor) -> Result<Transaction<'a>> {
        let transaction = client.transaction().await?;
        let update = format!("UPDATE {} SET state = $1 WHERE owner = $2 AND epoch = $3", self.cursors());
        match transaction.execute(&update, &[&encode(cursor), &self.definition.owner, &epoch]).await? {
            // The next attempt finds out which it is.
            0 => Err(Error::passing("the sink's cursor in PostgreSQL has been taken over or removed")),
            _ => Ok(transaction),
        }
    }
}

#[async_trait]
impl Target for PostgresSink {
    async fn check(&self) -> Result<()> {
        let cursor = Cursor::first(&self.definition, &self.schema)?;
        self.key(&cursor.latest_shape(&self.definition, &self.schema)?)?;
        self.connect().await.map(drop)
    }

    async fn provision(&self) -> Result<()> {
        if self.table.name == CURSORS {
            return Err(Error::refused(format!("table {CURSORS} holds the cursors of sinks"), "Choose another name"));
        }
        let mut cursor = Cursor::first(&self.definition, &self.schema)?;
        let (shape, table) = (cursor.latest_shape(&self.definition, &self.schema)?, quoted(&self.table));
        let layout = Layout { table: &table, columns: &shape.columns, key: self.key(&shape)? };
        cursor.columns.clone_from(&shape.columns);
        let mut client = self.connect().await?;
        let transaction = client.transaction().await?;
        transaction.batch_execute(LOCK_CURSORS).await?;
        if self.has_cursor(&transaction).await? {
            return Ok(());
        }
        let is_new = !exists(&transaction, &table).await?;
        if is_new {
            transaction.batch_execute(&layout.create()).await.map_err(|error| self.failure(error))?;
        }
        self.check_table(&transaction, &layout).await?;
        let had_rows = has_rows(&transaction, &table).await?;
        let insert = format!("INSERT INTO {} VALUES ($1, $2, $3, $4, $5, '', $6)", self.cursors());
        let (owner, name, state) = (&self.definition.owner, self.definition.name.to_string(), encode(&cursor));
        transaction.execute(&insert, &[owner, &name, &self.table.name, &is_new, &had_rows, &state]).await?;
        Ok(transaction.commit().await?)
    }

    async fn release(&self, undo: bool) -> Result<()> {
        match self.remove_cursor(undo).await {
            // A refusal, such as a wrong password, also stopped `provision`. So there is nothing to undo.
            Err(error) if undo && error.kind == ErrorKind::Refused => Ok(()),
            released => released,
        }
    }

    async fn open<'a>(&'a self, Epoch { fence, attempt }: Epoch) -> Result<Box<dyn Output + 'a>> {
        let (client, cursors) = (self.connect().await?, self.cursors());
        if !exists(&*client, &cursors).await? {
            return Err(self.lost_cursor());
        }
        let epoch = format!("{:020}.{:020}.{attempt:020}", fence.term, fence.sequence);
        let update = format!(
            "UPDATE {cursors} SET epoch = greatest(epoch, $1) WHERE owner = $2 RETURNING epoch, state, had_rows"
        );
        let row = client.query_opt(&update, &[&epoch, &self.definition.owner]).await?;
        let row = row.ok_or_else(|| self.lost_cursor())?;
        if row.try_get::<_, &str>(0)? != epoch {
            return Err(Error::ended("a later run of the sink has taken its cursor over"));
        }
        let (cursor, had_rows) = (decode(row.try_get::<_, &str>(1)?, &cursors)?, row.try_get(2)?);
        Ok(Box::new(PostgresOutput { sink: self, client, epoch, cursor, had_rows, writer: None }))
    }
}

struct PostgresOutput<'a> {
    sink: &'a PostgresSink,
    client: Session,
    /// Sorts as the epoch does.
    epoch: String,
    cursor: Cursor,
    /// The table may hold rows that the sink did not write.
    had_rows: bool,
    writer: Option<Writer>,
}

#[async_trait]
impl Output for PostgresOutput<'_> {
    fn offsets(&self) -> Offsets {
        self.cursor.offsets.clone()
    }

    fn is_outdated(&self) -> bool {
        self.cursor.snapshots != self.sink.definition.merge.snapshots
    }

    fn check_open(&self) -> Result<()> {
        if self.client.is_closed() {
            Err(Error::passing("PostgreSQL has closed the sink's connection"))
        } else {
            Ok(())
        }
    }

    async fn reshape(&mut self, schema: &Arc<RegionSchema>) -> Result<Projection> {
        let (sink, table) = (self.sink, quoted(&self.sink.table));
        let shape = self.cursor.shape(&sink.definition, &sink.schema, schema)?;
        let layout = Layout { table: &table, columns: &shape.columns, key: sink.key(&shape)? };
        if differ(&self.cursor.columns, &shape.columns) {
            let old = std::mem::replace(&mut self.cursor.columns, shape.columns.clone());
            let transaction = sink.begin(&mut self.client, &self.epoch, &self.cursor).await?;
            transaction.batch_execute(&layout.alter(&old)).await.map_err(|error| sink.failure(error))?;
            transaction.commit().await?;
        }
        let facts = sink.check_table(&*self.client, &layout).await?;
        self.writer = Some(Writer::prepare(&self.client, &layout, schema, facts).await?);
        Ok(shape.projection)
    }

    async fn write(&mut self, changes: Vec<Change>, offsets: Offsets) -> Result<()> {
        let (sink, writer) = (self.sink, self.writer.as_ref().expect("reshape comes first"));
        self.cursor.offsets = offsets;
        let transaction = sink.begin(&mut self.client, &self.epoch, &self.cursor).await?;
        writer.write(&transaction, changes, |error| sink.failure(error)).await?;
        transaction.commit().await.map_err(|error| sink.failure(error))
    }

    async fn truncate(&mut self, _: Lsn, offsets: Offsets) -> Result<()> {
        let (sink, table) = (self.sink, quoted(&self.sink.table));
        let event = sink.definition.why_emptied(self.is_outdated());
        (self.cursor.offsets, self.cursor.snapshots) = (offsets, sink.definition.merge.snapshots);
        let transaction = sink.begin(&mut self.client, &self.epoch, &self.cursor).await?;
        if self.had_rows && has_rows(&transaction, &table).await? {
            let cause = format!("{event}, and PostgreSQL table {table} had rows before the sink");
            return Err(Error::refused(cause, format!("If they may go too, run in PostgreSQL: TRUNCATE {table}")));
        }
        // Unlike TRUNCATE, this needs no further right and waits for no reader.
        transaction.batch_execute(&format!("DELETE FROM {table}")).await.map_err(|error| sink.failure(error))?;
        let update = format!("UPDATE {} SET had_rows = false WHERE owner = $1", sink.cursors());
        transaction.execute(&update, &[&sink.definition.owner]).await?;
        self.had_rows = false;
        transaction.commit().await.map_err(|error| sink.failure(error))
    }
}

async fn exists(client: &(impl GenericClient + Sync), table: &str) -> Result<bool> {
    Ok(client.query_one("SELECT to_regclass($1) IS NOT NULL", &[&table]).await?.try_get(0)?)
}

async fn has_rows(transaction: &Transaction<'_>, table: &str) -> Result<bool> {
    Ok(transaction.query_one(&format!("SELECT EXISTS (SELECT FROM {table})"), &[]).await?.try_get(0)?)
}
