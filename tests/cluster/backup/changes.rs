//! What changed after the backup is shown, kept, and adopted or deleted only when asked.

use metasrv_client::Client;
use metasrv_testing::{PATIENCE, until};
use serde_json::{Value, json};

use super::{await_ddl, back_up, dump, findings, ids, new_store, poisoned, restore, restore_into};
use crate::harness::{Cluster, Engine, Kind, Shards, on_both_engines, text};

on_both_engines!(tables_that_changed_are_poisoned_until_they_are_adopted);

fn tables_that_changed_are_poisoned_until_they_are_adopted(kind: Kind) {
    let mut shards = Shards::start(&[kind, kind]);
    let (cli, cluster) = (&shards.cluster.cli(), &mut shards.cluster);
    cli.sql(
        "CREATE TYPE mood AS ENUM ('sad');
         CREATE TABLE same (id serial PRIMARY KEY, a int) PARTITION BY HASH (id) PARTITIONS 2;
         CREATE TABLE dropped (id serial PRIMARY KEY);
         CREATE TABLE tapped (id int PRIMARY KEY);
         CREATE TABLE altered (id serial PRIMARY KEY, a int DEFAULT 7, b text, gone int CHECK (gone > 0), feel mood)
             PARTITION BY HASH (id) PARTITIONS 3;
         CREATE INDEX by_b ON altered (b);
         COMMENT ON INDEX by_b IS 'kept';
         CREATE TABLE child (id int REFERENCES altered, other int REFERENCES dropped)",
    );
    let file = back_up(cluster);
    cli.sql(
        "DROP TABLE dropped CASCADE;
         ALTER TYPE mood ADD VALUE 'glad';
         ALTER TABLE altered DROP gone, ADD c text, ALTER a TYPE bigint, ALTER a SET NOT NULL, ADD UNIQUE (id, b);
         ALTER TABLE altered RENAME id TO key;
         ALTER TABLE altered RENAME a TO x; ALTER TABLE altered RENAME b TO a; ALTER TABLE altered RENAME x TO b;
         CREATE INDEX by_c ON altered (c DESC) WHERE c <> ''",
    );
    cli.sql("CREATE SINK later FROM tapped WITH (connector = 'jsonl', path = 'later.jsonl')");
    cli.put("same", vec![json!({ "a": 1 }); 5]);
    cli.put("altered", vec![json!({ "c": "later", "feel": "glad" }); 5]);
    let (schema, rows) = (dump(cli), cli.scan("altered"));

    restore(cluster, &file);
    assert_eq!(poisoned(cli), ["altered", "dropped", "tapped"]);
    assert_eq!(findings(cli), ["drifted altered", "drifted tapped", "missing dropped"]);
    cli.run(&["verify"]).expect(1).says("--adopt");
    for words in [&["repair", "dropped"][..], &["repair", "altered"], &["sql", "ALTER TABLE altered ADD z int"]] {
        cli.run(words).expect(1).says("--adopt");
    }
    cli.stdin("{}").run(&["rows", "put", "altered"]).expect(1).says("serves nothing");
    cli.sql("INSERT INTO same (a) VALUES (2)");
    assert_eq!(cli.scan("same").len(), 6, "a value was served twice");

    cluster.servers[0].restart();
    assert_eq!(poisoned(cli), ["altered", "dropped", "tapped"]);
    cli.ok(&["repair", "dropped", "--adopt"]);
    assert!(cli.one(&["repair", "tapped", "--adopt"])["warnings"].to_string().contains("no longer serves a job"));
    assert_eq!(cli.one(&["repair", "tapped", "--adopt"])["warnings"], json!([]));
    cli.ok(&["repair", "altered", "--adopt"]);
    assert_eq!(cli.scan("altered"), rows);
    let is_definition =
        |line: &&str| !line.is_empty() && !line.contains("setval") && !line.contains("SINK public.later");
    let definitions = |dump: &str| dump.lines().filter(is_definition).collect::<Vec<_>>().join("\n");
    assert_eq!(definitions(&dump(cli)), definitions(&schema));
    cli.put("altered", [json!({})]);
    cli.sql("ALTER TABLE altered ADD z int");
    assert_eq!(cli.scan("altered").len(), 6, "a value was served twice");
    cli.assert_settles();
}

