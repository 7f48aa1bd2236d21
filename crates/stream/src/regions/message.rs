//! What goes into a region's input, and what comes out of its outbox.

use std::sync::Arc;

use metasrv_catalog::job::{Lsn, Position};
use metasrv_catalog::region::RegionSchema;
use metasrv_types::{Notation, StateTableId, Value, ValueError};
use serde::{Deserialize, Serialize};

/// PostgreSQL's text form of each value, in the order of the schema's columns or, for a key, of its primary key.
pub type TextRow = Vec<Option<String>>;

pub fn text_row(values: &[Value]) -> TextRow {
    values.iter().map(Value::to_text).collect()
}

/// Reads a whole row of `schema`.
pub fn parse_row(schema: &RegionSchema, row: &[Option<String>]) -> Result<Vec<Value>, ValueError> {
    if row.len() != schema.columns.len() {
        return Err(ValueError::invalid(format!(
            "a row has {} values for {} columns",
            row.len(),
            schema.columns.len()
        )));
    }
    let cells = schema.columns.iter().zip(row);
    cells
        .map(|(column, text)| {
            text.as_ref().map_or(Ok(Value::Null), |text| Value::read(&column.data_type, text, &Notation::STORED))
        })
        .collect()
}

/// Aim for at most a few thousand writes and a few MiB.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// Must be the position at which the region stands.
    pub follows: Position,
    /// May equal `follows`, as during a first snapshot. Such a batch is applied again if it is sent again.
    pub position: Position,
    /// The region schema version of the rows.
    pub version: u64,
    /// Stored with the position, and not looked into.
    pub progress: String,
    pub writes: Vec<Write>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub op: WriteOp,
    /// Passed on to the outbox, like `snapshot`.
    pub lsn: Lsn,
    pub snapshot: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WriteOp {
    /// Replaces the row with the same primary key. A table without one appends.
    Upsert(TextRow),
    /// An update that changes the key and stays in the region. Across regions, send a `Delete` and an `Upsert`.
    Rekey { old_key: TextRow, row: TextRow },
    /// Takes a key. A missing row is no error.
    Delete(TextRow),
    /// Send it to every region with the same position, higher than that of any earlier truncate of this input.
    Truncate(Position),
    /// Marks every row that the region now holds. Any later write of a row through this input clears its mark.
    Mark,
    /// Deletes the rows that are still marked. Around a snapshot, the two remove what the source no longer has.
    Sweep,
}

/// The same on every region of a table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TruncateId {
    /// A TRUNCATE statement, by the id of its procedure.
    Statement(String),
    Input(StateTableId, Position),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutboxRecord {
    pub change: OutboxChange,
    /// Zero for a change that came from no source, and for a row of the cursor's copy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lsn: Lsn,
    /// It came from a snapshot of the source, or is a row of the cursor's copy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: bool,
}

/// Rows are whole. An update's two rows may differ in their keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutboxChange {
    Insert(TextRow),
    Update {
        old: TextRow,
        new: TextRow,
    },
    Delete(TextRow),
    Truncate(TruncateId),
    /// The rows that follow have this schema. It is always the last record of its page.
    Barrier(Arc<RegionSchema>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct OutboxPage {
    /// Of the rows in `records`: the schema in force just after the offset that was asked for.
    pub schema: Arc<RegionSchema>,
    /// `records[i]` has offset `after + 1 + i`.
    pub records: Vec<OutboxRecord>,
    /// About how much follows this page. Zero only if nothing does.
    pub unread_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CursorState {
    pub acknowledged: u64,
    /// Offsets up to this one are the copy: inserts, marked as snapshot.
    pub copied_rows: u64,
    /// The last `TruncateId::Input` of each input before the copy was taken. A truncate may have reached only some of
    /// the table's regions by then. A region that lacks the highest truncate will still get it, so a reader ignores
    /// that region's records up to and including that truncate.
    pub truncated: Vec<(StateTableId, Position)>,
    /// The last offset that the region has vouched for. A reader uses no record before that is stored. So a reader that
    /// is further has records which the region has lost, even if others have since been written in their place.
    pub vouched: Option<u64>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
