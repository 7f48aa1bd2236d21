//! The PostgreSQL engine. A node keeps to one schema, `metasrv_ID`, so several may share a database:
//!
//! | Object | Holds |
//! |---|---|
//! | `node`, `progress`, `regions` | the manifest |
//! | `chunks`, `marks` | outboxes, and the rows that a later snapshot has yet to confirm |
//! | `rID` | a region's rows; its indexes are `rID_NAME`, and a [`guard`] keeps other writers out |
//! | `displaced` | the [`dependents`] that a change has dropped |
//! | `eID_ENUM` | the region's own copy of an enum, which can then change in step with it |
//! | `stagedID_...` | while a change is prepared, the region's next version |
//!
//! No manifest entry is cached, so a commit whose reply was lost leaves nothing to reconcile.

mod builds;
mod change;
mod dependents;
mod enums;
mod execute;
mod find;
mod guard;
mod manifest;
mod mend;
mod objects;
mod ownership;
mod pool;
mod rows;
mod scan;
mod site;
mod state;
mod transfer;

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use metasrv_catalog::job::InputState;
use metasrv_catalog::region::{
    Admission, EngineKind, NodeMarks, RegionCall, RegionOutcome, RegionReport, RegionTarget,
};
use metasrv_stream::regions::state::{StateChange, state_table_ids};
use metasrv_stream::regions::{Access, Reply};
use metasrv_types::{NodeId, RegionId, StateTableId};
use parking_lot::RwLock;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};
use tokio_postgres::error::DbError;

use self::builds::Builds;
use self::manifest::{Manifest, Stored};
use self::pool::{Lease, Pool};
use self::scan::Scan;
use self::site::Site;
use crate::engine::{Batch, Engine, Opened, Pages, Search, SharedAdmission, TextRow, state_at};
use crate::error::Error;
use crate::fault::{Fault, Result};
use crate::limits::{POSTGRES_POOL_WAIT, POSTGRES_SNAPSHOTS, PREPARE_SLICE, REGIONS_AT_ONCE};
use crate::locks::RegionLocks;
use crate::state::{fed_by_source, no_region};

struct Postgres {
    namespace: String,
    admission: SharedAdmission,
    pool: Arc<Pool>,
    manifest: Manifest,
    /// Requests for one region queue here, where waiting ties up no connection.
    locks: RegionLocks,
    snapshots: Semaphore,
    builds: Builds,
}

pub(crate) async fn open(node: NodeId, url: &str) -> Result<Opened, Error> {
    let pool = Arc::new(Pool::new(url, node)?);
    let namespace = format!("metasrv_{node}");
    let storage = pool.describe();
    let unusable = |fault: Fault| Error::Storage { storage: storage.clone(), reason: fault.to_string() };
    let (manifest, admission, instance) = Manifest::open(&pool, &namespace, node).await.map_err(unusable)?;
    let admission = Arc::new(RwLock::new(admission));
    let (locks, snapshots, builds) = (RegionLocks::default(), Semaphore::new(POSTGRES_SNAPSHOTS), Builds::new());
    let engine = Postgres { namespace, admission: admission.clone(), pool, manifest, locks, snapshots, builds };
    engine.complete_schema().await.map_err(unusable)?;
    engine.restage_format_1().await.map_err(unusable)?;
    Ok(Opened { engine: Box::new(engine), admission, instance })
}

impl Postgres {
    fn site<'a>(&'a self, lease: &'a Lease, region: RegionId) -> Site<'a> {
        Site::new(lease, &self.namespace, region)
    }

    /// Ends a transaction on a region as `result` says. If a lock was in the way, finds out whose.
    async fn finish<T>(&self, mut lease: Lease<'_>, region: RegionId, result: Result<T>) -> Result<T> {
        match lease.finish(result).await {
            Err(fault) if fault.is_busy() => Err(self.site(&lease, region).blockers().await.map_or(fault, Fault::busy)),
            other => other,
        }
    }

