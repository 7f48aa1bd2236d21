//! The DDL procedures, and all that a leader holds for one term. Internal to metasrv: its API may change at any time.
//!
//! It knows nothing of gRPC or etcd. The store, the datanodes, time and randomness are passed in, so the same code
//! runs in a server and in the simulation.

mod backup;
mod check;
mod datanodes;
mod error;
mod jobs;
mod leader;
mod limits;
mod moves;
mod options;
mod overlap;
mod procedures;
mod request;
mod restore;
mod state;
mod verify;

pub use backup::{BACKUP_SIGNATURE, Backup, BackupError, BackupSummary, check_backup, restore_backup};
pub use datanodes::{Datanodes, TextRow};
pub use error::{Error, Problem, Result};
pub use jobs::{JobInfo, JobSighting};
pub use leader::Leader;
pub use metasrv_procedure as procedure;
pub use options::Options;
pub use procedures::{TYPE_PREFIX, refusal_kind};
pub use request::{Origin, Request, Statement};
pub use state::{CatalogUpdate, CatalogWatch, Heartbeat, NodeInfo};
pub use verify::{Finding, FindingKind};
