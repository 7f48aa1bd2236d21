//! Every bound of the listeners' guard, in one place.

use std::time::Duration;

/// The shortest token that a file may list, since guesses are not rate-limited.
pub(crate) const MIN_TOKEN_BYTES: usize = 16;
pub(crate) const MAX_NAME_BYTES: usize = 64;
/// Every call is compared with every token.
pub(crate) const MAX_TOKENS: usize = 1_000;

/// How long a stranger's connection lasts without a request under way. A TLS handshake counts towards it.
pub(crate) const QUIET_TIMEOUT: Duration = Duration::from_secs(20);
/// Connections to all of a process's listeners.
pub(crate) const MAX_CONNECTIONS: u64 = 32_768;
/// They leave this many descriptors for files and outgoing connections, or half of the limit if that is less.
pub(crate) const RESERVED_FILES: u64 = 4_096;
/// How long a listener waits after it has failed to accept.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The least time between two warnings about connections.
pub(crate) const WARNING_INTERVAL: Duration = Duration::from_secs(10);
