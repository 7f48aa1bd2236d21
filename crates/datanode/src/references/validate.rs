//! Checks a prepared change's foreign keys. It runs once the engine has staged the change, as a further part of the same
//! `Prepare`, and a write that arrives meanwhile is checked the same way.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::{StreamExt, stream};
use metasrv_catalog::region::{
    OnConflict, ReferenceCheck, RegionAction, RegionCall, RegionDone, RegionOutcome, RegionState, RegionStep,
};
use metasrv_types::{RegionId, Value};
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::lookup::{Lookup, violation};
use super::put::Put;
use super::replay::{Key, Replay, Row};
use super::staged::{KeySet, Staged};
use crate::Datanode;
use crate::fault::{Fault, Result};
use crate::limits::{PAGE_ROWS, PREPARE_SLICE, REGIONS_AT_ONCE};

pub(super) struct Validation {
    staged: Arc<Staged>,
    /// Whether a `Prepare` has been answered, so that the leader has reached the parents by the time of the next.
    has_answered: bool,
    run: Option<(Arc<Run>, DropGuard)>,
}

#[derive(Default)]
struct Run {
    rows: AtomicU64,
    rows_done: AtomicU64,
    result: SetOnce<Result<()>>,
}

/// The keys that a write adds to a staged table, for once it is stored.
type NewKeys = Vec<(Arc<KeySet>, Vec<Vec<u8>>)>;

impl Datanode {
    /// The region's prepared change, if it has a part in foreign keys.
    pub(super) fn staged(&self, region: RegionId, state: &RegionState) -> Option<Arc<Staged>> {
        let prepared = state.prepared.as_ref().filter(|prepared| !prepared.awaits_first_values())?;
        let references = prepared.change.references.as_deref()?;
        let mut all = self.references().validations.lock();
        let is_same = |known: &Staged| {
            (&known.prepared.id, &known.prepared.first_values) == (&prepared.id, &prepared.first_values)
        };
        if !all.get(&region).is_some_and(|known| is_same(&known.staged)) {
            let staged = Arc::new(Staged::new(region, state.schema.clone(), prepared.clone(), references.clone()));
            all.insert(region, Validation { staged, has_answered: false, run: None });
        }
        Some(all[&region].staged.clone())
    }

    /// Follows the engine's part of a call.
    pub(crate) async fn stage_references(&self, call: &RegionCall, outcomes: &mut [RegionOutcome]) {
        let done = outcomes.iter_mut().filter(|outcome| outcome.result.is_ok());
        if !matches!(&call.action, RegionAction::Prepare(change) if change.references.is_some()) {
            let mut all = self.references().validations.lock();
            for RegionOutcome { region, .. } in done {
                let is_own = all.get(region).is_some_and(|known| known.staged.prepared.id == call.change_id);
                if is_own || call.action == RegionAction::Drop {
                    all.remove(region);
                }
            }
            return;
        }
        let (mut runs, deadline) = (Vec::new(), Instant::now() + PREPARE_SLICE);
        let starts: Vec<_> =
            done.map(|outcome| async move { (self.start_run(call, outcome).await, outcome) }).collect();
        let mut starts = stream::iter(starts).buffered(REGIONS_AT_ONCE);
        while let Some((started, outcome)) = starts.next().await {
            match started {
                Ok(run) => runs.extend(run.map(|run| (run, outcome))),
                Err(fault) => outcome.result = Err(fault.in_region(outcome.region)),
            }
        }
        for (run, outcome) in runs {
            let ended = run.result.wait();
            let result = if call.in_slices { timeout_at(deadline, ended).await.ok() } else { Some(ended.await) };
            let (rows, rows_done) = (run.rows.load(Relaxed), run.rows_done.load(Relaxed));
            match result {
                None => outcome.result = Ok(RegionDone { rows, rows_left: Some(rows.saturating_sub(rows_done)) }),
                Some(Ok(())) => {}
                Some(Err(fault)) => {
                    // The next `Prepare` starts over.
                    self.references().validations.lock().entry(outcome.region).and_modify(|it| it.run = None);
                    outcome.result = Err(fault.clone().in_region(outcome.region));
                }
            }
        }
    }

