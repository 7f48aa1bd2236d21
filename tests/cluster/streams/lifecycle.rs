//! Creating, inspecting, replacing and dropping jobs, with nothing killed.

use std::time::Duration;

use metasrv_testing::{PATIENCE, free_address, long};
use serde_json::{Value, json};

use super::shop::{CREATE_FEED, CREATE_ORDERS, Engines, Shop};
use crate::harness::{Cluster, text, texts};

const MAX_PEAK_KIB: u64 = 256 << 10;

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_job_lives_its_whole_life_on_sqlite() {
    whole_life(Shop::open(Cluster::builder(), Engines::Sqlite));
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_job_lives_its_whole_life_on_postgres() {
    whole_life(Shop::open(Cluster::builder(), Engines::Postgres));
}

fn whole_life(mut shop: Shop) {
    let cli = shop.cli.clone();
    shop.source("INSERT INTO orders (id) SELECT generate_series(1, 300)");
    cli.sql(CREATE_ORDERS);
    shop.await_table();
    shop.create_sinks();
    shop.await_everything();
    cli.stdin(r#"{"id": 1000}"#).run(&["rows", "put", "orders"]).expect(1).says("DROP CONNECTOR");

    shop.under_load(|shop| {
        let moved = format!("ALTER SOURCE shop SET (url = '{}?application_name=moved')", shop.url());
        let id = text(&cli.sql(&moved), "procedure_id");
        assert_eq!(cli.procedure(&id)["type"], "metasrv-procedure::ReplaceStreamJob");
        cli.sql("ALTER TABLE orders ADD COLUMN note text");
        cli.ok(&["job", "snapshot", "orders"]);
    });
    shop.await_everything();
    assert!(text(&shop.await_job("orders", "running"), "from").ends_with("moved"));
    shop.assert_slots_and_publications(1);

    // PostgreSQL logs nothing for the rows that take the default, so only the backfill can bring it.
    shop.source("ALTER TABLE orders ADD COLUMN status text DEFAULT 'open'");
    cli.sql("ALTER TABLE orders ADD COLUMN status text");
    shop.await_everything();
    assert_eq!(cli.scan("orders")[0]["status"], "open");
    cli.run(&["sql", "ALTER TABLE orders DROP COLUMN n"]).expect(1).says("feed");
    cli.sql("ALTER TABLE orders DROP COLUMN note");
    shop.source("TRUNCATE orders; INSERT INTO orders (id, n) VALUES (1, 2), (2, 3)");
    assert!(text(&shop.await_job("feed", "stopped"), "error").contains("truncated"));
    cli.sql(&format!("DROP SINK feed; TRUNCATE evens; {CREATE_FEED}"));
    shop.await_everything();

    cli.sql("ALTER TABLE orders DROP CONNECTOR");
    shop.assert_slots_and_publications(0);
    assert_eq!(texts(&cli.ok(&["job", "list"]), "name"), ["audit", "copy", "feed"]);
    cli.put("orders", [json!({ "id": 3, "n": 4, "status": "open" })]);
    shop.source("INSERT INTO orders (id, n) VALUES (3, 4)");
    shop.await_everything();

    cli.run(&["sql", "DROP TABLE orders"]).expect(1).says("audit");
    cli.sql("DROP SINK audit; DROP TABLE orders CASCADE; CREATE TABLE orders (*) FROM shop TABLE 'public.orders'");
    shop.await_table();
    cli.run(&["sql", "DROP SOURCE shop"]).expect(1).says("orders");
    cli.sql("DROP SOURCE shop CASCADE");
    shop.assert_slots_and_publications(0);
    assert_eq!(cli.ok(&["job", "list"]), [] as [Value; 0]);
    cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn commands_show_jobs_and_what_stops_them() {
    let shop = Shop::open(Cluster::builder(), Engines::Sqlite);
    let (cli, plain) = (&shop.cli, shop.cli.plain());
    plain
        .run(&["sql", "--dry-run", CREATE_ORDERS])
        .expect(0)
        .prints("start job default.public.orders: from public.orders");
    shop.source("ALTER TABLE orders REPLICA IDENTITY DEFAULT");
    cli.run(&["sql", CREATE_ORDERS]).expect(1).says("ALTER TABLE public.orders REPLICA IDENTITY FULL");
    shop.assert_slots_and_publications(0);

    let nowhere = format!("ALTER SOURCE shop SET (url = 'postgres://app@{}/shop')", free_address());
    cli.run(&["sql", &nowhere]).expect(1).says("cannot connect").says("try again");
    let secret = "ALTER SOURCE shop SET (password_secret = 'key')";
    cli.run(&["sql", secret]).expect(1).says("--secrets-dir");
    shop.cluster.file("key", "hunter2\n");
    cli.sql(secret);
    shop.source("ALTER TABLE orders REPLICA IDENTITY FULL; INSERT INTO orders (id) SELECT generate_series(1, 9)");
    cli.sql(CREATE_ORDERS);
    shop.create_sinks();
    shop.await_everything();

    let job = shop.await_job("orders", "running");
    assert_eq!((&job["version"], &job["error"]), (&json!(1), &Value::Null));
    assert_eq!(job["snapshot"]["rows_copied"], 9);
    let fragments = job["fragments"].as_array().unwrap();
    let kinds = ["source", "materialize", "merge", "sink", "merge", "sink", "merge", "project", "sink"];
    assert_eq!(texts(fragments, "kind"), kinds);
    assert_eq!(fragments[6]["upstream"], json!([fragments[1]["id"]]));
    plain.run(&["job", "show", "orders"]).expect(0).prints("Retained WAL").prints("9 rows copied");
    plain.run(&["table", "show", "orders"]).expect(0).prints("file audit.jsonl");
    assert_eq!(cli.ok(&["sql", "--dry-run", "ALTER TABLE orders ADD note text"])[0]["jobs"][0]["action"], "replace");
    cli.run(&["job", "show", "evens"]).expect(1).says("not fed by a source");

    cli.sql("ALTER TABLE orders ADD note text");
    shop.await_everything();
    shop.await_job("orders", "running");
    shop.source("ALTER TABLE orders DROP note; UPDATE orders SET n = DEFAULT");
    let job = shop.await_job("orders", "stopped");
    assert!(text(&job, "error").contains("note") && text(&job, "fix").contains("DROP COLUMN note"), "{job}");
    cli.sql("ALTER TABLE orders DROP note");
    shop.await_everything();

    shop.source("ALTER TABLE orders ALTER n DROP NOT NULL");
    cli.sql("ALTER TABLE orders ALTER n SET NOT NULL");
    shop.source("INSERT INTO orders VALUES (10, NULL)");
    assert!(text(&shop.await_job("orders", "stopped"), "fix").contains("Alter the table"));
    cli.sql("ALTER TABLE orders ALTER n DROP NOT NULL");
    shop.await_table();
    shop.eventually(PATIENCE, || {
        let is_idle = |job: &Value| job["state"] == "running" && job["lag_bytes"] == 0 && job["error"].is_null();
        cli.ok(&["job", "list"]).iter().all(is_idle).then_some(()).ok_or("a job has not caught up".into())
    });
    assert!(shop.cluster.nodes.iter().chain(&shop.cluster.servers).all(|member| !member.log().contains("hunter2")));
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn one_huge_transaction_passes_in_bounded_memory() {
    let (rows, patience) = if long() { (1_000_000, Duration::from_secs(1200)) } else { (10_000, PATIENCE) };
    let shop = Shop::open(Cluster::builder(), Engines::Both);
    shop.cli.sql("CREATE TABLE orders (*) FROM shop TABLE 'public.orders' PARTITION BY HASH (id) PARTITIONS 3");
    shop.await_job("orders", "running");
    let end = shop.source(&format!(
        "DROP TRIGGER record ON orders;
         INSERT INTO orders SELECT id, id, repeat(md5(id::text), 8) FROM generate_series(1, {rows}) id;
         SELECT pg_current_wal_flush_lsn()"
    ));
    shop.eventually(patience, || {
        let passed = shop.source(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"));
        (passed == "t").then_some(()).ok_or(format!("the slot has not passed {end}"))
    });
    assert_eq!(shop.cli.run(&["rows", "scan", "orders"]).expect(0).stdout.lines().count(), rows);
    for (id, node) in (1..).zip(&shop.cluster.nodes) {
        let status = std::fs::read_to_string(format!("/proc/{}/status", node.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        let peak_kib: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
        println!("node {id} peaked at {} MiB over {rows} rows", peak_kib >> 10);
        assert!(peak_kib < MAX_PEAK_KIB, "node {id} peaked at {peak_kib} KiB");
    }
}
