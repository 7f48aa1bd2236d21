//! PostgreSQL's grammar for type names. What a name means is the catalog's business.

use metasrv_types::TypeName;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::words::{Words, is_reserved};
use crate::error::{Refusal, Result};

/// Where one name starts another, the longer comes first.
const LONG_NAMES: &[(&str, &str)] = &[
    ("DOUBLE PRECISION", "double precision"),
    ("CHARACTER VARYING", "varchar"),
    ("CHAR VARYING", "varchar"),
    ("NCHAR VARYING", "varchar"),
    ("NATIONAL CHARACTER VARYING", "varchar"),
    ("NATIONAL CHAR VARYING", "varchar"),
    ("NATIONAL CHARACTER", "char"),
    ("NATIONAL CHAR", "char"),
    ("BIT VARYING", "varbit"),
];

#[rustfmt::skip]
const INTERVAL_FIELDS: &[&str] = &[
    "YEAR TO MONTH", "DAY TO HOUR", "DAY TO MINUTE", "DAY TO SECOND", "HOUR TO MINUTE", "HOUR TO SECOND",
    "MINUTE TO SECOND", "YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND",
];

pub(super) fn type_name(parser: &mut Parser) -> Result<TypeName> {
    let mut written = base_name(parser)?;
    if written.name == "interval" {
        interval_fields(parser, &mut written);
    }
    written.modifiers = modifiers(parser)?;
    if matches!(written.name.as_str(), "time" | "timestamp")
        && parser.choose(&[("WITH TIME ZONE", true), ("WITHOUT TIME ZONE", false)]) == Some(true)
    {
        written.name.push_str("tz");
    }
    // PostgreSQL ignores the sizes of an array type, and the number of its dimensions.
    written.array_dimensions = parser.eat("ARRAY").into();
    while parser.consume_token(&Token::LBracket) {
        if !parser.sees_token(&Token::RBracket) {
            parser.integer()?;
        }
        parser.expect_token(&Token::RBracket)?;
        written.array_dimensions = 1;
    }
    Ok(written)
}

fn base_name(parser: &mut Parser) -> Result<TypeName> {
    if let Some(name) = parser.choose(LONG_NAMES) {
        return Ok(TypeName::new(name));
    }
    let quoted = match &parser.peek_token_ref().token {
        Token::Word(word) if !is_reserved(word) => word.quote_style.is_some(),
        _ => return parser.unexpected("a type"),
    };
    let first = parser.label()?;
    let (schema, name) =
        if parser.consume_token(&Token::Period) { (Some(first), parser.label()?) } else { (None, first) };
    // Unlike the key words, these two names imply no length; `"char"` is another type altogether.
    let is_builtin = schema.as_deref().map_or(quoted, |schema| schema == "pg_catalog");
    let name = if is_builtin && matches!(name.as_str(), "char" | "bit") { format!("\"{name}\"") } else { name };
    Ok(TypeName { schema, ..TypeName::new(name) })
}

/// Reads the `DAY TO SECOND` or the like that may follow `interval`, or its literal.
pub(super) fn interval_fields(parser: &mut Parser, written: &mut TypeName) {
    if let Some(fields) = INTERVAL_FIELDS.iter().find(|fields| parser.eat(fields)) {
        written.name = format!("interval {}", fields.to_ascii_lowercase());
    }
}

pub(super) fn modifiers(parser: &mut Parser) -> Result<Vec<i64>> {
    let mut modifiers = Vec::new();
    if parser.consume_token(&Token::LParen) {
        loop {
            if let Token::Word(_) | Token::SingleQuotedString(_) = parser.peek_token_ref().token {
                return Err(Refusal::unsupported(parser.here(), "a type modifier that is not a number"));
            }
            modifiers.push(parser.integer()?);
            if !parser.consume_token(&Token::Comma) {
                break;
            }
        }
        parser.expect_token(&Token::RParen)?;
    }
    Ok(modifiers)
}
