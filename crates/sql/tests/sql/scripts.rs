//! How a file is cut into statements, and what is reported about it.

use metasrv_catalog::{CommentTarget, Task};
use metasrv_sql::parse;

use crate::tasks;

fn comment_text(literal: &str) -> String {
    match tasks(&format!("COMMENT ON TABLE t IS {literal}")).pop() {
        Some(Task::Comment(comment)) => comment.text.unwrap(),
        other => panic!("{other:?}"),
    }
}

fn table_name(script: &str) -> String {
    match tasks(script).pop() {
        Some(Task::CreateTable(table)) => table.name.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "CREATE TABLE t (a INT PRIMARY KEY);\nCOMMENT ON TABLE t IS 'two\nlines';\n";
    let saved = "\u{feff}create Table T (A int primary KEY);;\r\n\r\n-- note\r\ncomment on table t is 'two\nlines'";
    assert_eq!(tasks(saved), tasks(clean));
    let positions: Vec<_> = parse(saved, "default").statements.iter().map(|it| (it.line, it.column)).collect();
    assert_eq!(positions, [(1, 1), (4, 1)]);
}

#[test]
fn strings_are_read_as_postgresql_reads_them() {
    for (literal, text) in [
        (r"'it''s; \n'", r"it's; \n"),
        (r"E'\t\'\\\x41\101\xc3\xa9\u00e9\ud83d\ude00\q\é'", "\t'\\AAéé😀qé"),
        (r"U&'\0441\+01F600\\'", "с😀\\"),
        ("$x$ $$ ';' $x$", " $$ ';' "),
        ("'one' -- and\n  'two'", "onetwo"),
        ("/* a /* nested; */ comment */ N'x'", "x"),
        ("'kept,\r\nas by psql'\r\n", "kept,\r\nas by psql"),
    ] {
        assert_eq!(comment_text(literal), text);
    }
    let old = tasks(r"SET standard_conforming_strings = off; COMMENT ON TABLE t IS 'it\'s'");
    assert_eq!(old, tasks("COMMENT ON TABLE t IS 'it''s'"));
}

#[test]
fn names_fold_and_are_cut_at_a_character() {
    assert_eq!(table_name("CREATE TABLE Shop.ÉTÉ ()"), r#"default.shop."ÉtÉ""#);
    assert_eq!(table_name(r#"CREATE TABLE default."a.b"."C""/" ()"#), r#"default."a.b"."C""/""#);
    let long = format!("CREATE TABLE {} ()", "é".repeat(40));
    assert_eq!(table_name(&long), format!("default.public.\"{}\"", "é".repeat(31)));
    assert!(parse(&long, "default").warnings[0].message.contains("cut to 63 bytes"));
}

#[test]
fn the_search_path_decides_the_schema() {
    for (setting, name) in [
        ("SET search_path = App, pg_catalog", "default.app.t"),
        (r#"SET SESSION search_path TO "$user", 'App'"#, r#"default."App".t"#),
        ("SELECT pg_catalog.set_config('search_path', '\"A,b\", pg_catalog', false)", r#"default."A,b".t"#),
        ("SET SCHEMA 'app'; RESET search_path", "default.public.t"),
        ("SET search_path = a; BEGIN; SET LOCAL search_path = b; COMMIT", "default.a.t"),
    ] {
        assert_eq!(table_name(&format!("{setting}; CREATE TABLE t ()")), name, "after {setting}");
    }
    let [Task::Comment(comment)] = &tasks("SET search_path = s; COMMENT ON COLUMN t.c IS NULL")[..] else { panic!() };
    assert_eq!(comment.target, CommentTarget::Column { table: "s.t".parse().unwrap(), column: "c".into() });
}
