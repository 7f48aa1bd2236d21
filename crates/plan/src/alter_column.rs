//! `ALTER COLUMN`, and the values that existing rows get in a new or retyped column.

use metasrv_catalog::region::{ColumnSource, EngineKind, RegionStep};
use metasrv_catalog::{Column, ColumnAction, SequenceOptions, Table};
use metasrv_types::{CastContext, DataType, Expr, PureContext, SequenceId, TableId, TypeName, quote_identifier};

use super::column::{check_identity_options, check_identity_type, column_collation};
use super::constraint::{check_condition, key_index};
use super::create_table::{check_partition, check_time_index};
use super::draft::{column_of, constraint_of};
use super::error::{Result, refusal, refuse};
use super::expression::recordable;
use super::implicit_casts::{pin_casts, pin_default};
use super::index::check_index;
use super::{PlanError, Planner, TableStep};

impl<'a> Planner<'a> {
    pub(super) fn alter_column(&mut self, table: TableId, name: &str, action: &ColumnAction) -> Result {
        let column = self.draft.column(table, name)?.clone();
        let subject = column_of(&self.draft.table(table).name, name);
        if let (ColumnAction::DropIdentity { if_exists }, None) = (action, column.identity) {
            return self.skip_if(*if_exists, refusal!(Invalid, "{subject} is not an identity column"));
        }
        let altered = self.altered_column(table, column, action).map_err(|error| error.about(subject))?;
        *self.draft.column_mut(table, name)? = altered;
        Ok(())
    }

    fn altered_column(&mut self, table: TableId, mut column: Column, action: &ColumnAction) -> Result<Column> {
        match action {
            ColumnAction::SetType { data_type, collation, using } => {
                return self.retype(table, column, data_type, collation.as_deref(), using.as_ref());
            }
            ColumnAction::SetDefault(_) | ColumnAction::DropDefault | ColumnAction::DropNotNull
                if column.identity.is_some() =>
            {
                refuse!(Invalid, "it is an identity column. Use DROP IDENTITY first")
            }
            ColumnAction::SetDefault(expr) => column.default = self.resolve_default(table, &column.data_type, expr)?,
            ColumnAction::DropDefault => column.default = None,
            ColumnAction::SetNotNull => column.not_null = true,
            ColumnAction::SetNamedNotNull(name) => {
                self.claim_constraint_name(table, name, false)?;
                (column.not_null, column.not_null_name) = (true, Some(name.into()));
            }
            ColumnAction::DropNotNull => {
                check_may_be_null(self.draft.table(table), &column.name)?;
                (column.not_null, column.not_null_name) = (false, None);
            }
            ColumnAction::AddIdentity(identity) => {
                check_may_be_identity(&column)?;
                self.add_identity(table, &column.name, identity)?;
                return self.draft.column(table, &column.name).cloned();
            }
            ColumnAction::SetIdentity { kind, options } => {
                check_identity_options(options)?;
                self.set_sequence_options(self.identity_sequence(&column)?, options)?;
                column.identity = kind.or(column.identity);
            }
            ColumnAction::DropIdentity { .. } => {
                self.drop_identity(table, &column)?;
                (column.identity, column.default) = (None, None);
            }
        }
        Ok(column)
    }

    fn identity_sequence(&self, column: &Column) -> Result<SequenceId> {
        match column.identity_sequence() {
            Some(name) => Ok(self.draft.find_sequence(name)?.id),
            None => refuse!(Invalid, "it is not an identity column"),
        }
    }

    fn drop_identity(&mut self, table: TableId, column: &Column) -> Result {
        let sequence = self.draft.sequence_mut(self.identity_sequence(column)?).clone();
        self.draft.column_mut(table, &column.name)?.default = None;
        if let Some(dependent) = self.remove_sequence(&sequence).first() {
            refuse!(InUse, "its sequence is needed by {dependent}. Drop that first");
        }
        Ok(())
    }

    /// Gives the existing rows a new column's default.
    pub(super) fn fill_new_column(&mut self, table: TableId, name: &str) -> Result {
        let column = self.draft.column(table, name)?.clone();
        let about = |error: PlanError, planner: &Self| error.about(column_of(&planner.draft.table(table).name, name));
        match column.default.as_deref() {
            None | Some(Expr::Null) => Ok(()),
            Some(Expr::NextVal(sequence) | Expr::NextValText { sequence, .. }) => {
                let sequence = self.draft.find_sequence(sequence)?.id;
                self.fills.entry(table).or_default().serials.push((column.id, sequence));
                Ok(())
            }
            Some(default) => self.add_source(table, &column, default.clone()).map_err(|error| about(error, self)),
        }
    }

