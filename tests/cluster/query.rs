//! `query`, against a real cluster and on both engines.

use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, Signal, chdb, free_address, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Outcome, Running, text};

const MANUAL: &str = include_str!("../../docs/query.md");
const ENDLESS: &str = "WITH RECURSIVE c AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM c)";
const ODD_NAME: &str = "<script> '\\ 注文\t\"";

/// Has rows in every table but `jobs`, and does not change: a node is dead, and what needs it is paused or poisoned.
fn stuck_cluster() -> Cluster {
    let flags = ["--max-attempts", "2", "--node-timeout", "2s"];
    let mut cluster = Cluster::builder().nodes(1).server_flags(&flags).start();
    let cli = cluster.cli();
    cli.sql(&format!(
        "CREATE TABLE orders (id int PRIMARY KEY, note text DEFAULT 'it''s') PARTITION BY HASH (id) PARTITIONS 2;
         CREATE TABLE \"{}\" (n int); CREATE DATABASE other",
        ODD_NAME.replace('"', "\"\"")
    ));
    cli.db("other").sql("CREATE TABLE far (n int)");
    cluster.node(1).kill();
    let abandoned = cli.db("other").submit("ALTER TABLE far ADD a int");
    let paused = cli.submit("ALTER TABLE orders ADD a int");
    cli.submit("ALTER TABLE orders ADD b int");
    cli.await_state(&abandoned, "paused");
    cli.await_state(&paused, "paused");
    cli.ok(&["procedure", "abandon", &abandoned, "--reason", "test"]);
    cluster.await_nodes();
    cluster
}

/// The command line for queries that read no table, and so need no server.
fn alone() -> Cli {
    Cli::new(&free_address())
}

fn on_clickhouse(cli: &Cli, words: &[&str]) -> Running {
    let mut command = cli.command(&["query", "--engine", "clickhouse"]);
    command.args(words).env("PATH", chdb().parent().unwrap());
    Running::start(command, b"")
}

fn select(cli: &Cli, sql: &str) -> Vec<Value> {
    cli.ok(&["query", "--", sql])
}

/// Demands a row for each line, with the line's fields. Nested objects are JSON text in a row.
#[track_caller]
fn assert_rows_hold(rows: &[Value], lines: &[Value]) {
    assert!(!lines.is_empty() && rows.len() == lines.len(), "{rows:#?}\n{lines:#?}");
    let holds = |row: &Value, (field, value): (&String, &Value)| match value {
        Value::Object(_) => row[field].as_str() == Some(&value.to_string()),
        _ => row.get(field) == Some(value),
    };
    for line in lines {
        let is_its_row = |row| line.as_object().unwrap().iter().all(|field| holds(row, field));
        assert!(rows.iter().any(is_its_row), "no row for {line} in {rows:#?}");
    }
}

#[test]
fn each_table_has_the_rows_and_fields_of_its_command() {
    let cluster = stuck_cluster();
    let cli = cluster.cli();
    for noun in ["procedure", "lock", "poison", "node", "table", "region"] {
        assert_rows_hold(&select(&cli, &format!("SELECT * FROM {noun}s")), &cli.ok(&[noun, "list"]));
    }
    for state in ["paused", "abandoned"] {
        let id = text(&cli.one(&["procedure", "list", "--state", state]), "id");
        let events = select(&cli, &format!("SELECT * FROM events WHERE procedure_id = '{id}' ORDER BY position"));
        assert_rows_hold(&events, cli.procedure(&id)["events"].as_array().unwrap());
        assert_eq!(events[0]["kind"], "submitted");
    }
    let columns = select(&cli, "SELECT c.* FROM columns c JOIN tables t USING (\"table\") WHERE t.name = 'orders'");
    assert_rows_hold(&columns, cli.one(&["table", "show", "orders"])["columns"].as_array().unwrap());
    assert_eq!(select(&cli, "SELECT table_name FROM columns WHERE name = 'n' ORDER BY 1")[0]["table_name"], ODD_NAME);
    assert_eq!(select(&cli.db("other"), "SELECT table_name FROM columns"), [json!({ "table_name": "far" })]);

    let screen = cli.plain().run(&["query", "SELECT id AS z, alive, NULL AS a FROM nodes"]).expect(0).stdout;
    assert_eq!(screen, "z  alive  a\n1  false  NULL\n");
    cli.plain().run(&["query", "SELECT * FROM jobs"]).expect(0).says("no rows");
    cli.run(&["query", "SELECT nope FROM nodes"]).expect(1).says("nope").says("metasrv query --schema");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn jobs_has_the_fields_of_job_list() {
    let postgres = Postgres::shared();
    let database = postgres.create_database();
    let mut cluster = Cluster::builder().nodes(1).server_flags(&["--node-timeout", "2s"]).start();
    let cli = cluster.cli();
    cli.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY);
         CREATE SINK copy FROM t WITH (connector = 'postgres', url = '{}', table = 't')",
        postgres.url(&database)
    ));
    until(PATIENCE, || {
        select(&cli, "SELECT state, lag_bytes FROM jobs") == [json!({ "state": "running", "lag_bytes": 0 })]
    });
    cluster.node(1).kill();
    cluster.await_nodes();
    assert_rows_hold(&select(&cli, "SELECT * FROM jobs"), &cli.ok(&["job", "list"]));
}

