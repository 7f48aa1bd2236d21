//! Looking at stream jobs.

use metasrv_proto::v1::{GetJobRequest, GetJobResponse, JobReport, ListJobsRequest, Name};

use crate::client::{Client, Effect};
use crate::error::Result;

/// # Stream jobs
impl Client {
    /// The jobs of one database or of all, by name, and how each is doing.
    pub async fn jobs(&self, request: ListJobsRequest) -> Result<Vec<JobReport>> {
        let pages = self.list(request, |to, request| async { to.jobs().list_jobs(request).await });
        Ok(pages.await?.into_iter().flat_map(|page| page.jobs).collect())
    }

    /// The job of a streamed table or of a sink, with its fragments.
    pub async fn job(&self, name: Name) -> Result<GetJobResponse> {
        let request = GetJobRequest { name: Some(name) };
        self.call(Effect::None, request, |to, request| async { to.jobs().get_job(request).await }).await
    }
}
