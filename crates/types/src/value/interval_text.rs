//! The text form of intervals. Input may be PostgreSQL's, the SQL standard's or ISO 8601; output is PostgreSQL's.

use std::fmt;

use super::calendar::{self, DAY_MICROS, HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS};
use super::datetime::Clock;
use super::error::{Result, bad_range, bad_syntax};
use super::interval::MONTH_DAYS;
use super::{Interval, all_digits, is_space, split_sign, split_while, trim_space};
use crate::IntervalFields;

const LONGEST_INPUT_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Months(i64),
    Days(i64),
    Micros(i64),
}

const YEAR: Unit = Unit::Months(12);
const MONTH: Unit = Unit::Months(1);
const WEEK: Unit = Unit::Days(7);
const DAY: Unit = Unit::Days(1);
const HOUR: Unit = Unit::Micros(HOUR_MICROS);
const MINUTE: Unit = Unit::Micros(MINUTE_MICROS);
const SECOND: Unit = Unit::Micros(SECOND_MICROS);
const MILLISECOND: Unit = Unit::Micros(1000);
const MICROSECOND: Unit = Unit::Micros(1);

fn unit_named(word: &str) -> Option<Unit> {
    // PostgreSQL looks at the first ten letters only.
    Some(match word.get(..10).unwrap_or(word) {
        "microsecon" | "us" | "usec" | "usecs" | "usecond" | "useconds" => MICROSECOND,
        "millisecon" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => MILLISECOND,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
        "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
        "d" | "day" | "days" => DAY,
        "w" | "week" | "weeks" => WEEK,
        "mon" | "mons" | "month" | "months" => MONTH,
        "y" | "yr" | "yrs" | "year" | "years" => YEAR,
        "dec" | "decs" | "decade" | "decades" => Unit::Months(120),
        "c" | "cent" | "century" | "centuries" => Unit::Months(1200),
        "mil" | "mils" | "millennium" | "millennia" => Unit::Months(12_000),
        _ => return None,
    })
}

/// What a number without a unit counts: the type's last field.
fn default_unit(fields: Option<IntervalFields>) -> Unit {
    use IntervalFields::*;
    match fields {
        Some(Year) => YEAR,
        Some(Month | YearToMonth) => MONTH,
        Some(Day) => DAY,
        Some(Hour | DayToHour) => HOUR,
        Some(Minute | DayToMinute | HourToMinute) => MINUTE,
        _ => SECOND,
    }
}

pub(super) fn parse(text: &str, fields: Option<IntervalFields>) -> Result<Interval> {
    let (negative, unsigned) = split_sign(trim_space(text));
    if unsigned.eq_ignore_ascii_case("infinity") {
        return Ok(if negative { Interval::NEGATIVE_INFINITY } else { Interval::INFINITY });
    }
    let sum = match text.strip_prefix('P') {
        _ if text.len() > LONGEST_INPUT_BYTES => None,
        Some(designators) => Sum::read_iso(designators),
        None => Sum::read_words(&text.to_ascii_lowercase(), fields),
    };
    let sum = sum.ok_or_else(|| bad_syntax("interval", text))?;
    Interval::checked(sum.months, sum.days, sum.micros).map_err(|_| bad_range("interval", text))
}

/// The quantities read so far, wide enough not to overflow.
#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    micros: i128,
    seen: Vec<Unit>,
}

impl Sum {
    /// Reads from the right, where each unit comes before its number.
    fn read_words(text: &str, fields: Option<IntervalFields>) -> Option<Self> {
        let (mut sum, mut unit, mut ago) = (Self::default(), default_unit(fields), false);
        let tokens = tokens(text)?;
        for (index, token) in tokens.iter().enumerate().rev() {
            let (negative, unsigned) = split_sign(token);
            let sign = if negative { -1 } else { 1 };
            if token == "ago" {
                // A number before it would have no unit.
                tokens.get(index.wrapping_sub(1)).filter(|before| before.parse::<f64>().is_err())?;
                ago = true;
            } else if token.starts_with(|c: char| c.is_ascii_lowercase()) {
                unit = unit_named(token)?;
            } else if token.contains(':') {
                let mut clock = Clock::read(unsigned)?;
                if fields == Some(IntervalFields::MinuteToSecond) && token.matches([':', '.']).count() == 1 {
                    clock = Clock { hours: 0, minutes: clock.hours, seconds: clock.minutes, micros: 0 };
                }
                sum.claim(&[HOUR, MINUTE, SECOND, MILLISECOND, MICROSECOND])?;
                sum.micros += sign * i128::from(clock.to_micros()?);
                unit = DAY;
            } else if let Some((years, months)) = unsigned.split_once('-') {
                let months = months.parse::<u8>().ok().filter(|months| *months < 12)?;
                sum.claim(&[MONTH])?;
                sum.months += sign * (i128::from(years.parse::<i64>().ok()?) * 12 + i128::from(months));
                unit = MONTH;
            } else {
                let fractional_second =
                    unit == SECOND && token.trim_end_matches('0').trim_end_matches('.').contains('.');
                sum.claim(if fractional_second { &[MILLISECOND, MICROSECOND] } else { &[] })?;
                sum.claim(&[unit])?;
                sum.add(token, unit)?;
                unit = if unit == HOUR { DAY } else { unit };
            }
        }
        if ago {
            (sum.months, sum.days, sum.micros) = (-sum.months, -sum.days, -sum.micros);
        }
        (!sum.seen.is_empty()).then_some(sum)
    }

