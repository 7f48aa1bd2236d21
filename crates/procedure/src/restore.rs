//! Procedures in a store that was restored from a backup. The outside world may be ahead of their records, so they
//! come back paused, and a [`RestorePolicy`] says what may run.

use std::collections::BTreeSet;

use async_trait::async_trait;
use metasrv_kv::{Term, WriteBatch};

use crate::record::Record;
use crate::stored::{self, Counters};
use crate::{Clock, Poison, ProcedureId, ProcedureInfo, Result};

const PAUSED: &str = "it was restored from a backup, and may have gone on since. Resume it or cancel it";

/// Where an operator's command would take a restored procedure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// To its first step.
    Start,
    /// On from a step that may have begun.
    Forward,
    /// Into its rollback, or on with it.
    Back,
}

/// Decides what may run after a restore. An error is the refusal, as the one who asked reads it.
#[async_trait]
pub trait RestorePolicy: Send + Sync {
    /// Whether a new procedure of this type may be submitted.
    async fn admit(&self, type_name: &str) -> Result<(), String>;

    /// Whether a restored procedure may move. Pausing and abandoning it need no review.
    async fn review(&self, procedure: &ProcedureInfo, direction: Direction, poisons: &[Poison]) -> Result<(), String>;
}

/// Readies a store that has just been filled from a backup, before any [`Manager`](crate::Manager) starts on it. It may
/// be run again. Returns the procedures whose records may be out of date: the live ones, and the owners of poisons.
///
/// Live procedures are paused, and from then on roll back only on a cancel. The cursor of watches moves to the
/// clock's microseconds, which is past any that was given out after the backup.
pub async fn hold_restored(term: &Term, clock: &Clock) -> Result<BTreeSet<ProcedureId>> {
    let mut ids = BTreeSet::new();
    let mut pages = term.pages(stored::LIVE);
    while let Some(page) = pages.next().await? {
        let mut commits = Vec::new();
        for (key, bytes) in page {
            ids.insert(stored::id_in(&key)?);
            // One that cannot be read is paused for that reason.
            let Ok(mut record) = Record::decode(&key, &bytes) else { continue };
            record.log(clock.now_ms(), "restored", record.body.error.clone().as_deref().unwrap_or_default());
            let body = &mut record.body;
            (body.restored, body.paused, body.waiting_for, body.error) = (true, true, None, Some(PAUSED.into()));
            let mut batch = WriteBatch::new();
            batch.put(key, record.encode());
            commits.push(term.submit(batch)?);
        }
        futures::future::try_join_all(commits).await?;
    }
    for (key, _) in term.scan(stored::POISONS).await? {
        ids.insert(stored::id_in(&key)?);
    }
    let counters = term.get(stored::COUNTERS).await?.map(|bytes| stored::decode(stored::COUNTERS, &bytes));
    let mut counters: Counters = counters.transpose()?.unwrap_or_default();
    counters.finished = counters.finished.max(clock.since_epoch().as_micros() as u64);
    let mut batch = WriteBatch::new();
    batch.put(stored::COUNTERS, stored::encode(&counters));
    term.commit(batch).await?;
    Ok(ids)
}
