//! What a file's settings refuse and lock. The differential test compares what they compute with PostgreSQL.

use metasrv_plan::{Fold, PlanError, PlanErrorKind, Resource};
use metasrv_types::DEFAULT_DATABASE;

use crate::session::Session;

fn fold(session: &mut Session, file: &str) -> Result<Fold, PlanError> {
    let script = metasrv_sql::parse(file, DEFAULT_DATABASE);
    assert_eq!(script.problems, []);
    let mut fold = Fold::new(session.catalog.clone(), script.statements.len());
    for statement in &script.statements {
        let task = fold.qualify(&statement.task, &statement.settings);
        fold.add(&task, statement.line, &mut session.environment)?;
    }
    Ok(fold)
}

#[test]
fn what_cannot_be_computed_under_a_setting_is_refused() {
    let mut session = Session::after(
        "CREATE TABLE t (s text, d date, z timestamptz, i interval);
         CREATE TABLE stamped (id int, at text DEFAULT now());
         CREATE TABLE checked (z timestamptz CHECK (z::date > '2020-01-01'))",
    );
    for (setting, statement) in [
        ("TIME ZONE 9", "UPDATE t SET s = z"),
        ("TIME ZONE 9", "UPDATE t SET s = 'at ' || z"),
        ("TIME ZONE 9", "UPDATE t SET z = z + i"),
        ("TIME ZONE 9", "UPDATE t SET z = date_trunc('day', z)"),
        ("TIME ZONE 9", "UPDATE t SET s = (ARRAY[z])[1]"),
        ("TIME ZONE 9", "ALTER TABLE t ALTER s TYPE timestamptz USING s::timestamptz"),
        ("TIME ZONE 9", "ALTER TABLE t ALTER z TYPE text"),
        ("TIME ZONE 9", "ALTER TABLE t ADD CHECK (z > d)"),
        ("TIME ZONE 9", "ALTER TABLE t ADD CHECK (tstzrange('2020-01-01', z) IS NOT NULL) NOT VALID"),
        ("TIME ZONE 9", "INSERT INTO stamped (id) VALUES (1)"),
        ("TIME ZONE 9", "INSERT INTO checked VALUES (now())"),
        ("DateStyle = DMY", "UPDATE t SET d = s::date"),
        ("DateStyle = German", "UPDATE t SET s = d"),
    ] {
        assert!(fold(&mut session, statement).is_ok(), "{statement}");
        let refusal = fold(&mut session, &format!("SET {setting}; {statement}")).err().expect(statement);
        assert!(refusal.kind() == PlanErrorKind::Unsupported && refusal.message().contains("RESET"), "{refusal}");
    }
    let refusal = fold(&mut session, "SET TIME ZONE 'Asia/Kolkata'; UPDATE t SET z = '2024-01-01 10:00 IST'").err();
    assert!(refusal.unwrap().message().contains("ambiguous time zone"));
}

#[test]
fn a_name_is_locked_in_each_schema_that_was_searched() {
    let mut session = Session::after("CREATE SCHEMA app; CREATE TABLE t (id int)");
    let locks = fold(&mut session, "SET search_path = app, public, later; TRUNCATE t").unwrap().locks();
    let names = locks.iter().filter(|lock| matches!(lock.resource, Resource::Name(_)));
    let names: Vec<_> = names.map(|lock| (lock.resource.to_string(), lock.exclusive)).collect();
    assert_eq!(names, [("table/default.app.t".to_owned(), false), ("table/default.public.t".to_owned(), true)]);
}
