//! Runs an expression whose names and types are settled.

use std::cmp::Ordering;

use uuid::{Builder, Uuid};

use super::arithmetic::{self, Arithmetic};
use super::functions::ClockReading;
use super::pattern::Pattern;
use super::scalar::Scalar;
use crate::value::calendar;
use crate::value::error::Result;
use crate::{ArrayValue, CastContext, DataType, QualifiedName, Value, ValueError};

/// What an expression may ask of the world.
pub trait EvalContext {
    /// Microseconds since 1970. Give the same answer throughout a statement.
    fn now(&mut self) -> Result<i64>;
    fn nextval(&mut self, sequence: &QualifiedName) -> Result<i64>;
    /// Sixteen random bytes. The evaluator sets the version bits.
    fn random_uuid(&mut self) -> Result<[u8; 16]>;

    /// A UUID of version 7, which starts with the time in milliseconds.
    fn timed_uuid(&mut self) -> Result<Uuid> {
        let [_, _, _, _, _, _, random @ ..] = self.random_uuid()?;
        Ok(Builder::from_unix_timestamp_millis((self.now()? / 1000).cast_unsigned(), &random).into_uuid())
    }
}

/// A context for expressions that must depend on their row alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct PureContext;

impl EvalContext for PureContext {
    fn now(&mut self) -> Result<i64> {
        Err(ValueError::unsupported("the current time here"))
    }

    fn nextval(&mut self, sequence: &QualifiedName) -> Result<i64> {
        Err(ValueError::unsupported(format!("nextval of {sequence} here")))
    }

    fn random_uuid(&mut self) -> Result<[u8; 16]> {
        Err(ValueError::unsupported("a random value here"))
    }
}

/// An expression compiled against a list of columns, to be run on many rows.
#[derive(Clone, Debug)]
pub struct BoundExpr {
    pub(super) root: Node,
    pub(super) slots: usize,
}

impl BoundExpr {
    /// `row` holds a value for each of the columns that the expression was bound to.
    pub fn evaluate(&self, row: &[Value], context: &mut dyn EvalContext) -> Result<Value> {
        Run { row, slots: vec![Value::Null; self.slots], context }.value(&self.root)
    }
}

/// Which outcomes of a comparison make it true: less, equal, greater.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Comparison(pub [bool; 3]);

impl Comparison {
    pub(crate) fn from_operator(op: &str) -> Option<Self> {
        let op = if op == "!=" { "<>" } else { op };
        matches!(op, "<" | "<=" | "=" | "<>" | ">=" | ">").then(|| Self(['<', '=', '>'].map(|sign| op.contains(sign))))
    }

    fn apply(self, left: &Value, right: &Value) -> Value {
        if left.is_null() || right.is_null() {
            return Value::Null;
        }
        Value::Boolean(self.0[(left.compare(right) as i8 + 1) as usize])
    }
}

/// A step of a compiled expression. Its operands already have the types that it needs.
#[derive(Clone, Debug)]
pub(super) enum Node {
    Constant(Value),
    Column(usize),
    /// Computes an operand that is used several times into a slot, then runs the body.
    Let(usize, Box<[Node; 2]>),
    Slot(usize),
    Cast(Box<Node>, Box<[DataType; 2]>, CastContext),
    Clock(ClockReading),
    NextVal(QualifiedName),
    RandomUuid,
    TimedUuid,
    Random,
    Compare(Comparison, Box<[Node; 2]>),
    /// Compares with each element of an array, and connects the outcomes as `Connect` does.
    Quantified(Comparison, bool, Box<[Node; 2]>),
    Distinct(Box<[Node; 2]>),
    Arithmetic(Arithmetic, DataType, Box<[Node; 2]>),
    Negate(DataType, Box<Node>),
    /// Holds the truth value that decides at once: false for AND, true for OR.
    Connect(bool, Vec<Node>),
    Not(Box<Node>),
    /// Whether the operand is this very value, NULL included.
    Is(Value, Box<Node>),
    Case(Vec<(Node, Node)>, Box<Node>),
    Coalesce(Vec<Node>),
    /// `GREATEST` or `LEAST`.
    Extreme(Ordering, Vec<Node>),
    /// An array of scalars of this type, or with `None` of arrays.
    Array(Option<DataType>, Vec<Node>),
    Call(Scalar, DataType, Vec<Node>),
    Match(Box<Pattern>, Box<Node>),
}

struct Run<'a> {
    row: &'a [Value],
    slots: Vec<Value>,
    context: &'a mut dyn EvalContext,
}

