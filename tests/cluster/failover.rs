//! Several servers on etcd: finding the leader, losing it, and what stock etcd can hold.

use metasrv_testing::{Etcd, EtcdOptions, PATIENCE, Signal, long, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, text, texts};

/// A lease that outlasts any test, so that only a hand-over can change the leader.
const ENDLESS_LEASE: [&str; 2] = ["--lease-ttl", "1h"];
/// A frozen node stays a place for new regions.
const PATIENT_WITH_NODES: [&str; 2] = ["--node-timeout", "1h"];

/// Submits a create, and returns its id once it hangs on node 1, which stays frozen.
fn hanging_create(cluster: &mut Cluster) -> String {
    let cli = cluster.cli();
    cluster.node(1).freeze();
    let id = cli.submit("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 4");
    until(PATIENCE, || cli.procedure(&id)["step"] == "DatanodeCreateRegions");
    id
}

fn assert_completes_after_recovery(cli: &Cli, id: &str) {
    let kinds = texts(cli.await_state(id, "done")["events"].as_array().unwrap(), "kind").join(" ");
    assert!(kinds.contains("recovered") && !kinds.contains("roll"), "{kinds}");
    assert_eq!(cli.ok(&["region", "list", "t"]).len(), 4);
    cli.assert_settles();
}

fn leader_index(cluster: &mut Cluster) -> usize {
    let address = cluster.leader().address.clone();
    cluster.servers.iter().position(|server| server.address == address).unwrap()
}

