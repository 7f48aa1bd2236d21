//! How a region's schema is laid out as a SQLite table and its indexes.
//!
//! Keys are unique indexes, not table constraints, so that they come and go without a rebuild. An index is named for
//! its definition, by column ids, so no rename touches it. An index with an expression or a predicate is left out
//! unless it is unique: see [`keys`](super::keys).

use std::collections::HashSet;

use metasrv_catalog::region::RegionSchema;
use metasrv_types::{ColumnId, Value};
use rusqlite::types::Value as Cell;

use super::cell;
use crate::constraints::{ComputedKey, pick};
use crate::drift::ColumnFacts;
use crate::fault::{Fault, Result};
use crate::limits::SQLITE_MAX_COLUMNS;

const PHYSICAL_TABLE: &str = "data";

/// The declared type of a dropped column. As in PostgreSQL, its cells stay in the file until the table is next copied.
/// The word BLOB makes SQLite accept cells of any class in it.
pub(super) const DROPPED: &str = "DROPPED BLOB";

/// The name of the table that holds a region's rows. A logical table has one region in a file, so its id will do.
pub(super) fn table_name(schema: &RegionSchema) -> String {
    if schema.logical { format!("logical_{}", schema.table) } else { PHYSICAL_TABLE.to_owned() }
}

/// The name in the file of a region's side table, such as `_metasrv_ledger`.
pub(super) fn side_table(schema: &RegionSchema, name: &str) -> String {
    if schema.logical { table_name(schema) + name } else { name.to_owned() }
}

pub(super) struct Layout<'a> {
    pub schema: &'a RegionSchema,
    pub table: String,
    /// The schema's columns in order, then the extra ones.
    pub columns: Vec<Column>,
    /// The primary key comes first.
    pub indexes: Vec<Index<'a>>,
}

pub(super) struct Column {
    pub facts: ColumnFacts,
    pub role: Role,
}

/// A `usize` is a position in the schema's row.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Value(usize),
    /// What unique indexes compare in place of a value that has several spellings.
    Key(usize),
    /// The key of the computed index with this fingerprint.
    Computed(u64),
    /// SQLite has no table without columns.
    Filler,
}

pub(super) struct Index<'a> {
    /// Its name in the schema.
    pub label: &'a str,
    pub unique: bool,
    pub nulls_not_distinct: bool,
    /// Its key, or what that is computed from.
    pub columns: Vec<ColumnId>,
    pub computed: Option<ComputedKey>,
    descending: Vec<bool>,
}

impl Index<'_> {
    pub fn name(&self) -> String {
        if let Some(key) = &self.computed {
            return format!("computed_{:016x}", key.fingerprint);
        }
        let kind = match (self.unique, self.nulls_not_distinct) {
            (false, _) => "index",
            (true, false) => "unique",
            (true, true) => "unique_with_nulls",
        };
        let term = |(id, descending): (_, &bool)| format!("_{id}{}", if *descending { "desc" } else { "" });
        format!("{kind}{}", self.columns.iter().zip(&self.descending).map(term).collect::<String>())
    }

    /// Whether SQLite itself keeps it unique.
    pub fn is_native_key(&self) -> bool {
        self.unique && self.computed.is_none()
    }

    /// Where its columns stand in a row of `schema`.
    pub fn positions(&self, schema: &RegionSchema) -> impl Iterator<Item = usize> {
        self.columns.iter().filter_map(|id| schema.position(*id))
    }

    pub fn duplicate(&self, schema: &RegionSchema) -> Fault {
        let first = self.columns.first().and_then(|id| schema.column(*id));
        Fault::duplicate(self.label, first.map(|column| column.name.as_str()))
    }
}