    fn add_source(&mut self, table: TableId, column: &Column, expr: Expr) -> Result {
        if !expr.sequences().is_empty() {
            refuse!(
                Unsupported,
                "existing rows can be numbered by a bare nextval only. Add the column without this default, then set it"
            );
        }
        let expr = self.row_expr(self.stored_table(table), expr, &column.data_type)?;
        self.fills.entry(table).or_default().sources.push(ColumnSource { column: column.id, expr });
        Ok(())
    }

    /// Readies an expression that regions compute for each row that `table` has, and assign to `data_type`.
    pub(super) fn row_expr(&self, table: &Table, mut expr: Expr, data_type: &DataType) -> Result<Expr> {
        self.spell_out_zone(&mut expr, &table.column_types(), data_type)?;
        // Only under a cast can 'now' be told from other text.
        if matches!(expr, Expr::String(_)) {
            expr = expr.cast(data_type.unconstrained());
        }
        expr.fold_now(self.environment.now_micros());
        // A region refuses what metasrv cannot evaluate only if it has a row that needs it.
        recordable(expr.check(&table.column_types(), Some(data_type)))?;
        if expr.columns().is_empty() && !expr.is_volatile() {
            recordable(expr.evaluate_as(data_type, &mut PureContext).map(drop))?;
        }
        Ok(expr)
    }

    /// Tells a dry run what only the rows can decide.
    pub(super) fn warn_of_unevaluable(&mut self) {
        for TableStep { table, step, .. } in &self.outcome.steps {
            let (sources, filter) = match step {
                RegionStep::Alter { sources, .. } => (sources, None),
                RegionStep::Update { assignments, filter } => (assignments, filter.as_ref()),
                RegionStep::Insert { .. } | RegionStep::Truncate => continue,
            };
            let Some(table) = self.draft.catalog.table_by_id(*table) else { continue };
            let is_on_sqlite = || table.routes.iter().any(|it| self.environment.engine(it.node) == EngineKind::Sqlite);
            // PostgreSQL follows any collation.
            let refusal = |expr: &Expr| match is_on_sqlite() {
                true => table.scope().bind(expr, None).err(),
                false => expr.check(&table.column_types(), None).err(),
            };
            if let Some(error) = sources.iter().map(|source| &source.expr).chain(filter).find_map(refusal) {
                self.outcome.warnings.push(format!("table {}: {error}, so this fails if a row needs it", table.name));
            }
        }
    }

    fn retype(
        &mut self,
        table: TableId,
        old: Column,
        data_type: &TypeName,
        collation: Option<&str>,
        using: Option<&Expr>,
    ) -> Result<Column> {
        let stored = self.stored_table(table);
        if stored.column_by_id(old.id).is_some_and(|stored| stored.data_type != old.data_type) {
            refuse!(Invalid, "its type cannot change twice in one statement");
        }
        let data_type = self.resolve_type(&stored.name.database, data_type)?;
        let using = using.map(|using| self.resolve_assigned(stored, using, &data_type)).transpose()?;
        let using = using.filter(|using| !matches!(using, Expr::Column(name) if *name == old.name));
        let collation = column_collation(collation, &data_type)?.map(Into::into);
        let default = old.default.as_deref().and_then(|default| pin_default(default, &old.data_type, &data_type));
        let new = Column { data_type, collation, default: default.map(Box::new), ..old.clone() };
        check_conversion(stored, &old, &new, using.as_ref())?;
        if new.identity.is_some() {
            check_identity_type(&new.data_type)?;
            let options = SequenceOptions { data_type: Some(new.data_type.type_name()), ..SequenceOptions::default() };
            self.set_sequence_options(self.identity_sequence(&new)?, &options)?;
        }
        if using.is_some() || !is_lossless(&old.data_type, &new.data_type) {
            let (subject, from, to) = (column_of(&stored.name, &old.name), &old.data_type, &new.data_type);
            self.outcome.data_loss.push(format!("the exact values of {subject}, converted from {from} to {to}"));
        }
        if let Some(fills) = self.fills.get_mut(&table) {
            fills.sources.retain(|earlier| earlier.column != new.id);
        }
        // The cast that is implied may depend on the time zone, and must then be spelled out.
        let (column, columns) = (Expr::column(&old.name), stored.column_types());
        let mut implied = column.clone();
        if using.is_none() {
            self.spell_out_zone(&mut implied, &columns, &new.data_type)?;
        }
        let using = using.or((implied != column).then_some(column));
        using.into_iter().try_for_each(|using| self.add_source(table, &new, using))?;
        if old.data_type.unconstrained() != new.data_type.unconstrained() {
            self.draft.table_mut(table).row_exprs_mut().for_each(|expr| pin_casts(expr, &old.name, &columns));
        }
        Ok(new)
    }

