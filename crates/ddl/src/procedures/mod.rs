//! One module for each procedure. To add one, write its file and add a line to [`registry`].

mod alter_table;
mod clear_poison;
mod create_table;
pub(crate) mod doubt;
mod drain_node;
mod drop_container;
mod drop_table;
mod migrate_region;
pub(crate) mod planning;
mod remove_node;
mod repair;
mod restart_job;
mod script;
mod serial;
mod stream_job;
mod undrain_node;

use std::sync::Arc;

use alter_table::AlterTable;
pub(crate) use clear_poison::ClearPoison;
use create_table::CreateTable;
pub(crate) use drain_node::DrainNode;
use drop_container::DropContainer;
use drop_table::DropTable;
use metasrv_catalog::{Change, Task};
use metasrv_procedure::{Dump, Procedure, Registry};
pub(crate) use migrate_region::MigrateRegion;
pub(crate) use planning::check_size;
pub use planning::refusal_kind;
pub(crate) use remove_node::RemoveNode;
pub(crate) use repair::Repair;
pub(crate) use restart_job::RestartJob;
pub(crate) use script::Script;
use stream_job::StreamJob;
pub(crate) use undrain_node::UndrainNode;

use crate::Statement;
use crate::state::TermState;

/// What every type name here starts with.
pub const TYPE_PREFIX: &str = "metasrv-procedure::";

/// The version of every dump here. It covers the catalog types inside them.
pub(crate) const DUMP_VERSION: u32 = 1;

fn type_name(kind: &str) -> String {
    [TYPE_PREFIX, kind].concat()
}

pub(crate) fn registry(state: &Arc<TermState>) -> Registry {
    let mut registry = Registry::new();
    macro_rules! register {
        ($procedure:ident) => {
            let state = state.clone();
            registry = registry.register($procedure::TYPE_NAME, move |dump| $procedure::from_json(dump, &state));
        };
        ($procedure:ident for each kind) => {
            for kind in $procedure::KINDS {
                let state = state.clone();
                registry = registry.register(type_name(kind), move |dump| $procedure::from_json(kind, dump, &state));
            }
        };
    }
    register!(CreateTable);
    register!(DropTable for each kind);
    register!(DropContainer for each kind);
    register!(AlterTable for each kind);
    register!(StreamJob for each kind);
    register!(RestartJob for each kind);
    register!(MigrateRegion);
    register!(DrainNode);
    register!(UndrainNode);
    register!(Script);
    register!(Repair);
    register!(ClearPoison);
    register!(RemoveNode);
    crate::restore::register(registry, state)
}

/// The change in a procedure's dump that its regions may have a part of, if it has one and can be read.
pub(crate) fn change_in(type_name: &str, dump: &Dump) -> Option<Change> {
    match type_name.strip_prefix(TYPE_PREFIX)? {
        _ if type_name == CreateTable::TYPE_NAME => CreateTable::change_in(dump),
        kind if AlterTable::KINDS.contains(&kind) => AlterTable::change_in(dump),
        kind if StreamJob::KINDS.contains(&kind) => StreamJob::change_in(dump),
        _ => None,
    }
}

/// The procedure that runs one statement.
pub(crate) fn for_statement(state: &Arc<TermState>, statement: Statement) -> Box<dyn Procedure> {
    match statement.task {
        Task::CreateTable(_) => Box::new(CreateTable::new(statement, state)),
        Task::DropTable(_) | Task::DropSink(_) => Box::new(DropTable::new(statement, state)),
        Task::DropSchema(_) | Task::DropDatabase(_) | Task::DropSource(_) => {
            Box::new(DropContainer::new(statement, state))
        }
        _ => Box::new(AlterTable::new(statement, state)),
    }
}
