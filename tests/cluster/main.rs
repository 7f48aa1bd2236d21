//! Tests of the `metasrv` binary, as real processes on loopback.

mod chaos;
mod client;
mod crashes;
mod demo;
mod failover;
mod grpcurl;
pub mod harness;
mod operating;
mod rows;
mod services;
mod sql;
mod stuck;
mod usage;
