//! CreateTable: places the regions, creates them, and only then shows the table.
//!
//! | Step | Phase |
//! |---|---|
//! | `Prepare` | Plan, in memory. Its checkpoint is the first commit |
//! | `DatanodeCreateRegions` | Stage, which is this file |
//! | `CreateMetadata` | Commit. There is nothing to finish, so this second commit also ends the procedure |

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::RegionAction;
use metasrv_catalog::{Change, WorkAction};
use metasrv_procedure::Context;

use crate::datanodes::{self, Answer, CallError, Work};
use crate::state::{Placement, TermState};

/// A logical region lives inside a physical one, which the same change may create. So the logical ones come second.
pub(super) async fn create_regions(state: &TermState, context: &mut Context, change: &Change) -> Answer {
    let tables: BTreeMap<_, _> = change.tables().map(|table| (table.id, table)).collect();
    let (mut physical, mut logical) = (Vec::new(), Vec::new());
    for work in &change.regions {
        let table = match &work.action {
            WorkAction::Create(id) => {
                tables.get(id).ok_or_else(|| CallError::Refused(format!("the plan lacks {}", work.table)))?
            }
            WorkAction::CreateAs(table) => table,
            WorkAction::Alter(_) | WorkAction::Drop => continue,
        };
        let create = Work::of(work, RegionAction::Create(Arc::new(table.region_schema())));
        let round = if work.is_logical { &mut logical } else { &mut physical };
        round.push(Work { hosts: table.hosts(), lines: &work.lines, ..create });
    }
    datanodes::dispatch(state, context, &physical).await?;
    datanodes::dispatch(state, context, &logical).await.map(drop)
}

/// The room that the new regions take on their nodes, for a leader that did not plan them itself.
pub(super) fn placement(state: &Arc<TermState>, change: &Change) -> Placement {
    let routes = change.regions.iter().filter(|work| work.creates()).flat_map(|work| &work.routes);
    let routes = routes.chain(change.repartition.iter().flat_map(|plan| &plan.targets));
    Placement::new(state, routes.map(|route| route.node).collect())
}
