//! Purges the dropped tables whose time is up, or that are past the limit, with a PurgeTable like any user's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::{DropObjects, MAX_STATEMENT_NAMES, PurgeScope, PurgeTable, Table, Task};
use metasrv_procedure::{Manager, State, Submission};
use metasrv_types::TableId;
use tokio::time::Instant;

use crate::change::ChangeProcedure;
use crate::limits::{MAX_DROPPED_TABLES, PURGE_RETRY};
use crate::state::TermState;
use crate::{Result, Transaction, poison};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// It never ends.
pub(crate) async fn purge_expired(state: &Arc<TermState>, procedures: &Manager) {
    let mut failed = BTreeMap::<TableId, Instant>::new();
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        failed.retain(|_, at| at.elapsed() < PURGE_RETRY);
        let mut batches = vec![due(state, procedures, &failed)];
        // One table that cannot be purged must not keep the others.
        while let Some(mut tables) = batches.pop().filter(|tables| !tables.is_empty()) {
            match (purge(state, procedures, &tables).await, tables.len()) {
                (Ok(true), _) => {}
                (Ok(false), 1) => drop(failed.insert(tables[0].id, Instant::now())),
                (Ok(false), count) => batches.extend([tables.split_off(count / 2), tables]),
                (Err(_), _) => break,
            }
        }
    }
}

/// A freeze keeps tables from being brought back, so it keeps them from going too. A purge would wait for a node that is
/// down, under its locks, so it is put off.
fn due(state: &TermState, procedures: &Manager, failed: &BTreeMap<TableId, Instant>) -> Vec<Arc<Table>> {
    let catalog = state.catalog.snapshot();
    let Some(poisons) = (catalog.dropped_count() > 0).then(|| procedures.poisons().ok()).flatten() else {
        return Vec::new();
    };
    let (poisoned, alive) = (poison::refusals(&poisons), state.nodes.alive());
    let through = state.now_micros().saturating_sub(state.options.keep_dropped.as_micros() as i64);
    let excess = catalog.dropped_count().saturating_sub(MAX_DROPPED_TABLES);
    let is_frozen = state.freeze.lock().is_some();
    let is_due = |(age, table): &(usize, &Arc<Table>)| *age < excess || dropped_at(table) <= through;
    let is_free = |table: &&Arc<Table>| {
        let mut group = catalog.logical_tables(&table.name).chain([*table]);
        let mut nodes = table.routes.iter().map(|route| route.node);
        !failed.contains_key(&table.id)
            && !group.any(|table| poisoned.contains_key(&table.name))
            && nodes.all(|node| alive.contains(&node) || state.nodes.address(node).is_none())
    };
    let tables = catalog.dropped_tables().enumerate().take_while(|it| !is_frozen && is_due(it)).map(|(_, table)| table);
    tables.filter(is_free).take(MAX_STATEMENT_NAMES).cloned().collect()
}

fn dropped_at(table: &Table) -> i64 {
    table.dropped.as_ref().map_or(i64::MAX, |dropped| dropped.at_micros)
}

/// Returns whether it was done.
async fn purge(state: &Arc<TermState>, procedures: &Manager, tables: &[Arc<Table>]) -> Result<bool> {
    let scope = PurgeScope::Expired { through_micros: tables.iter().map(|table| dropped_at(table)).max().unwrap_or(0) };
    let names = tables.iter().map(|table| table.name.clone()).collect();
    let task = Task::PurgeTable(PurgeTable { tables: DropObjects { names, if_exists: true, cascade: false }, scope });
    let (summary, transaction) = (task.summary(), Transaction { statements: vec![task.into()], sql: String::new() });
    let purge = ChangeProcedure::new(transaction, summary, state);
    let id = procedures.submit(purge, Submission::new().requester("--keep-dropped")).await?;
    Ok(procedures.wait(id).await?.state == State::Done)
}
