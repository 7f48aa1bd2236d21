//! Stages a change beside a region's live table, keeps it in step with writes, and swaps it in.
//!
//! Staging takes the live rows through the change's [`RowFunction`](crate::row_function::RowFunction), a chunk at a
//! time, and stores what must be kept of the result in side tables, under the live row ids:
//!
//! | The change | Side table |
//! |---|---|
//! | computes new values, or a new [key](super::keys) | the whole next version of the table, with its indexes |
//! | adds an index, or has a unique key only for some steps | the indexed columns, with that index |
//! | only checks rows, as SET NOT NULL and CHECK do | none |
//! | only drops, renames, widens, or adds a constant | none, and no row is read |
//!
//! Each write updates the side tables in its own transaction, so they never lag, and a crash loses at most a chunk.
//! The rows that the change inserts are not stored until the swap, since a later write may make one of them a conflict
//! to skip.

mod inserts;
mod plan;
mod queue;
mod stager;
mod swap;

use std::time::Instant;

use metasrv_catalog::region::{RegionChange, RegionDone, RegionSchema, RegionState};
use metasrv_types::Value;
use rusqlite::Connection;

use self::plan::{Plan, Side};
use self::queue::Queue;
use self::stager::Stager;
use super::file::{has_table, rehearse};
use super::layout::{Layout, quote, side_table, table_name};
use super::rows::Writer;
use super::space::Usage;
use super::{keys, mend};
use crate::constraints::{Check, pick};
use crate::fault::{Fault, Result};
use crate::limits::{SQLITE_CHUNK_BYTES, SQLITE_CHUNK_TIME, SQLITE_ROUND_TIME};
use crate::row_function::Attempt;

/// What the names of all staging tables have in them.
const STAGED: &str = "_metasrv_staged";
const QUEUE: &str = "_metasrv_staged_queue";
/// The staging table of format 1, which holds nothing that a swap could use.
const PENDING_KEYS: &str = "_metasrv_pending_keys";

fn side_table_name(schema: &RegionSchema, number: usize) -> String {
    side_table(schema, &format!("{STAGED}_{number}"))
}

/// For a staging table, what its name starts with: the name of a logical region's table, or else nothing.
pub(super) fn owner_of(table: &str) -> Option<&str> {
    table.split_once(STAGED).map(|(owner, _)| owner).or_else(|| table.strip_suffix(PENDING_KEYS))
}

/// Drops whatever is staged for the region whose side tables start with `owner`.
pub(super) fn discard(connection: &Connection, owner: &str) -> Result<()> {
    let drop = |name: &str| {
        let table = format!("{owner}{name}");
        let exists = has_table(connection, &table)?;
        if exists {
            connection.execute_batch(&format!("DROP TABLE {}", quote(&table)))?;
        }
        Ok::<_, Fault>(exists)
    };
    let mut number = 0;
    while drop(&format!("{STAGED}_{number}"))? {
        number += 1;
    }
    drop(STAGED).and(drop(QUEUE)).and(drop(PENDING_KEYS)).map(|_| ())
}

/// A change on its way into one region, within an open transaction.
pub(super) struct Staging<'a> {
    connection: &'a Connection,
    plan: Plan<'a>,
    progress_table: String,
}

/// How far the live rows have been staged. Rows past `last` were written later, and so were staged by their writes.
#[derive(Clone, Copy)]
struct Progress {
    first: i64,
    next: i64,
    last: i64,
    /// How many of the rows before `next` are still in the [`Queue`].
    queued: i64,
    rows_done: i64,
    /// How much the side tables have grown meanwhile.
    bytes: i64,
}

/// How much one call of [`Staging::advance`] does.
#[derive(Clone, Copy)]
pub(super) enum Pace<'a> {
    /// Stops soon after `must_yield` becomes true, and is refused if the rest will not fit on the disk. Every commit
    /// rewrites the index pages that it touched, so longer chunks are much cheaper while nobody waits.
    Chunk {
        free_bytes: u64,
        must_yield: &'a dyn Fn() -> bool,
    },
    ToTheEnd,
}

