//! Changes carry the rows along, or are refused with nothing changed.

use crate::rig::{Rig, assert_has};

const DUPLICATE: &str = "duplicate key value violates unique constraint";

on_both_engines!(
    rows_survive_each_kind_of_change,
    a_volatile_default_differs_by_row,
    one_bad_row_refuses_a_change,
    an_empty_table_takes_what_rows_would_refuse,
    an_insert_refuses_or_skips_conflicts,
    rows_follow_their_enum,
    a_change_that_needs_no_rewrite_does_none,
);

async fn rows_survive_each_kind_of_change(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int, a text, b text NOT NULL)").await;
    rig.put(&["1|10|x", "2|~|y"]).await;
    for (sql, rows) in [
        ("ALTER TABLE t ADD PRIMARY KEY (id), ADD c real DEFAULT 0.1 NOT NULL", ["1|10|x|0.1", "2|~|y|0.1"]),
        ("ALTER TABLE t ALTER a TYPE int USING a::int + id, DROP c", ["1|11|x", "2|~|y"]),
        ("ALTER TABLE t ALTER id TYPE numeric, ALTER a TYPE numeric(4,1)", ["1|11.0|x", "2|~|y"]),
        ("ALTER TABLE t ALTER b DROP NOT NULL, ALTER b TYPE text USING a::text, DROP a", ["1|11.0", "2|~"]),
        ("ALTER TABLE t RENAME b TO a; ALTER TABLE t ADD b text DEFAULT 'it''s'", ["1|11.0|it's", "2|~|it's"]),
        ("ALTER TABLE t DROP b, ADD b bytea DEFAULT 'z', ALTER id TYPE bigint", ["1|11.0|\\x7a", "2|~|\\x7a"]),
        ("ALTER TABLE t DROP b, ADD n bigserial UNIQUE", ["1|11.0|1", "2|~|2"]),
        ("ALTER TABLE t RENAME CONSTRAINT t_pkey TO k; CREATE INDEX i ON t (a DESC, n)", ["1|11.0|1", "2|~|2"]),
        ("ALTER INDEX i RENAME TO j; ALTER TABLE t RENAME a TO b; DROP INDEX j", ["1|11.0|1", "2|~|2"]),
        ("ALTER TABLE t DROP CONSTRAINT k, DROP CONSTRAINT t_n_key, ADD PRIMARY KEY (n)", ["1|11.0|1", "2|~|2"]),
    ] {
        rig.sql(sql).await;
        assert_eq!(rig.rows().await, rows, "{sql}");
    }
    rig.put(&["9|z|2"]).await;
    assert_eq!(rig.rows().await, ["1|11.0|1", "9|z|2"]);
}

async fn a_volatile_default_differs_by_row(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1), (1)").await;
    rig.sql("ALTER TABLE t ADD u uuid PRIMARY KEY DEFAULT gen_random_uuid()").await;
    let rows = rig.rows().await;
    assert!(rows[0].len() == 38 && rows[0] != rows[1]);
}

async fn one_bad_row_refuses_a_change(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int, b text, c numeric)").await;
    rig.put(&["1|1|1.2", "~|long|1.4", "40000|1|2"]).await;
    for (sql, message) in [
        ("ALTER TABLE t ALTER a SET NOT NULL", "column \"a\": null value violates NOT NULL"),
        ("ALTER TABLE t ADD PRIMARY KEY (a)", "column \"a\": null value violates NOT NULL"),
        ("ALTER TABLE t ADD d int NOT NULL", "column \"d\": null value violates NOT NULL"),
        ("ALTER TABLE t ALTER a TYPE smallint", "column \"a\": smallint out of range"),
        ("ALTER TABLE t ALTER b TYPE varchar(3)", "column \"b\": value too long for type character varying(3)"),
        ("ALTER TABLE t ALTER b TYPE int USING b::int", "column \"b\": invalid input syntax for type integer"),
        ("ALTER TABLE t ADD UNIQUE (b)", &format!("column \"b\": {DUPLICATE} \"t_b_key\"")),
        ("CREATE UNIQUE INDEX i ON t (b)", &format!("column \"b\": {DUPLICATE} \"i\"")),
        ("ALTER TABLE t ADD d int DEFAULT 1 UNIQUE", &format!("column \"d\": {DUPLICATE} \"t_d_key\"")),
    ] {
        assert_eq!(rig.refusal(sql).await, message);
    }
    rig.sql("ALTER TABLE t ADD UNIQUE (c)").await;
    assert_eq!(rig.refusal("ALTER TABLE t ALTER c TYPE int").await, format!("column \"c\": {DUPLICATE} \"t_c_key\""));
}

