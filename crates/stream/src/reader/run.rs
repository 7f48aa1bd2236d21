//! One attempt of a reader: open the regions, take the slot, copy, follow, and all the while watch the source.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use futures::future::try_join_all;
use metasrv_catalog::Column;
use metasrv_catalog::job::{Epoch, EventRow, InputState, Lsn, Position};
use metasrv_types::{PureContext, Value};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::chunks::ChunkSource;
use super::copy::{ChunkDriver, ChunkForm, RelationChunkDriver, RowChunkDriver, Rows};
use super::driver::{StopReason, drive};
use super::edge::EdgeType;
use super::log::LogDriver;
use super::progress::{Progress, Tracker};
use super::recopy::Recopy;
use super::writer::{Input, Writer};
use super::{ChangeStream, Projection, Reader};
use crate::limits::{LAG_SAMPLE_INTERVAL, LAG_SAMPLES_PER_TABLE_CHECK, MEASUREMENT_LIFE, SOURCE_QUERY_TIMEOUT};
use crate::source::{self, Feed, Shape, Slot, TableFacts, malformed};
use crate::{Error, Result, postgres};

struct Run<'a> {
    reader: &'a Reader,
    feed: Feed<'a>,
    slot: &'a str,
    client: postgres::Session,
    facts: TableFacts,
    /// The first and the last of where the regions stand in the log.
    span: (Lsn, Lsn),
    is_streaming: AtomicBool,
    stop: &'a CancellationToken,
}

pub(super) async fn attempt(reader: &Reader, epoch: Epoch, stop: &CancellationToken) -> Result<()> {
    let Reader { job, regions, secrets, status } = reader;
    let feed = Feed::of(job)?;
    let slot = feed.slot()?;
    let state = job.materialize().and_then(|table| table.input).ok_or_else(|| malformed("its table has no input"))?;
    let connect = source::connect(&feed.source.connection, secrets.as_deref());
    let open = try_join_all(feed.table.routes.iter().map(|route| regions.open_input(*route, state, epoch)));
    // The regions answer first: a reader that they refuse must end, and must leave the slot to its successor.
    let (opened, client) = tokio::join!(open, connect);
    // The source keeps its log while a region is out of reach, and the operator must see it grow.
    if let (Err(_), Ok(client)) = (&opened, &client)
        && let Ok(Ok(slot)) = timeout(MEASUREMENT_LIFE, Slot::require(client, slot)).await
    {
        status.sampled(slot);
    }
    let (opened, client) = (opened?, client?);

    let taken = in_time(Slot::take(&client, slot)).await?;
    status.sampled(taken);
    let span = span_of(feed, &opened, taken.confirmed)?;
    taken.check_covers(slot, span.0, span.1)?;
    let (shape, facts) = in_time(Shape::load(&client, feed)).await?;
    let progress = Progress::resume(job.actor().unwrap_or_default(), feed, &opened, shape.clone())?;
    status.start_from(progress.snapshot(), span.0);

    let input =
        Input { regions: regions.clone(), state, epoch, version: feed.table.region_version, status: status.clone() };
    let writer = Writer::new(feed, &input, &opened, progress.to_json())?;
    let run = Run { reader, feed, slot, client, facts, span, is_streaming: AtomicBool::new(false), stop };
    tokio::select! {
        ended = run.flow(writer, progress) => ended,
        error = run.watch(&shape) => Err(error),
    }
}

/// The lowest and the highest position of the regions. A region that was never written has no position, and is left
/// out. If none has one, they all stand at the start of the slot.
fn span_of(feed: Feed<'_>, opened: &[InputState], slot_start: Lsn) -> Result<(Lsn, Lsn)> {
    let boundary = feed.source.split.as_ref().map(|split| split.boundary).unwrap_or_default();
    if let Some(InputState { region, position, .. }) = opened.iter().find(|input| input.position < boundary) {
        return Err(malformed(&format!("region {region} is at {position}, and has lost the changes up to {boundary}")));
    }
    let written = || opened.iter().map(|input| input.position.lsn).filter(|lsn| *lsn != Lsn::default());
    Ok((written().min().unwrap_or(slot_start), written().max().unwrap_or(slot_start)))
}

