//! The logical regions in a physical region's file: the copy of each one's entry, and which tables are its own.

use std::collections::HashSet;

use metasrv_catalog::region::RegionEntry;
use metasrv_types::RegionId;
use rusqlite::{Connection, OptionalExtension};

use super::change;
use super::file::has_table;
use super::layout::{quote, table_name};
use super::state::STATE_TABLES;
use crate::fault::Result;

const REGISTRY: &str = "_metasrv_logical";

/// The names of a logical region's state tables start with the name of its table.
fn tables_of(name: String) -> impl Iterator<Item = String> {
    STATE_TABLES.into_iter().chain([""]).map(move |side| format!("{name}{side}"))
}

/// Every table that is in the file for the sake of logical regions, staged changes aside.
pub(super) fn hosted_tables(connection: &Connection) -> Result<HashSet<String>> {
    if !has_table(connection, REGISTRY)? {
        return Ok(HashSet::new());
    }
    let mut select = connection.prepare_cached(&format!("SELECT name FROM {REGISTRY}"))?;
    let names = select.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
    Ok(names.into_iter().flat_map(tables_of).chain([REGISTRY.to_owned()]).collect())
}

pub(super) fn regions(connection: &Connection) -> Result<Vec<RegionId>> {
    if !has_table(connection, REGISTRY)? {
        return Ok(Vec::new());
    }
    let mut select = connection.prepare_cached(&format!("SELECT region FROM {REGISTRY}"))?;
    let ids = select.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
    Ok(ids.iter().filter_map(|id| id.parse().ok()).map(RegionId).collect())
}

/// The region's entry as of the last change to its table. `None` if the file has no table for it.
pub(super) fn entry(connection: &Connection, region: RegionId) -> Result<Option<RegionEntry>> {
    Ok(registered(connection, region, "entry")?.map(|entry| serde_json::from_str(&entry)).transpose()?)
}

pub(super) fn store_entry(connection: &Connection, region: RegionId, entry: &RegionEntry) -> Result<()> {
    let Some(state) = &entry.state else { return remove(connection, region) };
    connection.execute_batch(&format!(
        "CREATE TABLE IF NOT EXISTS {REGISTRY} (region TEXT PRIMARY KEY, name TEXT NOT NULL, entry TEXT NOT NULL)"
    ))?;
    let row = (region.to_string(), table_name(&state.schema), serde_json::to_string(entry)?);
    connection.execute(&format!("REPLACE INTO {REGISTRY} VALUES (?, ?, ?)"), row)?;
    Ok(())
}

/// Removes whatever the file holds of the region.
pub(super) fn remove(connection: &Connection, region: RegionId) -> Result<()> {
    let Some(name) = registered(connection, region, "name")? else { return Ok(()) };
    change::discard(connection, &name)?;
    for table in tables_of(name) {
        connection.execute_batch(&format!("DROP TABLE IF EXISTS {}", quote(&table)))?;
    }
    connection.execute(&format!("DELETE FROM {REGISTRY} WHERE region = ?"), [region.to_string()])?;
    Ok(())
}

fn registered(connection: &Connection, region: RegionId, column: &str) -> Result<Option<String>> {
    if !has_table(connection, REGISTRY)? {
        return Ok(None);
    }
    let mut select = connection.prepare_cached(&format!("SELECT {column} FROM {REGISTRY} WHERE region = ?"))?;
    Ok(select.query_row([region.to_string()], |row| row.get(0)).optional()?)
}
