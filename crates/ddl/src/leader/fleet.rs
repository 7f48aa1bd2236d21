//! What a server calls about fleets and migrations, and the watch on idle fleets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use metasrv_catalog::Object;
use metasrv_catalog::job::Connection;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{ProcedureId, ProcedureInfo, State};

use super::Leader;
use crate::fleet::{self, CANARY_DONE, FleetChange, Goal, Look, Operation, Thoroughness};
use crate::limits::FLEET_CHECK_PERIOD;
use crate::state::{Fleet, Standing};
use crate::{Difference, Error, FleetRequest, FleetStatus, Manner, MigrationInfo, Origin, Result};

const WATCH_PERIOD: Duration = Duration::from_secs(1);

impl Leader {
    pub fn is_fleet(&self, database: &str) -> bool {
        self.state.is_fleet(database)
    }

    /// `sql` is the text as history may keep it. A repeat of a rollout lets that go on past its canary.
    pub async fn change_fleet(&self, request: FleetRequest, sql: String, origin: Origin) -> Result<ProcedureId> {
        let (fleet, checksum) = (self.state.fleet(&request.database)?, request.checksum());
        let is_repeated =
            |rolling: &Option<String>| request.manner != Manner::Rehearse && *rolling == Some(checksum.clone());
        let repeats = fleet.log.rollout().filter(|entry| is_repeated(&entry.rolling)).map(|entry| entry.id);
        let direction = request.migration.as_ref().map(|migration| migration.direction);
        let fingerprint = serde_json::to_vec(&(&request.database, &checksum, &request.manner, direction));
        let by = origin.requester.clone();
        let submission = origin.submission().fingerprint(&fingerprint.expect("a request serializes"));
        if let Some(earlier) = self.stop_if_frozen(&submission).await? {
            return Ok(earlier);
        }
        let change = FleetChange::new(request, sql, by.clone(), repeats, &self.state);
        let id = self.procedures.submit(change, submission).await?;
        if repeats.is_some()
            && let Some(holder) = self.holder(&fleet).await?.filter(|it| it.id != id && it.step == CANARY_DONE)
            && self.procedures.is_live(id)
        {
            // It may have been resumed or cancelled meanwhile.
            let _ = self.procedures.resume(holder.id, &by).await;
        }
        Ok(id)
    }

    /// Without a schema, the shard is the whole database.
    pub async fn add_shard(
        &self,
        database: String,
        name: String,
        connection: Connection,
        schema: Option<String>,
        origin: Origin,
    ) -> Result<ProcedureId> {
        connection.check().map_err(|error| Error::refused(PlanErrorKind::Invalid, error.to_string()))?;
        if schema.as_deref() == Some("") {
            return Err(Error::refused(PlanErrorKind::Invalid, "the schema's name is empty"));
        }
        self.operate(database, Goal::AddShard { name, connection, schema: schema.unwrap_or_default() }, origin).await
    }

    pub async fn remove_shard(&self, database: String, name: String, origin: Origin) -> Result<ProcedureId> {
        self.operate(database, Goal::RemoveShard { name }, origin).await
    }

    pub async fn repair_fleet(&self, database: String, adopt: bool, origin: Origin) -> Result<ProcedureId> {
        self.operate(database, if adopt { Goal::AdoptFleet } else { Goal::RepairFleet }, origin).await
    }

    pub(super) async fn operate(&self, database: String, goal: Goal, origin: Origin) -> Result<ProcedureId> {
        self.state.fleet(&database)?;
        let operation = Operation::new(database, goal, origin.requester.clone(), &self.state);
        Ok(self.procedures.submit(operation, origin.submission()).await?)
    }

    /// Of any database, in the order in which they were applied.
    pub fn migrations(&self, database: &str) -> Result<Vec<MigrationInfo>> {
        self.state.if_current(self.state.logged(database)?.log.migrations())
    }

    /// The names of the fleets.
    pub fn fleets(&self) -> Result<Vec<String>> {
        self.read(|catalog, _| catalog.databases().filter(|it| it.fleet).map(|it| it.name.clone()).collect())
    }

    /// Asks the shards how they stand now.
    pub async fn fleet_status(&self, database: &str) -> Result<Arc<FleetStatus>> {
        let (fleet, look, _) = self.examine(database, Thoroughness::Changed).await?;
        self.state.if_current(Arc::new(look.status(&self.state, &fleet)))
    }

