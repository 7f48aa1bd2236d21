//! The steps of a change as one function from an old row to a new one, computed with the catalog's evaluator.
//!
//! Each value that a row ever has gets a numbered slot. The old row fills the first slots, and a step that gives a
//! column a new value takes a new slot for it. So after `ADD b; UPDATE SET b = a; DROP a`, on a table of `id` and `a`:
//!
//! ```text
//! shape 0   id=0 a=1
//! shape 1   id=0 a=1 b=2     slot 2 is null
//! shape 2   id=0 a=1 b=3     slot 3 is computed from slot 1
//! shape 3   id=0     b=3
//! ```
//!
//! A column that has the same slot in two shapes has the same values in both. Each step applies the checks that
//! PostgreSQL would. Keys span rows, and are left to the engine.

use std::sync::Arc;

use metasrv_catalog::region::{ColumnSource, RegionChange, RegionColumn, RegionSchema, RegionStep, SerialFill};
use metasrv_types::{BoundExpr, DataType, Expr, PureContext, Value, ValueError};

use crate::change::{self, Origin, Step};
use crate::constraints::{self, Check, RegionContext};
use crate::fault::{Fault, Result};

pub(crate) type Slot = usize;

/// The table between two steps.
pub(crate) struct Shape<'a> {
    pub schema: &'a RegionSchema,
    /// One for each column.
    pub slots: Vec<Slot>,
    checks: Arc<[Check<'a>]>,
}

pub(crate) struct RowFunction<'a> {
    pub steps: Vec<Step<'a>>,
    /// Step `n` leads from shape `n` to shape `n + 1`.
    pub shapes: Vec<Shape<'a>>,
    /// What each step does to a row.
    operations: Vec<Vec<Operation<'a>>>,
    /// What each step then holds the row to.
    due: Vec<Due>,
    /// The type with which each slot was made.
    types: Vec<&'a DataType>,
}

#[derive(Default)]
struct Due {
    /// Positions among the checks of the step's second shape.
    checks: Vec<usize>,
    /// An update's filter. The rows that it passes over are not checked.
    filter: Option<Slot>,
}

/// Whether to apply checks such as `expires > now()`. A row that has passed one must not fail it after the commit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attempt {
    First,
    Repeat,
}

struct Operation<'a> {
    slot: Slot,
    /// `None` for an update's filter.
    column: Option<&'a RegionColumn>,
    source: Source<'a>,
}

enum Source<'a> {
    /// The slot has its value already, and its column has become NOT NULL.
    Unchanged,
    Constant(Value),
    Relabel(Input<'a>, &'a DataType),
    Evaluate(Formula<'a>),
    /// An assignment to the rows for which the slot `filter` is true.
    Filtered {
        filter: Slot,
        then: Formula<'a>,
        otherwise: Input<'a>,
    },
    Number {
        fill: &'a SerialFill,
        first: i64,
        data_type: &'a DataType,
    },
}

struct Formula<'a> {
    /// An error is for the first row that needs the value.
    expr: Result<BoundExpr, ValueError>,
    inputs: Vec<Input<'a>>,
}

struct Input<'a> {
    slot: Slot,
    /// An enum value holds its label's position, and an array its element type. Either is out of date once the column's
    /// type has been widened, so the value is read again as this type.
    widened: Option<&'a DataType>,
}

impl<'a> RowFunction<'a> {
    /// Fails where the change would fail on an empty table. Rows can be numbered only if `first_values` is complete.
    pub fn new(from: &'a RegionSchema, change: &'a RegionChange, first_values: &[i64]) -> Result<Self> {
        let types: Vec<_> = from.columns.iter().map(|column| &column.data_type).collect();
        let shapes = vec![Shape { schema: from, slots: (0..types.len()).collect(), checks: Check::all(from).into() }];
        let mut function = Self { steps: Vec::new(), shapes, operations: Vec::new(), due: Vec::new(), types };
        let firsts = first_values.iter().copied().chain(std::iter::repeat(0));
        let fills: Vec<_> = change.serial_fills().zip(firsts).collect();
        for (number, step) in change::steps(from, change)?.into_iter().enumerate() {
            function.operations.push(Vec::new());
            function.due.push(Due::default());
            let slots = match step.action {
                RegionStep::Alter { .. } => function.alter(&step, &fills),
                RegionStep::Update { assignments, filter } => function.update(assignments, filter.as_ref()),
                RegionStep::Insert { .. } | RegionStep::Truncate => Ok(function.last().slots.clone()),
            };
            let mut checks = function.last().checks.clone();
            if let RegionStep::Alter { .. } = step.action {
                checks = Check::all(step.to).into();
                function.due[number].checks = to_validate(&step, &checks);
            }
            let slots = slots.map_err(|fault| fault.at_step(number))?;
            function.shapes.push(Shape { schema: step.to, slots, checks });
            function.steps.push(step);
        }
        Ok(function)
    }

