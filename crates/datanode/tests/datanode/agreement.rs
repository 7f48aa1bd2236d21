//! Seeded random changes, with writes before and between their phases: the engines must agree, and no `Apply` fail.

use fastrand::Rng;
use metasrv_catalog::region::RegionErrorKind;

use crate::rig::Rig;

const TYPES: &[&str] =
    &["smallint", "int", "bigint", "numeric", "numeric(3,1)", "real", "text", "varchar(2)", "char(3)", "jsonb", "e"];
const VALUES: &[&str] = &["~", "0", "1", "1", "2", "3", "1.0", "1.04", "01", "40000"];

fn pick<'a>(random: &mut Rng, items: &[&'a str]) -> &'a str {
    items[random.usize(..items.len())]
}

fn action(random: &mut Rng, columns: &[&str], keys: &[&str], fresh: usize) -> String {
    let (a, b, data_type) = (pick(random, columns), pick(random, columns), pick(random, TYPES));
    match random.u8(..14) {
        12 => format!("ADD CHECK ({a}::text <> '2') {}", pick(random, &["", "NOT VALID"])),
        0 => format!("ADD c{fresh} {data_type} {}", pick(random, &["", "NOT NULL", "UNIQUE"])),
        1 => format!("ADD c{fresh} {data_type} DEFAULT '1' {}", pick(random, &["", "NOT NULL", "UNIQUE"])),
        2 if columns.len() > 2 => format!("DROP {a}"),
        3 => format!("ALTER {a} SET NOT NULL"),
        4 => format!("ALTER {a} DROP NOT NULL"),
        5 => format!("ALTER {a} TYPE {data_type} USING {b}::text::{data_type}"),
        6 => format!("ADD UNIQUE {} ({a})", pick(random, &["", "NULLS NOT DISTINCT"])),
        7 => format!("ADD {} ({a}, {b})", pick(random, &["UNIQUE", "PRIMARY KEY"])),
        8 | 9 if !keys.is_empty() => format!("DROP CONSTRAINT {}", pick(random, keys)),
        _ => format!("ALTER {a} TYPE {data_type}"),
    }
}

fn statement(random: &mut Rng, rig: &Rig, step: usize) -> String {
    let schema = rig.table().region_schema();
    let columns: Vec<_> = schema.columns.iter().map(|column| column.name.as_str()).collect();
    let keys: Vec<_> = schema.keys().map(|key| key.name.as_str()).collect();
    match random.u8(..14) {
        12 => format!("CREATE UNIQUE INDEX ON t (left({}::text, 1))", pick(random, &columns)),
        13 => format!(
            "CREATE UNIQUE INDEX ON t ({}) WHERE {} IS NOT NULL",
            pick(random, &columns),
            pick(random, &columns)
        ),
        0 => "TRUNCATE t".to_owned(),
        1 => format!("ALTER TABLE t RENAME {} TO r{step}", pick(random, &columns)),
        2 => {
            let row: Vec<_> = columns.iter().map(|_| pick(random, &["'1'", "'2'", "'3'"])).collect();
            format!("INSERT INTO t VALUES ({}) {}", row.join(", "), pick(random, &["", "ON CONFLICT DO NOTHING"]))
        }
        _ => {
            let actions: Vec<_> =
                (0..random.usize(1..3)).map(|n| action(random, &columns, &keys, 2 * step + n)).collect();
            format!("ALTER TABLE t {}", actions.join(", "))
        }
    }
}

async fn write(random: &mut Rng, [sqlite, postgres]: &[Rig; 2], history: &mut String) {
    for _ in 0..3 {
        let row = |_| sqlite.table().columns.iter().map(|_| pick(random, VALUES)).collect::<Vec<_>>().join("|");
        let rows: Vec<_> = (0..2).map(row).collect();
        let (one, other) = (sqlite.try_put(&rows).await.unwrap(), postgres.try_put(&rows).await.unwrap());
        *history += &format!("  put {rows:?}: {one:?}, {other:?}\n");
        // Of two faults in one row, either may be named.
        assert_eq!(one.map(|text| text[..1].to_owned()), other.map(|text| text[..1].to_owned()), "{history}");
    }
}

/// Returns whether the statement ran. If the planner or the rows refuse it, both engines stay as they were.
async fn change(random: &mut Rng, rigs: &mut [Rig; 2], sql: &str, history: &mut String) -> bool {
    let [Ok(first), Ok(second)] = rigs.each_mut().map(|rig| rig.try_plan(sql)) else { return false };
    let (one, other) = (rigs[0].prepare(&first).await, rigs[1].prepare(&second).await);
    *history += &format!("{sql}: {one:?}, {other:?}\n");
    let [one, other] = [one, other].map(|result| result.err().map(|error| error.kind));
    assert!(one == other && one.is_none_or(|kind| kind == RegionErrorKind::BadData), "{history}");
    write(random, rigs, history).await;
    for (rig, planned) in rigs.iter_mut().zip([first, second]).filter(|_| one.is_none()) {
        rig.apply(&planned).await.unwrap_or_else(|error| panic!("{history}{error}"));
        rig.verify(history).await;
    }
    assert_eq!(rigs[0].rows().await, rigs[1].rows().await, "{history}");
    one.is_none()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_engines_agree_and_no_apply_fails() {
    let mut rigs = [Rig::sqlite().await, Rig::postgres().await];
    let mut applied = 0;
    for seed in 0..if metasrv_testing::long() { 60 } else { 6 } {
        let (mut random, mut history) = (Rng::with_seed(seed), format!("seed {seed}\n"));
        for rig in &mut rigs {
            rig.sql("DROP TABLE IF EXISTS t; DROP TYPE IF EXISTS e; CREATE TYPE e AS ENUM ('0', '1', '2', '3')").await;
            rig.sql(&format!("CREATE TABLE t (a numeric {}, b text)", ["", "PRIMARY KEY"][seed as usize % 2])).await;
        }
        write(&mut random, &rigs, &mut history).await;
        for step in 0..20 {
            let sql = statement(&mut random, &rigs[0], step);
            applied += usize::from(change(&mut random, &mut rigs, &sql, &mut history).await);
        }
    }
    assert!(applied > 30, "only {applied} statements ran");
}
