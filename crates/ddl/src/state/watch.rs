//! Following the catalog from a revision, with no gap, across terms.

use std::sync::Arc;

use metasrv_catalog::{Catalog, Edit, Object};
use tokio::sync::broadcast::Receiver;

use super::TermState;
use super::catalog::Logged;
use crate::limits::CHANGE_LOG_REVISIONS;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub enum CatalogUpdate {
    /// Replaces all that came before. It comes when the watcher has no revision, or one that the log no longer has.
    Snapshot { revision: u64, objects: Vec<Object> },
    /// The one change that leads to `revision`.
    Change { revision: u64, edits: Arc<[Edit]> },
}

/// The same with dropped tables, which watchers do not see.
pub(super) enum Step {
    Snapshot { revision: u64, catalog: Box<Catalog> },
    Change(Logged),
}

pub struct CatalogWatch {
    state: Arc<TermState>,
    /// The revision that the watcher has.
    position: Option<u64>,
    /// Changes up to this one come from the stored log, and later ones from `changes`.
    subscribed_at: u64,
    changes: Receiver<Logged>,
}

impl CatalogWatch {
    pub(crate) fn new(state: Arc<TermState>, after: Option<u64>) -> Self {
        let cached = state.catalog.read();
        let (subscribed_at, changes) = (cached.revision, state.catalog.changes.subscribe());
        drop(cached);
        let position = after.filter(|after| *after <= subscribed_at && subscribed_at - after < CHANGE_LOG_REVISIONS);
        Self { state, position, subscribed_at, changes }
    }

    /// The revision that the watcher has, if it has all that there is to give just now.
    pub fn caught_up_at(&self) -> Option<u64> {
        self.position.filter(|position| *position >= self.subscribed_at && self.changes.is_empty())
    }

    /// The next update. It fails when the term ends. Dropping the call loses nothing.
    pub async fn next(&mut self) -> Result<CatalogUpdate> {
        Ok(match self.step().await? {
            Step::Snapshot { revision, catalog } => {
                let objects = catalog.objects().filter(|object| !object.is_dropped()).cloned().collect();
                CatalogUpdate::Snapshot { revision, objects }
            }
            Step::Change(Logged { revision, edits, .. }) => {
                let is_plain = !edits.iter().any(|edit| edit.object().is_dropped());
                let edits = if is_plain { edits } else { edits.iter().filter_map(Edit::for_watchers).collect() };
                CatalogUpdate::Change { revision, edits }
            }
        })
    }

    pub(super) async fn step(&mut self) -> Result<Step> {
        loop {
            let Some(position) = self.position else { return self.snapshot() };
            let change = if position < self.subscribed_at {
                Logged::read(&self.state.term, position + 1).await?
            } else {
                tokio::select! {
                    biased;
                    change = self.changes.recv() => match change {
                        Ok(change) => Some(change),
                        Err(_fell_behind) => {
                            *self = Self::new(self.state.clone(), self.position);
                            continue;
                        }
                    },
                    () = self.state.term.ended() => return Err(Error::TermEnded),
                }
            };
            let change = change.filter(|change| change.revision == position + 1);
            self.position = change.as_ref().map(|change| change.revision);
            if let Some(change) = change {
                return Ok(Step::Change(change));
            }
        }
    }

    fn snapshot(&mut self) -> Result<Step> {
        let cached = self.state.catalog.read();
        let revision = cached.revision;
        (self.position, self.subscribed_at) = (Some(revision), revision);
        self.changes = self.state.catalog.changes.subscribe();
        self.state.if_current(Step::Snapshot { revision, catalog: cached.catalog.clone().into() })
    }
}
