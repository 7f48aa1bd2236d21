//! Runs what a deployment would run, as processes. Each host becomes a loopback address, and each mount a folder.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use metasrv_testing::{PATIENCE, Process, etcd_program, until};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::repository;
use crate::harness::{Outcome, Running, metasrv};

/// A container, or a systemd service.
#[derive(Default)]
pub(super) struct Unit {
    pub host: String,
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// A path as the unit sees it, and the folder of the site that stands for it.
    pub mounts: Vec<(String, String)>,
    /// Commands that succeed once it is ready.
    pub probes: Vec<Vec<String>>,
}

pub(super) struct Site {
    processes: Vec<Process>,
    hosts: Vec<String>,
    /// The first three parts of its addresses.
    network: String,
    /// Last, so that it outlives the processes.
    folder: TempDir,
}

impl Site {
    pub fn new(hosts: impl IntoIterator<Item = String>) -> Self {
        // The ports are the deployment's own, so each site needs addresses that nothing else has.
        static SITES: AtomicU32 = AtomicU32::new(0);
        let number = std::process::id() * 4 + SITES.fetch_add(1, Ordering::Relaxed);
        let network = format!("127.{}.{}", 1 + number / 256 % 254, number % 256);
        Self {
            processes: Vec::new(),
            hosts: hosts.into_iter().collect(),
            network,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn address(&self, host: &str) -> String {
        format!("{}.{}", self.network, 1 + self.hosts.iter().position(|known| known == host).unwrap())
    }

    /// Runs deploy/credentials for every host, into the site's folder.
    pub fn make_credentials(&self) {
        let mut command = Command::new(repository("deploy/credentials"));
        command.arg(self.folder()).args(self.hosts.iter().map(|host| self.address(host)));
        Outcome::of(command).expect(0);
    }

    /// Puts the site's addresses and folders in place of the unit's, in one pass.
    fn localize(&self, unit: &Unit, text: &str) -> String {
        let mut pairs: Vec<(&str, String)> =
            self.hosts.iter().map(|host| (host.as_str(), self.address(host))).collect();
        pairs.extend(["0.0.0.0", "localhost"].map(|name| (name, self.address(&unit.host))));
        pairs.extend(
            unit.mounts.iter().map(|(path, name)| (path.as_str(), self.folder().join(name).display().to_string())),
        );
        pairs.sort_by_key(|(from, _)| Reverse(from.len()));
        let (mut rest, mut local) = (text, String::new());
        while let Some(next) = rest.chars().next() {
            let found = pairs.iter().find(|(from, _)| rest.starts_with(from));
            local.push_str(found.map_or(&rest[..next.len_utf8()], |(_, to)| to));
            rest = &rest[found.map_or(next.len_utf8(), |(from, _)| from.len())..];
        }
        for (before, after) in local.split([',', '/']).filter_map(|word| word.rsplit_once(':')) {
            let is_address = after.starts_with(|first: char| first.is_ascii_digit());
            assert!(!is_address || before.contains(&self.network), "{text} names a host that is not deployed");
        }
        local
    }

    /// A command in the unit's environment.
    pub fn command(&self, unit: &Unit, words: &[String]) -> Command {
        let mut command = match words[0].rsplit('/').next().unwrap() {
            "metasrv" => metasrv(),
            "etcd" => etcd_program(),
            "metasrv-credentials" => Command::new(repository("deploy/credentials")),
            other => Command::new(other),
        };
        unit.mounts.iter().for_each(|(_, name)| std::fs::create_dir_all(self.folder().join(name)).unwrap());
        command.args(words[1..].iter().map(|word| self.localize(unit, word)));
        command.envs(unit.env.iter().map(|(name, value)| (name, self.localize(unit, value))));
        command
    }

    /// Starts all at once, and waits until every probe succeeds.
    pub fn start(&mut self, units: &[Unit]) {
        assert_eq!(units.len(), 9);
        for (number, unit) in units.iter().enumerate() {
            let log = self.folder().join(format!("{number}-{}.log", unit.host));
            self.processes.push(Process::spawn(self.command(unit, &unit.command), log));
        }
        for (number, unit) in units.iter().enumerate() {
            for probe in &unit.probes {
                let mut probe = self.command(unit, probe);
                self.processes[number].wait_until(|| probe.output().unwrap().status.success());
            }
        }
    }

    /// `HOST:PORT,...` of the servers, as the datanodes are told them.
    pub fn servers(&self, units: &[Unit]) -> String {
        let told = |unit: &Unit| unit.env.iter().find(|(name, _)| name == "METASRV_SERVER").cloned();
        self.localize(&units[0], &units.iter().find_map(told).unwrap().1)
    }
}

/// Demands that the cluster serves its admin, and that neither it nor its etcd serves anyone without credentials.
pub(super) fn assert_serves_securely(servers: &str, etcd: &str, credentials: &Path) {
    let run = |token: Option<PathBuf>, words: &[&str], input: &str| {
        let mut command = metasrv();
        command.args(["--json", "--server", servers, "--tls-server-name", "metasrv", "--tls-ca"]);
        command.arg(credentials.join("admin/ca.crt")).args(words).envs(token.map(|file| ("METASRV_TOKEN_FILE", file)));
        Running::start(command, input.as_bytes()).finish()
    };
    let token = |holder: &str| Some(credentials.join(holder).join("token"));
    let alive = |nodes: Vec<Value>| nodes.iter().filter(|node| node["alive"] == true).count();
    until(PATIENCE, || alive(run(token("admin"), &["node", "list"], "").lines()) == 3);
    let create = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3";
    run(token("admin"), &["sql", create], "").expect(0);
    run(token("writer"), &["rows", "put", "t"], r#"{"id": 1}"#).expect(0);
    assert_eq!(run(token("reader"), &["rows", "scan", "t"], "").expect(0).lines(), [json!({"id": 1})]);
    run(token("reader"), &["sql", "DROP TABLE t"], "").expect(1).says("read-only");
    run(token("writer"), &["sql", "DROP TABLE t"], "").expect(1).says("read-write");
    run(token("prometheus"), &["rows", "scan", "t"], "").expect(1).says("has the role metrics");
    run(None, &["table", "list"], "").expect(1).says("token");

    let etcd_serves = |certificate: Option<&str>| {
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--noproxy", "*", "--cacert", "etcd/ca.crt", &format!("https://{etcd}/version")]);
        curl.args(
            certificate
                .iter()
                .flat_map(|name| ["--cert".into(), format!("{name}.crt"), "--key".into(), format!("{name}.key")]),
        );
        curl.current_dir(credentials).output().unwrap().status.success()
    };
    assert_eq!([Some("server/etcd"), Some("datanode/tls"), None].map(etcd_serves), [true, false, false]);
}
