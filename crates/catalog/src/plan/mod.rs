//! The planner: the only validation of a task, and the pure function from a task to its change.

mod environment;
mod error;

pub use environment::{Environment, ScratchEnvironment};
pub use error::{PlanError, PlanErrorKind};
