//! `CREATE INDEX`, and the checks that every index passes, a key's too.

use metasrv_catalog::{CreateIndex, Index, IndexKey, IndexMethod, IndexTarget, MAX_KEY_COLUMNS, StorageOption, Table};
use metasrv_types::{DataType, Expr, Value, quote_identifier};

use super::comment::comment_text;
use super::constraint::{check_condition, check_count};
use super::draft::no_column;
use super::error::{Result, refuse};
use super::expression::{recordable, resolve_collation};
use super::naming::{Generated, check_name, index_column_names};
use super::operator_class::{check_operator_class, extension_for, is_built_in, is_default_class};
use super::stability::is_immutable;
use super::{PlanErrorKind, Planner};

impl Planner<'_> {
    pub(super) fn create_index(&mut self, task: &CreateIndex) -> Result {
        let table = self.draft.find_table(&task.table)?;
        let (id, name) = (table.id, task.table.sibling(&task.index.name));
        let taken = (!name.name.is_empty()).then(|| self.claim_relation_name("index", &name).err()).flatten();
        if let Some(invalid) = taken.as_ref().filter(|error| error.kind() != PlanErrorKind::AlreadyExists) {
            return Err(invalid.clone());
        }
        let mut index = self.resolve_index(table, &task.index).map_err(|error| match name.name.as_str() {
            "" => error.about(format_args!("an index of table {}", task.table)),
            _ => error.about(format_args!("index {name}")),
        })?;
        if let Some(taken) = taken {
            return self.skip_if(task.if_not_exists, taken);
        }
        check_count(table, 1)?;
        let extension = index
            .keys
            .iter()
            .find_map(|key| extension_for(index.method, key.operator_class.as_deref(), &key_type(table, key).ok()??));
        if index.name.is_empty() {
            index.name = self.generate_name(&task.table, &index_column_names(&index), Generated::Index);
        }
        for class in index.keys.iter().filter_map(|key| key.operator_class.as_deref()).filter(|c| !is_built_in(c)) {
            let (name, class) = (task.table.sibling(&index.name), quote_identifier(class));
            self.warn(format!("index {name}: operator class {class} is not built in, so every shard must provide it"));
        }
        if let Some(extension) = extension {
            let name = task.table.sibling(&index.name);
            self.warn(format!("index {name}: every PostgreSQL shard must have the extension {extension}"));
        }
        index.id = self.next_constraint_id(id);
        self.draft.table_mut(id).indexes.push(index);
        Ok(())
    }

    fn resolve_index(&self, table: &Table, definition: &Index) -> Result<Index> {
        definition.exprs().try_for_each(Expr::validate)?;
        let mut index = Index { comment: comment_text(definition.comment.as_deref())?, ..definition.clone() };
        for expr in index.exprs_mut() {
            *expr = self.resolve_region_expr(table, expr)?;
        }
        index.keys.iter_mut().for_each(unwrap_column);
        check_index(table, &index)?;
        check_partitioned_key(table, &index)?;
        omit_defaults(table, &mut index);
        index.validated = index.has_computed_key();
        Ok(index)
    }
}

/// PostgreSQL takes `(column)` for the column, and a `COLLATE` atop an expression for the key's.
fn unwrap_column(key: &mut IndexKey) {
    while let IndexTarget::Expression(outer) = &key.target {
        key.target = match &**outer {
            Expr::Column(name) => IndexTarget::Column(name.clone()),
            Expr::Collate { expr, collation } => {
                key.collation.get_or_insert_with(|| collation.clone());
                IndexTarget::Expression(expr.clone())
            }
            _ => return,
        };
    }
}

/// Clauses that restate a default are forgotten, as in PostgreSQL, so that they follow a later change of type.
fn omit_defaults(table: &Table, index: &mut Index) {
    for key in &mut index.keys {
        key.nulls_first.take_if(|first| *first == key.descending);
        if let Some(column) = key.column_name().and_then(|name| table.column(name)) {
            key.collation.take_if(|collation| collation == column.collation.as_deref().unwrap_or("default"));
            key.operator_class.take_if(|class| is_default_class(index.method, class, &column.data_type));
        }
    }
}

