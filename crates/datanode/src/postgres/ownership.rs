//! Lets one process at a time serve a node, and lets a replacement take over from a process that has vanished.
//!
//! Three advisory locks do that:
//!
//! | Lock | Held by | Says |
//! |---|---|---|
//! | owner | one session, which the heartbeat uses every second | who serves the node |
//! | member | every other session of the node, shared | which sessions a new owner must end |
//! | token, a random key | every session of one process, shared | which of those sessions are that process's own |
//!
//! TCP cannot be trusted to notice that the owner is gone, since a proxy, or the kernel of a frozen process, answers
//! for it. So a replacement watches the owner's session, and ends it once it has been silent for long enough.

use metasrv_types::NodeId;
use tokio::time::{Instant, sleep};

use super::pool::Session;
use crate::fault::{Fault, Result};
use crate::limits::{OWNERSHIP_WAIT, POSTGRES_OWNER_POLL, POSTGRES_OWNER_SILENCE};

/// These set metasrv's advisory locks apart from an application's: "metasrv" and "members" in ASCII.
const OWNER_SPACE: u64 = 0x6d65_7461_7372_7600;
const MEMBER_SPACE: u64 = 0x6d65_6d62_6572_7300;

/// One process's claim to a node.
pub(super) struct Claim {
    node: NodeId,
    owner: i64,
    member: i64,
    token: i64,
}

impl Claim {
    pub fn new(node: NodeId) -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let [owner, member, token] = [OWNER_SPACE ^ node.0, MEMBER_SPACE ^ node.0, high ^ low].map(u64::cast_signed);
        Self { node, owner, member, token }
    }

    /// What every session but the owner's runs first. It takes its locks and then looks for a rival, and a rival takes
    /// the owner's lock and then looks for members. So one of the two always sees the other.
    pub fn prelude(&self) -> String {
        let Self { node, member, token, .. } = self;
        format!(
            "SELECT pg_advisory_lock_shared({token}); SELECT pg_advisory_lock_shared({member});
             DO $$ BEGIN IF EXISTS ({}) THEN RAISE 'another datanode has taken node {node} over'; END IF; END $$",
            self.rivals(self.owner)
        )
    }

    /// Makes `session` the owner's, and ends the sessions of any earlier process, with the locks that they hold.
    pub async fn take(&self, session: &Session) -> Result<()> {
        // An earlier session of this process may have broken without the server noticing.
        let own = format!("{} INTERSECT {}", holders(self.owner), holders(self.token));
        session.rows(&format!("SELECT pg_advisory_lock_shared({}); {}", self.token, terminate(&own))).await?;
        let (started, mut first_seen) = (Instant::now(), None);
        while session.text(&format!("SELECT pg_try_advisory_lock({})", self.owner)).await?.as_deref() != Some("t") {
            let sql = format!(
                "SELECT pid, state_change, state_change < now() - interval '{} ms' FROM pg_stat_activity
                  WHERE pid IN ({})",
                POSTGRES_OWNER_SILENCE.as_millis(),
                holders(self.owner)
            );
            let [pid, last_heard, is_silent] = session.table(&sql).await?.pop().unwrap_or_default();
            // PostgreSQL hides the activity of another role's session, which could not be ended either.
            let is_alive = !pid.is_empty()
                && (last_heard.is_empty() || *first_seen.get_or_insert_with(|| last_heard.clone()) != last_heard);
            let patience = if is_alive { OWNERSHIP_WAIT } else { POSTGRES_OWNER_SILENCE + OWNERSHIP_WAIT };
            if is_silent == "t" {
                tracing::warn!(node = %self.node, "taking over from a datanode that is silent since {last_heard}");
                session.rows(&terminate(&format!("{} AND pid = {pid}", holders(self.owner)))).await?;
            }
            if started.elapsed() > patience {
                return Err(Fault::failed(format!(
                    "another datanode is serving node {} from it. Stop that one, or choose another --id",
                    self.node
                )));
            }
            sleep(POSTGRES_OWNER_POLL).await;
        }
        session.rows(&terminate(&self.rivals(self.member))).await.map(drop)
    }

    /// A query for the sessions of other processes that hold a lock.
    fn rivals(&self, key: i64) -> String {
        format!("{} EXCEPT {}", holders(key), holders(self.token))
    }
}

fn holders(key: i64) -> String {
    let key = key.cast_unsigned();
    format!(
        "SELECT pid FROM pg_locks
          WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = ('{}', '{}', 1)
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        key >> 32,
        key as u32
    )
}

fn terminate(pids: &str) -> String {
    format!("SELECT pg_terminate_backend(pid) FROM ({pids}) sessions")
}
