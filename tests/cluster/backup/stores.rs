//! The file, and the stores that it comes from and goes to.

use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use metasrv_ddl::procedure::Clock;
use metasrv_kv::Store;
use metasrv_kv::testing::{CallKind, Fault, FaultyBackend};
use metasrv_testing::{Etcd, PATIENCE, Postgres, Signal, free_address, until};
use serde_json::json;

use super::{await_ddl, back_up, dump, ids, new_store, restore, restore_into};
use crate::harness::{Cluster, Outcome, metasrv, text};

const SCHEMA: &str =
    "CREATE TABLE t (id serial PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 4; CREATE DATABASE other";

#[test]
#[ignore = "needs etcd and PostgreSQL: run scripts/test"]
fn a_cluster_whose_etcd_is_wiped_comes_back_and_moves_through_every_store() {
    let mut etcd = Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 1).start();
    let cli = cluster.cli();
    // The comment makes values that the store keeps in parts.
    cli.stdin(format!("{SCHEMA}; COMMENT ON TABLE t IS '{}'", "long ".repeat(13_100))).ok(&["sql", "-"]);
    cli.put("t", ids(100..120));
    let mut file = back_up(&cluster);
    cli.run(&["restore", &file, "--store", &etcd.url()]).expect(1).says("in use by the server");

    // The server finds the empty store and makes a new cluster in it, which the datanodes must outlive.
    etcd.wipe();
    until(PATIENCE, || cluster.nodes.iter().all(|node| node.log().contains("metasrv restore FILE")));
    assert!(cluster.servers[0].terminate().success());
    let postgres = Postgres::shared();
    let on_postgres = postgres.url(&postgres.create_database());
    let stores = [etcd.url(), new_store(&cluster), on_postgres, format!("{}/again", etcd.url())];
    for (round, store) in stores.iter().enumerate() {
        restore_into(&mut cluster, &file, store, &[]);
        await_ddl(&mut cluster);
        cli.assert_settles();
        assert!(dump(&cli).contains(&"long ".repeat(13_100)));
        cli.put("t", [json!({})]);
        assert_eq!(cli.scan("t").len(), 21 + round);
        cli.sql(&format!("ALTER TABLE t ADD c{round} int; CREATE TABLE t{round} (id int)"));
        file = back_up(&cluster);
    }
    assert!(cluster.nodes.iter_mut().all(|node| node.is_running()));
}

#[test]
fn a_backup_taken_while_ddl_runs_shows_one_moment() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    let mut load = cli.spawn(&["bench", "create-table", "--clients", "8", "--seconds", "60"]);
    // Enough for the backup to read many pages.
    until(PATIENCE, || cli.ok(&["table", "list"]).len() > 300);
    let file = back_up(&cluster);
    load.signal(Signal::KILL);

    restore(&mut cluster, &file);
    let procedures = cli.ok(&["procedure", "list"]);
    let creates = |state: &str| {
        let is_counted =
            |it: &&serde_json::Value| it["type"] == "metasrv-procedure::CreateTable" && it["state"] == state;
        procedures.iter().filter(is_counted).map(|procedure| text(procedure, "id")).collect::<Vec<_>>()
    };
    let (done, paused) = (creates("done"), creates("paused"));
    assert_eq!(cli.ok(&["table", "list"]).len(), done.len(), "the catalog and history are of different moments");
    for id in &paused {
        cli.ok(&["procedure", "resume", id]);
        cli.await_state(id, "done");
    }
    assert_eq!(cli.ok(&["table", "list"]).len(), done.len() + paused.len());
    assert!(cli.run(&["verify"]).lines().iter().all(|finding| finding["kind"] == "orphan"));
}

#[test]
fn a_bad_file_or_store_is_refused_before_anything_is_written() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql(SCHEMA);
    let file = back_up(&cluster);
    assert_eq!(Path::new(&file).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(cli.one(&["backup", &file])["tables"], 1);
    let own = cluster.folder().join("meta.db").display().to_string();
    cli.run(&["backup", &own]).expect(1).says("is not a backup");

    let (whole, store) = (std::fs::read(&file).unwrap(), new_store(&cluster));
    let mut flipped = whole.clone();
    flipped[whole.len() - 40] ^= 1;
    let newer = [b"metasrv backup 2", &whole[16..]].concat();
    for (content, needle) in [
        (&whole[..whole.len() / 2], "truncated"),
        (&whole[..whole.len() - 1], "truncated"),
        (&flipped[..], "checksum"),
        (&newer[..], "newer build"),
        (&b""[..], "not a metasrv backup"),
    ] {
        cli.run(&["restore", &cluster.file("bad", content), "--store", &store]).expect(1).says(needle);
        assert_eq!(new_store(&cluster), store, "the store was created");
    }
    let own_store = format!("sqlite:{own}");
    cli.run(&["restore", &file, "--store", &own_store]).expect(1).says("in use");
    cluster.servers[0].terminate();
    let content = |path: &str| {
        let store = rusqlite::Connection::open(path).unwrap();
        let query = "SELECT (SELECT term FROM election) || group_concat(hex(key) || hex(value)) FROM entry";
        store.query_row(query, [], |row| row.get::<_, String>(0)).unwrap()
    };
    let before = content(&own);
    cli.run(&["restore", &file, "--store", &own_store]).expect(1).says("not empty");
    assert!(content(&own) == before);
}

#[test]
fn a_restore_that_stops_at_any_write_is_never_served_and_can_be_run_again() {
    let mut cluster = Cluster::builder().nodes(1).start();
    cluster.cli().sql(SCHEMA);
    let (file, url) = (back_up(&cluster), new_store(&cluster));
    let (runtime, clock) = (tokio::runtime::Runtime::new().unwrap(), Clock::new(SystemTime::now));
    // Each round starts on what the one before it left.
    let stop_at = |url: &str, last: usize| {
        let (reached, mut stop) = tokio::sync::mpsc::unbounded_channel();
        let mut commits = 0;
        let script = move |call: &metasrv_kv::testing::Call| {
            commits += usize::from(call.kind == CallKind::Commit);
            if call.kind == CallKind::Commit && commits > last && reached.send(()).is_ok() {
                Fault::HangBefore
            } else {
                Fault::None
            }
        };
        let store = async { Ok(Store::new(Arc::new(FaultyBackend::new(Store::open(url).await?.backend(), script)))) };
        runtime.block_on(async {
            tokio::select! {
                biased;
                Some(()) = stop.recv() => true,
                ended = metasrv_ddl::restore_backup(Cursor::new(std::fs::read(&file).unwrap()), store, &clock) => ended.map(|_| false).unwrap(),
            }
        })
    };
    let scratch = format!("sqlite:{}", cluster.folder().join("scratch.db").display());
    let writes = (1..).find(|last| !stop_at(&scratch, *last)).unwrap();
    assert!(writes > 2);
    for last in 1..writes {
        assert!(stop_at(&url, last));
        let mut server = metasrv();
        server.args(["server", "--store", &url, "--listen", &free_address(), "--http", &free_address()]);
        Outcome::of(server).expect(1).says("did not finish");
    }
    restore_into(&mut cluster, &file, &url, &[]);
    await_ddl(&mut cluster);
    assert_eq!(cluster.cli().ok(&["table", "list"]).len(), 1);
    cluster.cli().assert_settles();
}
