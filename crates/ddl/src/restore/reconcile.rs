//! What a restored leader does before it takes DDL. Each part may be done twice, so a new leader starts it over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use metasrv_catalog::{Route, Table};
use metasrv_plan::{PlanErrorKind, table_key};
use metasrv_procedure::{Manager, Procedure, ProcedureId, ProcedureInfo, State, StepError, Submission};
use metasrv_types::{NodeId, RegionId};
use tokio::time::Instant;

use super::inventory::{Inventory, inventory_of};
use super::settle::unknown_state_tables;
use super::{MarkDiverged, StopActors};
use crate::datanodes::change_id;
use crate::limits::{CONCURRENT_CALLS, MAX_REPORTED_ID, MAX_REPORTED_TERM, RECONCILE_WAIT, RESTORE_NODE_WAIT};
use crate::poison::{Intent, PoisonDetail, is_set_by_restore};
use crate::state::TermState;
use crate::state::restored::{Outstanding, Restored};
use crate::{Error, Heartbeat, Result};

const LOOK_INTERVAL: Duration = Duration::from_millis(25);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Ends the term if the node has seen it, or a later one, from a leader of the lost store.
pub(crate) async fn move_past_term(state: &TermState, heartbeat: &Heartbeat) -> Result<()> {
    let Heartbeat { node, highest_term, .. } = *heartbeat;
    let highest_term = highest_term.max(heartbeat.marks.store.map_or(0, |store| store.mark.epoch));
    let Some(restored) = state.restored.as_ref().filter(|_| heartbeat.cluster_id == state.cluster_id) else {
        return Ok(());
    };
    let is_unheard =
        || state.joined_after_backup(heartbeat) || (restored.awaits(node) && !state.nodes.alive().contains(&node));
    if highest_term < state.term.number() || (highest_term == state.term.number() && !is_unheard()) {
        return Ok(());
    }
    check_term(node, highest_term)?;
    tracing::info!(%node, highest_term, "standing for a term above the one that a datanode has seen");
    state.term.pass(highest_term).await?;
    state.term.resign().await;
    Err(Error::TermEnded)
}

pub(super) fn check_term(node: NodeId, term: u64) -> Result<()> {
    if term > MAX_REPORTED_TERM {
        let message = format!("node {node} reports term {term}, and the limit is {MAX_REPORTED_TERM}");
        return Err(Error::refused(PlanErrorKind::Invalid, message));
    }
    Ok(())
}

