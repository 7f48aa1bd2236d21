//! Compares a region's file with its schema, and brings it back where that loses nothing.

use metasrv_types::Value;
use rusqlite::{Connection, params_from_iter};

use super::file::ENTRY_TABLE;
use super::layout::{DROPPED, Layout, Role, quote};
use super::state::STATE_TABLES;
use super::{cell, change, keys, logical, rows};
use crate::drift::{self, ColumnDrift, ColumnFacts, compare_columns, holds_data};
use crate::fault::{Fault, Result};

const MENDED_TABLE: &str = "_metasrv_mended";

fn missing_table(layout: &Layout) -> String {
    format!("table \"{}\" is missing from its file, and its rows with it", layout.table)
}

fn extra_clause(word: &str) -> String {
    format!("the table has a {word} clause that is not in the schema")
}

/// A row of `sqlite_schema`.
pub(super) struct Object {
    pub kind: String,
    pub name: String,
    /// The table that it is, or is on.
    table: String,
    pub sql: String,
}

pub(super) struct FileColumn {
    pub facts: ColumnFacts,
    /// As SQL. Rows that are older than the column have this value.
    pub default: Option<String>,
}

/// The tables, indexes and triggers of one table, or else of the whole file.
pub(super) fn objects(connection: &Connection, table: Option<&str>) -> Result<Vec<Object>> {
    let mut select = connection.prepare_cached(
        "SELECT type, name, tbl_name, sql FROM sqlite_schema
         WHERE (?1 IS NULL OR tbl_name = ?1 COLLATE NOCASE) AND type <> 'view' AND name NOT GLOB 'sqlite_*'",
    )?;
    let objects = select.query_map([table], |row| {
        Ok(Object { kind: row.get(0)?, name: row.get(1)?, table: row.get(2)?, sql: row.get(3)? })
    })?;
    Ok(objects.collect::<Result<_, _>>()?)
}

/// How a file differs from its layout. Views are harmless, and left alone.
struct Drift {
    table_is_missing: bool,
    columns: Vec<ColumnDrift>,
    /// A constraint in the table's own definition, where metasrv puts none.
    constraint: Option<&'static str>,
    /// The schema's names for the indexes that are missing or changed.
    indexes: Vec<String>,
    /// Indexes, triggers and tables that the layout lacks.
    extra: Vec<Object>,
}

impl Drift {
    fn read(connection: &Connection, layout: &Layout) -> Result<Self> {
        // A logical region answers for its own table, and the file's owner for whatever is no logical region's.
        let mut extra = objects(connection, layout.schema.logical.then_some(&layout.table))?;
        let mut take =
            |wanted: &dyn Fn(&Object) -> bool| extra.iter().position(wanted).map(|found| extra.remove(found));

        let table = take(&|object| object.kind == "table" && object.name == layout.table);
        let lost =
            layout.indexes.iter().filter(|index| take(&|object| object.sql == layout.create_index(index)).is_none());
        // The next write adds these, with their columns.
        let (unbuilt, mut facts) = (keys::missing(connection, layout)?, layout.facts());
        facts.retain(|column| unbuilt.iter().all(|(.., position)| layout.columns[*position].facts != *column));
        let lost = lost.filter(|index| unbuilt.iter().all(|(other, ..)| other.label != index.label));
        let indexes = lost.map(|index| index.label.to_owned()).collect();
        if !layout.schema.logical {
            let hosted = logical::hosted_tables(connection)?;
            extra.retain(|Object { name, table, .. }| match change::owner_of(table) {
                Some(owner) => !owner.is_empty() && !hosted.contains(owner),
                None => name != ENTRY_TABLE && !STATE_TABLES.contains(&name.as_str()) && !hosted.contains(table),
            });
        }
        let mut columns: Vec<_> = file_columns(connection, &layout.table)?.into_iter().map(|it| it.facts).collect();
        columns.retain(|column| column.data_type != DROPPED);
        Ok(Self {
            table_is_missing: table.is_none(),
            columns: compare_columns(&facts, &columns),
            constraint: table.and_then(|table| constraint_in(&table.sql)),
            indexes,
            extra,
        })
    }
}

/// In their order in the file, dropped ones included. Empty if the table is missing.
pub(super) fn file_columns(connection: &Connection, table: &str) -> Result<Vec<FileColumn>> {
    let sql = "SELECT name, type, \"notnull\", dflt_value FROM pragma_table_xinfo(?)";
    let mut select = connection.prepare_cached(sql)?;
    let columns = select.query_map([table], |row| {
        let facts = ColumnFacts { name: row.get(0)?, data_type: row.get(1)?, not_null: row.get(2)? };
        Ok(FileColumn { facts, default: row.get(3)? })
    })?;
    Ok(columns.collect::<Result<_, _>>()?)
}

