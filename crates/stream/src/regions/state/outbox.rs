//! Writes, reads and trims a region's outbox, and the copy with which each cursor starts.

use metasrv_catalog::job::Lsn;
use metasrv_catalog::region::RegionSchema;
use metasrv_types::{ColumnId, DataType, StateTableId, Value};

use super::ledger::{Cursor, Extent, Outbox};
use super::step::{Shape, Step, Touched};
use super::{Chunk, Log, StateTables, Storage};
use crate::regions::limits::CHUNK_BYTES;
use crate::regions::{OutboxChange, OutboxPage, OutboxRecord, RegionsError, RegionsErrorKind, TextRow, TruncateId};

/// What the engine does to the rows by itself, it reports through these, in the same transaction.
impl<S: Storage> StateTables<'_, S> {
    /// Comes before the rows are written, while those that they replace can still be read.
    pub async fn before_put(mut self, rows: &[Vec<Value>]) -> Result<(), S::Error> {
        if !self.has_outbox() {
            return Ok(());
        }
        self.check_room()?;
        let shape = Shape::new(&self.state.schema);
        let mut steps = Vec::with_capacity(rows.len());
        for row in rows {
            steps.push(Step { removed: None, written: Some(shape.keyed(row.clone())), lsn: Lsn(0), snapshot: false });
        }
        self.publish_steps(&shape, &steps).await?;
        self.save().await
    }

    /// Follows the `Apply` of change `id`, which took the region from schema `from` to the one that it now has.
    /// A full outbox does not stop it.
    pub async fn after_apply(
        mut self,
        id: &str,
        from: &RegionSchema,
        truncated: bool,
        inserted: Vec<TextRow>,
    ) -> Result<(), S::Error> {
        let schema = &self.state.schema;
        if key_types(from) != key_types(schema) {
            // Marks are found by key, and the key has changed. No later write could clear an old mark, so a sweep would
            // delete live rows.
            for input in Vec::from_iter(self.ledger.inputs.keys().copied()) {
                self.clear_marks(input).await?;
            }
        }
        self.ledger.inputs.values_mut().for_each(|input| input.is_emptied |= truncated);
        let truncate = truncated.then(|| OutboxChange::Truncate(TruncateId::Statement(id.to_owned())));
        let barrier = (from.version != schema.version).then(|| OutboxChange::Barrier(schema.clone()));
        let record = |change| OutboxRecord { change, lsn: Lsn(0), snapshot: false };
        self.publish(&Vec::from_iter(truncate.into_iter().chain(barrier).map(record))).await?;
        if self.has_outbox() && from.version != schema.version {
            let outbox = &mut self.ledger.outbox;
            outbox.schemas.push((outbox.written.records, schema.clone()));
        }
        // The rows are in the new schema, so they follow its barrier.
        self.publish(&Vec::from_iter(inserted.into_iter().map(OutboxChange::Insert).map(record))).await?;
        self.save().await
    }
}