#[test]
#[ignore = "needs chdb: run scripts/test"]
fn both_engines_print_the_same_and_run_the_manual() {
    let cluster = stuck_cluster();
    let cli = cluster.cli();
    let examples: Vec<_> = MANUAL.split("```sql\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect();
    assert!(examples.len() >= 5);
    let others = [
        "SELECT type, state, count(*) AS n FROM procedures GROUP BY type, state",
        "SELECT * FROM procedures",
        "SELECT * FROM events",
        "SELECT * FROM columns",
        "SELECT (SELECT count(*) FROM jobs) AS jobs_seen, (SELECT count(*) FROM poisons) AS poisons_seen",
    ];
    let lines = |outcome: Outcome| {
        let mut lines: Vec<_> = outcome.expect(0).stdout.lines().map(str::to_owned).collect();
        lines.sort();
        assert!(!lines.is_empty());
        lines
    };
    for sql in others.into_iter().chain(examples) {
        let clickhouse = (!sql.starts_with("-- sqlite")).then(|| on_clickhouse(&cli, &["--", sql]));
        let sqlite = (!sql.starts_with("-- clickhouse")).then(|| lines(cli.run(&["query", "--", sql])));
        if let (Some(sqlite), Some(clickhouse)) = (sqlite, clickhouse.map(|running| lines(running.finish()))) {
            assert_eq!(sqlite, clickhouse, "{sql}");
        }
    }
}

#[test]
fn a_result_that_was_cut_short_says_so() {
    let cut = alone().run(&["query", &format!("{ENDLESS} SELECT n FROM c"), "--limit", "3"]).expect(0);
    assert_eq!(cut.says("truncated: it was cut short after 3 rows").lines().len(), 3);
    let unasked = alone().plain().run(&["query", &format!("{ENDLESS} SELECT n FROM c")]);
    unasked.expect(1).says("truncated").says("Raise --limit");
    let whole = alone().stdin("\u{feff}VALUES (1),\r\n(2), (3);\r\n").run(&["query", "-", "--limit", "3"]).expect(0);
    assert_eq!((whole.lines().len(), whole.stderr.as_str()), (3, ""));
}

#[test]
fn ctrl_c_and_a_timeout_kill_a_query() {
    let sql = format!("{ENDLESS} SELECT n FROM c WHERE n < 20000");
    alone().run(&["query", &sql, "--timeout", "200ms"]).expect(1).says("--timeout has passed, so the query was killed");
    let mut running = alone().spawn(&["query", &sql]);
    running.await_output("{\"n\":1}");
    running.signal(Signal::INT);
    running.finish().expect(1).says("interrupted, so the query was killed");
}

#[test]
#[ignore = "needs script, of util-linux: run scripts/test"]
fn a_terminal_shows_progress() {
    let mut script = Command::new("script");
    let line = r#"exec "$BINARY" --server "$SERVER" --timeout 60s query "$SQL""#;
    script.args(["-qfc", line, "/dev/null"]).env("SHELL", "/bin/sh").env("TERM", "xterm");
    script.env("BINARY", crate::harness::metasrv().get_program()).env("SERVER", free_address());
    script.env("SQL", format!("{ENDLESS} SELECT count(*) FROM c"));
    Running::start(script, b"").await_output("steps, 0 rows so far");
}

#[test]
fn a_query_cannot_take_all_memory() {
    let sql = format!("{ENDLESS} SELECT n, zeroblob(4000000) || n FROM c ORDER BY -n");
    alone().run(&["query", &sql]).expect(1).says("more than 1024 MiB of memory");
}

#[test]
fn refusals_come_before_any_server_is_asked() {
    let empty = tempfile::tempdir().unwrap();
    let mut command = alone().command(&["query", "SELECT * FROM nodes", "--engine", "ClickHouse"]);
    command.env("PATH", empty.path());
    Outcome::of(command).expect(1).says("pip install chdb");
    alone().run(&["query", "DROP TABLE nodes"]).expect(1).says("metasrv sql");
    alone().run(&["query"]).expect(2);
    assert_eq!(alone().ok(&["query", "--schema"]).len(), 11);
}
