//! The metasrv datanode: the Region service over a SQLite or PostgreSQL engine, and the actors of stream jobs.
//!
//! This crate is internal to metasrv, and its interface may change in any release. The contract that a datanode keeps
//! is in `proto/metasrv/v1/region.proto`.

mod actors;
mod change;
mod constraints;
mod directory;
mod drift;
mod engine;
mod error;
mod fault;
mod heartbeat;
mod limits;
mod locks;
mod log;
mod marks;
mod metrics;
mod moves;
mod node;
mod postgres;
mod references;
mod row_function;
mod run;
mod service;
mod shards;
mod space;
mod sqlite;
mod state;
mod trial;
mod validate;

pub use error::Error;
pub use metasrv_stream::Folders;
pub use metrics::scrape;
pub use node::Datanode;
pub use run::{Options, run};
pub use state::JobGuard;
