//! The tests of readers, sinks and their host.

mod memory;
mod reader;
mod sink;
