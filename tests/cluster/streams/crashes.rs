//! Jobs under load, while the leader and the datanodes are killed.
//!
//! A procedure is brought to a step by holding the datanodes' replies and letting them through one at a time. So a
//! kill comes when the step's call has been sent, and the leader has not learnt its outcome.

use std::time::{Duration, Instant};

use metasrv_client::{Client, v1};
use metasrv_testing::{PATIENCE, long, until};
use tokio::runtime::Runtime;

use super::audit;
use super::shop::{CREATE_ORDERS, Engines, Shop};
use crate::harness::{Cluster, text};

const CREATE_STEPS: [&str; 3] = ["DatanodePrepareRegions", "BuildActors", "StartActors"];
const REPLACE_STEPS: [&str; 6] =
    ["DatanodePrepareRegions", "BuildActors", "Barrier", "DatanodeApplyRegions", "StartActors", "DropOldActors"];
const TRICKLE_INTERVAL: Duration = Duration::from_millis(3);
/// A reply may slip through between a look at the procedure and the next trickle.
const TRIES_PER_STEP: usize = 10;

#[derive(Clone, Copy, Debug)]
enum Victim {
    Leader,
    Reader,
    OtherNode,
    Everything,
}

fn open() -> Shop {
    Shop::open(Cluster::builder().proxied(), Engines::Both)
}

fn hold_replies(shop: &Shop) {
    shop.cluster.nodes.iter().for_each(|node| node.proxy().hold_replies());
}

/// Lets replies through until `has_arrived`, and leaves them held.
fn trickle_until(shop: &Shop, mut has_arrived: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !has_arrived() {
        assert!(Instant::now() < deadline, "{}", shop.cli.plain().run(&["procedure", "list"]));
        shop.cluster.nodes.iter().for_each(|node| node.proxy().trickle());
        std::thread::sleep(TRICKLE_INTERVAL);
    }
}

/// Submits a statement, and returns its procedure and whether that is now held at `step`. If not, it has ended.
fn run_until(shop: &Shop, sql: &str, step: &str) -> (String, bool) {
    let (runtime, client) = (Runtime::new().unwrap(), Client::new([shop.cluster.addresses()]).unwrap());
    hold_replies(shop);
    let (id, mut is_held) = (shop.cli.submit(sql), false);
    trickle_until(shop, || {
        let procedure = runtime.block_on(client.procedure(&id)).unwrap();
        is_held = procedure.step == step && procedure.attempts > 0 && !procedure.state().is_final();
        is_held || procedure.state().is_final()
    });
    (id, is_held)
}

/// Kills and restarts. `reader` is the node that runs the table's job.
fn crash(cluster: &mut Cluster, victim: Victim, reader: u64) {
    match victim {
        Victim::Leader => cluster.servers[0].kill(),
        Victim::Reader => cluster.node(reader).kill(),
        Victim::OtherNode => cluster.node(reader % 3 + 1).kill(),
        Victim::Everything => cluster.servers.iter_mut().chain(&mut cluster.nodes).for_each(|member| member.kill()),
    }
    cluster.heal();
}

/// Runs a statement to its end through a crash at `step`, and returns whether the crash fell there.
fn run_through_crash(shop: &mut Shop, sql: &str, step: &str, victim: Victim, reader: u64) -> bool {
    let (id, is_held) = run_until(shop, sql, step);
    println!("{sql}: {victim:?} dies at {}", if is_held { step } else { "the end" });
    crash(&mut shop.cluster, victim, reader);
    shop.cli.await_state(&id, "done");
    is_held
}

fn reader(shop: &Shop) -> u64 {
    shop.job("orders")["node"].as_u64().unwrap()
}

