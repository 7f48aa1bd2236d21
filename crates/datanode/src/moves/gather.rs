//! Fills a node's new regions of a repartition. It reads every source as a move would, and keeps the rows that are its.
//!
//! All snapshots come first, so that each region can be audited against them, and then the writes. Writes to one key
//! keep their order, since a key has one source.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use metasrv_catalog::region::{Gathering, MoveCall, MoveProgress, RegionError};
use metasrv_stream::regions::state::{Positions, merge_ledgers};
use metasrv_stream::regions::{Access, RegionsErrorKind, Request, WriteOp};
use metasrv_types::{RegionId, Router, Value};
use tokio::time::{Instant, sleep, timeout};

use super::CopyChunk;
use super::audit::Audits;
use super::fetcher::{Fetcher, Page};
use super::incoming::Drained;
use crate::Datanode;
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::limits::{GATHER_BUFFER_BYTES, GATHER_SINK_POLL, GATHER_SINK_WAIT, MOVE_AUDIT_PAUSE, REGIONS_AT_ONCE};

pub(super) struct Gatherer {
    move_id: String,
    sources: Vec<Fetcher>,
    sorter: Sorter,
    /// Whether the regions have had their `End`.
    has_snapshots: bool,
    /// The regions whose audit has yet to start. No write is fetched before that.
    unaudited: Vec<RegionId>,
    final_ledgers: BTreeMap<RegionId, String>,
}

/// Turns the sources' chunks into chunks for this node's regions.
struct Sorter {
    plan: Gathering,
    router: Router,
    /// The position of each partition column, in a row and in a primary key.
    columns: Vec<(usize, Option<usize>)>,
    kept: BTreeSet<RegionId>,
    /// Has an entry for each of this node's regions.
    pending: BTreeMap<RegionId, Vec<CopyChunk>>,
    pending_bytes: usize,
    positions: BTreeMap<RegionId, Positions>,
    rows_copied: u64,
    audits: Audits,
}

impl Gatherer {
    pub fn new(node: &Datanode, call: &MoveCall, plan: &Gathering) -> Result<Self, RegionError> {
        let mut sources = Vec::new();
        for source in &plan.sources {
            let mut fetcher = Fetcher::new(node, call, (source.node, &source.address), &source.regions)?;
            (fetcher.next.gathering_node_id, fetcher.next.snapshots_only) = (Some(call.node.0), true);
            sources.push(fetcher);
        }
        let sorter = Sorter::new(plan, &call.regions).map_err(|fault| fault.in_region(call.regions[0]))?;
        let (move_id, unaudited) = (call.move_id.clone(), call.regions.clone());
        Ok(Self { move_id, sources, sorter, has_snapshots: false, unaudited, final_ledgers: BTreeMap::new() })
    }

    pub async fn advance(&mut self, node: &Datanode) -> Result<MoveProgress, RegionError> {
        let snapshots_done = self.pull(false).await?.iter().all(|page| page.snapshots_done);
        if snapshots_done && !std::mem::replace(&mut self.has_snapshots, true) {
            self.sorter.pending.values_mut().for_each(|chunks| chunks.push(CopyChunk::End));
        }
        if self.has_snapshots || self.sorter.pending_bytes >= GATHER_BUFFER_BYTES {
            self.flush(node).await?;
        }
        if self.has_snapshots
            && let Some(region) = self.unaudited.pop()
        {
            self.sorter.audits.start(node, region).await?;
            self.sources.iter_mut().for_each(|source| source.next.snapshots_only = !self.unaudited.is_empty());
        }
        let lag_bytes = self.sources.iter().map(|source| source.lag_bytes).sum();
        let is_close = self.sources.iter().all(|source| source.caught_up);
        let pause = if is_close && lag_bytes == 0 { MOVE_AUDIT_PAUSE } else { Duration::ZERO };
        match timeout(pause, self.sorter.audits.finish()).await {
            Ok(passed) => passed?,
            Err(_) => self.sources.iter_mut().for_each(Fetcher::hold_back),
        }
        let caught_up = self.sources.iter().all(|source| source.caught_up);
        let Sorter { plan, pending, kept, rows_copied, .. } = &self.sorter;
        let all: u64 = self.sources.iter().map(|source| source.estimated_rows).sum();
        let rows_expected = all * pending.len() as u64 / plan.regions.len().saturating_sub(kept.len()).max(1) as u64;
        Ok(MoveProgress { rows_copied: *rows_copied, lag_bytes, caught_up, rows_expected })
    }

