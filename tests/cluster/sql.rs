//! `sql`, and the commands that show what it made.

use metasrv_testing::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, text, texts};

#[test]
fn a_created_table_shows_in_every_listing() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    let created = cli.sql(
        "CREATE TABLE Orders (id bigint PRIMARY KEY, n int NOT NULL DEFAULT 7 CHECK (n > 0), note varchar(9))
         PARTITION BY HASH (id) PARTITIONS 3",
    );
    assert_eq!(created["state"], "done");
    assert_eq!(created["warnings"], json!([]));

    let (listed, shown) = (cli.one(&["table", "list"]), cli.one(&["table", "show", "ORDERS"]));
    for (field, value) in
        [("database", json!("default")), ("schema", json!("public")), ("name", json!("orders")), ("version", json!(1))]
    {
        assert_eq!((&listed[field], &shown[field]), (&value, &value));
    }
    assert!(listed["id"].is_u64() && listed["id"] == shown["id"]);
    assert_eq!(shown["primary_key"], json!(["id"]));
    let columns =
        shown["columns"].as_array().unwrap().iter().map(|c| json!([c["name"], c["type"], c["nullable"], c["default"]]));
    assert_eq!(
        columns.collect::<Value>(),
        json!([
            ["id", "bigint", false, null],
            ["n", "integer", false, "7"],
            ["note", "character varying(9)", true, null]
        ])
    );
    cli.plain().run(&["table", "show", "orders"]).expect(0).prints("CHECK (n > 0)");

    let (regions, nodes) = (cli.ok(&["region", "list", "orders"]), cli.ok(&["node", "list"]));
    assert_eq!(texts(&regions, "table"), ["default.public.orders"; 3]);
    for region in &regions {
        assert!(text(region, "location").contains(&format!("node{}", region["node"])), "{region}");
    }
    for (node, member) in nodes.iter().zip(&cluster.nodes) {
        assert_eq!(json!([node["address"], node["alive"], node["regions"]]), json!([member.address, true, 1]));
    }

    let procedure = cli.one(&["procedure", "list", "--table", "orders", "--state", "DONE", "--limit", "1"]);
    assert_eq!(procedure["id"], created["procedure_id"]);
    assert_eq!(
        json!([procedure["type"], procedure["error"], procedure["blocked_by"]]),
        json!(["metasrv-procedure::CreateTable", null, []])
    );
    let full = cli.procedure(&text(&procedure, "id"));
    assert!(
        ["locks", "children", "events"].iter().all(|field| full[field].is_array()) && !full["dump"].is_null(),
        "{full}"
    );

    cli.sql("DROP TABLE orders");
    cli.run(&["table", "show", "orders"]).expect(1).says("orders");
    assert!(cli.ok(&["region", "list"]).is_empty());
    cli.assert_settles();
}

#[test]
fn global_flags_stand_on_either_side_and_names_stay_text() {
    let cluster = Cluster::builder().nodes(1).start();
    let (cli, name) = (cluster.cli(), r#""../注文.'x""; --""#);
    cli.sql("CREATE DATABASE shop");
    cli.plain().run(&["sql", &format!("CREATE TABLE {name} (id int)"), "--db", "shop", "--json"]).expect(0).last();
    assert_eq!(cli.db("shop").one(&["table", "show", name])["name"], r#"../注文.'x"; --"#);
    assert_eq!(cli.one(&["region", "list", &format!("shop.public.{name}")])["table"], format!("shop.public.{name}"));
    assert!(cli.db("default").ok(&["table", "list"]).is_empty());
    cli.db("nope").run(&["dump"]).expect(1).says("nope");
}

#[test]
fn a_request_id_gives_the_first_result_again() {
    let cluster = Cluster::builder().nodes(1).start();
    let create =
        |table: &str| cluster.cli().run(&["sql", &format!("CREATE TABLE {table} (id int)"), "--request-id", "key"]);
    assert_eq!(create("t").expect(0).last(), create("t").expect(0).last());
    create("u").expect(1).says("key");
    cluster.cli().run(&["sql", "CREATE TABLE t (id int)"]).expect(1).says("already exists");
}

#[test]
fn a_file_with_problems_changes_nothing_and_lists_each() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    let bad = cluster.file("bad.sql", "CREATE TABLE a (id int);\nCREATE TABLE b (x int, x int);\n  DROP TABLE c;\n");
    let outcome =
        cli.run(&["sql", "-f", &bad]).expect(1).says("bad.sql:2:1:").says("bad.sql:3:3:").says("Nothing was changed");
    assert_eq!(outcome.last()["state"], "failed");

    let mixed = cluster.file("mixed.sql", "CREATE TABLE a (id int);\nDELETE FROM a;\n");
    cli.run(&["sql", "-f", &mixed]).expect(1).says("mixed.sql:2:1:").says("--skip-unsupported");
    cli.run(&["sql", "CREATE\u{a0}TABLE a (id int)"]).expect(1).says("U+00A0 at column 7");
    cli.run(&["sql", "-f", "missing.sql"]).expect(1).says("missing.sql");
    cli.run(&["sql", &mixed]).expect(2).says("-f");
    assert!(cli.ok(&["table", "list"]).is_empty());

    let summary = cli.run(&["sql", "-f", &mixed, "--skip-unsupported"]).expect(0).says("DELETE").last();
    assert!(summary["warnings"].to_string().contains("line 2"), "{summary}");
    assert_eq!(cli.stdin("-- nothing\n").one(&["sql", "-f", "-"])["state"], "done");
}

#[test]
fn a_divided_file_that_fails_midway_says_what_is_done_and_what_is_not() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    cli.put("t", [json!({ "id": null })]);
    let script =
        "CREATE TABLE a (id int); COMMIT;\nALTER TABLE t ALTER id SET NOT NULL; COMMIT;\nCREATE TABLE z (id int);";
    let outcome =
        cli.stdin(script).run(&["sql", "-"]).expect(1).says("1 of 3 transactions").says("Not run: the remaining 1");
    let summary = outcome.last();
    assert_eq!(json!([summary["state"], summary["done"], summary["total"]]), json!(["partial", 1, 3]));
    let children = &cli.procedure(&text(&summary, "procedure_id"))["children"];
    assert_eq!(texts(children.as_array().unwrap(), "state"), ["done", "rolled_back", "not_started"]);
    assert_eq!(texts(&cli.ok(&["table", "list"]), "name"), ["a", "t"]);
}

