//! Checks, unique indexes with an expression or a predicate, and expressions that metasrv cannot evaluate.

use crate::rig::{Rig, assert_has};

on_both_engines!(
    every_write_is_held_to_a_check,
    a_check_is_validated_on_the_rows_and_on_writes_meanwhile,
    a_not_valid_check_spares_only_untouched_rows,
    a_check_that_reads_the_clock_is_enforced,
    every_write_is_held_to_a_computed_key,
    a_computed_key_is_built_from_the_rows_and_from_writes_meanwhile,
    an_expression_that_cannot_be_evaluated_is_refused_only_if_a_row_needs_it,
    rows_are_converted_by_the_common_functions,
);

const POSITIVE: &str = "column \"a\": a row violates check constraint \"positive\"";
const DUPLICATE: &str = "column \"s\": duplicate key value violates unique constraint \"named\"";

async fn every_write_is_held_to_a_check(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int CONSTRAINT positive CHECK (a > 0), CHECK (a < id * 10))").await;
    rig.put(&["1|1", "2|~"]).await;
    assert_eq!(rig.refused(&["3|3", "1|0"]).await, "1 a: a row violates check constraint \"positive\"");
    assert_eq!(rig.refused(&["3|30"]).await, "0 : a row violates check constraint \"t_check\"");
    for sql in [
        "INSERT INTO t VALUES (3, 0)",
        "INSERT INTO t VALUES (1, 0) ON CONFLICT DO NOTHING",
        "UPDATE t SET a = 0",
        "UPDATE t SET a = a - 1 WHERE id = 1",
        "ALTER TABLE t ALTER a TYPE bigint USING a - 1",
    ] {
        assert_eq!(rig.refusal(sql).await, POSITIVE, "{sql}");
    }
    assert_has(rig.refusal("ALTER TABLE t ADD b int DEFAULT 0 CHECK (b > 0)").await, "\"t_b_check\"");
    rig.sql("ALTER TABLE t RENAME a TO b").await;
    assert_has(rig.refused(&["3|0"]).await, "0 b: a row violates");
    rig.sql("ALTER TABLE t DROP CONSTRAINT positive; UPDATE t SET b = 0").await;
}

async fn a_check_is_validated_on_the_rows_and_on_writes_meanwhile(mut rig: Rig) {
    let add = "ALTER TABLE t ADD CONSTRAINT positive CHECK (a > 0)";
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int); INSERT INTO t VALUES (1, 0)").await;
    assert_eq!(rig.refusal(add).await, POSITIVE);
    rig.put(&["1|1"]).await;
    let planned = rig.plan(add);
    rig.prepare(&planned).await.unwrap();
    assert_has(rig.refused(&["2|0"]).await, "\"positive\", under a change");
    rig.undo(&planned).await;
    rig.put(&["2|0"]).await;
}

async fn a_not_valid_check_spares_only_untouched_rows(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 0, 0), (2, 2, 0)").await;
    rig.sql("ALTER TABLE t ADD CONSTRAINT positive CHECK (a > 0) NOT VALID; ALTER TABLE t ALTER a TYPE numeric").await;
    rig.sql("UPDATE t SET b = 1 WHERE id = 2").await;
    assert_has(rig.refused(&["3|0|0"]).await, "\"positive\"");
    assert_eq!(rig.refusal("UPDATE t SET b = 1").await, POSITIVE);
    assert_eq!(rig.refusal("ALTER TABLE t VALIDATE CONSTRAINT positive").await, POSITIVE);
    rig.sql("UPDATE t SET a = 1 WHERE a = 0; ALTER TABLE t VALIDATE CONSTRAINT positive").await;
}

async fn a_check_that_reads_the_clock_is_enforced(mut rig: Rig) {
    rig.sql("CREATE TABLE t (born date CHECK (born <= current_date)); INSERT INTO t VALUES ('2000-01-01')").await;
    assert_has(rig.refused(&["9000-01-01"]).await, "t_born_check");
    assert_has(rig.refusal("INSERT INTO t VALUES ('9000-01-01')").await, "t_born_check");
}

