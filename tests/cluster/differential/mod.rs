//! Seeded random DDL and rows go to a cluster and to a reference PostgreSQL, one step at a time or as whole [`files`].
//! The two must accept and refuse alike, and hold the same rows and schemas. `excuses` names every difference that is
//! allowed.
//!
//! `METASRV_TEST_SEEDS=7..8` replays a seed.

mod excuses;
mod files;
mod foreign_keys;
mod generate;
mod pair;
mod reference;
mod settings;

use std::collections::BTreeMap;
use std::ops::Range;

use metasrv_client::Client;
use tokio::runtime::Runtime;

use self::generate::Generator;
use self::pair::Pair;
use self::reference::{Database, EXTENSIONS};
use crate::harness::{Kind, Shards};

const STEPS_PER_SEED: usize = 150;
const STEPS_PER_FULL_COMPARISON: usize = 30;

/// How many steps ended in each way.
type Tally = BTreeMap<&'static str, usize>;

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn sqlite_regions_agree_with_postgres() {
    compare_steps(Kind::Sqlite);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn postgres_regions_agree_with_postgres() {
    compare_steps(Kind::Postgres);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn files_on_sqlite_regions_agree_with_psql() {
    compare_files(Kind::Sqlite);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn files_on_postgres_regions_agree_with_psql() {
    compare_files(Kind::Postgres);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn settings_mean_what_they_do_in_postgres() {
    for kind in [Kind::Sqlite, Kind::Postgres] {
        compare([kind; 2], 0..1, settings::play);
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn foreign_keys_across_engines_agree_with_postgres() {
    let tally = compare([Kind::Sqlite, Kind::Postgres], seeds(2), foreign_keys::play);
    for outcome in [foreign_keys::ACCEPTED, foreign_keys::VIOLATED] {
        assert!(tally.get(outcome).is_some_and(|count| *count > 15), "too few {outcome}: {tally:#?}");
    }
}

fn compare_steps(kind: Kind) {
    let tally = compare([kind; 2], seeds(4), play);
    let steps: usize = tally.values().sum();
    for outcome in [pair::DDL_ACCEPTED, pair::DDL_REFUSED, pair::ROWS_ACCEPTED, pair::ROWS_REFUSED] {
        assert!(tally.get(outcome).is_some_and(|count| count * 25 > steps), "too few {outcome}: {tally:#?}");
    }
}

fn compare_files(kind: Kind) {
    let tally = compare([kind; 2], seeds(2), files::play);
    for outcome in [files::ACCEPTED, files::UPDATED, files::REFUSED, files::STOPPED] {
        assert!(tally.contains_key(outcome), "no {outcome}: {tally:#?}");
    }
}

fn seeds(few: u64) -> Range<u64> {
    let Ok(range) = std::env::var("METASRV_TEST_SEEDS") else {
        return 0..if metasrv_testing::long() { 50 } else { few };
    };
    let bounds = range.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    bounds.expect("METASRV_TEST_SEEDS is FIRST..END")
}

fn compare(
    kinds: [Kind; 2],
    seeds: Range<u64>,
    play: impl AsyncFn(&Pair<'_>, u64, &mut Tally, &mut Vec<String>) -> Result<(), String>,
) -> Tally {
    let (shards, runtime) = (Shards::start(&kinds), Runtime::new().unwrap());
    let (mut tally, mut failures) = (Tally::new(), Vec::new());
    runtime.block_on(async {
        let client = Client::new([shards.cluster.addresses()]).unwrap();
        let postgres = shards.postgres();
        for database in shards.databases.values() {
            postgres.admin_sql(database, EXTENSIONS);
        }
        let scratch = Database::connect(&postgres.admin_url(&postgres.create_database())).await;
        scratch.query(EXTENSIONS).await;
        for seed in seeds {
            let pair = Pair::new(&shards, &client, &scratch, format!("seed{seed}")).await;
            let mut history = Vec::new();
            if let Err(difference) = play(&pair, seed, &mut tally, &mut history).await {
                let last = history.last().cloned().unwrap_or_default();
                println!("The steps of seed {seed}:\n{}\n{difference}\n", history.join("\n"));
                failures.push(format!("seed {seed}, at or before step {}: {last}\n{difference}", history.len()));
            }
            println!("seed {seed}: {} steps on {:?}", history.len(), pair.kind);
            pair.close().await;
        }
    });
    println!("{tally:#?}");
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    shards.cluster.cli().assert_settles();
    tally
}

/// Stops at the first difference, since what follows may be only its consequence.
async fn play(pair: &Pair<'_>, seed: u64, tally: &mut Tally, history: &mut Vec<String>) -> Result<(), String> {
    let mut generator = Generator::new(seed);
    let mut tables = Vec::new();
    for number in 1..=STEPS_PER_SEED {
        let step = generator.step(&tables);
        history.push(format!("{step};"));
        let outcome = pair.run(&step, &mut tables).await?;
        *history.last_mut().unwrap() += &format!(" -- {outcome}");
        *tally.entry(outcome).or_default() += 1;
        if number % STEPS_PER_FULL_COMPARISON == 0 {
            pair.compare_everything().await?;
        }
    }
    pair.compare_reloaded_dump().await
}
