//! Tests of parsing and dumping, through the crate's public functions.

mod golden;
mod limits;
mod newer_syntax;
mod scripts;
mod settings;
mod skipping;
mod streams;
mod transactions;
mod update;

use metasrv_catalog::Task;

/// The tasks of a script that has no problem.
fn tasks(text: &str) -> Vec<Task> {
    let script = metasrv_sql::parse(text, "default");
    assert_eq!(script.problems, [], "in {text}");
    script.statements.into_iter().map(|statement| statement.task).collect()
}
