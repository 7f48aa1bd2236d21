//! The fixed bounds of this crate.

use std::time::Duration;

/// How long a datanode that was only just started may take to listen.
pub(crate) const STARTUP_PATIENCE: Duration = Duration::from_secs(3);
/// How long a datanode may go on answering BUSY or UNAVAILABLE to one call.
pub(crate) const RETRY_PATIENCE: Duration = Duration::from_secs(5);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How often a rule is tried if the node's cluster or term changes under it.
pub(crate) const RULE_ATTEMPTS: usize = 3;

/// No leader draws this many fences in a term, so its floor never overtakes a test.
pub(crate) const FIRST_SEQUENCE: u64 = 1 << 62;
/// Above every fence of any run, and within a signed 64-bit integer.
pub(crate) const LAST_SEQUENCE: u64 = i64::MAX as u64;
/// How many regions two calls race on.
pub(crate) const RACED_REGIONS: usize = 8;
/// How often a prepare of a few rows may ask to be repeated.
pub(crate) const MAX_SLICES: usize = 100;
