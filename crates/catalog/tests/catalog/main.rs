//! The planner, driven by SQL. Every statement that a test runs also has its change and its locks checked.

mod describe;
mod locks;
mod scenarios;
mod session;
mod typed_tasks;
