//! Source drivers, actors and sinks, behind a `Regions` trait. Internal to metasrv: its API may change at any time.

mod error;
mod limits;
pub mod postgres;
pub mod reader;
pub mod regions;
pub mod source;

pub use error::{Error, ErrorKind, Result};