#[test]
fn sigterm_in_the_middle_of_a_ddl_does_not_roll_it_back() {
    let mut cluster = Cluster::builder().nodes(1).server_flags(&PATIENT_WITH_NODES).start();
    let id = hanging_create(&mut cluster);
    assert!(cluster.servers[0].terminate().success());
    cluster.heal();
    assert_completes_after_recovery(&cluster.cli(), &id);
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn sigterm_and_resign_hand_a_ddl_over_without_waiting_for_the_lease() {
    let etcd = Etcd::start();
    let builder = Cluster::builder().etcd(&etcd.url(), 3).nodes(1);
    let mut cluster = builder.server_flags(&ENDLESS_LEASE).server_flags(&PATIENT_WITH_NODES).start();
    let (cli, id) = (cluster.cli(), hanging_create(&mut cluster));
    assert!(cluster.leader().terminate().success());
    assert_eq!(cli.one(&["leader", "show"])["term"], 2);
    assert_eq!(cli.one(&["leader", "resign"])["term"], 3);
    cluster.node(1).thaw();
    assert_completes_after_recovery(&cli, &id);
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn followers_point_to_the_leader() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 3).nodes(1).server_flags(&ENDLESS_LEASE).start();
    let leader = cluster.leader().address.clone();
    for (number, follower) in cluster.servers.iter().filter(|server| server.address != leader).enumerate() {
        assert!(follower.http_get("/health").contains("follower"));
        until(PATIENCE, || follower.http_get("/ready").contains(&leader));
        let cli = Cli::new(&follower.address);
        assert_eq!(cli.one(&["leader", "show"])["address"], leader);
        cli.sql(&format!("CREATE TABLE t{number} (id int)"));
    }
    assert_eq!(texts(&Cli::new(&leader).ok(&["table", "list"]), "name"), ["t0", "t1"]);
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn a_frozen_leader_that_thaws_changes_nothing_and_campaigns_again() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 2).nodes(1).server_flags(&PATIENT_WITH_NODES).start();
    let (cli, id) = (cluster.cli(), hanging_create(&mut cluster));
    let frozen = leader_index(&mut cluster);
    cluster.servers[frozen].freeze();

    // Its successor undoes what the frozen leader is about to finish, and gives the name to another table.
    cli.ok(&["procedure", "cancel", &id]);
    cluster.node(1).thaw();
    cli.await_state(&id, "rolled_back");
    cli.sql("CREATE TABLE t (other text)");
    cli.put("t", [json!({ "other": "kept" })]);
    let state = || (cli.procedure(&id), cli.one(&["table", "show", "t"]), cli.scan("t"));
    let (before, term) = (state(), cli.one(&["leader", "show"])["term"].as_u64());

    cluster.servers[frozen].thaw();
    until(PATIENCE, || cluster.servers[frozen].log().contains("no longer the leader"));
    cluster.servers[1 - frozen].kill();
    let leader = cli.one(&["leader", "show"]);
    assert!(leader["address"] == cluster.servers[frozen].address && leader["term"].as_u64() > term, "{leader}");
    assert_eq!(state(), before);
    cli.assert_settles();
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn waits_and_watches_carry_on_across_a_failover() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 2).nodes(1).server_flags(&PATIENT_WITH_NODES).start();
    let (cli, id) = (cluster.cli(), hanging_create(&mut cluster));
    cli.ok(&["procedure", "pause", &id]);
    let (mut wait, mut watch) = (cli.spawn(&["procedure", "wait", &id]), cli.spawn(&["procedure", "watch"]));
    wait.await_output("is paused");
    watch.await_output(&id);

    cluster.leader().kill();
    cluster.node(1).thaw();
    cli.ok(&["procedure", "resume", &id]);
    assert_eq!(wait.finish().expect(0).last()["state"], "done");
    let later = text(&cli.sql("DROP TABLE t"), "procedure_id");
    let is_done = |line: &Value| line["state"] == "done";
    until(PATIENCE, || {
        watch.stdout().lines().flat_map(serde_json::from_str::<Value>).any(|line| is_done(&line) && line["id"] == later)
    });
    watch.signal(Signal::INT);
    let done: Vec<_> = watch.finish().expect(0).lines().into_iter().filter(is_done).collect();
    assert_eq!(texts(&done, "id"), [id, later]);
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn a_full_quota_is_named_with_and_without_a_leader() {
    let etcd = Etcd::with(&EtcdOptions { quota_bytes: Some(8 << 20), ..EtcdOptions::default() });
    let builder = Cluster::builder().etcd(&etcd.url(), 2).nodes(1);
    let mut cluster = builder.server_flags(&ENDLESS_LEASE).server_flags(&PATIENT_WITH_NODES).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE before (id int)");
    etcd.fill_quota();

    let create = ["sql", "CREATE TABLE during (id int)", "--request-id", "during"];
    let mut stalled = cli.spawn(&create);
    stalled.await_output("NOSPACE");
    drop(stalled);
    assert!(text(&cli.one(&["leader", "show"]), "trouble").contains("NOSPACE"));
    assert!(cluster.leader().http_get("/ready").contains("NOSPACE"));
    assert_eq!(cli.one(&["table", "list"])["name"], "before");

    let former = leader_index(&mut cluster);
    assert!(cluster.servers[former].terminate().success());
    let follower = &cluster.servers[1 - former];
    until(PATIENCE, || follower.http_get("/ready").contains("NOSPACE"));
    assert_eq!(follower.http_status("/ready"), 503);
    until(PATIENCE, || cli.run(&["leader", "show", "--timeout", "2s"]).expect(1).stderr.contains("NOSPACE"));

    etcd.free_space();
    assert_eq!(cli.one(&create)["state"], "done");
    assert_eq!(cli.one(&["leader", "show"])["trouble"], Value::Null);
    assert_eq!(texts(&cli.ok(&["table", "list"]), "name"), ["before", "during"]);
    cli.assert_settles();
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn stock_etcd_holds_thousands_of_regions_and_1600_columns() {
    let etcd = Etcd::start();
    let builder = Cluster::builder().etcd(&etcd.url(), 2).server_flags(&ENDLESS_LEASE);
    let cluster = builder.server_flags(&PATIENT_WITH_NODES).server_flags(&["--step-timeout", "10m"]).start();
    let (cli, regions) = (cluster.cli(), if long() { 4096 } else { 2000 });
    let many = |count| format!("CREATE TABLE many (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS {count}");
    let wide = |count| {
        let columns = (0..count).map(|number| format!("c{number:0>62} text DEFAULT '{}'", "x".repeat(1_000)));
        cli.stdin(format!("CREATE TABLE wide ({})", Vec::from_iter(columns).join(","))).run(&["sql", "-f", "-"])
    };
    cli.run(&["sql", &many(4097)]).expect(1).says("4096");
    wide(1601).expect(1).says("1600");
    assert_eq!(cli.ok(&["region", "list"]).len(), 0);
    cli.assert_settles();

    cli.sql(&many(regions));
    // The table's record is larger than any request that etcd admits.
    wide(1600).expect(0);
    cli.ok(&["leader", "resign"]);
    assert_eq!(cli.ok(&["region", "list", "many"]).len(), regions);
    assert_eq!(cli.one(&["table", "show", "wide"])["columns"].as_array().unwrap().len(), 1600);
    cli.sql("DROP TABLE many, wide");
    cli.assert_settles();
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn a_follower_that_finds_the_leaders_port_closed_does_not_wait_for_the_lease() {
    let etcd = Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 2).nodes(1).start();
    let (cli, leader) = (cluster.cli(), leader_index(&mut cluster));
    cli.sql("CREATE TABLE before (id int)");
    // A follower spares a leader that it has known for less than a lease.
    std::thread::sleep(std::time::Duration::from_secs(4));
    cluster.servers[leader].kill();
    cli.sql("ALTER TABLE before RENAME TO after");
    assert!(cluster.servers[1 - leader].log().contains("whose port is closed"));
    cli.assert_settles();
}
