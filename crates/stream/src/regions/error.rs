//! Why a region refused an actor.

use metasrv_types::RegionId;
use snafu::Snafu;

#[derive(Clone, Debug, PartialEq, Eq, Snafu)]
#[snafu(display("{message}"))]
pub struct RegionsError {
    pub kind: RegionsErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionsErrorKind {
    /// The outcome is unknown. Make the same call again, or start over under a higher epoch.
    Retry,
    /// A higher epoch has opened the state table, or it is sealed. The actor ends.
    Superseded,
    /// The state table or its region is no longer there. The actor ends.
    Gone,
    /// The batch does not follow the input's position, or the offset is outside what the outbox holds.
    Gap,
    /// The region is at another schema version than the batch.
    SchemaVersion,
    /// A row does not fit, or the region is damaged. Nothing was written, and a person must act.
    BadData,
    /// Nothing was written. Send the batch again once the sinks have caught up.
    OutboxFull,
}

impl RegionsError {
    pub fn new(kind: RegionsErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn in_region(self, region: RegionId) -> Self {
        Self::new(self.kind, format!("region {region}: {self}"))
    }
}

impl From<serde_json::Error> for RegionsError {
    fn from(error: serde_json::Error) -> Self {
        Self::new(RegionsErrorKind::BadData, format!("its stream state is unreadable: {error}"))
    }
}
