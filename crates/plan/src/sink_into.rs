//! `CREATE SINK ... INTO` a table: its query, and what the target must be for every change to find its row.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_catalog::job::{FragmentKind, ProjectFragment, SinkFragment};
use metasrv_catalog::{Column, Identity, Table, enums_in};
use metasrv_types::{ColumnId, DataType, Expr, FragmentId, StateTableId, quote_identifier};

use super::alter_column::is_lossless;
use super::draft::column_of;
use super::error::{Result, refuse};
use super::feed::{check_only_primary_key, key_columns};
use super::rows::find_columns;
use super::sink::require_primary_key;
use super::stability::is_immutable;
use super::{PlanError, Planner};

impl Planner<'_> {
    /// The stages after the merge. The replacement of the target's job tells the sink its downstream fragment.
    pub(super) fn table_sink(
        &mut self,
        from: &Table,
        target: Arc<Table>,
        listed: &[String],
        outputs: &[Expr],
        filter: Option<&Expr>,
    ) -> Result<Vec<FragmentKind>> {
        self.require_no_feed(&target, "write into")?;
        self.require_no_cycle(from, &target)?;
        let all = || from.columns.iter().map(|column| Expr::Column(column.name.clone())).collect();
        let outputs: Vec<Expr> = if outputs.is_empty() { all() } else { outputs.to_vec() };
        let filled = filled_columns(&target, listed, outputs.len())?;
        let resolve = |(output, column): (&Expr, &&Column)| {
            let about = |error: PlanError| error.about(column_of(&target.name, &column.name));
            self.resolve_query_expr(from, output, &column.data_type).map_err(about)
        };
        let outputs = outputs.iter().zip(&filled).map(resolve).collect::<Result<Vec<_>>>()?;
        let filter = filter.map(|filter| self.resolve_query_expr(from, filter, &DataType::Boolean));
        let filter = filter.transpose().map_err(|error| error.about("WHERE"))?;
        check_keys(from, &target, &outputs, &filled)?;
        let columns: Vec<_> = filled.iter().map(|column| column.id).collect();
        check_target(&target, &columns, "the sink")?;
        self.replace_job_of(target.id);
        let input = StateTableId(self.environment.next_id());
        let sink = SinkFragment::Table { downstream: FragmentId::default(), table: target, columns, input };
        Ok(vec![FragmentKind::Project(ProjectFragment { filter, outputs }), FragmentKind::Sink(sink)])
    }

    /// A delete computes its row again, and must get what the insert got.
    fn resolve_query_expr(&self, from: &Table, expr: &Expr, data_type: &DataType) -> Result<Expr> {
        let (expr, columns) = (self.resolve_assigned(from, expr, data_type)?, from.column_types());
        from.scope().bind(&expr, Some(data_type))?;
        if !is_immutable(&expr, &columns) {
            refuse!(Invalid, "the expression must be immutable, and not depend on the time, the time zone or chance");
        }
        if enums_in(&expr).next().is_some() {
            refuse!(Unsupported, "a cast to an enum is not supported in a sink. Write the label as a plain string");
        }
        Ok(expr)
    }

    fn require_no_cycle(&self, from: &Table, target: &Table) -> Result {
        let (mut pending, mut seen) = (vec![target], BTreeSet::new());
        while let Some(table) = pending.pop() {
            self.draft.note_read(&table.name);
            if table.id == from.id {
                refuse!(Invalid, "the changes of table {} would flow back into it. Choose another target", from.name);
            }
            let onward = self.draft.sinks(table.id).into_iter().filter_map(|sink| sink.target_table());
            pending.extend(onward.filter(|next| next.id != table.id && seen.insert(next.id)).map(|next| &**next));
        }
        Ok(())
    }
}

fn filled_columns<'t>(target: &'t Table, listed: &[String], outputs: usize) -> Result<Vec<&'t Column>> {
    let filled = match listed {
        [] => target.columns.iter().take(outputs).collect(),
        names => find_columns(target, names)?,
    };
    if filled.len() != outputs {
        refuse!(Invalid, "it selects {outputs} values for {} columns of table {}", filled.len(), target.name);
    }
    Ok(filled)
}

/// A key update that crosses regions arrives as two halves in either order, so no two upstream rows may share a row.
fn check_keys(from: &Table, target: &Table, outputs: &[Expr], filled: &[&Column]) -> Result {
    require_primary_key(from)?;
    require_primary_key(target)?;
    let target_key = key_columns(target);
    for upstream in key_columns(from).into_iter().filter_map(|name| from.column(name)) {
        let carries = |(output, column): (&Expr, &&Column)| {
            matches!(output, Expr::Column(name) if *name == upstream.name)
                && target_key.contains(column.name.as_str())
                && is_lossless(&upstream.data_type, &column.data_type)
        };
        if !outputs.iter().zip(filled).any(carries) {
            refuse!(
                Invalid,
                "the primary key of table {} must contain the whole key of table {}. Select {}, unchanged, into it",
                target.name,
                from.name,
                quote_identifier(&upstream.name)
            );
        }
    }
    Ok(())
}

/// A datanode must be able to make a whole row of the target from the `filled` columns.
pub(super) fn check_target(target: &Table, filled: &[ColumnId], sink: &str) -> Result {
    check_only_primary_key(target, sink)?;
    let key = key_columns(target);
    for column in &target.columns {
        let lack = match column.default.as_deref() {
            _ if filled.contains(&column.id) && column.identity == Some(Identity::Always) => {
                let subject = column_of(&target.name, &column.name);
                refuse!(Invalid, "{subject} is filled by {sink}, so it cannot be GENERATED ALWAYS. Use BY DEFAULT")
            }
            _ if filled.contains(&column.id) => continue,
            _ if key.contains(column.name.as_str()) => "be in the primary key",
            None if column.not_null => "be NOT NULL without a default",
            Some(default) if !default.sequences().is_empty() => "draw on a sequence",
            Some(default) if default.check(&[], Some(&column.data_type)).is_err() => {
                "have a default that metasrv cannot evaluate"
            }
            _ => continue,
        };
        refuse!(Invalid, "{} is not filled by {sink}, so it cannot {lack}", column_of(&target.name, &column.name));
    }
    Ok(())
}
