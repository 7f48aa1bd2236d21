//! The calls that start a procedure.

use metasrv_proto::v1::{
    ClearPoisonRequest, DrainNodeRequest, ExecuteRequest, ExecuteResponse, ExecuteSqlRequest, FreezeRequest,
    MigrateRegionRequest, Procedure, RebalanceRequest, RemoveNodeRequest, RepairRequest, SnapshotJobRequest,
    SubmitOptions, UndrainNodeRequest, UnfreezeRequest,
};

use crate::client::{Client, Effect};
use crate::error::{Result, required};

/// # Starting procedures
///
/// A request without a request id is given a new one, and is sent again under it until a leader answers. With
/// `options.wait` the answer comes when the procedure has ended. A procedure that fails is not an `Err`: read its state.
impl Client {
    /// Runs SQL text, from one statement to a whole schema file, as one transaction unless `COMMIT` divides it.
    pub async fn execute_sql(&self, mut request: ExecuteSqlRequest) -> Result<ExecuteResponse> {
        let id = self.identify(&mut request.options);
        self.call(effect(&id, request.dry_run), request, |to, request| async { to.ddl().execute_sql(request).await })
            .await
    }

    /// Runs typed tasks.
    pub async fn execute(&self, mut request: ExecuteRequest) -> Result<ExecuteResponse> {
        let id = self.identify(&mut request.options);
        self.call(effect(&id, request.dry_run), request, |to, request| async { to.ddl().execute(request).await }).await
    }

    /// Brings every region of a table in line with the catalog, and lifts the table's poison.
    pub async fn repair(&self, mut request: RepairRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending = self.call(effect(&id, false), request, |to, request| async { to.ddl().repair(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Has a table's job copy its source again, while it runs.
    pub async fn snapshot_job(&self, mut request: SnapshotJobRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.jobs().snapshot_job(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Moves a region to another datanode while it takes writes.
    pub async fn migrate_region(&self, mut request: MigrateRegionRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().migrate_region(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Keeps new regions and actors off a datanode, and moves those that it has to the others.
    pub async fn drain_node(&self, mut request: DrainNodeRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().drain_node(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Lets a drained datanode take regions again, and cancels its drain if that is under way.
    pub async fn undrain_node(&self, mut request: UndrainNodeRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().undrain_node(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Forgets a datanode that will never return, or that a drain has emptied.
    pub async fn remove_node(&self, mut request: RemoveNodeRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().remove_node(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Moves regions until the datanodes are even.
    pub async fn rebalance(&self, mut request: RebalanceRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().rebalance(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Has new DDL refused, with the reason given.
    pub async fn freeze(&self, mut request: FreezeRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().freeze(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Lifts a freeze.
    pub async fn unfreeze(&self, mut request: UnfreezeRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.cluster().unfreeze(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Lifts a poison, after verifying the table's regions.
    pub async fn clear_poison(&self, mut request: ClearPoisonRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(effect(&id, false), request, |to, request| async { to.procedures().clear_poison(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Starts a procedure of a type that the server's program has registered.
    pub async fn submit_procedure(&self, mut request: crate::v1::SubmitProcedureRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending = self
            .call(effect(&id, false), request, |to, request| async { to.procedures().submit_procedure(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Fills in the requester and the request id, and returns the id.
    pub(crate) fn identify(&self, options: &mut Option<SubmitOptions>) -> String {
        let options = options.get_or_insert_default();
        if options.request_id.is_empty() {
            options.request_id = uuid::Uuid::now_v7().to_string();
        }
        if options.requester.is_empty() {
            options.requester = self.requester.to_string();
        }
        options.request_id.clone()
    }
}

pub(crate) fn effect(request_id: &str, dry_run: bool) -> Effect<'_> {
    if dry_run { Effect::None } else { Effect::Change { request_id: Some(request_id) } }
}
