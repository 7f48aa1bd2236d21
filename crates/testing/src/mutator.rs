//! Seeded damage to valid input, for the tests that demand an answer and never a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use serde_json::{Value, json};

/// Deeper than any parser's limit, and than a thread's stack if one had no limit.
const DEEP: usize = 20_000;
#[rustfmt::skip]
const SNIPPETS: &[&str] = &[
    "", "\"", "'", "\\", "\\u0000", "\\ud800", "\0", "\n", "é", "語", "\u{feff}", "(", ")", "[", "]", "{", "}", ",", ".", ":", ";",
    "-", "-1", "0", "1e999", "2147483648", "9223372036854775807", "18446744073709551616", "null", " NULL ", "$$", "/*", "::",
];

/// Says its seed if the test fails while it is in use.
pub struct Mutator {
    seed: u64,
    random: Rng,
}

impl Mutator {
    /// One for each of the first `count` seeds, or fifty times as many in a long run.
    pub fn seeds(count: u64) -> impl Iterator<Item = Self> {
        (0..if crate::long() { 50 * count } else { count }).map(|seed| Self { seed, random: Rng::with_seed(seed) })
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.random.usize(..items.len())]
    }

    /// Replaces a few stretches with noise or with other stretches, cuts the end off, or repeats a bit very often.
    pub fn bytes(&mut self, intact: &[u8]) -> Vec<u8> {
        let mut bytes = intact.to_vec();
        for _ in 0..self.random.usize(1..3) {
            let (place, source) = (self.stretch(bytes.len()), self.stretch(intact.len()));
            let new = match self.random.u32(..40) {
                0 => intact[source].repeat(DEEP),
                1..4 => {
                    bytes.truncate(place.start);
                    continue;
                }
                4..14 => intact[source].to_vec(),
                14..22 => place.clone().map(|_| self.random.u8(..)).collect(),
                _ => self.pick(SNIPPETS).as_bytes().to_vec(),
            };
            bytes.splice(place, new);
        }
        bytes
    }

    pub fn text(&mut self, intact: &str) -> String {
        String::from_utf8_lossy(&self.bytes(intact.as_bytes())).into_owned()
    }

    /// Drops, repeats or replaces one word, which leaves a statement valid more often than [`Self::text`] does.
    pub fn words(&mut self, intact: &str) -> String {
        let mut words: Vec<_> = intact.split_inclusive([' ', '(', ',']).collect();
        if words.is_empty() || self.random.u32(..3) == 0 {
            return self.text(intact);
        }
        let (at, other) = (self.random.usize(..words.len()), *self.pick(&words));
        match self.random.u32(..3) {
            0 => drop(words.remove(at)),
            1 => words.insert(at, other),
            _ => words[at] = other,
        }
        words.concat()
    }

    /// Damages one line of JSON Lines, mostly so that it is still JSON and reaches the code behind the parser.
    pub fn json(&mut self, intact: &str) -> String {
        let mut lines: Vec<String> = intact.split('\n').map(str::to_owned).collect();
        let line = self.random.usize(..lines.len());
        let Some(mut document) = serde_json::from_str(&lines[line]).ok().filter(|_| self.random.u32(..4) > 0) else {
            return self.text(intact);
        };
        let mut pointers = Vec::new();
        list_nodes(&document, String::new(), &mut pointers);
        let other = document.pointer(self.pick(&pointers).as_str()).cloned().unwrap_or_default();
        if let Some(node) = document.pointer_mut(self.pick(&pointers).as_str()) {
            self.damage(node, other);
        }
        lines[line] = document.to_string();
        lines.join("\n")
    }

    fn damage(&mut self, node: &mut Value, other: Value) {
        match node {
            _ if self.random.u32(..5) == 0 => *node = other,
            Value::Number(_) => {
                let edges =
                    json!([0, 1, 2, -1, 255, 65_535, i32::MIN, i32::MAX, u32::MAX, i64::MIN, i64::MAX, u64::MAX]);
                *node = edges[self.random.usize(..12)].clone();
            }
            Value::Bool(flag) => *flag = !*flag,
            Value::String(text) => *text = self.text(text),
            Value::Array(items) if !items.is_empty() => match items.remove(self.random.usize(..items.len())) {
                item if self.random.bool() => items.extend([item.clone(), item]),
                _ => {}
            },
            Value::Object(fields) => {
                let name = fields.keys().nth(self.random.usize(..=fields.len())).cloned();
                fields.retain(|kept, _| Some(kept) != name.as_ref());
            }
            _ => *node = other,
        }
    }

    fn stretch(&mut self, length: usize) -> std::ops::Range<usize> {
        let start = self.random.usize(..=length);
        start..length.min(start + self.random.usize(..6))
    }
}

impl Drop for Mutator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the mutator's seed was {}", self.seed);
        }
    }
}

fn list_nodes(node: &Value, pointer: String, pointers: &mut Vec<String>) {
    let children: Vec<(String, &Value)> = match node {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(name, field)| (name.replace('/', "~1"), field)).collect(),
        _ => Vec::new(),
    };
    for (step, child) in children {
        list_nodes(child, format!("{pointer}/{step}"), pointers);
    }
    pointers.push(pointer);
}

/// Runs `case` for each seed. It makes its input, and then what reads it, which says whether it was accepted.
pub fn survives<R: FnOnce(&str) -> bool>(seeds: u64, mut case: impl FnMut(&mut Mutator) -> (String, R)) {
    let (mut accepted, mut panics) = (0, Vec::new());
    for mut mutator in Mutator::seeds(seeds) {
        let (input, read) = case(&mut mutator);
        match catch_unwind(AssertUnwindSafe(|| read(&input))) {
            Ok(was_accepted) => accepted += u64::from(was_accepted),
            Err(_) => panics.push(input.chars().take(2000).collect::<String>()),
        }
    }
    assert!(panics.is_empty(), "{} inputs panic:\n{}", panics.len(), panics.join("\n"));
    assert!(accepted > seeds / 50, "only {accepted} inputs got past the first check");
}
