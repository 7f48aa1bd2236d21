//! A region's state tables, in three tables of its own file, so that they commit with its rows.
//!
//! The tables are there only while the region has a state table.

use futures::FutureExt;
use metasrv_catalog::region::{RegionSchema, RegionState};
use metasrv_stream::regions::TextRow;
use metasrv_stream::regions::limits::{MARKS_AT_ONCE, PAGE_BYTES, PAGE_CHUNKS};
use metasrv_stream::regions::state::{Chunk, Log, Mark, StateTables, Storage};
use metasrv_types::{RegionId, StateTableId, Value};
use rusqlite::types::Value as Cell;
use rusqlite::{Connection, OptionalExtension, params_from_iter};

use super::file::has_table;
use super::layout::{Layout, Role, side_table};
use super::{cell, change, rows};
use crate::fault::{Fault, Result};
use crate::state::fed_by_source;

const LEDGER: &str = "_metasrv_ledger";
const CHUNKS: &str = "_metasrv_chunks";
const MARKS: &str = "_metasrv_marks";
pub(super) const STATE_TABLES: [&str; 3] = [LEDGER, CHUNKS, MARKS];

/// A region within an open transaction.
pub(super) struct Held<'a> {
    connection: &'a Connection,
    state: &'a RegionState,
    layout: Layout<'a>,
    ledger: String,
    chunks: String,
    marks: String,
    /// Whether the rows that it gets are a snapshot of the region, and not new writes.
    is_copy: bool,
}

pub(super) type Tables<'a> = StateTables<'a, Held<'a>>;

/// Runs a call on [`Tables`].
pub(super) fn now<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    work.now_or_never().expect("SQLite blocks, and never waits")
}

pub(super) fn exists(connection: &Connection, schema: &RegionSchema) -> Result<bool> {
    has_table(connection, &side_table(schema, LEDGER))
}

pub(super) fn create(connection: &Connection, schema: &RegionSchema) -> Result<()> {
    let [ledger, chunks, marks] = STATE_TABLES.map(|name| side_table(schema, name));
    Ok(connection.execute_batch(&format!(
        "CREATE TABLE IF NOT EXISTS {ledger} (id INTEGER PRIMARY KEY, ledger TEXT NOT NULL);
         CREATE TABLE IF NOT EXISTS {chunks} (
             log INTEGER, last INTEGER, start_bytes INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (log, last));
         CREATE TABLE IF NOT EXISTS {marks} (
             input INTEGER, key BLOB, body TEXT NOT NULL, PRIMARY KEY (input, key)) WITHOUT ROWID"
    ))?)
}

pub(super) fn load<'a>(connection: &'a Connection, region: RegionId, state: &'a RegionState) -> Result<Tables<'a>> {
    let held = Held::new(connection, state);
    let ledger = held.stored_ledger()?;
    StateTables::load(held, region, state, ledger.as_deref())
}

/// Refuses a client's rows, or tells the outbox of them.
pub(super) fn before_put(
    connection: &Connection,
    region: RegionId,
    state: &RegionState,
    rows: &[Vec<Value>],
) -> Result<()> {
    let tables = load(connection, region, state)?;
    if tables.is_fed() { Err(fed_by_source()) } else { now(tables.before_put(rows)) }
}

/// Refuses to stage an insert while the outbox is full. Waiting for room would hold the table's lock against the DROP
/// SINK that makes it.
pub(super) fn before_insert(connection: &Connection, region: RegionId, state: &RegionState) -> Result<()> {
    load(connection, region, state)?.check_room().map_err(Fault::failed)
}

/// Tells the outbox of a change that took the region from the schema `from` to `state`.
pub(super) fn after_apply(
    connection: &Connection,
    region: RegionId,
    state: &RegionState,
    from: &RegionSchema,
    truncated: bool,
    inserted: &[Vec<Value>],
) -> Result<()> {
    if !exists(connection, &state.schema)? {
        return Ok(());
    }
    let inserted = inserted.iter().map(|row| row.iter().map(Value::to_text).collect()).collect();
    let id = state.applied.as_deref().unwrap_or_default();
    now(load(connection, region, state)?.after_apply(id, from, truncated, inserted))
}

impl<'a> Held<'a> {
    pub fn new(connection: &'a Connection, state: &'a RegionState) -> Self {
        let [ledger, chunks, marks] = STATE_TABLES.map(|name| side_table(&state.schema, name));
        Self { connection, state, layout: Layout::new(&state.schema), ledger, chunks, marks, is_copy: false }
    }

    pub fn for_snapshot(self) -> Self {
        Self { is_copy: true, ..self }
    }

    pub fn stored_ledger(&self) -> Result<Option<String>> {
        if !exists(self.connection, &self.state.schema)? {
            return Ok(None);
        }
        let mut select = self.connection.prepare_cached(&format!("SELECT ledger FROM {}", self.ledger))?;
        Ok(select.query_row([], |row| row.get(0)).optional()?)
    }

    /// The condition that finds a row by its key, and how each of the key's values is bound in it.
    fn by_key(&self) -> (String, impl Fn(&[Value]) -> Vec<Cell>) {
        let compared = self.layout.primary_key().map(|key| self.layout.compared(key)).unwrap_or_default();
        let names = self.layout.names();
        let tests: Vec<_> = compared.iter().map(|position| format!("{} = ?", names[*position])).collect();
        let roles: Vec<_> = compared.iter().map(|position| self.layout.columns[*position].role).collect();
        let bind = |(role, value): (&Role, &Value)| {
            if let Role::Key(_) = role { cell::key(value) } else { cell::store(value) }
        };
        (tests.join(" AND "), move |key: &[Value]| roles.iter().zip(key).map(bind).collect())
    }

