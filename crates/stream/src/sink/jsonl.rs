//! The sink that writes a file of change events, one on each line.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::{
    ChangeEvent, Epoch, EventColumn, EventRow, EventTable, EventType, Lsn, ReplicaIdentity, SinkSchema,
};
use metasrv_catalog::region::{RegionColumn, RegionSchema};
use metasrv_types::{DataType, OpaqueType};
use tokio_postgres::types::{Kind, Type};

use super::cursor::{Cursor, Shape, differ};
use super::file::{Commit, SinkFile};
use super::project::Projection;
use super::{Change, Definition, Offsets, Output, Target, task_failed};
use crate::error::Result;

/// PostgreSQL gives its built-in types lower OIDs than this.
const FIRST_UNPINNED_OID: u32 = 10_000;

pub(super) struct JsonlSink {
    pub definition: Arc<Definition>,
    pub folder: Option<PathBuf>,
    pub path: String,
    pub schema: SinkSchema,
}

impl JsonlSink {
    /// The path is resolved each time, as its links may have changed.
    async fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(Result<SinkFile>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (folder, path, definition) = (self.folder.clone(), self.path.clone(), self.definition.clone());
        let work = move || work(SinkFile::locate(folder.as_deref(), &path, &definition.owner));
        tokio::task::spawn_blocking(work).await.map_err(task_failed)?
    }

    fn event_table(&self, shape: &Shape) -> Arc<EventTable> {
        let table = &self.definition.merge.table;
        Arc::new(EventTable {
            schema: table.name.schema.clone(),
            name: table.name.name.clone(),
            relation_oid: table.id.0,
            replica_identity: ReplicaIdentity::Full,
            key_columns: shape.key.iter().flatten().map(|position| shape.columns[*position].name.clone()).collect(),
        })
    }

    fn first_cursor(&self) -> Result<Cursor> {
        let cursor = Cursor::first(&self.definition, &self.schema)?;
        cursor.latest_shape(&self.definition, &self.schema)?;
        Ok(cursor)
    }
}

#[async_trait]
impl Target for JsonlSink {
    async fn check(&self) -> Result<()> {
        self.first_cursor()?;
        self.with_file(|file| file.map(drop)).await
    }

    async fn provision(&self) -> Result<()> {
        let cursor = self.first_cursor()?;
        self.with_file(|file| file?.create(cursor)).await
    }

    async fn release(&self, undo: bool) -> Result<()> {
        // Nothing was made at a path that is refused.
        self.with_file(move |file| file.map_or(Ok(()), |file| file.release(undo))).await
    }

    async fn open<'a>(&'a self, _: Epoch) -> Result<Box<dyn Output + 'a>> {
        let commit = self.with_file(|file| file?.recover()).await?;
        let table = self.event_table(&commit.cursor.latest_shape(&self.definition, &self.schema)?);
        Ok(Box::new(JsonlOutput { sink: self, commit, table }))
    }
}

struct JsonlOutput<'a> {
    sink: &'a JsonlSink,
    commit: Commit,
    table: Arc<EventTable>,
}

impl JsonlOutput<'_> {
    async fn append(&mut self, events: impl IntoIterator<Item = ChangeEvent>, cursor: Cursor) -> Result<()> {
        let mut lines = Vec::new();
        for event in events {
            let written = serde_json::to_writer(&mut lines, &event);
            written.map_err(|error| self.sink.definition.broken(format!("a row has no JSON form: {error}")))?;
            lines.push(b'\n');
        }
        let last = self.commit.clone();
        self.commit = self.sink.with_file(move |file| file?.append(&last, &lines, cursor)).await?;
        Ok(())
    }

    fn cursor_at(&self, offsets: Offsets) -> Cursor {
        Cursor { offsets, columns: self.commit.cursor.columns.clone(), snapshots: self.sink.definition.merge.snapshots }
    }
}

