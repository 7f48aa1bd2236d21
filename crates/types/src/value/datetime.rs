//! Reads dates, times and timestamps: ISO 8601, month names, numbers in the session's order, offsets and zone names.

use super::calendar::{self, Civil, DAY_MICROS, HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS, UNIX_EPOCH_MICROS};
use super::error::{Result, bad_range, bad_syntax, excerpt};
use super::{DateOrder, Notation, Value, ValueError, Zone, is_space, split_while, trim_space};
use crate::DataType;

#[rustfmt::skip]
const MONTHS: [&str; 12] = [
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];
/// Each stands for zones that are hours apart, such as Israel's and India's.
const SHARED_ABBREVIATIONS: [&str; 4] = ["ast", "bst", "cst", "ist"];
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

pub(super) fn parse(data_type: &DataType, text: &str, notation: &Notation) -> Result<Value> {
    if let Some(days) = relative_days(data_type, text) {
        let Some(now) = notation.now_micros else {
            return Err(ValueError::unsupported(format!("{} here; write the date or time itself", excerpt(text))));
        };
        let value = relative(data_type, calendar::from_unix(now)?, days, &notation.zone);
        return value.ok_or_else(|| bad_range(data_type.unconstrained(), text));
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
    if let Some(message) = fields.ambiguity(data_type, notation) {
        return Err(ValueError::bad_value(message, text));
    }
    fields.value(data_type, notation).ok_or_else(|| bad_range(data_type.unconstrained(), text))
}

/// The time `now`, or else the local midnight that many `days` after it.
fn relative(data_type: &DataType, now: i64, days: Option<i64>, zone: &Zone) -> Option<Value> {
    let offset = zone.offset_at(now)?;
    let local = now + i64::from(offset) * SECOND_MICROS;
    let (today, time) = (local.div_euclid(DAY_MICROS), local.rem_euclid(DAY_MICROS));
    match days {
        None => local_value(data_type, today, time, |_| Some(offset)),
        Some(days) => local_value(data_type, today + days, 0, |midnight| zone.offset_at_local(midnight)),
    }
}

/// `offset_at` gives the seconds east of UTC at a wall-clock time.
fn local_value(data_type: &DataType, days: i64, time: i64, offset_at: impl Fn(i64) -> Option<i32>) -> Option<Value> {
    let offset = || offset_at(days.saturating_mul(DAY_MICROS).saturating_add(time));
    Some(match data_type {
        DataType::Date => Value::Date(calendar::date(days).ok()?),
        DataType::Time(_) => Value::Time(time),
        DataType::TimeTz(_) => Value::TimeTz(time, offset()?),
        DataType::Timestamp(_) => Value::Timestamp(calendar::timestamp(days, time).ok()?),
        _ => Value::TimestampTz(calendar::timestamp(days, time - i64::from(offset()?) * SECOND_MICROS).ok()?),
    })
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
    /// The date is one run of digits, in which the year comes first even when it is short.
    is_joined: bool,
    clock: Option<Clock>,
    afternoon: Option<bool>,
    before_christ: Option<bool>,
    zone: Option<Zone>,
    zone_name: &'a str,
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
            self.is_joined = true;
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
                set_once(&mut self.zone, Zone::named(name)?)?;
                self.zone_name = name;
                return Some(rest);
            }
        }
        Some(rest)
    }

    fn days(&self, order: DateOrder) -> Option<i64> {
        let number = |text: &str| text.parse::<i32>().ok().map(i64::from);
        let (year_text, month, day) = match (self.month_name, &self.numbers[..]) {
            (Some(month), &[year, day]) if year.len() > 2 || self.is_joined => (year, month, day),
            (Some(month), &[year, day]) if order == DateOrder::Ymd && day.len() <= 2 => (year, month, day),
            (Some(month), &[day, year]) => (year, month, day),
            (None, &[year, month, day]) if year.len() > 2 || order == DateOrder::Ymd => {
                (year, number(month).filter(|_| month.len() <= 2)?, day)
            }
            (None, &[day, month, year]) if order == DateOrder::Dmy => (year, number(month)?, day),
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

    /// Why the text could mean another value too, if that is a reason to refuse it.
    fn ambiguity(&self, data_type: &DataType, notation: &Notation) -> Option<&'static str> {
        let days = |order| self.days(order);
        let has_year_first = self.numbers.first().is_none_or(|first| first.len() > 2);
        if notation.is_strict
            && !has_year_first
            && let Some(usual) = days(DateOrder::Mdy)
            && [DateOrder::Dmy, DateOrder::Ymd].into_iter().filter_map(days).any(|other| other != usual)
        {
            return Some("ambiguous date, whose day, month and year could be in another order (write YYYY-MM-DD)");
        }
        if !matches!(data_type, DataType::TimeTz(_) | DataType::TimestampTz(_)) {
            return None;
        }
        let Some(zone) = &self.zone else {
            let needs_date = self.date_parts() == 0 && matches!(notation.zone, Zone::Named(_));
            return needs_date.then_some("ambiguous time, whose offset depends on the day (write the offset)");
        };
        // PostgreSQL 18 takes the session's own abbreviations first, and earlier versions do not.
        let differs_by_version = || {
            let local = self.days(notation.order).unwrap_or(0).saturating_mul(DAY_MICROS);
            let local = local.saturating_add(self.time_of_day().unwrap_or(0));
            notation.zone.is_called(self.zone_name, local)
                && notation.zone.offset_at_local(local).zip(zone.offset_at_local(local)).is_some_and(|(a, b)| a != b)
        };
        let is_shared = notation.is_strict && SHARED_ABBREVIATIONS.contains(&self.zone_name);
        (is_shared || (matches!(notation.zone, Zone::Named(_)) && differs_by_version()))
            .then_some("ambiguous time zone abbreviation (write the offset, or a name such as Asia/Kolkata)")
    }

    fn value(&self, data_type: &DataType, notation: &Notation) -> Option<Value> {
        let days = if self.date_parts() == 0 { 0 } else { self.days(notation.order)? };
        let zone = self.zone.as_ref().unwrap_or(&notation.zone);
        local_value(data_type, days, self.time_of_day()?, |local| zone.offset_at_local(local))
    }
}
