//! One statement, and what it may read.
//!
//! The tables and columns that a statement reads are guessed from its words, without a parser, so that each engine's
//! whole dialect works. The guess errs towards too many. The engine is given nothing else, so a wrong guess causes an
//! error, never a wrong answer.

use std::collections::HashSet;

use snafu::ensure;
use sqlparser::dialect::{ClickHouseDialect, SQLiteDialect};
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::Column;
use crate::error::{Error, StatementSnafu};
use crate::limits::MAX_QUERY_BYTES;

const FIRST_WORDS: [&str; 6] = ["select", "with", "values", "from", "explain", "describe"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    ClickHouse,
}

#[derive(Clone, Debug)]
pub struct Query {
    sql: String,
    /// In lower case, without those that only name a result.
    names: HashSet<String>,
    reads_unnamed_columns: bool,
}

impl Query {
    /// Refuses anything but one statement that reads.
    pub fn new(sql: &str, dialect: Dialect) -> Result<Self, Error> {
        let reason = format!("it has {} bytes, and the limit is {MAX_QUERY_BYTES}", sql.len());
        ensure!(sql.len() <= MAX_QUERY_BYTES, StatementSnafu { reason });
        ensure!(!sql.contains('\0'), StatementSnafu { reason: "it has a NUL character" });
        let tokens = tokenize(sql, dialect)?;
        ensure!(!tokens.is_empty(), StatementSnafu { reason: "it is empty" });
        ensure!(!tokens.contains(&Token::SemiColon), StatementSnafu { reason: "give one statement at a time" });

        let mut reads =
            tokens.iter().find(|token| **token != Token::LParen).is_some_and(|first| is_any(first, &FIRST_WORDS));
        let (mut names, mut reads_unnamed_columns) = (HashSet::new(), false);
        for (index, token) in tokens.iter().enumerate() {
            let before = &tokens[..index];
            let follows = |words: &[&str]| before.last().is_some_and(|last| is_any(last, words));
            reads &= !(is_any(token, &["outfile"]) && follows(&["into"]));
            reads_unnamed_columns |= match token {
                Token::Mul => !matches!(before, [.., function, Token::LParen] if is_any(function, &["count"])),
                Token::LParen => follows(&["columns"]),
                _ => is_any(token, &["natural", "describe"]) || follows(&["in"]),
            };
            match token {
                Token::Word(word) if !follows(&["as"]) => names.insert(word.value.to_lowercase()),
                // SQLite takes a string where it expects a table.
                Token::SingleQuotedString(text) if follows(&["from", "join"]) => names.insert(text.to_lowercase()),
                _ => false,
            };
        }
        let reason = "it must be a SELECT, and can change nothing. For DDL, run: metasrv sql";
        ensure!(reads, StatementSnafu { reason });
        Ok(Self { sql: sql.to_owned(), names, reads_unnamed_columns })
    }

    pub fn sql(&self) -> &str {
        &self.sql
    }

    pub fn reads_table(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Those of a table's columns that it may read. The first is always among them, since a table needs one.
    pub fn columns_read(&self, columns: &[Column]) -> Vec<Column> {
        let is_read =
            |index, column: &Column| index == 0 || self.reads_unnamed_columns || self.names.contains(column.name);
        columns
            .iter()
            .enumerate()
            .filter(|(index, column)| is_read(*index, column))
            .map(|(_, column)| *column)
            .collect()
    }
}

/// Without blanks, comments and final semicolons.
fn tokenize(sql: &str, dialect: Dialect) -> Result<Vec<Token>, Error> {
    let tokens = match dialect {
        Dialect::Sqlite => Tokenizer::new(&SQLiteDialect {}, sql).tokenize(),
        Dialect::ClickHouse => Tokenizer::new(&ClickHouseDialect {}, sql).tokenize(),
    };
    let mut tokens = tokens.map_err(|error| Error::Statement { reason: error.to_string() })?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    while tokens.pop_if(|token| *token == Token::SemiColon).is_some() {}
    Ok(tokens)
}

fn is_any(token: &Token, keywords: &[&str]) -> bool {
    let Token::Word(word) = token else { return false };
    word.quote_style.is_none() && keywords.iter().any(|keyword| word.value.eq_ignore_ascii_case(keyword))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    fn reads(sql: &str) -> String {
        let query = Query::new(sql, Dialect::Sqlite).unwrap();
        let columns = query.columns_read(&["id", "type", "table"].map(|name| Column { name, kind: Kind::Text }));
        let tables = ["events", "nodes"].into_iter().filter(|table| query.reads_table(table));
        tables.chain(columns.iter().map(|column| column.name)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn only_what_is_named_is_read() {
        assert_eq!(reads("SELECT count(*) AS events FROM Nodes WHERE id = 'events' -- type\n;"), "nodes id");
        assert_eq!(reads("select [table], `TYPE` from 'events', main.\"nodes\""), "events nodes id type table");
        assert_eq!(reads("SELECT n.* FROM nodes n"), "nodes id type table");
        assert_eq!(reads("SELECT 1 FROM nodes NATURAL JOIN events"), "events nodes id type table");
    }

    #[test]
    fn anything_but_one_reading_statement_is_refused() {
        for (sql, reason) in [
            (" ; -- nothing", "empty"),
            ("SELECT 1; SELECT 2", "one statement"),
            ("DROP TABLE nodes", "must be a SELECT"),
            ("SELECT 1 INTO OUTFILE 'x'", "must be a SELECT"),
            ("SELECT\n 'open", "Line: 2"),
            (&format!("SELECT 1{}", " ".repeat(MAX_QUERY_BYTES)), "the limit"),
        ] {
            let error = Query::new(sql, Dialect::ClickHouse).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
        assert!(Query::new(r"(SELECT 'it\'s; one')", Dialect::ClickHouse).is_ok());
    }
}
