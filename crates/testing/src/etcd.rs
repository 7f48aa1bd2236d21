//! An etcd cluster.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::{PATIENCE, Process, free_address, tool, until};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// How to start an [`Etcd`].
#[derive(Clone, Debug)]
pub struct EtcdOptions {
    pub members: usize,
    /// In place of the default of 2 GiB.
    pub quota_bytes: Option<u64>,
    /// More flags for every member.
    pub flags: Vec<String>,
}

impl Default for EtcdOptions {
    fn default() -> Self {
        Self { members: 1, quota_bytes: None, flags: Vec::new() }
    }
}

/// Stock etcd with periodic compaction, from the program that `METASRV_TEST_ETCD` names.
pub struct Etcd {
    members: Vec<Process>,
    addresses: Vec<String>,
    _folder: TempDir,
}

impl Etcd {
    /// One member, ready to serve.
    pub fn start() -> Self {
        Self::with(&EtcdOptions::default())
    }

    /// Three members, ready to serve.
    pub fn cluster() -> Self {
        Self::with(&EtcdOptions { members: 3, ..EtcdOptions::default() })
    }

    pub fn with(options: &EtcdOptions) -> Self {
        let folder = TempDir::with_prefix("metasrv-etcd-").expect("a temporary folder can be made");
        let addresses: Vec<String> = (0..options.members).map(|_| free_address()).collect();
        let peers: Vec<String> = addresses.iter().map(|_| format!("http://{}", free_address())).collect();
        let cluster: Vec<String> = peers.iter().enumerate().map(|(index, peer)| format!("m{index}={peer}")).collect();
        let start = |index: usize| {
            let (name, peer, client) = (format!("m{index}"), &peers[index], format!("http://{}", addresses[index]));
            let mut command = Command::new(tool("METASRV_TEST_ETCD"));
            command.args(["--name", &name, "--data-dir"]).arg(folder.path().join(&name));
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]);
            command.args(["--initial-cluster", &cluster.join(",")]);
            command.args(["--auto-compaction-mode=periodic", "--auto-compaction-retention=1m"]);
            command
                .args(options.quota_bytes.map(|bytes| format!("--quota-backend-bytes={bytes}")))
                .args(&options.flags);
            // etcd 3.4 refuses to start on ARM without this.
            command.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
            Process::spawn(command, folder.path().join(format!("{name}.log")))
        };
        let mut etcd = Self { members: (0..options.members).map(start).collect(), addresses, _folder: folder };
        etcd.wait_until_ready();
        etcd
    }

    /// Each member's `HOST:PORT` for clients.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// `etcd://A,B,C`, to which `/PREFIX` may be added.
    pub fn url(&self) -> String {
        format!("etcd://{}", self.addresses.join(","))
    }

    /// A member's process, to kill, freeze or restart.
    pub fn member(&mut self, index: usize) -> &mut Process {
        &mut self.members[index]
    }

    /// Waits until every member, all of which must be running, knows etcd's leader.
    pub fn wait_until_ready(&mut self) {
        for (member, address) in self.members.iter_mut().zip(&self.addresses) {
            member.wait_until(|| reports(address, "etcd_server_has_leader 1"));
        }
    }

    /// The index of the member that is etcd's own leader, once there is one.
    pub fn leader(&self) -> usize {
        let mut leader = None;
        until(PATIENCE, || {
            leader = self.addresses.iter().position(|address| reports(address, "etcd_server_is_leader 1"));
            leader.is_some()
        });
        leader.expect("a leader was found")
    }
}

/// Whether a member's metrics have this line. Unlike `/health`, they are also served under a NOSPACE alarm.
fn reports(address: &str, line: &str) -> bool {
    let metrics = || -> std::io::Result<String> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut text = String::new();
        stream.read_to_string(&mut text).map(|_| text)
    };
    metrics().is_ok_and(|text| text.lines().any(|found| found == line))
}