/// A change is planned against the manifest's definition of the table, and could lose data if the real one differs.
pub(super) fn require_definition(connection: &Connection, layout: &Layout) -> Result<()> {
    let drift = Drift::read(connection, layout)?;
    if drift.table_is_missing {
        return Err(Fault::drifted(missing_table(layout)));
    }
    drift::require_none(&drift.columns)?;
    drift.constraint.map_or(Ok(()), |word| Err(Fault::drifted(extra_clause(word))))
}

/// No pragma lists checks or collations, so this looks for their key words outside quotes.
fn constraint_in(sql: &str) -> Option<&'static str> {
    let mut quote = None;
    let blank_quoted = |letter: char| {
        match quote {
            None if matches!(letter, '"' | '\'') => quote = Some(letter),
            None => return letter,
            Some(opening) if opening == letter => quote = None,
            Some(_) => {}
        }
        ' '
    };
    let bare: String = sql.chars().map(blank_quoted).collect();
    let mut words = bare.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let keywords = ["CHECK", "UNIQUE", "PRIMARY", "REFERENCES", "COLLATE"];
    words.find_map(|word| keywords.into_iter().find(|keyword| word.eq_ignore_ascii_case(keyword)))
}

pub(super) fn describe_drift(connection: &Connection, layout: &Layout) -> Result<Vec<String>> {
    let drift = Drift::read(connection, layout)?;
    let mut lines = Vec::new();
    if drift.table_is_missing {
        lines.push(missing_table(layout));
    } else {
        lines.extend(drift.columns.iter().map(ToString::to_string));
        lines.extend(drift.constraint.map(extra_clause));
        lines.extend(drift.indexes.iter().map(|label| format!("index \"{label}\" is missing or changed")));
    }
    lines.extend(drift.extra.iter().map(|object| format!("{} \"{}\" is not in the schema", object.kind, object.name)));
    Ok(lines)
}

pub(super) fn mend(connection: &Connection, layout: &Layout) -> Result<()> {
    let drift = Drift::read(connection, layout)?;
    let any = |query: String| connection.prepare(&query).and_then(|mut select| select.exists([]));
    for Object { kind, name, .. } in &drift.extra {
        if kind == "table" && any(format!("SELECT 1 FROM {}", quote(name)))? {
            return Err(holds_data("table", name));
        }
        connection.execute_batch(&format!("DROP {kind} IF EXISTS {}", quote(name)))?;
    }
    if drift.table_is_missing {
        connection.execute_batch(&layout.create_table(&layout.table))?;
    } else if !drift.columns.is_empty() || drift.constraint.is_some() {
        for difference in &drift.columns {
            if let ColumnDrift::Extra(name) = difference
                && any(format!("SELECT 1 FROM {} WHERE {} IS NOT NULL", layout.table, quote(name)))?
            {
                return Err(holds_data("column", name));
            }
        }
        rebuild(connection, layout, &drift.columns)?;
    }
    keys::add_missing(connection, layout)?;
    create_missing_indexes(connection, layout)
}

/// Builds the table anew from the columns of the same names, checking every value.
fn rebuild(connection: &Connection, layout: &Layout, drift: &[ColumnDrift]) -> Result<()> {
    let is_missing =
        |column: &ColumnFacts| drift.iter().any(|it| matches!(it, ColumnDrift::Missing(lost) if lost == column));
    let source = |column: &ColumnFacts| if is_missing(column) { "NULL".to_owned() } else { quote(&column.name) };
    let own = layout.columns.iter().filter(|column| matches!(column.role, Role::Value(_)));
    let sources: Vec<_> = own.map(|column| source(&column.facts)).chain(["NULL".to_owned()]).collect();
    let table = &layout.table;
    connection.execute_batch(&layout.create_table(MENDED_TABLE))?;
    let mut insert = connection.prepare(&rows::insert_into(MENDED_TABLE, layout))?;
    let mut select = connection.prepare(&format!("SELECT {} FROM {table}", sources.join(", ")))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let value = |(position, column)| match cell::load(row.get_ref(position)?, column)? {
            Value::Null if column.not_null => Err(Fault::null(&column.name)),
            value => Ok(value),
        };
        let values = layout.schema.columns.iter().enumerate().map(value).collect::<Result<Vec<_>>>()?;
        insert.execute(params_from_iter(layout.cells_of_stored(&values)))?;
    }
    // The modern rename fails on any view of the table that someone has left in the file.
    Ok(connection.execute_batch(&format!(
        "PRAGMA legacy_alter_table = on;
         DROP TABLE {table};
         ALTER TABLE {MENDED_TABLE} RENAME TO {table};
         PRAGMA legacy_alter_table = off"
    ))?)
}

pub(super) fn create_missing_indexes(connection: &Connection, layout: &Layout) -> Result<()> {
    for index in &layout.indexes {
        if connection.prepare_cached("SELECT 1 FROM pragma_index_info(?)")?.exists([layout.index_name(index)])? {
            continue;
        }
        match connection.execute_batch(&layout.create_index(index)) {
            Err(error) if rows::is_duplicate(&error) => return Err(index.duplicate(layout.schema)),
            created => created?,
        }
    }
    Ok(())
}
