//! Sets each step of a change against the schema that it starts from, and works out where its columns get their values.

use metasrv_catalog::region::{ColumnSource, OnConflict, RegionChange, RegionColumn, RegionSchema, RegionStep};
use metasrv_types::{
    BoundExpr, CastType, ColumnId, DataType, EnumRef, EvalContext, Expr, PureContext, QualifiedName, Value, ValueError,
};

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

    pub fn old_position(self) -> Option<usize> {
        match self {
            Self::Kept(old) | Self::Relabelled(old) | Self::Retyped(old, _) => Some(old),
            Self::Added(_) | Self::Serial(_) => None,
        }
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

/// A change of one step, set against the schema that it starts from.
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
        let kept = || (0..from.columns.len()).map(Origin::Kept).collect();
        Ok(Self { from, to, change, origins: steps(from, change)?.pop().map_or_else(kept, |step| step.origins) })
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
    } else if widens(&old.data_type, &column.data_type) {
        Origin::Kept(position)
    } else if old.data_type.enum_ref().zip(column.data_type.enum_ref()).is_some_and(|(a, b)| relabels(a, b)) {
        Origin::Relabelled(position)
    } else {
        Origin::Retyped(position, source)
    }
}

pub(crate) fn is_old_value(expr: &Expr, old: &RegionColumn, new_type: &DataType) -> bool {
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
    steps: Vec<Source>,
}

enum Source {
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
        let mut steps = Vec::new();
        for (column, origin) in migration.columns() {
            let bind = |expr: &Expr| expr.bind(&scope, &column.data_type).map(Source::Evaluate);
            let step = match origin {
                Origin::Kept(position) => Ok(Source::Copy(position)),
                Origin::Relabelled(position) => Ok(Source::Relabel(position)),
                Origin::Added(None) => Ok(Source::Constant(Value::Null)),
                Origin::Added(Some(expr)) if origin.is_constant() => {
                    expr.evaluate_as(&column.data_type, &mut PureContext).map(Source::Constant)
                }
                Origin::Added(Some(expr)) | Origin::Retyped(_, Some(expr)) => bind(expr),
                Origin::Retyped(position, None) => bind(&Expr::column(&old[position].name)),
                Origin::Serial(fill) => Ok(match first_values.iter().zip(migration.change.serial_fills()).nth(fill) {
                    Some((&first, fill)) => Source::Number { first, increment: fill.increment },
                    None => Source::Number { first: 1, increment: 1 },
                }),
            };
            steps.push(step.map_err(|error| Fault::misfit(Some(&column.name), error))?);
        }
        Ok(Self { migration, steps })
    }

    /// The value at `position` of the new row, for the old row that comes `ordinal`th, from 0.
    pub fn value(&self, position: usize, old: &[Value], ordinal: i64) -> Result<Value> {
        let column = &self.migration.to.columns[position];
        let value = match &self.steps[position] {
            Source::Copy(from) => Ok(old[*from].clone()),
            Source::Relabel(from) => relabel(&old[*from], &column.data_type),
            Source::Constant(value) => Ok(value.clone()),
            Source::Evaluate(expr) => expr.evaluate(old, &mut RandomContext),
            Source::Number { first, increment } => {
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
pub(crate) fn relabel(value: &Value, to: &DataType) -> Result<Value, ValueError> {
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
pub(crate) struct RandomContext;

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
