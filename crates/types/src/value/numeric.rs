//! Exact decimals. A number is kept as its canonical text, so reading, printing and ordering take linear time.

use std::str::FromStr;

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, Pow};
use serde::{Deserialize, Serialize};

use super::error::{Result, bad_syntax, division_by_zero};
use super::{ValueError, all_digits, split_sign, trim_space};

// PostgreSQL's own bounds.
const WHOLE_DIGITS: i64 = 131_072;
const FRACTION_DIGITS: i64 = 16_383;
const QUOTIENT_FRACTION_DIGITS: i64 = 1000;
const QUOTIENT_SIGNIFICANT_DIGITS: i64 = 16;

/// A `numeric` value: a decimal that remembers its trailing zeros, NaN or an infinity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Numeric(String);

impl FromStr for Numeric {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self> {
        if is_canonical(text) {
            return Ok(Self(text.to_owned()));
        }
        let number = trim_space(text);
        let (negative, unsigned) = split_sign(number);
        if number.eq_ignore_ascii_case("nan") {
            return Ok(Self::nan());
        }
        if unsigned.eq_ignore_ascii_case("inf") || unsigned.eq_ignore_ascii_case("infinity") {
            return Ok(Self::infinity(negative));
        }
        let (whole, fraction, exponent) = split_decimal(unsigned).ok_or_else(|| bad_syntax("numeric", text))?;
        let exponent = exponent.parse::<i32>().map_err(|_| too_large())?;
        Self::from_digits(negative, &format!("{whole}{fraction}"), fraction.len() as i64 - i64::from(exponent))
    }
}

impl TryFrom<String> for Numeric {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<i64> for Numeric {
    fn from(number: i64) -> Self {
        Self(number.to_string())
    }
}

/// Splits an unsigned decimal into whole digits, fraction digits and exponent.
pub(crate) fn split_decimal(text: &str) -> Option<(&str, &str, &str)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let (_, power) = split_sign(exponent);
    let has_digits = whole.len() + fraction.len() > 0 && !power.is_empty();
    (has_digits && [whole, fraction, power].into_iter().all(all_digits)).then_some((whole, fraction, exponent))
}

