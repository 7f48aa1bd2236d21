//! The one way to connect to PostgreSQL, for engines, sources and sinks. Internal to metasrv: its API may change at any
//! time.
//!
//! A [`Target`] is a URL with its password and TLS files. It opens a [`Session`], in which no setting of the server, the
//! database or the role can change a value or end a transaction. A [`Pool`] lends sessions out. What a statement's error
//! means differs from caller to caller, so both are generic over the caller's own error type.

mod error;
mod identity;
mod limits;
mod locale;
mod pool;
mod pooler;
mod replication;
mod secrets;
mod session;
mod settings;
mod ssl;
mod target;
mod tunnel;

pub use error::{CallerError, Error};
pub use identity::Identity;
pub use locale::Locale;
pub use pool::{Lease, Pool};
pub use replication::Endpoint;
pub use session::{Session, TextRow, cells, text_row};
pub use settings::{Profile, Version};
pub use ssl::Failed;
pub use target::Target;
