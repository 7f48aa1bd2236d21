//! What a file has `SET` by the time of a statement, as far as the planner must know it.

use metasrv_types::DateOrder;
use serde::{Deserialize, Serialize};

use crate::object::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Empty unless it has several schemas. The task's bare names are then in
    /// [`SEARCHED_SCHEMA`](metasrv_types::SEARCHED_SCHEMA).
    #[serde(skip_serializing_if = "is_default")]
    pub search_path: Vec<String>,
    /// As `AT TIME ZONE` takes it. `None` is UTC.
    #[serde(skip_serializing_if = "is_default")]
    pub time_zone: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub date_order: DateOrder,
    /// `DateStyle` prints dates in a form other than ISO.
    #[serde(skip_serializing_if = "is_default")]
    pub prints_local_dates: bool,
    /// The `SET CONSTRAINTS` since the statement before, in order. The planner remembers them to the transaction's end.
    #[serde(skip_serializing_if = "is_default")]
    pub constraints: Vec<ConstraintMode>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConstraintMode {
    /// `None` is `ALL`.
    pub name: Option<String>,
    pub deferred: bool,
}

impl Settings {
    pub fn is_default(&self) -> bool {
        is_default(self)
    }

    /// Whether some date or time is read, computed or printed otherwise than by default.
    pub fn affects_dates(&self) -> bool {
        self.time_zone.is_some() || self.date_order != DateOrder::Mdy || self.prints_local_dates
    }
}
