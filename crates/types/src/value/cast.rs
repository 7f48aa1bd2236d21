//! Which casts exist, in which context, and what they do. This follows PostgreSQL's `pg_cast`.

use super::calendar::{self, DAY_MICROS};
use super::error::{Result, overflow};
use super::{Interval, Numeric, Value, ValueError, encode_key, float};
use crate::{DataType, OpaqueType};

/// Where a cast happens. Each context allows all that the ones before it allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CastContext {
    /// An operand or argument.
    Implicit,
    /// A value stored in a column.
    Assignment,
    /// `CAST` or `::`.
    Explicit,
}

impl DataType {
    pub fn can_cast(&self, to: &Self, context: CastContext) -> bool {
        self.cast_context(to).is_some_and(|needed| needed <= context)
    }

    /// Whether the types differ at most in their modifiers.
    pub(crate) fn same_base(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Array(a), Self::Array(b)) => a.same_base(b),
            (Self::Enum(a), Self::Enum(b)) => a.id == b.id,
            _ => self.unconstrained() == other.unconstrained(),
        }
    }

    /// A number type casts implicitly to those of higher rank.
    pub(crate) fn number_rank(&self) -> Option<u8> {
        match self {
            Self::SmallInt => Some(0),
            Self::Integer => Some(1),
            Self::BigInt => Some(2),
            Self::Numeric(_) => Some(3),
            Self::Real => Some(4),
            Self::Double => Some(5),
            _ => None,
        }
    }

    pub(crate) fn holds_integer(&self, number: i64) -> bool {
        self.integer_range().is_some_and(|(least, greatest)| (least..=greatest).contains(&number))
    }

    fn cast_context(&self, to: &Self) -> Option<CastContext> {
        use CastContext::*;
        use DataType::*;
        use OpaqueType::{MacAddr8, Name, Oid, RegClass};
        if let (Some(from), Some(to)) = (self.number_rank(), to.number_rank()) {
            return Some(if from <= to { Implicit } else { Assignment });
        }
        Some(match (self, to) {
            _ if self.same_base(to) => Implicit,
            (Array(from), Array(to)) => return from.cast_context(to),
            (Text | Varchar(_) | Char(_), Text | Varchar(_) | Char(_) | Opaque(Name))
            | (Opaque(Name), Text)
            | (Text | Varchar(_), Opaque(RegClass))
            | (SmallInt | Integer | BigInt, Opaque(Oid))
            | (Date, Timestamp(_) | TimestampTz(_))
            | (Timestamp(_), TimestampTz(_))
            | (Time(_), TimeTz(_) | Interval(..))
            | (Cidr, Inet)
            | (MacAddr, Opaque(MacAddr8))
            | (Bit(_), VarBit(_))
            | (VarBit(_), Bit(_)) => Implicit,
            (Text | Varchar(_) | Char(_), Opaque(OpaqueType::Char))
            | (_, Text | Varchar(_) | Char(_) | Opaque(Name))
            | (Integer | BigInt | Numeric(_), Money)
            | (Money, Numeric(_))
            | (Opaque(Oid), Integer | BigInt)
            | (Timestamp(_), Date | Time(_))
            | (TimestampTz(_), Date | Time(_) | TimeTz(_) | Timestamp(_))
            | (TimeTz(_) | Interval(..), Time(_))
            | (Json, Jsonb)
            | (Jsonb, Json)
            | (Inet, Cidr) => Assignment,
            (Text | Varchar(_) | Char(_) | Opaque(Name), _)
            | (Integer | Jsonb, Boolean)
            | (Boolean, Integer)
            | (Integer | BigInt, Bit(_))
            | (Bit(_), Integer | BigInt) => Explicit,
            (Jsonb, _) if to.number_rank().is_some() => Explicit,
            _ => return None,
        })
    }
}

fn no_cast(from: &DataType, to: &DataType) -> ValueError {
    ValueError::invalid(format!("cannot cast type {from} to {to}"))
}

impl Value {
    /// Casts a value of type `from`.
    pub fn cast(&self, from: &DataType, to: &DataType, context: CastContext) -> Result<Self> {
        if !from.can_cast(to, context) {
            return Err(no_cast(from, to));
        }
        self.clone().convert(from, to)?.constrain(to, context)
    }

