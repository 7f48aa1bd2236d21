//! Procedures that were live in the backup, and had ended by the time that the store was lost.

use serde_json::json;

use super::{back_up, ids, poisoned, restore};
use crate::harness::{Cli, Cluster, text};

const PARTITIONED: &str = "PARTITION BY HASH (id) PARTITIONS 2";

/// Two nodes. Creates the `tables` with a region on each, and kills the second node.
fn stalled(tables: &[&str]) -> (Cluster, Cli) {
    let mut cluster = Cluster::builder().nodes(2).server_flags(&["--node-timeout", "1h"]).start();
    let cli = cluster.cli();
    for table in tables {
        cli.sql(&format!("CREATE TABLE {table} (id int PRIMARY KEY, a int) {PARTITIONED}"));
    }
    cluster.node(2).kill();
    (cluster, cli)
}

/// Submits a statement, and waits until it is stuck on the dead node.
fn stall(cli: &Cli, sql: &str) -> String {
    let id = cli.submit(sql);
    cli.await_error(&id, "node 2");
    id
}

fn resume(cli: &Cli, id: &str, end: &str) -> String {
    cli.ok(&["procedure", "resume", id]);
    cli.await_state(id, end)["error"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn resuming_or_cancelling_a_restored_procedure_destroys_nothing_that_came_later() {
    let (mut cluster, cli) = stalled(&["altered", "twice", "emptied"]);
    let create = |name: &str| stall(&cli, &format!("CREATE TABLE {name} (id serial PRIMARY KEY) {PARTITIONED}"));
    let [filled, unused, changed] = ["filled", "unused", "changed"].map(create);
    let alter = stall(&cli, "ALTER TABLE altered ADD b int DEFAULT 5");
    let overtaken = stall(&cli, "ALTER TABLE twice ADD b int DEFAULT 5");
    let truncate = stall(&cli, "TRUNCATE emptied");
    let queued = cli.submit("DROP TABLE emptied");
    let file = back_up(&cluster);

    cli.ok(&["procedure", "cancel", &queued]);
    cluster.node(2).restart();
    cli.assert_settles();
    cli.sql("ALTER TABLE twice ADD c int; ALTER TABLE changed ADD c int");
    let tables = ["filled", "changed", "altered", "twice", "emptied"];
    tables.iter().for_each(|table| cli.put(table, ids(1..11)));
    let rows = tables.map(|table| cli.scan(table));

    restore(&mut cluster, &file);
    cluster.servers[0].restart();
    assert_eq!(cli.ok(&["procedure", "list", "--state", "paused"]).len(), 7);
    assert_eq!(poisoned(&cli), ["twice"]);
    let refused = |verb: &str, id: &str, needle: &str| drop(cli.run(&["procedure", verb, id]).expect(1).says(needle));

    refused("cancel", &filled, "written after the backup");
    resume(&cli, &filled, "done");
    cli.ok(&["procedure", "cancel", &unused]);
    refused("cancel", &alter, "applied the change after the backup");
    resume(&cli, &alter, "done");
    refused("cancel", &truncate, "applied the change after the backup");
    resume(&cli, &truncate, "done");
    assert!(resume(&cli, &queued, "failed").contains("Submit it again"));

    for verb in ["resume", "cancel"] {
        refused(verb, &changed, "--adopt");
        refused(verb, &overtaken, "--adopt");
    }
    cli.ok(&["procedure", "abandon", &changed, "--reason", "out of date"]);
    cli.run(&["repair", "changed"]).expect(1).says("a repair would delete the rows");
    cli.ok(&["repair", "changed", "--adopt"]);
    cli.ok(&["repair", "twice", "--adopt"]);
    assert_eq!(cli.procedure(&overtaken)["state"], "abandoned");

    cli.assert_settles();
    assert_eq!(tables.map(|table| cli.scan(table)), rows);
    for table in ["filled", "changed"] {
        cli.put(table, [json!({})]);
        assert_eq!(cli.scan(table).len(), 11, "the sequence of {table} served a value twice");
    }
    assert_eq!(text(&cli.one(&["table", "show", "twice"])["columns"][2], "default"), "5");
}

#[test]
fn a_procedure_that_never_went_on_is_resumed_after_the_restore() {
    let (mut cluster, cli) = stalled(&["t"]);
    let script = cli.submit("ALTER TABLE t ADD b int; COMMIT; CREATE TABLE u (id int)");
    let create = stall(&cli, &format!("CREATE TABLE v (id int) {PARTITIONED}"));
    let child = text(&cli.procedure(&script)["children"][0], "id");
    cli.await_error(&child, "node 2");
    let file = back_up(&cluster);

    cluster.servers[0].kill();
    cluster.node(2).restart();
    restore(&mut cluster, &file);
    assert!(text(&cli.await_state(&create, "paused"), "error").contains("restored from a backup"));
    for id in [&create, &child, &script] {
        resume(&cli, id, "done");
    }
    assert_eq!(cli.ok(&["table", "list"]).len(), 3);
    cli.assert_settles();
}
