//! Adding, dropping and changing constraints.

use metasrv_catalog::{
    ColumnAction, Constraint, ConstraintDefinition, ConstraintKind, Deferral, Index, IndexKey, IndexMethod, Key,
    MAX_TABLE_CONSTRAINTS, Table,
};
use metasrv_types::{Expr, TableId, quote_identifier};

use super::comment::comment_text;
use super::draft::constraint_of;
use super::error::{Result, refusal, refuse};
use super::expression::recordable;
use super::index::{check_index, check_partitioned_key};
use super::like::Model;
use super::naming::{Generated, check_name, index_column_names};
use super::{PlanError, Planner};

impl Planner<'_> {
    /// The constraints of a new table, in the order that gives them PostgreSQL's names.
    pub(super) fn add_initial_constraints(
        &mut self,
        table: TableId,
        all: &[ConstraintDefinition],
        models: &[Model<'_>],
    ) -> Result {
        check_count(self.draft.table(table), all.len())?;
        let (keys, others) = split_keys(all);
        let (checks, foreign_keys): (Vec<_>, _) =
            others.into_iter().partition(|definition| matches!(definition.kind, ConstraintKind::Check(_)));
        checks.iter().chain(&keys).try_for_each(|definition| self.add_constraint(table, definition))?;
        models.iter().try_for_each(|model| self.without_settings(|it| it.copy_constraints(table, model)))?;
        foreign_keys.iter().try_for_each(|definition| self.add_constraint(table, definition))?;
        // A new table has no rows, so NOT VALID leaves nothing unchecked.
        self.draft.table_mut(table).constraints.iter_mut().for_each(|constraint| constraint.not_valid = false);
        Ok(())
    }

    pub(super) fn add_constraint(&mut self, table: TableId, definition: &ConstraintDefinition) -> Result {
        check_count(self.draft.table(table), 1)?;
        let table_name = self.draft.table(table).name.clone();
        let about = |error: PlanError| match &definition.name {
            Some(name) => error.about(constraint_of(&table_name, name)),
            None => error.about(format_args!("{} of table {table_name}", describe(&definition.kind))),
        };
        if let Some(name) = &definition.name {
            self.claim_constraint_name(table, name, as_key(&definition.kind).is_some())?;
        }
        let kind = self.resolve_constraint(table, definition).map_err(about)?;
        let name = match &definition.name {
            Some(name) => name.clone(),
            None => {
                let (columns, generated) = name_parts(&kind);
                self.generate_name(&table_name, &columns, generated)
            }
        };
        let id = self.next_constraint_id(table);
        let (not_valid, not_enforced) = (definition.not_valid && !definition.not_enforced, definition.not_enforced);
        self.push_constraint(table, Constraint { not_valid, not_enforced, ..Constraint::new(id, name, kind) });
        Ok(())
    }

    /// `ADD CONSTRAINT ... USING INDEX`. The key keeps the index's id, and so the foreign keys that rest on it.
    pub(super) fn adopt_index(
        &mut self,
        table: TableId,
        name: Option<&str>,
        index: &str,
        primary: bool,
        deferral: Deferral,
    ) -> Result {
        let qualified = self.draft.table(table).name.sibling(index);
        let holder = self.draft.find_index(&qualified)?;
        let Some(index) = holder.index(index).filter(|_| holder.id == table).cloned() else {
            refuse!(Invalid, "index {qualified} belongs to a constraint, or to another table");
        };
        let Some(columns) = key_columns(&index) else {
            refuse!(
                Invalid,
                "index {qualified} cannot become a key: that takes a unique B-tree on plain columns in their default \
                 order, with no WHERE"
            );
        };
        self.draft.table_mut(table).indexes.retain(|other| other.id != index.id);
        let name = name.unwrap_or(&index.name).to_owned();
        self.claim_constraint_name(table, &name, true)?;
        let Index { id, include, nulls_not_distinct, storage, comment: index_comment, .. } = index;
        let nulls_not_distinct = nulls_not_distinct && !primary;
        let key = Key { columns, include, nulls_not_distinct, deferral, storage, index_comment };
        let current = self.draft.table(table);
        check_key(current, &key, primary).map_err(|error| error.about(constraint_of(&current.name, &name)))?;
        let kind = if primary { ConstraintKind::PrimaryKey(key) } else { ConstraintKind::Unique(key) };
        self.push_constraint(table, Constraint::new(id, name, kind));
        Ok(())
    }

    pub(super) fn drop_constraint(&mut self, table: TableId, name: &str, if_exists: bool, cascade: bool) -> Result {
        let current = self.draft.table(table);
        let Some(constraint) = current.constraint(name) else {
            return match not_null_column(current, name) {
                Some(column) => self.alter_column(table, &column, &ColumnAction::DropNotNull),
                None => self.skip_if(if_exists, no_constraint(current, name)),
            };
        };
        let (was_key, table_name) = (constraint.key().is_some(), current.name.clone());
        self.draft.table_mut(table).constraints.retain(|constraint| constraint.name != name);
        let dependents = if was_key { self.remove_broken_foreign_keys(table, &table_name) } else { Vec::new() };
        self.settle_drop(constraint_of(&table_name, name), &dependents, cascade)
    }

    pub(super) fn validate_constraint(&mut self, table: TableId, name: &str) -> Result {
        if not_null_column(self.draft.table(table), name).is_some() {
            return Ok(());
        }
        let subject = constraint_of(&self.draft.table(table).name, name);
        let constraint = self.constraint_mut(table, name)?;
        if constraint.key().is_some() {
            refuse!(Invalid, "{subject} is neither a foreign key nor a check, so it is always valid");
        }
        if constraint.not_enforced {
            refuse!(Invalid, "{subject} is NOT ENFORCED. Use: ALTER CONSTRAINT {} ENFORCED", quote_identifier(name));
        }
        (constraint.not_valid, constraint.held_as_valid) = (false, None);
        Ok(())
    }

    pub(super) fn enforce_constraint(&mut self, table: TableId, name: &str, enforced: bool) -> Result {
        let subject = constraint_of(&self.draft.table(table).name, name);
        let constraint = self.constraint_mut(table, name)?;
        if constraint.key().is_some() {
            refuse!(Invalid, "{subject} is neither a foreign key nor a check, so it is always enforced");
        }
        if constraint.not_enforced == enforced {
            (constraint.not_enforced, constraint.not_valid, constraint.held_as_valid) = (!enforced, false, None);
        }
        Ok(())
    }

    pub(super) fn set_deferral(&mut self, table: TableId, name: &str, deferral: Deferral) -> Result {
        let subject = constraint_of(&self.draft.table(table).name, name);
        let ConstraintKind::ForeignKey(foreign_key) = &mut self.constraint_mut(table, name)?.kind else {
            refuse!(Invalid, "{subject} is not a foreign key. Drop it and add it again");
        };
        foreign_key.deferral = deferral;
        Ok(())
    }

    pub(super) fn constraint_mut(&mut self, table: TableId, name: &str) -> Result<&mut Constraint> {
        let current = self.draft.table(table);
        let position = current.constraints.iter().position(|constraint| constraint.name == name);
        let position = position.ok_or_else(|| no_constraint(current, name))?;
        Ok(&mut self.draft.table_mut(table).constraints[position])
    }

    /// A constraint's name is unique in its table. A key's is its index's too, and so unique in the schema.
    pub(super) fn claim_constraint_name(&self, table: TableId, name: &str, is_key: bool) -> Result {
        let table = self.draft.table(table);
        check_name("constraint", name).map_err(|error| error.about(format_args!("table {}", table.name)))?;
        if table.constraint(name).is_some() || not_null_column(table, name).is_some() {
            refuse!(AlreadyExists, "{} already exists", constraint_of(&table.name, name));
        }
        if is_key { self.claim_relation_name("index", &table.name.sibling(name)) } else { Ok(()) }
    }

    pub(super) fn next_constraint_id(&mut self, table: TableId) -> u32 {
        let table = self.draft.table_mut(table);
        table.last_constraint_id += 1;
        table.last_constraint_id
    }

    fn resolve_constraint(&self, table: TableId, definition: &ConstraintDefinition) -> Result<ConstraintKind> {
        let current = self.draft.table(table);
        match &definition.kind {
            ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) => {
                if definition.not_valid || definition.not_enforced {
                    refuse!(Invalid, "a key cannot be NOT VALID or NOT ENFORCED");
                }
                comment_text(key.index_comment.as_deref())?;
                check_key(current, key, matches!(definition.kind, ConstraintKind::PrimaryKey(_)))?;
                Ok(definition.kind.clone())
            }
            ConstraintKind::Check(expr) => {
                let expr = self.resolve_region_expr(current, expr)?;
                check_condition(current, &expr)?;
                Ok(ConstraintKind::Check(expr))
            }
            ConstraintKind::ForeignKey(foreign_key) => {
                Ok(ConstraintKind::ForeignKey(Box::new(self.resolve_foreign_key(current, foreign_key)?)))
            }
        }
    }

    fn push_constraint(&mut self, table: TableId, constraint: Constraint) {
        if constraint.key().is_some_and(|key| key.deferral != Deferral::NotDeferrable) {
            let subject = constraint_of(&self.draft.table(table).name, &constraint.name);
            self.warn(format!("{subject} is recorded as DEFERRABLE, but regions enforce it at once"));
        }
        let table = self.draft.table_mut(table);
        if let ConstraintKind::PrimaryKey(key) = &constraint.kind {
            let columns = table.columns.iter_mut().filter(|column| key.columns.contains(&column.name));
            columns.for_each(|column| column.not_null = true);
        }
        table.constraints.push(constraint);
    }
}

