//! Looks at both ends of a move, past their proxies.

use metasrv_client::Client;
use metasrv_proto::v1::region_service_client::RegionServiceClient;
use metasrv_proto::v1::{self, MovePhase};
use tokio::runtime::Runtime;
use tonic::{Code, Status};

use crate::harness::Cluster;

/// Each effect of a move, in order. The leader has yet to learn of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Submitted,
    Captured,
    Copying,
    Sealed,
    Complete,
    Routed,
    Activated,
    Dropped,
}

impl Stage {
    pub const ALL: [Self; 8] = {
        use Stage::*;
        [Submitted, Captured, Copying, Sealed, Complete, Routed, Activated, Dropped]
    };
}

pub struct Owners {
    client: Client,
    table: v1::Name,
    /// An empty write to the table's one region.
    probe: v1::PutRowsRequest,
    source: Node,
    target: Node,
    runtime: Runtime,
}

struct Node {
    id: u64,
    url: String,
}

impl Owners {
    pub fn new(cluster: &Cluster, table: &str, source: u64, target: u64) -> Self {
        let (runtime, client) = (Runtime::new().unwrap(), Client::new([cluster.addresses()]).unwrap());
        let table = v1::Name { name: table.into(), ..Default::default() };
        let answer = runtime.block_on(client.table(table.clone())).unwrap();
        let found = answer.table.unwrap();
        let probe = v1::PutRowsRequest {
            cluster_id: answer.cluster_id,
            region_id: found.routes[0].region_id,
            schema_version: found.region_version,
            ..Default::default()
        };
        let node = |id: u64| Node { id, url: format!("http://{}", cluster.nodes[id as usize - 1].listen) };
        Self { client, table, probe, source: node(source), target: node(target), runtime }
    }

    /// `None` if it was caught between two.
    pub fn stage(&self) -> Option<Stage> {
        use MovePhase::{Complete, Incoming, Leaving, Sealed, Unspecified as Ordinary};
        let table = self.runtime.block_on(self.client.table(self.table.clone())).unwrap().table.unwrap();
        let is_routed = table.routes[0].node_id == self.target.id;
        Some(match (self.phase(&self.source), self.phase(&self.target), is_routed) {
            (Some(Ordinary), None, false) => Stage::Submitted,
            (Some(Leaving), None, false) => Stage::Captured,
            (Some(Leaving), Some(Incoming), false) => Stage::Copying,
            (Some(Sealed), Some(Incoming), false) => Stage::Sealed,
            (Some(Sealed), Some(Complete), false) => Stage::Complete,
            (Some(Sealed), Some(Complete), true) => Stage::Routed,
            (Some(Sealed), Some(Ordinary), true) => Stage::Activated,
            (None, Some(Ordinary), true) => Stage::Dropped,
            _ => return None,
        })
    }

    /// The node that takes writes. The target is asked first: once it takes them, the source never may.
    pub fn writable(&self) -> Option<u64> {
        let takes_writes = |node: &&Node| {
            let request = v1::PutRowsRequest { node_id: node.id, ..self.probe.clone() };
            let put = async { RegionServiceClient::connect(node.url.clone()).await.unwrap().put_rows(request).await };
            let refusal = self.runtime.block_on(put).err();
            // A node that has just restarted takes no writes until the leader has heard from it.
            let is_expected = |it: &Status| it.code() == Code::FailedPrecondition || it.message().contains("accepted");
            assert!(refusal.as_ref().is_none_or(is_expected), "{refusal:?}");
            refusal.is_none()
        };
        let writable: Vec<_> = [&self.target, &self.source].into_iter().filter(takes_writes).collect();
        assert!(writable.len() < 2, "both nodes take writes");
        writable.first().map(|node| node.id)
    }

    fn phase(&self, node: &Node) -> Option<MovePhase> {
        let (cluster_id, region_ids) = (self.probe.cluster_id.clone(), vec![self.probe.region_id]);
        let request = v1::InspectRequest { cluster_id, node_id: node.id, region_ids, ..Default::default() };
        let page = self.runtime.block_on(async {
            let mut service = RegionServiceClient::connect(node.url.clone()).await.unwrap();
            service.inspect(request).await.unwrap().into_inner().message().await.unwrap()
        });
        Some(page?.reports.pop()?.moving.unwrap_or_default().phase())
    }
}
