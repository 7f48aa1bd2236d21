//! The target's side of one copy. It works only within the leader's calls, so a paused move copies nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use metasrv_catalog::region::{MoveCall, MovePhase, MoveProgress, MoveSource, RegionError, RegionErrorKind};
use metasrv_net::{Channel, Connector};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::region_move_service_client::RegionMoveServiceClient;
use metasrv_types::{NodeId, RegionId};
use prost::Message;
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};

use super::audit::{Audits, require_count};
use super::{CopyChunk, wire};
use crate::Datanode;
use crate::directory::peer_channel;
use crate::fault::Fault;
use crate::limits::{MOVE_AUDIT_PAUSE, MOVE_CAUGHT_UP_BYTES, MOVE_CHASE_BYTES, MOVE_SLICE, PEER_CALL_TIMEOUT};

type Result<T> = std::result::Result<T, RegionError>;

pub(super) struct Incoming {
    source: NodeId,
    address: String,
    service: RegionMoveServiceClient<Channel>,
    next: v1::MoveFetchRequest,
    progress: MoveProgress,
    /// How much more it will fetch to catch up. If the writers are still ahead then, it lets the leader seal the source.
    chase_bytes: Option<u64>,
    audits: Audits,
}

impl Datanode {
    pub(super) async fn copy(&self, call: &MoveCall, source: &MoveSource, first: RegionId) -> Result<MoveProgress> {
        let _pull = self.moves().pulls.lock(first).await.map_err(|fault| fault.in_region(first))?;
        // A late call must not take the copy, and one that is under way has made the other regions incoming already.
        let mut steps = call.region_calls();
        let others = steps.split_off(steps.len().min(1));
        self.take_steps(steps).await?;
        let mut incoming = match self.take_incoming(call, first) {
            Some(incoming) => incoming,
            None => {
                self.take_steps(others).await?;
                Incoming::new(call, source, self.connector())?
            }
        };
        let started = Instant::now();
        loop {
            incoming.pull(self, false).await?;
            incoming.keep_up_while_auditing().await?;
            if incoming.progress.caught_up || started.elapsed() >= MOVE_SLICE {
                break;
            }
        }
        let progress = incoming.progress;
        self.moves().incoming.lock().insert(first, incoming);
        Ok(progress)
    }

