//! The functions that give NULL for any NULL argument: their signatures, and their results.

use md5::{Digest, Md5};

use super::collation::Locale;
use super::json;
use crate::value::calendar::{self, SECOND_MICROS, UNIX_EPOCH_MICROS};
use crate::value::error::{Result, check_size, overflow};
use crate::{DataType, Numeric, Value, ValueError, Zone};

/// PostgreSQL's versions round to more digits than this in different ways.
const MAX_ROUNDING_DIGITS: i64 = 1000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Scalar {
    Concatenate,
    Lower(Locale),
    Upper(Locale),
    Length,
    OctetLength,
    /// Whether at the start, and whether at the end.
    Trim(bool, bool),
    Left,
    Right,
    Substring,
    Position,
    Replace,
    SplitPart,
    Md5,
    Abs,
    Round,
    Floor,
    Ceiling,
    AtTimeZone,
    ToTimestamp,
    /// As a `numeric`, or else as a `double precision`.
    Epoch(bool),
    /// Down to a multiple of this many microseconds.
    Truncate(i64),
    JsonPart,
    JsonText,
    JsonHas,
    JsonType,
    Cardinality,
    CountTrue,
}

/// The names of a function or an operator, its parameters, its result, and what computes that.
pub(super) type Signature = (&'static [&'static str], &'static [DataType], DataType, Scalar);

/// Among the overloads of a name, the one that PostgreSQL prefers comes first.
pub(super) const SIGNATURES: &[Signature] = {
    use DataType::*;
    &[
        (&["lower"], &[Text], Text, Scalar::Lower(Locale::Ascii)),
        (&["upper"], &[Text], Text, Scalar::Upper(Locale::Ascii)),
        (&["length", "char_length", "character_length"], &[Text], Integer, Scalar::Length),
        (&["octet_length"], &[Text], Integer, Scalar::OctetLength),
        (&["octet_length"], &[Char(None)], Integer, Scalar::OctetLength),
        (&["length", "octet_length"], &[Bytea], Integer, Scalar::OctetLength),
        (&["btrim"], &[Text], Text, Scalar::Trim(true, true)),
        (&["btrim"], &[Text, Text], Text, Scalar::Trim(true, true)),
        (&["ltrim"], &[Text], Text, Scalar::Trim(true, false)),
        (&["ltrim"], &[Text, Text], Text, Scalar::Trim(true, false)),
        (&["rtrim"], &[Text], Text, Scalar::Trim(false, true)),
        (&["rtrim"], &[Text, Text], Text, Scalar::Trim(false, true)),
        (&["left"], &[Text, Integer], Text, Scalar::Left),
        (&["right"], &[Text, Integer], Text, Scalar::Right),
        (&["substr", "substring"], &[Text, Integer], Text, Scalar::Substring),
        (&["substr", "substring"], &[Text, Integer, Integer], Text, Scalar::Substring),
        (&["strpos"], &[Text, Text], Integer, Scalar::Position),
        (&["replace"], &[Text, Text, Text], Text, Scalar::Replace),
        (&["split_part"], &[Text, Text, Integer], Text, Scalar::SplitPart),
        (&["md5"], &[Text], Text, Scalar::Md5),
        (&["md5"], &[Bytea], Text, Scalar::Md5),
        (&["abs"], &[Double], Double, Scalar::Abs),
        (&["abs"], &[Real], Real, Scalar::Abs),
        (&["abs"], &[Numeric(None)], Numeric(None), Scalar::Abs),
        (&["abs"], &[BigInt], BigInt, Scalar::Abs),
        (&["abs"], &[Integer], Integer, Scalar::Abs),
        (&["abs"], &[SmallInt], SmallInt, Scalar::Abs),
        (&["round"], &[Double], Double, Scalar::Round),
        (&["round"], &[Numeric(None)], Numeric(None), Scalar::Round),
        (&["round"], &[Numeric(None), Integer], Numeric(None), Scalar::Round),
        (&["floor"], &[Double], Double, Scalar::Floor),
        (&["floor"], &[Numeric(None)], Numeric(None), Scalar::Floor),
        (&["ceil", "ceiling"], &[Double], Double, Scalar::Ceiling),
        (&["ceil", "ceiling"], &[Numeric(None)], Numeric(None), Scalar::Ceiling),
        (&["to_timestamp"], &[Double], TimestampTz(None), Scalar::ToTimestamp),
        (&["->"], &[Jsonb, Text], Jsonb, Scalar::JsonPart),
        (&["->"], &[Jsonb, Integer], Jsonb, Scalar::JsonPart),
        (&["->"], &[Json, Text], Json, Scalar::JsonPart),
        (&["->"], &[Json, Integer], Json, Scalar::JsonPart),
        (&["->>"], &[Jsonb, Text], Text, Scalar::JsonText),
        (&["->>"], &[Jsonb, Integer], Text, Scalar::JsonText),
        (&["->>"], &[Json, Text], Text, Scalar::JsonText),
        (&["->>"], &[Json, Integer], Text, Scalar::JsonText),
        (&["?"], &[Jsonb, Text], Boolean, Scalar::JsonHas),
        (&["jsonb_typeof"], &[Jsonb], Text, Scalar::JsonType),
        (&["json_typeof"], &[Json], Text, Scalar::JsonType),
    ]
};

