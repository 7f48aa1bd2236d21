//! Values of every column type.

mod error;

pub use error::ValueError;
use serde::{Deserialize, Serialize};

/// One value of a column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    Null,
    Boolean(bool),
    /// `smallint`, `integer` or `bigint`.
    Integer(i64),
    Real(f32),
    Double(f64),
    /// `text` or `varchar`.
    Text(String),
    Bytea(Vec<u8>),
}
