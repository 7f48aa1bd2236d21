//! Random transactions under random writes, against a plain table in PostgreSQL.

use fastrand::Rng;
use metasrv_catalog::region::RegionSchema;

use super::*;

fn pick<'a>(random: &mut Rng, items: &[&'a str]) -> &'a str {
    items[random.usize(..items.len())]
}

fn random_statement(random: &mut Rng, schema: &RegionSchema, fresh: usize) -> String {
    const TYPES: &[&str] = &["smallint", "bigint", "numeric(3,1)", "text", "varchar(2)", "varchar(9)", "e"];
    let columns: Vec<_> = schema.columns.iter().map(|column| column.name.as_str()).collect();
    let checks = schema.checks.iter().map(|check| check.name.as_str());
    let constraints: Vec<_> = schema.keys().map(|key| key.name.as_str()).chain(checks).chain(["none"]).collect();
    let (a, b, data_type) = (pick(random, &columns), pick(random, &columns), pick(random, TYPES));
    let (constraint, value) = (pick(random, &constraints), random.u8(..5));
    let column = schema.columns.iter().find(|column| column.name == a).unwrap();
    let alter = match random.u8(..22) {
        0 => format!("ADD c{fresh} {data_type} {}", pick(random, &["", "", "NOT NULL", "UNIQUE"])),
        1 => format!("ADD c{fresh} {data_type} DEFAULT '1' {}", pick(random, &["", "NOT NULL", "UNIQUE"])),
        2 if columns.len() > 2 => format!("DROP {a}"),
        3 => format!("ALTER {a} {} NOT NULL", pick(random, &["SET", "DROP"])),
        4 => format!("ALTER {a} TYPE {data_type} USING {b}::text::{data_type}"),
        5 => format!("ALTER {a} TYPE {data_type}"),
        6 => format!("ADD CONSTRAINT k{fresh} {} ({a})", pick(random, &["UNIQUE", "PRIMARY KEY"])),
        7 => format!("ADD CONSTRAINT k{fresh} CHECK (concat({a}) <> '{value}') {}", pick(random, &["", "NOT VALID"])),
        8 => format!(
            "ADD CONSTRAINT k{fresh} CHECK ({a} IS NULL OR {b} IS NOT NULL) {}",
            pick(random, &["", "NOT VALID"])
        ),
        9 | 10 => format!("DROP CONSTRAINT {constraint}"),
        11 => format!("VALIDATE CONSTRAINT {constraint}"),
        12 => format!("RENAME {a} TO c{fresh}"),
        13 => format!("RENAME CONSTRAINT {constraint} TO k{fresh}"),
        14 => return format!("CREATE UNIQUE INDEX i{fresh} ON t ({a}) WHERE {b} IS NOT NULL"),
        15 if random.bool() => return "TRUNCATE t".to_owned(),
        16..19 => {
            let filter = pick(random, &["=", "<>", "<>"]);
            // PostgreSQL checks a key row by row, so whether rows may trade its values depends on their order.
            let is_key = !schema.indexes.is_empty() || schema.keys().any(|key| key.columns.contains(&column.id));
            let new = if is_key { format!("'{}'", random.u8(..5)) } else { format!("{b}::text::{}", column.data_type) };
            return format!("UPDATE t SET {a} = {new} WHERE {b}::text {filter} '{value}'");
        }
        _ => {
            let mut row = || columns.iter().map(|_| format!("'{}'", random.u8(..5))).collect::<Vec<_>>().join(", ");
            let (rows, on_key) = (format!("({}), ({})", row(), row()), format!("ON CONFLICT ({a}) DO NOTHING"));
            return format!("INSERT INTO t VALUES {rows} {}", pick(random, &["", "ON CONFLICT DO NOTHING", &on_key]));
        }
    };
    format!("ALTER TABLE t {alter}")
}

