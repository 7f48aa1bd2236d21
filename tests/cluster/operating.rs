//! The operator's commands: following, steering and mending.

use metasrv_testing::{PATIENCE, Signal, until};
use serde_json::json;

use crate::harness::{Cluster, text, texts};

/// A cluster whose procedures pause at once when its only datanode is down.
fn impatient() -> Cluster {
    Cluster::builder().nodes(1).server_flags(&["--max-attempts", "2", "--node-timeout", "10m"]).start()
}

#[test]
fn a_stuck_procedure_explains_itself_and_can_be_cancelled() {
    let mut cluster = impatient();
    let cli = cluster.cli();
    cluster.node(1).kill();
    let stuck = cli.submit("CREATE TABLE t (id int)");
    assert_eq!(cli.await_state(&stuck, "paused")["step"], "DatanodeCreateRegions");
    let screen = cli.plain().run(&["procedure", "show", &stuck]).expect(0).prints(&format!("procedure resume {stuck}"));
    for label in ["CREATE TABLE default.public.t", "Asked by", "Step", "Since", "Last error", "Cancellable"] {
        assert!(screen.stdout.contains(label), "{label}: {screen}");
    }

    let mut waiter = cli.spawn(&["sql", "CREATE TABLE IF NOT EXISTS t (second int)"]);
    waiter.await_output(&format!("blocked by {stuck}"));
    assert_eq!(cli.one(&["procedure", "list", "--state", "queued"])["blocked_by"], json!([stuck]));
    let locks = cli.ok(&["lock", "list"]);
    assert!(
        locks.iter().any(|lock| lock["key"] == "table/default.public.t" && lock["procedure_id"] == stuck),
        "{locks:?}"
    );

    cli.ok(&["procedure", "cancel", &stuck]);
    cluster.heal();
    assert_eq!(cli.run(&["procedure", "wait", &stuck]).expect(1).last()["state"], "rolled_back");
    let done = text(&waiter.finish().expect(0).last(), "procedure_id");
    cli.run(&["procedure", "cancel", &done]).expect(1).says("cannot be cancelled");
    assert_eq!(cli.one(&["table", "show", "t"])["columns"][0]["name"], "second");
    cli.assert_settles();
}

#[test]
fn pause_retry_and_resume_are_recorded() {
    let flags = ["--max-attempts", "1000", "--node-timeout", "10m"];
    let mut cluster = Cluster::builder().nodes(1).server_flags(&flags).start();
    let cli = cluster.cli();
    cluster.node(1).kill();
    let id = cli.submit("CREATE TABLE t (id int)");
    until(PATIENCE, || cli.run(&["procedure", "retry", &id]).code == Some(0));
    cli.ok(&["procedure", "pause", &id]);
    cli.await_state(&id, "paused");
    cluster.heal();
    let mut waiter = cli.spawn(&["procedure", "wait", &id]);
    waiter.await_output(&format!("procedure resume {id}"));
    cli.ok(&["procedure", "resume", &id]);
    waiter.finish().expect(0);
    let kinds = texts(cli.procedure(&id)["events"].as_array().unwrap(), "kind").join(" ");
    assert!(["retr", "pause", "resume"].iter().all(|kind| kinds.contains(kind)), "{kinds}");
    cli.run(&["procedure", "show", "nonsense"]).expect(1).says("nonsense");
}

#[test]
fn an_abandoned_change_poisons_its_table_until_it_is_repaired_or_cleared() {
    let mut cluster = impatient();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE a (id int); CREATE TABLE b (id int)");
    cluster.node(1).kill();
    for table in ["a", "b"] {
        let id = cli.submit(&format!("ALTER TABLE {table} ADD c int"));
        cli.await_state(&id, "paused");
        cli.ok(&["procedure", "abandon", &id, "--reason", "a drill"]);
        assert!(cli.await_state(&id, "abandoned").to_string().contains("a drill"));
    }
    let keys = texts(&cli.ok(&["poison", "list"]), "key");
    assert_eq!(keys, ["table/default.public.a", "table/default.public.b"]);
    cli.run(&["sql", "ALTER TABLE a ADD d int"]).expect(1).says("repair");

    cluster.heal();
    assert_eq!(cli.one(&["repair", "a"])["state"], "done");
    assert_eq!(cli.one(&["poison", "clear", &keys[1]])["state"], "done");
    cli.sql("ALTER TABLE a ADD d int; ALTER TABLE b ADD d int");
    cli.assert_settles();
}

