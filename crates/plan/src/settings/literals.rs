//! PostgreSQL reads a quoted date or time once, under the settings and at the time of its statement. Such a literal is
//! replaced by its ISO text, which means the same to every later reader.

use metasrv_catalog::Settings;
use metasrv_types::{Columns, DataType, Expr, Notation, OpaqueType, SpecialForm, Value, ValueError, Zone};

use super::{Typing, common_typing, depends_on, is_dated, is_zoned, typing};
use crate::error::{Result, refusal};
use crate::relabel::operand_groups;
use crate::{PlanError, PlanErrorKind, Planner};

impl Planner<'_> {
    /// `target` is the type of the column that takes the result.
    pub(crate) fn pin_literals(&self, expr: &mut Expr, columns: Columns<'_>, target: Option<&DataType>) -> Result {
        let settings = &*self.memory.settings;
        let mut is_needed = settings.affects_dates();
        expr.walk(&mut |node| is_needed |= matches!(node, Expr::String(text) if Notation::is_relative(text)));
        if !is_needed {
            return Ok(());
        }
        let name = settings.time_zone.as_deref().unwrap_or("UTC");
        let zone =
            Zone::named(name).ok_or_else(|| refusal!(Invalid, "this server does not know the time zone {name}"))?;
        let notation = Notation::of_session(zone, settings.date_order, self.environment.now_micros());
        let (literals, mut outcome) = (Literals { settings, notation, columns }, Ok(()));
        expr.walk_mut(&mut |node| {
            if outcome.is_ok() {
                outcome = literals.pin_operands(node);
            }
        });
        outcome?;
        target.map_or(Ok(()), |target| literals.pin(expr, target))
    }
}

struct Literals<'a> {
    settings: &'a Settings,
    notation: Notation,
    columns: Columns<'a>,
}

impl Literals<'_> {
    fn pin_operands(&self, node: &mut Expr) -> Result {
        let instant = DataType::TimestampTz(None);
        match node {
            Expr::Cast { expr, to } => to.data_type().map_or(Ok(()), |to| self.pin(expr, &to)),
            Expr::Special { form: SpecialForm::AtTimeZone, args } => self.pin(&mut args[0], &instant),
            Expr::Function { name, args, .. } if name == "timezone" && args.len() == 2 => {
                self.pin(&mut args[1], &instant)
            }
            Expr::Binary { op, left, right } if op == "||" => {
                match common_typing(&[&mut **left, &mut **right], self.columns) {
                    Typing::Known(array @ DataType::Array(_)) => self.pin(left, &array).and(self.pin(right, &array)),
                    _ => Ok(()),
                }
            }
            // Beside a time, the literal is an interval.
            Expr::Binary { op, .. } if op == "+" => Ok(()),
            Expr::Quantified { left, array, .. } => match common_typing(&[&mut **left, &mut **array], self.columns) {
                Typing::Known(common) => {
                    self.pin(left, common.element())?;
                    self.pin(array, &common.array())
                }
                Typing::Literal => Ok(()),
                Typing::Unknown => self.require_plain([&**left, &**array]),
            },
            _ => self.pin_groups(node),
        }
    }

    fn pin_groups(&self, node: &mut Expr) -> Result {
        let mut groups = operand_groups(node);
        for group in &mut groups {
            match common_typing(group, self.columns) {
                Typing::Known(common) => group.iter_mut().try_for_each(|operand| self.pin(operand, &common))?,
                Typing::Literal => {}
                Typing::Unknown => self.require_plain(group.iter().map(|operand| &**operand))?,
            }
        }
        let is_ungrouped = groups.is_empty();
        // An operator such as `<@` gives a literal another type than that of the other operand.
        let is_foreign = |op: &str| !["=", "<>", "<", "<=", ">", ">=", "-"].contains(&op);
        let has_own_types = match &*node {
            Expr::Function { .. } | Expr::Special { .. } | Expr::Row(_) => is_ungrouped,
            Expr::Binary { op, left, right } => {
                let is_temporal = |it| matches!(typing(it, self.columns), Typing::Known(known) if is_dated(&known));
                is_foreign(op) && (is_temporal(left) || is_temporal(right))
            }
            _ => false,
        };
        if has_own_types { self.require_plain(node.operands()) } else { Ok(()) }
    }

    /// Text that is no value of the type is left for binding to report.
    fn pin(&self, expr: &mut Expr, data_type: &DataType) -> Result {
        if !is_dated(data_type) && !is_zoned(data_type) && !matches!(data_type.element(), DataType::Time(_)) {
            return Ok(());
        }
        match expr {
            Expr::String(text) => match self.readings(text, &data_type.unconstrained()) {
                (Ok(own), usual) if usual.as_ref() != Ok(&own) => *text = own.to_string(),
                // It may be a row's value, so it is not quoted.
                (Err(error), Ok(_)) => return Err(PlanError::new(PlanErrorKind::Invalid, error.to_string())),
                _ => {}
            },
            Expr::Array(items) => items.iter_mut().try_for_each(|item| self.pin(item, data_type.element()))?,
            _ => {}
        }
        Ok(())
    }

    /// For literals whose type is not known: refuses any that the settings would change if it were a date or a time.
    fn require_plain<'e>(&self, operands: impl IntoIterator<Item = &'e Expr>) -> Result {
        let instant = DataType::TimestampTz(None);
        let ranges = [OpaqueType::TsTzRange, OpaqueType::TsTzMultiRange].map(DataType::Opaque);
        let types = [&instant, &instant.clone().array(), &ranges[0], &ranges[1]];
        for operand in operands.into_iter().filter(|_| self.settings.affects_dates()) {
            if let Expr::String(text) = operand
                && !Notation::is_relative(text)
                && types.iter().map(|it| self.readings(text, it)).any(|(own, usual)| own.ok() != usual.ok())
            {
                return Err(depends_on(self.settings, "a date or time without a cast"));
            }
        }
        Ok(())
    }

    /// Under the settings, and by default.
    fn readings(&self, text: &str, data_type: &DataType) -> (Reading, Reading) {
        (Value::read(data_type, text, &self.notation), Value::parse(data_type, text))
    }
}

type Reading = std::result::Result<Value, ValueError>;
