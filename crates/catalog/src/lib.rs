//! The metasrv catalog model and its planner (internal).

mod catalog;
mod change;
mod expr;
mod ids;
mod job;
mod limits;
mod names;
mod object;
mod partition;
mod plan;
mod quote;
mod region;
mod row;
mod task;
mod types;
mod value;

pub use catalog::*;
pub use change::*;
pub use expr::*;
pub use ids::*;
pub use job::*;
pub use limits::*;
pub use names::*;
pub use object::*;
pub use partition::*;
pub use plan::*;
pub use quote::*;
pub use region::*;
pub use row::*;
pub use task::*;
pub use types::*;
pub use value::*;
