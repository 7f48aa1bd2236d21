//! The chunks in which a region travels, what an engine does with them, and the parts of that which all do alike.

use std::path::PathBuf;

use async_trait::async_trait;
use futures::future::BoxFuture;
use metasrv_catalog::region::{MovePhase, RegionColumn, RegionEntry, RegionState};
use metasrv_stream::regions::Access;
use metasrv_stream::regions::state::{Belongings, Chunk, Log, Mark, Storage, ledgers_agree};
use metasrv_types::{Notation, RegionId, StateTableId, Value};
use tokio::sync::mpsc;

use crate::engine::{Batch, TextRow};
use crate::fault::{Fault, Result};
use crate::locks::RegionGuard;

/// See `MovePiece` in `move.proto`.
pub(crate) enum CopyChunk {
    Begin { version: u64 },
    Rows(Vec<TextRow>),
    Ledger(String),
    Records(Log, Chunk),
    Marks(StateTableId, Vec<Mark>),
    End,
    Put(Vec<TextRow>),
    Delete(Vec<TextRow>),
    Access(Access),
    FinalLedger(String),
}

pub(crate) type CopyChunks = mpsc::Sender<CopyChunk>;

/// Holds back a region's writers until its guard is dropped. Every write after that is spooled.
pub(crate) type Pause<'a> = BoxFuture<'a, Result<RegionGuard>>;

#[async_trait]
pub(crate) trait Transfer: Send + Sync {
    fn spool_folder(&self) -> PathBuf;

    /// The region's entry as last committed. It waits for no other request.
    async fn peek(&self, region: RegionId) -> Result<Option<RegionEntry>>;

    async fn ledger(&self, region: RegionId) -> Result<Option<String>>;

    /// Pins a snapshot during `pause`, and then sends it, from `Begin` to `End`. It may be dropped halfway.
    async fn export(&self, region: RegionId, pause: Pause<'_>, chunks: CopyChunks) -> Result<()>;

    /// Applies chunks in one durable transaction, if the region is [`receiving`].
    async fn import(&self, region: RegionId, move_id: &str, chunks: Vec<CopyChunk>) -> Result<()>;
}

/// Sends all that `storage` holds.
pub(crate) async fn export<S: Storage<Error = Fault>>(
    mut storage: S,
    version: u64,
    ledger: Option<String>,
    chunks: &CopyChunks,
) -> Result<()> {
    send(chunks, CopyChunk::Begin { version }).await?;
    export_rows(&mut storage, chunks).await?;
    if let Some(ledger) = ledger {
        export_state_tables(&mut storage, ledger, chunks).await?;
    }
    send(chunks, CopyChunk::End).await
}

/// The same for a region that holds only these rows.
pub(crate) async fn export_read(version: u64, rows: Vec<TextRow>, chunks: &CopyChunks) -> Result<()> {
    send(chunks, CopyChunk::Begin { version }).await?;
    if !rows.is_empty() {
        send(chunks, CopyChunk::Rows(rows)).await?;
    }
    send(chunks, CopyChunk::End).await
}

async fn export_rows<S: Storage<Error = Fault>>(storage: &mut S, chunks: &CopyChunks) -> Result<()> {
    let mut from = None;
    loop {
        let (rows, next) = storage.scan(from).await?;
        if !rows.is_empty() {
            send(chunks, CopyChunk::Rows(rows)).await?;
        }
        if next.is_none() {
            return Ok(());
        }
        from = next;
    }
}

async fn export_state_tables<S: Storage<Error = Fault>>(
    storage: &mut S,
    ledger: String,
    chunks: &CopyChunks,
) -> Result<()> {
    let Belongings { logs, marked } = Belongings::of(&ledger)?;
    send(chunks, CopyChunk::Ledger(ledger)).await?;
    for log in logs {
        let mut page = storage.chunks(log, 0).await?;
        while let Some(last) = page.last().map(|records| records.last) {
            for records in page {
                send(chunks, CopyChunk::Records(log, records)).await?;
            }
            page = storage.chunks(log, last).await?;
        }
    }
    for input in marked {
        let mut marks = storage.marks(input, &[]).await?;
        while let Some(last) = marks.last().map(|mark| mark.key.clone()) {
            send(chunks, CopyChunk::Marks(input, marks)).await?;
            marks = storage.marks(input, &last).await?;
        }
    }
    Ok(())
}

async fn send(chunks: &CopyChunks, chunk: CopyChunk) -> Result<()> {
    chunks.send(chunk).await.map_err(|_| Fault::busy("its copy was given up"))
}

/// The state under which chunks are applied to a region that is incoming in this move: that of an ordinary one.
pub(crate) fn receiving(entry: Option<&RegionEntry>, move_id: &str, chunks: &[CopyChunk]) -> Result<RegionState> {
    let state = entry.and_then(|entry| entry.state.as_ref());
    let Some(state) = state.filter(|state| state.phase_in(move_id) == Some(MovePhase::Incoming)) else {
        return Err(Fault::busy("it is no longer being copied here"));
    };
    let version = state.schema.version;
    if chunks.iter().any(|chunk| matches!(chunk, CopyChunk::Begin { version: sent } if *sent != version)) {
        return Err(Fault::drifted(format!("its source is not at schema version {version}")));
    }
    Ok(RegionState::new(state.schema.clone()))
}

/// Stores a chunk of a snapshot that needs no more than [`Storage`].
pub(crate) async fn store<S: Storage<Error = Fault>>(
    mut storage: S,
    state: &RegionState,
    chunk: CopyChunk,
) -> Result<()> {
    match chunk {
        CopyChunk::Rows(rows) => storage.upsert(&values(state, rows)?).await,
        CopyChunk::Delete(keys) => storage.delete(&key_values(state, keys)?).await,
        CopyChunk::Ledger(ledger) => storage.save(Some(ledger)).await,
        CopyChunk::Records(log, records) => storage.append(log, records).await,
        CopyChunk::Marks(input, marks) => storage.mark(input, marks).await,
        CopyChunk::Begin { .. }
        | CopyChunk::End
        | CopyChunk::Put(_)
        | CopyChunk::Access(_)
        | CopyChunk::FinalLedger(_) => Ok(()),
    }
}

pub(crate) fn values(state: &RegionState, texts: Vec<TextRow>) -> Result<Vec<Vec<Value>>> {
    let Batch { rows, misfit } = Batch::read(state, texts)?;
    misfit.map_or(Ok(rows), Err)
}

fn key_values(state: &RegionState, keys: Vec<TextRow>) -> Result<Vec<Vec<Value>>> {
    let schema = &state.schema;
    let columns = || schema.primary_key.iter().flat_map(|key| &key.columns).filter_map(|id| schema.column(*id));
    let value = |(column, text): (&RegionColumn, Option<String>)| {
        text.map_or(Ok(Value::Null), |text| Value::read(&column.data_type, &text, &Notation::STORED))
    };
    keys.into_iter().map(|key| columns().zip(key).map(value).collect()).collect::<Result<_, _>>().map_err(Fault::failed)
}

/// A sink would miss records, or get some twice, from a copy whose offsets differ.
pub(crate) fn check_final(ledger: Option<&str>, of_source: &str) -> Result<()> {
    if ledgers_agree(ledger, Some(of_source))? {
        return Ok(());
    }
    Err(Fault::failed("its stream state differs from its source's. Move it again while the table is quiet"))
}
