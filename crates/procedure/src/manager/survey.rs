//! The oldest live procedures and the latest ends, at a cost that does not grow with their numbers.

use std::collections::BTreeMap;

use super::Manager;
use crate::limits::{TALLIES, TALLY_MS};
use crate::{ProcedureId, ProcedureInfo, Result, State};

/// What the counts of a [`Census`](crate::Census) leave out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The first few in each live state, in submission order.
    pub oldest: Vec<ProcedureInfo>,
    /// How many ended in each of the last [`TALLIES`] periods, oldest first. The last is still under way.
    pub tallies: Vec<Tally>,
}

/// The procedures that ended in one period of [`TALLY_MS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Those that ended as done.
    pub done: u64,
    /// Those that ended in any other state.
    pub other: u64,
}

/// The latest periods in which anything ended, by their number since the Unix epoch.
#[derive(Default)]
pub(crate) struct Tallies(BTreeMap<u64, Tally>);

impl Tallies {
    pub(crate) fn count(&mut self, finished_ms: u64, state: State) {
        let tally = self.0.entry(finished_ms / TALLY_MS).or_default();
        *(if state == State::Done { &mut tally.done } else { &mut tally.other }) += 1;
        if self.0.len() as u64 > TALLIES {
            self.0.pop_first();
        }
    }

    fn until(&self, now_ms: u64) -> Vec<Tally> {
        let ago = |periods| self.0.get(&(now_ms / TALLY_MS).checked_sub(periods)?).copied();
        (0..TALLIES).rev().map(|periods| ago(periods).unwrap_or_default()).collect()
    }
}

impl Manager {
    /// Describes the oldest `per_state` procedures in each live state, and counts the latest ends.
    pub fn survey(&self, per_state: usize) -> Result<Survey> {
        let mut tickets = self.shared.roll.lock().oldest(per_state);
        tickets.sort_unstable();
        let state = self.shared.state.lock();
        let stored =
            tickets.iter().filter_map(|ticket| state.by_ticket.get(ticket)).filter(|live| live.lock().is_stored());
        let oldest = stored.map(|live| state.describe(live, false)).collect();
        self.shared.if_current(Survey { oldest, tallies: state.history.tallies.until(self.shared.now_ms()) })
    }

    /// Whether the procedure has been submitted and has not ended.
    pub fn is_live(&self, id: ProcedureId) -> bool {
        self.shared.state.lock().live.contains_key(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_keep_the_latest_periods_in_whatever_order_history_loads() {
        let mut tallies = Tallies::default();
        for period in (0..3 * TALLIES).map(|n| n * 7 % (3 * TALLIES)) {
            tallies.count(period * TALLY_MS, State::Done);
            tallies.count(period * TALLY_MS + 1, State::RolledBack);
        }
        assert_eq!(tallies.0.len() as u64, TALLIES);
        let shown = tallies.until(3 * TALLIES * TALLY_MS);
        assert_eq!(shown.split_last().unwrap(), (&Tally::default(), &[Tally { done: 1, other: 1 }; 119][..]));
    }
}
