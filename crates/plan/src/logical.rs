//! Logical tables: what one takes from its physical table, and what neither may change while they are bound.
//!
//! Whoever changes a logical table shares the lock of its physical table. So logical tables change side by side, and
//! the physical table's lock alone holds them all still.

use metasrv_catalog::{CreateTable, Edit, MAX_LOGICAL_TABLES, Object, PhysicalTable, Route, Table, list};
use metasrv_types::{QualifiedName, RegionId, TableId, quote_identifier};

use super::Planner;
use super::draft::column_of;
use super::error::{Result, refuse};
use super::feed::check_same_database;
use super::follow::keeps_values;

impl<'a> Planner<'a> {
    /// The physical table that the task asks for, if it can take one more logical table.
    pub(super) fn find_physical(&self, task: &CreateTable) -> Result<Option<&'a Table>> {
        let Some(wanted) = task.on_physical_table.as_deref() else { return Ok(None) };
        let name = &task.name;
        check_same_database(name, wanted)?;
        let found = self.draft.find_table(wanted).map_err(|error| error.about(format_args!("logical table {name}")))?;
        let physical = self.stored_table(found.id);
        if let Some(host) = &physical.physical {
            refuse!(Invalid, "table {name} cannot be on {wanted}, which is logical itself. Put it on {}", host.name);
        }
        if task.wal.skip_wal && !physical.wal.skip_wal {
            refuse!(Invalid, "table {name} cannot skip_wal, because its physical table {wanted} does not");
        }
        if self.draft.catalog.logical_table_count(wanted) >= MAX_LOGICAL_TABLES {
            refuse!(
                TooLarge,
                "table {wanted} has {MAX_LOGICAL_TABLES} logical tables, which is the limit. Put {name} on another"
            );
        }
        Ok(Some(physical))
    }

    /// Gives a new table, which has its columns, the physical table's partition rule, nodes and WAL options.
    pub(super) fn put_on_physical(&mut self, id: TableId, physical: &Table) -> Result {
        let table = self.draft.table(id);
        let (name, host) = (table.name.clone(), &physical.name);
        if !table.partition.is_single() && table.partition != physical.partition {
            refuse!(Invalid, "table {name} takes its partitions from table {host}. Leave out the PARTITION clause");
        }
        for needed in physical.partition.columns().iter().filter_map(|column| physical.column(column)) {
            if table.column(&needed.name).is_none_or(|own| own.data_type != needed.data_type) {
                let (column, data_type) = (quote_identifier(&needed.name), &needed.data_type);
                refuse!(Invalid, "table {name} needs column {column} {data_type}: table {host} is partitioned on it");
            }
        }
        if physical.wal.skip_wal && !table.wal.skip_wal {
            self.warn(format!("table {name} takes skip_wal from table {host}, so a crash may lose its rows"));
        }
        let own = |route: &Route| Route { region: RegionId(self.environment.next_id()), node: route.node };
        let routes = physical.routes.iter().map(own).collect();
        let regions = physical.routes.iter().map(|route| route.region).collect();
        let table = self.draft.table_mut(id);
        table.physical = Some(Box::new(PhysicalTable { name: host.clone(), regions }));
        (table.partition, table.wal, table.routes) = (physical.partition.clone(), physical.wal, routes);
        Ok(())
    }

    /// Refuses to rename or retype a partition column of a table that shares its rule, whichever task did so.
    pub(super) fn keep_shared_partitions(&self) -> Result {
        let catalog = self.draft.catalog;
        for edit in self.draft.edits.values() {
            let Edit::Put(Object::Table(new)) = edit else { continue };
            let Some(old) = catalog.table_by_id(new.id) else { continue };
            let other = match (&old.physical, catalog.logical_tables(&old.name).next()) {
                (Some(physical), _) => format!("physical table {}", physical.name),
                (None, Some(logical)) => format!("logical table {}", logical.name),
                (None, None) => continue,
            };
            for column in old.partition.columns().iter().filter_map(|name| old.column(name)) {
                if new.column(&column.name).is_none_or(|now| !keeps_values(&column.data_type, &now.data_type)) {
                    let subject = column_of(&old.name, &column.name);
                    refuse!(InUse, "cannot change {subject}: its {other} is partitioned on it too");
                }
            }
        }
        Ok(())
    }

    /// Refuses to drop a table unless its logical tables go too. `CASCADE` does not reach their rows.
    pub(super) fn require_no_logical_tables(&self, name: &QualifiedName) -> Result {
        let left = self.draft.catalog.logical_tables(name).filter(|it| self.draft.table_if_present(it.id).is_some());
        let left: Vec<_> = left.filter(|table| table.dropped.is_none()).map(|table| &table.name).collect();
        if !left.is_empty() {
            refuse!(InUse, "cannot drop table {name}: it is the physical table of {}. Drop those first", list(&left));
        }
        Ok(())
    }
}
