//! Where COMMIT divides a file, and the text that history keeps of it.

use metasrv_sql::parse;

#[test]
fn commit_divides_a_file_only_where_statements_follow() {
    let parts = [
        "COMMIT; BEGIN;\nDROP TABLE a;\nDROP TABLE b;\nCOMMIT /* here */;\n\n",
        "-- second\nEND; START TRANSACTION; DROP TABLE c; END WORK; ",
        "DROP TABLE d; COMMIT; RESET ALL; COMMIT;\n-- the end",
    ];
    let script = parse(&parts.concat(), "default");
    assert_eq!((script.problems, script.warnings, script.sql), (vec![], vec![], parts.concat()));
    let found: Vec<_> = script.transactions.iter().map(|it| (it.statements.clone(), it.sql.as_str())).collect();
    assert_eq!(found, [(0..2, parts[0]), (2..3, parts[1]), (3..4, parts[2])]);
    assert_eq!(parse("BEGIN; COMMIT", "default").transactions, []);
}

#[test]
fn history_keeps_no_inserted_value_and_no_password() {
    for (sent, kept) in [
        ("insert into t (a, b) values (1, 'x)'),\n (f(2), DEFAULT);", "insert into t (a, b) values ...;"),
        ("INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING", "INSERT INTO t VALUES ... ON CONFLICT DO NOTHING"),
        (
            "INSERT INTO t VALUES (1) ON CONFLICT (a) DO UPDATE SET b = 'x'",
            "INSERT INTO t VALUES ... ON CONFLICT (a) DO UPDATE SET b = ...",
        ),
        ("WITH q AS (INSERT INTO t SELECT 'x', 7) TABLE q", "WITH q AS (INSERT INTO t SELECT ..., ...) TABLE q"),
        ("DO $$ BEGIN INSERT INTO t VALUES ('x'); END $$", "DO $$ BEGIN INSERT INTO t VALUES ...; END $$"),
        ("INSERT INTO t VALUES ('never closed", "INSERT INTO t VALUES ..."),
        ("COPY t FROM stdin;\n1\tx\n\\.\nDROP TABLE u", "COPY t FROM stdin;\n...\n\\.\nDROP TABLE u"),
        ("\\copy t from stdin\n1\tx\n\\.\n", "\\copy t from stdin\n...\n\\.\n"),
        ("-- postgres://u:pw@h\n\\c postgres://u:pw@h/d", "-- postgres://u:***@h\n\\c postgres://u:***@h/d"),
        ("CREATE SERVER s OPTIONS (url E'pg:\\x2f/u:pw@h')", "CREATE SERVER s OPTIONS (url 'pg://u:***@h')"),
        ("CREATE SUBSCRIPTION s CONNECTION 'password=pw a=b'", "CREATE SUBSCRIPTION s CONNECTION 'password=*** a=b'"),
        ("CREATE ROLE r PASSWORD 'pw'", "CREATE ROLE r PASSWORD '***'"),
        (r#"ALTER SERVER s OPTIONS ("password" 'pw', a 'b')"#, r#"ALTER SERVER s OPTIONS ("password" '***', a 'b')"#),
        (
            "UPDATE u SET db_password = crypt('pw', salt('bf')), a = 'x' WHERE b = 'y'",
            "UPDATE u SET db_password = crypt('***', salt('***')), a = 'x' WHERE b = 'y'",
        ),
        ("EXECUTE add_user('x', 7)", "EXECUTE add_user(..., ...)"),
        ("DO $$ BEGIN EXECUTE 'INSERT INTO t VALUES (1)'; END $$", "DO $$ BEGIN EXECUTE ...; END $$"),
        ("\\set secret 'a b'\nDROP TABLE t", "\\set secret ...\nDROP TABLE t"),
    ] {
        assert_eq!(parse(sent, "default").sql, kept);
    }
    let skipped = parse("INSERT INTO t VALUES ('x') RETURNING a", "default").skip_unsupported();
    assert_eq!(skipped[0].text, "INSERT INTO t VALUES ... RETURNING a");
    let skipped = parse("INSERT INTO t VALUES ('secret' IS NFC NORMALIZED)", "default").skip_unsupported();
    assert_eq!(skipped[0].message, "this kind of expression is not supported");
}

#[test]
fn history_keeps_all_other_text_as_it_was_sent() {
    let sent = "CREATE TABLE t (password text DEFAULT 'http://h:80/', b text DEFAULT 'a@b'); -- insert\r\n\
                INSERT INTO t DEFAULT VALUES; GRANT INSERT ON t TO r;;\nUPDATE t SET b = E'\\n' /* é */ WHERE b > '1'";
    assert_eq!(parse(sent, "default").sql, sent);
}
