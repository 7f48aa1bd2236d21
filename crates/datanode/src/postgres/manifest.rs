//! The manifest's tables, and the lock by which one process at a time serves them.

use metasrv_catalog::region::{Admission, Fence, NodeMarks, RegionEntry};
use metasrv_stream::regions::Request;
use metasrv_types::{NodeId, RegionId, quote_literal};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::pool::{Pool, Session};
use super::site::Site;
use crate::engine::{check_format, check_owner};
use crate::fault::{Fault, Result};
use crate::limits::POSTGRES_ROWS_LOCK_TIMEOUT;

/// Format 2 has changes of several steps, and what they stage.
const FORMAT: i64 = 2;

/// A region's row in the manifest.
pub(super) struct Stored {
    pub entry: Option<RegionEntry>,
    /// `None` for a region without state tables.
    pub ledger: Option<String>,
}

pub(super) struct Manifest {
    namespace: String,
    instance: String,
    /// The connection that holds the node's advisory lock.
    owner: Mutex<Option<Session>>,
}

impl Manifest {
    /// Also returns the stored admission state and the instance id.
    pub async fn open(pool: &Pool, namespace: &str, node: NodeId) -> Result<(Self, Admission, String)> {
        let session = pool.take_ownership().await?;
        let encoding = session.text("SHOW server_encoding").await?.unwrap_or_default();
        if encoding != "UTF8" {
            return Err(Fault::failed(format!("its encoding is {encoding}. Create the database with ENCODING 'UTF8'")));
        }
        if session.text(&format!("SELECT to_regclass('{namespace}.node')")).await?.is_none() {
            initialize(&session, namespace, node).await?;
        }
        let format = session.number(&format!("SELECT format FROM {namespace}.node")).await?;
        check_format(format, FORMAT)?;
        let row = session.table(&format!("SELECT instance, admission FROM {namespace}.node")).await?.pop();
        let [instance, admission] = row.unwrap_or_default();
        let admission: Admission = serde_json::from_str(&admission)?;
        check_owner(admission.node, node)?;
        if format < FORMAT {
            session.rows(&format!("UPDATE {namespace}.node SET format = {FORMAT}")).await?;
        }
        if session.text(&format!("SELECT to_regclass('{namespace}.progress')")).await?.is_none() {
            let sql = format!("CREATE TABLE {namespace}.progress (id integer PRIMARY KEY, marks text NOT NULL)");
            session.rows(&sql).await?;
        }
        let owner = Mutex::new(Some(session));
        Ok((Self { namespace: namespace.to_owned(), instance: instance.clone(), owner }, admission, instance))
    }

