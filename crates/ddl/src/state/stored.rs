//! Where this crate keeps things in the store. Values are JSON, and keys hold ids, never users' names.

use std::str::FromStr;

use metasrv_kv::{Term, WriteBatch};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::limits::CHANGE_LOG_REVISIONS;
use crate::{Error, Result};

/// The version of everything under `ddl/`. It is checked before anything else is read.
const FORMAT: u32 = 2;

pub(super) const CLUSTER: &str = "ddl/cluster";
pub(super) const NEXT_ID: &str = "ddl/next-id";
pub(super) const REVISION: &str = "ddl/revision";
/// The revision of the last change, if its objects are in the change log and not yet all under their own keys.
pub(super) const PACKED_REVISION: &str = "ddl/packed-revision";
pub(super) const LARGE_CHANGES: &str = "ddl/large-changes";
pub(super) const OBJECTS: &str = "ddl/object/";
pub(super) const NODES: &str = "ddl/node/";
pub(super) const REMOVED_NODES: &str = "ddl/removed-node/";
pub(super) const DRAINED_NODES: &str = "ddl/drained-node/";
pub(super) const SUSPECT_NODES: &str = "ddl/suspect-node/";
pub(super) const SHARDS: &str = "ddl/shard/";
pub(super) const LOG_ENTRIES: &str = "ddl/log-entry/";
/// Under a database's id: its scripts by id, and the objects that its last change left.
pub(super) const FLEET_FILES: &str = "ddl/fleet/";
pub(super) const FREEZE: &str = "ddl/freeze";
pub(super) const SERVERS: &str = "ddl/servers";
pub(super) const FINDINGS: &str = "ddl/findings";
pub(super) const EPOCHS: &str = "ddl/epochs";
pub(super) const VALUES_SERVED: &str = "ddl/values-served";
pub(super) const SEQUENCE_POSITIONS: &str = "ddl/sequence-position/";
pub(super) const SEQUENCE_RESTARTS: &str = "ddl/sequence-restart/";

pub(super) fn key(prefix: &str, id: u64) -> String {
    format!("{prefix}{id}")
}

/// The log is a ring of keys, so only its large entries need trimming.
pub(super) fn change_log_key(revision: u64) -> String {
    key("ddl/change/", revision % CHANGE_LOG_REVISIONS)
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cluster {
    format: u32,
    #[serde(default)]
    pub(super) id: String,
    /// The format is raised first, to keep earlier builds out, and this says that the records have yet to follow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    upgrading: bool,
}

impl Cluster {
    pub(super) fn new(id: String) -> Self {
        Self { format: FORMAT, id, upgrading: false }
    }

    pub(super) fn needs_upgrade(&self) -> bool {
        self.format < FORMAT || self.upgrading
    }

    pub(super) async fn read(term: &Term) -> Result<Option<Self>> {
        get::<Self>(term, CLUSTER).await?.map(Self::checked).transpose()
    }

    pub(super) fn checked(self) -> Result<Self> {
        match self {
            Self { format, .. } if format > FORMAT => Err(Error::unreadable(
                CLUSTER,
                format!("the catalog has format {format}, and this build reads up to {FORMAT}: run a newer build"),
            )),
            cluster => Ok(cluster),
        }
    }
}

/// Stores that the cluster is of this build's format, or is on its way there.
pub(crate) fn format_write(cluster_id: &str, upgrading: bool) -> WriteBatch {
    let mut batch = WriteBatch::new();
    batch.put(CLUSTER, encode(&Cluster { upgrading, ..Cluster::new(cluster_id.to_owned()) }));
    batch
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("stored types serialize")
}

pub(super) fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::unreadable(key, error))
}

pub(super) async fn get<T: DeserializeOwned>(term: &Term, key: &str) -> Result<Option<T>> {
    term.get(key).await?.map(|bytes| decode(key, &bytes)).transpose()
}

/// Every value under `prefix`, with the id in its key.
pub(super) async fn scan<T: DeserializeOwned>(term: &Term, prefix: &str) -> Result<Vec<(u64, T)>> {
    let entry = |(key, bytes): &(String, metasrv_kv::Bytes)| {
        let id = u64::from_str(&key[prefix.len()..]).map_err(|error| Error::unreadable(key, error))?;
        Ok((id, decode(key, bytes)?))
    };
    term.scan(prefix).await?.iter().map(entry).collect()
}
