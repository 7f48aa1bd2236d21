//! How values are stored: numbers and bytes as themselves, and everything else in PostgreSQL's text form.

use metasrv_catalog::region::RegionColumn;
use metasrv_types::{DataType, Notation, Value, encode_key};
use rusqlite::types::{Value as Cell, ValueRef};

use crate::fault::{Fault, Result};

pub(super) fn storage_class(data_type: &DataType) -> &'static str {
    match data_type {
        DataType::Boolean | DataType::SmallInt | DataType::Integer | DataType::BigInt => "INTEGER",
        DataType::Real | DataType::Double => "REAL",
        DataType::Bytea => "BLOB",
        _ => "TEXT",
    }
}

/// Whether equal values may be stored differently, as 1.0 and 1.00 are. A unique index then needs [`key`].
pub(super) fn has_several_spellings(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type.element(), Real | Double | Numeric(None) | Char(None) | Interval(..) | Jsonb)
}

pub(super) fn store(value: &Value) -> Cell {
    // SQLite would turn NaN into null, and -0 into 0.
    let survives = |number: f64| !(number.is_nan() || number == 0.0 && number.is_sign_negative());
    match value {
        Value::Boolean(truth) => Cell::Integer(i64::from(*truth)),
        Value::Integer(number) => Cell::Integer(*number),
        Value::Real(number) if survives(f64::from(*number)) => Cell::Real(f64::from(*number)),
        Value::Double(number) if survives(*number) => Cell::Real(*number),
        Value::Real(_) | Value::Double(_) => Cell::Blob(value.to_text().unwrap_or_default().into_bytes()),
        Value::Bytea(bytes) => Cell::Blob(bytes.clone()),
        other => other.to_text().map_or(Cell::Null, Cell::Text),
    }
}

/// Bytes that are the same exactly for equal values.
pub(super) fn key(value: &Value) -> Cell {
    if value.is_null() { Cell::Null } else { Cell::Blob(encode_key([value])) }
}

pub(super) fn text(cell: ValueRef, column: &RegionColumn) -> Result<Option<String>> {
    Ok(match (cell, &column.data_type) {
        (ValueRef::Null, _) => None,
        (ValueRef::Integer(truth @ (0 | 1)), DataType::Boolean) => Value::Boolean(truth == 1).to_text(),
        (ValueRef::Integer(number), _) => Some(number.to_string()),
        (ValueRef::Real(number), DataType::Real) => Value::Real(number as f32).to_text(),
        (ValueRef::Real(number), _) => Value::Double(number).to_text(),
        (ValueRef::Blob(bytes), DataType::Bytea) => Value::Bytea(bytes.to_vec()).to_text(),
        (ValueRef::Text(bytes) | ValueRef::Blob(bytes), _) => {
            let damaged = |_| Fault::failed(format!("column \"{}\" holds text that is not UTF-8", column.name));
            Some(str::from_utf8(bytes).map_err(damaged)?.to_owned())
        }
    })
}

pub(super) fn load(cell: ValueRef, column: &RegionColumn) -> Result<Value> {
    let Some(text) = text(cell, column)? else { return Ok(Value::Null) };
    Value::read(&column.data_type, &text, &Notation::STORED).map_err(|error| Fault::misfit(Some(&column.name), error))
}

/// The value's cell as SQL.
pub(super) fn literal(value: &Value) -> String {
    match store(value) {
        Cell::Null => "NULL".to_owned(),
        Cell::Integer(number) => number.to_string(),
        Cell::Real(number) if number.is_infinite() => format!("{}e999", number.signum()),
        Cell::Real(number) => format!("{number:e}"),
        Cell::Text(text) => format!("'{}'", text.replace('\'', "''")),
        Cell::Blob(bytes) => format!("x'{}'", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sqlite_reads_the_literal_of_a_float_back_exactly() {
        let (connection, mut random) = (rusqlite::Connection::open_in_memory().unwrap(), fastrand::Rng::with_seed(1));
        let edges = [0.0, 0.1, f64::MAX, f64::MIN_POSITIVE, 5e-324, f64::INFINITY, f64::NEG_INFINITY];
        for number in (0..20_000).map(|_| f64::from_bits(random.u64(..))).chain(edges) {
            let value = Value::Double(number);
            let read: Cell =
                connection.query_row(&format!("SELECT {}", literal(&value)), [], |row| row.get(0)).unwrap();
            assert_eq!(read, store(&value));
        }
    }
}
