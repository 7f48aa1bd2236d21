//! The PostgreSQL engine. A node keeps to one schema, `metasrv_ID`, so several may share a database:
//!
//! | Object | Holds |
//! |---|---|
//! | `node`, `regions` | the manifest |
//! | `chunks`, `marks` | outboxes, and the rows that a later snapshot has yet to confirm |
//! | `rID` | a region's rows; its indexes are `rID_NAME` |
//! | `eID_ENUM` | the region's own copy of an enum, which can then change in step with it |
//! | `gID` | while a change is prepared, the columns at risk as the change will make them |
//!
//! Each action is one transaction, which locks the region's manifest row, checks the fence, does the DDL and stores
//! the new entry. No entry is cached, so a commit whose reply was lost leaves nothing to reconcile.

mod alter;
mod enums;
mod guard;
mod manifest;
mod mend;
mod objects;
mod pool;
mod rows;
mod site;
mod state;
mod transfer;

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use metasrv_catalog::job::InputState;
use metasrv_catalog::region::{
    Admission, EngineKind, RegionCall, RegionDone, RegionEffect, RegionEntry, RegionOutcome, RegionReport, RegionState,
    RegionTarget, Transition,
};
use metasrv_stream::regions::state::{StateChange, state_table_ids};
use metasrv_stream::regions::{Access, Reply};
use metasrv_types::{NodeId, RegionId, StateTableId};
use parking_lot::RwLock;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use self::manifest::{Manifest, Stored};
use self::pool::{Lease, Pool};
use self::site::Site;
use crate::change::Migration;
use crate::engine::{Batch, Engine, Gate, Opened, Pages, TextRow, state_at};
use crate::error::Error;
use crate::fault::{Fault, Result};
use crate::limits::{POSTGRES_POOL_WAIT, POSTGRES_SCANS, REGIONS_AT_ONCE};
use crate::locks::RegionLocks;
use crate::state::{fed_by_source, no_region};

struct Postgres {
    namespace: String,
    gate: Gate,
    pool: Pool,
    manifest: Manifest,
    /// Requests for one region queue here, where waiting ties up no connection.
    locks: RegionLocks,
    scans: Semaphore,
}

pub(crate) async fn open(node: NodeId, url: &str) -> Result<Opened, Error> {
    let pool = Pool::new(url)?;
    let namespace = format!("metasrv_{node}");
    let (manifest, admission, instance) = Manifest::open(&pool, &namespace, node)
        .await
        .map_err(|fault| Error::Storage { storage: pool.describe(), reason: fault.to_string() })?;
    let gate = Arc::new(RwLock::new(admission));
    let (locks, scans) = (RegionLocks::default(), Semaphore::new(POSTGRES_SCANS));
    Ok(Opened {
        engine: Box::new(Postgres { namespace, gate: gate.clone(), pool, manifest, locks, scans }),
        gate,
        instance,
    })
}

impl Postgres {
    fn site<'a>(&'a self, lease: &'a Lease, region: RegionId) -> Site<'a> {
        Site { session: lease, namespace: &self.namespace, region }
    }

    /// Ends a transaction on a region as `result` says. If a lock was in the way, finds out whose.
    async fn finish<T>(&self, mut lease: Lease<'_>, region: RegionId, result: Result<T>) -> Result<T> {
        match lease.finish(result).await {
            Err(fault) if fault.is_busy() => Err(self.site(&lease, region).blockers().await.map_or(fault, Fault::busy)),
            other => other,
        }
    }

    /// Long reads get only some of the connections.
    async fn scan_turn(&self) -> Result<SemaphorePermit<'_>> {
        let turn = timeout(POSTGRES_POOL_WAIT, self.scans.acquire()).await.ok().and_then(Result::ok);
        turn.ok_or_else(|| Fault::busy(format!("the node is already running {POSTGRES_SCANS} scans")))
    }

    async fn execute_one(&self, call: &RegionCall, target: &RegionTarget) -> Result<RegionDone> {
        let _guard = self.locks.lock(target.region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, target.region);
        let work = async {
            let Stored { entry: old, ledger } = manifest::begin_change(&site).await?;
            let transition = self.gate.read().transition(call, target.region, old.as_ref())?;
            let perform = perform(&site, old.and_then(|old| old.state), &transition, &target.first_values);
            let Transition { entry, effect } = &transition;
            let rows = match &ledger {
                Some(ledger) => {
                    Box::pin(state::around_effect(&site, ledger, entry.state.as_ref(), effect, perform)).await?
                }
                None => perform.await?,
            };
            manifest::store(&site, &transition.entry).await?;
            Ok(RegionDone { rows, rows_left: None })
        };
        let result = work.await;
        self.finish(lease, target.region, result).await
    }
}

