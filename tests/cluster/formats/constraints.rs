//! The constraints that format 1 recorded without enforcing them, over rows that break them.

use std::path::Path;

use serde_json::{Value, json};

use super::record::pack;
use super::{fixture, unpack};
use crate::harness::{Cluster, Engine, is_recording};

fn record(out: &Path) {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql(
        "CREATE TABLE users (id int PRIMARY KEY, age int CONSTRAINT adult CHECK (age >= 18),
                             name text CONSTRAINT capital CHECK (name = initcap(name)));
         CREATE UNIQUE INDEX once ON users (lower(name));
         CREATE TABLE copies (id int PRIMARY KEY);
         CREATE SINK feed INTO copies AS SELECT id FROM users;
         CREATE TABLE posts (id int PRIMARY KEY, author int CONSTRAINT by REFERENCES users,
                             copy int CONSTRAINT fed REFERENCES copies)",
    );
    cli.put("users", [json!({ "id": 1, "age": 3, "name": "ada" }), json!({ "id": 2, "age": 30, "name": "Ada" })]);
    cli.put("posts", [json!({ "id": 1, "author": 9, "copy": 9 })]);
    let store = cluster.folder().join("meta.db");
    pack(&mut cluster, &store, &["node1"], out);
}

#[test]
fn what_was_not_enforced_becomes_not_valid_or_not_enforced_and_keeps_its_rows() {
    let fixture = fixture("constraints", record);
    if is_recording() {
        return;
    }
    let mut cluster = unpack(&fixture);
    cluster.servers[0].restart();
    cluster.add_node(&Engine::Sqlite);
    cluster.await_nodes();
    let cli = cluster.cli();
    let dump = cli.plain().run(&["dump"]).expect(0).stdout;
    for (name, clause) in [("adult", "VALID"), ("by", "VALID"), ("capital", "ENFORCED"), ("fed", "ENFORCED")] {
        let line = dump.lines().find(|line| line.contains(&format!("CONSTRAINT {name} "))).unwrap();
        assert!(line.contains(&format!(" NOT {clause}")), "{line}");
    }
    cli.assert_settles();

    let put = |table, row: Value| cli.stdin(row.to_string()).run(&["rows", "put", table]);
    put("users", json!({ "id": 3, "age": 3 })).expect(1).says("adult");
    put("users", json!({ "id": 3, "name": "ADA" })).expect(1).says("once");
    put("posts", json!({ "id": 2, "author": 9 })).expect(1).says("foreign key");
    put("posts", json!({ "id": 2, "author": 1, "copy": 9 })).expect(0);
    let validations = ["ALTER TABLE users VALIDATE CONSTRAINT adult", "ALTER TABLE posts VALIDATE CONSTRAINT by"];
    for sql in validations {
        cli.run(&["sql", sql]).expect(1).says("violates");
    }
    cli.sql("ALTER TABLE users ALTER age TYPE numeric");
    assert_eq!((cli.scan("users").len(), cli.scan("posts").len()), (2, 2));

    cli.put("users", [json!({ "id": 1, "age": 18, "name": "grace" }), json!({ "id": 9 })]);
    cli.sql(&validations.join(";"));
    cli.assert_settles();
}
