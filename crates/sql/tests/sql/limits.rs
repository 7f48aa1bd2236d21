//! No input panics or overflows the stack, and what is too large is refused as such.

use metasrv_sql::{MAX_SCRIPT_BYTES, ProblemKind, Script, parse};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Parses on the stack of a tokio worker.
fn parse_on_small_stack(text: String) -> Script {
    std::thread::Builder::new().stack_size(2 << 20).spawn(move || parse(&text, "default")).unwrap().join().unwrap()
}

fn check(condition: &str) -> Script {
    parse_on_small_stack(format!("CREATE TABLE t (a int CHECK ({condition}))"))
}

fn kinds(script: &Script) -> Vec<ProblemKind> {
    script.problems.iter().map(|problem| problem.kind).collect()
}

#[test]
fn deep_expressions_are_refused() {
    let shapes = [
        ("- ", ""),
        ("NOT ", ""),
        ("f(", ")"),
        ("CAST(", " AS int)"),
        ("ARRAY[", "]"),
        ("CASE WHEN a THEN ", " END"),
        ("position(", " IN a)"),
        ("a IN (", ")"),
        ("a = ANY (", ")"),
        ("(", " + 1)"),
        ("", " + 1"),
        ("", "::int"),
        ("", " ISNULL"),
        ("", "[1]"),
        ("", " COLLATE c"),
    ];
    for (open, close) in shapes {
        assert_eq!(kinds(&check(&format!("{}a{}", open.repeat(10), close.repeat(10)))), [], "{open}a{close}");
        for depth in [40, 95, 1300, 2040, 10_000] {
            let script = check(&format!("{}a{}", open.repeat(depth), close.repeat(depth)));
            assert_eq!(kinds(&script), [ProblemKind::TooLarge], "{depth} times {open}a{close}");
        }
    }
}

#[test]
fn long_flat_lists_are_accepted() {
    assert_eq!(kinds(&check(&format!("a = 0{}", " OR a = 1".repeat(900)))), []);
    assert_eq!(kinds(&check(&format!("a IN (0{})", ", 1".repeat(10_000)))), []);
}

#[test]
fn a_long_chain_inside_an_unsupported_expression_is_refused() {
    let script = check(&format!("(a{}) IS NORMALIZED", " + a".repeat(2000)));
    assert_eq!(kinds(&script), [ProblemKind::Unsupported]);
}

#[test]
fn oversized_scripts_are_refused() {
    let texts =
        [" ".repeat(MAX_SCRIPT_BYTES + 1), "END;".repeat(100_001), format!("DROP TABLE t {}", ",".repeat(500_000))];
    for text in texts {
        assert_eq!(kinds(&parse_on_small_stack(text)), [ProblemKind::TooLarge]);
    }
}

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "'", "\"", "$$", "$a$", "$", "E'", "U&'", "x'", "\\", "\\u", "\\ud800", "\\x", "/*", "*/", "--", "\n", "\r\n", "\0", "é",
    "\u{feff}", "(", ")", "[", "]", ",", ".", ";", "::", ":", "-", "*", "~", "=", "{", "1", "1e", "99999999999999999999",
    " a ", " NOT ", " NULL ", " CASE ", " END ", " ANY ", " BETWEEN ", " SYMMETRIC ", " AND ", " IN ", " IS ", " interval ",
    " substring(", " FOR ", " FROM ", " OPERATOR(", " SELECT ", " BEGIN ATOMIC ", " OWNER TO ", " DEFAULT ",
];

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn noise_gets_positions_inside_the_text(
        start in prop::sample::select(&["", "CREATE TABLE t (a int DEFAULT ", "ALTER ", "INSERT INTO t VALUES (a "][..]),
        noise in prop::collection::vec(prop::sample::select(FRAGMENTS), 0..12),
    ) {
        let text = start.to_owned() + &noise.concat();
        let lines: Vec<_> = text.split('\n').collect();
        for problem in parse(&text, "default").problems {
            let line = lines[problem.line as usize - 1];
            prop_assert!((1..=line.chars().count() + 1).contains(&(problem.column as usize)), "{problem}");
        }
    }
}
