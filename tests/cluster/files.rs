//! Whole files: pg_dump's output, dumps, migrations that could lose data, and failures on the way.

use std::collections::BTreeSet;
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, SCHEMA_FACTS, until};
use serde_json::json;

use crate::harness::{Cli, Cluster, Kind, Outcome, Shards, texts};

const LIBRARY: &str = include_str!("library.sql");

fn dump(cli: &Cli, words: &[&str]) -> String {
    cli.plain().run(&[&["dump"], words].concat()).expect(0).stdout
}

fn without_comments(dump: &str) -> Vec<&str> {
    dump.lines().filter(|line| !line.starts_with("--")).collect()
}

/// The schema that a script gives in PostgreSQL, and the database that holds it.
fn load(postgres: &Postgres, script: &str) -> (BTreeSet<String>, String) {
    let database = postgres.create_database();
    postgres.sql(&database, script);
    (postgres.sql(&database, SCHEMA_FACTS).lines().map(str::to_owned).collect(), database)
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn an_unedited_pg_dump_gives_the_same_schema() {
    let shards = Shards::start(&[Kind::Sqlite, Kind::Postgres]);
    let (cli, postgres) = (shards.cluster.cli(), shards.postgres());
    let (_, original) = load(postgres, LIBRARY);
    let mut pg_dump = Command::new(Postgres::program("pg_dump"));
    pg_dump.args(["--schema-only", &postgres.url(&original)]);
    let dumped = Outcome::of(pg_dump).expect(0).prints("set_config").prints("OWNER TO").prints("ADD CONSTRAINT").stdout;

    for (database, script) in [("shipped", LIBRARY), ("dumped", &dumped)] {
        cli.sql(&format!("CREATE DATABASE {database}"));
        let cli = cli.db(database);
        cli.ok(&["sql", "-f", &shards.cluster.file("schema.sql", script)]);
        assert_eq!(load(postgres, &dump(&cli, &["--postgres"])).0, load(postgres, script).0, "{database}");

        cli.put("members", [json!({ "Full Name": "Ada" })]);
        let member = &cli.scan("members")[0];
        assert_eq!(json!([member["id"], member["card"], member["role"]]), json!([1, 1000, "reader"]));
    }
    cli.assert_settles();
}

#[test]
fn a_dump_loads_as_the_same_schema_with_its_sequences_in_place() {
    let cluster = Cluster::builder().nodes(2).start();
    let (cli, copy) = (cluster.cli(), cluster.cli().db("copy"));
    cli.sql(LIBRARY);
    cli.sql(
        "CREATE DATABASE copy;
         CREATE TABLE readings (ts timestamp TIME INDEX, zone text) PARTITION ON COLUMNS (zone) (zone < 'm', zone >= 'm');
         ALTER TABLE members RENAME TO people;
         INSERT INTO people (\"Full Name\") VALUES ('Ada'), ('Grace')",
    );
    let first = dump(&cli, &[]);
    copy.stdin(first.as_str()).ok(&["sql", "-f", "-"]);
    assert_eq!(without_comments(&dump(&copy, &[])), without_comments(&first));
    assert_eq!(copy.ok(&["region", "list", "readings"]).len(), 2);
    copy.put("people", [json!({ "Full Name": "Edsger" })]);
    assert_eq!(copy.scan("people")[0]["card"], 1020);
}

#[test]
fn a_column_is_never_dropped_after_a_skipped_statement_that_may_save_it() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE keys (id int, active int); INSERT INTO keys VALUES (1, 1)");
    let migration = cluster.file(
        "migration.sql",
        "CREATE TABLE saved (active int);\nINSERT INTO saved SELECT active FROM keys;\nALTER TABLE keys DROP active;",
    );
    cli.run(&["sql", "-f", &migration]).expect(1).says("migration.sql:2:1:").says("Nothing was changed");
    for flags in [&["--dry-run"][..], &[]] {
        let skipping = cli.run(&[&["sql", "-f", &migration, "--skip-unsupported"], flags].concat());
        skipping.expect(1).says("migration.sql:3:1: this statement destroys data").says("on line 2");
    }
    assert_eq!(texts(&cli.ok(&["table", "list"]), "name"), ["keys"]);
    assert_eq!(cli.scan("keys"), [json!({ "id": 1, "active": 1 })]);
}

#[test]
fn an_index_is_skipped_with_its_materialized_view() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    let sql = "CREATE TABLE t (a int);\nCREATE MATERIALIZED VIEW m AS TABLE t;\nCREATE INDEX ON m (a);\nCREATE INDEX ON t (a)";
    cli.run(&["sql", sql]).expect(1).says("without 2 unsupported statements");
    cli.run(&["sql", sql, "--skip-unsupported"]).expect(0).says("line 3: skipped").says("default.public.m from line 2");
    assert_eq!(cli.one(&["table", "show", "t"])["indexes"].as_array().unwrap().len(), 1);
}

#[test]
fn problems_of_every_kind_are_reported_together() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    let lines = [
        "CREATE TABLE a (id int PRIMARY KEY);",
        "CREATE TABLE b (id int,, n int);",
        "ALTER TABLE a ADD name varchar(2);",
        "CREATE FUNCTION f() RETURNS int LANGUAGE sql AS $$",
        "SELECT 1; $$;",
        "CREATE INDEX ON a (missing);",
        "INSERT INTO a VALUES (1, 'long');",
        "CREATE INDEX ON a (name);",
        "CREATE TABLE c (id nonsense);",
    ];
    let file = cluster.file("schema.sql", lines.join("\r\n"));
    for (flags, expected) in [(&[][..], &[2, 4, 6, 7, 9][..]), (&["--skip-unsupported"], &[2, 6, 7, 9])] {
        let report = cli.run(&[&["sql", "-f", &file], flags].concat()).expect(1).lines();
        assert_eq!(report.iter().filter_map(|problem| problem["line"].as_i64()).collect::<Vec<_>>(), expected);
    }
    assert!(cli.ok(&["table", "list"]).is_empty());
}

#[test]
fn a_divided_file_resumes_after_its_server_is_killed_and_runs_each_transaction_once() {
    let mut shards = Shards::start(&[Kind::Sqlite; 2]);
    let cli = shards.cluster.cli();
    cli.sql("CREATE TABLE log (n int); CREATE TABLE wide (id int) PARTITION BY HASH (id) PARTITIONS 4");
    let inserts = |numbers: [u32; 3]| numbers.map(|n| format!("INSERT INTO log VALUES ({n}); COMMIT;\n")).concat();
    let script = format!("{}ALTER TABLE wide ADD c int; COMMIT;\n{}", inserts([1, 2, 3]), inserts([4, 5, 6]));

    // The ALTER needs both nodes, so the file cannot pass it before the server dies.
    let other_node = 3 - shards.regions("log")[0].node;
    shards.cluster.node(other_node).kill();
    let running = cli.spawn(&["sql", "-f", &shards.cluster.file("migration.sql", script)]);
    until(PATIENCE, || cli.scan("log").len() == 3);
    shards.cluster.servers[0].kill();
    shards.cluster.heal();

    let summary = running.finish().expect(0).last();
    assert_eq!(json!([summary["state"], summary["done"], summary["total"]]), json!(["done", 7, 7]));
    assert_eq!(cli.scan("log"), (1..=6).map(|n| json!({ "n": n })).collect::<Vec<_>>());
    assert_eq!(texts(cli.one(&["table", "show", "wide"])["columns"].as_array().unwrap(), "name"), ["id", "c"]);
    cli.assert_settles();
}
