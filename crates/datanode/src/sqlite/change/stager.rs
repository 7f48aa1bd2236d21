//! Takes live rows through a change, into its side tables.

use std::ops::RangeInclusive;
use std::time::Instant;

use metasrv_types::Value;
use rusqlite::types::Value as Cell;
use rusqlite::{CachedStatement, Connection, Row, params_from_iter};

use super::Staging;
use super::plan::{Plan, Side};
use crate::fault::Result;
use crate::limits::SQLITE_ROUND_ROWS;
use crate::row_function::Attempt;
use crate::sqlite::layout::Role;
use crate::sqlite::{cell, keys, rows};

pub(super) struct Stager<'a> {
    pub connection: &'a Connection,
    plan: &'a Plan<'a>,
    select: CachedStatement<'a>,
    upserts: Vec<CachedStatement<'a>>,
    /// Parsing is the costly part, so only these columns of a live row become values. The rest are copied as cells.
    parsed: Vec<usize>,
    slots: Vec<Value>,
}

impl<'a> Stager<'a> {
    pub fn new(Staging { connection, plan, .. }: &'a Staging<'a>) -> Result<Self> {
        let (mut parsed, mut upserts) = (plan.function.inputs(plan.live_steps), Vec::new());
        for Side { shape, layout } in &plan.sides {
            upserts.push(connection.prepare_cached(&rows::upsert_by_row_id(layout))?);
            let keys = layout.columns.iter().filter_map(|it| if let Role::Key(at) = it.role { Some(at) } else { None });
            let inputs = layout.computed().flat_map(|(_, key)| key.positions.iter().copied());
            parsed.extend(keys.chain(inputs).map(|position| plan.function.shapes[*shape].slots[position]));
        }
        parsed.retain(|slot| *slot < plan.live.schema.columns.len());
        parsed.sort_unstable();
        parsed.dedup();
        let select = format!("{} WHERE _rowid_ BETWEEN ? AND ? ORDER BY _rowid_", rows::select_all(&plan.live));
        let (select, slots) = (connection.prepare_cached(&select)?, plan.function.blank_slots());
        Ok(Self { connection, plan, select, upserts, parsed, slots })
    }

    /// Returns how many rows it staged, and the row id at which the deadline stopped it.
    pub fn run(
        &mut self,
        row_ids: RangeInclusive<i64>,
        first_ordinal: u64,
        deadline: Option<Instant>,
    ) -> Result<(u64, Option<i64>)> {
        let (connection, plan) = (self.connection, self.plan);
        let columns = &plan.live.schema.columns;
        let (mut rows, mut count) = (self.select.query([row_ids.start(), row_ids.end()])?, 0);
        while let Some(row) = rows.next()? {
            let row_id: i64 = row.get(columns.len())?;
            if count >= SQLITE_ROUND_ROWS && deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok((count, Some(row_id)));
            }
            for &position in &self.parsed {
                self.slots[position] = cell::load(row.get_ref(position)?, &columns[position])?;
            }
            for step in 0..plan.live_steps {
                plan.function.run(step, &mut self.slots, first_ordinal + count, Attempt::First)?;
            }
            for (side, upsert) in plan.sides.iter().zip(&mut self.upserts) {
                let mut cells = cells(plan, side, row, &self.slots)?;
                cells.push(row_id.into());
                if let Err(error) = upsert.execute(params_from_iter(&cells)) {
                    let index = rows::violated(connection, &side.layout, &cells, Some(row_id), error)?;
                    return Err(index.duplicate(side.layout.schema).at_step(plan.step_of(side, index)));
                }
                refuse_new_clash(connection, plan, side, &cells, row_id)?;
            }
            count += 1;
        }
        Ok((count, None))
    }
}

fn cells(plan: &Plan, side: &Side, live: &Row, values: &[Value]) -> Result<Vec<Cell>> {
    let (shape, live_columns) = (&plan.function.shapes[side.shape], plan.live.schema.columns.len());
    let slots = &shape.slots;
    let cell = |role| {
        Ok(match role {
            Role::Value(position) if slots[position] < live_columns => live.get(slots[position])?,
            Role::Value(position) => cell::store(&values[slots[position]]),
            Role::Key(position) => cell::key(&values[slots[position]]),
            Role::Computed(fingerprint) => {
                let Some((index, key)) = side.layout.computed_by(fingerprint) else { return Ok(Cell::Null) };
                let is_unchanged = || key.positions.iter().all(|position| slots[*position] < live_columns);
                match key.compute(&plan.function.read(shape, &key.positions, values)?) {
                    Err(_) if plan.inherited.contains(&fingerprint) && is_unchanged() => Cell::Null,
                    computed => computed.map_err(|fault| fault.at_step(plan.step_of(side, index)))?.into(),
                }
            }
            Role::Filler => Cell::Null,
        })
    };
    side.layout.columns.iter().map(|column| cell(column.role)).collect()
}

/// Refuses a row that shares a computed key with another, unless the two share it in the live table too. One rival
/// speaks for all, since they passed this test against each other.
fn refuse_new_clash(connection: &Connection, plan: &Plan, side: &Side, cells: &[Cell], row_id: i64) -> Result<()> {
    for (index, key) in side.layout.computed() {
        let Some(rival) = keys::rival(connection, &side.layout, index, cells, row_id)? else { continue };
        let cell = &cells[side.layout.compared(index)[0]];
        match plan.live.computed_by(key.fingerprint).filter(|_| plan.inherited.contains(&key.fingerprint)) {
            Some((old, _)) if keys::is_shared(connection, &plan.live, old, cell, [row_id, rival])? => {}
            _ => return Err(index.duplicate(side.layout.schema).at_step(plan.step_of(side, index))),
        }
    }
    Ok(())
}
