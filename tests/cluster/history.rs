//! What a procedure shows of itself: its SQL, and the rows that a long step has done.

use serde_json::{Value, json};

use crate::console::api::page;
use crate::console::browser::Browser;
use crate::harness::{Cluster, Kind, Shards, on_both_engines, text, texts};

on_both_engines!(no_value_of_a_row_reaches_history_a_backup_or_a_log);

fn no_value_of_a_row_reaches_history_a_backup_or_a_log(kind: Kind) {
    let shards = Shards::start(&[kind]);
    let (cluster, cli) = (&shards.cluster, shards.cluster.cli());
    cli.sql("CREATE TABLE t (n int PRIMARY KEY, v text UNIQUE, d date); INSERT INTO t VALUES (1, 'private-1')");
    cli.sql("INSERT INTO t VALUES (2, 'private-2')");
    cli.sql("INSERT INTO t VALUES (3, 'private-3'); COMMIT; INSERT INTO t VALUES (4, 'private-4')");
    for (sql, cause) in [
        (
            "INSERT INTO t VALUES (5, NULL), ('private-5', NULL)",
            r#"row 2: column "n": invalid input syntax for type integer"#,
        ),
        (r#"INSERT INTO t VALUES (5, "private-6")"#, r#"row 1: column "v": a value cannot refer to a column"#),
        ("INSERT INTO t VALUES (5, 'private-1')", "t_v_key"),
        ("INSERT INTO t VALUES (1, 'private-7'); COMMIT; INSERT INTO t VALUES (8, 'private-8')", "t_pkey"),
        ("ALTER TABLE t ALTER v TYPE int USING v::int", r#"column "v": invalid input syntax for type integer"#),
        ("UPDATE t SET d = v::date", r#"column "d""#),
    ] {
        cli.run(&["sql", sql]).expect(1).says(cause);
    }
    cli.sql("DROP TABLE t");

    let backup = cluster.folder().join("backup");
    cli.ok(&["backup", backup.to_str().unwrap()]);
    let history = texts(&cli.ok(&["procedure", "list"]), "id").into_iter().map(|id| cli.procedure(&id).to_string());
    let logs = cluster.servers.iter().chain(&cluster.nodes).map(|member| member.log());
    let backup = String::from_utf8_lossy(&std::fs::read(backup).unwrap()).into_owned();
    assert!(backup.contains("INSERT INTO t VALUES ..."), "a backup is plain text");
    for kept in history.chain(logs).chain([backup]) {
        assert!(!kept.contains("private-"), "{kept}");
    }
}

#[test]
fn history_has_the_sql_as_it_was_sent_but_no_inserted_value() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    cli.sql("alter table t add a text");
    let id =
        text(&cli.sql("-- Seeds.\nINSERT INTO t VALUES (1, 'secret');\nALTER TABLE t\n  ADD b int;"), "procedure_id");
    let kept = "-- Seeds.\nINSERT INTO t VALUES ...;\nALTER TABLE t\n  ADD b int;";

    assert_eq!(
        texts(&cli.ok(&["procedure", "list"]), "sql"),
        [kept, "alter table t add a text", "CREATE TABLE t (id int)"]
    );
    assert_eq!(cli.one(&["query", "SELECT id FROM procedures WHERE sql LIKE '%ADD b%'"])["id"], id);
    cli.plain().run(&["procedure", "list"]).prints("INSERT INTO t VALUES ...; ALTER TABLE t ADD b int;");
    cli.plain().run(&["procedure", "show", &id]).prints("SQL\n  -- Seeds.\n  INSERT INTO t VALUES ...;\n");
    let (shown, console) = (cli.procedure(&id), page(&cluster.servers[0], &format!("procedure?id={id}")));
    assert_eq!([&shown["sql"], &console["sql"]["text"]], [kept; 2]);
    assert!(!format!("{shown} {console}").contains("secret"), "{shown:#}");
}

#[test]
fn a_list_holds_only_the_start_of_a_long_file() {
    let cluster = Cluster::builder().nodes(0).start();
    let (cli, server) = (cluster.cli(), &cluster.servers[0]);
    let sql = format!("CREATE SCHEMA s;\n{}", "/* é */\n".repeat(100_000));
    let id = text(&cli.stdin(sql.as_str()).one(&["sql", "-"]), "procedure_id");

    assert_eq!(cli.procedure(&id)["sql"], sql);
    let listed = text(&cli.one(&["procedure", "list"]), "sql");
    assert!(listed.len() < 4_200 && sql.starts_with(listed.strip_suffix('…').unwrap()));
    let shown = cli.plain().run(&["procedure", "show", &id]).prints("the first 20 of 100001 lines");
    assert!(shown.stdout.len() < 4_000 && page(server, "procedures").to_string().len() < 1_000);
    assert_eq!(page(server, &format!("procedure?id={id}"))["sql"]["cut"], true);
}

const REWRITE: &str = "ALTER TABLE t ALTER n TYPE numeric USING n / 7.0";

/// So many that a rewrite is still under way when a test has looked at it.
fn with_many_rows() -> Shards {
    let shards = Shards::start(&[Kind::Sqlite]);
    let cli = shards.cluster.cli();
    cli.sql("CREATE TABLE t (n int); INSERT INTO t VALUES (0)");
    let fill = "WITH RECURSIVE i (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM i LIMIT 999999) \
                INSERT INTO $table (n) SELECT n FROM i";
    shards.tamper(&shards.regions("t")[0], fill);
    shards
}

#[test]
fn a_long_stage_shows_its_rows_everywhere_and_can_be_cancelled() {
    let shards = with_many_rows();
    let cli = shards.cluster.cli();
    let mut waiting = cli.spawn(&["sql", REWRITE]);
    waiting.await_output(" rows");
    let id = text(&cli.ok(&["procedure", "list"])[0], "id");
    let console = page(&shards.cluster.servers[0], &format!("procedure?id={id}"));
    for rows in [&cli.procedure(&id)["step_progress"], &console["procedure"]["rows"]] {
        assert!((1..rows["total"].as_u64().unwrap()).contains(&rows["done"].as_u64().unwrap()), "{rows}");
    }
    cli.ok(&["procedure", "cancel", &id]);
    assert_eq!(waiting.finish().expect(1).says("of 1,000,000 rows").last()["state"], json!("rolled_back"));
    assert_eq!(cli.procedure(&id)["step_progress"], Value::Null);
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_console_shows_sql_as_text_and_a_bar_of_rows() {
    let shards = with_many_rows();
    let mut browser = Browser::open(&format!("http://{}/", shards.cluster.servers[0].http));
    let has_bar = "document.querySelector('progress').position > 0";
    shards.cluster.cli().submit(&format!("{REWRITE};\nCOMMENT ON TABLE t IS '<img src=x>';"));
    browser.sees("tr", &[REWRITE, "of 1,000,000 rows"]);
    browser.until(has_bar);
    browser.activate("nav a", "Procedures");
    browser.sees("tr", &["done", "INSERT INTO t VALUES ..."]);
    browser.screenshot("procedures-with-rows");
    browser.activate("tbody a", "2 statements");
    browser.sees(".card pre", &[REWRITE, "<img src=x>"]);
    browser.until(has_bar);
    browser.screenshot("procedure-with-rows");
    browser.resize(360, 640);
    browser.until("innerWidth === 360 && document.documentElement.scrollWidth <= 360");
    assert_eq!(browser.eval("document.querySelectorAll('main img').length"), 0);
}

#[test]
fn a_failure_names_its_line_and_what_a_commit_has_kept() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (n int); INSERT INTO t VALUES (NULL)");
    let failing = "ALTER TABLE t ADD a int;\nALTER TABLE t ALTER n SET NOT NULL;";
    cli.run(&["sql", failing]).expect(1).says("error: line 2: ").says("wholly undone");
    let divided = format!("CREATE SCHEMA s; COMMIT;\n{failing} COMMIT;\nDROP TABLE t");
    let outcome = cli.run(&["sql", &divided]).expect(1).says("error: line 3: region");
    outcome.says("kept: 1 of 3 transactions\n  line 1: CREATE SCHEMA").says("1 transaction\n  line 4: DROP TABLE");
}
