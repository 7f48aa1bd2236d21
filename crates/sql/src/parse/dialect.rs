//! sqlparser's PostgreSQL dialect, corrected where its expressions differ from PostgreSQL's.
//!
//! Left alone it reads `-a ^ b` as `-(a ^ b)`, the `NOT NULL` after a default as a test, and columns named `path` or
//! `floor` as syntax; and it lacks `ISNULL`, `BETWEEN SYMMETRIC` and most operators before `ANY`.

use std::any::TypeId;

use metasrv_types::TypeName;
use sqlparser::ast::{
    ArrayElemTypeDef, CastKind, DataType, Expr, Ident, ObjectName, TypeModifier, UnaryOperator, Value,
};
use sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Word};

use super::types;
use super::words::{Words, is_reserved, is_word};
use crate::error::{Refusal, Result};

const STOCK: PostgreSqlDialect = PostgreSqlDialect {};

#[rustfmt::skip]
const UNSUPPORTED_SUFFIXES: &[&str] = &["AT LOCAL", "IS DOCUMENT", "IS JSON", "IS NOT DOCUMENT", "IS NOT JSON"];

/// Calls whose arguments have a grammar of their own, which an expression of the catalog cannot hold.
#[rustfmt::skip]
const UNSUPPORTED_CALLS: &[&str] = &[
    "JSON", "JSON_ARRAY", "JSON_ARRAYAGG", "JSON_EXISTS", "JSON_OBJECTAGG", "JSON_QUERY", "JSON_SCALAR", "JSON_SERIALIZE",
    "JSON_VALUE", "XMLELEMENT", "XMLEXISTS", "XMLFOREST", "XMLPARSE", "XMLPI", "XMLROOT", "XMLSERIALIZE",
];

/// Rewrites what sqlparser would misread, in a way that no statement's grammar notices.
pub(super) fn prepare(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    for token in &mut tokens {
        if let Token::Word(Word { keyword: keyword @ (Keyword::ANY | Keyword::SOME | Keyword::ALL), .. }) =
            &mut token.token
        {
            *keyword = Keyword::NoKeyword;
        }
    }
    let shorthands = [("ISNULL", "IS NULL"), ("NOTNULL", "IS NOT NULL")];
    let in_full = |token: &TokenWithSpan| shorthands.iter().find(|(short, _)| is_word(&token.token, short));
    if !tokens.iter().any(|token| in_full(token).is_some()) {
        return tokens;
    }
    let expand = |token: TokenWithSpan| match in_full(&token) {
        Some((_, phrase)) => {
            phrase.split(' ').map(|word| TokenWithSpan::new(Token::make_keyword(word), token.span)).collect()
        }
        None => vec![token],
    };
    tokens.into_iter().flat_map(expand).collect()
}

#[derive(Debug)]
pub(super) struct Postgres;

impl Dialect for Postgres {
    fn dialect(&self) -> TypeId {
        STOCK.dialect()
    }

    fn is_identifier_start(&self, character: char) -> bool {
        STOCK.is_identifier_start(character)
    }

    fn is_identifier_part(&self, character: char) -> bool {
        STOCK.is_identifier_part(character)
    }

    /// [`prefix`] takes every name, so a key word that gets past it is syntax, and must not be retried as a name.
    fn is_reserved_for_identifier(&self, _: Keyword) -> bool {
        true
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }

