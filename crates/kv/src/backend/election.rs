//! Leases and election among the candidates of one process, on tokio's clock.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use snafu::OptionExt;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Claim, Leader, Lease, LeaseId};
use crate::error::{Result, TermEndedSnafu};
use crate::limits::VACANCY_WAIT;

#[derive(Default)]
pub(super) struct Election {
    state: Mutex<State>,
    released: Notify,
}

#[derive(Default)]
struct State {
    leases: BTreeMap<LeaseId, Timer>,
    leases_granted: i64,
    term: u64,
    /// The next term is higher than this too.
    passed_term: u64,
    holder: Option<(LeaseId, String)>,
}

struct Timer {
    ttl: Duration,
    expires: Instant,
}

impl State {
    fn timer_of(&mut self, claim: Claim) -> Result<&mut Timer> {
        let holds = self.term == claim.term && self.holder.as_ref().is_some_and(|(lease, _)| *lease == claim.lease);
        self.leases.get_mut(&claim.lease).filter(|_| holds).context(TermEndedSnafu)
    }
}

impl Election {
    /// An election with no leader, whose last term was `term`.
    pub fn after_term(term: u64) -> Self {
        Self { state: Mutex::new(State { term, ..State::default() }), released: Notify::new() }
    }

    /// The state, without the leases that have run out.
    fn current(&self) -> MutexGuard<'_, State> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let now = Instant::now();
        state.leases.retain(|_, timer| timer.expires > now);
        state.holder.take_if(|(lease, _)| !state.leases.contains_key(lease));
        guard
    }

    pub fn leader(&self) -> Option<Leader> {
        let state = self.current();
        state.holder.as_ref().map(|(_, address)| Leader::new(address, state.term))
    }

    fn held_until(&self) -> Option<Instant> {
        let state = self.current();
        state.holder.as_ref().map(|(lease, _)| state.leases[lease].expires)
    }

    pub async fn vacancy(&self) -> bool {
        let released = self.released.notified();
        if let Some(expires) = self.held_until() {
            let _ = timeout_at(expires.min(Instant::now() + VACANCY_WAIT), released).await;
        }
        self.held_until().is_none()
    }

    pub fn grant(&self, ttl: Duration) -> Lease {
        let mut state = self.current();
        state.leases_granted += 1;
        let id = LeaseId(state.leases_granted);
        state.leases.insert(id, Timer { ttl, expires: Instant::now() + ttl });
        Lease::new(id, ttl)
    }

    pub fn elect(&self, lease: LeaseId, address: &str) -> Option<u64> {
        let mut state = self.current();
        if state.holder.is_none() && state.leases.contains_key(&lease) {
            state.term = state.term.max(state.passed_term) + 1;
            state.holder = Some((lease, address.to_owned()));
        }
        state.holder.as_ref().filter(|(holder, _)| *holder == lease).map(|_| state.term)
    }

    pub fn check(&self, claim: Claim) -> Result<()> {
        self.current().timer_of(claim).map(drop)
    }

    pub fn renew(&self, claim: Claim) -> Result<()> {
        let mut state = self.current();
        let timer = state.timer_of(claim)?;
        timer.expires = Instant::now() + timer.ttl;
        Ok(())
    }

    pub fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        let mut state = self.current();
        state.timer_of(claim)?;
        state.passed_term = state.passed_term.max(term);
        Ok(())
    }

    pub fn depose(&self, term: u64) {
        let holder = Some(self.current()).filter(|state| state.term == term).and_then(|state| state.holder.clone());
        holder.into_iter().for_each(|(lease, _)| self.release(lease));
    }

    pub fn release(&self, lease: LeaseId) {
        self.state.lock().leases.remove(&lease);
        self.released.notify_waiters();
    }
}
