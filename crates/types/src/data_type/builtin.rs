//! The names and aliases of the built-in types, and the modifiers that each takes.

use super::{DataType, IntervalFields, OpaqueType, TypeName};
use crate::ValueError;

const MAX_STRING_CHARACTERS: i64 = 10_485_760;
const MAX_STRING_BITS: i64 = MAX_STRING_CHARACTERS * 8;
const MAX_NUMERIC_DIGITS: i64 = 1000;
const MAX_SECOND_DIGITS: i64 = 6;

impl TypeName {
    /// The built-in type of this name, arrays included, or `None` if the name is not built in.
    pub fn builtin(&self) -> Result<Option<DataType>, ValueError> {
        if self.schema.as_deref().is_some_and(|schema| schema != "pg_catalog") {
            return Ok(None);
        }
        let element = DataType::builtin(&self.name, &self.modifiers)?;
        Ok(if self.array_dimensions > 0 { element.map(DataType::array) } else { element })
    }
}

impl DataType {
    /// The built-in type of a lower-case name or alias, or `None`. `serial` and its kin are not types.
    pub fn builtin(name: &str, modifiers: &[i64]) -> Result<Option<Self>, ValueError> {
        let length = |limit| length(name, modifiers, limit);
        let precision = || second_digits(name, modifiers);
        Ok(Some(match name {
            "numeric" | "decimal" | "dec" => Self::Numeric(numeric(modifiers)?),
            "float" => match length(53)? {
                Some(..=24) => Self::Real,
                _ => Self::Double,
            },
            "varchar"
            | "character varying"
            | "char varying"
            | "nchar varying"
            | "national character varying"
            | "national char varying" => Self::Varchar(length(MAX_STRING_CHARACTERS)?),
            "char" | "character" | "nchar" | "national character" | "national char" => {
                Self::Char(length(MAX_STRING_CHARACTERS)?.or(Some(1)))
            }
            "bpchar" => Self::Char(length(MAX_STRING_CHARACTERS)?),
            "bit" => Self::Bit(length(MAX_STRING_BITS)?.or(Some(1))),
            "\"bit\"" => Self::Bit(length(MAX_STRING_BITS)?),
            "varbit" | "bit varying" => Self::VarBit(length(MAX_STRING_BITS)?),
            "time" | "time without time zone" => Self::Time(precision()?),
            "timetz" | "time with time zone" => Self::TimeTz(precision()?),
            "timestamp" | "timestamp without time zone" => Self::Timestamp(precision()?),
            "timestamptz" | "timestamp with time zone" => Self::TimestampTz(precision()?),
            "interval" => Self::Interval(None, precision()?),
            _ => match (name.strip_prefix("interval ").and_then(IntervalFields::from_name), unmodified(name)) {
                (Some(fields), _) if modifiers.is_empty() || name.ends_with("second") => {
                    Self::Interval(Some(fields), precision()?)
                }
                (None, Some(plain)) if modifiers.is_empty() => plain,
                (None, None) => return Ok(None),
                _ => return Err(ValueError::invalid(format!("type modifier is not allowed for type {name}"))),
            },
        }))
    }
}

fn unmodified(name: &str) -> Option<DataType> {
    Some(match name {
        "boolean" | "bool" => DataType::Boolean,
        "smallint" | "int2" => DataType::SmallInt,
        "integer" | "int" | "int4" => DataType::Integer,
        "bigint" | "int8" => DataType::BigInt,
        "real" | "float4" => DataType::Real,
        "double precision" | "float8" => DataType::Double,
        "money" => DataType::Money,
        "text" => DataType::Text,
        "bytea" => DataType::Bytea,
        "date" => DataType::Date,
        "uuid" => DataType::Uuid,
        "json" => DataType::Json,
        "jsonb" => DataType::Jsonb,
        "inet" => DataType::Inet,
        "cidr" => DataType::Cidr,
        "macaddr" => DataType::MacAddr,
        _ => DataType::Opaque(OpaqueType::from_name(name)?),
    })
}

fn length(name: &str, modifiers: &[i64], limit: i64) -> Result<Option<u32>, ValueError> {
    match modifiers {
        [] => Ok(None),
        [length] if (1..=limit).contains(length) => Ok(Some(*length as u32)),
        _ => Err(ValueError::invalid(format!("type {name} takes one length, from 1 to {limit}"))),
    }
}

/// Like PostgreSQL, reduces a precision above the maximum.
fn second_digits(name: &str, modifiers: &[i64]) -> Result<Option<u8>, ValueError> {
    match modifiers {
        [] => Ok(None),
        [digits] if *digits >= 0 => Ok(Some(MAX_SECOND_DIGITS.min(*digits) as u8)),
        _ => Err(ValueError::invalid(format!("type {name} takes one precision, from 0 to {MAX_SECOND_DIGITS}"))),
    }
}

fn numeric(modifiers: &[i64]) -> Result<Option<(u16, i16)>, ValueError> {
    let limit = MAX_NUMERIC_DIGITS;
    match *modifiers {
        [] => Ok(None),
        [precision] => numeric(&[precision, 0]),
        [precision, scale] if (1..=limit).contains(&precision) && (-limit..=limit).contains(&scale) => {
            Ok(Some((precision as u16, scale as i16)))
        }
        _ => Err(ValueError::invalid(format!(
            "type numeric takes a precision from 1 to {limit} and a scale from -{limit} to {limit}"
        ))),
    }
}
