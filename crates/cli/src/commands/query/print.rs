//! A query's rows, and the list of what can be queried.

use metasrv_query::Data;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::tables::TABLES;
use crate::error::Result;
use crate::output::{Output, join, note, one_line, table};

/// Prints JSON as it comes. A table needs every row before it can be aligned.
pub(super) struct Printer<'a> {
    output: &'a Output,
    held: Vec<Data>,
    rows: usize,
}

/// A row as an object whose fields are in the order of its columns.
struct Line<'a>(&'a [String], &'a [Value]);

impl Serialize for Line<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}

impl<'a> Printer<'a> {
    pub(super) fn new(output: &'a Output) -> Self {
        Self { output, held: Vec::new(), rows: 0 }
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn is_closed(&self) -> bool {
        self.output.is_closed()
    }

    pub(super) fn add(&mut self, data: Data) -> Result {
        self.rows += data.rows.len();
        if self.output.is_json() {
            return self.output.json_lines(data.rows.iter().map(|row| Line(&data.columns, row)));
        }
        self.held.push(data);
        Ok(())
    }

    pub(super) fn finish(self) -> Result {
        let Some(first) = self.held.first() else { return Ok(()) };
        if self.rows == 0 {
            note("no rows");
            return Ok(());
        }
        let header: Vec<_> = first.columns.iter().map(|name| one_line(name)).collect();
        let rows = self.held.iter().flat_map(|data| &data.rows).map(|row| row.iter().map(cell).collect());
        self.output.line(table(&header.iter().map(String::as_str).collect::<Vec<_>>(), rows))
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

pub(super) fn schema(output: &Output) -> Result {
    TABLES.iter().try_for_each(|table| {
        let columns = || table.columns.iter().map(|(name, kind)| (name, kind.name()));
        let typed: Vec<_> = columns().map(|(name, kind)| json!({ "name": name, "type": kind })).collect();
        let text = join(columns().map(|(name, kind)| format!("{name} {kind}")));
        output.item(&json!({ "name": table.name, "columns": typed }), format_args!("{} ({text})", table.name))
    })
}
