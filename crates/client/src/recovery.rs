//! Backups, and settling what changed between a backup and its restore.

use metasrv_proto::status::is_retryable;
use metasrv_proto::v1::{
    AcceptStorageRequest, AdoptTableRequest, BackupRequest, BackupResponse, DropRegionsRequest, Procedure,
    ResumeJobRequest,
};
use tonic::Streaming;

use crate::client::{Client, Effect};
use crate::error::{Error, Result, describe, required};

/// A backup file, as it arrives.
#[derive(Debug)]
pub struct Backup(Streaming<BackupResponse>);

impl Backup {
    /// The next bytes of the file, or `None` at its end. After [`Error::Unreachable`], discard them all and start again.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        match self.0.message().await {
            Ok(chunk) => Ok(chunk.map(|chunk| chunk.data)),
            Err(status) if is_retryable(&status) => {
                Err(Error::Unreachable { message: format!("the backup broke off: {}", describe(&status)) })
            }
            Err(status) => Err(Error::refused(&status)),
        }
    }
}

/// # Backup and restore
impl Client {
    /// Starts a backup of the metadata as it is now. DDL goes on meanwhile.
    pub async fn backup(&self) -> Result<Backup> {
        let request = BackupRequest::default();
        self.call(Effect::None, request, |to, request| async move { to.recovery().backup(request).await })
            .await
            .map(Backup)
    }

    /// Makes the catalog say of a table what the datanodes hold.
    pub async fn adopt_table(&self, mut request: AdoptTableRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending = self.call(change(&id), request, |to, request| async { to.recovery().adopt_table(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Deletes those copies of some regions that no table routes to, with their rows.
    pub async fn drop_regions(&self, mut request: DropRegionsRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(change(&id), request, |to, request| async { to.recovery().drop_regions(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Takes a node's storage, or the store, as it is now.
    pub async fn accept_storage(&self, mut request: AcceptStorageRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending =
            self.call(change(&id), request, |to, request| async { to.recovery().accept_storage(request).await });
        required(sending.await?.procedure, "procedure")
    }

    /// Starts a job that a restore has stopped.
    pub async fn resume_job(&self, mut request: ResumeJobRequest) -> Result<Procedure> {
        let id = self.identify(&mut request.options);
        let sending = self.call(change(&id), request, |to, request| async { to.recovery().resume_job(request).await });
        required(sending.await?.procedure, "procedure")
    }
}

fn change(request_id: &str) -> Effect<'_> {
    Effect::Change { request_id: Some(request_id) }
}