impl<'a> Layout<'a> {
    pub fn new(schema: &'a RegionSchema) -> Self {
        let indexes = indexes(schema);
        // SQLite ignores letter case in names, and a column named `_rowid_` would hide the row id.
        let mut taken = HashSet::from(["_rowid_".to_owned()]);
        let mut column = |mut name: String, id: ColumnId, data_type: &str, not_null, role| {
            while !taken.insert(name.to_ascii_lowercase()) {
                name = format!("{name}#{id}");
            }
            Column { facts: ColumnFacts { name, data_type: data_type.to_owned(), not_null }, role }
        };
        let mut columns = Vec::new();
        for (position, own) in schema.columns.iter().enumerate() {
            let class = cell::storage_class(&own.data_type);
            columns.push(column(own.name.clone(), own.id, class, own.not_null, Role::Value(position)));
        }
        for (position, own) in schema.columns.iter().enumerate() {
            let is_unique = || indexes.iter().any(|index| index.is_native_key() && index.columns.contains(&own.id));
            if cell::has_several_spellings(&own.data_type) && is_unique() {
                columns.push(column(format!("_metasrv_key_{}", own.id), own.id, "BLOB", false, Role::Key(position)));
            }
        }
        for key in indexes.iter().filter_map(|index| index.computed.as_ref()) {
            let name = format!("_metasrv_computed_{:016x}", key.fingerprint);
            columns.push(column(name, ColumnId(0), "BLOB", false, Role::Computed(key.fingerprint)));
        }
        if columns.is_empty() {
            columns.push(column("_metasrv_filler".to_owned(), ColumnId(0), "BLOB", false, Role::Filler));
        }
        Self { schema, table: table_name(schema), columns, indexes }
    }

    /// A table with only the columns that these indexes compare.
    pub fn of_indexes(schema: &'a RegionSchema, table: String, indexes: Vec<Index<'a>>) -> Self {
        let whole = Self::new(schema);
        let compared: HashSet<_> = indexes.iter().flat_map(|index| whole.compared(index)).collect();
        let columns = whole.columns.into_iter().enumerate().filter(|(position, _)| compared.contains(position));
        Self { schema, table, columns: columns.map(|(_, column)| column).collect(), indexes }
    }

    /// Refuses a schema for which no file could be made later.
    pub fn check_size(schema: &RegionSchema) -> Result<()> {
        if 2 * schema.columns.len() + schema.indexes.len() > SQLITE_MAX_COLUMNS
            && Layout::new(schema).columns.len() > SQLITE_MAX_COLUMNS
        {
            return Err(Fault::misfit(
                None,
                format!("its columns and keys need over {SQLITE_MAX_COLUMNS} SQLite columns"),
            ));
        }
        Ok(())
    }

    pub fn facts(&self) -> Vec<ColumnFacts> {
        self.columns.iter().map(|column| column.facts.clone()).collect()
    }

