//! What surrounds the DDL in a dump: `SET`, `set_config`, `setval` and transaction control.

use metasrv_catalog::{AlterSequence, SequenceAction, Task};
use metasrv_types::{DEFAULT_SCHEMA, Expr};
use sqlparser::tokenizer::Token;

use super::Reader;
use super::expr::{relation_literal, relation_name};
use super::words::{Words, fold, is_word};
use crate::error::{Refusal, Result};

/// Parameters that pg_dump and its like set, and that could not change what a statement does here.
#[rustfmt::skip]
const HARMLESS_PARAMETERS: &[&str] = &[
    "check_function_bodies", "client_encoding", "client_min_messages", "default_table_access_method",
    "default_tablespace", "default_with_oids", "escape_string_warning", "idle_in_transaction_session_timeout",
    "lock_timeout", "row_security", "statement_timeout", "transaction_timeout", "xmloption",
];

/// PostgreSQL's spellings of an option's truth.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "on" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "off" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

impl Reader<'_, '_> {
    pub(super) fn session_statement(&mut self) -> Result<Option<Task>> {
        self.refuse(&["COMMIT PREPARED", "ROLLBACK PREPARED"])?;
        if self.eat("SET") {
            self.set()?;
        } else if self.eat("RESET") {
            self.reset()?;
        } else if self.eat_any(&["BEGIN", "START TRANSACTION"]) {
            self.transaction_modes();
            if self.sees("READ ONLY") {
                return Err(Refusal::syntax(self.start, "a READ ONLY transaction can change nothing: use --dry-run"));
            }
        } else if self.eat_any(&["COMMIT", "END"]) {
            self.transaction_modes();
            self.session.committed = true;
            if let Some(schema) = self.session.schema_after_commit.take() {
                self.session.schema = schema;
            }
        } else if self.sees("ROLLBACK") || self.sees("ABORT") {
            let message = "ROLLBACK cannot be run: remove it and what it would undo, or use --dry-run";
            return Err(Refusal::syntax(self.start, message));
        } else if self.sees_call("set_config") || self.sees_call("setval") {
            return self.call();
        } else {
            return Err(self.other_statement());
        }
        Ok(None)
    }

    fn transaction_modes(&mut self) {
        #[rustfmt::skip]
        let modes = [
            "WORK", "TRANSACTION", "ISOLATION LEVEL", "SERIALIZABLE", "REPEATABLE READ", "READ COMMITTED",
            "READ UNCOMMITTED", "READ WRITE", "DEFERRABLE", "NOT DEFERRABLE", "AND CHAIN", "AND NO CHAIN",
        ];
        while self.eat_any(&modes) || self.consume_token(&Token::Comma) {}
    }

    fn set(&mut self) -> Result<()> {
        if self.eat_any(&["TRANSACTION", "SESSION CHARACTERISTICS AS TRANSACTION"]) {
            self.transaction_modes();
            return Ok(());
        }
        let local =
            !self.sees("SESSION AUTHORIZATION") && self.choose(&[("LOCAL", true), ("SESSION", false)]) == Some(true);
        if self.eat("CONSTRAINTS") {
            self.comma_separated(|reader| reader.parameter_name())?;
            self.warn("SET CONSTRAINTS has no effect");
            return if self.eat_any(&["DEFERRED", "IMMEDIATE"]) {
                Ok(())
            } else {
                self.unexpected("DEFERRED or IMMEDIATE")
            };
        }
        let name = match self.parameter_phrase() {
            Some(name) => name.to_owned(),
            None => self.parameter_name()?,
        };
        let _ = self.eat("TO") || self.consume_token(&Token::Eq);
        let values = if self.eat("DEFAULT") { None } else { Some(self.comma_separated(Self::parameter_value)?) };
        self.apply_setting(&name.to_ascii_lowercase(), values, local)
    }

    fn reset(&mut self) -> Result<()> {
        if self.eat("ALL") {
            self.session.backslash_escapes = false;
            return self.apply_setting("search_path", None, false);
        }
        let name = match self.parameter_phrase() {
            Some(name) => name.to_owned(),
            None => self.parameter_name()?,
        };
        self.apply_setting(&name.to_ascii_lowercase(), None, false)
    }

