//! Tasks on tables and their indexes.

use metasrv_types::{Expr, PartitionRule, QualifiedName, TypeName};
use serde::{Deserialize, Serialize};

use super::{SequenceOptions, TableFeed};
use crate::object::is_default;
use crate::region::WalOptions;
use crate::{ConstraintKind, Deferral, Identity, Index};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateTable {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
    pub columns: Vec<ColumnDefinition>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub like: Vec<LikeTable>,
    /// Those of the columns and those of the table, in the order written, which decides their generated names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub constraints: Vec<ConstraintDefinition>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_index: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partition: PartitionRule,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wal: WalOptions,
    #[serde(default, skip_serializing_if = "is_default")]
    pub from: Option<Box<TableFeed>>,
    /// Makes it a logical table, inside the regions of this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_physical_table: Option<Box<QualifiedName>>,
}

impl CreateTable {
    /// A table of one region, with no constraints.
    pub fn new(name: QualifiedName, columns: Vec<ColumnDefinition>) -> Self {
        Self {
            name,
            if_not_exists: false,
            columns,
            like: Vec::new(),
            constraints: Vec::new(),
            time_index: None,
            partition: PartitionRule::Single,
            wal: WalOptions::default(),
            from: None,
            on_physical_table: None,
        }
    }
}

/// `LIKE table`: copies its columns with their types, collations and `NOT NULL`, and whatever else is asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LikeTable {
    pub table: QualifiedName,
    /// How many of the new table's own columns stand before these.
    pub position: u32,
    pub defaults: bool,
    /// Checks only. Foreign keys are never copied.
    pub constraints: bool,
    /// Primary and unique keys too.
    pub indexes: bool,
    pub identity: bool,
    pub comments: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnDefinition {
    pub name: String,
    /// May be `serial` or one of its kin. An enum without a schema is looked up in `public`.
    pub data_type: TypeName,
    /// `Some(false)` is `NOT NULL`, and `Some(true)` an explicit `NULL`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nullable: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_null_name: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub default: Option<Expr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub identity: Option<Box<IdentityDefinition>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: Option<String>,
}

impl ColumnDefinition {
    pub fn new(name: impl Into<String>, data_type: TypeName) -> Self {
        let (nullable, not_null_name, default, identity, collation) = Default::default();
        Self { name: name.into(), data_type, nullable, not_null_name, default, identity, collation }
    }
}

/// `GENERATED ... AS IDENTITY (...)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdentityDefinition {
    pub kind: Identity,
    /// `SEQUENCE NAME`, in the table's schema.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sequence_name: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: SequenceOptions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConstraintDefinition {
    /// Generated if absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<String>,
    pub kind: ConstraintKind,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_valid: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_enforced: bool,
}

impl ConstraintDefinition {
    pub fn new(kind: ConstraintKind) -> Self {
        Self { name: None, kind, not_valid: false, not_enforced: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlterTable {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    /// In the order written; they run in PostgreSQL's. A rename or `SetSchema` must be the only one.
    pub actions: Vec<AlterAction>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlterAction {
    /// The constraints are those written on the column, and are skipped with it.
    AddColumn {
        column: ColumnDefinition,
        constraints: Vec<ConstraintDefinition>,
        if_not_exists: bool,
    },
    DropColumn {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    AlterColumn {
        name: String,
        action: ColumnAction,
    },
    RenameColumn {
        from: String,
        to: String,
    },
    AddConstraint(ConstraintDefinition),
    /// `ADD [CONSTRAINT name] {PRIMARY KEY | UNIQUE} USING INDEX index`
    AddConstraintUsingIndex {
        name: Option<String>,
        index: String,
        primary: bool,
        deferral: Deferral,
    },
    DropConstraint {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    ValidateConstraint {
        name: String,
    },
    /// `ALTER CONSTRAINT`, of a foreign key.
    AlterConstraint {
        name: String,
        deferral: Deferral,
    },
    /// `ALTER CONSTRAINT name [NOT] ENFORCED`, of a check or a foreign key. Enforcing one validates it.
    EnforceConstraint {
        name: String,
        enforced: bool,
    },
    RenameConstraint {
        from: String,
        to: String,
    },
    /// As in PostgreSQL, this and `SetSchema` take a sequence too, and this one an index.
    Rename(String),
    SetSchema(String),
    /// Ends the feed from a source. The table keeps its rows.
    DropConnector,
    Repartition(PartitionRule),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnAction {
    SetType {
        data_type: TypeName,
        collation: Option<String>,
        using: Option<Expr>,
    },
    SetDefault(Expr),
    DropDefault,
    SetNotNull,
    /// `ADD CONSTRAINT name NOT NULL column`
    SetNamedNotNull(String),
    DropNotNull,
    AddIdentity(Box<IdentityDefinition>),
    /// `SET GENERATED`, `SET` of a sequence option, and `RESTART`.
    SetIdentity {
        kind: Option<Identity>,
        options: Box<SequenceOptions>,
    },
    DropIdentity {
        if_exists: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateIndex {
    pub table: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
    /// Its id is ignored, and an empty name is generated.
    pub index: Index,
}

/// `ALTER INDEX name RENAME TO to`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RenameIndex {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    pub to: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Truncate {
    pub names: Vec<QualifiedName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart_identity: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cascade: bool,
}

/// `INSERT ... VALUES`, for seed rows: all of them go in, or none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Insert {
    pub table: QualifiedName,
    /// Empty means the table's leading columns.
    #[serde(default, skip_serializing_if = "is_default")]
    pub columns: Vec<String>,
    /// `None` is `DEFAULT`. `DEFAULT VALUES` is one empty row.
    pub rows: Vec<Vec<Option<Expr>>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub overriding: Overriding,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_conflict: InsertConflict,
}

/// `UPDATE`, with expressions of the row alone. Each sees the row as it was before the statement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub table: QualifiedName,
    /// Each column with its new value. `None` is `DEFAULT`.
    pub assignments: Vec<(String, Option<Expr>)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub filter: Option<Expr>,
}

/// What becomes of a value given for an identity column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Overriding {
    /// It is used, unless the column is `GENERATED ALWAYS`, which refuses it.
    #[default]
    Nothing,
    /// It is used.
    SystemValue,
    /// It is ignored.
    UserValue,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InsertConflict {
    #[default]
    Fail,
    /// `ON CONFLICT [(columns)] DO NOTHING`
    DoNothing { columns: Vec<String> },
}
