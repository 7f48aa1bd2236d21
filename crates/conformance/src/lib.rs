//! Tests a datanode against the rules in `docs/datanodes.md`, through its Region service alone.
//!
//! This crate is internal to metasrv, and its interface may change in any release.
//!
//! It is safe on a node that serves a cluster. Its regions have ids that no catalog gives out. Its fences stay in the
//! node's present term, and the floor that it sends is the first fence of that term, which no leader goes below. The
//! rules that must raise the term or the floor further run only on a node that has not joined a cluster, which forgets
//! both when it joins.

mod limits;
mod probe;
mod rules;
mod samples;
mod wire;

use std::cell::Cell;
use std::time::Duration;

use metasrv_net::Connector;
use metasrv_proto::is_address;
use metasrv_proto::limits::FIRST_TRIAL_REGION;
use snafu::Snafu;
use tokio::time::{Instant, sleep};
use tonic::transport::Endpoint;

use crate::limits::{RETRY_PAUSE, RULE_ATTEMPTS, STARTUP_PATIENCE};
use crate::probe::Probe;
pub use crate::rules::{RULES, Rule};
use crate::wire::Wire;

/// Why a rule did not pass.
#[derive(Debug, Snafu)]
pub enum Failure {
    /// The node answered, and wrongly.
    #[snafu(display("{what}"))]
    Broken { what: String },
    /// The node gave no answer, or does not let this caller in. No further rule can be tested.
    #[snafu(display("{cause}"))]
    Unanswered { cause: String },
    #[snafu(display("it needs {needs}"))]
    Skipped { needs: &'static str },
}

type Result<T = ()> = std::result::Result<T, Failure>;

/// One run against one datanode.
pub struct Suite {
    wire: Wire,
    first_region: u64,
    next_region: Cell<u64>,
}

impl Suite {
    /// `None` unless `address` is `HOST:PORT`. `patience` bounds the wait for each answer.
    pub fn new(address: &str, connector: &Connector, patience: Duration) -> Option<Self> {
        let endpoint = Endpoint::from_shared(format!("http://{address}")).ok().filter(|_| is_address(address))?;
        let wire = Wire::new(connector.channel(endpoint), patience);
        // Each run takes ids of its own, since a region with a tombstone is not one that the node has never seen.
        let first_region = FIRST_TRIAL_REGION + (uuid::Uuid::new_v4().as_u64_pair().1 >> 16);
        Some(Self { wire, first_region, next_region: Cell::new(first_region) })
    }

    /// Waits briefly for the node to listen, and fails if it cannot be asked who it is.
    pub async fn reach(&self) -> Result {
        let deadline = Instant::now() + STARTUP_PATIENCE.min(self.wire.patience);
        loop {
            match self.wire.identify().await {
                Err(Failure::Unanswered { .. }) if Instant::now() < deadline => sleep(RETRY_PAUSE).await,
                answer => return answer.map(drop),
            }
        }
    }

    pub async fn check(&self, rule: &Rule) -> Result {
        let mut probe = Probe::new(self).await?;
        for _ in 1..RULE_ATTEMPTS {
            let result = rule.check(&probe).await;
            if !matches!(result, Err(Failure::Broken { .. })) {
                return result;
            }
            let next = Probe::new(self).await?;
            if !next.supersedes(&probe) {
                return result;
            }
            probe = next;
        }
        rule.check(&probe).await
    }

    /// Drops the regions of this run, and those that an interrupted one left.
    pub async fn clean_up(&self) -> Result {
        self.check(&rules::CLEAN_UP).await
    }
}
