//! The ways in which the store fails.

use std::sync::Arc;

use snafu::Snafu;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. Each message includes its cause.
#[derive(Clone, Debug, Snafu)]
#[snafu(visibility(pub(crate)))]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages show what the fields hold")]
pub enum Error {
    /// Drop all that was built on the term, and campaign again. A write that ends so may or may not have applied.
    #[snafu(display("this server's term as leader has ended"))]
    TermEnded,

    /// The write was refused before any effect.
    #[snafu(display("the write is too large: {size} {unit}, and the limit is {limit}. Make it smaller"))]
    TooLarge { unit: &'static str, size: usize, limit: usize },

    /// Something stored cannot be read back. Retrying does not help.
    #[snafu(display("the stored value of {key:?} is damaged: {reason}. Restore the store from a backup"))]
    Corrupt { key: String, reason: String },

    /// The store cannot be used as it was named or set up. Retrying does not help.
    #[snafu(display("cannot use the store {store}: {reason}"))]
    Unusable { store: String, reason: String },

    /// A back end failed or did not answer. The call may have taken effect, or may yet. A term retries these itself.
    #[snafu(display("the store is unavailable: {cause}"))]
    Unavailable { cause: Arc<dyn std::error::Error + Send + Sync> },
}

impl Error {
    /// The error of a back end whose call has an unknown outcome.
    pub fn unavailable(cause: impl Into<Cause>) -> Self {
        Self::Unavailable { cause: cause.into().into() }
    }
}
