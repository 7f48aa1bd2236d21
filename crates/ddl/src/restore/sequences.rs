//! Raising restored sequences above the values in their regions. Until then they serve nothing.

use std::sync::Arc;

use futures::StreamExt;
use metasrv_catalog::{Column, Object, Sequence, Table};
use metasrv_plan::table_key;
use metasrv_procedure::{Manager, Poison, StepError};
use metasrv_types::{Expr, QualifiedName};

use super::reconcile::{RETRY_INTERVAL, await_reconciled};
use crate::datanodes;
use crate::limits::CONCURRENT_RAISES;
use crate::poison::is_set_by_restore;
use crate::state::TermState;
use crate::state::restored::Restored;

/// Ends once every sequence is raised. One that a restored procedure creates later is raised at its first use.
pub(super) async fn run(state: &TermState, restored: &Restored, procedures: &Manager) {
    loop {
        tokio::time::sleep(RETRY_INTERVAL).await;
        let held = held_sequences(state);
        if held.is_empty() {
            return;
        }
        let (None, Ok(poisons)) = (restored.outstanding(), procedures.poisons()) else { continue };
        let poisons = &poisons;
        let raises = futures::stream::iter(held).for_each_concurrent(CONCURRENT_RAISES, |sequence| async move {
            if let Err(error) = raise_if_held(state, &sequence, poisons).await {
                tracing::debug!("{error}");
            }
        });
        raises.await;
    }
}

fn draws_on(column: &Column, sequence: &Sequence) -> bool {
    column.default.as_ref().is_some_and(|default| default.sequences().contains(&&sequence.name))
}

/// Whether the column's values are the sequence's own, and not computed from them.
fn is_plain(default: &Expr) -> bool {
    match default {
        Expr::Cast { expr, .. } => is_plain(expr),
        other => other.sequence().is_some(),
    }
}

fn held_sequences(state: &TermState) -> Vec<Arc<Sequence>> {
    let held = |object: &Object| match object {
        Object::Sequence(sequence) if state.sequences.is_held(sequence.id) => Some(sequence.clone()),
        _ => None,
    };
    state.catalog.read().catalog.objects().filter_map(held).collect()
}

/// Raises the sequences that the table draws on, so that a statement need not wait for the background to.
pub(super) async fn raise_sequences_of(state: &TermState, table: &QualifiedName, poisons: &[Poison]) {
    let table = state.catalog.read().catalog.table(table).cloned();
    for sequence in table.iter().flat_map(|table| sequences_of(state, table)).collect::<Vec<_>>() {
        // If the statement takes a value, it is refused for this.
        let _ = raise_if_held(state, &sequence, poisons).await;
    }
}

pub(super) fn sequences_of(state: &TermState, table: &Table) -> Vec<Arc<Sequence>> {
    let names = table.columns.iter().filter_map(|column| column.default.as_deref()).flat_map(Expr::sequences);
    let cached = state.catalog.read();
    names.filter_map(|name| cached.catalog.sequence(name).cloned()).collect()
}

/// The error says why the sequence goes on serving nothing.
pub(crate) async fn raise_if_held(state: &TermState, sequence: &Sequence, poisons: &[Poison]) -> Result<(), String> {
    let Some(restored) = state.restored.as_ref().filter(|_| state.sequences.is_held(sequence.id)) else {
        return Ok(());
    };
    await_reconciled(state).await?;
    let _raising = restored.raising[sequence.id.0 as usize % restored.raising.len()].lock().await;
    if state.sequences.is_held(sequence.id) {
        raise(state, sequence, poisons, restored.lost_values().await).await.map_err(|error| {
            format!(
                "sequence {} serves nothing until it is raised above the values in its regions: {error}",
                sequence.name
            )
        })?;
    }
    Ok(())
}

async fn raise(state: &TermState, sequence: &Sequence, poisons: &[Poison], lost_values: u64) -> Result<(), StepError> {
    let mut furthest = Vec::new();
    for table in tables_fed_by(state, sequence) {
        let key = table_key(&table.name);
        if let Some(poison) = poisons.iter().find(|poison| poison.key == key && is_set_by_restore(poison)) {
            return Err(StepError::refused(poison));
        }
        furthest.extend(furthest_value(state, sequence, &table).await?);
    }
    // A value that was served may be in no row: it may have been deleted, or a client may still hold it.
    if !state.sequences.skip(sequence, lost_values) {
        return Err(StepError::refused(format!(
            "it may have served up to {lost_values} values since, which is more than it has. Choose a safe value, and \
             run: ALTER SEQUENCE {} RESTART WITH VALUE",
            sequence.name
        )));
    }
    state.sequences.raise(sequence, &furthest);
    state.sequences.release(sequence.id);
    Ok(state.sequences.store(&state.term, sequence.id)?.await?)
}

fn tables_fed_by(state: &TermState, sequence: &Sequence) -> Vec<Arc<Table>> {
    let cached = state.catalog.read();
    let catalog = &cached.catalog;
    let is_fed = |table: &&Arc<Table>| table.columns.iter().any(|column| draws_on(column, sequence));
    // No index knows the defaults that name a sequence as text. Only those without an owner are worth a search.
    let Some(owner) = sequence.owner else { return catalog.tables().filter(is_fed).cloned().collect() };
    let others = catalog.referrers(&sequence.name).filter(|table| table.id != owner.table);
    others.chain(catalog.table_by_id(owner.table)).cloned().collect()
}

/// The value in the table's regions that the sequence would reach last.
pub(super) async fn furthest_value(
    state: &TermState,
    sequence: &Sequence,
    table: &Table,
) -> Result<Option<i64>, StepError> {
    let is_owner = |column: &Column| sequence.owner.is_some_and(|own| (own.table, own.column) == (table.id, column.id));
    let columns: Vec<_> = table.columns.iter().filter(|c| draws_on(c, sequence) || is_owner(c)).collect();
    let is_computed = |c: &Column| draws_on(c, sequence) && !c.default.as_deref().is_some_and(is_plain);
    let reports = datanodes::inspect(state, &table.routes).await?;
    let mut furthest: Option<i64> = None;
    for route in table.routes.iter().filter(|route| state.nodes.address(route.node).is_some()) {
        let Some(schema) = reports.get(&route.region).and_then(|report| report.schema.as_ref()) else {
            return Err(StepError::refused(format!("region {} is missing. See: metasrv verify", route.region)));
        };
        let cells: Vec<_> = columns.iter().filter_map(|c| Some((schema.position(c.id)?, is_computed(c)))).collect();
        let is_clear = datanodes::scan(state, *route, schema.version, |row| {
            let texts = cells.iter().filter_map(|(at, computed)| Some((row.get(*at)?.as_deref()?, *computed)));
            for (text, computed) in texts {
                if computed {
                    return false;
                }
                let value = text.split('.').next().and_then(|whole| whole.parse::<i64>().ok());
                let value = value.filter(|value| (sequence.min..=sequence.max).contains(value));
                let values = furthest.into_iter().chain(value);
                furthest = if sequence.increment > 0 { values.max() } else { values.min() };
            }
            true
        });
        if !is_clear.await? {
            return Err(StepError::refused(format!(
                "table {} holds values computed from it. Choose a safe value, and run: ALTER SEQUENCE {} RESTART \
                 WITH VALUE",
                table.name, sequence.name
            )));
        }
    }
    Ok(furthest)
}