    /// Reads what follows the `P` of `P1Y2M3DT4H5M6S`.
    fn read_iso(mut text: &str) -> Option<Self> {
        let (mut sum, mut in_time) = ((!text.is_empty()).then(Self::default)?, false);
        while !text.is_empty() {
            if let Some(rest) = text.strip_prefix('T') {
                (text, in_time) = (rest, true);
                continue;
            }
            let (number, rest) = split_while(text, |c| c.is_ascii_digit() || c == '.' || c == '-');
            let unit = match (rest.chars().next()?, in_time) {
                ('Y', false) => YEAR,
                ('M', false) => MONTH,
                ('W', false) => WEEK,
                ('D', false) => DAY,
                ('H', true) => HOUR,
                ('M', true) => MINUTE,
                ('S', true) => SECOND,
                _ => return None,
            };
            sum.add(number, unit)?;
            text = &rest[1..];
        }
        Some(sum)
    }

    /// Fails if one of the units was given before.
    fn claim(&mut self, units: &[Unit]) -> Option<()> {
        let fresh = !units.iter().any(|unit| self.seen.contains(unit));
        self.seen.extend(units);
        fresh.then_some(())
    }

    fn add(&mut self, number: &str, unit: Unit) -> Option<()> {
        let (negative, unsigned) = split_sign(number);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        if whole.len() + fraction.len() == 0 || !all_digits(whole) || !all_digits(fraction) {
            return None;
        }
        let sign = if negative { -1 } else { 1 };
        let whole = i128::from(format!("0{whole}").parse::<u64>().ok()?) * i128::from(sign);
        let fraction = format!("0.{fraction}").parse::<f64>().ok()? * f64::from(sign);
        match unit {
            MONTH => {
                self.months += whole;
                self.add_days(fraction * MONTH_DAYS as f64);
            }
            Unit::Months(months) => {
                self.months += whole * i128::from(months) + (fraction * months as f64).round_ties_even() as i128;
            }
            Unit::Days(days) => {
                self.days += whole * i128::from(days);
                self.add_days(fraction * days as f64);
            }
            Unit::Micros(micros) => {
                self.micros += whole * i128::from(micros);
                self.add_micros(fraction * micros as f64);
            }
        }
        Some(())
    }

    fn add_days(&mut self, days: f64) {
        self.days += days as i128;
        self.add_micros(days.fract() * DAY_MICROS as f64);
    }

    fn add_micros(&mut self, micros: f64) {
        self.micros += micros as i128 + micros.fract().round_ties_even() as i128;
    }
}

/// Splits into words and signed numbers, where a number may be a clock or `years-months`.
fn tokens(mut text: &str) -> Option<Vec<String>> {
    let mut tokens = Vec::new();
    loop {
        text = text.trim_start_matches(|c| is_space(c) || c == '@' || c == ',');
        let (sign, (body, rest)) = match text.chars().next() {
            None => return Some(tokens),
            Some('a'..='z') => ("", split_while(text, |c| c.is_ascii_lowercase())),
            Some(_) => {
                let (negative, unsigned) = split_sign(text);
                let number = unsigned.trim_start_matches(is_space);
                (if negative { "-" } else { "" }, split_while(number, |c| c.is_ascii_digit() || ":.-".contains(c)))
            }
        };
        if body.is_empty() || body.starts_with(['-', ':']) || (body.contains(':') && body.contains('-')) {
            return None;
        }
        if is_glued(body, rest) || (body.starts_with('.') && !text.starts_with('.')) {
            return None;
        }
        tokens.push(format!("{sign}{body}"));
        text = rest;
    }
}

/// Whether PostgreSQL would read on past the token: it splits `1h30m`, but not `1hour30min` or `1.day`.
fn is_glued(token: &str, rest: &str) -> bool {
    let is_word = token.starts_with(|c: char| c.is_ascii_lowercase());
    match rest.chars().next() {
        Some('0'..='9' | '+') => is_word && !matches!(token, "y" | "mon" | "d" | "h" | "m" | "s" | "dec"),
        Some('-' | '.') => is_word,
        Some('a'..='z') => token.ends_with('.'),
        _ => false,
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_infinite() {
            return f.write_str(if self.micros < 0 { "-infinity" } else { "infinity" });
        }
        // A field that follows a negative one shows its sign, even a plus.
        let mut lead = "";
        for (count, unit) in [(self.months / 12, "year"), (self.months % 12, "mon"), (self.days, "day")] {
            if count != 0 {
                let separator = if count < 0 { lead.trim_end_matches('+') } else { lead };
                write!(f, "{separator}{count} {unit}{}", if count == 1 { "" } else { "s" })?;
                lead = if count < 0 { " +" } else { " " };
            }
        }
        match self.micros {
            0 if !lead.is_empty() => return Ok(()),
            ..0 => write!(f, "{}-", lead.trim_end_matches('+'))?,
            _ => f.write_str(lead)?,
        }
        calendar::write_clock(f, self.micros.unsigned_abs())
    }
}
