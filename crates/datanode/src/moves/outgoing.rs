//! The source's side of one copy: it spools snapshots and writes, and hands them to the target page by page.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use futures::FutureExt;
use metasrv_catalog::region::{MovePhase, RegionError, RegionErrorKind};
use metasrv_proto::v1;
use metasrv_stream::regions::{Access, Request};
use metasrv_types::RegionId;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{MutexGuard, Notify, mpsc};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::audit::has_loose_key;
use super::pacer::Pacer;
use super::spool::Spool;
use super::{CopyChunk, wire};
use crate::Datanode;
use crate::fault::{Fault, Result};
use crate::limits::{MOVE_IDLE_TIMEOUT, MOVE_SLICE, MOVE_SPOOL_BYTES, MOVE_WRITES_PAGE_BYTES, PAGE_BYTES};

pub(super) struct Outgoing {
    move_id: String,
    copy_id: String,
    /// Set in a repartition.
    pub gatherer: Option<u64>,
    regions: Vec<RegionId>,
    /// Filled as fast as the engine reads, so that a slow target does not keep a snapshot pinned.
    snapshots: Spool,
    snapshots_spooled: AtomicBool,
    snapshots_changed: Notify,
    writes: Spool,
    /// The regions whose snapshot has been pinned, and whether each has state tables.
    followed: Mutex<BTreeMap<RegionId, bool>>,
    /// The regions whose rows were written since then.
    written: Mutex<BTreeSet<RegionId>>,
    pub pacer: Pacer,
    next_page: AtomicU64,
    fetched: Mutex<Instant>,
    /// Set when a write could not be spooled, before that writer lets go of its region.
    failure: Mutex<Option<RegionError>>,
    closed: CancellationToken,
}

impl Datanode {
    pub(super) async fn fetch(&self, request: v1::MoveFetchRequest) -> Result<v1::MoveFetchResponse, RegionError> {
        let first = RegionId(request.region_ids.first().copied().unwrap_or_default());
        let outgoing = match request.page {
            0 => self.start_copy(&request).await.map_err(|fault| fault.in_region(first))?,
            _ => self.moves().outgoing(first).into_iter().find(|it| it.copy_id == request.copy_id).ok_or_else(lost)?,
        };
        let (page, next) = (request.page, request.page.wrapping_add(1));
        outgoing.next_page.compare_exchange(page, next, Ordering::AcqRel, Ordering::Acquire).map_err(|_| lost())?;
        *outgoing.fetched.lock() = Instant::now();
        let mut page = outgoing.page(self, &request).await.map_err(|fault| fault.in_region(first));
        if let (Ok(page), 0, Some(_)) = (&mut page, request.page, outgoing.gatherer) {
            for region in &outgoing.regions {
                page.estimated_rows += self.engine().estimate_rows(*region).await.unwrap_or(0);
            }
        }
        let failure = outgoing.failure.lock().clone();
        failure.map_or(page, Err)
    }

    async fn start_copy(&self, request: &v1::MoveFetchRequest) -> Result<Arc<Outgoing>> {
        let regions: Vec<_> = request.region_ids.iter().copied().map(RegionId).collect();
        let first = *regions.first().ok_or_else(|| Fault::failed("the request names no region"))?;
        require_leaving(self.phase(first, &request.move_id).await?)?;
        let spool = || Spool::new(self.engine().spool_folder(), MOVE_SPOOL_BYTES);
        let outgoing = Arc::new(Outgoing {
            move_id: request.move_id.clone(),
            copy_id: request.copy_id.clone(),
            gatherer: request.gathering_node_id,
            regions,
            snapshots: spool()?,
            snapshots_spooled: AtomicBool::new(false),
            snapshots_changed: Notify::new(),
            writes: spool()?,
            followed: Mutex::default(),
            written: Mutex::default(),
            pacer: Pacer::default(),
            next_page: AtomicU64::new(0),
            fetched: Mutex::new(Instant::now()),
            failure: Mutex::default(),
            closed: CancellationToken::new(),
        });
        let mut all = self.moves().outgoing.lock();
        for region in &outgoing.regions {
            let copies = all.entry(*region).or_default();
            let is_replaced =
                |it: &mut Arc<Outgoing>| it.move_id != outgoing.move_id || it.gatherer == outgoing.gatherer;
            copies.extract_if(.., is_replaced).for_each(|replaced| replaced.close());
            copies.push(outgoing.clone());
        }
        tokio::spawn(outgoing.clone().run(self.clone()));
        Ok(outgoing)
    }
}

