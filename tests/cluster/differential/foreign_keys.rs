//! Short random files, and single written rows, on a few tables that refer to each other. The values are few, so that
//! about as many keys are found as missed.

use fastrand::Rng;
use metasrv_testing::Grammar;
use tokio_postgres::error::SqlState;

use super::generate::{Request, Step};
use super::pair::Pair;
use super::{Tally, excuses};

pub const ACCEPTED: &str = "accepted";
pub const VIOLATED: &str = "refused for a foreign key";

const REQUESTS_PER_SEED: usize = 90;

const TABLES: [&str; 4] = [
    "CREATE TABLE p (id int PRIMARY KEY, w int, UNIQUE (id, w)) PARTITION BY HASH (id) PARTITIONS 3",
    "CREATE TABLE u (id int PRIMARY KEY, a numeric UNIQUE, b int)",
    "CREATE TABLE c (id int PRIMARY KEY, a bigint, b int) PARTITION BY HASH (id) PARTITIONS 2",
    "CREATE TABLE d (id int PRIMARY KEY, a int CONSTRAINT k0 REFERENCES p DEFERRABLE, b smallint CONSTRAINT k1 REFERENCES d) \
     PARTITION BY HASH (id) PARTITIONS 2",
];

const RULES: &[(&str, &[&str])] = &[
    ("n", &["1", "2", "3", "4", "5"]),
    ("value", &["<n>", "<n>", "<n>", "NULL"]),
    ("id", &["<n>", "<n>", "<n><n>"]),
    ("child", &["c", "d", "u"]),
    ("column", &["a", "b"]),
    ("name", &["k0", "k1", "k2"]),
    ("conflict", &["", " ON CONFLICT DO NOTHING", " ON CONFLICT (id) DO NOTHING"]),
    ("row", &["(<id>, <value>, <value>)"]),
    ("parent", &["p", "p", "u", "u (a)", "u (b)", "c", "d"]),
    (
        "key",
        &["(<column>) REFERENCES <parent>", "(<column>) REFERENCES <parent>", "(a, b) REFERENCES p (id, w)<match>"],
    ),
    ("match", &["", " MATCH FULL"]),
    ("option", &["", "", " NOT VALID", " DEFERRABLE", " DEFERRABLE INITIALLY DEFERRED"]),
    ("filter", &["", " WHERE id = <n>", " WHERE id > <n>"]),
    (
        "statement",
        &[
            "INSERT INTO p VALUES (<n>, <value>)<conflict>",
            "INSERT INTO p VALUES (<n>, <value>), (<n>, <value>) ON CONFLICT DO NOTHING",
            "INSERT INTO <child> VALUES <row><conflict>",
            "INSERT INTO <child> VALUES <row><conflict>",
            "INSERT INTO <child> VALUES <row>, <row><conflict>",
            "UPDATE <child> SET <column> = <value><filter>",
            "UPDATE c SET <column> = (<column> + 1)<filter>",
            "ALTER TABLE <child> ADD CONSTRAINT <name> FOREIGN KEY <key><option>",
            "ALTER TABLE <child> DROP CONSTRAINT IF EXISTS <name>, ADD CONSTRAINT k<n> FOREIGN KEY <key><option>",
            "SET CONSTRAINTS ALL DEFERRED; INSERT INTO <child> VALUES <row><conflict>",
            "INSERT INTO <child> VALUES <row><conflict>; SET CONSTRAINTS ALL IMMEDIATE",
            "<rare>",
            "<rare>",
        ],
    ),
    (
        "rare",
        &[
            "ALTER TABLE <child> VALIDATE CONSTRAINT <name>",
            "ALTER TABLE <child> DROP CONSTRAINT IF EXISTS k<n>",
            "ALTER TABLE u ADD UNIQUE (b)",
            "ALTER TABLE <child> ALTER <column> TYPE bigint",
            "ALTER TABLE <child> ALTER <column> TYPE int USING <column> + 1",
            "ALTER TABLE u ALTER id TYPE int USING id + 1",
            "ALTER TABLE c DROP b CASCADE, ADD b int DEFAULT <value> REFERENCES <parent>",
            "TRUNCATE <child> CASCADE",
            "TRUNCATE p CASCADE",
            "CREATE TABLE e (id int PRIMARY KEY REFERENCES <parent>); INSERT INTO e VALUES (<n>); DROP TABLE e",
        ],
    ),
];

