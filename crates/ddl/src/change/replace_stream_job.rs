//! ReplaceStreamJob: changes a table that a job reads or writes, and loses or repeats none of its changes.
//!
//! | Step | Phase | Does |
//! |---|---|---|
//! | `Prepare` | Plan | stores the new fragments as a [temporary job](temporary_jobs) |
//! | `DatanodePrepareRegions`, `BuildActors` | Stage | builds the regions' next version, and the new actor, idle |
//! | `Barrier` | Commit | [seals](seal) the regions, and switches the table, the fragments and the sinks' wiring |
//! | `DatanodeApplyRegions`, `StartActors`, `DropOldActors` | Finish | swaps, starts the new actor at the boundary, and [retires](add_retirement) the old one |
//!
//! [`ReplaceStreamJobPlan`] holds all that it will do. CreateStreamJob is the same, with no old job to stop.

use std::sync::Arc;

use metasrv_catalog::job::{JobWork, ReplaceStreamJobPlan};
use metasrv_catalog::{Change, Edit, Object};
use metasrv_procedure::{Context, StepError};

use crate::datanodes::{self, Answer, Cleanup};
use crate::state::TermState;

pub(super) fn temporary_jobs(change: &Change) -> Vec<Edit> {
    change.replacements().map(|plan| Edit::Put(Object::Job(Arc::new(plan.temporary_job())))).collect()
}

/// At a barrier, regions may be at different positions in the source's log. Each is sealed at its own, and the new
/// reader starts from the lowest. A region that cannot be sealed is retried.
pub(super) async fn seal(state: &TermState, context: &mut Context, jobs: &mut [JobWork]) -> Answer {
    for work in jobs {
        if let JobWork::Replace(plan) = work {
            let sealed = datanodes::seal(state, context, &plan.old_job()).await?;
            plan.hand_over(&sealed);
        }
    }
    Ok(())
}

/// A seal shuts out the writers that started before it. So starting the old readers again is what undoes it.
pub(super) async fn unseal(state: &TermState, context: &mut Context, change: &Change) -> Result<(), StepError> {
    datanodes::start_actors(state, context, change.replacements().map(|plan| Arc::new(plan.old_job())).collect()).await
}

/// Adds what must go if the replacement is undone.
pub(super) fn add_undo(plan: &ReplaceStreamJobPlan, cleanup: &mut Cleanup) {
    cleanup.retired.push((Arc::new(plan.temporary_job()), Vec::new()));
    cleanup.temporary.push(plan.tmp_id);
}

/// Adds what must go once the replacement is made.
pub(super) fn add_retirement(plan: &ReplaceStreamJobPlan, cleanup: &mut Cleanup) {
    let old = Arc::new(plan.old_job());
    cleanup.disconnected.extend(plan.ends_feed().then(|| old.clone()));
    cleanup.retired.push((old, plan.to_drop_state_table_ids.clone()));
}
