//! What surrounds the DDL in a dump: `SET`, `set_config`, `setval` and transaction control.

use metasrv_catalog::{AlterSequence, ConstraintMode, SequenceAction, Task};
use metasrv_types::{DataType, Expr, Interval, IntervalFields, Value};
use sqlparser::tokenizer::Token;

use super::Reader;
use super::expr::{relation_literal, relation_name};
use super::parameters::{Heeded, Parameters};
use super::words::{Words, is_word};
use crate::error::{Refusal, Result};

/// PostgreSQL's spellings of an option's truth.
pub(crate) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "on" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "off" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

/// The names in a search path that is given as one string.
fn schema_list(text: &str) -> Vec<String> {
    let mut is_quoted = false;
    let items = text.split(|character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    let unquote = |item: &str| match item.strip_prefix('"').and_then(|item| item.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => item.to_ascii_lowercase(),
    };
    items.map(str::trim).map(unquote).collect()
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
            self.session.commit();
        } else if self.sees("ROLLBACK") || self.sees("ABORT") {
            let message = "ROLLBACK cannot be run: remove it and what it would undo, or use --dry-run";
            return Err(Refusal::syntax(self.start, message));
        } else if self.sees_call("set_config") || self.sees_call("setval") {
            return self.call();
        } else if self.eat("DISCARD ALL") {
            self.session.change_parameters(false, |parameters| *parameters = Parameters::default());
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
            return self.set_constraints();
        }
        let name = self.setting_name()?;
        let _ = self.eat("TO") || self.consume_token(&Token::Eq);
        let values = if self.eat("DEFAULT") || (name == "timezone" && self.eat("LOCAL")) {
            None
        } else if name == "timezone" && self.eat("INTERVAL") {
            Some(vec![self.interval_in_hours()?])
        } else {
            Some(self.comma_separated(Self::parameter_value)?)
        };
        self.apply_setting(&name, values, local)
    }

    fn set_constraints(&mut self) -> Result<()> {
        let name = |reader: &mut Self| {
            let first = reader.name()?;
            Ok(Some(if reader.consume_token(&Token::Period) { reader.name()? } else { first }))
        };
        let names = if self.eat("ALL") { vec![None] } else { self.comma_separated(name)? };
        let Some(deferred) = self.choose(&[("DEFERRED", true), ("IMMEDIATE", false)]) else {
            return self.unexpected("DEFERRED or IMMEDIATE");
        };
        self.session.constraint_modes.extend(names.into_iter().map(|name| ConstraintMode { name, deferred }));
        Ok(())
    }

    fn reset(&mut self) -> Result<()> {
        if self.eat("ALL") {
            self.session.change_parameters(false, Parameters::reset_all);
            return Ok(());
        }
        let name = self.setting_name()?;
        self.apply_setting(&name, None, false)
    }

    /// SQL spells some parameters as phrases.
    fn setting_name(&mut self) -> Result<String> {
        let phrase = self.choose(&[
            ("SCHEMA", "search_path"),
            ("TIME ZONE", "timezone"),
            ("NAMES", "client_encoding"),
            ("XML OPTION", "xmloption"),
            ("SESSION AUTHORIZATION", "session_authorization"),
        ]);
        Ok(phrase.map_or_else(|| self.parameter_name(), |name| Ok(name.to_owned()))?.to_ascii_lowercase())
    }

    /// What follows `SET TIME ZONE INTERVAL`.
    fn interval_in_hours(&mut self) -> Result<String> {
        let (at, text) = (self.here(), self.string()?);
        let fields = self.choose(&[("HOUR TO MINUTE", IntervalFields::HourToMinute), ("HOUR", IntervalFields::Hour)]);
        match Value::parse(&DataType::Interval(fields, None), &text) {
            Ok(Value::Interval(Interval { months: 0, days: 0, micros })) => Ok((micros as f64 / 3.6e9).to_string()),
            _ => Err(Refusal::syntax(at, "a time zone's interval must be of hours and minutes, such as '+05:30'")),
        }
    }

    /// `None` for the values restores the default.
    fn apply_setting(&mut self, name: &str, values: Option<Vec<String>>, local: bool) -> Result<()> {
        let heeded = self.session.change_parameters(local, |parameters| parameters.set(name, values.as_deref()));
        if heeded.map_err(|message| Refusal::syntax(self.start, message))? == Heeded::No {
            self.session.warn(self.start, format!("SET {name} has no effect"));
        }
        Ok(())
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
                let name = name.to_ascii_lowercase();
                let values = if name == "search_path" { schema_list(value) } else { vec![value.clone()] };
                return self.apply_setting(&name, Some(values), *local).map(|()| None);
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
