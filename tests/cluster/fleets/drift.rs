//! Shards that are changed by hand, or restored.

use std::sync::Arc;

use serde_json::json;

use super::{Fleet, server};
use crate::backup::{new_store, restore_into};
use crate::harness::{Cluster, texts};

const SCHEMA: &str = "
    CREATE TABLE t (id int PRIMARY KEY, n int); CREATE VIEW v AS SELECT id FROM t; CREATE TYPE mood AS ENUM ('a');
    CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'; INSERT INTO t VALUES (1, 1);
    CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION f()";

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn each_difference_is_named_and_refuses_changes_until_it_is_undone_or_adopted() {
    let fleet = Fleet::new(2, SCHEMA);
    for (change, undo, found) in [
        ("ALTER TABLE t ADD x int", "ALTER TABLE t DROP x", "column t.x is extra"),
        ("ALTER TABLE t ALTER n SET DEFAULT 1", "ALTER TABLE t ALTER n DROP DEFAULT", "column t.n differs"),
        ("CREATE TABLE u (a serial PRIMARY KEY)", "DROP TABLE u", "sequence u_a_seq is extra,table u is extra"),
        ("CREATE INDEX i ON t (n)", "DROP INDEX i", "index i is extra"),
        (
            "CREATE OR REPLACE VIEW v AS SELECT -id AS id FROM t",
            "CREATE OR REPLACE VIEW v AS SELECT id FROM t",
            "view v differs",
        ),
        ("ALTER FUNCTION f SECURITY DEFINER", "ALTER FUNCTION f SECURITY INVOKER", "function f() differs"),
        ("ALTER TABLE t DISABLE TRIGGER g", "ALTER TABLE t ENABLE TRIGGER g", "trigger g on t differs"),
        ("GRANT SELECT ON t TO PUBLIC", "REVOKE SELECT ON t FROM PUBLIC", "grant on table t to PUBLIC is extra"),
        ("ALTER TYPE mood RENAME VALUE 'a' TO 'b'", "ALTER TYPE mood RENAME VALUE 'b' TO 'a'", "type mood differs"),
    ] {
        fleet.on_shard(1, change);
        fleet.cli.run(&["sql", "UPDATE t SET n = 2"]).expect(1).says("shard s1 has drifted").says("repair --adopt");
        let lines = fleet.cli.run(&["verify"]).expect(1).lines();
        assert_eq!((texts(&lines, "detail").join(","), &lines[0]["shard"]), (found.to_owned(), &json!("s1")));
        fleet.on_shard(1, undo);
    }
    fleet.on_shard(0, "VACUUM FULL t; ANALYZE; CREATE TEMPORARY TABLE scratch ()");
    fleet.cli.sql("UPDATE t SET n = n + 1");

    fleet.on_shard(0, "CREATE INDEX i ON t (n)");
    assert_eq!(fleet.states(), ["drifted", "current"]);
    assert!(fleet.cluster.servers[0].http_get("/metrics").contains("metasrv_shards{state=\"drifted\"} 1"));
    fleet.cli.run(&["repair", "--adopt"]).expect(1).says("index i is missing");
    fleet.on_shard(1, "CREATE INDEX i ON t (n)");
    assert_eq!(fleet.states(), ["drifted", "drifted"]);
    fleet.cli.ok(&["repair", "--adopt"]);
    fleet.cli.sql("DROP INDEX i");
    fleet.assert_all("SELECT n FROM t", "2");
    fleet.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_restored_shard_is_brought_forward_and_a_restored_store_takes_the_shards_word() {
    let mut fleet = Fleet::on(Cluster::builder().nodes(1), Arc::new(server(false)), 2, SCHEMA);
    let backup = fleet.cluster.folder().join("backup").display().to_string();
    let folder = fleet.folder(&[
        ("1_a.sql", "UPDATE t SET n = n * 10"),
        ("2_b.sql", "ALTER TABLE t ADD b int; UPDATE t SET n = n + 1"),
    ]);
    fleet.cli.ok(&["backup", &backup]);
    Arc::get_mut(&mut fleet.postgres).unwrap().back_up();
    fleet.cli.ok(&["migrate", &folder]);
    for way_out in [&["repair"][..], &["migrate", &folder], &["sql", "SELECT 1"]] {
        Arc::get_mut(&mut fleet.postgres).unwrap().restore();
        assert_eq!(fleet.states(), ["behind", "behind"]);
        fleet.cli.run(&["verify"]).expect(1).prints("repair");
        fleet.cli.ok(way_out);
        fleet.assert_all("SELECT n, b FROM t", "11|");
    }

    let store = new_store(&fleet.cluster);
    restore_into(&mut fleet.cluster, &backup, &store, &[]);
    fleet.cluster.await_nodes();
    fleet.cli.run(&["migrate", &folder]).expect(1).says("repair --adopt");
    fleet.cli.ok(&["repair", "--adopt"]);
    assert_eq!(texts(&fleet.cli.ok(&["migration", "list"]), "file"), ["1_a.sql", "2_b.sql"]);
    assert!(fleet.cli.ok(&["migrate", &folder]).is_empty());
    fleet.cli.sql("UPDATE t SET n = n + 1");
    fleet.assert_all("SELECT n FROM t", "12");
}

#[test]
#[ignore = "needs Chromium and PostgreSQL: run scripts/test"]
fn the_console_sets_shards_against_migrations_and_shows_the_one_that_differs() {
    let fleet = Fleet::new(2, "");
    fleet.cli.ok(&["migrate", &fleet.folder(&[("1_orders.sql", "CREATE TABLE orders (id int)")])]);
    fleet.on_shard(1, "ALTER TABLE orders ADD by_hand int");
    let mut browser = crate::console::browser::Browser::open(&format!("http://{}/", fleet.cluster.servers[0].http));
    browser.activate("nav a", "Fleets");
    browser.activate("tbody a", "app");
    browser.sees("tr", &["current", "s0", "has"]);
    browser.sees("tr", &["drifted", "s1"]);
    browser.sees("tr", &["applied", "1_orders.sql"]);
    browser.screenshot("fleet");
}
