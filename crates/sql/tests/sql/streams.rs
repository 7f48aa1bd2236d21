//! Sources, sinks and streamed tables: their spellings and their refusals.

use metasrv_sql::parse;

use crate::tasks;

#[test]
fn letter_case_and_a_byte_order_mark_make_no_difference() {
    let clean = "CREATE SOURCE s WITH (connector = 'postgres', url = 'postgres://app@db/shop');
        CREATE TABLE t (*) FROM s TABLE 'public.t' WITH (relation = true);
        CREATE SINK k FROM t WITH (connector = 'jsonl', path = 'a', auto_refresh_schema = true);
        CREATE SINK q INTO u AS SELECT * FROM t;
        ALTER TABLE t DROP CONNECTOR";
    let saved = "\u{feff}create source S with (URL = 'postgres://app@db/shop', Connector = 'Postgres');\r
        create table T ( * ) with (Relation = ON) from S table 'T';\r\n\r
        create sink K from T with (CONNECTOR = JSONL, PATH = 'a', AUTO_REFRESH_SCHEMA);\r
        create sink Q into U from T;\r
        alter table T drop connector;\r\n";
    assert_eq!(tasks(saved), tasks(clean));
}

#[test]
fn a_faulty_statement_is_refused_by_name() {
    for (sql, expected) in [
        ("CREATE SOURCE s WITH (connector = 'postgres', host = 'db')", "unknown option host"),
        ("CREATE SOURCE s WITH (connector = 'kafka')", "connector must be 'postgres'"),
        ("CREATE SOURCE s WITH (connector = 'postgres')", "option url is missing"),
        ("ALTER SOURCE s SET (url = 'postgres://a', url = 'postgres://b')", "option url is given twice"),
        ("ALTER SOURCE s SET (password_secret = '../shop')", "password_secret must name a file"),
        ("CREATE SINK k FROM t WITH (connector = 'jsonl', table = 't')", "unknown option table"),
        ("CREATE SINK k FROM t WITH (connector = 'jsonl', path = 'a', auto_refresh_schema = 2)", "true or false"),
        ("CREATE SINK k INTO u AS SELECT a FROM t GROUP BY a", "CREATE SINK ... GROUP BY is not supported"),
        ("CREATE TABLE t (*)", "need a source"),
        ("CREATE TABLE t (a int) WITH (relation = true)", "need a source"),
        ("CREATE TABLE t (*) FROM s TABLE 'a.b.c'", "'schema.table'"),
    ] {
        let problems = parse(sql, "default").problems;
        assert!(matches!(&problems[..], [problem] if problem.message.contains(expected)), "{sql}: {problems:?}");
    }
}

#[test]
fn a_password_is_refused_and_never_repeated() {
    for sql in [
        "CREATE SOURCE s WITH (url = 'postgres://a:hunter2@db', connector = 'postgres')",
        "CREATE SINK k FROM t WITH (url='postgres://a:hunter2@db', connector = 'postgres', table = 't')",
        "ALTER SOURCE s SET (url = 'postgres://a:hunter2/?#@db/shop')",
        "ALTER SOURCE s SET (url = 'postgres://db?password=hunter2')",
        "ALTER SOURCE s SET (url = 'postgres://db?%70assword=hunter2')",
        "ALTER SOURCE s SET (url = 'host=db password=hunter2')",
        "ALTER SOURCE s SET (PASSWORD = 'hunter2')",
        "CREATE ROLE r PASSWORD E'hunter2'",
        "CREATE ROLE r PASSWORD $$hunter2$$",
        "ALTER SOURCE s SET (password 'hunter2')",
        "ALTER SOURCE s SET (password_secret = 'hunter2!')",
        "ALTER SOURCE s SET 'postgres://a:hunter2@db'",
        "ALTER SORCE s SET (url = 'postgres://a:hunter2@db')",
        "ALTER SOURCE s SET (url = 'postgres://a:hunter2@db)",
    ] {
        let script = parse(sql, "default");
        assert_eq!((script.statements.len(), script.problems.len()), (0, 1), "{sql}");
        assert!(!format!("{script:?}").contains("hunter2"), "{script:?}");
    }
}