impl Run<'_> {
    async fn flow(&self, mut writer: Writer, mut progress: Progress) -> Result<()> {
        let is_past_copy = progress.snapshot().ready || self.span.0 != self.span.1;
        if !is_past_copy {
            let tracker = Tracker::new(progress, self.reader.status.clone());
            let (chunks, start) = (self.chunks(), Position { lsn: self.span.0, change: 0 });
            let copied = if self.feed.source.relation {
                let edges = Arc::new(EdgeType::new(self.feed, &self.facts)?);
                self.copy(RelationChunkDriver::new(chunks, edges, tracker, start, self.stop), &mut writer).await?
            } else {
                self.copy(RowChunkDriver::new(chunks, Rows, tracker, start, self.stop), &mut writer).await?
            };
            let Some(copied) = copied else { return Ok(()) };
            progress = copied;
        }
        self.follow(&mut writer, progress).await
    }

    /// `None` if it was stopped.
    async fn copy(&self, mut driver: ChunkDriver<'_, impl ChunkForm>, writer: &mut Writer) -> Result<Option<Progress>> {
        let reason = drive(&mut driver, writer).await?;
        tracing::info!(job = %self.reader.job.name, sunk = driver.sunk_count(), ?reason, "the first copy ended");
        Ok((reason == StopReason::Finished).then(|| driver.into_progress()))
    }

    async fn follow(&self, writer: &mut Writer, progress: Progress) -> Result<()> {
        let Self { reader, feed, slot, ref client, span: (start, highest), .. } = *self;
        // If the slot is already past `start`, PostgreSQL silently starts from the slot's position. Someone may have
        // advanced the slot during a long copy, so check it again.
        in_time(Slot::require(client, slot)).await?.check_covers(slot, start, highest)?;
        let secrets = reader.secrets.as_deref();
        let stream =
            ChangeStream::start(&feed.source.connection, secrets, client.version(), slot, start, self.projection())
                .await?;
        self.is_streaming.store(true, Ordering::Relaxed);

        let tracker = Tracker::new(progress, reader.status.clone());
        let recopy = Recopy::new(client, slot, self.chunks(), tracker, feed.source.snapshot_requests);
        let mut driver = LogDriver::new(feed, client, stream, recopy, start, reader.status.clone(), self.stop);
        drive(&mut driver, writer).await?;
        tracing::info!(job = %reader.job.name, sunk = driver.changes_sunk(), "the reader stopped at a commit");
        Ok(())
    }

    /// Samples the lag, and finds what the log does not tell. It goes on while a region holds the flow.
    async fn watch(&self, shape: &Shape) -> Error {
        let mut samples = 0;
        loop {
            sleep(LAG_SAMPLE_INTERVAL).await;
            samples += 1;
            if let Err(error) =
                in_time(self.sample((samples % LAG_SAMPLES_PER_TABLE_CHECK == 0).then_some(shape))).await
            {
                return error;
            }
        }
    }

    async fn sample(&self, shape: Option<&Shape>) -> Result<()> {
        let was_streaming = self.is_streaming.load(Ordering::Relaxed);
        let slot = Slot::require(&self.client, self.slot).await?;
        self.reader.status.sampled(slot);
        if was_streaming && !slot.is_active {
            return Err(Error::passing("the source has closed the replication connection"));
        }
        match shape {
            Some(shape) => shape.verify(&self.client, self.feed).await,
            None => Ok(()),
        }
    }

    fn chunks(&self) -> ChunkSource<'_> {
        ChunkSource::new(&self.client, self.feed, &self.facts)
    }

    fn projection(&self) -> Projection {
        let columns = &self.feed.table.columns;
        let names = columns.iter().map(|column| column.name.clone()).collect();
        let blank_row = EventRow::new(names, columns.iter().map(stand_in).collect());
        Projection { relation_oid: self.facts.oid, key_columns: self.feed.key().to_vec(), blank_row }
    }
}

/// What a column holds, until its backfill, in rows that were logged before the source had it.
fn stand_in(column: &Column) -> Value {
    let Some(mut default) = column.default.clone().filter(|_| column.not_null) else { return Value::Null };
    default.fold_now(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64);
    default.evaluate_as(&column.data_type, &mut PureContext).unwrap_or(Value::Null)
}

async fn in_time<T>(query: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(SOURCE_QUERY_TIMEOUT, query).await.map_err(|_| Error::passing("the source does not answer"))?
}
