//! Sample types and values, and seeded random inputs and expressions built from them.

use std::sync::Arc;

use fastrand::Rng;
use metasrv_types::*;

/// 2024-03-01 12:34:56.789 UTC.
pub const NOW_MICROS: i64 = 1_709_296_496_789_000;

/// A fixed clock, and one counter for all sequences.
#[derive(Default)]
pub struct Context {
    pub drawn: i64,
}

impl EvalContext for Context {
    fn now(&mut self) -> Result<i64, ValueError> {
        Ok(NOW_MICROS)
    }

    fn nextval(&mut self, _: &QualifiedName) -> Result<i64, ValueError> {
        self.drawn += 1;
        Ok(self.drawn)
    }

    fn random_uuid(&mut self) -> Result<[u8; 16], ValueError> {
        Ok([0xff; 16])
    }
}

pub fn mood(labels: &[&str]) -> DataType {
    let labels = labels.iter().map(|label| label.to_string()).collect();
    DataType::Enum(Arc::new(EnumRef { id: EnumId(1), name: "mood".parse().unwrap(), labels }))
}

/// Reads a type as `format_type` prints it.
pub fn data_type(text: &str) -> DataType {
    if let Some(element) = text.strip_suffix("[]") {
        return data_type(element).array();
    }
    let (head, rest) = text.split_once('(').unwrap_or((text, ")"));
    let (modifiers, tail) = rest.split_once(')').unwrap();
    let modifiers: Vec<i64> = modifiers.split_terminator(',').map(|number| number.parse().unwrap()).collect();
    match text {
        "public.mood" => mood(&["sad", "ok", "happy"]),
        _ => DataType::builtin(&format!("{head}{tail}"), &modifiers).unwrap().unwrap(),
    }
}

pub fn value(type_text: &str, text: &str) -> Value {
    Value::parse(&data_type(type_text), text).unwrap()
}

/// Operands on which metasrv and PostgreSQL differ. PostgreSQL can compare a date beyond the last timestamp with a
/// timestamp, and it overflows silently in arithmetic on the last timestamp and the longest interval.
const EXTREMES: [&str; 3] = ["5874897-12-31", "294276-12-31 23:59:59.999999", "2562047788:00:54.775807"];

pub struct Sample {
    pub data_type: DataType,
    pub inputs: Vec<String>,
    /// The inputs that parse, without the `EXTREMES`.
    pub values: Vec<Value>,
}

pub fn samples() -> Vec<Sample> {
    let text = include_str!("samples.txt").replace("\r\n", "\n").replace("\n  |", " |");
    let sample = |line: &str| {
        let (name, inputs) = line.split_once(": ").unwrap();
        let data_type = data_type(name);
        let inputs: Vec<String> = inputs.split(" | ").map(|input| input.replace("(empty)", "")).collect();
        let ordinary = inputs.iter().filter(|input| !EXTREMES.contains(&input.as_str()));
        let values = ordinary.filter_map(|input| Value::parse(&data_type, input).ok()).collect();
        Sample { data_type, inputs, values }
    };
    text.lines().filter(|line| !line.starts_with('#')).map(sample).collect()
}

pub fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// Drops, inserts or replaces a few characters.
pub fn mutate(rng: &mut Rng, text: &str) -> String {
    let alphabet: Vec<char> = "0011225599 -+.:/,eETxé\"\\{}[]".chars().collect();
    let mut chars: Vec<char> = text.chars().collect();
    for _ in 0..rng.usize(1..3) {
        let at = rng.usize(..=chars.len());
        let end = chars.len().min(at + rng.usize(..2));
        let insert = (rng.usize(..4) > 0).then(|| *pick(rng, &alphabet));
        chars.splice(at..end, insert);
    }
    chars.into_iter().collect()
}

pub const OPERATORS: [&str; 12] = ["+", "-", "*", "/", "%", "=", "<>", "<", "<=", ">", ">=", "||"];

pub fn typed_literal(rng: &mut Rng, sample: &Sample) -> Expr {
    pick(rng, &sample.values).to_expr(&sample.data_type)
}

