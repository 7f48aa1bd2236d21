//! SQL text to metasrv tasks, and the catalog back to SQL. Internal: its API may change in any release.
//!
//! [`parse`] knows only the grammar. Whether a task makes sense is for the catalog's planner to say.

mod dump;
mod error;
mod escapes;
mod lexer;
mod limits;
mod parse;
mod passwords;
mod redact;
mod script;
mod shards;
mod split;

pub use dump::{Dialect, dump};
pub use limits::MAX_SCRIPT_BYTES;
pub use passwords::mask_passwords;
pub use script::{Problem, ProblemKind, Script, Statement, Transaction, Warning, parse};
pub use shards::split_for_shards;
