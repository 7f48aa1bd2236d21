//! The definitions of foreign keys, checked as PostgreSQL checks them. [`references`](crate::references) has them enforced.

use metasrv_catalog::{Deferral, ForeignKey, MAX_KEY_COLUMNS, ReferentialAction, Table};
use metasrv_types::{CastContext, DataType, QualifiedName, TableId, quote_identifier};

use super::Planner;
use super::constraint::first_repeat;
use super::draft::{column_of, constraint_of, no_column};
use super::error::{Result, refuse};

impl Planner<'_> {
    /// The foreign key with its referenced columns and key filled in.
    pub(super) fn resolve_foreign_key(&self, table: &Table, definition: &ForeignKey) -> Result<ForeignKey> {
        check_own_columns(table, definition)?;
        let name = &definition.referenced_table;
        if name.database != table.name.database {
            refuse!(Invalid, "table {name} is in another database");
        }
        let referenced = self.draft.find_table(name)?;
        if referenced.wal.skip_wal && !table.wal.skip_wal {
            refuse!(Invalid, "table {name} may lose rows in a crash, so only another skip_wal table may refer to it");
        }
        let (referenced_key, referenced_columns) = match definition.referenced_columns.as_slice() {
            [] => primary_key(referenced)?,
            columns => (unique_key(referenced, columns)?, columns.to_vec()),
        };
        let (own, other) = (definition.columns.len(), referenced_columns.len());
        if own != other {
            refuse!(Invalid, "the numbers of its columns, {own}, and of the referenced ones, {other}, differ");
        }
        let foreign_key = ForeignKey { referenced_key, referenced_columns, ..definition.clone() };
        check_types(table, &foreign_key, referenced)?;
        Ok(foreign_key)
    }

    /// After columns were retyped: checks the foreign keys from and to them.
    pub(super) fn recheck_foreign_keys(&self, table: TableId, retyped: &[&str]) -> Result {
        let table = self.draft.table(table);
        let touches = |columns: &[String]| columns.iter().any(|column| retyped.contains(&column.as_str()));
        for (constraint, key) in table.foreign_keys().filter(|(_, key)| touches(&key.columns)) {
            check_types(table, key, self.draft.find_table(&key.referenced_table)?)
                .map_err(|error| error.about(constraint_of(&table.name, &constraint.name)))?;
        }
        for referrer in self.draft.referrers(&table.name).into_iter().map(|id| self.draft.table(id)) {
            for (constraint, key) in referrer.foreign_keys().filter(|(_, key)| key.referenced_table == table.name) {
                check_types(referrer, key, table)
                    .map_err(|error| error.about(constraint_of(&referrer.name, &constraint.name)))?;
            }
        }
        Ok(())
    }

    /// Removes, and describes, the foreign keys whose key in this table is gone, or all if the table is.
    pub(super) fn remove_broken_foreign_keys(&mut self, table: TableId, name: &QualifiedName) -> Vec<String> {
        let remaining: Vec<u32> = self.draft.table_if_present(table).map_or(Vec::new(), |table| {
            table.keys().map(|(key, _)| key.id).chain(table.indexes.iter().map(|index| index.id)).collect()
        });
        let is_broken = |key: &ForeignKey| key.referenced_table == *name && !remaining.contains(&key.referenced_key);
        let mut removed = Vec::new();
        for id in self.draft.referrers(name) {
            let (referrer, before) = (self.draft.table(id), removed.len());
            let broken = referrer.foreign_keys().filter(|(_, key)| is_broken(key));
            removed.extend(broken.map(|(constraint, _)| constraint_of(&referrer.name, &constraint.name)));
            if removed.len() > before {
                self.draft.table_mut(id).constraints.retain(|kept| !kept.foreign_key().is_some_and(is_broken));
            }
        }
        removed
    }
}

