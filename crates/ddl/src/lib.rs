//! The DDL procedures, and all that a leader holds for one term. Internal to metasrv: its API may change at any time.
//!
//! It knows nothing of gRPC or etcd. The store, the datanodes, time and randomness are passed in, so the same code
//! runs in a server and in the simulation.
//!
//! Each module below imports only from those above it.
//!
//! | Module | Holds |
//! |---|---|
//! | `migration` | a database's log of changes, and which migration may come next |
//! | `state` | a term's data: the catalog, the nodes, the sequences and the shards, and how they are stored |
//! | `datanodes` | every call to a datanode, and the one reading of their errors |
//! | `poison`, `common` | what a poison records, and what all procedures share |
//! | `extension` | a program's own procedure types, and their SQL |
//! | `change` | a transaction: Plan, Stage, Commit and Finish |
//! | `fleet` | the same phases on a fleet's shards, and what an operator runs on those |
//! | `operations`, `verify` | what an operator runs: move, drain, rebalance, repair, restart a job, and compare |
//! | `backup`, `restore`, `upgrade` | a store that comes from a backup, went back in time, or is from an earlier release |
//! | `leader` | what a server calls |

mod backup;
mod change;
mod common;
mod datanodes;
mod error;
mod extension;
mod fleet;
mod leader;
mod limits;
mod migration;
mod operations;
mod options;
mod poison;
mod request;
mod restore;
mod state;
mod transport;
mod upgrade;
mod verify;

pub use backup::{BACKUP_SIGNATURE, Backup, BackupError, BackupSummary, check_backup, restore_backup};
pub use common::{TYPE_PREFIX, locks_on, refusal_in};
pub use error::{Error, Problem, Result};
pub use extension::{Extensions, SqlChild};
pub use fleet::{Difference, FleetRequest, Manner, ShardActivity, shard_activity, shown_dump};
pub use leader::Leader;
pub use metasrv_procedure as procedure;
pub use migration::{Direction, Migration, MigrationInfo};
pub use operations::{JobInfo, PlannedMove};
pub use options::Options;
pub use poison::table_poison;
pub use request::{Origin, Request, Statement, Transaction};
pub use state::{CatalogUpdate, CatalogWatch, Finding, FindingKind, Heartbeat, JobSighting, NodeInfo};
pub use state::{FleetStatus, Freeze, Replica, ReplicaFeed, ReplicaPiece, ServerInfo, ShardStatus, Standing};
pub use transport::{Datanodes, Sizes, TextRow};
