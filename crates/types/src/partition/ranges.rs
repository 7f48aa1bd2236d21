//! Turns the condition of a range partition into blocks: one half-open range for each partition column.

use std::cmp::Ordering;

use crate::expr::Comparison;
use crate::value::error::Result;
use crate::{
    CastContext, Columns, DataType, Expr, MAX_PARTITION_CHECK_STEPS, MAX_PARTITION_RANGES, PureContext, Value,
    ValueError, encode_key, quote_literal,
};

/// A point between two neighbouring values of a column.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    /// Above the keys of the values on its left, and at most the keys of those on its right.
    pub key: Vec<u8>,
    /// For messages: the literal that it was written with, and whether that lies on its left.
    pub origin: Option<(String, bool)>,
}

impl Cut {
    const LOWEST: Self = Self { key: Vec::new(), origin: None };

    pub(super) fn ends() -> [Self; 2] {
        [Self::LOWEST, Self::highest()]
    }

    fn highest() -> Self {
        Self { key: vec![u8::MAX], origin: None }
    }

    /// Where a type has no value between two cuts they become one, so that `a <= 9` and `a >= 10` leave no gap.
    fn beside(value: &Value, after: bool) -> Self {
        let key = match (value, after) {
            (Value::Boolean(false), false) => return Self::LOWEST,
            (Value::Text(text), false) if text.is_empty() => return Self::LOWEST,
            (Value::Boolean(true) | Value::Integer(i64::MAX), true) => return Self::highest(),
            (Value::Integer(i64::MIN), false) => return Self::LOWEST,
            (_, false) => encode_key([value]),
            (Value::Boolean(false), true) => encode_key([&Value::Boolean(true)]),
            (Value::Integer(number), true) => encode_key([&Value::Integer(number + 1)]),
            (Value::Date(days), true) if *days < i32::MAX => encode_key([&Value::Date(days + 1)]),
            (_, true) => [encode_key([value]), vec![u8::MAX]].concat(),
        };
        let bare = matches!(value, Value::Integer(_) | Value::Numeric(_));
        Self { key, origin: Some((if bare { value.to_string() } else { quote_literal(&value.to_string()) }, after)) }
    }
}

/// For each partition column, the cuts at the start and end of a range that is not empty.
pub(super) type Block = Vec<[Cut; 2]>;

/// The blocks of each partition. Those of one partition may overlap.
pub(super) fn of_partitions(columns: Columns<'_>, conditions: &[Expr]) -> Result<Vec<Vec<Block>>> {
    let mut expander = Expander { columns, steps: 0 };
    let (mut partitions, mut total) = (Vec::new(), 0);
    for (condition, number) in conditions.iter().zip(1..) {
        let blocks = expander.partition(condition);
        let blocks =
            blocks.map_err(|error| ValueError::invalid(format!("partition {number}: {}", error.with_value())))?;
        total += blocks.len();
        check_complexity(total, 0)?;
        partitions.push(blocks);
    }
    Ok(partitions)
}

pub(super) fn check_complexity(ranges: usize, steps: usize) -> Result<()> {
    if ranges > MAX_PARTITION_RANGES || steps > MAX_PARTITION_CHECK_STEPS {
        return Err(ValueError::invalid(
            "the partition conditions are too complex to check; use fewer or simpler ones",
        ));
    }
    Ok(())
}

struct Expander<'a> {
    columns: Columns<'a>,
    steps: usize,
}

