//! Every bound of this crate, in one place.

use std::time::Duration;

/// The largest file of certificates, keys or tokens.
pub(crate) const MAX_FILE_BYTES: u64 = 4 << 20;
/// The longest token.
pub const MAX_TOKEN_BYTES: usize = 512;
/// How long a file that was read is believed before it is looked at again.
pub(crate) const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// How long a new connection waits for the server to accept its certificate. gRPC servers speak first, at once, but a
/// proxy may not.
pub(crate) const GREETING_WAIT: Duration = Duration::from_millis(500);