impl Scalar {
    /// No argument is NULL.
    pub(super) fn apply(self, args: &[Value], result: &DataType) -> Result<Value> {
        use Value::*;
        let count = |count: usize| Integer(count as i64);
        Ok(match (self, args) {
            (Self::Concatenate, [Text(left), Text(right)]) => {
                check_size(left.len() + right.len())?;
                Text(format!("{left}{right}"))
            }
            (Self::Lower(locale), [Text(text)]) => Text(locale.lower(text)),
            (Self::Upper(locale), [Text(text)]) => Text(locale.upper(text)),
            (Self::Length, [Text(text)]) => count(text.chars().count()),
            (Self::OctetLength, [text]) => count(text.heap_bytes()),
            (Self::Trim(start, end), [Text(text)]) => Text(trim(text, " ", start, end)),
            (Self::Trim(start, end), [Text(text), Text(set)]) => Text(trim(text, set, start, end)),
            (Self::Left, [Text(text), Integer(n)]) => Text(slice(text, 0, if *n < 0 { length(text) + n } else { *n })),
            (Self::Right, [Text(text), Integer(n)]) => {
                Text(slice(text, if *n < 0 { -n } else { length(text) - n }, i64::MAX))
            }
            (Self::Substring, [Text(text), Integer(start)]) => Text(slice(text, start - 1, i64::MAX)),
            (Self::Substring, [_, _, Integer(..0)]) => {
                return Err(ValueError::invalid("negative substring length not allowed"));
            }
            (Self::Substring, [Text(text), Integer(start), Integer(n)]) => Text(slice(text, start - 1, start - 1 + n)),
            (Self::Position, [Text(text), Text(part)]) => {
                Integer(text.find(part.as_str()).map_or(0, |at| length(&text[..at]) + 1))
            }
            (Self::Replace, [text, Text(from), _]) if from.is_empty() => text.clone(),
            (Self::Replace, [Text(text), Text(from), Text(to)]) => {
                check_size(text.len() + text.matches(from.as_str()).count() * to.len().saturating_sub(from.len()))?;
                Text(text.replace(from.as_str(), to))
            }
            (Self::SplitPart, [Text(text), Text(delimiter), Integer(n)]) => Text(split_part(text, delimiter, *n)?),
            (Self::Md5, [Text(text)]) => Text(md5(text.as_bytes())),
            (Self::Md5, [Bytea(bytes)]) => Text(md5(bytes)),
            (Self::Abs, [Integer(number)]) => Value::checked_integer(number.checked_abs(), result)?,
            (Self::Abs, [Real(number)]) => Real(number.abs()),
            (Self::Abs, [Double(number)]) => Double(number.abs()),
            (Self::Abs, [Numeric(number)]) => {
                Numeric(if number.is_negative() { number.negate() } else { number.clone() })
            }
            (Self::Round, [Double(number)]) => Double(number.round_ties_even()),
            (Self::Round, [Numeric(number)]) => Numeric(number.round(0)?),
            (Self::Round, [_, Integer(digits)]) if digits.abs() > MAX_ROUNDING_DIGITS => {
                return Err(ValueError::unsupported(format!("round() to over {MAX_ROUNDING_DIGITS} digits")));
            }
            (Self::Round, [Numeric(number), Integer(digits)]) => Numeric(number.round(*digits)?),
            (Self::Floor, [Double(number)]) => Double(number.floor()),
            (Self::Floor, [Numeric(number)]) => Numeric(floor(number)?),
            (Self::Ceiling, [Double(number)]) => Double(number.ceil()),
            (Self::Ceiling, [Numeric(number)]) => Numeric(floor(&number.negate())?.negate()),
            (Self::AtTimeZone, [Timestamp(local), Text(zone)]) => {
                TimestampTz(shift(*local, zone, |zone| Some(-zone.offset_at_local(*local)?))?)
            }
            (Self::AtTimeZone, [TimestampTz(utc), Text(zone)]) => {
                Timestamp(shift(*utc, zone, |zone| zone.offset_at(*utc))?)
            }
            (Self::ToTimestamp, [Double(seconds)]) => TimestampTz(to_timestamp(*seconds)?),
            (Self::Epoch(is_exact), [Timestamp(micros) | TimestampTz(micros)]) => epoch(*micros, is_exact)?,
            (Self::Truncate(unit), [Timestamp(micros)]) => Timestamp(truncate(*micros, unit)),
            (Self::Truncate(unit), [TimestampTz(micros)]) => TimestampTz(truncate(*micros, unit)),
            (Self::JsonPart, [Json(text), key]) => json::part(text, false, key)?.map_or(Null, |it| Json(it.into())),
            (Self::JsonPart, [Jsonb(text), key]) => json::part(text, true, key)?.map_or(Null, |it| Jsonb(it.into())),
            (Self::JsonText, [whole @ (Json(text) | Jsonb(text)), key]) => {
                json::part(text, matches!(whole, Jsonb(_)), key)?.map_or(Ok(Null), json::to_text)?
            }
            (Self::JsonHas, [Jsonb(text), Text(name)]) => Boolean(json::has(text, name)?),
            (Self::JsonType, [Json(text) | Jsonb(text)]) => Text(json::type_of(text).to_owned()),
            (Self::Cardinality, [Array(array)]) => count(array.elements().len()),
            (Self::CountTrue, truths) => count(truths.iter().filter(|truth| matches!(truth, Boolean(true))).count()),
            _ => return Err(ValueError::invalid("the row's values do not have the types of its columns")),
        })
    }
}

fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

/// The characters from `start` up to `end`, counted from 0. Either may lie outside the text.
fn slice(text: &str, start: i64, end: i64) -> String {
    let [start, end] = [start, end].map(|position| usize::try_from(position).unwrap_or(0));
    text.chars().take(end).skip(start).collect()
}

fn trim(mut text: &str, set: &str, start: bool, end: bool) -> String {
    let set: std::collections::BTreeSet<char> = set.chars().collect();
    if start {
        text = text.trim_start_matches(|letter| set.contains(&letter));
    }
    if end {
        text = text.trim_end_matches(|letter| set.contains(&letter));
    }
    text.to_owned()
}

fn split_part(text: &str, delimiter: &str, position: i64) -> Result<String> {
    let fields = || text.splitn(if delimiter.is_empty() { 1 } else { usize::MAX }, delimiter);
    let index = match position {
        0 => return Err(ValueError::invalid("field position must not be zero")),
        1.. => position - 1,
        _ => position + fields().count() as i64,
    };
    Ok(usize::try_from(index).ok().and_then(|index| fields().nth(index)).unwrap_or_default().to_owned())
}

fn md5(bytes: &[u8]) -> String {
    Md5::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn floor(number: &Numeric) -> Result<Numeric> {
    let nearest = number.round(0)?;
    let is_above = number.is_finite() && number.add(&nearest.negate())?.is_negative();
    if is_above { nearest.add(&(-1).into()) } else { Ok(nearest) }
}

fn shift(micros: i64, zone: &str, seconds: impl FnOnce(Zone) -> Option<i32>) -> Result<i64> {
    if calendar::is_infinite(micros) {
        return Ok(micros);
    }
    let zone = Zone::named(zone).ok_or_else(|| ValueError::unsupported("a time zone of that name"))?;
    let seconds = seconds(zone).ok_or_else(|| overflow("timestamp"))?;
    calendar::timestamp(0, micros.saturating_add(i64::from(seconds) * SECOND_MICROS))
}

fn to_timestamp(seconds: f64) -> Result<i64> {
    if seconds.is_nan() {
        return Err(ValueError::invalid("timestamp cannot be NaN"));
    }
    // The cast saturates, which gives the infinities their own numbers.
    let micros = ((seconds + (UNIX_EPOCH_MICROS / SECOND_MICROS) as f64) * 1e6).round_ties_even() as i64;
    if seconds.is_infinite() { Ok(micros) } else { calendar::timestamp(0, micros) }
}

fn epoch(micros: i64, is_exact: bool) -> Result<Value> {
    Ok(match (micros.checked_sub(UNIX_EPOCH_MICROS).filter(|_| !calendar::is_infinite(micros)), is_exact) {
        (Some(unix), true) => Value::Numeric(format!("{unix}e-6").parse()?),
        (Some(unix), false) => Value::Double(unix as f64 / 1e6),
        (None, _) if !calendar::is_infinite(micros) => {
            return Err(ValueError::unsupported("the epoch of a timestamp this far away"));
        }
        (None, true) => Value::Numeric(Numeric::infinity(micros < 0)),
        (None, false) => Value::Double(f64::INFINITY * micros.signum() as f64),
    })
}

fn truncate(micros: i64, unit: i64) -> i64 {
    if calendar::is_infinite(micros) { micros } else { micros - micros.rem_euclid(unit) }
}