fn check_own_columns(table: &Table, definition: &ForeignKey) -> Result {
    let lists = [&definition.columns, &definition.referenced_columns, &definition.on_delete_columns];
    if definition.columns.is_empty() || lists.iter().any(|columns| columns.len() > MAX_KEY_COLUMNS) {
        refuse!(Invalid, "it must have from 1 to {MAX_KEY_COLUMNS} columns");
    }
    require_columns(table, &definition.columns)?;
    let sets_columns = matches!(definition.on_delete, ReferentialAction::SetNull | ReferentialAction::SetDefault);
    if !sets_columns && !definition.on_delete_columns.is_empty() {
        refuse!(Invalid, "only ON DELETE SET NULL and SET DEFAULT take a list of columns");
    }
    if let Some(column) = definition.on_delete_columns.iter().find(|column| !definition.columns.contains(column)) {
        refuse!(Invalid, "ON DELETE sets column {}, which is not part of the foreign key", quote_identifier(column));
    }
    Ok(())
}

fn require_columns(table: &Table, columns: &[String]) -> Result {
    match columns.iter().find(|column| table.column(column).is_none()) {
        Some(missing) => Err(no_column(&table.name, missing)),
        None => Ok(()),
    }
}

fn primary_key(table: &Table) -> Result<(u32, Vec<String>)> {
    match table.keys().find(|(constraint, _)| constraint.is_primary_key()) {
        None => refuse!(Invalid, "table {} has no primary key. Add one, or name the referenced columns", table.name),
        Some((constraint, key)) if key.deferral == Deferral::NotDeferrable => Ok((constraint.id, key.columns.clone())),
        Some(_) => {
            refuse!(Invalid, "the primary key of table {} is DEFERRABLE, so nothing can refer to it", table.name)
        }
    }
}

/// The id of the oldest key or index that makes exactly these columns unique, in any order.
fn unique_key(table: &Table, columns: &[String]) -> Result<u32> {
    require_columns(table, columns)?;
    if let Some(column) = first_repeat(columns) {
        refuse!(Invalid, "referenced column {} appears twice", quote_identifier(column));
    }
    let covers =
        |unique: &[&str]| unique.len() == columns.len() && columns.iter().all(|c| unique.contains(&c.as_str()));
    let keys = table.keys().filter(|(_, key)| key.deferral == Deferral::NotDeferrable);
    let keys = keys.map(|(constraint, key)| (constraint.id, key.columns.iter().map(String::as_str).collect()));
    let indexes = table.indexes.iter().filter(|index| index.unique);
    let indexes = indexes.filter_map(|index| Some((index.id, index.plain_columns()?)));
    match keys.chain(indexes).filter(|(_, unique)| covers(unique)).map(|(id, _)| id).min() {
        Some(id) => Ok(id),
        None => {
            let columns = columns.iter().map(|column| quote_identifier(column)).collect::<Vec<_>>().join(", ");
            refuse!(Invalid, "table {} has no unique key on ({columns}) that is not DEFERRABLE. Add one", table.name)
        }
    }
}

fn check_types(table: &Table, foreign_key: &ForeignKey, referenced: &Table) -> Result {
    for (own, other) in foreign_key.columns.iter().zip(&foreign_key.referenced_columns) {
        if let (Some(own), Some(other)) = (table.column(own), referenced.column(other))
            && !is_comparable(&own.data_type.unconstrained(), &other.data_type.unconstrained())
        {
            let (name, target) = (quote_identifier(&own.name), column_of(&referenced.name, &other.name));
            let (own, other) = (&own.data_type, &other.data_type);
            refuse!(Invalid, "column {name} is {own}, which cannot be compared with {target}, which is {other}");
        }
    }
    Ok(())
}

/// Either the key's B-tree operator family takes both types, or the referring one casts implicitly to the key's.
fn is_comparable(referring: &DataType, key: &DataType) -> bool {
    use DataType::*;
    match (referring, key) {
        (SmallInt | Integer | BigInt, SmallInt | Integer | BigInt)
        | (Real | Double, Real | Double)
        | (Date | Timestamp(_) | TimestampTz(_), Date | Timestamp(_) | TimestampTz(_))
        | (Inet | Cidr, Inet | Cidr) => true,
        (_, Array(_) | Enum(_)) => referring == key,
        _ => referring.can_cast(key, CastContext::Implicit),
    }
}
