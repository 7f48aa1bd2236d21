//! A backup that was taken in the middle of a migration.

use metasrv_testing::{PATIENCE, until};
use rusqlite::Connection;
use serde_json::Value;

use super::{back_up, findings, ids, poisoned, restore};
use crate::harness::{Cli, Cluster, Engine, text};

/// Until the connection is dropped, a SQLite datanode answers questions and changes no region.
pub fn hold_manifest(cluster: &Cluster, node: u64) -> Connection {
    let hold = Connection::open(cluster.folder().join(format!("node{node}/manifest.db"))).unwrap();
    hold.busy_timeout(PATIENCE).unwrap();
    hold.execute_batch("BEGIN IMMEDIATE").unwrap();
    hold
}

/// Starts to migrate a region whose node's manifest is held, and returns once that holds the copy up.
pub fn stall_migration(cli: &Cli, region: &Value, to: u64) -> String {
    let words = ["region", "migrate", &region["id"].to_string(), "--to", &to.to_string(), "--no-wait"];
    let id = text(&cli.one(&words), "procedure_id");
    until(PATIENCE, || cli.procedure(&id)["step"] == "DatanodeCopyRegion");
    id
}

#[test]
fn a_migration_that_finished_after_the_backup_is_adopted_and_one_that_did_not_goes_on() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE arrived (id int PRIMARY KEY); CREATE TABLE stayed (LIKE arrived INCLUDING ALL)");
    cli.sql("CREATE TABLE inside (id int PRIMARY KEY) WITH (on_physical_table = 'arrived')");
    let tables = ["arrived", "inside", "stayed"];
    tables.iter().for_each(|table| cli.put(table, ids(0..50)));
    cluster.add_node(&Engine::Sqlite);
    cluster.await_nodes();
    let region = |table: &str| cli.one(&["region", "list", table]);
    let hold = hold_manifest(&cluster, 1);
    let [finished, cancelled] = ["arrived", "stayed"].map(|table| stall_migration(&cli, &region(table), 2));
    let file = back_up(&cluster);

    cli.ok(&["procedure", "cancel", &cancelled]);
    drop(hold);
    cli.await_state(&finished, "done");
    cli.await_state(&cancelled, "rolled_back");
    tables.iter().for_each(|table| cli.put(table, ids(50..100)));

    restore(&mut cluster, &file);
    assert_eq!(poisoned(&cli), ["arrived", "inside"]);
    assert_eq!(findings(&cli), ["missing arrived", "missing inside", "orphan -"]);
    let only_copy = region("arrived")["id"].to_string();
    let refused = |words: &[&str]| drop(cli.run(words).expect(1).says("--adopt"));
    refused(&["procedure", "cancel", &finished]);
    refused(&["procedure", "resume", &finished]);
    cli.ok(&["procedure", "abandon", &finished, "--reason", "it has finished"]);
    refused(&["repair", "arrived"]);
    refused(&["region", "drop", &only_copy]);

    cli.ok(&["repair", "arrived", "--adopt"]);
    cli.ok(&["repair", "inside", "--adopt"]);
    cli.ok(&["procedure", "resume", &cancelled]);
    cli.assert_settles();
    for table in tables {
        cli.put(table, ids(100..101));
        assert_eq!((cli.scan(table).len(), region(table)["node"].as_u64()), (101, Some(2)), "{table}");
    }
}
