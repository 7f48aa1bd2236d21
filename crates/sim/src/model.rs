//! The reference model: what each statement means, with no procedures, regions, ids or planner.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::job::{Job, SinkFragment};
use metasrv_catalog::{Catalog, Object};
use metasrv_types::{DEFAULT_DATABASE, DEFAULT_SCHEMA, QualifiedName as Name, SchemaName};

use crate::workload::{FIRST_URL, KEPT, Kind, Op};
use crate::world::Node;

/// What a cluster holds, as its users see it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    databases: BTreeSet<String>,
    schemas: BTreeSet<SchemaName>,
    tables: BTreeMap<Name, Table>,
    /// [`KEPT`] as it was dropped. The cluster may have purged it.
    kept: Option<Table>,
    enums: BTreeMap<Name, Vec<String>>,
    /// The increment of each sequence that no column owns.
    sequences: BTreeMap<Name, i64>,
    /// The URL of each source.
    sources: BTreeMap<Name, String>,
    /// The table that each sink reads, and any that it writes.
    sinks: BTreeMap<Name, (Name, Option<Name>)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Table {
    regions: usize,
    columns: Vec<(String, Kind)>,
    indexes: BTreeSet<String>,
    comment: Option<String>,
    source: Option<Name>,
    physical: Option<Name>,
    /// The key of each row, sorted.
    rows: Vec<i64>,
}

fn kept_name() -> Name {
    Name::new(DEFAULT_DATABASE, DEFAULT_SCHEMA, KEPT)
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

impl Table {
    fn position(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|(name, _)| name == column)
    }

    fn observe(table: &metasrv_catalog::Table, nodes: &[Node]) -> Self {
        let kind = |column: &metasrv_catalog::Column| match column.data_type.enum_ref() {
            Some(definition) => Kind::Enum(definition.name.clone()),
            None if column.default.is_some() => Kind::Serial,
            None => Kind::Plain,
        };
        let held = table.routes.iter().flat_map(|route| nodes.iter().filter_map(|node| node.rows.get(&route.region)));
        let mut rows: Vec<_> = held.flatten().copied().collect();
        rows.sort_unstable();
        Self {
            regions: table.routes.len(),
            columns: table.columns.iter().map(|column| (column.name.clone(), kind(column))).collect(),
            indexes: table.indexes.iter().map(|index| index.name.clone()).collect(),
            comment: table.comment.clone(),
            source: None,
            physical: table.physical.as_ref().map(|physical| physical.name.clone()),
            rows,
        }
    }
}

impl Model {
    /// What the real catalog and the datanodes hold.
    pub(crate) fn observe(catalog: &Catalog, nodes: &[Node]) -> Self {
        let mut model = Self::default();
        for object in catalog.objects() {
            match object {
                Object::Database(it) => _ = model.databases.insert(it.name.clone()),
                Object::Schema(it) => _ = model.schemas.insert(it.name.clone()),
                Object::Table(it) if it.dropped.is_some() && it.own_name() == kept_name() => {
                    model.kept = Some(Table::observe(it, nodes))
                }
                Object::Table(it) if it.dropped.is_some() => {}
                Object::Table(it) => _ = model.tables.insert(it.name.clone(), Table::observe(it, nodes)),
                Object::Enum(it) => _ = model.enums.insert(it.name.clone(), it.labels.clone()),
                Object::Sequence(it) if it.owner.is_some() => {}
                Object::Sequence(it) => _ = model.sequences.insert(it.name.clone(), it.increment),
                Object::Source(it) => _ = model.sources.insert(it.name.clone(), it.connection.url.clone()),
                Object::Job(_) => {}
            }
        }
        catalog.jobs().for_each(|job| model.observe_job(job, catalog));
        model
    }

    fn observe_job(&mut self, job: &Job, catalog: &Catalog) {
        if let (Some(reader), Some(table)) = (job.source(), self.tables.get_mut(&job.name)) {
            table.source = catalog.source_by_id(reader.source).map(|source| source.name.clone());
        }
        if let Some(merge) = job.merge() {
            let into =
                if let Some(SinkFragment::Table { table, .. }) = job.sink() { Some(table.name.clone()) } else { None };
            self.sinks.insert(job.name.clone(), (merge.table.name.clone(), into));
        }
    }

