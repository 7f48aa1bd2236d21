//! The data of the overview's chart: how many procedures ended in each of the latest periods.

use std::collections::BTreeMap;

use metasrv_procedure::State;
use parking_lot::Mutex;

use super::limits::{CHART_PERIOD_MS, CHART_PERIODS};

/// The procedures that ended in one period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ends {
    pub done: u64,
    /// Those that ended in any other state.
    pub other: u64,
}

/// The latest periods in which anything ended, by their number since the Unix epoch.
#[derive(Debug, Default)]
pub(crate) struct Chart(Mutex<BTreeMap<u64, Ends>>);

impl Chart {
    pub fn count(&self, state: State, finished_ms: u64) {
        let mut periods = self.0.lock();
        let ends = periods.entry(finished_ms / CHART_PERIOD_MS).or_default();
        *(if state == State::Done { &mut ends.done } else { &mut ends.other }) += 1;
        if periods.len() as u64 > CHART_PERIODS {
            periods.pop_first();
        }
    }

    /// Oldest first. The last period is still under way.
    pub(super) fn until(&self, now_ms: u64) -> Vec<Ends> {
        let periods = self.0.lock();
        let ago = |count| periods.get(&(now_ms / CHART_PERIOD_MS).checked_sub(count)?).copied();
        (0..CHART_PERIODS).rev().map(|count| ago(count).unwrap_or_default()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_keeps_the_latest_periods_in_whatever_order_history_loads() {
        let chart = Chart::default();
        for period in (0..3 * CHART_PERIODS).map(|n| n * 7 % (3 * CHART_PERIODS)) {
            chart.count(State::Done, period * CHART_PERIOD_MS);
            chart.count(State::RolledBack, period * CHART_PERIOD_MS + 1);
        }
        assert_eq!(chart.0.lock().len() as u64, CHART_PERIODS);
        let shown = chart.until(3 * CHART_PERIODS * CHART_PERIOD_MS);
        assert_eq!(shown.split_last().unwrap(), (&Ends::default(), &[Ends { done: 1, other: 1 }; 119][..]));
    }
}
