//! `/metrics` of real processes, and the alert rules.

mod rules;

use std::collections::BTreeMap;

use metasrv_testing::{PATIENCE, until};
use serde_json::json;

use crate::harness::{Cli, Cluster, Engine, Member, Running, http_get, metasrv, text};

/// One scrape.
struct Page {
    text: String,
    /// By name and labels, as they are printed, without `metasrv_`.
    samples: BTreeMap<String, f64>,
}

impl Page {
    fn at(address: &str) -> Self {
        let response = http_get(address, "/metrics");
        let (head, text) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(" 200 ") && head.contains("text/plain; version=0.0.4"), "{head}");
        let samples = text.lines().filter_map(|line| line.strip_prefix("metasrv_")?.rsplit_once(' '));
        let samples = samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect();
        Self { text: text.to_owned(), samples }
    }

    #[track_caller]
    fn get(&self, series: &str) -> f64 {
        *self.samples.get(series).unwrap_or_else(|| panic!("no {series} in:\n{}", self.text))
    }

    #[track_caller]
    fn has(&self, expected: &[(&str, f64)]) {
        for (series, value) in expected {
            assert_eq!(self.get(series), *value, "{series}");
        }
    }
}

fn scrape(member: &Member) -> Page {
    Page::at(&member.http)
}

fn await_value(member: &Member, series: &str, value: f64) -> Page {
    until(PATIENCE, || scrape(member).samples.get(series) == Some(&value));
    scrape(member)
}

