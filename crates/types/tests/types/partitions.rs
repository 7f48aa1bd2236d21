//! Partition rules: what is refused, and where rows go.

use fastrand::Rng;
use metasrv_types::*;

use crate::generate::{data_type, pick};

const INTEGERS: Columns<'static> = &[("a", &DataType::Integer), ("b", &DataType::Integer)];

/// Reads conditions such as `a < 1, a >= 1 AND b = 'x' OR b <> 2`.
fn range(columns: &[&str], conditions: &str) -> PartitionRule {
    let term = |text: &str| match text {
        "a" | "b" | "c" => Expr::column(text),
        "NULL" => Expr::Null,
        _ if text.starts_with('\'') => Expr::string(text.trim_matches('\'')),
        _ => Expr::Number(text.into()),
    };
    let comparison = |text: &str| {
        let words: Vec<&str> = text.split(' ').collect();
        Expr::binary(term(words[0]), words[1], term(words[2]))
    };
    let all = |text: &str| Expr::And(text.split(" AND ").map(comparison).collect());
    let partitions = conditions.split(", ").map(|text| Expr::Or(text.split(" OR ").map(all).collect())).collect();
    PartitionRule::Range { columns: columns.iter().map(|name| name.to_string()).collect(), partitions }
}

fn verdict(type_text: &str, conditions: &str) -> String {
    let router = range(&["a"], conditions).router(&[("a", &data_type(type_text)), ("b", &DataType::Integer)]);
    router.map_or_else(|error| error.to_string(), |_| "ok".into())
}

#[test]
fn gaps_overlaps_and_bad_bounds_are_named() {
    for (type_text, conditions, expected) in [
        ("integer", "a < 10, a >= 10 AND a < 20, 20 <= a", "ok"),
        ("integer", "a <= 9, a >= 10", "ok"),
        ("date", "a <= '2023-12-31', a >= '2024-01-01'", "ok"),
        ("boolean", "a = 't', a = 'f'", "ok"),
        ("text", "a >= '' AND a < 'm', a >= 'm'", "ok"),
        ("real", "a = 0.1, a <> 0.1", "ok"),
        ("numeric", "a <= 9, a >= 10", "the partitions leave a gap: none holds a > 9 AND a < 10"),
        ("text", "a < 'm', a > 'm'", "the partitions leave a gap: none holds a >= 'm' AND a <= 'm'"),
        ("integer", "a >= 0", "the partitions leave a gap: none holds a < 0"),
        ("integer", "a < 20, a >= 10", "partitions 1 and 2 overlap: both hold a >= 10 AND a < 20"),
        ("integer", "a < 1, a >= 1, a > 5 AND a < 6", "partition 3: no row can meet its condition"),
        ("integer", "a < 1.5, a >= 1.5", "partition 1: the bound 1.5 is not a value of type integer"),
        ("integer", "a < 'x'", "partition 1: invalid input syntax for type integer: \"x\""),
        ("text", "a < 1", "partition 1: operator does not exist: text < integer; add a cast"),
        ("integer", "b < 1, b >= 1", "partition 1: b is not a partition column"),
        ("integer", "a = NULL", "partition 1: a bound cannot be NULL; NULL goes with the lowest values"),
        ("jsonb", "a = '1'", "partition column a is of type jsonb, which cannot place rows; choose another column"),
    ] {
        assert_eq!(verdict(type_text, conditions), expected, "{conditions}");
    }
    let hole = range(&["a", "b"], "a < 0, a >= 0 AND b < 5, a > 0 AND b >= 5").router(INTEGERS).unwrap_err();
    assert!(hole.to_string().ends_with("AND b >= 5"), "{hole}");
}

#[test]
fn null_goes_with_the_lowest_values_and_text_compares_bytewise() {
    let router = range(&["a"], "a >= 'a', a < 'a'").router(&[("a", &DataType::Text)]).unwrap();
    let rows = [Value::Null, Value::Text("Z".into()), Value::Text("a".into()), Value::Text("É".into())];
    assert_eq!(rows.map(|value| router.route(&[value])), [1, 1, 0, 0]);
}

