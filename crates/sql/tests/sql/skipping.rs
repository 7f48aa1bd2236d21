//! What `--skip-unsupported` leaves out, and when it refuses to.

use metasrv_sql::{ProblemKind, parse};

/// The lines that are skipped, and the lines that refuse the script even so.
fn outcome(lines: &[&str]) -> (Vec<u32>, Vec<u32>) {
    let mut script = parse(&lines.join("\n"), "default");
    let skipped = script.skip_unsupported().iter().map(|skip| skip.line).collect();
    (skipped, script.problems.iter().map(|problem| problem.line).collect())
}

#[test]
fn only_unsupported_statements_are_skipped() {
    let mut script = parse("GRANT ALL ON t TO x; CRATE TABLE t (); ROLLBACK; CREATE TABEL t (); VACUUM", "default");
    let skipped: Vec<_> = script.skip_unsupported().into_iter().map(|problem| problem.text).collect();
    assert_eq!(skipped, ["GRANT ALL ON t TO x", "VACUUM"]);
    assert_eq!(script.problems.iter().map(|problem| problem.kind).collect::<Vec<_>>(), [ProblemKind::Syntax; 3]);
}

#[test]
fn destroying_data_after_a_skipped_copy_is_refused() {
    let copies = [
        "UPDATE t SET b = u.a FROM u;",
        "INSERT INTO u SELECT a FROM t;",
        "WITH moved AS (DELETE FROM t RETURNING a) INSERT INTO u TABLE moved;",
        "MERGE INTO u USING t ON true WHEN NOT MATCHED THEN INSERT VALUES (a);",
        "CREATE TABLE u AS SELECT a FROM t;",
        "CREATE GLOBAL TEMPORARY TABLE u AS TABLE t;",
        "CREATE MATERIALIZED VIEW u AS SELECT a FROM t;",
        "REFRESH MATERIALIZED VIEW u;",
        "SELECT a INTO u FROM t;",
        "ALTER TABLE t ADD b int GENERATED ALWAYS AS (a) STORED;",
        "COPY t TO '/backup/t';",
        "DO $$ BEGIN PERFORM save(); END $$;",
        "CALL save();",
        r"\copy t to saved.csv",
        r"\i save.sql",
        r"\! pg_dump -t t",
        r"\if :saved",
    ];
    let destroyers = [
        "ALTER TABLE t DROP a;",
        "ALTER TABLE t ALTER a TYPE int;",
        "UPDATE t SET a = NULL;",
        "TRUNCATE t;",
        "DROP TABLE t;",
        "DROP SEQUENCE s;",
        "DROP TYPE e CASCADE;",
        "DROP SCHEMA s CASCADE;",
        "DROP DATABASE d;",
    ];
    for copy in copies {
        for destroyer in destroyers {
            let lines = [destroyer, copy, "COMMIT; CREATE INDEX ON t (id);", destroyer];
            assert_eq!(outcome(&lines), (vec![2], vec![4]), "{lines:?}");
        }
    }
    let mut script = parse("CALL save();\nDROP TABLE t", "default");
    script.skip_unsupported();
    assert!(script.problems[0].message.contains("`CALL save()` on line 1"), "{}", script.problems[0]);
}

#[test]
fn a_skipped_trigger_counts_as_a_copy_once_rows_are_written() {
    let trigger = "CREATE TRIGGER fill BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION fill();";
    assert_eq!(outcome(&[trigger, "ALTER TABLE t DROP a;"]), (vec![1], vec![]));
    assert_eq!(outcome(&[trigger, "UPDATE t SET id2 = id2;", "ALTER TABLE t DROP a;"]), (vec![1], vec![2, 3]));
}

#[test]
fn a_skip_that_touches_no_rows_lets_a_drop_run() {
    let lines = [
        "GRANT SELECT, UPDATE ON TABLE t TO x;",
        "CREATE VIEW v AS SELECT a FROM t;",
        "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'DELETE FROM t';",
        "DROP MATERIALIZED VIEW m;",
        "LOCK TABLE t;",
        r"\echo dropping",
        "DROP TABLE t;",
    ];
    assert_eq!(outcome(&lines), ((1..=6).collect(), vec![]));
}

