//! Getting an answer from a cluster in which any member may be dead, frozen or cut off.
//!
//! Every request of this back end is safe to repeat. So a silent member is not waited for, nor given up on: the next is
//! asked as well, the first answer counts, and whoever gave it is asked first next time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{Client, ConnectOptions};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Mutex;

use super::tls;
use super::url::Url;
use crate::limits::CALL_TIMEOUT;
use crate::limits::etcd::{CONNECT_TIMEOUT, NEXT_MEMBER_DELAY, NEXT_ROUND_DELAY, PING_INTERVAL, PING_TIMEOUT};
use crate::retry::bounded;
use crate::{Error, Result};

pub(super) type Reply<T> = Result<T, etcd_client::Error>;

/// Whether etcd refused with this text. Its status codes are too coarse to tell causes apart.
pub(super) fn says(error: &etcd_client::Error, text: &str) -> bool {
    matches!(error, etcd_client::Error::GRpcStatus(status) if status.message().contains(text))
}

/// How long a request may be silent before it is sent again.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    next_member: Duration,
    next_round: Duration,
}

impl Pace {
    pub const PROMPT: Self = Self { next_member: NEXT_MEMBER_DELAY, next_round: NEXT_ROUND_DELAY };
    /// For a request that is real work for etcd, which copies would slow down further.
    pub const HEAVY: Self = Self { next_member: NEXT_ROUND_DELAY, next_round: CALL_TIMEOUT };
    /// For a request that is silent by nature.
    pub const WATCH: Self = Self { next_member: NEXT_MEMBER_DELAY, next_round: CALL_TIMEOUT };
}

pub(super) struct Members {
    url: Url,
    /// One for each endpoint, made at first use.
    clients: Vec<Mutex<Option<Arc<Client>>>>,
    preferred: AtomicUsize,
}

impl Members {
    pub fn new(url: Url) -> Self {
        Self { clients: url.endpoints.iter().map(|_| Mutex::default()).collect(), url, preferred: AtomicUsize::new(0) }
    }

    pub fn unusable(&self, reason: impl Into<String>) -> Error {
        Error::Unusable { store: self.url.to_string(), reason: reason.into() }
    }

    /// The first answer of any member.
    pub async fn ask<T, F>(&self, pace: Pace, request: impl Fn(Arc<Client>) -> F) -> Result<T>
    where
        F: Future<Output = Reply<T>>,
    {
        bounded(self.ask_in_turn(pace, &request)).await
    }

    async fn ask_in_turn<T, F>(&self, pace: Pace, request: &impl Fn(Arc<Client>) -> F) -> Result<T>
    where
        F: Future<Output = Reply<T>>,
    {
        let (first, count) = (self.preferred.load(Ordering::Relaxed), self.clients.len());
        let mut attempts = FuturesUnordered::new();
        let mut sent = 0;
        loop {
            let index = (first + sent) % count;
            attempts.push(async move { (index, self.ask_member(index, request).await) });
            sent += 1;
            let delay = if sent % count == 0 { pace.next_round } else { pace.next_member };
            let again = tokio::time::Instant::now() + delay;
            while let Ok(Some((index, reply))) = tokio::time::timeout_at(again, attempts.next()).await {
                let error = match reply {
                    Ok(answer) => {
                        self.preferred.store(index, Ordering::Relaxed);
                        return Ok(answer);
                    }
                    Err(error) => error,
                };
                if let Some(refusal) = self.refusal(&error) {
                    return Err(refusal);
                } else if sent < count {
                    break;
                } else if attempts.is_empty() {
                    return Err(Error::unavailable(format!(
                        "etcd at {}: {}",
                        self.url.endpoints[index],
                        cause(&error)
                    )));
                }
            }
        }
    }

    /// Asks one member, logging in again if its token is no longer good.
    async fn ask_member<T, F>(&self, index: usize, request: &impl Fn(Arc<Client>) -> F) -> Reply<T>
    where
        F: Future<Output = Reply<T>>,
    {
        const STALE_LOGIN: [&str; 3] = ["invalid auth token", "revision of auth store is old", "user name is empty"];
        let client = self.client(index).await?;
        match request(client.clone()).await {
            Err(error) if self.url.login.is_some() && STALE_LOGIN.iter().any(|text| says(&error, text)) => {
                self.clients[index].lock().await.take_if(|current| Arc::ptr_eq(current, &client));
                request(self.client(index).await?).await
            }
            reply => reply,
        }
    }

    async fn client(&self, index: usize) -> Reply<Arc<Client>> {
        let mut slot = self.clients[index].lock().await;
        match &*slot {
            Some(client) => Ok(client.clone()),
            None => Ok(slot.insert(Arc::new(self.connect(&self.url.endpoints[index]).await?)).clone()),
        }
    }

    async fn connect(&self, endpoint: &str) -> Reply<Client> {
        let options = ConnectOptions::new()
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_keep_alive(PING_INTERVAL, PING_TIMEOUT)
            .with_keep_alive_while_idle(false)
            // A member that is cut off from the others then refuses at once, and cancels its watches.
            .with_require_leader(true);
        if let Some((user, password)) = &self.url.login {
            match self.dial(endpoint, options.clone().with_user(user, password)).await {
                // Servers may be given their login before etcd starts to ask for it.
                Err(error) if says(&error, "authentication is not enabled") => {}
                outcome => return outcome,
            }
        }
        self.dial(endpoint, options).await
    }

    async fn dial(&self, endpoint: &str, options: ConnectOptions) -> Reply<Client> {
        match &self.url.tls {
            Some(settings) => tls::connect(endpoint, settings, options).await,
            None => Client::connect([endpoint], Some(options)).await,
        }
    }

    /// Tells a mistake in the TLS settings from an outage, when no member answers.
    pub async fn check_tls(&self) -> Result<()> {
        let checks = self.url.endpoints.iter().map(|endpoint| tls::mistake(endpoint, self.url.tls.as_ref()));
        let mistake = futures::future::join_all(checks).await.into_iter().flatten().next();
        mistake.map_or(Ok(()), |reason| Err(self.unusable(reason)))
    }

    /// The errors that every member would give.
    fn refusal(&self, error: &etcd_client::Error) -> Option<Error> {
        if says(error, "database space exceeded") {
            Some(Error::unavailable(
                "etcd is out of space (NOSPACE). Run etcdctl compact and etcdctl defrag, or raise \
                 --quota-backend-bytes; then run etcdctl alarm disarm",
            ))
        } else if says(error, "authentication failed") {
            Some(self.unusable("etcd refused the user or the password. Correct them in the URL"))
        } else if says(error, "user name is empty") && self.url.login.is_none() {
            Some(self.unusable("etcd wants a login. Write etcd://USER:PASSWORD@HOST:PORT"))
        } else if says(error, "permission denied") {
            Some(self.unusable(format!("permission denied. Grant the user readwrite on the prefix {}", self.url.root)))
        } else if ["too many operations", "request is too large", "received message larger"]
            .iter()
            .any(|text| says(error, text))
        {
            Some(self.unusable("etcd's limits are below its defaults. Raise --max-txn-ops and --max-request-bytes"))
        } else {
            None
        }
    }
}

/// The innermost cause, since the outer ones say no more than "transport error".
fn cause(error: &etcd_client::Error) -> String {
    let etcd_client::Error::GRpcStatus(status) = error else { return error.to_string() };
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}
