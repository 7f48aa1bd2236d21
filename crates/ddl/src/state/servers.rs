//! The cluster's servers. The list is stored when it changes, so that a new leader still knows those that are down.

use std::collections::BTreeMap;

use metasrv_kv::{Term, WriteBatch};
use metasrv_plan::PlanErrorKind;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::stored;
use crate::limits::{MAX_NODE_TEXT_BYTES, MAX_SERVERS, SERVER_MEMORY, SERVER_TIMEOUT};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct ServerInfo {
    pub address: String,
    pub version: String,
    pub alive: bool,
}

pub(crate) struct Servers {
    loaded_at: Instant,
    /// By address: the version, and when it was last heard from in this term.
    known: Mutex<BTreeMap<String, (String, Option<Instant>)>>,
}

impl Servers {
    pub(super) async fn load(term: &Term) -> Result<Self> {
        let versions: BTreeMap<String, String> = stored::get(term, stored::SERVERS).await?.unwrap_or_default();
        let known = versions.into_iter().map(|(address, version)| (address, (version, None))).collect();
        Ok(Self { loaded_at: Instant::now(), known: Mutex::new(known) })
    }

    pub(crate) fn hear(&self, term: &Term, address: &str, version: &str) -> Result<()> {
        let mut known = self.known.lock();
        let count = known.len();
        known.retain(|_, (_, heard_at)| heard_at.unwrap_or(self.loaded_at).elapsed() < SERVER_MEMORY);
        if address.len().max(version.len()) > MAX_NODE_TEXT_BYTES
            || (known.len() >= MAX_SERVERS && !known.contains_key(address))
        {
            let message =
                format!("{MAX_SERVERS} servers are listed, each with texts of up to {MAX_NODE_TEXT_BYTES} bytes");
            return Err(Error::refused(PlanErrorKind::TooLarge, message));
        }
        let earlier = known.insert(address.to_owned(), (version.to_owned(), Some(Instant::now())));
        if known.len() != count || earlier.is_none_or(|(earlier, _)| earlier != version) {
            let versions: BTreeMap<_, _> = known.iter().map(|(address, (version, _))| (address, version)).collect();
            let mut batch = WriteBatch::new();
            batch.put(stored::SERVERS, stored::encode(&versions));
            drop(term.submit(batch)?);
        }
        Ok(())
    }

    pub(crate) fn list(&self) -> Vec<ServerInfo> {
        let describe = |(address, (version, heard_at)): (&String, &(String, Option<Instant>))| ServerInfo {
            address: address.clone(),
            version: version.clone(),
            alive: heard_at.is_some_and(|at| at.elapsed() < SERVER_TIMEOUT),
        };
        self.known.lock().iter().map(describe).collect()
    }

    /// When every server that is alive has had time to find this leader.
    pub(crate) fn settled_at(&self) -> Instant {
        let is_known = self.known.lock().values().all(|(_, heard_at)| heard_at.is_some());
        if is_known { self.loaded_at } else { self.loaded_at + SERVER_TIMEOUT / 2 }
    }
}
