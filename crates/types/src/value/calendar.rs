//! The proleptic Gregorian calendar over PostgreSQL's range, 4714 BC to 5874897 AD, which date crates do not reach.

use std::fmt;

use super::error::{Result, overflow};

pub(crate) const SECOND_MICROS: i64 = 1_000_000;
pub(crate) const MINUTE_MICROS: i64 = 60 * SECOND_MICROS;
pub(crate) const HOUR_MICROS: i64 = 60 * MINUTE_MICROS;
pub(crate) const DAY_MICROS: i64 = 24 * HOUR_MICROS;
/// From 1970-01-01 to 2000-01-01, the zero of dates and timestamps.
pub(crate) const UNIX_EPOCH_MICROS: i64 = -10_957 * DAY_MICROS;

const FIRST_DAY: i64 = -2_451_545;
const DATE_END_DAY: i64 = 2_145_031_949;
const TIMESTAMP_END_DAY: i64 = 106_751_983;
const ERA_DAYS: i64 = 146_097;
/// From 0000-03-01 to 2000-01-01. Years that start in March have their leap day last.
const MARCH_EPOCH_DAYS: i64 = 730_425;

/// A calendar date. Year 0 is 1 BC.
#[derive(Clone, Copy)]
pub(crate) struct Civil {
    pub year: i64,
    pub month: i64,
    pub day: i64,
}

impl Civil {
    pub(crate) fn from_days(days: i64) -> Self {
        let days = days + MARCH_EPOCH_DAYS;
        let (era, day_of_era) = (days.div_euclid(ERA_DAYS), days.rem_euclid(ERA_DAYS));
        let year_of_era = (day_of_era - day_of_era / 1460 + day_of_era / 36_524 - day_of_era / 146_096) / 365;
        let day_of_year = day_of_era - (365 * year_of_era + year_of_era / 4 - year_of_era / 100);
        let months_since_march = (5 * day_of_year + 2) / 153;
        let month = (months_since_march + 2) % 12 + 1;
        let day = day_of_year - (153 * months_since_march + 2) / 5 + 1;
        Self { year: era * 400 + year_of_era + i64::from(month <= 2), month, day }
    }

    pub(crate) fn to_days(self) -> i64 {
        let year = self.year - i64::from(self.month <= 2);
        let (era, year_of_era) = (year.div_euclid(400), year.rem_euclid(400));
        let day_of_year = (153 * ((self.month + 9) % 12) + 2) / 5 + self.day - 1;
        era * ERA_DAYS + year_of_era * 365 + year_of_era / 4 - year_of_era / 100 + day_of_year - MARCH_EPOCH_DAYS
    }

    pub(crate) fn month_days(self) -> i64 {
        match self.month {
            2 => 28 + i64::from(self.year % 4 == 0 && (self.year % 100 != 0 || self.year % 400 == 0)),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        }
    }

    /// Keeps the day of the month where it exists, and else takes the last.
    pub(crate) fn add_months(self, months: i64) -> Self {
        let total = self.year * 12 + self.month - 1 + months;
        let moved = Self { year: total.div_euclid(12), month: total.rem_euclid(12) + 1, ..self };
        Self { day: self.day.min(moved.month_days()), ..moved }
    }

    /// Writes `YYYY-MM-DD` and returns the era's suffix.
    fn write(self, f: &mut fmt::Formatter<'_>) -> Result<&'static str, fmt::Error> {
        let (year, era) = if self.year > 0 { (self.year, "") } else { (1 - self.year, " BC") };
        write!(f, "{year:04}-{:02}-{:02}", self.month, self.day)?;
        Ok(era)
    }
}

pub(crate) fn is_infinite_date(days: i32) -> bool {
    days == i32::MIN || days == i32::MAX
}

pub(crate) fn is_infinite(micros: i64) -> bool {
    micros == i64::MIN || micros == i64::MAX
}

pub(crate) fn date(days: i64) -> Result<i32> {
    if (FIRST_DAY..DATE_END_DAY).contains(&days) { Ok(days as i32) } else { Err(overflow("date")) }
}

/// The timestamp `micros` after the start of a day, if it is in range.
pub(crate) fn timestamp(days: i64, micros: i64) -> Result<i64> {
    let total = i128::from(days) * i128::from(DAY_MICROS) + i128::from(micros);
    let in_range = |micros: &i64| (FIRST_DAY * DAY_MICROS..TIMESTAMP_END_DAY * DAY_MICROS).contains(micros);
    i64::try_from(total).ok().filter(in_range).ok_or_else(|| overflow("timestamp"))
}

pub(crate) fn from_unix(micros: i64) -> Result<i64> {
    timestamp(UNIX_EPOCH_MICROS / DAY_MICROS, micros)
}

pub(crate) fn date_to_timestamp(days: i32) -> Result<i64> {
    match days {
        i32::MIN => Ok(i64::MIN),
        i32::MAX => Ok(i64::MAX),
        _ => timestamp(days.into(), 0),
    }
}

pub(crate) fn timestamp_to_date(micros: i64) -> i32 {
    match micros {
        i64::MIN => i32::MIN,
        i64::MAX => i32::MAX,
        _ => micros.div_euclid(DAY_MICROS) as i32,
    }
}

/// Rounds half away from zero to `precision` digits of a second.
pub(crate) fn round_micros(micros: i64, precision: Option<u8>) -> i64 {
    let unit = 10i64.pow(6u32.saturating_sub(precision.unwrap_or(6).into()));
    if is_infinite(micros) { micros } else { micros.saturating_add(micros.signum() * (unit / 2)) / unit * unit }
}

pub(super) fn write_date(f: &mut fmt::Formatter<'_>, days: i32) -> fmt::Result {
    if is_infinite_date(days) {
        return f.write_str(if days < 0 { "-infinity" } else { "infinity" });
    }
    let era = Civil::from_days(days.into()).write(f)?;
    f.write_str(era)
}

pub(super) fn write_timestamp(f: &mut fmt::Formatter<'_>, micros: i64, zone: &str) -> fmt::Result {
    if is_infinite(micros) {
        return write_date(f, timestamp_to_date(micros));
    }
    let era = Civil::from_days(micros.div_euclid(DAY_MICROS)).write(f)?;
    f.write_str(" ")?;
    write_clock(f, micros.rem_euclid(DAY_MICROS).unsigned_abs())?;
    write!(f, "{zone}{era}")
}

/// Writes `HH:MM:SS`, and the fraction if there is one.
pub(super) fn write_clock(f: &mut fmt::Formatter<'_>, micros: u64) -> fmt::Result {
    let (seconds, fraction) = (micros / SECOND_MICROS as u64, micros % SECOND_MICROS as u64);
    write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
    if fraction == 0 { Ok(()) } else { f.write_str(format!(".{fraction:06}").trim_end_matches('0')) }
}

pub(super) fn write_offset(f: &mut fmt::Formatter<'_>, offset_seconds: i32) -> fmt::Result {
    let seconds = offset_seconds.unsigned_abs();
    write!(f, "{}{:02}", if offset_seconds < 0 { '-' } else { '+' }, seconds / 3600)?;
    match (seconds / 60 % 60, seconds % 60) {
        (0, 0) => Ok(()),
        (minutes, 0) => write!(f, ":{minutes:02}"),
        (minutes, seconds) => write!(f, ":{minutes:02}:{seconds:02}"),
    }
}
