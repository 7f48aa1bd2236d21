//! The catalog's objects, the tasks that change them, and what a leader and a datanode agree on. Internal to metasrv.

mod catalog;
mod change;
pub mod fleet;
pub mod job;
mod limits;
mod object;
pub mod region;
mod task;

pub use catalog::{Catalog, Relation};
pub use change::{Change, RegionWork, Repartition, WorkAction};
pub use limits::{
    MAX_ALTER_ACTIONS, MAX_CHANGE_BYTES, MAX_CHANGE_EDITS, MAX_COMMENT_BYTES, MAX_ENUM_LABELS, MAX_FILE_NAME_BYTES,
    MAX_FORMER_NAMES, MAX_HISTORY_EPOCHS, MAX_INSERT_BYTES, MAX_INSERT_ROWS, MAX_KEY_COLUMNS, MAX_LOGICAL_TABLES,
    MAX_NAME_BYTES, MAX_STATEMENT_NAMES, MAX_TABLE_COLUMNS, MAX_TABLE_CONSTRAINTS, MAX_TABLE_REGIONS, MAX_URL_BYTES,
};
pub use object::{
    CheckSupport, Column, Constraint, ConstraintKind, Database, Deferral, Dropped, Edit, Enum, ForeignKey, Identity,
    Index, IndexKey, IndexMethod, IndexTarget, Key, Object, PhysicalTable, ReferentialAction, Route, Schema, Sequence,
    SequenceOwner, SequencePosition, StorageOption, Table, Unenforceable, bound_sequences, enums_in,
};
pub use task::{
    AlterAction, AlterEnum, AlterSequence, AlterSource, AlterTable, ColumnAction, ColumnDefinition, Comment,
    CommentTarget, ConstraintDefinition, ConstraintMode, CreateDatabase, CreateEnum, CreateIndex, CreateSchema,
    CreateSequence, CreateSink, CreateSource, CreateTable, DropDatabase, DropObjects, DropSchema, EnumAction,
    IdentityDefinition, Insert, InsertConflict, LabelPosition, LikeTable, Overriding, OwnedBy, PurgeScope, PurgeTable,
    RenameIndex, SequenceAction, SequenceOptions, Settings, SinkTarget, TableFeed, Task, TaskKind, Truncate,
    UndropTable, Update, list,
};