async fn an_empty_table_takes_what_rows_would_refuse(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int); ALTER TABLE t ADD b int NOT NULL; INSERT INTO t VALUES (1, 1); TRUNCATE t").await;
    rig.sql("ALTER TABLE t ADD c int NOT NULL").await;
    assert_has(rig.refused(&["1|1|~"]).await, "0 c: null value");
}

async fn an_insert_refuses_or_skips_conflicts(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int PRIMARY KEY, b int UNIQUE); INSERT INTO t VALUES (1, 1)").await;
    assert_has(rig.refusal("INSERT INTO t VALUES (2, 2), (1, 3)").await, "t_pkey");
    assert_has(rig.refusal("INSERT INTO t VALUES (2, 1) ON CONFLICT (a) DO NOTHING").await, "t_b_key");
    rig.sql("INSERT INTO t VALUES (1, 1), (2, 2) ON CONFLICT (a) DO NOTHING").await;
    rig.sql("INSERT INTO t VALUES (3, 2), (4, 4), (4, 5) ON CONFLICT DO NOTHING").await;
    assert_eq!(rig.rows().await, ["1|1", "2|2", "4|4"]);
}

async fn rows_follow_their_enum(mut rig: Rig) {
    rig.sql(
        r#"CREATE TYPE e AS ENUM ('a', 'b,"}'); CREATE TABLE t (x e UNIQUE CHECK (x <> 'a' OR y IS NOT NULL), y e[])"#,
    )
    .await;
    rig.put(&[r#"a|[0:1][1:2]={{a,NULL},{"b,\"}",a}}"#]).await;
    rig.sql("ALTER TYPE e ADD VALUE 'first' BEFORE 'a'; ALTER TYPE e ADD VALUE 'last'").await;
    rig.put(&["first|{}"]).await;
    rig.sql("ALTER TYPE e RENAME VALUE 'a' TO 'c d'; ALTER TYPE e RENAME TO f").await;
    assert_eq!(rig.rows().await, [r#"c d|[0:1][1:2]={{"c d",NULL},{"b,\"}","c d"}}"#, "first|{}"]);
    assert_has(rig.refused(&["a|{}"]).await, "0 x: invalid input value for enum");
    rig.sql("ALTER TABLE t DROP y; ALTER TABLE t ALTER x TYPE text; CREATE TYPE g AS ENUM ('first', 'c d')").await;
    rig.sql("ALTER TABLE t ALTER x TYPE g USING x::g, ADD z f DEFAULT 'last'").await;
    assert_eq!(rig.rows().await, ["c d|last", "first|last"]);
}

async fn a_change_that_needs_no_rewrite_does_none(mut rig: Rig) {
    rig.sql("CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (id int, a varchar(5), b e)").await;
    rig.put(&["1|x|a"]).await;
    let storage = match rig.is_sqlite() {
        true => "SELECT rootpage FROM sqlite_schema WHERE name = 'data'",
        false => "SELECT pg_relation_filenode('{t}')",
    };
    let before = rig.behind_its_back(storage);
    for sql in [
        "ALTER TABLE t ADD PRIMARY KEY (id)",
        "ALTER TABLE t ADD c int, ADD d timestamptz NOT NULL DEFAULT now()",
        "ALTER TABLE t ALTER a TYPE varchar(9), ALTER a SET NOT NULL",
        "ALTER TABLE t ALTER a TYPE text, ALTER a DROP NOT NULL",
        "ALTER TABLE t RENAME id TO key",
        "ALTER TYPE e ADD VALUE 'b'",
        "ALTER TABLE t DROP CONSTRAINT t_pkey",
    ] {
        rig.sql(sql).await;
        assert_eq!(rig.behind_its_back(storage), before, "{sql}");
    }
}
