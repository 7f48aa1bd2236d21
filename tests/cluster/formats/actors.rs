//! Two steps that [`steps`](super::steps) cannot hold beside its other cases, since a restore pauses every procedure and
//! a drain takes a whole node.

use std::path::Path;

use metasrv_testing::{PATIENCE, until};
use serde_json::json;

use super::record::pack;
use super::steps::relay::{Relay, hold};
use super::{fixture, kind, unpack};
use crate::backup::{await_ddl, back_up, new_store, restore_into};
use crate::harness::{Cluster, Engine, text};

/// A call that is held must not time out, or its step would run again.
const FLAGS: [&str; 4] = ["--node-timeout", "1h", "--step-timeout", "10h"];

/// A sink between two tables on node 1, and an empty node 2.
fn with_sink(relay: &Relay) -> Cluster {
    let mut cluster = Cluster::builder().nodes(0).server_flags(&FLAGS).start();
    let cli = cluster.cli();
    cluster.add_node_behind(&Engine::Sqlite, |listen| relay.serve(1, listen));
    cluster.await_nodes();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE copies (id int PRIMARY KEY)");
    cli.sql("CREATE SINK feed INTO copies AS SELECT id FROM t");
    cli.put("t", [json!({ "id": 1 })]);
    until(PATIENCE, || cli.scan("copies").len() == 1);
    cluster.add_node_behind(&Engine::Sqlite, |listen| relay.serve(2, listen));
    cluster.await_nodes();
    cluster
}

/// Opens a fixture, and waits until the procedure that it holds at this step is done.
fn finish(fixture: &Path, type_name: &str, step: &str) -> Cluster {
    let mut cluster = unpack(fixture);
    cluster.servers[0].restart();
    let cli = cluster.cli();
    let procedure = cli.ok(&["procedure", "list"]).into_iter().find(|procedure| kind(procedure) == type_name).unwrap();
    assert_eq!(procedure["step"], step);
    for _ in 0..2 {
        cluster.add_node(&Engine::Sqlite);
    }
    cli.await_state(&text(&procedure, "id"), "done");
    await_ddl(&mut cluster);
    cluster
}

fn assert_rows_flow(cluster: &Cluster) {
    let cli = cluster.cli();
    cli.put("t", [json!({ "id": 2 })]);
    until(PATIENCE, || cli.scan("copies").len() == 2);
    cli.assert_settles();
}

#[test]
fn a_job_that_a_release_was_moving_starts_on_its_new_node() {
    let fixture = fixture("moving-job", |out| {
        let relay = Relay::new();
        let mut cluster = with_sink(&relay);
        relay.catch(hold("Start").on(2), || cluster.cli().ok(&["node", "drain", "1", "--no-wait"]));
        let store = cluster.folder().join("meta.db");
        pack(&mut cluster, &store, &["node1", "node2"], out);
    });
    let cluster = finish(&fixture, "MoveJob", "StartActor");
    assert_rows_flow(&cluster);
    assert_eq!(cluster.cli().one(&["job", "show", "feed"])["node"], 2);
}

#[test]
fn a_restore_that_a_release_had_begun_stops_the_actors_and_goes_on() {
    let fixture = fixture("stopping-actors", |out| {
        let relay = Relay::new();
        let mut cluster = with_sink(&relay);
        let (file, store) = (back_up(&cluster), new_store(&cluster));
        relay.catch(hold("Stop"), || restore_into(&mut cluster, &file, &store, &FLAGS));
        pack(&mut cluster, Path::new(store.strip_prefix("sqlite:").unwrap()), &["node1", "node2"], out);
    });
    let cluster = finish(&fixture, "StopActors", "StopActors");
    cluster.cli().ok(&["job", "resume", "feed"]);
    assert_rows_flow(&cluster);
}
