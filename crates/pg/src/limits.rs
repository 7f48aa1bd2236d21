//! The bounds that hold for every connection.

use std::time::Duration;

use crate::Version;

pub(crate) const OLDEST_VERSION: Version = Version(14);
pub(crate) const MAX_SECRET_BYTES: u64 = 4 << 10;
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long either end of a connection lets the other leave packets unanswered.
pub(crate) const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const KEEPALIVE_PERIOD: Duration = Duration::from_secs(10);
/// How long a session that was dropped has to say goodbye, before its socket is closed.
pub(crate) const GOODBYE_TIMEOUT: Duration = Duration::from_millis(100);
/// How often each of two connections is asked for its server process, to tell whether a pooler shares those out.
pub(crate) const POOLER_ROUNDS: usize = 3;