    /// Takes the lock again if its connection has broken.
    async fn owner(&self, pool: &Pool) -> Result<MappedMutexGuard<'_, Session>> {
        let mut owner = self.owner.lock().await;
        let session = match owner.take() {
            Some(session) if !session.client.is_closed() => session,
            _ => pool.take_ownership().await.map_err(Fault::unavailable)?,
        };
        Ok(MutexGuard::map(owner, |owner| owner.insert(session)))
    }

    /// The lineage is the server's, as it is now.
    pub async fn marks(&self, pool: &Pool) -> Result<NodeMarks> {
        let session = self.owner(pool).await?;
        let identity = session.identity().await.map_err(Fault::unavailable)?;
        let stored = session.text(&format!("SELECT marks FROM {}.progress", self.namespace)).await;
        let marks = stored.map_err(Fault::unavailable)?.map(|json| serde_json::from_str(&json)).transpose()?;
        Ok(NodeMarks { lineage: identity.to_string(), ..marks.unwrap_or_default() })
    }

    /// Goes by the connection that read them, so that it cannot reach a server that has taken that one's place.
    pub async fn save_marks(&self, marks: &NodeMarks) -> Result<()> {
        let sql = format!(
            "INSERT INTO {}.progress VALUES (1, {}) ON CONFLICT (id) DO UPDATE SET marks = excluded.marks",
            self.namespace,
            quote_literal(&serde_json::to_string(marks)?)
        );
        let owner = self.owner.lock().await;
        owner.as_ref().ok_or_else(|| Fault::unavailable("the connection was lost"))?.rows(&sql).await.map(drop)
    }

    /// Also shows a replacement that this process is alive.
    pub async fn probe(&self, pool: &Pool) -> Result<()> {
        let session = self.owner(pool).await?;
        session.require_writable().await?;
        pool.recheck().await?;
        let instance = session.text(&format!("SELECT instance FROM {}.node", self.namespace)).await;
        if instance.map_err(Fault::unavailable)?.as_ref() != Some(&self.instance) {
            return Err(Fault::unavailable(format!("schema {} is no longer this node's", self.namespace)));
        }
        Ok(())
    }

    pub async fn save(&self, pool: &Pool, admission: &Admission) -> Result<()> {
        let (namespace, floor) = (&self.namespace, admission.floor);
        // A save may land late, and must not lower the floor then. Only joining a cluster may lower it.
        let sql = format!(
            "BEGIN;
             UPDATE {namespace}.node SET admission = {}, floor = {floor}
              WHERE (admission::json ->> 'cluster_id' <> '', floor) <= ({joined}, {floor});
             DELETE FROM {namespace}.regions WHERE id IN (
                 SELECT id FROM {namespace}.regions WHERE tombstone <= {floor} FOR UPDATE SKIP LOCKED)",
            quote_literal(&serde_json::to_string(admission)?),
            floor = fence_sql(floor),
            joined = !admission.cluster_id.is_empty(),
        );
        let mut lease = pool.lease().await?;
        let saved = lease.rows(&sql).await.map(drop);
        lease.finish(saved).await
    }

    pub async fn regions(&self, session: &Session) -> Result<Vec<RegionId>> {
        let sql = format!(
            "BEGIN;
             SELECT id FROM {0}.regions WHERE tombstone IS NULL;
             SELECT substr(relname, 2) FROM pg_class
              WHERE relnamespace = '{0}'::regnamespace AND relkind IN ('r', 'p') AND relname ~ '^r[0-9]+$'",
            self.namespace
        );
        Ok(session.table(&sql).await?.into_iter().filter_map(|[id]| id.parse().ok().map(RegionId)).collect())
    }

    pub async fn sizes(&self, session: &Session) -> Result<Vec<(RegionId, u64)>> {
        let sql = format!(
            "BEGIN;
             SELECT substr(relname, 2), coalesce(pg_total_relation_size(oid), 0) FROM pg_class
              WHERE relnamespace = '{}'::regnamespace AND relkind = 'r' AND relname ~ '^r[0-9]+$'",
            self.namespace
        );
        let size = |[id, bytes]: [String; 2]| Some((RegionId(id.parse().ok()?), bytes.parse().ok()?));
        Ok(session.table(&sql).await?.into_iter().filter_map(size).collect())
    }

    pub async fn close(&self) {
        self.owner.lock().await.take();
    }
}

async fn initialize(session: &Session, namespace: &str, node: NodeId) -> Result<()> {
    // A role that may not create schemas can be handed one, and IF NOT EXISTS would still demand the right.
    if session.text(&format!("SELECT to_regnamespace('{namespace}')")).await?.is_none() {
        session.rows(&format!("CREATE SCHEMA {namespace}")).await?;
    }
    let admission = Admission::new("", node);
    let sql = format!(
        "CREATE TABLE {namespace}.node (
             format integer PRIMARY KEY, instance text NOT NULL, admission text NOT NULL, floor numeric[] NOT NULL);
         CREATE TABLE {namespace}.regions (id numeric PRIMARY KEY, entry text, tombstone numeric[], ledger text);
             {};
         CREATE INDEX ON {namespace}.regions (tombstone) WHERE tombstone IS NOT NULL;
         INSERT INTO {namespace}.node VALUES ({FORMAT}, '{}', {}, {})",
        super::state::create_tables(namespace),
        uuid::Uuid::new_v4(),
        quote_literal(&serde_json::to_string(&admission)?),
        fence_sql(admission.floor),
    );
    session.rows(&sql).await.map(drop)
}

