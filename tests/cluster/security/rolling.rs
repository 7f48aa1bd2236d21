//! A rolling restart of every process, with TLS and tokens on, under load.
#![cfg(feature = "etcd")]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};

use metasrv_testing::{Etcd, EtcdOptions, PATIENCE, until};
use serde_json::json;

use super::{https, status};
use crate::harness::{Cli, Cluster, Keys};

/// Runs commands, each of which must succeed, until it is stopped or dropped.
struct Load {
    commands: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<usize>>,
}

impl Load {
    fn start(cli: Cli, name: &'static str) -> Self {
        let (commands, stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let (count, stopped) = (commands.clone(), stop.clone());
        let thread = thread::spawn(move || {
            let mut rounds = 0;
            while !stopped.load(SeqCst) {
                let table = format!("{name}{rounds}");
                let steps: [&dyn Fn(); 5] = [
                    &|| {
                        drop(cli.sql(&format!(
                            "CREATE TABLE {table} (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3"
                        )))
                    },
                    &|| cli.put(&table, (0..6).map(|id| json!({ "id": id }))),
                    &|| drop(cli.sql(&format!("ALTER TABLE {table} ADD n int DEFAULT 7"))),
                    &|| assert_eq!(cli.scan(&table), (0..6).map(|id| json!({ "id": id, "n": 7 })).collect::<Vec<_>>()),
                    &|| drop(cli.sql(&format!("ALTER TABLE {table} RENAME TO kept_{table}"))),
                ];
                for step in steps {
                    step();
                    count.fetch_add(1, SeqCst);
                }
                rounds += 1;
            }
            rounds
        });
        Self { commands, stop, thread: Some(thread) }
    }

    /// Waits until a command that starts from now on has succeeded.
    fn await_progress(&self) {
        let before = self.commands.load(SeqCst);
        until(2 * PATIENCE, || {
            assert!(!self.thread.as_ref().unwrap().is_finished(), "a request failed");
            self.commands.load(SeqCst) >= before + 2
        });
    }

    /// Returns how many tables it made.
    fn finish(mut self) -> usize {
        self.stop.store(true, SeqCst);
        self.thread.take().unwrap().join().expect("no request fails")
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
    }
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn a_rolling_restart_of_every_process_fails_no_request() {
    let keys = Keys::generate();
    let mut etcd = Etcd::with_tls(EtcdOptions { members: 3, ..EtcdOptions::default() }, &keys.authority);
    let (members, own) = (etcd.tls_addresses().join(","), &keys.identity);
    let store = format!("etcd://{members}?cacert={}&cert={}&key={}", keys.authority.ca, own.cert, own.key);
    let mut cluster = Cluster::builder().etcd(&store, 3).secured(&keys).start();
    let loads = ["a", "b"].map(|name| Load::start(cluster.cli(), name));
    let await_progress = || loads.iter().for_each(Load::await_progress);

    for _ in 0..if metasrv_testing::long() { 10 } else { 1 } {
        for member in 0..3 {
            await_progress();
            etcd.member(member).terminate();
            await_progress();
            etcd.member(member).restart();
            etcd.wait_until_ready();
        }
        for server in &mut cluster.servers {
            assert!(server.terminate().success());
            await_progress();
            server.restart();
            until(PATIENCE, || status(&https(&server.http, &keys, None, &["GET /ready"])) == 200);
        }
        for node in &mut cluster.nodes {
            assert!(node.terminate().success());
            node.restart();
            await_progress();
        }
    }

    let tables: usize = loads.into_iter().map(Load::finish).sum();
    let cli = cluster.cli();
    cli.assert_settles();
    assert_eq!(cli.ok(&["table", "list"]).len(), tables);
    assert!(cli.ok(&["procedure", "list"]).iter().all(|procedure| procedure["state"] == "done"));
}
