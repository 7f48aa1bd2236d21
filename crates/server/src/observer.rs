//! Passes what one term's procedures do on to the metrics and the console's chart.

use std::sync::Arc;
use std::time::Duration;

use metasrv_procedure::{Observer, ProcedureInfo, State};

use crate::console::Chart;
use crate::metrics::Activity;

#[derive(Debug)]
pub(crate) struct TermObserver {
    pub activity: Arc<Activity>,
    /// Each term fills a new chart from history, so the chart also shows what other leaders did.
    pub chart: Arc<Chart>,
}

impl Observer for TermObserver {
    fn ended(&self, procedure: &ProcedureInfo, took: Duration) {
        self.activity.procedure_ended(procedure, took);
        self.chart.count(procedure.state, procedure.finished_ms.unwrap_or_default());
    }

    fn found_in_history(&self, state: State, finished_ms: u64) {
        self.chart.count(state, finished_ms);
    }

    fn waited_for_locks(&self, waited: Duration) {
        self.activity.waited_for_locks(waited);
    }
}
