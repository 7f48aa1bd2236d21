//! The target's side of one copy. It works only within the leader's calls, so a paused move copies nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use metasrv_catalog::region::{MoveCall, MovePhase, MoveProgress, MoveSource, RegionError, RegionErrorKind};
use metasrv_types::RegionId;
use tokio::time::{Instant, timeout};

use super::CopyChunk;
use super::audit::{Audits, require_count};
use super::fetcher::{Fetcher, Page};
use super::gather::Gatherer;
use crate::Datanode;
use crate::limits::{MOVE_AUDIT_PAUSE, MOVE_BATCH_PAGES, MOVE_SLICE};

type Result<T> = std::result::Result<T, RegionError>;

pub(super) enum Incoming {
    Copy(Box<Copier>),
    Gather(Box<Gatherer>),
}

pub(super) struct Copier {
    source: Fetcher,
    rows_copied: u64,
    audits: Audits,
    /// Of the snapshots: fetched, and not yet written.
    fetched: Vec<(RegionId, CopyChunk)>,
}

impl Datanode {
    /// Runs a `Copy` or a `Gather`. `start` begins the copy, if none is under way.
    pub(super) async fn copy(
        &self,
        call: &MoveCall,
        first: RegionId,
        start: impl FnOnce() -> Result<Incoming>,
    ) -> Result<MoveProgress> {
        let _pull = self.moves().pulls.lock(first).await.map_err(|fault| fault.in_region(first))?;
        // A late call must not take the copy, and one that is under way has made the other regions incoming already.
        let mut steps = call.region_calls();
        let others = steps.split_off(steps.len().min(1));
        self.take_steps(steps).await?;
        let mut incoming = match self.take_incoming(call, first) {
            Some(incoming) => incoming,
            None => {
                self.take_steps(others).await?;
                start()?
            }
        };
        let started = Instant::now();
        let progress = loop {
            let progress = match &mut incoming {
                Incoming::Copy(copier) => copier.advance(self).await?,
                Incoming::Gather(gatherer) => gatherer.advance(self).await?,
            };
            if progress.caught_up || started.elapsed() >= MOVE_SLICE {
                break progress;
            }
        };
        self.keep_incoming(call, first, incoming);
        Ok(progress)
    }

    pub(super) async fn finish(&self, call: &MoveCall, first: RegionId) -> Result<MoveProgress> {
        let _pull = self.moves().pulls.lock(first).await.map_err(|fault| fault.in_region(first))?;
        self.check_fence(call, first).await?;
        let progress = match self.take_incoming(call, first) {
            Some(incoming) => self.drain(call, first, incoming).await?,
            None => MoveProgress { caught_up: self.is_complete(call).await?, ..MoveProgress::default() },
        };
        if progress.caught_up {
            self.take_steps(call.region_calls()).await?;
        }
        Ok(progress)
    }

    /// Refuses a late `Finish` before it takes the copy, without the commit that would lengthen the seal.
    async fn check_fence(&self, call: &MoveCall, first: RegionId) -> Result<()> {
        let entry = self.engine().peek(first).await.map_err(|fault| fault.in_region(first))?;
        let admission = self.admission();
        let refusal = call.region_calls().iter().find_map(|it| admission.transition(it, first, entry.as_ref()).err());
        refusal.map_or(Ok(()), Err)
    }

    async fn drain(&self, call: &MoveCall, first: RegionId, mut incoming: Incoming) -> Result<MoveProgress> {
        let drained = match &mut incoming {
            Incoming::Copy(copier) => copier.drain(self).await,
            Incoming::Gather(gatherer) => gatherer.drain(self).await,
        };
        match drained {
            Ok(Drained::Wholly(rows_copied)) => {
                Ok(MoveProgress { rows_copied, caught_up: true, ..MoveProgress::default() })
            }
            Ok(Drained::NotSealed) => {
                self.keep_incoming(call, first, incoming);
                Ok(MoveProgress::default())
            }
            Ok(Drained::NotYet(cause)) => {
                self.keep_incoming(call, first, incoming);
                Err(RegionError::new(RegionErrorKind::Busy, cause))
            }
            Err(error) if matches!(error.kind, RegionErrorKind::Busy | RegionErrorKind::Unavailable) => {
                tracing::warn!(node = %self.id(), "the copy of region {first} is lost: {error}");
                Ok(MoveProgress::default())
            }
            Err(error) => Err(error),
        }
    }

