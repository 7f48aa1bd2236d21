//! Real servers on loopback, for tests. Internal to metasrv.
//!
//! Whatever is started here stops when its handle is dropped. Calls block, need no runtime, and panic on failure, which
//! fails the test. `scripts/test` finds or fetches the programs.

mod etcd;
mod grammar;
mod mutator;
mod pgbouncer;
mod pki;
mod port;
mod postgres;
mod process;
mod proxy;
mod wait;

use std::path::PathBuf;

pub use etcd::{Etcd, EtcdOptions, etcd_program};
pub use grammar::Grammar;
pub use mutator::{Mutator, survives};
pub use pgbouncer::PgBouncer;
pub use pki::{Authority, Issued};
pub use port::free_address;
pub use postgres::{Postgres, SCHEMA_FACTS};
pub use process::Process;
pub use proxy::Proxy;
pub use rustix::process::Signal;
pub use wait::{PATIENCE, until, until_async};

/// Whether the big versions of the tests were asked for, with `scripts/test --long`.
pub fn long() -> bool {
    std::env::var_os("METASRV_TEST_LONG").is_some_and(|value| !value.is_empty() && value != "0")
}

/// The grpcurl program. A test that uses it has `grpcurl` in its name, so that `scripts/test` can leave it out.
pub fn grpcurl() -> PathBuf {
    tool("METASRV_TEST_GRPCURL")
}

/// Prometheus's checker of metrics and rules.
pub fn promtool() -> PathBuf {
    tool("METASRV_TEST_PROMTOOL")
}

/// ClickHouse's `chdb` command.
pub fn chdb() -> PathBuf {
    tool("METASRV_TEST_CHDB")
}

/// A Python that has grpcio, grpcio-tools and PyYAML.
pub fn python() -> PathBuf {
    tool("METASRV_TEST_PYTHON")
}

/// The Chromium program, or its headless shell.
pub fn chromium() -> PathBuf {
    tool("METASRV_TEST_CHROMIUM")
}

/// The helm program. A test that uses it has `helm_chart` in its name, so that `scripts/test` can leave it out.
pub fn helm() -> PathBuf {
    tool("METASRV_TEST_HELM")
}

/// The docker-compose program. Likewise, a test that uses it has `compose_file` in its name.
pub fn compose() -> PathBuf {
    tool("METASRV_TEST_COMPOSE")
}

/// The last release's `metasrv`. A test that uses it has `from_the_last_release` in its name, likewise.
pub fn last_release() -> PathBuf {
    tool("METASRV_TEST_RELEASE")
}

fn tool(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set: run scripts/test")).into()
}
