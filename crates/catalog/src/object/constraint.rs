//! Primary keys, unique keys, checks and foreign keys.

use metasrv_types::{Expr, QualifiedName};
use serde::{Deserialize, Serialize};

use super::{StorageOption, exact, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constraint {
    /// Unique among the table's constraints and indexes, in order of creation, and kept by a rename.
    pub id: u32,
    /// A primary or unique key gives this name to its index too.
    pub name: String,
    pub kind: ConstraintKind,
    /// Rows older than the constraint have not been checked against it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_valid: bool,
    /// A check or a foreign key that is only recorded. Regions know nothing of it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_enforced: bool,
    /// Present for a check that regions of format 1 recorded without enforcing it. Their schema keeps it, as valid or
    /// not, until its next change, whatever the two fields above say.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held_as_valid: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub comment: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConstraintKind {
    PrimaryKey(Key),
    Unique(Key),
    Check(Expr),
    ForeignKey(Box<ForeignKey>),
}

impl Constraint {
    /// A constraint that is enforced and valid.
    pub fn new(id: u32, name: impl Into<String>, kind: ConstraintKind) -> Self {
        Self { id, name: name.into(), kind, not_valid: false, not_enforced: false, held_as_valid: None, comment: None }
    }

    /// The clause that follows its definition, with a space in front.
    pub fn exemption(&self) -> &'static str {
        match (self.not_enforced, self.not_valid) {
            (true, _) => " NOT ENFORCED",
            (false, true) => " NOT VALID",
            (false, false) => "",
        }
    }

    /// The key, if this is a primary or unique one.
    pub fn key(&self) -> Option<&Key> {
        match &self.kind {
            ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) => Some(key),
            ConstraintKind::Check(_) | ConstraintKind::ForeignKey(_) => None,
        }
    }

    pub fn foreign_key(&self) -> Option<&ForeignKey> {
        match &self.kind {
            ConstraintKind::ForeignKey(foreign_key) => Some(foreign_key),
            _ => None,
        }
    }

    pub fn is_primary_key(&self) -> bool {
        matches!(self.kind, ConstraintKind::PrimaryKey(_))
    }
}

/// A primary or unique key. It implies an index, which [`Table::indexes`](super::Table::indexes) does not list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Key {
    #[serde(deserialize_with = "exact")]
    pub columns: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub include: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nulls_not_distinct: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub deferral: Deferral,
    #[serde(default, skip_serializing_if = "is_default")]
    pub storage: Vec<StorageOption>,
    /// Set by `COMMENT ON INDEX`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub index_comment: Option<String>,
}

/// A reference to a key of another table, or of the same one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub columns: Vec<String>,
    pub referenced_table: QualifiedName,
    /// In a task, empty means the primary key. In the catalog it is never empty.
    pub referenced_columns: Vec<String>,
    /// The id of the constraint or index that makes the referenced columns unique. Ignored in a task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub referenced_key: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub match_full: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_update: ReferentialAction,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_delete: ReferentialAction,
    /// The columns of `ON DELETE SET NULL (...)` or `SET DEFAULT (...)`; empty means all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_delete_columns: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub deferral: Deferral,
}

impl ForeignKey {
    /// `FOREIGN KEY (columns) REFERENCES table (referenced_columns)`, with no further clause.
    pub fn new(columns: Vec<String>, referenced_table: QualifiedName, referenced_columns: Vec<String>) -> Self {
        Self {
            columns,
            referenced_table,
            referenced_columns,
            referenced_key: 0,
            match_full: false,
            on_update: ReferentialAction::NoAction,
            on_delete: ReferentialAction::NoAction,
            on_delete_columns: Vec::new(),
            deferral: Deferral::NotDeferrable,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReferentialAction {
    #[default]
    NoAction,
    Restrict,
    Cascade,
    SetNull,
    SetDefault,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deferral {
    #[default]
    NotDeferrable,
    InitiallyImmediate,
    InitiallyDeferred,
}
