//! The roles that an engine may play.

use std::sync::Arc;

use crate::{ClickHouse, Query, Run, RunId, Sqlite, Table};

/// Runs queries.
pub trait Delivery: Send + Sync {
    /// Starts a run that delivers at most `max_rows`. It needs a tokio runtime.
    fn deliver(&self, query: Query, tables: Vec<Table>, max_rows: u64) -> Run;
}

/// Tells how far a run has come.
pub trait Observation: Send + Sync {
    /// `None` once it has ended.
    fn progress(&self, run: RunId) -> Option<Progress>;
}

/// Stops runs.
pub trait Control: Send + Sync {
    /// Makes a run end as failed, and says whether it was still going.
    fn kill(&self, run: RunId) -> bool;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub rows_loaded: u64,
    pub rows_to_load: u64,
    /// The engine's own units of work on the query. How many it will take is not known.
    pub steps: u64,
    pub rows_found: u64,
}

/// An engine, as the roles that it plays.
pub struct Engine {
    pub delivery: Arc<dyn Delivery>,
    pub observation: Option<Arc<dyn Observation>>,
    pub control: Option<Arc<dyn Control>>,
}

impl From<Sqlite> for Engine {
    fn from(engine: Sqlite) -> Self {
        let engine = Arc::new(engine);
        Self { delivery: engine.clone(), observation: Some(engine.clone()), control: Some(engine) }
    }
}

impl From<ClickHouse> for Engine {
    fn from(engine: ClickHouse) -> Self {
        Self { delivery: Arc::new(engine), observation: None, control: None }
    }
}
