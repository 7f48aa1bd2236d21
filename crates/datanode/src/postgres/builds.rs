//! Builds indexes and validates checks in the background, since PostgreSQL cannot do either in slices.
//!
//! A build has a connection of its own, which holds an advisory lock on the region's table. PostgreSQL goes on with a
//! statement after its datanode has died, so it is by that lock that a build is found, watched and ended.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use metasrv_types::RegionId;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::change::Change;
use super::manifest;
use super::pool::Pool;
use super::site::Site;
use crate::fault::{Fault, Result};
use crate::limits::{POSTGRES_BUILDS, POSTGRES_ROWS_LOCK_TIMEOUT};

/// The first half of the key of a build's advisory lock. The second is the table's OID.
const BUILD_LOCK: i32 = 0x6d73_7201;

type Outcome = Shared<BoxFuture<'static, Result<()>>>;

pub(super) struct Builds {
    started: Mutex<HashMap<RegionId, (Outcome, AbortHandle)>>,
    permits: Arc<Semaphore>,
}

impl Builds {
    pub fn new() -> Self {
        Self { started: Mutex::default(), permits: Arc::new(Semaphore::new(POSTGRES_BUILDS)) }
    }

    /// The outcome of the region's build, which is started if there is none. It is kept until [`Self::forget`].
    pub fn outcome(&self, pool: &Arc<Pool>, namespace: &str, region: RegionId) -> Outcome {
        let start = || {
            let (pool, namespace, permits) = (pool.clone(), namespace.to_owned(), self.permits.clone());
            let task = tokio::spawn(async move {
                let _permit = permits.acquire().await;
                let session = pool.connect().await?;
                build(&Site::new(&session, &namespace, region)).await
            });
            let abort = task.abort_handle();
            let outcome = task.map(|ended| match ended {
                Err(error) if error.is_cancelled() => Err(Fault::unavailable("the build was ended")),
                ended => ended?,
            });
            (outcome.boxed().shared(), abort)
        };
        self.started.lock().entry(region).or_insert_with(start).0.clone()
    }

    pub fn forget(&self, region: RegionId) {
        self.started.lock().remove(&region).into_iter().for_each(|(_, task)| task.abort());
    }

    pub fn close(&self) {
        self.started.lock().drain().for_each(|(_, (_, task))| task.abort());
    }
}

/// The manifest is read after the lock is taken. So an undo either comes first and is seen, or finds this session.
async fn build(site: &Site<'_>) -> Result<()> {
    let lock = lock_key(&site.oid());
    site.run(&format!("SET lock_timeout = 0; {}; SELECT pg_advisory_lock({lock})", terminate(site))).await?;
    let state = manifest::begin_write(site).await?.entry.and_then(|entry| entry.state);
    site.run("COMMIT").await?;
    let Some((state, prepared)) = state.as_ref().and_then(|it| Some((it, it.prepared.as_ref()?))) else {
        return Ok(());
    };
    Change::new(site, &state.schema, prepared)?.build().await
}

/// The arguments of PostgreSQL's locking functions.
fn lock_key(table_oid: &str) -> String {
    format!("{BUILD_LOCK}, {table_oid}::oid::integer")
}

/// A query for the process id of the region's build.
fn select_pid(site: &Site) -> String {
    format!(
        "SELECT pid FROM pg_locks
          WHERE locktype = 'advisory' AND granted AND (classid, objid, objsubid) = ({}, to_regclass('{}'), 2)
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        BUILD_LOCK,
        site.table()
    )
}

fn terminate(site: &Site) -> String {
    format!("SELECT pg_terminate_backend(pid) FROM ({}) build WHERE pid <> pg_backend_pid()", select_pid(site))
}

/// Ends the region's build, and waits until it has let go of its locks.
pub(super) async fn end_session(site: &Site<'_>) -> Result<()> {
    let lock = lock_key(&format!("to_regclass('{}')", site.table()));
    site.run(&format!("{}; SELECT pg_advisory_xact_lock({lock})", terminate(site))).await
}

/// Roughly what share of its index the region's build has done, and whom it has long been waiting for.
pub(super) async fn observe(site: &Site<'_>) -> Result<(f64, Option<String>)> {
    let sql = format!(
        "SELECT (SELECT CASE WHEN phase LIKE 'building index: scanning%' THEN 0.4 * scanned
                             WHEN phase LIKE 'building index%'
                             THEN 0.4 + 0.3 * tuples_done / greatest(tuples_total, tuples_done, 1)
                             WHEN phase LIKE 'index validation: scanning table' THEN 0.8 + 0.2 * scanned
                             WHEN phase LIKE '%validation%' THEN 0.7
                             WHEN phase LIKE '%old snapshots' THEN 1 END
                   FROM pg_stat_progress_create_index p,
                        LATERAL (SELECT blocks_done::float / greatest(blocks_total, blocks_done, 1)) share (scanned)
                  WHERE p.pid = build.pid),
                (SELECT array_to_string(pg_blocking_pids(l.pid), ', ') FROM pg_locks l
                  WHERE l.pid = build.pid AND NOT granted AND waitstart < now() - interval '{} ms')
           FROM ({}) build",
        POSTGRES_ROWS_LOCK_TIMEOUT.as_millis(),
        select_pid(site)
    );
    let [share, pids] = site.session.table(&sql).await?.pop().unwrap_or_default();
    let blocker = format!("the build on table {} waits for the transaction of PostgreSQL pid {pids}", site.table());
    Ok((share.parse().unwrap_or_default(), (!pids.is_empty()).then_some(blocker)))
}
