//! Reads and writes the rows of a region's table.

use metasrv_catalog::region::{OnConflict, RegionChange};
use metasrv_types::{ColumnId, Value};
use rusqlite::types::Value as Cell;
use rusqlite::{CachedStatement, Connection, ffi, params_from_iter};

use super::cell;
use super::layout::{Index, Layout};
use crate::engine::Page;
use crate::fault::{Fault, Result};

/// Writes rows one at a time, and names the key that refuses one.
pub(super) struct Writer<'a> {
    connection: &'a Connection,
    layout: &'a Layout<'a>,
    insert: CachedStatement<'a>,
    /// The key on which a row replaces another.
    replaces: Option<&'a Index<'a>>,
}

impl<'a> Writer<'a> {
    /// Replaces by primary key, or appends without one.
    pub fn upsert(connection: &'a Connection, layout: &'a Layout<'a>) -> Result<Self> {
        let Some(key) = layout.primary_key() else { return Self::new(connection, layout, "", None) };
        let all: Vec<_> = layout.names().iter().map(|name| format!("{name} = excluded.{name}")).collect();
        let clause = format!("ON CONFLICT ({}) DO UPDATE SET {}", layout.terms(key), all.join(", "));
        Self::new(connection, layout, &clause, Some(key))
    }

    fn new(
        connection: &'a Connection,
        layout: &'a Layout<'a>,
        on_conflict: &str,
        replaces: Option<&'a Index<'a>>,
    ) -> Result<Self> {
        let sql = format!("{} {on_conflict}", insert_into(&layout.table, layout));
        Ok(Self { connection, layout, insert: connection.prepare_cached(&sql)?, replaces })
    }

    pub fn write(&mut self, row: &[Value]) -> Result<()> {
        let cells = self.layout.cells(row);
        match self.insert.execute(params_from_iter(&cells)) {
            Ok(_) => Ok(()),
            Err(error) if is_duplicate(&error) => Err(self.violated(&cells)?.unwrap_or_else(|| error.into())),
            Err(error) => Err(error.into()),
        }
    }

    /// The row id of the row that was just written.
    pub fn row_id(&self, row: &[Value]) -> Result<i64> {
        let holder = self.replaces.map(|key| holder(self.connection, self.layout, key, &self.layout.cells(row)));
        Ok(holder.transpose()?.flatten().unwrap_or_else(|| self.connection.last_insert_rowid()))
    }

    /// The first key in the schema's order that refuses the row, which is the one that PostgreSQL names.
    fn violated(&self, cells: &[Cell]) -> Result<Option<Fault>> {
        let holder = |index| holder(self.connection, self.layout, index, cells);
        let replaced = self.replaces.map(holder).transpose()?.flatten();
        for index in self.layout.indexes.iter().filter(|index| index.unique) {
            if holder(index)?.is_some_and(|row_id| Some(row_id) != replaced) {
                return Ok(Some(self.layout.duplicate(index)));
            }
        }
        Ok(None)
    }
}

/// The row that has the same key as `cells` in a unique index.
fn holder(connection: &Connection, layout: &Layout, index: &Index, cells: &[Cell]) -> Result<Option<i64>> {
    let (names, compared) = (layout.names(), layout.compared(index));
    let test = |(number, position): (usize, &usize)| match &names[*position] {
        name if index.nulls_not_distinct => {
            format!("({name} IS NULL) = (?{number} IS NULL) AND ifnull({name}, 0) = ifnull(?{number}, 0)")
        }
        name => format!("{name} = ?{number}"),
    };
    let tests: Vec<_> = (1..).zip(&compared).map(test).collect();
    let mut select =
        connection.prepare_cached(&format!("SELECT _rowid_ FROM {} WHERE {}", layout.table, tests.join(" AND ")))?;
    let mut rows = select.query(params_from_iter(compared.iter().map(|position| &cells[*position])))?;
    Ok(rows.next()?.map(|row| row.get(0)).transpose()?)
}

/// Does a change's truncate and insert.
pub(super) fn change_rows(connection: &Connection, layout: &Layout, change: &RegionChange) -> Result<()> {
    if change.truncates() {
        connection.execute_batch(&format!("DELETE FROM {}", layout.table))?;
    }
    let (rows, on_conflict) = match &change.steps[..] {
        [metasrv_catalog::region::RegionStep::Insert { rows, on_conflict }] => (&rows[..], on_conflict),
        _ => (&[][..], &OnConflict::Refuse),
    };
    let arbiters = arbiters(layout, on_conflict);
    let mut writer = Writer::new(connection, layout, "", None)?;
    'rows: for row in rows {
        for index in &arbiters {
            if holder(connection, layout, index, &layout.cells(row))?.is_some() {
                continue 'rows;
            }
        }
        if let Some((column, _)) =
            layout.schema.columns.iter().zip(row).find(|(c, value)| c.not_null && value.is_null())
        {
            return Err(Fault::null(&column.name));
        }
        writer.write(row)?;
    }
    Ok(())
}

/// The keys on which a conflict skips a row.
fn arbiters<'a>(layout: &'a Layout, on_conflict: &OnConflict) -> Vec<&'a Index<'a>> {
    let OnConflict::DoNothing(named) = on_conflict else { return Vec::new() };
    let covers = |a: &[ColumnId], b: &[ColumnId]| b.iter().all(|id| a.contains(id));
    let is_named = |index: &Index| named.is_empty() || (covers(named, &index.columns) && covers(&index.columns, named));
    layout.indexes.iter().filter(|index| index.unique && is_named(index)).collect()
}

/// The rows from row id `start` on, and where the next page starts. An upsert keeps a row's id.
pub(super) fn page(connection: &Connection, layout: &Layout, start: i64) -> Result<(Page, Option<i64>)> {
    let mut select =
        connection.prepare_cached(&format!("{} WHERE _rowid_ >= ? ORDER BY _rowid_", select_all(layout)))?;
    let mut rows = select.query([start])?;
    let mut page = Page::default();
    while let Some(row) = rows.next()? {
        if page.is_full() {
            return Ok((page, Some(row.get(layout.schema.columns.len())?)));
        }
        let cells = layout.schema.columns.iter().enumerate();
        let texts = cells.map(|(position, column)| Ok(cell::text(row.get_ref(position)?, &column.data_type)));
        page.push(texts.collect::<Result<_>>()?);
    }
    Ok((page, None))
}

pub(super) fn count(connection: &Connection, layout: &Layout) -> Result<u64> {
    let count: i64 = connection.query_row(&format!("SELECT count(*) FROM {}", layout.table), [], |row| row.get(0))?;
    Ok(count.unsigned_abs())
}

/// Selects the schema's columns, then the row id.
pub(super) fn select_all(layout: &Layout) -> String {
    let names: String = layout.names()[..layout.schema.columns.len()].iter().map(|name| format!("{name}, ")).collect();
    format!("SELECT {names}_rowid_ FROM {}", layout.table)
}

pub(super) fn insert_into(table: &str, layout: &Layout) -> String {
    let names = layout.names();
    format!("INSERT INTO {table} ({}) VALUES ({})", names.join(", "), vec!["?"; names.len()].join(", "))
}

pub(super) fn is_duplicate(error: &rusqlite::Error) -> bool {
    error.sqlite_error().is_some_and(|error| error.extended_code.get() == ffi::SQLITE_CONSTRAINT_UNIQUE)
}
