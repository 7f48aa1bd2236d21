//! Source drivers, actors and sinks, behind a `Regions` trait. Internal to metasrv: its API may change at any time.

mod error;
mod health;
mod host;
mod limits;
pub mod postgres;
pub mod reader;
pub mod regions;
mod sink;
pub mod source;

pub use error::{Error, ErrorKind, Obstacle, Result};
pub use host::{Folders, Host};
