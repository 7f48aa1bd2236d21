//! What an engine lends to the rules: one region, within one transaction.

use metasrv_types::{StateTableId, Value};

use crate::regions::{RegionsError, TextRow};

/// A sequence of records, numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Log {
    Outbox,
    /// The rows as they were when this cursor was attached.
    Copy(StateTableId),
}

impl Log {
    /// Its key in an engine's table.
    pub fn number(self) -> i64 {
        match self {
            Self::Outbox => -1,
            Self::Copy(cursor) => cursor.0.cast_signed(),
        }
    }
}

/// Consecutive records, stored as one value.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The number of its last record.
    pub last: u64,
    /// The size of every body that came before it in its log.
    pub start_bytes: u64,
    pub body: String,
}

/// A row that a sweep will delete.
#[derive(Clone, Debug)]
pub struct Mark {
    pub key: Vec<u8>,
    pub body: String,
}

/// After an error the engine must roll the transaction back. A key is the values of the primary key.
#[expect(async_fn_in_trait, reason = "the futures of an engine that blocks are not Send, and need not be")]
pub trait Storage {
    type Error: From<RegionsError>;

    /// `None` says that the region has no state table left, and so no chunk and no mark.
    async fn save(&mut self, ledger: Option<String>) -> Result<(), Self::Error>;

    /// One answer for each key.
    async fn fetch(&mut self, keys: &[Vec<Value>]) -> Result<Vec<Option<TextRow>>, Self::Error>;
    async fn delete(&mut self, keys: &[Vec<Value>]) -> Result<(), Self::Error>;
    /// Writes the rows in order. No two have the same key.
    async fn upsert(&mut self, rows: &[Vec<Value>]) -> Result<(), Self::Error>;
    async fn truncate(&mut self) -> Result<(), Self::Error>;
    /// Some of the rows, and if there are more, what to pass as `from` to get them.
    async fn scan(&mut self, from: Option<i64>) -> Result<(Vec<TextRow>, Option<i64>), Self::Error>;

    async fn append(&mut self, log: Log, chunk: Chunk) -> Result<(), Self::Error>;
    /// In order, a page of the chunks that hold records beyond `after`.
    async fn chunks(&mut self, log: Log, after: u64) -> Result<Vec<Chunk>, Self::Error>;
    /// Removes the chunks that hold no record beyond `through`, and returns the size of their bodies.
    async fn trim(&mut self, log: Log, through: u64) -> Result<u64, Self::Error>;

    async fn mark(&mut self, input: StateTableId, marks: Vec<Mark>) -> Result<(), Self::Error>;
    async fn unmark(&mut self, input: StateTableId, keys: &[&[u8]]) -> Result<(), Self::Error>;
    /// In order, the next few marks whose keys are beyond `after`.
    async fn marks(&mut self, input: StateTableId, after: &[u8]) -> Result<Vec<Mark>, Self::Error>;
    async fn clear_marks(&mut self, input: StateTableId) -> Result<(), Self::Error>;
}
