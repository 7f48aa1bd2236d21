//! Reads dates, times and timestamps: ISO 8601, month names, `M/D/Y`, offsets and zone names.

use jiff::tz::{AmbiguousOffset, TimeZone};

use super::calendar::{self, Civil, DAY_MICROS, HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS, UNIX_EPOCH_MICROS};
use super::error::{Result, bad_range, bad_syntax, excerpt};
use super::{Value, ValueError, all_digits, is_space, split_sign, split_while, trim_space};
use crate::DataType;

#[rustfmt::skip]
const MONTHS: [&str; 12] = [
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];
/// Longer than any date, and short enough that no field needs a bound of its own.
const LONGEST_INPUT_BYTES: usize = 150;

/// For `now`, `today` and their kin as input to a date or time type: the days to add to today, or `None` for `now`.
pub(crate) fn relative_days(data_type: &DataType, text: &str) -> Option<Option<i64>> {
    let has_date = matches!(data_type, DataType::Date | DataType::Timestamp(_) | DataType::TimestampTz(_));
    let has_time = matches!(data_type, DataType::Time(_) | DataType::TimeTz(_));
    let words = [("now", None), ("yesterday", Some(-1)), ("today", Some(0)), ("tomorrow", Some(1))];
    // PostgreSQL skips punctuation, so schemas get away with 'now()'.
    let text = trim_space(text).trim_end_matches("()");
    let (_, days) = words.into_iter().find(|(word, _)| text.eq_ignore_ascii_case(word))?;
    (has_date || (has_time && days.is_none())).then_some(days)
}

pub(super) fn parse(data_type: &DataType, text: &str) -> Result<Value> {
    if relative_days(data_type, text).is_some() {
        return Err(ValueError::unsupported(format!("{} here; write the date or time itself", excerpt(text))));
    }
    let lower = trim_space(text).to_ascii_lowercase();
    let time_only = matches!(data_type, DataType::Time(_) | DataType::TimeTz(_));
    let special = match lower.as_str() {
        _ if time_only => None,
        "infinity" => Some(i64::MAX),
        "-infinity" => Some(i64::MIN),
        "epoch" => Some(UNIX_EPOCH_MICROS),
        _ => None,
    };
    if let Some(micros) = special {
        return Value::Timestamp(micros).convert(&DataType::Timestamp(None), data_type);
    }
    let fields = Fields::read(&lower, time_only).ok_or_else(|| bad_syntax(data_type.unconstrained(), text))?;
    fields.value(data_type).ok_or_else(|| bad_range(data_type.unconstrained(), text))
}

/// A time zone. Named ones come from the system's time zone database.
pub(crate) enum Zone {
    SecondsEast(i32),
    Named(TimeZone),
}

