//! `+`, `-`, `*`, `/` and `%`: the types that each takes, and its result.

use crate::value::calendar::{self, DAY_MICROS};
use crate::value::error::{Result, division_by_zero, overflow};
use crate::{DataType, Interval, Numeric, Value, ValueError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

use Arithmetic::*;

impl Arithmetic {
    pub(super) fn from_operator(op: &str) -> Option<Self> {
        Some(match op {
            "+" => Add,
            "-" => Subtract,
            "*" => Multiply,
            "/" => Divide,
            "%" => Remainder,
            _ => return None,
        })
    }

    /// The types that PostgreSQL casts the operands to, and the result's. `None` stands for a quoted literal or NULL.
    pub(super) fn signature(self, left: Option<&DataType>, right: Option<&DataType>) -> Option<[DataType; 3]> {
        let (left, right) = match (left, right) {
            (Some(left), Some(right)) => (left.unconstrained(), right.unconstrained()),
            (Some(left), None) => (left.unconstrained(), self.guess(left, true)?),
            (None, Some(right)) => (self.guess(right, false)?, right.unconstrained()),
            (None, None) => return None,
        };
        if let Some(common) = common_number(&left, &right) {
            let exists = self != Remainder || !matches!(common, DataType::Real | DataType::Double);
            return exists.then(|| [common.clone(), common.clone(), common]);
        }
        self.temporal_signature(&left, &right).or_else(|| {
            let [right, left, result] = self.temporal_signature(&right, &left)?;
            matches!(self, Add | Multiply).then_some([left, right, result])
        })
    }

    /// The type that a literal takes beside an operand of type `known`.
    fn guess(self, known: &DataType, known_is_left: bool) -> Option<DataType> {
        use DataType::*;
        match (self, known) {
            (Add, Date | TimeTz(_)) => None,
            (Add, Timestamp(_) | TimestampTz(_) | Time(_)) => Some(Interval(None, None)),
            (Subtract, TimeTz(_)) if known_is_left => Some(Interval(None, None)),
            (Multiply, Interval(..) | Time(_)) => Some(Double),
            (Divide, Interval(..) | Time(_)) if known_is_left => Some(Double),
            _ => Some(known.unconstrained()),
        }
    }

    fn temporal_signature(self, left: &DataType, right: &DataType) -> Option<[DataType; 3]> {
        use DataType::*;
        let interval = Interval(None, None);
        Some(match (left, self, right) {
            (Date, Add | Subtract, SmallInt | Integer) => [Date, Integer, Date],
            (Date, Subtract, Date) => [Date, Date, Integer],
            (Date, Add, TimeTz(_)) => [Date, TimeTz(None), TimestampTz(None)],
            (Date, Add | Subtract, Interval(..) | Time(_)) => [Timestamp(None), interval, Timestamp(None)],
            (Date | Timestamp(_), Subtract, Date | Timestamp(_)) => [Timestamp(None), Timestamp(None), interval],
            (Date | Timestamp(_) | TimestampTz(_), Subtract, Date | Timestamp(_) | TimestampTz(_)) => {
                [TimestampTz(None), TimestampTz(None), interval]
            }
            (Time(_), Subtract, Time(_)) => [Time(None), Time(None), interval],
            (Time(_), Add, Time(_)) | (Interval(..), Add, Time(_)) => return None,
            (
                Timestamp(_) | TimestampTz(_) | Time(_) | TimeTz(_) | Interval(..),
                Add | Subtract,
                Interval(..) | Time(_),
            ) => [left.clone(), interval, left.clone()],
            (Interval(..) | Time(_), Multiply | Divide, _) if right.number_rank().is_some() => {
                [interval.clone(), Double, interval]
            }
            _ => return None,
        })
    }

    /// Operands have the types of a [`Self::signature`], and `result` is its last.
    pub(super) fn apply(self, left: Value, right: Value, result: &DataType) -> Result<Value> {
        match (left, right) {
            (Value::Null, _) | (_, Value::Null) => Ok(Value::Null),
            (Value::Integer(a), Value::Integer(b)) => self.integers(a, b, result),
            (Value::Numeric(a), Value::Numeric(b)) => self.numerics(&a, &b).map(Value::Numeric),
            (Value::Double(a), Value::Double(b)) => self.floats(a, b).map(Value::Double),
            // A double holds the result closely enough that rounding twice gives the same real.
            (Value::Real(a), Value::Real(b)) => {
                Value::Double(self.floats(a.into(), b.into())?).convert(&DataType::Double, result)
            }
            (left, right) => {
                self.temporal(&left, &right).or_else(|| self.temporal(&right, &left)).unwrap_or_else(|| {
                    Err(ValueError::invalid(format!("cannot compute a value of type {result} from {left} and {right}")))
                })
            }
        }
    }

    fn integers(self, a: i64, b: i64, result: &DataType) -> Result<Value> {
        let number = match self {
            Divide | Remainder if b == 0 => return Err(division_by_zero()),
            Add => a.checked_add(b),
            Subtract => a.checked_sub(b),
            Multiply => a.checked_mul(b),
            Divide => a.checked_div(b),
            Remainder => Some(a.wrapping_rem(b)),
        };
        Value::checked_integer(number, result)
    }

    fn numerics(self, a: &Numeric, b: &Numeric) -> Result<Numeric> {
        match self {
            Add => a.add(b),
            Subtract => a.add(&b.negate()),
            Multiply => a.multiply(b),
            Divide => a.divide(b),
            Remainder => a.remainder(b),
        }
    }

    fn floats(self, a: f64, b: f64) -> Result<f64> {
        let result = match self {
            Divide | Remainder if b == 0.0 && !a.is_nan() => return Err(division_by_zero()),
            Add => a + b,
            Subtract => a - b,
            Multiply => a * b,
            Divide => a / b,
            Remainder => a % b,
        };
        let underflow = matches!(self, Multiply | Divide) && result == 0.0 && a != 0.0 && b != 0.0;
        let lost = a.is_finite() && b.is_finite() && (result.is_infinite() || underflow);
        if lost { Err(overflow("floating-point result")) } else { Ok(result) }
    }

    /// `None` if the operands are the other way round.
    fn temporal(self, left: &Value, right: &Value) -> Option<Result<Value>> {
        let sign: i8 = if self == Subtract { -1 } else { 1 };
        let signed = |interval: &Interval| Interval::default().add(*interval, sign.into());
        let around_the_clock = |time: &i64, interval: &Interval| {
            interval.within_day().map(|micros| (time % DAY_MICROS + i64::from(sign) * micros).rem_euclid(DAY_MICROS))
        };
        let infinite = |days: &i32| calendar::is_infinite_date(*days);
        Some(match (left, right) {
            (Value::Date(days), Value::Integer(_)) if infinite(days) => Ok(left.clone()),
            (Value::Date(days), Value::Integer(count)) => {
                calendar::date(count.saturating_mul(sign.into()).saturating_add((*days).into())).map(Value::Date)
            }
            (Value::Date(a), Value::Date(b)) if infinite(a) || infinite(b) => {
                Err(ValueError::invalid("cannot subtract infinite dates"))
            }
            (Value::Date(a), Value::Date(b)) => Ok(Value::Integer(i64::from(*a) - i64::from(*b))),
            (Value::Date(days), Value::TimeTz(..)) if infinite(days) => {
                calendar::date_to_timestamp(*days).map(Value::TimestampTz)
            }
            (Value::Date(days), Value::TimeTz(time, offset)) => {
                let utc = time.saturating_sub(i64::from(*offset) * calendar::SECOND_MICROS);
                calendar::timestamp((*days).into(), utc).map(Value::TimestampTz)
            }
            (Value::Timestamp(a), Value::Timestamp(b)) | (Value::TimestampTz(a), Value::TimestampTz(b)) => {
                Interval::between(*a, *b).map(Value::Interval)
            }
            (Value::Timestamp(at), Value::Interval(by)) => {
                signed(by).and_then(|by| by.after(*at)).map(Value::Timestamp)
            }
            (Value::TimestampTz(at), Value::Interval(by)) => {
                signed(by).and_then(|by| by.after(*at)).map(Value::TimestampTz)
            }
            (Value::Time(a), Value::Time(b)) => Ok(Value::Interval(Interval::from_micros(a.saturating_sub(*b)))),
            (Value::Time(time), Value::Interval(by)) => around_the_clock(time, by).map(Value::Time),
            (Value::TimeTz(time, zone), Value::Interval(by)) => {
                around_the_clock(time, by).map(|time| Value::TimeTz(time, *zone))
            }
            (Value::Interval(a), Value::Interval(b)) => a.add(*b, sign.into()).map(Value::Interval),
            (Value::Interval(_), Value::Double(factor)) if self == Divide && *factor == 0.0 => Err(division_by_zero()),
            (Value::Interval(interval), Value::Double(factor)) => {
                interval.scale(|part| if self == Divide { part / factor } else { part * factor }).map(Value::Interval)
            }
            _ => return None,
        })
    }
}

/// The type in which an operator combines two numbers. A `real` stays one only beside another `real`.
pub(super) fn common_number(left: &DataType, right: &DataType) -> Option<DataType> {
    let wider = if left.number_rank()? >= right.number_rank()? { left } else { right };
    Some(if *wider == DataType::Real && left != right { DataType::Double } else { wider.unconstrained() })
}

pub(super) fn negate(value: Value, data_type: &DataType) -> Result<Value> {
    Ok(match value {
        Value::Integer(number) => Value::checked_integer(number.checked_neg(), data_type)?,
        Value::Real(number) => Value::Real(-number),
        Value::Double(number) => Value::Double(-number),
        Value::Numeric(number) => Value::Numeric(number.negate()),
        Value::Interval(interval) => Value::Interval(interval.negate()?),
        other => other,
    })
}
