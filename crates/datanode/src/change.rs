//! Works out, for any engine, where each column of a change's target gets its values, and computes them.

use metasrv_catalog::region::{RegionChange, RegionColumn, RegionSchema, RegionStep};
use metasrv_types::{
    BoundExpr, CastType, ColumnId, DataType, EnumRef, EvalContext, Expr, PureContext, QualifiedName, Value, ValueError,
};

use crate::fault::{Fault, Result};

/// Where a column of the target gets its values. A `usize` is a position in the old row.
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
    /// A new column, numbered by this serial fill of the change.
    Serial(usize),
}

impl Origin<'_> {
    /// Whether every row gets the same value.
    pub fn is_constant(self) -> bool {
        matches!(self, Self::Added(expr) if expr.is_none_or(|expr| expr.columns().is_empty() && !expr.is_volatile()))
    }

    pub fn old_position(self) -> Option<usize> {
        match self {
            Self::Kept(old) | Self::Relabelled(old) | Self::Retyped(old, _) => Some(old),
            Self::Added(_) | Self::Serial(_) => None,
        }
    }
}

/// A change, set against the schema that it starts from.
pub(crate) struct Migration<'a> {
    pub from: &'a RegionSchema,
    pub to: &'a RegionSchema,
    pub change: &'a RegionChange,
    /// One for each column of `to`.
    pub origins: Vec<Origin<'a>>,
}

impl<'a> Migration<'a> {
    pub fn new(from: &'a RegionSchema, change: &'a RegionChange) -> Result<Self> {
        let to = &change.target;
        if !change.is_single_step() {
            return Err(Fault::failed("this engine runs only changes of one step"));
        }
        let origins = to.columns.iter().map(|column| origin(from, change, column)).collect();
        let migration = Self { from, to, change, origins };
        if migration.changes_rows() && (RegionSchema { version: to.version, ..from.clone() }) != *to {
            return Err(Fault::failed("one change cannot both alter the schema and truncate or insert"));
        }
        Ok(migration)
    }

    /// Whether this truncates or inserts, and so leaves the schema alone.
    pub fn changes_rows(&self) -> bool {
        self.change.truncates() || self.change.inserted_rows().next().is_some()
    }

    pub fn columns(&self) -> impl Iterator<Item = (&'a RegionColumn, Origin<'a>)> + '_ {
        self.to.columns.iter().zip(self.origins.iter().copied())
    }

    /// Whether values that differed in this column still do, and are as valid as they were.
    pub fn keeps(&self, column: ColumnId) -> bool {
        let origin = self.to.position(column).map(|position| self.origins[position]);
        matches!(origin, Some(Origin::Kept(_) | Origin::Relabelled(_)))
    }

    /// Whether some row of the old schema could give this column a value that it refuses.
    pub fn may_refuse(&self, column: &RegionColumn, origin: Origin) -> bool {
        match origin {
            Origin::Kept(old) | Origin::Relabelled(old) => column.not_null && !self.from.columns[old].not_null,
            Origin::Added(None) => column.not_null,
            Origin::Retyped(..) | Origin::Added(Some(_)) => true,
            Origin::Serial(_) => false,
        }
    }
}

fn origin<'a>(from: &RegionSchema, change: &'a RegionChange, column: &RegionColumn) -> Origin<'a> {
    let sources = if let [RegionStep::Alter { sources, .. }] = &change.steps[..] { &sources[..] } else { &[] };
    let source = sources.iter().find(|source| source.column == column.id).map(|source| &source.expr);
    let Some(position) = from.position(column.id) else {
        let fill = change.serial_fills().position(|fill| fill.column == column.id);
        return fill.map_or(Origin::Added(source), Origin::Serial);
    };
    let old = &from.columns[position];
    if !source.is_none_or(|expr| is_old_value(expr, old, &column.data_type)) {
        Origin::Retyped(position, source)
    } else if widens(&old.data_type, &column.data_type) {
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

/// Whether every value of `from` is a value of `to`, with the same text.
fn widens(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    fn within<T: PartialOrd>(old: &Option<T>, new: &Option<T>) -> bool {
        new.is_none() || (old.is_some() && old <= new)
    }
    match (from, to) {
        (SmallInt, Integer | BigInt) | (Integer, BigInt) | (Varchar(_), Text) | (Text, Varchar(None)) => true,
        (Varchar(old), Varchar(new)) | (VarBit(old), VarBit(new)) => within(old, new),
        (Time(old), Time(new))
        | (TimeTz(old), TimeTz(new))
        | (Timestamp(old), Timestamp(new))
        | (TimestampTz(old), TimestampTz(new)) => within(old, new),
        (Numeric(_), Numeric(None)) => true,
        (Numeric(Some(old)), Numeric(Some(new))) => old.0 <= new.0 && old.1 == new.1,
        (Array(old), Array(new)) => widens(old, new),
        (Enum(old), Enum(new)) => {
            old.id == new.id && !relabels(old, new) && old.labels.iter().all(|label| new.labels.contains(label))
        }
        _ => from == to,
    }
}

/// Computes a migration's new values with the catalog's evaluator.
pub(crate) struct Converter<'a> {
    migration: &'a Migration<'a>,
    steps: Vec<Step>,
    /// The positions of the old row that [`Self::value`] reads, kept columns aside.
    pub inputs: Vec<usize>,
}

