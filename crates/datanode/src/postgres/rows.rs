//! Reads and writes the rows of a region's table.

use std::pin::pin;

use futures::TryStreamExt;
use metasrv_catalog::region::{OnConflict, RegionChange, RegionColumn, RegionSchema, RegionState};
use metasrv_types::{Value, quote_identifier, quote_literal};
use tokio_postgres::SimpleQueryMessage;

use super::guard::{Guard, rehearsal};
use super::objects::{Table, column_list};
use super::pool::text_row;
use super::site::Site;
use crate::change::{Converter, Migration};
use crate::engine::{Page, Pages};
use crate::fault::{Fault, Result};
use crate::limits::POSTGRES_ROWS_PER_STATEMENT;

/// Writes rows, refusing any that the region's schema or its prepared change would.
pub(super) async fn put(site: &Site<'_>, state: &RegionState, rows: &[Vec<Value>]) -> Result<()> {
    let migration =
        state.prepared.as_ref().map(|prepared| Migration::new(&state.schema, &prepared.change)).transpose()?;
    let guard = migration.as_ref().and_then(|migration| Guard::new(site, migration));
    let writer = Writer { table: Table::rows(site, &state.schema), migration: migration.as_ref(), guard };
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

struct Writer<'a> {
    table: Table<'a>,
    migration: Option<&'a Migration<'a>>,
    guard: Option<Guard<'a>>,
}

impl Writer<'_> {
    /// One statement cannot say which row it refused, nor take the same key twice. False asks for a row at a time.
    async fn try_all(&self, rows: &[Vec<Value>]) -> Result<bool> {
        let sql = format!("SAVEPOINT chunk; {}; RELEASE chunk", self.guarded(upsert(self.table, rows)));
        let site = self.table.site;
        match site.session.client.batch_execute(&sql).await.map_err(Fault::from) {
            Ok(()) => Ok(true),
            Err(fault) if fault.is_transient() => Err(fault),
            Err(_) => site.run("ROLLBACK TO chunk; RELEASE chunk").await.map(|()| false),
        }
    }

    async fn write_one(&self, row: &Vec<Value>) -> Result<()> {
        let upsert = upsert(self.table, std::slice::from_ref(row));
        let Some(migration) = self.migration else { return self.table.run(&upsert).await };
        self.table.run(&rehearsal(&upsert)).await?;
        let judge = self.guard.as_ref().map_or(self.table, |guard| guard.table);
        let Err(fault) = judge.run(&self.guarded(upsert)).await else { return Ok(()) };
        // The evaluator knows the column, and words the reason as it does on SQLite.
        let converter = Converter::new(migration, &[]).ok().filter(|_| matches!(fault, Fault::Misfit(_)));
        Err(converter.and_then(|converter| converter.check(row).err()).unwrap_or(fault).under_change())
    }

    /// Extends a write so that it fails if it would make the prepared change fail.
    fn guarded(&self, write: String) -> String {
        match (&self.guard, self.migration) {
            (Some(guard), _) => guard.extend(&write),
            (None, Some(Migration { change, .. }))
                if change.inserted_rows().next().is_some() && !change.truncates() =>
            {
                format!("{write}; {}", rehearsal(&change_rows(self.table, change)))
            }
            (None, _) => write,
        }
    }
}

fn upsert(table: Table, rows: &[Vec<Value>]) -> String {
    replacing(table, insert(table, rows))
}

/// Makes an INSERT replace by primary key, if there is one.
pub(super) fn replacing(table: Table, insert: String) -> String {
    let Some(key) = &table.schema.primary_key else { return insert };
    let set = |column: &RegionColumn| format!("{0} = excluded.{0}", quote_identifier(&column.name));
    let all: Vec<_> = table.schema.columns.iter().map(set).collect();
    format!("{insert} ON CONFLICT ({}) DO UPDATE SET {}", column_list(&key.columns, table.naming()), all.join(", "))
}

fn insert(table: Table, rows: &[Vec<Value>]) -> String {
    let name = table.site.table();
    if table.schema.columns.is_empty() {
        return format!("INSERT INTO {name} SELECT FROM generate_series(1, {})", rows.len());
    }
    let literal = |value: &Value| value.to_text().map_or_else(|| "NULL".to_owned(), |text| quote_literal(&text));
    let row = |row: &Vec<Value>| format!("({})", row.iter().map(literal).collect::<Vec<_>>().join(", "));
    format!(
        "INSERT INTO {name} ({}) VALUES {}",
        names(table.schema),
        rows.iter().map(row).collect::<Vec<_>>().join(", ")
    )
}

/// A change's truncate and insert.
pub(super) fn change_rows(table: Table, change: &RegionChange) -> String {
    change_rows_with(table, change, "")
}

/// `returning` ends each INSERT.
pub(super) fn change_rows_with(table: Table, change: &RegionChange, returning: &str) -> String {
    let (rows, on_conflict) = match &change.steps[..] {
        [metasrv_catalog::region::RegionStep::Insert { rows, on_conflict }] => (&rows[..], on_conflict),
        _ => (&[][..], &OnConflict::Refuse),
    };
    let on_conflict = match on_conflict {
        OnConflict::Refuse => String::new(),
        OnConflict::DoNothing(key) if key.is_empty() => " ON CONFLICT DO NOTHING".to_owned(),
        OnConflict::DoNothing(key) => format!(" ON CONFLICT ({}) DO NOTHING", column_list(key, table.naming())),
    };
    let truncate = change.truncates().then(|| format!("TRUNCATE {}", table.site.table()));
    let inserts = rows.chunks(POSTGRES_ROWS_PER_STATEMENT).map(|rows| insert(table, rows) + &on_conflict + returning);
    truncate.into_iter().chain(inserts).collect::<Vec<_>>().join(";")
}

/// The driver reads from the server only as fast as pages are taken.
pub(super) async fn scan(site: &Site<'_>, schema: &RegionSchema, pages: &Pages) -> Result<()> {
    let sql = format!("SELECT {} FROM {}", names(schema), site.table());
    let mut messages = pin!(site.session.client.simple_query_raw(&sql).await?);
    let mut page = Page::default();
    while let Some(message) = messages.try_next().await? {
        if let SimpleQueryMessage::Row(row) = message {
            page.push(text_row(&row)?);
        }
        if page.is_full() {
            pages.send(std::mem::take(&mut page)).await?;
        }
    }
    pages.send(page).await
}

pub(super) fn names(schema: &RegionSchema) -> String {
    schema.columns.iter().map(|column| quote_identifier(&column.name)).collect::<Vec<_>>().join(", ")
}