    /// Once every column has its new type: checks again all that is built on the retyped ones.
    pub(super) fn recheck_retyped(&self, id: TableId) -> Result {
        let (stored, table) = (self.stored_table(id), self.draft.table(id));
        let is_retyped = |new: &&Column| stored.column_by_id(new.id).is_some_and(|old| old.data_type != new.data_type);
        let retyped: Vec<_> = table.columns.iter().filter(is_retyped).map(|column| column.name.as_str()).collect();
        if retyped.is_empty() {
            return Ok(());
        }
        for constraint in &table.constraints {
            let about = |error: PlanError| error.about(constraint_of(&table.name, &constraint.name));
            if let Some(check) = constraint.check() {
                check
                    .validate()
                    .map_err(PlanError::from)
                    .and_then(|()| check_condition(table, check))
                    .map_err(about)?;
            } else if let Some(key) = constraint.key() {
                check_index(table, &key_index(key)).map_err(about)?;
            }
        }
        for index in &table.indexes {
            let about = |error: PlanError| error.about(format_args!("index {}", table.name.sibling(&index.name)));
            index.exprs().try_for_each(Expr::validate).map_err(|error| about(error.into()))?;
            check_index(table, index).map_err(about)?;
        }
        table.time_index.iter().try_for_each(|name| check_time_index(table, self.draft.column(id, name)?))?;
        check_partition(table)?;
        self.recheck_foreign_keys(id, &retyped)
    }

    /// The table as it was before the statement.
    pub(super) fn stored_table(&self, id: TableId) -> &'a Table {
        self.draft.catalog.table_by_id(id).expect("the table is older than the statement")
    }
}

fn check_conversion(table: &Table, old: &Column, new: &Column, using: Option<&Expr>) -> Result {
    let (from, to) = (&old.data_type, &new.data_type);
    if using.is_none() && !from.can_cast(to, CastContext::Assignment) {
        let name = quote_identifier(&old.name);
        refuse!(Invalid, "{from} cannot be cast automatically to {to}. You may need to add: USING {name}::{to}");
    }
    if let Some(default) = &new.default {
        recordable(default.check(&[], Some(to))).map_err(|_| {
            refusal!(Invalid, "its default cannot be cast automatically to {to}. Drop the default, and set it again")
        })?;
    }
    let moves_rows = || using.is_some() || (from != to && !table.partition.keeps_rows_in_place(from, to));
    if table.partition.columns().contains(&old.name) && moves_rows() {
        refuse!(Invalid, "the table is partitioned on it, and this change from {from} to {to} could move rows");
    }
    Ok(())
}

/// Whether every value either survives the assignment or fails it.
pub(super) fn is_lossless(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        _ if from == to || from.unconstrained() == *to => true,
        (DataType::Array(from), DataType::Array(to)) => is_lossless(from, to),
        (DataType::Numeric(Some((_, from))), DataType::Numeric(Some((_, to)))) => from <= to,
        (_, DataType::Numeric(digits)) => from.is_integer() && digits.is_none_or(|(_, scale)| scale >= 0),
        (DataType::Real | DataType::SmallInt | DataType::Integer, DataType::Double)
        | (DataType::Date, DataType::Timestamp(_) | DataType::TimestampTz(_))
        | (DataType::Timestamp(_), DataType::TimestampTz(None))
        | (DataType::TimestampTz(_), DataType::Timestamp(None)) => true,
        _ => to.is_string() || (from.is_integer() && to.is_integer()),
    }
}

fn check_may_be_null(table: &Table, column: &str) -> Result {
    if table.primary_key().is_some_and(|key| key.columns.iter().any(|name| name == column)) {
        refuse!(Invalid, "it is in the primary key, so it cannot be null. Drop the key first");
    }
    if table.time_index.as_deref() == Some(column) {
        refuse!(Invalid, "it is the TIME INDEX, so it cannot be null");
    }
    Ok(())
}

fn check_may_be_identity(column: &Column) -> Result {
    if column.identity.is_some() {
        refuse!(Invalid, "it is already an identity column");
    }
    if !column.not_null {
        refuse!(Invalid, "an identity column must be NOT NULL. Use SET NOT NULL first");
    }
    if column.default.is_some() {
        refuse!(Invalid, "it already has a default. Use DROP DEFAULT first");
    }
    Ok(())
}
