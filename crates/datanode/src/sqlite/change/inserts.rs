//! Works out what becomes of the rows that a change inserts, without writing them.

use std::collections::{HashMap, HashSet};

use metasrv_catalog::region::{OnConflict, RegionStep};
use metasrv_types::{ColumnId, Value, encode_key};
use rusqlite::Connection;

use super::plan::{IndexId, Plan};
use crate::fault::{Fault, Result};
use crate::row_function::Shape;
use crate::sqlite::layout::{self, Index, Layout};
use crate::sqlite::{cell, rows};

/// A unique index at the end of one step.
struct Key<'a> {
    index: Index<'a>,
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
pub(super) fn resolve(connection: &Connection, plan: &Plan, live_rows: u64) -> Result<Vec<Vec<Value>>> {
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
                    function.run(number, row, ordinal)?;
                }
            }
        }
        let (shape, at_step) = (&function.shapes[number + 1], |fault: Fault| fault.at_step(number));
        let mut current = Vec::new();
        for index in layout::indexes(shape.schema).into_iter().filter(|index| index.unique) {
            let id = IndexId::new(shape, &index);
            let known = taken.remove(&id);
            let (is_new, home) = (known.is_none(), plan.home(&id).filter(|_| number < plan.live_steps));
            let mut key = Key { index, shape, home, taken: known.unwrap_or_default() };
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
                for (_, key) in current.iter().filter(|(_, key)| skips_on(on_conflict, &key.index)) {
                    if key.holds(connection, &row)? {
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
        OnConflict::DoNothing(key) => key.is_empty() || (covers(key, &index.columns) && covers(&index.columns, key)),
    }
}

impl Key<'_> {
    /// Each of the row's values in this key, and whether equal values of its type may be stored differently.
    fn values<'r>(&self, row: &'r [Value]) -> impl Iterator<Item = (&'r Value, bool)> {
        let Shape { schema, slots } = self.shape;
        let value =
            |position: usize| (&row[slots[position]], cell::has_several_spellings(&schema.columns[position].data_type));
        self.index.positions(schema).map(value)
    }

    /// `None` if a null makes the row differ from all others.
    fn entry(&self, row: &[Value]) -> Option<Entry> {
        let bytes = |(value, has_spellings): (&Value, bool)| match value {
            Value::Null => self.index.nulls_not_distinct.then_some(None),
            _ if has_spellings => Some(Some(encode_key([value]))),
            _ => Some(value.to_text().map(String::into_bytes)),
        };
        self.values(row).map(bytes).collect()
    }

    fn holds(&self, connection: &Connection, row: &[Value]) -> Result<bool> {
        if self.entry(row).is_some_and(|entry| self.taken.contains(&entry)) {
            return Ok(true);
        }
        let Some(home) = self.home else { return Ok(false) };
        let cell = |(value, has_spellings)| if has_spellings { cell::key(value) } else { cell::store(value) };
        Ok(rows::holder(connection, home, &self.index, self.values(row).map(cell))?.is_some())
    }

    fn claim(&mut self, connection: &Connection, row: &[Value]) -> Result<()> {
        if self.holds(connection, row)? {
            return Err(self.index.duplicate(self.shape.schema));
        }
        self.taken.extend(self.entry(row));
        Ok(())
    }
}
