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
//! A column that has the same slot in two shapes has the same values in both. Keys span rows, and are left to the engine.

use metasrv_catalog::region::{ColumnSource, RegionChange, RegionColumn, RegionSchema, RegionStep, SerialFill};
use metasrv_types::{BoundExpr, DataType, EvalContext, Expr, PureContext, QualifiedName, Value, ValueError};

use crate::change::{self, Origin, Step};
use crate::fault::{Fault, Result};

pub(crate) type Slot = usize;

/// The table between two steps.
pub(crate) struct Shape<'a> {
    pub schema: &'a RegionSchema,
    /// One for each column.
    pub slots: Vec<Slot>,
}

pub(crate) struct RowFunction<'a> {
    pub steps: Vec<Step<'a>>,
    /// Step `n` leads from shape `n` to shape `n + 1`.
    pub shapes: Vec<Shape<'a>>,
    /// What each step does to a row.
    operations: Vec<Vec<Operation<'a>>>,
    /// The type with which each slot was made.
    types: Vec<&'a DataType>,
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
    expr: BoundExpr,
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
        let shapes = vec![Shape { schema: from, slots: (0..types.len()).collect() }];
        let mut function = Self { steps: Vec::new(), shapes, operations: Vec::new(), types };
        let firsts = first_values.iter().copied().chain(std::iter::repeat(0));
        let fills: Vec<_> = change.serial_fills().zip(firsts).collect();
        for (number, step) in change::steps(from, change)?.into_iter().enumerate() {
            function.operations.push(Vec::new());
            let slots = match step.action {
                RegionStep::Alter { .. } => function.alter(&step, &fills),
                RegionStep::Update { assignments, filter } => function.update(assignments, filter.as_ref()),
                RegionStep::Insert { .. } | RegionStep::Truncate => Ok(function.last().slots.clone()),
            };
            function.shapes.push(Shape { schema: step.to, slots: slots.map_err(|fault| fault.at_step(number))? });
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
        self.operations[..steps].iter().flatten().any(|operation| match &operation.source {
            Source::Constant(value) => operation.refuses(value),
            Source::Unchanged => self.constant(operation.slot).is_none_or(Value::is_null),
            _ => true,
        })
    }

    /// The slots that the first `steps` steps read.
    pub fn inputs(&self, steps: usize) -> Vec<Slot> {
        let mut slots = Vec::new();
        for Operation { slot, source, .. } in self.operations[..steps].iter().flatten() {
            match source {
                Source::Unchanged => slots.push(*slot),
                Source::Constant(_) | Source::Number { .. } => {}
                Source::Relabel(input, _) => slots.push(input.slot),
                Source::Evaluate(formula) => slots.extend(formula.inputs.iter().map(|input| input.slot)),
                Source::Filtered { then, otherwise, .. } => {
                    slots.extend(then.inputs.iter().chain([otherwise]).map(|input| input.slot));
                }
            }
        }
        slots
    }

    /// Takes a row through one step. `ordinal` is its place, from 0, among the rows present at that step.
    pub fn run(&self, step: usize, slots: &mut [Value], ordinal: u64) -> Result<()> {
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
        if expr.columns().is_empty() && !expr.is_volatile() {
            expr.evaluate_as(data_type, &mut PureContext).map(Source::Constant)
        } else {
            self.formula(expr, data_type).map(Source::Evaluate)
        }
    }

    /// Binds an expression over the last shape.
    fn formula(&self, expr: &Expr, data_type: &DataType) -> Result<Formula<'a>, ValueError> {
        let (names, columns) = (expr.columns(), self.last().schema.columns.iter().enumerate());
        let (scope, inputs): (Vec<_>, _) = columns
            .filter(|(_, column)| names.contains(&column.name.as_str()))
            .map(|(position, column)| ((column.name.as_str(), &column.data_type), self.input(position)))
            .unzip();
        Ok(Formula { expr: expr.bind(&scope, data_type)?, inputs })
    }

    fn input(&self, position: usize) -> Input<'a> {
        let Shape { schema, slots } = self.last();
        let (slot, data_type) = (slots[position], &schema.columns[position].data_type);
        let is_stale = matches!(data_type, DataType::Enum(_) | DataType::Array(_)) && data_type != self.types[slot];
        Input { slot, widened: is_stale.then_some(data_type) }
    }
}

impl Operation<'_> {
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
        self.expr.evaluate(&row, &mut RandomContext)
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
