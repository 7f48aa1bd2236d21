//! Which tasks wait for each other. That locks cover every edit is checked wherever a session runs a task.

use metasrv_plan::Lock;

use crate::session::{Session, task};

const SHOP: &str = "
    CREATE TYPE mood AS ENUM ('sad');
    CREATE SEQUENCE numbers;
    CREATE TABLE users (id serial PRIMARY KEY, mood mood);
    CREATE TABLE orders (id int DEFAULT nextval('numbers'), user_id int REFERENCES users, CONSTRAINT sane CHECK (id > 0));
    CREATE INDEX by_user ON orders (user_id);
    CREATE TABLE notes (body text);
    CREATE SCHEMA other;
    CREATE TABLE other.lonely (id int)";

fn keys(session: &Session, sql: &str) -> Vec<String> {
    let show = |lock: Lock| format!("{} {}", if lock.exclusive { "write" } else { "read" }, lock.resource);
    session.locks(&task(sql)).into_iter().map(show).collect()
}

fn conflict(session: &Session, left: &str, right: &str) -> bool {
    let (left, right) = (session.locks(&task(left)), session.locks(&task(right)));
    left.iter().any(|a| right.iter().any(|b| a.resource == b.resource && (a.exclusive || b.exclusive)))
}

#[test]
fn a_create_locks_its_own_names_and_shares_what_it_refers_to() {
    assert_eq!(
        keys(&Session::after(SHOP), "CREATE TABLE t (id serial PRIMARY KEY, m mood, u int REFERENCES users)"),
        [
            "read database/default",
            "read schema/default.public",
            "read table/default.public.mood",
            "write table/default.public.t",
            "write table/default.public.t_id_seq",
            "write table/default.public.t_pkey",
            "read table/default.public.users",
        ]
    );
}

#[test]
fn a_task_that_does_not_plan_yet_waits_for_what_it_lacks() {
    let session = Session::after("");
    for (first, second) in [
        ("CREATE TABLE t (a int)", "ALTER TABLE t ADD b int"),
        ("CREATE TABLE t (a int)", "INSERT INTO t VALUES (1)"),
        ("CREATE TABLE t (a int)", "DROP TABLE missing, t"),
        ("CREATE TABLE t (a int PRIMARY KEY)", "CREATE TABLE u (a int REFERENCES t)"),
        ("CREATE TABLE t (a serial)", "ALTER SEQUENCE t_a_seq RESTART"),
        ("CREATE INDEX i ON t (a)", "DROP INDEX i"),
        ("CREATE TYPE e AS ENUM ()", "CREATE TABLE t (a e)"),
        ("CREATE SCHEMA s", "CREATE TABLE s.t (a int)"),
        ("CREATE DATABASE d", "CREATE TABLE d.public.t (a int)"),
    ] {
        assert!(conflict(&session, first, second), "{first}; {second}");
    }
}

#[test]
fn tasks_that_could_break_each_other_conflict() {
    let session = Session::after(SHOP);
    for (first, second) in [
        ("DROP TABLE users CASCADE", "ALTER TABLE orders ADD note text"),
        ("DROP TABLE orders", "DROP TABLE users"),
        ("DROP TABLE orders", "CREATE INDEX by_user ON notes (body)"),
        ("ALTER TABLE users RENAME TO people", "CREATE TABLE people ()"),
        ("ALTER TABLE users DROP CONSTRAINT users_pkey CASCADE", "ALTER TABLE notes ADD u int REFERENCES users"),
        ("ALTER TYPE mood ADD VALUE 'glad'", "ALTER TABLE notes ADD mood mood"),
        ("DROP SEQUENCE numbers CASCADE", "ALTER TABLE notes ADD n int DEFAULT nextval('numbers')"),
        ("ALTER SEQUENCE numbers RESTART", "INSERT INTO orders DEFAULT VALUES"),
        ("ALTER SEQUENCE numbers OWNED BY notes.body", "DROP TABLE notes"),
        ("DROP INDEX by_user", "TRUNCATE orders"),
        ("ALTER TABLE notes SET SCHEMA other", "DROP SCHEMA other CASCADE"),
    ] {
        assert!(conflict(&session, first, second), "{first}; {second}");
    }
}

#[test]
fn tasks_on_unrelated_tables_never_conflict() {
    let session = Session::after(SHOP);
    let independent = [
        "CREATE TABLE a (id serial PRIMARY KEY, m mood, u int REFERENCES users, CONSTRAINT sane CHECK (id > 0))",
        "CREATE TABLE b (id serial PRIMARY KEY, m mood, u int REFERENCES users, CONSTRAINT sane CHECK (id > 0))",
        "ALTER TABLE notes ADD n int DEFAULT nextval('numbers') UNIQUE",
        "CREATE INDEX ON orders (id)",
        "DROP SCHEMA other CASCADE",
        "CREATE DATABASE d",
    ];
    for (position, left) in independent.iter().enumerate() {
        for right in &independent[..position] {
            assert!(!conflict(&session, left, right), "{left}; {right}");
        }
    }
}

#[test]
fn names_with_dots_and_slashes_have_keys_of_their_own() {
    let session = Session::after(r#"CREATE SCHEMA "a.b"; CREATE SCHEMA a"#);
    assert!(!conflict(&session, r#"CREATE TABLE "a.b"."c/d" ()"#, r#"CREATE TABLE a."b.c/d" ()"#));
}

#[test]
fn logical_tables_wait_for_their_physical_table_and_not_for_each_other() {
    let on = "WITH (on_physical_table = 'm')";
    let tables = ["a", "b", "c", "d", "s.e"].map(|name| format!("CREATE TABLE {name} (id int) {on}")).join(";");
    let session = Session::after(&format!("CREATE SCHEMA s; CREATE TABLE m (id int); {tables}"));
    let independent = [
        &format!("CREATE TABLE x (id int PRIMARY KEY) {on}"),
        &format!("CREATE TABLE y (id int PRIMARY KEY) {on}"),
        "ALTER TABLE a ADD v text",
        "INSERT INTO b VALUES (1)",
        "TRUNCATE c",
        "DROP TABLE d",
        "DROP SCHEMA s CASCADE",
    ];
    for (position, left) in independent.iter().enumerate() {
        assert!(conflict(&session, left, "COMMENT ON TABLE m IS 'held'"), "{left}");
        for right in &independent[..position] {
            assert!(!conflict(&session, left, right), "{left}; {right}");
        }
    }
}
