//! A backfill that is not idempotent, under writers, while each part is killed at each step.
//!
//! The datanodes' replies are held and let through one at a time, so a kill comes when the step's orders have been
//! sent, and the leader has not learnt their outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use metasrv_client::Client;
use metasrv_testing::{PATIENCE, Postgres, until};
use tokio::runtime::Runtime;

use super::{Fleet, server};
use crate::harness::Cluster;

const SCHEMA: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int, writes int); INSERT INTO t SELECT generate_series(1, 50), 0, 0";
const BACKFILL: &str = "UPDATE t SET n = n + 1; SELECT pg_sleep(0.05)";

#[derive(Clone, Copy, Debug)]
enum Victim {
    Leader,
    Datanodes,
    Postgres,
}

fn open(prepares: bool) -> Fleet {
    Fleet::on(Cluster::builder().nodes(2).proxied(), Arc::new(server(prepares)), 3, SCHEMA)
}

/// Submits, and returns once the procedure is held at `step`. The replies stay held.
fn run_until(fleet: &Fleet, sql: &str, step: &str) -> String {
    let (runtime, client) = (Runtime::new().unwrap(), Client::new([fleet.cluster.addresses()]).unwrap());
    let proxies = || fleet.cluster.nodes.iter().map(|node| node.proxy());
    proxies().for_each(|proxy| proxy.hold_replies());
    let id = fleet.cli.submit(sql);
    loop {
        let procedure = runtime.block_on(client.procedure(&id)).unwrap();
        assert!(!procedure.state().is_final(), "it has passed {step}: {procedure:?}");
        if procedure.step == step && procedure.attempts > 0 {
            return id;
        }
        proxies().for_each(|proxy| proxy.trickle());
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn survives_every_kill(prepares: bool) {
    let (mut fleet, is_over, mut runs) = (open(prepares), AtomicBool::new(false), 0);
    let urls: Vec<_> = fleet.databases.iter().map(|database| fleet.postgres.url(database)).collect();
    let write = || {
        for url in urls.iter().cycle().take(100_000).take_while(|_| !is_over.load(Relaxed)) {
            let mut psql = std::process::Command::new(Postgres::program("psql"));
            psql.args(["-X", url, "-c", "SET lock_timeout = 200; UPDATE t SET writes = writes + 1 WHERE id = 7"])
                .output()
                .unwrap();
            std::thread::sleep(Duration::from_millis(30));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(write);
        let _stop = Stop(&is_over);
        for step in ["Prepare", "StageShards", "CommitShards"] {
            for victim in [Victim::Leader, Victim::Datanodes, Victim::Postgres] {
                let id = run_until(&fleet, BACKFILL, step);
                match victim {
                    Victim::Leader => fleet.cluster.servers[0].kill(),
                    Victim::Datanodes => fleet.cluster.nodes.iter_mut().for_each(|node| node.kill()),
                    Victim::Postgres => Arc::get_mut(&mut fleet.postgres).unwrap().restart(),
                }
                fleet.cluster.heal();
                fleet.cli.await_state(&id, "done");
                runs += 1;
                let found = "SELECT min(n), max(n), (SELECT count(*) FROM pg_prepared_xacts) FROM t";
                assert_eq!(fleet.on_each(found), vec![format!("{runs}|{runs}|0"); 3], "{victim:?} at {step}");
            }
        }
    });
    fleet.assert_all("SELECT max(writes) > 0 FROM t", "t");

    // What an abandoned change has staged is undone by a repair.
    let id = run_until(&fleet, BACKFILL, "StageShards");
    let staged = "SELECT count(*) FROM pg_locks WHERE relation::regclass::text = 't' AND mode = 'RowExclusiveLock'";
    until(PATIENCE, || fleet.on_shard(0, staged) != "0");
    fleet.cli.ok(&["procedure", "abandon", &id, "--reason", "a test"]);
    fleet.cluster.heal();
    fleet.cli.run(&["sql", BACKFILL]).expect(1).says("metasrv --db app repair");
    fleet.cli.ok(&["repair"]);
    fleet.assert_all("SELECT max(n), (SELECT count(*) FROM pg_prepared_xacts) FROM t", &format!("{runs}|0"));
    fleet.cli.assert_settles();
}

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_backfill_runs_once_whoever_dies_with_prepared_transactions() {
    survives_every_kill(true);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_backfill_runs_once_whoever_dies_without_prepared_transactions() {
    survives_every_kill(false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_lost_transaction_that_fails_its_second_run_poisons_the_fleet_until_it_is_repaired() {
    let mut fleet = Fleet::on(Cluster::builder().nodes(1), Postgres::shared(), 2, SCHEMA);
    // The first shard is staged long before the second, and its session ends in between.
    let slow = &fleet.databases[1];
    let id = fleet.cli.submit(&format!(
        "UPDATE t SET n = n + 1; ALTER TABLE t ADD CHECK (writes = 0);
         DO $$ BEGIN WHILE current_database() = '{slow}' AND NOT EXISTS (
             SELECT FROM pg_roles WHERE rolname = 'go_{slow}') LOOP PERFORM pg_sleep(0.02); END LOOP; END $$"
    ));
    until(PATIENCE, || fleet.cli.procedure(&id)["shards"][0]["state"] == "staged");
    let end = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'";
    fleet.postgres.admin_sql(&fleet.databases[0], &format!("{end}; UPDATE t SET writes = 1; CREATE ROLE go_{slow}"));
    assert!(fleet.cli.await_state(&id, "poisoned")["error"].as_str().unwrap().contains("shard s0"));
    assert_eq!(fleet.states(), ["behind", "current"]);
    fleet.cli.run(&["poison", "clear", "database/app"]).expect(1).says("shard s0");
    fleet.cli.run(&["repair"]).expect(1).says("23514");
    fleet.on_shard(0, "UPDATE t SET writes = 0");
    fleet.cli.ok(&["repair"]);
    fleet.assert_all("SELECT min(n), max(n) FROM t", "1|1");

    // An index build that a datanode's death has left invalid is made again.
    let mut psql = std::process::Command::new(Postgres::program("psql"));
    psql.args(["-X", &fleet.postgres.url(&fleet.databases[0]), "-c", "SELECT pg_sleep(300) FROM t LIMIT 1"]);
    let _holder = crate::harness::Running::start(psql, b"");
    let sleeper = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    until(PATIENCE, || !fleet.on_shard(0, sleeper).is_empty());
    let id = fleet.cli.submit("CREATE INDEX CONCURRENTLY IF NOT EXISTS i ON t (n)");
    until(PATIENCE, || fleet.cli.procedure(&id)["shards"][0]["state"] == "blocked");
    fleet.cluster.nodes[0].restart();
    fleet.on_shard(0, &format!("SELECT pg_terminate_backend(({sleeper}))"));
    fleet.cli.await_state(&id, "done");
    fleet.assert_all("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass", "t");
    fleet.cli.assert_settles();
}
