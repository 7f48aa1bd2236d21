//! The scripts in `golden/`, each with a record of what is reported about it and of the dump that it leads to.
//!
//! After a deliberate change, renew the records with `INSTA_UPDATE=always cargo test -p metasrv-sql`.

use std::collections::BTreeMap;

use metasrv_catalog::Catalog;
use metasrv_plan::{ScratchEnvironment, bootstrap, plan};
use metasrv_sql::{Dialect, dump, parse};
use metasrv_testing::Postgres;
use metasrv_types::SequenceId;

const TABLES: &str = include_str!("golden/tables.sql");
const EXPRESSIONS: &str = include_str!("golden/expressions.sql");
const MIGRATION: &str = include_str!("golden/migration.sql");
const REGIONS: &str = include_str!("golden/regions.sql");
const BOILERPLATE: &str = include_str!("golden/boilerplate.sql");
const PROBLEMS: &str = include_str!("golden/problems.sql");

/// A catalog with no cluster behind it.
struct Scratch {
    catalog: Catalog,
    positions: BTreeMap<SequenceId, i64>,
}

impl Scratch {
    /// Runs the statements of the script that have no problem.
    fn after(script: &str) -> Self {
        let (mut catalog, mut positions) = (Catalog::default(), BTreeMap::new());
        let mut environment = ScratchEnvironment::default();
        bootstrap(&mut environment).iter().for_each(|edit| catalog.apply(edit));
        for statement in parse(script, "default").statements {
            let change = plan(&catalog, &statement.task, &mut environment)
                .unwrap_or_else(|error| panic!("line {}: {}: {error}", statement.line, statement.text));
            environment.apply(&mut catalog, &change);
            let restarts = change.sequence_restarts.iter();
            positions.extend(restarts.map(|(id, at)| (*id, at.next_or_beyond(catalog.sequence_by_id(*id).unwrap()))));
        }
        Self { catalog, positions }
    }

    fn dump(&self, dialect: Dialect) -> String {
        dump(&self.catalog, "default", dialect, &self.positions).unwrap()
    }
}

fn record(name: &str, text: &str) {
    let script = parse(text, "default");
    let problems = script.problems.iter().map(|problem| format!("-- {:?}, {problem}\n", problem.kind));
    let warnings = script.warnings.iter().map(|warning| format!("-- Warning, {warning}\n"));
    let report = problems.chain(warnings).collect::<String>() + &Scratch::after(text).dump(Dialect::Metasrv);
    insta::with_settings!({ snapshot_path => "golden", prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, report);
    });
}

#[test]
fn tables() {
    record("tables", TABLES);
}

#[test]
fn expressions() {
    record("expressions", EXPRESSIONS);
}

#[test]
fn migration() {
    record("migration", MIGRATION);
}

#[test]
fn regions() {
    record("regions", REGIONS);
}

#[test]
fn boilerplate() {
    record("boilerplate", BOILERPLATE);
}

#[test]
fn problems() {
    record("problems", PROBLEMS);
}

#[test]
fn a_dump_round_trips() {
    for script in [TABLES, EXPRESSIONS, MIGRATION, REGIONS, BOILERPLATE] {
        let dumped = Scratch::after(script).dump(Dialect::Metasrv);
        let reread = parse(&dumped, "default");
        assert_eq!((reread.problems, reread.warnings), (vec![], vec![]));
        assert_eq!(Scratch::after(&dumped).dump(Dialect::Metasrv), dumped);
    }
}

#[test]
fn a_used_up_sequence_stays_used_up() {
    let dumped = Scratch::after("CREATE SEQUENCE s MAXVALUE 3; SELECT setval('s', 3)").dump(Dialect::Metasrv);
    assert!(dumped.ends_with("SELECT pg_catalog.setval('public.s', 3, true);\n"), "{dumped}");
}

#[test]
fn an_unknown_database_has_no_dump() {
    assert_eq!(dump(&Scratch::after("").catalog, "absent", Dialect::Metasrv, &BTreeMap::new()), None);
}

/// What pg_dump prints of a new database once the script has run in it.
fn pg_dump(postgres: &Postgres, script: &str) -> String {
    let database = postgres.create_database();
    postgres.sql(&database, script);
    let mut command = std::process::Command::new(Postgres::program("pg_dump"));
    let output = command.args(["--schema-only", &postgres.url(&database)]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Leaves out comments, the random key of `\restrict`, and the names that PostgreSQL 18 makes up for NOT NULL.
fn statements(dump: &str) -> Vec<String> {
    let made_up = regex_lite::Regex::new(r"CONSTRAINT \w+_not_null\d* NOT NULL").unwrap();
    let lines = dump.lines().filter(|line| !line.is_empty() && !line.starts_with(['\\', '-']));
    lines.map(|line| made_up.replace(line, "NOT NULL").into_owned()).collect()
}

fn assert_same_schema(found: &str, expected: &str) {
    let (found, expected) = (statements(found), statements(expected));
    found.iter().zip(&expected).for_each(|(found, expected)| assert_eq!(found, expected));
    assert_eq!(found.len(), expected.len());
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn postgresql_ends_with_the_same_schema_by_way_of_metasrv() {
    let postgres = Postgres::shared();
    for script in [TABLES, EXPRESSIONS, MIGRATION] {
        let expected = pg_dump(&postgres, script);
        assert_same_schema(&pg_dump(&postgres, &Scratch::after(script).dump(Dialect::Postgres)), &expected);

        // PostgreSQL regroups some conditions when it reads its own dump, so that is the standard for a dump.
        assert_eq!(parse(&expected, "default").problems, []);
        let found = pg_dump(&postgres, &Scratch::after(&expected).dump(Dialect::Postgres));
        assert_same_schema(&found, &pg_dump(&postgres, &expected));
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn partitioned_tables_load_in_postgresql_as_plain_ones() {
    let loaded = pg_dump(&Postgres::shared(), &Scratch::after(REGIONS).dump(Dialect::Postgres));
    for expected in ["CREATE TABLE public.hashed", "CREATE UNLOGGED TABLE public.events", "CREATE INDEX metrics_ts_idx"]
    {
        assert!(loaded.contains(expected), "no {expected} in {loaded}");
    }
}
