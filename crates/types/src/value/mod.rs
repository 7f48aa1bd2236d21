//! Values of every column type, read and printed as PostgreSQL 15 does with `TimeZone = UTC` and `DateStyle = ISO`.

pub(crate) mod array;
pub(crate) mod calendar;
mod cast;
pub(crate) mod datetime;
pub(crate) mod error;
mod float;
mod geometry;
mod interval;
mod interval_text;
mod json;
mod key;
mod network;
mod notation;
pub(crate) mod numeric;
mod range;
mod scalar;
mod typmod;
mod zone;

use std::fmt;
use std::mem::discriminant;

pub use array::ArrayValue;
pub use cast::CastContext;
use error::{Result, bad_syntax, check_size};
pub use error::{ValueError, postgres_message};
pub use interval::Interval;
pub use key::{encode_key, row_hash};
pub use network::Network;
pub use notation::{DateOrder, Notation};
pub use numeric::Numeric;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
pub use zone::Zone;

use crate::{DataType, Expr};

/// One value of a column.
///
/// `==` asks whether two values are the same in every respect, so NaN equals NaN and 1.0 differs from 1.00. SQL's
/// equality is [`Value::compare`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    Null,
    Boolean(bool),
    /// `smallint`, `integer` or `bigint`.
    Integer(i64),
    Real(#[serde(with = "float::as_text")] f32),
    Double(#[serde(with = "float::as_text")] f64),
    Numeric(Numeric),
    /// Cents.
    Money(i64),
    /// `text` or `varchar`.
    Text(String),
    /// `char(n)`, padded. Trailing spaces do not count in comparisons.
    Char(String),
    Bytea(Vec<u8>),
    /// Days since 2000-01-01. The least and greatest numbers are the infinities.
    Date(i32),
    /// Microseconds since midnight.
    Time(i64),
    /// Microseconds since local midnight, and seconds east of UTC.
    TimeTz(i64, i32),
    /// Microseconds since 2000-01-01. The least and greatest numbers are the infinities.
    Timestamp(i64),
    /// Like `Timestamp`, in UTC.
    TimestampTz(i64),
    Interval(Interval),
    Uuid(Uuid),
    /// The text as given.
    Json(String),
    /// The canonical text.
    Jsonb(String),
    Inet(Network),
    Cidr(Network),
    MacAddr([u8; 6]),
    /// Zeros and ones.
    Bits(String),
    Opaque(String),
    /// The label's position in its type, and the label.
    Enum(u32, String),
    Array(Box<ArrayValue>),
}

impl Value {
    /// Reads PostgreSQL's text form, applying the type's length or precision as an INSERT does.
    pub fn parse(data_type: &DataType, text: &str) -> Result<Self> {
        Self::read(data_type, text, &Notation::SQL)
    }

    /// Like [`Self::parse`], in any notation.
    pub fn read(data_type: &DataType, text: &str, notation: &Notation) -> Result<Self> {
        Self::read_unconstrained(data_type, text, notation)?.constrain(data_type, CastContext::Assignment)
    }

    /// Reads text without applying the type's modifiers, although an interval's fields still say what `'5'` means.
    pub(crate) fn parse_unconstrained(data_type: &DataType, text: &str) -> Result<Self> {
        Self::read_unconstrained(data_type, text, &Notation::SQL)
    }

    fn read_unconstrained(data_type: &DataType, text: &str, notation: &Notation) -> Result<Self> {
        check_size(text.len())?;
        if text.contains('\0') {
            return Err(ValueError::invalid("text cannot hold a NUL character (\\u0000); use bytea"));
        }
        let syntax = || bad_syntax(data_type.unconstrained(), text);
        Ok(match data_type {
            DataType::Boolean => Self::Boolean(scalar::parse_boolean(text).ok_or_else(syntax)?),
            DataType::SmallInt | DataType::Integer | DataType::BigInt => {
                Self::Integer(scalar::parse_integer(data_type, text)?)
            }
            DataType::Real => Self::Real(float::parse(text)?),
            DataType::Double => Self::Double(float::parse(text)?),
            DataType::Numeric(_) => Self::Numeric(text.parse()?),
            DataType::Money => Self::Money(scalar::parse_money(text, notation)?),
            DataType::Text | DataType::Varchar(_) => Self::Text(text.to_owned()),
            DataType::Char(_) => Self::Char(text.to_owned()),
            DataType::Bytea => Self::Bytea(scalar::parse_bytea(text).ok_or_else(syntax)?),
            DataType::Date
            | DataType::Time(_)
            | DataType::TimeTz(_)
            | DataType::Timestamp(_)
            | DataType::TimestampTz(_) => datetime::parse(data_type, text, notation)?,
            DataType::Interval(fields, _) => Self::Interval(interval_text::parse(text, *fields)?),
            DataType::Uuid => Self::Uuid(scalar::parse_uuid(text).ok_or_else(syntax)?),
            DataType::Json => Self::Json(json::validate(text)?.to_owned()),
            DataType::Jsonb => Self::Jsonb(json::canonical(text)?),
            DataType::Inet => Self::Inet(Network::parse_inet(text).ok_or_else(syntax)?),
            DataType::Cidr => Self::Cidr(Network::parse_cidr(text)?),
            DataType::MacAddr => Self::MacAddr(network::parse_mac(text).ok_or_else(syntax)?),
            DataType::Bit(_) | DataType::VarBit(_) => Self::Bits(scalar::parse_bits(text).ok_or_else(syntax)?),
            DataType::Opaque(opaque) => Self::Opaque(match opaque.range_bound() {
                _ if notation.is_stored => text.to_owned(),
                Some(bound) => range::canonical(*opaque, &bound, text, notation)?,
                None => scalar::parse_opaque(*opaque, text).ok_or_else(syntax)?,
            }),
            DataType::Array(element) => {
                Self::Array(Box::new(ArrayValue::parse(&element.unconstrained(), text, notation)?))
            }
            DataType::Enum(reference) => match reference.labels.iter().position(|label| label == text) {
                Some(position) => Self::Enum(position as u32, text.to_owned()),
                None => return Err(ValueError::bad_value(format!("invalid input value for enum {data_type}"), text)),
            },
        })
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// PostgreSQL's text form, or `None` for NULL.
    pub fn to_text(&self) -> Option<String> {
        (!self.is_null()).then(|| self.to_string())
    }

    /// The literal `'text'::type` that evaluates to this value.
    pub fn to_expr(&self, data_type: &DataType) -> Expr {
        self.to_text().map_or(Expr::Null, Expr::String).cast(data_type.clone())
    }

    /// Roughly the bytes that the value holds beyond its own size.
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Text(text)
            | Self::Char(text)
            | Self::Json(text)
            | Self::Jsonb(text)
            | Self::Bits(text)
            | Self::Opaque(text) => text.len(),
            Self::Numeric(number) => number.as_str().len(),
            Self::Bytea(bytes) => bytes.len(),
            Self::Array(array) => array.elements().iter().map(Self::heap_bytes).sum(),
            _ => 0,
        }
    }
}

