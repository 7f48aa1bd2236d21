//! Those who use the cluster and those who disturb it, and the record of what each was told.

mod client;
mod generate;
mod mover;
mod nemesis;
mod op;
mod operator;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use generate::Generator;
use metasrv_catalog::Catalog;
use metasrv_ddl::Leader;
use metasrv_procedure::{Cancellation, ProcedureId, State};
use metasrv_types::NodeId;
pub(crate) use op::{FIRST_URL, KEPT, Kind, Op};
use tokio::time::sleep;

use crate::Cluster;

/// All that was asked and answered.
#[derive(Default)]
pub(crate) struct History {
    /// The statements of each request id.
    pub(crate) requests: BTreeMap<String, Vec<Op>>,
    pub(crate) acknowledged: Vec<(String, ProcedureId)>,
    pub(crate) results: Vec<(ProcedureId, State)>,
    pub(crate) cancels: Vec<(ProcedureId, Cancellation)>,
    /// The catalog as a watcher has rebuilt it, and its revision.
    pub(crate) watched: (Catalog, Option<u64>),
    /// The rows that went with a node's storage.
    pub(crate) lost_rows: Vec<i64>,
}

pub(crate) struct Workload<'a> {
    cluster: &'a Cluster,
    generator: RefCell<Generator>,
    pub(crate) history: RefCell<History>,
    /// The node that will never return.
    lost_node: Cell<Option<NodeId>>,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(cluster: &'a Cluster) -> Self {
        let generator = RefCell::new(Generator::new(cluster.world.lock().random.fork()));
        Self { cluster, generator, history: RefCell::default(), lost_node: Cell::new(None) }
    }

    /// A number below `end`.
    pub(crate) fn draw(&self, end: usize) -> usize {
        self.cluster.world.lock().random.usize(..end)
    }

    fn choose<T>(&self, mut choices: Vec<T>) -> Option<T> {
        (!choices.is_empty()).then(|| choices.swap_remove(self.draw(choices.len())))
    }

    pub(crate) async fn idle(&self, max_ms: usize) {
        sleep(Duration::from_millis(self.draw(max_ms) as u64)).await;
    }

    fn note(&self, event: std::fmt::Arguments) {
        self.cluster.world.lock().journal.note(event);
    }

    /// Any server that believes that it leads, rightly or not.
    pub(crate) async fn any_leader(&self) -> Leader {
        let claimants = || self.cluster.world.lock().claimants().map(|(_, leader)| leader.clone()).collect();
        self.cluster.until("a leader", async || self.choose(claimants())).await
    }
}