enum Step {
    Copy(usize),
    Relabel(usize),
    Constant(Value),
    Evaluate(BoundExpr),
    Number { first: i64, increment: i64 },
}

impl<'a> Converter<'a> {
    /// Without `first_values`, serial fills count from one: all that a check needs is that they differ.
    pub fn new(migration: &'a Migration<'a>, first_values: &[i64]) -> Result<Self> {
        let old = &migration.from.columns;
        let scope: Vec<_> = old.iter().map(|column| (column.name.as_str(), &column.data_type)).collect();
        let (mut steps, mut inputs) = (Vec::new(), Vec::new());
        for (column, origin) in migration.columns() {
            let mut bind = |expr: &Expr| {
                inputs.extend(expr.columns().iter().filter_map(|name| scope.iter().position(|old| old.0 == *name)));
                expr.bind(&scope, &column.data_type).map(Step::Evaluate)
            };
            let step = match origin {
                Origin::Kept(position) => Ok(Step::Copy(position)),
                Origin::Relabelled(position) => {
                    inputs.push(position);
                    Ok(Step::Relabel(position))
                }
                Origin::Added(None) => Ok(Step::Constant(Value::Null)),
                Origin::Added(Some(expr)) if origin.is_constant() => {
                    expr.evaluate_as(&column.data_type, &mut PureContext).map(Step::Constant)
                }
                Origin::Added(Some(expr)) | Origin::Retyped(_, Some(expr)) => bind(expr),
                Origin::Retyped(position, None) => bind(&Expr::column(&old[position].name)),
                Origin::Serial(fill) => Ok(match first_values.iter().zip(migration.change.serial_fills()).nth(fill) {
                    Some((&first, fill)) => Step::Number { first, increment: fill.increment },
                    None => Step::Number { first: 1, increment: 1 },
                }),
            };
            steps.push(step.map_err(|error| Fault::misfit(Some(&column.name), error))?);
        }
        Ok(Self { migration, steps, inputs })
    }

    /// The value that every row gets at this position of the new row, if there is one.
    pub fn constant(&self, position: usize) -> Option<&Value> {
        if let Step::Constant(value) = &self.steps[position] { Some(value) } else { None }
    }

    /// The value at `position` of the new row, for the old row that comes `ordinal`th, from 0.
    pub fn value(&self, position: usize, old: &[Value], ordinal: i64) -> Result<Value> {
        let column = &self.migration.to.columns[position];
        let value = match &self.steps[position] {
            Step::Copy(from) => Ok(old[*from].clone()),
            Step::Relabel(from) => relabel(&old[*from], &column.data_type),
            Step::Constant(value) => Ok(value.clone()),
            Step::Evaluate(expr) => expr.evaluate(old, &mut RandomContext),
            Step::Number { first, increment } => {
                let number = i128::from(*first) + i128::from(*increment) * i128::from(ordinal);
                Value::parse(&column.data_type, &number.to_string())
            }
        };
        match value {
            Ok(value) if value.is_null() && column.not_null => Err(Fault::null(&column.name)),
            value => value.map_err(|error| Fault::misfit(Some(&column.name), error)),
        }
    }

    /// Refuses a whole old row that some column of the target would refuse.
    pub fn check(&self, old: &[Value]) -> Result<()> {
        for (position, (column, origin)) in self.migration.columns().enumerate() {
            if self.migration.may_refuse(column, origin) {
                self.value(position, old, 0)?;
            }
        }
        Ok(())
    }
}

/// Gives each enum value the label that now has its position.
fn relabel(value: &Value, to: &DataType) -> Result<Value, ValueError> {
    let label = |value: &Value| match value {
        Value::Enum(position, _) => to.enum_ref()?.labels.get(*position as usize),
        _ => None,
    };
    let Value::Array(array) = value else {
        return label(value).map_or(Ok(Value::Null), |label| Value::parse(to, label));
    };
    let quote = |label: &String| format!("\"{}\"", label.replace('\\', "\\\\").replace('"', "\\\""));
    let elements = array.elements().iter().map(|element| label(element).map_or("NULL".to_owned(), quote));
    Value::parse(to, &replace_elements(&array.to_string(), elements))
}

/// An array's canonical text with other elements in it, and the same bounds and nesting.
fn replace_elements(array: &str, mut elements: impl Iterator<Item = String>) -> String {
    let (bounds, body) = array.split_at(array.find('{').unwrap_or(0));
    let mut text = bounds.to_owned();
    let (mut in_element, mut quoted, mut escaped) = (false, false, false);
    for letter in body.chars() {
        if !quoted && matches!(letter, '{' | '}' | ',') {
            in_element = false;
            text.push(letter);
        } else if !std::mem::replace(&mut in_element, true) {
            text.extend(elements.next());
        }
        quoted ^= letter == '"' && !escaped;
        escaped = letter == '\\' && !escaped;
    }
    text
}

/// Gives `gen_random_uuid()` its randomness. The planner has already replaced `now()` and `nextval`.
struct RandomContext;

impl EvalContext for RandomContext {
    fn now(&mut self) -> Result<i64, ValueError> {
        PureContext.now()
    }

    fn nextval(&mut self, sequence: &QualifiedName) -> Result<i64, ValueError> {
        PureContext.nextval(sequence)
    }

    fn random_uuid(&mut self) -> Result<[u8; 16], ValueError> {
        Ok(uuid::Uuid::new_v4().into_bytes())
    }
}
