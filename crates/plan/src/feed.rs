//! Tables that a source feeds: creating one, what it must have in common with the source's, and `DROP CONNECTOR`.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_catalog::job::{
    ExternalName, FragmentKind, Job, MaterializeFragment, Position, SnapshotAssignment, Source, SourceColumn,
    SourceFragment, SourceQuery, SourceTable, SplitAssignment,
};
use metasrv_catalog::{
    Column, ColumnDefinition, ConstraintDefinition, ConstraintKind, CreateTable, Key, Object, Table, TableFeed,
};
use metasrv_types::{DataType, JobId, QualifiedName, StateTableId, TableId, quote_identifier};

use super::Planner;
use super::draft::column_of;
use super::error::{Result, refuse};
use super::naming::{Generated, check_name};
use super::portability::is_deterministic;

impl Planner<'_> {
    pub(super) fn create_fed_table(&mut self, task: &CreateTable, feed: &TableFeed) -> Result {
        check_clauses(task, feed)?;
        let source = self.draft.find_source(&feed.source)?;
        let query = SourceQuery { connection: source.connection.clone(), table: Some(feed.table.clone()), slot: None };
        let Some(found) = self.source_table(query)? else {
            let key_name = self.generate_name(&task.name, &[], Generated::PrimaryKey);
            self.draft.claim(&task.name.sibling(key_name));
            return self.define_table(task).map(drop);
        };
        if found.primary_key.is_empty() {
            refuse!(Invalid, "table {} at source {} has no primary key. Add one there", feed.table, source.name);
        }
        let id = self.define_table(&complete(task, feed, &found))?;
        let table = Arc::new(self.draft.table(id).clone());
        check_against_source(&table, &table.columns, &feed.table, &found)?;
        check_only_primary_key(&table, &format!("source {}", source.name))?;
        self.put_reader(table, &source, feed)
    }

    fn put_reader(&mut self, table: Arc<Table>, source: &Source, feed: &TableFeed) -> Result {
        let id = JobId(self.environment.next_id());
        // Clusters that share a source give out the same ids.
        let unique = u128::from_be_bytes(self.environment.random_uuid()) as u64;
        let reader = SourceFragment {
            source: source.id,
            connection: source.connection.clone(),
            table: feed.table.clone(),
            relation: feed.relation,
            split: Some(SplitAssignment { slot: format!("metasrv_{id}_{unique:016x}"), boundary: Position::default() }),
            snapshot_requests: 1,
            operator_request: 0,
            snapshot: SnapshotAssignment::default(),
        };
        let (name, node) = (table.name.clone(), self.environment.place_actor(&table.routes)?);
        let own = MaterializeFragment { table, input: Some(StateTableId(self.environment.next_id())) };
        let fragments = self.fragments([FragmentKind::Source(reader), FragmentKind::Materialize(own)]);
        self.draft.put(Object::Job(Arc::new(Job { id, name, version: 1, node, fragments, replaces: None })));
        Ok(())
    }

    pub(super) fn drop_connector(&mut self, table: TableId) -> Result {
        if self.reader(table).is_none() {
            refuse!(Invalid, "table {} has no connector to drop: no source feeds it", self.draft.table(table).name);
        }
        self.replace_job_of(table);
        self.disconnected = Some(table);
        Ok(())
    }

    /// What feeds the table, unless the task disconnects it.
    pub(super) fn reader(&self, table: TableId) -> Option<&SourceFragment> {
        self.draft.table_job(table)?.source().filter(|_| self.disconnected != Some(table))
    }

    /// `source d.s.n`, for messages.
    pub(super) fn feeder(&self, table: TableId) -> Option<String> {
        self.draft.catalog.object(self.reader(table)?.source).map(ToString::to_string)
    }

    pub(super) fn require_no_feed(&self, table: &Table, verb: &str) -> Result {
        let Some(source) = self.feeder(table.id) else { return Ok(()) };
        let name = &table.name;
        refuse!(
            InUse,
            "cannot {verb} table {name}: {source} feeds it. Change the rows at the source, or first run: \
             ALTER TABLE {name} DROP CONNECTOR"
        )
    }
}

