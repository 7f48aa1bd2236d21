//! The actor that feeds a table from a PostgreSQL source: it copies the source table once, and then follows its log.
//!
//! A reader keeps nothing itself. Each attempt learns from the regions where they stand, starts from the lowest, and
//! sends each only what it lacks. The slot is acknowledged only up to what all have stored.

mod attempt;
mod chunks;
mod copy;
mod driver;
mod edge;
mod history;
mod log;
mod pgoutput;
mod progress;
mod recopy;
mod replication;
mod run;
mod status;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use metasrv_catalog::job::{ActorStatus, Epoch, Job};
use tokio_util::sync::CancellationToken;

pub use pgoutput::Projection;
pub use replication::{ChangeStream, Received};
use status::Status;

use crate::Result;
use crate::regions::Regions;

pub struct Reader {
    job: Arc<Job>,
    regions: Arc<dyn Regions>,
    secrets: Option<PathBuf>,
    status: Arc<Status>,
    /// The last attempt met an obstacle that a snapshot gets past, so the next one makes a new slot.
    needs_new_slot: AtomicBool,
}

impl Reader {
    pub fn new(job: Arc<Job>, regions: Arc<dyn Regions>, secrets: Option<PathBuf>) -> Self {
        Self { job, regions, secrets, status: Arc::default(), needs_new_slot: false.into() }
    }

    /// One attempt, which needs a higher epoch than the last. It succeeds only once `stop` fires, with every region at
    /// one commit boundary. That may take long, and it is safe to drop instead.
    pub async fn run(&self, epoch: Epoch, stop: &CancellationToken) -> Result<()> {
        attempt::attempt(self, epoch, stop).await.inspect_err(|error| self.status.failed(error.clone()))
    }

    /// Shows the error of a failed attempt until a later one gets further.
    pub fn status(&self) -> ActorStatus {
        self.status.report(&self.job)
    }
}