impl Outgoing {
    pub fn follows(&self, region: RegionId) -> bool {
        self.failure.lock().is_none() && self.followed.lock().contains_key(&region)
    }

    pub async fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.pacer.turn(|| self.writes.bytes()).await
    }

    /// Spools a write that has succeeded. If spooling fails, the copy fails and the write stands.
    pub async fn record(&self, region: RegionId, chunk: CopyChunk) {
        if matches!(chunk, CopyChunk::Put(_) | CopyChunk::Access(Access { request: Request::Write(_), .. })) {
            self.written.lock().insert(region);
        }
        let record = wire::encode(region, chunk).encode_to_vec();
        self.pacer.charge(record.len());
        let fault = match self.writes.push(record).await {
            Ok(true) => return,
            Ok(false) => Fault::failed(format!(
                "its writes got {} MiB ahead of the copy. Move it when the table is less busy",
                MOVE_SPOOL_BYTES >> 20
            )),
            Err(fault) => fault,
        };
        self.fail(fault.in_region(region));
    }

    pub fn close(&self) {
        self.fail(lost());
        self.closed.cancel();
    }

    fn fail(&self, error: RegionError) {
        self.failure.lock().get_or_insert(error);
        self.pacer.stop();
        self.snapshots_changed.notify_waiters();
    }

    /// A copy that has failed stays until it is closed, so that the target learns why.
    async fn run(self: Arc<Self>, node: Datanode) {
        let spool = async {
            if let Err(error) = self.spool_snapshots(&node).await {
                self.fail(error);
            }
            self.closed.cancelled().await;
        };
        tokio::select! {
            () = spool => {}
            () = self.closed.cancelled() => {}
            () = self.abandoned() => self.close(),
        }
        node.moves().outgoing.lock().retain(|_, copies| {
            copies.retain(|outgoing| !Arc::ptr_eq(outgoing, &self));
            !copies.is_empty()
        });
    }

    async fn abandoned(&self) {
        loop {
            let deadline = *self.fetched.lock() + MOVE_IDLE_TIMEOUT;
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }

    async fn spool_snapshots(&self, node: &Datanode) -> Result<(), RegionError> {
        for &region in &self.regions {
            self.spool_snapshot(node, region).await.map_err(|fault| fault.in_region(region))?;
        }
        self.snapshots_spooled.store(true, Ordering::Release);
        self.snapshots_changed.notify_waiters();
        Ok(())
    }

    async fn spool_snapshot(&self, node: &Datanode, region: RegionId) -> Result<()> {
        require_leaving(node.phase(region, &self.move_id).await?)?;
        // What the schema does not describe would not be copied, and would then be dropped with the source.
        if let Some(report) = node.engine().inspect(region).await? {
            report.drift.last().map_or(Ok(()), |difference| Err(Fault::drifted(difference)))?;
            report.check_droppable().map_err(Fault::failed)?;
        }
        let pause = async move {
            let guard = node.moves().write_order.lock(region).await?;
            self.followed.lock().insert(region, false);
            Ok(guard)
        };
        let (sender, chunks) = mpsc::channel(1);
        tokio::try_join!(node.engine().export(region, pause.boxed(), sender), self.spool(region, chunks)).map(drop)
    }

    async fn spool(&self, region: RegionId, mut chunks: mpsc::Receiver<CopyChunk>) -> Result<()> {
        while let Some(chunk) = chunks.recv().await {
            if matches!(chunk, CopyChunk::Ledger(_)) {
                self.followed.lock().insert(region, true);
            }
            let record = wire::encode(region, chunk).encode_to_vec();
            loop {
                let taken = self.snapshots_changed.notified();
                if self.snapshots.has_room(&record) || self.snapshots.bytes() == 0 {
                    break;
                }
                taken.await;
            }
            if !self.snapshots.push(record).await? {
                return Err(Fault::failed("its rows are too large to copy"));
            }
            self.snapshots_changed.notify_waiters();
        }
        Ok(())
    }

    async fn page(&self, node: &Datanode, request: &v1::MoveFetchRequest) -> Result<v1::MoveFetchResponse> {
        let v1::MoveFetchRequest { finishing, snapshots_only, .. } = *request;
        if let Some(records) = self.snapshot_page().await? {
            let (chunks, lag_bytes) = (decode(&records)?, self.writes.bytes());
            return Ok(v1::MoveFetchResponse { pieces: chunks, lag_bytes, ..Default::default() });
        }
        if snapshots_only {
            return Ok(v1::MoveFetchResponse {
                snapshots_done: true,
                lag_bytes: self.writes.bytes(),
                ..Default::default()
            });
        }
        let sealed = finishing && self.is_sealed(node).await?;
        let records = self.writes.take(MOVE_WRITES_PAGE_BYTES).await?;
        let (mut chunks, lag_bytes) = (decode(&records)?, self.writes.bytes());
        if !finishing {
            self.pacer.grant(records.iter().map(Vec::len).sum(), lag_bytes);
        }
        let mut row_counts = Vec::new();
        if sealed && lag_bytes == 0 {
            let written = self.written.lock().clone();
            for region in written.into_iter().filter(|_| self.gatherer.is_none()) {
                if node.state(region).await?.is_some_and(|state| has_loose_key(&state.schema)) {
                    row_counts.push((region.0, node.count_sealed(region).await?));
                }
            }
            let streamed: Vec<_> = self.followed.lock().iter().filter(|(_, has)| **has).map(|(id, _)| *id).collect();
            for region in streamed {
                let ledger = node.engine().ledger(region).await?.ok_or_else(lost)?;
                chunks.push(wire::encode(region, CopyChunk::FinalLedger(ledger)));
            }
        }
        let row_counts = row_counts.into_iter().collect();
        Ok(v1::MoveFetchResponse {
            pieces: chunks,
            snapshots_done: true,
            lag_bytes,
            sealed,
            row_counts,
            estimated_rows: 0,
        })
    }

    /// `None` once the snapshots have all been given. A page is empty if the engine is slow to read.
    async fn snapshot_page(&self) -> Result<Option<Vec<Vec<u8>>>> {
        loop {
            let changed = self.snapshots_changed.notified();
            let is_spooled = self.snapshots_spooled.load(Ordering::Acquire);
            let records = self.snapshots.take(PAGE_BYTES).await?;
            if !records.is_empty() {
                self.snapshots_changed.notify_waiters();
                return Ok(Some(records));
            }
            if is_spooled {
                return Ok(None);
            }
            let has_failed = self.failure.lock().is_some();
            if has_failed || timeout(MOVE_SLICE, changed).await.is_err() {
                return Ok(Some(records));
            }
        }
    }

    /// Once the regions are sealed, every write that they took is in the spool.
    async fn is_sealed(&self, node: &Datanode) -> Result<bool> {
        for &region in &self.regions {
            let _order = node.moves().write_order.lock(region).await?;
            if !matches!(node.phase(region, &self.move_id).await?, Some(MovePhase::Sealed | MovePhase::Closed)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn decode(records: &[Vec<u8>]) -> Result<Vec<v1::MovePiece>> {
    records.iter().map(|record| v1::MovePiece::decode(record.as_slice()).map_err(Fault::failed)).collect()
}

fn require_leaving(phase: Option<MovePhase>) -> Result<()> {
    match phase {
        Some(MovePhase::Leaving | MovePhase::Sealed | MovePhase::Closed) => Ok(()),
        _ => Err(Fault::failed("it is not leaving this node in that move")),
    }
}

fn lost() -> RegionError {
    RegionError::new(RegionErrorKind::Busy, "the copy was interrupted, and starts over")
}
