//! Reading, awaiting and steering procedures.

use std::time::Duration;

use metasrv_proto::v1::{
    CancelProcedureResponse, ControlProcedureRequest, ExportProceduresRequest, GetProcedureRequest, ListLocksRequest,
    ListPoisonsRequest, ListProceduresRequest, ListProceduresResponse, Lock, Poison, Procedure, WaitProcedureRequest,
};
use tokio::time::Instant;

use crate::client::{Client, Effect, Services};
use crate::error::{Result, required};
use crate::limits::WAIT_SLICE;

const CONTROL: Effect = Effect::Change { request_id: None };

/// # Following and steering procedures
impl Client {
    /// One procedure in full, with its children, events and stored state.
    pub async fn procedure(&self, id: &str) -> Result<Procedure> {
        let request = GetProcedureRequest { id: id.into() };
        let sending =
            self.call(Effect::None, request, |to, request| async { to.procedures().get_procedure(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// One page of live and finished procedures, newest first.
    pub async fn procedures(&self, request: ListProceduresRequest) -> Result<ListProceduresResponse> {
        self.call(Effect::None, request, |to, request| async { to.procedures().list_procedures(request).await }).await
    }

    /// Every procedure, live and finished, in no promised order. `reduce` turns each page into what is kept of it, so
    /// that a long history is never in memory whole. After a failover it is given every page again.
    pub async fn export_procedures<T>(
        &self,
        request: ExportProceduresRequest,
        reduce: impl Fn(Vec<Procedure>) -> T,
    ) -> Result<Vec<T>> {
        let open = |to: Services, request| async move { to.procedures().export_procedures(request).await };
        self.list_reduced(request, open, |page| reduce(page.procedures)).await
    }

    /// Waits until a procedure ends, through any number of failovers. A paused procedure has not ended.
    pub async fn wait(&self, id: &str) -> Result<Procedure> {
        self.wait_for(id, Duration::MAX).await
    }

    /// Like [`wait`](Self::wait), but after `limit` it returns the procedure as it then stands.
    pub async fn wait_for(&self, id: &str, limit: Duration) -> Result<Procedure> {
        let started = Instant::now();
        loop {
            let slice = limit.saturating_sub(started.elapsed()).min(WAIT_SLICE);
            let request = WaitProcedureRequest { id: id.into(), timeout: slice.try_into().ok() };
            let sending =
                self.call(Effect::None, request, |to, request| async { to.procedures().wait_procedure(request).await });
            let procedure = required(sending.await?.procedure, "procedure")?;
            if procedure.state().is_final() || started.elapsed() >= limit {
                return Ok(procedure);
            }
        }
    }

    /// Asks a procedure to stop and undo its work. The outcome tells whether it will.
    pub async fn cancel(&self, id: &str) -> Result<CancelProcedureResponse> {
        self.call(CONTROL, self.control(id, ""), |to, request| async {
            to.procedures().cancel_procedure(request).await
        })
        .await
    }

    /// Stops a procedure before its next step. It keeps its locks.
    pub async fn pause(&self, id: &str) -> Result<Procedure> {
        let sending = self.call(CONTROL, self.control(id, ""), |to, request| async {
            to.procedures().pause_procedure(request).await
        });
        required(sending.await?.procedure, "procedure")
    }

    /// Continues a paused procedure.
    pub async fn resume(&self, id: &str) -> Result<Procedure> {
        let sending = self.call(CONTROL, self.control(id, ""), |to, request| async {
            to.procedures().resume_procedure(request).await
        });
        required(sending.await?.procedure, "procedure")
    }

    /// Skips a procedure's current back-off.
    pub async fn retry(&self, id: &str) -> Result<Procedure> {
        let sending = self.call(CONTROL, self.control(id, ""), |to, request| async {
            to.procedures().retry_procedure(request).await
        });
        required(sending.await?.procedure, "procedure")
    }

    /// Ends a procedure where it stands, and poisons whatever it may have touched.
    pub async fn abandon(&self, id: &str, reason: &str) -> Result<Procedure> {
        let sending = self.call(CONTROL, self.control(id, reason), |to, request| async {
            to.procedures().abandon_procedure(request).await
        });
        required(sending.await?.procedure, "procedure")
    }

    /// The locks that are held or waited for.
    pub async fn locks(&self) -> Result<Vec<Lock>> {
        let pages = self
            .list(ListLocksRequest::default(), |to, request| async move { to.procedures().list_locks(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.locks).collect())
    }

    /// The keys that are poisoned.
    pub async fn poisons(&self) -> Result<Vec<Poison>> {
        let pages = self.list(ListPoisonsRequest::default(), |to, request| async move {
            to.procedures().list_poisons(request).await
        });
        Ok(pages.await?.into_iter().flat_map(|page| page.poisons).collect())
    }

    fn control(&self, id: &str, reason: &str) -> ControlProcedureRequest {
        ControlProcedureRequest { id: id.into(), requester: self.requester.to_string(), reason: reason.into() }
    }
}