    pub async fn drain(&mut self, node: &Datanode) -> Result<Drained, RegionError> {
        let deadline = Instant::now() + GATHER_SINK_WAIT;
        let ledger = loop {
            if !self.unaudited.is_empty() || !self.pull(true).await?.iter().all(|page| page.sealed) {
                return Ok(Drained::NotSealed);
            }
            self.flush(node).await?;
            if self.sources.iter().any(|source| source.lag_bytes > 0) {
                continue;
            }
            match merge_ledgers(self.final_ledgers.values().map(String::as_str), &self.sorter.plan.schema) {
                Ok(ledger) => break ledger,
                Err(error) if error.kind == RegionsErrorKind::BadData => {
                    return Err(self.sorter.error(Fault::failed(error)));
                }
                Err(error) if error.kind == RegionsErrorKind::OutboxFull && Instant::now() < deadline => {
                    sleep(GATHER_SINK_POLL).await;
                }
                Err(error) => return Ok(Drained::NotYet(error.to_string())),
            }
        };
        self.sorter.pending.values_mut().for_each(|chunks| chunks.extend(ledger.clone().map(CopyChunk::Ledger)));
        self.flush(node).await?;
        self.sorter.audits.finish().await.map(|()| Drained::Wholly(self.sorter.rows_copied))
    }

    /// Takes a page from each source, and returns them without their chunks.
    async fn pull(&mut self, finishing: bool) -> Result<Vec<Page>, RegionError> {
        let mut pages = try_join_all(self.sources.iter_mut().map(|source| source.fetch(finishing))).await?;
        for (source, chunk) in pages.iter_mut().flat_map(|page| std::mem::take(&mut page.chunks)) {
            match chunk {
                CopyChunk::FinalLedger(ledger) => drop(self.final_ledgers.insert(source, ledger)),
                chunk => self.sorter.sort(source, chunk).map_err(|fault| fault.in_region(source))?,
            }
        }
        Ok(pages)
    }

    async fn flush(&mut self, node: &Datanode) -> Result<(), RegionError> {
        self.sorter.pending_bytes = 0;
        let (move_id, pending) = (&self.move_id, self.sorter.pending.iter_mut().filter(|(_, it)| !it.is_empty()));
        let imports = pending.map(|(&region, chunks)| {
            let import = node.engine().import(region, move_id, std::mem::take(chunks));
            async move { import.await.map_err(|fault| fault.in_region(region)) }
        });
        stream::iter(imports.collect::<Vec<_>>()).buffer_unordered(REGIONS_AT_ONCE).try_collect().await
    }
}

impl Sorter {
    fn new(plan: &Gathering, own: &[RegionId]) -> Result<Self> {
        let schema = &plan.schema;
        let types: Vec<_> = schema.columns.iter().map(|column| (column.name.as_str(), &column.data_type)).collect();
        let key: Vec<_> = schema.primary_key.iter().flat_map(|key| &key.columns).collect();
        let columns = schema.columns.iter().enumerate().filter(|(_, it)| plan.partition.columns().contains(&it.name));
        let begin = |region: &RegionId| (*region, vec![CopyChunk::Begin { version: schema.version }]);
        Ok(Self {
            router: plan.partition.router(&types).map_err(Fault::failed)?,
            columns: columns.map(|(position, it)| (position, key.iter().position(|id| **id == it.id))).collect(),
            kept: plan.kept.iter().copied().collect(),
            pending: own.iter().map(begin).collect(),
            pending_bytes: 0,
            positions: BTreeMap::new(),
            rows_copied: 0,
            audits: Audits::new(own.iter().map(|region| (*region, schema.clone()))),
            plan: plan.clone(),
        })
    }

    fn error(&self, fault: Fault) -> RegionError {
        fault.in_region(self.pending.keys().copied().next().unwrap_or_default())
    }

