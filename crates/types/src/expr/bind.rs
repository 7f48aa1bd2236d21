//! Types an expression as PostgreSQL's parser does, and compiles it for the evaluator.
//!
//! Binding goes on past what metasrv cannot evaluate, so that a real mistake elsewhere in the expression is still found.

use super::collation::Collation;
use super::evaluate::{BoundExpr, EvalContext, Node, PureContext};
use super::functions::{ClockReading, clock_reading};
use super::scalar::Scalar;
use super::{CastType, Expr, IsTest};
use crate::value::error::{Result, check_size};
use crate::{CastContext, DataType, OpaqueType, Value, ValueError, quote_identifier};

/// The columns in scope, in row order.
pub type Columns<'a> = &'a [(&'a str, &'a DataType)];

impl Expr {
    /// Checks the expression, and that it can be stored in a column of type `target`.
    ///
    /// [`ValueError::Invalid`] means that PostgreSQL would refuse it. [`ValueError::Unsupported`] means that nothing
    /// wrong was found, but that metasrv can only record it.
    pub fn check(&self, columns: Columns<'_>, target: Option<&DataType>) -> Result<()> {
        match target {
            Some(target) => self.bind(columns, target).map(drop),
            None => self.data_type(columns).map(drop),
        }
    }

    /// Like [`Self::check`], for an expression that must be boolean.
    pub fn check_condition(&self, columns: Columns<'_>) -> Result<()> {
        let mut binder = Binder::new(self, columns, &[])?;
        let root = binder.condition(self, "a condition")?;
        binder.finish(root).map(drop)
    }

    /// The type of the result. A bare literal or NULL counts as `text`.
    pub fn data_type(&self, columns: Columns<'_>) -> Result<DataType> {
        let mut binder = Binder::new(self, columns, &[])?;
        let data_type = binder.bind(self)?.data_type().cloned().unwrap_or(DataType::Text);
        binder.unsupported.map_or(Ok(data_type), Err)
    }

    /// Compiles the expression, with the assignment cast to `target`. Columns that may have a collation need a
    /// [`Scope`](super::Scope).
    pub fn bind(&self, columns: Columns<'_>, target: &DataType) -> Result<BoundExpr> {
        Binder::new(self, columns, &[])?.compile(self, Some(target))
    }

    /// Evaluates an expression that uses no columns, for a column of type `target`.
    pub fn evaluate_as(&self, target: &DataType, context: &mut dyn EvalContext) -> Result<Value> {
        self.bind(&[], target)?.evaluate(&[], context)
    }
}

/// A bound subexpression.
#[derive(Clone)]
pub(super) enum Operand<'a> {
    /// A quoted literal or NULL, still to take its type from its surroundings.
    Literal(Option<&'a str>),
    Typed(Node, DataType),
    /// The result of something that metasrv does not know. It passes for any type.
    Unchecked,
}

impl Operand<'_> {
    pub(super) fn data_type(&self) -> Option<&DataType> {
        if let Self::Typed(_, data_type) = self { Some(data_type) } else { None }
    }

    pub(super) fn is_unchecked(&self) -> bool {
        matches!(self, Self::Unchecked)
    }

    pub(super) fn is_collatable(&self) -> bool {
        self.data_type().map(DataType::element).is_none_or(|it| it.is_string() || matches!(it, DataType::Opaque(_)))
    }

    pub(super) fn call(scalar: Scalar, result: DataType, args: Vec<Node>) -> Self {
        Self::Typed(Node::Call(scalar, result.clone(), args), result)
    }

    pub(super) fn boolean(node: Node) -> Self {
        Self::Typed(node, DataType::Boolean)
    }
}

/// Stands in for what cannot be evaluated. A binder that made one never hands out its tree.
pub(super) const UNEVALUATED: Node = Node::Constant(Value::Null);

