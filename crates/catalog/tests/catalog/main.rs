//! The planner, driven by SQL. Every statement that a test runs also has its change and its locks checked.

mod damaged;
mod describe;
mod expressions;
mod generate;
mod locks;
mod partitions;
mod random;
mod rows;
mod scenarios;
mod session;
mod streams;
mod typed_tasks;
mod values;
mod values_postgres;
