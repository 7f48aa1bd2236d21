//! Runs seeds, each on a runtime of its own.
//!
//! | Variable | Effect |
//! |---|---|
//! | `METASRV_SIM_SEED=N` | runs that seed alone, and prints its trace |
//! | `METASRV_SIM_SEEDS=COUNT` or `FROM..TO` | runs those seeds |
//! | `METASRV_SIM_THREADS=N` | on so many threads, and not one for each core |

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Mutex;

use metasrv_sim::{Report, Sabotage, simulate, simulate_fleet};

pub type Scenario = fn(u64, Option<Sabotage>, bool) -> Report;

pub fn run(seed: u64, sabotage: Option<Sabotage>, traced: bool) -> Report {
    on_virtual_time(|| simulate(seed, sabotage, traced))
}

pub fn run_on_fleet(seed: u64, sabotage: Option<Sabotage>, traced: bool) -> Report {
    on_virtual_time(|| simulate_fleet(seed, sabotage, traced))
}

fn on_virtual_time<F: Future<Output = Report>>(simulation: impl FnOnce() -> F + UnwindSafe) -> Report {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime starts").block_on(simulation())
    };
    catch_unwind(run).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map_or("see above", String::as_str);
        Report { violations: vec![format!("it panicked: {message}")], trace: Vec::new(), coverage: BTreeMap::new() }
    })
}

fn number(variable: &str, text: &str) -> u64 {
    text.trim().parse().unwrap_or_else(|_| panic!("{variable} needs whole numbers, and has {text:?}"))
}

pub fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| number(variable, &text))
}

pub fn chosen_seeds() -> Option<Range<u64>> {
    const VARIABLE: &str = "METASRV_SIM_SEEDS";
    let text = std::env::var(VARIABLE).ok()?;
    let (from, to) = text.split_once("..").unwrap_or(("0", &text));
    Some(number(VARIABLE, from)..number(VARIABLE, to))
}

#[derive(Default)]
pub struct Summary {
    /// The first violation of each seed that has any.
    pub failures: BTreeMap<u64, String>,
    pub coverage: BTreeMap<String, u64>,
}

pub fn run_all(run: Scenario, seeds: Range<u64>) -> Summary {
    let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let (seeds, summary) = (Mutex::new(seeds), Mutex::new(Summary::default()));
    let next_seed = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let report = run(seed, None, false);
            let mut summary = summary.lock().unwrap();
            summary.failures.extend(report.violations.into_iter().next().map(|first| (seed, first)));
            report.coverage.into_iter().for_each(|(what, count)| *summary.coverage.entry(what).or_default() += count);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..number_in("METASRV_SIM_THREADS").unwrap_or_else(cores).max(1) {
            scope.spawn(work);
        }
    });
    summary.into_inner().unwrap()
}
