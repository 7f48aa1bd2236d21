//! Which server, and which of its histories, a session has reached.

use std::fmt;

use crate::{CallerError, Session};

/// A server that was made anew has another system identifier. A promoted standby, or a copy that was recovered to a
/// point in time, keeps that and has another timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub system: i64,
    pub timeline: u32,
}

impl<E: CallerError> Session<E> {
    /// The name of the log's file has the timeline from the moment of a promotion. The control file has it only from
    /// the next checkpoint.
    pub async fn identity(&self) -> Result<Identity, E> {
        const QUERY: &str = "
            SELECT system_identifier, ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer
              FROM pg_control_system()";
        let row = self.client.query_typed_one(QUERY, &[]).await?;
        Ok(Identity { system: row.try_get(0)?, timeline: row.try_get::<_, i32>(1)?.cast_unsigned() })
    }
}

/// Callers store this text and compare it, so it must not change.
impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "system {}, timeline {}", self.system, self.timeline)
    }
}