    /// Refuses a `stored` value of type `to` from which this one, of type `from`, cannot be got back. It was then rounded
    /// or cut, and another value might have come to the same.
    pub fn check_kept(&self, from: &DataType, stored: &Self, to: &DataType) -> Result<()> {
        let is_same = |back: Result<Self>| back.is_ok_and(|back| encode_key([&back]) == encode_key([self]));
        let is_kept = *to.element() == DataType::Jsonb
            || is_same(stored.cast(to, from, CastContext::Explicit))
            || is_same(Self::parse(from, &stored.to_string()));
        is_kept.then_some(()).ok_or_else(|| ValueError::invalid(format!("type {to} would round or cut a {from} value")))
    }

    /// Changes the type, leaving the target's length or precision to [`Value::constrain`].
    pub(crate) fn convert(self, from: &DataType, to: &DataType) -> Result<Self> {
        Ok(match (self, to) {
            (Self::Null, _) => Self::Null,
            (Self::Array(array), DataType::Array(element)) => {
                Self::Array(Box::new(array.try_map(element, |value| value.convert(from.element(), element))?))
            }
            // The enum may have gained labels, and with them new positions.
            (Self::Enum(_, label), _) => Self::parse_unconstrained(to, &label)?,
            (value, _) if from.same_base(to) => value,
            (value, DataType::Text | DataType::Varchar(_)) => Self::Text(value.into_string(true)),
            (value, DataType::Char(_)) => Self::Char(value.into_string(false)),
            (Self::Char(text), DataType::Opaque(OpaqueType::Name)) => Self::parse(to, text.trim_end_matches(' '))?,
            (Self::Text(text) | Self::Char(text), _) => Self::parse_unconstrained(&to.unconstrained(), &text)?,
            (value, DataType::Opaque(OpaqueType::Name)) => Self::parse(to, &value.to_string())?,
            (Self::Boolean(value), _) => Self::Integer(value.into()),
            (Self::Integer(number), _) => from_integer(number, from, to)?,
            (Self::Real(number), DataType::Numeric(_)) => Self::Numeric(float::to_numeric(number)?),
            (Self::Real(number), _) => from_double(number.into(), to)?,
            (Self::Double(number), _) => from_double(number, to)?,
            (Self::Numeric(number), _) => from_numeric(number, to)?,
            (Self::Money(cents), _) => Self::Numeric(format!("{cents}e-2").parse()?),
            (Self::Date(days), _) => from_timestamp(calendar::date_to_timestamp(days)?, to),
            (Self::Timestamp(micros) | Self::TimestampTz(micros), _) => from_timestamp(micros, to),
            (Self::Time(micros), DataType::TimeTz(_)) => Self::TimeTz(micros, 0),
            (Self::Time(micros), _) => Self::Interval(Interval::from_micros(micros)),
            (Self::TimeTz(micros, _), _) => Self::Time(micros),
            (Self::Interval(interval), _) => Self::Time(interval.within_day()?),
            (Self::Jsonb(text), _) if *to != DataType::Json => from_jsonb(&text, to)?,
            (Self::Inet(network), _) => Self::Cidr(network.masked()),
            (Self::Cidr(network), _) => Self::Inet(network),
            (Self::MacAddr([a, b, c, d, e, f]), _) => {
                Self::Opaque([a, b, c, 0xff, 0xfe, d, e, f].map(|byte| format!("{byte:02x}")).join(":"))
            }
            (Self::Bits(bits), DataType::Integer | DataType::BigInt) => from_bits(&bits, to)?,
            (Self::Opaque(oid), DataType::Integer) if *from == DataType::Opaque(OpaqueType::Oid) => {
                Self::Integer((oid.parse::<u32>().map_err(|_| overflow(to))? as i32).into())
            }
            (value, _) => Self::parse_unconstrained(&to.unconstrained(), &value.to_string())?,
        })
    }

