//! Applies a change to a region's table: in place where SQLite can, and otherwise by building the table anew.
//!
//! Either way it is all one transaction, so a crash leaves the old table whole.

use metasrv_types::Value;
use rusqlite::{Connection, Row};

use super::layout::{Column, Index, Layout, Role, definition, quote};
use super::{cell, mend, rows};
use crate::change::{Converter, Migration, Origin};
use crate::drift;
use crate::fault::{Fault, Result};

const NEXT_TABLE: &str = "_metasrv_next";

pub(super) fn apply(connection: &Connection, migration: &Migration, first_values: &[i64]) -> Result<()> {
    let (old, new) = (Layout::new(migration.from), Layout::new(migration.to));
    require_columns(connection, &old)?;
    if migration.changes_rows() {
        return rows::change_rows(connection, &new, migration.change);
    }
    let converter = Converter::new(migration, first_values)?;
    match in_place(migration, &converter, &old, &new) {
        Some(statements) => connection.execute_batch(&statements.join(";"))?,
        None => rebuild(connection, migration, &converter, &old, &new)?,
    }
    create_missing_indexes(connection, &new)
}

pub(super) fn require_columns(connection: &Connection, layout: &Layout) -> Result<()> {
    match mend::real_columns(connection, layout)? {
        found if found.is_empty() => Err(Fault::drifted(mend::missing_table(layout))),
        found => drift::require_none(&drift::compare_columns(&layout.facts(), &found)),
    }
}

/// The statements that make the change without touching a row, if there are such.
fn in_place(migration: &Migration, converter: &Converter, old: &Layout, new: &Layout) -> Option<Vec<String>> {
    let alter = |action: String| format!("ALTER TABLE {} {action}", old.table);
    let is_obsolete = |index: &&Index| new.indexes.iter().all(|kept| kept.name() != index.name());
    let drops =
        old.indexes.iter().filter(is_obsolete).map(|index| format!("DROP INDEX IF EXISTS {}", old.index_name(index)));
    let (mut first, mut then, mut kept) = (drops.collect::<Vec<_>>(), Vec::new(), 0);
    for (number, column) in new.columns.iter().enumerate() {
        let name = quote(&column.facts.name);
        let Some(before) = predecessor(migration, old, column) else {
            let Role::Value(position) = column.role else { return None };
            let constant = converter.constant(position).filter(|value| !value.is_null() || !column.facts.not_null)?;
            let default =
                if constant.is_null() { String::new() } else { format!(" DEFAULT {}", cell::literal(constant)?) };
            then.push(alter(format!("ADD COLUMN {}{default}", definition(&column.facts))));
            continue;
        };
        kept += 1;
        if before.facts.name != column.facts.name {
            // Two columns may be swapping names.
            first.push(alter(format!("RENAME COLUMN {} TO \"_metasrv_moving_{number}\"", quote(&before.facts.name))));
            then.push(alter(format!("RENAME COLUMN \"_metasrv_moving_{number}\" TO {name}")));
        }
        if before.facts.not_null != column.facts.not_null {
            let verb = if column.facts.not_null { "SET" } else { "DROP" };
            then.push(alter(format!("ALTER COLUMN {name} {verb} NOT NULL")));
        }
    }
    // SQLite's own DROP COLUMN rewrites every row too.
    (kept == old.columns.len()).then(|| [first, then].concat())
}

/// The old column whose cells are right for a new one as they are.
fn predecessor<'a>(migration: &Migration, old: &'a Layout, column: &Column) -> Option<&'a Column> {
    let kept = |position: usize| if let Origin::Kept(old) = migration.origins[position] { Some(old) } else { None };
    let role = match column.role {
        Role::Value(position) => Role::Value(kept(position)?),
        Role::Key(position) => Role::Key(kept(position)?),
        Role::Filler => Role::Filler,
    };
    old.columns.iter().find(|before| before.role == role)
}

fn rebuild(
    connection: &Connection,
    migration: &Migration,
    converter: &Converter,
    old: &Layout,
    new: &Layout,
) -> Result<()> {
    let keyed = new.columns.iter().filter_map(|column| match column.role {
        Role::Key(position) => migration.origins[position].old_position(),
        Role::Value(_) | Role::Filler => None,
    });
    let inputs: Vec<_> = keyed.chain(converter.inputs.iter().copied()).collect();
    replace_table(connection, new, |insert| {
        let mut computed = vec![Value::Null; migration.origins.len()];
        scan(connection, old, &inputs, |row, values, ordinal| {
            for (parameter, column) in (1_usize..).zip(&new.columns) {
                match column.role {
                    Role::Value(position) => {
                        if let Origin::Kept(old) = migration.origins[position] {
                            computed[position].clone_from(&values[old]);
                            insert.raw_bind_parameter(parameter, row.get_ref(old)?)?;
                        } else {
                            computed[position] = converter.value(position, values, ordinal)?;
                            insert.raw_bind_parameter(parameter, cell::store(&computed[position]))?;
                        }
                    }
                    Role::Key(position) => insert.raw_bind_parameter(parameter, cell::key(&computed[position]))?,
                    Role::Filler => {}
                }
            }
            insert.raw_execute()?;
            Ok(())
        })
    })
}

/// Puts a new table, without indexes, in the old one's place. `fill` gets the statement that inserts a row into it.
pub(super) fn replace_table(
    connection: &Connection,
    layout: &Layout,
    fill: impl FnOnce(&mut rusqlite::Statement) -> Result<()>,
) -> Result<()> {
    connection.execute_batch(&layout.create_table(NEXT_TABLE))?;
    fill(&mut connection.prepare(&rows::insert_into(NEXT_TABLE, layout))?)?;
    let table = &layout.table;
    // The modern rename fails on any view of the table that someone has left in the file.
    Ok(connection.execute_batch(&format!(
        "PRAGMA legacy_alter_table = on;
         DROP TABLE {table};
         ALTER TABLE {NEXT_TABLE} RENAME TO {table};
         PRAGMA legacy_alter_table = off"
    ))?)
}

pub(super) fn create_missing_indexes(connection: &Connection, layout: &Layout) -> Result<()> {
    for index in &layout.indexes {
        if connection
            .prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = ?")?
            .exists([layout.index_name(index)])?
        {
            continue;
        }
        match connection.execute_batch(&layout.create_index(index)) {
            Err(error) if rows::is_duplicate(&error) => return Err(layout.duplicate(index)),
            created => created?,
        }
    }
    Ok(())
}

/// Visits each row, as [`rows::select_all`] gives it, with its values and its ordinal. Parsing is the costly part, so
/// only the values at `inputs` are filled in.
pub(super) fn scan(
    connection: &Connection,
    layout: &Layout,
    inputs: &[usize],
    mut visit: impl FnMut(&Row, &[Value], i64) -> Result<()>,
) -> Result<()> {
    let mut inputs = inputs.to_vec();
    inputs.sort_unstable();
    inputs.dedup();
    let mut select = connection.prepare(&format!("{} ORDER BY _rowid_", rows::select_all(layout)))?;
    let mut rows = select.query([])?;
    let mut values = vec![Value::Null; layout.schema.columns.len()];
    let mut ordinal = 0;
    while let Some(row) = rows.next()? {
        for &position in &inputs {
            values[position] = cell::load(row.get_ref(position)?, &layout.schema.columns[position])?;
        }
        visit(row, &values, ordinal)?;
        ordinal += 1;
    }
    Ok(())
}
