//! What one statement leaves for the next: the search path, string syntax, missing objects and warnings.

use std::cell::RefCell;
use std::collections::BTreeMap;

use metasrv_types::{DEFAULT_SCHEMA, QualifiedName, TypeName};
use sqlparser::tokenizer::Location;

use super::missing::Missing;
use crate::Warning;
use crate::error::{Refusal, Result};

pub(crate) struct Session<'a> {
    pub(super) database: &'a str,
    /// Where unqualified names lie. `None` is an empty search path, as pg_dump sets.
    pub(super) schema: Option<String>,
    /// The schema to go back to when a `SET LOCAL` ends.
    pub(super) schema_after_commit: Option<Option<String>>,
    pub backslash_escapes: bool,
    /// A `COMMIT` has been read, and the script has not yet noted it.
    pub committed: bool,
    /// Within an `UPDATE`: the parts of the name that may qualify a column.
    pub(super) row_name: Option<Vec<String>>,
    /// History keeps only part of this statement, so a message must not quote the rest.
    pub is_redacted: bool,
    pub(super) missing: Missing,
    /// The names that this statement has qualified. They are noted only while something is missing.
    pub(super) names_read: RefCell<Vec<QualifiedName>>,
    /// For each message, where it first arose and how often.
    warnings: BTreeMap<String, (Location, usize)>,
}

impl<'a> Session<'a> {
    pub fn new(database: &'a str) -> Self {
        let schema = Some(DEFAULT_SCHEMA.to_owned());
        Self {
            database,
            schema,
            schema_after_commit: None,
            backslash_escapes: false,
            committed: false,
            row_name: None,
            is_redacted: false,
            missing: Missing::new(),
            names_read: RefCell::default(),
            warnings: BTreeMap::new(),
        }
    }

    pub(super) fn warn(&mut self, at: Location, message: impl Into<String>) {
        self.warnings.entry(message.into()).or_insert((at, 0)).1 += 1;
    }

    pub fn into_warnings(self) -> Vec<Warning> {
        let warning = |(message, (at, count)): (String, (Location, usize))| Warning {
            line: at.line as u32,
            column: at.column as u32,
            message: if count > 1 { format!("{message} ({count} times)") } else { message },
        };
        let mut warnings: Vec<_> = self.warnings.into_iter().map(warning).collect();
        warnings.sort_by_key(|warning| (warning.line, warning.column));
        warnings
    }

    pub(super) fn qualify(&self, mut parts: Vec<String>, at: Location) -> Result<QualifiedName> {
        let name = parts.pop().unwrap_or_default();
        let Some(schema) = parts.pop().or_else(|| self.schema.clone()) else {
            let message = format!("{name} has no schema and the search path is empty: write {DEFAULT_SCHEMA}.{name}");
            return Err(Refusal::syntax(at, message));
        };
        let database = parts.pop().unwrap_or_else(|| self.database.to_owned());
        if !parts.is_empty() {
            return Err(Refusal::syntax(at, "syntax error: too many dots in a name"));
        }
        let name = QualifiedName { database, schema, name };
        self.note_name(|| name.clone());
        Ok(name)
    }

    fn note_name(&self, name: impl FnOnce() -> QualifiedName) {
        if !self.missing.is_empty() {
            self.names_read.borrow_mut().push(name());
        }
    }

    /// The planner looks for an unqualified enum in `public`, so only another search path has to be written in.
    pub(super) fn qualify_type(&self, mut written: TypeName) -> TypeName {
        let serials = ["smallserial", "serial", "bigserial", "serial2", "serial4", "serial8"];
        if !matches!(written.builtin(), Ok(None)) || serials.contains(&written.name.as_str()) {
            return written;
        }
        if written.schema.is_none() && self.schema.as_deref() != Some(DEFAULT_SCHEMA) {
            written.schema = self.schema.clone();
        }
        let schema = written.schema.as_deref().unwrap_or(DEFAULT_SCHEMA);
        self.note_name(|| QualifiedName::new(self.database, schema, &written.name));
        written
    }
}
