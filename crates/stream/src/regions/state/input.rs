//! Applies a batch to a region's rows.

use metasrv_catalog::job::{Lsn, Position};
use metasrv_types::StateTableId;

use super::step::{Net, Shape, Step};
use super::{Mark, StateTables, Storage};
use crate::regions::RegionsErrorKind::{Retry, SchemaVersion};
use crate::regions::{Batch, OutboxChange, OutboxRecord, RegionsError, TextRow, TruncateId, Write, WriteOp};

/// A stretch of a batch.
enum Part<'a> {
    Rows(Vec<Step>),
    Truncate(Position, &'a Write),
    Mark,
    Sweep(&'a Write),
}

/// Checks every write, so that a row that does not fit is found before any has an effect.
fn parts<'a>(shape: &Shape, writes: &'a [Write]) -> Result<Vec<Part<'a>>, RegionsError> {
    let mut parts = Vec::new();
    for write in writes {
        let step = |removed, written| Step { removed, written, lsn: write.lsn, snapshot: write.snapshot };
        let step = match &write.op {
            WriteOp::Upsert(row) => Ok(step(None, Some(shape.row(row)?))),
            WriteOp::Rekey { old_key, row } => Ok(step(Some(shape.key(old_key)?), Some(shape.row(row)?))),
            WriteOp::Delete(key) => Ok(step(Some(shape.key(key)?), None)),
            WriteOp::Truncate(position) => Err(Part::Truncate(*position, write)),
            WriteOp::Mark => Err(shape.require_key().map(|()| Part::Mark)?),
            WriteOp::Sweep => Err(Part::Sweep(write)),
        };
        match (step, parts.last_mut()) {
            (Ok(step), Some(Part::Rows(steps))) => steps.push(step),
            (Ok(step), _) => parts.push(Part::Rows(vec![step])),
            (Err(whole), _) => parts.push(whole),
        }
    }
    Ok(parts)
}

impl<S: Storage> StateTables<'_, S> {
    pub(super) async fn write(&mut self, id: StateTableId, batch: &Batch) -> Result<(), S::Error> {
        if !self.ledger.input(id)?.lacks(batch)? {
            return Ok(());
        }
        self.check_writable(batch)?;
        let shape = Shape::new(&self.state.schema);
        for part in parts(&shape, &batch.writes)? {
            match part {
                Part::Rows(steps) => self.write_rows(id, &shape, steps).await?,
                Part::Truncate(position, &Write { lsn, snapshot, .. }) => {
                    self.storage.truncate().await?;
                    self.ledger.input(id)?.truncated = Some(position);
                    let change = OutboxChange::Truncate(TruncateId::Input(id, position));
                    self.publish(&[OutboxRecord { change, lsn, snapshot }]).await?;
                }
                Part::Mark => self.mark(id, &shape).await?,
                Part::Sweep(write) => self.sweep(id, &shape, write.lsn, write.snapshot).await?,
            }
        }
        let input = self.ledger.input(id)?;
        input.is_emptied &= batch.writes.is_empty();
        input.position = batch.position;
        input.progress.clone_from(&batch.progress);
        Ok(())
    }

    fn check_writable(&self, batch: &Batch) -> Result<(), RegionsError> {
        let version = self.state.schema.version;
        if batch.version != version {
            let message = format!("its schema version is {version}, not {}", batch.version);
            return Err(RegionsError::new(SchemaVersion, message));
        }
        if batch.writes.is_empty() {
            return Ok(());
        }
        if self.state.prepared.as_ref().is_some_and(|prepared| prepared.holds_writes()) {
            return Err(RegionsError::new(Retry, "its rows are being numbered for a new column"));
        }
        self.ledger.check_room()
    }

    async fn write_rows(&mut self, id: StateTableId, shape: &Shape<'_>, steps: Vec<Step>) -> Result<(), S::Error> {
        self.publish_steps(shape, &steps).await?;
        if self.ledger.input(id)?.has_marks {
            let keys: Vec<_> = steps.iter().flat_map(Step::keys).collect();
            self.storage.unmark(id, &keys).await?;
        }
        let schema = &self.state.schema;
        let has_other_keys = !schema.unique_keys.is_empty() || schema.indexes.iter().any(|index| index.unique);
        for Net { deleted, written } in Net::of(steps, has_other_keys) {
            if !deleted.is_empty() {
                self.storage.delete(&deleted).await?;
            }
            if !written.is_empty() {
                self.storage.upsert(&written).await?;
            }
        }
        Ok(())
    }

    async fn mark(&mut self, id: StateTableId, shape: &Shape<'_>) -> Result<(), S::Error> {
        self.clear_marks(id).await?;
        self.ledger.input(id)?.has_marks = true;
        let mut from = None;
        loop {
            let (rows, next) = self.storage.scan(from).await?;
            self.storage.mark(id, marks_of(shape, &rows)?).await?;
            if next.is_none() {
                return Ok(());
            }
            from = next;
        }
    }

    async fn sweep(&mut self, id: StateTableId, shape: &Shape<'_>, lsn: Lsn, snapshot: bool) -> Result<(), S::Error> {
        let mut after = Vec::new();
        while self.ledger.input(id)?.has_marks {
            let mut steps = Vec::new();
            for Mark { key, body } in self.storage.marks(id, &after).await? {
                let texts: TextRow = serde_json::from_str(&body).map_err(RegionsError::from)?;
                steps.push(Step { removed: Some(shape.key(&texts)?), written: None, lsn, snapshot });
                after = key;
            }
            if steps.is_empty() {
                self.clear_marks(id).await?;
            } else {
                self.write_rows(id, shape, steps).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn clear_marks(&mut self, id: StateTableId) -> Result<(), S::Error> {
        if std::mem::take(&mut self.ledger.input(id)?.has_marks) {
            self.storage.clear_marks(id).await?;
        }
        Ok(())
    }
}

fn marks_of(shape: &Shape, rows: &[TextRow]) -> Result<Vec<Mark>, RegionsError> {
    let mark = |texts: TextRow| Ok(Mark { key: shape.key(&texts)?.bytes, body: serde_json::to_string(&texts)? });
    rows.iter().map(|row| mark(shape.key_texts(row))).collect()
}
