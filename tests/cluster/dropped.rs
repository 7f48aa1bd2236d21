//! Dropped tables, which are kept for a time and can be brought back.

use metasrv_testing::{PATIENCE, until};
use serde_json::json;

use crate::harness::{Builder, Cluster, Kind, Shards, on_both_engines, text, texts};

const ORDERS: &str =
    "CREATE TABLE shop.orders (id serial PRIMARY KEY, mood shop.mood, n int) PARTITION BY HASH (id) PARTITIONS 3";

pub fn keeping(time: &str) -> Builder {
    Cluster::builder().server_flags(&["--keep-dropped", time])
}

fn a_table_comes_back_with_its_rows_indexes_and_sequence(kind: Kind) {
    let mut shards = Shards::with(keeping("1h"), &[kind, Kind::Sqlite]);
    let cli = shards.cluster.cli();
    let schema = "CREATE SCHEMA shop; CREATE TYPE shop.mood AS ENUM ('calm')";
    cli.sql(&format!("{schema}; {ORDERS}; CREATE INDEX by_n ON shop.orders (n)"));
    cli.sql("INSERT INTO shop.orders (mood, n) VALUES ('calm', 1), (NULL, 2)");
    let (rows, dump) = (cli.scan("shop.orders"), cli.plain().run(&["dump"]).stdout);

    cli.sql("DROP SCHEMA shop CASCADE");
    assert_eq!(cli.ok(&["table", "list"]).len(), 0);
    cli.run(&["rows", "scan", "shop.orders"]).expect(1).says("does not exist");
    let kept = cli.one(&["table", "list", "--dropped"]);
    assert!(kept["name"] == "orders" && kept["bytes"].as_u64() > Some(0), "{kept}");
    cli.stdin(r#"{"id": 9}"#)
        .run(&["rows", "put", &format!("shop.{}", text(&kept, "kept_as"))])
        .expect(1)
        .says("dropped");
    cli.assert_settles();
    cli.ok(&["node", "drain", "1"]);
    shards.cluster.servers[0].restart();
    shards.cluster.await_nodes();

    cli.sql("CREATE SCHEMA shop; UNDROP TABLE shop.orders");
    assert_eq!((cli.scan("shop.orders"), cli.plain().run(&["dump"]).stdout), (rows, dump));
    cli.sql("INSERT INTO shop.orders (n) VALUES (3)");
    assert_eq!(cli.scan("shop.orders").len(), 3);

    cli.sql(&format!("DROP TABLE shop.orders; {ORDERS}; CREATE INDEX by_n ON shop.orders (n)"));
    cli.run(&["sql", "UNDROP TABLE shop.orders"]).expect(1).says("with AS");
    cli.sql("UNDROP TABLE shop.orders AS earlier");
    assert_eq!([cli.scan("shop.orders").len(), cli.scan("shop.earlier").len()], [0, 3]);

    cli.sql("DROP TABLE shop.orders PURGE; DROP TABLE shop.earlier");
    assert_eq!(texts(&cli.ok(&["table", "list", "--dropped"]), "name"), ["earlier"]);
    cli.sql("PURGE TABLE shop.earlier");
    cli.run(&["sql", "UNDROP TABLE shop.earlier"]).expect(1).says("no dropped table");
    assert_eq!(cli.ok(&["region", "list"]).len(), 0);
    cli.assert_settles();
}

#[test]
fn a_procedure_purges_a_table_whose_time_is_up() {
    let cluster = keeping("1s").start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int); COMMIT; DROP TABLE t");
    until(PATIENCE, || cli.ok(&["region", "list"]).is_empty());
    cli.assert_settles();
    assert_eq!(cli.ok(&["procedure", "list"])[0]["requester"], "--keep-dropped");
}

#[test]
fn a_client_that_had_the_table_open_cannot_write_to_it() {
    let cluster = keeping("1h").start();
    let (cli, runtime) = (cluster.cli(), tokio::runtime::Runtime::new().unwrap());
    cli.sql("CREATE TABLE t (id int)");
    let client = metasrv_client::Client::new([cluster.addresses()]).unwrap();
    let mut rows =
        runtime.block_on(client.rows(metasrv_client::v1::Name { name: "t".into(), ..Default::default() })).unwrap();
    cli.sql("DROP TABLE t");
    assert!(runtime.block_on(rows.put(&[json!({ "id": 1 }).to_string()])).is_err());
    cli.sql("UNDROP TABLE t");
    assert_eq!(cli.scan("t").len(), 0);
}

on_both_engines!(a_table_comes_back_with_its_rows_indexes_and_sequence);