    fn sort(&mut self, source: RegionId, chunk: CopyChunk) -> Result<()> {
        match chunk {
            CopyChunk::Begin { version } if version + 1 != self.plan.schema.version => {
                return Err(Fault::drifted(format!("it is at schema version {version}")));
            }
            CopyChunk::Rows(rows) => {
                for (region, rows) in self.divide(rows)? {
                    self.rows_copied += rows.len() as u64;
                    self.audits.receive(region, &rows);
                    self.pending_bytes += rows
                        .iter()
                        .flatten()
                        .map(|it| size_of_val(it) + it.as_ref().map_or(0, String::len))
                        .sum::<usize>();
                    self.push(region, CopyChunk::Rows(rows));
                }
            }
            CopyChunk::Put(rows) => self.put(rows)?,
            CopyChunk::Ledger(ledger) => drop(self.positions.insert(source, Positions::of(&ledger)?)),
            CopyChunk::Access(Access { state, request: Request::Write(batch), .. }) => {
                let positions = self.positions.get_mut(&source).ok_or_else(|| Fault::busy("it has a new job"))?;
                if positions.applies(state, &batch)? {
                    batch.writes.into_iter().try_for_each(|write| self.write(write.op))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn write(&mut self, op: WriteOp) -> Result<()> {
        match op {
            WriteOp::Upsert(row) => self.put(vec![row]),
            WriteOp::Rekey { old_key, row } => self.delete(old_key).and_then(|()| self.put(vec![row])),
            WriteOp::Delete(key) => self.delete(key),
            WriteOp::Mark => Ok(()),
            // The new regions cannot tell which of their rows came from this source.
            WriteOp::Truncate(_) | WriteOp::Sweep => {
                Err(Fault::busy("a job has emptied or swept it, so the copy starts over"))
            }
        }
    }

    fn put(&mut self, rows: Vec<TextRow>) -> Result<()> {
        self.divide(rows)?.into_iter().for_each(|(region, rows)| self.push(region, CopyChunk::Put(rows)));
        Ok(())
    }

    fn delete(&mut self, key: TextRow) -> Result<()> {
        if let Some(region) = self.region_of(|(_, in_key)| key.get(in_key?)?.as_deref())? {
            self.push(region, CopyChunk::Delete(vec![key]));
        }
        Ok(())
    }

    /// Joins the chunk to the one before it, where no other unique key can make their order matter.
    fn push(&mut self, region: RegionId, chunk: CopyChunk) {
        let schema = &self.plan.schema;
        let has_one_key = schema.unique_keys.is_empty() && !schema.indexes.iter().any(|index| index.unique);
        let chunks = self.pending.entry(region).or_default();
        match (chunks.last_mut(), chunk) {
            (Some(CopyChunk::Put(earlier)), CopyChunk::Put(rows)) if has_one_key => earlier.extend(rows),
            (Some(CopyChunk::Delete(earlier)), CopyChunk::Delete(keys)) => earlier.extend(keys),
            (_, chunk) => chunks.push(chunk),
        }
    }

    fn divide(&self, rows: Vec<TextRow>) -> Result<BTreeMap<RegionId, Vec<TextRow>>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            if let Some(region) = self.region_of(|(in_row, _)| row.get(in_row)?.as_deref())? {
                shares.entry(region).or_default().push(row);
            }
        }
        Ok(shares)
    }

    /// `None` if the row is for another node.
    fn region_of<'a>(&self, text_at: impl Fn((usize, Option<usize>)) -> Option<&'a str>) -> Result<Option<RegionId>> {
        let mut row = vec![Value::Null; self.columns.last().map_or(0, |(position, _)| position + 1)];
        for &(position, in_key) in &self.columns {
            if let Some(text) = text_at((position, in_key)) {
                let column = &self.plan.schema.columns[position];
                row[position] =
                    Value::parse(&column.data_type, text).map_err(|error| Fault::misfit(Some(&column.name), error))?;
            }
        }
        let region = self.plan.regions[self.router.route(&row)];
        if self.kept.contains(&region) {
            return Err(Fault::failed(format!(
                "it has a row that belongs in region {region}. Change that region's bounds too"
            )));
        }
        Ok(self.pending.contains_key(&region).then_some(region))
    }
}
