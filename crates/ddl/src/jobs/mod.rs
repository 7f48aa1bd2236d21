//! The leader's side of stream jobs, apart from their procedures: calls, cleaning up, and supervision.

mod calls;
mod cleanup;
mod supervisor;

pub(crate) use calls::Descriptions;
pub(crate) use cleanup::Cleanup;
pub use supervisor::{JobInfo, JobSighting};
pub(crate) use supervisor::{Supervisor, needs_restart};
