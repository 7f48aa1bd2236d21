//! Readers, against real PostgreSQL and regions in memory.

mod events;
mod flow;
mod forks;
mod harm;
mod hosted;
mod partitions;
mod rig;
mod snapshots;
mod source_changes;
mod sources;
