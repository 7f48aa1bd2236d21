//! What an operator runs, one procedure to a module, and what runs unasked: the supervisor of jobs, and the purger.

mod accept_storage;
mod clear_poison;
mod drain_node;
mod freeze;
mod level;
mod lift_poison;
mod migrate_region;
mod purger;
mod rebalance;
mod remove_node;
mod repair;
mod restart_job;
mod supervisor;
mod undrain_node;

use std::sync::Arc;

use metasrv_procedure::Registry;
use strum::IntoEnumIterator;

pub(crate) use self::accept_storage::AcceptStorage;
pub(crate) use self::clear_poison::ClearPoison;
pub(crate) use self::drain_node::DrainNode;
pub(crate) use self::freeze::SetFreeze;
pub(crate) use self::lift_poison::LiftPoison;
pub(crate) use self::migrate_region::MigrateRegion;
pub(crate) use self::purger::purge_expired;
pub use self::rebalance::PlannedMove;
pub(crate) use self::rebalance::{Rebalance, plan_rebalance};
pub(crate) use self::remove_node::RemoveNode;
pub(crate) use self::repair::Repair;
pub(crate) use self::restart_job::{Restart, RestartJob};
pub use self::supervisor::JobInfo;
pub(crate) use self::supervisor::{Supervisor, jobs, jobs_last_seen};
pub(crate) use self::undrain_node::UndrainNode;
use crate::common::loader;
use crate::state::TermState;

pub(crate) fn register(mut registry: Registry, state: &Arc<TermState>) -> Registry {
    for reason in Restart::iter() {
        let load = loader(state, move |dump, state| RestartJob::from_json(reason, dump, state));
        registry = registry.register(reason.type_name(), load);
    }
    for type_name in SetFreeze::TYPE_NAMES {
        registry = registry.register(type_name, loader(state, SetFreeze::from_json));
    }
    registry
        .register(Rebalance::TYPE_NAME, loader(state, Rebalance::from_json))
        .register(MigrateRegion::TYPE_NAME, loader(state, MigrateRegion::from_json))
        .register(DrainNode::TYPE_NAME, loader(state, DrainNode::from_json))
        .register(UndrainNode::TYPE_NAME, loader(state, UndrainNode::from_json))
        .register(AcceptStorage::TYPE_NAME, loader(state, AcceptStorage::from_json))
        .register(RemoveNode::TYPE_NAME, loader(state, RemoveNode::from_json))
        .register(LiftPoison::TYPE_NAME, |dump| dump.read::<LiftPoison>(crate::common::DUMP_VERSION))
        .register(Repair::TYPE_NAME, loader(state, Repair::from_json))
        .register(ClearPoison::TYPE_NAME, loader(state, ClearPoison::from_json))
}
