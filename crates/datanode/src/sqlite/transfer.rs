//! Reads a leaving region through a connection of its own, which no writer waits for, and writes an incoming one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::region::{RegionEntry, RegionState};
use metasrv_stream::regions::state::Storage;
use metasrv_types::RegionId;
use rusqlite::Connection;
use tokio::runtime::Handle;

use super::file::{Durability, RegionFile};
use super::region::Region;
use super::state::{self, Held, now};
use super::{Sqlite, change};
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::limits::{SQLITE_CACHE_KIB, SQLITE_STAGING_CACHE_KIB};
use crate::moves::{self, CopyChunk, CopyChunks, Pause, Transfer};
use crate::state::no_region;

/// A region as it was at one moment.
enum Snapshot {
    /// All of its rows, where they are few and it has no state tables.
    Read { version: u64, rows: Vec<TextRow> },
    /// The file is in a read transaction.
    Pinned { state: RegionState, file: Box<RegionFile>, ledger: Option<String> },
}

#[async_trait]
impl Transfer for Sqlite {
    fn spool_folder(&self) -> PathBuf {
        self.storage.folder.root()
    }

    async fn peek(&self, region: RegionId) -> Result<Option<RegionEntry>> {
        Ok(self.storage.manifest.get(region).map(|record| Arc::unwrap_or_clone(record.entry)))
    }

    async fn ledger(&self, region: RegionId) -> Result<Option<String>> {
        self.with_region(region, |region| {
            let state = state_of(region)?;
            region.written_file()?.map_or(Ok(None), |file| Held::new(&file.connection, &state).stored_ledger())
        })
        .await
    }

    async fn export(&self, region: RegionId, pause: Pause<'_>, chunks: CopyChunks) -> Result<()> {
        let paused = pause.await?;
        let snapshot = self.with_region(region, Snapshot::pin).await?;
        drop(paused);
        tokio::task::spawn_blocking(move || snapshot.send(&chunks)).await?
    }

    async fn import(&self, id: RegionId, move_id: &str, chunks: Vec<CopyChunk>) -> Result<()> {
        let move_id = move_id.to_owned();
        self.storage.reserve.hold()?;
        self.with_region(id, move |region| {
            let state = moves::receiving(region.entry(), &move_id, &chunks)?;
            if chunks.iter().any(|chunk| !matches!(chunk, CopyChunk::Begin { .. } | CopyChunk::End)) {
                region.ensure_file()?;
            }
            let Some(file) = region.written_file()? else { return Ok(()) };
            // Rows arrive in no index's order, so a small cache would write each of its pages many times.
            file.connection.pragma_update(None, "cache_size", -SQLITE_STAGING_CACHE_KIB)?;
            let written = file.write(Durability::Synced, |connection| {
                chunks.into_iter().try_for_each(|chunk| apply(connection, id, &state, chunk))
            });
            file.connection.pragma_update(None, "cache_size", -SQLITE_CACHE_KIB)?;
            written
        })
        .await
    }
}

impl Snapshot {
    fn pin(region: &mut Region) -> Result<Self> {
        let state = state_of(region)?;
        let version = state.schema.version;
        let Some(written) = region.written_file()? else { return Ok(Self::Read { version, rows: Vec::new() }) };
        // A new connection reads the whole schema of the file, which may have thousands of logical tables.
        let mut held = Held::new(&written.connection, &state);
        if state.schema.logical
            && held.stored_ledger()?.is_none()
            && let (rows, None) = now(held.scan(None))?
        {
            return Ok(Self::Read { version, rows });
        }
        let path = written.connection.path().ok_or_else(|| Fault::failed("the path of its file is not UTF-8"))?;
        let file = RegionFile::open(Path::new(path))?;
        // The snapshot is taken by the first read.
        file.connection.execute_batch("BEGIN")?;
        file.is_blank()?;
        let ledger = Held::new(&file.connection, &state).stored_ledger()?;
        Ok(Self::Pinned { state, file: file.into(), ledger })
    }

    fn send(self, chunks: &CopyChunks) -> Result<()> {
        let (state, RegionFile { connection, .. }, ledger) = match self {
            Self::Pinned { state, file, ledger } => (state, *file, ledger),
            Self::Read { version, rows } => {
                return Handle::current().block_on(moves::export_read(version, rows, chunks));
            }
        };
        let held = Held::new(&connection, &state);
        let sent = Handle::current().block_on(moves::export(held, state.schema.version, ledger, chunks));
        // The log has grown all this while. Otherwise the next writer would stop to empty it.
        connection.execute_batch("COMMIT")?;
        connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?;
        sent
    }
}

fn state_of(region: &Region) -> Result<RegionState> {
    region.entry().and_then(|entry| entry.state.clone()).ok_or_else(no_region)
}

fn apply(connection: &Connection, region: RegionId, state: &RegionState, chunk: CopyChunk) -> Result<()> {
    let held = || Held::new(connection, state);
    match chunk {
        CopyChunk::Begin { .. } => now(held().truncate()).and_then(|()| now(held().save(None))),
        CopyChunk::Put(texts) => {
            let rows = moves::values(state, texts)?;
            state::before_put(connection, region, state, &rows)?;
            change::put(connection, state, &rows)
        }
        CopyChunk::Access(access) => now(state::load(connection, region, state)?.access(&access)).map(drop),
        CopyChunk::FinalLedger(of_source) => moves::check_final(held().stored_ledger()?.as_deref(), &of_source),
        other => {
            if matches!(other, CopyChunk::Ledger(_)) {
                state::create(connection, &state.schema)?;
            }
            now(moves::store(held().for_snapshot(), state, other))
        }
    }
}
