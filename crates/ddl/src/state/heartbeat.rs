//! Which heartbeats are let in: those of this cluster, from a node's own storage, at no earlier state than before.

use std::sync::Arc;

use metasrv_catalog::MAX_HISTORY_EPOCHS;
use metasrv_catalog::region::NodeMarks;
use metasrv_kv::WriteBatch;
use metasrv_plan::PlanErrorKind;
use metasrv_types::NodeId;

use super::nodes::{Node, Record};
use super::storage::{Storage, Suspicion, Verdict};
use super::{Heartbeat, TermState};
use crate::limits::{MARK_TIMEOUT, MAX_NODE_TEXT_BYTES, MAX_NODES};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arrival {
    /// The node was alive already, as it is.
    None,
    /// It is new, has moved, or is back.
    Up,
    /// It is back, on storage that may differ from the catalog.
    OnOtherStorage,
}

fn refused(message: String) -> Error {
    Error::NodeRefused { message }
}

impl TermState {
    /// Refuses a heartbeat that is malformed, or of another cluster.
    pub(crate) fn check_heartbeat(&self, heartbeat: &Heartbeat) -> Result<()> {
        let Heartbeat { node, address, location_template, cluster_id, instance, marks, .. } = heartbeat;
        let texts = [address, location_template, cluster_id, instance, &marks.lineage, &heartbeat.version];
        if address.is_empty()
            || texts.iter().any(|text| text.len() > MAX_NODE_TEXT_BYTES)
            || marks.runs.0.len() > MAX_HISTORY_EPOCHS
        {
            let message = format!(
                "a heartbeat needs an address, its texts may have {MAX_NODE_TEXT_BYTES} bytes each, and it may list \
                 {MAX_HISTORY_EPOCHS} runs"
            );
            return Err(Error::refused(PlanErrorKind::Invalid, message));
        }
        if *cluster_id == self.cluster_id || (cluster_id.is_empty() && !heartbeat.accepted_before) {
            return Ok(());
        }
        // A node that was pointed at a working cluster by mistake says so itself, and exits.
        if heartbeat.accepted_before || self.nodes.known.lock().is_empty() {
            self.nodes.hear_foreigner(heartbeat);
        }
        if heartbeat.accepted_before {
            let message = format!(
                "the servers' store has lost cluster {cluster_id}. Stop them, and run: metasrv restore FILE --store STORE"
            );
            return Err(Error::refused(PlanErrorKind::NotFound, message));
        }
        Err(refused(format!(
            "node {node} holds data of cluster {cluster_id}, and this is cluster {}. Check --server and --engine",
            self.cluster_id
        )))
    }

