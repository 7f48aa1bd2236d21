//! The part of a table's definition that its regions hold. Defaults, comments and foreign keys stay in the catalog.

use metasrv_types::{ColumnId, DataType, Expr, TableId};
use serde::{Deserialize, Serialize};

use super::is_default;

/// How a region logs its writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WalOptions {
    /// Rows may be lost in a crash. The schema never is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skip_wal: bool,
}

/// What a region holds. Expressions in it name columns as `columns` does, and their types are resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionSchema {
    pub table: TableId,
    pub version: u64,
    pub columns: Vec<RegionColumn>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub primary_key: Option<RegionKey>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unique_keys: Vec<RegionKey>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<RegionCheck>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<RegionIndex>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wal: WalOptions,
    /// Whether each region lives inside a region of another table: its [host](super::RegionTarget::host).
    #[serde(default, skip_serializing_if = "is_default")]
    pub logical: bool,
}

impl RegionSchema {
    /// A schema with columns alone.
    pub fn new(table: TableId, version: u64, columns: Vec<RegionColumn>) -> Self {
        Self {
            table,
            version,
            columns,
            primary_key: None,
            unique_keys: Vec::new(),
            checks: Vec::new(),
            indexes: Vec::new(),
            wal: WalOptions::default(),
            logical: false,
        }
    }

    pub fn column(&self, id: ColumnId) -> Option<&RegionColumn> {
        self.columns.iter().find(|column| column.id == id)
    }

    /// Where a column's value stands in a row.
    pub fn position(&self, id: ColumnId) -> Option<usize> {
        self.columns.iter().position(|column| column.id == id)
    }

    /// The primary key, then the unique keys.
    pub fn keys(&self) -> impl Iterator<Item = &RegionKey> {
        self.primary_key.iter().chain(&self.unique_keys)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionColumn {
    /// Survives renames and changes of type.
    pub id: ColumnId,
    pub name: String,
    #[serde(rename = "type")]
    pub data_type: DataType,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_null: bool,
    /// PostgreSQL's name for it. It orders text in checks and indexes, and never makes different texts equal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collation: Option<String>,
}

impl RegionColumn {
    /// What a [`Scope`](metasrv_types::Scope) is collected from.
    pub fn in_scope(&self) -> (&str, &DataType, Option<&str>) {
        (&self.name, &self.data_type, self.collation.as_deref())
    }
}

/// A primary key or a unique constraint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RegionKey {
    pub name: String,
    pub columns: Vec<ColumnId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<ColumnId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nulls_not_distinct: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionCheck {
    pub name: String,
    pub expr: Expr,
    /// Binds new writes only: rows that were there before it are not checked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_valid: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RegionIndex {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique: bool,
    /// PostgreSQL's access method; `None` is a B-tree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    pub keys: Vec<RegionIndexKey>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<ColumnId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nulls_not_distinct: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predicate: Option<Expr>,
}

impl RegionIndex {
    /// The key columns of an index with no expression and no predicate.
    pub fn plain_columns(&self) -> Option<Vec<ColumnId>> {
        let column = |key: &RegionIndexKey| match key.target {
            RegionIndexTarget::Column(id) => Some(id),
            RegionIndexTarget::Expr(_) => None,
        };
        self.predicate.is_none().then(|| self.keys.iter().map(column).collect())?
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegionIndexKey {
    pub target: RegionIndexTarget,
    #[serde(default, skip_serializing_if = "is_default")]
    pub descending: bool,
    /// `None` puts nulls last when ascending and first when descending.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nulls_first: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operator_class: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collation: Option<String>,
}

impl RegionIndexKey {
    /// An ascending key with its type's default operator class.
    pub fn new(target: RegionIndexTarget) -> Self {
        Self { target, descending: false, nulls_first: None, operator_class: None, collation: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegionIndexTarget {
    Column(ColumnId),
    Expr(Box<Expr>),
}
