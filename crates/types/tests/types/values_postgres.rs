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
    let mut differences = Vec::new();
    for ((ours, case), line) in cases.iter().zip(output.lines()) {
        let theirs: String = serde_json::from_str(line).unwrap();
        if *ours != theirs && !excused(ours, &theirs) {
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
    compare(rounds(4000).map(|_| Case::select(generate::expression(&mut rng, &samples))).collect(), |_, _| false);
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

    for quoted in postgres.sql(&database, "SELECT quote_ident(word) FROM pg_get_keywords()").lines() {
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
