//! The tables that a query reads.

use serde_json::Value;

/// A cell for each column.
pub type Row = Vec<Value>;

/// What a column holds. Any but a list may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    Integer,
    Boolean,
    /// RFC 3339 text, in UTC, with milliseconds.
    Time,
    /// An array of texts.
    List,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Integer => "integer",
            Self::Boolean => "boolean",
            Self::Time => "time",
            Self::List => "list",
        }
    }
}

/// Names are the program's own, so engines quote them and escape nothing.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    pub name: &'static str,
    pub kind: Kind,
}

impl Column {
    /// Takes its cell out of a JSON object. A text column holds a nested value as JSON.
    pub fn take_from(&self, object: &mut Value) -> Value {
        match (self.kind, object.get_mut(self.name).map(Value::take).unwrap_or_default()) {
            (Kind::List, Value::Null) => Value::Array(Vec::new()),
            (Kind::Text, cell) if !cell.is_null() && !cell.is_string() => cell.to_string().into(),
            (_, cell) => cell,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Table {
    pub name: &'static str,
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}
