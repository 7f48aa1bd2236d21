//! Why a leader did not do what was asked.

use metasrv_plan::{PlanError, PlanErrorKind};
use snafu::Snafu;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Snafu)]
pub enum Error {
    /// The outcome is unknown. Ask the next leader.
    #[snafu(display("this server's term as leader has ended"))]
    TermEnded,
    /// The statements were checked and nothing was changed.
    #[snafu(display("{}", problems.iter().map(|problem| problem.message.as_str()).collect::<Vec<_>>().join("; ")))]
    Problems { problems: Vec<Problem> },
    /// Refused before any effect.
    #[snafu(display("{source}"))]
    Refused { source: PlanError },
    /// The datanode must stop serving.
    #[snafu(display("{message}"))]
    NodeRefused { message: String },
    /// From the framework or the store. Never its `TermEnded`.
    #[snafu(display("{source}"))]
    Procedure { source: metasrv_procedure::Error },
}

/// One statement that cannot run.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// Its index in the request.
    pub statement: usize,
    pub line: u32,
    pub kind: PlanErrorKind,
    pub message: String,
}

impl Error {
    pub(crate) fn refused(kind: PlanErrorKind, message: impl Into<String>) -> Self {
        Self::Refused { source: PlanError::new(kind, message) }
    }

    /// For problems in what is left of a request after `count` statements.
    pub(crate) fn after_statements(mut self, count: usize) -> Self {
        if let Self::Problems { problems } = &mut self {
            problems.iter_mut().for_each(|problem| problem.statement += count);
        }
        self
    }

    pub(crate) fn unreadable(key: &str, reason: impl ToString) -> Self {
        metasrv_procedure::Error::Unreadable { key: key.to_owned(), reason: reason.to_string() }.into()
    }
}

impl From<metasrv_procedure::Error> for Error {
    fn from(source: metasrv_procedure::Error) -> Self {
        match source {
            metasrv_procedure::Error::TermEnded => Self::TermEnded,
            source => Self::Procedure { source },
        }
    }
}

impl From<metasrv_kv::Error> for Error {
    fn from(error: metasrv_kv::Error) -> Self {
        metasrv_procedure::Error::from(error).into()
    }
}

impl From<PlanError> for Error {
    fn from(source: PlanError) -> Self {
        Self::Refused { source }
    }
}
