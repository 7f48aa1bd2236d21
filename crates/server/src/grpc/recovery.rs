//! RecoveryService.

use async_trait::async_trait;
use metasrv_proto::v1;
use metasrv_proto::v1::recovery_service_server::RecoveryService;
use metasrv_types::{NodeId, QualifiedName, RegionId, TableId};
use tonic::{Request, Status};

use super::api::{Api, Reply, Stream};
use crate::limits::PAGE_BYTES;

#[async_trait]
impl RecoveryService for Api {
    type BackupStream = Stream<v1::BackupResponse>;

    async fn backup(&self, _: Request<v1::BackupRequest>) -> Reply<Self::BackupStream> {
        self.stream(|services, sink| async move {
            let mut backup = services.leader.backup();
            while let Some(bytes) = backup.next().await? {
                for chunk in bytes.chunks(PAGE_BYTES) {
                    sink.send(v1::BackupResponse { data: chunk.to_vec() }).await?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn adopt_table(&self, request: Request<v1::AdoptTableRequest>) -> Reply<v1::SubmitResponse> {
        let v1::AdoptTableRequest { table, from_table_id, options } = request.into_inner();
        let table = QualifiedName::try_from(table.unwrap_or_default()).map_err(|error| error.within("table"))?;
        let from = from_table_id.map(TableId);
        self.submit(options, |leader, origin| async move { leader.adopt_table(table, from, origin).await }).await
    }

    async fn drop_regions(&self, request: Request<v1::DropRegionsRequest>) -> Reply<v1::SubmitResponse> {
        let v1::DropRegionsRequest { region_ids, options } = request.into_inner();
        if region_ids.is_empty() {
            return Err(Status::invalid_argument("name at least one region to drop"));
        }
        let regions = region_ids.into_iter().map(RegionId).collect();
        self.submit(options, |leader, origin| async move { leader.drop_regions(regions, origin).await }).await
    }

    async fn accept_storage(&self, request: Request<v1::AcceptStorageRequest>) -> Reply<v1::SubmitResponse> {
        let v1::AcceptStorageRequest { node_id, options } = request.into_inner();
        let node = node_id.map(NodeId);
        self.submit(options, |leader, origin| async move { leader.accept_storage(node, origin).await }).await
    }

    async fn resume_job(&self, request: Request<v1::ResumeJobRequest>) -> Reply<v1::SubmitResponse> {
        let v1::ResumeJobRequest { name, options } = request.into_inner();
        let name = QualifiedName::try_from(name.unwrap_or_default()).map_err(|error| error.within("name"))?;
        self.submit(options, |leader, origin| async move { leader.resume_job(name, origin).await }).await
    }
}
