//! The order in which live rows enter a new index.
//!
//! A commit writes every page that its chunk touched. In the table's order each row may touch another page of the index,
//! and in the index's order another page of the side table. So the rows are taken a block at a time, and each block in the
//! index's order: a chunk then touches only the block's part of the side table, and a narrow range of the index.

use std::ops::RangeInclusive;
use std::time::Instant;

use metasrv_types::{Value, encode_key};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::QUEUE;
use super::plan::{Plan, Side, Swap};
use crate::fault::Result;
use crate::limits::{SQLITE_BLOCK_ROWS, SQLITE_BLOCK_TIME, SQLITE_QUEUE_BATCH_ROWS, SQLITE_SORT_KEY_BYTES};
use crate::sqlite::layout::side_table;

/// The ids of the rows that are left of a block, in batches, in a staging table.
pub(super) struct Queue<'a> {
    connection: &'a Connection,
    table: String,
    /// Selects a block's row ids, and what to sort them by.
    select: String,
}

impl<'a> Queue<'a> {
    /// `None` unless the change builds an index on columns that the live table has. A copy of the table is filled in
    /// the table's order, which leaves its pages full.
    pub fn of(connection: &'a Connection, plan: &Plan) -> Option<Self> {
        let Side { shape, layout } = plan.sides.first().filter(|_| plan.swap == Swap::InPlace)?;
        let (names, slots) = (plan.live.names(), &plan.function.shapes[*shape].slots);
        let live = &names[..plan.live.schema.columns.len()];
        let name = |position: usize| live.get(slots[position]).map(String::as_str);
        let columns: Vec<_> = layout.indexes.first()?.positions(layout.schema).map(name).collect::<Option<_>>()?;
        let select = format!(
            "SELECT {} FROM {} WHERE _rowid_ BETWEEN ? AND ? ORDER BY _rowid_",
            [vec!["_rowid_"], columns].concat().join(", "),
            plan.live.table
        );
        Some(Self { connection, table: side_table(plan.live.schema, QUEUE), select })
    }

    pub fn create(&self) -> Result<()> {
        Ok(self.connection.execute_batch(&format!("CREATE TABLE {} (row_ids BLOB NOT NULL)", self.table))?)
    }

    /// Queues the first block of these rows. Returns how many it has, and the row id at which the rest begin.
    pub fn fill(&self, row_ids: RangeInclusive<i64>) -> Result<(usize, Option<i64>)> {
        let (mut select, end) = (self.connection.prepare_cached(&self.select)?, Instant::now() + SQLITE_BLOCK_TIME);
        let (columns, mut rows) = (select.column_count(), select.query([row_ids.start(), row_ids.end()])?);
        let (mut block, mut rest) = (Vec::new(), None);
        while let Some(row) = rows.next()? {
            let (row_id, mut key): (i64, _) = (row.get(0)?, Vec::new());
            if block.len() >= SQLITE_BLOCK_ROWS || (block.len() >= SQLITE_QUEUE_BATCH_ROWS && Instant::now() >= end) {
                rest = Some(row_id);
                break;
            }
            for position in 1..columns {
                extend_key(&mut key, row.get_ref(position)?);
            }
            block.push((key, row_id));
        }
        block.sort_unstable();
        let mut insert = self.connection.prepare_cached(&format!("INSERT INTO {} VALUES (?)", self.table))?;
        for batch in block.chunks(SQLITE_QUEUE_BATCH_ROWS) {
            insert.execute([batch.iter().flat_map(|(_, row_id)| row_id.to_le_bytes()).collect::<Vec<u8>>()])?;
        }
        Ok((block.len(), rest))
    }

    /// Takes the next batch. Some of its rows may have been deleted since.
    pub fn pop(&self) -> Result<Vec<i64>> {
        let sql =
            format!("DELETE FROM {0} WHERE _rowid_ = (SELECT min(_rowid_) FROM {0}) RETURNING row_ids", self.table);
        let bytes: Vec<u8> = self.connection.prepare_cached(&sql)?.query_row([], |row| row.get(0))?;
        Ok(bytes.as_chunks().0.iter().map(|row_id| i64::from_le_bytes(*row_id)).collect())
    }
}

/// The order need only be close to SQLite's, since it decides nothing but speed.
fn extend_key(key: &mut Vec<u8>, cell: ValueRef) {
    match cell {
        ValueRef::Null => key.push(0),
        ValueRef::Integer(number) => key.extend((number ^ i64::MIN).to_be_bytes()),
        ValueRef::Real(number) => key.extend(encode_key([&Value::Double(number)])),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
            key.extend(bytes.iter().chain(&[0]).take(SQLITE_SORT_KEY_BYTES))
        }
    }
    key.truncate(SQLITE_SORT_KEY_BYTES);
}
