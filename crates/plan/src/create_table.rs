//! `CREATE TABLE`.

use std::sync::Arc;

use metasrv_catalog::{CheckSupport, Column, CreateTable, MAX_KEY_COLUMNS, MAX_TABLE_REGIONS, Object, Route, Table};
use metasrv_types::{DataType, PartitionRule, QualifiedName, RegionId, TableId};

use super::draft::column_of;
use super::error::{Result, refuse};
use super::{PlanErrorKind, Planner, needs_postgres};
use crate::PlanError;

impl Planner<'_> {
    pub(super) fn create_table(&mut self, task: &CreateTable) -> Result {
        self.draft.require_schema(&task.name.schema_name())?;
        if let Err(taken) = self.claim_relation_name("table", &task.name) {
            return self.skip_if(task.if_not_exists && taken.kind() == PlanErrorKind::AlreadyExists, taken);
        }
        self.require_no_enum(&task.name)?;
        match &task.from {
            Some(feed) => self.create_fed_table(task, feed),
            None => self.define_table(task).map(drop),
        }
    }

    /// The name must be free.
    pub(super) fn define_table(&mut self, task: &CreateTable) -> Result<TableId> {
        let physical = self.find_physical(task)?;
        let models = self.find_models(task)?;
        let id = TableId(self.environment.next_id());
        self.draft.put(Object::Table(Arc::new(Table { wal: task.wal, ..Table::new(id, task.name.clone()) })));
        for position in 0..=task.columns.len() {
            for model in models.iter().filter(|model| model.clause.position as usize == position) {
                self.without_settings(|planner| planner.copy_columns(id, model))?;
            }
            task.columns.get(position).into_iter().try_for_each(|column| self.add_column(id, column))?;
        }
        self.set_time_index(id, task)?;
        self.set_partition(id, &task.partition)?;
        if let Some(physical) = physical {
            self.put_on_physical(id, physical)?;
        }
        self.add_initial_constraints(id, &task.constraints, &models)?;
        if physical.is_none() && !self.draft.only_locks {
            check_partition(self.draft.table(id))?;
            self.place_regions(id, task.from.is_some())?;
        }
        // Spare capacity would stay in the leader's memory for as long as the table does.
        let table = self.draft.table_mut(id);
        table.columns.shrink_to_fit();
        table.constraints.shrink_to_fit();
        Ok(id)
    }

    fn set_time_index(&mut self, table: TableId, task: &CreateTable) -> Result {
        let Some(name) = &task.time_index else { return Ok(()) };
        if task.columns.iter().any(|column| column.name == *name && column.nullable == Some(true)) {
            refuse!(Invalid, "{} is the TIME INDEX, so it cannot be NULL", column_of(&task.name, name));
        }
        check_time_index(self.draft.table(table), self.draft.column(table, name)?)?;
        self.draft.column_mut(table, name)?.not_null = true;
        self.draft.table_mut(table).time_index = Some(name.clone());
        Ok(())
    }

    pub(super) fn set_partition(&mut self, table: TableId, rule: &PartitionRule) -> Result {
        let name = &self.draft.table(table).name;
        let regions = rule.region_count();
        if regions == 0 {
            refuse!(Invalid, "table {name} has no partition. It needs at least one");
        }
        if regions > MAX_TABLE_REGIONS {
            refuse!(TooLarge, "table {name} has {regions} partitions, and the limit is {MAX_TABLE_REGIONS}");
        }
        if rule.columns().len() > MAX_KEY_COLUMNS {
            refuse!(TooLarge, "table {name} is partitioned on more than {MAX_KEY_COLUMNS} columns");
        }
        for column in rule.columns() {
            self.draft.column(table, column)?;
        }
        let rule = match rule {
            PartitionRule::Range { columns, partitions } => {
                let types = self.draft.table(table).column_types();
                let resolved = partitions.iter().map(|bound| {
                    let mut bound = self.resolve_expr(&name.database, bound)?;
                    self.pin_literals(&mut bound, &types, None)?;
                    self.spell_out_zone(&mut bound, &types, &DataType::Boolean).map(|()| bound)
                });
                let partitions = resolved.collect::<Result<_>>().map_err(|error| about_partitions(error, name))?;
                PartitionRule::Range { columns: columns.clone(), partitions }
            }
            other => other.clone(),
        };
        self.draft.table_mut(table).partition = rule;
        Ok(())
    }

    fn place_regions(&mut self, table: TableId, streamed: bool) -> Result {
        let regions = self.draft.table(table).partition.region_count();
        let nodes = match self.draft.table(table).needed_support() {
            _ if streamed => self.environment.place_streamed(regions)?,
            _ if needs_postgres(self.draft.table(table)).is_some() => {
                self.environment.place_enforcing(regions, CheckSupport::Full)?
            }
            CheckSupport::None => self.environment.place(regions)?,
            needed => self.environment.place_enforcing(regions, needed)?,
        };
        let routes = nodes.into_iter().map(|node| Route { region: RegionId(self.environment.next_id()), node });
        self.draft.table_mut(table).routes = routes.collect();
        Ok(())
    }
}

pub(super) fn check_time_index(table: &Table, column: &Column) -> Result {
    if !matches!(column.data_type, DataType::Timestamp(_) | DataType::TimestampTz(_)) {
        let subject = column_of(&table.name, &column.name);
        refuse!(Invalid, "{subject} is the TIME INDEX, so it must be a timestamp, not {}", column.data_type);
    }
    Ok(())
}

/// Refuses gaps, overlaps and types that cannot be partitioned on.
pub(super) fn check_partition(table: &Table) -> Result {
    if !table.partition.is_single() {
        table.partition.router(&table.column_types()).map_err(|error| about_partitions(error.into(), &table.name))?;
    }
    Ok(())
}

fn about_partitions(error: PlanError, table: &QualifiedName) -> PlanError {
    error.about(format_args!("the partitions of table {table}"))
}
