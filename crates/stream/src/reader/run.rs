//! An attempt that is under way: it copies, follows the log, and all the while watches the source.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use metasrv_catalog::Column;
use metasrv_catalog::job::{EventRow, Lsn, Position, SnapshotAssignment};
use metasrv_types::{PureContext, Value};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::chunks::ChunkSource;
use super::copy::{ChunkDriver, ChunkForm, RelationChunkDriver, RowChunkDriver, Rows};
use super::driver::{StopReason, drive};
use super::edge::EdgeType;
use super::log::{LogDriver, Source};
use super::progress::Tracker;
use super::recopy::Recopy;
use super::writer::Writer;
use super::{ChangeStream, Projection, Reader};
use crate::limits::{LAG_SAMPLE_INTERVAL, LAG_SAMPLES_PER_TABLE_CHECK, SOURCE_QUERY_TIMEOUT};
use crate::source::{Slot, check_server, keep_harmless};
use crate::{Error, Result};

pub(super) struct Run<'a> {
    pub reader: &'a Reader,
    pub source: Source<'a>,
    /// The first and the last of where the regions stand in the log.
    pub span: (Lsn, Lsn),
    pub is_streaming: AtomicBool,
    pub stop: &'a CancellationToken,
}

impl Run<'_> {
    pub async fn flow(&self, mut writer: Writer) -> Result<()> {
        let (Source { feed, facts, .. }, mut snapshot) = (self.source, writer.progress.snapshot().clone());
        if writer.progress.is_in_first_copy(feed) && self.span.0 == self.span.1 {
            let tracker = Tracker::new(snapshot, self.reader.status.clone());
            let (chunks, start) = (self.chunks(), Position { lsn: self.span.0, change: 0 });
            let copied = if feed.source.relation {
                let edges = Arc::new(EdgeType::new(feed, facts)?);
                self.copy(RelationChunkDriver::new(chunks, edges, tracker, start, self.stop), &mut writer).await?
            } else {
                self.copy(RowChunkDriver::new(chunks, Rows, tracker, start, self.stop), &mut writer).await?
            };
            let Some(copied) = copied else { return Ok(()) };
            snapshot = copied;
        }
        self.follow(&mut writer, snapshot).await
    }

    /// `None` if it was stopped.
    async fn copy(
        &self,
        mut driver: ChunkDriver<'_, impl ChunkForm>,
        writer: &mut Writer,
    ) -> Result<Option<SnapshotAssignment>> {
        let reason = drive(&mut driver, writer).await?;
        tracing::info!(job = %self.reader.job.name, sunk = driver.sunk_count(), ?reason, "the first copy ended");
        Ok((reason == StopReason::Finished).then(|| driver.into_snapshot()))
    }

    async fn follow(&self, writer: &mut Writer, snapshot: SnapshotAssignment) -> Result<()> {
        let Self { reader, source: Source { feed, client, .. }, span: (start, _), .. } = *self;
        // If the slot is already past `start`, PostgreSQL silently starts from the slot's position. Someone may have
        // advanced the slot during a long copy, so check it again.
        in_time(Slot::require(client, feed)).await?.check_covers(feed, start)?;
        let stream = self.stream(start).await?;
        self.is_streaming.store(true, Ordering::Relaxed);

        let tracker = Tracker::new(snapshot, reader.status.clone());
        let recopy = Recopy::new(client, self.chunks(), tracker, writer.progress.requests(feed));
        let mut driver = LogDriver::new(self.source, stream, recopy, start, reader.status.clone(), self.stop);
        drive(&mut driver, writer).await?;
        tracing::info!(job = %reader.job.name, sunk = driver.changes_sunk(), "the reader stopped at a commit");
        Ok(())
    }

    pub async fn stream(&self, start: Lsn) -> Result<ChangeStream> {
        let Source { feed, client, facts, .. } = self.source;
        let names = feed.table.columns.iter().map(|column| column.name.clone()).collect();
        let blank_row = EventRow::new(names, feed.table.columns.iter().map(stand_in).collect());
        let projection = Projection { relation_oid: facts.oid, key_columns: feed.key().to_vec(), blank_row };
        let secrets = self.reader.secrets.as_deref();
        ChangeStream::start(&feed.source.connection, secrets, client.version(), feed.slot()?, start, projection).await
    }

    /// Samples the lag, and finds what the log does not tell. It goes on while a region holds the flow.
    pub async fn watch(&self) -> Error {
        let mut samples = 0;
        loop {
            sleep(LAG_SAMPLE_INTERVAL).await;
            samples += 1;
            if let Err(error) = in_time(self.sample(samples % LAG_SAMPLES_PER_TABLE_CHECK == 0)).await {
                return error;
            }
        }
    }

    async fn sample(&self, checks_table: bool) -> Result<()> {
        let (Source { feed, client, shape, .. }, was_streaming) =
            (self.source, self.is_streaming.load(Ordering::Relaxed));
        let (slot, _) = tokio::try_join!(Slot::require(client, feed), check_server(client))?;
        self.reader.status.sampled(slot);
        if was_streaming && !slot.is_active {
            // The stream has the source's own reason, if it gave one.
            sleep(LAG_SAMPLE_INTERVAL).await;
            return Err(Error::passing("the source has closed the replication connection"));
        }
        if checks_table {
            keep_harmless(client, feed.slot()?).await?;
            shape.verify(client, feed).await?;
        }
        Ok(())
    }

    fn chunks(&self) -> ChunkSource<'_> {
        let Source { feed, client, shape, facts } = self.source;
        ChunkSource::new(client, feed, shape, facts)
    }
}

/// What a column holds, until its backfill, in rows that were logged before the source had it.
fn stand_in(column: &Column) -> Value {
    let Some(mut default) = column.default.clone().filter(|_| column.not_null) else { return Value::Null };
    default.fold_now(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64);
    default.evaluate_as(&column.data_type, &mut PureContext).unwrap_or(Value::Null)
}

pub(super) async fn in_time<T>(query: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(SOURCE_QUERY_TIMEOUT, query).await.map_err(|_| Error::passing("the source does not answer"))?
}
