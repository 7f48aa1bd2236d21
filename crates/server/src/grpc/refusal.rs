//! The status code of every error.

use std::fmt::Display;

use metasrv_plan::PlanErrorKind;
use metasrv_proto::InvalidMessage;
use metasrv_proto::status::{bounded, term_ended};
use tokio::task::JoinError;
use tonic::{Code, Status};

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

/// A status that other crates' errors convert to.
pub(crate) struct Refusal(Status);

impl Refusal {
    pub fn new(code: Code, message: impl Display) -> Self {
        let status = bounded(code, message.to_string());
        if matches!(code, Code::Internal | Code::DataLoss) {
            tracing::error!("a call failed: {}", status.message());
        }
        Self(status)
    }
}

pub(crate) fn invalid(message: impl Display) -> Refusal {
    Refusal::new(Code::InvalidArgument, message)
}

pub(super) fn plan_code(kind: PlanErrorKind) -> Code {
    match kind {
        PlanErrorKind::NotFound => Code::NotFound,
        PlanErrorKind::AlreadyExists => Code::AlreadyExists,
        PlanErrorKind::Invalid => Code::InvalidArgument,
        PlanErrorKind::Unsupported => Code::Unimplemented,
        PlanErrorKind::TooLarge => Code::OutOfRange,
        PlanErrorKind::InUse | PlanErrorKind::NoDatanode => Code::FailedPrecondition,
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        refusal.0
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<InvalidMessage> for Refusal {
    fn from(error: InvalidMessage) -> Self {
        Self(error.into())
    }
}

impl From<JoinError> for Refusal {
    fn from(error: JoinError) -> Self {
        if error.is_panic() { Self::new(Code::Internal, error) } else { Self(term_ended()) }
    }
}

impl From<metasrv_ddl::Error> for Refusal {
    fn from(error: metasrv_ddl::Error) -> Self {
        use metasrv_ddl::Error;
        let code = match error {
            Error::TermEnded => return Self(term_ended()),
            Error::Procedure { source } => return source.into(),
            Error::Problems { ref problems } => problems.first().map_or(Code::Internal, |first| plan_code(first.kind)),
            Error::Refused { ref source } => plan_code(source.kind()),
            Error::NodeRefused { .. } => Code::FailedPrecondition,
        };
        Self::new(code, error)
    }
}

impl From<metasrv_procedure::Error> for Refusal {
    fn from(error: metasrv_procedure::Error) -> Self {
        use metasrv_procedure::Error;
        let code = match &error {
            Error::TermEnded => return Self(term_ended()),
            Error::NotFound { .. } => Code::NotFound,
            Error::RequestIdReused { .. } => Code::AlreadyExists,
            Error::Overloaded { .. } => Code::ResourceExhausted,
            Error::Invalid { .. } => Code::InvalidArgument,
            Error::WrongState { .. } => Code::FailedPrecondition,
            Error::Unreadable { .. } | Error::Store { source: metasrv_kv::Error::Corrupt { .. } } => Code::DataLoss,
            Error::Store { source: metasrv_kv::Error::TooLarge { .. } } => Code::OutOfRange,
            _ => Code::Internal,
        };
        Self::new(code, error)
    }
}
