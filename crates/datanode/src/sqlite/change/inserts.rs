//! Works out what becomes of the rows that a change inserts, without writing them.

use std::collections::{HashMap, HashSet};

use metasrv_catalog::region::{OnConflict, RegionStep};
use metasrv_types::{ColumnId, Value, encode_key};
use rusqlite::Connection;
use rusqlite::types::Value as Cell;

use super::plan::{IndexId, Plan};
use crate::fault::{Fault, Result};
use crate::row_function::{Attempt, RowFunction, Shape};
use crate::sqlite::layout::{self, Index, Layout};
use crate::sqlite::{cell, rows};

/// A unique index at the end of one step.
struct Key<'a> {
    index: Index<'a>,
    function: &'a RowFunction<'a>,
    shape: &'a Shape<'a>,
    /// Where the live rows' entries are. `None` after a truncate.
    home: Option<&'a Layout<'a>>,
    /// The entries of the inserted rows.
    taken: HashSet<Entry>,
}

/// For each column, bytes that are the same exactly for equal values.
type Entry = Vec<Option<Vec<u8>>>;

/// Whether a write could alter what becomes of the inserted rows.
pub(super) fn meet_live_rows(plan: &Plan) -> bool {
    let steps = &plan.function.steps[..plan.live_steps];
    let mut from_insert = steps.iter().skip_while(|step| !matches!(step.action, RegionStep::Insert { .. }));
    from_insert.any(|step| layout::indexes(step.to).iter().any(|index| index.unique))
}

/// The inserted rows that reach the end of the change, as they are there. All of the `live_rows` must be staged.
pub(super) fn resolve(
    connection: &Connection,
    plan: &Plan,
    live_rows: u64,
    attempt: Attempt,
) -> Result<Vec<Vec<Value>>> {
    let function = &plan.function;
    // An inserted row has the slots of the steps that it has been through.
    let mut rows: Vec<Vec<Value>> = Vec::new();
    // Their entries in each key that the last step left.
    let mut taken: HashMap<IndexId, HashSet<Entry>> = HashMap::new();
    for (number, step) in function.steps.iter().enumerate() {
        match step.action {
            RegionStep::Truncate => {
                rows.clear();
                taken.clear();
                continue;
            }
            RegionStep::Insert { .. } => {}
            RegionStep::Alter { .. } | RegionStep::Update { .. } if rows.is_empty() => continue,
            RegionStep::Alter { .. } | RegionStep::Update { .. } => {
                let earlier_rows = if number < plan.live_steps { live_rows } else { 0 };
                for (ordinal, row) in (earlier_rows..).zip(&mut rows) {
                    function.run(number, row, ordinal, attempt)?;
                }
            }
        }
        let (shape, at_step) = (&function.shapes[number + 1], |fault: Fault| fault.at_step(number));
        let mut current = Vec::new();
        for index in layout::indexes(shape.schema).into_iter().filter(|index| index.unique) {
            let id = IndexId::new(shape, &index);
            let known = taken.remove(&id);
            let (is_new, home) = (known.is_none(), plan.home(&id).filter(|_| number < plan.live_steps));
            let mut key = Key { index, function, shape, home, taken: known.unwrap_or_default() };
            if is_new {
                rows.iter().try_for_each(|row| key.claim(connection, row)).map_err(at_step)?;
            }
            current.push((id, key));
        }
        if let RegionStep::Insert { rows: given, on_conflict } = step.action {
            'rows: for values in given {
                let mut row = function.blank_slots();
                for (slot, value) in shape.slots.iter().zip(step.fit(values).map_err(at_step)?) {
                    row[*slot] = value;
                }
                function.admit(number, &row, attempt)?;
                for (_, key) in current.iter().filter(|(_, key)| skips_on(on_conflict, &key.index)) {
                    if key.holds(connection, &row).map_err(at_step)? {
                        continue 'rows;
                    }
                }
                current.iter_mut().try_for_each(|(_, key)| key.claim(connection, &row)).map_err(at_step)?;
                rows.push(row);
            }
        }
        taken = current.into_iter().map(|(id, key)| (id, key.taken)).collect();
    }
    let slots = &function.last().slots;
    Ok(rows.into_iter().map(|row| slots.iter().map(|slot| row[*slot].clone()).collect()).collect())
}

fn skips_on(on_conflict: &OnConflict, index: &Index) -> bool {
    let covers = |a: &[ColumnId], b: &[ColumnId]| b.iter().all(|id| a.contains(id));
    match on_conflict {
        OnConflict::Refuse => false,
        OnConflict::DoNothing(key) => {
            key.is_empty() || (index.is_native_key() && covers(key, &index.columns) && covers(&index.columns, key))
        }
    }
}

impl Key<'_> {
    /// The row's entry, and the cells that the index has for it. `None` if the row differs from all others.
    fn entry(&self, row: &[Value]) -> Result<Option<(Entry, Vec<Cell>)>> {
        if let Some(key) = &self.index.computed {
            let bytes = key.compute(&self.function.read(self.shape, &key.positions, row)?)?;
            return Ok(bytes.map(|bytes| (vec![Some(bytes.clone())], vec![bytes.into()])));
        }
        let Shape { schema, slots, .. } = self.shape;
        let part = |position: usize| match &row[slots[position]] {
            Value::Null => self.index.nulls_not_distinct.then_some((None, Cell::Null)),
            value if cell::has_several_spellings(&schema.columns[position].data_type) => {
                Some((Some(encode_key([value])), cell::key(value)))
            }
            value => Some((value.to_text().map(String::into_bytes), cell::store(value))),
        };
        Ok(self.index.positions(schema).map(part).collect())
    }

    fn holds(&self, connection: &Connection, row: &[Value]) -> Result<bool> {
        let Some((entry, cells)) = self.entry(row)? else { return Ok(false) };
        match self.home {
            _ if self.taken.contains(&entry) => Ok(true),
            Some(home) => Ok(rows::holder(connection, home, &self.index, cells.iter())?.is_some()),
            None => Ok(false),
        }
    }

    fn claim(&mut self, connection: &Connection, row: &[Value]) -> Result<()> {
        if self.holds(connection, row)? {
            return Err(self.index.duplicate(self.shape.schema));
        }
        self.taken.extend(self.entry(row)?.map(|(entry, _)| entry));
        Ok(())
    }
}