pub(super) fn check_index(table: &Table, index: &Index) -> Result {
    if index.keys.is_empty() || index.keys.len() + index.include.len() > MAX_KEY_COLUMNS {
        refuse!(Invalid, "it must have from 1 to {MAX_KEY_COLUMNS} columns");
    }
    check_method(index)?;
    if index.exprs().any(|expr| !is_immutable(expr, &table.column_types())) {
        refuse!(Invalid, "its expressions must be immutable, and not depend on the time, the time zone or chance");
    }
    for key in &index.keys {
        let data_type = key_type(table, key)?;
        resolve_collation(key.collation.as_deref(), data_type.as_ref())?;
        key.operator_class.iter().try_for_each(|class| check_name("operator class", class))?;
        if let Some(data_type) = &data_type {
            check_operator_class(index.method, key.operator_class.as_deref(), data_type)?;
        }
    }
    if let Some(missing) = index.include.iter().find(|column| table.column(column).is_none()) {
        return Err(no_column(&table.name, missing));
    }
    index.predicate.iter().try_for_each(|predicate| check_condition(table, predicate))?;
    check_storage(index)
}

/// Each region checks only its own rows, so rows with equal keys must fall in one region.
pub(super) fn check_partitioned_key(table: &Table, index: &Index) -> Result {
    let is_key = |column: &str| index.keys.iter().any(|key| key.column_name() == Some(column));
    if let Some(missing) = table.partition.columns().iter().find(|column| index.unique && !is_key(column)) {
        let missing = quote_identifier(missing);
        refuse!(Invalid, "a unique key of a partitioned table must contain the partition columns. Add {missing} to it");
    }
    Ok(())
}

/// `None` for an expression whose type metasrv cannot tell.
fn key_type(table: &Table, key: &IndexKey) -> Result<Option<DataType>> {
    match &key.target {
        IndexTarget::Column(name) => {
            Ok(Some(table.column(name).ok_or_else(|| no_column(&table.name, name))?.data_type.clone()))
        }
        IndexTarget::Expression(expr) => {
            let columns = table.column_types();
            recordable(expr.check(&columns, None))?;
            Ok(expr.data_type(&columns).ok())
        }
    }
}

fn check_method(index: &Index) -> Result {
    use IndexMethod::*;
    let is_ordered = index.keys.iter().any(|key| key.descending || key.nulls_first.is_some());
    let lacking = match index.method {
        Btree => return Ok(()),
        _ if index.unique => "unique indexes",
        _ if is_ordered => "DESC, NULLS FIRST and NULLS LAST",
        Hash | Spgist if index.keys.len() > 1 => "several columns",
        Hash | Gin | Brin if !index.include.is_empty() => "INCLUDE",
        _ => return Ok(()),
    };
    refuse!(Invalid, "access method {} does not support {lacking}", index.method.name())
}

fn check_storage(index: &Index) -> Result {
    use IndexMethod::*;
    for (position, StorageOption { name, value }) in index.storage.iter().enumerate() {
        check_name("storage option", name)?;
        let is_between = |low, high| value.trim().parse().is_ok_and(|number: i32| (low..=high).contains(&number));
        let is_boolean = || Value::parse(&DataType::Boolean, value).is_ok();
        let (is_valid, wanted) = match (index.method, name.as_str()) {
            (Btree | Hash | Gist | Spgist, "fillfactor") => (is_between(10, 100), "from 10 to 100"),
            (Btree, "deduplicate_items") | (Gin, "fastupdate") | (Brin, "autosummarize") => (is_boolean(), "on or off"),
            (Gist, "buffering") => (["on", "off", "auto"].contains(&value.to_lowercase().as_str()), "on, off or auto"),
            (Gin, "gin_pending_list_limit") => (is_between(64, i32::MAX), "64 or more"),
            (Brin, "pages_per_range") => (is_between(1, 131_072), "from 1 to 131072"),
            _ => refuse!(Invalid, "access method {} has no option {}", index.method.name(), quote_identifier(name)),
        };
        if !is_valid {
            refuse!(Invalid, "option {name} must be {wanted}");
        }
        if index.storage[..position].iter().any(|earlier| earlier.name == *name) {
            refuse!(Invalid, "option {name} is specified more than once");
        }
    }
    Ok(())
}