/// Gives nodes that are running a moment to register, and the comparison a while to end.
pub(crate) async fn await_reconciled(state: &TermState) -> Result<(), String> {
    let Some(restored) = &state.restored else { return Ok(()) };
    let asked = Instant::now();
    while let Some(outstanding) = restored.outstanding() {
        let absent = absent(state, &outstanding);
        if let Some(first) = absent.first().filter(|_| asked.elapsed() > RESTORE_NODE_WAIT) {
            let nodes: Vec<_> = absent.iter().map(|node| format!("node {node}")).collect();
            return Err(format!(
                "the cluster was restored from a backup, and takes no DDL until it has heard from {}. Start each, \
                 or if one is lost for good run: metasrv node remove {first} --lose-data",
                nodes.join(", ")
            ));
        }
        if asked.elapsed() > RECONCILE_WAIT {
            let trouble = restored.trouble.lock().clone().unwrap_or_else(|| "Try again shortly".into());
            return Err(format!(
                "the cluster was restored from a backup, and takes no DDL until that is compared with the \
                 datanodes. {trouble}"
            ));
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}

/// Those of the nodes that have neither registered nor been removed.
fn absent(state: &TermState, outstanding: &Outstanding) -> Vec<NodeId> {
    let alive = state.nodes.alive();
    let is_absent = |node: &NodeId| !alive.contains(node) && state.nodes.address(*node).is_some();
    outstanding.nodes.iter().copied().filter(is_absent).collect()
}

/// Never ends, since a node that joined after the backup may turn up at any time.
pub(super) async fn run(state: &Arc<TermState>, restored: &Restored, procedures: &Manager) {
    loop {
        let mut pause = LOOK_INTERVAL;
        if let Some(outstanding) = restored.outstanding().filter(|outstanding| absent(state, outstanding).is_empty()) {
            let trouble =
                reconcile(state, restored, procedures, &outstanding).await.err().map(|error| error.to_string());
            match &trouble {
                None => tracing::info!("the datanodes have been compared with the backup"),
                Some(trouble) => {
                    tracing::warn!("cannot compare the datanodes with the backup yet: {trouble}");
                    pause = RETRY_INTERVAL;
                }
            }
            *restored.trouble.lock() = trouble;
        }
        tokio::time::sleep(pause).await;
    }
}

async fn reconcile(
    state: &Arc<TermState>,
    restored: &Restored,
    procedures: &Manager,
    outstanding: &Outstanding,
) -> Result<(), StepError> {
    let nodes: Vec<_> = outstanding.nodes.iter().copied().filter(|node| state.nodes.address(*node).is_some()).collect();
    let inventory = inventory_of(state, nodes.clone(), None).await?;
    let tables = inventory.all().filter_map(|held| held.report.schema.as_ref()).map(|schema| schema.table.0);
    let states = inventory.all().flat_map(|held| &held.report.state_tables).map(|state| state.0);
    let ids = inventory.all().map(|held| held.route.region.0).chain(tables).chain(states);
    let highest_id = ids.filter(|id| *id <= MAX_REPORTED_ID).max().unwrap_or(0);
    run_to(procedures, StopActors::new(nodes, highest_id, state), State::Done).await?;
    // Once DDL has run, a difference may be a procedure at work. A late node's regions were missed at the first look.
    if !outstanding.compared {
        poison_diverged(state, restored, procedures, &inventory).await?;
    }
    restored.settle(&state.term, &outstanding.nodes).await.map_err(StepError::fatal)
}

async fn run_to(procedures: &Manager, procedure: impl Procedure, end: State) -> Result<(), StepError> {
    let id = procedures.submit(procedure, Submission::new().requester("the restore")).await?;
    let ended = procedures.wait(id).await?;
    let ProcedureInfo { state, error, .. } = &*ended;
    match *state == end {
        true => Ok(()),
        false => Err(StepError::fatal(format!("procedure {id} is {state}: {}", error.as_deref().unwrap_or_default()))),
    }
}

async fn poison_diverged(
    state: &Arc<TermState>,
    restored: &Restored,
    procedures: &Manager,
    inventory: &Inventory,
) -> Result<(), StepError> {
    let expected = Expected::of(restored, procedures).await?;
    let poisons: BTreeMap<_, _> =
        procedures.poisons()?.into_iter().map(|poison| (poison.key.clone(), poison)).collect();
    let tables: Vec<_> = state.catalog.read().catalog.tables().cloned().collect();
    let locks = procedures.locks()?.into_iter().filter(|lock| !expected.jobless.contains(&lock.procedure_id));
    let locked: BTreeSet<_> = locks.map(|lock| lock.key).collect();
    let mut marks = Vec::new();
    for table in tables.iter().filter(|table| !poisons.get(&table_key(&table.name)).is_some_and(is_set_by_restore)) {
        let mut differences: Vec<_> =
            table.routes.iter().filter_map(|route| expected.difference(table, *route, inventory)).collect();
        differences.splice(
            ..0,
            inventory.serving_beside(table).map(|it| format!("it was repartitioned, and has a region {it}")),
        );
        // A procedure that has the table locked or poisoned may be adding a job to it, or removing one.
        let key = table_key(&table.name);
        let is_in_doubt = poisons.get(&key).is_some_and(|poison| !expected.jobless.contains(&poison.procedure_id));
        if differences.is_empty() && !locked.contains(&key) && !is_in_doubt {
            let copies: Vec<_> = table.routes.iter().filter_map(|route| inventory.at(*route)).collect();
            let unknown = unknown_state_tables(state, table.id, &copies).into_iter();
            differences.extend(unknown.map(|(route, _)| format!("region {} is used by a later job", route.region)));
            differences.dedup();
        }
        if !differences.is_empty() {
            let found = table.routes.iter().flat_map(|route| inventory.copies(route.region)).map(|held| held.route);
            marks.push(MarkDiverged::new(table, found.collect(), &differences));
        }
        tokio::task::consume_budget().await;
    }
    let marks: Vec<_> = marks.into_iter().map(|mark| run_to(procedures, mark, State::Poisoned)).collect();
    futures::stream::iter(marks).buffer_unordered(CONCURRENT_CALLS).try_collect().await
}

/// What the backup's own procedures may have done to regions. They can still finish that, so it is no difference.
#[derive(Default)]
struct Expected {
    change_ids: BTreeSet<String>,
    intents: BTreeMap<RegionId, Vec<Intent>>,
    /// The procedures that are known to add and remove no job.
    jobless: BTreeSet<ProcedureId>,
}

impl Expected {
    async fn of(restored: &Restored, procedures: &Manager) -> Result<Self, StepError> {
        let mut expected = Self::default();
        let poisons = procedures.poisons()?;
        let owners: BTreeSet<_> = poisons.iter().map(|poison| poison.procedure_id).collect();
        for &id in &restored.backup.procedures {
            let procedure = match procedures.get(id).await {
                Ok(procedure) if !procedure.state.is_finished() || owners.contains(&id) => procedure,
                Err(error @ metasrv_procedure::Error::TermEnded) => return Err(error.into()),
                _ => continue,
            };
            expected.change_ids.insert(change_id(id));
            let details: Vec<_> = match &procedure.detail {
                Some(live) if !procedure.state.is_finished() => {
                    live.poison_keys.iter().map(|key| &key.detail).collect()
                }
                _ => poisons.iter().filter(|poison| poison.procedure_id == id).map(|poison| &poison.detail).collect(),
            };
            let details: Vec<_> = details.into_iter().map(PoisonDetail::glimpse).collect();
            let is_jobless =
                |it: &PoisonDetail| it.moving.is_some() || (!it.intents.is_empty() && it.cleanup.is_empty());
            if !details.is_empty() && details.iter().all(is_jobless) {
                expected.jobless.insert(id);
            }
            for PoisonDetail { regions, intents, .. } in details {
                expected.intents.extend(regions.iter().map(|route| (route.region, intents.clone())));
            }
        }
        Ok(expected)
    }

    fn difference(&self, table: &Table, route: Route, inventory: &Inventory) -> Option<String> {
        let Route { region, node } = route;
        let elsewhere = inventory.copies(region).iter().find(|held| held.route != route && held.serves());
        if let Some(held) = elsewhere {
            return Some(format!("region {region} is on node {}, not node {node}", held.route.node));
        }
        let held = inventory.at(route).and_then(|held| Some((&held.report, held.report.schema.as_ref()?)));
        let Some((report, schema)) = held else { return Some(format!("region {region} is gone from node {node}")) };
        let is_planned = |intent: &Intent| {
            intent.is_applied_to(schema)
                || matches!(intent, Intent::Alter { from_version, .. } if *from_version == schema.version)
        };
        if *schema != table.region_schema() && !self.intents.get(&region).into_iter().flatten().any(is_planned) {
            let (held, known) = (schema.version, table.region_version);
            return Some(format!("region {region} was altered: it is at schema version {held}, the backup at {known}"));
        }
        let mut under_way = report.prepared.iter().chain(report.moving.as_ref().map(|moving| &moving.id));
        let unknown = under_way.find(|change| !self.change_ids.contains(*change));
        unknown.map(|change| format!("region {region} is in the middle of change {change}"))
    }
}
