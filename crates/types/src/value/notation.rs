//! What text leaves open, and a PostgreSQL session's settings decide: the time zone, and the order of a date's fields.

use serde::{Deserialize, Serialize};

use super::Zone;
use super::datetime::relative_days;
use crate::DataType;

/// The order of the fields in a date such as `04/03/24`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DateOrder {
    #[default]
    Mdy,
    Dmy,
    Ymd,
}

/// How to read the text of a value.
pub struct Notation {
    /// The zone of a time that names none.
    pub(super) zone: Zone,
    pub(super) order: DateOrder,
    /// What `now` and `today` refer to, in microseconds since 1970. Without it they are refused.
    pub(super) now_micros: Option<i64>,
    /// Text that means something else in another country is refused.
    pub(super) is_strict: bool,
    pub(super) is_stored: bool,
}

impl Notation {
    /// PostgreSQL's defaults, in UTC.
    pub const SQL: Self = Self::plain(false, false);
    /// For rows that come with no settings. `04.03.2024`, `IST` and the amount `1,50` are refused as ambiguous.
    pub const ROWS: Self = Self::plain(true, false);
    /// For what a region holds. An earlier release stored ranges and shapes unchecked, and those must stay readable.
    pub const STORED: Self = Self::plain(false, true);

    const fn plain(is_strict: bool, is_stored: bool) -> Self {
        Self { zone: Zone::SecondsEast(0), order: DateOrder::Mdy, now_micros: None, is_strict, is_stored }
    }

    pub fn of_session(zone: Zone, order: DateOrder, now_micros: i64) -> Self {
        Self { zone, order, now_micros: Some(now_micros), is_strict: false, is_stored: false }
    }

    /// Whether the text is `now`, `today` or one of their kin.
    pub fn is_relative(text: &str) -> bool {
        relative_days(&DataType::Date, text).is_some()
    }
}
