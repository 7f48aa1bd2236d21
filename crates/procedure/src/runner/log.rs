//! What a procedure writes to the process's log. One that goes well writes nothing above the debug level.

use tracing::{Level, enabled, event};

use super::Runner;

impl Runner {
    /// `kind` is that of the event, which for an ending is the state.
    pub(super) fn log(&self, kind: &str, detail: &str) {
        macro_rules! at {
            ($level:expr) => {
                if enabled!($level) {
                    let (summary, step) = self.read(|record| (record.body.summary.clone(), record.body.step.clone()));
                    event!($level, summary, step, detail = Some(detail).filter(|text| !text.is_empty()), "{kind}");
                }
            };
        }
        match kind {
            // A refusal is its submitter's business, and a step's later retries repeat its first.
            "done" | "failed" => at!(Level::DEBUG),
            "retry" if self.read(|record| record.body.attempts > 1) => at!(Level::DEBUG),
            "retry" | "paused" | "poisoned" | "abandoned" => at!(Level::WARN),
            _ => at!(Level::INFO),
        }
    }
}
