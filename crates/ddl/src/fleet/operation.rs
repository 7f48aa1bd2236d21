//! What an operator runs on a fleet. Each is one step that may be repeated, under the fleet's lock.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::job::Connection;
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};

use super::{membership, repair};
use crate::common::{self, DUMP_VERSION, TYPE_PREFIX};
use crate::state::TermState;

#[derive(Clone, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames)]
pub(crate) enum Goal {
    AddShard { name: String, connection: Connection, schema: String },
    RemoveShard { name: String },
    RepairFleet,
    AdoptFleet,
    ClearFleetPoison { force: bool },
}

#[derive(Serialize, Deserialize)]
struct Request {
    database: String,
    by: String,
    goal: Goal,
}

pub(crate) struct Operation {
    state: Arc<TermState>,
    type_name: String,
    request: Request,
}

impl Operation {
    pub fn new(database: String, goal: Goal, by: String, state: &Arc<TermState>) -> Self {
        let type_name = format!("{TYPE_PREFIX}{}", <&str>::from(&goal));
        Self { state: state.clone(), type_name, request: Request { database, by, goal } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        let Request { database, by, goal } = dump.read_any(1..=DUMP_VERSION)?;
        Ok(Self::new(database, goal, by, state))
    }
}

#[async_trait]
impl Procedure for Operation {
    fn type_name(&self) -> &str {
        &self.type_name
    }

    fn step(&self) -> &str {
        (&self.request.goal).into()
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let (state, Request { database, by, goal }) = (&self.state, &self.request);
        let fleet = &mut state.fleet(database).map_err(common::refusal)?;
        context.checkpoint().await?;
        match goal {
            Goal::AddShard { name, connection, schema } => {
                let shard = membership::candidate(state, fleet, name, connection, schema);
                membership::add(state, context, fleet, shard, by).await
            }
            Goal::RemoveShard { name } => membership::remove(state, context, fleet, name).await,
            Goal::RepairFleet => repair::finish(state, context, fleet).await,
            Goal::AdoptFleet => repair::adopt(state, context, fleet, by).await,
            Goal::ClearFleetPoison { force } => repair::clear_poison(state, context, fleet, *force).await,
        }
    }

    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        let (state, Ok(fleet)) = (&self.state, self.state.fleet(&self.request.database)) else { return Ok(()) };
        match &self.request.goal {
            Goal::AddShard { name, connection, schema } => {
                membership::undo_add(
                    state,
                    context,
                    &fleet,
                    membership::candidate(state, &fleet, name, connection, schema),
                )
                .await
            }
            _ => repair::stop(state, context, &fleet).await,
        }
    }

    fn rollback_supported(&self) -> bool {
        !matches!(self.request.goal, Goal::RemoveShard { .. })
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.request)
    }

    fn lock_key(&self) -> LockKey {
        super::lock_key(&self.request.database)
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        let adds = matches!(self.request.goal, Goal::AddShard { .. });
        Vec::from_iter(adds.then(|| super::poison_key(&self.request.database)))
    }

    fn summary(&self) -> String {
        let database = &self.request.database;
        match &self.request.goal {
            Goal::AddShard { name, .. } => format!("add shard {name} to fleet {database}"),
            Goal::RemoveShard { name } => format!("remove shard {name} from fleet {database}"),
            Goal::RepairFleet => format!("repair fleet {database}"),
            Goal::AdoptFleet => format!("adopt the schema of the shards of fleet {database}"),
            Goal::ClearFleetPoison { .. } => format!("clear the poison on fleet {database}"),
        }
    }

    fn starts_in_memory(&self) -> bool {
        true
    }

    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }
}
