//! What the manager reports to its callers, and what a step reports to the runner.

use std::fmt::{self, Display};

use serde_json::Value;
use snafu::Snafu;

use crate::ProcedureId;

/// The result of a call on the [`Manager`](crate::Manager).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the [`Manager`](crate::Manager) did not do what was asked.
#[derive(Debug, Snafu)]
#[non_exhaustive]
pub enum Error {
    /// The outcome is unknown. Ask the next leader, under the same request id.
    #[snafu(display("this server's term as leader has ended"))]
    TermEnded,
    /// No such procedure is live or in history.
    #[snafu(display("no procedure {id}: it never existed, or history no longer keeps it"))]
    NotFound {
        /// The id asked for.
        id: ProcedureId,
    },
    /// The request id belongs to another request.
    #[snafu(display(
        "request id {request_id:?} was used for a different request (procedure {id}). Look at that first: a new id runs the work anew"
    ))]
    RequestIdReused {
        /// The id that was sent again.
        request_id: String,
        /// The procedure that owns it.
        id: ProcedureId,
    },
    /// A queue is full. Nothing was stored; try later.
    #[snafu(display("{message}"))]
    Overloaded {
        /// Which queue, and what holds it up.
        message: String,
    },
    /// The request can never succeed as it is.
    #[snafu(display("{message}"))]
    Invalid {
        /// What is wrong with it.
        message: String,
    },
    /// The procedure is in a state that does not allow the command.
    #[snafu(display("{message}"))]
    WrongState {
        /// The state, and what it allows.
        message: String,
    },
    /// A stored value is damaged, or of a newer format.
    #[snafu(display("cannot read {key} in the store: {reason}"))]
    Unreadable {
        /// Where the value lies.
        key: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The store refused the operation.
    #[snafu(display("{source}"))]
    Store {
        /// The store's error.
        source: metasrv_kv::Error,
    },
}

impl From<metasrv_kv::Error> for Error {
    fn from(source: metasrv_kv::Error) -> Self {
        match source {
            metasrv_kv::Error::TermEnded => Self::TermEnded,
            source => Self::Store { source },
        }
    }
}

/// A step's failure. The constructor decides what the runner does next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepError {
    pub(crate) kind: StepErrorKind,
    pub(crate) message: String,
    pub(crate) output: Option<Box<Value>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StepErrorKind {
    Retry { waiting_for: Option<String> },
    Refused,
    Fatal,
    TermEnded,
}

impl StepError {
    /// The step is tried again after a back-off. When its attempts run out, the procedure pauses.
    pub fn retry(message: impl Display) -> Self {
        Self::new(StepErrorKind::Retry { waiting_for: None }, message)
    }

    /// Like [`retry`](Self::retry), and [`Manager::wake`](crate::Manager::wake) with the same `resource` makes the
    /// procedure go on at once, even if it has paused by then.
    pub fn unreachable(resource: impl Into<String>, message: impl Display) -> Self {
        Self::new(StepErrorKind::Retry { waiting_for: Some(resource.into()) }, message)
    }

    /// From a first step that has changed nothing: the procedure ends `failed`, with no rollback. Once it has taken
    /// a fence or finished a step, this is the same as [`fatal`](Self::fatal).
    pub fn refused(message: impl Display) -> Self {
        Self::new(StepErrorKind::Refused, message)
    }

    /// The procedure rolls back. If it cannot, it pauses for an operator.
    pub fn fatal(message: impl Display) -> Self {
        Self::new(StepErrorKind::Fatal, message)
    }

    /// The step learned that a newer leader exists. The term ends, and nothing is undone.
    pub fn superseded(message: impl Display) -> Self {
        Self::new(StepErrorKind::TermEnded, message)
    }

    /// Stored as the procedure's output if this error ends it as `failed`, for a program to tell causes apart.
    pub fn output(self, output: Value) -> Self {
        Self { output: Some(Box::new(output)), ..self }
    }

    fn new(kind: StepErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), output: None }
    }
}

impl Display for StepError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for StepError {}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        match error {
            Error::TermEnded => Self::superseded(error),
            error => Self::fatal(error),
        }
    }
}

impl From<metasrv_kv::Error> for StepError {
    fn from(error: metasrv_kv::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<serde_json::Error> for StepError {
    fn from(error: serde_json::Error) -> Self {
        Self::fatal(error)
    }
}
