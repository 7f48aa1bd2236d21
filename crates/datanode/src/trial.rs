//! Before a node joins a cluster it takes calls that carry no cluster id, so that `metasrv conformance` can raise its
//! term freely. Nothing that those calls did outlives the joining.

use std::sync::Arc;

use metasrv_catalog::region::{Admission, Fence, RegionAction, RegionCall};
use metasrv_proto::limits::FIRST_TRIAL_REGION;

use crate::engine::{Engine, SharedAdmission};
use crate::fault::{Fault, Result};

/// Removes what the trial left, and stores `joined`. No call may be at work.
pub(crate) async fn end(engine: &dyn Engine, admission: &SharedAdmission, joined: &Admission) -> Result<()> {
    let Admission { cluster_id, node, floor } = admission.read().clone();
    if floor != Fence::default() {
        // Any other data is that of a node that lost its manifest, and is for an operator to judge.
        let mut regions = engine.regions().await?;
        regions.retain(|region| region.0 >= FIRST_TRIAL_REGION);
        regions.sort_unstable();
        regions.dedup();
        let fence = Fence { term: floor.term.saturating_add(1), sequence: 0 };
        let regions = regions.into_iter().map(Into::into).collect();
        let (change_id, action) = (String::new(), RegionAction::Drop);
        let call = Arc::new(RegionCall {
            cluster_id,
            node,
            fence,
            floor: fence,
            change_id,
            action,
            regions,
            in_slices: false,
        });
        for outcome in engine.execute(&call).await {
            outcome.result.map_err(Fault::unavailable)?;
        }
        // A floor above every tombstone sweeps them away.
        engine.save(&Admission { floor: fence, ..Admission::new("", node) }).await?;
    }
    engine.save(joined).await
}
