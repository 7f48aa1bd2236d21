//! A whole cluster in one thread, on virtual time. Internal to metasrv's tests.
//!
//! The store client, the election, the procedure framework, the DDL procedures and the datanodes' admission rule are
//! the real ones. The network and the datanodes' engines are simulated. [`simulate`] runs one seed, [`simulate_fleet`] one on a fleet, and a [`Cluster`]
//! can be driven by a script. Both need a current-thread runtime with a paused clock.
//!
//! To add a statement, give it an `Op` with its SQL (`workload/op.rs`), a line in the generator
//! (`workload/generate.rs`) and its meaning (`model.rs`). To have it disturbed at each of its steps, add a line to
//! `tests/sim/every_step.rs`.

mod check;
mod cluster;
mod copies;
mod fleet;
mod model;
mod simulation;
mod storage;
mod workload;
mod world;

pub use cluster::{Ask, Cluster, Setup};
pub use copies::{NodeCopy, StoreCopy};
pub use fleet::simulate_fleet;
pub use model::Model;
pub use simulation::{Report, simulate};
pub use world::{Effect, Followers, Mishap, Refusal, Sabotage};
