//! Stream jobs, from a real PostgreSQL through real datanodes to every kind of sink.

mod audit;
mod crashes;
mod guide;
mod lifecycle;
mod moves;
mod random;
pub mod shop;
