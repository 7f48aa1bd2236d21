//! What a repartition's new regions take over of the state tables of their sources.
//!
//! A new region has rows from every source, and one position for each input. So the sources' inputs must stand at the
//! same position. Its outbox starts empty, so the sinks must have read the sources' outboxes to their ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::RegionSchema;
use metasrv_types::StateTableId;

use super::ledger::{Cursor, Input, Ledger, Outbox};
use crate::regions::RegionsErrorKind::{BadData, OutboxFull, Retry};
use crate::regions::{Batch, RegionsError};

/// Follows the positions of a source's inputs, to tell the batches that it applied from those that it skipped.
pub struct Positions(Ledger);

impl Positions {
    pub fn of(ledger: &str) -> Result<Self, RegionsError> {
        Ledger::decode(Some(ledger)).map(Self)
    }

    pub fn applies(&mut self, input: StateTableId, batch: &Batch) -> Result<bool, RegionsError> {
        let input = self.0.input(input)?;
        let applies = input.lacks(batch)?;
        input.position = input.position.max(batch.position);
        Ok(applies)
    }
}

/// The ledger of a new region, from those of its closed sources. It fails with `OutboxFull` while a sink is reading.
pub fn merge_ledgers<'a>(
    sources: impl IntoIterator<Item = &'a str>,
    schema: &Arc<RegionSchema>,
) -> Result<Option<String>, RegionsError> {
    let sources = sources.into_iter().map(|json| Ledger::decode(Some(json))).collect::<Result<Vec<_>, _>>()?;
    let (mut merged, Some(first)) = (Ledger::decode(None)?, sources.first()) else { return Ok(None) };
    let ids = |ledger: &Ledger| ledger.inputs.keys().chain(ledger.cursors.keys()).copied().collect::<Vec<_>>();
    if sources.iter().any(|other| ids(other) != ids(first)) {
        return Err(RegionsError::new(BadData, "its sources serve different jobs. Repair the table"));
    }
    for (id, input) in &first.inputs {
        let all = || sources.iter().map(|source| &source.inputs[id]);
        if all().any(|it| it.has_marks || (it.position, &it.progress) != (input.position, &input.progress)) {
            return Err(RegionsError::new(
                Retry,
                "a job was in the middle of a write to the table. See: metasrv job list",
            ));
        }
        let Input { is_feed, position, truncated, .. } = *input;
        let (progress, is_emptied) = (input.progress.clone(), all().all(|it| it.is_emptied));
        merged.inputs.insert(*id, Input { is_feed, position, progress, truncated, is_emptied, ..Input::default() });
    }
    for id in first.cursors.keys() {
        if sources.iter().any(|it| it.cursors[id].acknowledged < it.cursors[id].last_offset(it.outbox.written)) {
            return Err(RegionsError::new(
                OutboxFull,
                "a sink has yet to read its last changes. See: metasrv job list",
            ));
        }
        // Like a new cursor, it knows of every truncate so far.
        let of_inputs = merged.inputs.iter().filter_map(|(id, input)| Some((*id, input.truncated?)));
        let mut truncates: Vec<_> =
            sources.iter().flat_map(|it| it.cursors[id].truncated.clone()).chain(of_inputs).collect();
        truncates.sort();
        let truncated = BTreeMap::from_iter(truncates).into_iter().collect();
        merged.cursors.insert(*id, Cursor { truncated, ..Cursor::default() });
    }
    if merged.has_outbox() {
        merged.outbox =
            Outbox { max_bytes: first.outbox.max_bytes, schemas: vec![(0, schema.clone())], ..Outbox::default() };
    }
    merged.encode()
}
