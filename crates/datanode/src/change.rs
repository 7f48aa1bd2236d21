//! Sets each step of a change against the schema that it starts from, and works out where its columns get their values.

use metasrv_catalog::region::{ColumnSource, OnConflict, RegionChange, RegionColumn, RegionSchema, RegionStep};
use metasrv_types::{CastType, DataType, EnumRef, Expr, Value, ValueError};

use crate::fault::{Fault, Result};

/// Where a column gets its values in an `Alter`. A `usize` is a position in the row before the step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin<'a> {
    /// The old values fit as they are, though the type may be wider.
    Kept(usize),
    /// The labels of its enum were renamed.
    Relabelled(usize),
    /// The old values, or an expression over the old row, assigned to a new type.
    Retyped(usize, Option<&'a Expr>),
    /// A new column: null, or an expression over the old row.
    Added(Option<&'a Expr>),
    /// A new column, numbered by the fill at this position of [`RegionChange::serial_fills`].
    Serial(usize),
}

impl Origin<'_> {
    /// Whether every row gets the same value.
    pub fn is_constant(self) -> bool {
        matches!(self, Self::Added(expr) if expr.is_none_or(|expr| expr.columns().is_empty() && !expr.is_volatile()))
    }
}

/// A step, with the schemas before and after it.
pub(crate) struct Step<'a> {
    pub from: &'a RegionSchema,
    pub to: &'a RegionSchema,
    pub action: &'a RegionStep,
    /// One for each column of `to`. All are `Kept` unless the step is an `Alter`.
    pub origins: Vec<Origin<'a>>,
}

/// The steps of a change to a region that has the schema `from`. Every column id in them is valid.
pub(crate) fn steps<'a>(mut from: &'a RegionSchema, change: &'a RegionChange) -> Result<Vec<Step<'a>>> {
    let (mut steps, mut earlier_fills) = (Vec::with_capacity(change.steps.len()), 0);
    for action in &change.steps {
        let mut step = Step { from, to: from, action, origins: (0..from.columns.len()).map(Origin::Kept).collect() };
        let mut named = Vec::new();
        match action {
            RegionStep::Alter { schema, sources, serial_fills } => {
                let fill = |id| Some(earlier_fills + serial_fills.iter().position(|fill| fill.column == id)?);
                step.origins = schema.columns.iter().map(|it| origin(from, sources, fill(it.id), it)).collect();
                step.to = schema;
                earlier_fills += serial_fills.len();
            }
            RegionStep::Update { assignments, .. } => named.extend(assignments.iter().map(|it| it.column)),
            RegionStep::Insert { on_conflict: OnConflict::DoNothing(key), .. } => named.extend(key),
            RegionStep::Insert { .. } | RegionStep::Truncate => {}
        }
        if let Some(id) = named.into_iter().find(|id| from.column(*id).is_none()) {
            return Err(Fault::failed(format!("malformed change: there is no column with id {id}")));
        }
        from = step.to;
        steps.push(step);
    }
    if (RegionSchema { version: change.target.version, ..from.clone() }) != change.target {
        return Err(Fault::failed("malformed change: its steps do not lead to its target"));
    }
    Ok(steps)
}

impl Step<'_> {
    /// Fits a row of an `Insert` to the step's columns. Its values may have arrived as text.
    pub fn fit(&self, row: &[Value]) -> Result<Vec<Value>> {
        if row.len() != self.to.columns.len() {
            return Err(Fault::failed("malformed change: a row has the wrong number of values"));
        }
        let fit = |(column, value): (&RegionColumn, &Value)| match value {
            Value::Null if column.not_null => Err(Fault::null(&column.name)),
            Value::Text(text) => {
                Value::parse(&column.data_type, text).map_err(|error| Fault::misfit(Some(&column.name), error))
            }
            typed => Ok(typed.clone()),
        };
        self.to.columns.iter().zip(row).map(fit).collect()
    }
}

/// An expression that metasrv cannot evaluate fails, on both engines, at the first row that needs it.
pub(crate) fn needed_by_rows(error: &ValueError) -> ValueError {
    ValueError::invalid(format!("{error}, which the table's rows need. Use a simpler expression"))
}

fn origin<'a>(
    from: &RegionSchema,
    sources: &'a [ColumnSource],
    fill: Option<usize>,
    column: &RegionColumn,
) -> Origin<'a> {
    let source = sources.iter().find(|source| source.column == column.id).map(|source| &source.expr);
    let Some(position) = from.position(column.id) else {
        return fill.map_or(Origin::Added(source), Origin::Serial);
    };
    let old = &from.columns[position];
    if !source.is_none_or(|expr| is_old_value(expr, old, &column.data_type)) {
        Origin::Retyped(position, source)
    } else if old.data_type.widens_to(&column.data_type) {
        Origin::Kept(position)
    } else if old.data_type.enum_ref().zip(column.data_type.enum_ref()).is_some_and(|(a, b)| relabels(a, b)) {
        Origin::Relabelled(position)
    } else {
        Origin::Retyped(position, source)
    }
}

fn is_old_value(expr: &Expr, old: &RegionColumn, new_type: &DataType) -> bool {
    match expr {
        Expr::Column(name) => *name == old.name,
        Expr::Cast { expr, to } => {
            matches!(&**to, CastType::Resolved(to) if to == new_type) && is_old_value(expr, old, new_type)
        }
        _ => false,
    }
}

/// Whether `new` is `old` with labels renamed in place.
pub(crate) fn relabels(old: &EnumRef, new: &EnumRef) -> bool {
    old.id == new.id && old.labels.len() == new.labels.len() && old.labels != new.labels
}
