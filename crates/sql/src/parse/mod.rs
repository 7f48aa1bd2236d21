//! One statement's tokens to a task.
//!
//! Expressions are sqlparser's. Statements are read through its parser API, clause by clause, so that each clause is
//! kept, warned of or refused at its own position, and a token that nothing asked for is a syntax error.

mod alter;
mod constraint;
mod dialect;
mod expr;
mod index;
mod insert;
mod missing;
mod namespace;
mod not_null;
mod parameters;
mod sequence;
mod session;
mod settings;
mod stream;
mod table;
mod types;
mod unsupported;
mod update;
mod words;

use std::ops::{Deref, DerefMut};

use metasrv_catalog::Task;
use metasrv_types::{Expr, QualifiedName, TypeName};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

pub(crate) use session::Session;
pub(crate) use settings::boolean;
pub(crate) use unsupported::{RowAccess, row_access};
use words::Words;
pub(crate) use words::{fold, is_word};

use crate::error::{Refusal, Result};
use crate::limits::{MAX_IDENTIFIER_BYTES, MAX_NESTING_LEVELS};
use crate::redact::LEFT_OUT;
use crate::split::{Body, check_height};

const OWNERS_IGNORED: &str = "owners are ignored: metasrv has no roles";
const STORAGE_IGNORED: &str = "storage hints are ignored";

/// Returns `None` for a statement that is accepted but changes nothing in the catalog.
pub(crate) fn statement(body: Body, at: Location, session: &mut Session) -> Result<Option<Task>> {
    let tokens = match body {
        Body::Sql(tokens) => dialect::prepare(tokens),
        Body::Psql(name) => return unsupported::psql_command(name, at).map(|()| None),
    };
    session.row_name = None;
    session.names_read.take();
    warn_of_long_names(&tokens, session);
    let height = check_height(&tokens);
    let parser = Parser::new(&dialect::Postgres).with_recursion_limit(MAX_NESTING_LEVELS);
    let mut reader = Reader { parser: parser.with_tokens_with_locations(tokens), session, start: at, height };
    let parsed = match reader.statement() {
        Ok(_) if !reader.at_end() => reader.unexpected("the end of the statement"),
        parsed => parsed.map_err(|refusal| reader.unless_unsafe_to_skip(refusal)),
    };
    let task = reader.track_missing(parsed)?;
    match &session.parameters.other_encoding {
        Some(encoding) if task.is_some() && !session.is_ascii => Err(Refusal::syntax(
            at,
            format!("this text is UTF-8, and the file says that it is {encoding}: remove its SET client_encoding"),
        )),
        _ => Ok(task),
    }
}

fn warn_of_long_names(tokens: &[TokenWithSpan], session: &mut Session) {
    for token in tokens {
        if let Token::Word(word) = &token.token
            && word.value.len() > MAX_IDENTIFIER_BYTES
        {
            let name = words::fold(&word.value, word.quote_style);
            // In an INSERT it may be a value in the wrong quotes.
            let name = if session.is_redacted { LEFT_OUT } else { &name };
            session.warn(token.span.start, format!("a name is cut to {MAX_IDENTIFIER_BYTES} bytes: {name}"));
        }
    }
}

/// sqlparser's parser, with the state of the script. Each module adds the methods for its statements.
struct Reader<'a, 's> {
    parser: Parser<'static>,
    session: &'a mut Session<'s>,
    start: Location,
    /// Matters only once an expression is read: an unsupported statement may be as tall as it likes.
    height: Result<()>,
}

impl Deref for Reader<'_, '_> {
    type Target = Parser<'static>;

    fn deref(&self) -> &Self::Target {
        &self.parser
    }
}

impl DerefMut for Reader<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.parser
    }
}

impl Reader<'_, '_> {
    fn statement(&mut self) -> Result<Option<Task>> {
        if self.eat("CREATE") {
            self.create().map(Some)
        } else if self.eat("ALTER") {
            self.alter()
        } else if self.eat("DROP") {
            self.drop().map(Some)
        } else if self.eat("UNDROP") {
            self.undrop_table().map(Some)
        } else if self.eat("PURGE") {
            self.purge_table().map(Some)
        } else if self.eat("INSERT") {
            self.insert().map(Some)
        } else if self.eat("UPDATE") {
            self.update().map(Some)
        } else if self.eat("TRUNCATE") {
            self.truncate().map(Some)
        } else if self.eat("COMMENT ON") {
            self.comment().map(Some)
        } else {
            self.session_statement()
        }
    }

    fn create(&mut self) -> Result<Task> {
        if let Some(unlogged) = self.choose(&[("TABLE", false), ("UNLOGGED TABLE", true)]) {
            self.create_table(unlogged)
        } else if let Some(unique) = self.choose(&[("INDEX", false), ("UNIQUE INDEX", true)]) {
            self.create_index(unique)
        } else if let Some(unlogged) = self.choose(&[("SEQUENCE", false), ("UNLOGGED SEQUENCE", true)]) {
            self.create_sequence(unlogged)
        } else if self.eat("TYPE") {
            self.create_enum()
        } else if self.eat("SCHEMA") {
            self.create_schema()
        } else if self.eat("DATABASE") {
            self.create_database()
        } else if self.eat("SOURCE") {
            self.create_source()
        } else if self.eat("SINK") {
            self.create_sink()
        } else {
            Err(self.other_object("CREATE"))
        }
    }

