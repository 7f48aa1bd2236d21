//! How a node reaches the others.

use std::collections::HashMap;

use metasrv_client::Client;
use metasrv_net::{Channel, Connector};
use metasrv_types::NodeId;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::transport::Endpoint;

use crate::limits::{PEER_CONNECT_TIMEOUT, PEER_LOOKUP_TIMEOUT, PEER_PING_PERIOD, PEER_PING_TIMEOUT};

/// Where the nodes' addresses come from.
pub(crate) enum Addresses {
    Leader(Client),
    Fixed(Vec<(NodeId, String)>),
}

pub(crate) struct Directory {
    addresses: Addresses,
    connector: Connector,
    known: Mutex<HashMap<NodeId, Peer>>,
}

#[derive(Clone)]
pub(crate) struct Peer {
    pub address: String,
    pub channel: Channel,
    /// A call has failed since its address was looked up.
    has_failed: bool,
}

impl Directory {
    pub fn new(addresses: Addresses, connector: &Connector) -> Self {
        Self { addresses, connector: connector.clone(), known: Mutex::default() }
    }

    pub fn leader(&self) -> Option<&Client> {
        if let Addresses::Leader(client) = &self.addresses { Some(client) } else { None }
    }

    pub async fn peer(&self, node: NodeId) -> Result<Peer, String> {
        let known = self.known.lock().get(&node).cloned();
        if let Some(peer) = known.clone().filter(|peer| !peer.has_failed) {
            return Ok(peer);
        }
        let (address, channel) = match (self.address(node).await, known) {
            (Ok(address), Some(peer)) if address == peer.address => (address, peer.channel),
            (Ok(address), _) => (address.clone(), peer_channel(node, &address, &self.connector)?),
            // Rows keep flowing while there is no leader.
            (Err(_), Some(peer)) => (peer.address, peer.channel),
            (Err(error), None) => return Err(error),
        };
        let peer = Peer { address, channel, has_failed: false };
        self.known.lock().insert(node, peer.clone());
        Ok(peer)
    }

    /// Has the node's address looked up again before the next call.
    pub fn note_failure(&self, node: NodeId) {
        if let Some(peer) = self.known.lock().get_mut(&node) {
            peer.has_failed = true;
        }
    }

    async fn address(&self, node: NodeId) -> Result<String, String> {
        let addresses = match &self.addresses {
            Addresses::Fixed(addresses) => addresses.clone(),
            Addresses::Leader(client) => {
                let failure = |cause: String| format!("cannot look up the address of node {node}: {cause}");
                let nodes = timeout(PEER_LOOKUP_TIMEOUT, client.nodes()).await;
                let nodes = nodes.map_err(|_| failure("no leader answers".to_owned()))?;
                let nodes = nodes.map_err(|error| failure(error.to_string()))?;
                nodes.into_iter().map(|node| (NodeId(node.id), node.address)).collect()
            }
        };
        let found = addresses.into_iter().find_map(|(id, address)| (id == node).then_some(address));
        found.ok_or_else(|| format!("node {node} is not registered"))
    }
}

/// The way to another node. It connects at its first use.
pub(crate) fn peer_channel(node: NodeId, address: &str, connector: &Connector) -> Result<Channel, String> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| format!("node {node} advertises {address:?}, which is not HOST:PORT"))?
        .connect_timeout(PEER_CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PEER_PING_PERIOD)
        .keep_alive_timeout(PEER_PING_TIMEOUT);
    Ok(connector.channel(endpoint))
}
