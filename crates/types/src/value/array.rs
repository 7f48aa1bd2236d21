//! Array values and their text form: `{1,2}`, `{{"a b",NULL},{c,d}}`, `[0:1]={1,2}`.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use super::error::{Result, check_size};
use super::{Notation, Value, ValueError, is_space, trim_space};
use crate::{DataType, OpaqueType};

/// PostgreSQL's own bound.
const DIMENSIONS: usize = 6;

/// An array of any number of dimensions. An empty array has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ArrayValue {
    /// The lower bound and length of each dimension.
    dimensions: Vec<(i32, usize)>,
    elements: Vec<Value>,
    /// `box` values hold commas, so their arrays use semicolons.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    semicolons: bool,
}

fn uses_semicolons(element: &DataType) -> bool {
    *element == DataType::Opaque(OpaqueType::Box)
}

/// Collects elements, stopping once they are too large together.
fn collect_bounded(elements: impl Iterator<Item = Result<Value>>) -> Result<Vec<Value>> {
    let mut bytes = 0;
    let checked = elements.map(|element| {
        let element = element?;
        bytes += element.heap_bytes();
        check_size(bytes).map(|()| element)
    });
    checked.collect()
}

impl ArrayValue {
    /// The elements, with the last dimension varying fastest.
    pub fn elements(&self) -> &[Value] {
        &self.elements
    }

    pub(super) fn dimensions(&self) -> &[(i32, usize)] {
        &self.dimensions
    }

    /// What `ARRAY[...]` builds from scalars.
    pub(crate) fn list(element: &DataType, elements: impl Iterator<Item = Result<Value>>) -> Result<Self> {
        let elements = collect_bounded(elements)?;
        let dimensions = if elements.is_empty() { Vec::new() } else { vec![(1, elements.len())] };
        Ok(Self { dimensions, elements, semicolons: uses_semicolons(element) })
    }

    /// What `ARRAY[...]` builds from arrays: one more dimension.
    pub(crate) fn stack(rows: impl Iterator<Item = Result<Value>>) -> Result<Self> {
        let as_array = |row| if let Value::Array(array) = row { *array } else { Self::default() };
        let rows: Vec<Self> = collect_bounded(rows)?.into_iter().map(as_array).collect();
        let Some(first) = rows.iter().find(|row| !row.elements.is_empty()) else { return Ok(Self::default()) };
        if first.dimensions.len() == DIMENSIONS || rows.iter().any(|row| row.dimensions != first.dimensions) {
            let message = format!("the arrays inside an array must have the same dimensions, {DIMENSIONS} at most");
            return Err(ValueError::invalid(message));
        }
        let (dimensions, semicolons) = ([&[(1, rows.len())], &first.dimensions[..]].concat(), first.semicolons);
        Ok(Self { dimensions, elements: rows.into_iter().flat_map(|row| row.elements).collect(), semicolons })
    }

    /// Turns each element into one of type `element`.
    pub fn try_map(self, element: &DataType, map: impl FnMut(Value) -> Result<Value>) -> Result<Self> {
        let elements = collect_bounded(self.elements.into_iter().map(map))?;
        Ok(Self { dimensions: self.dimensions, elements, semicolons: uses_semicolons(element) })
    }

    pub(super) fn parse(element: &DataType, text: &str, notation: &Notation) -> Result<Self> {
        let semicolons = uses_semicolons(element);
        let mut reader = Reader { rest: text, delimiter: if semicolons { ';' } else { ',' }, texts: Vec::new() };
        let dimensions =
            reader.read().ok_or_else(|| ValueError::bad_value("malformed array literal (write it as {a,b})", text))?;
        let parse = |text: Option<String>| {
            text.map_or(Ok(Value::Null), |text| Value::read_unconstrained(element, &text, notation))
        };
        Ok(Self { dimensions, elements: collect_bounded(reader.texts.into_iter().map(parse))?, semicolons })
    }

    fn write_level(&self, f: &mut fmt::Formatter<'_>, level: usize, elements: &[Value]) -> fmt::Result {
        let delimiter = if self.semicolons { ';' } else { ',' };
        let Some((_, length)) = self.dimensions.get(level) else {
            return elements.iter().try_for_each(|element| write_element(f, element, delimiter));
        };
        f.write_char('{')?;
        for (index, chunk) in elements.chunks((elements.len() / length.max(&1)).max(1)).enumerate() {
            if index > 0 {
                f.write_char(delimiter)?;
            }
            self.write_level(f, level + 1, chunk)?;
        }
        f.write_char('}')
    }
}