pub async fn play(pair: &Pair<'_>, seed: u64, tally: &mut Tally, history: &mut Vec<String>) -> Result<(), String> {
    for table in TABLES {
        pair.must(&pair.database, table).await?;
        pair.reference.query(table.split(" PARTITION ").next().unwrap()).await;
    }
    let (mut grammar, mut rng) = (Grammar::default(), Rng::with_seed(seed));
    RULES.iter().for_each(|(rule, texts)| grammar.add(rule, *texts));
    let tables = pair.tables().await?;
    for number in 1..=REQUESTS_PER_SEED {
        let step = if rng.usize(..4) == 0 {
            let [name, id, a, b] = ["<child>", "<id>", "<value>", "<value>"].map(|it| grammar.expand(it, &mut rng));
            let sql = format!(
                "INSERT INTO {name} (id, a, b) VALUES ({id}, {a}, {b}) ON CONFLICT (id) DO UPDATE SET a = {a}, b = {b}"
            );
            let row = format!(r#"{{"id": {id}, "a": {a}, "b": {b}}}"#).to_lowercase();
            Step { sql, request: Request::Put(vec![row]), table: tables.iter().find(|it| it.name == name).cloned() }
        } else {
            let statements: Vec<_> = (0..rng.usize(1..5)).map(|_| grammar.expand("<statement>", &mut rng)).collect();
            // PostgreSQL changes no table while one of its checks is deferred.
            let ready = |sql: &String| match ["ALTER", "TRUNCATE", "CREATE"].iter().any(|word| sql.starts_with(word)) {
                true => format!("SET CONSTRAINTS ALL IMMEDIATE; {sql}"),
                false => sql.clone(),
            };
            let sql = statements.iter().map(ready).collect::<Vec<_>>().join(";\n");
            Step { sql: sql.clone(), request: Request::Sql(sql), table: None }
        };
        history.push(format!("{step};"));
        let outcome = run(pair, &step).await?;
        *history.last_mut().unwrap() += &format!(" -- {outcome}");
        *tally.entry(outcome).or_default() += 1;
        if number % 30 == 0 {
            pair.compare_everything().await?;
        }
    }
    Ok(())
}

async fn run(pair: &Pair<'_>, step: &Step) -> Result<&'static str, String> {
    let expected = pair.reference.try_run(&format!("BEGIN; {}; SET CONSTRAINTS ALL IMMEDIATE", step.sql)).await;
    let expected = expected.map_err(|error| error.as_db_error().expect("PostgreSQL answers").clone());
    let excuse = expected.as_ref().err().and_then(|error| excuses::for_accepting(error, step));
    let outcome = match (excuse, expected) {
        (Some(excuse), _) => excuse,
        (None, expected) => match (expected, pair.send(step).await?) {
            (Ok(()), Ok(())) => ACCEPTED,
            (Ok(()), Err(refusal)) => {
                excuses::for_refusing(&refusal).ok_or_else(|| format!("only metasrv refuses: {refusal}"))?
            }
            (Err(error), Ok(())) => return Err(format!("only PostgreSQL refuses: {error}")),
            (Err(error), Err(_)) if *error.code() == SqlState::FOREIGN_KEY_VIOLATION => VIOLATED,
            (Err(_), Err(_)) => "refused otherwise",
        },
    };
    pair.reference.query(if outcome == ACCEPTED { "COMMIT" } else { "ROLLBACK" }).await;
    Ok(outcome)
}