/// PostgreSQL's text form, and `NULL` for NULL.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Boolean(value) => f.write_str(if *value { "t" } else { "f" }),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Real(value) => f.write_str(&float::format(*value)),
            Self::Double(value) => f.write_str(&float::format(*value)),
            Self::Numeric(value) => f.write_str(value.as_str()),
            Self::Money(cents) => scalar::write_money(f, *cents),
            Self::Text(text)
            | Self::Char(text)
            | Self::Json(text)
            | Self::Jsonb(text)
            | Self::Bits(text)
            | Self::Opaque(text)
            | Self::Enum(_, text) => f.write_str(text),
            Self::Bytea(bytes) => scalar::write_bytea(f, bytes),
            Self::Date(days) => calendar::write_date(f, *days),
            Self::Time(micros) => calendar::write_clock(f, micros.unsigned_abs()),
            Self::TimeTz(micros, offset) => {
                calendar::write_clock(f, micros.unsigned_abs())?;
                calendar::write_offset(f, *offset)
            }
            Self::Timestamp(micros) => calendar::write_timestamp(f, *micros, ""),
            Self::TimestampTz(micros) => calendar::write_timestamp(f, *micros, "+00"),
            Self::Interval(interval) => write!(f, "{interval}"),
            Self::Uuid(uuid) => write!(f, "{uuid}"),
            Self::Inet(network) => f.write_str(&network.format(false)),
            Self::Cidr(network) => f.write_str(&network.format(true)),
            Self::MacAddr(bytes) => f.write_str(&bytes.map(|byte| format!("{byte:02x}")).join(":")),
            Self::Array(array) => write!(f, "{array}"),
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a == b,
            (Self::Text(a), Self::Text(b)) => a == b,
            _ => discriminant(self) == discriminant(other) && self.to_text() == other.to_text(),
        }
    }
}

impl Eq for Value {}

/// Trims what C's `isspace` matches, which is what PostgreSQL's input functions skip.
pub(crate) fn trim_space(text: &str) -> &str {
    text.trim_matches(is_space)
}

pub(crate) fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t'..='\r')
}

pub(crate) fn all_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Splits off a leading `+` or `-`, and says whether it was `-`.
pub(crate) fn split_sign(text: &str) -> (bool, &str) {
    (text.starts_with('-'), text.strip_prefix(['+', '-']).unwrap_or(text))
}

/// Splits after the longest prefix whose characters all match.
pub(crate) fn split_while(text: &str, matches: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !matches(c)).unwrap_or(text.len()))
}
