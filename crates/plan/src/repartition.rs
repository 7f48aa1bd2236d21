//! `ALTER TABLE ... PARTITION`: gives a table another rule, and new regions for the partitions that differ.

use metasrv_catalog::{CheckSupport, Route, list};
use metasrv_types::{PartitionRule, RegionId, TableId};

use super::constraint::key_index;
use super::create_table::check_partition;
use super::error::{Result, refuse};
use super::index::check_partitioned_key;
use super::{Planner, needs_postgres};

impl Planner<'_> {
    pub(super) fn repartition(&mut self, id: TableId, rule: &PartitionRule) -> Result {
        let old = self.stored_table(id);
        let name = &old.name;
        if let Some(physical) = &old.physical {
            refuse!(Unsupported, "table {name} cannot be repartitioned: it lives in the regions of {}", physical.name);
        }
        let logical: Vec<_> = self.draft.catalog.logical_tables(name).map(|table| &table.name).collect();
        if !logical.is_empty() {
            refuse!(
                Unsupported,
                "table {name} cannot be repartitioned: it is the physical table of {}",
                list(&logical)
            );
        }
        if !self.memory.is_lone {
            refuse!(
                Unsupported,
                "repartitioning table {name} needs a transaction of its own. Put a COMMIT between it and the others"
            );
        }
        self.set_partition(id, rule)?;
        let new = self.draft.table(id);
        check_partition(new)?;
        let keys = new.keys().map(|(constraint, key)| (&constraint.name, key_index(key)));
        for (key, index) in keys.chain(new.indexes.iter().map(|index| (&index.name, index.clone()))) {
            check_partitioned_key(new, &index)
                .map_err(|error| error.about(format_args!("index {}", name.sibling(key))))?;
        }
        if new.partition == old.partition {
            return Ok(());
        }
        let kept = new.partition.counterparts(&old.partition, &old.column_types())?;
        self.raised.insert(id);
        if self.draft.only_locks {
            return Ok(());
        }
        if let Some(route) = old.routes.iter().find(|route| !self.environment.runs_steps(route.node)) {
            refuse!(Unsupported, "table {name} has a region on node {}, which cannot repartition it", route.node);
        }
        // What no node of the table enforces today need not be enforced afterwards.
        let held = old.routes.iter().map(|route| self.environment.check_support(route.node)).max();
        let needed = if needs_postgres(old).is_some() { CheckSupport::Full } else { old.needed_support() };
        let count = kept.iter().filter(|kept| kept.is_none()).count();
        let mut nodes = self.environment.place_gathering(count, needed.min(held.unwrap_or(needed)))?.into_iter();
        let route = |kept: Option<usize>| match kept {
            Some(partition) => Some(old.routes[partition]),
            None => Some(Route { region: RegionId(self.environment.next_id()), node: nodes.next()? }),
        };
        let routes = kept.into_iter().filter_map(route).collect();
        self.draft.table_mut(id).routes = routes;
        Ok(())
    }
}