    /// The quoted name of every column.
    pub fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| quote(&column.facts.name)).collect()
    }

    /// One cell for each of `columns`.
    pub fn cells(&self, row: &[Value]) -> Result<Vec<Cell>> {
        self.columns.iter().map(|column| self.cell(column, row)).collect()
    }

    /// The cells of a row that a region holds already. If one of its keys cannot be computed, it goes without.
    pub fn cells_of_stored(&self, row: &[Value]) -> Vec<Cell> {
        self.columns.iter().map(|column| self.cell(column, row).unwrap_or(Cell::Null)).collect()
    }

    fn cell(&self, column: &Column, row: &[Value]) -> Result<Cell> {
        Ok(match column.role {
            Role::Value(position) => cell::store(&row[position]),
            Role::Key(position) => cell::key(&row[position]),
            Role::Computed(fingerprint) => {
                let key = self.computed_by(fingerprint).map(|(_, key)| key.compute(&pick(row, &key.positions)));
                key.transpose()?.flatten().into()
            }
            Role::Filler => Cell::Null,
        })
    }

    /// The unique indexes that have an expression or a predicate.
    pub fn computed(&self) -> impl Iterator<Item = (&Index<'a>, &ComputedKey)> {
        self.indexes.iter().filter_map(|index| Some((index, index.computed.as_ref()?)))
    }

    pub fn computed_by(&self, fingerprint: u64) -> Option<(&Index<'a>, &ComputedKey)> {
        self.computed().find(|(_, key)| key.fingerprint == fingerprint)
    }

    pub fn primary_key(&self) -> Option<&Index<'a>> {
        self.schema.primary_key.as_ref().and(self.indexes.first())
    }

    /// The unique index on exactly these columns, in any order.
    pub fn unique_index_on(&self, columns: &[ColumnId]) -> Option<&Index<'a>> {
        let covers = |own: &[ColumnId]| own.len() == columns.len() && own.iter().all(|id| columns.contains(id));
        self.indexes.iter().find(|index| index.is_native_key() && covers(&index.columns))
    }

    /// The positions in `columns` of what an index compares.
    pub fn compared(&self, index: &Index) -> Vec<usize> {
        let find = |role| self.columns.iter().position(|column| column.role == role);
        if let Some(key) = &index.computed {
            return Vec::from_iter(find(Role::Computed(key.fingerprint)));
        }
        let key = |position| if index.unique { find(Role::Key(position)) } else { None };
        index
            .positions(self.schema)
            .filter_map(|position| key(position).or_else(|| find(Role::Value(position))))
            .collect()
    }

    /// What stands in an index's parentheses, and in an `ON CONFLICT` that names it.
    pub fn terms(&self, index: &Index) -> String {
        let term = |(position, descending): (usize, &bool)| {
            let name = quote(&self.columns[position].facts.name);
            let order = if *descending { " DESC" } else { "" };
            if index.nulls_not_distinct { format!("{name} IS NULL, ifnull({name}, 0){order}") } else { name + order }
        };
        self.compared(index).into_iter().zip(&index.descending).map(term).collect::<Vec<_>>().join(", ")
    }

    pub fn create_table(&self, name: &str) -> String {
        let columns: Vec<_> = self.columns.iter().map(|column| definition(&column.facts)).collect();
        format!("CREATE TABLE {name} ({})", columns.join(", "))
    }

    /// All indexes of a file share one namespace.
    pub fn index_name(&self, index: &Index) -> String {
        if self.table == PHYSICAL_TABLE { index.name() } else { format!("{}_{}", self.table, index.name()) }
    }

    /// SQLite keeps this text as it is, so it also tells whether an index was changed.
    pub fn create_index(&self, index: &Index) -> String {
        let unique = if index.is_native_key() { "UNIQUE " } else { "" };
        format!("CREATE {unique}INDEX {} ON {} ({})", self.index_name(index), self.table, self.terms(index))
    }

    pub fn create_all(&self) -> String {
        let indexes = self.indexes.iter().map(|index| self.create_index(index));
        std::iter::once(self.create_table(&self.table)).chain(indexes).collect::<Vec<_>>().join(";")
    }
}

pub(super) fn indexes(schema: &RegionSchema) -> Vec<Index<'_>> {
    let keys = schema.keys().map(|key| Index {
        label: &key.name,
        unique: true,
        nulls_not_distinct: key.nulls_not_distinct,
        columns: key.columns.clone(),
        computed: None,
        descending: vec![false; key.columns.len()],
    });
    let others = schema.indexes.iter().filter_map(|index| {
        if let Some(key) = ComputedKey::new(schema, index) {
            let columns = key.positions.iter().map(|position| schema.columns[*position].id).collect();
            let (label, computed, descending) = (&index.name, Some(key), vec![false]);
            return Some(Index { label, unique: true, nulls_not_distinct: false, columns, computed, descending });
        }
        Some(Index {
            label: &index.name,
            unique: index.unique,
            nulls_not_distinct: index.unique && index.nulls_not_distinct,
            columns: index.plain_columns()?,
            computed: None,
            descending: index.keys.iter().map(|key| key.descending).collect(),
        })
    });
    let mut names = HashSet::new();
    keys.chain(others).filter(|index| names.insert(index.name())).collect()
}

pub(super) fn definition(column: &ColumnFacts) -> String {
    format!("{} {}{}", quote(&column.name), column.data_type, if column.not_null { " NOT NULL" } else { "" })
}

pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
