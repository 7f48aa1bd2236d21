//! What a server does while another leads: it says that it is alive, keeps a copy of the catalog, and ends the lease of a
//! leader whose process is gone.

use std::convert::Infallible;
use std::error::Error;
use std::io;

use metasrv_ddl::{Replica, ReplicaPiece};
use metasrv_kv::Watchdog;
use metasrv_net::{Channel, Connector};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1::cluster_service_client::ClusterServiceClient;
use metasrv_proto::v1::{FollowCatalogRequest, FollowCatalogResponse, FollowRequest};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::leadership::Leadership;
use crate::limits::{FOLLOW_RECHECK_PAUSE, FOLLOW_RECHECKS, FOLLOW_RETRY, FOLLOW_TIMEOUT};
use crate::{VERSION, peer};

type Client = ClusterServiceClient<Channel>;

pub(crate) async fn run(
    leadership: &Leadership,
    connector: &Connector,
    mut watchdog: Watchdog,
    replica: &mut Replica,
) -> Infallible {
    let request = FollowRequest { address: leadership.address().to_owned(), version: VERSION.to_owned() };
    loop {
        let leader = leadership.await_other_leader().await;
        if let Some(channel) = peer::channel(connector, &leader.address) {
            let client = Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            let is_gone = tokio::select! {
                is_gone = keep_calling(client.clone(), &request, || watchdog.hear(leader.term)) => is_gone,
                never = keep_copying(client, replica) => match never {},
            };
            if is_gone && watchdog.suspect(leader.term).await.unwrap_or(false) {
                tracing::warn!(
                    term = leader.term,
                    leader = leader.address,
                    "ended the lease of a leader whose port is closed"
                );
            }
        }
        sleep(FOLLOW_RETRY).await;
    }
}

/// Returns when the leader stops answering, and says whether its machine refuses connections. Silence proves nothing.
async fn keep_calling(mut client: Client, request: &FollowRequest, mut on_answer: impl FnMut()) -> bool {
    let mut failures = 0;
    while failures < FOLLOW_RECHECKS {
        match timeout(FOLLOW_TIMEOUT, client.follow(request.clone())).await {
            Ok(Ok(_)) => {
                on_answer();
                failures = 0;
            }
            Ok(Err(status)) if is_refused(&status) => return true,
            Ok(Err(status)) if status.source().is_some() => {
                failures += 1;
                sleep(FOLLOW_RECHECK_PAUSE).await;
            }
            _ => break,
        }
    }
    false
}

fn is_refused(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    causes
        .any(|cause| cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::ConnectionRefused))
}

async fn keep_copying(mut client: Client, replica: &mut Replica) -> Infallible {
    loop {
        if let Err(error) = copy(&mut client, replica).await {
            tracing::debug!(%error, "the copy of the leader's catalog broke off");
        }
        sleep(FOLLOW_RETRY).await;
    }
}

async fn copy(client: &mut Client, replica: &mut Replica) -> Result<(), Box<dyn Error + Send + Sync>> {
    let mut pieces = client.follow_catalog(FollowCatalogRequest { position: replica.rewind() }).await?.into_inner();
    while let Some(FollowCatalogResponse { resets, edits, position }) = pieces.message().await? {
        replica.apply(&ReplicaPiece { resets, edits, position })?;
    }
    Ok(())
}
