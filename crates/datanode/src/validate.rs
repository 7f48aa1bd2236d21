//! Checks that a call is well formed, so that engines can rely on every id in it.

use std::collections::HashSet;

use metasrv_catalog::region::{
    MoveStep, RegionAction, RegionCall, RegionChange, RegionIndexTarget, RegionSchema, RegionStep,
};
use metasrv_types::{ColumnId, Expr};

use crate::limits::MAX_COLUMNS;

type Result = std::result::Result<(), String>;

pub(crate) fn call(call: &RegionCall) -> Result {
    match &call.action {
        RegionAction::Create(target) | RegionAction::Mend(target) | RegionAction::Move(MoveStep::Receive(target)) => {
            let hosted =
                call.regions.iter().all(|it| it.host.is_some() == target.logical && it.host != Some(it.region));
            require(hosted, "each region of a logical table, and of no other, needs another as its physical region")?;
            schema(target)
        }
        RegionAction::Prepare(planned) | RegionAction::Apply(planned) => {
            let (fills, may_wait) = (planned.serial_fills().count(), matches!(call.action, RegionAction::Prepare(_)));
            let mut counts = call.regions.iter().map(|target| target.first_values.len());
            let complete = counts.all(|count| count == fills || (may_wait && count == 0));
            require(complete, "each region needs a first value for each serial fill")?;
            change(planned)
        }
        RegionAction::Drop | RegionAction::Undo | RegionAction::Move(_) => Ok(()),
    }
}

/// A step before the first `Alter` refers to the region's own schema, so `change::steps` checks its ids.
fn change(change: &RegionChange) -> Result {
    let target = &change.target;
    schema(target)?;
    let valid = |expr: &Expr| expr.validate().map_err(|error| error.to_string());
    for step in &change.steps {
        match step {
            RegionStep::Alter { schema: next, sources, serial_fills } => {
                schema(next)?;
                let is_same = (next.table, next.logical) == (target.table, target.logical);
                require(is_same, "a step has the schema of another table")?;
                sources.iter().try_for_each(|source| columns(next, &[source.column]).and(valid(&source.expr)))?;
                for fill in serial_fills {
                    let is_integer = next.column(fill.column).is_some_and(|column| column.data_type.is_integer());
                    require(
                        is_integer && fill.increment != 0,
                        "a serial fill needs an integer column and an increment",
                    )?;
                    require(fill.cycle.is_none_or(|(min, max)| min <= max), "a cycle's min is above its max")?;
                }
            }
            RegionStep::Update { assignments, filter } => {
                assignments.iter().map(|source| &source.expr).chain(filter).try_for_each(valid)?;
            }
            RegionStep::Insert { .. } | RegionStep::Truncate => {}
        }
    }
    Ok(())
}

fn schema(schema: &RegionSchema) -> Result {
    if schema.columns.len() > MAX_COLUMNS {
        return Err(format!("a table can have at most {MAX_COLUMNS} columns"));
    }
    let (mut ids, mut names) = (HashSet::new(), HashSet::new());
    for column in &schema.columns {
        name(&column.name)?;
        column.collation.iter().try_for_each(|collation| name(collation))?;
        if !ids.insert(column.id) || !names.insert(&column.name) {
            return Err(format!("column \"{}\" repeats the id or name of another", column.name));
        }
    }
    for key in schema.keys() {
        name(&key.name)?;
        require(!key.columns.is_empty(), "a key has no columns")?;
        columns(schema, &key.columns)?;
        columns(schema, &key.include)?;
    }
    let mut primary = schema.primary_key.iter().flat_map(|key| &key.columns).filter_map(|id| schema.column(*id));
    require(primary.all(|column| column.not_null), "a column of the primary key lacks NOT NULL")?;
    for check in &schema.checks {
        name(&check.name)?;
        expression(schema, &check.expr)?;
    }
    indexes(schema)
}

fn indexes(schema: &RegionSchema) -> Result {
    for index in &schema.indexes {
        name(&index.name)?;
        require(!index.keys.is_empty(), "an index has no keys")?;
        columns(schema, &index.include)?;
        index.method.iter().try_for_each(|method| name(method))?;
        index.predicate.iter().try_for_each(|predicate| expression(schema, predicate))?;
        for key in &index.keys {
            key.operator_class.iter().chain(&key.collation).try_for_each(|text| name(text))?;
            match &key.target {
                RegionIndexTarget::Column(id) => columns(schema, &[*id])?,
                RegionIndexTarget::Expr(expr) => expression(schema, expr)?,
            }
        }
    }
    Ok(())
}

fn expression(schema: &RegionSchema, expr: &Expr) -> Result {
    expr.validate().map_err(|error| error.to_string())?;
    match expr.columns().into_iter().find(|name| schema.columns.iter().all(|column| column.name != *name)) {
        Some(name) => Err(format!("there is no column \"{name}\"")),
        None => Ok(()),
    }
}

fn columns(schema: &RegionSchema, ids: &[ColumnId]) -> Result {
    match ids.iter().find(|id| schema.column(**id).is_none()) {
        Some(id) => Err(format!("there is no column with id {id}")),
        None => Ok(()),
    }
}

fn name(name: &str) -> Result {
    require(!name.is_empty() && !name.contains('\0'), "a name is empty or holds a NUL character")
}

fn require(condition: bool, problem: &str) -> Result {
    if condition { Ok(()) } else { Err(problem.to_owned()) }
}