async fn every_write_is_held_to_a_computed_key(mut rig: Rig) {
    rig.sql(
        "CREATE TABLE t (id int PRIMARY KEY, s text, live bool); CREATE UNIQUE INDEX named ON t (lower(s)) WHERE live",
    )
    .await;
    rig.put(&["1|É|t", "2|é|f", "3|~|t", "4|~|t", "1|é|t", "5|x|t"]).await;
    assert_eq!(rig.refused(&["6|y|t", "2|É|t"]).await, "1 s: duplicate key value violates unique constraint \"named\"");
    for sql in [
        "INSERT INTO t VALUES (6, 'X', true)",
        "INSERT INTO t VALUES (6, 'y', true), (7, 'Y', true)",
        "INSERT INTO t VALUES (6, 'X', true) ON CONFLICT (id) DO NOTHING",
        "UPDATE t SET live = true",
        "ALTER TABLE t ALTER s TYPE text USING 'same'",
    ] {
        assert_eq!(rig.refusal(sql).await, DUPLICATE, "{sql}");
    }
    rig.sql("INSERT INTO t VALUES (6, 'X', true), (7, 'X', false) ON CONFLICT DO NOTHING").await;
    assert_eq!(rig.rows().await, ["1|é|t", "2|é|f", "3|~|t", "4|~|t", "5|x|t", "7|X|f"]);
    rig.sql("ALTER TABLE t RENAME s TO name; ALTER INDEX named RENAME TO other; ALTER TABLE t ALTER id TYPE numeric")
        .await;
    assert_has(rig.refused(&["8|X|t"]).await, "0 name: duplicate key value violates unique constraint \"other\"");
    rig.sql("ALTER TABLE t ALTER name TYPE text COLLATE \"C\"").await;
    rig.put(&["8|É|t", "5|z|t", "9|X|t"]).await;
    rig.sql("DROP INDEX other").await;
    rig.put(&["10|X|t"]).await;
}

async fn a_computed_key_is_built_from_the_rows_and_from_writes_meanwhile(mut rig: Rig) {
    let create = "CREATE UNIQUE INDEX named ON t (btrim(s)) NULLS NOT DISTINCT";
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, s text); INSERT INTO t VALUES (1, 'a'), (2, ' a'), (3, NULL)").await;
    assert_eq!(rig.refusal(create).await, DUPLICATE);
    rig.put(&["2|b"]).await;
    let planned = rig.plan(create);
    rig.prepare(&planned).await.unwrap();
    assert_has(rig.refused(&["4|b "]).await, "\"named\", under a change");
    rig.put(&["2|c", "4|b"]).await;
    rig.apply(&planned).await.unwrap();
    rig.verify(create).await;
    for row in ["5|c ", "5| b", "5|~"] {
        assert_has(rig.refused(&[row]).await, "\"named\"");
    }
    assert_has(rig.refusal("CREATE UNIQUE INDEX ON t ((s::int))").await, "invalid input syntax for type integer");
}

async fn an_expression_that_cannot_be_evaluated_is_refused_only_if_a_row_needs_it(mut rig: Rig) {
    let statements = [
        "ALTER TABLE t ALTER s TYPE text USING initcap(s)",
        "ALTER TABLE t ALTER s TYPE text USING current_user",
        "UPDATE t SET s = to_char(now(), 'YYYY')",
        "UPDATE t SET s = 'x' WHERE s SIMILAR TO 'a'",
    ];
    rig.sql("CREATE TABLE t (s text)").await;
    rig.sql(&statements.join(";")).await;
    rig.sql("INSERT INTO t VALUES ('a'); UPDATE t SET s = initcap(s) WHERE s = 'b'").await;
    for sql in statements {
        let refusal = rig.refusal(sql).await;
        assert!(refusal.contains("metasrv cannot evaluate") && refusal.contains("rows need"), "{refusal}");
    }
    rig.sql("TRUNCATE t").await;
    let planned = rig.plan(statements[0]);
    rig.prepare(&planned).await.unwrap();
    assert_has(rig.refused(&["a"]).await, "cannot evaluate the function initcap()");
    rig.apply(&planned).await.unwrap();
}

