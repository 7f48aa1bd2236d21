//! What a server does while another leads: it keeps telling the leader that it is alive.

use std::convert::Infallible;

use metasrv_net::Connector;
use metasrv_proto::v1::FollowRequest;
use metasrv_proto::v1::cluster_service_client::ClusterServiceClient;

use crate::leadership::Leadership;
use crate::limits::FOLLOW_RETRY;
use crate::{VERSION, peer};

pub(crate) async fn run(leadership: &Leadership, connector: &Connector) -> Infallible {
    let request = FollowRequest { address: leadership.address().to_owned(), version: VERSION.to_owned() };
    loop {
        let leader = leadership.await_other_leader().await;
        if let Some(mut client) = peer::channel(connector, &leader.address).map(ClusterServiceClient::new) {
            while client.follow(request.clone()).await.is_ok() {}
        }
        tokio::time::sleep(FOLLOW_RETRY).await;
    }
}
