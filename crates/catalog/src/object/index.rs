//! Indexes made by `CREATE INDEX`.

use metasrv_types::Expr;
use serde::{Deserialize, Serialize};

use super::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    /// Unique among the table's constraints and indexes, in order of creation, and kept by a rename.
    pub id: u32,
    /// In the table's schema.
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unique: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: IndexMethod,
    pub keys: Vec<IndexKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub include: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nulls_not_distinct: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub storage: Vec<StorageOption>,
    /// The `WHERE` of a partial index.
    #[serde(default, skip_serializing_if = "is_default")]
    pub predicate: Option<Box<Expr>>,
    /// For an index [with a computed key](Self::has_computed_key): whether every row was held to it. Format 1 did not
    /// enforce such an index on SQLite, so there its rows may share a key. Ignored in a task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub validated: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub comment: Option<String>,
}

impl Index {
    /// The key columns, if the index has neither an expression nor a predicate.
    pub fn plain_columns(&self) -> Option<Vec<&str>> {
        if self.predicate.is_some() {
            return None;
        }
        self.keys.iter().map(IndexKey::column_name).collect()
    }
}

/// PostgreSQL's built-in access methods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexMethod {
    #[default]
    Btree,
    Hash,
    Gist,
    Spgist,
    Gin,
    Brin,
}

impl IndexMethod {
    /// The method that `USING name` means.
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Btree, Self::Hash, Self::Gist, Self::Spgist, Self::Gin, Self::Brin]
            .into_iter()
            .find(|method| method.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Btree => "btree",
            Self::Hash => "hash",
            Self::Gist => "gist",
            Self::Spgist => "spgist",
            Self::Gin => "gin",
            Self::Brin => "brin",
        }
    }
}

/// One entry in an index's parentheses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexKey {
    pub target: IndexTarget,
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub operator_class: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub descending: bool,
    /// `None` puts nulls last when ascending and first when descending.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nulls_first: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexTarget {
    Column(String),
    Expression(Box<Expr>),
}

impl IndexKey {
    /// An ascending key with the default collation and operator class.
    pub fn new(target: IndexTarget) -> Self {
        Self { target, collation: None, operator_class: None, descending: false, nulls_first: None }
    }

    pub fn column(name: impl Into<String>) -> Self {
        Self::new(IndexTarget::Column(name.into()))
    }

    pub fn column_name(&self) -> Option<&str> {
        match &self.target {
            IndexTarget::Column(name) => Some(name),
            IndexTarget::Expression(_) => None,
        }
    }
}

/// One `name = value` of a `WITH (...)` clause. The value is unquoted text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StorageOption {
    pub name: String,
    pub value: String,
}
