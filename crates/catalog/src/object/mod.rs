//! What the catalog holds. Objects are immutable and shared: a change puts a new copy under the same id.
//!
//! A table refers to columns, tables and sequences by name and embeds its enums, so that it can be printed, and its
//! rows checked, without the rest of the catalog. The planner rewrites those references when their target changes.

mod constraint;
mod dropped;
mod enforcement;
mod index;
mod references;
mod regions;
mod sequence;
mod table;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use constraint::{Constraint, ConstraintKind, Deferral, ForeignKey, Key, ReferentialAction};
pub use dropped::Dropped;
pub use enforcement::{CheckSupport, Unenforceable};
pub use index::{Index, IndexKey, IndexMethod, IndexTarget, StorageOption};
pub use references::{bound_sequences, enums_in};
pub use sequence::{Sequence, SequenceOwner, SequencePosition};
pub use table::{Column, Identity, PhysicalTable, Route, Table};

use crate::job::{Job, Source};
use metasrv_types::DatabaseName;
use metasrv_types::{DataType, EnumId, EnumRef, ObjectId, QualifiedName, SchemaName};

/// A set of schemas. No object refers to one in another database.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Database {
    pub id: ObjectId,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    /// Its shards are the user's own PostgreSQL databases or schemas, and the catalog holds nothing inside it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fleet: bool,
}

/// A namespace for tables, indexes, sequences and enums.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub id: ObjectId,
    pub name: SchemaName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
}

/// An enumerated type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Enum {
    pub id: EnumId,
    pub name: QualifiedName,
    /// In sort order.
    pub labels: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
}

impl Enum {
    /// The type as a column holds it.
    pub fn data_type(&self) -> DataType {
        DataType::Enum(self.reference())
    }

    pub fn reference(&self) -> Arc<EnumRef> {
        Arc::new(EnumRef { id: self.id, name: self.name.clone(), labels: self.labels.clone() })
    }
}

/// Anything that is stored under an id of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Database(Arc<Database>),
    Schema(Arc<Schema>),
    Table(Arc<Table>),
    Sequence(Arc<Sequence>),
    Enum(Arc<Enum>),
    Source(Arc<Source>),
    Job(Arc<Job>),
}

impl Object {
    pub fn id(&self) -> ObjectId {
        match self {
            Self::Database(database) => database.id,
            Self::Schema(schema) => schema.id,
            Self::Table(table) => table.id.into(),
            Self::Sequence(sequence) => sequence.id.into(),
            Self::Enum(definition) => definition.id.into(),
            Self::Source(source) => source.id.into(),
            Self::Job(job) => job.id.into(),
        }
    }

    /// The database that the object is, or lies in.
    pub fn database(&self) -> &str {
        match self {
            Self::Database(database) => &database.name,
            Self::Schema(schema) => &schema.name.database,
            Self::Table(table) => &table.name.database,
            Self::Sequence(sequence) => &sequence.name.database,
            Self::Enum(definition) => &definition.name.database,
            Self::Source(source) => &source.name.database,
            Self::Job(job) => &job.name.database,
        }
    }
}

/// Kind and name, as in `table default.public.orders`.
impl std::fmt::Display for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Database(database) => write!(f, "database {}", DatabaseName(&database.name)),
            Self::Schema(schema) => write!(f, "schema {}", schema.name),
            Self::Table(table) => write!(f, "table {}", table.name),
            Self::Sequence(sequence) => write!(f, "sequence {}", sequence.name),
            Self::Enum(definition) => write!(f, "type {}", definition.name),
            Self::Source(source) => write!(f, "source {}", source.name),
            Self::Job(job) if job.sink().is_some() => write!(f, "sink {}", job.name),
            Self::Job(job) => write!(f, "job {}", job.name),
        }
    }
}

/// One write to the catalog. Objects are stored by id, so a rename is one `Put`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Put(Object),
    Remove(Object),
}

impl Edit {
    /// The object as it is afterwards.
    pub fn put(&self) -> Option<&Object> {
        if let Self::Put(object) = self { Some(object) } else { None }
    }

    pub fn object(&self) -> &Object {
        let (Self::Put(object) | Self::Remove(object)) = self;
        object
    }
}

/// Tells serde which fields to leave out.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Reads a list without spare room, since a server may hold a million of them.
fn exact<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    Box::<[T]>::deserialize(deserializer).map(Vec::from)
}
