//! A request is one transaction, on both engines.

use metasrv_client::Client;
use metasrv_client::v1::Name;
use metasrv_testing::{Etcd, long};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::harness::{Cli, Cluster, Kind, Shards, texts};

/// A table `t (id, v)` with twenty rows, in a region on each engine.
fn filled() -> (Shards, Cli) {
    let shards = Shards::start(&[Kind::Sqlite, Kind::Postgres]);
    let cli = shards.cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY HASH (id) PARTITIONS 2");
    cli.put("t", (1..=20).map(|id| json!({ "id": id, "v": id })));
    (shards, cli)
}

fn column(cli: &Cli, name: &str) -> Vec<i64> {
    let mut values: Vec<_> = cli.scan("t").iter().map(|row| row[name].as_i64().unwrap()).collect();
    values.sort_unstable();
    values
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_file_that_fails_loses_no_column_and_one_that_passes_is_one_change() {
    let (_shards, cli) = filled();
    let before = cli.scan("t");
    let file = |filter: &str| {
        format!(
            "BEGIN;\nCREATE TABLE u (id int);\nALTER TABLE t ADD w int;\nUPDATE t SET w = v * 2 {filter};\n\
             ALTER TABLE t DROP v;\nALTER TABLE t ALTER w SET NOT NULL;\nCOMMIT;"
        )
    };
    let failed = cli.run(&["sql", &file("WHERE id <> 7")]).expect(1).says("line 6");
    assert_eq!(failed.last()["state"], "rolled_back");
    assert_eq!((cli.scan("t"), texts(&cli.ok(&["table", "list"]), "name")), (before, vec!["t".to_owned()]));

    cli.sql(&file(""));
    assert_eq!(column(&cli, "w"), Vec::from_iter((1..=20).map(|id| id * 2)));
    assert_eq!(cli.one(&["table", "show", "t"])["version"], 2);
    cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn rows_are_numbered_from_a_sequence_before_the_commit() {
    let (_shards, cli) = filled();
    cli.sql("CREATE SEQUENCE high START 32760; CREATE SEQUENCE round MAXVALUE 5 CYCLE");
    for refused in ["smallint DEFAULT nextval('high')", "serial CHECK (n < 20)", "int UNIQUE DEFAULT nextval('round')"]
    {
        let outcome = cli.run(&["sql", &format!("ALTER TABLE t ADD n {refused}")]).expect(1);
        assert_eq!(cli.ok(&["poison", "list"]), Vec::<Value>::new(), "{outcome}");
    }
    cli.sql("ALTER TABLE t ADD n serial CHECK (n <= 20); ALTER TABLE t ADD r int DEFAULT nextval('round')");
    assert_eq!(column(&cli, "n"), Vec::from_iter(1..=20));
    assert_eq!(column(&cli, "r"), Vec::from_iter((0..20).map(|n| n / 4 + 1)));
    cli.assert_settles();
}

#[test]
fn a_running_writer_follows_the_name_and_the_defaults_of_its_table() {
    let cluster = Cluster::builder().nodes(1).start();
    let (cli, runtime) = (cluster.cli(), Runtime::new().unwrap());
    let create = "CREATE TABLE t (id int, v int DEFAULT 1)";
    cli.sql(create);
    let name = Name { database: "default".into(), schema: "public".into(), name: "t".into() };
    let mut rows = runtime.block_on(async { Client::new([cluster.addresses()]).unwrap().rows(name).await.unwrap() });
    for (id, sql) in
        [(1, "ALTER TABLE t ALTER v SET DEFAULT 2"), (2, &format!("ALTER TABLE t RENAME TO old; {create}"))]
    {
        cli.sql(sql);
        runtime.block_on(rows.put(&[json!({ "id": id }).to_string()])).unwrap();
    }
    assert_eq!([cli.scan("old"), cli.scan("t")], [[json!({ "id": 1, "v": 2 })], [json!({ "id": 2, "v": 1 })]]);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_change_that_numbers_rows_can_drop_the_last_use_of_an_enum() {
    let (_shards, cli) = filled();
    cli.sql("CREATE TYPE mood AS ENUM ('calm'); ALTER TABLE t ADD m mood DEFAULT 'calm'");
    cli.sql("ALTER TABLE t ADD n serial, DROP m");
    assert_eq!(column(&cli, "n"), Vec::from_iter(1..=20));
    cli.assert_settles();
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn stock_etcd_holds_a_transaction_of_many_tables() {
    let (etcd, tables) = (Etcd::start(), if long() { 20_000 } else { 500 });
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 1).nodes(1).start();
    let cli = cluster.cli();
    let columns = "id bigint PRIMARY KEY, name varchar(80) NOT NULL UNIQUE, note text, made timestamptz DEFAULT now()";
    let creates: String = (0..tables).map(|n| format!("CREATE TABLE s.t{n} ({columns});\n")).collect();
    cli.ok(&["sql", "-f", &cluster.file("many.sql", format!("CREATE SCHEMA s;\n{creates}"))]);
    cluster.servers[0].restart();
    assert_eq!(cli.ok(&["table", "list"]).len(), tables);
    cli.sql("DROP SCHEMA s CASCADE");
    assert_eq!(cli.ok(&["table", "list"]).len(), 0);
    cli.assert_settles();
}
