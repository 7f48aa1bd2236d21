//! Operations that a statement computes now, and whose result depends on the time zone or on `DateStyle`. The common ones
//! get their zone spelled out, and the rest are refused.
//!
//! What is only stored, such as a default, stays as written: in PostgreSQL too it follows the settings of each writer.

use std::mem;

use metasrv_catalog::{AlterAction, ColumnAction, Settings, Task};
use metasrv_types::{
    Columns, DataType, DateOrder, Expr, Interval, Notation, PureContext, SpecialForm, Value, ValueKeyword,
};

use super::{Typing, common_typing, depends_on, innermost, is_dated, is_zoned, typing};
use crate::Planner;
use crate::draft::constraint_of;
use crate::error::Result;
use crate::relabel::operand_groups;

const INSTANT: DataType = DataType::TimestampTz(None);
const WALL_CLOCK: DataType = DataType::Timestamp(None);
/// These make a date or a time of plain text or numbers.
const CONSTRUCTORS: [&str; 6] = ["date", "make_timestamptz", "timestamp", "timestamptz", "timetz", "to_timestamp"];
/// The parts of an instant that are the same in every zone.
const UNZONED_FIELDS: [&str; 4] = ["epoch", "microsecond", "millisecond", "second"];

impl Planner<'_> {
    /// Rewrites an expression whose result the statement assigns to a column of type `target`.
    pub(crate) fn spell_out_zone(&self, expr: &mut Expr, columns: Columns<'_>, target: &DataType) -> Result {
        let settings = &*self.memory.settings;
        if !settings.affects_dates() {
            return Ok(());
        }
        let (operations, mut outcome) = (Operations { settings, columns }, Ok(()));
        expr.walk_mut(&mut |node| {
            if outcome.is_ok() {
                outcome = operations.rewrite(node);
            }
        });
        outcome.and_then(|()| operations.convert(expr, target))
    }

    /// Regions test rows in UTC, so a statement that has them test a check must not depend on the difference.
    pub(crate) fn require_plain_checks(&self, task: &Task) -> Result {
        let retypes = |it: &_| matches!(it, AlterAction::AlterColumn { action: ColumnAction::SetType { .. }, .. });
        let (name, tests_all) = match task {
            _ if !self.memory.settings.affects_dates() => return Ok(()),
            Task::Insert(task) => (&task.table, true),
            Task::Update(task) => (&task.table, true),
            Task::AlterTable(task) => (&task.name, task.actions.iter().any(retypes)),
            _ => return Ok(()),
        };
        let old = self.draft.catalog.table(name).filter(|old| tests_all || self.memory.has_regions(old.id));
        let Some((old, new)) = old.and_then(|old| Some((old, self.draft.table_if_present(old.id)?))) else {
            return Ok(());
        };
        for (constraint, check) in new.constraints.iter().filter_map(|it| Some((it, it.check()?))) {
            let was_valid = old.constraints.iter().any(|it| it.id == constraint.id && !it.not_valid);
            let mut rewritten = check.clone();
            if (tests_all || !(was_valid || constraint.not_valid))
                && (self.spell_out_zone(&mut rewritten, &new.column_types(), &DataType::Boolean).is_err()
                    || rewritten != *check)
            {
                return Err(depends_on(&self.memory.settings, constraint_of(&new.name, &constraint.name)));
            }
        }
        Ok(())
    }
}

struct Operations<'a> {
    settings: &'a Settings,
    columns: Columns<'a>,
}

