//! Every way in which metasrv may differ from PostgreSQL.
//!
//! Beside the refusals below:
//! - Sequences have gaps, so they are set alike on both sides after a step that is not kept, and after a file that
//!   numbers rows: an insert that it skips may still have been counted.
//! - Neither side promises the order in which a new serial column numbers the rows, only the numbers.
//! - A region holds no defaults and no foreign keys, and its keys are never deferred. The catalog records all three,
//!   and its dump is compared.
//! - metasrv checks a whole file first. If that finds a problem, even the transactions before it do not run.

use tokio_postgres::error::{DbError, SqlState};

use super::generate::Step;

/// What a refusal by metasrv may say of a step that PostgreSQL accepts, and why.
const REFUSALS: &[(&str, &str)] = &[
    ("must contain the partition columns", "excused: a unique key contains the partition columns"),
    ("the table is partitioned on it", "excused: rows stay in their regions, so a partition column stays as it is"),
    ("it is in the primary key", "excused: UPDATE leaves the primary key alone"),
    (" refers to it", "excused: UPDATE leaves alone what a foreign key refers to"),
    ("cannot place rows", "excused: the partition clause, which PostgreSQL does not get, refuses the type"),
    ("cannot evaluate", "excused: what the evaluator does not cover is refused by name"),
];

/// Why metasrv may refuse, with this message, what PostgreSQL accepts.
pub fn for_refusing(message: &str) -> Option<&'static str> {
    REFUSALS.iter().find(|(words, _)| message.contains(words)).map(|(_, excuse)| *excuse)
}

/// Why metasrv might accept what PostgreSQL refuses with this error. Such a step is left out on both sides.
pub fn for_accepting(error: &DbError, step: &Step) -> Option<&'static str> {
    match error.code().clone() {
        SqlState::UNSAFE_NEW_ENUM_VALUE_USAGE => Some("excused: a new label can be used at once"),
        SqlState::UNIQUE_VIOLATION if step.computes_values() => {
            Some("excused: PostgreSQL checks a key after each updated row, and not after the last")
        }
        _ => None,
    }
}
