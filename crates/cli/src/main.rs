//! The `metasrv` command.

fn main() {}