#[test]
fn a_dry_run_shows_regions_and_data_loss_and_changes_nothing() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int, old text)");
    let (region, before) = (cli.one(&["region", "list"]), cli.one(&["dump"]));
    let words = ["sql", "--dry-run", "ALTER TABLE t DROP old;\nCREATE TABLE u (id int)"];
    let plan = cli.ok(&words);
    assert_eq!(plan[0]["regions"][0]["id"], region["id"]);
    assert!(plan[0]["data_loss"].to_string().contains("old") && plan[1]["data_loss"] == json!([]), "{plan:?}");
    assert_eq!(json!([plan[1]["line"], plan[2]["state"]]), json!([2, "dry_run"]));
    cli.plain().run(&words).expect(0).prints("LOSES DATA");
    assert_eq!(cli.one(&["dump"]), before);
}

#[test]
fn a_dump_saved_on_windows_loads_back_unchanged() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli().plain();
    cluster.cli().sql("CREATE DATABASE copy; CREATE TABLE t (id serial PRIMARY KEY, s text DEFAULT 'é') PARTITION BY HASH (id) PARTITIONS 2");
    let dump = cli.run(&["dump"]).expect(0).prints("PARTITIONS 2").stdout;
    let saved: Vec<u8> =
        format!("\u{feff}{}", dump.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    cli.db("copy").run(&["sql", "-f", &cluster.file("dump.sql", saved)]).expect(0);
    let statements = |dump: &str| dump.lines().filter(|line| !line.starts_with("--")).collect::<String>();
    assert_eq!(statements(&cli.db("copy").run(&["dump"]).expect(0).stdout), statements(&dump));
    assert!(!cli.run(&["dump", "--postgres"]).expect(0).prints("CREATE TABLE").stdout.contains("PARTITIONS"));
}

#[test]
fn ctrl_c_and_a_time_out_print_the_id_and_leave_the_procedure_running() {
    let mut cluster = Cluster::builder().nodes(1).server_flags(&["--node-timeout", "10m"]).start();
    let cli = cluster.cli();
    cluster.node(1).kill();
    let mut waiting = cli.spawn(&["sql", "CREATE TABLE t (id int)"]);
    waiting.await_output("procedure cancel");
    waiting.signal(Signal::INT);
    let outcome = waiting.finish().expect(3).says("still running");
    let id = text(&outcome.last(), "procedure_id");
    outcome.says(&format!("procedure wait {id}"));
    cli.run(&["procedure", "wait", &id, "--timeout", "100ms"]).expect(3).says(&id).says("still running");

    cluster.heal();
    assert_eq!(cli.one(&["procedure", "wait", &id])["state"], "done");
}

#[test]
fn bench_counts_every_operation_that_it_completed() {
    let cluster = Cluster::builder().nodes(2).start();
    let cli = cluster.cli();
    let bench = |workload| cli.one(&["bench", workload, "--clients", "2", "--seconds", "0.3", "--regions", "2"]);
    let altered = bench("alter-table");
    let changes: u64 = cli.ok(&["table", "list"]).iter().map(|table| table["version"].as_u64().unwrap() - 1).sum();
    assert_eq!(altered["operations"], changes);

    let created = bench("create-table");
    assert_eq!(created["operations"], cli.ok(&["region", "list"]).len() / 2 - 2);
    let figure = |field: &str| created[field].as_f64().unwrap();
    assert!(figure("per_second") > 0.0 && 0.0 < figure("p50_ms") && figure("p50_ms") <= figure("p99_ms"), "{created}");
}