fn check_clauses(task: &CreateTable, feed: &TableFeed) -> Result {
    let name = &task.name;
    check_external_name(&feed.table)?;
    check_same_database(name, &feed.source)?;
    if task.wal.skip_wal {
        refuse!(Invalid, "table {name} is fed by a source, which sends each change once, so it cannot skip_wal");
    }
    if task.on_physical_table.is_some() {
        refuse!(Unsupported, "table {name} is logical, so no source can feed it. Leave out on_physical_table");
    }
    let lists_more = !(task.columns.is_empty() && task.like.is_empty() && task.constraints.is_empty());
    if feed.all_columns && lists_more {
        refuse!(Invalid, "table {name}: (*) stands alone. List every column, or add the rest with ALTER TABLE");
    }
    Ok(())
}

pub(super) fn check_external_name(name: &ExternalName) -> Result {
    check_name("schema", &name.schema)?;
    check_name("table", &name.name)
}

pub(super) fn check_same_database(user: &QualifiedName, used: &QualifiedName) -> Result {
    if user.database != used.database {
        refuse!(Invalid, "{user} cannot use {used}, which is in another database");
    }
    Ok(())
}

/// Takes from the source what the statement leaves out: the columns for `(*)`, and the primary key.
fn complete(task: &CreateTable, feed: &TableFeed, found: &SourceTable) -> CreateTable {
    let mut task = task.clone();
    if feed.all_columns {
        let define = |column: &SourceColumn| ColumnDefinition::new(&column.name, own_type(column).type_name());
        task.columns = found.columns.iter().map(define).collect();
    }
    let has_key = task.constraints.iter().any(|constraint| matches!(constraint.kind, ConstraintKind::PrimaryKey(_)))
        || task.like.iter().any(|like| like.indexes);
    let is_listed = |name: &String| !task.like.is_empty() || task.columns.iter().any(|column| column.name == *name);
    if !has_key && found.primary_key.iter().all(is_listed) {
        let key = Key { columns: found.primary_key.clone(), ..Key::default() };
        task.constraints.push(ConstraintDefinition::new(ConstraintKind::PrimaryKey(key)));
    }
    task
}

fn source_type(column: &SourceColumn) -> DataType {
    column.data_type.builtin().ok().flatten().unwrap_or(DataType::Text)
}

/// A `regclass` and its kin name the source's objects, which a PostgreSQL region would look for among its own.
fn own_type(column: &SourceColumn) -> DataType {
    let theirs = source_type(column);
    let is_name = matches!(theirs.element(), DataType::Opaque(opaque) if opaque.name().starts_with("reg"));
    if is_name { DataType::Text } else { theirs }
}

/// The table must have the source's key, and these of its columns must be at the source and hold its values.
pub(super) fn check_against_source<'c>(
    table: &Table,
    columns: impl IntoIterator<Item = &'c Column>,
    external: &ExternalName,
    found: &SourceTable,
) -> Result {
    for column in columns {
        let (subject, own_type) = (column_of(&table.name, &column.name), &column.data_type);
        let Some(theirs) = found.columns.iter().find(|theirs| theirs.name == column.name) else {
            refuse!(NotFound, "{subject} is not in {external} at the source. Add it there first");
        };
        let their_type = source_type(theirs);
        if key_columns(table).contains(column.name.as_str())
            && !column.collation.as_deref().is_none_or(is_deterministic)
        {
            refuse!(Invalid, "{subject} has a collation that may take two of the source's keys for one. Leave it out");
        }
        if !own_type.holds(&their_type) {
            refuse!(Invalid, "{subject} is {own_type}, which cannot hold the source's {their_type}. Use that type");
        }
    }
    if key_columns(table) != found.primary_key.iter().map(String::as_str).collect() {
        let key = found.primary_key.iter().map(|name| quote_identifier(name)).collect::<Vec<_>>().join(", ");
        refuse!(Invalid, "table {} must have the key of {external} at the source: PRIMARY KEY ({key})", table.name);
    }
    Ok(())
}

pub(super) fn key_columns(table: &Table) -> BTreeSet<&str> {
    table.primary_key().into_iter().flat_map(|key| &key.columns).map(String::as_str).collect()
}

/// Changes are applied as upserts, and not always in their first order, so any other key would see false clashes.
pub(super) fn check_only_primary_key(table: &Table, writer: &str) -> Result {
    let keys = table.keys().filter(|(constraint, _)| !constraint.is_primary_key()).map(|(unique, _)| &unique.name);
    let indexes = table.indexes.iter().filter(|index| index.unique).map(|index| &index.name);
    if let Some(unique) = keys.chain(indexes).next() {
        let (name, unique) = (&table.name, quote_identifier(unique));
        refuse!(
            Invalid,
            "table {name} is written by {writer}, so only its primary key can be unique. Make {unique} a plain index"
        );
    }
    Ok(())
}
