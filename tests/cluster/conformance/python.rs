//! The programs in examples/python, as they are and with faults put in.

use std::path::Path;
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, Process, free_address, long, python, until};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{NEED_A_NODE_THAT_HAS_NOT_JOINED, assert_passes, conformance, rules_with};
use crate::harness::{Cluster, Engine, Outcome, text};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/python");

const NEED_STEPS: [&str; 4] = ["steps", "step-refusal", "step-writes", "serial-values"];

/// The rules that a fault breaks, a piece of node.py, and what replaces it. The first few always run.
const FAULTS: &[(&[&str], &str, &str)] = &[
    (&["wrong-node"], " or node_id != self.id", ""),
    (&["stale-term", "term-rises"], "if call.fence.term < self.floor[0]:", "if False:"),
    (&["late-call", "fence-moves", "tombstone", "unknown-region"], "if fence < highest:", "if False:"),
    (&["duplicate-apply"], "region.applied_id == change_id or is_at_target", "is_at_target"),
    (
        &["unknown-region"],
        "self._store(region_id, fence, region)  # 6",
        "if region or highest[0]: self._store(region_id, fence, region)",
    ),
    (&["wrong-cluster"], "if cluster_id and not self.cluster_id:", "cluster_id = self.cluster_id\n        if False:"),
    (&["floor", "floor-rises"], "if fence < self.floor:", "if False:"),
    (&["term-rises"], "max(self.floor, (call.fence.term, 0), ", "max(self.floor, "),
    (&["floor-rises"], "min((call.floor.term, call.floor.sequence), fence)", "(call.floor.term, call.floor.sequence)"),
    (
        &["duplicate-create"],
        "call.create.version)\n            return held",
        "call.create.version)\n            return Region(call.create)",
    ),
    (&["prepare"], "rows.changed(held.schema, held.rows, call.prepare, first_values)", "pass"),
    (&["prepared-writes"], "rows.changed(region.schema, result, region.prepared, ())", "pass"),
    (&["undo"], "if held.prepared_id == call.change_id else held", ""),
    (&["stale-route"], " or region.schema.version != version", ""),
    (&["version"], "if (held.table_id, held.version) != (table_id, version):", "if False:"),
    (&["mend"], "replace(held, schema=call.mend)", "Region(call.mend)"),
];
const FAULTS_IN_A_SHORT_RUN: usize = 4;

/// A copy of the examples, beside the client as pip installs it.
struct Examples(TempDir);

impl Examples {
    fn build() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["client.py", "datanode.py", "node.py", "rows.py"] {
            std::fs::copy(Path::new(EXAMPLES).join(name), folder.path().join(name)).unwrap();
        }
        crate::python_client::install(folder.path());
        Self(folder)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(python());
        // A cached module could hide a fault that is put in within the same second.
        command.arg("-B").arg(program).current_dir(self.0.path());
        command
    }

    fn datanode(&self, address: &str, flags: &[&str]) -> Process {
        let mut command = self.command("datanode.py");
        command.args(["--id", "1", "--data", &format!("{address}.db"), "--listen", address]).args(flags);
        let mut process = Process::spawn(command, self.0.path().join(format!("{address}.log")));
        process.wait_for_port(address);
        process
    }
}

fn await_alive(cluster: &Cluster, nodes: usize) {
    let alive = || cluster.cli().ok(&["node", "list"]).iter().filter(|node| node["alive"] == true).count();
    until(PATIENCE, || alive() == nodes);
}

#[test]
#[ignore = "needs Python: run scripts/test"]
fn the_datanode_keeps_every_rule_and_serves_the_client() {
    let (examples, cluster, address) = (Examples::build(), Cluster::builder().nodes(0).start(), free_address());
    let mut node = examples.datanode(&address, &[]);
    assert_passes(conformance(&address), &NEED_STEPS);
    assert!(node.terminate().success());
    let mut node = examples.datanode(&address, &["--server", &cluster.addresses()]);
    await_alive(&cluster, 1);

    let (cli, mut client) = (cluster.cli(), examples.command("client.py"));
    client.args(["--server", &cluster.addresses()]);
    let written = Outcome::of(client).expect(0).lines();
    assert_eq!(written.len(), 5);
    assert_passes(conformance(&address), &[&NEED_A_NODE_THAT_HAS_NOT_JOINED[..], &NEED_STEPS].concat());
    // Each row is replaced, not doubled, only if the two clients route it alike.
    cli.put("greetings", (1..=5).map(|id| json!({"id": id, "word": (id < 5).then_some("hi")})));
    cli.run(&["sql", "ALTER TABLE greetings ALTER word SET NOT NULL"]).expect(1).says("NOT NULL");
    cli.sql("ALTER TABLE greetings ADD loud boolean NOT NULL DEFAULT true, ADD tone text DEFAULT 'warm', ADD n serial");
    cli.run(&["sql", "ALTER TABLE greetings ADD CHECK (id > 0)"]).expect(1).says("it enforces no check");

    node.restart();
    let rows = cli.scan("greetings");
    assert_eq!(rows.len(), 5);
    assert!(rows.iter().all(|row| row["loud"] == true && row["tone"] == "warm" && row["n"].is_u64()), "{rows:?}");
    assert_eq!(cli.one(&["leader", "show"])["term"], 1);
    cli.ok(&["repair", "greetings"]);
    cli.assert_settles();
    cli.sql("DROP TABLE greetings");
    cli.assert_settles();
}