#[test]
fn counters_follow_the_work_of_a_server_and_a_datanode() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    let before = scrape(&cluster.servers[0]);
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY HASH (id) PARTITIONS 3");
    cli.sql("CREATE TABLE u (id int)");
    cli.put("t", (0..5).map(|id| json!({ "id": id })));
    cli.scan("t");
    cli.run(&["sql", "ALTER TABLE t ALTER n SET NOT NULL"]).expect(1);
    cli.sql("DROP TABLE u");

    let server = scrape(&cluster.servers[0]);
    server.has(&[
        (r#"procedures_finished_total{type="CreateTable",outcome="done"}"#, 2.),
        (r#"procedures_finished_total{type="AlterTable",outcome="rolled_back"}"#, 1.),
        (r#"procedure_duration_seconds_count{type="CreateTable",outcome="done"}"#, 2.),
        (r#"procedures{state="running"}"#, 0.),
        ("history_procedures", 4.),
        ("lock_wait_seconds_count", 0.),
        ("store_commit_failures_total", 0.),
    ]);
    assert!(server.get(r#"procedure_duration_seconds_sum{type="CreateTable",outcome="done"}"#) > 0.);
    for series in ["store_commit_duration_seconds_count", "store_commit_batch_size_sum"] {
        assert!(server.get(series) >= before.get(series) + 8., "{series}");
    }
    await_value(&cluster.servers[0], r#"regions{state="live"}"#, 3.);

    assert_eq!(cluster.nodes[0].http_status("/ready"), 200);
    scrape(&cluster.nodes[0]).has(&[
        (r#"datanode_ready{node="1"}"#, 1.),
        (r#"datanode_regions{node="1"}"#, 3.),
        (r#"datanode_calls_total{node="1",action="create",outcome="ok"}"#, 2.),
        (r#"datanode_calls_total{node="1",action="prepare",outcome="bad_data"}"#, 1.),
        (r#"datanode_call_duration_seconds_count{node="1",action="drop",outcome="ok"}"#, 1.),
        (r#"datanode_rows_written_total{node="1",by="client"}"#, 5.),
        (r#"datanode_rows_scanned_total{node="1"}"#, 5.),
    ]);
}

#[test]
fn gauges_show_what_is_stuck_until_it_is_mended() {
    let flags = ["--max-attempts", "1", "--node-timeout", "2s"];
    let mut cluster = Cluster::builder().nodes(1).server_flags(&flags).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    cluster.node(1).kill();
    let (holder, waiter) = (cli.submit("ALTER TABLE t ADD a int"), cli.submit("ALTER TABLE t ADD b int"));
    cli.await_state(&holder, "paused");
    let stuck = await_value(&cluster.servers[0], r#"nodes{state="dead"}"#, 1.);
    stuck.has(&[(r#"procedures{state="paused"}"#, 1.), (r#"procedures{state="queued"}"#, 1.), ("poisons", 0.)]);
    stuck.has(&[(r#"nodes{state="live"}"#, 0.), (r#"regions{state="dead"}"#, 1.)]);
    let age = r#"procedure_oldest_age_seconds{state="queued"}"#;
    until(PATIENCE, || scrape(&cluster.servers[0]).get(age) > stuck.get(age));

    cli.ok(&["procedure", "abandon", &holder, "--reason", "test"]);
    cli.await_state(&waiter, "failed");
    let poisoned = scrape(&cluster.servers[0]);
    poisoned.has(&[("poisons", 1.), (r#"procedures{state="paused"}"#, 0.), (age, 0.), ("lock_wait_seconds_count", 1.)]);
    assert!(poisoned.get("lock_wait_seconds_sum") > 0.);

    cluster.heal();
    cli.ok(&["repair", "t"]);
    await_value(&cluster.servers[0], r#"nodes{state="dead"}"#, 0.).has(&[("poisons", 0.)]);
}

#[test]
fn a_datanode_is_not_ready_until_it_has_joined() {
    let mut cluster = Cluster::builder().nodes(0).start();
    cluster.servers[0].kill();
    cluster.add_node(&Engine::Sqlite);
    let node = &cluster.nodes[0];
    assert_eq!((node.http_status("/health"), node.http_status("/ready")), (200, 503));
    scrape(node).has(&[(r#"datanode_ready{node="1"}"#, 0.)]);
    cluster.heal();
    until(PATIENCE, || cluster.nodes[0].http_status("/ready") == 200);
}

#[test]
#[cfg(feature = "etcd")]
#[ignore = "needs etcd: run scripts/test"]
fn only_the_current_leader_exports_the_gauges_of_a_term() {
    let etcd = metasrv_testing::Etcd::start();
    let mut cluster = Cluster::builder().etcd(&etcd.url(), 2).nodes(0).start();
    cluster.cli().sql("CREATE SCHEMA s");
    let address = cluster.leader().address.clone();
    cluster.servers.sort_by_key(|server| server.address != address);
    let [old, new] = &mut cluster.servers[..] else { unreachable!() };
    let assert_follows = |page: &Page| {
        page.has(&[("leader", 0.)]);
        let gauges = page.text.lines().filter(|line| line.starts_with("# TYPE") && line.ends_with(" gauge"));
        assert_eq!(gauges.collect::<Vec<_>>(), ["# TYPE metasrv_build_info gauge", "# TYPE metasrv_leader gauge"]);
    };
    assert_follows(&scrape(new));
    let (term, changes) = (scrape(old).get("leader_term"), scrape(new).get("leader_changes_total"));

    old.freeze();
    let successor = await_value(new, "leader", 1.);
    assert!(successor.get("leader_term") > term && successor.get("leader_changes_total") > changes);
    old.thaw();
    let deposed = scrape(old);
    assert_follows(&deposed);
    deposed.has(&[(r#"procedures_finished_total{type="CreateSchema",outcome="done"}"#, 1.)]);
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn dev_exports_each_of_its_datanodes_apart() {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), metasrv());
    command.current_dir(folder.path()).args(["dev", "--json", "--listen", "0", "--http", "0", "--datanodes", "2"]);
    let mut dev = Running::start(command, b"");
    dev.await_output("\"address\"");
    let addresses = serde_json::from_str(&dev.stdout()).unwrap();
    Cli::new(&text(&addresses, "address")).sql("CREATE TABLE t (id int) PARTITION BY HASH (id) PARTITIONS 3");
    let page = Page::at(&text(&addresses, "http"));
    assert_eq!(page.get(r#"datanode_regions{node="1"}"#) + page.get(r#"datanode_regions{node="2"}"#), 3.);
    page.has(&[("leader", 1.)]);
    rules::assert_well_formed(&page);
}
