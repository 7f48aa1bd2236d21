//! Makes a staged change the region's table, by editing `sqlite_schema`. No row is read or written.
//!
//! SQLite's own ALTER TABLE will not do: it rewrites every row to drop a column, reads every row to set NOT NULL, cannot
//! rename an index, and refuses the names `oid` and `rowid`. Editing the definitions is sound because of how it stores
//! things. A row is its cells by position, and one that is too short has each missing column's default. An index entry
//! is the indexed cells and a row id, so an index that was built on a side table is right for the live table too.

use std::collections::HashSet;

use rusqlite::Connection;

use super::plan::{IndexId, Plan, Swap};
use crate::fault::{Fault, Result};
use crate::sqlite::layout::{DROPPED, Layout, definition, quote};
use crate::sqlite::mend::{self, FileColumn, Object};

/// A new row of `sqlite_schema`, for a table or index that becomes the target's.
struct Edit {
    old_name: String,
    name: String,
    sql: String,
}

pub(super) fn swap(connection: &Connection, plan: &Plan) -> Result<()> {
    let Plan { live, target, .. } = plan;
    let drop_live = || connection.execute_batch(&format!("DROP TABLE {}", live.table));
    let edits = match (plan.swap, plan.sides.last()) {
        (Swap::InPlace, _) => in_place(connection, plan)?,
        (Swap::Copy, Some(copy)) => drop_live().map(|()| rename(&copy.layout, target))?,
        _ => return Ok(drop_live().and_then(|()| connection.execute_batch(&target.create_all()))?),
    };
    if !edits.is_empty() {
        connection.execute_batch("PRAGMA writable_schema = on")?;
        let written = write(connection, &target.table, &edits);
        // This also makes the connection read the definitions again.
        connection.execute_batch("PRAGMA writable_schema = reset")?;
        written?;
    }
    // An index is missing only if someone has dropped it by hand.
    mend::create_missing_indexes(connection, target)
}

fn rename(copy: &Layout, target: &Layout) -> Vec<Edit> {
    let table =
        Edit { old_name: copy.table.clone(), name: target.table.clone(), sql: target.create_table(&target.table) };
    let indexes = target.indexes.iter().map(|index| Edit {
        old_name: copy.index_name(index),
        name: target.index_name(index),
        sql: target.create_index(index),
    });
    indexes.chain([table]).collect()
}

/// Drops the indexes that the target lacks, and returns the edits for the rest.
fn in_place(connection: &Connection, plan: &Plan) -> Result<Vec<Edit>> {
    let Plan { live, target, .. } = plan;
    let (columns, renames) = column_definitions(connection, plan)?;
    let sql = format!("CREATE TABLE {} ({})", target.table, columns.join(", "));
    let mut edits = vec![Edit { old_name: live.table.clone(), name: target.table.clone(), sql }];
    let mut objects = mend::objects(connection, Some(&live.table))?;
    for index in &target.indexes {
        let Some(home) = plan.home(&IndexId::new(plan.function.last(), index)) else { continue };
        let is_intact = |sql: String| objects.iter().any(|object| object.sql == sql);
        if home.table != live.table || is_intact(live.create_index(index)) {
            edits.push(Edit {
                old_name: home.index_name(index),
                name: target.index_name(index),
                sql: target.create_index(index),
            });
        }
    }
    let own: HashSet<_> = live.indexes.iter().chain(&target.indexes).map(|index| live.index_name(index)).collect();
    for Object { name, .. } in objects.iter().filter(|object| object.kind == "index") {
        // Someone else's index would make the file unreadable if it named a column that is gone.
        if (renames || own.contains(name)) && edits.iter().all(|edit| edit.old_name != *name) {
            connection.execute_batch(&format!("DROP INDEX {}", quote(name)))?;
        }
    }
    objects.retain(|object| object.kind != "trigger");
    edits.retain(|edit| objects.iter().all(|object| object.name != edit.old_name || object.sql != edit.sql));
    Ok(edits)
}

/// The columns of the live table in their order in the file, then the new ones. Also says whether any name goes.
fn column_definitions(connection: &Connection, plan: &Plan) -> Result<(Vec<String>, bool)> {
    let Plan { live, target, .. } = plan;
    let with_default = |definition: String, default: Option<String>| match default {
        Some(default) if default != "NULL" => format!("{definition} DEFAULT {default}"),
        _ => definition,
    };
    let live_roles: Vec<_> = target.columns.iter().map(|column| plan.live_role(column.role)).collect();
    let taken: HashSet<_> = target.columns.iter().map(|column| column.facts.name.to_ascii_lowercase()).collect();
    let (mut definitions, mut renames) = (Vec::new(), false);
    for FileColumn { facts, default } in mend::file_columns(connection, &live.table)? {
        let old = live.columns.iter().find(|column| column.facts.name == facts.name);
        match old.and_then(|old| live_roles.iter().position(|role| *role == Some(old.role))) {
            Some(position) => {
                let new = &target.columns[position].facts;
                renames |= new.name != facts.name;
                definitions.push(with_default(definition(new), default));
            }
            None => {
                let mut name = format!("_metasrv_dropped_{}", definitions.len());
                while taken.contains(&name) {
                    name.push('_');
                }
                renames |= name != facts.name;
                definitions.push(format!("{name} {DROPPED}"));
            }
        }
    }
    for (column, _) in target.columns.iter().zip(&live_roles).filter(|(_, role)| role.is_none()) {
        definitions.push(with_default(definition(&column.facts), plan.default_for(column.role)));
    }
    Ok((definitions, renames))
}

fn write(connection: &Connection, table: &str, edits: &[Edit]) -> Result<()> {
    let mut update = connection
        .prepare("UPDATE sqlite_schema SET name = ?, tbl_name = ?, sql = ? WHERE name = ? AND type <> 'trigger'")?;
    for Edit { old_name, name, sql } in edits {
        if update.execute([name, table, sql, old_name])? != 1 {
            return Err(Fault::drifted(format!("\"{old_name}\" is missing from its file")));
        }
    }
    // The version tells other connections, and this one after a rollback, that their definitions are out of date.
    let version: i32 = connection.pragma_query_value(None, "schema_version", |row| row.get(0))?;
    Ok(connection.pragma_update(None, "schema_version", version.wrapping_add(1))?)
}
