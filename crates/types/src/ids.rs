//! Identifiers. Each kind is its own type, so that one cannot be passed for another.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

macro_rules! object_id {
    ($(#[$doc:meta])* $name:ident) => {
        id!($(#[$doc])* $name(u64));

        impl From<$name> for ObjectId {
            fn from(id: $name) -> Self {
                Self(id.0)
            }
        }
    };
}

id!(
    /// Any catalog object. Never reused.
    ObjectId(u64)
);
object_id!(
    /// A table.
    TableId
);
object_id!(
    /// A sequence.
    SequenceId
);
object_id!(
    /// An enum type.
    EnumId
);
id!(
    /// One partition of a table.
    RegionId(u64)
);
id!(
    /// A datanode, as numbered by the operator.
    NodeId(u64)
);
id!(
    /// A column within its table. Survives renames and is never reused.
    ColumnId(u32)
);
object_id!(
    /// A PostgreSQL server that tables are fed from.
    SourceId
);
object_id!(
    /// A stream job.
    JobId
);
id!(
    /// One stage of a job. A replacement's fragments get new ids.
    FragmentId(u64)
);
id!(
    /// A fragment's durable position on each region of a table. It outlives a replacement that keeps it.
    StateTableId(u64)
);
