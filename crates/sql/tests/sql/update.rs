//! UPDATE.

use metasrv_catalog::Task;
use metasrv_sql::{ProblemKind, parse};

use crate::tasks;

#[test]
fn every_spelling_of_an_update_is_the_same_task() {
    let plain = tasks("UPDATE t SET a = b + 1, b = DEFAULT, c = a WHERE a IS DISTINCT FROM extract(day FROM d)");
    let [Task::Update(update)] = &plain[..] else { panic!("{plain:?}") };
    let defaults: Vec<_> = update.assignments.iter().map(|(name, value)| (name.as_str(), value.is_none())).collect();
    assert_eq!(defaults, [("a", false), ("b", true), ("c", false)]);
    assert!(update.filter.is_some());
    for start in [
        "UPDATE ONLY public.t SET a = t.b + 1, (b, c) = (DEFAULT, public.t.a)",
        "UPDATE t * AS x SET (a, b, c) = ROW(x.b + 1, DEFAULT, a)",
        "UPDATE t x SET (a) = ROW(x.b + 1), b = DEFAULT, c = X.a",
    ] {
        assert_eq!(tasks(&format!("{start} WHERE a IS DISTINCT FROM extract(day FROM d)")), plain, "{start}");
    }
}

#[test]
fn an_update_that_needs_more_than_its_row_is_refused_by_name() {
    use ProblemKind::{Syntax, Unsupported};
    for (text, kind, named) in [
        ("UPDATE t SET a = u.a FROM u JOIN v USING (id)", Unsupported, "UPDATE ... FROM"),
        ("UPDATE t SET (a, b) = (SELECT 1, 2)", Unsupported, "subquery"),
        ("UPDATE t SET a = 1 WHERE a IN (SELECT a FROM u)", Unsupported, "subquery"),
        ("WITH u AS (SELECT 1) UPDATE t SET a = 1", Unsupported, "WITH"),
        ("UPDATE t SET a = 1 WHERE b RETURNING a", Unsupported, "RETURNING"),
        ("UPDATE t SET a = 1 WHERE CURRENT OF c", Unsupported, "WHERE CURRENT OF"),
        ("UPDATE t SET a[1] = 1", Unsupported, "subscript"),
        ("UPDATE t SET a = u.a", Syntax, "u is not the table"),
        ("UPDATE t x SET a = t.a", Syntax, "write x.a"),
        ("UPDATE t SET t.a = 1", Syntax, "without its table"),
        ("UPDATE t SET (a, b) = (1, 2, 3)", Syntax, "2 columns are given 3 values"),
        ("UPDATE t SET (a) = (1)", Syntax, "ROW(value)"),
    ] {
        let problems = parse(text, "default").problems;
        assert!(matches!(&problems[..], [it] if it.kind == kind && it.message.contains(named)), "{text}: {problems:?}");
    }
}
