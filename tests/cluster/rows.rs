//! `rows put` and `rows scan`.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::Cluster;

#[test]
fn rows_are_routed_upserted_and_given_their_defaults() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    cli.sql(
        "CREATE TABLE t (id serial PRIMARY KEY, price numeric(5, 2) DEFAULT 1, at timestamptz, ok bool)
         PARTITION BY HASH (id) PARTITIONS 4",
    );
    let input = "\u{feff}{\"at\": \"2024-01-02 03:04:05+02\"}\r\n\r\n{\"ok\": true}\r\n{}";
    assert_eq!(cli.stdin(input).one(&["rows", "put", "t"])["written"], 3);
    cli.put("t", [json!({ "id": 3.0, "price": "2.5" }), json!({})]);
    let expected = [
        json!({ "id": 1, "price": "1.00", "at": "2024-01-02 01:04:05+00", "ok": null }),
        json!({ "id": 2, "price": "1.00", "at": null, "ok": true }),
        json!({ "id": 3, "price": "2.50", "at": null, "ok": null }),
        json!({ "id": 4, "price": "1.00", "at": null, "ok": null }),
    ];
    assert_eq!(cli.scan("t"), expected);

    cli.sql("CREATE TABLE log (line text)");
    cli.put("log", vec![json!({ "line": "same" }); 2]);
    assert_eq!(cli.scan("log").len(), 2);
}

#[test]
fn a_bad_row_anywhere_in_a_file_keeps_every_row_out() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, name varchar(3))");
    let good: String = (0..2_500).map(|id| format!("{{\"id\": {id}}}\n")).collect();
    let file = cluster
        .file("rows.jsonl", format!("{good}\n{{\"id\": 1, \"name\": \"long\"}}\n{{\"name\": \"a\"}}\nnot json\n"));
    let outcome = cli.run(&["rows", "put", "t", &file]).expect(1).says("No rows were written");
    outcome.says("line 2502: column name: value too long").says("line 2503: column id").says("line 2504");
    cli.stdin("[{\"id\": 1}]").run(&["rows", "put", "t"]).expect(1).says("JSON array");
    assert!(cli.scan("t").is_empty());

    cli.stdin(good).ok(&["rows", "put", "t"]);
    assert_eq!(cli.scan("t").len(), 2_500);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = cli.command(&["rows", "scan", "t"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr.as_slice()), (Some(0), &b""[..]));
}

#[test]
fn a_row_that_a_region_refuses_is_reported_with_exactly_the_rows_written() {
    let cluster = Cluster::builder().nodes(2).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (line int, k int UNIQUE) PARTITION BY HASH (k) PARTITIONS 4");
    let input: String = (1..=20).map(|line| format!("{}\n", json!({ "line": line, "k": line.min(19) }))).collect();
    let report =
        cli.stdin(input).run(&["rows", "put", "t"]).expect(1).says("line 20: column k").says("Written:").last();
    let ranges: Vec<(u64, u64)> = serde_json::from_value(report["written_lines"].clone()).unwrap();
    let reported: BTreeSet<u64> = ranges.into_iter().flat_map(|(first, last)| first..=last).collect();
    assert_eq!(reported, cli.scan("t").iter().map(|row| row["line"].as_u64().unwrap()).collect());
}

#[test]
fn a_write_waits_for_its_datanode_and_fails_plainly_without_it() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE log (n int)");
    cluster.node(1).kill();
    cli.stdin("{\"n\": 1}")
        .run(&["rows", "put", "log", "--timeout", "1s"])
        .expect(1)
        .says("node 1")
        .says("No rows were written");
    cli.run(&["rows", "scan", "log", "--timeout", "1s"]).expect(1).says("node 1");

    let writing = cli.stdin("{\"n\": 2}").spawn(&["rows", "put", "log"]);
    cluster.heal();
    writing.finish().expect(0);
    assert_eq!(cli.scan("log"), [json!({ "n": 2 })]);
}

#[test]
fn timeout_ends_a_put_that_waits_for_the_store_or_for_a_datanode() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id serial PRIMARY KEY)");
    let put = |row: &str| cli.stdin(row).run(&["rows", "put", "t", "--timeout", "1"]);

    let store = rusqlite::Connection::open(cluster.folder().join("meta.db")).unwrap();
    store.execute_batch("BEGIN IMMEDIATE").unwrap();
    put("{}").expect(1).says("--timeout has passed").says("No rows were written");
    drop(store);

    cluster.node(1).freeze();
    let unanswered = put(r#"{"id": 7}"#).expect(3).says("--timeout has passed");
    assert_eq!(unanswered.last()["unknown_lines"], json!([[1, 1]]));
}

#[test]
fn an_ambiguous_date_or_a_bad_range_is_refused_and_two_spellings_are_one_key() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (r int4range PRIMARY KEY, d date)");
    for (row, cause) in
        [(r#"{"r": "[1,2)", "d": "04.03.2024"}"#, "ambiguous date"), (r#"{"r": "[2,1)"}"#, "lower bound")]
    {
        cli.stdin(row).run(&["rows", "put", "t"]).expect(1).says(cause);
    }
    cli.put("t", [json!({ "r": "(1,3]" }), json!({ "r": "[2,4)", "d": "2024-03-04" })]);
    assert_eq!(cli.scan("t"), [json!({ "r": "[2,4)", "d": "2024-03-04" })]);
}
