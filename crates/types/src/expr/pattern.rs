//! `LIKE`, `ILIKE` and regular expressions, with constant patterns.
//!
//! A pattern is translated piece by piece into the syntax of `regex_lite`, which matches in linear time. Only pieces
//! that mean the same in PostgreSQL are translated: no back references, lookaround, word boundaries or embedded options.

use std::iter::Peekable;
use std::str::Chars;

use regex_lite::{Regex, RegexBuilder};

use super::bind::{Binder, Operand, UNEVALUATED};
use super::collation::Locale;
use super::evaluate::Node;
use crate::limits::MAX_PATTERN_BYTES;
use crate::value::error::{Result, excerpt};
use crate::{DataType, OpaqueType, Value, ValueError};

/// What is a letter in every UTF-8 locale: Latin, Greek and Cyrillic letters, kana, Han and Hangul.
const LETTERS: [(char, char); 10] = [
    ('À', 'Ö'),
    ('Ø', 'ö'),
    ('ø', 'ɏ'),
    ('Α', 'Ρ'),
    ('Σ', 'ώ'),
    ('Ѐ', 'ҁ'),
    ('ぁ', 'ゖ'),
    ('ァ', 'ヺ'),
    ('一', '龥'),
    ('가', '힣'),
];
/// PostgreSQL's limit for `{m,n}`.
const MAX_REPEATS: u32 = 255;

/// The part of a pattern that cannot be translated.
type Untranslated = &'static str;
const NEEDS_LOCALE: Untranslated = "letter case and character classes";
/// Picks out the characters whose class depends on the version of the C library.
type Doubt = fn(char) -> bool;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Like,
    Regex,
}

/// The syntax of an operator, whether it ignores case, and whether it is negated. pg_dump writes `LIKE` as `~~`.
pub(super) fn of_operator(op: &str) -> Option<(Syntax, bool, bool)> {
    let positive = op.strip_prefix('!').unwrap_or(op);
    let syntax = match positive.strip_suffix('*').unwrap_or(positive) {
        "~~" => Syntax::Like,
        "~" => Syntax::Regex,
        _ => return None,
    };
    Some((syntax, op.ends_with('*'), op.starts_with('!')))
}

#[derive(Clone, Debug)]
pub(super) struct Pattern {
    regex: Regex,
    /// For `ILIKE`, which matches the text in lower case.
    lowers: Option<Locale>,
    /// Characters outside ASCII that one of its classes holds in some versions of the C library, and not in others.
    doubts: Vec<Doubt>,
}

impl Pattern {
    pub(super) fn matches(&self, text: &str) -> Result<bool> {
        if text.chars().any(|letter| !letter.is_ascii() && self.doubts.iter().any(|is_in_doubt| is_in_doubt(letter))) {
            return Err(ValueError::unsupported("a character class on a character whose class depends on the locale"));
        }
        Ok(self.lowers.map_or_else(|| self.regex.is_match(text), |locale| self.regex.is_match(&locale.lower(text))))
    }

    fn like(pattern: &str, escape: Option<char>, lowers: Option<Locale>) -> Result<Self, Untranslated> {
        let (mut letters, mut source) = (pattern.chars(), "^".to_owned());
        let plain = |letter: char| match lowers {
            Some(locale) => locale.lower(&letter.to_string()).chars().map(literal).collect(),
            None => literal(letter),
        };
        while let Some(letter) = letters.next() {
            source += &match letter {
                _ if Some(letter) == escape => plain(letters.next().ok_or("an escape character at the end")?),
                '%' => ".*".to_owned(),
                '_' => ".".to_owned(),
                _ => plain(letter),
            };
        }
        Ok(Self { regex: compile(&(source + "$"), false)?, lowers, doubts: Vec::new() })
    }

    fn regex(pattern: &str, ignores_case: bool, locale: Option<Locale>) -> Result<Self, Untranslated> {
        if ignores_case && !pattern.is_ascii() {
            return Err("ignoring the case of characters outside ASCII");
        }
        let mut translator = Translator { rest: pattern.chars().peekable(), locale, doubts: Vec::new() };
        let regex = compile(&translator.translate()?, ignores_case)?;
        Ok(Self { regex, lowers: None, doubts: translator.doubts })
    }
}