    /// The result of a cast to a string type, which for a few types is not their text form.
    fn into_string(self, trim_padding: bool) -> String {
        match self {
            Self::Char(text) if trim_padding => text.trim_end_matches(' ').to_owned(),
            Self::Text(text) | Self::Char(text) => text,
            Self::Boolean(value) => value.to_string(),
            Self::Inet(network) => network.format(true),
            other => other.to_string(),
        }
    }

    /// An integer of the given type, from arithmetic that may have overflowed.
    pub(crate) fn checked_integer(number: Option<i64>, data_type: &DataType) -> Result<Self> {
        number.filter(|number| data_type.holds_integer(*number)).map(Self::Integer).ok_or_else(|| overflow(data_type))
    }
}

fn from_integer(number: i64, from: &DataType, to: &DataType) -> Result<Value> {
    Ok(match to {
        DataType::Boolean => Value::Boolean(number != 0),
        DataType::Real => Value::Real(number as f32),
        DataType::Double => Value::Double(number as f64),
        DataType::Numeric(_) | DataType::Money => from_numeric(number.into(), to)?,
        DataType::Bit(length) => {
            let bit = |index: u32| if number >> index.min(63) & 1 == 1 { '1' } else { '0' };
            Value::Bits((0..length.unwrap_or(1)).rev().map(bit).collect())
        }
        DataType::Opaque(_) if number < 0 && *from == DataType::BigInt => return Err(overflow(to)),
        DataType::Opaque(_) => Value::parse(to, &number.to_string())?,
        _ => Value::checked_integer(Some(number), to)?,
    })
}

fn from_double(number: f64, to: &DataType) -> Result<Value> {
    match to {
        DataType::Double => Ok(Value::Double(number)),
        DataType::Numeric(_) => float::to_numeric(number).map(Value::Numeric),
        DataType::Real => {
            let narrow = number as f32;
            let lost = narrow.is_infinite() != number.is_infinite() || (narrow == 0.0) != (number == 0.0);
            if lost { Err(overflow(to)) } else { Ok(Value::Real(narrow)) }
        }
        _ => {
            let rounded = (!number.is_nan()).then_some(number.round_ties_even() as i128);
            Value::checked_integer(rounded.and_then(|rounded| rounded.try_into().ok()), to)
        }
    }
}

fn from_numeric(number: Numeric, to: &DataType) -> Result<Value> {
    match to {
        DataType::Numeric(_) => Ok(Value::Numeric(number)),
        DataType::Real | DataType::Double => Value::parse(to, number.as_str()),
        DataType::Money => number.multiply(&100.into())?.to_integer().map(Value::Money).ok_or_else(|| overflow(to)),
        _ => Value::checked_integer(number.to_integer(), to),
    }
}

fn from_timestamp(micros: i64, to: &DataType) -> Value {
    match to {
        DataType::Date => Value::Date(calendar::timestamp_to_date(micros)),
        DataType::Time(_) | DataType::TimeTz(_) if calendar::is_infinite(micros) => Value::Null,
        DataType::Time(_) => Value::Time(micros.rem_euclid(DAY_MICROS)),
        DataType::TimeTz(_) => Value::TimeTz(micros.rem_euclid(DAY_MICROS), 0),
        DataType::Timestamp(_) => Value::Timestamp(micros),
        _ => Value::TimestampTz(micros),
    }
}

fn from_jsonb(text: &str, to: &DataType) -> Result<Value> {
    match (text, text.parse(), to) {
        ("true" | "false", _, DataType::Boolean) => Ok(Value::Boolean(text == "true")),
        (_, Ok(number), _) if *to != DataType::Boolean => from_numeric(number, to),
        _ => Err(ValueError::bad_value(format!("cannot cast this jsonb value to type {to}"), text)),
    }
}

/// The bits are the integer's two's complement.
fn from_bits(bits: &str, to: &DataType) -> Result<Value> {
    let number = bits.bytes().fold(0u64, |number, bit| number << 1 | u64::from(bit == b'1'));
    match (to, bits.len()) {
        (DataType::Integer, ..=32) => Ok(Value::Integer((number as i32).into())),
        (DataType::BigInt, ..=64) => Ok(Value::Integer(number as i64)),
        _ => Err(overflow(to)),
    }
}