async fn rows_are_converted_by_the_common_functions(mut rig: Rig) {
    rig.sql(r#"CREATE TABLE t (s text, n bigint, j jsonb); INSERT INTO t VALUES (' Ab ', 86400, '{"k": "v"}')"#).await;
    rig.sql(
        "ALTER TABLE t ALTER s TYPE text USING lower(trim(s)), ALTER n TYPE timestamptz USING to_timestamp(n),
             ALTER j TYPE text USING j ->> 'k', ADD u uuid DEFAULT uuidv7()",
    )
    .await;
    let row = rig.rows().await.remove(0);
    let uuid: uuid::Uuid = row.strip_prefix("ab|1970-01-02 00:00:00+00|v|").expect(&row).parse().unwrap();
    let seconds = |uuid: uuid::Uuid| uuid.get_timestamp().unwrap().to_unix().0;
    assert!(uuid.get_version_num() == 7 && seconds(uuid).abs_diff(seconds(uuid::Uuid::now_v7())) < 600, "{uuid}");
}

#[tokio::test]
async fn sqlite_orders_no_rows_by_a_collation_that_it_lacks() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (s text COLLATE \"en-x-icu\"); INSERT INTO t VALUES ('Zinc')").await;
    for sql in ["ALTER TABLE t ALTER s TYPE text USING least(s, 'm')", "UPDATE t SET s = 'x' WHERE s < 'm'"] {
        assert_has(rig.refusal(sql).await, "under collation \"en-x-icu\"");
    }
    for sql in ["ALTER TABLE t ADD CHECK (s < 'm')", "CREATE UNIQUE INDEX ON t (s) WHERE s BETWEEN 'a' AND 'm'"] {
        assert_has(rig.try_plan(sql).err().unwrap(), "under collation \"en-x-icu\"");
    }
}

/// Format 1 had no column for a computed key, and let any row in.
#[tokio::test]
async fn rows_from_before_enforcement_stay_and_bind_new_ones() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (oid int PRIMARY KEY, s text, a int CONSTRAINT positive CHECK (a > 0))").await;
    rig.sql("CREATE UNIQUE INDEX named ON t (lower(s)); INSERT INTO t VALUES (1, 'a', 1)").await;
    let index = rig.behind_its_back("SELECT name FROM sqlite_schema WHERE name GLOB 'computed_*'");
    rig.behind_its_back(&format!(
        "DROP INDEX {index}; ALTER TABLE data DROP COLUMN _metasrv_{index};
         INSERT INTO data VALUES (2, 'A', 0), (3, 'b', 1), (4, 'B', 1)"
    ));
    rig.verify("the upgrade").await;
    assert_has(rig.refused(&["5|A|1"]).await, "\"named\"");
    assert_has(rig.refused(&["5|c|0"]).await, "\"positive\"");
    rig.put(&["1|c|1"]).await;
    assert_has(rig.refused(&["5|a|1"]).await, "\"named\"");

    rig.sql("ALTER TABLE t ALTER oid TYPE numeric; ALTER TABLE t RENAME CONSTRAINT positive TO p").await;
    rig.sql("UPDATE t SET s = 'd' WHERE oid = 1").await;
    assert_eq!(rig.refusal("UPDATE t SET s = 'b' WHERE oid = 1").await, DUPLICATE);
    assert_has(rig.refusal("CREATE UNIQUE INDEX again ON t (lower(s))").await, "duplicate key");
    assert_has(rig.refusal("ALTER TABLE t ADD CHECK (a > 0)").await, "violates check");
    rig.mend().await.unwrap();
    assert_eq!(rig.rows().await, ["1|d|1", "2|A|0", "3|b|1", "4|B|1"]);
    assert_eq!(rig.behind_its_back("SELECT * FROM pragma_integrity_check"), "ok");
}
