//! Catalog objects.

use metasrv_catalog::region::{EngineKind, WalOptions};
use metasrv_catalog::{
    Column, Constraint, ConstraintKind, Database, Deferral, Edit, Enum, ForeignKey, Identity, Index, IndexKey,
    IndexMethod, IndexTarget, Key, Object, PhysicalTable, ReferentialAction, Route, Schema, Sequence, SequenceOwner,
    StorageOption, Table,
};
use metasrv_types::PartitionRule;

use super::model::{Result, enumeration, field, message, oneof, wrapper};
use crate::{InvalidMessage, v1};

wrapper!(Edit = v1::CatalogEdit { edit });
oneof!(Edit = catalog_edit::Edit { Put(_), Remove(_) });
wrapper!(Object = v1::CatalogObject { object });
oneof!(Object = catalog_object::Object { Database(_), Schema(_), Table(_), Sequence(_), Enum(_), Source(_), Job(_) });

message!(Database = v1::Database { id, name, comment, fleet });
message!(Schema = v1::Schema { id, name, comment });
message!(Enum = v1::Enum { id, name, labels, comment });
message!(Sequence = v1::Sequence {
    id, name, data_type as r#type, start, increment, min, max, cache, cycle, owner, comment,
} without (dropped_as));
message!(SequenceOwner = v1::sequence::Owner { table as table_id, column as column_id, identity });

message!(Table = v1::Table {
    id, name, version, region_version, columns, constraints, indexes, time_index, partition, routes, wal, comment,
    last_column_id, last_constraint_id, physical,
} without (former_names, dropped) where has_a_route_for_each_partition);
message!(PhysicalTable = v1::PhysicalTable { name, regions as region_ids });
message!(Column = v1::Column { id, name, data_type as r#type, not_null, not_null_name, default, identity, collation, comment });
enumeration!(Identity = v1::Identity { Always, ByDefault });
message!(Route = v1::Route { region as region_id, node as node_id });
message!(WalOptions = v1::WalOptions { skip_wal });
wrapper!(PartitionRule = v1::Partitioning { rule });
oneof!(PartitionRule = partitioning::Rule {
    Hash { columns, partitions },
    Range { columns, partitions as bounds },
} else Single);

message!(Constraint = v1::Constraint { id, name, kind, not_valid, not_enforced, held_as_valid, comment });
oneof!(ConstraintKind = constraint::Kind { PrimaryKey(_), Unique(_), Check(_), ForeignKey(_) });
message!(Key = v1::Key { columns, include, nulls_not_distinct, deferral, storage, index_comment });
message!(
    ForeignKey = v1::ForeignKey {
        columns,
        referenced_table,
        referenced_columns,
        referenced_key,
        match_full,
        on_update,
        on_delete,
        on_delete_columns,
        deferral,
    }
);
enumeration!(ReferentialAction = v1::ReferentialAction {
    NoAction, Restrict, Cascade, SetNull, SetDefault,
} else NoAction);
enumeration!(Deferral = v1::Deferral { NotDeferrable, InitiallyImmediate, InitiallyDeferred } else NotDeferrable);

message!(
    Index = v1::Index {
        id,
        name,
        unique,
        method,
        keys,
        include,
        nulls_not_distinct,
        storage,
        predicate,
        validated,
        comment
    }
);
enumeration!(IndexMethod = v1::IndexMethod { Btree, Hash, Gist, Spgist, Gin, Brin } else Btree);
message!(IndexKey = v1::IndexKey { target, collation, operator_class, descending, nulls_first });
oneof!(IndexTarget = index_key::Target { Column(_), Expression(_) });
message!(StorageOption = v1::StorageOption { name, value });

enumeration!(EngineKind = v1::EngineKind { Sqlite, Postgres, Other });

impl TryFrom<v1::EngineKind> for EngineKind {
    type Error = InvalidMessage;

    fn try_from(wire: v1::EngineKind) -> Result<Self> {
        field("engine", i32::from(wire))
    }
}

/// Clients index the routes by partition.
fn has_a_route_for_each_partition(table: &Table) -> Result<()> {
    let (routes, partitions) = (table.routes.len(), table.partition.region_count());
    if routes != partitions {
        return Err(InvalidMessage::new(format!(
            "table {} has {routes} routes for {partitions} partitions",
            table.name
        )));
    }
    Ok(())
}
