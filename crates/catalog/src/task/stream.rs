//! Tasks on sources and sinks, and the clause that feeds a table from a source.

use metasrv_types::{Expr, QualifiedName};
use serde::{Deserialize, Serialize};

use crate::job::{Connection, ExternalName};
use crate::object::is_default;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateSource {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
    pub connection: Connection,
}

/// What is absent keeps its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlterSource {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub url: Option<String>,
    /// Empty means that no password is needed any more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub password_secret: Option<String>,
}

/// `FROM source TABLE 'table'`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableFeed {
    pub source: QualifiedName,
    pub table: ExternalName,
    /// `(*)`: the columns and the primary key are the source table's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub all_columns: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub relation: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateSink {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
    /// The table whose changes it carries.
    pub from: QualifiedName,
    /// The columns that it writes. Empty means all of `from`, or the leading ones of a target table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub columns: Vec<String>,
    pub target: SinkTarget,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SinkTarget {
    Jsonl {
        path: String,
        auto_refresh_schema: bool,
    },
    Postgres {
        connection: Connection,
        table: ExternalName,
        auto_refresh_schema: bool,
    },
    /// `INTO table AS SELECT outputs FROM ... WHERE filter`. No outputs means `*`.
    Table {
        table: QualifiedName,
        outputs: Vec<Expr>,
        filter: Option<Box<Expr>>,
    },
}
