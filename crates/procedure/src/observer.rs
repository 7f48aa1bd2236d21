//! A hook for metrics.

use std::fmt;
use std::time::Duration;

use crate::{ProcedureInfo, State};

/// Hears what a [`Manager`](crate::Manager) does. Set it as [`Options::observer`](crate::Options::observer). Commits
/// wait for its methods, so they must neither block nor call the manager.
pub trait Observer: fmt::Debug + Send + Sync {
    /// A procedure's end is stored, `took` after it was submitted.
    fn ended(&self, _procedure: &ProcedureInfo, _took: Duration) {}

    /// History holds a procedure that ended in an earlier term. A new manager tells of each once, in no order, while it
    /// loads history in the background.
    fn found_in_history(&self, _state: State, _finished_ms: u64) {}

    /// A procedure that had to queue got its locks. `waited` leaves out earlier terms.
    fn waited_for_locks(&self, _waited: Duration) {}
}

impl Observer for () {}
