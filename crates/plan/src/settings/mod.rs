//! What a file's `SET` statements do to its later ones.
//!
//! Regions, clients and the catalog know no settings: they work in UTC, with ISO dates and qualified names. So a statement
//! is rewritten into one that means the same there, or else it is refused. After `SET TIME ZONE 'Asia/Tokyo'`:
//!
//! | Module | Rewrites | To |
//! |---|---|---|
//! | [`literals`] | `DEFAULT '2026-01-01 09:00'` | `DEFAULT '2026-01-01 00:00:00+00'` |
//! | [`operations`] | `SET day = created::date` | `SET day = (created AT TIME ZONE 'Asia/Tokyo')::date` |
//! | [`search_path`] | `DROP TABLE t` | `DROP TABLE public.t` |

mod literals;
mod operations;
mod search_path;

use metasrv_catalog::Settings;
use metasrv_types::{Columns, DataType, Expr, OpaqueType};

pub use self::search_path::qualify;
pub(crate) use self::search_path::qualify_in;
use crate::error::refusal;
use crate::{PlanError, Planner};

impl Planner<'_> {
    /// For definitions that come from the catalog, and not from the file.
    pub(crate) fn without_settings<T>(&mut self, plan: impl FnOnce(&mut Self) -> T) -> T {
        let settings = std::mem::take(&mut self.memory.settings);
        let planned = plan(self);
        self.memory.settings = settings;
        planned
    }
}

/// What is known of an operand's type.
#[derive(Clone, PartialEq)]
enum Typing {
    /// A quoted literal or NULL, which takes its type from where it stands.
    Literal,
    Known(DataType),
    Unknown,
}

fn typing(expr: &Expr, columns: Columns<'_>) -> Typing {
    match expr {
        Expr::String(_) | Expr::Null => Typing::Literal,
        Expr::Cast { to, .. } => to.data_type().map_or(Typing::Unknown, Typing::Known),
        _ => expr.data_type(columns).map_or(Typing::Unknown, Typing::Known),
    }
}

/// The type in which operands are compared or chosen from, as far as dates and times go.
fn common_typing(group: &[&mut Expr], columns: Columns<'_>) -> Typing {
    let rank = |typing: &Typing| match typing {
        Typing::Literal => 0,
        Typing::Known(known) if !is_dated(known) && !is_zoned(known) => 1,
        Typing::Unknown => 2,
        Typing::Known(known) => match known.element() {
            DataType::TimestampTz(_) => 5,
            DataType::Timestamp(_) => 4,
            _ => 3,
        },
    };
    group.iter().map(|operand| typing(operand, columns)).max_by_key(rank).unwrap_or(Typing::Literal)
}

/// The type of the values that an array or a range holds, or else the type itself.
fn innermost(data_type: &DataType) -> DataType {
    let bound =
        if let DataType::Opaque(opaque) = data_type.element() { OpaqueType::range_bound(*opaque) } else { None };
    bound.unwrap_or_else(|| data_type.element().unconstrained())
}

fn is_dated(data_type: &DataType) -> bool {
    matches!(innermost(data_type), DataType::Date | DataType::Timestamp(_) | DataType::TimestampTz(_))
}

fn is_zoned(data_type: &DataType) -> bool {
    matches!(innermost(data_type), DataType::TimestampTz(_) | DataType::TimeTz(_))
}

/// Refuses something whose result depends on the settings in a way that cannot be spelled out.
fn depends_on(settings: &Settings, what: impl std::fmt::Display) -> PlanError {
    let resets = match (&settings.time_zone, Settings { time_zone: None, ..settings.clone() }.affects_dates()) {
        (Some(_), true) => "RESET TIME ZONE; RESET DateStyle",
        (Some(_), false) => "RESET TIME ZONE",
        (None, _) => "RESET DateStyle",
    };
    refusal!(
        Unsupported,
        "{what} depends on this file's settings, and metasrv computes it only in UTC with ISO dates. Write it so that it \
         does not, or put this before the statement: {resets}"
    )
}
