//! Reads and writes the rows of a region's table.

use std::io::Cursor;
use std::pin::pin;

use futures::SinkExt;
use metasrv_catalog::region::{RegionColumn, RegionSchema, RegionState};
use metasrv_types::{Value, quote_identifier, quote_literal};

use super::change::Change;
use super::objects::{Table, column_list};
use super::site::Site;
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::limits::POSTGRES_ROWS_PER_STATEMENT;

/// Writes rows, refusing any that the region's schema or its prepared change would.
pub(super) async fn put(site: &Site<'_>, state: &RegionState, rows: &[Vec<Value>]) -> Result<()> {
    let writer = Writer::new(site, state).await?;
    for (number, chunk) in rows.chunks(POSTGRES_ROWS_PER_STATEMENT).enumerate() {
        if writer.try_all(chunk).await? {
            continue;
        }
        for (offset, row) in chunk.iter().enumerate() {
            writer.write_one(row).await.map_err(|fault| fault.at_row(number * POSTGRES_ROWS_PER_STATEMENT + offset))?;
        }
    }
    Ok(())
}

/// Adds rows whose keys are new, with COPY. The table must have columns. PostgreSQL takes each page in while the next
/// is made.
pub(super) async fn copy(table: Table<'_>, pages: impl Iterator<Item = Result<Vec<Vec<Value>>>>) -> Result<()> {
    let explain = |error| table.explain(&error).unwrap_or_else(|| error.into());
    let statement = format!("COPY {} ({}) FROM STDIN", table.site.table(), names(table.schema));
    let mut sink = pin!(table.site.session.client.copy_in(&statement).await?);
    for page in pages {
        sink.send(Cursor::new(copy_lines(&page?))).await.map_err(explain)?;
    }
    sink.finish().await.map(drop).map_err(explain)
}

fn copy_lines(rows: &[Vec<Value>]) -> Vec<u8> {
    let mut lines = Vec::new();
    for row in rows {
        for (position, value) in row.iter().enumerate() {
            match value.to_text() {
                Some(text) => text.bytes().for_each(|byte| match byte {
                    b'\\' => lines.extend(br"\\"),
                    b'\t' => lines.extend(br"\t"),
                    b'\n' => lines.extend(br"\n"),
                    b'\r' => lines.extend(br"\r"),
                    _ => lines.push(byte),
                }),
                None => lines.extend(br"\N"),
            }
            lines.push(if position + 1 < row.len() { b'\t' } else { b'\n' });
        }
    }
    lines
}

pub(super) struct Writer<'a> {
    table: Table<'a>,
    state: &'a RegionState,
    /// See [`Change::insert_trial`].
    trial: String,
}

impl<'a> Writer<'a> {
    pub async fn new(site: &'a Site<'a>, state: &'a RegionState) -> Result<Self> {
        let trial = match state.prepared.as_ref().filter(|prepared| prepared.change.inserted_rows().next().is_some()) {
            Some(prepared) => Change::new(site, &state.schema, prepared)?.insert_trial().await?,
            None => String::new(),
        };
        Ok(Self { table: Table::rows(site, &state.schema), state, trial })
    }

    /// One statement cannot say which row it refused, nor take the same key twice. So after a refusal this writes
    /// nothing and returns false, and the caller goes on a row at a time.
    async fn try_all(&self, rows: &[Vec<Value>]) -> Result<bool> {
        let (site, upsert) = (self.table.site, replacing(self.table, insert(self.table, rows)));
        match site.run(&format!("SAVEPOINT chunk; {upsert}; {}; RELEASE chunk", self.trial)).await {
            Ok(()) => Ok(true),
            Err(fault) if fault.is_transient() => Err(fault),
            Err(_) => site.run("ROLLBACK TO chunk; RELEASE chunk").await.map(|()| false),
        }
    }

    async fn write_one(&self, row: &Vec<Value>) -> Result<()> {
        let upsert = replacing(self.table, insert(self.table, std::slice::from_ref(row)));
        match self.table.site.session.client.batch_execute(&upsert).await {
            Ok(()) => self.try_inserts().await,
            Err(error) => {
                Err(self.table.explain(&error).or_else(|| self.explain(&error)).unwrap_or_else(|| error.into()))
            }
        }
    }

    /// Fails if what the transaction has written would make the prepared change's inserts fail.
    pub async fn try_inserts(&self) -> Result<()> {
        if self.trial.is_empty() {
            return Ok(());
        }
        let tried = self.table.site.session.client.batch_execute(&self.trial).await;
        tried.map_err(|error| self.explain(&error).unwrap_or_else(|| Fault::from(error).under_change()))
    }

    /// Words a refusal by the prepared change.
    fn explain(&self, error: &tokio_postgres::Error) -> Option<Fault> {
        let change = Change::new(self.table.site, self.table.schema, self.state.prepared.as_ref()?).ok()?;
        change.explain(error).map(Fault::under_change)
    }
}

/// Makes an INSERT replace by primary key, if there is one.
pub(super) fn replacing(table: Table, insert: String) -> String {
    let Some(key) = &table.schema.primary_key else { return insert };
    let set = |column: &RegionColumn| format!("{0} = excluded.{0}", quote_identifier(&column.name));
    let all: Vec<_> = table.schema.columns.iter().map(set).collect();
    format!("{insert} ON CONFLICT ({}) DO UPDATE SET {}", column_list(&key.columns, table.naming()), all.join(", "))
}

pub(super) fn insert(table: Table, rows: &[Vec<Value>]) -> String {
    let name = table.site.table();
    if table.schema.columns.is_empty() {
        return format!("INSERT INTO {name} SELECT FROM generate_series(1, {})", rows.len());
    }
    let row = |row: &Vec<Value>| format!("({})", literals(row));
    format!(
        "INSERT INTO {name} ({}) VALUES {}",
        names(table.schema),
        rows.iter().map(row).collect::<Vec<_>>().join(", ")
    )
}

pub(super) fn literal(value: &Value) -> String {
    value.to_text().map_or_else(|| "NULL".to_owned(), |text| quote_literal(&text))
}

pub(super) fn literals(row: &[Value]) -> String {
    row.iter().map(literal).collect::<Vec<_>>().join(", ")
}

/// Ends an INSERT whose answer goes to [`returned`]. The list must not be empty, and a table may have no columns.
pub(super) fn returning(schema: &RegionSchema) -> String {
    let names: String = schema.columns.iter().map(|column| format!("{}, ", quote_identifier(&column.name))).collect();
    format!(" RETURNING {names}NULL")
}

pub(super) fn returned(mut rows: Vec<TextRow>) -> Vec<TextRow> {
    rows.iter_mut().for_each(|row| drop(row.pop()));
    rows
}

pub(super) fn names(schema: &RegionSchema) -> String {
    schema.columns.iter().map(|column| quote_identifier(&column.name)).collect::<Vec<_>>().join(", ")
}
