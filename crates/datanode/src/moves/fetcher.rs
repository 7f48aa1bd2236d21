//! The target's connection to the source of one copy.

use metasrv_catalog::region::{MoveCall, RegionError, RegionErrorKind};
use metasrv_net::Channel;
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::region_move_service_client::RegionMoveServiceClient;
use metasrv_types::{NodeId, RegionId};
use prost::Message;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{CopyChunk, wire};
use crate::Datanode;
use crate::directory::peer_channel;
use crate::fault::Fault;
use crate::limits::{MOVE_CAUGHT_UP_BYTES, MOVE_CHASE_BYTES, PEER_CALL_TIMEOUT};

pub(super) struct Fetcher {
    address: String,
    service: RegionMoveServiceClient<Channel>,
    pub next: v1::MoveFetchRequest,
    /// How much more it will fetch to catch up. If the writers are still ahead then, it lets the leader seal the source.
    chase_bytes: Option<u64>,
    pub lag_bytes: u64,
    pub caught_up: bool,
    pub estimated_rows: u64,
}

pub(super) struct Page {
    pub chunks: Vec<(RegionId, CopyChunk)>,
    pub snapshots_done: bool,
    pub sealed: bool,
    pub row_counts: Vec<(RegionId, u64)>,
}

impl Fetcher {
    pub fn new(
        node: &Datanode,
        call: &MoveCall,
        (source, address): (NodeId, &str),
        regions: &[RegionId],
    ) -> Result<Self, RegionError> {
        let channel = peer_channel(source, address, node.connector())
            .map_err(|problem| RegionError::new(RegionErrorKind::Failed, problem))?;
        let next = v1::MoveFetchRequest {
            cluster_id: call.cluster_id.clone(),
            node_id: source.0,
            move_id: call.move_id.clone(),
            region_ids: regions.iter().map(|region| region.0).collect(),
            copy_id: uuid::Uuid::new_v4().to_string(),
            ..Default::default()
        };
        // A page may end with a write of the largest size.
        let service = RegionMoveServiceClient::new(channel).max_decoding_message_size(2 * MAX_MESSAGE_BYTES);
        Ok(Self {
            address: address.to_owned(),
            service,
            next,
            chase_bytes: None,
            lag_bytes: 0,
            caught_up: false,
            estimated_rows: 0,
        })
    }

    /// After an error the copy is lost.
    pub async fn fetch(&mut self, finishing: bool) -> Result<Page, RegionError> {
        let request = v1::MoveFetchRequest { finishing, ..self.next.clone() };
        let answer = timeout(PEER_CALL_TIMEOUT, self.service.fetch(request)).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("it does not answer")));
        let page = answer.map_err(|status| self.blame(&status))?.into_inner();
        self.next.page += 1;
        self.estimated_rows += page.estimated_rows;
        self.lag_bytes = page.lag_bytes;
        if page.snapshots_done && !self.next.snapshots_only {
            // Paced writers add half as much as is fetched, so catching up takes twice the lag.
            let left = self.chase_bytes.unwrap_or(page.lag_bytes.saturating_mul(3).saturating_add(MOVE_CHASE_BYTES));
            let left = *self.chase_bytes.insert(left.saturating_sub(page.encoded_len() as u64));
            self.caught_up = page.lag_bytes <= MOVE_CAUGHT_UP_BYTES || left == 0;
        }
        let decode = |piece: v1::MovePiece| {
            let region = RegionId(piece.region_id);
            wire::decode(piece).map(|chunk| (region, chunk)).map_err(|error| Fault::failed(error).in_region(region))
        };
        Ok(Page {
            chunks: page.pieces.into_iter().map(decode).collect::<Result<_, _>>()?,
            snapshots_done: page.snapshots_done,
            sealed: page.sealed,
            row_counts: page.row_counts.into_iter().map(|(region, rows)| (RegionId(region), rows)).collect(),
        })
    }

    /// It must catch up anew before the source is sealed.
    pub fn hold_back(&mut self) {
        (self.caught_up, self.chase_bytes) = (false, None);
    }

    /// On `Unavailable` the leader would wait for this node, when it is the source that failed. So it is never that.
    fn blame(&self, status: &Status) -> RegionError {
        use Code::*;
        let is_refusal =
            matches!(status.code(), Internal | Unimplemented | OutOfRange | Unauthenticated | PermissionDenied);
        let is_final = is_refusal && !metasrv_proto::status::is_retryable(status);
        let kind = if is_final { RegionErrorKind::Failed } else { RegionErrorKind::Busy };
        let source = self.next.node_id;
        RegionError::new(kind, format!("copying from node {source} at {}: {}", self.address, status.message()))
    }
}