#[test]
fn tables_created_after_the_backup_are_orphans_until_they_are_adopted_or_dropped() {
    const RANGED: &str = "CREATE TABLE ranged (id serial PRIMARY KEY) PARTITION ON COLUMNS (id) (id < 10, id >= 10)";
    let mut cluster = Cluster::builder().nodes(2).start();
    let (cli, file) = (cluster.cli(), back_up(&cluster));
    cli.sql("CREATE TABLE hashed (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3");
    cli.sql(&format!("{RANGED}; CREATE TABLE junk (id int)"));
    ["hashed", "ranged", "junk"].iter().for_each(|table| cli.put(table, ids(1..20)));
    let ranged = cli.one(&["table", "show", "ranged"])["id"].to_string();
    let junk = cli.one(&["region", "list", "junk"])["id"].to_string();

    restore(&mut cluster, &file);
    assert_eq!(findings(&cli), ["orphan -"]);
    cli.run(&["verify"]).expect(1).prints(&format!("table id {ranged} (id)")).says("region drop");
    cli.ok(&["repair", "hashed", "--adopt"]);
    cli.put("hashed", ids(10..30));
    assert_eq!(cli.scan("hashed").len(), 29);

    cli.run(&["repair", "ranged", "--adopt"]).expect(1).says(&format!("--from {ranged}"));
    cli.run(&["repair", "hashed", "--adopt", "--from", &ranged]).expect(1).says("has rows of its own");
    cli.sql(RANGED);
    cli.ok(&["repair", "ranged", "--adopt", "--from", &ranged]);
    cli.put("ranged", [json!({})]);
    assert!(cli.scan("ranged").contains(&json!({ "id": 20 })));

    let kept = cli.one(&["region", "list", "ranged"])["id"].to_string();
    cli.run(&["region", "drop", &junk, &kept]).expect(1).says("no orphan");
    cli.run(&["repair", "junk", "--adopt"]).expect(1).says("--from");
    assert_eq!(findings(&cli), ["orphan -"]);
    cli.ok(&["region", "drop", &junk]);
    cli.sql("DROP TABLE ranged; CREATE SEQUENCE ranged_id_seq");
    cli.assert_settles();
}

#[test]
fn ddl_waits_for_every_known_node_and_moves_past_all_that_any_node_has_seen() {
    let mut cluster = Cluster::start();
    let cli = cluster.cli();
    let first = ["sql", "--request-id", "first", "CREATE TABLE first (id int)"];
    let (answer, file) = (cli.one(&first), back_up(&cluster));
    let term = || cli.one(&["leader", "show"])["term"].as_u64().unwrap();
    let highest_region = || cli.ok(&["region", "list"]).iter().filter_map(|region| region["id"].as_u64()).max();

    // A first restore takes the nodes to terms and ids that no margin of a second one would cover.
    restore(&mut cluster, &file);
    cli.ok(&["leader", "resign"]);
    cluster.add_node(&Engine::Sqlite);
    cluster.await_nodes();
    cli.sql("CREATE TABLE later (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 4");
    cli.put("later", ids(0..20));
    let (lost_term, lost_region) = (term(), highest_region());
    let on_third = cli.ok(&["region", "list"]).into_iter().filter(|region| region["node"] == 3).count();
    assert_eq!(on_third, 1);

    [2, 3, 4].into_iter().for_each(|node| cluster.node(node).kill());
    let store = new_store(&cluster);
    restore_into(&mut cluster, &file, &store, &[]);
    cluster.await_nodes();
    let second = ["sql", "--request-id", "second", "CREATE TABLE second (id int)"];
    let (refused, resent) = (cli.spawn(&second), cli.spawn(&first));
    refused.finish().expect(1).says("node 2, node 3").says("metasrv node remove 2");
    assert_eq!(resent.finish().expect(0).last()["procedure_id"], answer["procedure_id"]);

    cluster.servers[0].restart();
    cluster.node(2).restart();
    cluster.await_nodes();
    cli.run(&second).expect(1).says("heard from node 3.");
    cli.ok(&["node", "remove", "3", "--lose-data"]);
    cli.ok(&second);
    assert!(term() > lost_term);
    assert!(cli.one(&["region", "list", "second"])["id"].as_u64() > lost_region);

    cluster.node(4).restart();
    await_ddl(&mut cluster);
    let orphans = cli.run(&["verify"]).expect(1).lines();
    assert!(orphans.iter().any(|line| line["node"] == 4 && line["kind"] == "orphan"), "{orphans:?}");
    cli.sql("CREATE TABLE third (id int) PARTITION BY HASH (id) PARTITIONS 6");
}

#[test]
fn watchers_from_before_a_restore_get_a_snapshot_and_every_later_end() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let (cli, file) = (cluster.cli(), back_up(&cluster));
    cli.sql("CREATE SCHEMA lost");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(async { Client::new([cluster.addresses()]).unwrap() });
    let revision = runtime.block_on(client.watch_catalog(None).next()).unwrap().revision;
    let cursor = runtime.block_on(client.watch_procedures(None)).unwrap().cursor();

    let store = new_store(&cluster);
    restore_into(&mut cluster, &file, &store, &[]);
    cluster.await_nodes();
    let made: Vec<Value> = ["a", "b"].iter().map(|name| cli.sql(&format!("CREATE SCHEMA {name}"))).collect();
    let change = runtime.block_on(client.watch_catalog(Some(revision)).next()).unwrap();
    assert!(change.reset && change.revision > revision);

    let mut watch = runtime.block_on(client.watch_procedures(Some(cursor))).unwrap();
    let mut seen = Vec::new();
    until(PATIENCE, || {
        seen.push(runtime.block_on(watch.next()).unwrap());
        seen.last().unwrap().id == text(&made[1], "procedure_id")
    });
    assert!(seen.iter().any(|procedure| procedure.id == text(&made[0], "procedure_id")));
    assert!(seen[0].summary.contains("stop the actors"), "the first end after the restore was skipped");
}

