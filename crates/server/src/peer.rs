//! A server's connection to a datanode or to another server.

use metasrv_net::{Channel, Connector};
use tonic::transport::Endpoint;

use crate::limits::{NODE_CONNECT_TIMEOUT, NODE_PING_INTERVAL, NODE_PING_TIMEOUT};

/// Connects on first use. `None` if the address is not `HOST:PORT`.
pub(crate) fn channel(connector: &Connector, address: &str) -> Option<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok()?.connect_timeout(NODE_CONNECT_TIMEOUT);
    Some(
        connector.channel(endpoint.http2_keep_alive_interval(NODE_PING_INTERVAL).keep_alive_timeout(NODE_PING_TIMEOUT)),
    )
}
