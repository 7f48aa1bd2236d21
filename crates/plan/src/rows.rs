//! `INSERT` and `TRUNCATE`, which change only rows.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::region::{OnConflict, RegionStep};
use metasrv_catalog::{
    Column, Deferral, Insert, InsertConflict, MAX_INSERT_BYTES, MAX_INSERT_ROWS, Overriding, Table, Truncate,
};
use metasrv_types::{EvalContext, Expr, QualifiedName, TableId, Value, ValueError, fit_expr_row, quote_identifier};

use super::constraint::first_repeat;
use super::draft::{Draft, column_of, no_column};
use super::error::{Result, refusal, refuse};
use super::{Environment, PlanError, PlanErrorKind, Planner, TableStep};
use crate::memory::Positions;

impl Planner<'_> {
    pub(super) fn truncate(&mut self, task: &Truncate) -> Result {
        let mut pending =
            task.names.iter().map(|name| Ok(self.draft.find_table(name)?.id)).collect::<Result<Vec<_>>>()?;
        let mut tables: BTreeSet<_> = pending.iter().copied().collect();
        while let Some(id) = pending.pop() {
            let name = self.draft.table(id).name.clone();
            for referrer in self.draft.referrers(&name).into_iter().filter(|referrer| tables.insert(*referrer)) {
                let other = &self.draft.table(referrer).name;
                if !task.cascade {
                    refuse!(
                        InUse,
                        "cannot truncate table {name}: table {other} refers to it. Name both, or add CASCADE"
                    );
                }
                self.warn(format!("truncate cascades to table {other}"));
                pending.push(referrer);
            }
        }
        let catalog = self.draft.catalog;
        for table in tables.into_iter().filter_map(|id| catalog.table_by_id(id)) {
            self.draft.claim(&table.name);
            self.require_no_feed(table, "truncate")?;
            self.change_rows(table, false);
            self.outcome.steps.push(TableStep::new(table.id, None, RegionStep::Truncate));
            self.outcome.data_loss.push(format!("all rows of table {}", table.name));
            if task.restart_identity {
                for sequence in self.draft.owned_sequences(table.id) {
                    self.draft.claim(&sequence.name);
                    self.restart_sequence(sequence.id, sequence.start);
                }
            }
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, task: &Insert) -> Result {
        let table = self.stored_table(self.draft.find_table(&task.table)?.id);
        self.require_no_feed(table, "insert into")?;
        let about = |error: PlanError| error.about(format_args!("INSERT INTO {}", table.name));
        let targets = target_columns(table, task).map_err(about)?;
        let on_conflict = resolve_conflict(table, &task.on_conflict).map_err(about)?;
        let rows = self.resolve_rows(task, &targets)?;
        let defaults = table.columns.iter().filter_map(|column| column.default.as_deref());
        defaults.flat_map(Expr::sequences).for_each(|sequence| self.draft.note_read(sequence));
        if self.draft.only_locks {
            // Any row may raise the version, and with it replace the table's jobs.
            self.change_rows(table, table.routes.len().min(rows.len()) == 1);
            return Ok(());
        }
        let local_defaults = self.local_defaults(table, &targets, &rows)?;
        let partitions = self.fit_rows(table, task, &rows, &local_defaults)?;
        let physical = table.physical.as_ref().and_then(|physical| self.draft.catalog.table(&physical.name));
        for filled in physical.into_iter().chain(self.draft.catalog.table_by_id(table.id)) {
            if !self.memory.has_regions(filled.id) {
                self.memory.filled.insert(filled.id, filled.clone());
            }
        }
        self.change_rows(table, partitions.len() == 1);
        for (partition, rows) in partitions {
            let step = RegionStep::Insert { rows, on_conflict: on_conflict.clone() };
            self.outcome.steps.push(TableStep::new(table.id, Some(table.routes[partition]), step));
        }
        Ok(())
    }

    /// Regions apply a change one by one, and only their version keeps a reader from mixing old rows with new. A lone
    /// insert into one region needs none, and a datanode that knows only single steps expects none.
    fn change_rows(&mut self, table: &Table, inserts_into_one_region: bool) {
        // The lookups of a foreign key to the table itself expect the change in every region.
        let refers_to_itself = table.enforced_foreign_keys().any(|(_, key)| key.referenced_table == table.name);
        let is_at_once = self.memory.is_lone && inserts_into_one_region && !refers_to_itself;
        if !is_at_once && self.runs_steps(table) {
            self.raise_region_version(table.id);
        }
    }

    pub(super) fn raise_region_version(&mut self, table: TableId) {
        self.draft.table_mut(table);
        self.raised.insert(table);
    }

    /// No refusal may quote a value, since history keeps it.
    fn resolve_rows(&self, task: &Insert, targets: &[&Column]) -> Result<Vec<Vec<Option<Expr>>>> {
        let resolve_cell = |cell: &Expr, column: &Column| {
            let mut expr = self.resolve_expr(&task.table.database, cell)?;
            if !expr.columns().is_empty() {
                refuse!(Invalid, "a value cannot refer to a column. If it is meant as text, put it in single quotes");
            }
            self.pin_literals(&mut expr, &[], Some(&column.data_type))?;
            self.spell_out_zone(&mut expr, &[], &column.data_type).map(|()| expr)
        };
        let resolve_row = |(number, row): (usize, &Vec<Option<Expr>>)| {
            let cells = row.iter().zip(targets).map(|(cell, column)| {
                let is_ignored = column.identity.is_some() && task.overriding == Overriding::UserValue;
                let resolved = cell.as_ref().filter(|_| !is_ignored).map(|cell| resolve_cell(cell, column));
                let about = |error: PlanError| {
                    error.about(format_args!("INSERT INTO {}, row {number}: column {:?}", task.table, column.name))
                };
                resolved.transpose().map_err(about)
            });
            cells.collect()
        };
        (1..).zip(&task.rows).map(resolve_row).collect()
    }

    /// The defaults that some row takes, with the file's time zone spelled out. Empty if the settings change none.
    fn local_defaults(
        &self,
        table: &Table,
        targets: &[&Column],
        rows: &[Vec<Option<Expr>>],
    ) -> Result<Vec<Option<Expr>>> {
        let local = |column: &Column| {
            let position = targets.iter().position(|target| target.id == column.id);
            let is_taken = position.is_none_or(|position| rows.iter().any(|row| row[position].is_none()));
            let Some(mut default) = column.default.as_deref().filter(|_| is_taken).cloned() else { return Ok(None) };
            let about =
                |error: PlanError| error.about(format_args!("the default of {}", column_of(&table.name, &column.name)));
            self.spell_out_zone(&mut default, &[], &column.data_type).map_err(about).map(|()| Some(default))
        };
        table.columns.iter().filter(|_| self.memory.settings.affects_dates()).map(local).collect()
    }

    /// The whole, checked rows of each partition that gets any.
    fn fit_rows(
        &mut self,
        table: &Table,
        task: &Insert,
        rows: &[Vec<Option<Expr>>],
        local_defaults: &[Option<Expr>],
    ) -> Result<BTreeMap<usize, Vec<Vec<Value>>>> {
        let mut columns = table.row_columns();
        columns.iter_mut().for_each(|column| column.generated_always &= task.overriding == Overriding::Nothing);
        columns.iter_mut().zip(local_defaults).for_each(|(column, default)| column.default = default.as_ref());
        let router = table.partition.router(&table.column_types())?;
        let now_micros = self.environment.now_micros();
        let mut context = Context {
            draft: &self.draft,
            positions: &mut self.memory.positions,
            environment: self.environment,
            now_micros,
            refusal: None,
        };
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        let mut bytes = 0;
        for (number, row) in (1..).zip(rows) {
            let values = fit_expr_row(&columns, &task.columns, row, &mut context).map_err(|error| {
                let kind = if error.unsupported { PlanErrorKind::Unsupported } else { PlanErrorKind::Invalid };
                let misfit = || PlanError::new(kind, format!("INSERT INTO {}, row {number}: {error}", table.name));
                context.refusal.take().unwrap_or_else(misfit)
            })?;
            bytes += values.iter().map(|value| size_of::<u64>() + value.heap_bytes()).sum::<usize>();
            if bytes > MAX_INSERT_BYTES {
                let (name, limit) = (&table.name, MAX_INSERT_BYTES >> 20);
                refuse!(
                    TooLarge,
                    "INSERT INTO {name} passes {limit} MiB at row {number}. Split it, or use: metasrv rows put"
                );
            }
            partitions.entry(router.route(&values)).or_default().push(values);
        }
        Ok(partitions)
    }
}

