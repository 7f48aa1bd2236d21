//! The metasrv catalog model and its planner (internal).

mod expr;
mod ids;
mod names;
mod partition;
mod quote;
mod region;
mod types;
mod value;

pub use expr::*;
pub use ids::*;
pub use names::*;
pub use partition::*;
pub use quote::*;
pub use region::*;
pub use types::*;
pub use value::*;
