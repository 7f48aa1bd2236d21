//! The tests of readers, sinks and their host.

mod reader;
mod sink;
