//! How actors reach regions: they write to a region's inputs, and read its outbox through cursors.
//!
//! Each cursor sees a log of its own, numbered from 1: first the rows that the region held when the cursor was
//! attached, then every later change. An offset always means the same record, so a reader that stores one offset for
//! each region with its output takes each row and each change exactly once, wherever it crashes.

mod access;
mod error;
pub mod limits;
mod message;
pub mod state;

use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_catalog::job::{Epoch, InputState};
use metasrv_types::StateTableId;

pub use access::{Access, Reply, Request, Transport};
pub use error::{RegionsError, RegionsErrorKind};
pub use message::{
    Batch, CursorState, OutboxChange, OutboxPage, OutboxRecord, TextRow, TruncateId, Write, WriteOp, parse_row,
    text_row,
};

/// Every call is safe to repeat, and to drop halfway. None retries by itself, and none hangs for ever.
#[async_trait]
pub trait Regions: Send + Sync {
    /// Shuts out lower epochs, and says where the input stands.
    async fn open_input(&self, route: Route, input: StateTableId, epoch: Epoch) -> Result<InputState, RegionsError>;

    /// Commits the rows, the outbox, the position and the progress together. A batch whose position the region has
    /// already passed does nothing. Keep one batch in flight for each region.
    async fn write(&self, route: Route, input: StateTableId, epoch: Epoch, batch: &Batch) -> Result<(), RegionsError>;

    /// Shuts out lower epochs, and says where the cursor stands.
    async fn open_cursor(&self, route: Route, cursor: StateTableId, epoch: Epoch) -> Result<CursorState, RegionsError>;

    /// The records that follow offset `after`, as soon as there are any. The page is empty if none came within
    /// `wait`, or within the region's own limit on waiting.
    async fn read(
        &self,
        route: Route,
        cursor: StateTableId,
        epoch: Epoch,
        after: u64,
        wait: Duration,
    ) -> Result<OutboxPage, RegionsError>;

    /// Lets the region forget the records up to offset `through`, and has it [vouch](CursorState::vouched) for all that
    /// it has now.
    async fn acknowledge(
        &self,
        route: Route,
        cursor: StateTableId,
        epoch: Epoch,
        through: u64,
    ) -> Result<(), RegionsError>;
}
