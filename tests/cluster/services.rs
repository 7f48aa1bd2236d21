//! `server`, `datanode` and `dev` as processes.

use metasrv_testing::{PATIENCE, Signal, until};
use serde_json::json;

use crate::harness::{Cli, Cluster, Outcome, Running, metasrv, text};

#[test]
fn processes_report_health_and_stop_cleanly_on_sigterm() {
    let mut cluster = Cluster::builder().nodes(1).start();
    cluster.cli().sql("CREATE TABLE t (id int)");
    assert_eq!(cluster.servers[0].http_status("/health"), 200);
    assert_eq!(cluster.nodes[0].http_status("/health"), 200);
    until(PATIENCE, || cluster.servers[0].http_status("/ready") == 200);

    let mut watch = cluster.cli().spawn(&["procedure", "watch"]);
    watch.await_output("Watching");
    assert!(cluster.servers[0].terminate().success());
    assert!(cluster.nodes[0].terminate().success());

    cluster.heal();
    assert_eq!(cluster.cli().one(&["table", "list"])["name"], "t");
}

#[test]
fn data_that_belongs_to_another_process_is_refused() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let store = format!("sqlite:{}", cluster.folder().join("meta.db").display());
    cluster.cli().run(&["server", "--store", &store, "--listen", "0", "--http", "0"]).expect(1).says("meta.db");

    cluster.node(1).kill();
    let engine = format!("sqlite:{}", cluster.folder().join("node1").display());
    cluster.cli().run(&["datanode", "--id", "2", "--engine", &engine]).expect(1).says("node 1");
}

#[test]
fn a_taken_port_names_the_flag() {
    let (folder, taken) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = metasrv();
    command.current_dir(folder.path()).args([
        "dev",
        "--http",
        "0",
        "--listen",
        &taken.local_addr().unwrap().to_string(),
    ]);
    Outcome::of(command).expect(1).says("--listen");
}

#[test]
fn dev_keeps_its_tables_and_rows_across_kill_9() {
    let folder = tempfile::tempdir().unwrap();
    let command = |datanodes| {
        let mut command = metasrv();
        command.current_dir(folder.path()).args([
            "dev",
            "--json",
            "--listen",
            "0",
            "--http",
            "0",
            "--datanodes",
            datanodes,
        ]);
        command
    };
    let start = || {
        let mut dev = Running::start(command("2"), b"");
        dev.await_output("\"address\"");
        let address = text(&serde_json::from_str(&dev.stdout()).unwrap(), "address");
        assert!(address.starts_with("127.0.0.1:"));
        (dev, Cli::new(&address))
    };
    let (dev, cli) = start();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2");
    let rows: Vec<_> = (0..8).map(|id| json!({ "id": id })).collect();
    cli.put("t", rows.clone());
    drop(dev);

    Outcome::of(command("1")).expect(2).says("--datanodes 2");
    let (mut dev, cli) = start();
    assert_eq!(cli.scan("t"), rows);
    cli.assert_settles();
    dev.signal(Signal::INT);
    dev.finish().expect(0);
}