fn compile(source: &str, ignores_case: bool) -> Result<Regex, Untranslated> {
    let mut builder = RegexBuilder::new(source);
    builder.dot_matches_new_line(true).case_insensitive(ignores_case).size_limit(MAX_PATTERN_BYTES);
    builder.build().map_err(|_| "unbalanced, reversed or too many parts")
}

fn literal(letter: char) -> String {
    format!("\\x{{{:x}}}", u32::from(letter))
}

struct Translator<'a> {
    rest: Peekable<Chars<'a>>,
    locale: Option<Locale>,
    doubts: Vec<Doubt>,
}

impl Translator<'_> {
    fn translate(&mut self) -> Result<String, Untranslated> {
        let (mut source, mut follows_atom) = (String::new(), false);
        while let Some(letter) = self.rest.next() {
            let (piece, is_atom) = match letter {
                '*' | '+' | '?' | '{' if !follows_atom => return Err("a quantifier with nothing to repeat"),
                '*' | '+' | '?' | '{' => (self.quantifier(letter)?, false),
                '(' if self.takes('?') && !self.takes(':') => return Err("lookaround or embedded options"),
                '(' => ("(?:".to_owned(), false),
                '^' | '$' | '|' => (letter.to_string(), false),
                ')' | '.' => (letter.to_string(), true),
                '[' => (self.bracket()?, true),
                '\\' if self.takes('A') => ("^".to_owned(), false),
                '\\' if self.takes('Z') => ("$".to_owned(), false),
                '\\' => match self.rest.next_if(|letter| "dswDSW".contains(*letter)) {
                    Some(class) if class.is_lowercase() => (format!("[{}]", self.class(&class.to_string())?), true),
                    Some(class) => (format!("[^{}]", self.class(&class.to_lowercase().to_string())?), true),
                    None => (literal(self.escaped()?), true),
                },
                _ => (literal(letter), true),
            };
            source += &piece;
            follows_atom = is_atom;
        }
        Ok(source)
    }

    fn takes(&mut self, letter: char) -> bool {
        self.rest.next_if_eq(&letter).is_some()
    }

    fn until(&mut self, end: char) -> Result<String, Untranslated> {
        let text = std::iter::from_fn(|| self.rest.next_if(|letter| *letter != end)).collect();
        if self.takes(end) { Ok(text) } else { Err("an unclosed bracket") }
    }

    fn quantifier(&mut self, first: char) -> Result<String, Untranslated> {
        let mut piece = first.to_string();
        if first == '{' {
            let bounds = self.until('}')?;
            let is_count = |text: &str| {
                text.bytes().all(|byte| byte.is_ascii_digit()) && text.parse().is_ok_and(|n: u32| n <= MAX_REPEATS)
            };
            let (least, most) = bounds.split_once(',').unwrap_or((&bounds, ""));
            if !is_count(least) || !(most.is_empty() || is_count(most)) {
                return Err("braces that are not a bound up to 255");
            }
            piece = format!("{{{bounds}}}");
        }
        // Whether it is greedy changes where the text matches, but not whether it does.
        self.takes('?');
        Ok(piece)
    }

    /// The character that a backslash and what follows it stand for.
    fn escaped(&mut self) -> Result<char, Untranslated> {
        match self.rest.next() {
            Some('n') => Ok('\n'),
            Some('r') => Ok('\r'),
            Some('t') => Ok('\t'),
            Some(letter) if letter.is_ascii_punctuation() || letter == ' ' => Ok(letter),
            _ => Err("a back reference, a word boundary or another such escape"),
        }
    }

    fn bracket(&mut self) -> Result<String, Untranslated> {
        let (negation, mut items) = (if self.takes('^') { "^" } else { "" }, String::new());
        loop {
            let first = match self.rest.next().ok_or("an unclosed bracket")? {
                ']' if !items.is_empty() => return Ok(format!("[{negation}{items}]")),
                '[' if self.takes('.') || self.takes('=') => return Err("a collating element"),
                '[' if self.takes(':') => {
                    let name = self.until(']')?;
                    items += &self.class(name.strip_suffix(':').filter(|name| name.len() > 1).unwrap_or_default())?;
                    continue;
                }
                '\\' => match self.rest.next_if(|letter| "dsw".contains(*letter)) {
                    Some(class) => {
                        items += &self.class(&class.to_string())?;
                        continue;
                    }
                    None => self.escaped()?,
                },
                '-' if !items.is_empty() && self.rest.peek() != Some(&']') => return Err("a range with no start"),
                letter => letter,
            };
            items += &literal(first);
            if self.rest.clone().nth(1) != Some(']') && self.takes('-') {
                let last = match self.rest.next() {
                    Some('\\') => self.escaped()?,
                    Some('[') | None => return Err("a range with no end"),
                    Some(letter) => letter,
                };
                items += &format!("-{}", literal(last));
            }
        }
    }

    /// The members of a class, as they stand between brackets.
    fn class(&mut self, name: &str) -> Result<String, Untranslated> {
        let rare_letter: Doubt = |letter| !LETTERS.iter().any(|(a, z)| (*a..=*z).contains(&letter));
        let (ascii, has_letters, doubt): (_, _, Option<Doubt>) = match name {
            "d" | "digit" => ("0-9", false, None),
            "xdigit" => ("0-9A-Fa-f", false, None),
            "s" | "space" => (r"\x20\x09-\x0d", false, Some(|space| space.is_whitespace() || space == '\u{180e}')),
            "lower" => ("a-z", false, Some(|_| true)),
            "upper" => ("A-Z", false, Some(|_| true)),
            "alpha" => ("A-Za-z", true, Some(rare_letter)),
            "alnum" => ("0-9A-Za-z", true, Some(rare_letter)),
            "w" => ("0-9A-Za-z_", true, Some(rare_letter)),
            _ => return Err("this character class"),
        };
        if self.locale.ok_or(NEEDS_LOCALE)? == Locale::Ascii {
            return Ok(ascii.to_owned());
        }
        self.doubts.extend(doubt);
        let letters = LETTERS.iter().filter(|_| has_letters).map(|(first, last)| format!("{first}-{last}"));
        Ok(ascii.to_owned() + &letters.collect::<String>())
    }
}

