//! Seeded random DDL against the planner alone.

use std::collections::BTreeMap;

use fastrand::Rng;
use metasrv_catalog::region::EngineKind;
use metasrv_sql::Dialect;
use metasrv_testing::{Grammar, Postgres};
use metasrv_types::DEFAULT_DATABASE;

use crate::scenarios::compare_with_postgres;
use crate::session::{Session, try_task};

const STATEMENTS_PER_SEED: usize = 400;

fn statements(seed: u64) -> Vec<String> {
    let (grammar, mut rng) = (Grammar::ddl(), Rng::with_seed(seed));
    (0..STATEMENTS_PER_SEED).map(|_| grammar.expand("<statement>", &mut rng)).collect()
}

fn seeds() -> std::ops::Range<u64> {
    0..if std::env::var("METASRV_TEST_LONG").is_ok_and(|value| value == "1") { 50 } else { 5 }
}

#[test]
fn locks_cover_every_edit_and_the_catalog_reloads() {
    for seed in seeds() {
        let mut session = Session::new(EngineKind::Postgres);
        let tasks = statements(seed).into_iter().filter_map(|sql| try_task(&sql).ok());
        let accepted = tasks.filter(|task| session.run(task).inspect(|_| session.check_reload()).is_ok()).count();
        assert!(accepted > STATEMENTS_PER_SEED / 10, "seed {seed} tries too little: {accepted} statements ran");
    }
}

#[test]
fn a_transaction_ends_as_its_statements_do_one_by_one() {
    let dump =
        |session: &Session| metasrv_sql::dump(&session.catalog, DEFAULT_DATABASE, Dialect::Postgres, &BTreeMap::new());
    for seed in seeds() {
        let (mut alone, mut together) = (Session::new(EngineKind::Postgres), Session::new(EngineKind::Postgres));
        let mut tasks: Vec<_> = statements(seed).into_iter().filter_map(|sql| try_task(&sql).ok()).collect();
        tasks.retain(|task| alone.run(task).is_ok());
        for transaction in tasks.chunks(1 + seed as usize % 5 * 7) {
            together.run_all(transaction).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            together.check_reload();
        }
        assert_eq!(dump(&together).unwrap(), dump(&alone).unwrap(), "seed {seed}");
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn random_ddl_agrees_with_postgres() {
    let postgres = Postgres::shared();
    // What follows a seed's first difference may be only its consequence.
    let first_difference = |seed| {
        let differences = compare_with_postgres(&postgres, &statements(seed));
        (!differences.is_empty())
            .then(|| format!("seed {seed}: {}", differences[..differences.len().min(2)].join("\n")))
    };
    let differences: Vec<_> = seeds().filter_map(first_difference).collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
