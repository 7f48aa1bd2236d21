//! Tables that get other partitions under a writer, while the processes are killed.

use std::collections::BTreeSet;
use std::time::Instant;

use metasrv_client::Client;
use metasrv_proto::v1::region_service_client::RegionServiceClient;
use metasrv_proto::v1::{self, MovePhase};
use metasrv_testing::{PATIENCE, long};
use serde_json::json;
use tokio::runtime::Runtime;

use super::owners::Stage;
use super::{TRICKLE_INTERVAL, Writer};
use crate::harness::{Cluster, Kind, Shards, on_both_engines};

/// `log` has no key, so it would show a row that was written twice.
const TABLES: &str =
    "CREATE TABLE keyed (id bigint PRIMARY KEY, n bigint NOT NULL) PARTITION BY HASH (id) PARTITIONS 4;
                      CREATE INDEX ON keyed (n);
                      CREATE TABLE log (id bigint) PARTITION BY HASH (id) PARTITIONS 4";

fn by_hash(table: &str, count: usize) -> String {
    format!("ALTER TABLE {table} PARTITION BY HASH (id) PARTITIONS {count}")
}

/// The furthest that the nodes have come, seen past their proxies.
async fn stage(cluster: &Cluster, client: &Client, table: &str, count: usize) -> Stage {
    let found = client.table(v1::Name { name: table.into(), ..Default::default() }).await.unwrap();
    let mut phases = BTreeSet::new();
    for (node_id, node) in (1..).zip(&cluster.nodes) {
        let request =
            v1::InspectRequest { cluster_id: found.cluster_id.clone(), node_id, all: true, ..Default::default() };
        let mut service = RegionServiceClient::connect(format!("http://{}", node.listen)).await.unwrap();
        let page = service.inspect(request).await.unwrap().into_inner().message().await.unwrap();
        phases.extend(page.unwrap_or_default().reports.into_iter().filter_map(|it| Some(it.moving?.phase())));
    }
    let has = |phase| phases.contains(&phase);
    match found.table.unwrap().routes.len() == count {
        true if has(MovePhase::Complete) => Stage::Routed,
        true if has(MovePhase::Closed) => Stage::Activated,
        true => Stage::Dropped,
        false if has(MovePhase::Complete) => Stage::Complete,
        false if has(MovePhase::Closed) => Stage::Sealed,
        false if has(MovePhase::Incoming) => Stage::Copying,
        false if has(MovePhase::Leaving) => Stage::Captured,
        false => Stage::Submitted,
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn no_acknowledged_row_is_lost_or_doubled_whoever_dies_at_whichever_stage() {
    let mut shards = Shards::with(Cluster::builder().proxied(), &[Kind::Sqlite, Kind::Postgres]);
    let (cli, runtime) = (shards.cluster.cli(), Runtime::new().unwrap());
    cli.sql(TABLES);
    let (client, writer) =
        (Client::new([shards.cluster.addresses()]).unwrap(), Writer::start(&shards.cluster.addresses()));
    // Victim 0 is the leader. The long version has each victim at each stage, for both tables.
    let schedule: Vec<_> = match long() {
        true => Stage::ALL.iter().flat_map(|stage| (0..6).map(move |turn| (*stage, turn / 2))).collect(),
        false => Stage::ALL[2..].iter().copied().zip((0..3).cycle()).collect(),
    };
    for (turn, (wanted, victim)) in schedule.into_iter().enumerate() {
        let (table, count) = (["keyed", "log"][turn % 2], [7, 2, 4][turn / 2 % 3]);
        writer.await_more();
        shards.cluster.nodes.iter().for_each(|node| node.proxy().black_hole());
        let (id, deadline) = (cli.submit(&by_hash(table, count)), Instant::now() + PATIENCE);
        let reached = loop {
            match runtime.block_on(stage(&shards.cluster, &client, table, count)) {
                reached if reached >= wanted => break reached,
                _ => assert!(Instant::now() < deadline, "never {wanted:?}: {:#}", cli.procedure(&id)),
            }
            shards.cluster.nodes.iter().for_each(|node| node.proxy().trickle());
            std::thread::sleep(TRICKLE_INTERVAL);
        };
        println!("{table} to {count} regions: victim {victim} dies at {reached:?}, for {wanted:?}");
        if victim == 0 {
            shards.cluster.servers[0].restart()
        } else {
            shards.cluster.node(victim).restart()
        }
        shards.cluster.heal();
        cli.await_state(&id, "done");
        assert_eq!(shards.regions(table).len(), count);
        cli.assert_settles();
    }
    writer.await_more();
    writer.stop().check(&cli);
}

#[test]
fn clients_ride_through_without_an_error() {
    let cluster = Cluster::start();
    cluster.cli().sql(TABLES);
    let writer = Writer::start(&cluster.addresses());
    for statement in [7, 2].into_iter().flat_map(|count| ["keyed", "log"].map(|table| by_hash(table, count))) {
        writer.await_more();
        cluster.cli().sql(&statement);
    }
    writer.await_more();
    let account = writer.stop();
    assert_eq!(account.failures, [] as [String; 0]);
    account.check(&cluster.cli());
}

fn a_range_whose_bounds_stay_is_not_copied(kind: Kind) {
    let shards = Shards::start(&[kind; 2]);
    let cli = shards.cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY, a int) PARTITION ON COLUMNS (id) (id < 10, id >= 10)");
    cli.put("t", (0..30).map(|id| json!({ "id": id, "a": id })));
    let (before, rows) = (shards.regions("t"), cli.scan("t"));
    cli.sql("ALTER TABLE t PARTITION ON COLUMNS (id) (id < 10, id >= 10 AND id < 20, id >= 20)");
    let after = shards.regions("t");
    assert_eq!(
        after.iter().map(|new| before.iter().position(|old| old.id == new.id)).collect::<Vec<_>>(),
        [Some(0), None, None]
    );
    assert_eq!(cli.scan("t"), rows);
    cli.put("t", [5, 15, 25].map(|id| json!({ "id": id, "a": 0 })));
    assert_eq!(cli.scan("t").len(), 30);
    cli.run(&["sql", "ALTER TABLE t PARTITION BY HASH (a) PARTITIONS 2"])
        .expect(1)
        .says("must contain the partition columns");
    cli.assert_settles();
}

#[test]
fn a_cancelled_repartition_leaves_the_old_regions() {
    let mut shards = Shards::start(&[Kind::Sqlite; 2]);
    let cli = shards.cluster.cli();
    cli.sql(TABLES);
    cli.put("log", (0..30).map(|id| json!({ "id": id })));
    let ids = |shards: &Shards| shards.regions("log").iter().map(|region| region.id).collect::<Vec<_>>();
    let before = ids(&shards);
    shards.cluster.node(2).freeze();
    let id = cli.submit(&by_hash("log", 7));
    cli.ok(&["procedure", "cancel", &id]);
    shards.cluster.node(2).thaw();
    metasrv_testing::until(PATIENCE, || {
        ["rolled_back", "failed"].map(serde_json::Value::from).contains(&cli.procedure(&id)["state"])
    });
    cli.put("log", [json!({ "id": 30 })]);
    assert_eq!((ids(&shards), cli.scan("log").len()), (before, 31));
    cli.assert_settles();
}

on_both_engines!(a_range_whose_bounds_stay_is_not_copied);
