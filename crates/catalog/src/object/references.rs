//! Every place where a table names a column, a sequence, an enum or another table.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_types::{CastType, EnumId, EnumRef, Expr, QualifiedName};

use super::{Column, Constraint, ConstraintKind, Index, IndexTarget, Table};

impl Table {
    /// The tables that its foreign keys refer to, and the sequences that its defaults draw on.
    pub fn referenced_names(&self) -> BTreeSet<QualifiedName> {
        let tables = self.foreign_keys().map(|(_, foreign_key)| &foreign_key.referenced_table);
        tables.chain(self.defaults().flat_map(bound_sequences)).cloned().collect()
    }

    pub fn enums(&self) -> BTreeSet<EnumId> {
        self.enum_refs().into_keys().collect()
    }

    /// Its own copy of each enum that it uses.
    pub fn enum_refs(&self) -> BTreeMap<EnumId, &EnumRef> {
        let of_columns = self.columns.iter().filter_map(|column| column.data_type.enum_ref());
        let checks = self.constraints.iter().filter_map(Constraint::check);
        let exprs = self.defaults().chain(checks).chain(self.indexes.iter().flat_map(Index::exprs));
        of_columns.chain(exprs.flat_map(enum_refs_in)).map(|found| (found.id, &**found)).collect()
    }

    pub fn column_mut(&mut self, name: &str) -> Option<&mut Column> {
        self.columns.iter_mut().find(|column| column.name == name)
    }

    /// Leaves the foreign keys that refer to the column, the table's own too, to the caller.
    pub fn rename_column(&mut self, old: &str, new: &str) {
        let columns = self.columns.iter_mut().map(|column| &mut column.name);
        let constraints = self.constraints.iter_mut().flat_map(Constraint::column_names_mut);
        let indexes = self.indexes.iter_mut().flat_map(Index::column_names_mut);
        for name in columns.chain(&mut self.time_index).chain(constraints).chain(indexes).filter(|name| *name == old) {
            new.clone_into(name);
        }
        row_exprs_mut(&mut self.constraints, &mut self.indexes).for_each(|expr| expr.rename_column(old, new));
        self.partition.rename_column(old, new);
    }

    /// Follows a table or a sequence to its new name.
    pub fn rename_reference(&mut self, old: &QualifiedName, new: &QualifiedName) {
        if let Some(physical) = self.physical.as_mut().filter(|physical| physical.name == *old) {
            physical.name = new.clone();
        }
        for default in self.columns.iter_mut().filter_map(|column| column.default.as_deref_mut()) {
            default.rename_sequence(old, new);
        }
        for constraint in &mut self.constraints {
            if let ConstraintKind::ForeignKey(foreign_key) = &mut constraint.kind
                && foreign_key.referenced_table == *old
            {
                foreign_key.referenced_table = new.clone();
            }
        }
    }

    /// Replaces every embedded copy of the enum.
    pub fn update_enum(&mut self, new: &Arc<EnumRef>) {
        for column in &mut self.columns {
            if let Some(embedded) = column.data_type.enum_ref_mut().filter(|embedded| embedded.id == new.id) {
                *embedded = new.clone();
            }
            column.default.iter_mut().for_each(|default| default.update_enum(new));
        }
        row_exprs_mut(&mut self.constraints, &mut self.indexes).for_each(|expr| expr.update_enum(new));
    }

    /// The expressions over the table's rows: those of its checks and indexes.
    pub fn row_exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        row_exprs_mut(&mut self.constraints, &mut self.indexes)
    }

    fn defaults(&self) -> impl Iterator<Item = &Expr> {
        self.columns.iter().filter_map(|column| column.default.as_deref())
    }
}

impl Constraint {
    pub fn check(&self) -> Option<&Expr> {
        if let ConstraintKind::Check(expr) = &self.kind { Some(expr) } else { None }
    }

    /// Of a foreign key, only the referring columns count.
    pub fn uses_column(&self, name: &str) -> bool {
        match &self.kind {
            ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) => {
                key.columns.iter().chain(&key.include).any(|column| column == name)
            }
            ConstraintKind::Check(expr) => expr.columns().contains(&name),
            ConstraintKind::ForeignKey(foreign_key) => foreign_key.columns.iter().any(|column| column == name),
        }
    }

    fn column_names_mut(&mut self) -> Vec<&mut String> {
        match &mut self.kind {
            ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) => {
                key.columns.iter_mut().chain(&mut key.include).collect()
            }
            ConstraintKind::Check(_) => Vec::new(),
            ConstraintKind::ForeignKey(key) => key.columns.iter_mut().chain(&mut key.on_delete_columns).collect(),
        }
    }
}

impl Index {
    /// The expression keys, and the predicate.
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let keys = self.keys.iter().filter_map(|key| match &key.target {
            IndexTarget::Expression(expr) => Some(&**expr),
            IndexTarget::Column(_) => None,
        });
        keys.chain(self.predicate.as_deref())
    }

    pub fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let keys = self.keys.iter_mut().filter_map(|key| match &mut key.target {
            IndexTarget::Expression(expr) => Some(&mut **expr),
            IndexTarget::Column(_) => None,
        });
        keys.chain(self.predicate.as_deref_mut())
    }

    pub fn uses_column(&self, name: &str) -> bool {
        self.keys.iter().any(|key| key.column_name() == Some(name))
            || self.include.iter().any(|column| column == name)
            || self.exprs().any(|expr| expr.columns().contains(&name))
    }

    fn column_names_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let keys = self.keys.iter_mut().filter_map(|key| match &mut key.target {
            IndexTarget::Column(name) => Some(name),
            IndexTarget::Expression(_) => None,
        });
        keys.chain(&mut self.include)
    }
}

/// The sequences that the expression depends on. As in PostgreSQL, one that it names as text is looked up at each use.
pub fn bound_sequences(expr: &Expr) -> Vec<&QualifiedName> {
    let mut sequences = Vec::new();
    expr.walk(&mut |node| {
        if let Expr::NextVal(sequence) = node {
            sequences.push(&**sequence);
        }
    });
    sequences
}

/// The enums that the expression casts to.
pub fn enums_in(expr: &Expr) -> impl Iterator<Item = EnumId> {
    enum_refs_in(expr).map(|found| found.id)
}

fn enum_refs_in(expr: &Expr) -> impl Iterator<Item = &Arc<EnumRef>> {
    expr.types().into_iter().filter_map(|target| match target {
        CastType::Resolved(data_type) => data_type.enum_ref(),
        CastType::Named(_) => None,
    })
}

fn row_exprs_mut<'a>(
    constraints: &'a mut [Constraint],
    indexes: &'a mut [Index],
) -> impl Iterator<Item = &'a mut Expr> {
    let checks = constraints.iter_mut().filter_map(|constraint| match &mut constraint.kind {
        ConstraintKind::Check(expr) => Some(expr),
        _ => None,
    });
    checks.chain(indexes.iter_mut().flat_map(Index::exprs_mut))
}
