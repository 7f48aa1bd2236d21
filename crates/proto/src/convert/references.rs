//! Foreign keys as datanodes see them.

use metasrv_catalog::region::{Reference, ReferenceCheck, RowRules, StagedReferences};
use metasrv_types::ColumnId;

use super::model::{Model, Result, field, message};
use crate::v1;

message!(Reference = v1::RegionReference {
    name, columns as column_ids, match_full, not_valid, parent as parent_id, parent_name, parent_columns,
    parent_partition, parent_routes, parent_version, parent_is_staged,
} where is_whole);
message!(ReferenceCheck = v1::RegionReferenceCheck { step, reference, deferred_to });
message!(StagedReferences = v1::RegionStagedReferences { statements, references, checks, referenced });
message!(RowRules = v1::GetRowRulesResponse {
    table as table_id, version, partition, regions as region_ids, references, referenced, is_provisional,
} where has_a_region_for_each_partition);

impl Model<v1::ColumnIds> for Vec<ColumnId> {
    fn encode(&self) -> v1::ColumnIds {
        v1::ColumnIds { ids: self.iter().map(|id| id.0).collect() }
    }

    fn decode(wire: v1::ColumnIds) -> Result<Self> {
        field("ids", wire.ids)
    }
}

fn is_whole(reference: &Reference) -> Result<()> {
    let Reference { columns, parent_columns, parent_routes, parent_partition, .. } = reference;
    if columns.len() != parent_columns.len() || ![0, parent_partition.region_count()].contains(&parent_routes.len()) {
        return Err(crate::InvalidMessage::new("its columns or its routes do not match the parent's"));
    }
    Ok(())
}

fn has_a_region_for_each_partition(rules: &RowRules) -> Result<()> {
    if rules.regions.len() != rules.partition.region_count() {
        return Err(crate::InvalidMessage::new("its regions do not match its partitions"));
    }
    Ok(())
}
