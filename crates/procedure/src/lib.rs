//! Durable procedures: changes of several steps that end fully done, fully undone, or visibly stopped, whatever
//! crashes. It knows nothing of tables, SQL or gRPC.
//!
//! Implement [`Procedure`], give its loader to a [`Registry`], and start a [`Manager`] on a term of a
//! [`metasrv_kv::Store`]. Starting a manager resumes whatever the last one left.
//!
//! ```
//! use metasrv_procedure::kv::{Candidate, Store, WriteBatch};
//! use metasrv_procedure::*;
//!
//! struct Greet(String);
//!
//! #[async_trait]
//! impl Procedure for Greet {
//!     fn type_name(&self) -> &str { "Greet" }
//!     fn step(&self) -> &str { "Write" }
//!     fn lock_key(&self) -> LockKey { LockKey::new().exclusive(&self.0) }
//!     fn dump(&self) -> Result<Dump, StepError> { Dump::new(1, &self.0) }
//!
//!     async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
//!         let mut writes = WriteBatch::new();
//!         writes.put(format!("greeting/{}", self.0), "hello");
//!         context.stage(writes);
//!         Ok(Status::done("greeted"))
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<()> {
//! let term = Store::memory().campaign(&Candidate::new("me")).await?;
//! let registry = Registry::new().register("Greet", |dump| dump.read(1).map(Greet));
//! let manager = Manager::start(term, registry, Options::default()).await?;
//!
//! let id = manager.submit(Greet("world".into()), Submission::new().request_id("once")).await?;
//! assert_eq!(manager.wait(id).await?.output, "greeted");
//! # Ok(())
//! # }
//! ```
//!
//! The framework owns the keys under `procedure/` in the store. The [`testing`] module runs a procedure through a
//! crash at each of its writes.

#![warn(missing_docs)]

mod context;
mod dump;
mod error;
mod events;
mod fence;
mod history;
mod id;
mod info;
pub mod limits;
mod live;
mod locks;
mod manager;
mod observer;
mod options;
mod poison;
mod procedure;
mod record;
mod restore;
mod runner;
mod stored;
pub mod testing;
mod upgrade;

pub use async_trait::async_trait;
pub use context::Context;
pub use dump::Dump;
pub use error::{Error, Result, StepError};
pub use events::Event;
pub use fence::Fence;
pub use id::ProcedureId;
pub use info::{ChildInfo, Detail, LockInfo, ProcedureInfo, Progress, State};
pub use locks::LockKey;
pub use manager::{Cancellation, Filter, LiveCount, Manager, Scan, Stats, Submission, Update, Watch};
pub use metasrv_kv as kv;
pub use observer::Observer;
pub use options::{Clock, Options};
pub use poison::{Poison, PoisonKey};
pub use procedure::{Procedure, Registry, Status};
pub use restore::{Direction, RestorePolicy, hold_restored};
pub use upgrade::StoredProcedure;
