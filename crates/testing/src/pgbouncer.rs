//! PgBouncer, in front of a PostgreSQL server.

use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;

use crate::postgres::{OWNER, unprivileged_account};
use crate::{Postgres, Process, free_address, tool};

/// The program that `METASRV_TEST_PGBOUNCER` names.
pub struct PgBouncer {
    _process: Process,
    address: String,
    _folder: TempDir,
}

impl PgBouncer {
    /// `settings` are lines of its configuration, such as `pool_mode = transaction`.
    pub fn start(postgres: &Postgres, settings: &str) -> Self {
        let folder = TempDir::with_prefix("metasrv-pgbouncer-").expect("a temporary folder can be made");
        let (address, file) = (free_address(), folder.path().join("pgbouncer.ini"));
        let port = |address: &str| address.split_once(':').expect("an address has a port").1.to_owned();
        let configuration = format!(
            "[databases]\n* = host=127.0.0.1 port={} user={OWNER}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\nauth_type = any\n{settings}\n",
            port(postgres.address()),
            port(&address)
        );
        std::fs::write(&file, configuration).expect("a temporary file can be written");
        let mut command = Command::new(tool("METASRV_TEST_PGBOUNCER"));
        command.arg(&file).current_dir("/");
        if let Some((user, group)) = unprivileged_account() {
            for path in [folder.path(), &file] {
                std::os::unix::fs::chown(path, Some(user), Some(group)).expect("root can give a file away");
            }
            command.uid(user).gid(group);
        }
        let mut process = Process::spawn(command, folder.path().join("pgbouncer.log"));
        process.wait_for_port(&address);
        Self { _process: process, address, _folder: folder }
    }

    /// Connects as the owner.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://{OWNER}@{}/{database}", self.address)
    }
}