    pub fn last(&self) -> &Shape<'a> {
        &self.shapes[self.shapes.len() - 1]
    }

    /// Room for one row on its way through the steps.
    pub fn blank_slots(&self) -> Vec<Value> {
        vec![Value::Null; self.types.len()]
    }

    /// The value that all old rows have in this slot, if there is one.
    pub fn constant(&self, slot: Slot) -> Option<&Value> {
        self.operations.iter().flatten().find_map(|operation| match &operation.source {
            Source::Constant(value) if operation.slot == slot => Some(value),
            _ => None,
        })
    }

    /// Whether one of the first `steps` steps could refuse a row.
    pub fn may_refuse(&self, steps: usize) -> bool {
        self.due[..steps].iter().any(|due| !due.checks.is_empty())
            || self.operations[..steps].iter().flatten().any(|operation| match &operation.source {
                Source::Constant(value) => operation.refuses(value),
                Source::Unchanged => self.constant(operation.slot).is_none_or(Value::is_null),
                _ => true,
            })
    }

    /// The slots that the first `steps` steps read.
    pub fn inputs(&self, steps: usize) -> Vec<Slot> {
        let mut slots = Vec::new();
        for (due, shape) in self.due[..steps].iter().zip(&self.shapes[1..]) {
            let positions = due.checks.iter().flat_map(|check| &shape.checks[*check].positions);
            slots.extend(positions.map(|position| shape.slots[*position]));
        }
        slots.extend(self.operations[..steps].iter().flatten().flat_map(Operation::inputs));
        slots
    }

    /// Whether the values that a row has in these slots depend on the order in which a serial fill numbers the rows.
    /// The numbers by themselves are the same in any order.
    pub fn depends_on_order(&self, slots: &[Slot]) -> bool {
        let mut numbered = Vec::new();
        for operation in self.operations.iter().flatten() {
            let is_number = matches!(operation.source, Source::Number { .. });
            if is_number && slots == [operation.slot] {
                return false;
            }
            let filter = if let Source::Filtered { filter, .. } = operation.source { Some(filter) } else { None };
            if is_number || operation.inputs().into_iter().chain(filter).any(|input| numbered.contains(&input)) {
                numbered.push(operation.slot);
            }
        }
        slots.iter().any(|slot| numbered.contains(slot))
    }

    /// Takes a row through one step. `ordinal` is its place, from 0, among the rows present at that step.
    pub fn run(&self, step: usize, slots: &mut [Value], ordinal: u64, attempt: Attempt) -> Result<()> {
        self.compute(step, slots, ordinal)?;
        let Due { checks, filter } = &self.due[step];
        if filter.is_some_and(|filter| !matches!(slots[filter], Value::Boolean(true))) {
            return Ok(());
        }
        checks.iter().try_for_each(|check| self.verify(step, &self.shapes[step + 1].checks[*check], slots, attempt))
    }

    /// [`run`](Self::run) without the step's checks.
    pub fn compute(&self, step: usize, slots: &mut [Value], ordinal: u64) -> Result<()> {
        for operation in &self.operations[step] {
            let name = operation.column.map(|column| column.name.as_str());
            let computed = operation.source.compute(slots, ordinal);
            if let Some(value) = computed.map_err(|error| Fault::misfit(name, error).at_step(step))? {
                slots[operation.slot] = value;
            }
            if operation.refuses(&slots[operation.slot]) {
                return Err(Fault::null(name.unwrap_or_default()).at_step(step));
            }
        }
        Ok(())
    }

    /// Holds a row that this step inserts to every check.
    pub fn admit(&self, step: usize, slots: &[Value], attempt: Attempt) -> Result<()> {
        self.shapes[step + 1].checks.iter().try_for_each(|check| self.verify(step, check, slots, attempt))
    }

    /// The values that a row has at these positions of a shape.
    pub fn read(&self, shape: &Shape<'a>, positions: &[usize], slots: &[Value]) -> Result<Vec<Value>> {
        let values = positions.iter().map(|position| self.input_of(shape, *position).read(slots));
        values.map(|value| value.map_err(|error| Fault::misfit(None, error))).collect()
    }

    fn verify(&self, step: usize, check: &Check, slots: &[Value], attempt: Attempt) -> Result<()> {
        if attempt == Attempt::Repeat && !check.definition.expr.is_immutable() {
            return Ok(());
        }
        let inputs = self.read(&self.shapes[step + 1], &check.positions, slots);
        inputs.and_then(|inputs| check.verify(&inputs)).map_err(|fault| fault.at_step(step))
    }

    fn alter(&mut self, step: &Step<'a>, fills: &[(&'a SerialFill, i64)]) -> Result<Vec<Slot>> {
        let mut slots = Vec::with_capacity(step.origins.len());
        for (column, &origin) in step.to.columns.iter().zip(&step.origins) {
            let data_type = &column.data_type;
            let source = match origin {
                Origin::Kept(old) => {
                    let slot = self.last().slots[old];
                    if column.not_null && !step.from.columns[old].not_null {
                        self.push(Operation { slot, column: Some(column), source: Source::Unchanged });
                    }
                    slots.push(slot);
                    continue;
                }
                Origin::Relabelled(old) => Ok(Source::Relabel(self.input(old), data_type)),
                Origin::Added(None) => Ok(Source::Constant(Value::Null)),
                Origin::Added(Some(expr)) => self.source(expr, data_type),
                Origin::Retyped(_, Some(expr)) => self.formula(expr, data_type).map(Source::Evaluate),
                Origin::Retyped(old, None) => {
                    self.formula(&Expr::column(&step.from.columns[old].name), data_type).map(Source::Evaluate)
                }
                Origin::Serial(fill) => Ok(Source::Number { fill: fills[fill].0, first: fills[fill].1, data_type }),
            };
            slots.push(self.new_slot(Some(column), source)?);
        }
        Ok(slots)
    }

    fn update(&mut self, assignments: &[ColumnSource], filter: Option<&Expr>) -> Result<Vec<Slot>> {
        let filter = filter.map(|filter| self.formula(filter, &DataType::Boolean).map(Source::Evaluate));
        let filter = filter.map(|source| self.new_slot(None, source)).transpose()?;
        self.due[self.steps.len()] = Due { checks: (0..self.last().checks.len()).collect(), filter };
        let (schema, mut slots) = (self.last().schema, self.last().slots.clone());
        for (position, column) in schema.columns.iter().enumerate() {
            let Some(ColumnSource { expr, .. }) = assignments.iter().find(|it| it.column == column.id) else {
                continue;
            };
            let source = match filter {
                None => self.source(expr, &column.data_type),
                Some(filter) => self.formula(expr, &column.data_type).map(|then| Source::Filtered {
                    filter,
                    then,
                    otherwise: self.input(position),
                }),
            };
            slots[position] = self.new_slot(Some(column), source)?;
        }
        Ok(slots)
    }

    fn new_slot(&mut self, column: Option<&'a RegionColumn>, source: Result<Source<'a>, ValueError>) -> Result<Slot> {
        let source = source.map_err(|error| Fault::misfit(column.map(|column| column.name.as_str()), error))?;
        let slot = self.types.len();
        self.types.push(column.map_or(&DataType::Boolean, |column| &column.data_type));
        self.push(Operation { slot, column, source });
        Ok(slot)
    }

    fn push(&mut self, operation: Operation<'a>) {
        self.operations[self.steps.len()].push(operation);
    }

    fn source(&self, expr: &Expr, data_type: &DataType) -> Result<Source<'a>, ValueError> {
        let is_constant = expr.columns().is_empty() && !expr.is_volatile();
        match is_constant.then(|| expr.evaluate_as(data_type, &mut PureContext)) {
            Some(value) if !value.as_ref().is_err_and(ValueError::is_unsupported) => value.map(Source::Constant),
            _ => self.formula(expr, data_type).map(Source::Evaluate),
        }
    }

    /// Binds an expression over the last shape.
    fn formula(&self, expr: &Expr, data_type: &DataType) -> Result<Formula<'a>, ValueError> {
        let (positions, scope) = constraints::inputs(self.last().schema, [expr]);
        let expr = match scope.bind(expr, Some(data_type)) {
            Err(error) if error.is_unsupported() => Err(change::needed_by_rows(&error)),
            bound => Ok(bound?),
        };
        Ok(Formula { expr, inputs: positions.into_iter().map(|position| self.input(position)).collect() })
    }

    fn input(&self, position: usize) -> Input<'a> {
        self.input_of(self.last(), position)
    }

    fn input_of(&self, Shape { schema, slots, .. }: &Shape<'a>, position: usize) -> Input<'a> {
        let (slot, data_type) = (slots[position], &schema.columns[position].data_type);
        let is_stale = matches!(data_type, DataType::Enum(_) | DataType::Array(_)) && data_type != self.types[slot];
        Input { slot, widened: is_stale.then_some(data_type) }
    }
}

