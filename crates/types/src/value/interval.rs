//! Intervals and their arithmetic.

use serde::{Deserialize, Serialize};

use super::calendar::{self, Civil, DAY_MICROS, HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS};
use super::error::{Result, overflow};
use crate::IntervalFields;

pub(super) const MONTH_DAYS: i64 = 30;

/// A span of time. The three fields are kept apart because months and days vary in length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Interval {
    /// PostgreSQL has these two since version 17, in the same form.
    pub(super) const INFINITY: Self = Self { months: i32::MAX, days: i32::MAX, micros: i64::MAX };
    pub(super) const NEGATIVE_INFINITY: Self = Self { months: i32::MIN, days: i32::MIN, micros: i64::MIN };

    pub fn is_infinite(self) -> bool {
        self == Self::INFINITY || self == Self::NEGATIVE_INFINITY
    }

    fn infinity(is_positive: bool) -> Self {
        if is_positive { Self::INFINITY } else { Self::NEGATIVE_INFINITY }
    }

    /// Where it takes a clock that stands at midnight.
    pub(crate) fn within_day(self) -> Result<i64> {
        if self.is_infinite() { Err(overflow("time")) } else { Ok(self.micros.rem_euclid(DAY_MICROS)) }
    }

    pub(crate) fn from_micros(micros: i64) -> Self {
        Self { micros, ..Self::default() }
    }

    pub(super) fn checked(months: i128, days: i128, micros: i128) -> Result<Self> {
        match (months.try_into(), days.try_into(), micros.try_into()) {
            (Ok(months), Ok(days), Ok(micros)) => Ok(Self { months, days, micros }),
            _ => Err(overflow("interval")),
        }
    }

    fn wide(self) -> (i128, i128, i128) {
        (self.months.into(), self.days.into(), self.micros.into())
    }

    /// The length by which intervals compare: a month is 30 days and a day 24 hours.
    pub(super) fn total_micros(self) -> i128 {
        let (months, days, micros) = self.wide();
        (months * i128::from(MONTH_DAYS) + days) * i128::from(DAY_MICROS) + micros
    }

    /// Drops the fields below those that the type keeps, and rounds the seconds.
    pub(super) fn constrain(self, fields: Option<IntervalFields>, precision: Option<u8>) -> Self {
        use IntervalFields::*;
        match fields {
            _ if self.is_infinite() => self,
            Some(Year) => Self { months: self.months / 12 * 12, days: 0, micros: 0 },
            Some(Month | YearToMonth) => Self { days: 0, micros: 0, ..self },
            Some(Day) => Self { micros: 0, ..self },
            Some(Hour | DayToHour) => Self { micros: self.micros / HOUR_MICROS * HOUR_MICROS, ..self },
            Some(Minute | DayToMinute | HourToMinute) => {
                Self { micros: self.micros / MINUTE_MICROS * MINUTE_MICROS, ..self }
            }
            _ => Self { micros: calendar::round_micros(self.micros, precision), ..self },
        }
    }

    /// `self + sign * other`.
    pub(crate) fn add(self, other: Self, sign: i128) -> Result<Self> {
        if other.is_infinite() {
            let sum = Self::infinity((other.micros > 0) == (sign > 0));
            return if self.is_infinite() && self != sum { Err(overflow("interval")) } else { Ok(sum) };
        }
        if self.is_infinite() {
            return Ok(self);
        }
        let (a, b) = (self.wide(), other.wide());
        Self::checked(a.0 + sign * b.0, a.1 + sign * b.1, a.2 + sign * b.2)
    }

    pub(crate) fn negate(self) -> Result<Self> {
        Self::default().add(self, -1)
    }

    /// Multiplies or divides each field, spilling fractions of months into days and of days into time.
    pub(crate) fn scale(self, apply: impl Fn(f64) -> f64) -> Result<Self> {
        if self.is_infinite() {
            let scaled = apply(self.micros.signum() as f64 * f64::INFINITY);
            return if scaled.is_nan() { Err(overflow("interval")) } else { Ok(Self::infinity(scaled > 0.0)) };
        }
        let to_micro = |value: f64| (value * 1e6).round_ties_even() / 1e6;
        let day_seconds = (DAY_MICROS / SECOND_MICROS) as f64;
        let (months, days) = (apply(self.months.into()), apply(self.days.into()));
        let spilled_days = to_micro(months.fract() * MONTH_DAYS as f64);
        let spilled_seconds = to_micro((days.fract() + spilled_days - spilled_days.trunc()) * day_seconds);
        let days = days.trunc() + spilled_days.trunc() + (spilled_seconds / day_seconds).trunc();
        let micros = (apply(self.micros as f64) + spilled_seconds % day_seconds * 1e6).round_ties_even();
        if !(months + days + micros).is_finite() {
            return Err(overflow("interval"));
        }
        Self::checked(months as i128, days as i128, micros as i128)
    }

    /// The time from `earlier` to `later`, in days and time.
    pub(crate) fn between(later: i64, earlier: i64) -> Result<Self> {
        let finite = !calendar::is_infinite(later) && !calendar::is_infinite(earlier);
        let micros = later.checked_sub(earlier).filter(|_| finite).ok_or_else(|| overflow("interval"))?;
        Ok(Self { months: 0, days: (micros / DAY_MICROS) as i32, micros: micros % DAY_MICROS })
    }

    /// Adds months, then days, then time, each of which must leave the timestamp in range.
    pub(crate) fn after(self, timestamp: i64) -> Result<i64> {
        if self.is_infinite() {
            let is_opposed = calendar::is_infinite(timestamp) && timestamp != self.micros;
            return if is_opposed { Err(overflow("timestamp")) } else { Ok(self.micros) };
        }
        if calendar::is_infinite(timestamp) {
            return Ok(timestamp);
        }
        let date = Civil::from_days(timestamp.div_euclid(DAY_MICROS)).add_months(self.months.into());
        let moved = calendar::timestamp(date.to_days(), timestamp.rem_euclid(DAY_MICROS))?;
        let moved = calendar::timestamp(self.days.into(), moved)?;
        calendar::timestamp(0, moved.saturating_add(self.micros))
    }
}
