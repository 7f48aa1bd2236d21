//! The calls about backups and restores.

use std::collections::BTreeSet;

use metasrv_plan::table_key;
use metasrv_procedure::ProcedureId;
use metasrv_types::{QualifiedName, RegionId, TableId};

use crate::operations::{Restart, RestartJob};
use crate::poison::{PoisonDetail, is_set_by_restore};
use crate::restore::{self, AdoptTable, DropRegions};
use crate::{Backup, Leader, Origin, Result};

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
        restore::await_reconciled(state).await.map_err(|message| metasrv_procedure::Error::WrongState { message })?;
        // A logical table's adoption also needs the lock of its physical table. If that table differs from the backup,
        // the restored procedures that hold its lock are out of date too.
        let poisons = procedures.poisons()?;
        let differs = |key: &String| poisons.iter().any(|poison| poison.key == *key && is_set_by_restore(poison));
        let needed = state.table_locks(&table).into_iter().map(|lock| lock.resource.to_string()).filter(differs);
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
        Ok(self.procedures.submit(RestartJob::new(Restart::Recover, job, &self.state), origin.submission()).await?)
    }

    /// The regions that live procedures are creating, moving or dropping, which are no orphans.
    fn claimed(&self) -> Result<Vec<RegionId>> {
        let routes = self.procedures.in_flux()?.into_iter().flat_map(|key| PoisonDetail::glimpse(&key.detail).regions);
        Ok(routes.map(|route| route.region).collect())
    }
}
