//! Kills the server and the datanodes at random, under concurrent creates and drops.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use metasrv_testing::{PATIENCE, long, until};

use crate::harness::{Cli, Cluster, texts};

const WORKERS: u64 = 4;
const TABLES_EACH: usize = 4;

/// Creates and drops tables that nobody else touches, so it knows which must exist. Returns those.
fn work(cli: &Cli, worker: u64, seed: u64, acknowledged: &AtomicUsize, stop: &AtomicBool) -> BTreeSet<String> {
    let (mut random, mut tables) = (fastrand::Rng::with_seed(seed ^ worker), BTreeSet::new());
    for number in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
        let table = format!("w{worker}_t{}", random.usize(..TABLES_EACH));
        let sql = match tables.contains(&table) {
            true => format!("DROP TABLE {table}"),
            false => format!(
                "CREATE TABLE {table} (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS {}",
                random.u8(1..6)
            ),
        };
        let request_id = format!("w{worker}-{number}");
        let outcome = loop {
            let outcome = cli.run(&["sql", &sql, "--request-id", &request_id, "--timeout", "60s"]);
            if outcome.code != Some(3) || stop.load(Ordering::Relaxed) {
                break outcome;
            }
        };
        if outcome.code == Some(0) {
            acknowledged.fetch_add(1, Ordering::Relaxed);
            if !tables.remove(&table) {
                tables.insert(table);
            }
        } else {
            // "Already exists" or "does not exist" would mean that a change was lost, or ran twice.
            assert!(outcome.code == Some(1) && outcome.stderr.contains("datanode"), "seed {seed}: {outcome}");
        }
    }
    tables
}

/// Stops the workers even if the test fails, so that their scope can end.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn every_acknowledged_change_holds_through_random_kills() {
    let (seed, rounds) = (fastrand::u64(..), if long() { 200 } else { 15 });
    let (mut cluster, mut random) = (Cluster::start(), fastrand::Rng::with_seed(seed));
    let (cli, acknowledged, stop) = (&cluster.cli(), &AtomicUsize::new(0), &AtomicBool::new(false));

    let expected: BTreeSet<String> = std::thread::scope(|scope| {
        let stopping = StopOnDrop(stop);
        let workers: Vec<_> =
            (0..WORKERS).map(|worker| scope.spawn(move || work(cli, worker, seed, acknowledged, stop))).collect();
        for round in 0..rounds {
            let target = acknowledged.load(Ordering::Relaxed) + random.usize(2..10);
            until(PATIENCE, || acknowledged.load(Ordering::Relaxed) >= target);
            let node = random.u64(1..=3);
            if round % 3 != 0 {
                cluster.node(node).kill();
            }
            // The pauses vary where in a procedure each kill and each restart lands.
            std::thread::sleep(Duration::from_millis(random.u64(..30)));
            if round % 3 != 1 {
                cluster.servers[0].kill();
            }
            std::thread::sleep(Duration::from_millis(random.u64(..100)));
            cluster.heal();
        }
        drop(stopping);
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    cli.assert_settles();
    assert_eq!(BTreeSet::from_iter(texts(&cli.ok(&["table", "list"]), "name")), expected, "seed {seed}");
    let done = cli.ok(&["procedure", "list", "--state", "done"]);
    assert_eq!(done.len(), acknowledged.load(Ordering::Relaxed), "seed {seed}");
}
