//! The `json` and `jsonb` types, and values as the fields of a JSON row. Numbers never pass through a float.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::error::{Result, check_size};
use super::{Notation, Numeric, Value, ValueError, split_while};
use crate::{DataType, MAX_JSON_DEPTH};

impl Value {
    /// Reads a field of a JSON row. A string holds PostgreSQL's text form. Numbers and booleans may also be given
    /// bare, and so may the value of a `json` or `jsonb` column.
    pub fn from_json(data_type: &DataType, json: &RawValue) -> Result<Self> {
        let text = json.get();
        let is_number = matches!(data_type, DataType::Real | DataType::Double | DataType::Numeric(_) | DataType::Money)
            || data_type.is_integer();
        match (text.as_bytes().first(), data_type) {
            (Some(b'n'), _) => Ok(Self::Null),
            (Some(b'"'), _) => Self::read(data_type, &decode_string(text)?, &Notation::ROWS),
            (_, DataType::Json | DataType::Jsonb) | (Some(b't' | b'f'), DataType::Boolean) => {
                Self::parse(data_type, text)
            }
            // Money's own text form has no exponent.
            (Some(b'-' | b'0'..=b'9'), DataType::Money) => Self::parse(data_type, text.parse::<Numeric>()?.as_str()),
            // JSON has one kind of number, and data frames write a whole one as 1.0.
            (Some(b'-' | b'0'..=b'9'), _) if data_type.is_integer() => {
                Self::parse(data_type, text.strip_suffix(".0").unwrap_or(text))
            }
            (Some(b'-' | b'0'..=b'9'), _) if is_number => Self::parse(data_type, text),
            _ => {
                let expected = match data_type {
                    DataType::Boolean => "true or false",
                    DataType::Array(_) => "a JSON string such as \"{a,b}\"",
                    _ if is_number => "a number",
                    _ => "a JSON string",
                };
                Err(ValueError::bad_value(format!("type {data_type} takes {expected}"), text))
            }
        }
    }

    /// The JSON text of a row's field. Integers, finite floats and booleans are bare; the rest is a string.
    pub fn to_json(&self) -> String {
        match self {
            Self::Null => "null".to_owned(),
            Self::Boolean(value) => value.to_string(),
            Self::Integer(_) => self.to_string(),
            Self::Real(value) if value.is_finite() => self.to_string(),
            Self::Double(value) if value.is_finite() => self.to_string(),
            _ => encode_string(self.to_string()),
        }
    }
}

fn malformed(error: serde_json::Error) -> ValueError {
    ValueError::invalid(format!("invalid input syntax for type json: {error}"))
}

fn decode_string(quoted: &str) -> Result<String> {
    serde_json::from_str(quoted).map_err(malformed)
}

fn encode_string(text: String) -> String {
    serde_json::Value::String(text).to_string()
}

pub(super) fn validate(text: &str) -> Result<&str> {
    serde_json::from_str::<&RawValue>(text).map_err(malformed)?;
    let mut depth = 0;
    for token in Tokens(text) {
        match token {
            "[" | "{" if depth == MAX_JSON_DEPTH => {
                return Err(ValueError::invalid(format!("JSON may nest at most {MAX_JSON_DEPTH} levels deep")));
            }
            "[" | "{" => depth += 1,
            "]" | "}" => depth -= 1,
            _ => {}
        }
    }
    Ok(text)
}

/// The text that `jsonb` prints: keys sorted by length and then bytes, the last of equal keys kept.
pub(super) fn canonical(text: &str) -> Result<String> {
    let mut printer = Printer { tokens: Tokens(validate(text)?), number_bytes: 0 };
    let first = printer.tokens.next().unwrap_or_default();
    printer.value(first)
}

/// Text that is the same for equal `jsonb` values, in which 1.0 equals 1.
pub(super) fn comparable(canonical: &str) -> String {
    let normalize = |token: &str| match token.parse::<Numeric>() {
        Ok(number) => number.without_trailing_zeros().as_str().to_owned(),
        Err(_) => token.to_owned(),
    };
    Tokens(canonical).map(normalize).collect::<Vec<_>>().join(" ")
}

/// The brackets and scalars of valid JSON, without its commas and colons.
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_start_matches([' ', '\t', '\n', '\r', ',', ':']);
        let length = match text.chars().next()? {
            '"' => {
                let mut escaped = true;
                let closes = |byte| {
                    let closes = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    closes
                };
                text.bytes().position(closes)? + 1
            }
            first => {
                split_while(text, |c| c.is_ascii_alphanumeric() || "+-.".contains(c)).0.len().max(first.len_utf8())
            }
        };
        let (token, rest) = text.split_at(length);
        self.0 = rest;
        Some(token)
    }
}

struct Printer<'a> {
    tokens: Tokens<'a>,
    /// Only numbers can grow much beyond their input.
    number_bytes: usize,
}

impl Printer<'_> {
    fn value(&mut self, token: &str) -> Result<String> {
        match token {
            "[" => self.array(),
            "{" => self.object(),
            "true" | "false" | "null" => Ok(token.to_owned()),
            _ if token.starts_with('"') => Ok(encode_string(text_of(token)?)),
            _ => {
                let number: Numeric = token.parse()?;
                self.number_bytes += number.as_str().len();
                check_size(self.number_bytes)?;
                Ok(number.as_str().to_owned())
            }
        }
    }

    fn array(&mut self) -> Result<String> {
        let mut items = Vec::new();
        while let Some(token) = self.tokens.next().filter(|token| *token != "]") {
            items.push(self.value(token)?);
        }
        Ok(format!("[{}]", items.join(", ")))
    }

    fn object(&mut self) -> Result<String> {
        let mut members = BTreeMap::new();
        while let Some(key) = self.tokens.next().filter(|token| *token != "}") {
            let (key, token) = (text_of(key)?, self.tokens.next().unwrap_or_default());
            members.insert((key.len(), key), self.value(token)?);
        }
        let members = members.into_iter().map(|((_, key), value)| format!("{}: {value}", encode_string(key)));
        Ok(format!("{{{}}}", members.collect::<Vec<_>>().join(", ")))
    }
}

fn text_of(quoted: &str) -> Result<String> {
    let text = decode_string(quoted)?;
    if text.contains('\0') { Err(ValueError::invalid("jsonb cannot hold \\u0000")) } else { Ok(text) }
}
