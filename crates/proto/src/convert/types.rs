//! Resolved types, which travel as structures, and types as written, which travel as text.

use std::sync::Arc;

use metasrv_types::{DataType, EnumRef, TypeName, quote_identifier};

use super::InvalidMessage;
use super::model::{Model, Result, expose, field, message};
use crate::v1;

message!(EnumRef = v1::EnumType { id, name, labels });

impl Model<v1::DataType> for DataType {
    fn encode(&self) -> v1::DataType {
        let array = matches!(self, Self::Array(_));
        match self.enum_ref() {
            Some(reference) => v1::DataType { array, enum_type: reference.encode(), ..Default::default() },
            None => {
                let TypeName { name, modifiers, .. } = self.type_name();
                v1::DataType { name, modifiers, array, enum_type: None }
            }
        }
    }

    fn decode(v1::DataType { name, modifiers, array, enum_type }: v1::DataType) -> Result<Self> {
        let element = match enum_type {
            Some(reference) if name.is_empty() && modifiers.is_empty() => {
                Self::Enum(Arc::new(field("enum_type", reference)?))
            }
            Some(_) => return Err(InvalidMessage::new("an enum has no built-in name and no modifiers")),
            None => Self::builtin(&name, &modifiers)
                .map_err(InvalidMessage::new)?
                .ok_or_else(|| InvalidMessage::new(format!("{name:?} is not a built-in type")))?,
        };
        Ok(if array { element.array() } else { element })
    }
}
expose!(DataType = v1::DataType);

impl Model<String> for TypeName {
    // `Display` would replace an alias by the type's usual name.
    fn encode(&self) -> String {
        let schema = self.schema.iter().map(|schema| format!("{}.", quote_identifier(schema))).collect::<String>();
        let name = if matches!(self.builtin(), Ok(Some(_))) {
            self.name.as_str().into()
        } else {
            quote_identifier(&self.name)
        };
        let zone = if name.starts_with("time") { name.find(" with") } else { None };
        let (head, zone) = name.split_at(zone.unwrap_or(name.len()));
        let modifiers = self.modifiers.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
        let modifiers = if modifiers.is_empty() { modifiers } else { format!("({modifiers})") };
        format!("{schema}{head}{modifiers}{zone}{}", "[]".repeat(self.array_dimensions as usize))
    }

    fn decode(text: String) -> Result<Self> {
        parse_type_name(&text).ok_or_else(|| {
            InvalidMessage::new(format!("{text:?} is not a type; write one such as integer, varchar(20) or text[]"))
        })
    }
}

/// Reads `[schema.]words[(modifiers)] [words] [[]...]`, which covers `timestamp(3) with time zone[]`.
fn parse_type_name(text: &str) -> Option<TypeName> {
    let mut parsed = TypeName::default();
    let (mut words, mut rest) = take_words(text)?;
    if let (Some(after), [schema]) = (rest.strip_prefix('.'), words.as_slice()) {
        parsed.schema = Some(schema.clone());
        (words, rest) = take_words(after)?;
    }
    if let Some(inside) = rest.strip_prefix('(') {
        let (list, after) = inside.split_once(')')?;
        parsed.modifiers = list.split(',').map(|number| number.trim().parse().ok()).collect::<Option<_>>()?;
        let (more, after) = take_words(after)?;
        words.extend(more);
        rest = after;
    }
    if words.len() > 1 && words.pop_if(|word| word == "array").is_some() && rest.is_empty() {
        parsed.array_dimensions = 1;
    }
    while let Some(inside) = rest.strip_prefix('[') {
        // As in PostgreSQL, a declared size means nothing.
        let after = inside.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == ' ');
        rest = after.strip_prefix(']')?.trim_start();
        parsed.array_dimensions += 1;
    }
    parsed.name = words.join(" ");
    (rest.is_empty() && !parsed.name.is_empty()).then_some(parsed)
}

/// Takes identifiers for as long as there are any, folding those that are not quoted.
fn take_words(text: &str) -> Option<(Vec<String>, &str)> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    loop {
        let length = match rest.strip_prefix('"') {
            Some(quoted) => 1 + quoted_length(quoted)?,
            None => rest.find(|letter: char| letter.is_ascii() && !is_word_byte(letter as u8)).unwrap_or(rest.len()),
        };
        let (word, after) = rest.split_at(length);
        words.push(match word {
            "" => return Some((words, rest)),
            // In quotes, these are other types: the bit string of any length, and the single byte.
            "\"bit\"" | "\"char\"" => word.to_owned(),
            _ if word.starts_with('"') => word[1..length - 1].replace("\"\"", "\""),
            _ => word.to_ascii_lowercase(),
        });
        rest = after.trim_start();
    }
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

/// The length of a quoted identifier after its opening quote, the closing one included.
fn quoted_length(text: &str) -> Option<usize> {
    let mut length = 0;
    loop {
        length += text[length..].find('"')? + 1;
        if !text[length..].starts_with('"') {
            return Some(length);
        }
        length += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_types_as_sql_writes_them() {
        for (text, canonical) in [
            ("INT", "integer"),
            (" VarChar ( 20 ) ", "character varying(20)"),
            ("numeric(10, -2)", "numeric(10,-2)"),
            ("timestamp(3)  with time zone[][3]", "timestamp(3) with time zone[]"),
            ("interval day to second(2)", "interval day to second(2)"),
            ("pg_catalog.int8 ARRAY", "bigint[]"),
            ("int array[4]", "integer[]"),
            ("\"bit\"", "\"bit\""),
            ("bigserial", "bigserial"),
            ("Shop.\"Mo\"\"od.(\"[]", "shop.\"Mo\"\"od.(\"[]"),
            ("настроение", "\"настроение\""),
        ] {
            let parsed = TypeName::decode(text.to_owned()).unwrap();
            assert_eq!(parsed.to_string(), canonical);
            assert_eq!(TypeName::decode(parsed.encode()), Ok(parsed));
        }
    }

    #[test]
    fn refuses_what_is_not_a_type() {
        for text in ["", "[]", "int(", "int()", "int(a)", "int[", "a.b.c", "a.", "\"a", "\"\"", "int; drop", "(1)"] {
            assert!(TypeName::decode(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn quotes_that_make_another_type_survive() {
        for name in ["\"char\"", "\"bit\"", "char", "bit"] {
            assert_eq!(parse_type_name(&TypeName::new(name).encode()), Some(TypeName::new(name)));
        }
    }
}
