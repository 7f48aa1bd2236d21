//! Reads and writes the rows of a region's table.

use metasrv_types::Value;
use rusqlite::types::Value as Cell;
use rusqlite::{CachedStatement, Connection, Row, ToSql, ffi, params_from_iter};

use super::layout::{Index, Layout, quote};
use super::{cell, keys};
use crate::engine::{Page, TextRow};
use crate::fault::Result;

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
        let Some(key) = layout.primary_key() else { return Self::insert(connection, layout) };
        Self::new(connection, layout, &replace_on(&layout.terms(key), layout), Some(key))
    }

    pub fn insert(connection: &'a Connection, layout: &'a Layout<'a>) -> Result<Self> {
        Self::new(connection, layout, "", None)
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

    /// Writes a row that has passed the checks.
    pub fn write(&mut self, row: &[Value]) -> Result<()> {
        let cells = self.layout.cells(row)?;
        self.write_cells(&cells)?;
        for (index, _) in self.layout.computed() {
            if keys::rival(self.connection, self.layout, index, &cells, self.row_id_of(&cells)?)?.is_some() {
                return Err(index.duplicate(self.layout.schema));
            }
        }
        Ok(())
    }

    /// Writes a row that another copy of the region holds, and that may be older than a check or a computed index.
    pub fn copy(&mut self, row: &[Value]) -> Result<()> {
        self.write_cells(&self.layout.cells_of_stored(row))
    }

    fn write_cells(&mut self, cells: &[Cell]) -> Result<()> {
        let Err(error) = self.insert.execute(params_from_iter(cells)) else { return Ok(()) };
        // An error of another kind may have ended the transaction.
        let replaced = if is_duplicate(&error) { self.replaced(cells)? } else { None };
        Err(violated(self.connection, self.layout, cells, replaced, error)?.duplicate(self.layout.schema))
    }

    /// The row id of the row that was just written.
    pub fn row_id(&self, row: &[Value]) -> Result<i64> {
        self.row_id_of(&self.layout.cells_of_stored(row))
    }

    fn row_id_of(&self, cells: &[Cell]) -> Result<i64> {
        Ok(self.replaced(cells)?.unwrap_or_else(|| self.connection.last_insert_rowid()))
    }

    fn replaced(&self, cells: &[impl ToSql]) -> Result<Option<i64>> {
        self.replaces.map_or(Ok(None), |key| holder_of_row(self.connection, self.layout, key, cells))
    }
}

/// The key that made the write of a row fail with `error`. Of several it is the first in the schema's order, which is
/// the one that PostgreSQL names. Any other cause is returned as the error.
pub(super) fn violated<'l>(
    connection: &Connection,
    layout: &'l Layout,
    cells: &[impl ToSql],
    own_row_id: Option<i64>,
    error: rusqlite::Error,
) -> Result<&'l Index<'l>> {
    for index in layout.indexes.iter().filter(|index| index.unique && is_duplicate(&error)) {
        if holder_of_row(connection, layout, index, cells)?.is_some_and(|row_id| Some(row_id) != own_row_id) {
            return Ok(index);
        }
    }
    Err(error.into())
}

pub(super) fn holder_of_row(
    connection: &Connection,
    layout: &Layout,
    index: &Index,
    cells: &[impl ToSql],
) -> Result<Option<i64>> {
    holder(connection, layout, index, layout.compared(index).into_iter().map(|position| &cells[position]))
}

/// The row that has this key in a unique index.
pub(super) fn holder(
    connection: &Connection,
    layout: &Layout,
    index: &Index,
    key: impl Iterator<Item = impl ToSql>,
) -> Result<Option<i64>> {
    let compared = layout.compared(index);
    let test = |(number, position): (usize, &usize)| match quote(&layout.columns[*position].facts.name) {
        name if index.nulls_not_distinct => {
            format!("({name} IS NULL) = (?{number} IS NULL) AND ifnull({name}, 0) = ifnull(?{number}, 0)")
        }
        name => format!("{name} = ?{number}"),
    };
    let tests: Vec<_> = (1..).zip(&compared).map(test).collect();
    let mut select =
        connection.prepare_cached(&format!("SELECT _rowid_ FROM {} WHERE {}", layout.table, tests.join(" AND ")))?;
    let mut rows = select.query(params_from_iter(key))?;
    Ok(rows.next()?.map(|row| row.get(0)).transpose()?)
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
        page.push(texts(row, layout)?);
    }
    Ok((page, None))
}

pub(super) fn with_id(connection: &Connection, layout: &Layout, row_id: i64) -> Result<TextRow> {
    let mut select = connection.prepare_cached(&format!("{} WHERE _rowid_ = ?", select_all(layout)))?;
    select.query_row([row_id], |row| Ok(texts(row, layout)))?
}

fn texts(row: &Row, layout: &Layout) -> Result<TextRow> {
    let columns = layout.schema.columns.iter().enumerate();
    columns.map(|(position, column)| cell::text(row.get_ref(position)?, column)).collect()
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

/// Its parameters are a row's cells, then its row id.
pub(super) fn upsert_by_row_id(layout: &Layout) -> String {
    let (table, names, replace) = (&layout.table, layout.names(), replace_on("_rowid_", layout));
    format!("INSERT INTO {table} ({}, _rowid_) VALUES ({}?) {replace}", names.join(", "), "?, ".repeat(names.len()))
}

fn replace_on(terms: &str, layout: &Layout) -> String {
    let all: Vec<_> = layout.names().iter().map(|name| format!("{name} = excluded.{name}")).collect();
    format!("ON CONFLICT ({terms}) DO UPDATE SET {}", all.join(", "))
}

pub(super) fn is_duplicate(error: &rusqlite::Error) -> bool {
    error.sqlite_error().is_some_and(|error| error.extended_code.get() == ffi::SQLITE_CONSTRAINT_UNIQUE)
}