/// The keys, primary first and with duplicates merged as in PostgreSQL; and the other constraints.
pub(super) fn split_keys(all: &[ConstraintDefinition]) -> (Vec<ConstraintDefinition>, Vec<ConstraintDefinition>) {
    let is_primary = |definition: &&ConstraintDefinition| matches!(definition.kind, ConstraintKind::PrimaryKey(_));
    let mut keys: Vec<_> = all.iter().filter(is_primary).cloned().collect();
    for definition in all {
        let ConstraintKind::Unique(key) = &definition.kind else { continue };
        let is_same = |other: &Key| {
            (&other.columns, &other.include, other.nulls_not_distinct, other.deferral)
                == (&key.columns, &key.include, key.nulls_not_distinct, key.deferral)
        };
        match keys.iter_mut().find(|earlier| {
            !definition.not_valid && !definition.not_enforced && as_key(&earlier.kind).is_some_and(is_same)
        }) {
            Some(earlier) => earlier.name = earlier.name.take().or_else(|| definition.name.clone()),
            None => keys.push(definition.clone()),
        }
    }
    (keys, all.iter().filter(|definition| as_key(&definition.kind).is_none()).cloned().collect())
}

/// The column whose `NOT NULL` constraint has this name.
pub(super) fn not_null_column(table: &Table, name: &str) -> Option<String> {
    let named = table.columns.iter().find(|column| column.not_null && column.not_null_name.as_deref() == Some(name));
    named.map(|column| column.name.clone())
}

