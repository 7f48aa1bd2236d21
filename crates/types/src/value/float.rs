//! The text forms of `real` and `double precision`.

use std::fmt::{Display, LowerExp};
use std::str::FromStr;

use bigdecimal::BigDecimal;

use super::error::{Result, bad_range, bad_syntax};
use super::{Numeric, trim_space};

pub(super) trait Float: Copy + PartialEq + FromStr + Display + LowerExp + Into<f64> {
    const TYPE_NAME: &str;
    /// The decimal digits that always survive a round trip.
    const DIGITS: usize;
    /// From here on, every float is an even integer.
    const SPARSE_FROM: f64;
    fn neighbours(self) -> [Self; 2];
}

impl Float for f32 {
    const TYPE_NAME: &str = "real";
    const DIGITS: usize = f32::DIGITS as usize;
    const SPARSE_FROM: f64 = (1u64 << f32::MANTISSA_DIGITS) as f64;
    fn neighbours(self) -> [Self; 2] {
        [self.next_down(), self.next_up()]
    }
}

impl Float for f64 {
    const TYPE_NAME: &str = "double precision";
    const DIGITS: usize = f64::DIGITS as usize;
    const SPARSE_FROM: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    fn neighbours(self) -> [Self; 2] {
        [self.next_down(), self.next_up()]
    }
}

/// Refuses a number that would silently become zero or infinite.
pub(super) fn parse<F: Float>(text: &str) -> Result<F> {
    let value: F = trim_space(text).parse().map_err(|_| bad_syntax(F::TYPE_NAME, text))?;
    let mantissa = text.split(['e', 'E']).next().unwrap_or(text);
    let wide: f64 = value.into();
    if (wide == 0.0 || wide.is_infinite()) && mantissa.contains(|c| matches!(c, '1'..='9')) {
        return Err(bad_range(F::TYPE_NAME, text));
    }
    Ok(value)
}

pub(super) fn format<F: Float>(value: F) -> String {
    let wide: f64 = value.into();
    if !wide.is_finite() {
        return special(wide).as_str().to_owned();
    }
    let scientific = shortest(value);
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    let exponent: i32 = exponent.parse().unwrap_or_default();
    match scientific.parse::<Numeric>() {
        Ok(plain) if wide != 0.0 && (-4..F::DIGITS as i32).contains(&exponent) => plain.as_str().to_owned(),
        _ if wide == 0.0 => mantissa.to_owned(),
        _ => format!("{mantissa}e{exponent:+03}"),
    }
}

/// The shortest digits that read back as `value`. PostgreSQL differs from Rust in two corners: it breaks ties to
/// even, and it passes over digits that lie exactly halfway to the next float (1e23 prints as 9.999999999999999e+22).
fn shortest<F: Float>(value: F) -> String {
    let rust = format!("{value:e}");
    let decimals = rust.chars().take_while(|c| *c != 'e').filter(char::is_ascii_digit).count() - 1;
    let rounded = |decimals: usize| format!("{value:.decimals$e}");
    [rounded(decimals), rust.clone()]
        .into_iter()
        .chain((decimals + 1..=F::DIGITS + 3).map(rounded))
        .find(|digits| digits.parse().ok() == Some(value) && !is_halfway(value, digits))
        .unwrap_or(rust)
}

fn is_halfway<F: Float>(value: F, digits: &str) -> bool {
    if value.into().abs() < F::SPARSE_FROM {
        return false;
    }
    let exact = |float: F| BigDecimal::try_from(float.into()).ok();
    let (Some(here), Ok(printed)) = (exact(value), digits.parse::<BigDecimal>()) else { return false };
    value.neighbours().into_iter().filter_map(exact).any(|neighbour| neighbour + &here == printed.double())
}

fn special(value: f64) -> Numeric {
    if value.is_nan() { Numeric::nan() } else { Numeric::infinity(value < 0.0) }
}

/// As in PostgreSQL, keeps only the digits that the float type guarantees.
pub(super) fn to_numeric<F: Float>(value: F) -> Result<Numeric> {
    if !value.into().is_finite() {
        return Ok(special(value.into()));
    }
    Ok(format!("{value:.*e}", F::DIGITS - 1).parse::<Numeric>()?.without_trailing_zeros())
}

/// Serializes a float as a string, since JSON has no NaN or infinity.
pub(super) mod as_text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Float;

    pub(in crate::value) fn serialize<F: Float, S: Serializer>(value: &F, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{value:e}"))
    }

    pub(in crate::value) fn deserialize<'de, F: Float, D: Deserializer<'de>>(deserializer: D) -> Result<F, D::Error> {
        super::parse(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