impl Progress {
    /// Row ids have gaps only where rows were deleted, so they are a fair count.
    fn rows_from(&self, row_id: i64) -> u64 {
        if row_id > self.last { 0 } else { self.last.abs_diff(row_id) + 1 }
    }

    fn rows_left(&self) -> u64 {
        self.rows_from(self.next) + self.queued.cast_unsigned()
    }

    fn advance(&mut self, stager: &mut Stager, queue: Option<&Queue>, deadline: Option<Instant>) -> Result<()> {
        while self.rows_left() > 0 {
            let (unread, end) = (self.next..=self.last, self.last.saturating_add(1));
            match queue {
                None => {
                    let (rows, rest) = stager.run(unread, self.rows_done.cast_unsigned(), deadline)?;
                    (self.rows_done, self.next) = (self.rows_done + rows.cast_signed(), rest.unwrap_or(end));
                }
                Some(queue) if self.queued == 0 => {
                    let (rows, rest) = queue.fill(unread)?;
                    (self.queued, self.next) = (rows as i64, rest.unwrap_or(end));
                }
                Some(queue) => {
                    for row_id in queue.pop()? {
                        let (rows, _) = stager.run(row_id..=row_id, self.rows_done.cast_unsigned(), None)?;
                        (self.rows_done, self.queued) = (self.rows_done + rows.cast_signed(), self.queued - 1);
                    }
                }
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break;
            }
        }
        Ok(())
    }

    fn advance_a_chunk(
        &mut self,
        stager: &mut Stager,
        queue: Option<&Queue>,
        free_bytes: u64,
        must_yield: &dyn Fn() -> bool,
    ) -> Result<()> {
        let (connection, end) = (stager.connection, Instant::now() + SQLITE_CHUNK_TIME);
        let (start, earlier_bytes) = (Usage::read(connection)?, self.bytes);
        loop {
            self.advance(stager, queue, Some(Instant::now() + SQLITE_ROUND_TIME))?;
            let usage = Usage::read(connection)?;
            let (grown, rows_left) = (usage.used_bytes.saturating_sub(start.used_bytes), self.rows_left());
            self.bytes = earlier_bytes + grown.cast_signed();
            // The queue takes space too, so its rows count as done.
            let (staged, rows_done) = (self.bytes.cast_unsigned(), (self.rows_done + self.queued).cast_unsigned());
            usage.check_forecast(staged, rows_done, self.rows_from(self.next), free_bytes.saturating_sub(grown))?;
            if rows_left == 0 || grown >= SQLITE_CHUNK_BYTES || Instant::now() >= end || must_yield() {
                return Ok(());
            }
        }
    }
}

impl<'a> Staging<'a> {
    pub fn new(
        connection: &'a Connection,
        from: &'a RegionSchema,
        change: &'a RegionChange,
        first_values: &[i64],
    ) -> Result<Self> {
        keys::add_missing(connection, &Layout::new(from))?;
        let file_columns = mend::file_columns(connection, &table_name(from))?.len();
        let plan = Plan::new(from, change, first_values, file_columns)?;
        Ok(Self { connection, plan, progress_table: side_table(from, STAGED) })
    }

    /// That of the region's prepared change, unless there is none or it cannot be staged yet.
    pub fn of(connection: &'a Connection, state: &'a RegionState) -> Result<Option<Self>> {
        let prepared = state.prepared.as_ref().filter(|prepared| !prepared.awaits_first_values());
        prepared.map(|it| Self::new(connection, &state.schema, &it.change, &it.first_values)).transpose()
    }

    /// Stages more of the live rows. After the last of them, it checks the rows that the change inserts.
    pub fn advance(&self, pace: Pace) -> Result<RegionDone> {
        let done = self.advance_live_rows(pace)?;
        if done.rows_left.is_none() {
            self.inserted_rows(Attempt::First)?;
        }
        Ok(done)
    }

