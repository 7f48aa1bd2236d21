//! Why a value, type or expression was refused.

use snafu::Snafu;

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
