//! Source drivers, actors and sinks, behind a `Regions` trait. Internal to metasrv: its API may change at any time.

pub mod regions;
