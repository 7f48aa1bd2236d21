//! `node drain`, `node undrain` and what `region migrate` tells its user.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use metasrv_testing::{PATIENCE, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Running, metasrv, text};

const SCHEMA: &str = "
    CREATE TABLE events (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 6;
    CREATE TABLE metrics (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3;
    CREATE TABLE cpu (id int PRIMARY KEY) WITH (on_physical_table = 'metrics');
    CREATE TABLE mirror (id int PRIMARY KEY);
    CREATE SINK feed INTO mirror AS SELECT id FROM events;";

fn rows(ids: std::ops::Range<u64>) -> impl Iterator<Item = Value> {
    ids.map(|id| json!({ "id": id }))
}

fn node(cli: &Cli, id: u64) -> Option<Value> {
    cli.ok(&["node", "list"]).into_iter().find(|node| node["id"] == id)
}

#[test]
fn a_node_drains_under_writes_and_across_a_server_crash_and_can_then_be_removed() {
    let mut cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql(SCHEMA);
    cli.put("cpu", rows(0..30));
    let (written, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    let drain = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let deadline = std::time::Instant::now() + 2 * PATIENCE;
            while !stop.load(SeqCst) && std::time::Instant::now() < deadline {
                let first = written.load(SeqCst);
                cli.put("events", rows(first..first + 20));
                written.store(first + 20, SeqCst);
            }
        });
        until(PATIENCE, || written.load(SeqCst) > 0 || writer.is_finished());
        let drain = text(&cli.one(&["node", "drain", "1", "--no-wait"]), "procedure_id");
        cluster.servers[0].restart();
        cli.await_state(&drain, "done");
        stop.store(true, SeqCst);
        drain
    });

    let progress = &cli.procedure(&drain)["progress"];
    assert!(progress["done"] == progress["total"] && progress["done"].as_u64() >= Some(5), "{progress}");
    cli.plain().run(&["procedure", "show", &drain]).expect(0).prints(" moves").prints("off node 1");
    cli.sql("CREATE TABLE later (id int) PARTITION BY HASH (id) PARTITIONS 3");
    let drained = node(&cli, 1).unwrap();
    assert_eq!((&drained["drained"], &drained["regions"]), (&json!(true), &json!(0)));
    assert_ne!(cli.one(&["job", "list"])["node"], 1);

    assert_eq!(cli.one(&["node", "remove", "1"])["warnings"], json!([]));
    cluster.node(1).kill();
    assert_eq!(node(&cli, 1), None);
    let count = written.into_inner();
    cli.put("events", rows(count..count + 20));
    assert_eq!((cli.scan("events").len() as u64, cli.scan("cpu").len()), (count + 20, 30));
    until(PATIENCE, || cli.scan("mirror") == cli.scan("events"));
    cli.assert_settles();
}

#[test]
fn a_drained_node_takes_a_region_only_once_it_is_undrained() {
    let cluster = Cluster::builder().nodes(2).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY)");
    cli.put("t", rows(0..3));
    let region = cli.one(&["region", "list", "t"])["id"].to_string();
    let migrate = ["region", "migrate", &region, "--to", "1"];
    cli.run(&migrate).expect(1).says("already on node 1");
    cli.run(&["region", "migrate", &region]).expect(2).says("--to");

    assert_eq!(cli.one(&["node", "drain", "1"])["state"], "done");
    assert_eq!(cli.run(&["node", "drain", "2"]).expect(1).says("no other node").last()["state"], "failed");
    cli.run(&migrate).expect(1).says("metasrv node undrain 1");

    cli.ok(&["node", "undrain", "1"]);
    let moved = cli.procedure(&text(&cli.one(&migrate), "procedure_id"));
    assert_eq!(moved["activity"], "3 rows copied from node 2 to node 1");
    assert_eq!((&cli.one(&["region", "list", "t"])["node"], cli.scan("t").len()), (&json!(1), 3));
    cli.assert_settles();
}

#[test]
fn dev_goes_on_without_a_removed_node_and_starts_again_without_it() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let mut command = metasrv();
        command.current_dir(folder.path()).args(["dev", "--json", "--listen", "0", "--http", "0", "--datanodes", "2"]);
        let mut dev = Running::start(command, b"");
        dev.await_output("\"address\"");
        let address = text(&serde_json::from_str(&dev.stdout()).unwrap(), "address");
        (dev, Cli::new(&address))
    };
    let (mut dev, cli) = start();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    cli.ok(&["node", "drain", "1"]);
    cli.ok(&["node", "remove", "1"]);
    dev.await_output("node 1 was removed");
    assert_eq!(cli.scan("t").len(), 1);
    drop(dev);

    let (_dev, cli) = start();
    assert_eq!((&cli.one(&["node", "list"])["id"], cli.scan("t").len()), (&json!(2), 1));
}
