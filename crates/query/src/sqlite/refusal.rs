//! SQLite's errors, in words that say what to change.

use rusqlite::{Error, ErrorCode};

use crate::limits::{MAX_MEMORY_BYTES, MAX_VALUE_BYTES};

/// Columns of the cluster's tables that SQLite reserves.
const RESERVED_COLUMNS: [&str; 4] = ["table", "default", "to", "from"];

pub(super) fn explain(error: Error) -> String {
    match (error.sqlite_error_code(), error) {
        (_, Error::SqlInputError { msg, sql, offset, .. }) => {
            let before = usize::try_from(offset).ok().and_then(|offset| sql.get(..offset)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            let is_near = |name: &&str| msg.to_lowercase().starts_with(&format!("near \"{name}\""));
            let hint = RESERVED_COLUMNS.into_iter().find(is_near);
            let hint = hint.map(|name| format!(". If you mean the column, write \"{name}\" in double quotes"));
            format!("line {line}, column {column}: {msg}{}", hint.unwrap_or_default())
        }
        (Some(ErrorCode::OutOfMemory), _) => {
            format!("it needs more than {} MiB of memory. Select fewer rows or columns", MAX_MEMORY_BYTES >> 20)
        }
        (Some(ErrorCode::TooBig), _) => format!("it makes a value of more than {} MiB", MAX_VALUE_BYTES >> 20),
        (Some(ErrorCode::AuthorizationForStatementDenied | ErrorCode::ReadOnly), _) => {
            "it may only read the cluster's tables".to_owned()
        }
        (_, error) => error.to_string(),
    }
}
