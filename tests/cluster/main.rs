//! Tests of the `metasrv` binary, as real processes on loopback.

mod client;
mod crashes;
mod demo;
mod grpcurl;
pub mod harness;
mod operating;
mod rows;
mod services;
mod sql;
mod usage;