/// The column that each cell of a row is for.
fn target_columns<'t>(table: &'t Table, task: &Insert) -> Result<Vec<&'t Column>> {
    if task.rows.len() > MAX_INSERT_ROWS {
        refuse!(TooLarge, "it has more than {MAX_INSERT_ROWS} rows. Split it, or load them with: metasrv rows put");
    }
    let Some(width) = task.rows.first().map(Vec::len) else { refuse!(Invalid, "it has no row") };
    if task.rows.iter().any(|row| row.len() != width) {
        refuse!(Invalid, "its rows are not all of one length");
    }
    if let Some(column) = first_repeat(&task.columns) {
        refuse!(Invalid, "column {} is specified more than once", quote_identifier(column));
    }
    let targets = match task.columns.as_slice() {
        [] => table.columns.iter().take(width).collect(),
        names => find_columns(table, names)?,
    };
    if targets.len() != width {
        refuse!(Invalid, "the numbers of its values, {width}, and of its columns, {}, differ", targets.len());
    }
    Ok(targets)
}

pub(super) fn find_columns<'t>(table: &'t Table, names: &[String]) -> Result<Vec<&'t Column>> {
    names.iter().map(|name| table.column(name).ok_or_else(|| no_column(&table.name, name))).collect()
}

fn resolve_conflict(table: &Table, conflict: &InsertConflict) -> Result<OnConflict> {
    let InsertConflict::DoNothing { columns } = conflict else { return Ok(OnConflict::Refuse) };
    find_columns(table, columns)?;
    let wanted: BTreeSet<&str> = columns.iter().map(String::as_str).collect();
    let keys = table.keys().map(|(_, key)| (key.columns.iter().map(String::as_str).collect(), key.deferral));
    let indexes = table.indexes.iter().filter(|index| index.unique).filter_map(|index| index.plain_columns());
    let arbiters: Vec<(Vec<&str>, _)> = keys
        .chain(indexes.map(|columns| (columns, Deferral::NotDeferrable)))
        .filter(|(unique, _)| wanted.is_empty() || wanted == unique.iter().copied().collect())
        .collect();
    if arbiters.iter().any(|(_, deferral)| *deferral != Deferral::NotDeferrable) {
        refuse!(Invalid, "ON CONFLICT cannot rest on a DEFERRABLE key");
    }
    if wanted.is_empty() {
        return Ok(OnConflict::DoNothing(Vec::new()));
    }
    let (key, _) = arbiters.first().ok_or_else(|| refusal!(Invalid, "no unique key has the ON CONFLICT columns"))?;
    Ok(OnConflict::DoNothing(key.iter().filter_map(|name| table.column(name)).map(|column| column.id).collect()))
}

struct Context<'a> {
    draft: &'a Draft<'a>,
    positions: &'a mut Positions,
    environment: &'a mut dyn Environment,
    /// One time for the whole statement.
    now_micros: i64,
    /// The environment's own refusal, which the evaluator's error type cannot carry.
    refusal: Option<PlanError>,
}

impl EvalContext for Context<'_> {
    fn now(&mut self) -> std::result::Result<i64, ValueError> {
        Ok(self.now_micros)
    }

    fn nextval(&mut self, sequence: &QualifiedName) -> std::result::Result<i64, ValueError> {
        let next =
            self.draft.find_sequence(sequence).and_then(|sequence| self.positions.take(sequence, 1, self.environment));
        next.map_err(|refusal| ValueError::invalid(self.refusal.insert(refusal).message()))
    }

    fn random_uuid(&mut self) -> std::result::Result<[u8; 16], ValueError> {
        Ok(self.environment.random_uuid())
    }
}
