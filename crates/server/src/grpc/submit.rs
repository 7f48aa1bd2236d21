//! What the calls that start a procedure share: their options, and the wait for its end.

use std::sync::Arc;
use std::time::Duration;

use metasrv_ddl::Origin;
use metasrv_procedure::{Manager, ProcedureId, ProcedureInfo};
use metasrv_proto::v1;

use super::api::{Api, Reply};
use super::refusal::{Result, invalid};
use super::view;

/// How long a call waits for a procedure to end.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    No,
    AtMost(Duration),
    ToTheEnd,
}

impl Wait {
    pub fn within(limit: Option<prost_types::Duration>) -> Result<Self> {
        let Some(limit) = limit else { return Ok(Self::ToTheEnd) };
        Ok(Self::AtMost(limit.try_into().map_err(|_| invalid("a time-out cannot be negative"))?))
    }

    /// The procedure as it stands when the wait is over.
    pub async fn on(self, procedures: &Manager, id: ProcedureId) -> Result<Arc<ProcedureInfo>> {
        let ended = match self {
            Self::No => None,
            Self::AtMost(limit) => tokio::time::timeout(limit, procedures.wait(id)).await.ok(),
            Self::ToTheEnd => Some(procedures.wait(id).await),
        };
        Ok(match ended {
            Some(ended) => ended?,
            None => procedures.get(id).await?,
        })
    }
}

/// The name of the caller's token. What a request says of its sender counts only where no token is demanded.
pub(super) fn who_asks(claimed: String) -> String {
    metasrv_guard::caller().map_or(claimed, |caller| caller.name().to_owned())
}

/// Must be called on the task that handles the call, which alone knows the caller.
pub(super) fn read_options(options: Option<v1::SubmitOptions>) -> Result<(Origin, Wait)> {
    let v1::SubmitOptions { request_id, requester, wait, wait_timeout } = options.unwrap_or_default();
    let origin = Origin { request_id: Some(request_id).filter(|id| !id.is_empty()), requester: who_asks(requester) };
    Ok((origin, if wait { Wait::within(wait_timeout)? } else { Wait::No }))
}

impl Api {
    /// Answers a call whose whole job is to start one procedure.
    pub(super) async fn submit<F>(
        &self,
        options: Option<v1::SubmitOptions>,
        start: impl FnOnce(metasrv_ddl::Leader, Origin) -> F,
    ) -> Reply<v1::SubmitResponse>
    where
        F: Future<Output = metasrv_ddl::Result<ProcedureId>>,
    {
        self.call_unless(
            |_| true,
            |services| async move {
                let (origin, wait) = read_options(options)?;
                let id = start(services.leader.clone(), origin).await?;
                let procedure = wait.on(services.leader.procedures(), id).await?;
                Ok(v1::SubmitResponse { procedure: Some(view::procedure(&procedure)) })
            },
        )
        .await
    }
}