impl fmt::Display for ArrayValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.elements.is_empty() {
            return f.write_str("{}");
        }
        if self.dimensions.iter().any(|(lower, _)| *lower != 1) {
            for (lower, length) in &self.dimensions {
                write!(f, "[{lower}:{}]", i128::from(*lower) + *length as i128 - 1)?;
            }
            f.write_char('=')?;
        }
        self.write_level(f, 0, &self.elements)
    }
}

fn write_element(f: &mut fmt::Formatter<'_>, element: &Value, delimiter: char) -> fmt::Result {
    let Some(text) = element.to_text() else { return f.write_str("NULL") };
    let special = |c| c == delimiter || is_space(c) || matches!(c, '"' | '\\' | '{' | '}');
    if text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(special) {
        write!(f, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
    } else {
        f.write_str(&text)
    }
}

struct Reader<'a> {
    rest: &'a str,
    delimiter: char,
    texts: Vec<Option<String>>,
}

impl Reader<'_> {
    /// Reads the whole input and returns its dimensions.
    fn read(&mut self) -> Option<Vec<(i32, usize)>> {
        let mut declared = Vec::new();
        while self.eat('[') {
            let (bounds, rest) = self.rest.split_once(']')?;
            let (lower, upper) = bounds.split_once(':').unwrap_or(("1", bounds));
            let (lower, upper) = (lower.parse::<i32>().ok()?, upper.parse::<i32>().ok()?.checked_add(1)?);
            declared.push((lower, usize::try_from(upper.checked_sub(lower)?).ok()?));
            self.rest = rest;
        }
        if !(declared.is_empty() || self.eat('=')) || !self.eat('{') {
            return None;
        }
        let lengths = self.read_level(1)?;
        if declared.is_empty() {
            declared = lengths.iter().map(|length| (1, *length)).collect();
        }
        let matches = declared.iter().map(|(_, length)| length).eq(&lengths);
        (matches && trim_space(self.rest).is_empty()).then_some(declared)
    }

    fn eat(&mut self, expected: char) -> bool {
        self.rest = self.rest.trim_start_matches(is_space);
        self.rest.strip_prefix(expected).map(|rest| self.rest = rest).is_some()
    }

    /// Reads from after a `{` to its `}`, and returns the lengths of that level and those inside it.
    fn read_level(&mut self, depth: usize) -> Option<Vec<usize>> {
        if self.eat('}') {
            return (depth == 1).then(Vec::new);
        }
        let (mut count, mut inner) = (0, None);
        loop {
            let lengths = match self.eat('{') {
                true if depth == DIMENSIONS => return None,
                true => self.read_level(depth + 1)?,
                false => self.read_element().map(|()| Vec::new())?,
            };
            if *inner.get_or_insert_with(|| lengths.clone()) != lengths {
                return None;
            }
            count += 1;
            if !self.eat(self.delimiter) {
                return self.eat('}').then(|| [vec![count], lengths].concat());
            }
        }
    }

    fn read_element(&mut self) -> Option<()> {
        let quoted = self.eat('"');
        let (mut text, mut kept, mut escaped) = (String::new(), 0, false);
        let mut chars = self.rest.chars();
        loop {
            self.rest = chars.as_str();
            match chars.next()? {
                '\\' => {
                    text.push(chars.next()?);
                    (kept, escaped) = (text.len(), true);
                }
                '"' if quoted => {
                    self.rest = chars.as_str();
                    break;
                }
                '"' | '{' if !quoted => return None,
                c if !quoted && (c == '}' || c == self.delimiter) => break,
                c => {
                    text.push(c);
                    kept = if quoted || !is_space(c) { text.len() } else { kept };
                }
            }
        }
        text.truncate(kept);
        let bare = !quoted && !escaped;
        if bare && text.is_empty() {
            return None;
        }
        self.texts.push((!(bare && text.eq_ignore_ascii_case("null"))).then_some(text));
        Some(())
    }
}