    pub(crate) fn has_database(&self, name: &str) -> bool {
        self.databases.contains(name)
    }

    pub(crate) fn forget_rows(&mut self, keys: &[i64]) {
        self.tables.values_mut().chain(&mut self.kept).for_each(|table| table.rows.retain(|key| !keys.contains(key)));
    }

    pub(crate) fn follow_purges(&mut self, found: &Self) {
        self.kept.take_if(|_| found.kept.is_none());
    }

    /// Applies the statement, or changes nothing and returns false if it must be refused.
    pub(crate) fn apply(&mut self, op: &Op) -> bool {
        let before = self.tables.get(&kept_name()).cloned();
        let is_accepted = self.try_apply(op).is_some();
        if before.is_some() && !self.tables.contains_key(&kept_name()) {
            self.kept = before;
        }
        is_accepted
    }

    fn try_apply(&mut self, op: &Op) -> Option<()> {
        match op {
            Op::CreateDatabase(name) => {
                require(self.databases.insert(name.clone()))?;
                self.schemas.insert(SchemaName::new(name, DEFAULT_SCHEMA));
            }
            Op::DropDatabase(name) => {
                require(self.databases.remove(name))?;
                self.drop_schemas(|schema| schema.database == *name);
            }
            Op::CreateSchema(name) => require(self.has_database(&name.database) && self.schemas.insert(name.clone()))?,
            Op::DropSchema(name) => {
                require(self.schemas.contains(name))?;
                self.drop_schemas(|schema| schema == name);
            }
            Op::CreateTable { table, regions, column, kind } => {
                require(self.is_free(table) && self.knows(kind))?;
                let columns = vec![("id".into(), Kind::Plain), (column.clone(), kind.clone())];
                self.tables.insert(table.clone(), Table { regions: *regions, columns, ..Table::default() });
            }
            Op::CreateLogical { table, on } => {
                let host = self.tables.get(on).filter(|host| host.physical.is_none() && self.is_free(table))?;
                let (regions, columns) = (host.regions, vec![("id".into(), Kind::Plain)]);
                let physical = Some(on.clone());
                self.tables.insert(table.clone(), Table { regions, columns, physical, ..Table::default() });
            }
            Op::DropTable(table) => {
                require(self.tables.values().all(|other| other.physical.as_ref() != Some(table)))?;
                self.tables.remove(table)?;
                self.drop_sinks_without_table();
            }
            Op::Undrop => {
                require(self.is_free(&kept_name()))?;
                self.tables.insert(kept_name(), self.kept.take()?);
            }
            Op::Purge => _ = self.kept.take()?,
            Op::Repartition { table, regions } => {
                require(self.tables.values().all(|other| other.physical.as_ref() != Some(table)))?;
                self.tables.get_mut(table).filter(|table| table.physical.is_none())?.regions = *regions;
            }
            Op::RenameTable { table, to } => {
                require(self.is_free(&table.sibling(to)))?;
                let moved = self.tables.remove(table)?;
                self.tables.insert(table.sibling(to), moved);
                let hosts = self.tables.values_mut().flat_map(|other| &mut other.physical);
                hosts.filter(|host| *host == table).for_each(|host| *host = table.sibling(to));
            }
            Op::AddColumn { table, column, kind } => {
                require(self.knows(kind) && self.tables.get(table)?.position(column).is_none())?;
                self.tables.get_mut(table)?.columns.push((column.clone(), kind.clone()));
            }
            Op::DropColumn { table, column } => {
                let table = self.tables.get_mut(table)?;
                table.columns.remove(table.position(column)?);
            }
            Op::RenameColumn { table, column, to } => {
                let table = self.tables.get_mut(table)?;
                let position = table.position(column).filter(|_| table.position(to).is_none())?;
                table.columns[position].0 = to.clone();
            }
            Op::Comment { table, text } => self.tables.get_mut(table)?.comment = Some(text.clone()),
            Op::CreateIndex { table, index } => {
                require(self.indexes_with(&table.sibling(index)).is_none())?;
                self.tables.get_mut(table)?.indexes.insert(index.clone());
            }
            Op::RenameIndex { index, to } => {
                require(self.indexes_with(&index.sibling(to)).is_none())?;
                let indexes = self.indexes_with(index)?;
                indexes.remove(&index.name);
                indexes.insert(to.clone());
            }
            Op::DropIndex(index) => _ = self.indexes_with(index)?.remove(&index.name),
            Op::Insert { table, keys } => {
                let rows = &mut self.tables.get_mut(table)?.rows;
                rows.extend(keys);
                rows.sort_unstable();
            }
            Op::Truncate(table) => self.tables.get_mut(table)?.rows.clear(),
            Op::Update { table, column } => _ = self.tables.get(table)?.position(column)?,
            Op::RequireEmpty(table) => require(self.tables.get(table)?.rows.is_empty())?,
            Op::Commit => {}
            Op::CreateEnum(name) => {
                require(self.is_free(name))?;
                self.enums.insert(name.clone(), vec!["first".into()]);
            }
            Op::AddLabel { name, label } => self.enums.get_mut(name)?.push(label.clone()),
            Op::DropEnum(name) => {
                self.enums.remove(name)?;
                self.drop_columns_without_type();
            }
            Op::CreateSequence(name) => {
                require(self.is_free(name))?;
                self.sequences.insert(name.clone(), 1);
            }
            Op::SetIncrement { sequence, increment } => *self.sequences.get_mut(sequence)? = *increment,
            Op::DropSequence(name) => _ = self.sequences.remove(name)?,
            Op::CreateSource(name) => {
                require(self.is_free(name))?;
                self.sources.insert(name.clone(), FIRST_URL.into());
            }
            Op::MoveSource { source, url } => *self.sources.get_mut(source)? = url.clone(),
            Op::DropSource(name) => {
                self.sources.remove(name)?;
                self.tables.retain(|_, table| table.source.as_ref() != Some(name));
                self.drop_sinks_without_table();
            }
            Op::CreateFed { table, source, regions } => {
                require(self.is_free(table) && self.sources.contains_key(source))?;
                let (columns, source) = (vec![("id".into(), Kind::Plain)], Some(source.clone()));
                self.tables.insert(table.clone(), Table { regions: *regions, columns, source, ..Table::default() });
            }
            Op::DropConnector(table) => _ = self.tables.get_mut(table)?.source.take()?,
            Op::CreateSink { sink, from, into } => {
                require(self.is_free(sink) && into.iter().chain([from]).all(|table| self.tables.contains_key(table)))?;
                self.sinks.insert(sink.clone(), (from.clone(), into.clone()));
            }
            Op::DropSink(name) => _ = self.sinks.remove(name)?,
        }
        Some(())
    }

