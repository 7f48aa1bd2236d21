//! ClearPoison: lifts a table's poison once its regions are seen to match the catalog, or on an operator's word.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_plan::table_key;
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::QualifiedName;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::{self, DUMP_VERSION};
use crate::datanodes;
use crate::poison::PoisonDetail;
use crate::state::TermState;
use crate::verify::verify_regions;

const JOB_REMAINS: &str = "a job may have left a replication slot or an outbox, or may lack one";

#[derive(Serialize, Deserialize)]
struct Clear {
    table: QualifiedName,
    force: bool,
}

pub(crate) struct ClearPoison {
    state: Arc<TermState>,
    clear: Clear,
}

impl ClearPoison {
    pub(super) const TYPE_NAME: &str = "metasrv-procedure::ClearPoison";

    pub(crate) fn new(table: QualifiedName, force: bool, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), clear: Clear { table, force } }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), clear: dump.read_any(1..=DUMP_VERSION)? })
    }

    /// What speaks against clearing. An operator is waiting, so an unreachable node is an objection, and is not retried.
    async fn objections(&self, context: &mut Context, mut routes: Vec<Route>) -> Result<Vec<String>, StepError> {
        routes
            .extend(self.state.catalog.read().catalog.table(&self.clear.table).iter().flat_map(|table| &table.routes));
        routes.sort_unstable();
        routes.dedup();
        // The first look lets a refusal come before any effect.
        let mut objections = self.look(&routes).await;
        if objections.is_empty() || self.clear.force {
            match self.fence(context, &routes).await {
                Err(cause) if self.clear.force => objections.push(format!("a late call may still arrive: {cause}")),
                fenced => fenced?,
            }
        }
        Ok(if objections.is_empty() { self.look(&routes).await } else { objections })
    }

    async fn look(&self, routes: &[Route]) -> Vec<String> {
        verify_regions(&self.state, routes).await.iter().map(ToString::to_string).collect()
    }

    /// A silent node must not use up the step's time, or force could not win.
    async fn fence(&self, context: &mut Context, routes: &[Route]) -> Result<(), StepError> {
        let limit = self.state.options.procedures.step_timeout / 4;
        let silent = |_| StepError::retry(format!("a node gave no answer within {limit:?}"));
        let fencing = datanodes::shut_out_late_calls(&self.state, context, &self.clear.table, routes);
        Ok(tokio::time::timeout(limit, fencing).await.map_err(silent)??)
    }
}

#[async_trait]
impl Procedure for ClearPoison {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        "VerifyRegions"
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let Clear { table, force } = &self.clear;
        let key = table_key(table);
        let Some(poison) = context.poisons().into_iter().find(|poison| poison.key == key) else {
            return Err(StepError::refused(format!("table {table} is not poisoned. See: metasrv poison list")));
        };
        let detail = if *force { PoisonDetail::glimpse(&poison.detail) } else { PoisonDetail::of(&poison)? };
        let PoisonDetail { regions, cleanup, is_committed, .. } = detail;
        // A look at the regions does not show what became of jobs.
        let concerns_jobs =
            !cleanup.is_empty() || (is_committed && self.state.catalog.read().catalog.job(table).is_some());
        if !force && concerns_jobs {
            return Err(StepError::refused(format!(
                "table {table} is still in doubt: {JOB_REMAINS}. {}",
                poison.remedy
            )));
        }
        let mut objections = self.objections(context, regions).await?;
        objections.extend(concerns_jobs.then(|| JOB_REMAINS.into()));
        if !force && !objections.is_empty() {
            return Err(StepError::refused(format!(
                "table {table} is still in doubt. {}, or clear it anyway with --force. Found: {}",
                poison.remedy,
                objections.join("; ")
            )));
        }
        objections.iter().for_each(|objection| context.warn(format!("cleared by force, although {objection}")));
        self.state.stage_change(context, self.state.removals_of(&cleanup.temporary), Vec::new());
        context.lift_poison(&key);
        Ok(Status::done(
            json!({ "key": key, "forced": force, "poisoned_by": poison.procedure_id, "cause": poison.cause }),
        ))
    }

    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.clear)
    }

    fn lock_key(&self) -> LockKey {
        common::lock_key(self.state.table_locks(&self.clear.table))
    }

    fn summary(&self) -> String {
        format!("clear the poison on {}{}", self.clear.table, if self.clear.force { " by force" } else { "" })
    }

    fn subjects(&self) -> Vec<String> {
        vec![self.clear.table.to_string()]
    }
}