#[async_trait]
impl Output for JsonlOutput<'_> {
    fn offsets(&self) -> Offsets {
        self.commit.cursor.offsets.clone()
    }

    fn is_outdated(&self) -> bool {
        self.commit.cursor.snapshots != self.sink.definition.merge.snapshots
    }

    async fn reshape(&mut self, schema: &Arc<RegionSchema>) -> Result<Projection> {
        let shape = self.commit.cursor.shape(&self.sink.definition, &self.sink.schema, schema)?;
        self.table = self.sink.event_table(&shape);
        if differ(&self.commit.cursor.columns, &shape.columns) {
            let columns = shape.columns.iter().map(event_column).collect();
            let event = ChangeEvent::new(EventType::Relation { table: self.table.clone(), columns }, Lsn(0));
            self.append([event], Cursor { columns: shape.columns, ..self.cursor_at(self.offsets()) }).await?;
        }
        Ok(shape.projection)
    }

    async fn write(&mut self, changes: Vec<Change>, offsets: Offsets) -> Result<()> {
        let (table, cursor) = (self.table.clone(), self.cursor_at(offsets));
        let names: Arc<[String]> = cursor.columns.iter().map(|column| column.name.clone()).collect();
        self.append(changes.into_iter().filter_map(move |change| event(change, &table, &names)), cursor).await
    }

    async fn truncate(&mut self, lsn: Lsn, offsets: Offsets) -> Result<()> {
        let event = ChangeEvent::truncate(vec![format!("{}.{}", self.table.schema, self.table.name)], lsn);
        self.append([event], self.cursor_at(offsets)).await
    }
}

fn event(Change { old, new, origin }: Change, table: &Arc<EventTable>, names: &Arc<[String]>) -> Option<ChangeEvent> {
    let row = |values| EventRow::new(names.clone(), values);
    let event = match (old.map(row), new.map(row)) {
        (None, new) => ChangeEvent::insert(table.clone(), new?, origin.lsn),
        (Some(old), None) => ChangeEvent::delete(table.clone(), old, origin.lsn),
        (old, Some(new)) => ChangeEvent::update(table.clone(), old, new, origin.lsn),
    };
    let event = event.with_metadata("region", origin.region.0).with_metadata("offset", origin.offset);
    Some(if origin.snapshot { event.with_metadata("snapshot", true) } else { event })
}

fn event_column(column: &RegionColumn) -> EventColumn {
    let type_modifier = match *column.data_type.element() {
        DataType::Varchar(Some(length)) | DataType::Char(Some(length)) => length as i32 + 4,
        DataType::Bit(Some(length)) | DataType::VarBit(Some(length)) => length as i32,
        DataType::Numeric(Some((precision, scale))) => (i32::from(precision) << 16 | i32::from(scale) & 0x7ff) + 4,
        DataType::Time(Some(digits))
        | DataType::TimeTz(Some(digits))
        | DataType::Timestamp(Some(digits))
        | DataType::TimestampTz(Some(digits)) => digits.into(),
        _ => -1,
    };
    EventColumn { name: column.name.clone(), type_oid: postgres_type(&column.data_type).oid(), type_modifier }
}

/// An enum is given as text.
fn postgres_type(data_type: &DataType) -> Type {
    let mut built_in = (1..FIRST_UNPINNED_OID).filter_map(Type::from_oid).filter(|found| *found != Type::CHAR);
    match data_type {
        DataType::Opaque(OpaqueType::Char) => Type::CHAR,
        DataType::Array(element) => {
            let kind = Kind::Array(postgres_type(element));
            built_in.find(|found| *found.kind() == kind && found.name().starts_with('_')).unwrap_or(Type::TEXT_ARRAY)
        }
        _ => {
            let named = |found: &Type| Some(DataType::builtin(found.name(), &[]).ok()??.unconstrained());
            built_in.find(|found| named(found) == Some(data_type.unconstrained())).unwrap_or(Type::TEXT)
        }
    }
}