#[test]
#[ignore = "needs Python: run scripts/test"]
fn a_broken_datanode_fails_by_the_rules_that_it_breaks() {
    let examples = Examples::build();
    let path = examples.0.path().join("node.py");
    let sound = std::fs::read_to_string(&path).unwrap();
    for (rules, piece, fault) in &FAULTS[..if long() { FAULTS.len() } else { FAULTS_IN_A_SHORT_RUN }] {
        assert_eq!(sound.matches(piece).count(), 1, "{piece}");
        std::fs::write(&path, sound.replace(piece, fault)).unwrap();
        let address = free_address();
        let _node = examples.datanode(&address, &[]);
        let outcome = conformance(&address).expect(1).says(&rules.join(", "));
        // Whether a race shows a fault is a matter of chance.
        let broken: Vec<_> = rules_with("fail", &outcome).into_iter().filter(|rule| rule != "race").collect();
        assert_eq!(broken, *rules, "{outcome}");
    }
}

#[test]
#[ignore = "needs Python and PostgreSQL: run scripts/test"]
fn a_cluster_works_around_a_datanode_with_the_required_calls_alone() {
    let (examples, mut cluster, postgres) =
        (Examples::build(), Cluster::builder().nodes(0).start(), Postgres::shared());
    let (cli, database) = (cluster.cli(), postgres.create_database());
    let mut command = examples.command("datanode.py");
    command.args(["--id", "0", "--data", "node.db", "--listen", &free_address(), "--server", &cluster.addresses()]);
    let _node = Process::spawn(command, cluster.folder().join("python.log"));
    await_alive(&cluster, 1);
    let source = format!("CREATE SOURCE shop WITH (connector = 'postgres', url = '{}')", postgres.url(&database));
    cli.run(&["sql", &source]).expect(1).says("no datanode that runs stream jobs");

    cluster.add_node(&Engine::Sqlite);
    await_alive(&cluster, 2);
    postgres.sql(
        &database,
        "CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)",
    );
    cli.sql(&source);
    cli.sql("CREATE TABLE fed (*) FROM shop TABLE 'public.t' PARTITION BY HASH (id) PARTITIONS 2");
    let nodes =
        |table| cli.ok(&["region", "list", table]).iter().map(|region| region["node"].clone()).collect::<Vec<Value>>();
    assert_eq!(nodes("fed"), [1, 1]);
    until(PATIENCE, || cli.run(&["rows", "scan", "fed"]).lines() == [json!({"id": 1})]);

    cli.sql("CREATE TABLE plain (id int PRIMARY KEY)");
    assert_eq!(nodes("plain"), [0]);
    for sink in ["FROM plain WITH (connector = 'jsonl', path = 'out.jsonl')", "INTO plain AS SELECT id FROM fed"] {
        let outcome = cli.run(&["sql", &format!("CREATE SINK s {sink}")]).expect(1).says("does not run stream jobs");
        assert_eq!(text(&outcome.last(), "state"), "rolled_back");
    }
    cli.sql("CREATE TABLE inside (id int) WITH (on_physical_table = 'plain'); INSERT INTO inside VALUES (7)");
    assert_eq!(cli.scan("inside"), [json!({"id": 7})]);

    for (table, to) in [("plain", "1"), ("fed", "0")] {
        let region = cli.one(&["region", "list", table])["id"].to_string();
        cli.run(&["region", "migrate", &region, "--to", to]).expect(1).says("cannot move regions");
    }
    cli.sql("DROP TABLE inside; DROP TABLE fed, plain");
    cli.assert_settles();
}
