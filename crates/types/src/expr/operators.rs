//! Binds operators: picks the one that PostgreSQL would, and casts its operands.

use super::arithmetic::{Arithmetic, common_number};
use super::bind::{Binder, Operand, UNEVALUATED, common_type, negate_if};
use super::evaluate::{Comparison, Node};
use super::pattern::{self, Syntax};
use super::scalar::Scalar;
use super::{Expr, LikeKind};
use crate::value::error::Result;
use crate::{CastContext, DataType, ValueError};

fn no_operator(left: &Operand<'_>, op: &str, right: &Operand<'_>) -> ValueError {
    let name =
        |operand: &Operand<'_>| operand.data_type().map_or("unknown".to_owned(), |t| t.unconstrained().to_string());
    ValueError::invalid(format!("operator does not exist: {} {op} {}; add a cast", name(left), name(right)))
}

/// Whether the operand may have operators that metasrv does not know of.
pub(super) fn is_foreign(operand: &Operand<'_>) -> bool {
    operand.is_unchecked() || matches!(operand.data_type().map(DataType::element), Some(DataType::Opaque(_)))
}

/// Whether PostgreSQL may have this operator on money, addresses or `jsonb`, which metasrv does not evaluate.
fn has_own_arithmetic(left: Option<&DataType>, op: &str, right: Option<&DataType>) -> bool {
    use DataType::*;
    let is_number = |other: Option<&DataType>| other.is_none_or(|other| other.number_rank().is_some());
    let is_integer = |other: Option<&DataType>| other.is_none_or(DataType::is_integer);
    match (left, op, right) {
        (Some(Money), "+" | "-" | "/", Some(Money) | None) | (None, "+" | "-" | "/", Some(Money)) => true,
        (Some(Money), "*" | "/", other) | (other, "*", Some(Money)) => is_number(other),
        (Some(Inet | Cidr) | None, "-", Some(Inet | Cidr)) => true,
        (Some(Inet | Cidr), "+" | "-", other) | (other, "+", Some(Inet | Cidr)) => is_integer(other),
        (Some(Jsonb), "-", None | Some(SmallInt | Integer)) => true,
        (Some(Jsonb) | None, "-", Some(key)) => key.element().is_string(),
        _ => false,
    }
}

/// The type in which two operands are compared. `None` stands for a quoted literal or NULL.
fn comparison_type(left: Option<&DataType>, right: Option<&DataType>) -> Option<DataType> {
    use DataType::*;
    let (Some(left), Some(right)) = (left.or(right), right.or(left)) else { return Some(Text) };
    let widens = |from: &DataType, to| from.can_cast(to, CastContext::Implicit);
    match (left, right) {
        (Json, _) => None,
        (Char(_), Char(_) | Varchar(_)) | (Varchar(_), Char(_)) => Some(Char(None)),
        _ if left.is_string() && right.is_string() => Some(Text),
        (Cidr, Cidr) => Some(Inet),
        (VarBit(_), Bit(_)) => Some(VarBit(None)),
        (Array(_), _) => left.same_base(right).then(|| left.unconstrained()),
        _ => common_number(left, right)
            .or_else(|| widens(left, right).then(|| right.unconstrained()))
            .or_else(|| widens(right, left).then(|| left.unconstrained())),
    }
}

impl<'a> Binder<'a> {
    pub(super) fn unary(&mut self, op: &str, expr: &'a Expr) -> Result<Operand<'a>> {
        let operand = self.bind(expr)?;
        if !matches!(op, "+" | "-") || is_foreign(&operand) {
            return Ok(self.unsupported(format!("the prefix operator {op}"), None));
        }
        let data_type = match operand.data_type() {
            Some(number) if number.number_rank().is_some() => number.unconstrained(),
            Some(DataType::Interval(..) | DataType::Time(_)) if op == "-" => DataType::Interval(None, None),
            None if op == "+" => DataType::Double,
            other => {
                let name = other.map_or("unknown".to_owned(), DataType::to_string);
                return Err(ValueError::invalid(format!("operator does not exist: {op} {name}; add a cast")));
            }
        };
        let node = self.implicit(operand, &data_type)?;
        Ok(Operand::Typed(if op == "-" { Node::Negate(data_type.clone(), Box::new(node)) } else { node }, data_type))
    }

    pub(super) fn binary(&mut self, op: &str, left: &'a Expr, right: &'a Expr) -> Result<Operand<'a>> {
        let (left, right) = (self.bind(left)?, self.bind(right)?);
        match (op, Comparison::from_operator(op), Arithmetic::from_operator(op)) {
            (_, Some(_), _) => self.compare(op, left, right).map(Operand::boolean),
            (_, _, Some(arithmetic)) => self.arithmetic(op, arithmetic, left, right),
            ("||", ..) => self.concatenate(left, right),
            _ => {
                let (what, operands) = (format!("the operator {op}"), vec![left, right]);
                match pattern::of_operator(op).filter(|_| !operands.iter().any(is_foreign)) {
                    Some((syntax, ignores_case, negated)) => {
                        Ok(negate_if(negated, self.pattern_match(&what, (syntax, ignores_case), operands)?))
                    }
                    None => self.call(&what, op, operands),
                }
            }
        }
    }