    fn allow_extract_single_quotes(&self) -> bool {
        true
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        STOCK.prec_value(precedence)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        let operators = ["OR", "AND", "IS", "IN", "BETWEEN", "LIKE", "ILIKE", "SIMILAR", "AT", "COLLATE", "OVERLAPS"];
        let negated = ["NOT IN", "NOT BETWEEN", "NOT LIKE", "NOT ILIKE", "NOT SIMILAR"];
        match parser.peek_token_ref().token {
            Token::Word(_) if parser.sees("AT LOCAL") => Some(Ok(self.prec_value(Precedence::AtTz))),
            Token::Word(_) if parser.sees("OPERATOR") => Some(Ok(self.prec_value(Precedence::PgOther))),
            Token::Word(_) if !operators.iter().chain(&negated).any(|phrase| parser.sees(phrase)) => Some(Ok(0)),
            _ => STOCK.get_next_precedence(parser),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        prefix(parser).transpose()
    }

    fn parse_infix(&self, parser: &mut Parser, _: &Expr, _: u8) -> Option<Result<Expr, ParserError>> {
        let refused = parser.refuse(UNSUPPORTED_SUFFIXES);
        refused
            .and_then(|()| refuse_subquery(parser, 1 + usize::from(parser.sees("NOT"))))
            .err()
            .map(|refusal| Err(refusal.into()))
    }

    fn parse_data_type(&self, parser: &mut Parser) -> Option<Result<DataType, ParserError>> {
        Some(types::type_name(parser).map(custom_type).map_err(Into::into))
    }
}

/// Every type travels through sqlparser's tree as a custom one, whose name is already folded.
fn custom_type(TypeName { schema, name, modifiers, array_dimensions }: TypeName) -> DataType {
    let name = ObjectName::from(schema.into_iter().chain([name]).map(Ident::new).collect::<Vec<_>>());
    let modifiers = modifiers.iter().map(|number| TypeModifier::Number(number.to_string(), false)).collect();
    let element = DataType::Custom(name, modifiers);
    if array_dimensions == 0 {
        element
    } else {
        DataType::Array(ArrayElemTypeDef::SquareBracket(Box::new(element), None))
    }
}

fn refuse_subquery(parser: &Parser, ahead: usize) -> Result<()> {
    let [open, word] = [ahead, ahead + 1].map(|index| parser.peek_nth_token_ref(index));
    if open.token == Token::LParen && ["SELECT", "WITH", "TABLE"].iter().any(|start| is_word(&word.token, start)) {
        return Err(Refusal::unsupported(word.span.start, "a subquery"));
    }
    Ok(())
}

/// Refuses the syntax that starts here, if it is PostgreSQL's and has no place in the catalog's expressions.
fn refuse_special_form(parser: &Parser) -> Result<()> {
    parser.refuse(&["SYSTEM_USER", "COLLATION FOR"])?;
    if parser.peek_nth_token_ref(1).token != Token::LParen {
        return Ok(());
    }
    parser.refuse(UNSUPPORTED_CALLS)?;
    let has = |is_sign: &dyn Fn(&Token) -> bool| {
        let (mut depth, arguments) = (1, (parser.index() + 2..).map(|index| &parser.token_at(index).token));
        let depths = arguments.map_while(|token| {
            depth += i32::from(matches!(token, Token::LParen | Token::LBracket));
            depth -= i32::from(matches!(token, Token::RParen | Token::RBracket));
            (depth > 0 && *token != Token::EOF).then_some((depth, token))
        });
        depths.filter(|(depth, _)| *depth == 1).any(|(_, token)| is_sign(token))
    };
    // Each of these is an ordinary function too.
    let is_json_syntax =
        |token: &Token| *token == Token::Colon || is_word(token, "VALUE") || is_word(token, "RETURNING");
    let what = if parser.sees("JSON_OBJECT") && (has(&is_json_syntax) || !has(&|_| true)) {
        "JSON_OBJECT"
    } else if parser.sees("NORMALIZE") && has(&|token| *token == Token::Comma) {
        "NORMALIZE with a form"
    } else if parser.sees("SUBSTRING") && has(&|token| is_word(token, "SIMILAR")) {
        "SUBSTRING ... SIMILAR"
    } else {
        return Ok(());
    };
    Err(Refusal::unsupported(parser.here(), what))
}

fn prefix(parser: &mut Parser) -> Result<Option<Expr>, ParserError> {
    refuse_subquery(parser, 0)?;
    let (op, binds) = match &parser.peek_token_ref().token {
        Token::Number(..) | Token::SingleQuotedString(_) => return Ok(Some(Expr::Value(parser.parse_value()?))),
        Token::Word(_) => return word(parser),
        Token::Minus => (UnaryOperator::Minus, Precedence::Caret),
        Token::Plus => (UnaryOperator::Plus, Precedence::Caret),
        Token::CustomBinaryOperator(name) => match name.as_str() {
            "~" => (UnaryOperator::BitwiseNot, Precedence::PgOther),
            "@" => (UnaryOperator::PGAbs, Precedence::PgOther),
            "|/" => (UnaryOperator::PGSquareRoot, Precedence::PgOther),
            "||/" => (UnaryOperator::PGCubeRoot, Precedence::PgOther),
            _ => return Ok(None),
        },
        Token::Colon => return Err(Refusal::unsupported(parser.here(), "a psql variable").into()),
        _ => return Ok(None),
    };
    parser.advance_token();
    Ok(Some(Expr::UnaryOp { op, expr: Box::new(parser.parse_subexpr(STOCK.prec_value(binds))?) }))
}

/// Reads a name, a call or a typed literal, and leaves PostgreSQL's own syntax to sqlparser.
fn word(parser: &mut Parser) -> Result<Option<Expr>, ParserError> {
    use Keyword::{ARRAY, CASE, CAST, EXTRACT, FALSE, NOT, NULL, OVERLAY, POSITION, SUBSTRING, TRIM, TRUE};
    refuse_subquery(parser, 1)?;
    refuse_special_form(parser)?;
    // These two have no place of their own in sqlparser's tree, and are kept as prefixes of their operands.
    if let Some(prefix) = parser.choose(&[("ANY", "ANY"), ("SOME", "ANY"), ("ALL", "ALL")]) {
        let value = Box::new(parser.parse_parenthesized(Parser::parse_expr)?);
        return Ok(Some(Expr::Prefixed { prefix: Ident::new(prefix), value }));
    }
    if is_word(&parser.get_current_token().token, "BETWEEN") && parser.eat("SYMMETRIC") {
        let value = Box::new(parser.parse_subexpr(STOCK.prec_value(Precedence::Between))?);
        return Ok(Some(Expr::Prefixed { prefix: Ident::new("SYMMETRIC"), value }));
    }
    let token = parser.peek_token();
    let Token::Word(word) = token.token else { return Ok(None) };
    let is_call = parser.peek_nth_token_ref(1).token == Token::LParen;
    let ident = word.to_ident(token.span);
    match word.keyword {
        NULL | TRUE | FALSE | CASE | CAST | ARRAY | NOT => return Ok(None),
        EXTRACT | POSITION | SUBSTRING | TRIM | OVERLAY if is_call => return Ok(None),
        _ if word.quote_style.is_none() && super::expr::value_keyword(&word.value).is_some() => {
            parser.advance_token();
            return parser.parse_time_functions(vec![ident].into()).map(Some);
        }
        _ if is_reserved(&word) => return Err(Refusal::expected("an expression", parser.peek_token_ref()).into()),
        _ => {}
    }
    if let Some(literal) = parser.maybe_parse(|parser| Ok(typed_literal(parser)?))? {
        return Ok(Some(literal));
    }
    parser.advance_token();
    if is_call { parser.parse_function(vec![ident].into()).map(Some) } else { Ok(Some(Expr::Identifier(ident))) }
}

/// `date '2030-01-01'` or `interval '1' day`.
fn typed_literal(parser: &mut Parser) -> Result<Expr> {
    let mut written = types::type_name(parser)?;
    let text = parser.string()?;
    match (written.name.as_str(), written.modifiers.is_empty()) {
        ("interval", true) => {
            types::interval_fields(parser, &mut written);
            written.modifiers = types::modifiers(parser)?;
        }
        // Here, unlike in a cast, these names do not mean a length of one.
        ("char" | "character", true) => written.name = "bpchar".into(),
        ("bit", true) => written.name = "\"bit\"".into(),
        _ => {}
    }
    let expr = Box::new(Expr::value(Value::SingleQuotedString(text).with_empty_span()));
    Ok(Expr::Cast { kind: CastKind::Cast, expr, data_type: custom_type(written), format: None })
}