impl Zone {
    pub(crate) fn named(name: &str) -> Option<Self> {
        let hours = match name.to_ascii_lowercase().as_str() {
            "z" | "zulu" | "ut" | "utc" | "uct" | "gmt" | "wet" | "etc/utc" => 0,
            "bst" | "cet" | "met" => 1,
            "cest" | "eet" | "ist" | "sast" => 2,
            "eest" | "msk" => 3,
            "hkt" | "sgt" | "awst" => 8,
            "jst" | "kst" => 9,
            "aest" => 10,
            "aedt" => 11,
            "nzst" => 12,
            "nzdt" => 13,
            "adt" => -3,
            "ast" | "edt" => -4,
            "est" | "cdt" => -5,
            "cst" | "mdt" => -6,
            "mst" | "pdt" => -7,
            "pst" | "akdt" => -8,
            "akst" => -9,
            "hst" => -10,
            _ => return TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).map(Self::Named),
        };
        Some(Self::SecondsEast(hours * 3600))
    }

    /// Reads `+H`, `+HH:MM`, `+HH:MM:SS` or `+HHMM`.
    fn offset(text: &str) -> Option<Self> {
        let (negative, digits) = split_sign(text);
        let parts = digits.split(':').map(|part| part.parse().ok()).collect::<Option<Vec<i32>>>()?;
        let (hours, minutes, seconds) = match parts[..] {
            [joined] if digits.len() > 2 => (joined / 100, joined % 100, 0),
            [hours] => (hours, 0, 0),
            [hours, minutes] => (hours, minutes, 0),
            [hours, minutes, seconds] => (hours, minutes, seconds),
            _ => return None,
        };
        let sign = if negative { -1 } else { 1 };
        (hours < 16 && minutes < 60 && seconds < 60)
            .then(|| Self::SecondsEast(sign * (hours * 3600 + minutes * 60 + seconds)))
    }

    /// Seconds east of UTC at an instant.
    pub(crate) fn offset_at(&self, utc_micros: i64) -> Option<i32> {
        match self {
            Self::SecondsEast(seconds) => Some(*seconds),
            Self::Named(zone) => Some(zone.to_offset(instant(utc_micros)?).seconds()),
        }
    }

    /// Seconds east of UTC at a wall-clock time. A skipped or repeated time is read as PostgreSQL reads it.
    pub(crate) fn offset_at_local(&self, local_micros: i64) -> Option<i32> {
        let Self::Named(zone) = self else { return self.offset_at(local_micros) };
        let (AmbiguousOffset::Unambiguous { offset }
        | AmbiguousOffset::Gap { before: offset, .. }
        | AmbiguousOffset::Fold { after: offset, .. }) =
            zone.to_ambiguous_timestamp(TimeZone::UTC.to_datetime(instant(local_micros)?)).offset();
        Some(offset.seconds())
    }
}

fn instant(micros: i64) -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(micros.checked_sub(UNIX_EPOCH_MICROS)?.div_euclid(SECOND_MICROS)).ok()
}

/// `H:M`, `H:M:S[.F]` or `M:S.F`, with no field checked against its range.
#[derive(Clone, Copy, Default)]
pub(super) struct Clock {
    pub hours: i64,
    pub minutes: i64,
    pub seconds: i64,
    pub micros: i64,
}

impl Clock {
    pub(super) fn read(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
        let number = |part: &str| if part.is_empty() { Some(0) } else { part.parse().ok() };
        let (hours, minutes, seconds) = match whole.split(':').map(number).collect::<Option<Vec<i64>>>()?[..] {
            [hours, minutes] if fraction.is_empty() => (hours, minutes, 0),
            [minutes, seconds] => (0, minutes, seconds),
            [hours, minutes, seconds] => (hours, minutes, seconds),
            _ => return None,
        };
        let micros = (format!("0{fraction}").parse::<f64>().ok()? * SECOND_MICROS as f64).round_ties_even() as i64;
        Some(Self { hours, minutes, seconds, micros })
    }

    /// A leap second is allowed, and runs into the next minute.
    pub(super) fn to_micros(self) -> Option<i64> {
        if self.minutes > 59 || self.seconds > 60 {
            return None;
        }
        let within_hour = self.minutes * MINUTE_MICROS + self.seconds * SECOND_MICROS + self.micros;
        self.hours.checked_mul(HOUR_MICROS)?.checked_add(within_hour)
    }
}

/// The parts of an input, not yet checked against the calendar.
#[derive(Default)]
struct Fields<'a> {
    /// The numeric parts of the date, as written, since their lengths tell their order.
    numbers: Vec<&'a str>,
    month_name: Option<i64>,
    clock: Option<Clock>,
    afternoon: Option<bool>,
    before_christ: Option<bool>,
    zone: Option<Zone>,
}

/// Fails if the field was given before.
fn set_once<T>(field: &mut Option<T>, value: T) -> Option<()> {
    field.replace(value).is_none().then_some(())
}

