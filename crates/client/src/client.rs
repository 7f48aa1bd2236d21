//! The client handle, and the one loop that sends a call to the leader until it has an answer.

use std::sync::Arc;
use std::time::Duration;

use metasrv_net::{Channel, Connector, is_denial};
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::status::{is_not_leader, is_retryable};
use metasrv_proto::v1::catalog_service_client::CatalogServiceClient;
use metasrv_proto::v1::cluster_service_client::ClusterServiceClient;
use metasrv_proto::v1::ddl_service_client::DdlServiceClient;
use metasrv_proto::v1::fleet_service_client::FleetServiceClient;
use metasrv_proto::v1::job_service_client::JobServiceClient;
use metasrv_proto::v1::procedure_service_client::ProcedureServiceClient;
use metasrv_proto::v1::recovery_service_client::RecoveryServiceClient;
use metasrv_proto::v1::row_rules_service_client::RowRulesServiceClient;
use tokio::time::Instant;
use tonic::{Response, Status, Streaming};

use crate::connect::Backoff;
use crate::error::{Error, Result, describe, never_connected};
use crate::leader::{Member, Members};
use crate::limits::{DEFAULT_PATIENCE, FIRST_CONTACT_PATIENCE, PROBE_TIMEOUT};

/// A handle on a cluster. Clones are cheap, and share their connections.
///
/// A call lasts for as long as a live leader works on it; wrap it in [`tokio::time::timeout`] to bound that. A leader
/// that dies is noticed at once, and one that freezes within two seconds.
#[derive(Clone, Debug)]
pub struct Client {
    members: Arc<Members>,
    timeout: Option<Duration>,
    pub(crate) requester: Arc<str>,
}

/// What a call may have done if no answer comes.
#[derive(Clone, Copy)]
pub(crate) enum Effect<'a> {
    /// Nothing that matters.
    None,
    /// A change that is safe to repeat.
    Change { request_id: Option<&'a str> },
}

impl Effect<'_> {
    /// An error says that nothing was changed, which is not so if an earlier attempt may have had this effect.
    fn outweighs(self, error: Error) -> Error {
        let Self::Change { request_id } = self else { return error };
        Error::OutcomeUnknown { request_id: request_id.map(Into::into), message: error.to_string() }
    }
}

/// The services of one server.
pub(crate) struct Services(Channel);

