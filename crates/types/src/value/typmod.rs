//! Fits a value to the length or precision of its type.

use super::calendar::round_micros;
use super::error::Result;
use super::{CastContext, Value, ValueError};
use crate::DataType;

impl Value {
    /// Rounds and pads. An explicit cast cuts what is too long; the other contexts refuse it.
    pub(crate) fn constrain(self, data_type: &DataType, context: CastContext) -> Result<Self> {
        let cut = context == CastContext::Explicit;
        Ok(match (self, data_type) {
            (Self::Numeric(number), DataType::Numeric(Some((precision, scale)))) => {
                Self::Numeric(number.constrain(*precision, *scale)?)
            }
            (Self::Text(text), DataType::Varchar(Some(length))) => Self::Text(shorten(text, *length, cut, data_type)?),
            (Self::Char(text), DataType::Char(Some(length))) => {
                Self::Char(pad(shorten(text, *length, cut, data_type)?, *length, " "))
            }
            (Self::Bits(bits), DataType::Bit(Some(length))) if !cut && bits.len() != *length as usize => {
                let message = format!("bit string length {} does not match type {data_type}", bits.len());
                return Err(ValueError::invalid(message));
            }
            (Self::Bits(bits), DataType::Bit(Some(length))) => {
                Self::Bits(pad(shorten(bits, *length, cut, data_type)?, *length, "0"))
            }
            (Self::Bits(bits), DataType::VarBit(Some(length))) => Self::Bits(shorten(bits, *length, cut, data_type)?),
            (Self::Time(micros), DataType::Time(digits)) => Self::Time(round_micros(micros, *digits)),
            (Self::TimeTz(micros, zone), DataType::TimeTz(digits)) => Self::TimeTz(round_micros(micros, *digits), zone),
            (Self::Timestamp(micros), DataType::Timestamp(digits)) => Self::Timestamp(round_micros(micros, *digits)),
            (Self::TimestampTz(micros), DataType::TimestampTz(digits)) => {
                Self::TimestampTz(round_micros(micros, *digits))
            }
            (Self::Interval(interval), DataType::Interval(fields, digits)) => {
                Self::Interval(interval.constrain(*fields, *digits))
            }
            (Self::Array(array), DataType::Array(element)) => {
                Self::Array(Box::new(array.try_map(element, |value| value.constrain(element, context))?))
            }
            (value, _) => value,
        })
    }
}

/// Excess spaces are always cut, as the SQL standard asks.
fn shorten(mut text: String, length: u32, cut: bool, data_type: &DataType) -> Result<String> {
    if let Some((end, _)) = text.char_indices().nth(length as usize) {
        if !cut && text[end..].bytes().any(|byte| byte != b' ') {
            return Err(ValueError::invalid(format!("value too long for type {data_type}")));
        }
        text.truncate(end);
    }
    Ok(text)
}

fn pad(text: String, length: u32, filler: &str) -> String {
    let missing = (length as usize).saturating_sub(text.chars().count());
    text + &filler.repeat(missing)
}
