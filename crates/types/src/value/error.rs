//! Why a value, type or expression was refused.

use std::fmt::Display;

use snafu::Snafu;

use crate::MAX_VALUE_BYTES;

/// A refusal by the value layer. Messages follow PostgreSQL's; the caller adds the column or table.
#[derive(Clone, Debug, PartialEq, Eq, Snafu)]
pub enum ValueError {
    /// PostgreSQL would refuse it too.
    #[snafu(display("{message}"))]
    Invalid { message: String },
    /// Like `Invalid`, for one value. That may be a row's, which no log or history may keep, so `Display` leaves it out.
    #[snafu(display("{message}"))]
    BadValue { message: String, excerpt: String },
    /// It may be valid SQL, but metasrv cannot compute it.
    #[snafu(display("metasrv cannot evaluate {what}"))]
    Unsupported { what: String },
}

impl ValueError {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid { message: message.into() }
    }

    pub fn bad_value(message: impl Into<String>, value: &str) -> Self {
        Self::BadValue { message: message.into(), excerpt: excerpt(value) }
    }

    /// The message with the value that it is about. Only for the value's sender, or for a constant of a definition.
    pub fn with_value(&self) -> String {
        match self {
            Self::BadValue { message, excerpt } => format!("{message}: {excerpt}"),
            other => other.to_string(),
        }
    }

    pub fn unsupported(what: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into() }
    }

    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Unsupported { .. })
    }
}

pub(crate) type Result<T, E = ValueError> = std::result::Result<T, E>;

/// Quotes user text for a message, cutting it short if it is long.
pub(crate) fn excerpt(text: &str) -> String {
    const SHOWN_CHARACTERS: usize = 60;
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// A message of PostgreSQL's, without the value of a row that it may quote.
pub fn postgres_message(sql_state: &str, message: &str) -> String {
    const QUOTES: [char; 8] = ['"', '«', '»', '„', '“', '”', '「', '」'];
    match sql_state.get(..2) {
        Some("P0") => {
            return format!("a function or trigger raised SQLSTATE {sql_state}; PostgreSQL's log has its text");
        }
        // A bad `tsquery` or `jsonpath` counts as a syntax error, and not as a data exception.
        Some("22") => {}
        _ if sql_state == "42601" => {}
        _ => return message.to_owned(),
    }
    // Quotes inside a value are not escaped, so all from the first quote to the last goes.
    let (before, rest) = message.split_once(QUOTES).unwrap_or((message, ""));
    let after = rest.rsplit_once(QUOTES).map_or("", |(_, after)| after);
    format!("{}{after}", before.trim_end()).split(':').next().unwrap_or_default().to_owned()
}

pub(crate) fn bad_syntax(type_name: impl Display, text: &str) -> ValueError {
    ValueError::bad_value(format!("invalid input syntax for type {type_name}"), text)
}

pub(crate) fn bad_range(type_name: impl Display, text: &str) -> ValueError {
    ValueError::bad_value(format!("value is out of range for type {type_name}"), text)
}

pub(crate) fn overflow(type_name: impl Display) -> ValueError {
    ValueError::invalid(format!("{type_name} out of range"))
}

pub(crate) fn division_by_zero() -> ValueError {
    ValueError::invalid("division by zero")
}

pub(crate) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_VALUE_BYTES {
        return Err(ValueError::invalid(format!(
            "a value, expression or row may hold at most {} MiB",
            MAX_VALUE_BYTES >> 20
        )));
    }
    Ok(())
}