    fn run(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<()> {
        self.connection.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }
}

impl Storage for Held<'_> {
    type Error = Fault;

    async fn save(&mut self, ledger: Option<String>) -> Result<()> {
        match ledger {
            Some(ledger) => self.run(&format!("REPLACE INTO {} VALUES (1, ?)", self.ledger), [ledger]),
            None => [&self.ledger, &self.chunks, &self.marks]
                .iter()
                .try_for_each(|table| self.run(&format!("DROP TABLE IF EXISTS {table}"), [])),
        }
    }

    async fn fetch(&mut self, keys: &[Vec<Value>]) -> Result<Vec<Option<TextRow>>> {
        let (condition, bind) = self.by_key();
        let sql = format!("{} WHERE {condition}", rows::select_all(&self.layout));
        let mut select = self.connection.prepare_cached(&sql)?;
        let texts = |row: &rusqlite::Row| {
            let columns = self.state.schema.columns.iter().enumerate();
            columns.map(|(position, column)| cell::text(row.get_ref(position)?, column)).collect()
        };
        keys.iter().map(|key| select.query_and_then(params_from_iter(bind(key)), texts)?.next().transpose()).collect()
    }

    async fn delete(&mut self, keys: &[Vec<Value>]) -> Result<()> {
        let (condition, bind) = self.by_key();
        change::delete(self.connection, self.state, &condition, keys.iter().map(|key| params_from_iter(bind(key))))
    }

    async fn upsert(&mut self, rows: &[Vec<Value>]) -> Result<()> {
        if !self.is_copy {
            return change::put(self.connection, self.state, rows);
        }
        let mut writer = rows::Writer::upsert(self.connection, &self.layout)?;
        rows.iter().try_for_each(|row| writer.copy(row))
    }

    async fn truncate(&mut self) -> Result<()> {
        change::truncate(self.connection, self.state)
    }

    async fn scan(&mut self, from: Option<i64>) -> Result<(Vec<TextRow>, Option<i64>)> {
        let (page, next) = rows::page(self.connection, &self.layout, from.unwrap_or(i64::MIN))?;
        Ok((page.rows, next))
    }

    async fn append(&mut self, log: Log, Chunk { last, start_bytes, body }: Chunk) -> Result<()> {
        let row = (log.number(), last.cast_signed(), start_bytes.cast_signed(), body);
        self.run(&format!("INSERT INTO {} VALUES (?, ?, ?, ?)", self.chunks), row)
    }

    async fn chunks(&mut self, log: Log, after: u64) -> Result<Vec<Chunk>> {
        let sql =
            format!("SELECT last, start_bytes, body FROM {} WHERE log = ? AND last > ? ORDER BY last", self.chunks);
        let mut select = self.connection.prepare_cached(&sql)?;
        let mut rows = select.query((log.number(), after.cast_signed()))?;
        let (mut chunks, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES && chunks.len() < PAGE_CHUNKS {
            let Some(row) = rows.next()? else { break };
            let number = |position| row.get(position).map(i64::cast_unsigned);
            let chunk = Chunk { last: number(0)?, start_bytes: number(1)?, body: row.get(2)? };
            bytes += chunk.body.len() as u64;
            chunks.push(chunk);
        }
        Ok(chunks)
    }

    async fn trim(&mut self, log: Log, through: u64) -> Result<u64> {
        let (chunks, range) =
            (format!("{} WHERE log = ? AND last <= ?", self.chunks), (log.number(), through.cast_signed()));
        let mut sum =
            self.connection.prepare_cached(&format!("SELECT ifnull(sum(octet_length(body)), 0) FROM {chunks}"))?;
        let bytes: i64 = sum.query_row(range, |row| row.get(0))?;
        self.run(&format!("DELETE FROM {chunks}"), range)?;
        Ok(bytes.cast_unsigned())
    }

    async fn mark(&mut self, input: StateTableId, marks: Vec<Mark>) -> Result<()> {
        let sql = format!("INSERT INTO {} VALUES (?, ?, ?)", self.marks);
        marks.into_iter().try_for_each(|mark| self.run(&sql, (input.0.cast_signed(), mark.key, mark.body)))
    }

    async fn unmark(&mut self, input: StateTableId, keys: &[&[u8]]) -> Result<()> {
        let sql = format!("DELETE FROM {} WHERE input = ? AND key = ?", self.marks);
        keys.iter().try_for_each(|key| self.run(&sql, (input.0.cast_signed(), key)))
    }

    async fn marks(&mut self, input: StateTableId, after: &[u8]) -> Result<Vec<Mark>> {
        let sql = format!(
            "SELECT key, body FROM {} WHERE input = ? AND key > ? ORDER BY key LIMIT {MARKS_AT_ONCE}",
            self.marks
        );
        let mut select = self.connection.prepare_cached(&sql)?;
        let marks =
            select.query_map((input.0.cast_signed(), after), |row| Ok(Mark { key: row.get(0)?, body: row.get(1)? }))?;
        Ok(marks.collect::<Result<_, _>>()?)
    }

    async fn clear_marks(&mut self, input: StateTableId) -> Result<()> {
        self.run(&format!("DELETE FROM {} WHERE input = ?", self.marks), [input.0.cast_signed()])
    }
}
