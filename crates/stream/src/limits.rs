//! The bounds on what actors hold and wait for.

use std::time::Duration;

pub(crate) const MAX_SECRET_BYTES: u64 = 4 << 10;
pub(crate) const POSTGRES_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a PostgreSQL server may leave packets unanswered.
pub(crate) const POSTGRES_SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
