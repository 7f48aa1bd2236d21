//! Trouble that must not pass for health: in the console, `job list`, `verify` and the metrics alike.

use metasrv_testing::{PATIENCE, Proxy, until};
use serde_json::{Value, json};

use super::api::page;
use super::browser::Browser;
use crate::harness::{Cluster, text};
use crate::streams::shop::{CREATE_ORDERS, Engines, Shop};

fn await_metric(cluster: &Cluster, sample: &str) -> String {
    let scrape = || cluster.servers[0].http_get("/metrics");
    until(PATIENCE, || scrape().lines().any(|line| line.trim_end_matches(".0") == format!("metasrv_{sample}")));
    scrape()
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_table_that_cannot_be_read_is_never_all_well_and_no_offered_command_loses_it() {
    let mut cluster = Cluster::builder().nodes(2).proxied().server_flags(&["--node-timeout", "2s"]).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2");
    let mut browser = Browser::open(&format!("http://{}/", cluster.servers[0].http));
    browser.sees("h1", &["All is well"]);

    // Its heartbeats still get out.
    cluster.node(2).proxy().refuse();
    browser.sees(".concern", &["Node 2", "does not answer the leader", "--advertise"]);

    cluster.node(2).kill();
    browser.sees(".concern", &["Node 2", "sends no heartbeat", "Start it again"]);
    let commands = browser.eval("[...document.querySelectorAll('[data-copy]')].map(it => it.dataset.copy).join()");
    assert!(commands.as_str().unwrap().ends_with("node list") && !commands.to_string().contains("remove"));

    cli.ok(&["node", "remove", "2", "--lose-data"]);
    browser.sees(".concern", &["lost", "Node 2", "1 region", "cannot be read"]);
    browser.screenshot("lost");
    await_metric(&cluster, r#"regions{state="lost"} 1"#);
    browser.activate(".concern a", "Node 2");
    browser.activate("tbody a", "default.public.t");
    browser.sees(".concern", &["lost", "Node 2"]);

    // Empty storage under the same id does not bring the region back.
    std::fs::remove_dir_all(cluster.folder().join("node2")).unwrap();
    cluster.heal();
    browser.sees(".concern", &["missing", "has lost a region", "repair default.public.t"]);
    await_metric(&cluster, "storage_faults 1");

    cli.ok(&["repair", "t"]);
    browser.activate("nav a", "Overview");
    browser.sees("h1", &["All is well"]);
    await_metric(&cluster, r#"regions{state="lost"} 0"#);
    await_metric(&cluster, "storage_faults 0");
}

#[test]
#[ignore = "needs PostgreSQL and Chromium: run scripts/test"]
fn a_job_that_is_cut_off_from_its_source_has_no_figures() {
    let shop = Shop::open(Cluster::builder(), Engines::Sqlite);
    let proxy = Proxy::start(shop.postgres.address());
    let url = shop.url().replace(shop.postgres.address(), proxy.address());
    shop.cli.sql(&format!("ALTER SOURCE shop SET (url = '{url}')"));
    shop.cli.sql(CREATE_ORDERS);
    let figures = || ["lag_bytes", "retained_wal_bytes"].map(|field| shop.job("orders")[field].take());
    let mut browser = Browser::open(&format!("http://{}/", shop.cluster.servers[0].http));
    browser.activate("nav a", "Jobs");
    browser.activate("tbody a", "orders");

    for (cut, state) in [(Proxy::black_hole as fn(&Proxy), "running"), (Proxy::refuse, "stopped")] {
        proxy.heal();
        shop.await_job("orders", "running");
        until(PATIENCE, || figures()[0] == 0);
        cut(&proxy);
        until(PATIENCE, || figures() == [Value::Null, Value::Null]);
        shop.await_job("orders", state);
        shop.cli.plain().run(&["job", "list"]).expect(0).prints("unknown");
        browser.sees(".facts", &["Lagunknown", "Retained WALunknown"]);
    }
    let metrics = await_metric(&shop.cluster, r#"jobs{state="stopped"} 1"#);
    assert!(!metrics.contains("metasrv_job_lag_bytes{") && !metrics.contains("metasrv_job_retained_wal_bytes{"));
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_job_with_a_region_on_a_dead_node_is_stopped_and_its_lag_grows() {
    let mut shop = Shop::open(Cluster::builder().server_flags(&["--node-timeout", "2s"]), Engines::Sqlite);
    shop.cli.sql(CREATE_ORDERS);
    let other = shop.await_job("orders", "running")["node"].as_u64().unwrap() % 3 + 1;
    shop.cluster.node(other).kill();
    let cause = format!("is on node {other}, which is down");
    until(PATIENCE, || shop.job("orders")["error"].as_str().is_some_and(|error| error.contains(&cause)));
    assert_eq!(shop.job("orders")["state"], "stopped");
    await_metric(&shop.cluster, r#"jobs{state="stopped"} 1"#);

    // The second write finds a reader that cannot even start.
    for round in 1..=2 {
        shop.source(&format!("INSERT INTO orders (id) SELECT {round}0000 + generate_series(1, 2000)"));
        until(PATIENCE, || shop.job("orders")["lag_bytes"].as_u64() > Some(round * 400_000));
    }
    shop.cluster.heal();
    shop.await_table();
    shop.await_job("orders", "running");
}

#[test]
fn verify_gives_no_all_clear_beside_a_poison_or_a_change_that_it_left_out() {
    let mut cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    cluster.node(1).kill();
    let id = cli.submit("ALTER TABLE t ADD a int");
    cli.await_error(&id, "node 1");
    cli.ok(&["procedure", "pause", &id]);
    cli.await_state(&id, "paused");
    cluster.heal();
    until(PATIENCE, || cli.run(&["verify"]).code == Some(0));
    assert!(
        !cli.plain().run(&["verify"]).says("left out the regions and shards of 1 procedure").stderr.contains("ok:")
    );

    cli.ok(&["procedure", "abandon", &id, "--reason", "test"]);
    cli.await_state(&id, "abandoned");
    cli.run(&["verify"]).expect(1).says("is poisoned").says("repair default.public.t");
    let moves = || page(&cluster.servers[0], &format!("procedure?id={id}"))["moves"].take();
    assert!(text(&moves()[0], "command").ends_with("repair default.public.t"));
    cli.ok(&["repair", "t"]);
    assert_eq!(moves()[0]["command"], json!(null));
    cli.plain().run(&["verify"]).expect(0).says("ok:");
}