impl Run<'_> {
    fn value(&mut self, node: &Node) -> Result<Value> {
        match node {
            Node::Constant(value) => Ok(value.clone()),
            Node::Column(index) => {
                self.row.get(*index).cloned().ok_or_else(|| ValueError::invalid("the row has too few columns"))
            }
            Node::Let(slot, nodes) => {
                self.slots[*slot] = self.value(&nodes[0])?;
                self.value(&nodes[1])
            }
            Node::Slot(slot) => Ok(self.slots[*slot].clone()),
            Node::Cast(node, types, context) => {
                self.value(node)?.convert(&types[0], &types[1])?.constrain(&types[1], *context)
            }
            Node::Clock(reading) => reading.at(Value::TimestampTz(calendar::from_unix(self.context.now()?)?)),
            Node::NextVal(sequence) => self.context.nextval(sequence).map(Value::Integer),
            Node::RandomUuid => Ok(Value::Uuid(Builder::from_random_bytes(self.context.random_uuid()?).into_uuid())),
            Node::TimedUuid => self.context.timed_uuid().map(Value::Uuid),
            Node::Random => {
                // A double holds 53 bits, and the last 62 of a UUID are all random.
                let bits = u128::from_be_bytes(self.context.random_uuid()?) % (1 << 53);
                Ok(Value::Double(bits as f64 / (1u64 << 53) as f64))
            }
            Node::Compare(comparison, nodes) => self.pair(nodes).map(|(left, right)| comparison.apply(&left, &right)),
            Node::Quantified(comparison, decisive, nodes) => match self.pair(nodes)? {
                (left, Value::Array(array)) => {
                    connect(*decisive, array.elements().iter().map(|element| Ok(comparison.apply(&left, element))))
                }
                _ => Ok(Value::Null),
            },
            Node::Distinct(nodes) => self.pair(nodes).map(|(left, right)| Value::Boolean(left.compare(&right).is_ne())),
            Node::Arithmetic(op, result, nodes) => {
                self.pair(nodes).and_then(|(left, right)| op.apply(left, right, result))
            }
            Node::Negate(data_type, node) => arithmetic::negate(self.value(node)?, data_type),
            Node::Connect(decisive, nodes) => connect(*decisive, nodes.iter().map(|node| self.value(node))),
            Node::Not(node) => Ok(match self.value(node)? {
                Value::Boolean(value) => Value::Boolean(!value),
                _ => Value::Null,
            }),
            Node::Is(expected, node) => Ok(Value::Boolean(self.value(node)? == *expected)),
            Node::Case(branches, otherwise) => self.case(branches, otherwise),
            Node::Coalesce(nodes) => {
                let mut values = nodes.iter().map(|node| self.value(node));
                values.find(|value| !matches!(value, Ok(Value::Null))).unwrap_or(Ok(Value::Null))
            }
            Node::Extreme(wanted, nodes) => nodes.iter().try_fold(Value::Null, |best, node| {
                let value = self.value(node)?;
                Ok(if best.is_null() || (!value.is_null() && value.compare(&best) == *wanted) { value } else { best })
            }),
            Node::Array(element, nodes) => self.array(element.as_ref(), nodes),
            Node::Call(function, result, nodes) => {
                let args = nodes.iter().map(|node| self.value(node)).collect::<Result<Vec<_>>>()?;
                if args.iter().any(Value::is_null) { Ok(Value::Null) } else { function.apply(&args, result) }
            }
            Node::Match(pattern, node) => match self.value(node)? {
                Value::Text(text) | Value::Char(text) => pattern.matches(&text).map(Value::Boolean),
                _ => Ok(Value::Null),
            },
        }
    }

    fn pair(&mut self, [left, right]: &[Node; 2]) -> Result<(Value, Value)> {
        Ok((self.value(left)?, self.value(right)?))
    }

    fn case(&mut self, branches: &[(Node, Node)], otherwise: &Node) -> Result<Value> {
        for (condition, result) in branches {
            if matches!(self.value(condition)?, Value::Boolean(true)) {
                return self.value(result);
            }
        }
        self.value(otherwise)
    }

    fn array(&mut self, element: Option<&DataType>, nodes: &[Node]) -> Result<Value> {
        let values = nodes.iter().map(|node| self.value(node));
        let array = match element {
            Some(element) => ArrayValue::list(element, values)?,
            None => ArrayValue::stack(values)?,
        };
        Ok(Value::Array(Box::new(array)))
    }
}

/// Three-valued AND and OR, stopping at the first decisive operand.
fn connect(decisive: bool, operands: impl Iterator<Item = Result<Value>>) -> Result<Value> {
    let mut outcome = Value::Boolean(!decisive);
    for operand in operands {
        match operand? {
            Value::Boolean(value) if value == decisive => return Ok(Value::Boolean(decisive)),
            Value::Null => outcome = Value::Null,
            _ => {}
        }
    }
    Ok(outcome)
}
