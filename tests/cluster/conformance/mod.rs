//! `conformance`, on the built-in engines and on the Python example.

mod python;

use metasrv_testing::{Postgres, free_address};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Engine, Kind, Outcome, on_both_engines, text};

const NEED_A_NODE_THAT_HAS_NOT_JOINED: [&str; 2] = ["term-rises", "floor-rises"];

on_both_engines!(an_engine_keeps_every_rule_and_the_test_harms_no_cluster);

/// It is given a server that does not answer, since it must need none.
fn conformance(address: &str) -> Outcome {
    Cli::new(&free_address()).run(&["conformance", address])
}

fn rules_with(result: &str, outcome: &Outcome) -> Vec<String> {
    outcome.lines().iter().filter(|line| line["result"] == result).map(|line| text(line, "rule")).collect()
}

/// Demands a line for each rule of the page, in its order and words, and no failure.
#[track_caller]
fn assert_passes(outcome: Outcome, skipped: &[&str]) {
    let outcome = outcome.expect(0);
    let as_row = |line: &Value| format!("| `{}` | {} |", text(line, "rule"), text(line, "summary"));
    let (_, table) = include_str!("../../../docs/datanodes.md").split_once("| Rule | Demands that |").unwrap();
    let documented: Vec<_> = table.lines().skip(2).take_while(|line| !line.is_empty()).collect();
    assert_eq!(outcome.lines().iter().map(as_row).collect::<Vec<_>>(), documented);
    assert_eq!(rules_with("skip", &outcome), skipped);
    assert_eq!(rules_with("pass", &outcome).len() + skipped.len(), documented.len());
}

fn an_engine_keeps_every_rule_and_the_test_harms_no_cluster(kind: Kind) {
    let postgres = (kind == Kind::Postgres).then(Postgres::shared);
    let engine =
        postgres.as_ref().map_or(Engine::Sqlite, |server| Engine::Postgres(server.url(&server.create_database())));
    let mut cluster = Cluster::builder().nodes(0).start();
    cluster.servers[0].terminate();
    cluster.add_node(&engine);
    let (cli, address) = (cluster.cli(), cluster.node(1).address.clone());
    // Two runs take the node past the term in which it will join.
    assert_passes(conformance(&address), &[]);
    assert_passes(conformance(&address), &[]);

    cluster.heal();
    let leader = cli.one(&["leader", "show"]);
    cli.sql("CREATE TABLE kept (id bigint PRIMARY KEY)");
    cli.put("kept", [json!({"id": 1})]);
    cluster.node(1).restart();
    let test = Cli::new(&free_address()).spawn(&["conformance", &address]);
    for column in 0..5 {
        let id = text(
            &cli.sql(&format!("ALTER TABLE kept ADD c{column} int; ALTER TABLE kept DROP c{column}")),
            "procedure_id",
        );
        assert_eq!(cli.procedure(&id)["error"], Value::Null);
    }
    assert_passes(test.finish(), &NEED_A_NODE_THAT_HAS_NOT_JOINED);
    cli.sql("CREATE TABLE later (id bigint)");
    assert_eq!(cli.one(&["leader", "show"]), leader);
    assert_eq!(cli.scan("kept"), [json!({"id": 1})]);
    cli.assert_settles();
}

#[test]
fn what_is_no_datanode_is_refused_clearly() {
    let cluster = Cluster::builder().nodes(0).start();
    let outcome = conformance(&cluster.addresses()).expect(1).says("a datanode, not a server");
    assert_eq!(rules_with("fail", &outcome), ["identify"]);
    conformance("no-port").expect(2).says("HOST:PORT");
    let silent = free_address();
    cluster.cli().run(&["conformance", &silent, "--timeout", "200ms"]).expect(1).says(&format!("cannot test {silent}"));
}