/// Whether the text is a finite number as this type keeps it, which nearly all that is read is. False if unsure.
fn is_canonical(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let (whole, rest) = unsigned.split_at(unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let has_plain_whole = matches!(whole, [b'1'..=b'9', ..]) || (whole == b"0" && unsigned.len() == text.len());
    let has_plain_rest = match rest {
        [b'.', fraction @ ..] => !fraction.is_empty() && fraction.iter().all(u8::is_ascii_digit),
        other => other.is_empty(),
    };
    has_plain_whole && has_plain_rest && text.len() as i64 <= FRACTION_DIGITS
}

fn too_large() -> ValueError {
    ValueError::invalid("value overflows numeric format")
}

impl Numeric {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn nan() -> Self {
        Self("NaN".to_owned())
    }

    pub(crate) fn infinity(negative: bool) -> Self {
        Self(if negative { "-Infinity" } else { "Infinity" }.to_owned())
    }

    /// The number `digits` × 10^-`scale`.
    fn from_digits(negative: bool, digits: &str, scale: i64) -> Result<Self> {
        let digits = digits.trim_start_matches('0');
        if scale > FRACTION_DIGITS || (!digits.is_empty() && digits.len() as i64 - scale > WHOLE_DIGITS) {
            return Err(too_large());
        }
        let sign = if negative && !digits.is_empty() { "-" } else { "" };
        Ok(Self(match usize::try_from(scale) {
            Ok(scale @ 1..) => {
                let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
                let whole = if whole.is_empty() { "0" } else { whole };
                format!("{sign}{whole}.{}{fraction}", "0".repeat(scale - fraction.len()))
            }
            _ if digits.is_empty() => "0".to_owned(),
            _ => format!("{sign}{digits}{}", "0".repeat(-scale as usize)),
        }))
    }

    pub(crate) fn is_nan(&self) -> bool {
        self.0 == "NaN"
    }

    pub(crate) fn is_finite(&self) -> bool {
        self.0.ends_with(|c: char| c.is_ascii_digit())
    }

    pub(crate) fn is_negative(&self) -> bool {
        self.0.starts_with('-')
    }

    fn is_zero(&self) -> bool {
        self.0.bytes().all(|byte| matches!(byte, b'0' | b'.'))
    }

    /// The digits before and after the point.
    fn parts(&self) -> (&str, &str) {
        let (_, unsigned) = split_sign(&self.0);
        let point = unsigned.bytes().position(|byte| byte == b'.');
        point.map_or((unsigned, ""), |point| (&unsigned[..point], &unsigned[point + 1..]))
    }

    fn scale(&self) -> i64 {
        self.parts().1.len() as i64
    }

    /// For a finite number other than zero: `(e, digits)` such that its magnitude is 0.`digits` × 10^`e`.
    pub(crate) fn scientific(&self) -> Option<(i64, String)> {
        if !self.is_finite() || self.is_zero() {
            return None;
        }
        let (whole, fraction) = self.parts();
        let digits = [whole, fraction].concat();
        let significant = digits.trim_start_matches('0');
        Some((significant.len() as i64 - fraction.len() as i64, significant.trim_end_matches('0').to_owned()))
    }

    pub(crate) fn without_trailing_zeros(&self) -> Self {
        if self.scale() == 0 { self.clone() } else { Self(self.0.trim_end_matches('0').trim_end_matches('.').into()) }
    }

    /// Rounds half away from zero, or pads, to `scale` digits after the point.
    pub(crate) fn round(&self, scale: i64) -> Result<Self> {
        if !self.is_finite() || self.scale() == scale {
            return Ok(self.clone());
        }
        let (whole, fraction) = self.parts();
        let mut digits = format!("0{whole}{fraction}").into_bytes();
        let Ok(kept) = usize::try_from(1 + whole.len() as i64 + scale) else { return Ok(0.into()) };
        let round_up = digits.get(kept).is_some_and(|digit| *digit >= b'5');
        digits.resize(kept, b'0');
        if round_up && let Some(last) = digits.iter().rposition(|digit| *digit != b'9') {
            digits[last] += 1;
            digits[last + 1..].fill(b'0');
        }
        Self::from_digits(self.is_negative(), &String::from_utf8_lossy(&digits), scale)
    }

    /// Fits the number to `numeric(precision, scale)`.
    pub(crate) fn constrain(&self, precision: u16, scale: i16) -> Result<Self> {
        let rounded = self.round(scale.into())?;
        let whole_digits = i64::from(precision) - i64::from(scale);
        let too_long = rounded.parts().0.len() as i64 > whole_digits
            && rounded.scientific().is_some_and(|(exponent, _)| exponent > whole_digits);
        if too_long || !(self.is_finite() || self.is_nan()) {
            return Err(ValueError::invalid(format!(
                "numeric field overflow: numeric({precision},{scale}) holds absolute values below 10^{whole_digits}"
            )));
        }
        Ok(rounded)
    }

    pub(crate) fn to_integer(&self) -> Option<i64> {
        self.round(0).ok()?.0.parse().ok()
    }

    pub(crate) fn negate(&self) -> Self {
        match self.0.strip_prefix('-') {
            Some(positive) => Self(positive.to_owned()),
            None if self.is_zero() || self.is_nan() => self.clone(),
            None => Self(format!("-{}", self.0)),
        }
    }

    pub(crate) fn add(&self, other: &Self) -> Result<Self> {
        let scale = self.scale().max(other.scale());
        match (self.scaled(scale), other.scaled(scale)) {
            (Some(a), Some(b)) => Self::from_scaled(&(a + b), scale),
            _ => Ok(Self::from_special(self.signum() + other.signum())),
        }
    }

    pub(crate) fn multiply(&self, other: &Self) -> Result<Self> {
        let (Some(a), Some(b)) = (self.scaled(self.scale()), other.scaled(other.scale())) else {
            return Ok(Self::from_special(self.signum() * other.signum()));
        };
        let scale = self.scale() + other.scale();
        let excess = (scale - FRACTION_DIGITS).max(0);
        Self::from_scaled(&divide_rounding(a * b, power_of_ten(excess)), scale - excess)
    }

    pub(crate) fn divide(&self, other: &Self) -> Result<Self> {
        if other.is_zero() && !self.is_nan() {
            return Err(division_by_zero());
        }
        let common = self.scale().max(other.scale());
        let (Some(a), Some(b)) = (self.scaled(common), other.scaled(common)) else {
            return Ok(Self::from_special(self.signum() / other.signum()));
        };
        // PostgreSQL estimates the quotient's size from the leading base-10000 digits.
        let ((weight, first), (other_weight, other_first)) = (self.leading_group(), other.leading_group());
        let quotient_weight = weight - other_weight - i64::from(first <= other_first);
        let scale = (QUOTIENT_SIGNIFICANT_DIGITS - quotient_weight * 4).max(common).min(QUOTIENT_FRACTION_DIGITS);
        Self::from_scaled(&divide_rounding(a * power_of_ten(scale), b), scale)
    }

    pub(crate) fn remainder(&self, other: &Self) -> Result<Self> {
        if other.is_zero() && !self.is_nan() {
            return Err(division_by_zero());
        }
        let scale = self.scale().max(other.scale());
        match (self.scaled(scale), other.scaled(scale)) {
            (Some(a), Some(b)) => Self::from_scaled(&(a % b), scale),
            (Some(_), None) if !other.is_nan() => Ok(self.clone()),
            _ => Ok(Self::nan()),
        }
    }

    /// The finite number times 10^`scale`, where `scale` is at least its own.
    fn scaled(&self, scale: i64) -> Option<BigInt> {
        Some(self.0.parse::<BigDecimal>().ok()?.with_scale(scale).into_bigint_and_scale().0)
    }

    fn from_scaled(digits: &BigInt, scale: i64) -> Result<Self> {
        let digits = digits.to_string();
        let (negative, digits) = split_sign(&digits);
        Self::from_digits(negative, digits, scale)
    }

    /// A float that behaves like this number in arithmetic with NaN or an infinity.
    fn signum(&self) -> f64 {
        let magnitude = if self.is_finite() { f64::from(u8::from(!self.is_zero())) } else { f64::INFINITY };
        match (self.is_nan(), self.is_negative()) {
            (true, _) => f64::NAN,
            (_, true) => -magnitude,
            _ => magnitude,
        }
    }

    fn from_special(value: f64) -> Self {
        match (value.is_nan(), value.is_infinite()) {
            (true, _) => Self::nan(),
            (_, true) => Self::infinity(value < 0.0),
            _ => 0.into(),
        }
    }

    /// The position and value of the first base-10000 digit.
    fn leading_group(&self) -> (i64, u32) {
        let Some((exponent, digits)) = self.scientific() else { return (0, 0) };
        let length = (exponent - 1).rem_euclid(4) as usize + 1;
        let group = digits.bytes().chain([b'0'; 3]).take(length);
        ((exponent - 1).div_euclid(4), group.fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0')))
    }
}

fn power_of_ten(exponent: i64) -> BigInt {
    Pow::pow(BigInt::from(10), exponent.unsigned_abs())
}

/// Divides, rounding half away from zero.
fn divide_rounding(dividend: BigInt, divisor: BigInt) -> BigInt {
    let nudge = if dividend.sign() == divisor.sign() { divisor.clone() } else { -&divisor };
    (dividend * 2 + nudge) / (divisor * 2)
}
