//! Why there is no session.

use snafu::Snafu;

/// No message repeats the URL, which may hold a password.
#[derive(Debug, Snafu)]
pub enum Error {
    /// Someone must change the URL, a file or the server. `fix` is a sentence.
    #[snafu(display("{cause}. {fix}"))]
    Refused { cause: String, fix: String },

    /// It may mend itself.
    #[snafu(display("{cause}"))]
    Unavailable { cause: String },

    #[snafu(display("all of the connections to PostgreSQL are in use"))]
    Exhausted,

    /// The server's own answer, or a broken connection.
    #[snafu(transparent)]
    Postgres { source: tokio_postgres::Error },
}

/// The error type of a caller, which words a failure to connect and a statement's failure in its own terms.
pub trait CallerError: From<Error> + From<tokio_postgres::Error> {}

impl<E: From<Error> + From<tokio_postgres::Error>> CallerError for E {}

impl Error {
    pub(crate) fn refused(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Refused { cause: cause.into(), fix: fix.into() }
    }

    pub(crate) fn unavailable(cause: impl Into<String>) -> Self {
        Self::Unavailable { cause: cause.into() }
    }

    pub(crate) fn tls(cause: impl ToString) -> Self {
        Self::refused(cause.to_string(), "Check sslmode, sslrootcert, sslcert and sslkey in the url")
    }
}