#[test]
fn thousands_of_ranges_are_checked_and_a_tangle_is_refused() {
    let inner = (0..4094).map(|low| format!("a >= {low} AND a < {}", low + 1)).collect::<Vec<_>>().join(", ");
    let router = range(&["a"], &format!("a < 0, {inner}, a >= 4094")).router(INTEGERS).unwrap();
    assert_eq!([-5, 0, 2000, 9999].map(|a| router.route(&[Value::Integer(a)])), [0, 1, 2001, 4095]);

    let outside = |name| {
        let list = (0..1500).map(|n| Expr::integer(n * 2)).collect();
        Expr::In { expr: Box::new(Expr::column(name)), list, negated: true }
    };
    let partitions = vec![Expr::And(vec![outside("a"), outside("b")])];
    let error =
        PartitionRule::Range { columns: vec!["a".into(), "b".into()], partitions }.router(INTEGERS).unwrap_err();
    assert!(error.to_string().contains("too complex"), "{error}");
}

fn random_condition(rng: &mut Rng, depth: u32) -> Expr {
    let (column, negated) = (Box::new(Expr::column(*pick(rng, &["a", "b"]))), rng.bool());
    let [low, high] = [rng.i64(0..4), rng.i64(0..4)].map(Expr::integer);
    match rng.u32(..if depth == 0 { 3 } else { 7 }) {
        0 => Expr::binary(*column, *pick(rng, &["<", "<=", "=", "<>", ">=", ">"]), low),
        1 => Expr::In { expr: column, list: vec![low, high], negated },
        2 => Expr::Between { expr: column, low: Box::new(low), high: Box::new(high), negated, symmetric: false },
        3 => Expr::Not(Box::new(random_condition(rng, depth - 1))),
        4 => Expr::Or(vec![random_condition(rng, depth - 1), random_condition(rng, depth - 1)]),
        _ => Expr::And(vec![random_condition(rng, depth - 1), random_condition(rng, depth - 1)]),
    }
}

#[test]
fn a_rule_is_accepted_exactly_when_its_conditions_divide_all_rows() {
    let mut rng = Rng::with_seed(8);
    let rows: Vec<[Value; 2]> = (-1..5).flat_map(|a| (-1..5).map(move |b| [a, b].map(Value::Integer))).collect();
    let mut accepted = 0;
    for _ in 0..500 {
        let mut partitions = vec![random_condition(&mut rng, 2), random_condition(&mut rng, 1)];
        if rng.bool() {
            partitions[1] = Expr::And(vec![partitions[1].clone(), Expr::Not(Box::new(partitions[0].clone()))]);
        }
        if rng.u32(..4) > 0 {
            partitions.push(Expr::Not(Box::new(Expr::Or(partitions.clone()))));
        }
        let bound: Vec<_> = partitions.iter().map(|expr| expr.bind(INTEGERS, &DataType::Boolean).unwrap()).collect();
        let holds =
            |index: usize, row: &[Value; 2]| bound[index].evaluate(row, &mut PureContext) == Ok(Value::Boolean(true));
        let divides = rows.iter().all(|row| (0..bound.len()).filter(|index| holds(*index, row)).count() == 1)
            && (0..bound.len()).all(|index| rows.iter().any(|row| holds(index, row)));

        let rule = PartitionRule::Range { columns: vec!["b".into(), "a".into()], partitions };
        let router = rule.router(INTEGERS);
        assert_eq!(router.is_ok(), divides, "{rule}: {:?}", router.err());
        if let Ok(router) = router {
            assert!(rows.iter().all(|row| holds(router.route(row), row)), "{rule}");
            accepted += 1;
        }
    }
    assert!((50..450).contains(&accepted), "{accepted}");
}

#[test]
fn hashing_spreads_rows_and_survives_widening() {
    let mut rule = PartitionRule::Hash { columns: vec!["b".into()], partitions: 8 };
    let router = rule.router(INTEGERS).unwrap();
    let mut counts = [0; 8];
    for b in (0..8000).map(|n| n * 64) {
        let partition = router.route(&[Value::Null, Value::Integer(b)]);
        assert_eq!(router.route(&[Value::Null, Value::Numeric(format!("{b}.00").parse().unwrap())]), partition);
        counts[partition] += 1;
    }
    assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");

    let keeps = |from, to| rule.keeps_rows_in_place(&data_type(from), &data_type(to));
    assert!(keeps("integer", "bigint") && keeps("character varying(3)", "text") && keeps("integer", "numeric(12,2)"));
    assert!(!keeps("numeric", "integer") && !keeps("numeric", "numeric(9,2)") && !keeps("date", "timestamp"));

    rule.rename_column("b", "B");
    assert_eq!(rule.to_string(), "PARTITION BY HASH (\"B\") PARTITIONS 8");
    assert_eq!(rule.router(INTEGERS).unwrap_err().to_string(), "partition column \"B\" does not exist");
    assert!(PartitionRule::Hash { columns: vec!["a".into()], partitions: 0 }.router(INTEGERS).is_err());
}