    /// Stages whatever is missing, and makes the change. Returns the rows that it inserted.
    pub fn apply(&self) -> Result<Vec<Vec<Value>>> {
        self.advance_live_rows(Pace::ToTheEnd)?;
        let inserted = self.inserted_rows(Attempt::Repeat)?;
        swap::swap(self.connection, &self.plan)?;
        discard(self.connection, &side_table(self.plan.live.schema, ""))?;
        let mut writer = Writer::insert(self.connection, &self.plan.target)?;
        inserted.iter().try_for_each(|row| writer.write(row))?;
        Ok(inserted)
    }

    fn advance_live_rows(&self, pace: Pace) -> Result<RegionDone> {
        if !self.plan.visits_rows() {
            return Ok(RegionDone::default());
        }
        let mut progress = self.progress()?.map_or_else(|| self.begin(), Ok)?;
        if progress.rows_left() > 0 {
            let (mut stager, queue) = (Stager::new(self)?, Queue::of(self.connection, &self.plan));
            match pace {
                Pace::ToTheEnd => progress.advance(&mut stager, queue.as_ref(), None)?,
                Pace::Chunk { free_bytes, must_yield } => {
                    progress.advance_a_chunk(&mut stager, queue.as_ref(), free_bytes, must_yield)?
                }
            }
            let sql = format!("UPDATE {} SET next = ?, queued = ?, rows_done = ?, bytes = ?", self.progress_table);
            self.connection.prepare_cached(&sql)?.execute([
                progress.next,
                progress.queued,
                progress.rows_done,
                progress.bytes,
            ])?;
        }
        let rows_left = Some(progress.rows_left()).filter(|left| *left > 0);
        Ok(RegionDone { rows: progress.rows_from(progress.first), rows_left })
    }

    fn begin(&self) -> Result<Progress> {
        let (progress, live) = (&self.progress_table, &self.plan.live.table);
        discard(self.connection, &side_table(self.plan.live.schema, ""))?;
        for side in &self.plan.sides {
            self.connection.execute_batch(&side.layout.create_all())?;
        }
        Queue::of(self.connection, &self.plan).iter().try_for_each(Queue::create)?;
        // SQLite finds a lone min or max without reading the table.
        self.connection.execute_batch(&format!(
            "CREATE TABLE {progress} AS
             SELECT first, first AS next, last, 0 AS queued, 0 AS rows_done, 0 AS bytes
             FROM (SELECT ifnull((SELECT min(_rowid_) FROM {live}), 1) AS first,
                          ifnull((SELECT max(_rowid_) FROM {live}), 0) AS last)"
        ))?;
        self.progress()?.ok_or_else(|| Fault::failed(format!("table {progress} was not made")))
    }

    fn progress(&self) -> Result<Option<Progress>> {
        if !has_table(self.connection, &self.progress_table)? {
            return Ok(None);
        }
        let sql = format!("SELECT first, next, last, queued, rows_done, bytes FROM {}", self.progress_table);
        let (first, next, last, queued, rows_done, bytes) =
            self.connection.prepare_cached(&sql)?.query_row([], |row| row.try_into())?;
        Ok(Some(Progress { first, next, last, queued, rows_done, bytes }))
    }

    fn inserted_rows(&self, attempt: Attempt) -> Result<Vec<Vec<Value>>> {
        let live_rows = self.progress()?.map_or(0, |progress| progress.rows_done.cast_unsigned());
        inserts::resolve(self.connection, &self.plan, live_rows, attempt)
    }

    /// Readies the side tables for a write. They are missing if the change was prepared in format 1, or on a region
    /// that had no file. Returns whether all live rows are staged.
    fn before_write(&self) -> Result<bool> {
        match self.progress()? {
            Some(progress) => Ok(progress.rows_left() == 0),
            None => self.advance_live_rows(Pace::ToTheEnd).map(|_| true),
        }
    }

