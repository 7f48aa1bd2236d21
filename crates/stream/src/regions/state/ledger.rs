//! All that a region remembers of its state tables, and the rules for epochs, seals and gaps. Nothing here does I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::{Epoch, Position};
use metasrv_catalog::region::{Fence, RegionSchema};
use metasrv_types::StateTableId;
use serde::{Deserialize, Serialize};

use crate::regions::RegionsErrorKind::{BadData, Gap, Gone, OutboxFull, Retry, Superseded};
use crate::regions::{Batch, RegionsError};

type Result<T> = std::result::Result<T, RegionsError>;

const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    format: u32,
    pub inputs: BTreeMap<StateTableId, Input>,
    pub cursors: BTreeMap<StateTableId, Cursor>,
    pub outbox: Outbox,
}

/// Who may use a state table.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Holder {
    epoch: Epoch,
    sealed: Option<Fence>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Input {
    pub holder: Holder,
    /// Its writer is a source's reader, which shares the region with no other writer of rows.
    pub is_feed: bool,
    pub position: Position,
    pub progress: String,
    pub truncated: Option<Position>,
    pub has_marks: bool,
    #[serde(default)]
    pub is_emptied: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub holder: Holder,
    /// The outbox's last record when the copy was taken.
    pub start: u64,
    pub copy: Extent,
    pub acknowledged: u64,
    pub truncated: Vec<(StateTableId, Position)>,
    /// `None` while the reader is one that does not ask for it.
    #[serde(default)]
    pub vouched: Option<u64>,
}

/// All that was ever written to a log.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Extent {
    pub records: u64,
    pub bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outbox {
    pub written: Extent,
    pub trimmed_bytes: u64,
    pub max_bytes: u64,
    /// Each schema that a cursor may still need, and the record after which it is in force.
    pub schemas: Vec<(u64, Arc<RegionSchema>)>,
}

impl Ledger {
    pub fn decode(json: Option<&str>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let Some(json) = json else { return Ok(Self { format: FORMAT, ..Self::default() }) };
        let Header { format } = serde_json::from_str(json)?;
        if format > FORMAT {
            let message =
                format!("its stream state has format {format}, and this metasrv reads up to {FORMAT}. Upgrade metasrv");
            return Err(RegionsError::new(BadData, message));
        }
        let ledger: Self = serde_json::from_str(json)?;
        if !ledger.adds_up() {
            return Err(RegionsError::new(
                BadData,
                "its stream state is damaged: the counters of its outbox are impossible",
            ));
        }
        Ok(ledger)
    }

    /// Whether offsets can be computed from its counters without an overflow.
    fn adds_up(&self) -> bool {
        let Outbox { written, trimmed_bytes, .. } = self.outbox;
        let of_cursors = self.cursors.values().flat_map(|it| [it.copy.records, it.copy.bytes, it.acknowledged]);
        of_cursors.chain([written.records, written.bytes, trimmed_bytes]).all(|counter| counter < 1 << 62)
            && self.cursors.values().all(|cursor| cursor.start <= written.records)
    }

    pub fn encode(&self) -> Result<Option<String>> {
        let is_empty = self.inputs.is_empty() && self.cursors.is_empty();
        Ok((!is_empty).then(|| serde_json::to_string(self)).transpose()?)
    }

    pub fn input(&mut self, id: StateTableId) -> Result<&mut Input> {
        self.inputs.get_mut(&id).ok_or_else(|| RegionsError::new(Gone, format!("it has no input {id}")))
    }

    pub fn cursor(&mut self, id: StateTableId) -> Result<&mut Cursor> {
        self.cursors.get_mut(&id).ok_or_else(|| RegionsError::new(Gone, format!("it has no cursor {id}")))
    }

    pub fn has_outbox(&self) -> bool {
        !self.cursors.is_empty()
    }

    /// The last record of the outbox that no cursor needs.
    pub fn lowest(&self) -> u64 {
        let offsets = self.cursors.values().map(|cursor| cursor.in_outbox(cursor.acknowledged));
        offsets.min().unwrap_or(self.outbox.written.records)
    }

    pub fn check_room(&self) -> Result<()> {
        let Outbox { max_bytes, .. } = self.outbox;
        if !self.has_outbox() || self.outbox.held_bytes() < max_bytes {
            return Ok(());
        }
        let message = format!(
            "its outbox is full: a sink is over {max_bytes} bytes behind. Find it with `metasrv job list`, and mend or drop it"
        );
        Err(RegionsError::new(OutboxFull, message))
    }
}

impl Holder {
    pub fn open(&mut self, epoch: Epoch) -> Result<()> {
        self.check_not_superseded(epoch)?;
        self.epoch = epoch;
        Ok(())
    }

    pub fn check(&self, epoch: Epoch) -> Result<()> {
        self.check_not_superseded(epoch)?;
        if epoch != self.epoch {
            return Err(RegionsError::new(Retry, "the actor has not opened its state table"));
        }
        Ok(())
    }

    pub fn seal(&mut self, fence: Fence) {
        self.sealed = self.sealed.max(Some(fence));
    }

    fn check_not_superseded(&self, epoch: Epoch) -> Result<()> {
        let message = match self.sealed {
            Some(sealed) if epoch.fence <= sealed => format!("it was sealed at fence {sealed}"),
            _ if epoch < self.epoch => format!("an actor that started at fence {} has taken over", self.epoch.fence),
            _ => return Ok(()),
        };
        Err(RegionsError::new(Superseded, message))
    }
}

impl Input {
    /// False for a batch that the region already has.
    pub fn lacks(&self, batch: &Batch) -> Result<bool> {
        let Batch { follows, position, .. } = *batch;
        if position < follows {
            Err(RegionsError::new(Gap, format!("a batch goes back from position {follows} to {position}")))
        } else if follows == self.position {
            Ok(true)
        } else if position <= self.position {
            Ok(false)
        } else {
            Err(RegionsError::new(
                Gap,
                format!("it stands at position {}, and the batch follows {follows}", self.position),
            ))
        }
    }
}

impl Cursor {
    /// The record of the outbox that an offset of this cursor stands at.
    pub fn in_outbox(&self, offset: u64) -> u64 {
        self.start + offset.saturating_sub(self.copy.records)
    }

    pub fn last_offset(&self, outbox: Extent) -> u64 {
        self.copy.records + outbox.records - self.start
    }

    pub fn check_offset(&self, offset: u64, outbox: Extent) -> Result<()> {
        let (first, last) = (self.acknowledged, self.last_offset(outbox));
        if (first..=last).contains(&offset) {
            return Ok(());
        }
        Err(RegionsError::new(
            Gap,
            format!("the sink is at offset {offset}, and the outbox runs from {first} to {last}"),
        ))
    }
}

impl Outbox {
    pub fn held_bytes(&self) -> u64 {
        self.written.bytes.saturating_sub(self.trimmed_bytes)
    }

    pub fn schema_after(&self, record: u64) -> Option<&Arc<RegionSchema>> {
        self.schemas.iter().rfind(|(since, _)| *since <= record).map(|(_, schema)| schema)
    }

    pub fn forget_schemas_before(&mut self, record: u64) {
        let in_force = self.schemas.iter().rposition(|(since, _)| *since <= record);
        self.schemas.drain(..in_force.unwrap_or(0));
    }
}
