//! What a worker is given, and what it answers.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::limits::{MAX_MEMORY_BYTES, MAX_RESULT_BYTES, ORPHAN_GRACE};
use crate::run::distinct;
use crate::{Bound, Data, Kind, Query, Row, Table, Terminal};

/// A line of names, a line of types, and a line for each row.
pub(super) const RESULT_FORMAT: &str = "JSONCompactEachRowWithNamesAndTypes";

/// These make it answer as standard SQL and SQLite do.
const SETTINGS: &str = "join_use_nulls = 1, aggregate_functions_null_for_empty = 1, union_default_mode = 'DISTINCT', \
    date_time_input_format = 'best_effort', date_time_output_format = 'iso', \
    output_format_json_quote_64bit_integers = 0, output_format_json_validate_utf8 = 1";

/// A folder that only this user can enter, with a file for each table.
pub(super) fn write_tables(tables: Vec<Table>) -> io::Result<TempDir> {
    let folder =
        tempfile::Builder::new().prefix("metasrv-query-").permissions(Permissions::from_mode(0o700)).tempdir()?;
    for table in tables {
        let mut file = BufWriter::new(File::create(folder.path().join(format!("{}.jsonl", table.name)))?);
        for row in table.rows {
            serde_json::to_writer(&mut file, &row)?;
            file.write_all(b"\n")?;
        }
        file.flush()?;
    }
    Ok(folder)
}

/// Loads the tables, and gives up files and the network before the query starts. It asks for one row too many, to
/// learn whether the result is cut short.
pub(super) fn compose(query: &Query, tables: &[Table], max_rows: u64, timeout: Duration) -> String {
    let (seconds, limit) = ((timeout + ORPHAN_GRACE).as_secs(), max_rows.saturating_add(1));
    let loads: String = tables.iter().map(load).collect();
    format!(
        "SET {SETTINGS}, max_memory_usage = {MAX_MEMORY_BYTES}, max_execution_time = {seconds};\n\
         {loads}SET limit = {limit}, readonly = 1;\n{}",
        query.sql()
    )
}

fn load(Table { name, columns, .. }: &Table) -> String {
    let declared = |kind| match kind {
        Kind::Text => "Nullable(String)",
        Kind::Integer => "Nullable(Int64)",
        Kind::Boolean => "Nullable(Bool)",
        Kind::Time => "Nullable(DateTime64(3, ''UTC''))",
        Kind::List => "Array(String)",
    };
    let structure: Vec<_> =
        columns.iter().map(|column| format!("`{}` {}", column.name, declared(column.kind))).collect();
    let source = format!("file('{name}.jsonl', 'JSONCompactEachRow', '{}')", structure.join(", "));
    format!("CREATE TEMPORARY TABLE `{name}` ENGINE = Memory AS SELECT * FROM {source};\n")
}

pub(super) fn read_result(output: &[u8], max_rows: u64) -> Result<(Data, Terminal), String> {
    let unreadable = |error| format!("its result cannot be read ({error}). Leave out any FORMAT clause");
    let mut lines = output.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let mut header = || serde_json::from_slice::<Vec<String>>(lines.next().unwrap_or_default()).map_err(unreadable);
    let (names, types) = (header()?, header()?);
    let is_float = |name: &String| name.trim_start_matches("Nullable(").starts_with("Float");
    let mut terminal =
        if output.len() < MAX_RESULT_BYTES { Terminal::Complete } else { Terminal::Truncated(Bound::Bytes) };
    let mut rows = Vec::new();
    for line in lines {
        if rows.len() as u64 == max_rows {
            terminal = Terminal::Truncated(Bound::Rows);
            break;
        }
        let mut row: Row = serde_json::from_slice(line).map_err(unreadable)?;
        // ClickHouse prints a whole float as an integer.
        for (cell, _) in row.iter_mut().zip(&types).filter(|(_, name)| is_float(name)) {
            *cell = cell.as_f64().map_or(Value::Null, Value::from);
        }
        rows.push(row);
    }
    Ok((Data { columns: distinct(names.iter().map(String::as_str)), rows }, terminal))
}
