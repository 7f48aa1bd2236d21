//! Names the statements that metasrv does not run, from their first words alone.
//!
//! Anything that is not listed here is a syntax error, so that a misspelt `CRATE TABLE` can never be skipped.

use sqlparser::tokenizer::{Location, Token};

use super::Reader;
use super::words::{Words, is_word};
use crate::ProblemKind;
use crate::error::{Refusal, Result, excerpt};
use crate::split::Body;

/// Statements that may change rows. A `SELECT` may, through a function or `INTO`.
const WRITERS: &[&str] = &["UPDATE", "DELETE", "MERGE", "COPY", "SELECT", "WITH", "DO", "CALL", "EXECUTE", "EXPLAIN"];

#[rustfmt::skip]
const OTHER_STATEMENTS: &[&str] = &[
    "ANALYSE", "ANALYZE", "CHECKPOINT", "CLOSE", "CLUSTER", "DEALLOCATE", "DECLARE", "DISCARD", "FETCH", "GRANT",
    "IMPORT FOREIGN SCHEMA", "LISTEN", "LOAD", "LOCK", "MOVE", "NOTIFY", "PREPARE", "REASSIGN OWNED",
    "REFRESH MATERIALIZED VIEW", "REINDEX", "RELEASE", "REVOKE", "SAVEPOINT", "SECURITY LABEL", "SHOW", "TABLE",
    "UNLISTEN", "VACUUM", "VALUES",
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
    /// An unsupported statement is not read to its end, so without its semicolon it would take the next one with it.
    pub(super) fn unless_it_hides_ddl(&self, refusal: Refusal) -> Refusal {
        let is = |index, words: &[&str]| words.iter().any(|word| is_word(&self.token_at(index).token, word));
        if refusal.kind != ProblemKind::Unsupported
            || is(0, &["EXPLAIN"])
            || is(0, &["ALTER"]) && is(1, &["EXTENSION", "PUBLICATION"])
        {
            return refusal;
        }
        let objects = ["TABLE", "INDEX", "UNIQUE", "SEQUENCE", "SCHEMA"];
        let mut rest = (1..).take_while(|&index| self.token_at(index).token != Token::EOF);
        match rest.find(|&index| is(index, &["CREATE", "ALTER", "DROP"]) && is(index + 1, &objects)) {
            Some(index) => Refusal::expected("a semicolon", self.token_at(index)),
            None => refusal,
        }
    }

    pub(super) fn other_statement(&self) -> Refusal {
        match WRITERS.iter().chain(OTHER_STATEMENTS).find(|phrase| self.sees(phrase)) {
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

/// Whether the statement, if it were run, might put rows somewhere.
pub(crate) fn may_write_rows(body: &Body) -> bool {
    match body {
        Body::Psql(name) => ["copy", "gexec", "i", "include", "include_relative", "ir"].contains(name),
        Body::Sql(tokens) => {
            let word = |index: usize| tokens.get(index).map_or(&Token::EOF, |token| &token.token);
            // A skipped CREATE TABLE may be a copy, and a skipped ALTER TABLE may fill a column.
            let is_about_table = (1..4).any(|index| is_word(word(index), "TABLE"));
            WRITERS.iter().chain(&["INSERT"]).any(|verb| is_word(word(0), verb))
                || is_about_table
                    && tokens.iter().any(|token| is_word(&token.token, "AS") || is_word(&token.token, "USING"))
        }
    }
}