    fn is_free(&self, name: &Name) -> bool {
        let taken =
            self.tables.contains_key(name) || self.enums.contains_key(name) || self.sequences.contains_key(name);
        let streams = self.sources.contains_key(name) || self.sinks.contains_key(name);
        self.schemas.contains(&name.schema_name()) && !taken && !streams
    }

    fn knows(&self, kind: &Kind) -> bool {
        !matches!(kind, Kind::Enum(name) if !self.enums.contains_key(name))
    }

    /// The indexes of the table that has this one.
    fn indexes_with(&mut self, index: &Name) -> Option<&mut BTreeSet<String>> {
        let neighbours = self.tables.iter_mut().filter(|(name, _)| name.sibling(&index.name) == *index);
        neighbours.map(|(_, table)| &mut table.indexes).find(|indexes| indexes.contains(&index.name))
    }

    fn drop_schemas(&mut self, goes: impl Fn(&SchemaName) -> bool) {
        self.schemas.retain(|schema| !goes(schema));
        self.tables.retain(|name, table| !table.physical.iter().chain([name]).any(|name| goes(&name.schema_name())));
        self.enums.retain(|name, _| !goes(&name.schema_name()));
        self.sequences.retain(|name, _| !goes(&name.schema_name()));
        self.sources.retain(|name, _| !goes(&name.schema_name()));
        self.drop_columns_without_type();
        self.drop_sinks_without_table();
    }

    fn drop_sinks_without_table(&mut self) {
        self.sinks.retain(|_, (from, into)| into.iter().chain([&*from]).all(|table| self.tables.contains_key(table)));
    }

    fn drop_columns_without_type(&mut self) {
        for table in self.tables.values_mut() {
            table.columns.retain(|(_, kind)| !matches!(kind, Kind::Enum(name) if !self.enums.contains_key(name)));
        }
    }
}