/// Which checks an `Alter` makes valid, or computes a column of.
fn to_validate(step: &Step, checks: &[Check]) -> Vec<usize> {
    let new = constraints::newly_valid(step.from, step.to);
    let is_computed = |position: &usize| !matches!(step.origins[*position], Origin::Kept(_) | Origin::Relabelled(_));
    let is_due = |Check { definition, positions, .. }: &Check| {
        !definition.not_valid && (new.contains(&definition.name.as_str()) || positions.iter().any(is_computed))
    };
    (0..checks.len()).filter(|number| is_due(&checks[*number])).collect()
}

impl Operation<'_> {
    fn inputs(&self) -> Vec<Slot> {
        match &self.source {
            Source::Unchanged => vec![self.slot],
            Source::Constant(_) | Source::Number { .. } => Vec::new(),
            Source::Relabel(input, _) => vec![input.slot],
            Source::Evaluate(formula) => formula.inputs.iter().map(|input| input.slot).collect(),
            Source::Filtered { then, otherwise, .. } => {
                then.inputs.iter().chain([otherwise]).map(|it| it.slot).collect()
            }
        }
    }

    fn refuses(&self, value: &Value) -> bool {
        value.is_null() && self.column.is_some_and(|column| column.not_null)
    }
}

impl Source<'_> {
    fn compute(&self, slots: &[Value], ordinal: u64) -> Result<Option<Value>, ValueError> {
        Ok(Some(match self {
            Self::Unchanged => return Ok(None),
            Self::Constant(value) => value.clone(),
            Self::Relabel(input, data_type) => relabel(&input.read(slots)?, data_type)?,
            Self::Evaluate(formula) => formula.evaluate(slots)?,
            Self::Filtered { filter, then, .. } if matches!(slots[*filter], Value::Boolean(true)) => {
                then.evaluate(slots)?
            }
            Self::Filtered { otherwise, .. } => otherwise.read(slots)?,
            Self::Number { fill, first, data_type } => {
                Value::parse(data_type, &fill.number(*first, ordinal).to_string())?
            }
        }))
    }
}

impl Formula<'_> {
    fn evaluate(&self, slots: &[Value]) -> Result<Value, ValueError> {
        let row = self.inputs.iter().map(|input| input.read(slots)).collect::<Result<Vec<_>, _>>()?;
        self.expr.as_ref().map_err(ValueError::clone)?.evaluate(&row, &mut RegionContext)
    }
}

impl Input<'_> {
    fn read(&self, slots: &[Value]) -> Result<Value, ValueError> {
        let value = &slots[self.slot];
        match self.widened.and_then(|data_type| Some((data_type, value.to_text()?))) {
            Some((data_type, text)) => Value::parse(data_type, &text),
            None => Ok(value.clone()),
        }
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