/// metasrv does not know all the casts of the opaque types, so it gives them the benefit of the doubt.
fn may_cast(from: &DataType, to: &DataType, context: CastContext) -> bool {
    let is_numbered = |opaque: &OpaqueType| *opaque == OpaqueType::Char || opaque.name().starts_with("reg");
    match (from, to) {
        _ if from.can_cast(to, context) => true,
        (DataType::Opaque(_), DataType::Opaque(_)) => true,
        (DataType::Opaque(opaque), other) | (other, DataType::Opaque(opaque)) => {
            other.is_integer() && is_numbered(opaque)
        }
        _ => false,
    }
}

pub(super) struct Binder<'a> {
    columns: Columns<'a>,
    /// By position in `columns`.
    collations: &'a [Option<&'a str>],
    /// That of the operands bound so far, of the node that is being bound.
    pub(super) collation: Collation<'a>,
    slots: usize,
    /// The size of the constants so far, which can be far above that of their text.
    constant_bytes: usize,
    /// The first thing met that cannot be evaluated.
    unsupported: Option<ValueError>,
}

impl<'a> Binder<'a> {
    pub(super) fn new(expr: &Expr, columns: Columns<'a>, collations: &'a [Option<&'a str>]) -> Result<Self> {
        expr.validate()?;
        Ok(Self { columns, collations, collation: Collation::Default, slots: 0, constant_bytes: 0, unsupported: None })
    }

    pub(super) fn compile(mut self, expr: &'a Expr, target: Option<&DataType>) -> Result<BoundExpr> {
        let operand = self.bind(expr)?;
        let target = &target.or(operand.data_type()).cloned().unwrap_or(DataType::Text);
        if let Some(found) = operand.data_type().filter(|found| !may_cast(found, target, CastContext::Assignment)) {
            return Err(ValueError::invalid(format!(
                "type {target} is needed, but the expression is of type {found}; add a cast"
            )));
        }
        let root = self.coerce(operand, target, CastContext::Assignment)?;
        self.finish(root)
    }

    /// The value of a node that needs neither a row nor the world.
    pub(super) fn fold(&self, root: Node) -> Option<Value> {
        BoundExpr { root, slots: self.slots }.evaluate(&[], &mut PureContext).ok()
    }

    fn finish(self, root: Node) -> Result<BoundExpr> {
        self.unsupported.map_or(Ok(BoundExpr { root, slots: self.slots }), Err)
    }

    /// Notes something that cannot be evaluated, whose type may yet be known.
    pub(super) fn unsupported(&mut self, what: impl Into<String>, result: Option<DataType>) -> Operand<'a> {
        self.unsupported.get_or_insert_with(|| ValueError::unsupported(what));
        result.map_or(Operand::Unchecked, |data_type| Operand::Typed(UNEVALUATED, data_type))
    }

