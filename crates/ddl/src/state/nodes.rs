//! The registry of datanodes: where they are, and whether they are alive.
//!
//! A heartbeat is stored only when it changes something. Liveness is stored too, so that a new leader places regions
//! well before it has heard from anyone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::CheckSupport;
use metasrv_catalog::region::EngineKind;
use metasrv_kv::{Term, WriteBatch};
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Context, ProcedureId};
use metasrv_types::NodeId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{TermState, stored};
use crate::limits::{MAX_NODE_TEXT_BYTES, MAX_NODES};
use crate::{Error, Result};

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
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    address: String,
    engine: EngineKind,
    location_template: String,
    instance: String,
    runs_jobs: bool,
    #[serde(default)]
    runs_steps: bool,
    #[serde(default)]
    enforces_checks: bool,
    alive: bool,
}

struct Node {
    record: Record,
    heard_at: Instant,
    /// The instance that an operator removed. Other storage may take over its id.
    removed: Option<String>,
}

impl Node {
    fn is_removed(&self) -> bool {
        self.removed.as_ref() == Some(&self.record.instance)
    }
}

pub(crate) struct Nodes {
    known: Mutex<BTreeMap<NodeId, Node>>,
    /// Held from deciding on a record until it has applied.
    writing: tokio::sync::Mutex<()>,
    timeout: Duration,
    /// How many regions are being created on each node.
    pub(super) placing: Mutex<BTreeMap<NodeId, usize>>,
    pub(super) drained: Mutex<BTreeMap<NodeId, ProcedureId>>,
}

impl Nodes {
    pub(super) async fn load(term: &Term, timeout: Duration) -> Result<Self> {
        let (records, removed, drained) = futures::future::try_join3(
            stored::scan(term, stored::NODES),
            stored::scan(term, stored::REMOVED_NODES),
            stored::scan(term, stored::DRAINED_NODES),
        )
        .await?;
        let drained = Mutex::new(drained.into_iter().map(|(id, by)| (NodeId(id), by)).collect());
        let mut removed: BTreeMap<u64, String> = removed.into_iter().collect();
        let node = |(id, record)| (NodeId(id), Node { record, heard_at: Instant::now(), removed: removed.remove(&id) });
        let known = Mutex::new(records.into_iter().map(node).collect());
        Ok(Self { known, writing: tokio::sync::Mutex::default(), timeout, placing: Mutex::default(), drained })
    }

    /// Gives every node a full time-out from now, however long the takeover took.
    pub(crate) fn start_listening(&self) {
        self.known.lock().values_mut().for_each(|node| node.heard_at = Instant::now());
    }

    fn is_alive(&self, node: &Node) -> bool {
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
        };
        self.known.lock().iter().filter(|(_, node)| !node.is_removed()).map(describe).collect()
    }

    /// The stored form of each node that was not removed, as one that has not been heard from.
    pub(super) fn as_silent(&self) -> Vec<(NodeId, Vec<u8>)> {
        let silent = |node: &Node| stored::encode(&Record { alive: false, ..node.record.clone() });
        self.known.lock().iter().filter(|(_, node)| !node.is_removed()).map(|(id, node)| (*id, silent(node))).collect()
    }

    /// Notes a heartbeat that changes nothing, and says whether it was one.
    fn hear(&self, id: NodeId, record: &Record) -> bool {
        let mut known = self.known.lock();
        let unchanged = known.get_mut(&id).filter(|node| node.record == *record && self.is_alive(node));
        unchanged.map(|node| node.heard_at = Instant::now()).is_some()
    }
}

