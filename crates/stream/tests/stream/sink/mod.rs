//! Sinks, driven through a host as a leader drives them, on regions in memory.

mod host;
mod jsonl;
mod merge;
mod postgres;
mod rig;
mod table;