impl<S: Storage> StateTables<'_, S> {
    /// Comes before the steps are applied.
    pub(super) async fn publish_steps(&mut self, shape: &Shape<'_>, steps: &[Step]) -> Result<(), S::Error> {
        if !self.has_outbox() {
            return Ok(());
        }
        let touched = Touched::new(shape, steps);
        let rows = if touched.keys.is_empty() { Vec::new() } else { self.storage.fetch(&touched.keys).await? };
        self.publish(&touched.records(steps, rows)).await
    }

    pub(super) async fn publish(&mut self, records: &[OutboxRecord]) -> Result<(), S::Error> {
        if self.has_outbox() {
            append(&mut self.storage, Log::Outbox, &mut self.ledger.outbox.written, records).await?;
        }
        Ok(())
    }

    pub(super) async fn attach_cursor(&mut self, id: StateTableId, max_bytes: u64) -> Result<(), S::Error> {
        if self.ledger.cursors.contains_key(&id) {
            return Ok(());
        }
        if !self.has_outbox() {
            self.ledger.outbox = Outbox { schemas: vec![(0, self.state.schema.clone())], ..Outbox::default() };
        }
        self.ledger.outbox.max_bytes = max_bytes;
        let truncated = self.ledger.inputs.iter().filter_map(|(id, input)| Some((*id, input.truncated?))).collect();
        let mut cursor = Cursor { start: self.ledger.outbox.written.records, truncated, ..Cursor::default() };
        let mut from = None;
        loop {
            let (rows, next) = self.storage.scan(from).await?;
            let record = |row| OutboxRecord { change: OutboxChange::Insert(row), lsn: Lsn(0), snapshot: true };
            let records: Vec<_> = rows.into_iter().map(record).collect();
            append(&mut self.storage, Log::Copy(id), &mut cursor.copy, &records).await?;
            if next.is_none() {
                break;
            }
            from = next;
        }
        self.ledger.cursors.insert(id, cursor);
        Ok(())
    }

    pub(super) async fn detach_cursor(&mut self, id: StateTableId) -> Result<(), S::Error> {
        let Some(cursor) = self.ledger.cursors.remove(&id) else { return Ok(()) };
        self.storage.trim(Log::Copy(id), cursor.copy.records).await?;
        self.trim().await?;
        if !self.has_outbox() {
            self.ledger.outbox = Outbox::default();
        }
        Ok(())
    }

    pub(super) async fn read(&mut self, id: StateTableId, after: u64) -> Result<OutboxPage, S::Error> {
        let written = self.ledger.outbox.written;
        let cursor = self.ledger.cursor(id)?;
        cursor.check_offset(after, written)?;
        let (copy, in_outbox) = (cursor.copy, cursor.in_outbox(after));
        let schema = self.ledger.outbox.schema_after(in_outbox).ok_or_else(damaged)?.clone();
        let (records, unread_bytes) = if after < copy.records {
            let (records, unread_bytes) = self.page(Log::Copy(id), copy, after).await?;
            let beyond_copy = if in_outbox < written.records { self.outbox_bytes() } else { 0 };
            (records, unread_bytes + beyond_copy)
        } else if in_outbox < written.records {
            self.page(Log::Outbox, written, in_outbox).await?
        } else {
            (Vec::new(), 0)
        };
        Ok(OutboxPage { schema, records, unread_bytes })
    }

    /// Some records beyond `after`, of which the log has at least one, and the bytes that follow them.
    async fn page(&mut self, log: Log, extent: Extent, after: u64) -> Result<(Vec<OutboxRecord>, u64), S::Error> {
        let (mut records, mut end_bytes) = (Vec::<OutboxRecord>::new(), 0);
        for chunk in self.storage.chunks(log, after).await? {
            let lines: Vec<_> = chunk.body.lines().collect();
            let wanted = chunk.last.checked_sub(after + records.len() as u64);
            let skipped = wanted.and_then(|wanted| lines.len().checked_sub(wanted as usize)).ok_or_else(damaged)?;
            for line in &lines[skipped..] {
                records.push(serde_json::from_str(line).map_err(RegionsError::from)?);
            }
            end_bytes = chunk.start_bytes + chunk.body.len() as u64;
            if records.last().is_some_and(|record| matches!(record.change, OutboxChange::Barrier(_))) {
                break;
            }
        }
        if records.is_empty() {
            return Err(damaged().into());
        }
        Ok((records, extent.bytes.saturating_sub(end_bytes)))
    }

    pub(super) async fn acknowledge(&mut self, id: StateTableId, through: u64, vouches: bool) -> Result<(), S::Error> {
        let written = self.ledger.outbox.written;
        let cursor = self.ledger.cursor(id)?;
        cursor.check_offset(through.max(cursor.acknowledged), written)?;
        cursor.vouched = vouches.then(|| cursor.last_offset(written));
        if through <= cursor.acknowledged {
            return Ok(());
        }
        if std::mem::replace(&mut cursor.acknowledged, through) < cursor.copy.records {
            self.storage.trim(Log::Copy(id), through).await?;
        }
        self.trim().await
    }

    async fn trim(&mut self) -> Result<(), S::Error> {
        let lowest = self.ledger.lowest();
        self.ledger.outbox.trimmed_bytes += self.storage.trim(Log::Outbox, lowest).await?;
        self.ledger.outbox.forget_schemas_before(lowest);
        Ok(())
    }
}

/// A chunk's body is one line of JSON for each record.
async fn append<S: Storage>(
    storage: &mut S,
    log: Log,
    extent: &mut Extent,
    records: &[OutboxRecord],
) -> Result<(), S::Error> {
    let mut body = String::new();
    for (number, record) in records.iter().enumerate() {
        body += &serde_json::to_string(record).map_err(RegionsError::from)?;
        body.push('\n');
        extent.records += 1;
        if body.len() >= CHUNK_BYTES || number + 1 == records.len() {
            let chunk = Chunk { last: extent.records, start_bytes: extent.bytes, body: std::mem::take(&mut body) };
            extent.bytes += chunk.body.len() as u64;
            storage.append(log, chunk).await?;
        }
    }
    Ok(())
}

fn key_types(schema: &RegionSchema) -> Vec<(ColumnId, &DataType)> {
    let key = schema.primary_key.iter().flat_map(|key| &key.columns);
    key.filter_map(|id| Some((*id, &schema.column(*id)?.data_type))).collect()
}

fn damaged() -> RegionsError {
    RegionsError::new(
        RegionsErrorKind::BadData,
        "records are missing from its outbox. Have the sink start over with `metasrv job snapshot`",
    )
}