impl Operations<'_> {
    fn rewrite(&self, node: &mut Expr) -> Result {
        if let Expr::Binary { op, left, right } = node
            && op == "||"
        {
            return self.convert(left, &DataType::Text).and(self.convert(right, &DataType::Text));
        }
        let groups = operand_groups(node);
        let is_grouped = !groups.is_empty();
        for mut group in groups {
            self.unify(&mut group)?;
        }
        match node {
            Expr::Cast { expr, to } => to.data_type().map_or(Ok(()), |to| self.convert(expr, &to)),
            Expr::Keyword { .. } => self.read_clock(node),
            Expr::Quantified { left, array, .. } => self.unify(&mut [&mut **left, &mut **array]),
            Expr::Binary { .. } => self.add_interval(node),
            Expr::Special { form: SpecialForm::AtTimeZone, args } => self.at_named_zone(&mut args[0]),
            Expr::Function { name, args, .. } if name == "timezone" && args.len() == 2 => {
                self.at_named_zone(&mut args[1])
            }
            Expr::Function { .. } | Expr::Special { .. } | Expr::Subscript { .. } if !is_grouped => {
                self.check_call(node)
            }
            _ => Ok(()),
        }
    }

    /// Where a date or a wall-clock time meets an instant, it becomes one.
    fn unify(&self, group: &mut [&mut Expr]) -> Result {
        let Typing::Known(common) = common_typing(group, self.columns) else { return Ok(()) };
        for operand in group {
            match (typing(operand, self.columns), common.element()) {
                (Typing::Known(own), DataType::TimestampTz(_)) if is_dated(&own) && !is_zoned(&own) => {
                    self.convert(operand, &INSTANT)?;
                }
                (Typing::Known(DataType::Time(_)), DataType::TimeTz(_)) | (Typing::Literal | Typing::Unknown, _) => {
                    self.convert(operand, &common)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Readies an operand for its cast to `to`.
    fn convert(&self, expr: &mut Expr, to: &DataType) -> Result {
        use DataType::*;
        let (has_zone, to) = (self.settings.time_zone.is_some(), to.unconstrained());
        if let Some(word) = relative_word(expr).filter(|_| is_dated(&to) || matches!(to, Time(_) | TimeTz(_))) {
            // Such a word in a default is read each time that the default is.
            if has_zone && !word.trim().to_ascii_lowercase().starts_with("now") {
                return Err(depends_on(self.settings, format_args!("'{word}'")));
            } else if has_zone {
                *expr = now();
                self.convert(expr, &to)?;
                replace(expr, |local| local.cast(to));
            }
            return Ok(());
        }
        let from = match typing(expr, self.columns) {
            Typing::Known(from) if from.unconstrained() != to => from,
            Typing::Unknown if is_dated(&to) || is_zoned(&to) => {
                return Err(depends_on(self.settings, format_args!("a cast to {to}")));
            }
            _ => return Ok(()),
        };
        let depends = match (&from, &to) {
            (Date | Timestamp(_), TimestampTz(_)) => {
                self.at_zone(expr, Some(WALL_CLOCK));
                false
            }
            (TimestampTz(_), Date | Time(_) | Timestamp(_)) => {
                self.at_zone(expr, None);
                false
            }
            // An array of literals takes its type from the cast around it.
            _ if matches!(expr, Expr::Array(items) if items.iter().all(|it| matches!(it, Expr::String(_) | Expr::Null))) => {
                false
            }
            _ => {
                let reads_date = from.element().is_string() && is_dated(&to);
                let prints_date = is_dated(&from) && to.element().is_string();
                has_zone && (matches!(innermost(&from), TimestampTz(_)) || is_zoned(&to))
                    || reads_date && self.settings.date_order != DateOrder::Mdy
                    || prints_date && self.settings.prints_local_dates
            }
        };
        if depends { Err(depends_on(self.settings, format_args!("a cast from {from} to {to}"))) } else { Ok(()) }
    }

    /// Turns an instant into the wall-clock time in the file's zone, or the other way round.
    fn at_zone(&self, expr: &mut Expr, first_cast: Option<DataType>) {
        let Some(zone) = &self.settings.time_zone else { return };
        first_cast.into_iter().for_each(|to| replace(expr, |value| value.cast(to)));
        replace(expr, |value| Expr::Special { form: SpecialForm::AtTimeZone, args: vec![value, Expr::string(zone)] });
    }

    /// `AT TIME ZONE` takes a date as the instant of the session's midnight.
    fn at_named_zone(&self, value: &mut Expr) -> Result {
        match typing(value, self.columns) {
            Typing::Known(DataType::Date | DataType::Time(_)) => self.convert(value, &INSTANT),
            _ => Ok(()),
        }
    }

    fn read_clock(&self, node: &mut Expr) -> Result {
        let &mut Expr::Keyword { keyword, precision } = node else { return Ok(()) };
        let digits = precision.map(|digits| digits.min(6));
        let local = match keyword {
            _ if self.settings.time_zone.is_none() => return Ok(()),
            ValueKeyword::CurrentDate => DataType::Date,
            ValueKeyword::LocalTimestamp => DataType::Timestamp(digits),
            ValueKeyword::LocalTime => DataType::Time(digits),
            ValueKeyword::CurrentTime => return Err(depends_on(self.settings, "CURRENT_TIME")),
            _ => return Ok(()),
        };
        *node = now();
        self.at_zone(node, None);
        replace(node, |wall_clock| wall_clock.cast(local));
        Ok(())
    }

    /// PostgreSQL moves an instant by months and then by days on the wall clock, and only then by the time.
    fn add_interval(&self, node: &mut Expr) -> Result {
        let Expr::Binary { op, left, right } = node else { return Ok(()) };
        let is_instant = |it: &Expr| matches!(typing(it, self.columns), Typing::Known(DataType::TimestampTz(_)));
        let is_interval = |it: &Expr| match typing(it, self.columns) {
            Typing::Known(known) => matches!(known, DataType::Interval(..)),
            _ => op == "+",
        };
        let (instant, interval) = match op.as_str() {
            _ if self.settings.time_zone.is_none() => return Ok(()),
            "+" | "-" if is_instant(left) && is_interval(right) => (left, right),
            "+" if is_instant(right) && is_interval(left) => (right, left),
            _ => return Ok(()),
        };
        let interval_type = DataType::Interval(None, None);
        let Interval { months, days, micros } = match interval.evaluate_as(&interval_type, &mut PureContext) {
            Ok(Value::Interval(by)) if (by.months, by.days) != (0, 0) && !by.is_infinite() => by,
            Ok(_) => return Ok(()),
            Err(_) => {
                return Err(depends_on(self.settings, "adding a computed interval to a timestamp with time zone"));
            }
        };
        let add = |sum: &mut Expr, part| {
            replace(sum, |sum| Expr::binary(sum, op.as_str(), Value::Interval(part).to_expr(&interval_type)));
        };
        let (mut sum, none) = (mem::replace(&mut **instant, Expr::Null), Interval::default());
        for part in [Interval { months, ..none }, Interval { days, ..none }].into_iter().filter(|part| *part != none) {
            self.at_zone(&mut sum, None);
            add(&mut sum, part);
            self.at_zone(&mut sum, None);
        }
        add(&mut sum, Interval { micros, ..none });
        *node = sum;
        Ok(())
    }

    /// Nothing is known of how a function uses the settings, so one that could is refused.
    fn check_call(&self, call: &Expr) -> Result {
        let (name, args) = match call {
            Expr::Function { name, .. } => (name.as_str(), call.operands()),
            Expr::Special { form, .. } => (form.name(), call.operands()),
            _ => ("a subscript", call.operands()),
        };
        match (name, &args[..]) {
            (_, []) | ("to_timestamp", [_]) => return Ok(()),
            ("date_part" | "date_trunc" | "extract", [Expr::String(field), instant])
                if UNZONED_FIELDS.contains(&field.trim_end_matches('s'))
                    && matches!(typing(instant, self.columns), Typing::Known(DataType::TimestampTz(_))) =>
            {
                return Ok(());
            }
            _ => {}
        }
        let result = typing(call, self.columns);
        let may_be_zoned = |typing: &Typing| match typing {
            Typing::Known(known) => is_zoned(known),
            _ => false,
        };
        let is_affected = |arg: &Expr| match typing(arg, self.columns) {
            Typing::Known(known) if is_dated(&known) && self.settings.prints_local_dates => true,
            // Where a function has no form for a date, the date becomes an instant.
            Typing::Known(DataType::Date) if result == Typing::Unknown => self.settings.time_zone.is_some(),
            typing => may_be_zoned(&typing) && self.settings.time_zone.is_some(),
        };
        if CONSTRUCTORS.contains(&name) || may_be_zoned(&result) || args.into_iter().any(is_affected) {
            return Err(depends_on(self.settings, name));
        }
        Ok(())
    }
}

/// `'now'` or one of its kin, perhaps cast to text as in old schemas.
fn relative_word(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::String(text) if Notation::is_relative(text) => Some(text),
        Expr::Cast { expr, to } if to.data_type() == Some(DataType::Text) => relative_word(expr),
        _ => None,
    }
}

fn now() -> Expr {
    Expr::function("now", Vec::new())
}

fn replace(expr: &mut Expr, wrap: impl FnOnce(Expr) -> Expr) {
    *expr = wrap(mem::replace(expr, Expr::Null));
}