/// The long version has each victim at each step. The short one takes the victims in turn.
fn schedule(steps: &[&'static str], victims: &[Victim]) -> Vec<(&'static str, Victim)> {
    match long() {
        true => steps.iter().flat_map(|step| victims.iter().map(|victim| (*step, *victim))).collect(),
        false => steps.iter().copied().zip(victims.iter().copied().cycle()).collect(),
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn replaces_lose_and_double_nothing_whoever_dies_at_whichever_step() {
    let mut shop = open();
    shop.cli.sql(CREATE_ORDERS);
    shop.create_sinks();
    shop.await_job("orders", "running");
    let mut changes = ["ADD COLUMN note text", "DROP COLUMN note"].into_iter().cycle();
    let mut replace = || format!("ALTER TABLE orders {}", changes.next().unwrap());
    shop.under_load(|shop| {
        let victims = [Victim::Leader, Victim::OtherNode, Victim::Everything, Victim::Reader];
        for (step, victim) in schedule(&REPLACE_STEPS, &victims) {
            let crashed_there = (0..TRIES_PER_STEP).any(|_| {
                let before = shop.job("orders");
                let crashed_there = run_through_crash(shop, &replace(), step, victim, before["node"].as_u64().unwrap());
                assert_eq!(shop.job("orders")["version"], before["version"].as_u64().unwrap() + 1);
                crashed_there
            });
            assert!(crashed_there, "no replace was caught at {step}");
        }
        // A cancel at the barrier must leave the old job flowing.
        let (id, _) = run_until(shop, "CREATE INDEX by_n ON orders (n)", "Barrier");
        let cancelled = shop.cli.run(&["procedure", "cancel", &id]).code == Some(0);
        shop.cluster.heal();
        shop.cli.await_state(&id, if cancelled { "rolled_back" } else { "done" });
        shop.await_job("orders", "running");

        shop.cli.sql(&format!("ALTER SOURCE shop SET (url = '{}?application_name=moved')", shop.url()));
        for _ in 0..3 {
            shop.cli.sql(&replace());
        }
        let reader = reader(shop);
        crash(&mut shop.cluster, Victim::Everything, reader);
    });
    shop.await_everything();
    shop.await_each_change_once();
    shop.assert_slots_and_publications(1);
    shop.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_create_that_crashes_makes_one_slot_and_one_that_rolls_back_leaves_none() {
    let mut shop = open();
    for (step, victim) in schedule(&CREATE_STEPS, &[Victim::Leader, Victim::Everything]) {
        let crashed_there = (0..TRIES_PER_STEP).any(|_| {
            let mut crashed_there = false;
            shop.under_load(|shop| crashed_there = run_through_crash(shop, CREATE_ORDERS, step, victim, 1));
            shop.await_table();
            shop.assert_slots_and_publications(1);
            shop.cli.sql("DROP TABLE orders");
            shop.assert_slots_and_publications(0);
            crashed_there
        });
        assert!(crashed_there, "no create was caught at {step}");
    }

    // The slot is made after the publication, and waits for every open transaction.
    let mut session = shop.start_session("open", "BEGIN; SELECT 'begun', txid_current(); SELECT pg_sleep(600)");
    session.await_output("begun");
    let id = shop.cli.submit(CREATE_ORDERS);
    until(PATIENCE, || shop.source("SELECT count(*) FROM pg_replication_slots") == "1");
    shop.cli.ok(&["procedure", "cancel", &id]);
    shop.cluster.servers[0].kill();
    shop.end_session("open");
    shop.cluster.heal();
    shop.cli.await_state(&id, "rolled_back");
    shop.assert_slots_and_publications(0);
    shop.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_replace_takes_over_the_first_snapshot_where_it_stands() {
    // More than a reader holds in memory, so that it cannot have read them all while a region is silent.
    const ROWS: u64 = 4_000;
    let mut shop = open();
    shop.source(&format!(
        "ALTER TABLE orders ADD COLUMN padding text;
         INSERT INTO orders (id, padding) SELECT generate_series(1, {ROWS}), repeat('x', 12000)"
    ));
    let create = CREATE_ORDERS.replace("n bigint", "n bigint, padding text");
    let (id, _) = run_until(&shop, &create, "StartActors");
    let copied = |shop: &Shop| shop.job("orders")["snapshot"]["rows_copied"].as_u64().unwrap_or_default();
    // The reader's own node must answer, to tell of its progress.
    let (runtime, client) = (Runtime::new().unwrap(), Client::new([shop.cluster.addresses()]).unwrap());
    let table = v1::Name { name: "orders".into(), ..Default::default() };
    let node = runtime.block_on(client.table(table)).unwrap().jobs[0].node_id;
    shop.cluster.node(node).proxy().heal();
    trickle_until(&shop, || copied(&shop) > 0);
    let mut lock = shop.start_session("lock", "BEGIN; LOCK orders; SELECT 'locked'; SELECT pg_sleep(600)");
    lock.await_output("locked");
    shop.cluster.heal();
    shop.cli.await_state(&id, "done");

    let before = copied(&shop);
    shop.cli.sql("ALTER TABLE orders DROP COLUMN padding");
    shop.cli.sql("CREATE SINK audit FROM orders WITH (connector = 'jsonl', path = 'audit.jsonl')");
    shop.cli.sql("ALTER TABLE orders ADD COLUMN note text");
    let after = copied(&shop);
    assert!((before..ROWS).contains(&after), "{before} rows were copied before the replaces, and {after} after");
    shop.end_session("lock");
    shop.under_load(|shop| drop(shop.await_job("orders", "running")));
    shop.await_table();
    let versions = shop.query("SELECT id, n FROM orders");
    until(PATIENCE, || audit::replay(&shop.audit()) == versions);
    shop.cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_reader_moves_off_a_dead_node_and_outlasts_its_source() {
    let mut shop = Shop::open(Cluster::builder(), Engines::Sqlite);
    shop.cli.sql(CREATE_ORDERS);
    shop.create_sinks();
    shop.await_job("orders", "running");
    shop.under_load(|shop| {
        let first = reader(shop);
        shop.cluster.node(first).kill();
        until(PATIENCE, || reader(shop) != first);
        shop.cluster.heal();
    });
    shop.postgres.stop();
    assert!(!text(&shop.await_job("orders", "stopped"), "fix").is_empty());
    shop.postgres.restart();
    shop.under_load(|_| {});
    shop.await_everything();
    shop.await_each_change_once();
    shop.cli.assert_settles();
}
