//! Typed tasks. Only their shape is checked here; the planner checks their meaning.

use metasrv_catalog::{
    AlterAction, AlterEnum, AlterSequence, AlterTable, ColumnAction, ColumnDefinition, Comment, CommentTarget,
    ConstraintDefinition, ConstraintKind, CreateDatabase, CreateEnum, CreateIndex, CreateSchema, CreateSequence,
    CreateTable, DropDatabase, DropObjects, DropSchema, EnumAction, IdentityDefinition, Insert, InsertConflict,
    LabelPosition, LikeTable, Overriding, OwnedBy, RenameIndex, SequenceAction, SequenceOptions, Task, Truncate,
};
use metasrv_types::Expr;

use super::model::{Model, Result, enumeration, field, message, oneof, wrapper};
use crate::v1;

wrapper!(Task = v1::Task { task });
// What is left out is SQL only.
oneof!(Task = task::Task {
    CreateDatabase(_), DropDatabase(_), CreateSchema(_), DropSchema(_),
    CreateTable(_), DropTable(_), AlterTable(_), Truncate(_), Insert(_), Comment(_),
    CreateIndex(_), RenameIndex(_), DropIndex(_),
    CreateSequence(_), AlterSequence(_), DropSequence(_),
    CreateEnum(_), AlterEnum(_), DropEnum(_),
    CreateSource(_), AlterSource(_), DropSource(_), CreateSink(_), DropSink(_),
} without (Update, UndropTable, PurgeTable));

message!(CreateDatabase = v1::CreateDatabase { name, if_not_exists, fleet });
message!(DropDatabase = v1::DropDatabase { name, if_exists, cascade });
message!(CreateSchema = v1::CreateSchema { name, if_not_exists });
message!(DropSchema = v1::DropSchema { names, if_exists, cascade });
message!(DropObjects = v1::DropObjects { names, if_exists, cascade });

message!(
    CreateTable = v1::CreateTable {
        name,
        if_not_exists,
        columns,
        like,
        constraints,
        time_index,
        partition,
        wal,
        from,
        on_physical_table,
    }
);
message!(LikeTable = v1::LikeTable { table, position, defaults, constraints, indexes, identity, comments });
message!(ColumnDefinition = v1::ColumnDefinition { name, data_type as r#type, nullable, not_null_name, default, identity, collation });
message!(IdentityDefinition = v1::IdentityDefinition { kind, sequence_name, options });
message!(ConstraintDefinition = v1::ConstraintDefinition { name, kind, not_valid, not_enforced });
oneof!(ConstraintKind = constraint_definition::Kind { PrimaryKey(_), Unique(_), Check(_), ForeignKey(_) });

message!(AlterTable = v1::AlterTable { name, if_exists, actions });
wrapper!(AlterAction = v1::AlterAction { action });
oneof!(AlterAction = alter_action::Action {
    AddColumn { column, constraints, if_not_exists },
    DropColumn { name, if_exists, cascade },
    AlterColumn { name, action },
    RenameColumn { from, to },
    AddConstraint(_),
    AddConstraintUsingIndex { name, index, primary, deferral },
    DropConstraint { name, if_exists, cascade },
    ValidateConstraint { name },
    AlterConstraint { name, deferral },
    EnforceConstraint { name, enforced },
    RenameConstraint { from, to },
    Rename(_),
    SetSchema(_),
    DropConnector,
} without (Repartition));
wrapper!(ColumnAction = v1::ColumnAction { action });
oneof!(ColumnAction = column_action::Action {
    SetType { data_type as r#type, collation, using },
    SetDefault(_),
    DropDefault,
    SetNotNull,
    SetNamedNotNull(_),
    DropNotNull,
    AddIdentity(_),
    SetIdentity { kind, options },
    DropIdentity { if_exists },
});

message!(CreateIndex = v1::CreateIndex { table, if_not_exists, index });
message!(RenameIndex = v1::RenameIndex { name, if_exists, to });
message!(Truncate = v1::Truncate { names, restart_identity, cascade });

message!(Comment = v1::Comment { target, text });
oneof!(CommentTarget = comment::Target {
    Database(_), Schema(_), Table(_), Index(_), Sequence(_), Enum(_),
    Column { table, column },
    Constraint { table, constraint },
});

message!(CreateSequence = v1::CreateSequence { name, if_not_exists, options });
message!(SequenceOptions = v1::SequenceOptions {
    data_type as r#type, increment, min, no_min, max, no_max, start, restart, restart_with, cache, cycle, owned_by,
});
wrapper!(OwnedBy = v1::OwnedBy { owner });
oneof!(OwnedBy = owned_by::Owner { None, Column { table, column } });
message!(AlterSequence = v1::AlterSequence { name, if_exists, action });
oneof!(SequenceAction = alter_sequence::Action { Options(_), SetValue { value, is_called }, Rename(_), SetSchema(_) });

message!(CreateEnum = v1::CreateEnum { name, labels });
message!(AlterEnum = v1::AlterEnum { name, action });
oneof!(EnumAction = alter_enum::Action {
    AddValue { label, if_not_exists, position },
    RenameValue { from, to },
    Rename(_),
    SetSchema(_),
});
oneof!(LabelPosition = alter_enum::add_value::Position { Before(_), After(_) } else Last);

message!(Insert = v1::Insert { table, columns, rows, overriding, on_conflict });
enumeration!(Overriding = v1::insert::Overriding { Nothing, SystemValue, UserValue } else Nothing);
oneof!(InsertConflict = insert::OnConflict { DoNothing { columns } } else Fail);

impl Model<v1::insert::Row> for Vec<Option<Expr>> {
    fn encode(&self) -> v1::insert::Row {
        v1::insert::Row {
            values: self.iter().map(|value| value.as_ref().map(Into::into).unwrap_or_default()).collect(),
        }
    }

    fn decode(row: v1::insert::Row) -> Result<Self> {
        let given = |value: v1::Expr| value.kind.is_some().then_some(value);
        field("values", row.values.into_iter().map(given).collect::<Vec<_>>())
    }
}
