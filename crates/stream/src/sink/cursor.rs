//! What sinks store with their output, and which columns a sink outside the cluster writes.

use std::sync::Arc;

use metasrv_catalog::job::SinkSchema;
use metasrv_catalog::region::{RegionColumn, RegionSchema};
use metasrv_types::{ColumnId, quote_identifier};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::project::{Cell, Projection};
use super::{Definition, Offsets};
use crate::error::{Error, Result};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    state: T,
}

pub(super) fn encode(state: &impl Serialize) -> String {
    serde_json::to_string(&Stored { format: FORMAT, state }).expect("a cursor is plain data")
}

/// `place` says where the text was found.
pub(super) fn decode<T: DeserializeOwned>(json: impl AsRef<[u8]>, place: &str) -> Result<T> {
    let json = json.as_ref();
    let damaged = |error| {
        Error::refused(
            format!("the sink's cursor in {place} is damaged: {error}"),
            "Drop the sink, and create it again",
        )
    };
    let Stored::<serde::de::IgnoredAny> { format, .. } = serde_json::from_slice(json).map_err(damaged)?;
    if format > FORMAT {
        let cause = format!("the sink's cursor in {place} has format {format}, and this metasrv reads up to {FORMAT}");
        return Err(Error::refused(cause, "Upgrade metasrv"));
    }
    Ok(serde_json::from_slice::<Stored<T>>(json).map_err(damaged)?.state)
}

/// Where a file or a PostgreSQL table stands.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub offsets: Offsets,
    /// As the output has them. Only a refresh changes them, so a column that is renamed upstream keeps its name.
    pub columns: Vec<RegionColumn>,
    /// The offsets are of the cursor that the sink had after this many snapshots.
    #[serde(default)]
    pub snapshots: u64,
}

/// How rows of one upstream schema are written.
pub(super) struct Shape {
    pub columns: Vec<RegionColumn>,
    /// The positions in `columns` of the upstream key, or `None` if some of it is left out.
    pub key: Option<Vec<usize>>,
    pub projection: Projection,
}

impl Cursor {
    pub fn first(definition: &Definition, sink: &SinkSchema) -> Result<Self> {
        let (schema, snapshots) = (definition.merge.table.region_schema(), definition.merge.snapshots);
        if sink.refresh_through.is_some() {
            return Ok(Self { offsets: Offsets::new(), columns: schema.columns, snapshots });
        }
        let column = |id: &ColumnId| {
            let missing = || definition.broken(format!("table {} has no column {id}", definition.merge.table.name));
            schema.column(*id).cloned().ok_or_else(missing)
        };
        Ok(Self {
            offsets: Offsets::new(),
            columns: sink.columns.iter().map(column).collect::<Result<_>>()?,
            snapshots,
        })
    }

    /// The shape for the table as the definition has it.
    pub fn latest_shape(&self, definition: &Arc<Definition>, sink: &SinkSchema) -> Result<Shape> {
        self.shape(definition, sink, &Arc::new(definition.merge.table.region_schema()))
    }

    pub fn shape(&self, definition: &Arc<Definition>, sink: &SinkSchema, schema: &Arc<RegionSchema>) -> Result<Shape> {
        let refreshes = sink.refresh_through.is_some_and(|version| schema.version <= version);
        let columns = if refreshes { &schema.columns } else { &self.columns };
        let query = definition.project.as_ref().filter(|_| sink.refresh_through.is_none());
        let mut cells = Vec::new();
        for (index, column) in columns.iter().enumerate() {
            let Some(position) = schema.position(column.id) else {
                let (table, column) = (&definition.merge.table.name, quote_identifier(&column.name));
                return Err(definition.broken(format!("table {table} has lost column {column}, which the sink writes")));
            };
            cells.push(match query.and_then(|query| query.outputs.get(index)) {
                Some(expr) => Cell::Compute(expr, &schema.columns[position].data_type),
                None => Cell::Copy(position),
            });
        }
        let key = schema.primary_key.iter().flat_map(|key| &key.columns);
        let key = key.map(|id| columns.iter().position(|column| column.id == *id)).collect();
        Ok(Shape { columns: columns.clone(), key, projection: Projection::new(definition, schema, cells)? })
    }
}

/// Whether a reader of the output could tell the two apart.
pub(super) fn differ(old: &[RegionColumn], new: &[RegionColumn]) -> bool {
    let same = |(a, b): (&RegionColumn, &RegionColumn)| (a.id, &a.name, &a.data_type) == (b.id, &b.name, &b.data_type);
    old.len() != new.len() || !old.iter().zip(new).all(same)
}
