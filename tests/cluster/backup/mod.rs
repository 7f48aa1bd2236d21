//! Backups, restores, and what an operator does about all that happened in between.

mod changes;
mod jobs;
mod migration;
mod procedures;
mod stores;

use metasrv_testing::Process;
use serde_json::{Value, json};

pub use self::migration::{hold_manifest, stall_migration};
use crate::harness::{Cli, Cluster, metasrv, text};

/// Returns the file's path.
pub fn back_up(cluster: &Cluster) -> String {
    let file = cluster.folder().join("meta.backup").display().to_string();
    cluster.cli().ok(&["backup", &file]);
    file
}

/// The URL of a SQLite store that does not exist yet.
pub fn new_store(cluster: &Cluster) -> String {
    let mut files = (1..).map(|number| cluster.folder().join(format!("restored{number}.db")));
    format!("sqlite:{}", files.find(|file| !file.exists()).unwrap().display())
}

/// Kills the servers, restores `file` into `store`, and starts them on that. The datanodes keep running.
pub fn restore_into(cluster: &mut Cluster, file: &str, store: &str, flags: &[&str]) {
    cluster.servers.iter_mut().for_each(|server| server.kill());
    cluster.cli().ok(&["restore", file, "--store", store]);
    let folder = cluster.folder().to_owned();
    for (number, server) in cluster.servers.iter_mut().enumerate() {
        let (mut command, address) = (metasrv(), server.address.clone());
        command.args(["server", "--store", store, "--listen", &address, "--http", &server.http, "--lease-ttl", "2s"]);
        command.args(flags);
        **server = Process::spawn(command, folder.join(format!("restored{number}.log")));
        server.wait_for_port(&address);
    }
}

/// Loses the store, restores `file`, and returns once DDL runs again.
fn restore(cluster: &mut Cluster, file: &str) {
    restore_into(cluster, file, &new_store(cluster), &[]);
    await_ddl(cluster);
}

pub fn await_ddl(cluster: &mut Cluster) {
    cluster.await_nodes();
    cluster.cli().sql("DROP TABLE IF EXISTS no_such_table");
}

fn ids(range: std::ops::Range<u64>) -> Vec<Value> {
    range.map(|id| json!({ "id": id })).collect()
}

/// The unqualified names of the poisoned tables, in order.
fn poisoned(cli: &Cli) -> Vec<String> {
    let name = |poison: &Value| text(poison, "key").replace("table/default.public.", "");
    let mut names: Vec<_> = cli.ok(&["poison", "list"]).iter().map(name).collect();
    names.sort();
    names
}

/// Each kind of finding and its table, once.
fn findings(cli: &Cli) -> Vec<String> {
    let describe = |line: &Value| format!("{} {}", text(line, "kind"), line["table"].as_str().unwrap_or("-"));
    let lines = cli.run(&["verify"]).lines();
    let kinds: std::collections::BTreeSet<_> = lines.iter().map(describe).collect();
    kinds.into_iter().map(|kind| kind.replace("default.public.", "")).collect()
}

fn dump(cli: &Cli) -> String {
    text(&cli.one(&["dump"]), "sql")
}
