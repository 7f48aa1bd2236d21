//! Chaos on real processes: the store, three servers and three datanodes suffer one fault after another under
//! a concurrent workload, whose history is then checked.
//!
//! A seed fixes the choices of the faults and of each worker. It cannot fix how processes interleave.

mod check;
mod faults;
mod workload;

use std::time::{Duration, Instant};

use metasrv_testing::{PATIENCE, long, until};

use self::faults::{Fault, Rig};
use self::workload::{Progress, Worker};

const WORKERS: u64 = 3;
const LONG_RUN_SECONDS: u64 = 600;
/// How many changes must succeed before the next fault.
const CHANGES_BETWEEN_FAULTS: usize = 6;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// Stops the workers even if the test fails, so that their scope can end.
struct StopOnDrop<'a>(&'a Progress);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

#[test]
#[ignore = "needs etcd: run scripts/test"]
fn the_history_holds_through_every_fault() {
    run(Rig::on_etcd);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_history_holds_with_the_store_on_postgres() {
    run(Rig::on_postgres);
}

fn run(start: fn(Duration) -> Rig) {
    let seed = setting("METASRV_CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..));
    let default_seconds = if long() { LONG_RUN_SECONDS } else { 0 };
    let length = Duration::from_secs(setting("METASRV_CHAOS_SECONDS").unwrap_or(default_seconds));
    println!("METASRV_CHAOS_SEED={seed}");
    let (mut rig, mut random) = (start(length), fastrand::Rng::with_seed(seed));
    let (cli, progress) = (&rig.cluster.cli(), &Progress::default());
    cli.one(&["sql", workload::CREATE_LEDGER, "--request-id", workload::LEDGER]);

    let workers: Vec<Worker> = std::thread::scope(|scope| {
        let stopping = StopOnDrop(progress);
        let workers = (0..WORKERS).map(|number| Worker::new(cli.clone(), number, random.fork()));
        let threads: Vec<_> = workers.map(|worker| scope.spawn(move || worker.run(progress))).collect();
        let started = Instant::now();
        let await_progress = || {
            let target = progress.changes() + CHANGES_BETWEEN_FAULTS;
            until(2 * PATIENCE, || progress.changes() >= target || threads.iter().any(|thread| thread.is_finished()));
        };

        let mut first_pass = Fault::ALL.to_vec();
        random.shuffle(&mut first_pass);
        await_progress();
        while (!first_pass.is_empty() || started.elapsed() < length) && !threads.iter().any(|t| t.is_finished()) {
            let faults = first_pass.pop().map_or_else(|| Fault::draw(&mut random), |fault| vec![fault]);
            println!("{:>6.1?}, {} changes: {faults:?}", started.elapsed(), progress.changes());
            rig.suffer(&faults, &mut random);
            await_progress();
        }
        drop(stopping);
        threads.into_iter().map(|thread| thread.join().expect("a worker failed")).collect()
    });

    cli.assert_settles();
    check::everything(cli, &workers);
}
