//! Changes that meet real regions: bad rows, held locks, moved nodes and mixed engines.

use std::collections::BTreeSet;
use std::process::Command;

use metasrv_testing::Postgres;
use serde_json::json;

use crate::harness::{Cluster, Kind, Running, Shards, on_both_engines, text, texts};

const MIXED: [Kind; 2] = [Kind::Sqlite, Kind::Postgres];

on_both_engines!(one_bad_row_undoes_a_change_on_every_region);

fn one_bad_row_undoes_a_change_on_every_region(kind: Kind) {
    let shards = Shards::start(&[kind; 2]);
    let cli = shards.cluster.cli();
    cli.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a text, b text, c int)
         PARTITION ON COLUMNS (id) (id < 10, id >= 10 AND id < 20, id >= 20 AND id < 30, id >= 30)",
    );
    cli.put("t", (0..40).map(|id| json!({ "id": id, "a": "1", "b": "2", "c": 3 })));
    cli.put("t", [json!({ "id": 25, "a": null, "b": "many", "c": 70_000 })]);
    let (rows, table) = (cli.scan("t"), cli.one(&["table", "show", "t"]));
    let holder = &shards.regions("t")[2];
    let changes = [
        ("ALTER a SET NOT NULL", "a"),
        ("ALTER b TYPE int USING b::int", "b"),
        ("ALTER b TYPE varchar(3)", "b"),
        ("DROP a, ADD d int DEFAULT 1, ALTER c TYPE smallint", "c"),
    ];
    for (change, column) in changes {
        let outcome = cli.run(&["sql", &format!("ALTER TABLE t {change}")]).expect(1);
        assert_eq!(outcome.last()["state"], "rolled_back", "{outcome}");
        let place = format!("region {} of table default.public.t on node {}", holder.id, holder.node);
        outcome.says(&place).says(&format!("column \"{column}\""));
        assert_eq!((&cli.scan("t"), &cli.one(&["table", "show", "t"])), (&rows, &table), "{change}");
        cli.assert_settles();
    }

    // The regions that had prepared take what the changes would have refused.
    cli.put("t", [json!({ "id": 5, "a": null, "b": "many", "c": 70_000 })]);
    cli.put("t", [5, 25].map(|id| json!({ "id": id, "a": "1", "b": "2", "c": 3 })));
    cli.sql("ALTER TABLE t ALTER a SET NOT NULL, ALTER b TYPE int USING b::int, ALTER c TYPE smallint");
    assert_eq!(cli.scan("t").iter().filter(|row| row["b"] == 2).count(), 40);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn an_open_transaction_is_named_and_holds_up_no_reader() {
    let shards = Shards::with(Cluster::builder().server_flags(&["--max-attempts", "1000"]), &[Kind::Postgres]);
    let (cli, postgres, database) = (shards.cluster.cli(), shards.postgres(), &shards.databases[&1]);
    cli.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2");
    cli.put("t", (0..10).map(|id| json!({ "id": id })));
    let region = &shards.regions("t")[1];
    let count = format!("SELECT count(*) FROM {}", region.location);

    let mut psql = Command::new(Postgres::program("psql"));
    psql.args(["-XqAt", &postgres.url(database), "-c", "BEGIN", "-c", &count]);
    psql.args(["-c", "SELECT pg_backend_pid() || ' holds it'", "-c", "SELECT pg_sleep(600)"]);
    let mut holder = Running::start(psql, b"");
    holder.await_output("holds it");
    let output = holder.stdout();
    let words: Vec<_> = output.split_whitespace().collect();
    let (rows_in_region, pid) = (words[0], words[1]);

    let id = cli.submit("ALTER TABLE t ADD note text");
    let error = cli.await_error(&id, &format!("pid {pid}"));
    assert!(error.contains(&format!("region {}", region.id)), "{error}");
    for _ in 0..5 {
        assert_eq!(cli.scan("t").len(), 10);
        assert_eq!(postgres.sql(database, &count), rows_in_region);
    }
    cli.sql("CREATE TABLE other (id int)");
    cli.await_error(&id, &format!("pid {pid}"));

    postgres.sql(database, &format!("SELECT pg_terminate_backend({pid})"));
    cli.await_state(&id, "done");
    assert_eq!(cli.scan("t")[0], json!({ "id": 0, "note": null }));
    cli.assert_settles();
}

