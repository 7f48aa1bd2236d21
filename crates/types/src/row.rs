//! Fits rows to a table's columns. Every engine goes through here, so all refuse the same rows for the same reasons.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::value::error::{check_size, excerpt};
use crate::{DataType, EvalContext, Expr, Notation, Value, ValueError};

/// What fitting needs to know of a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowColumn<'a> {
    pub name: &'a str,
    pub data_type: &'a DataType,
    pub nullable: bool,
    pub default: Option<&'a Expr>,
    /// `GENERATED ALWAYS`: the column refuses a given value.
    pub generated_always: bool,
}

/// Why a row was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowError {
    /// `None` if the fault lies with the row as a whole.
    pub column: Option<String>,
    pub reason: String,
    /// The row may be valid, but needs something that metasrv cannot evaluate.
    pub unsupported: bool,
}

impl RowError {
    fn of_row(reason: impl Into<String>) -> Self {
        Self { column: None, reason: reason.into(), unsupported: false }
    }

    fn of_column(name: &str, reason: impl Into<String>) -> Self {
        Self { column: Some(name.to_owned()), ..Self::of_row(reason) }
    }
}

impl fmt::Display for RowError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.column {
            Some(column) => write!(f, "column {}: {}", excerpt(column), self.reason),
            None => f.write_str(&self.reason),
        }
    }
}

impl std::error::Error for RowError {}

impl RowColumn<'_> {
    /// `row_bytes` is the size of the row so far.
    fn admit(&self, value: Result<Value, ValueError>, row_bytes: &mut usize) -> Result<Value, RowError> {
        *row_bytes += value.as_ref().map_or(0, Value::heap_bytes);
        match check_size(*row_bytes).and(value) {
            Ok(Value::Null) if !self.nullable => Err(RowError::of_column(self.name, "null value violates NOT NULL")),
            Ok(value) => Ok(value),
            Err(error) => Err(RowError {
                unsupported: error.is_unsupported(),
                ..RowError::of_column(self.name, error.to_string())
            }),
        }
    }

    fn fill(&self, context: &mut dyn EvalContext, row_bytes: &mut usize) -> Result<Value, RowError> {
        let Some(default) = self.default else { return self.admit(Ok(Value::Null), row_bytes) };
        self.admit(default.evaluate_as(self.data_type, context), row_bytes).map_err(|error| RowError {
            reason: format!("{} (in its default; give the column a value)", error.reason),
            ..error
        })
    }
}

/// Fits a JSON object. An absent column takes its default. This runs in the client, so a refusal quotes the value.
pub fn fit_json_row(
    columns: &[RowColumn<'_>],
    json: &str,
    context: &mut dyn EvalContext,
) -> Result<Vec<Value>, RowError> {
    let Fields(fields) = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|error| RowError::of_row(format!("the row is not a JSON object: {}", without_line(&error))))?;
    let given = by_position(columns, fields.iter().map(|(name, value)| (name.as_str(), Some(*value))))?;
    fit(columns, given, context, |column, json, _| {
        Value::from_json(column.data_type, json).map_err(|error| match error {
            ValueError::BadValue { .. } => ValueError::invalid(error.with_value()),
            other => other,
        })
    })
}