fn month_number(word: &str) -> Option<i64> {
    let word = if word == "sept" { "sep" } else { word };
    MONTHS.iter().zip(1..).find(|(name, _)| word == **name || word == &name[..3]).map(|(_, number)| number)
}

impl<'a> Fields<'a> {
    fn read(mut text: &'a str, time_only: bool) -> Option<Self> {
        if text.len() > LONGEST_INPUT_BYTES {
            return None;
        }
        let mut fields = Self::default();
        while let Some(first) = text.chars().next() {
            let rest = match first {
                '0'..='9' => fields.read_digits(text, time_only)?,
                'a'..='z' => fields.read_word(text, time_only)?,
                '+' | '-' => {
                    let (digits, rest) = split_while(&text[1..], |c| c.is_ascii_digit() || c == ':');
                    set_once(&mut fields.zone, Zone::offset(&text[..=digits.len()])?)?;
                    rest
                }
                _ => return None,
            };
            text = rest.trim_start_matches(|c| is_space(c) || c == ',');
        }
        let no_date = fields.date_parts() == 0;
        let zone_needs_date = no_date && matches!(fields.zone, Some(Zone::Named(_)));
        let complete = (fields.date_parts() == 3 || (time_only && no_date)) && (!time_only || fields.clock.is_some());
        (complete && !zone_needs_date).then_some(fields)
    }

    fn date_parts(&self) -> usize {
        self.numbers.len() + usize::from(self.month_name.is_some())
    }

