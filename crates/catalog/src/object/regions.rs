//! A table as its regions see it.

use metasrv_types::ColumnId;

use super::{Column, ConstraintKind, Index, IndexMethod, IndexTarget, Key, Table};
use crate::region::{
    RegionCheck, RegionColumn, RegionIndex, RegionIndexKey, RegionIndexTarget, RegionKey, RegionSchema,
};

impl Column {
    pub fn in_region(&self) -> RegionColumn {
        let Self { id, name, data_type, not_null, collation, .. } = self;
        RegionColumn {
            id: *id,
            name: name.clone(),
            data_type: data_type.clone(),
            not_null: *not_null,
            collation: collation.as_deref().map(str::to_owned),
        }
    }
}

impl Table {
    pub fn region_schema(&self) -> RegionSchema {
        let columns = self.columns.iter().map(Column::in_region).collect();
        let mut schema = RegionSchema::new(self.id, self.region_version, columns);
        schema.wal = self.wal;
        schema.logical = self.physical.is_some();
        for constraint in &self.constraints {
            let name = constraint.name.clone();
            match &constraint.kind {
                ConstraintKind::PrimaryKey(key) => schema.primary_key = Some(self.region_key(name, key)),
                ConstraintKind::Unique(key) => schema.unique_keys.push(self.region_key(name, key)),
                ConstraintKind::Check(expr) if constraint.held_as_valid.is_some() || !constraint.not_enforced => {
                    let not_valid = constraint.held_as_valid.map_or(constraint.not_valid, |is_valid| !is_valid);
                    schema.checks.push(RegionCheck { name, expr: expr.clone(), not_valid });
                }
                ConstraintKind::Check(_) | ConstraintKind::ForeignKey(_) => {}
            }
        }
        let time_index = self.time_index.iter().map(|column| self.region_time_index(column));
        schema.indexes = time_index.chain(self.indexes.iter().map(|index| self.region_index(index))).collect();
        schema
    }

    pub fn column_ids(&self, names: &[String]) -> Vec<ColumnId> {
        names.iter().filter_map(|name| self.column(name)).map(|column| column.id).collect()
    }

    fn region_key(&self, name: String, key: &Key) -> RegionKey {
        let (columns, include) = (self.column_ids(&key.columns), self.column_ids(&key.include));
        RegionKey { name, columns, include, nulls_not_distinct: key.nulls_not_distinct }
    }

    fn region_index(&self, index: &Index) -> RegionIndex {
        let keys = index.keys.iter().filter_map(|key| {
            let target = match &key.target {
                IndexTarget::Column(name) => RegionIndexTarget::Column(self.column(name)?.id),
                IndexTarget::Expression(expr) => RegionIndexTarget::Expr(expr.clone()),
            };
            Some(RegionIndexKey {
                target,
                descending: key.descending,
                nulls_first: key.nulls_first,
                operator_class: key.operator_class.clone(),
                collation: key.collation.clone(),
            })
        });
        RegionIndex {
            name: index.name.clone(),
            unique: index.unique,
            method: (index.method != IndexMethod::Btree).then(|| index.method.name().to_owned()),
            keys: keys.collect(),
            include: self.column_ids(&index.include),
            nulls_not_distinct: index.nulls_not_distinct,
            predicate: index.predicate.as_deref().cloned(),
        }
    }

    fn region_time_index(&self, column: &str) -> RegionIndex {
        let mut name = "time index".to_owned();
        while self.index_names().any(|taken| taken == name) {
            name.push('_');
        }
        let key = self.column(column).map(|column| RegionIndexKey::new(RegionIndexTarget::Column(column.id)));
        RegionIndex { name, keys: key.into_iter().collect(), ..RegionIndex::default() }
    }
}
