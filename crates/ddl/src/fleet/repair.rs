//! The ways out for a fleet: bring the shards to the log, or the log to the shards.

use std::sync::Arc;

use metasrv_catalog::fleet::{Depth, Mode, SchemaObject, Span, Survey, Work};
use metasrv_procedure::{Context, Status, StepError};
use serde_json::json;

use super::look::{Look, Sighting, Thoroughness, look, read_schema, survey};
use super::orders::Orders;
use super::{Site, command, drift, key};
use crate::limits::{CONCURRENT_CALLS, MAX_ADOPTED_ENTRIES};
use crate::migration::Entry;
use crate::state::{Fleet, Standing, TermState};

/// `repair`: ends what is staged, and runs what is missing, a rollout included.
pub(super) async fn finish(
    state: &Arc<TermState>,
    context: &mut Context,
    fleet: &mut Fleet,
) -> Result<Status, StepError> {
    let lagging = settled(state, context, fleet).await?.lagging(fleet);
    let orders = Orders::begin(state, fleet, context).await?;
    let wave = if fleet.log.rollout().is_some() { 1 } else { CONCURRENT_CALLS };
    match orders.bring_forward(&lagging, wave, true).await {
        Err(halted) if halted.is_final() => return Ok(Status::Partial { cause: halted.to_string() }),
        ran => orders.or_error(ran).await?,
    }
    drop(orders);
    let seen = look(state, fleet, Thoroughness::Full).await;
    seen.require_reachable(fleet)?;
    if let Some(left) = seen.first(|it| matches!(it, Standing::Ahead | Standing::Unknown | Standing::Behind)) {
        return Ok(Status::Partial { cause: left.complaint(fleet) });
    }
    if let Some(entry) = fleet.log.rollout().cloned() {
        state.stage_entry(context, fleet, Entry { rolling: None, ..Entry::clone(&entry) });
    }
    seen.record_schema(state, context, fleet).await;
    state.sweep_scripts(fleet).await.map_err(StepError::retry)?;
    state.fleets.statuses.lock().insert(fleet.id, seen.status(state, fleet).into());
    context.lift_poison(key(&fleet.name));
    Ok(match drift::objection(state, fleet, &seen).await {
        Some(cause) => Status::Partial { cause },
        None => Status::done(json!({ "brought_forward": lagging.len() })),
    })
}

/// Fences every site that can be reached, and ends what is staged there. Returns where the shards then stand.
async fn settled(state: &TermState, context: &mut Context, fleet: &Fleet) -> Result<Look, StepError> {
    let orders = Orders::begin(state, fleet, context).await?;
    orders.or_error(orders.end_leftovers(&look(state, fleet, Thoroughness::Records).await).await).await?;
    Ok(look(state, fleet, Thoroughness::Records).await)
}

/// The rollback of a repair. What it has finished stays finished.
pub(super) async fn stop(state: &TermState, context: &mut Context, fleet: &Fleet) -> Result<(), StepError> {
    let _ = settled(state, context, fleet).await;
    Ok(())
}

/// An entry that makes `objects` the fleet's schema, with a script that gets there from `before`.
pub(super) fn adoption(
    state: &Arc<TermState>,
    context: &mut Context,
    fleet: &Fleet,
    by: &str,
    before: &[SchemaObject],
    digest: &str,
    objects: &[SchemaObject],
) -> Entry {
    let script = drift::script_from(before, objects);
    state.stage_objects(context, fleet, digest, objects);
    Entry {
        spans: vec![Span { start: 0, end: script.statements.len(), is_alone: false }],
        script: Some(state.stage_script(context, fleet, &script)),
        digest: Some(digest.to_owned()),
        ..state.next_entry(context, fleet, by)
    }
}

/// `repair --adopt`: takes the schema that all shards share as the fleet's. It runs nothing on them.
pub(super) async fn adopt(
    state: &Arc<TermState>,
    context: &mut Context,
    fleet: &mut Fleet,
    by: &str,
) -> Result<Status, StepError> {
    let seen = settled(state, context, fleet).await?;
    seen.require_reachable(fleet)?;
    if seen.first(|standing| *standing == Standing::Ahead).is_some() {
        return take_entries(state, context, fleet, &seen).await;
    }
    seen.require_known(fleet)?;
    let (digest, objects) = shared_schema(state, fleet).await?;
    let (head, rollout) = (fleet.log.head(), fleet.log.rollout().cloned());
    if let Some(last) = fleet.log.0.last().filter(|_| rollout.is_none()) {
        // Only this procedure's own entry, or a statement whose outcome nobody knows, is taken as done unseen.
        let is_excused = |it: &Sighting| {
            last.procedure == context.procedure_id() || (it.record.position + 1 == head && it.record.begun.is_some())
        };
        if let Some(lagging) = seen.shards.iter().find(|it| it.record.position < head && !is_excused(it)) {
            return Err(StepError::refused(lagging.complaint(fleet)));
        }
        let work = last.work(Mode::Apply { is_repair: true }, Vec::new(), head - 1, head);
        let (lagging, orders) = (seen.lagging(fleet), Orders::begin(state, fleet, context).await?);
        let passed = if last.withdraws { orders.bring_forward(&lagging, CONCURRENT_CALLS, true).await } else { Ok(()) };
        orders.or_error(passed).await?;
        for site in Site::all(lagging.iter().map(|(shard, _)| shard)) {
            orders
                .or_error(orders.insist(&site, &Work { schemas: site.schemas(), ..work.clone() }, "done").await)
                .await?;
        }
    }
    let recorded = fleet.log.digest_at(rollout.as_ref().map_or(head, |entry| entry.from)).cloned();
    match (rollout, recorded) {
        (Some(rollout), Some(recorded)) if recorded != digest => {
            let message = format!(
                "the rollout of procedure {} is unfinished, and the shards' schema is not what it was before that. Undo \
                 it by hand, or finish it with: {}",
                rollout.procedure,
                command(&fleet.name, "repair")
            );
            return Err(StepError::refused(message));
        }
        (Some(rollout), _) => {
            context.warn(format!(
                "the rollout of procedure {} is taken back. Rows that it changed stay so",
                rollout.procedure
            ));
            let entry = Entry { withdraws: true, ..adoption(state, context, fleet, by, &objects, &digest, &objects) };
            state.stage_entry(context, fleet, entry);
        }
        (None, Some(recorded)) if recorded != digest => {
            let before = state.objects(fleet.id, &recorded).await.map_err(StepError::retry)?.unwrap_or_default();
            let entry = adoption(state, context, fleet, by, &before, &digest, &objects);
            state.stage_entry(context, fleet, entry);
        }
        (None, _) => {
            let seen = look(state, fleet, Thoroughness::Changed).await;
            seen.record_schema(state, context, fleet).await;
            state.fleets.statuses.lock().remove(&fleet.id);
            context.lift_poison(key(&fleet.name));
            return Ok(Status::done(json!({ "position": head })));
        }
    }
    // The next turn moves the shards' records on to the new entry.
    Ok(Status::next())
}