    async fn is_complete(&self, call: &MoveCall) -> Result<bool> {
        for &region in &call.regions {
            let phase = self.phase(region, &call.move_id).await.map_err(|fault| fault.in_region(region))?;
            if phase != Some(MovePhase::Complete) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn take_incoming(&self, call: &MoveCall, first: RegionId) -> Option<Incoming> {
        let (move_id, regions, incoming) = self.moves().incoming.lock().remove(&first)?;
        (move_id == call.move_id && regions == call.regions).then_some(incoming)
    }

    fn keep_incoming(&self, call: &MoveCall, first: RegionId, incoming: Incoming) {
        self.moves().incoming.lock().insert(first, (call.move_id.clone(), call.regions.clone(), incoming));
    }
}

pub(super) enum Drained {
    /// With the number of rows that the snapshots had.
    Wholly(u64),
    NotSealed,
    /// The copy is sound, and a job is in the way.
    NotYet(String),
}

impl Copier {
    pub fn new(node: &Datanode, call: &MoveCall, source: &MoveSource) -> Result<Self> {
        let audits = Audits::new(call.regions.iter().copied().zip(source.schemas.iter().cloned()));
        let mut source = Fetcher::new(node, call, (source.node, &source.address), &call.regions)?;
        // The first fetch of writes starts to pace the writers, who must not wait for the last rows to be written.
        source.next.snapshots_only = true;
        Ok(Self { source, rows_copied: 0, audits, fetched: Vec::new() })
    }

    /// The source must not be sealed before the audits have passed, or its writers would wait for them.
    async fn advance(&mut self, node: &Datanode) -> Result<MoveProgress> {
        self.pull(node, false).await?;
        let pause = if self.source.caught_up && self.source.lag_bytes == 0 { MOVE_AUDIT_PAUSE } else { Duration::ZERO };
        match timeout(pause, self.audits.finish()).await {
            Ok(passed) => passed?,
            Err(_) => self.source.hold_back(),
        }
        let Fetcher { lag_bytes, caught_up, .. } = self.source;
        Ok(MoveProgress { rows_copied: self.rows_copied, lag_bytes, caught_up, rows_expected: 0 })
    }

    async fn drain(&mut self, node: &Datanode) -> Result<Drained> {
        while self.pull(node, true).await? {
            if self.source.lag_bytes == 0 {
                return self.audits.finish().await.map(|()| Drained::Wholly(self.rows_copied));
            }
        }
        Ok(Drained::NotSealed)
    }

    /// Takes the copy a step on, and says whether the source was sealed. After an error the copy is lost.
    async fn pull(&mut self, node: &Datanode, finishing: bool) -> Result<bool> {
        let (earlier, move_id) = (std::mem::take(&mut self.fetched), self.source.next.move_id.clone());
        // Neither is dropped for the other's error, so that no write of this copy can follow the start of the next.
        let (ended, page) = tokio::join!(import(node, &move_id, earlier), self.fetch_batch(finishing));
        let (mut ended, page) = (ended?, page?);
        if page.is_some() {
            ended.extend(import(node, &move_id, std::mem::take(&mut self.fetched)).await?);
        }
        for region in ended {
            self.audits.start(node, region).await?;
        }
        let Some(page) = page else { return Ok(false) };
        self.source.next.snapshots_only = false;
        import(node, &move_id, page.chunks).await?;
        for (region, at_source) in page.row_counts {
            let held = node.count_sealed(region).await;
            held.and_then(|held| require_count(held, at_source)).map_err(|fault| fault.in_region(region))?;
        }
        Ok(page.sealed)
    }

    /// Fetches some pages of the snapshots. Once they have all come, it returns a page of writes.
    async fn fetch_batch(&mut self, finishing: bool) -> Result<Option<Page>> {
        for _ in 0..MOVE_BATCH_PAGES {
            let page = self.source.fetch(finishing).await?;
            if page.snapshots_done || page.chunks.is_empty() {
                return Ok(Some(page).filter(|page| page.snapshots_done));
            }
            for (region, chunk) in page.chunks {
                if let CopyChunk::Rows(rows) = &chunk {
                    self.rows_copied += rows.len() as u64;
                    self.audits.receive(region, rows);
                }
                self.fetched.push((region, chunk));
            }
        }
        Ok(None)
    }
}

/// Returns the regions whose snapshots this completes.
async fn import(node: &Datanode, move_id: &str, chunks: Vec<(RegionId, CopyChunk)>) -> Result<Vec<RegionId>> {
    let (mut by_region, mut ended) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (region, chunk) in chunks {
        ended.extend(matches!(chunk, CopyChunk::End).then_some(region));
        by_region.entry(region).or_default().push(chunk);
    }
    for (region, chunks) in by_region {
        node.engine().import(region, move_id, chunks).await.map_err(|fault| fault.in_region(region))?;
    }
    Ok(ended)
}
