//! Procedures, jobs and tables in words: what a state means, what is in the way, and what to type. The command line and the
//! console both say it from here, so that they agree.
//!
//! This crate is internal to metasrv, and its API may change in any release.

mod job;
mod procedure;
mod table;
mod words;

pub use job::{FragmentLine, fragments, job_state};
pub use procedure::{Hindrance, Move, awaits_canary, cancel_outlook, hindrance, meaning, next_moves, standing};
pub use table::{constraint_text, identity_text, index_text};
pub use words::{count, join, shell_word, sql_line};
