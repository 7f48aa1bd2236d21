//! Looks inside the text of `json` and `jsonb` values. A part of canonical text is canonical itself.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::value::error::Result;
use crate::{Value, ValueError};

fn read<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|_| ValueError::invalid("unsupported Unicode escape sequence in json"))
}

pub(super) fn type_of(json: &str) -> &'static str {
    match json.trim_start().as_bytes().first() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// The member with this name, or the element at this position. Of members with one name, the last counts.
pub(super) fn part<'a>(json: &'a str, is_jsonb: bool, key: &Value) -> Result<Option<&'a str>> {
    Ok(match (type_of(json), key) {
        ("object", Value::Text(name)) => read::<BTreeMap<String, &RawValue>>(json)?.remove(name).map(RawValue::get),
        ("array", Value::Integer(index)) => {
            let elements: Vec<&RawValue> = read(json)?;
            let position = if *index < 0 { index + elements.len() as i64 } else { *index };
            usize::try_from(position).ok().and_then(|position| elements.get(position).copied()).map(RawValue::get)
        }
        ("object", _) => None,
        // PostgreSQL stores a jsonb scalar as an array of one.
        (_, Value::Integer(0 | -1)) if is_jsonb => Some(json),
        _ => None,
    })
}

/// What `->>` makes of a part.
pub(super) fn to_text(json: &str) -> Result<Value> {
    match type_of(json) {
        "null" => Ok(Value::Null),
        "string" => Value::parse(&crate::DataType::Text, &read::<String>(json)?),
        _ => Ok(Value::Text(json.to_owned())),
    }
}

/// The operator `?`: whether the name is a key, a string in the array, or the value itself.
pub(super) fn has(json: &str, name: &str) -> Result<bool> {
    let is_name = |json: &str| read::<String>(json).is_ok_and(|text| text == name);
    Ok(match type_of(json) {
        "object" => read::<BTreeMap<String, &RawValue>>(json)?.contains_key(name),
        "array" => read::<Vec<&RawValue>>(json)?.iter().any(|element| is_name(element.get())),
        _ => is_name(json),
    })
}
