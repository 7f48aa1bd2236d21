//! The Python client, built into a wheel and installed outside the checkout.

use std::path::Path;
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, Process, python, until};

use crate::harness::{Cluster, Keys, Outcome};

/// Builds from a copy, since a build writes into its source folder.
pub fn install(into: &Path) {
    let (copy, root) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let script = r#"mkdir python && cp -r "$1/proto" . && cp -r "$1"/python/{metasrv,pyproject.toml,setup.py} python &&
        "$0" -m pip wheel --quiet --no-index --no-deps --no-build-isolation ./python &&
        "$0" -m pip install --quiet --no-index --no-deps --no-compile --target "$2" ./*.whl"#;
    let mut build = Command::new("bash");
    build.args(["-c", script]).args([&python(), root, into]).current_dir(&copy);
    Outcome::of(build).expect(0);
}

#[test]
#[ignore = "needs Python and PostgreSQL: run scripts/test"]
fn the_wheel_creates_tables_over_tls_and_rides_through_a_failover() {
    let (keys, postgres, folder) = (Keys::generate(), Postgres::shared(), tempfile::tempdir().unwrap());
    let store = postgres.url(&postgres.create_database());
    let mut cluster = Cluster::builder().stores([store.clone(), store]).nodes(1).secured(&keys).start();
    install(folder.path());
    let mut command = Command::new(python());
    command.args(["-uc", include_str!("session.py"), &cluster.addresses()]).args(keys.client_flags("ann"));
    command.current_dir(&folder);
    let mut session = Process::spawn(command, folder.path().join("log"));
    until(PATIENCE, || session.log().contains("under way") || !session.is_running());
    cluster.leader().kill();
    until(PATIENCE, || !session.is_running());
    assert!(session.exit_status().unwrap().success(), "{}", session.log());
    cluster.cli().assert_settles();
}
