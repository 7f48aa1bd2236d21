//! A follower's copy of the catalog, which spares it the load when it takes over.
//!
//! The leader feeds it. It is only ever a cache: a new term uses it if the store still has the mark that came with it,
//! and the change log has all that followed.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt};
use metasrv_catalog::region::Mark;
use metasrv_catalog::{Catalog, Edit};
use metasrv_kv::Term;
use serde::{Deserialize, Serialize};

use super::catalog::Logged;
use super::progress::Progress;
use super::watch::{CatalogWatch, Step};
use super::{TermState, stored};
use crate::Result;
use crate::limits::{CHANGE_LOG_REVISIONS, CONCURRENT_LOG_READS, REPLICA_PIECE_BYTES};

const SOURCE: &str = "the leader's catalog";

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Position {
    revision: u64,
    /// Taken no earlier than that revision applied.
    mark: Mark,
}

/// What the leader sends a follower.
#[derive(Default)]
pub struct ReplicaPiece {
    /// It starts from an empty catalog.
    pub resets: bool,
    /// As JSON.
    pub edits: Vec<Vec<u8>>,
    /// Empty unless it ends at a revision.
    pub position: Vec<u8>,
}

#[derive(Default)]
pub struct Replica {
    /// As of the last piece that ended at a revision.
    whole: Option<(Catalog, Position)>,
    building: Catalog,
}

impl Replica {
    /// Forgets any part of a change, and returns the position from which a new feed must start.
    pub fn rewind(&mut self) -> Vec<u8> {
        self.building = self.whole.as_ref().map(|(catalog, _)| catalog.clone()).unwrap_or_default();
        self.whole.as_ref().map(|(_, position)| stored::encode(position)).unwrap_or_default()
    }

    /// After an error, the feed must start again.
    pub fn apply(&mut self, piece: &ReplicaPiece) -> Result<()> {
        if piece.resets {
            *self = Self::default();
        }
        for edit in &piece.edits {
            self.building.apply(&stored::decode(SOURCE, edit)?);
        }
        if !piece.position.is_empty() {
            self.whole = Some((self.building.clone(), stored::decode(SOURCE, &piece.position)?));
        }
        Ok(())
    }

    /// The catalog at `revision`, if this copy and the log can give it.
    pub(super) async fn catch_up(self, term: &Term, progress: &Progress, revision: u64) -> Result<Option<Catalog>> {
        let is_near = |at: &Position| revision.checked_sub(at.revision).is_some_and(|lag| lag < CHANGE_LOG_REVISIONS);
        let Some((mut catalog, at)) = self.whole.filter(|(_, at)| progress.contains(at.mark) && is_near(at)) else {
            return Ok(None);
        };
        let read = |revision| Logged::read(term, revision);
        let mut tail = futures::stream::iter(at.revision + 1..=revision).map(read).buffered(CONCURRENT_LOG_READS);
        while let Some(change) = tail.try_next().await? {
            let Some(change) = change else { return Ok(None) };
            change.edits.iter().for_each(|edit| catalog.apply(edit));
        }
        Ok(Some(catalog))
    }
}

/// The leader's end.
pub struct ReplicaFeed {
    state: Arc<TermState>,
    watch: CatalogWatch,
    unsent: VecDeque<Edit>,
    /// The revision at which those end.
    revision: u64,
}

impl ReplicaFeed {
    pub(crate) fn new(state: Arc<TermState>, position: &[u8]) -> Self {
        let position = stored::decode::<Position>(SOURCE, position).ok().filter(|at| state.progress.contains(at.mark));
        let watch = CatalogWatch::new(state.clone(), position.map(|at| at.revision));
        Self { state, watch, unsent: VecDeque::new(), revision: 0 }
    }

    /// Waits for news, and returns as much as is there and fits. It fails when the term ends.
    pub async fn next(&mut self) -> Result<ReplicaPiece> {
        let (mut piece, mut bytes) = (ReplicaPiece::default(), 0);
        let mut step = if self.unsent.is_empty() { Some(self.watch.step().await?) } else { None };
        loop {
            match step {
                Some(Step::Snapshot { revision, catalog }) => {
                    piece = ReplicaPiece { resets: true, ..ReplicaPiece::default() };
                    (self.unsent, self.revision) = (catalog.objects().cloned().map(Edit::Put).collect(), revision);
                }
                Some(Step::Change(change)) => {
                    (self.unsent, self.revision) = (change.edits.iter().cloned().collect(), change.revision)
                }
                None => {}
            }
            while bytes < REPLICA_PIECE_BYTES
                && let Some(edit) = self.unsent.pop_front()
            {
                let json = stored::encode(&edit);
                bytes += json.len();
                piece.edits.push(json);
            }
            step = if bytes < REPLICA_PIECE_BYTES { self.watch.step().now_or_never().transpose()? } else { None };
            if step.is_none() {
                let mark = self.state.progress.mark().filter(|_| self.unsent.is_empty()).map(|store| store.mark);
                let position = mark.map(|mark| stored::encode(&Position { revision: self.revision, mark }));
                return Ok(ReplicaPiece { position: position.unwrap_or_default(), ..piece });
            }
        }
    }
}
