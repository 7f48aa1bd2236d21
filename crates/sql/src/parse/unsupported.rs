//! Names the statements that metasrv does not run, from their first words alone.
//!
//! Anything that is not listed here is a syntax error, so that a misspelt `CRATE TABLE` can never be skipped.

use sqlparser::tokenizer::{Location, Token};

use super::Reader;
use super::words::{Words, is_word};
use crate::ProblemKind;
use crate::error::{Refusal, Result, excerpt};
use crate::split::Body;

/// Statements that may read or change rows.
#[rustfmt::skip]
const ROW_STATEMENTS: &[&str] = &[
    "CALL", "COPY", "DECLARE", "DELETE", "DO", "EXECUTE", "EXPLAIN", "FETCH", "MERGE", "REFRESH MATERIALIZED VIEW",
    "SELECT", "TABLE", "WITH",
];

/// The psql commands that neither reach rows nor decide which statements run, or where.
#[rustfmt::skip]
const HARMLESS_PSQL_COMMANDS: &[&str] = &[
    "echo", "encoding", "pset", "qecho", "set", "timing", "unset", "warn", "x",
];

#[rustfmt::skip]
const OTHER_STATEMENTS: &[&str] = &[
    "ANALYSE", "ANALYZE", "CHECKPOINT", "CLOSE", "CLUSTER", "DEALLOCATE", "DISCARD", "GRANT", "IMPORT FOREIGN SCHEMA",
    "LISTEN", "LOAD", "LOCK", "MOVE", "NOTIFY", "PREPARE", "REASSIGN OWNED", "REINDEX", "RELEASE", "REVOKE",
    "SAVEPOINT", "SECURITY LABEL", "SHOW", "UNLISTEN", "VACUUM", "VALUES",
];

#[rustfmt::skip]
const OTHER_OBJECTS: &[&str] = &[
    "ACCESS METHOD", "AGGREGATE", "CAST", "COLLATION", "CONSTRAINT TRIGGER", "CONVERSION", "DATABASE",
    "DEFAULT CONVERSION", "DEFAULT PRIVILEGES", "DOMAIN", "EVENT TRIGGER", "EXTENSION", "FOREIGN DATA WRAPPER",
    "FOREIGN TABLE", "FUNCTION", "GLOBAL TEMP", "GLOBAL TEMPORARY", "GROUP", "LANGUAGE", "LARGE OBJECT", "LOCAL TEMP",
    "LOCAL TEMPORARY", "MATERIALIZED VIEW", "OPERATOR", "OWNED", "POLICY", "PROCEDURAL LANGUAGE", "PROCEDURE",
    "PUBLICATION", "RECURSIVE VIEW", "ROLE", "ROUTINE", "RULE", "SCHEMA", "SERVER", "SINK", "SOURCE", "STATISTICS",
    "SUBSCRIPTION", "SYSTEM", "TABLESPACE", "TEMP TABLE", "TEMP", "TEMPORARY TABLE", "TEMPORARY", "TEXT SEARCH",
    "TRANSFORM", "TRIGGER", "TRUSTED", "USER", "VIEW",
];

impl Reader<'_, '_> {
    /// An unsupported statement is not read to its end, so without its semicolon it would take the next one with it. And
    /// a query that sets a parameter changes what later statements mean.
    pub(super) fn unless_unsafe_to_skip(&self, refusal: Refusal) -> Refusal {
        let is = |index, words: &[&str]| words.iter().any(|word| is_word(&self.token_at(index).token, word));
        if refusal.kind != ProblemKind::Unsupported
            || is(0, &["EXPLAIN"])
            || is(0, &["ALTER"]) && is(1, &["EXTENSION", "PUBLICATION"])
        {
            return refusal;
        }
        let objects = ["TABLE", "INDEX", "UNIQUE", "SEQUENCE", "SCHEMA"];
        let mut rest = (1..).take_while(|&index| self.token_at(index).token != Token::EOF);
        if is(0, &["SELECT", "WITH"]) && rest.clone().any(|index| is(index, &["set_config"])) {
            return Refusal::syntax(self.start, "set_config must stand alone and take constants: use SET");
        }
        match rest.find(|&index| is(index, &["CREATE", "ALTER", "DROP"]) && is(index + 1, &objects)) {
            Some(index) => Refusal::expected("a semicolon", self.token_at(index)),
            None => refusal,
        }
    }

    pub(super) fn other_statement(&self) -> Refusal {
        match ROW_STATEMENTS.iter().chain(OTHER_STATEMENTS).find(|phrase| self.sees(phrase)) {
            Some(&"COPY") => Refusal::unsupported(self.start, "COPY").hint("load rows with `metasrv rows put`"),
            Some(phrase) => Refusal::unsupported(self.start, phrase),
            None => Refusal::expected("a statement", self.peek_token_ref()),
        }
    }

    /// The refusal for `verb` on the kind of object that stands here.
    pub(super) fn other_object(&mut self, verb: &str) -> Refusal {
        self.eat("OR REPLACE");
        match OTHER_OBJECTS.iter().find(|phrase| self.sees(phrase)) {
            Some(kind) => Refusal::unsupported(self.start, format_args!("{verb} {kind}")),
            None => Refusal::expected("TABLE, INDEX, SEQUENCE, TYPE, SCHEMA or DATABASE", self.peek_token_ref()),
        }
    }
}

pub(super) fn psql_command(name: &str, at: Location) -> Result<()> {
    let refusal = Refusal::unsupported(at, format_args!("the psql command \\{}", excerpt(name)));
    match name {
        "restrict" | "unrestrict" => Ok(()),
        "c" | "connect" => Err(refusal.hint("choose the database with --db")),
        _ => Err(refusal),
    }
}

/// What a statement might do with rows if it were run, judged by its key words alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum RowAccess {
    #[default]
    None,
    /// It may read or write rows, and so copy them.
    Direct,
    /// A trigger or a rule, which may do that when a later statement writes rows.
    OnWrite,
}

pub(crate) fn row_access(body: &Body) -> RowAccess {
    let tokens = match body {
        Body::Psql(name) if HARMLESS_PSQL_COMMANDS.contains(name) => return RowAccess::None,
        Body::Psql(_) => return RowAccess::Direct,
        Body::Sql(tokens) => tokens,
    };
    let within = |count: usize, words: &[&str]| {
        tokens.iter().take(count).any(|token| words.iter().any(|word| is_word(&token.token, word)))
    };
    let is_direct = if within(1, &["CREATE"]) && !within(4, &["TABLE"]) {
        if within(5, &["TRIGGER", "RULE"]) {
            return RowAccess::OnWrite;
        }
        within(2, &["MATERIALIZED", "SUBSCRIPTION", "SINK"])
    } else if within(1, &["CREATE", "ALTER"]) {
        // CREATE TABLE ... AS is a copy, and a generated column or a USING fills one column from others.
        within(4, &["TABLE"]) && within(tokens.len(), &["AS", "USING"])
    } else {
        within(1, ROW_STATEMENTS) || within(1, &["INSERT", "UPDATE", "REFRESH"])
    };
    if is_direct { RowAccess::Direct } else { RowAccess::None }
}
