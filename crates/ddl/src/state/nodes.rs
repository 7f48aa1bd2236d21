//! The registry of datanodes: where they are, and whether they are alive.
//!
//! A heartbeat is stored only when it changes something. Liveness is stored too, so that a new leader places regions
//! well before it has heard from anyone. [`super::heartbeat`] decides who is let in.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::CheckSupport;
use metasrv_catalog::region::{EngineKind, Mark, NodeMarks};
use metasrv_kv::{Term, WriteBatch};
use metasrv_procedure::{Context, ProcedureId};
use metasrv_types::NodeId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::storage::{Storage, Suspicion};
use super::{Finding, FindingKind, TermState, stored};
use crate::Result;
use crate::limits::{FOREIGN_NODE_MEMORY, MAX_NODES, NODE_MARK_PERIOD, NODE_MARK_REST};

/// What a procedure waits for when this node does not answer.
pub(crate) fn node_resource(node: NodeId) -> String {
    format!("node {node}")
}

pub(crate) fn node_of_resource(resource: &str) -> Option<NodeId> {
    resource.strip_prefix("node ")?.parse().ok().map(NodeId)
}

#[derive(Clone, Debug)]
pub struct Heartbeat {
    pub node: NodeId,
    pub address: String,
    pub engine: EngineKind,
    /// Where the node keeps a region, with `{id}` for its id.
    pub location_template: String,
    /// Empty until the node has joined a cluster.
    pub cluster_id: String,
    /// A random id kept in the node's storage.
    pub instance: String,
    pub runs_jobs: bool,
    /// Whether it takes several steps in one change of a region.
    pub runs_steps: bool,
    /// Whether it enforces checks, and unique indexes with an expression or a predicate.
    pub enforces_checks: bool,
    /// The term of the node's floor.
    pub highest_term: u64,
    /// Whether its cluster has accepted it since it started.
    pub accepted_before: bool,
    /// Blank if it keeps none.
    pub marks: NodeMarks,
    pub version: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeInfo {
    pub id: NodeId,
    pub address: String,
    pub engine: EngineKind,
    pub location_template: String,
    pub alive: bool,
    /// It gets no new regions or actors.
    pub drained: bool,
    pub regions: usize,
    /// Empty if it does not say.
    pub version: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub address: String,
    pub engine: EngineKind,
    pub location_template: String,
    pub instance: String,
    pub runs_jobs: bool,
    #[serde(default)]
    pub runs_steps: bool,
    #[serde(default)]
    pub enforces_checks: bool,
    #[serde(default)]
    pub version: String,
    pub alive: bool,
    /// In memory it is ahead of the store by a few seconds.
    #[serde(default)]
    pub storage: Storage,
}

#[derive(Clone)]
pub(super) struct Node {
    pub record: Record,
    heard_at: Instant,
    /// When the count of its writes last rose, if that has yet to be stored.
    wrote_at: Option<Instant>,
    /// When that count was last stored.
    counted_at: Option<Instant>,
    /// The instance that an operator removed. Other storage may take over its id.
    pub removed: Option<String>,
    pub suspicion: Option<Suspicion>,
}

impl Node {
    fn new(record: Record, removed: Option<String>, suspicion: Option<Suspicion>) -> Self {
        Self { record, heard_at: Instant::now(), wrote_at: None, counted_at: None, removed, suspicion }
    }

    pub fn is_removed(&self) -> bool {
        self.removed.as_ref() == Some(&self.record.instance)
    }

