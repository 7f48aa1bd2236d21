//! The metasrv datanode: the Region service over a SQLite or PostgreSQL engine.
//!
//! This crate is internal to metasrv, and its interface may change in any release. The contract that a datanode keeps
//! is in `proto/metasrv/v1/region.proto`.

mod change;
mod drift;
mod engine;
mod error;
mod fault;
mod heartbeat;
mod limits;
mod locks;
mod node;
mod postgres;
mod run;
mod service;
mod sqlite;
mod state;
mod validate;

pub use error::Error;
pub use node::Datanode;
pub use run::{Options, run};
pub use state::JobGuard;
