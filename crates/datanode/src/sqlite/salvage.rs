//! Copies all that can still be read of a damaged region file into a new one.

use rusqlite::types::Value;
use rusqlite::{Connection, ErrorCode, params_from_iter};

use super::file::{Durability, RegionFile, is_corrupt};
use super::layout::quote;
use super::state::STATE_TABLES;
use super::{FORMAT, mend};
use crate::fault::Result;
use crate::limits::SQLITE_SALVAGE_SEEKS;

/// If a row is lost, the state tables are left out. Their positions would tell a job that the region has every row.
pub(super) fn copy(damaged: &RegionFile, sound: &mut RegionFile) -> Result<()> {
    let (tables, others): (Vec<_>, Vec<_>) =
        mend::objects(&damaged.connection, None)?.into_iter().partition(|object| object.kind == "table");
    sound.write(Durability::Synced, |connection| {
        let mut is_whole = true;
        for table in &tables {
            connection.execute_batch(&table.sql)?;
            is_whole &= copy_rows(&damaged.connection, connection, &table.name, !table.sql.ends_with("WITHOUT ROWID"))?;
        }
        others.iter().try_for_each(|object| connection.execute_batch(&object.sql))?;
        for table in tables.iter().filter(|it| !is_whole && STATE_TABLES.iter().any(|name| it.name.ends_with(name))) {
            connection.execute_batch(&format!("DROP TABLE {}", quote(&table.name)))?;
        }
        connection.pragma_update(None, "user_version", FORMAT)?;
        damaged.pass_writes_to(connection)
    })
}

/// Returns whether every row was read. After a damaged page it looks for the next row id that can be reached.
fn copy_rows(from: &Connection, to: &Connection, table: &str, has_row_ids: bool) -> Result<bool> {
    let columns = mend::file_columns(from, table)?;
    let mut names: Vec<_> = columns.iter().map(|column| quote(&column.facts.name)).collect();
    names.extend(has_row_ids.then(|| "_rowid_".to_owned()));
    let (table, width, names) = (quote(table), names.len(), names.join(", "));
    let range = if has_row_ids { "_rowid_ >= ? ORDER BY _rowid_" } else { "? IS NOT NULL" };
    let mut select = from.prepare(&format!("SELECT {names} FROM {table} NOT INDEXED WHERE {range}"))?;
    let mut insert = to.prepare(&format!("INSERT INTO {table} ({names}) VALUES ({})", vec!["?"; width].join(", ")))?;
    let (mut start, mut skipped, mut is_whole) = (0_i64, 0_i64, true);
    loop {
        let mut rows = select.query([start])?;
        loop {
            let row = match rows.next() {
                Ok(Some(row)) => row,
                Ok(None) => return Ok(is_whole),
                Err(error) if is_corrupt(&error) => break,
                Err(error) => return Err(error.into()),
            };
            let Ok(cells) = (0..width).map(|at| row.get::<_, Value>(at)).collect::<Result<Vec<_>, _>>() else {
                is_whole = false;
                continue;
            };
            match insert.execute(params_from_iter(&cells)) {
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) => is_whole = false,
                inserted => drop(inserted?),
            }
            if let Some(Value::Integer(row_id)) = cells.last().filter(|_| has_row_ids) {
                (start, skipped) = (start.max(*row_id), 0);
            }
        }
        let step = if skipped < SQLITE_SALVAGE_SEEKS { 1 } else { skipped / 64 };
        let Some(next) = start.checked_add(step).filter(|_| has_row_ids) else { return Ok(false) };
        (start, skipped, is_whole) = (next, skipped + step, false);
    }
}
