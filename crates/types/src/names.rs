//! Qualified names. They print and parse as in SQL: unquoted parts fold to lower case.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::quote::{NameError, quote_identifier, split_name};

/// The database of a name that gives none.
pub const DEFAULT_DATABASE: &str = "default";
/// The schema of a name that gives none.
pub const DEFAULT_SCHEMA: &str = "public";

/// In a task, the schema of a name that is still to be looked up in a search path of several schemas.
pub const SEARCHED_SCHEMA: &str = "";

/// `database.schema`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SchemaName {
    pub database: String,
    pub schema: String,
}

/// `database.schema.name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QualifiedName {
    pub database: String,
    pub schema: String,
    pub name: String,
}

impl SchemaName {
    pub fn new(database: impl Into<String>, schema: impl Into<String>) -> Self {
        Self { database: database.into(), schema: schema.into() }
    }

    /// The name of an object in this schema.
    pub fn object(&self, name: impl Into<String>) -> QualifiedName {
        QualifiedName::new(&self.database, &self.schema, name)
    }

    /// Parses `schema` or `database.schema`.
    pub fn parse_in(text: &str, database: &str) -> Result<Self, NameError> {
        match split_name(text)?.as_slice() {
            [schema] => Ok(Self::new(database, schema)),
            [database, schema] => Ok(Self::new(database, schema)),
            _ => Err(NameError::new(text, "write schema or database.schema")),
        }
    }
}

impl QualifiedName {
    pub fn new(database: impl Into<String>, schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { database: database.into(), schema: schema.into(), name: name.into() }
    }

    pub fn schema_name(&self) -> SchemaName {
        SchemaName::new(&self.database, &self.schema)
    }

    /// Another name in the same schema.
    pub fn sibling(&self, name: impl Into<String>) -> Self {
        Self::new(&self.database, &self.schema, name)
    }

    /// Parses `name`, `schema.name` or `database.schema.name`.
    pub fn parse_in(text: &str, database: &str) -> Result<Self, NameError> {
        match split_name(text)?.as_slice() {
            [name] => Ok(Self::new(database, DEFAULT_SCHEMA, name)),
            [schema, name] => Ok(Self::new(database, schema, name)),
            [database, schema, name] => Ok(Self::new(database, schema, name)),
            _ => Err(NameError::new(text, "write name, schema.name or database.schema.name")),
        }
    }
}

/// `default` is a reserved word, but the name of the default database reads better bare.
pub struct DatabaseName<'a>(pub &'a str);

impl fmt::Display for DatabaseName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == DEFAULT_DATABASE { f.write_str(self.0) } else { f.write_str(&quote_identifier(self.0)) }
    }
}

impl fmt::Display for SchemaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        DatabaseName(&self.database).fmt(f)?;
        write!(f, ".{}", quote_identifier(&self.schema))
    }
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.schema == SEARCHED_SCHEMA {
            return f.write_str(&quote_identifier(&self.name));
        }
        DatabaseName(&self.database).fmt(f)?;
        write!(f, ".{}.{}", quote_identifier(&self.schema), quote_identifier(&self.name))
    }
}

impl FromStr for SchemaName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Self::parse_in(text, DEFAULT_DATABASE)
    }
}

impl FromStr for QualifiedName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Self::parse_in(text, DEFAULT_DATABASE)
    }
}
