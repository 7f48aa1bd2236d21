//! Time zones: offsets, abbreviations and names. Names come from the system's time zone database.

use std::ops::Range;

use jiff::tz::{AmbiguousOffset, TimeZone};

use super::calendar::{HOUR_MICROS, SECOND_MICROS, UNIX_EPOCH_MICROS};
use super::{all_digits, split_sign, split_while};

/// From 2011-03-26 23:00 to 2014-10-25 22:00 UTC, `MSK` was four hours east of UTC, and not three.
const MSK_FOUR_HOURS: Range<i64> = 354_495_600 * SECOND_MICROS..467_589_600 * SECOND_MICROS;

pub enum Zone {
    SecondsEast(i32),
    /// The abbreviation `MSK`, which has no summer time, but has changed its meaning.
    Moscow,
    Named(TimeZone),
}

impl Zone {
    /// As `AT TIME ZONE` and a timestamp's text read it, where an abbreviation comes before a name.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let hours = match name.as_str() {
            "msk" => return Some(Self::Moscow),
            "sgt" => return Self::in_database("Asia/Singapore"),
            "z" | "zulu" | "ut" | "utc" | "uct" | "gmt" | "wet" | "etc/utc" => 0,
            "bst" | "cet" | "met" => 1,
            "cest" | "eet" | "ist" | "sast" => 2,
            "eest" => 3,
            "hkt" | "awst" => 8,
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
            _ => return Self::in_database(&name).or_else(|| posix_zone(&name)),
        };
        Some(Self::SecondsEast(hours * 3600))
    }

    /// The name by which [`Self::named`] knows the zone that `SET TIME ZONE` takes `setting` for. UTC is `UTC`.
    ///
    /// A bare number counts hours east of UTC, but `+09:00` is a POSIX rule, and lies to the west.
    pub fn name_of_setting(setting: &str) -> Option<String> {
        let lower = setting.to_ascii_lowercase();
        let zone = match (lower.parse::<f64>(), lower.trim_start_matches("etc/")) {
            (Ok(hours), _) => (hours.abs() < 16.0).then_some(Self::SecondsEast((hours * 3600.0) as i32))?,
            (_, "utc" | "uct" | "gmt" | "zulu" | "universal" | "greenwich") => Self::SecondsEast(0),
            // As settings these have summer time, and as abbreviations they have none.
            (_, "cet" | "eet" | "met" | "wet") => return None,
            _ if Self::in_database(&lower).is_some() => return Some(setting.to_owned()),
            _ => posix_zone(&lower).or_else(|| posix_zone(&format!("utc{lower}")))?,
        };
        Some(match zone.offset_at(0)? {
            0 => "UTC".to_owned(),
            east => {
                let (sign, seconds) = (if east > 0 { '-' } else { '+' }, east.abs());
                format!("UTC{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
            }
        })
    }

    fn in_database(name: &str) -> Option<Self> {
        TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).map(Self::Named)
    }

    /// Whether this zone goes by the abbreviation at about that time.
    pub(super) fn is_called(&self, abbreviation: &str, micros: i64) -> bool {
        let (Self::Named(zone), Some(instant)) = (self, instant(micros)) else { return false };
        zone.to_offset_info(instant).abbreviation().eq_ignore_ascii_case(abbreviation)
    }

    /// Reads `+H`, `+HH:MM`, `+HH:MM:SS` or `+HHMM`.
    pub(super) fn offset(text: &str) -> Option<Self> {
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
            Self::Moscow => Some(if MSK_FOUR_HOURS.contains(&utc_micros) { 4 * 3600 } else { 3 * 3600 }),
            Self::Named(zone) => Some(zone.to_offset(instant(utc_micros)?).seconds()),
        }
    }

    /// Seconds east of UTC at a wall-clock time. A skipped or repeated time is read as PostgreSQL reads it.
    pub(crate) fn offset_at_local(&self, local_micros: i64) -> Option<i32> {
        let zone = match self {
            Self::SecondsEast(seconds) => return Some(*seconds),
            Self::Moscow => return self.offset_at(local_micros.saturating_sub(3 * HOUR_MICROS)),
            Self::Named(zone) => zone,
        };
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

/// `UTC+3`, which by the POSIX rule lies three hours *west* of UTC.
fn posix_zone(text: &str) -> Option<Zone> {
    let (name, offset) = split_while(text, |c| c.is_ascii_lowercase());
    let (negative, digits) = split_sign(offset);
    let hours = digits.split(':').next()?;
    if !matches!(name, "utc" | "gmt") || hours.len() > 2 || !all_digits(&digits.replace(':', "")) {
        return None;
    }
    Zone::offset(&format!("{}{digits}", if negative { '+' } else { '-' }))
}