    /// Follows [`Self::check_heartbeat`].
    pub(crate) async fn heartbeat(self: &Arc<Self>, heartbeat: Heartbeat) -> Result<Arrival> {
        let is_stranger = self.joined_after_backup(&heartbeat);
        let Heartbeat { node, address, engine, location_template, instance, runs_jobs, runs_steps, .. } = heartbeat;
        let Heartbeat { enforces_checks, marks, cluster_id, version, .. } = heartbeat;
        let has_joined = !cluster_id.is_empty();
        let storage = Storage::of(&marks);
        let mut record = Record {
            address,
            engine,
            location_template,
            instance,
            runs_jobs,
            runs_steps,
            enforces_checks,
            version,
            alive: true,
            storage,
        };
        if self.nodes.hear(node, &record, &marks) {
            return self.if_current(Arrival::None);
        }
        let twin = self.running_twin(node, &record, &marks).await;
        let _writing = self.nodes.writing.lock().await;
        self.if_current(if is_stranger { Ok(()) } else { self.admit_node(node, &record, has_joined) })?
            .map_err(refused)?;
        let known = self.nodes.known.lock().get(&node).cloned();
        let (mut batch, mut arrival) = (WriteBatch::new(), Arrival::Up);
        if let Some(known) = &known {
            let is_same_storage = known.record.instance == record.instance;
            if is_same_storage {
                arrival = self.admit_storage(node, known, &mut record, &marks, twin).await?;
            }
            if known.suspicion.as_ref().is_some_and(|it| !is_same_storage || !matches!(it, Suspicion::Twin { .. })) {
                batch.append(self.suspicion_write(node, None));
            }
            if known.is_removed() || self.findings.concern(node) {
                arrival = Arrival::OnOtherStorage;
            }
        }
        tracing::info!(%node, address = record.address, "a datanode is up");
        self.restored.iter().filter(|_| is_stranger).for_each(|restored| restored.await_node(&mut batch, node));
        batch.append(self.node_write(node, record));
        self.term.commit(batch).await?;
        Ok(arrival)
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

    /// The address at which the node's last run still answers, if this heartbeat is of another. A node that has only
    /// just stopped still counts as alive, so nothing but asking tells a restart from a twin.
    async fn running_twin(&self, id: NodeId, record: &Record, marks: &NodeMarks) -> Option<String> {
        let known = self.nodes.known.lock().get(&id).filter(|node| !node.is_removed())?.record.clone();
        if known.instance != record.instance || known.storage.run.is_none() || known.storage.is_run_of(marks) {
            return None;
        }
        let asking = self.datanodes.exchange_marks(&known.address, &self.cluster_id, id, None);
        let answer = tokio::time::timeout(MARK_TIMEOUT, asking).await.ok()?.ok()?;
        known.storage.is_run_of(&answer).then_some(known.address)
    }

    fn admit_node(&self, id: NodeId, record: &Record, has_joined: bool) -> Result<(), String> {
        let regions = self.catalog.read().catalog.region_counts().get(&id).copied().unwrap_or(0);
        let known = self.nodes.known.lock();
        let Some(node) = known.get(&id) else {
            return if known.len() < MAX_NODES { Ok(()) } else { Err(format!("a cluster may have {MAX_NODES} nodes")) };
        };
        let is_same = node.record.instance == record.instance;
        if is_same && node.is_removed() {
            Err(format!(
                "node {id} was removed from the cluster. To take it back with the rows that it holds, run `metasrv \
                 node accept {id}`, and start it again"
            ))
        } else if !is_same && (has_joined || node.removed.as_ref() == Some(&record.instance)) {
            Err(format!(
                "node {id} was removed from the cluster, or replaced, and other storage has its id now. The rows in \
                 this storage can be read with the engine's own tools"
            ))
        } else if is_same || node.is_removed() {
            Ok(())
        } else if self.nodes.is_alive(node) && node.record.address != record.address {
            Err(format!("node {id} is already running at {}. Give this one another --id", node.record.address))
        } else if regions > 0 {
            Err(format!(
                "node {id} holds {regions} regions in other storage ({}). Start it with that --engine. Only if that is \
                 lost, run: metasrv node remove {id} --lose-data",
                node.record.location_template
            ))
        } else {
            Ok(())
        }
    }

    /// Compares the marks of a node's own storage with those that it had before.
    async fn admit_storage(
        self: &Arc<Self>,
        id: NodeId,
        known: &Node,
        record: &mut Record,
        marks: &NodeMarks,
        twin: Option<String>,
    ) -> Result<Arrival> {
        let suspicion = known.suspicion.as_ref();
        let is_suspect = matches!(suspicion, Some(Suspicion::Behind { .. } | Suspicion::Accepted { .. }));
        let was_offered = suspicion.is_some_and(|it| it.concerns(marks));
        let is_running = |address: &str| {
            refused(format!(
                "node {id} is already running at {address}, and this is a twin on a copy of its storage. Keep it stopped"
            ))
        };
        match (known.record.storage.judge(marks, is_suspect), twin) {
            (Verdict::SameRun, _) => {
                record.storage = known.record.storage.clone();
                record.storage.advance(marks);
                Ok(Arrival::Up)
            }
            (Verdict::Superseded { has_written_since }, _) => {
                if has_written_since && suspicion.is_none() {
                    let twin = Suspicion::Twin { address: record.address.clone() };
                    self.term.commit(self.suspicion_write(id, Some(twin))).await?;
                }
                Err(is_running(&known.record.address))
            }
            (_, Some(address)) => Err(is_running(&address)),
            (Verdict::NewRun, None) => Ok(Arrival::Up),
            (Verdict::Behind { .. }, None) if was_offered && matches!(suspicion, Some(Suspicion::Accepted { .. })) => {
                Ok(Arrival::OnOtherStorage)
            }
            (Verdict::Behind { cause }, None) => {
                let behind = Suspicion::Behind { cause, offered: record.storage.clone() };
                let detail = behind.finding(id).map(|finding| finding.detail).unwrap_or_default();
                if !was_offered {
                    tracing::error!(node = %id, "a datanode is kept out: {detail}");
                    let mut batch = self.node_write(id, Record { alive: false, ..known.record.clone() });
                    batch.append(self.suspicion_write(id, Some(behind)));
                    self.term.commit(batch).await?;
                }
                Err(refused(detail))
            }
        }
    }
}
