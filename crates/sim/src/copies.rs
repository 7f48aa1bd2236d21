//! Copies of storage, taken at one time and put back at another.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::{Admission, RegionEntry};
use metasrv_ddl::{Error, Finding, Heartbeat, Leader};
use metasrv_kv::{Bytes, Candidate, Store, WriteBatch};
use metasrv_types::{NodeId, RegionId};
use tokio::time::sleep;

use crate::Cluster;
use crate::simulation::LONGEST_DELAY;
use crate::world::Observed;

pub struct StoreCopy {
    entries: Vec<(String, Bytes)>,
    term: u64,
}

pub struct NodeCopy {
    heartbeat: Heartbeat,
    admission: Option<Admission>,
    entries: BTreeMap<RegionId, RegionEntry>,
    pub(crate) rows: BTreeMap<RegionId, Vec<i64>>,
}

impl Cluster {
    pub async fn copy_store(&self) -> StoreCopy {
        let copy = async |leader: &Leader| {
            leader.term().scan("").await.map(|entries| StoreCopy { entries, term: leader.term().number() })
        };
        self.ask(copy).await.expect("a read needs only a term")
    }

    /// Stops the servers, and starts them on the copy. Even the count of terms goes back.
    pub async fn put_back_store(&self, StoreCopy { entries, term: last_term }: StoreCopy) {
        const USABLE: &str = "a new memory store is usable";
        self.stop_servers();
        sleep(LONGEST_DELAY).await;
        self.world.lock().ledger = Default::default();
        let memory = Store::memory().backend();
        let store = Store::new(Arc::new(Observed { world: self.world.clone(), server: 0, memory: memory.clone() }));
        let term = store.campaign(&Candidate::new("copy")).await.expect(USABLE);
        for (key, value) in entries {
            let mut batch = WriteBatch::new();
            batch.put(key, value);
            term.commit(batch).await.expect(USABLE);
        }
        term.pass(last_term).await.expect(USABLE);
        term.resign().await;
        self.start_servers(&memory);
    }

    pub fn copy_node(&self, id: NodeId) -> NodeCopy {
        let mut state = self.world.lock();
        let node = state.node(id);
        let (admission, entries, rows) = (node.admission.clone(), node.entries.clone(), node.rows.clone());
        NodeCopy { heartbeat: node.heartbeat(), admission, entries, rows }
    }

    /// Restarts the node on the copy.
    pub fn put_back_node(&self, copy: &NodeCopy) {
        let mut state = self.world.lock();
        let node = state.node(copy.heartbeat.node);
        (node.admission, node.entries, node.rows) = (copy.admission.clone(), copy.entries.clone(), copy.rows.clone());
        (node.marks, node.is_put_back, node.up) = (copy.heartbeat.marks.clone(), true, true);
        node.lose_memory();
    }

    /// Puts back the file of one region.
    pub fn put_back_region(&self, copy: &NodeCopy, region: RegionId) {
        let mut state = self.world.lock();
        let node = state.node(copy.heartbeat.node);
        node.entries.entry(region).and_modify(|entry| entry.state.clone_from(&copy.entries[&region].state));
        node.rows.insert(region, copy.rows.get(&region).cloned().unwrap_or_default());
        node.damaged.insert(region);
    }

    /// Sends the first heartbeat of a second process, which has started on the copy.
    pub async fn start_twin(&self, copy: &NodeCopy) -> Result<(), Error> {
        let mut heartbeat = Heartbeat { address: "twin".into(), ..copy.heartbeat.clone() };
        heartbeat.marks.begin_run(u64::MAX);
        self.ask(async |leader| leader.heartbeat(heartbeat.clone()).await).await.map(drop)
    }

    /// Sends a heartbeat of the process that ran when the copy was taken, as if it had run on and taken a write.
    pub async fn wake_twin(&self, copy: &NodeCopy) -> Result<(), Error> {
        let mut heartbeat = Heartbeat { address: "twin".into(), ..copy.heartbeat.clone() };
        heartbeat.marks.count_writes();
        self.ask(async |leader| leader.heartbeat(heartbeat.clone()).await).await.map(drop)
    }

    pub async fn until_kept_out(&self, node: NodeId) {
        self.until("the node to be turned away", async || (!self.world.lock().node(node).up).then_some(())).await;
    }

    /// Starts a node that was killed or turned away, and waits until the leader has let it in.
    pub async fn restart_node(&self, node: NodeId) {
        self.kill(node);
        self.world.lock().node(node).is_put_back = false;
        self.set_up(node, true);
        let run = self.world.lock().node(node).heartbeat();
        self.ask(async |leader| leader.heartbeat(run.clone()).await).await.expect("the node is let in");
    }

    pub async fn verify(&self) -> Vec<Finding> {
        self.ask(async |leader| leader.verify().await).await.expect("a verify needs only a term")
    }

    /// The keys of the table's rows, in order.
    pub async fn keys(&self, table: &str) -> Vec<i64> {
        let (table, mut keys) = (self.table(table).await.expect("the table exists"), Vec::new());
        for route in &table.routes {
            keys.extend(self.world.lock().node(route.node).rows.get(&route.region).into_iter().flatten());
        }
        keys.sort_unstable();
        keys
    }
}
