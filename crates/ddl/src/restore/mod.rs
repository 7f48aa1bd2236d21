//! A leader whose store was restored from a backup. The datanodes went on after the backup, and nothing that they hold
//! may be lost for it.
//!
//! | Module | Does |
//! |---|---|
//! | `survey` | waits for every node, moves past its term and ids, stops its actors, and poisons the tables that differ |
//! | `review` | refuses DDL until then, and whatever a restored procedure or poison would destroy |
//! | `sequences` | raises each sequence above the values in its regions |
//! | `adopt`, `drop_regions` | the operator's ways out: believe the datanodes, or delete what no table has |

mod adopt;
mod drop_regions;
mod holdings;
mod mark;
mod orphans;
mod review;
mod sequences;
mod settle;
mod stop_actors;
mod survey;

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_plan::table_key;
use metasrv_procedure::{ProcedureId, Registry};
use metasrv_types::{QualifiedName, RegionId, TableId};

use self::adopt::AdoptTable;
use self::drop_regions::DropRegions;
use self::mark::MarkDiverged;
pub(crate) use self::mark::{is_set_by_restore, unshown_differences};
pub(crate) use self::orphans::describe_orphan;
use self::stop_actors::StopActors;
use crate::procedures::RestartJob;
use crate::procedures::doubt::{self, Doubt};
use crate::state::TermState;
use crate::{Backup, Leader, Origin, Result};

pub(crate) fn register(registry: Registry, state: &Arc<TermState>) -> Registry {
    let [adopt, drop, mark, stop] = std::array::from_fn(|_| state.clone());
    let registry = registry
        .register(AdoptTable::TYPE_NAME, move |dump| AdoptTable::from_json(dump, &adopt))
        .register(DropRegions::TYPE_NAME, move |dump| DropRegions::from_json(dump, &drop))
        .register(MarkDiverged::TYPE_NAME, move |dump| MarkDiverged::from_json(dump, &mark))
        .register(StopActors::TYPE_NAME, move |dump| StopActors::from_json(dump, &stop));
    if state.restored.is_some() { registry.restore_policy(state.clone()) } else { registry }
}

/// # Backup and restore
impl Leader {
    /// Starts a backup of the store as it is now.
    pub fn backup(&self) -> Backup {
        Backup::new(&self.state)
    }

    /// Takes what the datanodes hold of a table as the truth, or gives it the orphans of the table id `from`.
    ///
    /// A restored procedure that has the table locked would hold that up for good, and is abandoned for it.
    pub async fn adopt_table(
        &self,
        table: QualifiedName,
        from: Option<TableId>,
        origin: Origin,
    ) -> Result<ProcedureId> {
        let Self { state, procedures, .. } = self;
        let requester = origin.requester.clone();
        let submission = origin.submission().fingerprint(format!("adopt {table} {from:?}").as_bytes());
        if let Some(earlier) = procedures.find(&submission).await? {
            return Ok(earlier);
        }
        state.await_survey().await.map_err(|message| metasrv_procedure::Error::WrongState { message })?;
        // A logical table's adoption also waits for its physical table, whose procedures are as out of date if it differs.
        let poisons = procedures.poisons()?;
        let differs = |key: &String| poisons.iter().any(|poison| poison.key == *key && is_set_by_restore(poison));
        let needed = state.locks(&doubt::touch(&table)).into_iter().map(|lock| lock.key).filter(differs);
        let keys: Vec<_> = needed.chain([table_key(&table)]).collect();
        let mut in_the_way = procedures.locks()?;
        in_the_way.retain(|lock| keys.contains(&lock.key) && lock.exclusive && state.is_from_backup(lock.procedure_id));
        let abandoned: Vec<_> = in_the_way.iter().map(|lock| lock.procedure_id).collect();
        for id in abandoned.iter().rev() {
            match procedures.abandon(*id, &requester, &format!("table {table} is adopted from the datanodes")).await {
                Ok(()) | Err(metasrv_procedure::Error::WrongState { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(procedures.submit(AdoptTable::new(table, from, abandoned, self.claimed()?, state), submission).await?)
    }

    /// Deletes the copies of these regions that no table routes to.
    pub async fn drop_regions(&self, regions: Vec<RegionId>, origin: Origin) -> Result<ProcedureId> {
        let submission = origin.submission().fingerprint(format!("drop regions {regions:?}").as_bytes());
        let claimed: BTreeSet<_> = self.claimed()?.into_iter().collect();
        let in_use = regions.iter().copied().find(|region| claimed.contains(region));
        Ok(self.procedures.submit(DropRegions::new(regions, in_use, &self.state), submission).await?)
    }

    /// Starts a job that a restore has stopped.
    pub async fn resume_job(&self, job: QualifiedName, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(RestartJob::recover(job, &self.state), origin.submission()).await?)
    }

    /// A restored leader's work in the background. It never ends.
    pub(crate) async fn reconcile_restore(&self) {
        let Self { state, procedures, .. } = self;
        let Some(restored) = &state.restored else { return std::future::pending().await };
        futures::future::join(survey::run(state, restored, procedures), sequences::run(state, restored, procedures))
            .await;
    }

    /// The regions that live procedures are creating, moving or dropping, which are no orphans.
    fn claimed(&self) -> Result<Vec<RegionId>> {
        let routes = self.procedures.in_flux()?.into_iter().flat_map(|key| Doubt::of(&key.detail).regions);
        Ok(routes.map(|route| route.region).collect())
    }
}
