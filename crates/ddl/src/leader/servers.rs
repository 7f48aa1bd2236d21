//! The calls about the cluster as a whole: its servers, and the freeze of all DDL.

use metasrv_catalog::{DropObjects, PurgeScope, PurgeTable, Task};
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{ProcedureId, Submission};

use crate::limits::MAX_FREEZE_REASON_BYTES;
use crate::operations::SetFreeze;
use crate::{Error, Freeze, Leader, Origin, ReplicaFeed, Result, ServerInfo, Transaction, poison};

impl Leader {
    /// Notes that a server, this one included, is alive.
    pub fn hear_server(&self, address: &str, version: &str) -> Result<()> {
        self.state.servers.hear(&self.state.term, address, version)
    }

    /// Feeds a follower's [`Replica`](crate::Replica), from the position that it gives.
    pub fn feed_replica(&self, position: &[u8]) -> ReplicaFeed {
        ReplicaFeed::new(self.state.clone(), position)
    }

    pub async fn servers(&self) -> Result<Vec<ServerInfo>> {
        tokio::time::sleep_until(self.state.servers.settled_at()).await;
        self.state.if_current(self.state.servers.list())
    }

    pub fn freeze(&self) -> Result<Option<Freeze>> {
        self.state.if_current(self.state.freeze.lock().clone())
    }

    /// Without a reason, it lifts the freeze.
    pub async fn set_freeze(&self, reason: Option<String>, origin: Origin) -> Result<ProcedureId> {
        if reason.as_ref().is_some_and(|reason| reason.trim().is_empty() || reason.len() > MAX_FREEZE_REASON_BYTES) {
            let message = format!("a freeze needs a reason, of at most {MAX_FREEZE_REASON_BYTES} bytes");
            return Err(Error::refused(PlanErrorKind::Invalid, message));
        }
        let (by, since_ms) = (origin.requester.clone(), (self.state.now_micros() / 1_000).unsigned_abs());
        let submission = origin.submission().fingerprint(format!("freeze {reason:?}").as_bytes());
        let freeze = reason.map(|reason| Freeze { reason, by, since_ms });
        Ok(self.procedures.submit(SetFreeze::new(freeze, &self.state), submission).await?)
    }

    /// Refuses a request during a freeze, unless it is a resend, whose procedure it then returns.
    pub(super) async fn stop_if_frozen(&self, submission: &Submission) -> Result<Option<ProcedureId>> {
        match self.state.require_unfrozen() {
            Ok(()) => Ok(None),
            Err(refusal) => self.procedures.find(submission).await?.ok_or(refusal).map(Some),
        }
    }

    /// Whether a freeze lets the statements through: they write rows, or drop a poisoned table as its way out.
    pub(super) fn passes_freeze(&self, transactions: &[Transaction]) -> Result<bool> {
        if self.state.freeze.lock().is_none() {
            return Ok(true);
        }
        let (poisoned, catalog) = (poison::refusals(&self.procedures.poisons()?), self.state.catalog.snapshot());
        let is_rescue = |tables: &DropObjects| tables.names.iter().all(|name| poisoned.contains_key(name));
        Ok(transactions.iter().flat_map(|it| &it.statements).all(|statement| match &*statement.forecast(&catalog) {
            Task::Insert(_) | Task::Update(_) => true,
            Task::DropTable(tables) | Task::PurgeTable(PurgeTable { tables, scope: PurgeScope::Live }) => {
                is_rescue(tables)
            }
            _ => false,
        }))
    }
}