pub(super) fn check_count(table: &Table, added: usize) -> Result {
    if table.constraints.len() + table.indexes.len() + added > MAX_TABLE_CONSTRAINTS {
        refuse!(TooLarge, "table {} would have more than {MAX_TABLE_CONSTRAINTS} constraints and indexes", table.name);
    }
    Ok(())
}

pub(super) fn check_condition(table: &Table, condition: &Expr) -> Result {
    recordable(condition.check_condition(&table.column_types()))
}

/// The index that a key implies.
pub(super) fn key_index(key: &Key) -> Index {
    let keys = key.columns.iter().map(IndexKey::column).collect();
    Index { unique: true, keys, include: key.include.clone(), storage: key.storage.clone(), ..Index::default() }
}

fn check_key(table: &Table, key: &Key, primary: bool) -> Result {
    if primary && table.primary_key().is_some() {
        refuse!(Invalid, "a table can have only one primary key");
    }
    if primary && key.nulls_not_distinct {
        refuse!(Invalid, "a primary key cannot be NULLS NOT DISTINCT");
    }
    let index = key_index(key);
    check_index(table, &index)?;
    if let Some(column) = first_repeat(&key.columns) {
        refuse!(Invalid, "column {} appears twice", quote_identifier(column));
    }
    check_partitioned_key(table, &index)
}

pub(super) fn first_repeat(names: &[String]) -> Option<&String> {
    let mut seen = std::collections::BTreeSet::new();
    names.iter().find(|name| !seen.insert(*name))
}

/// The columns of an index that a key could have made.
fn key_columns(index: &Index) -> Option<Vec<String>> {
    let columns = index.plain_columns().filter(|_| index.unique && index.method == IndexMethod::Btree)?;
    let is_plain = index.keys.iter().zip(&columns).all(|(key, column)| *key == IndexKey::column(*column));
    is_plain.then(|| columns.into_iter().map(str::to_owned).collect())
}

fn as_key(kind: &ConstraintKind) -> Option<&Key> {
    if let ConstraintKind::PrimaryKey(key) | ConstraintKind::Unique(key) = kind { Some(key) } else { None }
}

fn name_parts(kind: &ConstraintKind) -> (Vec<String>, Generated) {
    match kind {
        ConstraintKind::PrimaryKey(_) => (Vec::new(), Generated::PrimaryKey),
        ConstraintKind::Unique(key) => (index_column_names(&key_index(key)), Generated::Unique),
        ConstraintKind::Check(expr) => match expr.columns()[..] {
            [only] => (vec![only.to_owned()], Generated::Check),
            _ => (Vec::new(), Generated::Check),
        },
        ConstraintKind::ForeignKey(foreign_key) => (foreign_key.columns.clone(), Generated::ForeignKey),
    }
}

fn describe(kind: &ConstraintKind) -> &'static str {
    match kind {
        ConstraintKind::PrimaryKey(_) => "the primary key",
        ConstraintKind::Unique(_) => "a unique key",
        ConstraintKind::Check(_) => "a check",
        ConstraintKind::ForeignKey(_) => "a foreign key",
    }
}

fn no_constraint(table: &Table, name: &str) -> PlanError {
    let subject = constraint_of(&table.name, name);
    match not_null_column(table, name) {
        Some(_) => refusal!(Unsupported, "{subject} is a NOT NULL constraint, which can only be renamed or dropped"),
        None => refusal!(NotFound, "{subject} does not exist"),
    }
}
