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
    /// It may be valid SQL, but metasrv cannot compute it.
    #[snafu(display("metasrv cannot evaluate {what}"))]
    Unsupported { what: String },
}

impl ValueError {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid { message: message.into() }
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

pub(crate) fn bad_syntax(type_name: impl Display, text: &str) -> ValueError {
    ValueError::invalid(format!("invalid input syntax for type {type_name}: {}", excerpt(text)))
}

pub(crate) fn bad_range(type_name: impl Display, text: &str) -> ValueError {
    ValueError::invalid(format!("value {} is out of range for type {type_name}", excerpt(text)))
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
