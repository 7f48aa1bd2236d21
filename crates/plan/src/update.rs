//! `UPDATE`, with expressions of the row alone. Each region computes it by itself, like a change of type.

use metasrv_catalog::region::{ColumnSource, RegionStep};
use metasrv_catalog::{Column, Identity, Table, Update};
use metasrv_types::{DataType, Expr, quote_identifier};

use super::constraint::first_repeat;
use super::draft::{column_of, constraint_of};
use super::error::{Result, refuse};
use super::expression::require_no_sequence;
use super::feed::key_columns;
use super::{PlanError, Planner, TableStep};

impl Planner<'_> {
    pub(super) fn update(&mut self, task: &Update) -> Result {
        let table = self.stored_table(self.draft.find_table(&task.table)?.id);
        self.require_no_feed(table, "update")?;
        let names: Vec<_> = task.assignments.iter().map(|(name, _)| name.clone()).collect();
        if let Some(name) = first_repeat(&names) {
            refuse!(Invalid, "UPDATE {} assigns column {} more than once", table.name, quote_identifier(name));
        }
        let mut assignments = Vec::new();
        for (name, value) in &task.assignments {
            let column = self.draft.column(table.id, name)?;
            let subject = column_of(&table.name, name);
            let about = |error: PlanError| error.about(format_args!("cannot update {subject}"));
            let expr = self.assigned_value(table, column, value.as_ref()).map_err(about)?;
            assignments.push(ColumnSource { column: column.id, expr });
            if self.memory.base.table_by_id(table.id).is_some_and(|stored| stored.column_by_id(column.id).is_some()) {
                self.outcome.data_loss.push(format!("the former values of {subject}"));
            }
        }
        let condition = |filter| self.row_expr(table, self.resolve_region_expr(table, filter)?, &DataType::Boolean);
        let filter = task.filter.as_ref().map(condition).transpose().map_err(|error| error.about("WHERE"))?;
        self.updated = assignments.iter().map(|assignment| assignment.column).collect();
        self.raise_region_version(table.id);
        let step = RegionStep::Update { assignments, filter };
        self.outcome.steps.push(TableStep::new(table.id, None, step));
        Ok(())
    }

    fn assigned_value(&self, table: &Table, column: &Column, value: Option<&Expr>) -> Result<Expr> {
        if key_columns(table).contains(column.name.as_str()) {
            refuse!(Unsupported, "it is in the primary key");
        }
        if table.partition.columns().contains(&column.name) {
            refuse!(Unsupported, "the table is partitioned on it");
        }
        for referrer in self.draft.referrers(&table.name).into_iter().map(|id| self.draft.table(id)) {
            let mut keys = referrer.foreign_keys().filter(|(_, key)| key.referenced_table == table.name);
            if let Some((constraint, _)) = keys.find(|(_, key)| key.referenced_columns.contains(&column.name)) {
                refuse!(Unsupported, "{} refers to it", constraint_of(&referrer.name, &constraint.name));
            }
        }
        if column.identity == Some(Identity::Always) && value.is_some() {
            refuse!(Invalid, "it is GENERATED ALWAYS");
        }
        let expr = match value {
            Some(value) => self.resolve_assigned(table, value, &column.data_type)?,
            None => column.default.as_deref().cloned().unwrap_or(Expr::Null),
        };
        require_no_sequence(&expr)?;
        self.row_expr(table, expr, &column.data_type)
    }
}