/// Fits one row of `INSERT ... VALUES`. Without `names` it fills the leading columns; `None` is `DEFAULT`.
pub fn fit_expr_row(
    columns: &[RowColumn<'_>],
    names: &[String],
    exprs: &[Option<Expr>],
    context: &mut dyn EvalContext,
) -> Result<Vec<Value>, RowError> {
    let targets = if names.is_empty() { columns.len() } else { names.len() };
    if exprs.len() > targets || exprs.len() < names.len() {
        return Err(RowError::of_row(miscount(exprs.len(), targets)));
    }
    let exprs = exprs.iter().map(Option::as_ref);
    let given = match names {
        [] => exprs.chain(std::iter::repeat(None)).take(columns.len()).collect(),
        _ => by_position(columns, names.iter().map(String::as_str).zip(exprs))?,
    };
    fit(columns, given, context, |column, expr, context| expr.evaluate_as(column.data_type, context))
}

/// Checks a complete row in text form, as a datanode receives it. Defaults play no part.
pub fn fit_text_row(columns: &[RowColumn<'_>], texts: &[Option<String>]) -> Result<Vec<Value>, RowError> {
    if texts.len() != columns.len() {
        return Err(RowError::of_row(miscount(texts.len(), columns.len())));
    }
    let mut row_bytes = 0;
    let admit = |(column, text): (&RowColumn<'_>, &Option<String>)| {
        column.admit(
            text.as_ref().map_or(Ok(Value::Null), |text| Value::read(column.data_type, text, &Notation::ROWS)),
            &mut row_bytes,
        )
    };
    columns.iter().zip(texts).map(admit).collect()
}

/// A row as one line of JSON, with its fields in column order.
pub fn row_to_json<'a>(names: impl IntoIterator<Item = &'a str>, values: &[Value]) -> String {
    let field = |(name, value): (&str, &Value)| format!("{}:{}", serde_json::Value::from(name), value.to_json());
    format!("{{{}}}", names.into_iter().zip(values).map(field).collect::<Vec<_>>().join(","))
}

fn fit<T>(
    columns: &[RowColumn<'_>],
    given: Vec<Option<T>>,
    context: &mut dyn EvalContext,
    read: impl Fn(&RowColumn<'_>, T, &mut dyn EvalContext) -> Result<Value, ValueError>,
) -> Result<Vec<Value>, RowError> {
    // Given values come first, so that a row with a bad one draws nothing from a sequence.
    let (mut values, mut row_bytes) = (Vec::with_capacity(columns.len()), 0);
    for (column, input) in columns.iter().zip(given) {
        if column.generated_always && input.is_some() {
            return Err(RowError::of_column(column.name, "it is GENERATED ALWAYS; leave it out"));
        }
        values.push(input.map(|input| column.admit(read(column, input, context), &mut row_bytes)).transpose()?);
    }
    columns
        .iter()
        .zip(values)
        .map(|(column, value)| value.map_or_else(|| column.fill(context, &mut row_bytes), Ok))
        .collect()
}

/// Puts named inputs in column order.
fn by_position<'a, T>(
    columns: &[RowColumn<'_>],
    named: impl Iterator<Item = (&'a str, Option<T>)>,
) -> Result<Vec<Option<T>>, RowError> {
    let mut slots: Vec<Option<Option<T>>> = columns.iter().map(|_| None).collect();
    let mut next = 0;
    for (name, input) in named {
        // Names mostly come in column order, so the search starts where the last one ended.
        let position = (next..columns.len()).chain(0..next).find(|index| columns[*index].name == name);
        let position = position.ok_or_else(|| unknown_column(columns, name))?;
        if slots[position].replace(input).is_some() {
            return Err(RowError::of_column(name, "it is given more than once"));
        }
        next = position + 1;
    }
    Ok(slots.into_iter().map(Option::flatten).collect())
}

fn miscount(values: usize, columns: usize) -> String {
    format!(
        "the row has {} values than columns: {values} for {columns}",
        if values > columns { "more" } else { "fewer" }
    )
}

fn unknown_column(columns: &[RowColumn<'_>], name: &str) -> RowError {
    let similar = columns.iter().find(|column| column.name.eq_ignore_ascii_case(name));
    let hint = similar.map_or_else(String::new, |column| format!("; did you mean {}?", excerpt(column.name)));
    RowError::of_column(name, format!("the table has no such column{hint}"))
}

/// A row is one line of the caller's file, so the parser's own line number would mislead.
fn without_line(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at character ")
}

/// The members of a JSON object, with repeated names kept and values unread.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object such as {\"id\": 1}")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