    /// The run that the outcome must wait for, if any.
    async fn start_run(&self, call: &RegionCall, outcome: &mut RegionOutcome) -> Result<Option<Arc<Run>>> {
        // A write that was checked before the change was prepared must be stored before any row is read.
        drop(self.references().writes.lock(outcome.region).await?);
        let Some(done) = outcome.result.as_mut().ok().filter(|done| done.rows_left.is_none()) else { return Ok(None) };
        let state = self.engine().peek(outcome.region).await?.and_then(|entry| entry.state);
        let staged = state.and_then(|state| self.staged(outcome.region, &state));
        let Some(staged) = staged.filter(|it| it.prepared.id == call.change_id && !it.references.checks.is_empty())
        else {
            return Ok(None);
        };
        let mut all = self.references().validations.lock();
        let validation =
            all.get_mut(&outcome.region).ok_or_else(|| Fault::busy("a later call has ended the change"))?;
        let is_early = !std::mem::replace(&mut validation.has_answered, true);
        if is_early && call.in_slices && staged.references.references.iter().any(|it| it.parent_is_staged) {
            done.rows_left = Some(0);
            return Ok(None);
        }
        let (run, _) = validation.run.get_or_insert_with(|| {
            let (node, run, stop) = (self.clone(), Arc::new(Run::default()), CancellationToken::new());
            let started = (run.clone(), stop.clone().drop_guard());
            tokio::spawn(async move {
                let result = stop.run_until_cancelled(staged.validate(&node, &run)).await;
                run.result.set(result.unwrap_or_else(|| Err(Fault::busy("a later call has ended the change")))).ok();
            });
            started
        });
        Ok(Some(run.clone()))
    }
}

impl Staged {
    async fn validate(&self, node: &Datanode, run: &Run) -> Result<()> {
        let replay = &self.replay()?;
        // Of several refusals, the earliest statement's is the one that PostgreSQL would have stopped at.
        let mut refusals = Vec::new();
        for rows in self.inserted_rows(node, replay).await?.chunks(PAGE_ROWS) {
            refusals.extend(self.first_violation(node, replay, rows).await?.map(|(check, _)| check));
        }
        if self.references.checks.iter().any(|check| self.concerns_stored_rows(replay, check)) {
            let _turn = node.references().scans.acquire().await;
            run.rows.store(node.engine().estimate_rows(self.region).await?, Relaxed);
            let (mut count, earliest) = (0, refusals.iter().map(|check| check.step).min());
            let check_page = |page: Vec<_>| {
                let rows = replay.page(&page, &mut count);
                run.rows_done.store(count, Relaxed);
                async move {
                    match self.first_violation(node, replay, &rows?).await? {
                        Some((check, _)) if earliest.is_none_or(|step| check.step < step) => {
                            Err(self.refusal(replay, check))
                        }
                        _ => Ok(()),
                    }
                }
            };
            node.visit_rows(self.region, &self.from, check_page).await?;
        }
        refusals.into_iter().min_by_key(|check| check.step).map_or(Ok(()), |check| Err(self.refusal(replay, check)))
    }

    /// Whether a stored row could break the check. None can in a column that has just been added as null.
    fn concerns_stored_rows(&self, replay: &Replay, check: &ReferenceCheck) -> bool {
        let (function, step) = (&replay.function, check.step as usize);
        let slots = replay.slots(step + 1, &self.references.references[check.reference as usize].columns);
        let is_null = |slot: &usize| function.constant(*slot).is_some_and(Value::is_null);
        !matches!(function.steps[step].action, RegionStep::Insert { .. })
            && replay.life(0).contains(&(step + 1))
            && slots.is_some_and(|slots| !slots.iter().all(is_null))
    }

