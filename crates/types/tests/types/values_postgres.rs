//! Compares values, casts and expressions with a real PostgreSQL.

use fastrand::Rng;
use metasrv_testing::Postgres;
use metasrv_types::*;

use crate::generate::{self, Context, OPERATORS, mutate, pick, samples, typed_literal};

/// `outcome` tells a statement that does not type-check from one that fails when run.
const SETUP: &str = r"
SET TimeZone = 'UTC';
SET search_path = '';
CREATE TYPE public.mood AS ENUM ('sad', 'ok', 'happy');
CREATE FUNCTION public.outcome(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE result text; prepared boolean := false;
BEGIN
  EXECUTE 'PREPARE probe AS ' || statement;
  DEALLOCATE probe;
  prepared := true;
  EXECUTE statement INTO result;
  RETURN to_json(result);
EXCEPTION WHEN others THEN
  RETURN to_json(CASE WHEN prepared THEN 'failed' ELSE 'refused' END);
END $$;
";
const DESCRIBE: &str = "format('%s %s', pg_typeof(x), CASE WHEN x IS NULL THEN 'NULL' ELSE format('=%s', x) END)";

/// An expression to select, or to insert into a column of the target type.
struct Case {
    expr: Expr,
    target: Option<DataType>,
}

impl Case {
    fn select(expr: Expr) -> Self {
        Self { expr, target: None }
    }

    fn insert(expr: Expr, target: &DataType) -> Self {
        Self { expr, target: Some(target.clone()) }
    }

    fn sql(&self) -> String {
        match &self.target {
            Some(target) => format!("INSERT INTO {} VALUES ({}) RETURNING {DESCRIBE}", table(target), self.expr),
            None => format!("SELECT {DESCRIBE} FROM (SELECT {} AS x) AS selected", self.expr),
        }
    }

    /// `None` if metasrv does not claim to know.
    fn outcome(&self) -> Option<String> {
        let data_type = self.target.clone().map_or_else(|| self.expr.data_type(&[]), Ok);
        let (bound, data_type) = match data_type.and_then(|to| Ok((self.expr.bind(&[], &to)?, to))) {
            Ok(bound) => bound,
            Err(error) => return (!error.is_unsupported()).then(|| "refused".to_owned()),
        };
        let name = data_type.unconstrained().to_string().replace("bpchar", "character").replace("\"bit\"", "bit");
        match bound.evaluate(&[], &mut Context::default()) {
            Ok(value) => Some(format!("{name} {}", value.to_text().map_or("NULL".into(), |text| format!("={text}")))),
            Err(error) => (!error.is_unsupported()).then(|| "failed".to_owned()),
        }
    }
}

fn table(data_type: &DataType) -> String {
    format!("public.{}", quote_identifier(&format!("of {data_type}")))
}

/// Whether PostgreSQL learnt this after 15 and by `version`. metasrv refuses it, as an older shard would.
fn came_later(version: u32, expr: &str, theirs: &str) -> bool {
    let is_integer_as_bytes = ["smallint", "integer", "bigint"].iter().any(|integer| {
        expr.ends_with(&format!("::{integer}::bytea")) || expr.ends_with(&format!("::bytea::{integer}"))
    });
    (version >= 16 && matches!(expr, "'1_000'" | "'0x10'"))
        || (version >= 17 && (expr == "'{{}}'" || matches!(theirs, "interval =infinity" | "interval =-infinity")))
        || (version >= 18 && (is_integer_as_bytes || expr.starts_with("'null'::jsonb::")))
}

/// Asserts that the outcomes are equal, or else that `excused(ours, theirs)`.
fn compare(cases: Vec<Case>, excused: impl Fn(&str, &str) -> bool) {
    let total = cases.len();
    let cases: Vec<_> = cases.into_iter().filter_map(|case| Some((case.outcome()?, case))).collect();
    assert!(cases.len() * 4 > total * 3, "only {} of {total} cases can be evaluated", cases.len());
    let mut script = SETUP.to_owned();
    for sample in samples() {
        script += &format!("CREATE UNLOGGED TABLE {} (x {});\n", table(&sample.data_type), sample.data_type);
    }
    for chunk in cases.chunks(200) {
        let statements = chunk.iter().map(|(_, case)| quote_literal(&case.sql())).collect::<Vec<_>>().join(",");
        script += &format!("SELECT public.outcome(statement) FROM unnest(ARRAY[{statements}]) AS statement;\n");
    }
    let postgres = Postgres::shared();
    let output = postgres.sql(&postgres.create_database(), &script);
    assert_eq!(output.lines().count(), cases.len());
    let (version, mut differences) = (postgres.version(), Vec::new());
    for ((ours, case), line) in cases.iter().zip(output.lines()) {
        let theirs: String = serde_json::from_str(line).unwrap();
        let is_newer = matches!(&**ours, "refused" | "failed") && came_later(version, &case.expr.to_string(), &theirs);
        if *ours != theirs && !is_newer && !excused(ours, &theirs) {
            let target = case.target.as_ref().map_or(String::new(), |target| format!(" into {target}"));
            differences.push(format!("{}{target}: {ours:.99}, but PostgreSQL {theirs:.99}", case.expr));
        }
    }
    println!("{} cases compared", cases.len());
    assert!(differences.is_empty(), "{} of {} differ:\n{}", differences.len(), cases.len(), differences.join("\n"));
}

fn rounds(normal: usize) -> std::ops::Range<usize> {
    0..if metasrv_testing::long() { normal * 10 } else { normal }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn inputs_read_and_print_alike() {
    let mut cases = Vec::new();
    for sample in samples() {
        cases.extend(sample.inputs.iter().map(|input| Case::insert(Expr::string(input), &sample.data_type)));
    }
    compare(cases, |_, _| false);
}

/// PostgreSQL reads some oddities, such as the date `1/5//2024`, that metasrv refuses.
#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_damaged_input_is_refused_or_read_alike() {
    let (mut rng, mut cases) = (Rng::with_seed(1), Vec::new());
    for sample in samples() {
        for input in rounds(5).flat_map(|_| &sample.inputs) {
            cases.push(Case::insert(Expr::String(mutate(&mut rng, input)), &sample.data_type));
        }
    }
    compare(cases, |ours, _| ours == "refused");
}

/// The inputs of each type, divided by ` | `.
#[rustfmt::skip]
const KEPT_AS_TEXT: &[(&str, &str)] = &[
    ("int4range", r#"(1,3] | [2,4) | EMPTY | (1,2) | [1,1] | [1,1) | [3,1) | [,] | (,5] | [" 1",\2) | [1,2147483647] | [a,b) | 1,2 | [1,2,3) | [1,2)x | ["",2)"#),
    ("int8range", "(4294967296,4294967298] | [1,9223372036854775807]"),
    ("numrange", "(1.0,2.50] | [1,1.0] | (1,1.0] | [-inf,NaN)"),
    ("daterange", "(2024-02-28,2024-02-29] | (-infinity,infinity] | [2024-02-30,) | [Jan 5 2024,)"),
    ("tsrange", r#"[2024-01-01 10:00,"2024-01-02") | [2024-01-02,2024-01-01]"#),
    ("tstzrange", "[2024-01-01 10:00+02,infinity]"),
    ("int4multirange", "{} | {empty} | { [5,7), (0,2] , [3,4) } | {[1,9),[2,3),(,0)} | {[1,),[3,4)} | {[1,2),} | [1,2) | {[1,2)[3,4)}"),
    ("nummultirange", "{(1,2),(2,3)} | {(1,2],(2,3)} | {(1,2),[1,2],[0,1)}"),
    ("int4range[]", r#"{"(1,3]",empty,NULL} | {junk}"#),
    ("point", "(1,2) |  1.50 , -2e0  | (1,2,3) | (1 2) | (1,2 | junk"),
    ("line", "{1,2,3} | {0,0,1} | [(0,0),(2,1)] | (1,1),(1,5) | (1,1),(3,1) | (1,1),(1,1)"),
    ("lseg", "(1,2),(3,4) | [(1,2)]"),
    ("box", "(1,4),(3,2) | 1,2,3,4 | (1,2)"),
    ("path", "[(1,2),(3,4)] | (1,2),(3,4) | ((1,2),(3))"),
    ("polygon", "(1,2),(3,4),(5,6) | ()"),
    ("circle", "<(1,2),3> | 1,2,3 | <(1,2),-3>"),
    ("pg_lsn", "0/16b3748 | 00/01 | 0/ | 1/123456789 | +1/1"),
    ("macaddr8", "08-00-2B-01-02-03-04-05 | 0800.2b01.0203 | 08:00 | junk"),
];

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn ranges_and_shapes_are_checked_and_spelled_alike() {
    let cases = KEPT_AS_TEXT.iter().flat_map(|(type_text, inputs)| {
        inputs.split(" | ").map(|input| Case::select(Expr::string(input).cast(generate::data_type(type_text))))
    });
    compare(cases.collect(), |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_zone_abbreviation_means_what_it_did_at_the_time() {
    let zones = "Z UT WET BST CET MET CEST EET IST SAST EEST MSK HKT SGT AWST JST KST AEST AEDT NZST NZDT ADT AST EDT EST \
                 CDT CST MDT MST PDT PST AKDT AKST HST UTC-09:30";
    let times = ["1975-01-15 12:00", "2005-07-01 12:00", "2011-03-27 01:59", "2011-03-27 02:30", "2012-01-15 12:00"];
    let mut cases = Vec::new();
    for time in times.into_iter().chain(["2014-10-26 00:59", "2014-10-26 01:30", "2024-07-01 12:00"]) {
        for zone in zones.split(' ') {
            cases.push(Case::select(Expr::string(format!("{time} {zone}")).cast(DataType::TimestampTz(None))));
            for from in [DataType::Timestamp(None), DataType::TimestampTz(None)] {
                cases.push(Case::select(Expr::function(
                    "timezone",
                    vec![Expr::string(zone), Expr::string(time).cast(from)],
                )));
            }
        }
    }
    compare(cases, |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn floats_print_alike() {
    let (mut rng, mut cases) = (Rng::with_seed(2), Vec::new());
    for _ in rounds(400) {
        let short = format!("{}e{}", rng.u32(..) >> rng.u32(..32), rng.i32(-12..25));
        let dyadic = f64::from(rng.u32(..) >> rng.u32(..16)) * 2f64.powi(rng.i32(-12..40));
        let (wide, narrow) = (f64::from_bits(rng.u64(..)), f32::from_bits(rng.u32(..)));
        for text in [short, format!("{dyadic:e}"), format!("{wide:e}"), format!("{narrow:e}")] {
            let float = Expr::String(text).cast(pick(&mut rng, &[DataType::Real, DataType::Double]).clone());
            cases.extend([Case::select(float.clone()), Case::select(float.cast(DataType::Numeric(None)))]);
        }
    }
    compare(cases, |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn casts_agree() {
    let (mut rng, samples, mut cases) = (Rng::with_seed(3), samples(), Vec::new());
    for (from, to) in samples.iter().flat_map(|from| samples.iter().map(move |to| (from, &to.data_type))) {
        let exists = from.data_type.can_cast(to, CastContext::Explicit);
        for _ in if exists { rounds(2) } else { 0..1 } {
            cases.push(Case::select(typed_literal(&mut rng, from).cast(to.clone())));
            cases.push(Case::insert(typed_literal(&mut rng, from), to));
        }
    }
    compare(cases, |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn operators_agree() {
    let (mut rng, mut samples, mut cases) = (Rng::with_seed(4), samples(), Vec::new());
    samples.dedup_by_key(|sample| sample.data_type.unconstrained());
    for (left, op) in samples.iter().flat_map(|left| OPERATORS.map(|op| (left, op))) {
        if matches!(op, "<>" | "<=" | ">" | ">=") {
            continue;
        }
        for right in &samples {
            let mut case =
                || Case::select(Expr::binary(typed_literal(&mut rng, left), op, typed_literal(&mut rng, right)));
            let first = case();
            let exists = first.expr.check(&[], None).is_ok();
            cases.push(first);
            cases.extend(rounds(2).filter(|_| exists).map(|_| case()));
        }
        for unknown in [Expr::Null, Expr::string("1"), Expr::String(left.values[0].to_string())] {
            cases.push(Case::select(Expr::binary(typed_literal(&mut rng, left), op, unknown.clone())));
            cases.push(Case::select(Expr::binary(unknown, op, typed_literal(&mut rng, left))));
        }
    }
    compare(cases, |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn random_expressions_agree() {
    let (mut rng, samples) = (Rng::with_seed(5), samples());
    let mut cases: Vec<_> = rounds(4000).map(|_| Case::select(generate::expression(&mut rng, &samples))).collect();
    // Infinite intervals came with PostgreSQL 17.
    let postgres = Postgres::shared();
    if postgres.version() < 17 {
        let is_interval = |case: &Case| case.outcome().is_some_and(|outcome| outcome.starts_with("interval"));
        cases.retain(|case| !(case.sql().contains("'infinity'") && is_interval(case)));
    }
    compare(cases, |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn types_and_identifiers_print_alike() {
    let postgres = Postgres::shared();
    let database = postgres.create_database();
    let types: Vec<DataType> = samples().into_iter().map(|sample| sample.data_type).collect();
    let columns = types.iter().zip(0..).map(|(data_type, n)| format!("c{n} {data_type}")).collect::<Vec<_>>().join(",");
    let script = format!(
        "{SETUP} CREATE TABLE public.t ({columns}); SELECT format_type(atttypid, atttypmod) FROM pg_attribute
         WHERE attrelid = 'public.t'::regclass AND attnum > 0 ORDER BY attnum"
    );
    let printed: Vec<String> = types.iter().map(DataType::to_string).collect();
    assert_eq!(postgres.sql(&database, &script).lines().collect::<Vec<_>>(), printed);

    // PostgreSQL 16 and 17 quote these too, though they may still name a table or a column without quotes.
    let keywords =
        "SELECT quote_ident(word) FROM pg_get_keywords() WHERE NOT (catcode = 'C' AND word ~ '^json|^merge_action$')";
    for quoted in postgres.sql(&database, keywords).lines() {
        assert_eq!(quote_identifier(quoted.trim_matches('"')), quoted);
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_printed_expression_is_stored_as_its_original_is() {
    let postgres = Postgres::shared();
    let mut script = "CREATE SEQUENCE s; CREATE TABLE t (a text, n int, l int[], ts timestamptz);".to_owned();
    let spellings = crate::expressions::spellings();
    for (original, expr) in &spellings {
        for sql in [original.to_string(), expr.to_string()] {
            script += &format!("ALTER TABLE t ADD CHECK (({sql}) IS NULL);");
        }
    }
    script +=
        "SELECT to_json(pg_get_constraintdef(oid)) FROM pg_constraint WHERE conrelid = 't'::regclass ORDER BY oid";
    let output = postgres.sql(&postgres.create_database(), &script);
    let stored: Vec<&str> = output.lines().collect();
    assert_eq!(stored.len(), spellings.len() * 2);
    stored.chunks(2).for_each(|pair| assert_eq!(pair[0], pair[1]));
}

const TEXTS: [&str; 16] = [
    "",
    " ",
    "a",
    "A",
    "ab",
    "abab",
    "  a b  ",
    "xxaxx",
    "a,b,,c",
    "é",
    "Straße İ",
    "ΟΔΟΣ",
    "a\nb",
    "a%_\\",
    "12",
    "a-b@c.d",
];

fn texts(rng: &mut Rng) -> Expr {
    let text = Expr::string(*pick(rng, &TEXTS));
    match rng.usize(..8) {
        0 => text,
        1 => text.cast(DataType::Char(Some(6))),
        2 => text.cast(DataType::Varchar(None)),
        3 => Expr::Collate { expr: Box::new(text.cast(DataType::Text)), collation: "C".into() },
        _ => text.cast(DataType::Text),
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn functions_of_one_argument_agree_on_every_type() {
    let names = "lower upper length char_length character_length octet_length btrim md5 abs round floor ceil ceiling \
                 to_timestamp jsonb_typeof json_typeof cardinality num_nulls num_nonnulls";
    let (mut rng, mut cases) = (Rng::with_seed(7), Vec::new());
    for sample in samples() {
        let mut calls: Vec<Box<dyn Fn(Expr) -> Expr>> = Vec::new();
        for name in names.split_whitespace() {
            calls.push(Box::new(move |arg| Expr::function(name, vec![arg])));
        }
        for field in ["epoch", "milliseconds", "Second", "minute", "hour", "day"] {
            let args = move |arg| vec![Expr::string(field), arg];
            calls.push(Box::new(move |arg| Expr::function("date_trunc", args(arg))));
            calls.push(Box::new(move |arg| Expr::function("date_part", args(arg))));
            calls.push(Box::new(move |arg| Expr::Special { form: SpecialForm::Extract, args: args(arg) }));
        }
        for digits in [-3, -1, 0, 1, 4] {
            calls.push(Box::new(move |arg| Expr::function("round", vec![arg, Expr::integer(digits)])));
        }
        for call in calls {
            let first = call(typed_literal(&mut rng, &sample));
            match first.check(&[], None) {
                Ok(()) => cases.extend(sample.values.iter().take(12).map(|it| call(it.to_expr(&sample.data_type)))),
                Err(error) => cases.extend((!error.is_unsupported()).then_some(first)),
            }
        }
    }
    for name in names.split_whitespace() {
        cases.extend([Expr::Null, Expr::string("1.5")].map(|arg| Expr::function(name, vec![arg])));
    }
    compare(cases.into_iter().map(Case::select).collect(), |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn text_functions_agree() {
    use SpecialForm::*;
    let (mut rng, mut cases) = (Rng::with_seed(8), Vec::new());
    for _ in rounds(80) {
        let [a, b, c] = [(); 3].map(|()| texts(&mut rng));
        let part = Expr::string(*pick(&mut rng, &["", "a", ",", "ab", " x", "é"]));
        let [m, n] = [(); 2].map(|()| Expr::integer(rng.i64(-4..8)));
        let mut call =
            |name: &str, args: &[&Expr]| cases.push(Expr::function(name, args.iter().copied().cloned().collect()));
        ["lower", "upper", "ltrim", "rtrim", "length", "octet_length"].iter().for_each(|name| call(name, &[&a]));
        ["btrim", "ltrim", "rtrim", "strpos"].iter().for_each(|name| call(name, &[&a, &part]));
        ["left", "right", "substr", "substring"].iter().for_each(|name| call(name, &[&a, &m]));
        call("substr", &[&a, &m, &n]);
        call("replace", &[&a, &part, &b]);
        call("split_part", &[&a, &part, &m]);
        call("num_nonnulls", &[&a, &Expr::Null, &m]);
        let forms = [
            (TrimBoth, vec![c.clone()]),
            (TrimLeading, vec![c.clone(), part.clone()]),
            (TrimTrailing, vec![c.clone(), part.clone()]),
            (Position, vec![part, c.clone()]),
            (Substring, vec![c, m, n]),
        ];
        cases.extend(forms.map(|(form, args)| Expr::Special { form, args }));
    }
    compare(cases.into_iter().map(Case::select).collect(), |_, _| false);
}

/// Unicode 16 gave a second case to the letters that are left out, so C libraries differ on them.
#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn letter_case_and_classes_agree_beyond_ascii() {
    let letters: Vec<char> =
        ('\u{1}'..'\u{3100}').filter(|letter| !"\u{19b}\u{264}\u{1c89}\u{1c8a}".contains(*letter)).collect();
    let mut cases = Vec::new();
    for text in letters.chunks(16).map(|chunk| Expr::String(chunk.iter().collect())) {
        cases.extend(["lower", "upper"].map(|name| Expr::function(name, vec![text.clone()])));
    }
    let is_known = |expr: &Expr| expr.evaluate_as(&DataType::Boolean, &mut PureContext).is_ok();
    for pattern in [r"^\w+$", r"^\S+$", r"^\D+$"] {
        let matches = |text: String| Expr::binary(Expr::String(text), "~", Expr::string(pattern));
        let wide = ('\u{80}'..'\u{d7ff}').filter(|letter| *letter < '\u{3100}' || u32::from(*letter) % 50 == 0);
        let known: Vec<char> = wide.filter(|letter| is_known(&matches(letter.to_string()))).collect();
        cases.extend(known.chunks(100).map(|chunk| matches(chunk.iter().collect())));
    }
    compare(cases.into_iter().map(Case::select).collect(), |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn patterns_agree() {
    let like = ["%", "%", "_", "a", "A", "b", "\\%", "\\_", "\\\\", " ", "É", "!", "ß", "."];
    let regex: Vec<_> = r"a b A . . ^ $ * + ? *? | ( ) (a|b) (?:ab) {2} {1,} {0,1} { } ] [ - [a-c] [^a] [^A-Z] []a] [a-] [-a]
        [+--] [\w.] [\d-] [a\]] [[:alpha:]] [[:upper:]] [^[:space:]] [é-ü] \d \D \s \S \w \W \. \\ \n \A \Z é , @ x & ~ #"
        .split_whitespace()
        .collect();
    let (mut rng, mut cases) = (Rng::with_seed(9), Vec::new());
    let pattern =
        |rng: &mut Rng, pieces: &[&str]| Expr::String((0..rng.usize(..5)).map(|_| *pick(rng, pieces)).collect());
    for _ in rounds(600) {
        let (expr, negated) = (Box::new(texts(&mut rng)), rng.bool());
        let escape = (rng.usize(..4) == 0).then(|| Box::new(Expr::string(*pick(&mut rng, &["!", "", "a"]))));
        let kind = *pick(&mut rng, &[LikeKind::Like, LikeKind::ILike]);
        cases.push(Expr::Like { kind, expr, pattern: Box::new(pattern(&mut rng, &like)), escape, negated });
        let op = *pick(&mut rng, &["~~", "~~*", "!~~", "!~~*"]);
        cases.push(Expr::binary(texts(&mut rng), op, pattern(&mut rng, &like)));
        for op in ["~", "~", "~*", "!~", "!~*"] {
            cases.push(Expr::binary(texts(&mut rng), op, pattern(&mut rng, &regex)));
        }
    }
    let total = cases.len();
    cases.retain(|expr| expr.evaluate_as(&DataType::Boolean, &mut PureContext).is_ok());
    assert!(cases.len() * 3 > total * 2, "only {} of {total} patterns can be matched", cases.len());
    compare(cases.into_iter().map(Case::select).collect(), |_, _| false);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn json_operators_agree() {
    let documents = [
        r#" {"a": {"b" : [1.50, null]}, "b": "x\n\u00e9", "0": null, "c": 1, "c" :2e1 } "#,
        r#"[ "a", {"b":1,"a":2} , null,true]"#,
        "[]",
        r#""a""#,
        "1.0",
        "null",
    ];
    let names = ["a", "b", "c", "0", ""].map(Expr::string).into_iter();
    let keys: Vec<_> = names.chain((-5..5).map(Expr::integer)).chain([Expr::Null]).collect();
    let mut cases = Vec::new();
    for document in
        documents.iter().flat_map(|text| [DataType::Json, DataType::Jsonb].map(|to| Expr::string(*text).cast(to)))
    {
        for (key, op) in keys.iter().flat_map(|key| ["->", "->>", "?"].map(|op| (key, op))) {
            cases.push(Expr::binary(document.clone(), op, key.clone()));
            cases.push(Expr::binary(Expr::binary(document.clone(), "->", key.clone()), "->>", Expr::string("b")));
        }
    }
    compare(cases.into_iter().map(Case::select).collect(), |_, _| false);
}
