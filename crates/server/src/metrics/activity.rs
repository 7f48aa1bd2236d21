//! Counters and histograms of what this server has done, in all its terms.

use std::time::Duration;

use metasrv_ddl::TYPE_PREFIX;
use metasrv_procedure::ProcedureInfo;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

const COMMIT_SECONDS: [f64; 14] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10.];
const COMMIT_WRITES: [f64; 8] = [1., 2., 4., 8., 16., 32., 64., 128.];
/// From a create to the rewrite of a large table.
const PROCEDURE_SECONDS: [f64; 14] =
    [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1., 2.5, 10., 30., 120., 600., 3600.];

/// Both come from fixed sets: the registered procedures, and the final states.
#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct End {
    r#type: String,
    outcome: &'static str,
}

#[derive(Debug)]
pub(crate) struct Activity {
    terms_won: Counter,
    commit_seconds: Histogram,
    commit_writes: Histogram,
    commit_failures: Counter,
    finished: Family<End, Counter>,
    procedure_seconds: Family<End, Histogram>,
    lock_wait_seconds: Histogram,
}

impl Activity {
    pub fn new() -> Self {
        Self {
            terms_won: Counter::default(),
            commit_seconds: Histogram::new(COMMIT_SECONDS),
            commit_writes: Histogram::new(COMMIT_WRITES),
            commit_failures: Counter::default(),
            finished: Family::default(),
            procedure_seconds: Family::new_with_constructor(|| Histogram::new(PROCEDURE_SECONDS)),
            lock_wait_seconds: Histogram::new(PROCEDURE_SECONDS),
        }
    }

    pub fn term_won(&self) {
        self.terms_won.inc();
    }

    pub fn procedure_ended(&self, procedure: &ProcedureInfo, took: Duration) {
        let kind = procedure.type_name.strip_prefix(TYPE_PREFIX).unwrap_or("unknown");
        let end = End { r#type: kind.to_owned(), outcome: procedure.state.as_str() };
        self.finished.get_or_create(&end).inc();
        self.procedure_seconds.get_or_create(&end).observe(took.as_secs_f64());
    }

    pub fn waited_for_locks(&self, waited: Duration) {
        self.lock_wait_seconds.observe(waited.as_secs_f64());
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("leader_changes", "Elections that this server won", self.terms_won.clone());
        let help = "How long a store transaction took, failed attempts included";
        registry.register("store_commit_duration_seconds", help, self.commit_seconds.clone());
        let help = "How many writes shared a store transaction";
        registry.register("store_commit_batch_size", help, self.commit_writes.clone());
        let help = "Attempts to commit that failed or timed out";
        registry.register("store_commit_failures", help, self.commit_failures.clone());
        registry.register("procedures_finished", "Procedures that ended", self.finished.clone());
        let help = "The time from a procedure's submission to its end";
        registry.register("procedure_duration_seconds", help, self.procedure_seconds.clone());
        let help = "How long a procedure that had to queue waited for its locks";
        registry.register("lock_wait_seconds", help, self.lock_wait_seconds.clone());
    }
}

impl metasrv_kv::Observer for Activity {
    fn committed(&self, writes: usize, took: Duration) {
        self.commit_seconds.observe(took.as_secs_f64());
        self.commit_writes.observe(writes as f64);
    }

    fn commit_failed(&self) {
        self.commit_failures.inc();
    }
}