    /// Long reads get only some of the connections.
    async fn snapshot_turn(&self) -> Result<SemaphorePermit<'_>> {
        let turn = timeout(POSTGRES_POOL_WAIT, self.snapshots.acquire()).await.ok().and_then(Result::ok);
        turn.ok_or_else(|| Fault::busy(format!("the node is already reading {POSTGRES_SNAPSHOTS} regions for moves")))
    }

    /// Adds what a schema of format 1 lacks.
    async fn complete_schema(&self) -> Result<()> {
        let session = self.pool.connect().await?;
        dependents::create_table(&session, &self.namespace).await?;
        guard::install(session, &self.namespace).await
    }

    /// Format 1 kept a table `gID` that only tested writes against a prepared change. Each such change is staged
    /// before the node takes a write. If that fails, the leader's next call tries again and reports the cause.
    async fn restage_format_1(&self) -> Result<()> {
        let session = self.pool.connect().await?;
        let (namespace, floor) = (&self.namespace, self.admission.read().floor);
        let sql = format!(
            "SELECT substr(relname, 2) FROM pg_class
              WHERE relnamespace = '{namespace}'::regnamespace AND relkind = 'r' AND relname ~ '^g[0-9]+$'"
        );
        for region in session.table(&sql).await?.into_iter().filter_map(|[id]| id.parse().ok().map(RegionId)) {
            if let Err(fault) = self.resume(region, floor).await {
                tracing::warn!(region = region.0, "cannot stage the prepared change: {fault}");
            }
            session.rows(&format!("DROP TABLE {namespace}.g{region}")).await?;
        }
        Ok(())
    }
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

    async fn marks(&self) -> Result<NodeMarks> {
        self.manifest.marks(&self.pool).await
    }

    async fn save_marks(&self, marks: &NodeMarks) -> Result<()> {
        self.manifest.save_marks(marks).await
    }

    async fn execute(&self, call: &Arc<RegionCall>) -> Vec<RegionOutcome> {
        let deadline = Instant::now() + PREPARE_SLICE;
        let one = |target: RegionTarget| async move {
            let result = self.execute_one(call, target.region, deadline).await;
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
        let _turn = self.locks.lock(region).await?;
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

    /// PostgreSQL checks each page as it reads it. A table that is locked or missing is for `inspect` to report.
    async fn find_damage(&self, region: RegionId) -> Result<Option<String>> {
        let session = self.pool.connect().await?;
        let table = Site::new(&session, &self.namespace, region).table();
        let sql = format!(
            "SET enable_indexonlyscan = off; SET enable_bitmapscan = off; SET max_parallel_workers_per_gather = 0;
             SELECT count(*) FROM {table}"
        );
        let error = session.try_rows(&sql).await.err();
        // Class XX is PostgreSQL's for corrupt data, and class 58 for a file that cannot be read.
        let is_damage = |error: &&DbError| ["XX", "58"].iter().any(|class| error.code().code().starts_with(class));
        let damage = error.as_ref().and_then(|error| error.as_db_error()).filter(is_damage);
        Ok(damage.map(|error| format!("table {table} is damaged: {}. Mend it in PostgreSQL", error.message())))
    }

    async fn put(&self, region: RegionId, version: u64, texts: Vec<TextRow>) -> Result<()> {
        let _turn = self.locks.lock(region).await?;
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

    /// Takes no region lock, since PostgreSQL's lock on the table keeps the schema from changing under a page.
    async fn scan(&self, region: RegionId, version: u64, pages: &Pages) -> Result<()> {
        let mut scan = Scan::new(version);
        while !scan.is_done() {
            let lease = self.pool.lease().await?;
            let page = scan.next_page(&self.site(&lease, region)).await;
            pages.send(self.finish(lease, region, page).await?).await?;
        }
        Ok(())
    }

    async fn find(&self, region: RegionId, version: u64, search: Search) -> Result<Vec<Option<TextRow>>> {
        let lease = self.pool.lease().await?;
        let result = find::find(&self.site(&lease, region), version, search).await;
        self.finish(lease, region, result).await
    }

    async fn sizes(&self) -> Result<Vec<(RegionId, u64)>> {
        let mut lease = self.pool.lease().await?;
        let sizes = self.manifest.sizes(&lease).await;
        lease.finish(sizes).await
    }

    async fn estimate_rows(&self, region: RegionId) -> Result<u64> {
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let result = async { manifest::begin_read(&site).await.and(site.size().await) }.await;
        self.finish(lease, region, result).await.map(|(rows, _)| rows)
    }

    async fn change_state(
        &self,
        call: &Arc<RegionCall>,
        region: RegionId,
        id: StateTableId,
        change: StateChange,
    ) -> Result<Option<InputState>> {
        let _turn = self.locks.lock(region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let work = async {
            let Stored { entry, ledger } = manifest::begin_change(&site).await?;
            let entry = self.admission.read().transition(call, region, entry.as_ref())?.entry;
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
        let _turn = self.locks.lock(region).await?;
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
        self.builds.close();
        self.pool.close();
        self.manifest.close().await;
    }
}