    pub(super) fn bind(&mut self, expr: &'a Expr) -> Result<Operand<'a>> {
        let of_siblings = std::mem::take(&mut self.collation);
        let operand = self.bind_node(expr)?;
        self.collation = if operand.is_collatable() { of_siblings.merge(self.collation) } else { of_siblings };
        Ok(operand)
    }

    fn bind_node(&mut self, expr: &'a Expr) -> Result<Operand<'a>> {
        if let Some(reading) = clock_reading(expr) {
            return Ok(Operand::Typed(Node::Clock(reading.clone()), reading.data_type));
        }
        match expr {
            Expr::Null => Ok(Operand::Literal(None)),
            Expr::String(text) => Ok(Operand::Literal(Some(text))),
            Expr::Boolean(value) => Ok(Operand::boolean(Node::Constant(Value::Boolean(*value)))),
            Expr::Number(text) => self.number(text),
            Expr::Bits(bits) => Ok(Operand::Typed(Node::Constant(Value::Bits(bits.clone())), DataType::Bit(None))),
            Expr::Column(name) => self.column(name),
            Expr::NextVal(sequence) | Expr::NextValText { sequence, .. } => {
                Ok(Operand::Typed(Node::NextVal((**sequence).clone()), DataType::BigInt))
            }
            Expr::Cast { expr, to } => self.cast(expr, to),
            Expr::Unary { op, expr } => self.unary(op, expr),
            Expr::Binary { op, left, right } => self.binary(op, left, right),
            Expr::And(list) => self.connect(false, list, "an operand of AND"),
            Expr::Or(list) => self.connect(true, list, "an operand of OR"),
            Expr::Not(expr) => Ok(negate_if(true, self.condition(expr, "the operand of NOT")?)),
            Expr::Is { expr, test, negated } => Ok(negate_if(*negated, self.is(expr, *test)?)),
            Expr::Distinct { left, right, negated } => Ok(negate_if(*negated, self.distinct(left, right)?)),
            Expr::In { expr, list, negated } => Ok(negate_if(*negated, self.is_in(expr, list)?)),
            Expr::Between { expr, low, high, negated, symmetric } => {
                Ok(negate_if(*negated, self.between([expr, low, high], *symmetric)?))
            }
            Expr::Like { kind, negated, .. } => Ok(negate_if(*negated, self.like(*kind, expr.operands())?)),
            Expr::Quantified { op, left, array, all } => self.quantified(op, left, array, *all),
            Expr::Function { schema, name, args } => self.function(schema.as_deref(), name, args),
            Expr::Special { form, args } => self.special(*form, args),
            Expr::Keyword { keyword, .. } => Ok(self.unsupported(keyword.name().to_uppercase(), None)),
            Expr::Case { operand, branches, otherwise } => {
                self.case(operand.as_deref(), branches, otherwise.as_deref())
            }
            Expr::Array(list) => self.array(list, None),
            Expr::Row(_) => self.only_record("ROW", expr.operands()),
            Expr::Subscript { .. } => self.only_record("a subscript", expr.operands()),
            Expr::Collate { expr, collation } => self.collate(expr, collation),
        }
    }

    pub(super) fn bind_all(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) -> Result<Vec<Operand<'a>>> {
        exprs.into_iter().map(|expr| self.bind(expr)).collect()
    }

    pub(super) fn only_record(&mut self, what: &str, operands: Vec<&'a Expr>) -> Result<Operand<'a>> {
        let result = self.unsupported(what, None);
        self.bind_all(operands).map(|_| result)
    }

    fn number(&mut self, text: &str) -> Result<Operand<'a>> {
        let (value, data_type) = match text.parse() {
            Ok(number) if DataType::Integer.holds_integer(number) => (Value::Integer(number), DataType::Integer),
            Ok(number) => (Value::Integer(number), DataType::BigInt),
            Err(_) => (Value::Numeric(text.parse()?), DataType::Numeric(None)),
        };
        Ok(Operand::Typed(self.constant(value)?, data_type))
    }

    fn literal(&mut self, text: &str, to: &DataType) -> Result<Node> {
        match ClockReading::from_word(text, &to.unconstrained()) {
            Some(reading) => Ok(Node::Clock(reading)),
            None => self.constant(Value::parse_unconstrained(to, text)?),
        }
    }

    fn constant(&mut self, value: Value) -> Result<Node> {
        self.constant_bytes += value.heap_bytes();
        check_size(self.constant_bytes).map(|()| Node::Constant(value))
    }

    fn column(&mut self, name: &str) -> Result<Operand<'a>> {
        match self.columns.iter().position(|(column, _)| *column == name) {
            Some(index) => {
                let collation = self.collations.get(index).copied().flatten().filter(|name| *name != "default");
                self.collation = collation.map_or(Collation::Default, Collation::OfColumn);
                Ok(Operand::Typed(Node::Column(index), self.columns[index].1.clone()))
            }
            None if self.columns.is_empty() => Err(ValueError::invalid(format!(
                "column {} cannot be used here; text goes in single quotes",
                quote_identifier(name)
            ))),
            None => Err(ValueError::invalid(format!("column {} does not exist", quote_identifier(name)))),
        }
    }

