//! Finds rows by a unique key.

use metasrv_types::Value;

use super::layout::Layout;
use super::region::Region;
use super::rows;
use crate::engine::{Search, TextRow, serving_at};
use crate::fault::{Fault, Result};

impl Region<'_> {
    pub fn find(&mut self, version: u64, Search { columns, keys, is_whole }: Search) -> Result<Vec<Option<TextRow>>> {
        let schema = serving_at(self.entry(), version)?.schema.clone();
        let Some(file) = self.written_file()? else { return Ok(vec![None; keys.len()]) };
        let layout = Layout::new(&schema);
        let index = layout.unique_index_on(&columns).ok_or_else(|| Fault::failed("it has no such unique key"))?;
        // Without a transaction, each statement would take and free the file's lock.
        let connection = file.connection.unchecked_transaction()?;
        let mut row = vec![Value::Null; schema.columns.len()];
        let find = |key: Vec<Value>| {
            columns.iter().filter_map(|id| schema.position(*id)).zip(key).for_each(|(at, value)| row[at] = value);
            match rows::holder_of_row(&connection, &layout, index, &layout.cells_of_stored(&row))? {
                Some(row_id) if is_whole => rows::with_id(&connection, &layout, row_id).map(Some),
                found => Ok(found.map(|_| TextRow::new())),
            }
        };
        keys.into_iter().map(find).collect()
    }

    /// Rows are seldom deleted, so the highest row id is close.
    pub fn estimate_rows(&mut self) -> Result<u64> {
        let Some(state) = self.entry().and_then(|entry| entry.state.clone()) else { return Ok(0) };
        let Some(file) = self.written_file()? else { return Ok(0) };
        let sql = format!("SELECT ifnull(max(_rowid_), 0) FROM {}", Layout::new(&state.schema).table);
        Ok(file.connection.query_row(&sql, [], |row| row.get(0)).map(i64::unsigned_abs)?)
    }
}
