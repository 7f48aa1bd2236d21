//! Counts of procedures, kept up as they change, so that reading them costs the same however many there are.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Manager;
use crate::live::Live;
use crate::locks::Ticket;
use crate::{ProcedureId, ProcedureInfo, Result, State};

const LIVE_STATES: [State; 5] = [State::Queued, State::Running, State::Retrying, State::RollingBack, State::Paused];

/// How many procedures there are just now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// One entry for each live state, even an empty one.
    pub live: Vec<LiveCount>,
    /// Poisons whose procedures have ended. A live procedure may yet clear its own.
    pub poisons: usize,
    /// Finished procedures that are kept. After a takeover it rises while history loads.
    pub history: usize,
}

/// The live procedures in one state.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LiveCount {
    /// The state.
    pub state: State,
    /// How many are in it.
    pub count: usize,
    /// The one that was submitted first, and how long ago.
    pub oldest: Option<(ProcedureId, Duration)>,
}

/// For each of [`LIVE_STATES`], its procedures with their times of submission.
#[derive(Default)]
pub(crate) struct LiveIndex([BTreeMap<Ticket, (ProcedureId, u64)>; LIVE_STATES.len()]);

impl LiveIndex {
    pub(crate) fn enter(&mut self, live: &Live, state: State, submitted_ms: u64) {
        for (members, listed) in self.0.iter_mut().zip(LIVE_STATES) {
            match listed == state {
                true => members.insert(live.ticket, (live.id, submitted_ms)),
                false => members.remove(&live.ticket),
            };
        }
    }

    /// The first `count` of each state.
    fn oldest(&self, count: usize) -> Vec<Ticket> {
        self.0.iter().flat_map(|members| members.keys().take(count)).copied().collect()
    }

    pub(super) fn remove(&mut self, live: &Live) {
        for members in &mut self.0 {
            members.remove(&live.ticket);
        }
    }
}

impl Manager {
    /// Counts the procedures without looking at each.
    pub fn stats(&self) -> Result<Stats> {
        let (shared, now_ms) = (&self.shared, self.shared.now_ms());
        let age = |&(id, submitted_ms): &(_, u64)| (id, Duration::from_millis(now_ms.saturating_sub(submitted_ms)));
        let count = |(members, state): (&BTreeMap<_, _>, _)| LiveCount {
            state,
            count: members.len(),
            oldest: members.values().next().map(age),
        };
        let live = shared.live_index.lock().0.iter().zip(LIVE_STATES).map(count).collect();
        let state = shared.state.lock();
        let poisons = state.poisons.count(|owner| !state.live.contains_key(&owner));
        shared.if_current(Stats { live, poisons, history: state.history.len() })
    }

    /// The oldest `per_state` procedures in each live state, in submission order.
    pub fn oldest(&self, per_state: usize) -> Result<Vec<ProcedureInfo>> {
        let mut tickets = self.shared.live_index.lock().oldest(per_state);
        tickets.sort_unstable();
        let state = self.shared.state.lock();
        let stored =
            tickets.iter().filter_map(|ticket| state.by_ticket.get(ticket)).filter(|live| live.lock().is_stored());
        self.shared.if_current(stored.map(|live| state.describe(live, false)).collect())
    }
}