/// Does a transition's DDL, and returns the rows that a serial fill must number.
async fn perform(site: &Site<'_>, old: Option<RegionState>, step: &Transition, first_values: &[i64]) -> Result<u64> {
    let Transition { entry: RegionEntry { state, .. }, effect } = step;
    if *effect == RegionEffect::None {
        return Ok(0);
    }
    // Without an entry, anything may be left of an earlier life.
    let is_unknown = old.is_none() && !matches!(effect, RegionEffect::Create(_));
    if is_unknown || old.as_ref().is_some_and(|old| old.prepared.is_some()) {
        guard::remove(site).await?;
    }
    let mut rows = 0;
    match (effect, state) {
        (RegionEffect::Create(schema), _) => alter::create(site, schema).await?,
        (RegionEffect::Drop, _) => site.run(&format!("DROP TABLE IF EXISTS {}", site.table())).await?,
        (RegionEffect::Prepare { from, change }, _) => {
            guard::prepare(site, &Migration::new(from, change)?).await?;
            if change.serial_fills().next().is_some() {
                rows = site.session.number(&format!("SELECT count(*) FROM {}", site.table())).await?;
            }
        }
        (RegionEffect::Apply { from, change }, _) => {
            alter::apply(site, &Migration::new(from, change)?, first_values).await?;
        }
        (RegionEffect::Mend(_), Some(state)) => mend::mend(site, state).await.map_err(Fault::while_mending)?,
        _ => {}
    }
    if is_unknown || !enums::of_state(old.as_ref()).is_empty() {
        enums::drop_unused(site, &enums::of_state(state.as_ref())).await?;
    }
    Ok(rows)
}

#[async_trait]
impl Engine for Postgres {
    fn kind(&self) -> EngineKind {
        EngineKind::Postgres
    }

    fn location_template(&self) -> String {
        format!("{}.r{{id}}", self.namespace)
    }

    async fn save(&self, admission: &Admission) -> Result<()> {
        self.manifest.save(&self.pool, admission).await
    }

    async fn execute(&self, call: &Arc<RegionCall>) -> Vec<RegionOutcome> {
        let one = |target: RegionTarget| async move {
            let result = self.execute_one(call, &target).await;
            RegionOutcome { region: target.region, result: result.map_err(|fault| fault.in_region(target.region)) }
        };
        stream::iter(call.regions.clone()).map(one).buffer_unordered(REGIONS_AT_ONCE).collect().await
    }

    async fn probe(&self) -> Result<()> {
        self.manifest.probe(&self.pool).await
    }

    async fn regions(&self) -> Result<Vec<RegionId>> {
        let mut lease = self.pool.lease().await?;
        let regions = self.manifest.regions(&lease).await;
        lease.finish(regions).await
    }

    async fn inspect(&self, region: RegionId) -> Result<Option<RegionReport>> {
        let _guard = self.locks.lock(region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let work = async {
            let (entry, ledger) = (manifest::begin_read(&site).await?, manifest::read_ledger(&site).await?);
            let report = mend::report(&site, entry.and_then(|entry| entry.state).as_ref()).await?;
            Ok(report.map(|report| RegionReport { state_tables: state_table_ids(ledger.as_deref()), ..report }))
        };
        let result = work.await;
        self.finish(lease, region, result).await
    }

    async fn put(&self, region: RegionId, version: u64, texts: Vec<TextRow>) -> Result<()> {
        let _guard = self.locks.lock(region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let work = async {
            let Stored { entry, ledger } = manifest::begin_write(&site).await?;
            let state = state_at(entry.as_ref(), version)?;
            let Batch { rows, misfit } = Batch::read(state, texts)?;
            let tables = state::load(&site, state, ledger.as_deref())?;
            if tables.is_fed() && !rows.is_empty() {
                return Err(fed_by_source());
            }
            tables.before_put(&rows).await?;
            rows::put(&site, state, &rows).await?;
            misfit.map_or(Ok(()), Err)
        };
        let result = work.await;
        self.finish(lease, region, result).await
    }

    /// Takes no region lock: the table's own lock keeps its schema still.
    async fn scan(&self, region: RegionId, version: u64, pages: &Pages) -> Result<()> {
        let _turn = self.scan_turn().await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let locked = async {
            state_at(manifest::begin_read(&site).await?.as_ref(), version)?;
            site.run(&format!("LOCK TABLE {} IN ACCESS SHARE MODE", site.table())).await?;
            Ok(state_at(manifest::read(&site).await?.as_ref(), version)?.schema.clone())
        };
        match locked.await {
            Ok(schema) => {
                // After a failure the connection may be in mid-reply, so it is dropped and not rolled back.
                rows::scan(&site, &schema, pages).await?;
                self.finish(lease, region, Ok(())).await
            }
            Err(fault) => self.finish(lease, region, Err(fault)).await,
        }
    }

    async fn change_state(
        &self,
        call: &Arc<RegionCall>,
        region: RegionId,
        id: StateTableId,
        change: StateChange,
    ) -> Result<Option<InputState>> {
        let _guard = self.locks.lock(region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let work = async {
            let Stored { entry, ledger } = manifest::begin_change(&site).await?;
            let entry = self.gate.read().transition(call, region, entry.as_ref())?.entry;
            manifest::store(&site, &entry).await?;
            match (&entry.state, change) {
                (Some(held), _) => state::load(&site, held, ledger.as_deref())?.change(id, change).await,
                (None, StateChange::Detach) => Ok(None),
                (None, _) => Err(no_region()),
            }
        };
        let result = work.await;
        self.finish(lease, region, result).await
    }

    async fn access(&self, region: RegionId, access: Arc<Access>) -> Result<Reply> {
        let _guard = self.locks.lock(region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let work = async {
            let Stored { entry, ledger } = manifest::begin_access(&site, &access.request).await?;
            let held = entry.and_then(|entry| entry.state).ok_or_else(no_region)?;
            state::load(&site, &held, ledger.as_deref())?.access(&access).await
        };
        let result = work.await;
        self.finish(lease, region, result).await
    }

    async fn close(&self) {
        self.pool.close();
        self.manifest.close().await;
    }
}
