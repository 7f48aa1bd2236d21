//! Equality and order: comparison, the key encoding and the row hash.
//!
//! Keys are stored by datanodes and hashes place rows, so neither may ever change for an existing type.

use std::cmp::Ordering;

use super::calendar::SECOND_MICROS;
use super::{Numeric, Value, json};

const END: u8 = 0;
const PRESENT: u8 = 1;
const NULL: u8 = 2;

/// Encodes values so that keys are equal exactly when PostgreSQL finds the values equal, NULL being equal to NULL.
///
/// Keys also sort as [`Value::compare`] does, except that enums sort by label: adding a label must not change keys.
pub fn encode_key<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<u8> {
    let mut key = Vec::new();
    values.into_iter().for_each(|value| value.encode(&mut key));
    key
}

/// The hash that places a row, over its partition columns in order. docs/datanodes.md specifies it.
pub fn row_hash<'a>(values: impl IntoIterator<Item = &'a Value>) -> u64 {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    let mut feed = |bytes: &[u8]| {
        hash = bytes.iter().fold(hash, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
    };
    for value in values {
        if !value.is_null() {
            feed(&[PRESENT]);
            feed(value.hashed_text().as_bytes());
        }
        feed(&[END]);
    }
    // FNV-1a mixes its low bits poorly, and those pick the partition.
    for multiplier in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53] {
        hash = (hash ^ hash >> 33).wrapping_mul(multiplier);
    }
    hash ^ hash >> 33
}

impl Value {
    /// Orders two values of one type as PostgreSQL does in the C collation, with NULL last and NaN above every number.
    /// Opaque and `jsonb` values get a consistent order that is not PostgreSQL's.
    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(b),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Enum(a, _), Self::Enum(b, _)) => a.cmp(b),
            (Self::Array(a), Self::Array(b)) => {
                let unequal = a.elements().iter().zip(b.elements()).map(|(a, b)| a.compare(b)).find(|o| o.is_ne());
                unequal.unwrap_or_else(|| encode_key([self]).cmp(&encode_key([other])))
            }
            _ => encode_key([self]).cmp(&encode_key([other])),
        }
    }

    fn hashed_text(&self) -> String {
        match self {
            Self::Real(number) => format!("{:016x}", canonical_bits((*number).into())),
            Self::Double(number) => format!("{:016x}", canonical_bits(*number)),
            Self::Numeric(number) => number.without_trailing_zeros().as_str().to_owned(),
            Self::Char(text) => text.trim_end_matches(' ').to_owned(),
            Self::Interval(interval) => interval.total_micros().to_string(),
            _ => self.to_string(),
        }
    }

    /// No value's encoding is a prefix of another's of the same type.
    fn encode(&self, key: &mut Vec<u8>) {
        key.push(if self.is_null() { NULL } else { PRESENT });
        match self {
            Self::Null => {}
            Self::Boolean(value) => key.push((*value).into()),
            Self::Integer(number)
            | Self::Money(number)
            | Self::Time(number)
            | Self::Timestamp(number)
            | Self::TimestampTz(number) => encode_integer(*number, key),
            Self::Date(days) => encode_integer((*days).into(), key),
            Self::Real(number) => encode_float((*number).into(), key),
            Self::Double(number) => encode_float(*number, key),
            Self::Numeric(number) => encode_numeric(number, key),
            Self::Text(text) | Self::Json(text) | Self::Bits(text) | Self::Opaque(text) | Self::Enum(_, text) => {
                encode_bytes(text.as_bytes(), key);
            }
            Self::Char(text) => encode_bytes(text.trim_end_matches(' ').as_bytes(), key),
            Self::Bytea(bytes) => encode_bytes(bytes, key),
            Self::Jsonb(text) => encode_bytes(json::comparable(text).as_bytes(), key),
            Self::TimeTz(micros, offset) => {
                encode_integer(micros.saturating_sub(i64::from(*offset) * SECOND_MICROS), key);
                encode_integer(-i64::from(*offset), key);
            }
            Self::Interval(interval) => key.extend((interval.total_micros() ^ i128::MIN).to_be_bytes()),
            Self::Uuid(uuid) => key.extend(uuid.as_bytes()),
            Self::Inet(network) | Self::Cidr(network) => network.encode(key),
            Self::MacAddr(bytes) => key.extend(bytes),
            Self::Array(array) => {
                array.elements().iter().for_each(|element| element.encode(key));
                key.extend([END, array.dimensions().len() as u8]);
                array.dimensions().iter().for_each(|(_, length)| encode_integer(*length as i64, key));
                array.dimensions().iter().for_each(|(lower, _)| encode_integer((*lower).into(), key));
            }
        }
    }
}

fn encode_integer(number: i64, key: &mut Vec<u8>) {
    key.extend((number ^ i64::MIN).to_be_bytes());
}

/// The bits of a float, with one NaN and one zero.
fn canonical_bits(number: f64) -> u64 {
    if number.is_nan() { 0x7ff8 << 48 } else { (number + 0.0).to_bits() }
}

fn encode_float(number: f64, key: &mut Vec<u8>) {
    let bits = canonical_bits(number);
    key.extend(if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }.to_be_bytes());
}

fn encode_numeric(number: &Numeric, key: &mut Vec<u8>) {
    let magnitude = number.scientific();
    key.push(match (number.is_finite(), number.is_negative()) {
        (false, true) => 0,
        (true, true) => 1,
        (true, false) => 2 + u8::from(magnitude.is_some()),
        (false, false) => 4 + u8::from(number.is_nan()),
    });
    if let Some((exponent, digits)) = magnitude {
        let start = key.len();
        encode_integer(exponent, key);
        key.extend(digits.bytes().chain([END]));
        if number.is_negative() {
            key[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }
}

fn encode_bytes(bytes: &[u8], key: &mut Vec<u8>) {
    for byte in bytes {
        key.push(*byte);
        if *byte == END {
            key.push(0xff);
        }
    }
    key.extend([END, END]);
}
