//! Tests of the `metasrv` binary, as real processes on loopback.

mod backup;
mod chaos;
mod client;
mod conformance;
mod crashes;
mod demo;
mod differential;
mod drain;
mod drift;
mod failover;
mod files;
mod formats;
mod grpcurl;
pub mod harness;
mod logical;
mod metrics;
mod moves;
mod operating;
mod query;
mod regions;
mod rows;
mod security;
mod services;
mod sql;
mod streams;
mod stuck;
mod usage;