    /// The type to compare in, or `None` if the comparison can only be recorded.
    pub(super) fn comparable(&mut self, op: &str, left: &Operand<'a>, right: &Operand<'a>) -> Result<Option<DataType>> {
        let Some(Comparison([less, _, greater])) =
            Comparison::from_operator(op).filter(|_| !is_foreign(left) && !is_foreign(right))
        else {
            self.unsupported(format!("the operator {op} on these types"), None);
            return Ok(None);
        };
        let common =
            comparison_type(left.data_type(), right.data_type()).ok_or_else(|| no_operator(left, op, right))?;
        if *common.element() == DataType::Json || (*common.element() == DataType::Jsonb && less != greater) {
            self.unsupported(format!("the operator {op} on {common}"), None);
        } else if common.element().is_string() && less != greater {
            self.locale(&format!("the operator {op}"));
        }
        Ok(Some(common))
    }

    fn compared(&mut self, op: &str, left: Operand<'a>, right: Operand<'a>) -> Result<Box<[Node; 2]>> {
        Ok(Box::new(match self.comparable(op, &left, &right)? {
            Some(common) => [self.implicit(left, &common)?, self.implicit(right, &common)?],
            None => [UNEVALUATED, UNEVALUATED],
        }))
    }

    pub(super) fn compare(&mut self, op: &str, left: Operand<'a>, right: Operand<'a>) -> Result<Node> {
        let operands = self.compared(op, left, right)?;
        Ok(Comparison::from_operator(op).map_or(UNEVALUATED, |comparison| Node::Compare(comparison, operands)))
    }

    pub(super) fn distinct(&mut self, left: &'a Expr, right: &'a Expr) -> Result<Node> {
        let (left, right) = (self.bind(left)?, self.bind(right)?);
        match (left, right) {
            // This is IS NOT NULL, which needs no equality.
            (Operand::Typed(node, _), Operand::Literal(None)) | (Operand::Literal(None), Operand::Typed(node, _)) => {
                Ok(Node::Not(Box::new(Node::Is(crate::Value::Null, Box::new(node)))))
            }
            (left, right) => self.compared("=", left, right).map(Node::Distinct),
        }
    }

    pub(super) fn is_in(&mut self, expr: &'a Expr, list: &'a [Expr]) -> Result<Node> {
        let mut operands = self.bind_all([expr].into_iter().chain(list))?;
        // Where there are several constants, PostgreSQL first casts them to a type in common with the subject.
        let constants: Vec<usize> = (1..=list.len()).filter(|index| list[index - 1].columns().is_empty()).collect();
        let group: Vec<_> = [&0].into_iter().chain(&constants).map(|index| operands[*index].clone()).collect();
        if constants.len() > 1
            && !group.iter().any(Operand::is_unchecked)
            && let Ok(common) = common_type(&group)
            && !matches!(common, DataType::Array(_))
        {
            for (index, constant) in constants.into_iter().zip(group.into_iter().skip(1)) {
                operands[index] = Operand::Typed(self.implicit(constant, &common)?, common.clone());
            }
        }
        self.sharing(operands.remove(0), |binder, subject| {
            let matches = operands.into_iter().map(|item| binder.compare("=", subject.clone(), item));
            Ok(Node::Connect(true, matches.collect::<Result<_>>()?))
        })
    }

