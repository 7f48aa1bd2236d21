//! What one statement leaves for the next: parameters, missing objects and warnings.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::{ConstraintMode, Settings};
use metasrv_types::{DEFAULT_SCHEMA, QualifiedName, SEARCHED_SCHEMA, TypeName};
use sqlparser::tokenizer::Location;

use super::missing::Missing;
use super::parameters::Parameters;
use crate::Warning;
use crate::error::{Refusal, Result};

pub(crate) struct Session<'a> {
    pub(super) database: &'a str,
    pub parameters: Parameters,
    /// The parameters without what `SET LOCAL` has done.
    after_commit: Parameters,
    /// What the planner must know of the parameters.
    pub settings: Arc<Settings>,
    /// Where unqualified names lie. `None` is an empty search path, as pg_dump sets.
    pub(super) schema: Option<String>,
    /// A `COMMIT` has been read, and the script has not yet noted it.
    pub committed: bool,
    /// Within an `UPDATE`: the parts of the name that may qualify a column.
    pub(super) row_name: Option<Vec<String>>,
    /// History keeps only part of this statement, so a message must not quote the rest.
    pub is_redacted: bool,
    /// Whether this statement means the same in every encoding.
    pub is_ascii: bool,
    pub(super) missing: Missing,
    /// The `SET CONSTRAINTS` that no statement has followed yet.
    pub(super) constraint_modes: Vec<ConstraintMode>,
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
            parameters: Parameters::default(),
            after_commit: Parameters::default(),
            settings: Arc::default(),
            is_ascii: true,
            constraint_modes: Vec::new(),
            committed: false,
            row_name: None,
            is_redacted: false,
            missing: Missing::new(),
            names_read: RefCell::default(),
            warnings: BTreeMap::new(),
        }
    }

    /// A `local` change lasts until the next `COMMIT`.
    pub(super) fn change_parameters<T>(&mut self, local: bool, change: impl Fn(&mut Parameters) -> T) -> T {
        if !local {
            change(&mut self.after_commit);
        }
        let outcome = change(&mut self.parameters);
        self.follow_parameters();
        outcome
    }

    pub(super) fn commit(&mut self) {
        self.committed = true;
        self.constraint_modes.clear();
        self.parameters = self.after_commit.clone();
        self.follow_parameters();
    }

    /// Those of the statement that has just been read.
    pub fn take_settings(&mut self) -> Arc<Settings> {
        match std::mem::take(&mut self.constraint_modes) {
            constraints if constraints.is_empty() => self.settings.clone(),
            constraints => Arc::new(Settings { constraints, ..Settings::clone(&self.settings) }),
        }
    }

    /// Of several schemas, only the planner can tell which has a name.
    fn follow_parameters(&mut self) {
        let mut schemas = self.parameters.schemas();
        self.schema = if schemas.len() > 1 { Some(SEARCHED_SCHEMA.to_owned()) } else { schemas.pop() };
        self.settings = Arc::new(self.parameters.settings());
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
