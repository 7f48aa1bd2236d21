//! What is known to be wrong with the cluster's storage, without asking a datanode.

use std::collections::BTreeSet;
use std::fmt;

use metasrv_catalog::Route;
use metasrv_kv::{Term, WriteBatch};
use metasrv_types::{NodeId, QualifiedName, RegionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{TermState, stored};
use crate::Result;
use crate::limits::MAX_KEPT_FINDINGS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    /// The store went back in time. The node is the one that knew of a later state.
    StoreBehind,
    /// A node of another cluster calls these servers.
    Foreign,
    /// The node's storage went back in time, and the node is kept out.
    NodeBehind,
    /// A second process took writes as this node, on a copy of its storage.
    Twin,
    /// A node holds a region that the catalog does not route to it.
    Orphan,
    Missing,
    /// The region's data cannot all be read, or is an older copy.
    Damaged,
    /// The region has missed changes of its table.
    Outdated,
    Drifted,
    /// The node's regions were not checked.
    Unreachable,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub node: NodeId,
    /// `None` if it concerns the whole node.
    pub region: Option<RegionId>,
    pub kind: FindingKind,
    pub table: Option<QualifiedName>,
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.region {
            Some(region) => write!(formatter, "region {region} on node {}: {}", self.node, self.detail),
            None => write!(formatter, "node {}: {}", self.node, self.detail),
        }
    }
}

impl Finding {
    pub(crate) fn of_node(node: NodeId, kind: FindingKind, detail: String) -> Self {
        Self { node, region: None, kind, table: None, detail }
    }

    pub(crate) fn route(&self) -> Option<Route> {
        Some(Route { region: self.region?, node: self.node })
    }
}

/// The regions that were last seen to be missing, damaged or outdated.
pub(crate) struct Findings(Mutex<BTreeSet<Finding>>);

impl Findings {
    pub(super) async fn load(term: &Term) -> Result<Self> {
        Ok(Self(Mutex::new(stored::get(term, stored::FINDINGS).await?.unwrap_or_default())))
    }

    pub(super) fn concern(&self, node: NodeId) -> bool {
        self.0.lock().iter().any(|finding| finding.node == node)
    }

    /// Puts `found` in the place of what was known of the regions that were looked at. Nobody waits for the write: if
    /// it is lost, the next look finds the same.
    pub(crate) fn replace(&self, term: &Term, was_looked_at: impl Fn(Route) -> bool, found: &[Finding]) {
        use FindingKind::{Damaged, Missing, Outdated};
        let mut kept = self.0.lock();
        let unseen = kept.iter().filter(|finding| !finding.route().is_some_and(&was_looked_at));
        let found = found.iter().filter(|finding| matches!(finding.kind, Missing | Damaged | Outdated));
        let next: BTreeSet<_> = found.chain(unseen).take(MAX_KEPT_FINDINGS).cloned().collect();
        if next != *kept {
            let mut batch = WriteBatch::new();
            match next.is_empty() {
                true => batch.delete(stored::FINDINGS),
                false => batch.put(stored::FINDINGS, stored::encode(&next)),
            };
            drop(term.submit(batch));
            *kept = next;
        }
    }
}

impl TermState {
    /// The states of the store and of whole nodes that an operator must end.
    pub(crate) fn storage_findings(&self) -> Vec<Finding> {
        let store = self.restored.as_ref().and_then(|restored| restored.went_back());
        store.into_iter().chain(self.nodes.findings()).collect()
    }

    /// What the last looks found of regions that tables still have, under the tables' present names.
    pub(crate) fn region_findings(&self) -> Vec<Finding> {
        let catalog = self.catalog.snapshot();
        let current = |finding: &Finding| {
            let route = finding.route()?;
            let table = catalog.table_by_region(route.region).filter(|table| table.routes.contains(&route))?;
            Some(Finding { table: Some(table.name.clone()), ..finding.clone() })
        };
        self.findings.0.lock().iter().filter_map(current).collect()
    }
}
