//! Every bound of the listeners' guard, in one place.

use std::time::Duration;

/// The shortest token that a file may list, since guesses are not rate-limited.
pub(crate) const MIN_TOKEN_BYTES: usize = 16;
pub(crate) const MAX_NAME_BYTES: usize = 64;
/// Every call is compared with every token.
pub(crate) const MAX_TOKENS: usize = 1_000;

/// How long a connection to a TLS port may last without having finished a handshake.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many handshakes one listener has under way. One more ends the oldest.
pub(crate) const MAX_HANDSHAKES: usize = 256;
