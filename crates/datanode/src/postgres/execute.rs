//! Runs a leader's call on one region.
//!
//! Each transaction locks the region's manifest row, checks the fence, does its DDL and stores the new entry. Most
//! calls are one transaction. Staging a large region takes many short ones, and writers go between them.

use std::sync::Arc;

use metasrv_catalog::region::{
    Fence, PreparedChange, RegionAction, RegionCall, RegionDone, RegionEffect, RegionEntry, RegionState, RegionTarget,
    Transition,
};
use metasrv_types::RegionId;
use tokio::time::{Instant, timeout_at};

use super::change::{self, Change, Progress};
use super::dependents::Behavior;
use super::manifest::{self, Stored};
use super::objects::Table;
use super::site::Site;
use super::{Postgres, dependents, enums, mend, state};
use crate::fault::{Fault, Result};
use crate::limits::{POSTGRES_CHUNK_PAGES, POSTGRES_ROWS_LOCK_TIMEOUT, PREPARE_SLICE};
use crate::moves::Transfer;

/// A call's work on one region.
struct Work<'a> {
    call: &'a RegionCall,
    region: RegionId,
    /// False if the change may have been committed. Staging then only restores what is missing, and is never undone.
    may_refuse: bool,
    /// How many pages the next chunk of a copy takes.
    pages: u64,
}

impl Postgres {
    /// A `Prepare` in slices answers soon after `deadline`.
    pub(super) async fn execute_one(
        &self,
        call: &RegionCall,
        region: RegionId,
        deadline: Instant,
    ) -> Result<RegionDone> {
        let is_prepare = matches!(call.action, RegionAction::Prepare(_));
        let done = self.run(call, region, is_prepare, (is_prepare && call.in_slices).then_some(deadline)).await;
        match (done, &call.action) {
            (Err(fault), RegionAction::Prepare(_)) => Err(self.give_up(call, region, fault).await),
            (Ok(done), RegionAction::Mend(_)) => {
                self.resume(region, call.fence).await.map_err(Fault::while_mending).map(|()| done)
            }
            (done, _) => done,
        }
    }

    /// Stages whatever is missing of the region's prepared change, if it has one. `fence` is raised to the region's.
    pub(super) async fn resume(&self, region: RegionId, fence: Fence) -> Result<()> {
        let Some(entry) = self.peek(region).await? else { return Ok(()) };
        let Some(PreparedChange { id, change, first_values }) = entry.state.and_then(|state| state.prepared) else {
            return Ok(());
        };
        let admission = self.admission.read().clone();
        let call = RegionCall {
            cluster_id: admission.cluster_id,
            node: admission.node,
            fence: fence.max(entry.fence),
            floor: admission.floor,
            change_id: id,
            action: RegionAction::Prepare(change),
            regions: vec![RegionTarget { first_values, ..region.into() }],
            in_slices: false,
        };
        self.run(&call, region, false, None).await.map(drop)
    }

    /// A refusal must leave the region as it was, and its disk as empty. If that fails, the leader's `Undo` follows.
    async fn give_up(&self, call: &RegionCall, region: RegionId, fault: Fault) -> Fault {
        let fault = match fault {
            Fault::Full(cause) => Fault::failed(format!("there is no space for the table's next version: {cause}")),
            other => other,
        };
        if fault.is_transient() || matches!(fault, Fault::Rule(_)) {
            return fault;
        }
        let state = self.peek(region).await.ok().flatten().and_then(|entry| entry.state);
        if state.and_then(|state| state.prepared).is_some_and(|prepared| prepared.id == call.change_id) {
            self.run(&RegionCall { action: RegionAction::Undo, ..call.clone() }, region, false, None).await.ok();
        }
        fault
    }

    async fn run(
        &self,
        call: &RegionCall,
        region: RegionId,
        may_refuse: bool,
        until: Option<Instant>,
    ) -> Result<RegionDone> {
        let mut work = Work { call, region, may_refuse, pages: *POSTGRES_CHUNK_PAGES.start() };
        loop {
            let progress = match self.transact(&work).await {
                Err(fault) if fault.is_busy() && self.stop_autovacuum(region).await => self.transact(&work).await?,
                progress => progress?,
            };
            let (rows, rows_left) = match progress {
                Progress::Ready { rows } => return Ok(RegionDone { rows, rows_left: None }),
                Progress::Copying { rows, rows_left, next_pages } => {
                    work.pages = next_pages;
                    (rows, rows_left)
                }
                Progress::Building { rows, rows_left, blocker } => {
                    let outcome = self.builds.outcome(&self.pool, &self.namespace, region);
                    if let Ok(outcome) = timeout_at(until.unwrap_or(Instant::now() + PREPARE_SLICE), outcome).await {
                        self.builds.forget(region);
                        outcome?;
                        continue;
                    }
                    blocker.map_or(Ok((rows, rows_left)), |blocker| Err(Fault::busy(blocker)))?
                }
            };
            if until.is_some_and(|until| Instant::now() >= until) {
                return Ok(RegionDone { rows, rows_left: Some(rows_left) });
            }
        }
    }

    async fn transact(&self, work: &Work<'_>) -> Result<Progress> {
        let turn = self.locks.lock(work.region).await?;
        let lease = self.pool.lease().await?;
        let result = Box::pin(self.take_step(&self.site(&lease, work.region), work)).await;
        // The manifest row holds the next writer until the commit. It need not wait for dropped files to be removed.
        drop(turn);
        self.finish(lease, work.region, result).await
    }

