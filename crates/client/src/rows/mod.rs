//! Reading and writing rows. They go straight to the datanodes; the leader only supplies the schema and the routes.

mod fit;
mod put;
mod scan;
mod waves;

use std::collections::HashMap;
use std::fmt;

use metasrv_catalog::Table;
use metasrv_net::{Channel, is_denial};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::status::is_retryable;
use metasrv_proto::v1::Name;
use metasrv_proto::v1::region_service_client::RegionServiceClient;
use metasrv_types::{NodeId, Router};
use tokio::time::Instant;
use tonic::{Code, Status};

pub use self::fit::BadRow;
pub use self::put::{PutError, RowOutcome};
pub use self::scan::Scan;
use crate::client::Client;
use crate::connect::{Backoff, endpoint, normalize};
use crate::error::{Error, Result, describe, never_connected, required};
use crate::limits::{NODE_PING_INTERVAL, NODE_PING_TIMEOUT};

/// # Rows
impl Client {
    /// Opens a table for reading and writing rows.
    pub async fn rows(&self, table: Name) -> Result<Rows> {
        let layout = Layout::read(self, table, &HashMap::new()).await?;
        Ok(Rows { client: self.clone(), layout })
    }
}

/// One table's rows, as JSON objects. Integers, floats and booleans are JSON values; every other type is PostgreSQL's
/// text form. The schema and the routes are read again whenever a datanode says that they are stale.
pub struct Rows {
    client: Client,
    layout: Layout,
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("table", &self.layout.table.name).finish_non_exhaustive()
    }
}

impl Rows {
    /// Reads the table again. Returns whether its regions are to be at another version than before.
    async fn refresh(&mut self) -> Result<bool> {
        let layout = Layout::read(&self.client, Name::from(&self.layout.table.name), &self.layout.nodes).await?;
        let shape = |table: &Table| (table.id, table.region_version);
        let changed = shape(&layout.table) != shape(&self.layout.table);
        self.layout = layout;
        Ok(changed)
    }
}

/// A table as it was last read.
struct Layout {
    table: Table,
    router: Router,
    cluster_id: String,
    nodes: HashMap<NodeId, Datanode>,
}

#[derive(Clone)]
struct Datanode {
    address: String,
    channel: Channel,
}

impl Layout {
    async fn read(client: &Client, name: Name, connected: &HashMap<NodeId, Datanode>) -> Result<Self> {
        let response = client.table(name).await?;
        let table = Table::try_from(required(response.table, "table")?).map_err(Error::invalid_response)?;
        let router = table.partition.router(&table.column_types()).map_err(Error::invalid_response)?;
        if table.routes.len() != table.partition.region_count() {
            return Err(Error::invalid_response(format!("the routes of {} do not match its partitions", table.name)));
        }
        let mut nodes = HashMap::new();
        for node in response.nodes {
            let channel = match connected.get(&NodeId(node.id)).filter(|known| known.address == node.address) {
                Some(known) => known.channel.clone(),
                None => client.connector().channel(endpoint(
                    normalize(&node.address),
                    NODE_PING_INTERVAL,
                    NODE_PING_TIMEOUT,
                )?),
            };
            nodes.insert(NodeId(node.id), Datanode { address: node.address, channel });
        }
        Ok(Self { table, router, cluster_id: response.cluster_id, nodes })
    }

    fn service(&self, partition: usize) -> Result<RegionServiceClient<Channel>> {
        let node = self.nodes.get(&self.table.routes[partition].node).ok_or_else(|| Error::Refused {
            code: Code::FailedPrecondition,
            message: format!("{}: the node was removed, and the region with it", self.place(partition)),
        })?;
        Ok(RegionServiceClient::new(node.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    fn place(&self, partition: usize) -> String {
        let route = self.table.routes[partition];
        let address = self.nodes.get(&route.node).map(|node| format!(" ({})", node.address)).unwrap_or_default();
        format!("region {} of {} on node {}{address}", route.region, self.table.name, route.node)
    }

    fn classify(&self, partition: usize, status: &Status) -> Failure {
        let (cause, region) = (describe(status), format!("region {}: ", self.table.routes[partition].region));
        let message = format!("{}: {}", self.place(partition), cause.strip_prefix(&region).unwrap_or(&cause));

        if is_denial(status) {
            Failure::Final(Error::denied(&self.place(partition), status))
        } else if matches!(status.code(), Code::FailedPrecondition | Code::Aborted) || never_connected(status) {
            Failure::NotDone(message)
        } else if is_retryable(status) {
            Failure::Unknown(message)
        } else {
            Failure::Final(Error::Refused { code: status.code(), message })
        }
    }
}

/// Why a call to a region failed.
enum Failure {
    /// The route is stale, the region is busy, or no connection was made. Trying again is safe.
    NotDone(String),
    /// It may have taken effect.
    Unknown(String),
    Final(Error),
}

/// Paces the repeats of one operation, until the client's patience runs out.
struct Retries {
    since: Option<Instant>,
    backoff: Backoff,
}

impl Retries {
    fn new() -> Self {
        Self { since: None, backoff: Backoff::new() }
    }

    async fn pause(&mut self, client: &Client, cause: &str) -> Result<()> {
        if self.since.get_or_insert_with(Instant::now).elapsed() >= client.patience() {
            return Err(Error::Unreachable { message: format!("gave up after {:?}: {cause}", client.patience()) });
        }
        self.backoff.pause().await;
        Ok(())
    }
}
