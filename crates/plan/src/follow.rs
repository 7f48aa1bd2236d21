//! Whether the jobs around an edited table can follow the edit, whichever task made it.

use metasrv_catalog::job::{Job, SinkFragment, SourceQuery};
use metasrv_catalog::{Column, Edit, Object, Table};
use metasrv_types::{ColumnId, DataType, Expr};

use super::Planner;
use super::draft::column_of;
use super::error::{Result, refuse};
use super::feed::{check_against_source, check_only_primary_key};
use super::sink_into::check_target;

/// A table before and after the task.
struct Alteration<'t> {
    old: &'t Table,
    new: &'t Table,
    /// The columns whose values the regions compute anew. That goes through no outbox.
    refilled: Vec<ColumnId>,
    is_update: bool,
}

impl Planner<'_> {
    pub(super) fn follow_edits(&mut self) -> Result {
        let edited = self.draft.edits.values().filter_map(|edit| match edit {
            Edit::Put(Object::Table(table)) if self.draft.table_job(table.id).is_some() => Some(table.clone()),
            _ => None,
        });
        for new in edited.collect::<Vec<_>>() {
            let refilled = self.fills.get(&new.id).into_iter().flat_map(|fills| {
                fills.sources.iter().map(|source| source.column).chain(fills.serials.iter().map(|(column, _)| *column))
            });
            let (refilled, is_update) = (refilled.chain(self.updated.clone()).collect(), !self.updated.is_empty());
            let alteration = Alteration { old: self.stored_table(new.id), new: &new, refilled, is_update };
            // Actors must learn a new version of the regions at a barrier.
            if self.alters_regions(alteration.old, &new) || self.raised.contains(&new.id) {
                self.replace_job_of(new.id);
            }
            self.follow_with_reader(&alteration)?;
            self.draft.sinks(new.id).into_iter().try_for_each(|sink| alteration.check_sink(sink))?;
        }
        Ok(())
    }

    fn follow_with_reader(&mut self, alteration: &Alteration<'_>) -> Result {
        let Alteration { old, new, .. } = *alteration;
        let (Some(reader), Some(source)) = (self.reader(new.id).cloned(), self.feeder(new.id)) else { return Ok(()) };
        let disconnect = format!("First run: ALTER TABLE {} DROP CONNECTOR", old.name);
        alteration.keep_key(&format!("{source} feeds the table by it. {disconnect}"))?;
        check_only_primary_key(new, &source)?;
        // A column may follow the source to another type, and is then copied again.
        let is_retyped = |column: &&Column| old.column_by_id(column.id).is_some_and(|it| is_retyped(it, column));
        let retyped: Vec<_> = new.columns.iter().filter(is_retyped).collect();
        for column in old.columns.iter().filter(|column| new.column_by_id(column.id).is_some()) {
            let reason = || format!("{source} feeds it. Drop the column, and add it again as the source has it");
            if !retyped.iter().any(|it| it.id == column.id) {
                alteration.keep_column(column, reason)?;
            }
        }
        let added: Vec<_> = alteration.added().collect();
        if let Some(column) = added.iter().find(|column| column.not_null) {
            let subject = column_of(&new.name, &column.name);
            refuse!(Invalid, "{subject} has no values until it is backfilled. Add it nullable, and SET NOT NULL later");
        }
        if !added.is_empty() || !retyped.is_empty() {
            let query = SourceQuery { connection: reader.connection, table: Some(reader.table.clone()), slot: None };
            if let Some(found) = self.source_table(query)? {
                check_against_source(new, added.into_iter().chain(retyped), &reader.table, &found)?;
            }
        }
        Ok(())
    }
}

impl Alteration<'_> {
    fn added(&self) -> impl Iterator<Item = &Column> {
        self.new.columns.iter().filter(|column| self.old.column_by_id(column.id).is_none())
    }

    fn check_sink(&self, job: &Job) -> Result {
        let (Some(sink), name) = (job.sink(), &job.name) else { return Ok(()) };
        let reason = || format!("sink {name} uses it. First run: DROP SINK {name}");
        let used = match sink {
            SinkFragment::Table { table, columns, .. } if table.id == self.old.id => {
                self.keep_key(&reason())?;
                check_target(self.new, columns, &format!("sink {name}"))?;
                columns.clone()
            }
            SinkFragment::Table { .. } => {
                let exprs = job.project().into_iter().flat_map(|query| query.outputs.iter().chain(&query.filter));
                let columns = exprs.flat_map(Expr::columns).filter_map(|name| self.old.column(name));
                columns.map(|column| column.id).collect()
            }
            SinkFragment::Jsonl { schema, .. } | SinkFragment::Postgres { schema, .. } => {
                match schema.refresh_through {
                    Some(_) => self.refreshed_columns(job)?,
                    None => schema.columns.clone(),
                }
            }
        };
        for column in used.iter().filter_map(|id| self.old.column_by_id(*id)) {
            self.keep_column(column, reason)?;
        }
        if matches!(sink, SinkFragment::Jsonl { .. }) { Ok(()) } else { self.keep_key(&reason()) }
    }

    /// The columns that must stay as they are for a sink that refreshes its schema.
    fn refreshed_columns(&self, sink: &Job) -> Result<Vec<ColumnId>> {
        if let Some(column) = self.added().find(|column| self.refilled.contains(&column.id)) {
            refuse!(
                InUse,
                "cannot add {} with a default: sink {} would not get the values of the existing rows. Add it without, \
                 and then SET DEFAULT",
                column_of(&self.new.name, &column.name),
                sink.name
            );
        }
        let key = key_ids(self.old);
        let all = self.old.columns.iter().map(|column| column.id);
        Ok(all.filter(|id| key.contains(id) || self.new.column_by_id(*id).is_some()).collect())
    }

    fn keep_column(&self, old: &Column, reason: impl Fn() -> String) -> Result {
        let verb = match self.new.column_by_id(old.id) {
            None => "drop",
            Some(new) if new.name != old.name => "rename",
            Some(_) if self.is_update && self.refilled.contains(&old.id) => "update",
            Some(new) if !old.data_type.widens_to(&new.data_type) || self.refilled.contains(&old.id) => {
                "change the type of"
            }
            Some(_) => return Ok(()),
        };
        refuse!(InUse, "cannot {verb} {}: {}", column_of(&self.old.name, &old.name), reason())
    }

    fn keep_key(&self, reason: &str) -> Result {
        if key_ids(self.old) != key_ids(self.new) {
            refuse!(InUse, "cannot change the primary key of table {}: {reason}", self.old.name);
        }
        Ok(())
    }
}

fn key_ids(table: &Table) -> Vec<ColumnId> {
    table.primary_key().map(|key| table.column_ids(&key.columns)).unwrap_or_default()
}

/// Whether the column has another type than before, beyond what becomes of its enum.
pub(super) fn is_retyped(old: &Column, new: &Column) -> bool {
    let enum_id = |column: &Column| column.data_type.enum_ref().map(|it| it.id);
    old.data_type != new.data_type && (enum_id(old).is_none() || enum_id(old) != enum_id(new))
}

/// An enum may get a new name, or more labels.
pub(super) fn keeps_values(old: &DataType, new: &DataType) -> bool {
    old == new || (old.enum_ref().is_some() && old.widens_to(new))
}