    async fn take_step(&self, site: &Site<'_>, work: &Work<'_>) -> Result<Progress> {
        let Stored { entry: old, ledger } = manifest::begin_change(site).await?;
        let (call, ledger) = (work.call, ledger.as_deref());
        let transition = |call: &RegionCall| self.admission.read().transition(call, site.region, old.as_ref());
        let asked = transition(call)?;
        // An `Apply` first does what a `Prepare` would have left to do.
        let staging = match (&call.action, &asked.effect) {
            (_, RegionEffect::Apply { change, .. }) => {
                Some(transition(&RegionCall { action: RegionAction::Prepare(Arc::clone(change)), ..call.clone() })?)
            }
            _ => None,
        };
        let first = staging.as_ref().unwrap_or(&asked);
        if first.effect != RegionEffect::None {
            self.builds.forget(site.region);
            perform(site, old.as_ref().and_then(|old| old.state.as_ref()), first).await?;
        }
        let (mut entry, mut progress) = (&first.entry, Progress::Ready { rows: 0 });
        if let (RegionAction::Prepare(_) | RegionAction::Apply(_), Some(held)) = (&call.action, &first.entry.state)
            && let Some(prepared) = held.prepared.as_ref().filter(|prepared| prepared.id == call.change_id)
        {
            let change = Change::new(site, &held.schema, prepared)?;
            if first.effect != RegionEffect::None {
                if work.may_refuse && prepared.change.inserted_rows().next().is_some() {
                    // Waiting for room would hold the table's lock against the DROP SINK that makes it.
                    state::load(site, held, ledger)?.check_room().map_err(Fault::failed)?;
                }
                change.begin().await?;
            }
            progress = change.advance(work.pages).await?;
            match (&progress, staging.as_ref().and(asked.entry.state.as_ref())) {
                (Progress::Ready { .. }, Some(applied)) => {
                    let inserted = change.swap().await?;
                    if ledger.is_some() {
                        let (tables, truncates) = (state::load(site, applied, ledger)?, prepared.change.truncates());
                        tables.after_apply(&prepared.id, &held.schema, truncates, inserted).await?;
                    }
                    entry = &asked.entry;
                }
                (Progress::Ready { .. }, None) if work.may_refuse => change.rehearse_swap().await?,
                // A chunk that is lost in a crash is only copied again.
                (Progress::Copying { .. }, _) if old.as_ref() == Some(entry) => {
                    site.run("SET LOCAL synchronous_commit = off").await?;
                }
                _ => {}
            }
        }
        if entry.state.is_none() && ledger.is_some() {
            state::remove(site).await?;
        }
        if old.as_ref() != Some(entry) {
            manifest::store(site, entry).await?;
        }
        Ok(progress)
    }

    /// PostgreSQL cancels an autovacuum only for a session that has waited `deadlock_timeout` for its lock. DDL cannot
    /// wait that long, since readers queue behind it. This waits for a lock that blocks no reader or writer, and says
    /// whether that has cleared the way.
    async fn stop_autovacuum(&self, region: RegionId) -> bool {
        let Ok(mut lease) = self.pool.lease().await else { return false };
        let site = self.site(&lease, region);
        let lock = format!("LOCK TABLE {} IN SHARE UPDATE EXCLUSIVE MODE", site.table());
        let patience = POSTGRES_ROWS_LOCK_TIMEOUT.as_millis();
        let cleared = match site.run(&format!("BEGIN; {lock} NOWAIT")).await {
            Ok(()) => Ok(false),
            Err(_) => {
                site.run(&format!("ROLLBACK; BEGIN; SET LOCAL lock_timeout = {patience}; {lock}")).await.map(|()| true)
            }
        };
        lease.finish(cleared).await.unwrap_or(false)
    }
}

/// Does the DDL of a transition, staging and swapping aside.
async fn perform(site: &Site<'_>, old: Option<&RegionState>, transition: &Transition) -> Result<()> {
    let Transition { entry: RegionEntry { state, .. }, effect } = transition;
    // Without an entry, anything may be left of an earlier life.
    let is_unknown = old.is_none() && !matches!(effect, RegionEffect::Create(_));
    if let (RegionEffect::Mend(_), Some(old)) = (effect, old.filter(|old| old.prepared.is_some()))
        && state.as_ref() == Some(old)
        && mend::report(site, Some(old)).await?.is_some_and(|report| report.drift.is_empty())
    {
        return Ok(());
    }
    if is_unknown || old.is_some_and(|old| old.prepared.is_some()) {
        change::remove(site, old.or(state.as_ref()).map(|state| &*state.schema)).await?;
    }
    match effect {
        RegionEffect::Create(schema) => Table::rows(site, schema).create_whole().await?,
        RegionEffect::Drop => {
            let drop = |behavior: Behavior| async move {
                site.run(&format!("DROP TABLE IF EXISTS {}{}", site.table(), behavior.sql())).await
            };
            dependents::despite_latecomers(site, old.map(|old| &*old.schema), drop).await?;
            site.run(&dependents::forget_displaced(site)).await?;
        }
        RegionEffect::Mend(schema) => mend::mend(Table::rows(site, schema)).await.map_err(Fault::while_mending)?,
        RegionEffect::None | RegionEffect::Prepare { .. } | RegionEffect::Apply { .. } | RegionEffect::Undo => {}
    }
    if is_unknown || old.is_some_and(enums::are_used) {
        enums::drop_unused(site, &state.as_ref().map(|state| enums::of_schema(&state.schema)).unwrap_or_default())
            .await?;
    }
    Ok(())
}
