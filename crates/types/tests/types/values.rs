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
        ("smallint", "40000", "value \"40000\" is out of range for type smallint"),
        ("numeric(3,1)", "100", "below 10^2"),
        ("date", "2023-02-29", "out of range for type date"),
        ("timestamp", "now", "write the date or time itself"),
        ("public.mood", "angry", "invalid input value for enum public.mood: \"angry\""),
        ("json", &nested(100_000), "at most 256 levels"),
        ("integer[]", &"{".repeat(100_000), "malformed array literal"),
        ("jsonb", &format!("[{}0]", "1e130000,".repeat(600)), "at most 64 MiB"),
        ("integer", &"x".repeat(100_000), "xxx\"..."),
    ] {
        let message = Value::parse(&data_type(type_text), input).unwrap_err().to_string();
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