    fn is_count_due(&self) -> bool {
        let is_overdue = self.counted_at.is_none_or(|at| at.elapsed() >= NODE_MARK_PERIOD);
        self.wrote_at.is_some_and(|at| is_overdue || at.elapsed() >= NODE_MARK_REST)
    }
}

/// A node of another cluster that has sent a heartbeat.
struct Foreigner {
    cluster_id: String,
    address: String,
    heard_at: Instant,
}

pub(crate) struct Nodes {
    pub(super) known: Mutex<BTreeMap<NodeId, Node>>,
    foreign: Mutex<BTreeMap<NodeId, Foreigner>>,
    /// Held from deciding on a record until it has applied.
    pub(super) writing: tokio::sync::Mutex<()>,
    timeout: Duration,
    /// How many regions are being created on each node.
    pub(super) placing: Mutex<BTreeMap<NodeId, usize>>,
    pub(super) drained: Mutex<BTreeMap<NodeId, ProcedureId>>,
}

impl Nodes {
    pub(super) async fn load(term: &Term, timeout: Duration) -> Result<Self> {
        let (records, removed, drained, suspect) = futures::future::try_join4(
            stored::scan(term, stored::NODES),
            stored::scan(term, stored::REMOVED_NODES),
            stored::scan(term, stored::DRAINED_NODES),
            stored::scan(term, stored::SUSPECT_NODES),
        )
        .await?;
        let drained = Mutex::new(drained.into_iter().map(|(id, by)| (NodeId(id), by)).collect());
        let (mut removed, mut suspect) = (BTreeMap::from_iter(removed), BTreeMap::from_iter(suspect));
        let node = |(id, record)| (NodeId(id), Node::new(record, removed.remove(&id), suspect.remove(&id)));
        let known = Mutex::new(records.into_iter().map(node).collect());
        let (foreign, writing, placing) = Default::default();
        Ok(Self { known, foreign, writing, timeout, placing, drained })
    }

    /// Gives every node a full time-out from now, however long the takeover took.
    pub(crate) fn start_listening(&self) {
        self.known.lock().values_mut().for_each(|node| node.heard_at = Instant::now());
    }

    pub(super) fn is_alive(&self, node: &Node) -> bool {
        node.record.alive && !node.is_removed() && node.heard_at.elapsed() < self.timeout
    }

    /// `None` for a node that is unknown or removed.
    pub(crate) fn address(&self, id: NodeId) -> Option<String> {
        self.known.lock().get(&id).filter(|node| !node.is_removed()).map(|node| node.record.address.clone())
    }

    pub(crate) fn engine(&self, id: NodeId) -> EngineKind {
        self.known.lock().get(&id).map_or(EngineKind::Other, |node| node.record.engine)
    }

    pub(crate) fn alive(&self) -> Vec<NodeId> {
        self.known.lock().iter().filter(|(_, node)| self.is_alive(node)).map(|(id, _)| *id).collect()
    }

    /// Whether a node has said that it runs no stream jobs.
    pub(crate) fn lacks_jobs(&self, id: NodeId) -> bool {
        self.known.lock().get(&id).is_some_and(|node| !node.record.runs_jobs)
    }

    /// A node that is not known holds no region that could be written.
    pub(crate) fn check_support(&self, id: NodeId) -> CheckSupport {
        let of = |node: &Node| CheckSupport::of(node.record.engine, node.record.enforces_checks);
        self.known.lock().get(&id).map_or(CheckSupport::Full, of)
    }

    pub(crate) fn runs_steps(&self, id: NodeId) -> bool {
        self.known.lock().get(&id).is_none_or(|node| node.record.runs_steps)
    }

    /// The nodes that run jobs and are not alive, but were heard from no longer ago than this.
    pub(crate) fn silent_within(&self, limit: Duration) -> Vec<NodeId> {
        let is_recent = |node: &Node| node.record.runs_jobs && !node.is_removed() && node.heard_at.elapsed() < limit;
        self.known
            .lock()
            .iter()
            .filter(|(_, node)| !self.is_alive(node) && is_recent(node))
            .map(|(id, _)| *id)
            .collect()
    }

    pub(crate) fn alive_for_jobs(&self) -> Vec<NodeId> {
        self.alive().into_iter().filter(|node| !self.lacks_jobs(*node)).collect()
    }

    /// Every node that has not been removed.
    pub(crate) fn list(&self, region_counts: &BTreeMap<NodeId, usize>) -> Vec<NodeInfo> {
        let describe = |(id, node): (&NodeId, &Node)| NodeInfo {
            id: *id,
            address: node.record.address.clone(),
            engine: node.record.engine,
            location_template: node.record.location_template.clone(),
            alive: self.is_alive(node),
            drained: self.is_drained(*id),
            regions: region_counts.get(id).copied().unwrap_or(0),
            version: node.record.version.clone(),
        };
        self.known.lock().iter().filter(|(_, node)| !node.is_removed()).map(describe).collect()
    }

