//! Logical tables through the command line, on both engines.

use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Kind, Shards, on_both_engines, text, texts};

on_both_engines!(logical_tables_live_in_the_regions_of_their_physical_table);

const METRICS: &str = "
    CREATE SCHEMA store;
    CREATE TABLE store.\"M's\" (host text, ts timestamp TIME INDEX) PARTITION BY HASH (host) PARTITIONS 4;
    CREATE TABLE cpu (load int, host text PRIMARY KEY) WITH (on_physical_table = 'store.\"M''s\"');
    CREATE TABLE disk (host text PRIMARY KEY, free bigint) WITH (on_physical_table = store.\"M's\")";
const PHYSICAL: &str = "store.\"M's\"";

fn rows(column: &str) -> Vec<Value> {
    (0..40).map(|number| json!({ "host": format!("h{number}"), column: number })).collect()
}

#[track_caller]
fn assert_holds(cli: &Cli, table: &str, column: &str) {
    let mut found = cli.scan(table);
    found.sort_by_key(|row| row[column].as_i64());
    assert_eq!(found, rows(column));
}

/// Demands that each region of the logical table is where its physical region is.
#[track_caller]
fn assert_hosted(shards: &Shards, table: &str) {
    let cli = shards.cluster.cli();
    let (hosts, regions) = (cli.ok(&["region", "list", PHYSICAL]), cli.ok(&["region", "list", table]));
    assert_eq!(regions.len(), hosts.len());
    for (region, host) in regions.iter().zip(&hosts) {
        assert_eq!((&region["physical_region"], &region["node"]), (&host["id"], &host["node"]));
        let is_sqlite = !shards.databases.contains_key(&host["node"].as_u64().unwrap());
        assert_eq!(region["location"] == host["location"], is_sqlite, "{region} in {host}");
    }
}

fn logical_tables_live_in_the_regions_of_their_physical_table(kind: Kind) {
    let shards = Shards::start(&[kind, kind]);
    let cli = shards.cluster.cli();
    cli.sql(METRICS);
    cli.put("cpu", rows("load"));
    cli.put("disk", rows("free"));
    assert_hosted(&shards, "cpu");
    assert_eq!(cli.scan(PHYSICAL), [] as [Value; 0]);
    let shown = cli.one(&["table", "show", "cpu"]);
    assert_eq!(shown["physical_table"], format!("default.{PHYSICAL}"));
    assert_eq!(shown["partition"], cli.one(&["table", "show", PHYSICAL])["partition"]);

    let own = if kind == Kind::Sqlite { format!("logical_{}", shown["id"]) } else { "$table".to_owned() };
    shards.tamper(&shards.regions("cpu")[1], &format!("ALTER TABLE {own} ADD stray int"));
    assert_eq!(texts(&cli.run(&["verify"]).expect(1).lines(), "table"), ["default.public.cpu"]);
    cli.ok(&["repair", PHYSICAL]);
    cli.ok(&["repair", "cpu"]);
    cli.sql("ALTER TABLE cpu RENAME load TO busy");
    assert_holds(&cli, "cpu", "busy");

    let dump = text(&cli.one(&["dump"]), "sql");
    cli.sql("CREATE DATABASE copy");
    cli.db("copy").sql(&dump);
    assert_eq!(text(&cli.db("copy").one(&["dump"]), "sql"), dump);
    assert_eq!(cli.db("copy").one(&["table", "show", "disk"])["physical_table"], format!("copy.{PHYSICAL}"));
    cli.sql("DROP DATABASE copy CASCADE");
    if kind == Kind::Postgres {
        let plain = text(&cli.one(&["dump", "--postgres"]), "sql");
        shards.postgres().sql(&shards.postgres().create_database(), &format!("{plain} SELECT busy FROM cpu"));
    }

    cli.sql("DROP TABLE cpu");
    cli.run(&["sql", &format!("DROP TABLE {PHYSICAL} CASCADE")]).expect(1).says("table of default.public.disk");
    assert_holds(&cli, "disk", "free");
    cli.assert_settles();
    cli.run(&["sql", "DROP SCHEMA store CASCADE"]).expect(0).says("drop cascades to logical table default.public.disk");
    assert_eq!(cli.ok(&["region", "list"]), [] as [Value; 0]);
    cli.assert_settles();
}

#[test]
fn creates_on_one_physical_table_run_side_by_side_and_survive_a_crash() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE m (host text) PARTITION BY HASH (host) PARTITIONS 2");
    cluster.node(1).freeze();
    let create = |number| format!("CREATE TABLE t{number} (host text PRIMARY KEY) WITH (on_physical_table = 'm')");
    let creates: Vec<_> = (0..8).map(|number| cli.submit(&create(number))).collect();
    for id in &creates {
        let procedure = cli.procedure(id);
        assert_eq!((&procedure["step"], &procedure["blocked_by"]), (&json!("DatanodeCreateRegions"), &json!([])));
    }
    let drop = cli.submit("DROP TABLE m");
    cli.await_state(&drop, "queued");
    cli.ok(&["procedure", "cancel", &creates[0]]);
    cluster.node(1).thaw();
    cluster.node(1).restart();
    cluster.servers[0].restart();
    cli.await_state(&drop, "failed");
    cli.assert_settles();
    assert_eq!(cli.ok(&["table", "list"]).iter().filter(|table| table["physical_table"].is_string()).count(), 7);
}
