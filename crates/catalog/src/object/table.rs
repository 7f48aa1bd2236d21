//! Tables and their columns.

use arcstr::ArcStr;
use metasrv_types::{ColumnId, DataType, Expr, NodeId, PartitionRule, QualifiedName, RegionId, RowColumn, TableId};
use serde::{Deserialize, Serialize};

use super::{Constraint, Dropped, ForeignKey, Index, Key, exact, is_default};
use crate::region::WalOptions;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: TableId,
    pub name: QualifiedName,
    /// Starts at 1 and rises with every edit.
    pub version: u64,
    /// The version of [`Self::region_schema`]. It starts at 1 and rises only when the regions change.
    pub region_version: u64,
    #[serde(deserialize_with = "exact")]
    pub columns: Vec<Column>,
    /// In order of creation.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "exact")]
    pub constraints: Vec<Constraint>,
    /// In order of creation, and without those that keys and the time index imply.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "exact")]
    pub indexes: Vec<Index>,
    /// The `TIME INDEX` column. It is `NOT NULL`, and every region indexes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_index: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partition: PartitionRule,
    /// One for each partition, in order.
    #[serde(deserialize_with = "exact")]
    pub routes: Vec<Route>,
    /// Present for a logical table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub physical: Option<Box<PhysicalTable>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wal: WalOptions,
    #[serde(default, skip_serializing_if = "is_default")]
    pub comment: Option<String>,
    /// The highest id that a column has had.
    pub last_column_id: u32,
    /// The highest id that a constraint or an index has had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_constraint_id: u32,
    /// Its latest earlier names, each with the time at which it gave that up. History lists changes by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub former_names: Vec<(QualifiedName, i64)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dropped: Option<Box<Dropped>>,
}

/// The table in whose regions a logical table lives. The two have one partition rule, and their routes the same nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhysicalTable {
    pub name: QualifiedName,
    /// The region that hosts each route of the logical table.
    pub regions: Vec<RegionId>,
}

/// Where a region lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route {
    pub region: RegionId,
    pub node: NodeId,
}

/// Columns are most of a catalog's memory, so what few of them have takes one word.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    #[serde(rename = "type")]
    pub data_type: DataType,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_null: bool,
    /// From `CONSTRAINT name NOT NULL`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_null_name: Option<ArcStr>,
    /// For a serial or an identity column, `nextval` of its sequence.
    #[serde(default, skip_serializing_if = "is_default")]
    pub default: Option<Box<Expr>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub identity: Option<Identity>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: Option<ArcStr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub comment: Option<ArcStr>,
}

/// `GENERATED ... AS IDENTITY`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Identity {
    Always,
    ByDefault,
}

impl Column {
    /// A nullable column with no default.
    pub fn new(id: ColumnId, name: impl Into<String>, data_type: DataType) -> Self {
        let (not_null, not_null_name, default, identity, collation, comment) = Default::default();
        Self { id, name: name.into(), data_type, not_null, not_null_name, default, identity, collation, comment }
    }

    /// The sequence behind an identity column.
    pub fn identity_sequence(&self) -> Option<&QualifiedName> {
        match self.default.as_deref() {
            Some(Expr::NextVal(sequence)) if self.identity.is_some() => Some(sequence),
            _ => None,
        }
    }
}

impl Table {
    /// The columns as row fitting takes them.
    pub fn row_columns(&self) -> Vec<RowColumn<'_>> {
        let columns = self.columns.iter().map(|column| RowColumn {
            name: &column.name,
            data_type: &column.data_type,
            nullable: !column.not_null,
            default: column.default.as_deref(),
            generated_always: column.identity == Some(Identity::Always),
        });
        columns.collect()
    }

    /// A table at its first version, with no columns and no routes yet.
    pub fn new(id: TableId, name: QualifiedName) -> Self {
        Self {
            id,
            name,
            version: 1,
            region_version: 1,
            columns: Vec::new(),
            constraints: Vec::new(),
            indexes: Vec::new(),
            time_index: None,
            partition: PartitionRule::Single,
            routes: Vec::new(),
            physical: None,
            wal: WalOptions::default(),
            comment: None,
            last_column_id: 0,
            last_constraint_id: 0,
            former_names: Vec::new(),
            dropped: None,
        }
    }

    /// The physical region of each route. Empty unless the table is logical.
    pub fn hosts(&self) -> &[RegionId] {
        self.physical.as_ref().map_or(&[], |physical| &physical.regions)
    }

    /// The physical region that a region of this table lives in, if the table is logical.
    pub fn host_of(&self, region: RegionId) -> Option<RegionId> {
        self.routes.iter().zip(self.hosts()).find(|(route, _)| route.region == region).map(|(_, host)| *host)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn column_by_id(&self, id: ColumnId) -> Option<&Column> {
        self.columns.iter().find(|column| column.id == id)
    }

    /// The columns as expressions and partition rules take them.
    pub fn column_types(&self) -> Vec<(&str, &DataType)> {
        self.columns.iter().map(|column| (column.name.as_str(), &column.data_type)).collect()
    }

    pub fn constraint(&self, name: &str) -> Option<&Constraint> {
        self.constraints.iter().find(|constraint| constraint.name == name)
    }

    pub fn index(&self, name: &str) -> Option<&Index> {
        self.indexes.iter().find(|index| index.name == name)
    }

    pub fn primary_key(&self) -> Option<&Key> {
        self.constraints.iter().find(|constraint| constraint.is_primary_key())?.key()
    }

    /// The primary and unique keys.
    pub fn keys(&self) -> impl Iterator<Item = (&Constraint, &Key)> {
        self.constraints.iter().filter_map(|constraint| Some((constraint, constraint.key()?)))
    }

    pub fn foreign_keys(&self) -> impl Iterator<Item = (&Constraint, &ForeignKey)> {
        self.constraints.iter().filter_map(|constraint| Some((constraint, constraint.foreign_key()?)))
    }

    /// The names that the table's keys and indexes take in its schema.
    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        let keys = self.keys().map(|(constraint, _)| constraint.name.as_str());
        keys.chain(self.indexes.iter().map(|index| index.name.as_str()))
    }
}
