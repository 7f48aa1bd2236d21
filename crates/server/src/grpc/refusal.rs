//! The reason of every error, and so its status code.

use std::fmt::Display;

use metasrv_plan::PlanErrorKind;
use metasrv_proto::InvalidMessage;
use metasrv_proto::status::{Reason, term_ended};
use tokio::task::JoinError;
use tonic::Status;

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

/// A status that other crates' errors convert to.
pub(crate) struct Refusal(Status);

impl Refusal {
    pub fn new(reason: Reason, message: impl Display) -> Self {
        let status = reason.status(message.to_string());
        if matches!(reason, Reason::Internal | Reason::Damaged) {
            tracing::error!("a call failed: {}", status.message());
        }
        Self(status)
    }
}

pub(crate) fn invalid(message: impl Display) -> Refusal {
    Refusal::new(Reason::Invalid, message)
}

pub(super) fn plan_reason(kind: PlanErrorKind) -> Reason {
    match kind {
        PlanErrorKind::NotFound => Reason::NotFound,
        PlanErrorKind::AlreadyExists => Reason::AlreadyExists,
        PlanErrorKind::Invalid => Reason::Invalid,
        PlanErrorKind::Unsupported => Reason::Unsupported,
        PlanErrorKind::TooLarge => Reason::TooLarge,
        PlanErrorKind::InUse => Reason::InUse,
        PlanErrorKind::NoDatanode => Reason::NoDatanode,
        PlanErrorKind::Frozen => Reason::Frozen,
    }
}

/// Why a procedure that ended `failed` was refused, and the index of the statement at fault.
pub(super) fn failure(procedure: &metasrv_procedure::ProcedureInfo) -> (Reason, usize) {
    metasrv_ddl::refusal_in(procedure).map_or((Reason::WrongState, 0), |(kind, index)| (plan_reason(kind), index))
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
        if error.is_panic() { Self::new(Reason::Internal, error) } else { Self(term_ended()) }
    }
}

impl From<metasrv_ddl::Error> for Refusal {
    fn from(error: metasrv_ddl::Error) -> Self {
        use metasrv_ddl::Error;
        let reason = match error {
            Error::TermEnded => return Self(term_ended()),
            Error::Procedure { source } => return source.into(),
            Error::Problems { ref problems } => {
                problems.first().map_or(Reason::Internal, |first| plan_reason(first.kind))
            }
            Error::Refused { ref source } => plan_reason(source.kind()),
            Error::NodeRefused { .. } => Reason::WrongState,
        };
        Self::new(reason, error)
    }
}

impl From<metasrv_procedure::Error> for Refusal {
    fn from(error: metasrv_procedure::Error) -> Self {
        use metasrv_procedure::Error;
        let reason = match &error {
            Error::TermEnded => return Self(term_ended()),
            Error::NotFound { .. } => Reason::NotFound,
            Error::RequestIdReused { .. } => Reason::RequestIdReused,
            Error::Overloaded { .. } => Reason::Overloaded,
            Error::Invalid { .. } => Reason::Invalid,
            Error::WrongState { .. } => Reason::WrongState,
            Error::Unreadable { .. } | Error::Store { source: metasrv_kv::Error::Corrupt { .. } } => Reason::Damaged,
            Error::Store { source: metasrv_kv::Error::TooLarge { .. } } => Reason::TooLarge,
            _ => Reason::Internal,
        };
        Self::new(reason, error)
    }
}