#[test]
fn what_needs_a_skipped_object_is_skipped_with_it() {
    let chains: &[&[&str]] = &[
        &[
            "CREATE MATERIALIZED VIEW IF NOT EXISTS s.m AS SELECT 1 AS a;",
            "CREATE UNIQUE INDEX i ON s.m (a);",
            "COMMENT ON INDEX s.i IS 'x';",
            "ALTER INDEX s.i RENAME TO j;",
            "DROP INDEX s.j;",
            "COMMENT ON COLUMN s.m.a IS 'x';",
        ],
        &["CREATE OR REPLACE VIEW v AS SELECT 1;", "ALTER VIEW v RENAME TO w;", "ALTER TABLE w ALTER a SET DEFAULT 1;"],
        &["CREATE TEMP TABLE t (a int);", "INSERT INTO t VALUES (1);", "TRUNCATE t;", "DROP TABLE t;"],
        &["SELECT 1 AS a INTO TEMP TABLE t;", "CREATE INDEX ON t (a);"],
        &[
            "CREATE TABLE p (id int) PARTITION BY RANGE (id);",
            "ALTER TABLE ONLY p ALTER id ADD GENERATED ALWAYS AS IDENTITY (SEQUENCE NAME public.ids);",
            "SELECT setval('ids', 7);",
            "CREATE TABLE child (id int REFERENCES p);",
            "CREATE TABLE copy (LIKE child);",
        ],
        &["CREATE DOMAIN email AS text;", "CREATE TABLE t (a email[]);", "ALTER TABLE u ADD a public.email;"],
        &["CREATE TYPE pair AS (a int, b int);", "COMMENT ON TYPE pair IS 'x';", "DROP TYPE pair;"],
        &[
            "ALTER TABLE t ADD g int GENERATED ALWAYS AS (a + 1) STORED, ADD COLUMN h int;",
            "CREATE INDEX ON t ((g + 1));",
            "ALTER TABLE t ADD CONSTRAINT c UNIQUE (h);",
            "COMMENT ON CONSTRAINT c ON t IS 'x';",
            "ALTER TABLE t RENAME g TO k;",
            "UPDATE t SET a = k;",
        ],
        &["ALTER TABLE t ADD CONSTRAINT x EXCLUDE (a WITH =);", "ALTER TABLE t DROP CONSTRAINT x;"],
        &[
            "CREATE FUNCTION f(int) RETURNS int RETURN 1;",
            "CREATE INDEX ON t (f(a));",
            "ALTER TABLE t ADD CHECK (f(a) > 0);",
        ],
    ];
    for lines in chains {
        assert_eq!(outcome(lines), ((1..=lines.len() as u32).collect(), vec![]), "{lines:?}");
    }
    let skipped = parse("CREATE MATERIALIZED VIEW m AS TABLE t;\nCREATE INDEX ON m (a)", "default").skip_unsupported();
    assert_eq!(skipped[1].message, "it needs default.public.m from line 1, which is not supported");
}

#[test]
fn a_namesake_of_a_skipped_object_still_runs() {
    let lines = [
        "CREATE VIEW v AS SELECT 1; CREATE DOMAIN email AS text; CREATE FUNCTION f() RETURNS int RETURN 1;",
        "ALTER TABLE t ADD text int GENERATED ALWAYS AS (1) STORED; DROP VIEW v;",
        "CREATE TABLE s.v (email text, f int DEFAULT f()); CREATE INDEX ON s.v (email, f);",
        "ALTER TABLE t ADD b text; CREATE INDEX ON u (text);",
        "CREATE TABLE v (a int); CREATE INDEX ON v (a);",
    ];
    assert_eq!(outcome(&lines), (vec![1, 1, 1, 2, 2], vec![]));
}

#[test]
fn a_body_without_an_end_is_never_skipped_with_the_rest_of_the_file() {
    for start in
        ["COPY t FROM stdin;", r"\copy t from stdin", "CREATE FUNCTION f() BEGIN ATOMIC SELECT 1;", "DO $$", "/*"]
    {
        let mut script = parse(&format!("{start}\nTRUNCATE t;"), "default");
        assert_eq!(script.skip_unsupported(), []);
        assert_eq!(script.problems.len(), 1, "after {start}");
    }
}

#[test]
fn a_skipped_object_is_missing_under_a_search_path_too() {
    let lines = ["SET search_path = a, b;", "CREATE MATERIALIZED VIEW b.v AS SELECT 1;", "CREATE INDEX ON v (x);"];
    assert_eq!(outcome(&lines), (vec![2, 3], vec![]));
}
