//! All that lies outside the servers: the store, the datanodes, the network between them, and chance.

mod datanode;
mod faults;
mod follower;
mod gather;
mod ledger;
mod moves;
mod server;
mod sites;
mod store;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

pub use self::follower::Followers;
pub use datanode::Refusal;
pub(crate) use datanode::{Node, ROW_REFUSES};
pub use faults::{Effect, Mishap};
pub(crate) use faults::{Trap, Weather};
use ledger::Ledger;
use metasrv_ddl::Leader;
use metasrv_types::{ColumnId, NodeId, RegionId, SequenceId, TableId};
use parking_lot::{Mutex, MutexGuard};
pub(crate) use server::{LEASE_TTL, Server, send_heartbeats, serve};
pub(crate) use sites::Site;
pub(crate) use store::Observed;
use tokio::time::Instant;

/// A protection to take away, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// The store takes writes without comparing the leader key.
    NoStoreFence,
    /// A datanode forgets a region's fence with the region.
    NoTombstones,
    /// A new leader finds every procedure waiting for its locks, and none holding them.
    NoLockRestoration,
    /// A commit that writes several objects of the catalog leaves one of them out.
    IncompleteCommit,
    /// A fleet's site obeys an order whatever its ticket.
    NoSiteFence,
    /// A leader answers a read without asking the store whether it still leads.
    NoConfirmation,
}

/// What serves values that must all differ. Regions know a serial column's sequence only by the column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Counter {
    Sequence(SequenceId),
    Column(TableId, ColumnId),
}

#[derive(Clone)]
pub(crate) struct World(Arc<Mutex<State>>);

pub(crate) struct State {
    pub(crate) random: fastrand::Rng,
    pub(crate) sabotage: Option<Sabotage>,
    pub(crate) weather: Weather,
    pub(crate) followers: Followers,
    pub(crate) trap: Option<Trap>,
    pub(crate) servers: Vec<Server>,
    pub(crate) nodes: Vec<Node>,
    /// The replication slots at the one source.
    pub(crate) slots: BTreeSet<String>,
    /// The PostgreSQL databases of the one fleet, by URL.
    pub(crate) sites: BTreeMap<String, Site>,
    written: BTreeMap<RegionId, moves::Written>,
    pub(crate) ledger: Ledger,
    pub(crate) journal: Journal,
}

/// What happened, and what should not have.
pub(crate) struct Journal {
    start: Instant,
    pub(crate) trace: Option<Vec<String>>,
    pub(crate) violations: Vec<String>,
    /// How often each noteworthy thing happened, which shows that the seeds reach it.
    pub(crate) coverage: BTreeMap<String, u64>,
    /// Who got each value.
    served: BTreeMap<(Counter, i64), String>,
}

impl World {
    pub(crate) fn new(seed: u64, servers: usize, nodes: u64, sabotage: Option<Sabotage>, traced: bool) -> Self {
        let journal = Journal {
            start: Instant::now(),
            trace: traced.then(Vec::new),
            violations: Vec::new(),
            coverage: BTreeMap::new(),
            served: BTreeMap::new(),
        };
        Self(Arc::new(Mutex::new(State {
            random: fastrand::Rng::with_seed(seed),
            sabotage,
            weather: Weather::default(),
            followers: Followers::default(),
            trap: None,
            servers: (0..servers).map(|_| Server::default()).collect(),
            nodes: (1..=nodes).map(|id| Node::new(NodeId(id))).collect(),
            slots: BTreeSet::new(),
            sites: BTreeMap::new(),
            written: BTreeMap::new(),
            ledger: Ledger::default(),
            journal,
        })))
    }

    /// Never hold it across a call to a leader.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    pub(crate) fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.iter_mut().find(|node| node.id == id).expect("the node is one of the cluster's")
    }

    /// The servers that believe that they lead.
    pub(crate) fn claimants(&self) -> impl Iterator<Item = (usize, &Leader)> {
        let leaders = self.servers.iter().enumerate().filter_map(|(index, it)| Some((index, it.leader.as_ref()?)));
        leaders.filter(|(_, leader)| leader.term().is_current())
    }

    /// The one that won the last election, unless it is frozen.
    pub(crate) fn leader(&self) -> Option<(usize, &Leader)> {
        self.claimants()
            .find(|(index, leader)| leader.term().number() == self.ledger.last_term && !self.servers[*index].lies())
    }
}

impl Journal {
    pub(crate) fn note(&mut self, event: fmt::Arguments) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>9.3} {event}", self.start.elapsed().as_secs_f64()));
        }
    }

    pub(crate) fn count(&mut self, what: impl Into<String>) {
        *self.coverage.entry(what.into()).or_default() += 1;
    }

    pub(crate) fn violation(&mut self, what: String) {
        self.note(format_args!("VIOLATION: {what}"));
        self.violations.push(what);
    }

    pub(crate) fn serve(&mut self, counter: Counter, value: i64, to: &str) {
        if let Some(earlier) = self.served.insert((counter, value), to.to_owned()).filter(|earlier| earlier != to) {
            self.violation(format!("{counter:?} served {value} twice: to {earlier} and to {to}"));
        }
    }
}