    /// A literal is read at once, but fitted to the type's length only when evaluated, as in PostgreSQL.
    pub(super) fn coerce(&mut self, operand: Operand<'a>, to: &DataType, context: CastContext) -> Result<Node> {
        let (node, from) = match operand {
            Operand::Unchecked => return Ok(UNEVALUATED),
            Operand::Literal(None) => return Ok(Node::Constant(Value::Null)),
            Operand::Literal(Some(text)) => (self.literal(text, to)?, to.unconstrained()),
            Operand::Typed(node, from) => (node, from),
        };
        if from == *to || (from.unconstrained() == *to && from.enum_ref().is_none()) {
            Ok(node)
        } else if from.can_cast(to, context) {
            Ok(Node::Cast(Box::new(node), Box::new([from, to.clone()]), context))
        } else if may_cast(&from, to, context) {
            self.unsupported(format!("a cast from {from} to {to}"), None);
            Ok(UNEVALUATED)
        } else {
            Err(ValueError::invalid(format!("cannot cast type {from} to {to}")))
        }
    }

    pub(super) fn implicit(&mut self, operand: Operand<'a>, to: &DataType) -> Result<Node> {
        self.coerce(operand, to, CastContext::Implicit)
    }

    fn cast(&mut self, expr: &'a Expr, to: &CastType) -> Result<Operand<'a>> {
        let Some(to) = to.data_type() else { return self.only_record("a cast to an unresolved type", vec![expr]) };
        let operand = match (expr, &to) {
            (Expr::Array(list), DataType::Array(element)) => self.array(list, Some(element))?,
            _ => self.bind(expr)?,
        };
        Ok(Operand::Typed(self.coerce(operand, &to, CastContext::Explicit)?, to))
    }

    pub(super) fn condition(&mut self, expr: &'a Expr, role: &str) -> Result<Node> {
        match self.bind(expr)? {
            Operand::Typed(_, found) if found != DataType::Boolean => {
                Err(ValueError::invalid(format!("{role} must be of type boolean, not {found}")))
            }
            operand => self.implicit(operand, &DataType::Boolean),
        }
    }

    fn connect(&mut self, decisive: bool, list: &'a [Expr], role: &str) -> Result<Operand<'a>> {
        let nodes = list.iter().map(|expr| self.condition(expr, role)).collect::<Result<_>>()?;
        Ok(Operand::boolean(Node::Connect(decisive, nodes)))
    }

    pub(super) fn is(&mut self, expr: &'a Expr, test: IsTest) -> Result<Node> {
        let node = if test == IsTest::Null {
            match self.bind(expr)? {
                Operand::Typed(node, _) => node,
                untyped => self.implicit(untyped, &DataType::Text)?,
            }
        } else {
            self.condition(expr, "the operand of IS")?
        };
        let expected = match test {
            IsTest::Null | IsTest::Unknown => Value::Null,
            IsTest::True | IsTest::False => Value::Boolean(test == IsTest::True),
        };
        Ok(Node::Is(expected, Box::new(node)))
    }

    /// Lets `body` use an operand many times while it is compiled and evaluated once.
    pub(super) fn sharing(
        &mut self,
        operand: Operand<'a>,
        body: impl FnOnce(&mut Self, Operand<'a>) -> Result<Node>,
    ) -> Result<Node> {
        let Operand::Typed(node, data_type) = operand else { return body(self, operand) };
        let slot = self.slots;
        self.slots += 1;
        Ok(Node::Let(slot, Box::new([node, body(self, Operand::Typed(Node::Slot(slot), data_type))?])))
    }

    /// Casts the alternatives of a construct to one type, which is `None` if one of them is unchecked.
    pub(super) fn unify(
        &mut self,
        construct: &str,
        operands: Vec<Operand<'a>>,
    ) -> Result<(Vec<Node>, Option<DataType>)> {
        if operands.iter().any(Operand::is_unchecked) {
            return Ok((operands.iter().map(|_| UNEVALUATED).collect(), None));
        }
        let common = common_type(&operands)
            .map_err(|[a, b]| ValueError::invalid(format!("{construct} types {a} and {b} cannot be matched")))?;
        let nodes = operands.into_iter().map(|operand| self.implicit(operand, &common)).collect::<Result<_>>()?;
        Ok((nodes, Some(common)))
    }

    fn case(
        &mut self,
        operand: Option<&'a Expr>,
        branches: &'a [(Expr, Expr)],
        otherwise: Option<&'a Expr>,
    ) -> Result<Operand<'a>> {
        // PostgreSQL gives ELSE the first say in the result's type.
        let results =
            self.bind_all([otherwise.unwrap_or(&Expr::Null)].into_iter().chain(branches.iter().map(|b| &b.1)))?;
        let (mut results, data_type) = self.unify("CASE", results)?;
        let (otherwise, of_results) = (Box::new(results.remove(0)), self.collation);
        let choose = |conditions: Vec<Node>| Node::Case(conditions.into_iter().zip(results).collect(), otherwise);
        let node = match operand.map(|operand| self.bind(operand)).transpose()? {
            None => choose(branches.iter().map(|(when, _)| self.condition(when, "WHEN")).collect::<Result<_>>()?),
            Some(mut subject) => {
                if let Operand::Literal(_) = subject {
                    subject = Operand::Typed(self.implicit(subject, &DataType::Text)?, DataType::Text);
                }
                let values = self.bind_all(branches.iter().map(|(when, _)| when))?;
                self.sharing(subject, |binder, subject| {
                    let conditions = values.into_iter().map(|value| binder.compare("=", subject.clone(), value));
                    conditions.collect::<Result<_>>().map(choose)
                })?
            }
        };
        self.collation = of_results;
        Ok(data_type.map_or(Operand::Unchecked, |data_type| Operand::Typed(node, data_type)))
    }

    /// A cast around `ARRAY[...]` gives `element`, and applies to each item.
    fn array(&mut self, list: &'a [Expr], element: Option<&DataType>) -> Result<Operand<'a>> {
        let item =
            |expr: &'a Expr| if let Expr::Array(inner) = expr { self.array(inner, element) } else { self.bind(expr) };
        let items = list.iter().map(item).collect::<Result<Vec<_>>>()?;
        let nested = items.iter().any(|item| matches!(item.data_type(), Some(DataType::Array(_))));
        let (nodes, item_type) = match element {
            Some(element) => {
                let to = if nested { element.clone().array() } else { element.clone() };
                let nodes = items.into_iter().map(|item| self.coerce(item, &to, CastContext::Explicit));
                (nodes.collect::<Result<_>>()?, Some(to))
            }
            None if items.is_empty() => {
                return Err(ValueError::invalid("an empty array needs a type, as in ARRAY[]::integer[]"));
            }
            None => self.unify("ARRAY", items)?,
        };
        let Some(item_type) = item_type else { return Ok(Operand::Unchecked) };
        Ok(Operand::Typed(Node::Array((!nested).then(|| item_type.clone()), nodes), item_type.array()))
    }
}

pub(super) fn negate_if<'a>(negated: bool, node: Node) -> Operand<'a> {
    Operand::boolean(if negated { Node::Not(Box::new(node)) } else { node })
}

/// PostgreSQL's `select_common_type`, or two types that do not match.
pub(super) fn common_type(operands: &[Operand<'_>]) -> Result<DataType, [DataType; 2]> {
    let types = || operands.iter().filter_map(Operand::data_type);
    // An interval is not in the category of times, although a time casts to it.
    let widens = |from: &DataType, to: &DataType| {
        from.can_cast(to, CastContext::Implicit) && !matches!((from, to), (DataType::Time(_), DataType::Interval(..)))
    };
    let wider = |best, next| if widens(best, next) && !widens(next, best) { next } else { best };
    let common = types().reduce(wider).map_or(DataType::Text, DataType::unconstrained);
    match types().find(|other| !widens(other, &common)) {
        Some(other) => Err([common.clone(), other.unconstrained()]),
        None => Ok(common),
    }
}
