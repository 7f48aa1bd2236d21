//! Starts clusters of real processes, and drives them through the command line.
//!
//! Every call blocks, and panics on failure. A [`Cluster`] stops its processes and removes its files when it is dropped.

mod cli;
mod guide;
mod keys;
mod shards;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use metasrv_testing::{PATIENCE, Process, Proxy, free_address, last_release, until};
use serde_json::Value;
use tempfile::TempDir;

pub use self::cli::{Cli, LIVE_STATES, Outcome, Running};
pub use self::guide::follow_guide;
pub use self::keys::Keys;
pub(crate) use self::shards::on_both_engines;
pub use self::shards::{Kind, Region, Shards};

/// Whether scripts/record-fixtures is running. The binary under test is then the last release's.
pub fn is_recording() -> bool {
    std::env::var_os("METASRV_RECORD_FIXTURES").is_some()
}

/// The binary under test, without the settings of whoever runs the tests.
pub fn metasrv() -> Command {
    command_of(&program_under_test())
}

/// The same, started by a shell once that has run `setup`, such as `umask 000`.
pub fn metasrv_after(setup: &str) -> Command {
    let mut command = command_of(Path::new("sh"));
    command.args(["-c", &format!(r#"{setup} && exec "$0" "$@""#)]).arg(program_under_test());
    command
}

fn program_under_test() -> PathBuf {
    if is_recording() { last_release() } else { env!("CARGO_BIN_EXE_metasrv").into() }
}

fn command_of(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"METASRV_") && name != "METASRV_LOG" {
            command.env_remove(name);
        }
    }
    command
}

/// Where a datanode keeps its regions.
#[derive(Clone, Debug)]
pub enum Engine {
    /// In a new folder.
    Sqlite,
    /// In the database at this URL.
    Postgres(String),
}

/// What a cluster is made of. By default: one server on SQLite, and three SQLite datanodes.
#[derive(Clone, Debug)]
pub struct Builder {
    program: PathBuf,
    stores: Vec<String>,
    engines: Vec<Engine>,
    server_flags: Vec<String>,
    node_flags: Vec<String>,
    client_flags: Vec<String>,
    proxied: bool,
}

impl Builder {
    /// This many servers on one `etcd://` URL.
    pub fn etcd(self, url: &str, servers: usize) -> Self {
        self.stores(vec![url.to_owned(); servers])
    }

    /// A server for each store URL, so that each may reach etcd through proxies of its own.
    pub fn stores(mut self, urls: impl IntoIterator<Item = String>) -> Self {
        self.stores = urls.into_iter().collect();
        self
    }

    /// Servers and datanodes run this binary, in place of the one under test.
    pub fn program(self, program: PathBuf) -> Self {
        Self { program, ..self }
    }

    /// This many SQLite datanodes.
    pub fn nodes(self, count: usize) -> Self {
        self.engines(vec![Engine::Sqlite; count])
    }

    /// A datanode for each engine, numbered from 1.
    pub fn engines(mut self, engines: impl IntoIterator<Item = Engine>) -> Self {
        self.engines = engines.into_iter().collect();
        self
    }

    /// More flags for every server. `--lease-ttl` is 2s unless it is among them.
    pub fn server_flags(mut self, flags: &[&str]) -> Self {
        self.server_flags.extend(flags.iter().map(ToString::to_string));
        self
    }

    /// Puts a [`Proxy`] in front of every server and datanode, so that its connections can be cut.
    pub fn proxied(mut self) -> Self {
        self.proxied = true;
        self
    }

    /// Turns on mutual TLS and tokens. The cluster's command line has an admin token.
    pub fn secured(mut self, keys: &Keys) -> Self {
        self.server_flags.extend(keys.service_flags("meta"));
        (self.node_flags, self.client_flags) = (keys.service_flags("nodes"), keys.client_flags("ann"));
        self
    }

    /// Returns once there is a leader and every datanode is alive.
    pub fn start(self) -> Cluster {
        let mut cluster = self.spawn();
        cluster.await_nodes();
        cluster
    }

    /// Returns once every process listens.
    pub fn spawn(mut self) -> Cluster {
        let folder = tempfile::Builder::new().prefix("metasrv-test-").tempdir().unwrap();
        if self.stores.is_empty() {
            self.stores.push(format!("sqlite:{}", folder.path().join("meta.db").display()));
        }
        let mut cluster = Cluster {
            program: self.program,
            servers: Vec::new(),
            nodes: Vec::new(),
            node_flags: self.node_flags,
            client_flags: self.client_flags,
            proxied: self.proxied,
            folder,
        };
        for (number, store) in (1..).zip(&self.stores) {
            let mut command = command_of(&cluster.program);
            command.args(["server", "--store", store]).args(&self.server_flags).env("METASRV_LEASE_TTL", "2s");
            // Most tests expect a drop to free its regions at once.
            command.env("METASRV_KEEP_DROPPED", "0");
            let server = cluster.spawn(command, &format!("server{number}"), str::to_owned);
            cluster.servers.push(server);
        }
        for engine in &self.engines {
            cluster.add_node(engine);
        }
        cluster
    }
}

/// A server or a datanode. It is also its [`Process`], to kill, freeze or signal.
pub struct Member {
    process: Process,
    /// The address behind its proxy.
    pub listen: String,
    proxy: Option<Proxy>,
    /// The address that it advertises.
    pub address: String,
    pub http: String,
}

impl Member {
    /// Kills it if it runs, starts it again on the same data and addresses, and waits until it listens.
    pub fn restart(&mut self) {
        self.process.restart();
        self.process.wait_for_port(&self.listen);
    }

    /// Needs [`Builder::proxied`].
    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().expect("the cluster was built with proxied()")
    }

    /// The status code of a GET on its HTTP port.
    pub fn http_status(&self, path: &str) -> u16 {
        let response = self.http_get(path);
        response.split(' ').nth(1).and_then(|code| code.parse().ok()).unwrap_or_else(|| panic!("not HTTP: {response}"))
    }

    /// The whole response to a GET on its HTTP port.
    pub fn http_get(&self, path: &str) -> String {
        http_get(&self.http, path)
    }
}