/// An expression over a few neighbouring sample types, so that it often type-checks.
pub fn expression(rng: &mut Rng, samples: &[Sample]) -> Expr {
    let start = rng.usize(..samples.len());
    let end = samples.len().min(start + rng.usize(1..5));
    let depth = rng.u32(1..4);
    Generator { rng, samples: &samples[start..end] }.any(depth)
}

struct Generator<'a> {
    rng: &'a mut Rng,
    samples: &'a [Sample],
}

impl Generator<'_> {
    fn any(&mut self, depth: u32) -> Expr {
        if self.rng.usize(..3) == 0 { self.condition(depth) } else { self.scalar(depth) }
    }

    fn leaf(&mut self) -> Expr {
        let sample = pick(self.rng, self.samples);
        match self.rng.usize(..12) {
            0 => Expr::Null,
            1 | 2 => Expr::String(pick(self.rng, &sample.values).to_string()),
            3 => Expr::Number(pick(self.rng, &["0", "-1", "2", "1.5", "-2147483648", "3000000000", "1e2"]).to_string()),
            _ => typed_literal(self.rng, sample),
        }
    }

    fn list(&mut self, depth: u32) -> Vec<Expr> {
        (0..self.rng.usize(1..4)).map(|_| self.scalar(depth)).collect()
    }

    fn boxed(&mut self, depth: u32) -> Box<Expr> {
        Box::new(self.scalar(depth))
    }

    fn scalar(&mut self, depth: u32) -> Expr {
        let Some(below) = depth.checked_sub(1) else { return self.leaf() };
        match self.rng.usize(..12) {
            0 | 1 => Expr::binary(self.scalar(below), *pick(self.rng, &OPERATORS[..5]), self.scalar(below)),
            2 => self.scalar(below).cast(pick(self.rng, self.samples).data_type.clone()),
            3 => Expr::function(*pick(self.rng, &["coalesce", "greatest", "least"]), self.list(below)),
            4 => Expr::function("nullif", vec![self.scalar(below), self.scalar(below)]),
            5 => Expr::Case {
                operand: None,
                branches: vec![(self.condition(below), self.scalar(below))],
                otherwise: self.rng.bool().then(|| self.boxed(below)),
            },
            6 => Expr::Case {
                operand: Some(self.boxed(below)),
                branches: vec![(self.scalar(below), self.scalar(below))],
                otherwise: Some(self.boxed(below)),
            },
            7 => Expr::Array(self.list(below)),
            // A parser folds the sign into a number.
            8 => match self.scalar(below) {
                number @ Expr::Number(_) => number,
                expr => Expr::Unary { op: "-".into(), expr: Box::new(expr) },
            },
            _ => self.leaf(),
        }
    }

    fn condition(&mut self, depth: u32) -> Expr {
        let negated = self.rng.bool();
        let Some(below) = depth.checked_sub(1) else {
            return pick(self.rng, &[Expr::Null, Expr::Boolean(true), Expr::Boolean(false)]).clone();
        };
        let op = pick(self.rng, &OPERATORS[5..11]).to_string();
        match self.rng.usize(..10) {
            0 => Expr::And(vec![self.condition(below), self.condition(below)]),
            1 => Expr::Or(vec![self.condition(below), self.condition(below)]),
            2 => Expr::Not(Box::new(self.condition(below))),
            3 => {
                let test = *pick(self.rng, &[IsTest::Null, IsTest::True, IsTest::False, IsTest::Unknown]);
                Expr::Is { expr: Box::new(self.any(below)), test, negated }
            }
            4 => Expr::Distinct { left: self.boxed(below), right: self.boxed(below), negated },
            5 => Expr::In { expr: self.boxed(below), list: self.list(below), negated },
            6 => {
                let (expr, low, high) = (self.boxed(below), self.boxed(below), self.boxed(below));
                Expr::Between { expr, low, high, negated, symmetric: self.rng.bool() }
            }
            7 => {
                let array = Box::new(Expr::Array(self.list(below)));
                Expr::Quantified { op, left: self.boxed(below), array, all: negated }
            }
            _ => Expr::binary(self.scalar(below), op, self.scalar(below)),
        }
    }
}
