//! An etcd cluster.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Authority, PATIENCE, Process, free_address, tool, until};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// "filler" in base64, as etcd's JSON gateway takes keys.
const FILLER_KEY: &str = "ZmlsbGVy";
const FILLER_CHARACTERS: usize = 1 << 20;
const DEFAULT_QUOTA_BYTES: u64 = 2 << 30;

/// The program that `METASRV_TEST_ETCD` names, with no flags.
pub fn etcd_program() -> Command {
    let mut command = Command::new(tool("METASRV_TEST_ETCD"));
    // etcd 3.4 refuses to start on ARM without this.
    command.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
    command
}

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
    tls_addresses: Vec<String>,
    quota_bytes: u64,
    folder: TempDir,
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
        Self::launch(options, false)
    }

    /// Members that also listen on [`tls_addresses`](Self::tls_addresses), and demand a client certificate there.
    pub fn with_tls(mut options: EtcdOptions, authority: &Authority) -> Self {
        let own = authority.issue("etcd");
        options.flags.extend([format!("--cert-file={}", own.cert), format!("--key-file={}", own.key)]);
        options.flags.extend([format!("--trusted-ca-file={}", authority.ca), "--client-cert-auth".into()]);
        Self::launch(&options, true)
    }

    fn launch(options: &EtcdOptions, has_tls: bool) -> Self {
        let folder = TempDir::with_prefix("metasrv-etcd-").expect("a temporary folder can be made");
        let addresses: Vec<String> = (0..options.members).map(|_| free_address()).collect();
        let tls_addresses: Vec<String> = addresses.iter().filter(|_| has_tls).map(|_| free_address()).collect();
        let peers: Vec<String> = addresses.iter().map(|_| format!("http://{}", free_address())).collect();
        let cluster: Vec<String> = peers.iter().enumerate().map(|(index, peer)| format!("m{index}={peer}")).collect();
        let start = |index: usize| {
            let (name, peer, client) = (format!("m{index}"), &peers[index], format!("http://{}", addresses[index]));
            let client = tls_addresses.get(index).map_or(client.clone(), |tls| format!("{client},https://{tls}"));
            let mut command = etcd_program();
            command.args(["--name", &name, "--data-dir"]).arg(folder.path().join(&name));
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]);
            command.args(["--initial-cluster", &cluster.join(",")]);
            command.args(["--auto-compaction-mode=periodic", "--auto-compaction-retention=1m"]);
            command
                .args(options.quota_bytes.map(|bytes| format!("--quota-backend-bytes={bytes}")))
                .args(&options.flags);
            Process::spawn(command, folder.path().join(format!("{name}.log")))
        };
        let quota_bytes = options.quota_bytes.unwrap_or(DEFAULT_QUOTA_BYTES);
        let members = (0..options.members).map(start).collect();
        let mut etcd = Self { members, addresses, tls_addresses, quota_bytes, folder };
        etcd.wait_until_ready();
        etcd
    }

    /// Each member's `HOST:PORT` for clients.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    pub fn tls_addresses(&self) -> &[String] {
        &self.tls_addresses
    }

    /// `etcd://A,B,C`, to which `/PREFIX` may be added.
    pub fn url(&self) -> String {
        format!("etcd://{}", self.addresses.join(","))
    }

    /// A member's process, to kill, freeze or restart.
    pub fn member(&mut self, index: usize) -> &mut Process {
        &mut self.members[index]
    }

    /// Kills every member, deletes its data, and starts them again empty on the same addresses.
    pub fn wipe(&mut self) {
        for (index, member) in self.members.iter_mut().enumerate() {
            member.kill();
            std::fs::remove_dir_all(self.folder.path().join(format!("m{index}"))).expect("etcd's data can be removed");
        }
        self.members.iter_mut().for_each(Process::restart);
        self.wait_until_ready();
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

    /// Calls a method of etcd's JSON gateway, such as `kv/range`, until it succeeds.
    #[track_caller]
    pub fn call(&self, method: &str, body: &Value) -> Value {
        insist(&self.addresses[0], method, body)
    }

    /// Overwrites one key until etcd raises its NOSPACE alarm. Needs a small [`EtcdOptions::quota_bytes`].
    pub fn fill_quota(&self) {
        let put = json!({ "key": FILLER_KEY, "value": "A".repeat(FILLER_CHARACTERS) });
        // Stores the value again without sending it, which is many times faster.
        let repeat = json!({ "key": FILLER_KEY, "ignore_value": true });
        until(2 * PATIENCE, || {
            let _ = post(&self.addresses[0], "kv/put", &repeat).or_else(|| post(&self.addresses[0], "kv/put", &put));
            !self.alarms().is_empty()
        });
    }

    /// What an operator does about NOSPACE: compacts, defragments every member, and disarms the alarms.
    pub fn free_space(&self) {
        let first = &self.addresses[0];
        until(PATIENCE, || {
            let revision = &insist(first, "maintenance/status", &json!({}))["header"]["revision"];
            // Refused if that revision is compacted already.
            let _ = post(first, "kv/compaction", &json!({ "revision": revision, "physical": true }));
            for address in &self.addresses {
                insist(address, "maintenance/defragment", &json!({}));
            }
            for alarm in self.alarms() {
                let disarm = json!({ "action": "DEACTIVATE", "memberID": alarm["memberID"], "alarm": alarm["alarm"] });
                insist(first, "maintenance/alarm", &disarm);
            }
            // A member that was defragmented before its own compaction ended is still full.
            self.addresses.iter().all(|address| self.has_room(address)) && self.alarms().is_empty()
        });
    }

    fn has_room(&self, address: &str) -> bool {
        let status = insist(address, "maintenance/status", &json!({}));
        let bytes = status["dbSize"].as_str().and_then(|bytes| bytes.parse::<u64>().ok());
        bytes.is_some_and(|bytes| bytes < self.quota_bytes / 4 * 3)
    }

    fn alarms(&self) -> Vec<Value> {
        insist(&self.addresses[0], "maintenance/alarm", &json!({}))["alarms"].as_array().cloned().unwrap_or_default()
    }
}

/// Whether a member's metrics have this line. Unlike `/health`, they are also served under a NOSPACE alarm.
fn reports(address: &str, line: &str) -> bool {
    exchange(address, "GET /metrics HTTP/1.0\r\n\r\n", REQUEST_TIMEOUT)
        .is_ok_and(|text| text.lines().any(|found| found == line))
}

/// Calls a member's JSON gateway. `None` if it refuses or does not answer.
fn post(address: &str, method: &str, body: &Value) -> Option<Value> {
    let body = body.to_string();
    let request = format!("POST /v3/{method} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let response = exchange(address, &request, PATIENCE).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    serde_json::from_str(body).ok().filter(|_| head.split(' ').nth(1) == Some("200"))
}

#[track_caller]
fn insist(address: &str, method: &str, body: &Value) -> Value {
    let mut answer = None;
    until(PATIENCE, || {
        answer = post(address, method, body);
        answer.is_some()
    });
    answer.expect("an answer came")
}

fn exchange(address: &str, request: &str, patience: Duration) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(request.as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text).map(|_| text)
}
