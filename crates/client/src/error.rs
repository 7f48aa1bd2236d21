//! The client's errors. Each kind tells the caller what happened to the request.

use snafu::Snafu;
use tonic::{Code, Status};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not succeed.
#[derive(Debug, Snafu)]
#[non_exhaustive]
pub enum Error {
    /// An address is not `HOST:PORT`.
    #[snafu(display("invalid address \"{address}\": {reason}"))]
    #[non_exhaustive]
    InvalidAddress {
        /// As given, without any credentials.
        address: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The request was refused and had no effect. Sending it again unchanged is unlikely to help.
    #[snafu(display("{message}"))]
    #[non_exhaustive]
    Refused {
        /// The gRPC status code. It is `Unauthenticated` for a fault in TLS as well as in the token.
        code: Code,
        /// The cause.
        message: String,
    },
    /// Nobody answered in time, and nothing was changed. It is safe to try again.
    #[snafu(display("{message}"))]
    #[non_exhaustive]
    Unreachable {
        /// Who was asked, and what came of it.
        message: String,
    },
    /// A change was sent, and no answer came. It may have taken effect, or may yet.
    #[snafu(display("the outcome is unknown: {message}"))]
    #[non_exhaustive]
    OutcomeUnknown {
        /// Sending the request again under this id is safe, and gives the outcome.
        request_id: Option<String>,
        /// Who was asked, and what came of it.
        message: String,
    },
    /// An answer could not be understood, perhaps because the server is newer than this client.
    #[snafu(display("cannot understand the answer: {message}"))]
    #[non_exhaustive]
    InvalidResponse {
        /// What is wrong with it.
        message: String,
    },
}

impl Error {
    /// The gRPC status code of a refusal.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub(crate) fn refused(status: &Status) -> Self {
        Self::Refused { code: status.code(), message: describe(status) }
    }

    /// For a status of which [`metasrv_net::is_denial`] holds.
    pub(crate) fn denied(place: &str, status: &Status) -> Self {
        let code = if status.code() == Code::PermissionDenied { status.code() } else { Code::Unauthenticated };
        Self::Refused { code, message: format!("{place}: {}", describe(status)) }
    }

    pub(crate) fn invalid_response(cause: impl ToString) -> Self {
        Self::InvalidResponse { message: cause.to_string() }
    }
}

/// A field that the protocol promises.
pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Error::invalid_response(format!("it has no {name}")))
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(std::error::Error::source(status), |cause| cause.source())
}

/// Whether the call failed before anything was sent.
pub(crate) fn never_connected(status: &Status) -> bool {
    causes(status).any(|cause| cause.is::<tonic::ConnectError>())
}

/// The root cause of a status: the outer layers of a transport error say only "transport error".
pub(crate) fn describe(status: &Status) -> String {
    match causes(status).last() {
        Some(cause) => cause.to_string(),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}
