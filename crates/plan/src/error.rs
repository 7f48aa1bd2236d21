//! Why a task is refused.

use metasrv_catalog::Sequence;
use metasrv_types::ValueError;
use serde::{Deserialize, Serialize};
use snafu::Snafu;

/// A refusal, before any effect. The message names the object, the cause and, where there is one, the next move.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Snafu)]
#[snafu(display("{message}"))]
pub struct PlanError {
    kind: PlanErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanErrorKind {
    NotFound,
    AlreadyExists,
    Invalid,
    /// PostgreSQL would accept it.
    Unsupported,
    /// Other objects depend on what would be dropped or changed.
    InUse,
    TooLarge,
    NoDatanode,
    /// An operator has stopped all DDL.
    Frozen,
}

impl PlanError {
    pub fn new(kind: PlanErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn used_up(sequence: &Sequence) -> Self {
        let message = format!("sequence {} is used up. Widen or restart it with ALTER SEQUENCE", sequence.name);
        Self::new(PlanErrorKind::Invalid, message)
    }

    pub fn kind(&self) -> PlanErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Says first what the message is about.
    pub(super) fn about(self, subject: impl std::fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{subject}: {}", self.message) }
    }
}

/// For a definition, whose text history keeps anyway. An `INSERT` words its own errors, without its values.
impl From<ValueError> for PlanError {
    fn from(error: ValueError) -> Self {
        let kind = if error.is_unsupported() { PlanErrorKind::Unsupported } else { PlanErrorKind::Invalid };
        Self::new(kind, error.with_value())
    }
}

pub(super) type Result<T = ()> = std::result::Result<T, PlanError>;

/// Makes a [`PlanError`] of the given kind, with a formatted message.
macro_rules! refusal {
    ($kind:ident, $($message:tt)+) => {
        $crate::PlanError::new($crate::PlanErrorKind::$kind, format!($($message)+))
    };
}

/// Returns a [`refusal!`].
macro_rules! refuse {
    ($($refusal:tt)+) => {
        return Err($crate::error::refusal!($($refusal)+))
    };
}

pub(super) use {refusal, refuse};