/// Up to five statements that the planner accepts.
fn random_script(random: &mut Rng, rig: &mut Rig, round: usize) -> String {
    let (before, mut statements) = (rig.leader.clone(), Vec::new());
    for number in 0..random.usize(1..6) {
        let sql = random_statement(random, &rig.table().region_schema(), 10 * round + number);
        statements.extend(planned_steps(rig, &sql).map(|_| sql));
    }
    rig.leader = before;
    statements.join(";")
}

/// Writes a random row to the region, and to PostgreSQL's own `t` if `staged` would then still run there.
async fn random_write(random: &mut Rng, rig: &Rig, oracle: &Client, staged: &str, history: &mut String) {
    let schema = rig.table().region_schema();
    let row: Vec<_> = schema.columns.iter().map(|_| pick(random, &["~", "0", "1", "2", "3", "4", "400"])).collect();
    let values: Vec<_> =
        row.iter().map(|text| if *text == "~" { "NULL".to_owned() } else { format!("'{text}'") }).collect();
    let set: Vec<_> = schema.columns.iter().map(|column| format!("{0} = excluded.{0}", column.name)).collect();
    let replace = |key: &str| format!("ON CONFLICT ON CONSTRAINT {key} DO UPDATE SET {}", set.join(", "));
    let replace = schema.primary_key.as_ref().map(|key| replace(&key.name)).unwrap_or_default();
    let write = format!("INSERT INTO t VALUES ({}) {replace}", values.join(", "));
    let expected = texts(oracle, &format!("BEGIN; {write}; SAVEPOINT s; {staged}; ROLLBACK TO s")).await;
    oracle.batch_execute("COMMIT").await.unwrap();
    let refusal = rig.try_put(&[row.join("|")]).await.unwrap();
    *history += &format!("  put {row:?}: {refusal:?}\n");
    assert_eq!(refusal.is_none(), expected.is_ok(), "{history}{expected:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn random_transactions_under_writes_give_what_postgresql_gives() {
    let mut rig = Rig::postgres().await;
    let (oracle, mut verdicts) = (connect(&rig).await, [0, 0]);
    for seed in 0..if metasrv_testing::long() { 100 } else { 8 } {
        let (mut random, mut history) = (Rng::with_seed(seed), format!("seed {seed}\n"));
        let create = format!(
            "DROP TABLE IF EXISTS t; DROP TYPE IF EXISTS e; CREATE TYPE e AS ENUM ('0', '1', '2', '3', '4');
             CREATE TABLE t (a int {}, b varchar(3), c int)",
            ["", "PRIMARY KEY"][seed as usize % 2]
        );
        rig.sql(&create).await;
        oracle.batch_execute(&create).await.unwrap();
        for round in 0..8 {
            random_write(&mut random, &rig, &oracle, "", &mut history).await;
            let script = random_script(&mut random, &mut rig, round);
            if script.is_empty() {
                continue;
            }
            let transaction = plan(&mut rig, &script);
            let expected = texts(&oracle, &format!("BEGIN; {script}")).await;
            oracle.batch_execute("ROLLBACK").await.unwrap();
            let prepared = transaction.prepare(&mut rig).await;
            history += &format!("{script}: {prepared:?}\n");
            assert_eq!(
                prepared.as_ref().err().map(|error| error.kind),
                expected.as_ref().err().map(|_| BadData),
                "{history}{expected:?}"
            );
            verdicts[usize::from(prepared.is_ok())] += 1;
            if prepared.is_ok() {
                for _ in 0..2 {
                    random_write(&mut random, &rig, &oracle, &script, &mut history).await;
                }
                if random.u8(..5) == 0 {
                    transaction.undo(&mut rig).await;
                } else {
                    transaction.apply(&mut rig).await.unwrap_or_else(|error| panic!("{history}{error}"));
                    oracle.batch_execute(&script).await.unwrap();
                }
            }
            assert_clean(&rig, &history).await;
            assert_eq!(rig.rows().await, texts(&oracle, "TABLE t").await.unwrap(), "{history}");
        }
    }
    assert!(verdicts[0] > 3 && verdicts[1] > 20, "refused and staged: {verdicts:?}");
}
