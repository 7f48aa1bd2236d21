//! What pg_dump 16 to 18 writes, and version 15 lacks.

use metasrv_sql::{ProblemKind, parse};

use crate::tasks;

#[test]
fn not_null_may_be_a_named_constraint() {
    for (written, plain) in [
        (
            "CREATE TABLE t (a int DEFAULT 1 CONSTRAINT n NOT NULL NO INHERIT)",
            "CREATE TABLE t (a int CONSTRAINT d DEFAULT 1, CONSTRAINT n NOT NULL a)",
        ),
        ("CREATE TABLE t (CONSTRAINT n NOT NULL a NOT VALID, a int)", "CREATE TABLE t (a int CONSTRAINT n NOT NULL)"),
        ("ALTER TABLE t ADD CONSTRAINT n NOT NULL a NO INHERIT", "ALTER TABLE t ADD CONSTRAINT n NOT NULL a"),
        ("ALTER TABLE t ADD NOT NULL a", "ALTER TABLE t ALTER a SET NOT NULL"),
    ] {
        assert_eq!(tasks(written), tasks(plain));
    }
}

#[test]
fn what_is_not_supported_is_named_and_can_be_skipped() {
    let default = |expr| format!("CREATE TABLE t (a text DEFAULT {expr})");
    let add = |constraint| format!("ALTER TABLE t ADD CONSTRAINT c {constraint}");
    for (statement, name) in [
        (default("JSON_OBJECT('a' : 1 RETURNING jsonb)"), "JSON_OBJECT"),
        (default("JSON_OBJECT('a' VALUE 1)"), "JSON_OBJECT"),
        (default("JSON_OBJECT( RETURNING json)"), "JSON_OBJECT"),
        (default("JSON_ARRAY(1, 2 RETURNING json)"), "JSON_ARRAY"),
        (default("JSON_SERIALIZE('1'::text RETURNING text)"), "JSON_SERIALIZE"),
        (default("SYSTEM_USER"), "SYSTEM_USER"),
        (default("(now() AT LOCAL)"), "AT LOCAL"),
        (default("XMLELEMENT(NAME a, 'b')"), "XMLELEMENT"),
        (default("NORMALIZE('a'::text, NFD)"), "NORMALIZE"),
        (default("COLLATION FOR ('a')"), "COLLATION FOR"),
        (add("CHECK ((a IS JSON))"), "IS JSON"),
        (add("CHECK ((NOT (a IS JSON OBJECT WITH UNIQUE KEYS)))"), "IS JSON"),
        (add("CHECK ((JSON_VALUE(a, '$.a' RETURNING integer) > 0))"), "JSON_VALUE"),
        (add("CHECK (a IS DOCUMENT)"), "IS DOCUMENT"),
        (add("CHECK (SUBSTRING(a SIMILAR 'a' ESCAPE '#') = 'a')"), "SIMILAR"),
        (add("NOT NULL a NOT VALID"), "NOT VALID"),
        (add("PRIMARY KEY (id, period WITHOUT OVERLAPS)"), "WITHOUT OVERLAPS"),
        (add("FOREIGN KEY (id, PERIOD v) REFERENCES u(id, PERIOD v)"), "PERIOD"),
    ] {
        let problems = parse(&statement, "default").problems;
        let is_named =
            matches!(&problems[..], [only] if only.kind == ProblemKind::Unsupported && only.message.contains(name));
        assert!(is_named, "{statement}: {problems:?}");
    }
    tasks("CREATE TABLE t (period int, json text DEFAULT json_object('{a,1}'), UNIQUE (period), CHECK (json <> ''))");
}
