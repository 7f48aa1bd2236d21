//! What it takes to carry a region's state tables to another node.

use metasrv_types::StateTableId;

use super::Log;
use super::ledger::Ledger;
use crate::regions::RegionsError;

/// What a ledger keeps beside itself in [`Storage`](super::Storage).
pub struct Belongings {
    pub logs: Vec<Log>,
    /// The inputs that have marks.
    pub marked: Vec<StateTableId>,
}

impl Belongings {
    pub fn of(ledger: &str) -> Result<Self, RegionsError> {
        let Ledger { inputs, cursors, .. } = Ledger::decode(Some(ledger))?;
        let logs = cursors.into_keys().map(Log::Copy).chain([Log::Outbox]).collect();
        Ok(Self { logs, marked: inputs.iter().filter(|(_, input)| input.has_marks).map(|(id, _)| *id).collect() })
    }
}

/// Whether two ledgers have the same holders, positions and offsets. The sizes of their outboxes may differ.
pub fn ledgers_agree(one: Option<&str>, other: Option<&str>) -> Result<bool, RegionsError> {
    let without_sizes = |json| {
        let mut ledger = Ledger::decode(json)?;
        (ledger.outbox.written.bytes, ledger.outbox.trimmed_bytes) = (0, 0);
        ledger.encode()
    };
    Ok(without_sizes(one)? == without_sizes(other)?)
}