impl Expander<'_> {
    fn partition(&mut self, condition: &Expr) -> Result<Vec<Block>> {
        condition.validate()?;
        condition.columns().into_iter().try_for_each(|name| self.position(name).map(drop))?;
        condition.check_condition(self.columns)?;
        let blocks = self.expand(condition, false)?;
        if blocks.is_empty() { Err(ValueError::invalid("no row can meet its condition")) } else { Ok(blocks) }
    }

    fn position(&self, name: &str) -> Result<usize> {
        let position = self.columns.iter().position(|(column, _)| *column == name);
        position
            .ok_or_else(|| ValueError::invalid(format!("{} is not a partition column", crate::quote_identifier(name))))
    }

    /// The blocks in which `expr` is true, or with `negated` false.
    fn expand(&mut self, expr: &Expr, negated: bool) -> Result<Vec<Block>> {
        match expr {
            Expr::Boolean(value) => self.combine(*value != negated, [].into_iter()),
            Expr::Column(_) => self.compare(expr, "=", &Expr::Boolean(true), negated),
            Expr::Not(inner) => self.expand(inner, !negated),
            Expr::And(list) | Expr::Or(list) => {
                let mut parts = Vec::new();
                for operand in list {
                    parts.push(self.expand(operand, negated)?);
                }
                self.combine(matches!(expr, Expr::And(_)) != negated, parts.into_iter())
            }
            Expr::Binary { op, left, right } => self.compare(left, op, right, negated),
            Expr::Between { expr, low, high, negated: outside, symmetric: false } => {
                let negated = negated != *outside;
                let parts = [self.compare(expr, ">=", low, negated)?, self.compare(expr, "<=", high, negated)?];
                self.combine(!negated, parts.into_iter())
            }
            Expr::In { expr, list, negated: outside } => self.one_of(expr, list, negated != *outside),
            _ => Err(not_a_range()),
        }
    }

    /// The intersection of the parts, or else their union.
    fn combine(&mut self, intersect: bool, mut parts: impl Iterator<Item = Vec<Block>>) -> Result<Vec<Block>> {
        if !intersect {
            return Ok(parts.flatten().collect());
        }
        parts.try_fold(vec![self.everything()], |blocks, part| {
            self.spend(blocks.len().saturating_mul(part.len()))?;
            let pairs = blocks.iter().flat_map(|a| part.iter().filter_map(move |b| intersection(a, b)));
            let blocks: Vec<Block> = pairs.take(MAX_PARTITION_RANGES + 1).collect();
            check_complexity(blocks.len(), 0).map(|()| blocks)
        })
    }

    fn spend(&mut self, blocks: usize) -> Result<()> {
        self.steps = self.steps.saturating_add(blocks.saturating_mul(self.columns.len()));
        check_complexity(0, self.steps)
    }

    fn everything(&self) -> Block {
        vec![Cut::ends(); self.columns.len()]
    }

    /// One block for each range of one column.
    fn blocks(&mut self, position: usize, ranges: Vec<[Cut; 2]>) -> Result<Vec<Block>> {
        self.spend(ranges.len())?;
        let block = |range| {
            let mut block = self.everything();
            block[position] = range;
            block
        };
        Ok(ranges.into_iter().filter(|[start, end]| start.key < end.key).map(block).collect())
    }

    fn compare(&mut self, left: &Expr, op: &str, right: &Expr, negated: bool) -> Result<Vec<Block>> {
        let Comparison(mut outcomes) = Comparison::from_operator(op).ok_or_else(not_a_range)?;
        let (name, bound) = match (left, right) {
            (Expr::Column(name), bound) => (name, bound),
            (bound, Expr::Column(name)) => {
                outcomes.reverse();
                (name, bound)
            }
            _ => return Err(not_a_range()),
        };
        let position = self.position(name)?;
        let value = constant(bound, self.columns[position].1)?;
        let [less, equal, greater] = outcomes.map(|outcome| outcome != negated);
        let (before, after) = (Cut::beside(&value, false), Cut::beside(&value, true));
        let ranges = match (less, equal, greater) {
            (true, _, true) => vec![[Cut::LOWEST, before], [after, Cut::highest()]],
            (true, ..) => vec![[Cut::LOWEST, if equal { after } else { before }]],
            (.., true) => vec![[if equal { before } else { after }, Cut::highest()]],
            _ => vec![[before, after]],
        };
        self.blocks(position, ranges)
    }

    fn one_of(&mut self, subject: &Expr, list: &[Expr], negated: bool) -> Result<Vec<Block>> {
        let Expr::Column(name) = subject else { return Err(not_a_range()) };
        let position = self.position(name)?;
        let mut values =
            list.iter().map(|item| constant(item, self.columns[position].1)).collect::<Result<Vec<_>>>()?;
        values.sort_by(Value::compare);
        values.dedup_by(|a, b| a.compare(b).is_eq());
        let mut cuts: Vec<Cut> =
            values.iter().flat_map(|value| [false, true].map(|after| Cut::beside(value, after))).collect();
        if negated {
            cuts.insert(0, Cut::LOWEST);
            cuts.push(Cut::highest());
        }
        self.blocks(position, cuts.as_chunks().0.to_vec())
    }
}

fn intersection(a: &Block, b: &Block) -> Option<Block> {
    let range = |([a_start, a_end], [b_start, b_end]): (&[Cut; 2], &[Cut; 2])| {
        let start = if a_start.key >= b_start.key { a_start } else { b_start };
        let end = if a_end.key <= b_end.key { a_end } else { b_end };
        (start.key < end.key).then(|| [start.clone(), end.clone()])
    };
    a.iter().zip(b).map(range).collect()
}

fn not_a_range() -> ValueError {
    ValueError::invalid("a condition may only compare partition columns with constants, joined by AND, OR and NOT")
}

/// A bound as a value of the column's type. One that the type would round is refused.
fn constant(bound: &Expr, column_type: &DataType) -> Result<Value> {
    if !bound.columns().is_empty() || !bound.is_immutable() {
        return Err(not_a_range());
    }
    let target = column_type.unconstrained();
    let value = bound.evaluate_as(&target, &mut PureContext)?;
    if value.is_null() {
        return Err(ValueError::invalid("a bound cannot be NULL; NULL goes with the lowest values"));
    }
    if !matches!(bound, Expr::String(_)) {
        let own_type = bound.data_type(&[])?.unconstrained();
        let round_trip = value.cast(&target, &own_type, CastContext::Explicit)?;
        if round_trip.compare(&bound.evaluate_as(&own_type, &mut PureContext)?) != Ordering::Equal {
            return Err(ValueError::invalid(format!("the bound {bound} is not a value of type {target}")));
        }
    }
    Ok(value)
}
