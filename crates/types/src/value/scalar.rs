//! The text forms of the simple types: booleans, integers, money, bytes, UUIDs and bit strings.

use std::fmt::{self, Write};

use uuid::Uuid;

use super::error::{Result, bad_range, bad_syntax};
use super::{Notation, Numeric, ValueError, all_digits, geometry, is_space, split_sign, trim_space};
use crate::{DataType, OpaqueType};

const NAME_BYTES: usize = 63;

/// Any prefix of a word will do, as long as it is not ambiguous.
pub(super) fn parse_boolean(text: &str) -> Option<bool> {
    match trim_space(text).to_ascii_lowercase().as_str() {
        "t" | "tr" | "tru" | "true" | "y" | "ye" | "yes" | "on" | "1" => Some(true),
        "f" | "fa" | "fal" | "fals" | "false" | "n" | "no" | "of" | "off" | "0" => Some(false),
        _ => None,
    }
}

pub(super) fn parse_integer(data_type: &DataType, text: &str) -> Result<i64> {
    let number = trim_space(text);
    let (_, digits) = split_sign(number);
    if digits.is_empty() || !all_digits(digits) {
        return Err(bad_syntax(data_type, text));
    }
    number.parse().ok().filter(|number| data_type.holds_integer(*number)).ok_or_else(|| bad_range(data_type, text))
}

/// Reads an amount in the C locale: `-$1,234.56` or `(1234.56)`.
pub(super) fn parse_money(text: &str, notation: &Notation) -> Result<i64> {
    let decoration = |c| is_space(c) || matches!(c, '$' | '+' | '-');
    let amount = text.trim_start_matches(|c| decoration(c) || c == '(').trim_end_matches(|c| decoration(c) || c == ')');
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    if notation.is_strict && whole.split(',').skip(1).any(|group| group.len() != 3) {
        return Err(ValueError::bad_value("ambiguous amount, whose comma may be a decimal one (write a point)", text));
    }
    let whole = whole.replace(',', "");
    if !all_digits(&whole) || !all_digits(fraction) {
        return Err(bad_syntax("money", text));
    }
    let sign = if text.contains(['-', '(']) { "-" } else { "" };
    let cents: Numeric = format!("{sign}0{whole}.{fraction}e2").parse()?;
    cents.to_integer().ok_or_else(|| bad_range("money", text))
}

pub(super) fn write_money(f: &mut fmt::Formatter<'_>, cents: i64) -> fmt::Result {
    f.write_str(if cents < 0 { "-$" } else { "$" })?;
    let whole = (cents.unsigned_abs() / 100).to_string();
    for (index, digit) in whole.chars().enumerate() {
        if index > 0 && (whole.len() - index).is_multiple_of(3) {
            f.write_char(',')?;
        }
        f.write_char(digit)?;
    }
    write!(f, ".{:02}", cents.unsigned_abs() % 100)
}

fn hex_byte(high: char, low: char) -> Option<u8> {
    Some((high.to_digit(16)? << 4 | low.to_digit(16)?) as u8)
}

/// Reads the hex format (`\x00ff`) or the escape format (`a\\b\000`).
pub(super) fn parse_bytea(text: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(hex) = text.strip_prefix("\\x") {
        let mut digits = hex.chars();
        while let Some(high) = digits.find(|c| !matches!(c, ' ' | '\t' | '\n' | '\r')) {
            bytes.push(hex_byte(high, digits.next()?)?);
        }
        return Some(bytes);
    }
    let mut rest = text.as_bytes();
    loop {
        let (byte, after) = match rest {
            [] => return Some(bytes),
            [b'\\', b'\\', after @ ..] => (b'\\', after),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', after @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), after)
            }
            [b'\\', ..] => return None,
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

pub(super) fn write_bytea(f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    f.write_str("\\x")?;
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
}

/// Braces are optional, and so is a hyphen after any group of four digits.
pub(super) fn parse_uuid(text: &str) -> Option<Uuid> {
    let bare = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text);
    let mut digits = bare.chars().peekable();
    let mut bytes = [0; 16];
    for (index, byte) in bytes.iter_mut().enumerate() {
        if index > 0 && index.is_multiple_of(2) {
            digits.next_if_eq(&'-');
        }
        *byte = hex_byte(digits.next()?, digits.next()?)?;
    }
    digits.next().is_none().then(|| Uuid::from_bytes(bytes))
}

/// Reads `0101`, `b0101` or `x5`.
pub(super) fn parse_bits(text: &str) -> Option<String> {
    if let Some(hex) = text.strip_prefix(['x', 'X']) {
        return hex.chars().map(|digit| Some(format!("{:04b}", digit.to_digit(16)?))).collect();
    }
    let bits = text.strip_prefix(['b', 'B']).unwrap_or(text);
    bits.bytes().all(|bit| matches!(bit, b'0' | b'1')).then(|| bits.to_owned())
}

/// Keeps the text, except for the types whose rules are short.
pub(super) fn parse_opaque(opaque: OpaqueType, text: &str) -> Option<String> {
    match opaque {
        OpaqueType::Oid => {
            let number: i64 = trim_space(text).parse().ok()?;
            (i64::from(i32::MIN)..=i64::from(u32::MAX)).contains(&number).then(|| (number as u32).to_string())
        }
        OpaqueType::Name => (0..=NAME_BYTES).rev().find_map(|end| text.get(..end)).map(str::to_owned),
        // One byte, in octal if it is not ASCII.
        OpaqueType::Char => {
            let escaped = parse_bytea(text).filter(|_| text.len() == 4 && text.get(1..).is_some_and(all_digits));
            Some(match escaped.as_deref().unwrap_or(text.as_bytes()) {
                [] | [0, ..] => String::new(),
                [byte, ..] if byte.is_ascii() => char::from(*byte).to_string(),
                [byte, ..] => format!("\\{byte:o}"),
            })
        }
        OpaqueType::PgLsn => {
            let half = |digits: &str| {
                let is_hex = digits.len() <= 8 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
                u32::from_str_radix(digits, 16).ok().filter(|_| is_hex)
            };
            let (high, low) = text.split_once('/')?;
            Some(format!("{:X}/{:X}", half(high)?, half(low)?))
        }
        OpaqueType::MacAddr8 => {
            let mut bytes = parse_bytea(&format!("\\x{}", trim_space(text).replace([':', '-', '.'], " ")))?;
            if bytes.len() == 6 {
                bytes.splice(3..3, [0xff, 0xfe]);
            }
            (bytes.len() == 8).then(|| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":"))
        }
        _ if geometry::is_shape(opaque) => geometry::canonical(opaque, text),
        _ => Some(text.to_owned()),
    }
}
