//! A database that holds the tables and reaches nothing else, and cells on their way in and out of it.

use rusqlite::config::DbConfig;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::{Value as Stored, ValueRef};
use rusqlite::{Connection, Result, params_from_iter};
use serde_json::Value;

use crate::limits::{MAX_MEMORY_BYTES, MAX_VALUE_BYTES};
use crate::{Kind, Table};

pub(super) fn open() -> Result<Connection> {
    let connection = Connection::open_in_memory()?;
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    connection.pragma_update(None, "hard_heap_limit", MAX_MEMORY_BYTES as i64)?;
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)?;
    connection.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    // By default, SQLite takes a misspelt "column" for a string.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    Ok(connection)
}

pub(super) fn load(connection: &mut Connection, table: Table, row_loaded: impl Fn()) -> Result<()> {
    let Table { name, columns, rows } = table;
    let definitions: Vec<_> =
        columns.iter().map(|column| format!("\"{}\" {}", column.name, declared(column.kind))).collect();
    let transaction = connection.transaction()?;
    transaction.execute(&format!("CREATE TABLE \"{name}\" ({})", definitions.join(", ")), [])?;
    let mut insert =
        transaction.prepare(&format!("INSERT INTO \"{name}\" VALUES ({})", vec!["?"; columns.len()].join(", ")))?;
    for row in rows {
        insert.execute(params_from_iter(row.into_iter().map(stored)))?;
        row_loaded();
    }
    drop(insert);
    transaction.commit()
}

pub(super) fn allow_only_reading(connection: &mut Connection) -> Result<()> {
    connection.pragma_update(None, "query_only", true)?;
    connection.authorizer(Some(|context: AuthContext<'_>| match context.action {
        AuthAction::Function { function_name: "load_extension" | "fts3_tokenizer" } => Authorization::Deny,
        AuthAction::Select | AuthAction::Read { .. } | AuthAction::Function { .. } | AuthAction::Recursive => {
            Authorization::Allow
        }
        _ => Authorization::Deny,
    }))
}

/// SQLite keeps a column's declared type through subqueries, and so tells which results are booleans and lists.
fn declared(kind: Kind) -> &'static str {
    match kind {
        Kind::Text | Kind::Time => "TEXT",
        Kind::Integer => "INTEGER",
        Kind::Boolean => "BOOLEAN",
        Kind::List => "JSON_TEXT",
    }
}

pub(super) fn kind_of(declared_type: Option<&str>) -> Option<Kind> {
    [Kind::Boolean, Kind::List].into_iter().find(|kind| Some(declared(*kind)) == declared_type)
}

fn stored(cell: Value) -> Stored {
    match cell {
        Value::Null => Stored::Null,
        Value::Bool(flag) => Stored::Integer(flag.into()),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().into(), Stored::Integer),
        Value::String(text) => Stored::Text(text),
        nested => Stored::Text(nested.to_string()),
    }
}

pub(super) fn cell(value: ValueRef<'_>, kind: Option<Kind>) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(flag @ (0 | 1)) if kind == Some(Kind::Boolean) => (flag == 1).into(),
        ValueRef::Integer(number) => number.into(),
        ValueRef::Real(number) => number.into(),
        // SQLite lets a query cast any bytes to text.
        ValueRef::Text(bytes) => str::from_utf8(bytes).map_or_else(
            |_| hex(bytes),
            |text| {
                let list = (kind == Some(Kind::List)).then(|| serde_json::from_str(text).ok()).flatten();
                list.map_or_else(|| text.into(), Value::Array)
            },
        ),
        ValueRef::Blob(bytes) => hex(bytes),
    }
}

fn hex(bytes: &[u8]) -> Value {
    format!("\\x{}", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()).into()
}
