//! Follows docs/upgrading.md, from the last release to this build, while a writer runs.
#![cfg(feature = "etcd")]

use std::path::Path;

use metasrv_testing::{Etcd, PATIENCE, last_release, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Kind, Member, Shards, text};
use crate::moves::Writer;

const TABLES: &str = "
    CREATE TABLE keyed (id bigint PRIMARY KEY, n bigint NOT NULL) PARTITION BY HASH (id) PARTITIONS 2;
    CREATE TABLE log (id bigint) PARTITION BY HASH (id) PARTITIONS 2;
    CREATE TABLE people (id int PRIMARY KEY, name text) PARTITION ON COLUMNS (id) (id < 5, id >= 5);
    INSERT INTO people VALUES (1, 'Ada'), (7, 'Bo');
    CREATE TABLE copies (id bigint PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2;
    CREATE SINK feed INTO copies AS SELECT id FROM keyed";
/// Several steps on each region of `people`.
const FILE: &str = "
    CREATE TABLE made_by_the_file (id int);
    ALTER TABLE people ADD greeting text;
    UPDATE people SET greeting = 'Hello, ' || name;
    ALTER TABLE people DROP name";

#[test]
#[ignore = "needs etcd, PostgreSQL and the last release: run scripts/test --long"]
fn an_upgrade_from_the_last_release_loses_no_write() {
    let etcd = Etcd::start();
    let builder = Cluster::builder().etcd(&etcd.url(), 3).program(last_release());
    let mut shards = Shards::with(builder, &[Kind::Sqlite, Kind::Postgres]);
    let cluster = &mut shards.cluster;
    let (cli, old_cli) = (cluster.cli(), cluster.cli().program(last_release()));
    old_cli.sql(TABLES);
    let writer = Writer::start(&cluster.addresses());
    let mut columns = 0;
    let mut assert_single_statements_run = |cli: &Cli| {
        columns += 1;
        writer.await_more();
        cli.sql(&format!("ALTER TABLE log ADD c{columns} int DEFAULT 0"));
        cli.sql(&format!("ALTER TABLE log ALTER c{columns} TYPE bigint"));
        writer.await_more();
    };

    old_cli.ok(&["backup", &cluster.folder().join("meta.backup").display().to_string()]);

    let leader = cluster.leader().address.clone();
    for follower in cluster.servers.iter_mut().filter(|server| server.address != leader) {
        upgrade(follower);
        assert_single_statements_run(&old_cli);
    }
    // The new leader takes over a change that the old one has begun, and that waits for a node.
    assert_eq!(cluster.leader().address, leader);
    cluster.node(1).freeze();
    let begun = old_cli.submit("ALTER TABLE people ADD n serial");
    upgrade(cluster.leader());
    cluster.node(1).thaw();
    cli.await_state(&begun, "done");
    assert_single_statements_run(&old_cli);

    for node in [1, 2] {
        assert_the_file_is_refused(&cli, node);
        assert_single_statements_run(&cli);
        upgrade(cluster.node(node));
    }
    assert_single_statements_run(&cli);
    cli.sql(FILE);
    let greeted =
        [json!({ "id": 1, "n": 1, "greeting": "Hello, Ada" }), json!({ "id": 7, "n": 2, "greeting": "Hello, Bo" })];
    assert_eq!(cli.scan("people"), greeted);

    writer.stop().check(&cli);
    let ids = |table: &str| std::collections::BTreeSet::from_iter(cli.scan(table).iter().map(|row| row["id"].as_u64()));
    let written = ids("keyed");
    until(PATIENCE, || ids("copies") == written);
    cli.assert_settles();
}

/// Stops a process, starts this build in its place, and waits until it is ready.
fn upgrade(member: &mut Member) {
    assert!(member.terminate().success());
    member.set_program(Path::new(env!("CARGO_BIN_EXE_metasrv")));
    member.restart();
    until(PATIENCE, || member.http_status("/ready") == 200);
}

fn assert_the_file_is_refused(cli: &Cli, old_node: u64) {
    let state = || -> (String, Vec<Value>) { (text(&cli.one(&["dump"]), "sql"), cli.scan("people")) };
    let before = state();
    let refused = cli.run(&["sql", FILE]).expect(1);
    assert_eq!(refused.last()["state"], "failed", "{refused}");
    refused.prints(&format!("node {old_node}"));
    assert_eq!(state(), before);
}
