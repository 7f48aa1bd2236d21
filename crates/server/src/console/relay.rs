//! A follower's connection to the leader.

use std::error::Error as _;

use axum::http::{HeaderMap, header};
use metasrv_net::{Channel, Connector};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1::GetPageRequest;
use metasrv_proto::v1::console_service_client::ConsoleServiceClient;
use parking_lot::Mutex;
use tonic::metadata::MetadataMap;
use tonic::{Request, Status};

pub(super) struct Relay {
    connector: Connector,
    /// To the last leader that was asked, by its address.
    last: Mutex<Option<(String, Channel)>>,
}

impl Relay {
    pub fn new(connector: Connector) -> Self {
        Self { connector: connector.for_relay(), last: Mutex::default() }
    }

    /// Asks as the browser's user, never as this server.
    pub async fn fetch(&self, leader: &str, page: GetPageRequest, headers: &HeaderMap) -> Result<String, Status> {
        let credentials = headers.get(header::AUTHORIZATION).map(|value| (header::AUTHORIZATION, value.clone()));
        let mut request = Request::new(page);
        *request.metadata_mut() = MetadataMap::from_headers(credentials.into_iter().collect());
        let mut client = ConsoleServiceClient::new(self.channel(leader)?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let explain = |status: Status| {
            let cause = std::iter::successors(status.source(), |&cause| cause.source()).last();
            let broken = cause.map(|cause| format!("the leader at {leader} does not answer: {cause}"));
            broken.map_or(status, Status::unavailable)
        };
        Ok(client.get_page(request).await.map_err(explain)?.into_inner().json)
    }

    fn channel(&self, address: &str) -> Result<Channel, Status> {
        let mut last = self.last.lock();
        if let Some((_, channel)) = last.as_ref().filter(|(known, _)| known == address) {
            return Ok(channel.clone());
        }
        let invalid = || Status::unavailable(format!("the leader's address {address:?} is not HOST:PORT"));
        let channel = crate::peer::channel(&self.connector, address).ok_or_else(invalid)?;
        *last = Some((address.to_owned(), channel.clone()));
        Ok(channel)
    }
}