    pub(super) async fn finish(&self, call: &MoveCall, first: RegionId) -> Result<MoveProgress> {
        let _pull = self.moves().pulls.lock(first).await.map_err(|fault| fault.in_region(first))?;
        self.check_fence(call, first).await?;
        let progress = match self.take_incoming(call, first) {
            Some(incoming) => self.drain(incoming, first).await?,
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

    async fn drain(&self, mut incoming: Incoming, first: RegionId) -> Result<MoveProgress> {
        loop {
            let sealed = match incoming.pull(self, true).await {
                Ok(sealed) => sealed,
                Err(error) if matches!(error.kind, RegionErrorKind::Busy | RegionErrorKind::Unavailable) => {
                    tracing::warn!(node = %self.id(), "the copy of region {first} is lost: {error}");
                    return Ok(MoveProgress::default());
                }
                Err(error) => return Err(error),
            };
            let progress = MoveProgress { caught_up: sealed, ..incoming.progress };
            if !sealed {
                self.moves().incoming.lock().insert(first, incoming);
                return Ok(progress);
            }
            if progress.lag_bytes == 0 {
                return incoming.audits.finish().await.map(|()| progress);
            }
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
        self.moves().incoming.lock().remove(&first).filter(|incoming| incoming.next.move_id == call.move_id)
    }
}

impl Incoming {
    fn new(call: &MoveCall, source: &MoveSource, connector: &Connector) -> Result<Self> {
        let channel = peer_channel(source.node, &source.address, connector)
            .map_err(|problem| RegionError::new(RegionErrorKind::Failed, problem))?;
        let next = v1::MoveFetchRequest {
            cluster_id: call.cluster_id.clone(),
            node_id: source.node.0,
            move_id: call.move_id.clone(),
            region_ids: call.regions.iter().map(|region| region.0).collect(),
            copy_id: uuid::Uuid::new_v4().to_string(),
            page: 0,
            finishing: false,
        };
        Ok(Self {
            source: source.node,
            address: source.address.clone(),
            // A page may end with a write of the largest size.
            service: RegionMoveServiceClient::new(channel).max_decoding_message_size(2 * MAX_MESSAGE_BYTES),
            next,
            progress: MoveProgress::default(),
            chase_bytes: None,
            audits: Audits::new(&call.regions, &source.schemas),
        })
    }

    /// Fetches and applies one page, and says whether the source was sealed. After an error the copy is lost.
    async fn pull(&mut self, node: &Datanode, finishing: bool) -> Result<bool> {
        let request = v1::MoveFetchRequest { finishing, ..self.next.clone() };
        let answer = timeout(PEER_CALL_TIMEOUT, self.service.fetch(request)).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("it does not answer")));
        let page = answer.map_err(|status| self.blame(&status))?.into_inner();
        self.next.page += 1;
        self.progress.lag_bytes = page.lag_bytes;
        if page.snapshots_done {
            // Paced writers add half as much as is fetched, so catching up takes twice the lag.
            let left = self.chase_bytes.unwrap_or(page.lag_bytes.saturating_mul(3).saturating_add(MOVE_CHASE_BYTES));
            let left = *self.chase_bytes.insert(left.saturating_sub(page.encoded_len() as u64));
            self.progress.caught_up = page.lag_bytes <= MOVE_CAUGHT_UP_BYTES || left == 0;
        }
        let mut by_region = BTreeMap::<_, Vec<_>>::new();
        for message in page.pieces {
            let region = RegionId(message.region_id);
            let chunk = wire::decode(message).map_err(|error| Fault::failed(error).in_region(region))?;
            if let CopyChunk::Rows(rows) = &chunk {
                self.progress.rows_copied += rows.len() as u64;
                self.audits.receive(region, rows);
            }
            by_region.entry(region).or_default().push(chunk);
        }
        for (region, chunks) in by_region {
            let ends_snapshot = chunks.iter().any(|chunk| matches!(chunk, CopyChunk::End));
            node.engine().import(region, &self.next.move_id, chunks).await.map_err(|fault| fault.in_region(region))?;
            if ends_snapshot {
                self.audits.start(node, region).await?;
            }
        }
        for (region, at_source) in page.row_counts {
            let held = node.count_sealed(RegionId(region)).await;
            held.and_then(|held| require_count(held, at_source)).map_err(|fault| fault.in_region(RegionId(region)))?;
        }
        Ok(page.sealed)
    }

    /// The source must not be sealed before the audits have passed, or its writers would wait for them.
    async fn keep_up_while_auditing(&mut self) -> Result<()> {
        let pause =
            if self.progress.caught_up && self.progress.lag_bytes == 0 { MOVE_AUDIT_PAUSE } else { Duration::ZERO };
        match timeout(pause, self.audits.finish()).await {
            Ok(passed) => passed?,
            Err(_) => (self.progress.caught_up, self.chase_bytes) = (false, None),
        }
        Ok(())
    }

    /// On `Unavailable` the leader would wait for this node, when it is the source that failed. So it is never that.
    fn blame(&self, status: &Status) -> RegionError {
        use Code::*;
        let is_refusal =
            matches!(status.code(), Internal | Unimplemented | OutOfRange | Unauthenticated | PermissionDenied);
        let is_final = is_refusal && !metasrv_proto::status::is_retryable(status);
        let kind = if is_final { RegionErrorKind::Failed } else { RegionErrorKind::Busy };
        RegionError::new(kind, format!("copying from node {} at {}: {}", self.source, self.address, status.message()))
    }
}
