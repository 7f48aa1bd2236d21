//! Reads a leaving region from one transaction's snapshot, and writes an incoming one.

use std::iter::Peekable;
use std::path::PathBuf;

use async_trait::async_trait;
use metasrv_catalog::region::{RegionEntry, RegionState};
use metasrv_stream::regions::Request;
use metasrv_types::RegionId;

use super::manifest::{self, Stored};
use super::objects::{Object, Table, objects};
use super::site::Site;
use super::state::{self, Held};
use super::{Postgres, rows};
use crate::engine::TextRow;
use crate::fault::Result;
use crate::moves::{self, CopyChunk, CopyChunks, Pause, Transfer};
use crate::state::no_region;

#[async_trait]
impl Transfer for Postgres {
    fn spool_folder(&self) -> PathBuf {
        std::env::temp_dir()
    }

    async fn peek(&self, region: RegionId) -> Result<Option<RegionEntry>> {
        let mut lease = self.pool.lease().await?;
        let entry = manifest::begin_read(&self.site(&lease, region)).await;
        lease.finish(entry).await
    }

    async fn ledger(&self, region: RegionId) -> Result<Option<String>> {
        let mut lease = self.pool.lease().await?;
        let stored = manifest::begin_write(&self.site(&lease, region)).await;
        Ok(lease.finish(stored).await?.ledger)
    }

    async fn export(&self, region: RegionId, pause: Pause<'_>, chunks: CopyChunks) -> Result<()> {
        let _turn = self.snapshot_turn().await?;
        let mut lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let paused = pause.await?;
        let Stored { entry, ledger } = manifest::begin_snapshot(&site).await?;
        drop(paused);
        let state = entry.and_then(|entry| entry.state).ok_or_else(no_region)?;
        moves::export(Held::new(&site, &state), state.schema.version, ledger, &chunks).await?;
        lease.finish(Ok(())).await
    }

    async fn import(&self, region: RegionId, move_id: &str, chunks: Vec<CopyChunk>) -> Result<()> {
        let _turn = self.locks.lock(region).await?;
        let lease = self.pool.lease().await?;
        let site = self.site(&lease, region);
        let work = async {
            // The transaction begins as an actor's would, since it may run an actor's batches.
            let Stored { entry, mut ledger } = manifest::begin_access(&site, &Request::OpenInput).await?;
            let state = moves::receiving(entry.as_ref(), move_id, &chunks)?;
            // Where two keys may turn out equal here, they are merged, and the audit says so.
            let may_copy = !state.schema.columns.is_empty() && !moves::has_loose_key(&state.schema);
            let mut chunks = chunks.into_iter().peekable();
            loop {
                if may_copy && matches!(chunks.peek(), Some(CopyChunk::Rows(_))) {
                    let pages = std::iter::from_fn(|| next_rows(&mut chunks).map(|rows| moves::values(&state, rows)));
                    rows::copy(Table::rows(&site, &state.schema), pages).await?;
                }
                let Some(chunk) = chunks.next() else { return Ok(()) };
                let may_change_ledger = ledger.is_some() || matches!(chunk, CopyChunk::Ledger(_));
                apply(&site, &state, ledger.as_deref(), chunk).await?;
                if may_change_ledger {
                    ledger = manifest::read_ledger(&site).await?;
                }
            }
        };
        let result = work.await;
        self.finish(lease, region, result).await
    }
}

fn next_rows(chunks: &mut Peekable<impl Iterator<Item = CopyChunk>>) -> Option<Vec<TextRow>> {
    match chunks.next_if(|chunk| matches!(chunk, CopyChunk::Rows(_)))? {
        CopyChunk::Rows(rows) => Some(rows),
        _ => None,
    }
}

async fn apply(site: &Site<'_>, state: &RegionState, ledger: Option<&str>, chunk: CopyChunk) -> Result<()> {
    let table = Table::rows(site, &state.schema);
    match chunk {
        CopyChunk::Begin { .. } => {
            state::remove(site).await?;
            let lift = exempting(state, |check| table.drop(check.kind(), &table.name(check)));
            site.run(&format!("TRUNCATE {}; {lift}", site.table())).await
        }
        CopyChunk::End => site.run(&exempting(state, |check| table.add_unverified(check))).await,
        CopyChunk::Put(texts) => {
            let rows = moves::values(state, texts)?;
            state::load(site, state, ledger)?.before_put(&rows).await?;
            rows::put(site, state, &rows).await
        }
        CopyChunk::Access(access) => state::load(site, state, ledger)?.access(&access).await.map(drop),
        CopyChunk::FinalLedger(of_source) => moves::check_final(ledger, &of_source),
        other => moves::store(Held::new(site, state), state, other).await,
    }
}

/// A statement for each check that the source's rows may fail. Such a check is lifted while the snapshot arrives.
fn exempting(state: &RegionState, statement: impl Fn(Object) -> String) -> String {
    objects(&state.schema).filter(|object| object.exempts_rows()).map(statement).collect::<Vec<_>>().join(";")
}
