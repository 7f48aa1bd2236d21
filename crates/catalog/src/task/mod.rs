//! What a user asks for: one task for each statement, with nothing validated yet.

mod sequence;
mod settings;
mod stream;
mod summary;
mod table;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumDiscriminants, EnumIter};

pub use sequence::{
    AlterEnum, AlterSequence, CreateEnum, CreateSequence, EnumAction, LabelPosition, OwnedBy, SequenceAction,
    SequenceOptions,
};
pub use settings::{ConstraintMode, Settings};
pub use stream::{AlterSource, CreateSink, CreateSource, SinkTarget, TableFeed};
pub use summary::list;
pub use table::{
    AlterAction, AlterTable, ColumnAction, ColumnDefinition, ConstraintDefinition, CreateIndex, CreateTable,
    IdentityDefinition, Insert, InsertConflict, LikeTable, Overriding, RenameIndex, Truncate, Update,
};

use crate::object::is_default;
use metasrv_types::{QualifiedName, SchemaName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, EnumDiscriminants)]
#[serde(rename_all = "snake_case")]
#[strum_discriminants(name(TaskKind), derive(Display, EnumIter, PartialOrd, Ord))]
pub enum Task {
    CreateDatabase(CreateDatabase),
    DropDatabase(DropDatabase),
    CreateSchema(CreateSchema),
    DropSchema(DropSchema),
    CreateTable(CreateTable),
    DropTable(DropObjects),
    UndropTable(UndropTable),
    PurgeTable(PurgeTable),
    AlterTable(AlterTable),
    CreateIndex(CreateIndex),
    RenameIndex(RenameIndex),
    DropIndex(DropObjects),
    Truncate(Truncate),
    Comment(Comment),
    CreateSequence(CreateSequence),
    AlterSequence(AlterSequence),
    DropSequence(DropObjects),
    CreateEnum(CreateEnum),
    AlterEnum(AlterEnum),
    DropEnum(DropObjects),
    Insert(Insert),
    Update(Update),
    CreateSource(CreateSource),
    AlterSource(AlterSource),
    DropSource(DropObjects),
    CreateSink(CreateSink),
    DropSink(DropObjects),
}

/// Creates a database with its `public` schema, or a fleet with no shards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateDatabase {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fleet: bool,
}

/// Without `cascade`, the database may hold nothing but an empty `public` schema.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DropDatabase {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cascade: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateSchema {
    pub name: SchemaName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DropSchema {
    pub names: Vec<SchemaName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cascade: bool,
}

/// Drops objects of one kind: all that are named, or none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DropObjects {
    pub names: Vec<QualifiedName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cascade: bool,
}

impl DropObjects {
    /// Drops one object, which must exist and have no dependents.
    pub fn new(name: QualifiedName) -> Self {
        Self { names: vec![name], if_exists: false, cascade: false }
    }
}

/// Brings back the table that was last dropped under this name, or the one that is kept under it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UndropTable {
    pub name: QualifiedName,
    /// Another name for it, in its own schema.
    pub to: Option<String>,
}

/// Deletes tables for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PurgeTable {
    pub tables: DropObjects,
    pub scope: PurgeScope,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PurgeScope {
    /// `DROP TABLE ... PURGE`.
    Live,
    /// `PURGE TABLE`: all that were dropped under a name, or the one that is kept under it.
    Dropped,
    /// The leader's own purge. It passes over a table that is poisoned, or that was dropped after this time.
    Expired { through_micros: i64 },
}

/// `COMMENT ON`. No text, or an empty one, removes the comment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comment {
    pub target: CommentTarget,
    #[serde(default, skip_serializing_if = "is_default")]
    pub text: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommentTarget {
    Database(String),
    Schema(SchemaName),
    Table(QualifiedName),
    Column { table: QualifiedName, column: String },
    Constraint { table: QualifiedName, constraint: String },
    Index(QualifiedName),
    Sequence(QualifiedName),
    Enum(QualifiedName),
}