    pub(super) fn between(&mut self, [expr, low, high]: [&'a Expr; 3], symmetric: bool) -> Result<Node> {
        let (subject, of_subject) = (self.bind(expr)?, self.collation);
        let (low, with_low) = (self.bind(low)?, std::mem::replace(&mut self.collation, of_subject));
        let high = self.bind(high)?;
        // Each of the two comparisons has its own collation, and the evaluator must be able to follow both.
        if with_low.locale().is_none() {
            self.collation = with_low;
        }
        self.sharing(subject, |binder, subject| {
            let within = |binder: &mut Self, low, high| {
                let bounds =
                    [binder.compare(">=", subject.clone(), low)?, binder.compare("<=", subject.clone(), high)?];
                Ok(Node::Connect(false, bounds.into()))
            };
            if !symmetric {
                return within(binder, low, high);
            }
            binder.sharing(low, |binder, low| {
                binder.sharing(high, |binder, high| {
                    Ok(Node::Connect(
                        true,
                        vec![within(binder, low.clone(), high.clone())?, within(binder, high, low)?],
                    ))
                })
            })
        })
    }

    pub(super) fn quantified(&mut self, op: &str, left: &'a Expr, array: &'a Expr, all: bool) -> Result<Operand<'a>> {
        let (left, array) = (self.bind(left)?, self.bind(array)?);
        let element = match array.data_type() {
            Some(DataType::Array(element)) => Operand::Typed(UNEVALUATED, (**element).clone()),
            Some(other) => return Err(ValueError::invalid(format!("ANY and ALL need an array, not {other}"))),
            None => array.clone(),
        };
        let (Some(common), Some(comparison)) = (self.comparable(op, &left, &element)?, Comparison::from_operator(op))
        else {
            return Ok(Operand::boolean(UNEVALUATED));
        };
        if matches!(common, DataType::Array(_)) {
            return Err(no_operator(&left, op, &element));
        }
        let operands = Box::new([self.implicit(left, &common)?, self.implicit(array, &common.array())?]);
        Ok(Operand::boolean(Node::Quantified(comparison, !all, operands)))
    }

    pub(super) fn like(&mut self, kind: LikeKind, operands: Vec<&'a Expr>) -> Result<Node> {
        let keyword = kind.name().to_uppercase();
        if kind == LikeKind::SimilarTo {
            self.unsupported(&keyword, None);
        }
        let operands = self.bind_all(operands)?;
        self.pattern_match(&keyword, (Syntax::Like, kind == LikeKind::ILike), operands)
    }

    fn arithmetic(
        &mut self,
        op: &str,
        arithmetic: Arithmetic,
        left: Operand<'a>,
        right: Operand<'a>,
    ) -> Result<Operand<'a>> {
        if is_foreign(&left) || is_foreign(&right) || has_own_arithmetic(left.data_type(), op, right.data_type()) {
            return Ok(self.unsupported(format!("the operator {op} on these types"), None));
        }
        let [left_type, right_type, result] =
            arithmetic.signature(left.data_type(), right.data_type()).ok_or_else(|| no_operator(&left, op, &right))?;
        let operands = Box::new([self.implicit(left, &left_type)?, self.implicit(right, &right_type)?]);
        Ok(Operand::Typed(Node::Arithmetic(arithmetic, result.clone(), operands), result))
    }

    /// Text joins with any scalar, which is cast to text.
    fn concatenate(&mut self, left: Operand<'a>, right: Operand<'a>) -> Result<Operand<'a>> {
        use DataType::*;
        let types = [left.data_type(), right.data_type()];
        let is_array = types.iter().any(|t| matches!(t, Some(Array(_))));
        let joins_its_own_kind = types.iter().flatten().all(|t| matches!(t, Bytea | Jsonb | Bit(_) | VarBit(_)));
        if is_foreign(&left) || is_foreign(&right) || is_array || (joins_its_own_kind && types != [None, None]) {
            return Ok(self.unsupported("the operator || on anything but text", None));
        }
        if types.iter().all(|t| t.is_some_and(|t| !t.is_string())) {
            return Err(no_operator(&left, "||", &right));
        }
        let operands = [left, right].map(|operand| self.coerce(operand, &Text, CastContext::Explicit));
        Ok(Operand::call(Scalar::Concatenate, Text, operands.into_iter().collect::<Result<_>>()?))
    }
}