    /// The stored form of each node that was not removed, as one that has not been heard from.
    pub(super) fn as_silent(&self) -> Vec<(NodeId, Vec<u8>)> {
        let silent = |node: &Node| stored::encode(&Record { alive: false, ..node.record.clone() });
        self.known.lock().iter().filter(|(_, node)| !node.is_removed()).map(|(id, node)| (*id, silent(node))).collect()
    }

    /// The nodes that keep the store's mark, the live ones first.
    pub(crate) fn witnesses(&self) -> Vec<NodeId> {
        let known = self.known.lock();
        let keeping = known.iter().filter(|(_, node)| node.record.storage.run.is_some() && !node.is_removed());
        let (live, silent): (Vec<_>, Vec<_>) = keeping.partition(|(_, node)| self.is_alive(node));
        live.into_iter().chain(silent).map(|(id, _)| *id).collect()
    }

    /// The furthest that the node's present run was seen to come.
    pub(crate) fn run(&self, id: NodeId) -> Option<Mark> {
        self.known.lock().get(&id)?.record.storage.run
    }

    pub(crate) fn is_removed(&self, id: NodeId) -> bool {
        self.known.lock().get(&id).is_some_and(Node::is_removed)
    }

    /// Notes a heartbeat that changes nothing but the marks of its run, and says whether it was one.
    pub(super) fn hear(&self, id: NodeId, record: &Record, marks: &NodeMarks) -> bool {
        let mut known = self.known.lock();
        let Some(node) = known.get_mut(&id).filter(|node| self.is_alive(node)) else { return false };
        let storage = &node.record.storage;
        let is_same_run = storage.is_run_of(marks) || (storage.run.is_none() && marks.runs.0.is_empty());
        if !is_same_run || node.record != (Record { storage: storage.clone(), ..record.clone() }) {
            return false;
        }
        let run = storage.run;
        node.record.storage.advance(marks);
        node.heard_at = Instant::now();
        if node.record.storage.run != run {
            node.wrote_at = Some(node.heard_at);
        }
        true
    }

    pub(super) fn hear_foreigner(&self, Heartbeat { node, cluster_id, address, .. }: &Heartbeat) {
        let (mut foreign, heard_at) = (self.foreign.lock(), Instant::now());
        if foreign.len() < MAX_NODES || foreign.contains_key(node) {
            foreign.insert(*node, Foreigner { cluster_id: cluster_id.clone(), address: address.clone(), heard_at });
        }
    }

    /// The nodes of other clusters that have called lately. While no node has joined, any that ever called counts,
    /// since the store was then most likely lost.
    pub(crate) fn foreigners(&self) -> Vec<(NodeId, String)> {
        let is_blank = self.known.lock().is_empty();
        let mut foreign = self.foreign.lock();
        foreign.retain(|_, it| is_blank || it.heard_at.elapsed() < FOREIGN_NODE_MEMORY);
        foreign.iter().map(|(id, it)| (*id, it.address.clone())).collect()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let foreign = self.foreigners().into_iter().filter_map(|(id, address)| {
            let detail = format!(
                "the node at {address} holds data of cluster {}, which the servers' store does not have. Check their \
                 --store and its prefix, and the node's --server. If the store was lost, stop the servers and run \
                 `metasrv restore FILE --store STORE`",
                self.foreign.lock().get(&id)?.cluster_id
            );
            Some(Finding::of_node(id, FindingKind::Foreign, detail))
        });
        let mut findings: Vec<_> = foreign.collect();
        let known = self.known.lock();
        let present = known.iter().filter(|(_, node)| !node.is_removed());
        findings.extend(present.filter_map(|(id, node)| node.suspicion.as_ref()?.finding(*id)));
        findings
    }
}

impl TermState {
    pub(super) fn node_write(self: &Arc<Self>, id: NodeId, record: Record) -> WriteBatch {
        let mut batch = WriteBatch::new();
        batch.put(stored::key(stored::NODES, id.0), stored::encode(&record));
        let state = self.clone();
        batch.on_applied(move || {
            let mut known = state.nodes.known.lock();
            let (removed, suspicion) = known.remove(&id).map(|node| (node.removed, node.suspicion)).unwrap_or_default();
            known.insert(id, Node::new(record, removed, suspicion));
        });
        batch
    }