    /// The parameters that SQL also spells as phrases.
    fn parameter_phrase(&mut self) -> Option<&'static str> {
        self.choose(&[
            ("SCHEMA", "search_path"),
            ("TIME ZONE", "timezone"),
            ("NAMES", "client_encoding"),
            ("XML OPTION", "xmloption"),
            ("SESSION AUTHORIZATION", "role"),
        ])
    }

    /// `None` for the values restores the default.
    fn apply_setting(&mut self, name: &str, values: Option<Vec<String>>, local: bool) -> Result<()> {
        let first = values.as_ref().and_then(|values| values.first());
        match name {
            "search_path" => self.set_search_path(values.unwrap_or_else(|| vec![DEFAULT_SCHEMA.to_owned()]), local),
            "standard_conforming_strings" => {
                let standard = first.map_or(Some(true), |value| boolean(value));
                let standard =
                    standard.ok_or_else(|| Refusal::syntax(self.start, format!("{name} must be on or off")))?;
                self.session.backslash_escapes = !standard;
            }
            "timezone" if first.is_some_and(|zone| ["utc", "gmt", "+00:00", "0"].contains(&&*zone.to_lowercase())) => {}
            "timezone" if first.is_some() => {
                self.session.warn(self.start, "SET TIME ZONE has no effect: a time without an offset is read as UTC");
            }
            _ if first.is_none() || HARMLESS_PARAMETERS.contains(&name) => {}
            _ => self.session.warn(self.start, format!("SET {name} has no effect")),
        }
        Ok(())
    }

    fn set_search_path(&mut self, path: Vec<String>, local: bool) {
        let mut schemas =
            path.into_iter().filter(|schema| !["", "$user", "pg_catalog", "pg_temp"].contains(&&**schema));
        let first = schemas.next().map(|schema| fold(&schema, Some('"')));
        if let (Some(first), Some(_)) = (&first, schemas.next()) {
            self.session.warn(self.start, format!("only the first schema of the search path is used: {first}"));
        }
        let old = std::mem::replace(&mut self.session.schema, first);
        self.session.schema_after_commit = local.then(|| self.session.schema_after_commit.take().unwrap_or(old));
    }

    pub(super) fn parameter_name(&mut self) -> Result<String> {
        let name = self.label()?;
        if self.consume_token(&Token::Period) { Ok(format!("{name}.{}", self.label()?)) } else { Ok(name) }
    }

    /// A word, a string or a number, as text.
    pub(super) fn parameter_value(&mut self) -> Result<String> {
        let sign = if !self.consume_token(&Token::Plus) && self.consume_token(&Token::Minus) { "-" } else { "" };
        match self.peek_token().token {
            Token::Number(digits, _) => {
                self.advance_token();
                Ok(format!("{sign}{digits}"))
            }
            Token::SingleQuotedString(_) if sign.is_empty() => self.string(),
            Token::Word(_) if sign.is_empty() => self.label(),
            _ => self.unexpected("a value"),
        }
    }

    fn sees_call(&self, function: &str) -> bool {
        let is = |index, word| is_word(&self.peek_nth_token_ref(index).token, word);
        self.sees("SELECT") && (is(1, function) || is(1, "pg_catalog") && is(3, function))
    }

    /// `SELECT set_config(...)` or `SELECT setval(...)`, with constants.
    fn call(&mut self) -> Result<Option<Task>> {
        self.advance_token();
        let start = self.start;
        let computed = || Refusal::unsupported(start, "SELECT, other than of setval or set_config with constants,");
        let (Expr::Function { schema: _, name, args }, true) = (self.expr()?, self.at_end()) else {
            return Err(computed());
        };
        let (sequence, value, is_called) = match (name.as_str(), &args[..]) {
            ("set_config", [Expr::String(name), Expr::String(value), Expr::Boolean(local)]) => {
                let unquote = |item: &str| match item.strip_prefix('"').and_then(|item| item.strip_suffix('"')) {
                    Some(quoted) => quoted.replace("\"\"", "\""),
                    None => item.to_ascii_lowercase(),
                };
                let values = value.split(',').map(str::trim).map(unquote).collect();
                return self.apply_setting(&name.to_ascii_lowercase(), Some(values), *local).map(|()| None);
            }
            ("setval", [sequence, value]) => (sequence, value, true),
            ("setval", [sequence, value, Expr::Boolean(is_called)]) => (sequence, value, *is_called),
            _ => return Err(computed()),
        };
        let (Some((sequence, _)), Expr::Number(value) | Expr::String(value)) = (relation_literal(sequence), value)
        else {
            return Err(computed());
        };
        let value = value.parse().map_err(|_| Refusal::syntax(start, "setval takes an integer of at most 64 bits"))?;
        let (name, action) = (relation_name(sequence, self.session)?, SequenceAction::SetValue { value, is_called });
        Ok(Some(Task::AlterSequence(AlterSequence { name, if_exists: false, action })))
    }
}
