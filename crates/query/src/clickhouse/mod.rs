//! The ClickHouse engine. Each run is one process, which is given everything at its start and answers once, so there
//! is nothing to observe or control: a run is one data frame and a terminal.

mod pool;
mod script;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

pub use self::pool::Pool;
pub use self::worker::Worker;
use crate::run::RunIds;
use crate::{Data, Delivery, Query, Run, Table, Terminal};

#[derive(Debug)]
pub struct ClickHouse {
    ids: RunIds,
    workers: Arc<Workers>,
}

#[derive(Debug)]
struct Workers {
    worker: Worker,
    pool: Pool,
    timeout: Duration,
}

impl ClickHouse {
    /// `timeout` bounds each run, its wait for a place in the pool included.
    pub fn new(worker: Worker, pool: Pool, timeout: Duration) -> Self {
        Self { ids: RunIds::default(), workers: Arc::new(Workers { worker, pool, timeout }) }
    }
}

impl Delivery for ClickHouse {
    fn deliver(&self, query: Query, tables: Vec<Table>, max_rows: u64) -> Run {
        let workers = self.workers.clone();
        Run::start(self.ids.take(), |outlet| {
            tokio::spawn(async move {
                let answer = tokio::select! {
                    answer = workers.run(&query, tables, max_rows) => answer,
                    () = outlet.closed() => Err("nobody reads it".to_owned()),
                };
                match answer {
                    Ok((data, terminal)) => {
                        let _ = outlet.send(data).await;
                        terminal
                    }
                    Err(reason) => Terminal::Failed(reason),
                }
            })
        })
    }
}

impl Workers {
    /// Dropping it kills the worker, removes its files and frees its place.
    async fn run(&self, query: &Query, tables: Vec<Table>, max_rows: u64) -> Result<(Data, Terminal), String> {
        let Self { worker, pool, timeout } = self;
        let deadline = Instant::now() + *timeout;
        let _place = pool.enter(deadline).await?;
        let script = script::compose(query, &tables, max_rows, *timeout);
        let written = tokio::task::spawn_blocking(|| script::write_tables(tables)).await;
        let folder = written.unwrap_or_else(|error| Err(error.into()));
        let folder = folder.map_err(|error| format!("cannot write its tables to a temporary folder: {error}"))?;
        let late =
            |_| format!("it timed out after {timeout:.1?}, and its worker was killed. Allow more with --timeout");
        let output = timeout_at(deadline, worker.run(&script, folder.path())).await.map_err(late)??;
        script::read_result(&output, max_rows)
    }
}