async fn shared_schema(state: &TermState, fleet: &Fleet) -> Result<(String, Vec<SchemaObject>), StepError> {
    let mut first = None;
    for shard in &fleet.shards {
        let (digest, objects) = match read_schema(state, fleet, shard).await {
            Ok(schema) => schema,
            Err(halted) => return Err(halted.into_error(state, fleet).await),
        };
        let (shared, expected) = first.get_or_insert_with(|| (digest.clone(), objects.clone()));
        if *shared != digest {
            let (name, other, objects) = (&shard.name, &fleet.shards[0].name, drift::compare(expected, &objects));
            let message =
                format!("shard {name} differs from shard {other}: {}. Make them alike first", drift::summary(&objects));
            return Err(StepError::refused(message));
        }
    }
    first.ok_or_else(|| StepError::refused(format!("fleet {} has no shards", fleet.name)))
}

/// After the store went back in time: copies the entries that it has lost from a shard. Their text is not there.
async fn take_entries(
    state: &Arc<TermState>,
    context: &mut Context,
    fleet: &mut Fleet,
    seen: &Look,
) -> Result<Status, StepError> {
    let is_known = |it: &&Sighting| it.standing != Standing::Unknown;
    let furthest = seen.shards.iter().rev().filter(is_known).max_by_key(|it| it.record.position);
    let Some(Sighting { shard, record, .. }) = furthest else { return Ok(Status::next()) };
    let entries_from = Some(fleet.log.0.last().map_or(0, |last| last.from));
    let question = Survey { shards: vec![(shard.schema.clone(), Depth::Record)], in_full: false, entries_from };
    let report = match survey(state, fleet, &Site(vec![shard.clone()]), question).await {
        Ok(report) => report,
        Err(halted) => return Err(halted.into_error(state, fleet).await),
    };
    let mut taken = 0;
    for json in report.entries {
        let theirs: Entry = serde_json::from_str(&json)?;
        let own = fleet.log.0.iter().rfind(|entry| entry.from == theirs.from);
        let is_same = own.is_some_and(|own| own.procedure == theirs.procedure && own.spans == theirs.spans);
        if is_same || theirs.from >= record.position || taken == MAX_ADOPTED_ENTRIES {
            continue;
        }
        let script = own.filter(|own| own.procedure == theirs.procedure).and_then(|own| own.script);
        let id = own.map_or_else(|| state.catalog.next_id(), |own| own.id);
        state.stage_entry(context, fleet, Entry { id, script, rolling: None, digest: None, ..theirs });
        taken += 1;
    }
    if let (0, Some(ahead)) = (taken, seen.first(|standing| *standing == Standing::Ahead)) {
        let message =
            format!("shard {} has a change that no record explains. Remove it, and add it again", ahead.shard.name);
        return Err(StepError::refused(message));
    }
    Ok(Status::next())
}

pub(super) async fn clear_poison(
    state: &TermState,
    context: &mut Context,
    fleet: &Fleet,
    force: bool,
) -> Result<Status, StepError> {
    let Some(poison) = context.poisons().into_iter().find(|poison| poison.key == key(&fleet.name)) else {
        return Err(StepError::refused(format!("fleet {} is not poisoned. See: metasrv poison list", fleet.name)));
    };
    match look(state, fleet, Thoroughness::Records).await.first(|standing| *standing != Standing::Current) {
        Some(sighting) if force => context.warn(format!("cleared by force, although {}", sighting.complaint(fleet))),
        Some(sighting) => return Err(StepError::refused(sighting.complaint(fleet))),
        None => {}
    }
    context.lift_poison(&poison.key);
    Ok(Status::done(
        json!({ "key": poison.key, "forced": force, "poisoned_by": poison.procedure_id, "cause": poison.cause }),
    ))
}
