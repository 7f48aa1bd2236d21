//! The calls about space and load: sizes, rebalancing, and the dropped tables that take space.

use std::collections::BTreeMap;
use std::time::Duration;

use metasrv_catalog::Route;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Filter, ProcedureId};
use metasrv_types::{NodeId, QualifiedName};

use crate::limits::{PURGEABLE_EXAMINED, PURGEABLE_NAMED, SIZES_TIMEOUT};
use crate::operations::{Rebalance, plan_rebalance};
use crate::{Error, Leader, Origin, PlannedMove, Result, Sizes, datanodes};

impl Leader {
    /// What each node that answers takes in all.
    pub async fn node_sizes(&self) -> BTreeMap<NodeId, Sizes> {
        let wanted = self.state.nodes.alive().into_iter().map(|node| (node, Some(Vec::new()))).collect();
        datanodes::measure(&self.state, wanted, SIZES_TIMEOUT).await
    }

    /// The sizes of these regions, by the nodes that answer.
    pub async fn region_sizes(&self, routes: &[Route]) -> BTreeMap<NodeId, Sizes> {
        let wanted = datanodes::by_node(routes).into_iter().map(|(node, regions)| (node, Some(regions))).collect();
        datanodes::measure(&self.state, wanted, SIZES_TIMEOUT).await
    }

    pub async fn plan_rebalance(&self) -> Result<Vec<PlannedMove>> {
        self.state.if_current(plan_rebalance(&self.state, &self.procedures.poisons()?).await.0)
    }

    pub async fn rebalance(&self, origin: Origin) -> Result<ProcedureId> {
        let submission = origin.submission().fingerprint(b"rebalance");
        let mut live = Filter::default();
        (live.live_only, live.limit) = (true, usize::MAX);
        let Some(other) =
            self.procedures.list(&live).await?.into_iter().find(|it| it.type_name == Rebalance::TYPE_NAME)
        else {
            return Ok(self.procedures.submit(Rebalance::new(&self.state), submission).await?);
        };
        let refusal = format!("a rebalance is under way. See: metasrv procedure show {}", other.id);
        self.procedures.find(&submission).await?.ok_or(Error::refused(PlanErrorKind::InUse, refusal))
    }

    pub fn keep_dropped(&self) -> Duration {
        self.state.options.keep_dropped
    }

    /// A few of the oldest dropped tables that have a region on the node.
    pub fn purgeable_on(&self, node: NodeId) -> Result<Vec<QualifiedName>> {
        self.read(|catalog, _| {
            let oldest = catalog.dropped_tables().take(PURGEABLE_EXAMINED);
            let here = oldest.filter(|table| table.routes.iter().any(|route| route.node == node));
            here.take(PURGEABLE_NAMED).map(|table| table.name.clone()).collect()
        })
    }
}
