//! A fenced key-value store with group commit and leader election.
//!
//! A [`Store`] elects one leader at a time. The winner gets a [`Term`], which is the only way to read or write, and
//! every transaction checks inside the store that its term still leads. So a leader that was frozen or cut off changes
//! nothing once it has a successor.
//!
//! ```
//! use metasrv_kv::{Candidate, Error, Store, WriteBatch};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> metasrv_kv::Result<()> {
//! let store = Store::memory(); // or Store::open("sqlite:meta.db").await?
//! let first = store.campaign(&Candidate::new("10.0.0.1:3002")).await?;
//!
//! let mut batch = WriteBatch::new();
//! batch.put("table/1", "orders").put("table/2", "users");
//! first.commit(batch).await?;
//! first.resign().await;
//!
//! let second = store.campaign(&Candidate::new("10.0.0.2:3002")).await?;
//! assert_eq!(second.number(), first.number() + 1);
//! assert_eq!(second.scan("table/").await?.len(), 2);
//! assert!(matches!(first.commit(WriteBatch::new()).await, Err(Error::TermEnded)));
//! # Ok(())
//! # }
//! ```
//!
//! # What a term promises
//!
//! - Batches apply whole, once, and in the order of [`Term::submit`].
//! - Batches that gather while a transaction is in flight share the next one. There is no timer.
//! - Time-outs and store failures are retried inside. A write fails only when its term ends. It may then have applied
//!   or not, and the next term reads which.
//! - Values too large for one transaction are stored in parts, which callers never see.

#![warn(missing_docs)]

pub mod backend;
mod batch;
mod error;
mod limits;
mod observer;
mod retry;
mod store;
mod term;
pub mod testing;
mod watchdog;

pub use backend::{Backend, Leader, MemoryBackend};
pub use batch::WriteBatch;
pub use bytes::Bytes;
pub use error::{Error, Result};
pub use limits::{MAX_KEY_BYTES, MAX_WRITE_BYTES, MAX_WRITE_KEYS};
pub use observer::Observer;
pub use store::{Candidate, Store};
pub use term::{Pages, Pending, Stats, Term};
pub use watchdog::Watchdog;
