//! Unique indexes with an expression or a predicate.
//!
//! The evaluator computes each row's key into a column of its own. SQLite's index on that column is not unique, because
//! format 1 did not enforce these indexes, and rows from then may share a key. So each write looks for a rival itself.

use metasrv_types::Value;
use rusqlite::types::Value as Cell;
use rusqlite::{Connection, OptionalExtension};

use super::layout::{Index, Layout, definition, quote};
use super::{cell, mend, rows};
use crate::constraints::ComputedKey;
use crate::fault::Result;

/// A row other than `row_id` that has the same key as it. `cells` are those of the row.
pub(super) fn rival(
    connection: &Connection,
    layout: &Layout,
    index: &Index,
    cells: &[Cell],
    row_id: i64,
) -> Result<Option<i64>> {
    let position = layout.compared(index)[0];
    let (table, column) = (&layout.table, quote(&layout.columns[position].facts.name));
    let sql = format!("SELECT _rowid_ FROM {table} WHERE {column} = ? AND _rowid_ <> ? LIMIT 1");
    Ok(connection.prepare_cached(&sql)?.query_row((&cells[position], row_id), |row| row.get(0)).optional()?)
}

/// Whether both rows have this key.
pub(super) fn is_shared(
    connection: &Connection,
    layout: &Layout,
    index: &Index,
    key: &Cell,
    [first, second]: [i64; 2],
) -> Result<bool> {
    let (table, column) = (&layout.table, quote(&layout.columns[layout.compared(index)[0]].facts.name));
    let sql = format!("SELECT count(*) = 2 FROM {table} WHERE _rowid_ IN (?, ?) AND +{column} = ?");
    Ok(connection.prepare_cached(&sql)?.query_row((first, second, key), |row| row.get(0))?)
}

/// The indexes whose key column is not in the table yet, as in any file of format 1, with the position of that column.
pub(super) fn missing<'l>(
    connection: &Connection,
    layout: &'l Layout,
) -> Result<Vec<(&'l Index<'l>, &'l ComputedKey, usize)>> {
    let mut wanted: Vec<_> = layout.computed().map(|(index, key)| (index, key, layout.compared(index)[0])).collect();
    if !wanted.is_empty() {
        let held = mend::file_columns(connection, &layout.table)?;
        let is_held = |position: usize| held.iter().any(|it| it.facts.name == layout.columns[position].facts.name);
        wanted.retain(|(.., position)| !held.is_empty() && !is_held(*position));
    }
    Ok(wanted)
}

/// Computes the [`missing`] keys. No row is refused: one whose key cannot be computed has none.
pub(super) fn add_missing(connection: &Connection, layout: &Layout) -> Result<()> {
    for (index, key, position) in missing(connection, layout)? {
        let (table, facts, columns) = (&layout.table, &layout.columns[position].facts, &layout.schema.columns);
        connection.execute_batch(&format!("ALTER TABLE {table} ADD COLUMN {}", definition(facts)))?;
        let mut update =
            connection.prepare(&format!("UPDATE {table} SET {} = ? WHERE _rowid_ = ?", quote(&facts.name)))?;
        let mut select = connection.prepare(&format!("{} ORDER BY _rowid_", rows::select_all(layout)))?;
        let mut stored = select.query([])?;
        while let Some(row) = stored.next()? {
            let load = |position: &usize| cell::load(row.get_ref(*position)?, &columns[*position]);
            let inputs: Result<Vec<Value>> = key.positions.iter().map(load).collect();
            if let Ok(Some(bytes)) = inputs.and_then(|inputs| key.compute(&inputs)) {
                update.execute((bytes, row.get::<_, i64>(columns.len())?))?;
            }
        }
        connection.execute_batch(&layout.create_index(index))?;
    }
    Ok(())
}