    fn check_inserts(&self) -> Result<()> {
        self.inserted_rows(Attempt::Repeat).map(drop).map_err(Fault::under_change)
    }
}

/// Writes rows, refusing any that the region's schema or its prepared change would.
pub(super) fn put(connection: &Connection, state: &RegionState, rows: &[Vec<Value>]) -> Result<()> {
    let (layout, checks) = (Layout::new(&state.schema), Check::all(&state.schema));
    keys::add_missing(connection, &layout)?;
    let staging = Staging::of(connection, state)?;
    let is_staged = staging.as_ref().map(Staging::before_write).transpose()? == Some(true);
    let put = |rows: &[Vec<Value>]| {
        let mut writer = Writer::upsert(connection, &layout)?;
        let mut stager = staging.as_ref().filter(|it| it.plan.visits_rows()).map(Stager::new).transpose()?;
        let mut put = |row: &[Value]| {
            checks.iter().try_for_each(|check| check.verify(&pick(row, &check.positions)))?;
            writer.write(row)?;
            let Some(stager) = &mut stager else { return Ok(()) };
            let row_id = writer.row_id(row)?;
            stager.run(row_id..=row_id, 0, None).map(drop).map_err(Fault::under_change)
        };
        rows.iter().enumerate().try_for_each(|(number, row)| put(row).map_err(|fault| fault.at_row(number)))
    };
    let Some(staging) = staging.as_ref().filter(|it| is_staged && inserts::meet_live_rows(&it.plan)) else {
        return put(rows);
    };
    let try_first = |count: usize| rehearse(connection, || put(&rows[..count]).and_then(|()| staging.check_inserts()));
    if try_first(rows.len()).is_ok() {
        return put(rows);
    }
    // Checking the change's inserts after every row would be costly, so the row at fault is found by bisection.
    let good = Vec::from_iter(1..rows.len()).partition_point(|count| try_first(*count).is_ok());
    try_first(rows.len().min(good + 1)).map_err(|fault| fault.at_row(good))?;
    put(rows)
}

/// Deletes the rows that each set of parameters makes `condition` true for, here and in the side tables.
pub(super) fn delete<P: rusqlite::Params>(
    connection: &Connection,
    state: &RegionState,
    condition: &str,
    parameters: impl IntoIterator<Item = P>,
) -> Result<()> {
    let sql = format!("DELETE FROM {} WHERE {condition}", table_name(&state.schema));
    let Some(staging) = Staging::of(connection, state)? else {
        let mut delete = connection.prepare_cached(&sql)?;
        return parameters.into_iter().try_for_each(|parameters| Ok(delete.execute(parameters).map(drop)?));
    };
    let is_staged = staging.before_write()?;
    let mut delete = connection.prepare_cached(&format!("{sql} RETURNING _rowid_"))?;
    for parameters in parameters {
        for row_id in delete.query_map(parameters, |row| row.get(0))?.collect::<Result<Vec<i64>, _>>()? {
            for Side { layout, .. } in &staging.plan.sides {
                let sql = format!("DELETE FROM {} WHERE _rowid_ = ?", layout.table);
                connection.prepare_cached(&sql)?.execute([row_id])?;
            }
        }
    }
    // If a deleted row made the change skip one of its inserts, another key may now refuse that insert.
    if is_staged && inserts::meet_live_rows(&staging.plan) { staging.check_inserts() } else { Ok(()) }
}

/// Deletes every row, here and in the side tables.
pub(super) fn truncate(connection: &Connection, state: &RegionState) -> Result<()> {
    connection.execute_batch(&format!("DELETE FROM {}", table_name(&state.schema)))?;
    let Some(staging) = Staging::of(connection, state)? else { return Ok(()) };
    discard(connection, &side_table(&state.schema, ""))?;
    staging.advance(Pace::ToTheEnd).map(drop).map_err(Fault::under_change)
}