    /// How each fleet with shards last stood, if it was looked at in this term. It asks no datanode.
    pub fn fleets_last_seen(&self) -> Result<Vec<Arc<FleetStatus>>> {
        self.state.if_current(self.state.fleets.statuses.lock().values().cloned().collect())
    }

    /// While a procedure is at work on the fleet, only a shard that cannot be reached counts.
    pub async fn verify_fleet(&self, database: &str) -> Result<Vec<Difference>> {
        let (fleet, mut look, is_idle) = self.examine(database, Thoroughness::Full).await?;
        look.shards.retain(|it| is_idle || matches!(it.standing, Standing::Unreachable(_)));
        self.state.if_current(fleet::differences(&self.state, &fleet, &look).await)
    }

    async fn holder(&self, fleet: &Fleet) -> Result<Option<Arc<ProcedureInfo>>> {
        let key = fleet::key(&fleet.name);
        let Some(lock) = self.procedures.locks()?.into_iter().find(|lock| lock.held && lock.key == key) else {
            return Ok(None);
        };
        Ok(self.procedures.get(lock.procedure_id).await.ok())
    }

    async fn is_idle(&self, fleet: &Fleet) -> Result<bool> {
        Ok(self.holder(fleet).await?.is_none_or(|holder| holder.state == State::Paused))
    }

    /// Also says whether the fleet was idle throughout. If not, schemas are left out, since they are changing.
    async fn examine(&self, database: &str, thoroughness: Thoroughness) -> Result<(Fleet, Look, bool)> {
        let fleet = self.state.fleet(database)?;
        if self.is_idle(&fleet).await? {
            let look = fleet::look(&self.state, &fleet, thoroughness).await;
            let now = self.state.fleet(database)?;
            if self.is_idle(&now).await? && (now.log.head(), now.shards.len()) == (fleet.log.head(), fleet.shards.len())
            {
                self.state.fleets.statuses.lock().insert(fleet.id, look.status(&self.state, &fleet).into());
                return Ok((fleet, look, true));
            }
        }
        let mut look = fleet::look(&self.state, &fleet, Thoroughness::Records).await;
        // A change that has committed since the log was read is no surprise.
        look.shards
            .iter_mut()
            .filter(|it| it.standing == Standing::Ahead)
            .for_each(|it| it.standing = Standing::Current);
        Ok((fleet, look, false))
    }

    /// Keeps the last sight of each fleet fresh, and wakes a procedure whose shards are back.
    pub(super) async fn watch_fleets(&self) {
        let mut marks = BTreeMap::new();
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            let name = |id| match self.state.catalog.read().catalog.object(id) {
                Some(Object::Database(database)) => Some(database.name.clone()),
                _ => None,
            };
            let names = self.state.fleets.with_shards().into_iter().filter_map(name);
            let fleets: Vec<_> = names.filter_map(|name| self.state.fleet(&name).ok()).collect();
            let earlier = std::mem::replace(
                &mut marks,
                fleets.iter().map(|it| (it.id, (it.log.head(), it.shards.len()))).collect(),
            );
            join_all(fleets.iter().map(|fleet| self.tend(fleet, earlier.get(&fleet.id) == marks.get(&fleet.id)))).await;
        }
    }

    async fn tend(&self, fleet: &Fleet, is_still: bool) {
        let key = fleet::key(&fleet.name);
        if self.procedures.awaited().contains(&key) {
            let look = fleet::look(&self.state, fleet, Thoroughness::Records).await;
            self.state.fleets.statuses.lock().insert(fleet.id, look.status(&self.state, fleet).into());
            if look.first(|standing| matches!(standing, Standing::Unreachable(_))).is_none() {
                self.procedures.wake(&key);
            }
            return;
        }
        let (last, now_ms) =
            (self.state.fleets.statuses.lock().get(&fleet.id).cloned(), self.state.now_micros() / 1_000);
        let is_fresh = last.is_some_and(|last| {
            let is_of_now = (last.shards.len(), last.head) == (fleet.shards.len(), fleet.log.head());
            is_of_now && now_ms.unsigned_abs() < last.seen_ms + FLEET_CHECK_PERIOD.as_millis() as u64
        });
        if is_still && !is_fresh && self.is_idle(fleet).await.unwrap_or(false) {
            let _ = self.examine(&fleet.name, Thoroughness::Changed).await;
        }
    }
}
