//! Values: round trips, keys, limits and the row hash.

use fastrand::Rng;
use metasrv_types::*;
use proptest::prelude::*;
use serde_json::value::RawValue;

use crate::generate::{data_type, mood, mutate, samples, value};

fn assert_round_trips(data_type: &DataType, value: &Value) {
    assert_eq!(Value::parse(data_type, &value.to_string()).as_ref(), Ok(value));
    assert_eq!(Value::from_json(data_type, &RawValue::from_string(value.to_json()).unwrap()).as_ref(), Ok(value));
    assert_eq!(&serde_json::from_str::<Value>(&serde_json::to_string(value).unwrap()).unwrap(), value);
    assert_eq!(value.to_expr(data_type).evaluate_as(data_type, &mut PureContext).as_ref(), Ok(value));
}

#[test]
fn whatever_is_accepted_survives_text_json_and_storage() {
    let mut rng = Rng::with_seed(7);
    for sample in samples() {
        sample.data_type.validate().unwrap();
        let damaged = (0..20).flat_map(|_| &sample.inputs).map(|input| mutate(&mut rng, input));
        let accepted = damaged.filter_map(|input| Value::parse(&sample.data_type, &input).ok());
        sample.values.iter().cloned().chain(accepted).for_each(|value| assert_round_trips(&sample.data_type, &value));
    }
}