impl Services {
    pub(crate) fn ddl(self) -> DdlServiceClient<Channel> {
        DdlServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn procedures(self) -> ProcedureServiceClient<Channel> {
        ProcedureServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn catalog(self) -> CatalogServiceClient<Channel> {
        CatalogServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn fleets(self) -> FleetServiceClient<Channel> {
        FleetServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn jobs(self) -> JobServiceClient<Channel> {
        JobServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn recovery(self) -> RecoveryServiceClient<Channel> {
        RecoveryServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn row_rules(self) -> RowRulesServiceClient<Channel> {
        RowRulesServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn cluster(self) -> ClusterServiceClient<Channel> {
        ClusterServiceClient::new(self.0).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

impl Client {
    /// A client of the cluster that these servers belong to. Each item is `HOST:PORT`, or several of them with commas
    /// between. Nothing connects until the first call.
    ///
    /// One member is enough to find the leader, but give them all to outlive that member.
    pub fn new(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Ok(Self { members: Arc::new(Members::new(addresses)?), timeout: None, requester: Arc::from("") })
    }

    /// Sets how long a call keeps trying while no leader, or no datanode that it needs, answers.
    /// The default is 30 seconds, or 5 while no member has ever answered.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets the TLS and the token of every connection, to servers and datanodes alike. If either is not accepted, calls
    /// fail at once with [`Error::Refused`].
    ///
    /// ```no_run
    /// use metasrv_client::{Client, Connector, TlsOptions, Token};
    ///
    /// # fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// let connector =
    ///     Connector::default().with_tls(TlsOptions::new("ca.pem").load()?).with_token(Token::from_file("app.token")?);
    /// let client = Client::new(["meta1:3002", "meta2:3002"])?.with_connector(connector);
    /// # Ok(())
    /// # }
    /// ```
    #[must_use]
    pub fn with_connector(mut self, connector: Connector) -> Self {
        self.members = Arc::new(self.members.through(connector));
        self
    }

    /// How this client connects.
    pub fn connector(&self) -> &Connector {
        &self.members.connector
    }

    /// Sets who is asking, for the procedures' records. A server that demands a token records the token's name instead.
    #[must_use]
    pub fn with_requester(mut self, requester: &str) -> Self {
        self.requester = requester.into();
        self
    }

    pub(crate) fn patience(&self) -> Duration {
        self.timeout.unwrap_or(if self.members.contacted() { DEFAULT_PATIENCE } else { FIRST_CONTACT_PATIENCE })
    }

    /// Sends `request` to the leader, and to its successors, until one answers or refuses.
    pub(crate) async fn call<Q: Clone, T, F>(
        &self,
        effect: Effect<'_>,
        request: Q,
        send: impl Fn(Services, Q) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        // Patience runs from the first failure, because a slow answer is not a missing leader.
        let mut failing: Option<(Instant, Backoff)> = None;
        let mut in_doubt = Effect::None;
        loop {
            let since = failing.as_ref().map_or_else(Instant::now, |(since, _)| *since);
            let leader = match self.find_leader(since).await {
                Some(Ok(leader)) => leader,
                Some(Err(denial)) => return Err(in_doubt.outweighs(denial)),
                None => return Err(self.no_leader(in_doubt)),
            };
            let sent = Instant::now();
            match send(Services(leader.channel(self.connector())), request.clone()).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) if is_denial(&status) && !is_retryable(&status) => {
                    return Err(in_doubt.outweighs(Error::denied(&leader.address, &status)));
                }
                Err(status) if !is_retryable(&status) => return Err(Error::refused(&status)),
                Err(status) => {
                    tracing::debug!(address = leader.address, %status, "looking for the leader again");
                    self.members.forget_leader(&leader, describe(&status));
                    if !is_not_leader(&status) && !never_connected(&status) {
                        in_doubt = effect;
                    }
                }
            }
            // A leader held this call for a good while, so its loss is a new failure.
            if sent.elapsed() > PROBE_TIMEOUT {
                failing = None;
            }
            let (since, backoff) = failing.get_or_insert_with(|| (Instant::now(), Backoff::new()));
            if since.elapsed() >= self.patience() {
                return Err(self.no_leader(in_doubt));
            }
            backoff.pause().await;
        }
    }

    /// Like `call`, for a listing that comes in pages. A listing that breaks off starts again.
    pub(crate) async fn list<Q: Clone, T, F>(&self, request: Q, open: impl Fn(Services, Q) -> F) -> Result<Vec<T>>
    where
        F: Future<Output = Result<Response<Streaming<T>>, Status>>,
    {
        self.list_reduced(request, open, |page| page).await
    }

    /// Like `list`, and keeps only what `reduce` makes of each page.
    pub(crate) async fn list_reduced<Q: Clone, T, R, F>(
        &self,
        request: Q,
        open: impl Fn(Services, Q) -> F,
        reduce: impl Fn(T) -> R,
    ) -> Result<Vec<R>>
    where
        F: Future<Output = Result<Response<Streaming<T>>, Status>>,
    {
        let reduce = &reduce;
        self.call(Effect::None, request, |services, request| {
            let opening = open(services, request);
            async move {
                let (mut stream, mut pages) = (opening.await?.into_inner(), Vec::new());
                while let Some(page) = stream.message().await? {
                    pages.push(reduce(page));
                }
                Ok(Response::new(pages))
            }
        })
        .await
    }

    async fn find_leader(&self, since: Instant) -> Option<Result<Arc<Member>>> {
        if let Some(leader) = self.members.current() {
            return Some(Ok(leader));
        }
        // Patience grows once a member answers, so it is read again each time that it runs out.
        while let Some(left) = self.patience().checked_sub(since.elapsed()).filter(|left| !left.is_zero()) {
            if let Ok(leader) = tokio::time::timeout(left, self.members.find()).await {
                return Some(leader);
            }
        }
        None
    }

    fn no_leader(&self, effect: Effect<'_>) -> Error {
        let message = format!("no leader answered within {:?} ({})", self.patience(), self.members.answers());
        effect.outweighs(Error::Unreachable { message })
    }
}