    fn alter(&mut self) -> Result<Option<Task>> {
        if self.eat("TABLE") {
            self.alter_table()
        } else if self.eat_change_of_owner() {
            Ok(None)
        } else if self.eat("INDEX") {
            self.alter_index()
        } else if self.eat("SEQUENCE") {
            self.alter_sequence()
        } else if self.eat("TYPE") {
            self.alter_enum().map(Some)
        } else if self.eat("SOURCE") {
            self.alter_source().map(Some)
        } else {
            Err(self.other_object("ALTER"))
        }
    }

    /// Takes the rest of the statement if it ends in `OWNER TO role`, whatever kind of object it is about.
    fn eat_change_of_owner(&mut self) -> bool {
        let first = self.index();
        let end = (first..).find(|&index| self.token_at(index).token == Token::EOF).unwrap_or(first);
        let is = |back, word| end >= first + back && words::is_word(&self.token_at(end - back).token, word);
        // `RENAME owner TO boss` is about a column.
        let found = is(3, "OWNER")
            && is(2, "TO")
            && !["RENAME", "COLUMN", "ATTRIBUTE", "CONSTRAINT"].iter().any(|word| is(4, word));
        if found {
            self.session.warn(self.start, OWNERS_IGNORED);
            self.skip_rest();
        }
        found
    }

    fn at_end(&self) -> bool {
        self.sees_token(&Token::EOF)
    }

    fn skip_rest(&mut self) {
        while !self.at_end() {
            self.advance_token();
        }
    }

    fn warn(&mut self, message: impl Into<String>) {
        self.session.warn(self.parser.get_current_token().span.start, message);
    }

    fn comma_separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.consume_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `(item, ...)`.
    fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect_token(&Token::LParen)?;
        let items = self.comma_separated(item)?;
        if self.consume_token(&Token::RParen) { Ok(items) } else { self.unexpected("a comma or )") }
    }

    /// `(item, ...)` or `()`.
    fn list_or_empty<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if self.consume_tokens(&[Token::LParen, Token::RParen]) { Ok(Vec::new()) } else { self.list(item) }
    }

    fn names(&mut self) -> Result<Vec<String>> {
        self.list(|reader| {
            let (at, name) = (reader.here(), reader.name()?);
            reader.refuse(&["WITHOUT OVERLAPS"])?;
            if name == "period" && matches!(reader.peek_token_ref().token, Token::Word(_)) {
                return Err(Refusal::unsupported(at, "a foreign key with PERIOD"));
            }
            Ok(name)
        })
    }

    fn optional_names(&mut self) -> Result<Vec<String>> {
        if self.sees_token(&Token::LParen) { self.names() } else { Ok(Vec::new()) }
    }

    /// Reads `item` if `phrase` stands here.
    fn after<T>(&mut self, phrase: &str, item: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if self.eat(phrase) { item(self).map(Some) } else { Ok(None) }
    }

    fn qualified_name(&mut self) -> Result<QualifiedName> {
        let at = self.here();
        let parts = self.dotted_name(3)?;
        self.session.qualify(parts, at)
    }

    /// A table's name. `ONLY` and `*` mean nothing, since no table inherits from another.
    fn relation(&mut self) -> Result<QualifiedName> {
        let only = self.eat("ONLY");
        let name = self.qualified_name()?;
        let _ = !only && self.consume_token(&Token::Mul);
        Ok(name)
    }

    /// `table.column`.
    fn column_reference(&mut self) -> Result<(QualifiedName, String)> {
        let at = self.here();
        let mut parts = self.dotted_name(4)?;
        match parts.pop() {
            Some(column) if !parts.is_empty() => Ok((self.session.qualify(parts, at)?, column)),
            _ => Err(Refusal::syntax(at, "syntax error: name the column as table.column")),
        }
    }

    fn builtin_name(&mut self, kind: &str) -> Result<String> {
        let at = self.here();
        expr::builtin_name(self.dotted_name(2)?, kind).map_err(|refusal| refusal.or_at(at))
    }

    fn collation(&mut self) -> Result<Option<String>> {
        self.after("COLLATE", |reader| reader.builtin_name("collation"))
    }

    /// Whether `CASCADE` stands here, rather than `RESTRICT` or nothing.
    fn cascade(&mut self) -> bool {
        self.choose(&[("CASCADE", true), ("RESTRICT", false)]).unwrap_or(false)
    }

    fn type_name(&mut self) -> Result<TypeName> {
        let written = types::type_name(self)?;
        Ok(self.session.qualify_type(written))
    }

    fn expr(&mut self) -> Result<Expr> {
        std::mem::replace(&mut self.height, Ok(()))?;
        let at = self.here();
        let parsed = self.parse_expr().map_err(|error| Refusal::from(error).or_at(at))?;
        expr::lower(&parsed, self.session).map_err(|refusal| refusal.or_at(at))
    }

    fn parenthesized_expr(&mut self) -> Result<Expr> {
        self.expect_token(&Token::LParen)?;
        let expr = self.expr()?;
        self.expect_token(&Token::RParen)?;
        Ok(expr)
    }
}

/// Fills the place of a clause that may be given once.
fn set_once<T>(place: &mut Option<T>, value: T, at: Location, clause: &str) -> Result<()> {
    match place.replace(value) {
        None => Ok(()),
        Some(_) => Err(Refusal::syntax(at, format!("{clause} is given twice: remove one"))),
    }
}