    /// The earliest check that one of the rows breaks, and that row's position.
    async fn first_violation(
        &self,
        node: &Datanode,
        replay: &Replay<'_>,
        rows: &[Row],
    ) -> Result<Option<(ReferenceCheck, usize)>> {
        let (references, shapes) = (&self.references, &replay.function.shapes);
        let is_insert = |check: &ReferenceCheck| {
            matches!(replay.function.steps[check.step as usize].action, RegionStep::Insert { .. })
        };
        let of_all_rows: Vec<_> = references.checks.iter().filter(|check| !is_insert(check)).collect();
        let mut lookups = BTreeMap::new();
        let mut asked = Vec::new();
        for (position, row) in rows.iter().enumerate() {
            // The checks are in the order of their steps.
            let own =
                &references.checks[references.checks.partition_point(|it| it.step as usize + 1 < row.shapes.start)..];
            let own = own.iter().take_while(|check| check.step as usize + 1 == row.shapes.start);
            let later = of_all_rows
                .iter()
                .copied()
                .filter(|check| (row.shapes.start..row.shapes.end - 1).contains(&(check.step as usize)));
            for check in own.chain(later) {
                let (step, reference) = (check.step as usize, &references.references[check.reference as usize]);
                let key_in = |shape: usize| replay.slots(shape, &reference.columns).map(|slots| row.key(&slots));
                let is_update = matches!(replay.function.steps[step].action, RegionStep::Update { .. });
                let (shape, statement) = match check.deferred_to {
                    Some(later) => (references.statements.partition_point(|it| *it <= later), later),
                    None => (step + 1, references.statements[step]),
                };
                if (is_update && key_in(step) == key_in(step + 1)) || row.shapes.end <= shape {
                    continue;
                }
                if let Some(slots) = replay.slots(shape, &reference.columns) {
                    replay.require_repeatable(&slots)?;
                    let lookup = lookups.entry(check.reference).or_insert_with(|| Lookup::new(reference));
                    lookup.add(asked.len(), statement, shapes[shape].schema, |at| &row.slots[shapes[shape].slots[at]]);
                    asked.push((*check, position));
                }
            }
        }
        let mut broken = Vec::new();
        for lookup in lookups.into_values() {
            broken.extend(lookup.missing(node, &self.prepared.id).await?.into_iter().map(|number| asked[number]));
        }
        Ok(broken.into_iter().min_by_key(|(check, position)| (check.step, *position)))
    }

    fn refusal(&self, replay: &Replay, check: ReferenceCheck) -> Fault {
        let (step, reference) = (check.step as usize, &self.references.references[check.reference as usize]);
        violation(reference, replay.function.shapes[step + 1].schema).at_step(step)
    }

    /// A write comes before the change, so the change's checks hold for it too.
    pub async fn admit(&self, put: &Put<'_>) -> Result<NewKeys> {
        let must_wait = |cause: &str| Fault::busy(format!("a change of the table that is in progress {cause}"));
        let skips_conflicts =
            |step: &RegionStep| matches!(step, RegionStep::Insert { on_conflict: OnConflict::DoNothing(_), .. });
        if self.prepared.holds_writes() || self.prepared.change.steps.iter().any(skips_conflicts) {
            return Err(must_wait("has checked foreign keys against the rows as they are"));
        }
        let (replay, values) = (self.replay()?, put.read(|_| true)?);
        let replaced = if self.references.referenced.is_empty() { Vec::new() } else { put.replaced(&values).await? };
        let through = |(number, values)| {
            replay.run(replay.row(0, values), 0).map_err(|fault| fault.at_row(number).under_change())
        };
        let rows = values.into_iter().enumerate().map(through).collect::<Result<Vec<_>>>()?;
        if let Some((check, position)) = self.first_violation(put.node, &replay, &rows).await? {
            // The parent may be among these same rows, which only the table's own rules can tell.
            if self.references.references[check.reference as usize].parent == self.from.table {
                return Err(must_wait("adds a foreign key that these rows may break"));
            }
            return Err(self.refusal(&replay, check).at_row(position).under_change());
        }
        let keys = self
            .references
            .referenced
            .iter()
            .flat_map(|key| replay.life(0).filter_map(|shape| replay.slots(shape, key)));
        let mut keys: Vec<_> = keys.collect();
        keys.dedup();
        for (row, old) in rows.iter().zip(replaced).filter_map(|(row, old)| Some((row, old?))) {
            let old = replay.run(replay.row(0, old), 0)?;
            if keys.iter().any(|slots| old.key(slots) != row.key(slots)) {
                return Err(must_wait("refers to a key that these rows would change"));
            }
        }
        keys.retain(|slots| replay.live_index(slots).is_none());
        let with_values = |key: Key| (self.set(&key), rows.iter().filter_map(|row| key.of(&replay, row)).collect());
        Ok(keys.into_iter().map(Key::plain).map(with_values).collect())
    }
}
