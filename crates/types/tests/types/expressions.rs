//! Printing, checking, evaluating and rewriting expressions.

use fastrand::Rng;
use metasrv_types::*;

use crate::generate::{self, Context, NOW_MICROS, data_type, mood, samples};

fn column(name: &str) -> Box<Expr> {
    Box::new(Expr::column(name))
}

fn keyword(keyword: ValueKeyword, precision: Option<u8>) -> Expr {
    Expr::Keyword { keyword, precision }
}

fn sequence(name: &str) -> QualifiedName {
    name.parse().unwrap()
}

fn evaluate(expr: &Expr, target: &str) -> String {
    let value = expr.evaluate_as(&data_type(target), &mut Context::default());
    value.map_or_else(|error| error.to_string(), |value| value.to_string())
}

/// SQL as people write it, and its tree.
pub fn spellings() -> Vec<(&'static str, Expr)> {
    let [a, n, ts] = ["a", "n", "ts"].map(|name| move || Expr::column(name));
    let (one, text) = (|| Expr::integer(1), Expr::string);
    let special = |form, args| Expr::Special { form, args };
    let like = |kind, escape| Expr::Like { kind, expr: column("a"), pattern: column("a"), escape, negated: true };
    vec![
        ("n - -1", Expr::binary(n(), "-", Expr::integer(-1))),
        ("(-1)::text", Expr::integer(-1).cast(DataType::Text)),
        ("-1::bigint", Expr::Unary { op: "-".into(), expr: Box::new(one().cast(DataType::BigInt)) }),
        ("(n + 1) * n", Expr::binary(Expr::binary(n(), "+", one()), "*", n())),
        (r"a || 'it''s \'", Expr::binary(a(), "||", text(r"it's \"))),
        ("CAST('a' AS char)", text("a").cast_named(TypeName::new("char"))),
        ("B'01'::\"bit\"", Expr::Bits("01".into()).cast(DataType::Bit(None))),
        ("interval '1' day", text("1").cast_named(TypeName::new("interval day"))),
        ("nextval('s')", Expr::next_val(sequence("s"))),
        ("nextval('s'::text)", Expr::NextValText { sequence: Box::new(sequence("s")), written: "s".into() }),
        ("current_timestamp(0)", keyword(ValueKeyword::CurrentTimestamp, Some(0))),
        ("current_user", keyword(ValueKeyword::CurrentUser, None)),
        ("coalesce(a, left(a, 1))", Expr::function("coalesce", vec![a(), Expr::function("left", vec![a(), one()])])),
        ("substring(a, 1, 1)", Expr::function("substring", vec![a(), one(), one()])),
        ("substring(a from 1 for 1)", special(SpecialForm::Substring, vec![a(), one(), one()])),
        ("overlay(a placing 'x' from 1)", special(SpecialForm::Overlay, vec![a(), text("x"), one()])),
        ("position('x' in a)", special(SpecialForm::Position, vec![text("x"), a()])),
        ("trim(a)", special(SpecialForm::TrimBoth, vec![a()])),
        ("trim(leading 'x' from a)", special(SpecialForm::TrimLeading, vec![a(), text("x")])),
        ("extract(epoch from ts)", special(SpecialForm::Extract, vec![text("epoch"), ts()])),
        ("ts at time zone 'utc'", special(SpecialForm::AtTimeZone, vec![ts(), text("utc")])),
        ("a not ilike a", like(LikeKind::ILike, None)),
        ("a not similar to a escape '!'", like(LikeKind::SimilarTo, Some(Box::new(text("!"))))),
        ("l[1]", Expr::Subscript { expr: column("l"), index: Box::new(one()) }),
        ("n <> all(l)", Expr::Quantified { op: "<>".into(), left: column("n"), array: column("l"), all: true }),
        ("a collate \"C\"", Expr::Collate { expr: column("a"), collation: "C".into() }),
        ("(a, n)", Expr::Row(vec![a(), n()])),
        ("array[]::int[]", Expr::Array(vec![]).cast(data_type("integer[]"))),
    ]
}

#[test]
fn printing_keeps_text_in_its_place() {
    let hostile = Expr::binary(Expr::column("a\"; --"), "; DROP", Expr::Number("1; DROP".into()));
    assert_eq!(hostile.to_string(), r#""a""; --" OPERATOR('; DROP') '1; DROP'::numeric"#);
    assert!(hostile.validate().is_err());
    assert!(Expr::binary(Expr::Null, "--", Expr::Null).validate().is_err());
    assert_eq!(Expr::Not(column("a")).to_default_sql(), "(NOT a)");
    assert_eq!(Expr::integer(-1).to_default_sql(), "-1");
    assert_eq!(Expr::string("ok").cast(mood(&["ok"])).to_sql(&|_| "e1".into()), "'ok'::e1");
    spellings().iter().for_each(|(_, expr)| expr.validate().unwrap());
}

#[test]
fn the_clock_is_read_in_every_spelling_and_folds_to_the_same_value() {
    let now = || Expr::function("now", vec![]);
    let cases = [
        (now(), "2024-03-01 12:34:56.789+00"),
        (keyword(ValueKeyword::CurrentTimestamp, Some(0)), "2024-03-01 12:34:57+00"),
        (keyword(ValueKeyword::LocalTimestamp, None), "2024-03-01 12:34:56.789"),
        (keyword(ValueKeyword::CurrentDate, None), "2024-03-01"),
        (keyword(ValueKeyword::CurrentTime, Some(1)), "12:34:56.8+00"),
        (Expr::string("now()").cast(DataType::Date), "2024-03-01"),
        (Expr::string("yesterday").cast(DataType::Date), "2024-02-29"),
        (Expr::string("now").cast(DataType::Text).cast(data_type("timestamp(0)")), "2024-03-01 12:34:57"),
        (Expr::binary(now(), "+", Expr::string("1 day")), "2024-03-02 12:34:56.789+00"),
        (Expr::function("timezone", vec![Expr::string("JST"), now()]), "2024-03-01 21:34:56.789"),
    ];
    for (mut expr, expected) in cases {
        assert_eq!(evaluate(&expr, "text"), expected);
        assert!(!expr.is_immutable() && !expr.is_volatile());
        expr.fold_now(NOW_MICROS);
        assert_eq!(expr.evaluate_as(&DataType::Text, &mut PureContext).unwrap().to_string(), expected);
    }
    assert_eq!(evaluate(&Expr::string("now"), "date"), "2024-03-01");
    assert_eq!(evaluate(&Expr::string("now"), "text"), "now");
}

#[test]
fn volatile_operands_are_evaluated_once() {
    let next = Expr::next_val(sequence("s"));
    let expr = Expr::In { expr: Box::new(next), list: vec![Expr::integer(5), Expr::integer(1)], negated: false };
    assert!(expr.is_volatile());
    assert_eq!(evaluate(&expr, "boolean"), "t");
    assert_eq!(evaluate(&Expr::function("gen_random_uuid", vec![]), "uuid"), "ffffffff-ffff-4fff-bfff-ffffffffffff");
}

#[test]
fn checking_tells_mistakes_from_what_cannot_be_evaluated() {
    let columns = [("a", &DataType::Text), ("n", &DataType::Integer)];
    let message = |expr: Expr| expr.check_condition(&columns).unwrap_err().to_string();
    let call = |name: &str, arg: &str| Expr::function(name, vec![Expr::column(arg)]);
    assert_eq!(message(call("mystery", "a")), "metasrv cannot evaluate the function mystery()");
    assert_eq!(message(Expr::And(vec![call("mystery", "a"), Expr::column("b")])), "column b does not exist");
    assert_eq!(message(call("length", "a")), "a condition must be of type boolean, not integer");
    assert_eq!(message(call("lower", "n")), "function lower(integer) does not exist; check its arguments");
    let mixed = Expr::binary(Expr::column("a"), "=", Expr::column("n"));
    assert_eq!(message(mixed), "operator does not exist: text = integer; add a cast");
}

#[test]
fn a_bound_expression_runs_on_many_rows() {
    let using = Expr::binary(Expr::column("a").cast(DataType::Integer), "/", Expr::column("n"));
    let bound = using.bind(&[("a", &DataType::Text), ("n", &DataType::Integer)], &DataType::SmallInt).unwrap();
    let run = |a: &str, n| bound.evaluate(&[Value::Text(a.into()), n], &mut PureContext).map_err(|e| e.to_string());
    assert_eq!(run("7", Value::Integer(2)), Ok(Value::Integer(3)));
    assert_eq!(run("7", Value::Null), Ok(Value::Null));
    assert_eq!(run("7", Value::Integer(0)), Err("division by zero".into()));
    assert_eq!(run("70000", Value::Integer(1)), Err("smallint out of range".into()));
    assert_eq!(run("x", Value::Integer(1)), Err("invalid input syntax for type integer".into()));
}

#[test]
fn references_are_listed_and_rewritten() {
    let old_spelling = Expr::NextValText { sequence: Box::new(sequence("s")), written: "s".into() };
    let cast = Expr::column("b").cast_named(TypeName::new("mood"));
    let mut expr =
        Expr::Row(vec![cast, Expr::column("a"), Expr::column("b"), old_spelling, Expr::next_val(sequence("s"))]);
    assert_eq!((expr.columns(), expr.sequences()), (vec!["b", "a"], vec![&sequence("s")]));
    assert_eq!(expr.clone().resolve_types(&mut |name| Err(name.to_string())), Err("mood".to_owned()));

    expr.resolve_types::<()>(&mut |_| Ok(mood(&["ok"]))).unwrap();
    expr.update_enum(mood(&["ok", "new"]).enum_ref().unwrap());
    expr.rename_column("b", "B");
    expr.rename_sequence(&sequence("s"), &sequence("x.t"));
    assert_eq!(expr.types(), [&CastType::Resolved(mood(&["ok", "new"]))]);
    let expected = r#"ROW("B"::public.mood, a, "B", nextval(('x.t'::text)::regclass), nextval('x.t'::regclass))"#;
    assert_eq!(expr.to_string(), expected);
}

#[test]
fn the_deepest_legal_expression_survives_storage_inside_other_records() {
    let wrappers: [fn(Expr) -> Expr; 3] = [
        |inner| Expr::function("coalesce", vec![inner]),
        |inner| Expr::Case { operand: None, branches: vec![(Expr::Boolean(true), inner)], otherwise: None },
        |inner| {
            let (low, high) = (Box::new(Expr::Null), Box::new(Expr::Null));
            Expr::Between { expr: Box::new(inner), low, high, negated: false, symmetric: true }
        },
    ];
    for wrap in wrappers {
        let leaf = Expr::Null.cast(mood(&["ok"]).array());
        let deeper = std::iter::successors(Some(leaf), |expr| Some(wrap(expr.clone())));
        let deepest = deeper.take_while(|expr| expr.validate().is_ok()).last().unwrap();
        assert!(wrap(deepest.clone()).validate().unwrap_err().to_string().contains("at most 32 levels"));
        deepest.evaluate_as(&DataType::Text, &mut PureContext).unwrap();

        let json = serde_json::to_string(&deepest).unwrap();
        assert_eq!(serde_json::from_str::<Expr>(&json).unwrap(), deepest);
        let enclosed = format!("{}{json}{}", "[".repeat(24), "]".repeat(24));
        serde_json::from_str::<serde_json::Value>(&enclosed).unwrap();
    }
}

#[test]
fn a_result_is_a_valid_value_of_the_checked_type() {
    let (mut rng, samples) = (Rng::with_seed(6), samples());
    let mut evaluated = 0;
    for _ in 0..3000 {
        let expr = generate::expression(&mut rng, &samples);
        assert_eq!(serde_json::from_str::<Expr>(&serde_json::to_string(&expr).unwrap()).unwrap(), expr);
        let Ok(data_type) = expr.data_type(&[]) else { continue };
        let Ok(value) = expr.evaluate_as(&data_type, &mut PureContext) else { continue };
        let reread = value.to_text().map_or(Ok(Value::Null), |text| Value::parse(&data_type, &text));
        assert_eq!(reread, Ok(value), "{expr}");
        evaluated += 1;
    }
    assert!(evaluated > 1000, "{evaluated}");
}

#[test]
fn short_text_cannot_grow_without_bound() {
    let huge = Expr::Array(vec![Expr::Number("1e130000".into()); 600]);
    assert!(huge.check(&[], None).unwrap_err().to_string().contains("at most 64 MiB"));

    let padded = data_type("character(10000000)");
    let column = RowColumn { name: "a", data_type: &padded, nullable: true, default: None, generated_always: false };
    let error = fit_text_row(&[column; 100], &vec![Some(String::new()); 100]).unwrap_err();
    assert!(error.reason.contains("at most 64 MiB"));
}

#[test]
fn what_depends_on_a_collation_is_refused_unless_the_evaluator_can_follow_it() {
    let columns = [("icu", Some("en-x-icu")), ("c", Some("C")), ("plain", None)];
    let scope: Scope = columns.into_iter().map(|(name, collation)| (name, &DataType::Text, collation)).collect();
    let row = [(); 3].map(|()| Value::Text("É".into()));
    let run = |expr: &Expr| scope.bind(expr, None)?.evaluate(&row, &mut PureContext).map(|value| value.to_string());
    let [icu, c, plain] = columns.map(|(name, _)| move || Expr::column(name));
    let (m, call) = (|| Expr::string("m"), |name: &str, arg: Expr| Expr::function(name, vec![arg]));
    let collate = |expr: Expr, name: &str| Expr::Collate { expr: Box::new(expr), collation: name.into() };
    let between = |low: Expr, high: Expr| Expr::Between {
        expr: column("icu"),
        low: Box::new(low),
        high: Box::new(high),
        negated: false,
        symmetric: false,
    };
    let choose = |operand: Expr, result: Expr| Expr::Case {
        operand: Some(Box::new(operand)),
        branches: vec![(plain(), result)],
        otherwise: None,
    };
    for refused in [
        Expr::binary(icu(), "<", m()),
        Expr::binary(plain(), ">=", Expr::binary(call("btrim", icu()), "||", m()).cast(DataType::Varchar(None))),
        Expr::binary(plain(), "<", collate(m(), "en-x-icu")),
        Expr::binary(Expr::Array(vec![icu()]), "<", Expr::Array(vec![m()])),
        Expr::Quantified { op: ">".into(), left: column("icu"), array: Box::new(Expr::Array(vec![m()])), all: true },
        between(m(), collate(m(), "C")),
        between(collate(m(), "C"), m()),
        Expr::function("least", vec![m(), icu()]),
        call("lower", choose(plain(), icu())),
        Expr::binary(icu(), "~~*", m()),
        Expr::binary(icu(), "~", Expr::string(r"\w")),
    ] {
        assert!(run(&refused).unwrap_err().to_string().ends_with("under collation \"en-x-icu\""), "{refused}");
    }
    assert!(run(&Expr::binary(icu(), "<", c())).unwrap_err().is_unsupported());
    for (followed, expected) in [
        (Expr::binary(icu(), "<>", m()), "t"),
        (Expr::binary(icu(), "<", collate(m(), "C")), "f"),
        (Expr::binary(call("length", icu()).cast(DataType::Text), "<", m()), "t"),
        (Expr::binary(icu(), "~~", Expr::string("_")), "t"),
        (call("lower", c()), "É"),
        (call("lower", choose(icu(), plain())), "é"),
    ] {
        assert_eq!(run(&followed).as_deref(), Ok(expected), "{followed}");
    }
}

#[test]
fn a_pattern_that_could_mean_something_else_is_refused_by_name() {
    let refusal =
        |text: &str, pattern: &str| evaluate(&Expr::binary(Expr::string(text), "~", Expr::string(pattern)), "boolean");
    assert!(refusal("a", r"(a)\1").contains("a back reference"));
    assert!(refusal("a", r"\ba").contains("a word boundary"));
    assert!(refusal("a", "(?=a)").contains("lookaround"));
    assert!(refusal("a", "((a{255}){255}){255}").contains("too many parts"));
    assert!(refusal("a\u{a0}", r"\s").contains("depends on the locale"));
    let by_column = Expr::binary(Expr::string("a"), "~~", Expr::column("a"));
    assert!(by_column.check(&[("a", &DataType::Text)], None).unwrap_err().to_string().contains("not a constant"));
}

#[test]
fn random_values_have_the_form_of_postgresqls() {
    let call = |name: &str| Expr::function(name, vec![]);
    assert_eq!(evaluate(&call("uuidv7"), "uuid"), "018dfa02-b095-7fff-bfff-ffffffffffff");
    assert_eq!(evaluate(&call("random"), "double precision"), "0.9999999999999999");
    assert!(["uuidv4", "uuidv7", "random"].into_iter().all(|name| call(name).is_volatile()));
}