impl<'a> Binder<'a> {
    /// The operands are the text, the pattern, and for `LIKE` perhaps its `ESCAPE`.
    pub(super) fn pattern_match(
        &mut self,
        name: &str,
        (syntax, ignores_case): (Syntax, bool),
        mut operands: Vec<Operand<'a>>,
    ) -> Result<Node> {
        let odd = operands.iter().filter_map(Operand::data_type).find(|data_type| !data_type.is_string());
        match odd {
            None => {}
            Some(other)
                if syntax == Syntax::Regex || matches!(other, DataType::Bytea | DataType::Opaque(OpaqueType::Name)) =>
            {
                self.unsupported(format!("{name} on {other}"), None);
                return Ok(UNEVALUATED);
            }
            Some(other) => return Err(ValueError::invalid(format!("{name} needs text, not {other}; add a cast"))),
        }
        let text = match operands.remove(0) {
            // The padding of a char(n) takes part in the match.
            Operand::Typed(node, _) => node,
            untyped => self.implicit(untyped, &DataType::Text)?,
        };
        let mut constants = Vec::new();
        for operand in operands {
            let node = self.implicit(operand, &DataType::Text)?;
            match self.fold(node) {
                Some(Value::Text(constant)) => constants.push(constant),
                Some(_) => return Ok(Node::Constant(Value::Null)),
                None => {
                    self.unsupported(format!("{name} with a pattern that is not a constant"), None);
                    return Ok(UNEVALUATED);
                }
            }
        }
        let (source, escape, locale) = (&constants[0], constants.get(1).map_or("\\", |it| it), self.collation.locale());
        let pattern = match syntax {
            _ if ignores_case && locale.is_none() => Err(NEEDS_LOCALE),
            Syntax::Like if escape.chars().nth(1).is_some() => Err("an escape of several characters"),
            Syntax::Like => Pattern::like(source, escape.chars().next(), locale.filter(|_| ignores_case)),
            Syntax::Regex => Pattern::regex(source, ignores_case, locale),
        };
        Ok(pattern.map(|pattern| Node::Match(Box::new(pattern), Box::new(text))).unwrap_or_else(|part| {
            let what = format!("the pattern {}, with {part}", excerpt(source));
            self.unsupported(if part == NEEDS_LOCALE { self.collation.rules_out(&what) } else { what }, None);
            UNEVALUATED
        }))
    }
}
