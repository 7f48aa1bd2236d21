//! The planner, driven by SQL. Every statement that a test runs also has its change and its locks checked.

mod damaged;
mod describe;
mod locks;
mod random;
mod scenarios;
mod session;
mod settings;
mod streams;
mod typed_tasks;