#[test]
fn the_rows_of_an_orphan_logical_table_do_not_go_with_its_host() {
    const PHYSICAL: &str = "CREATE TABLE m (id int)";
    const LOGICAL: &str = "CREATE TABLE cpu (id int) WITH (on_physical_table = 'm')";
    let mut cluster = Cluster::builder().nodes(1).start();
    let (cli, file) = (cluster.cli(), back_up(&cluster));
    cli.sql(&format!("{PHYSICAL}; {LOGICAL}"));
    cli.put("cpu", ids(0..5));
    let [m, cpu] = ["m", "cpu"].map(|table| cli.one(&["table", "show", table])["id"].to_string());
    let [host, hosted] = ["m", "cpu"].map(|table| cli.one(&["region", "list", table])["id"].to_string());

    restore(&mut cluster, &file);
    cli.run(&["region", "drop", &host]).expect(1).says(&format!("logical region {hosted}"));
    cli.sql(&format!("{PHYSICAL}; {LOGICAL}"));
    cli.run(&["repair", "cpu", "--adopt", "--from", &cpu]).expect(1).says("physical table first");
    cli.run(&["repair", "m", "--adopt", "--from", &m]).expect(1).says("would give up");
    cli.sql("DROP TABLE cpu PURGE");
    cli.ok(&["repair", "m", "--adopt", "--from", &m]);
    cluster.add_node(&Engine::Sqlite);
    cluster.await_nodes();
    cli.run(&["region", "migrate", &host, "--to", "2"]).expect(1).says("which no table has");
    cli.sql(LOGICAL);
    cli.ok(&["repair", "cpu", "--adopt", "--from", &cpu]);
    cli.ok(&["region", "migrate", &host, "--to", "2"]);
    assert_eq!(cli.scan("cpu").len(), 5);
    cli.assert_settles();
}

#[test]
fn dropping_the_host_of_an_orphan_waits_until_that_is_dropped() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE m (id int)");
    let file = back_up(&cluster);
    cli.sql("CREATE TABLE cpu (id int) WITH (on_physical_table = 'm'); INSERT INTO cpu VALUES (1)");
    let hosted = cli.one(&["region", "list", "cpu"])["id"].to_string();

    restore(&mut cluster, &file);
    let id = text(&cli.one(&["sql", "--no-wait", "DROP TABLE m PURGE"]), "procedure_id");
    let advice = format!("metasrv region drop {hosted}");
    until(PATIENCE, || cli.one(&["procedure", "show", &id])["error"].to_string().contains(&advice));
    cli.ok(&["region", "drop", &hosted]);
    cli.assert_settles();
}

#[test]
fn a_table_that_came_back_after_the_backup_is_not_purged() {
    let mut cluster = crate::dropped::keeping("1h").nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int); COMMIT; DROP TABLE t");
    let (file, kept) = (back_up(&cluster), text(&cli.one(&["table", "list", "--dropped"]), "kept_as"));
    cli.sql("UNDROP TABLE t");
    cli.put("t", ids(0..5));
    cli.sql("CREATE TABLE witness (id int)");

    let store = super::new_store(&cluster);
    super::restore_into(&mut cluster, &file, &store, &["--keep-dropped", "1ms"]);
    super::await_ddl(&mut cluster);
    cli.sql("CREATE TABLE later (id int); COMMIT; DROP TABLE later");
    until(PATIENCE, || cli.ok(&["table", "list", "--dropped"]).len() <= 1);
    assert_eq!(poisoned(&cli), [kept.as_str()]);

    cli.ok(&["freeze", "--reason", "no purge yet"]);
    cli.run(&["repair", &kept, "--adopt"]).expect(0).says("UNDROP TABLE");
    let (file, store) = (back_up(&cluster), super::new_store(&cluster));
    super::restore_into(&mut cluster, &file, &store, &[]);
    until(PATIENCE, || cli.run(&["unfreeze"]).code == Some(0));
    super::await_ddl(&mut cluster);
    cli.sql("UNDROP TABLE t");
    assert_eq!(cli.scan("t").len(), 5);
}

#[test]
fn a_table_that_was_repartitioned_after_the_backup_is_adopted_with_its_rows() {
    let mut cluster = Cluster::builder().nodes(2).start();
    let (cli, create) = (cluster.cli(), "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS");
    cli.sql(&format!("{create} 2"));
    cli.put("t", ids(0..40));
    let (file, id) = (back_up(&cluster), cli.one(&["table", "show", "t"])["id"].to_string());
    cli.sql("ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 5");

    restore(&mut cluster, &file);
    assert_eq!(poisoned(&cli), ["t"]);
    cli.run(&["repair", "t", "--adopt"]).expect(0).says(&format!("--from {id}"));
    cli.sql(&format!("{create} 5"));
    cli.ok(&["repair", "t", "--adopt", "--from", &id]);
    cli.put("t", ids(0..50));
    assert_eq!(cli.scan("t").len(), 50);
    cli.assert_settles();
}