    pub(super) fn suspicion_write(self: &Arc<Self>, id: NodeId, suspicion: Option<Suspicion>) -> WriteBatch {
        let (mut batch, key, state) = (WriteBatch::new(), stored::key(stored::SUSPECT_NODES, id.0), self.clone());
        match &suspicion {
            Some(suspicion) => batch.put(key, stored::encode(suspicion)),
            None => batch.delete(key),
        };
        batch.on_applied(move || {
            state.nodes.known.lock().entry(id).and_modify(|node| node.suspicion = suspicion);
        });
        batch
    }

    /// Stores the marks of the nodes that have taken rows. A node that takes none costs no write.
    pub(crate) async fn note_node_marks(&self) -> Result<()> {
        let _writing = self.nodes.writing.lock().await;
        let mut commits = Vec::new();
        for (id, node) in self.nodes.known.lock().iter_mut().filter(|(_, node)| node.is_count_due()) {
            (node.wrote_at, node.counted_at) = (None, Some(Instant::now()));
            let mut batch = WriteBatch::new();
            batch.put(stored::key(stored::NODES, id.0), stored::encode(&node.record));
            commits.push(self.term.submit(batch)?);
        }
        futures::future::try_join_all(commits).await?;
        Ok(())
    }

    /// Stores that nodes have fallen silent.
    pub(crate) async fn note_silent_nodes(self: &Arc<Self>) -> Result<()> {
        let _writing = self.nodes.writing.lock().await;
        let silent: Vec<_> = {
            let known = self.nodes.known.lock();
            let silent = known.iter().filter(|(_, node)| node.record.alive && !self.nodes.is_alive(node));
            silent.map(|(id, node)| (*id, Record { alive: false, ..node.record.clone() })).collect()
        };
        let write = |(id, record)| {
            tracing::warn!(node = %id, "a datanode is silent");
            self.term.commit(self.node_write(id, record))
        };
        futures::future::try_join_all(silent.into_iter().map(write)).await?;
        Ok(())
    }

    /// Marks the node's present storage as gone, with the step's checkpoint.
    pub(crate) fn stage_node_removal(self: &Arc<Self>, context: &mut Context, id: NodeId) {
        let Some(instance) = self.nodes.known.lock().get(&id).map(|node| node.record.instance.clone()) else { return };
        let mut batch = WriteBatch::new();
        batch.put(stored::key(stored::REMOVED_NODES, id.0), stored::encode(&instance));
        let state = self.clone();
        batch.on_applied(move || {
            state.nodes.known.lock().entry(id).and_modify(|node| node.removed = Some(instance));
        });
        context.stage(batch);
        self.stage_drained(context, id, None);
    }

    /// Takes the node's storage as it is, with the step's checkpoint. Returns whether there was anything to accept.
    pub(crate) fn stage_node_acceptance(self: &Arc<Self>, context: &mut Context, id: NodeId) -> bool {
        let Some(node) = self.nodes.known.lock().get(&id).cloned() else { return false };
        // A removed node has yet to show what its storage is like now, so any doubt about that stays.
        if node.is_removed() {
            let (mut batch, state) = (WriteBatch::new(), self.clone());
            batch.delete(stored::key(stored::REMOVED_NODES, id.0)).on_applied(move || {
                state.nodes.known.lock().entry(id).and_modify(|node| node.removed = None);
            });
            context.stage(batch);
            return true;
        }
        let next = match node.suspicion {
            None | Some(Suspicion::Accepted { .. }) => return false,
            Some(Suspicion::Behind { offered, .. }) => Some(Suspicion::Accepted { offered }),
            Some(Suspicion::Twin { .. }) => None,
        };
        context.stage(self.suspicion_write(id, next));
        true
    }
}
