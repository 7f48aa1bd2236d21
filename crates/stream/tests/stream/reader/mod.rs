//! Readers, against real PostgreSQL and regions in memory.

mod events;
mod flow;
mod hosted;
mod rig;
mod snapshots;
mod source_changes;
mod sources;