impl TermState {
    /// Returns whether the node is new, has moved, or is back.
    pub(crate) async fn heartbeat(self: &Arc<Self>, heartbeat: Heartbeat) -> Result<bool> {
        let is_stranger = self.joined_after_backup(&heartbeat);
        let Heartbeat {
            node,
            address,
            engine,
            location_template,
            cluster_id,
            instance,
            runs_jobs,
            runs_steps,
            enforces_checks,
            accepted_before,
            ..
        } = heartbeat;
        let too_long = [&address, &location_template, &instance].iter().any(|text| text.len() > MAX_NODE_TEXT_BYTES);
        if too_long || address.is_empty() {
            let message =
                format!("a heartbeat needs an address, and its texts may have {MAX_NODE_TEXT_BYTES} bytes each");
            return Err(Error::refused(PlanErrorKind::Invalid, message));
        }
        if accepted_before && cluster_id != self.cluster_id {
            let message = format!(
                "the servers' store has lost cluster {cluster_id}. Stop them, and run: metasrv restore FILE --store STORE"
            );
            return Err(Error::refused(PlanErrorKind::NotFound, message));
        }
        if !cluster_id.is_empty() && cluster_id != self.cluster_id {
            return Err(Error::NodeRefused {
                message: format!(
                    "node {node} holds data of cluster {cluster_id}, and this is cluster {}. Check --server and --engine",
                    self.cluster_id
                ),
            });
        }
        let record = Record {
            address,
            engine,
            location_template,
            instance,
            runs_jobs,
            runs_steps,
            enforces_checks,
            alive: true,
        };
        if self.nodes.hear(node, &record) {
            return self.if_current(false);
        }
        let _writing = self.nodes.writing.lock().await;
        self.if_current(if is_stranger { Ok(()) } else { self.admit_node(node, &record, !cluster_id.is_empty()) })?
            .map_err(|message| Error::NodeRefused { message })?;
        tracing::info!(%node, address = record.address, "a datanode is up");
        let mut batch = WriteBatch::new();
        self.restored.iter().filter(|_| is_stranger).for_each(|restored| restored.await_node(&mut batch, node));
        batch.append(self.node_write(node, record));
        self.term.commit(batch).await?;
        Ok(true)
    }

    /// Whether this is storage that joined the cluster after the backup, as a new node or in place of another.
    pub(crate) fn joined_after_backup(&self, heartbeat: &Heartbeat) -> bool {
        let Heartbeat { node: id, cluster_id, instance, .. } = heartbeat;
        let Some(restored) = self.restored.as_ref().filter(|_| *cluster_id == self.cluster_id) else { return false };
        let (is_awaited, known) = (restored.awaits(*id), self.nodes.known.lock());
        known.get(id).map_or(known.len() < MAX_NODES, |node| {
            let is_other = node.record.instance != *instance && node.removed.as_ref() != Some(instance);
            is_other && (node.is_removed() || (is_awaited && !node.record.alive))
        })
    }

    fn admit_node(&self, id: NodeId, record: &Record, has_joined: bool) -> Result<(), String> {
        let regions = self.catalog.read().catalog.region_counts().get(&id).copied().unwrap_or(0);
        let known = self.nodes.known.lock();
        let Some(node) = known.get(&id) else {
            return if known.len() < MAX_NODES { Ok(()) } else { Err(format!("a cluster may have {MAX_NODES} nodes")) };
        };
        // Storage that has joined before and is not the node's present one was given up, and its regions are stale.
        let was_replaced = has_joined && node.record.instance != record.instance;
        if was_replaced || node.removed.as_ref() == Some(&record.instance) {
            Err(format!("node {id} was removed from the cluster, or replaced. Start it on empty storage"))
        } else if node.is_removed() || node.record.instance == record.instance {
            Ok(())
        } else if self.nodes.is_alive(node) && node.record.address != record.address {
            Err(format!("node {id} is already running at {}. Give this one another --id", node.record.address))
        } else if regions > 0 {
            Err(format!(
                "node {id} holds {regions} regions in other storage ({}). Start it with that --engine. If that is lost, \
                 run: metasrv node remove {id}",
                node.record.location_template
            ))
        } else {
            Ok(())
        }
    }

    fn node_write(self: &Arc<Self>, id: NodeId, record: Record) -> WriteBatch {
        let mut batch = WriteBatch::new();
        batch.put(stored::key(stored::NODES, id.0), stored::encode(&record));
        let state = self.clone();
        batch.on_applied(move || {
            let mut known = state.nodes.known.lock();
            let removed = known.remove(&id).and_then(|node| node.removed);
            known.insert(id, Node { record, heard_at: Instant::now(), removed });
        });
        batch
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
}