#[test]
fn nodes_that_swap_addresses_refuse_each_others_calls() {
    let builder = Cluster::builder().server_flags(&["--max-attempts", "1000", "--node-timeout", "10m"]);
    let mut shards = Shards::with(builder, &[Kind::Sqlite; 2]);
    let cli = shards.cluster.cli();
    let [first, second] = [1, 2].map(|id| {
        shards.cluster.node(id).kill();
        shards.cluster.node(id).address.clone()
    });

    // They still advertise their old addresses, so the leader keeps reaching the wrong one.
    let unannounced = [shards.start_at(1, &second, &first), shards.start_at(2, &first, &second)];
    let id = cli.submit("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 4");
    cli.await_error(&id, "this is node");
    drop(unannounced);

    let _announced = [shards.start_at(1, &second, &second), shards.start_at(2, &first, &first)];
    cli.await_state(&id, "done");
    assert_eq!(texts(&cli.ok(&["node", "list"]), "address"), [second, first]);
    cli.put("t", (0..20).map(|id| json!({ "id": id })));
    assert_eq!(cli.scan("t").len(), 20);
    cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_table_on_both_engines_is_migrated_as_one() {
    let shards = Shards::start(&MIXED);
    let cli = shards.cluster.cli();
    let created = cli.sql(
        "CREATE TYPE mood AS ENUM ('sad', 'ok');
         CREATE TABLE t (id int PRIMARY KEY, price text, mood mood CHECK (mood IS NOT NULL), old int)
         PARTITION BY HASH (id) PARTITIONS 4",
    );
    assert_eq!(created["warnings"], json!([]));
    assert_eq!(shards.regions("t").iter().map(|region| region.node).collect::<BTreeSet<_>>().len(), 2);
    cli.put("t", (10..50).map(|id| json!({ "id": id, "price": format!("{id}.005"), "mood": "ok", "old": 1 })));

    cli.sql(
        "ALTER TABLE t ALTER id TYPE bigint, ALTER price TYPE numeric(5, 2) USING price::numeric, DROP old,
             ADD n serial, ADD token uuid NOT NULL DEFAULT gen_random_uuid(), ADD at timestamptz DEFAULT now();
         ALTER TYPE mood RENAME VALUE 'ok' TO 'fine';
         ALTER TABLE t RENAME price TO cost;
         ALTER TABLE t RENAME TO u;
         CREATE UNIQUE INDEX ON u (cost, id)",
    );
    let rows = cli.scan("u");
    let distinct = |column: &str| rows.iter().map(|row| row[column].to_string()).collect::<BTreeSet<_>>();
    assert_eq!([rows.len(), distinct("token").len(), distinct("at").len()], [40, 40, 1]);
    assert_eq!(distinct("n"), (1..=40).map(|n| n.to_string()).collect());
    assert!(rows.iter().all(|row| text(row, "cost") == format!("{}.01", row["id"]) && row["mood"] == "fine"));

    // An upsert finds its row in the same region under the wider key, and now() is read anew.
    cli.put("u", [json!({ "id": 10, "mood": "sad" })]);
    let after = cli.scan("u");
    let replaced = after.iter().find(|row| row["id"] == 10).unwrap();
    assert_eq!((after.len(), &replaced["n"]), (40, &json!(41)));
    assert_ne!(text(replaced, "at"), text(&rows[0], "at"));
    cli.assert_settles();
}

#[test]
fn now_is_one_value_even_on_a_region_that_changes_after_a_failover() {
    let mut cluster = Cluster::builder().nodes(2).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int) PARTITION BY HASH (id) PARTITIONS 4");
    cli.put("t", (0..20).map(|id| json!({ "id": id })));
    cluster.node(2).kill();
    let id = cli
        .submit("ALTER TABLE t ADD a timestamptz NOT NULL DEFAULT now(), ADD b timestamptz DEFAULT current_timestamp");
    cli.await_error(&id, "node 2");
    cluster.servers[0].kill();
    cluster.heal();
    cli.await_state(&id, "done");
    let rows = cli.scan("t");
    let times: BTreeSet<_> = texts(&rows, "a").into_iter().chain(texts(&rows, "b")).collect();
    assert_eq!((rows.len(), times.len()), (20, 1), "{times:?}");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn both_engines_refuse_a_row_in_the_same_words() {
    let misfits = [
        (json!({ "id": "one" }), "id", "invalid input"),
        (json!({ "id": 3_000_000_000_u64 }), "id", "out of range"),
        (json!({ "name": "a" }), "id", "null"),
        (json!({ "id": 3, "name": "long" }), "name", "too long"),
        (json!({ "id": 3, "price": "100" }), "price", "overflow"),
        (json!({ "id": 3, "mood": "angry" }), "mood", "angry"),
        (json!({ "id": 3, "day": "2023-02-29" }), "day", "2023-02-29"),
        (json!({ "id": 3, "colour": "red" }), "colour", ""),
        (json!({ "id": 3, "name": "ada" }), "name", "t_name_key"),
        (json!({ "id": 3, "price": "1.0" }), "price", "by_price"),
    ];
    let [on_sqlite, on_postgres] = MIXED.map(|kind| {
        let shards = Shards::start(&[kind]);
        let cli = shards.cluster.cli();
        cli.sql(
            "CREATE TYPE mood AS ENUM ('ok');
             CREATE TABLE t (id int PRIMARY KEY, name varchar(3) UNIQUE, price numeric(4, 2), mood mood, day date);
             CREATE UNIQUE INDEX by_price ON t (price);
             INSERT INTO t VALUES (1, 'ada', 1)",
        );
        let refusals = misfits.each_ref().map(|(row, column, reason)| {
            let outcome = cli.stdin(format!("{{\"id\": 2}}\n\n{row}\n")).run(&["rows", "put", "t"]).expect(1);
            outcome.says(&format!("line 3: column {column}: ")).says(reason).stderr
        });
        assert_eq!(cli.scan("t").len(), 1);
        refusals
    });
    assert_eq!(on_sqlite, on_postgres);
}

#[test]
fn new_bounds_must_hold_a_sequences_current_value() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int GENERATED BY DEFAULT AS IDENTITY (START 40000)); CREATE SEQUENCE unused");
    cli.put("t", [json!({}), json!({})]);
    cli.sql("TRUNCATE t; ALTER TABLE t ALTER id SET START WITH 1");
    cli.run(&["sql", "ALTER TABLE t ALTER id TYPE smallint"]).expect(1).says("stands at 40001");
    cli.run(&["sql", "ALTER SEQUENCE unused MINVALUE 5 START 5"]).expect(1).says("stands at 1");

    cli.sql("ALTER SEQUENCE unused MINVALUE 5 START 5 RESTART; ALTER TABLE t ALTER id SET MAXVALUE 40002");
    cli.put("t", [json!({})]);
    assert_eq!(cli.scan("t"), [json!({ "id": 40_002 })]);
}
