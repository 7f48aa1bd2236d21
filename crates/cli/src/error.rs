//! Why a command did not succeed. Each kind has its exit code.

use snafu::Snafu;

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug, Snafu)]
pub(crate) enum Error {
    /// The command failed or was refused.
    #[snafu(display("{message}"))]
    Failed { message: String },
    /// The command line or the configuration is wrong.
    #[snafu(display("{message}"))]
    Usage { message: String },
    /// The work is still running, or its outcome is unknown.
    #[snafu(display("{message}"))]
    Unfinished { message: String },
}

impl Error {
    pub(crate) fn failed(message: impl ToString) -> Self {
        Self::Failed { message: message.to_string() }
    }

    pub(crate) fn usage(message: impl ToString) -> Self {
        Self::Usage { message: message.to_string() }
    }

    pub(crate) fn unfinished(message: impl ToString) -> Self {
        Self::Unfinished { message: message.to_string() }
    }

    /// Adds a line to the message.
    pub(crate) fn and(mut self, line: impl AsRef<str>) -> Self {
        let (Self::Failed { message } | Self::Usage { message } | Self::Unfinished { message }) = &mut self;
        message.push('\n');
        message.push_str(line.as_ref());
        self
    }

    pub(crate) fn exit_code(&self) -> u8 {
        match self {
            Self::Failed { .. } => 1,
            Self::Usage { .. } => 2,
            Self::Unfinished { .. } => 3,
        }
    }
}

impl From<metasrv_client::CredentialsError> for Error {
    fn from(error: metasrv_client::CredentialsError) -> Self {
        Self::usage(error)
    }
}

impl From<metasrv_client::Error> for Error {
    fn from(error: metasrv_client::Error) -> Self {
        use metasrv_client::Error::{InvalidAddress, OutcomeUnknown, Unreachable};
        match error {
            InvalidAddress { .. } => Self::usage(error),
            OutcomeUnknown { .. } => Self::unfinished(error),
            Unreachable { .. } => {
                Self::failed(error).and("If no server answered, check --server, or start a cluster with: metasrv dev")
            }
            _ => Self::failed(error),
        }
    }
}
