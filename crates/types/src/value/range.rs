//! Ranges and multiranges, checked and spelled as PostgreSQL prints them, so that `(1,3]` and `[2,4)` are one key.

use std::cmp::Ordering;
use std::fmt;

use super::error::{Result, overflow};
use super::{Notation, Value, ValueError, calendar, is_space, trim_space};
use crate::{DataType, OpaqueType};

pub(super) fn canonical(kind: OpaqueType, bound: &DataType, text: &str, notation: &Notation) -> Result<String> {
    let is_multi = kind.name().ends_with("multirange");
    let malformed = || {
        let example = if is_multi { "{[a,b),[c,d)}" } else { "[a,b)" };
        ValueError::bad_value(format!("malformed {} literal (write it as {example})", kind.name()), text)
    };
    let mut ranges = Vec::new();
    for written in Reader(text).whole(is_multi).ok_or_else(malformed)?.into_iter().flatten() {
        let read = |Bound { value, is_inclusive }: Bound<String>| {
            let value = value.map(|text| Value::read_unconstrained(bound, &text, notation)).transpose()?;
            Ok::<_, ValueError>(Bound { is_inclusive: is_inclusive && value.is_some(), value })
        };
        ranges.extend(Range { lower: read(written.lower)?, upper: read(written.upper)? }.normalized(bound)?);
    }
    let ranges: Vec<_> = merged(ranges).iter().map(ToString::to_string).collect();
    Ok(match ranges.first() {
        _ if is_multi => format!("{{{}}}", ranges.join(",")),
        Some(only) => only.clone(),
        None => "empty".to_owned(),
    })
}

struct Range<T> {
    lower: Bound<T>,
    upper: Bound<T>,
}

struct Bound<T> {
    /// `None` is unbounded.
    value: Option<T>,
    is_inclusive: bool,
}

impl Range<Value> {
    /// `None` if it is empty. A range of integers or dates becomes `[a,b)`.
    fn normalized(mut self, bound: &DataType) -> Result<Option<Self>> {
        if self.is_empty()? {
            return Ok(None);
        }
        for (end, is_inclusive) in [(&mut self.lower, true), (&mut self.upper, false)] {
            let next = match end.value {
                _ if end.is_inclusive == is_inclusive => continue,
                Some(Value::Integer(number)) => Value::checked_integer(number.checked_add(1), bound)?,
                Some(Value::Date(days)) if !calendar::is_infinite_date(days) => {
                    Value::Date(calendar::date(i64::from(days) + 1).map_err(|_| overflow(bound))?)
                }
                _ => continue,
            };
            *end = Bound { value: Some(next), is_inclusive };
        }
        Ok((!self.is_empty()?).then_some(self))
    }

    fn is_empty(&self) -> Result<bool> {
        match self.lower.compare(&self.upper) {
            Some(Ordering::Greater) => {
                Err(ValueError::invalid("a range's lower bound must not be above its upper bound"))
            }
            Some(Ordering::Equal) => Ok(!(self.lower.is_inclusive && self.upper.is_inclusive)),
            _ => Ok(false),
        }
    }
}

impl Bound<Value> {
    /// `None` if either is unbounded.
    fn compare(&self, other: &Self) -> Option<Ordering> {
        Some(self.value.as_ref()?.compare(other.value.as_ref()?))
    }

    /// Orders two lower bounds if `outward` is `Less`, and two upper bounds if it is `Greater`.
    fn order(&self, other: &Self, outward: Ordering) -> Ordering {
        let further = |a: bool, b: bool| if outward.is_gt() { a.cmp(&b) } else { b.cmp(&a) };
        match self.compare(other) {
            Some(order) => order.then(further(self.is_inclusive, other.is_inclusive)),
            None => further(self.value.is_none(), other.value.is_none()),
        }
    }
}

/// In order, with those that overlap or touch joined.
fn merged(mut ranges: Vec<Range<Value>>) -> Vec<Range<Value>> {
    ranges.sort_by(|a, b| a.lower.order(&b.lower, Ordering::Less));
    let mut merged: Vec<Range<Value>> = Vec::new();
    for next in ranges {
        let reaches = |last: &&mut Range<Value>| match last.upper.compare(&next.lower) {
            Some(Ordering::Less) => false,
            Some(Ordering::Equal) => last.upper.is_inclusive || next.lower.is_inclusive,
            _ => true,
        };
        match merged.last_mut().filter(reaches) {
            Some(last) if next.upper.order(&last.upper, Ordering::Greater).is_gt() => last.upper = next.upper,
            Some(_) => {}
            None => merged.push(next),
        }
    }
    merged
}

impl fmt::Display for Range<Value> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A space is the only special character that a number or a time can hold.
        let text = |bound: &Bound<Value>| match bound.value.as_ref().map(Value::to_string).unwrap_or_default() {
            text if text.contains(' ') => format!("\"{text}\""),
            text => text,
        };
        let (open, close) =
            (if self.lower.is_inclusive { '[' } else { '(' }, if self.upper.is_inclusive { ']' } else { ')' });
        write!(f, "{open}{},{}{close}", text(&self.lower), text(&self.upper))
    }
}

/// The text that is left.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    /// Each range, with `None` for `empty`.
    fn whole(mut self, is_multi: bool) -> Option<Vec<Option<Range<String>>>> {
        let mut ranges = Vec::new();
        if !is_multi {
            ranges.push(self.range()?);
        } else if !self.eat("{") {
            return None;
        }
        while is_multi && !self.eat("}") {
            (ranges.is_empty() || self.eat(",")).then_some(())?;
            ranges.push(self.range()?);
        }
        trim_space(self.0).is_empty().then_some(ranges)
    }

    fn eat(&mut self, expected: &str) -> bool {
        self.0 = self.0.trim_start_matches(is_space);
        let found = self.0.split_at_checked(expected.len()).filter(|(start, _)| start.eq_ignore_ascii_case(expected));
        found.map(|(_, rest)| self.0 = rest).is_some()
    }

    fn range(&mut self) -> Option<Option<Range<String>>> {
        if self.eat("empty") {
            return Some(None);
        }
        let is_inclusive = self.eat("[");
        (is_inclusive || self.eat("(")).then_some(())?;
        let ((lower, comma), (upper, close)) = (self.bound()?, self.bound()?);
        let lower = Bound { value: lower, is_inclusive };
        (comma == ',' && close != ',')
            .then_some(Some(Range { lower, upper: Bound { value: upper, is_inclusive: close == ']' } }))
    }

    /// A bound's text, and the character that ends it.
    fn bound(&mut self) -> Option<(Option<String>, char)> {
        let (mut text, mut is_quoted, mut chars) = (None::<String>, false, self.0.chars());
        loop {
            let character = match chars.next()? {
                end @ (',' | ')' | ']') if !is_quoted => {
                    self.0 = chars.as_str();
                    return Some((text, end));
                }
                '\\' => chars.next(),
                '"' if is_quoted && chars.as_str().starts_with('"') => chars.next(),
                '"' => {
                    is_quoted = !is_quoted;
                    None
                }
                other => Some(other),
            };
            text.get_or_insert_default().extend(character);
        }
    }
}
