//! Why credentials cannot be used. No message repeats a token or a key.

use std::path::PathBuf;

use snafu::Snafu;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why credentials cannot be used. Trying again does not help until someone changes them.
#[derive(Clone, Debug, Snafu)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages show what the fields hold")]
pub enum Error {
    /// A file is missing or malformed.
    #[snafu(display("cannot use {setting} {}: {reason}", path.display()))]
    #[non_exhaustive]
    File { setting: &'static str, path: PathBuf, reason: String },

    /// A value is malformed.
    #[snafu(display("invalid {what}: {reason}"))]
    #[non_exhaustive]
    Invalid { what: &'static str, reason: String },

    /// A token would have left the machine in clear text.
    #[snafu(display(
        "not sending a token in clear text to another machine. Set --tls-ca, or on a network that you trust --insecure"
    ))]
    ClearText,

    /// The two ends of a connection do not accept each other's TLS.
    #[snafu(display("{reason}"))]
    #[non_exhaustive]
    Handshake { reason: String },
}
