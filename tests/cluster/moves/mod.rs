//! Regions that move between SQLite and PostgreSQL under a writer, while the processes that move them are killed.
//!
//! A move is brought to a stage by holding all traffic with the datanodes, and letting it through one piece at a time.

mod owners;
mod rebalance;
mod repartition;
mod writer;

use std::time::{Duration, Instant};

use metasrv_client::{Client, v1};
use metasrv_testing::{PATIENCE, long};
use serde_json::json;
use tokio::runtime::Runtime;

use self::owners::{Owners, Stage};
pub use self::writer::Writer;
use crate::harness::{Cluster, Kind, Shards, text};

/// `log` has no key, so it would show a row that was written twice. It moves with `keyed`.
const TABLES: &str = "CREATE TABLE keyed (id bigint PRIMARY KEY, n bigint NOT NULL UNIQUE);
                      CREATE TABLE log (id bigint) WITH (on_physical_table = 'keyed')";
const TRICKLE_INTERVAL: Duration = Duration::from_millis(1);
const HOLD_ATTEMPTS: usize = 10;

#[derive(Clone, Copy, Debug)]
enum Victim {
    Source,
    Target,
    Leader,
}

/// The long version has each victim at each stage, there and back. The short one takes the victims in turn.
fn schedule() -> Vec<(Stage, Victim)> {
    let victims = [Victim::Leader, Victim::Target, Victim::Source];
    match long() {
        true => Stage::ALL.iter().flat_map(|stage| victims.map(|victim| [(*stage, victim); 2])).flatten().collect(),
        false => Stage::ALL.into_iter().zip(victims.into_iter().cycle()).collect(),
    }
}

/// Starts a move, and holds it at the stage. One that slips past between a look and a trickle goes back and starts anew.
fn hold_move_at(shards: &mut Shards, owners: &Owners, stage: Stage) -> String {
    let (cli, region) = (shards.cluster.cli(), shards.regions("keyed").remove(0));
    let migrate = |node: u64, flags: &[&str]| {
        let (region, node) = (region.id.to_string(), node.to_string());
        text(&cli.one(&[&["region", "migrate", &region, "--to", &node], flags].concat()), "procedure_id")
    };
    for _ in 0..HOLD_ATTEMPTS {
        shards.cluster.nodes.iter().for_each(|node| node.proxy().black_hole());
        let (id, deadline) = (migrate(3 - region.node, &["--no-wait"]), Instant::now() + PATIENCE);
        loop {
            match owners.stage() {
                Some(reached) if reached == stage => return id,
                Some(reached) if reached > stage => break,
                _ => assert!(Instant::now() < deadline, "never {stage:?}: {:#}", cli.procedure(&id)),
            }
            owners.writable();
            shards.cluster.nodes.iter().for_each(|node| node.proxy().trickle());
            std::thread::sleep(TRICKLE_INTERVAL);
        }
        shards.cluster.heal();
        cli.await_state(&id, "done");
        migrate(region.node, &[]);
    }
    panic!("{HOLD_ATTEMPTS} moves slipped past {stage:?}");
}

fn move_through_crash(shards: &mut Shards, stage: Stage, victim: Victim) {
    let (cli, source) = (shards.cluster.cli(), shards.regions("keyed")[0].node);
    let target = 3 - source;
    println!("from node {source} to node {target}: {victim:?} dies at {stage:?}");
    let owners = Owners::new(&shards.cluster, "keyed", source, target);
    let id = hold_move_at(shards, &owners, stage);
    match victim {
        Victim::Source => shards.cluster.node(source).restart(),
        Victim::Target => shards.cluster.node(target).restart(),
        Victim::Leader => shards.cluster.servers[0].restart(),
    }
    owners.writable();
    shards.cluster.heal();
    cli.await_state(&id, "done");
    assert_eq!(owners.writable(), Some(target));
    assert!(["keyed", "log"].iter().all(|table| shards.regions(table)[0].node == target));
    cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn no_acknowledged_row_is_lost_or_doubled_whoever_dies_at_whichever_stage() {
    let mut shards = Shards::with(Cluster::builder().proxied(), &[Kind::Sqlite, Kind::Postgres]);
    shards.cluster.cli().sql(TABLES);
    let writer = Writer::start(&shards.cluster.addresses());
    for (stage, victim) in schedule() {
        writer.await_more();
        move_through_crash(&mut shards, stage, victim);
    }
    writer.await_more();
    writer.stop().check(&shards.cluster.cli());
}

#[test]
fn clients_ride_through_moves_without_an_error_or_a_doubled_row() {
    let shards = Shards::start(&[Kind::Sqlite, Kind::Sqlite]);
    let (cli, runtime) = (shards.cluster.cli(), Runtime::new().unwrap());
    cli.sql(TABLES);
    let client = Client::new([shards.cluster.addresses()]).unwrap();
    let mut reader = runtime.block_on(client.rows(v1::Name { name: "keyed".into(), ..Default::default() })).unwrap();
    let writer = Writer::start(&shards.cluster.addresses());
    for _ in 0..3 {
        writer.await_more();
        let region = shards.regions("keyed").remove(0);
        cli.ok(&["region", "migrate", &region.id.to_string(), "--to", &(3 - region.node).to_string()]);
        assert!(runtime.block_on(reader.scan().next()).unwrap().is_some_and(|rows| !rows.is_empty()));
    }
    writer.await_more();
    let account = writer.stop();
    assert_eq!(account.failures, [] as [String; 0]);
    account.check(&cli);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_row_from_before_enforcement_moves_to_sqlite_and_rolls_back_a_move_to_postgresql() {
    let (mut shards, postgres) = (Shards::start(&[Kind::Sqlite; 2]), metasrv_testing::Postgres::shared());
    let cli = shards.cluster.cli();
    cli.sql(
        "CREATE TABLE t (id int PRIMARY KEY, a int CONSTRAINT positive CHECK (a > 0));
         CREATE UNIQUE INDEX sized ON t (abs(a))",
    );
    cli.put("t", [json!({ "id": 2, "a": 2 })]);
    let region = shards.regions("t").remove(0);
    shards.tamper(&region, "INSERT INTO $table (id, a) VALUES (1, -2)");
    cli.ok(&["region", "migrate", &region.id.to_string(), "--to", &(3 - region.node).to_string()]);
    cli.stdin(r#"{"id": 3, "a": 2}"#).run(&["rows", "put", "t"]).expect(1).says("unique constraint \"sized\"");
    cli.put("t", [json!({ "id": 2, "a": 3 })]);

    shards.cluster.add_node(&crate::harness::Engine::Postgres(postgres.url(&postgres.create_database())));
    shards.cluster.await_nodes();
    let migrate = ["region", "migrate", &region.id.to_string(), "--to", "3"];
    let refused = cli.run(&migrate).expect(1).says("violates check constraint \"positive\"");
    assert_eq!(refused.last()["state"], "rolled_back");
    cli.assert_settles();

    cli.put("t", [json!({ "id": 1, "a": 1 })]);
    cli.ok(&migrate);
    assert_eq!(cli.scan("t").len(), 2);
}