/// Arrays order as fences do.
fn fence_sql(fence: Fence) -> String {
    format!("'{{{},{}}}'", fence.term, fence.sequence)
}

/// Begins a transaction that has the region to itself. Inserting locks the row even if there was none, which shuts
/// out a transaction that an earlier, broken connection may yet commit.
pub(super) async fn begin_change(site: &Site<'_>) -> Result<Stored> {
    let Site { namespace, region, .. } = site;
    let sql = format!(
        "BEGIN;
         INSERT INTO {namespace}.regions (id) VALUES ({region})
             ON CONFLICT (id) DO UPDATE SET id = {region} RETURNING entry, ledger"
    );
    stored(site, &sql).await
}

/// Begins a transaction during which no other can change the entry or the ledger.
pub(super) async fn begin_write(site: &Site<'_>) -> Result<Stored> {
    stored(site, &format!("{}; {} FOR UPDATE", begin_patiently(), select(site))).await
}

/// Begins the transaction of an actor's request.
pub(super) async fn begin_access(site: &Site<'_>, request: &Request) -> Result<Stored> {
    let (settings, lock) = match request {
        Request::Read { .. } => ("", ""),
        // An acknowledgement that is lost only keeps records for longer.
        Request::Acknowledge { vouches: false, .. } => ("SET LOCAL synchronous_commit = off", "FOR UPDATE"),
        // A table that is filling up outgrows its statistics, and would be scanned whole for each batch.
        _ => ("SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL jit = off", "FOR UPDATE"),
    };
    stored(site, &format!("{}; {settings}; {} {lock}", begin_patiently(), select(site))).await
}

pub(super) async fn begin_read(site: &Site<'_>) -> Result<Option<RegionEntry>> {
    entry(site, &format!("{}; {}", begin_patiently(), select(site))).await
}

/// Begins a transaction that sees the region as it is now. It first waits for any write that an earlier, broken
/// connection may yet commit.
pub(super) async fn begin_snapshot(site: &Site<'_>) -> Result<Stored> {
    begin_write(site).await?;
    let patience = POSTGRES_ROWS_LOCK_TIMEOUT.as_millis();
    let begin = format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = {patience}");
    stored(site, &format!("ROLLBACK; {begin}; {}", select(site))).await
}

pub(super) async fn read_ledger(site: &Site<'_>) -> Result<Option<String>> {
    site.session.text(&format!("SELECT ledger FROM {}.regions WHERE id = {}", site.namespace, site.region)).await
}

pub(super) async fn read(site: &Site<'_>) -> Result<Option<RegionEntry>> {
    entry(site, &select(site)).await
}

/// Follows [`begin_change`].
pub(super) async fn store(site: &Site<'_>, entry: &RegionEntry) -> Result<()> {
    let Site { namespace, region, .. } = site;
    let tombstone = if entry.state.is_some() { "NULL".to_owned() } else { fence_sql(entry.fence) };
    let json = serde_json::to_string(entry)?;
    let json = quote_literal(&json);
    site.run(&format!("UPDATE {namespace}.regions SET entry = {json}, tombstone = {tombstone} WHERE id = {region}"))
        .await
}

/// Readers and writers stall nobody by waiting for a lock, so they wait longer than DDL does.
fn begin_patiently() -> String {
    format!("BEGIN; SET LOCAL lock_timeout = {}", POSTGRES_ROWS_LOCK_TIMEOUT.as_millis())
}

fn select(site: &Site) -> String {
    format!("SELECT entry, ledger FROM {}.regions WHERE id = {}", site.namespace, site.region)
}

async fn entry(site: &Site<'_>, sql: &str) -> Result<Option<RegionEntry>> {
    Ok(stored(site, sql).await?.entry)
}

async fn stored(site: &Site<'_>, sql: &str) -> Result<Stored> {
    let mut cells = site.session.rows(sql).await?.into_iter().flatten();
    let entry = cells.next().flatten().map(|json| serde_json::from_str(&json)).transpose()?;
    Ok(Stored { entry, ledger: cells.next().flatten() })
}
