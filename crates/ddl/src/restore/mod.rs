//! A leader whose store was restored from a backup. The datanodes went on after the backup, and nothing that they hold
//! may be lost for it.
//!
//! | Module | Does |
//! |---|---|
//! | `witness` | notices a store that went back in time with no `restore`, and has it treated as restored |
//! | `reconcile` | waits for every node, moves past its term and ids, stops its actors, and poisons the tables that differ |
//! | `review` | refuses DDL until then, and any command that would make a restored procedure destroy rows |
//! | `hook` | has the same say inside the procedures |
//! | `sequences` | raises each sequence above the values in its regions |
//! | `adopt`, `drop_regions` | the operator's ways out: believe the datanodes, or delete what no table has |

mod adopt;
mod drop_regions;
mod hook;
mod inventory;
mod mark;
mod orphans;
mod reconcile;
mod review;
mod sequences;
mod settle;
mod stop_actors;
mod witness;

use std::sync::Arc;

use metasrv_procedure::{Manager, Registry};

pub(crate) use self::adopt::AdoptTable;
pub(crate) use self::drop_regions::DropRegions;
pub(crate) use self::hook::Hook;
use self::mark::MarkDiverged;
pub(crate) use self::reconcile::{await_reconciled, move_past_term};
pub(crate) use self::sequences::raise_if_held;
use self::stop_actors::StopActors;
pub(crate) use self::witness::{ask_witnesses, awaited_witness, judge_heartbeat, tell_witnesses};
use crate::common::loader;
use crate::state::TermState;

pub(crate) fn register(registry: Registry, state: &Arc<TermState>) -> Registry {
    let registry = registry
        .register(AdoptTable::TYPE_NAME, loader(state, AdoptTable::from_json))
        .register(DropRegions::TYPE_NAME, loader(state, DropRegions::from_json))
        .register(MarkDiverged::TYPE_NAME, MarkDiverged::from_json)
        .register(StopActors::TYPE_NAME, loader(state, StopActors::from_json));
    if state.restored.is_some() { registry.restore_policy(Arc::new(review::Policy(state.clone()))) } else { registry }
}

/// The work in the background. It never ends.
pub(crate) async fn run(state: &Arc<TermState>, procedures: &Manager) {
    let Some(restored) = &state.restored else { return witness::run(state).await };
    let (reconcile, raise) = (reconcile::run(state, restored, procedures), sequences::run(state, restored, procedures));
    futures::future::join3(witness::run(state), reconcile, raise).await;
}