/// The whole response to a GET.
pub fn http_get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

impl Deref for Member {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Member {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

pub struct Cluster {
    pub servers: Vec<Member>,
    /// Node `n` is at index `n - 1`.
    pub nodes: Vec<Member>,
    program: PathBuf,
    node_flags: Vec<String>,
    client_flags: Vec<String>,
    proxied: bool,
    /// Last, so that it outlives the processes.
    folder: TempDir,
}

impl Cluster {
    pub fn builder() -> Builder {
        Builder {
            program: program_under_test(),
            stores: Vec::new(),
            engines: vec![Engine::Sqlite; 3],
            server_flags: Vec::new(),
            node_flags: Vec::new(),
            client_flags: Vec::new(),
            proxied: false,
        }
    }

    pub fn start() -> Self {
        Self::builder().start()
    }

    /// The command line, pointed at every server. It borrows nothing, so threads may use it while processes are killed.
    pub fn cli(&self) -> Cli {
        Cli::new(&self.addresses()).flags(&self.client_flags)
    }

    /// The servers, as `--server` takes them.
    pub fn addresses(&self) -> String {
        self.servers.iter().map(|server| server.address.as_str()).collect::<Vec<_>>().join(",")
    }

    /// Holds `meta.db`, `node1/`, `node2/`..., `sinks/` and the logs. It is also the secrets folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file into the cluster's folder, and returns its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path: PathBuf = self.folder().join(name);
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    pub fn node(&mut self, id: u64) -> &mut Member {
        &mut self.nodes[id as usize - 1]
    }

    /// The server that leads, once one does.
    pub fn leader(&mut self) -> &mut Member {
        let leader = self.cli().one(&["leader", "show"]);
        self.servers.iter_mut().find(|server| leader["address"] == server.address).expect("the leader is a member")
    }

    /// Starts one more datanode, and returns its id once it listens.
    pub fn add_node(&mut self, engine: &Engine) -> u64 {
        self.add_node_behind(engine, str::to_owned)
    }

    /// Like [`Self::add_node`]. `front` gets the node's address, and returns the address that others are to call.
    pub fn add_node_behind(&mut self, engine: &Engine, front: impl FnOnce(&str) -> String) -> u64 {
        let id = self.nodes.len() as u64 + 1;
        let engine = match engine {
            Engine::Sqlite => format!("sqlite:{}", self.folder().join(format!("node{id}")).display()),
            Engine::Postgres(url) => url.clone(),
        };
        let mut command = command_of(&self.program);
        command.args(["datanode", "--id", &id.to_string(), "--server", &self.addresses(), "--engine", &engine]);
        command.arg("--sink-dir").arg(self.folder().join("sinks")).arg("--secrets-dir").arg(self.folder());
        command.args(&self.node_flags);
        let node = self.spawn(command, &format!("node{id}"), front);
        self.nodes.push(node);
        id
    }

    /// Waits until the leader counts as many datanodes alive as are running.
    pub fn await_nodes(&mut self) {
        let (cli, running) =
            (self.cli(), self.nodes.iter_mut().filter_map(|node| node.is_running().then_some(())).count());
        until(PATIENCE, || {
            cli.run(&["node", "list"]).lines().iter().filter(|node| node["alive"] == true).count() == running
        });
    }

    /// Thaws, reconnects and restarts whatever needs it, and waits until every datanode is alive.
    pub fn heal(&mut self) {
        for member in self.servers.iter_mut().chain(&mut self.nodes) {
            member.proxy.iter().for_each(Proxy::heal);
            member.thaw();
            if !member.is_running() {
                member.restart();
            }
        }
        self.await_nodes();
    }

    fn spawn(&self, mut command: Command, name: &str, front: impl FnOnce(&str) -> String) -> Member {
        let (listen, http) = (free_address(), free_address());
        let proxy = self.proxied.then(|| Proxy::start(&listen));
        let address = front(proxy.as_ref().map_or(listen.as_str(), Proxy::address));
        command.args(["--listen", &listen, "--http", &http, "--advertise", &address]);
        let mut process = Process::spawn(command, self.folder().join(format!("{name}.log")));
        process.wait_for_port(&listen);
        Member { process, listen, proxy, address, http }
    }
}

/// One text field of each JSON line.
pub fn texts(lines: &[Value], field: &str) -> Vec<String> {
    lines.iter().map(|line| text(line, field)).collect()
}

#[track_caller]
pub fn text(line: &Value, field: &str) -> String {
    line[field].as_str().unwrap_or_else(|| panic!("no text field {field} in {line}")).to_owned()
}