#[test]
fn verify_fails_while_a_node_is_gone_and_the_node_can_be_removed() {
    let mut cluster = Cluster::builder().nodes(2).server_flags(&["--node-timeout", "3s"]).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int) PARTITION BY HASH (id) PARTITIONS 2");
    cluster.node(2).kill();
    assert_eq!(cli.run(&["verify"]).expect(1).last()["node"], 2);
    cluster.await_nodes();
    assert_eq!(cli.one(&["node", "remove", "2", "--lose-data"])["state"], "done");
    assert_eq!(cli.one(&["node", "list"])["id"], 1);
    cli.sql("DROP TABLE t");
    cli.assert_settles();
}

#[test]
fn a_watch_carries_on_across_a_resignation_and_a_crash() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    let mut watch = cli.spawn(&["procedure", "watch"]);
    watch.await_output("Watching");
    let (before, after) = (cli.one(&["leader", "show"]), cli.one(&["leader", "resign"]));
    assert_eq!(after["address"], cluster.addresses());
    assert!(after["term"].as_u64() > before["term"].as_u64());

    // Frozen, the watcher can learn of these only by resuming from its cursor.
    watch.signal(Signal::STOP);
    cluster.servers[0].restart();
    let ids = ["a", "b"].map(|name| text(&cli.sql(&format!("CREATE SCHEMA {name}")), "procedure_id"));
    watch.signal(Signal::CONT);
    ids.iter().for_each(|id| watch.await_output(id));
    watch.signal(Signal::INT);
    assert_eq!(texts(&watch.finish().expect(0).lines(), "state"), ["done", "done"]);
}

#[test]
fn a_freeze_refuses_new_ddl_alone_and_outlasts_its_leader() {
    let mut cluster = Cluster::start();
    let cli = cluster.cli();
    let create = ["sql", "CREATE TABLE t (id int)", "--request-id", "first"];
    cli.ok(&create);
    cli.ok(&["freeze", "--reason", "the sale is on"]);
    cluster.servers[0].restart();
    cluster.await_nodes();
    cli.run(&["sql", "DROP TABLE t"]).expect(1).says("the sale is on").says("metasrv unfreeze");
    cli.ok(&create);
    cli.sql("INSERT INTO t VALUES (1)");
    cli.put("t", [json!({ "id": 2 })]);
    cli.ok(&["repair", "t"]);
    cli.ok(&["node", "drain", &cli.one(&["region", "list", "t"])["node"].to_string()]);
    cli.ok(&["unfreeze"]);
    cli.sql("DROP TABLE t");
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn the_list_of_servers_keeps_one_that_died() {
    let etcd = metasrv_testing::Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 3).nodes(1).start();
    let (cli, version) = (cluster.cli(), env!("CARGO_PKG_VERSION"));
    let those = |field: &str| {
        let lines = cli.ok(&["server", "list"]).into_iter().filter(|line| line[field] == true);
        Vec::from_iter(lines.inspect(|line| assert_eq!(line["version"], version)).map(|line| text(&line, "address")))
    };
    metasrv_testing::until(metasrv_testing::PATIENCE, || those("alive").len() == 3);
    let first = cluster.leader().address.clone();
    assert_eq!(those("leader"), std::slice::from_ref(&first));
    assert_eq!(cli.one(&["node", "list"])["version"], version);
    cli.sql("CREATE TABLE t (id int)");
    cluster.leader().kill();
    metasrv_testing::until(metasrv_testing::PATIENCE, || those("alive").len() == 2);
    assert!(!those("alive").contains(&first) && cli.ok(&["server", "list"]).len() == 3);
}

#[test]
fn a_tables_history_reaches_back_past_its_renames() {
    let cluster = Cluster::start();
    let cli = cluster.cli();
    for sql in [
        "CREATE TABLE a (id int)",
        "ALTER TABLE a RENAME TO b",
        "ALTER TABLE b ADD n int",
        "CREATE TABLE a (other int)",
    ] {
        cli.sql(sql);
    }
    let found = crate::harness::texts(&cli.ok(&["procedure", "list", "--table", "b"]), "sql");
    assert_eq!(found, ["ALTER TABLE b ADD n int", "ALTER TABLE a RENAME TO b", "CREATE TABLE a (id int)"]);
}
