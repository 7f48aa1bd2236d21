//! Cutting short the lease of a leader that seems to be gone.

use std::time::Duration;

use tokio::time::Instant;

use crate::retry::bounded;
use crate::{Result, Store};

/// One follower's view of the leader.
///
/// A suspicion may be wrong. That costs an election and nothing else, as long as the leader
/// [confirms](crate::Term::confirm) its term before it answers from memory.
#[derive(Debug)]
pub struct Watchdog {
    store: Store,
    lease_ttl: Duration,
    /// The last term whose leader has answered, and when it first did.
    heard: Option<(u64, Instant)>,
}

impl Watchdog {
    /// For a cluster whose leases last this long.
    pub fn new(store: Store, lease_ttl: Duration) -> Self {
        Self { store, lease_ttl, heard: None }
    }

    /// Notes that the leader of `term` has answered.
    pub fn hear(&mut self, term: u64) {
        self.heard = self.heard.filter(|(known, _)| *known == term).or(Some((term, Instant::now())));
    }

    /// Ends the term, and says whether it tried to. It spares a leader that it has not known for a whole lease. So a
    /// follower that can never reach the leader deposes nobody, and terms end no faster than leases could run out.
    pub async fn suspect(&self, term: u64) -> Result<bool> {
        if !self.heard.is_some_and(|(known, since)| known == term && since.elapsed() >= self.lease_ttl) {
            return Ok(false);
        }
        bounded(self.store.backend().depose(term)).await.map(|()| true)
    }
}
