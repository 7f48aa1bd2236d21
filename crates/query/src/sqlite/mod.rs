//! The embedded engine. Each run has a thread and an in-memory database of its own.

mod database;
mod refusal;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rusqlite::Connection;

use crate::limits::{FRAME_BYTES, MAX_RESULT_BYTES, STEPS_PER_CHECK};
use crate::run::{Outlet, RunIds, distinct};
use crate::{Bound, Control, Data, Delivery, Observation, Progress, Query, Run, RunId, Table, Terminal};

/// Its first run bounds the memory of every SQLite in the process, which is the only such bound that SQLite has.
#[derive(Debug, Default)]
pub struct Sqlite {
    ids: RunIds,
    runs: Mutex<HashMap<RunId, Weak<Running>>>,
}

/// Lives for as long as its run's thread.
#[derive(Debug)]
struct Running {
    outlet: Outlet,
    killed: AtomicBool,
    progress: Mutex<Progress>,
}

impl Sqlite {
    fn find(&self, run: RunId) -> Option<Arc<Running>> {
        self.runs.lock().get(&run)?.upgrade()
    }
}

impl Delivery for Sqlite {
    fn deliver(&self, query: Query, tables: Vec<Table>, max_rows: u64) -> Run {
        let (id, rows_to_load) = (self.ids.take(), tables.iter().map(|table| table.rows.len() as u64).sum());
        Run::start(id, |outlet| {
            let progress = Mutex::new(Progress { rows_to_load, ..Progress::default() });
            let running = Arc::new(Running { outlet, killed: AtomicBool::new(false), progress });
            let mut runs = self.runs.lock();
            runs.retain(|_, other| other.strong_count() > 0);
            runs.insert(id, Arc::downgrade(&running));
            tokio::task::spawn_blocking(move || match running.run(&query, tables, max_rows) {
                _ if running.is_stopped() => Terminal::Failed("it was killed".to_owned()),
                Ok(terminal) => terminal,
                Err(error) => Terminal::Failed(refusal::explain(error)),
            })
        })
    }
}

impl Observation for Sqlite {
    fn progress(&self, run: RunId) -> Option<Progress> {
        self.find(run).map(|running| *running.progress.lock())
    }
}

impl Control for Sqlite {
    fn kill(&self, run: RunId) -> bool {
        self.find(run).map(|running| running.killed.store(true, Relaxed)).is_some()
    }
}

impl Running {
    fn is_stopped(&self) -> bool {
        self.killed.load(Relaxed) || self.outlet.is_closed()
    }

    fn run(self: &Arc<Self>, query: &Query, tables: Vec<Table>, max_rows: u64) -> rusqlite::Result<Terminal> {
        let mut connection = database::open()?;
        let running = self.clone();
        connection.progress_handler(STEPS_PER_CHECK.into(), Some(move || running.is_stopped()))?;
        for table in tables {
            database::load(&mut connection, table, || self.progress.lock().rows_loaded += 1)?;
        }
        database::allow_only_reading(&mut connection)?;
        let running = self.clone();
        let count_steps = move || {
            running.progress.lock().steps += u64::from(STEPS_PER_CHECK);
            running.is_stopped()
        };
        connection.progress_handler(STEPS_PER_CHECK.into(), Some(count_steps))?;
        self.select(&connection, query, max_rows)
    }

    fn select(&self, connection: &Connection, query: &Query, max_rows: u64) -> rusqlite::Result<Terminal> {
        let mut statement = connection.prepare(query.sql())?;
        let columns = distinct(statement.column_names());
        let kinds: Vec<_> = statement.columns().map(|column| database::kind_of(column.decl_type())).collect();
        // If the reader has gone, the next check ends the run.
        let send = |rows| drop(self.outlet.blocking_send(Data { columns: columns.clone(), rows }));
        let (mut results, mut rows) = (statement.raw_query(), Vec::new());
        let (mut count, mut bytes, mut bytes_sent) = (0, 0, 0);
        let terminal = loop {
            let Some(result) = results.next()? else { break Terminal::Complete };
            if count == max_rows {
                break Terminal::Truncated(Bound::Rows);
            }
            if bytes >= MAX_RESULT_BYTES || self.is_stopped() {
                break Terminal::Truncated(Bound::Bytes);
            }
            if bytes - bytes_sent >= FRAME_BYTES {
                send(std::mem::take(&mut rows));
                bytes_sent = bytes;
            }
            let mut row = Vec::with_capacity(kinds.len());
            for (index, kind) in kinds.iter().enumerate() {
                let value = result.get_ref(index)?;
                bytes += value.as_bytes().map_or(0, <[u8]>::len) + size_of::<u64>();
                row.push(database::cell(value, *kind));
            }
            rows.push(row);
            count += 1;
            self.progress.lock().rows_found = count;
        };
        send(rows);
        Ok(terminal)
    }
}