    fn read_digits(&mut self, text: &'a str, time_only: bool) -> Option<&'a str> {
        let (token, rest) = split_while(text, |c| c.is_ascii_digit() || c == ':' || c == '.');
        let (digits, after_digits) = split_while(text, |c| c.is_ascii_digit());
        let is_date = text.split(is_space).next()?.matches('-').count() > 1;
        let wants_time = self.date_parts() == 3 || (time_only && digits.len() != 8 && !is_date);
        if token.contains(':') {
            set_once(&mut self.clock, Clock::read(token)?)?;
        } else if wants_time && digits.len() == 6 && !token.ends_with('.') {
            set_once(&mut self.clock, Clock::read(&format!("{}:{}:{}", &token[..2], &token[2..4], &token[4..]))?)?;
        } else if let Some(separator) = after_digits.chars().next().filter(|c| matches!(c, '-' | '/' | '.')) {
            return self.read_date(text, separator);
        } else if wants_time && digits.len() == 4 {
            set_once(&mut self.clock, Clock::read(&format!("{}:{}", &digits[..2], &digits[2..]))?)?;
        } else if self.date_parts() == 0 && digits.len() >= 6 {
            let (year, month_day) = digits.split_at(digits.len() - 4);
            self.numbers = vec![year, &month_day[2..]];
            self.month_name = month_day[..2].parse().ok();
            // The year comes first even when it is short.
            self.numbers.swap(0, usize::from(year.len() < 3));
        } else {
            self.numbers.push(digits);
        }
        Some(rest)
    }

    /// Reads three parts joined by `separator`.
    fn read_date(&mut self, mut text: &'a str, separator: char) -> Option<&'a str> {
        for index in 0..3 {
            if index > 0 {
                text = text.strip_prefix(separator)?;
            }
            let numeric = text.starts_with(|c: char| c.is_ascii_digit());
            let (part, rest) = split_while(text, |c| if numeric { c.is_ascii_digit() } else { c.is_ascii_lowercase() });
            if numeric {
                self.numbers.push(part);
            } else {
                set_once(&mut self.month_name, month_number(part)?)?;
            }
            text = rest;
        }
        (!text.starts_with(separator)).then_some(text)
    }

    fn read_word(&mut self, text: &'a str, time_only: bool) -> Option<&'a str> {
        let (word, rest) = split_while(text, |c| c.is_ascii_lowercase());
        match (word, month_number(word)) {
            (_, Some(_)) if rest.starts_with(['-', '/']) => {
                return self.read_date(text, rest.chars().next()?).filter(|rest| !rest.starts_with(['+', '-']));
            }
            (_, Some(month)) => set_once(&mut self.month_name, month)?,
            ("t", _) => {
                let time_is_next = self.clock.is_none() && (time_only || self.date_parts() == 3);
                (time_is_next && rest.starts_with(|c: char| c.is_ascii_digit())).then_some(())?;
            }
            ("am" | "pm", _) => set_once(&mut self.afternoon, word == "pm")?,
            ("ad" | "bc", _) => set_once(&mut self.before_christ, word == "bc")?,
            ("allballs", _) => set_once(&mut self.clock, Clock::default())?,
            ("at" | "on" | "tues" | "weds" | "thur" | "thurs", _) => {}
            _ if WEEKDAYS.iter().any(|name| word == *name || word == &name[..3]) => {}
            _ => {
                let (name, rest) = split_while(text, |c| c.is_ascii_alphanumeric() || "/_+-:".contains(c));
                set_once(&mut self.zone, Zone::named(name).or_else(|| posix_zone(word, &name[word.len()..]))?)?;
                return Some(rest);
            }
        }
        Some(rest)
    }

    fn days(&self) -> Option<i64> {
        let number = |text: &str| text.parse::<i32>().ok().map(i64::from);
        let (year_text, month, day) = match (self.month_name, &self.numbers[..]) {
            (Some(month), &[year, day]) if year.len() > 2 => (year, month, day),
            (Some(month), &[day, year]) => (year, month, day),
            (None, &[year, month, day]) if year.len() > 2 && month.len() <= 2 => (year, number(month)?, day),
            (None, &[month, day, year]) if month.len() <= 2 => (year, number(month)?, day),
            _ => return None,
        };
        let year = match (number(year_text)?, self.before_christ == Some(true)) {
            (year, false) if year_text.len() <= 2 => year + if year < 70 { 2000 } else { 1900 },
            (0, _) => return None,
            (year, true) => 1 - year,
            (year, false) => year,
        };
        let date = Civil { year, month, day: number(day)? };
        ((1..=12).contains(&month) && (1..=date.month_days()).contains(&date.day)).then(|| date.to_days())
    }

    fn time_of_day(&self) -> Option<i64> {
        let mut clock = self.clock.unwrap_or_default();
        if let Some(afternoon) = self.afternoon {
            clock.hours = (clock.hours <= 12).then_some(clock.hours % 12 + if afternoon { 12 } else { 0 })?;
        }
        clock.to_micros().filter(|micros| *micros <= DAY_MICROS)
    }

    fn value(&self, data_type: &DataType) -> Option<Value> {
        let days = if self.date_parts() == 0 { 0 } else { self.days()? };
        let time = self.time_of_day()?;
        let local = days.saturating_mul(DAY_MICROS).saturating_add(time);
        let offset = || self.zone.as_ref().map_or(Some(0), |zone| zone.offset_at_local(local));
        Some(match data_type {
            DataType::Date => Value::Date(calendar::date(days).ok()?),
            DataType::Time(_) => Value::Time(time),
            DataType::TimeTz(_) => Value::TimeTz(time, offset()?),
            DataType::Timestamp(_) => Value::Timestamp(calendar::timestamp(days, time).ok()?),
            _ => Value::TimestampTz(calendar::timestamp(days, time - i64::from(offset()?) * SECOND_MICROS).ok()?),
        })
    }
}

/// `UTC+3`, which by the POSIX rule lies three hours *west* of UTC.
fn posix_zone(name: &str, offset: &str) -> Option<Zone> {
    let (negative, digits) = split_sign(offset);
    let hours = digits.split(':').next()?;
    if !matches!(name, "utc" | "gmt") || hours.len() > 2 || !all_digits(&digits.replace(':', "")) {
        return None;
    }
    Zone::offset(&format!("{}{digits}", if negative { '+' } else { '-' }))
}