#[test]
fn inputs_become_canonical() {
    for (type_text, input, expected) in [
        ("double precision", "1e23", "9.999999999999999e+22"),
        ("real", "1000000", "1e+06"),
        ("numeric(5,2)", "-1.005", "-1.01"),
        ("character(3)", "é", "é  "),
        ("timestamp with time zone", "2024-01-01T00:30:00.50+01:00", "2023-12-31 23:30:00.5+00"),
        ("interval", "P1Y-2DT90M", "1 year -2 days +01:30:00"),
        ("jsonb", r#"{"bb":1e2,"c":0,"c":1.0}"#, r#"{"c": 1.0, "bb": 100}"#),
        ("text[]", r#"{ a b ,"",null}"#, r#"{"a b","",NULL}"#),
        ("\"char\"", "é", "\\303"),
        ("\"char\"", "\\101", "A"),
        ("box[]", "{(1,1),(0,0);(2,2),(0,0)}", "{(1,1),(0,0);(2,2),(0,0)}"),
    ] {
        assert_eq!(value(type_text, input).to_string(), expected);
    }
}

#[test]
fn bad_inputs_are_refused_with_their_cause() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(value("jsonb", &nested(MAX_JSON_DEPTH)).to_string(), nested(MAX_JSON_DEPTH));
    for (type_text, input, expected) in [
        ("text", "a\0b", "NUL"),
        ("character varying(2)", "abc", "value too long for type character varying(2)"),
        ("smallint", "40000", "value is out of range for type smallint: \"40000\""),
        ("numeric(3,1)", "100", "below 10^2"),
        ("date", "2023-02-29", "out of range for type date"),
        ("timestamp", "now", "write the date or time itself"),
        ("public.mood", "angry", "invalid input value for enum public.mood: \"angry\""),
        ("json", &nested(100_000), "at most 256 levels"),
        ("integer[]", &"{".repeat(100_000), "malformed array literal"),
        ("jsonb", &format!("[{}0]", "1e130000,".repeat(600)), "at most 64 MiB"),
        ("integer", &"x".repeat(100_000), "xxx\"..."),
    ] {
        let message = Value::parse(&data_type(type_text), input).unwrap_err().with_value();
        assert!(message.contains(expected) && message.len() < 200, "{message}");
    }
}

#[test]
fn type_names_resolve_as_in_postgresql() {
    let resolve =
        |name, modifiers: &[i64]| DataType::builtin(name, modifiers).map(|found| found.map(|t| t.to_string()));
    assert_eq!(resolve("float", &[24]), Ok(Some("real".into())));
    assert_eq!(resolve("char", &[]), Ok(Some("character(1)".into())));
    assert_eq!(resolve("decimal", &[4]), Ok(Some("numeric(4,0)".into())));
    assert_eq!(resolve("timestamptz", &[9]), Ok(Some("timestamp(6) with time zone".into())));
    assert_eq!(resolve("serial", &[]), Ok(None));
    for (name, modifiers) in [("int", &[11][..]), ("varchar", &[0]), ("numeric", &[1001]), ("interval day", &[2])] {
        assert!(resolve(name, modifiers).is_err(), "{name}");
    }
    assert!(DataType::Varchar(Some(0)).validate().is_err());
}

#[test]
fn equal_values_have_equal_keys_and_hashes() {
    for (type_text, a, b) in [
        ("numeric", "1.0", "1.00"),
        ("numeric", "0", "-0.0"),
        ("double precision", "0", "-0"),
        ("real", "NaN", "-NaN"),
        ("bpchar", "a", "a  "),
        ("interval", "1 mon", "720 hours"),
    ] {
        let (a, b) = (value(type_text, a), value(type_text, b));
        assert_eq!((encode_key([&a]), row_hash([&a])), (encode_key([&b]), row_hash([&b])), "{a} and {b}");
    }
    assert_eq!(encode_key([&value("jsonb", r#"{"a":[1.0]}"#)]), encode_key([&value("jsonb", r#"{"a":[1]}"#)]));
    let text = |text| value("text", text);
    assert_ne!(encode_key([&text("a"), &text("b")]), encode_key([&text("ab"), &text("")]));
    assert_ne!(encode_key([&text("")]), encode_key([&Value::Null]));
}

#[test]
fn keys_sort_as_values_do() {
    for (type_text, ascending) in [
        ("numeric", &["-inf", "-10", "-9.9", "-0.11", "-0.1", "0", "0.01", "0.1", "0.11", "10", "inf", "NaN"][..]),
        ("double precision", &["-inf", "-1", "0", "5e-324", "inf", "NaN"]),
        ("bytea", &["", "\\x00", "\\x0000", "\\x0001", "\\xff"]),
        ("inet", &["9.1.1.1/8", "10.0.0.1/8", "10.9.0.0/8", "10.0.0.0/9", "::"]),
        ("integer[]", &["{}", "{-1,5}", "{1}", "{1,2}", "{1,NULL}"]),
    ] {
        let values = ascending.iter().map(|text| value(type_text, text)).chain([Value::Null]);
        assert!(values.map(|value| encode_key([&value])).is_sorted_by(|a, b| a < b), "{type_text}");
    }
}

#[test]
fn an_enum_sorts_by_position_and_keeps_its_key_when_labels_are_added() {
    let (old, new) = (mood(&["sad", "ok"]), mood(&["awful", "sad", "ok"]));
    let [sad, ok] = ["sad", "ok"].map(|label| Value::parse(&old, label).unwrap());
    let moved = sad.cast(&old, &new, CastContext::Implicit).unwrap();
    assert!(sad.compare(&ok).is_lt());
    assert!(matches!(moved, Value::Enum(1, _)));
    assert_eq!(encode_key([&sad]), encode_key([&moved]));
}

#[test]
fn the_documented_row_hashes_hold() {
    let page = include_str!("../../../../docs/datanodes.md");
    let (_, vectors) = page.split_once("## Test vectors").unwrap();
    let rows: Vec<Vec<&str>> =
        vectors.lines().filter(|line| line.starts_with("| `")).map(|line| line.split('`').collect()).collect();
    assert!(rows.len() >= 15);
    for cells in rows {
        let (types, json, hash, partition) = (cells[1], cells[3], cells[5], cells[7]);
        let fields: Vec<&RawValue> = serde_json::from_str(json).unwrap();
        let read = |(name, field)| Value::from_json(&data_type(name), field).unwrap();
        let row: Vec<Value> = types.split(", ").zip(fields).map(read).collect();
        assert_eq!(format!("{:016x} {}", row_hash(&row), row_hash(&row) % 12), format!("{hash} {partition}"), "{json}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn floats_round_trip_and_keep_their_order(a: u64, b: u64) {
        let [a, b] = [a, b].map(f64::from_bits);
        assert_round_trips(&DataType::Double, &Value::Double(a));
        assert_round_trips(&DataType::Real, &Value::Real(f32::from_bits(b.to_bits() as u32)));
        prop_assert!(a.partial_cmp(&b).is_none_or(|order| order == Value::Double(a).compare(&Value::Double(b))));
    }

    #[test]
    fn dates_and_intervals_round_trip(days in -2_451_545..2_145_031_949i32, months: i32, micros in -i64::MAX..) {
        assert_round_trips(&DataType::Date, &Value::Date(days));
        assert_round_trips(&DataType::TimestampTz(None), &Value::TimestampTz(micros / 50));
        assert_round_trips(&DataType::Interval(None, None), &Value::Interval(Interval { months, days, micros }));
    }

    #[test]
    fn any_text_is_accepted_or_refused_without_a_panic(text in r#"[-+.:/,0-9 aePTYé{}\[\]"\\]{0,24}|\PC{0,8}"#) {
        static TYPES: std::sync::LazyLock<Vec<DataType>> =
            std::sync::LazyLock::new(|| samples().into_iter().map(|sample| sample.data_type).collect());
        for data_type in TYPES.iter() {
            if let Ok(value) = Value::parse(data_type, &text) {
                assert_round_trips(data_type, &value);
            }
        }
    }
}

#[test]
fn a_row_is_refused_if_it_reads_differently_in_another_country() {
    let read = |type_text, input| Value::read(&data_type(type_text), input, &Notation::ROWS).map(|it| it.to_string());
    for (type_text, input, expected) in [
        ("date", "04.03.2024", "ambiguous date"),
        ("date", "4/3/24", "ambiguous date"),
        ("date", "08-Jan-09", "ambiguous date"),
        ("timestamp", "04-03-2024 10:00", "ambiguous date"),
        ("date[]", "{2024-01-01,04/03/2024}", "ambiguous date"),
        ("daterange", "[04.03.2024,)", "ambiguous date"),
        ("timestamptz", "2024-03-04 10:00 IST", "ambiguous time zone"),
        ("money", "1,50", "ambiguous amount"),
    ] {
        assert!(read(type_text, input).unwrap_err().to_string().contains(expected), "{input}");
        assert!(Value::parse(&data_type(type_text), input).is_ok(), "in SQL, {input} means what it does in PostgreSQL");
    }
    for input in ["2024-04-13", "2024/4/13", "04/13/2024", "13 April 2024", "20240413", "240413"] {
        assert_eq!(read("date", input).unwrap(), "2024-04-13");
    }
    assert_eq!(read("money", "$1,234.50").unwrap(), "$1,234.50");
}

#[test]
fn what_an_earlier_release_stored_unchecked_stays_readable() {
    for (type_text, text) in [("int4range", "junk"), ("int4range", "(1,3]"), ("point[]", "{junk}")] {
        assert_eq!(Value::read(&data_type(type_text), text, &Notation::STORED).unwrap().to_string(), text);
    }
}

#[test]
fn an_error_leaves_its_value_out() {
    for type_text in ["integer", "date", "public.mood", "integer[]", "int4range", "cidr", "jsonb", "point"] {
        let message = Value::parse(&data_type(type_text), "private").unwrap_err().to_string();
        assert!(!message.contains("private"), "{message}");
    }
    for (state, message, expected) in [
        ("22P02", r#"invalid input syntax for type integer: "a"b""#, "invalid input syntax for type integer"),
        ("22003", r#"value "40000" is out of range for type smallint"#, "value is out of range for type smallint"),
        ("22008", "date field value out of range: 2024-13-01", "date field value out of range"),
        ("22P02", "ungültige Eingabesyntax für Typ integer: »a«", "ungültige Eingabesyntax für Typ integer"),
        ("42601", r#"syntax error in tsquery: "a b""#, "syntax error in tsquery"),
        (
            "23505",
            r#"duplicate key value violates unique constraint "k""#,
            r#"duplicate key value violates unique constraint "k""#,
        ),
    ] {
        assert_eq!(postgres_message(state, message), expected);
    }
}

/// The results are those of PostgreSQL 18. Version 15 has no such interval.
#[test]
fn an_interval_can_be_infinite() {
    let typed = |type_text, text| Expr::string(text).cast(data_type(type_text));
    let (infinity, day) = (|| typed("interval", "Infinity"), || typed("interval", "1 day"));
    for (left, op, right, expected) in [
        (day(), "-", infinity(), Some("-infinity")),
        (infinity(), "+", day(), Some("infinity")),
        (infinity(), "*", Expr::integer(-2), Some("-infinity")),
        (typed("interval", "-infinity"), "<", day(), Some("t")),
        (typed("timestamp", "2024-01-01"), "-", infinity(), Some("-infinity")),
        (infinity(), "-", infinity(), None),
        (infinity(), "*", Expr::integer(0), None),
        (typed("time", "10:00"), "+", infinity(), None),
        (typed("timestamp", "-infinity"), "+", infinity(), None),
    ] {
        let expr = Expr::binary(left, op, right);
        let result = expr.evaluate_as(&expr.data_type(&[]).unwrap(), &mut PureContext);
        assert_eq!(result.ok().map(|value| value.to_string()).as_deref(), expected, "{expr}");
    }
}
