//! Prepares a change: checks the rows against it, and goes on checking each write until it is applied or undone.
//!
//! Most checks need only the row. For new keys, a side table holds each row's key as the change will make it.

use metasrv_catalog::region::{RegionSchema, RegionState};
use metasrv_types::{Value, encode_key};
use rusqlite::Connection;

use super::alter::{require_columns, scan};
use super::file::rehearse;
use super::layout::{Index, Layout, side_table};
use super::rows::{self, Writer, is_duplicate};
use crate::change::{Converter, Migration};
use crate::fault::{Fault, Result};

pub(super) const GUARD_TABLE: &str = "_metasrv_pending_keys";

struct Guard<'a> {
    connection: &'a Connection,
    converter: Converter<'a>,
    target: Layout<'a>,
    /// The positions in `target.indexes` of the keys that today's keys do not imply.
    keys: Vec<usize>,
    table: String,
}

impl<'a> Guard<'a> {
    fn new(connection: &'a Connection, current: &Layout, migration: &'a Migration<'a>) -> Result<Self> {
        let target = Layout::new(migration.to);
        let is_new = |index: &Index| {
            !index.columns.iter().all(|id| migration.keeps(*id))
                || current.indexes.iter().all(|old| old.name() != index.name())
        };
        let keys = target.indexes.iter().enumerate().filter(|(_, index)| index.unique && is_new(index));
        let keys = keys.map(|(number, _)| number).collect();
        let table = side_table(current.schema, GUARD_TABLE);
        Ok(Self { connection, converter: Converter::new(migration, &[])?, target, keys, table })
    }

    fn positions(&self, key: usize) -> impl Iterator<Item = usize> {
        self.target.indexes[key].columns.iter().filter_map(|id| self.target.schema.position(*id))
    }

    fn admit(&self, row_id: i64, row: &[Value], ordinal: i64) -> Result<()> {
        self.converter.check(row)?;
        for &key in &self.keys {
            let index = &self.target.indexes[key];
            let values = self.positions(key).map(|position| self.converter.value(position, row, ordinal));
            let values = values.collect::<Result<Vec<_>>>()?;
            let bytes = (index.nulls_not_distinct || !values.iter().any(Value::is_null)).then(|| encode_key(&values));
            let sql = format!(
                "INSERT INTO {} VALUES (?, ?, ?)
                 ON CONFLICT (row_id, key) DO UPDATE SET value = excluded.value",
                self.table
            );
            match self.connection.prepare_cached(&sql)?.execute((row_id, key as i64, bytes)) {
                Err(error) if is_duplicate(&error) => return Err(self.target.duplicate(index)),
                written => written?,
            };
        }
        Ok(())
    }
}

pub(super) fn prepare(connection: &Connection, migration: &Migration) -> Result<()> {
    let current = Layout::new(migration.from);
    require_columns(connection, &current)?;
    if migration.changes_rows() {
        return rehearse_insert(connection, &current, migration);
    }
    let guard = Guard::new(connection, &current, migration)?;
    let mut checked: Vec<_> = guard.keys.iter().flat_map(|key| guard.positions(*key)).collect();
    for (position, (column, origin)) in migration.columns().enumerate() {
        let is_sound = guard.converter.constant(position).is_some_and(|value| !value.is_null() || !column.not_null);
        if migration.may_refuse(column, origin) && !is_sound {
            checked.push(position);
        }
    }
    if checked.is_empty() {
        return Ok(());
    }
    if !guard.keys.is_empty() {
        connection.execute_batch(&format!(
            "CREATE TABLE {} (
                 row_id INTEGER, key INTEGER, value BLOB, PRIMARY KEY (row_id, key), UNIQUE (key, value)
             ) WITHOUT ROWID",
            guard.table
        ))?;
    }
    let kept = checked.iter().filter_map(|position| migration.origins[*position].old_position());
    let inputs: Vec<_> = kept.chain(guard.converter.inputs.iter().copied()).collect();
    scan(connection, &current, &inputs, |row, values, ordinal| guard.admit(row.get(values.len())?, values, ordinal))
}

pub(super) fn remove(connection: &Connection, schema: &RegionSchema) -> Result<()> {
    Ok(connection.execute_batch(&format!("DROP TABLE IF EXISTS {}", side_table(schema, GUARD_TABLE)))?)
}

/// Writes rows, refusing any that the region's schema or its prepared change would.
pub(super) fn put(connection: &Connection, state: &RegionState, rows: &[Vec<Value>]) -> Result<()> {
    let layout = Layout::new(&state.schema);
    let migration =
        state.prepared.as_ref().map(|prepared| Migration::new(&state.schema, &prepared.change)).transpose()?;
    let guard = migration.as_ref().map(|migration| Guard::new(connection, &layout, migration)).transpose()?;
    let mut writer = Writer::upsert(connection, &layout)?;
    let mut put = |row: &[Value]| {
        writer.write(row)?;
        let Some(guard) = &guard else { return Ok(()) };
        guard.admit(writer.row_id(row)?, row, 0).map_err(Fault::under_change)
    };
    let Some(migration) = migration.as_ref().filter(|migration| migration.change.inserted_rows().next().is_some())
    else {
        return each_row(rows, put);
    };
    let insert_fits = || rehearse_insert(connection, &layout, migration).map_err(Fault::under_change);
    // Trying the pending insert after every row is costly, so that is done only to find the row at fault.
    match rehearse(connection, || each_row(rows, &mut put).and_then(|()| insert_fits())) {
        Ok(()) => each_row(rows, put),
        Err(_) => each_row(rows, |row| put(row).and_then(|()| insert_fits())),
    }
}

fn each_row(rows: &[Vec<Value>], mut work: impl FnMut(&[Value]) -> Result<()>) -> Result<()> {
    rows.iter().enumerate().try_for_each(|(number, row)| work(row).map_err(|fault| fault.at_row(number)))
}

fn rehearse_insert(connection: &Connection, layout: &Layout, migration: &Migration) -> Result<()> {
    if migration.change.inserted_rows().next().is_none() {
        return Ok(());
    }
    rehearse(connection, || rows::change_rows(connection, layout, migration.change))
}
