//! Finds the leader. Every member is asked at once, and only one that itself answers as the leader is believed:
//! followers go on pointing to a frozen leader until its lease ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use metasrv_net::{Channel, Connector, is_denial};
use metasrv_proto::status::{is_not_leader, leader_address};
use metasrv_proto::v1::ListNodesRequest;
use metasrv_proto::v1::cluster_service_client::ClusterServiceClient;
use parking_lot::Mutex;
use tonic::Status;
use tonic::transport::Endpoint;

use crate::connect::{Backoff, endpoint, normalize};
use crate::error::{Error, Result, describe};
use crate::limits::{MAX_LEARNED_MEMBERS, PROBE_TIMEOUT, SERVER_PING_INTERVAL, SERVER_PING_TIMEOUT};

/// One metadata server.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) address: String,
    endpoint: Endpoint,
    channel: Mutex<Option<Channel>>,
    last_answer: Mutex<String>,
}

impl Member {
    fn new(address: &str) -> Result<Arc<Self>> {
        Ok(Self::at(address, endpoint(address, SERVER_PING_INTERVAL, SERVER_PING_TIMEOUT)?))
    }

    fn at(address: &str, endpoint: Endpoint) -> Arc<Self> {
        let last_answer = Mutex::new("no answer".to_owned());
        Arc::new(Self { address: address.to_owned(), endpoint, channel: Mutex::new(None), last_answer })
    }

    /// Made at first use, because a channel needs a runtime.
    pub(crate) fn channel(&self, connector: &Connector) -> Channel {
        self.channel.lock().get_or_insert_with(|| connector.channel(self.endpoint.clone())).clone()
    }
}

enum Probe {
    Leads,
    PointsTo(String),
    /// It is up, and knows of no leader.
    Waits,
    /// It does not accept this client, or this client does not accept it.
    Denies(Status),
    Nothing,
}

/// The denial that ends a search, given every member's last answer. A single member may be set up wrongly, so its
/// denial counts only if the others name it as the leader.
fn denial(answers: &HashMap<String, Probe>) -> Option<Error> {
    let denial_by = |address: &str| match answers.get(address) {
        Some(Probe::Denies(status)) => Some(Error::denied(address, status)),
        _ => None,
    };
    let has_hope = answers.values().any(|answer| match answer {
        Probe::PointsTo(leader) => denial_by(normalize(leader)).is_none(),
        Probe::Leads | Probe::Waits => true,
        Probe::Denies(_) | Probe::Nothing => false,
    });
    if has_hope { None } else { answers.keys().find_map(|address| denial_by(address)) }
}

/// The members that a client knows, and which of them leads.
#[derive(Debug)]
pub(crate) struct Members {
    /// The given members come first, and are never forgotten.
    known: Mutex<Vec<Arc<Member>>>,
    given: usize,
    leader: Mutex<Option<Arc<Member>>>,
    /// Held during a search, so that many waiting calls cost the cluster no more than one.
    searching: tokio::sync::Mutex<()>,
    contacted: AtomicBool,
    pub(crate) connector: Connector,
}

impl Members {
    pub(crate) fn new(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mut known = Vec::new();
        for list in addresses {
            for address in list.as_ref().split(',').map(normalize).filter(|address| !address.is_empty()) {
                known.push(Member::new(address)?);
            }
        }
        if known.is_empty() {
            return Err(Error::InvalidAddress { address: String::new(), reason: "give at least one HOST:PORT".into() });
        }
        Ok(Self::of(known, Connector::default()))
    }

    /// The given members, with no connection made yet.
    pub(crate) fn through(&self, connector: Connector) -> Self {
        let known = self.known.lock();
        let afresh = |member: &Arc<Member>| Member::at(&member.address, member.endpoint.clone());
        Self::of(known[..self.given].iter().map(afresh).collect(), connector)
    }

    fn of(known: Vec<Arc<Member>>, connector: Connector) -> Self {
        Self {
            given: known.len(),
            known: Mutex::new(known),
            leader: Mutex::new(None),
            searching: tokio::sync::Mutex::new(()),
            contacted: AtomicBool::new(false),
            connector,
        }
    }

    /// Whether any member has ever answered.
    pub(crate) fn contacted(&self) -> bool {
        self.contacted.load(Ordering::Relaxed)
    }

    pub(crate) fn current(&self) -> Option<Arc<Member>> {
        self.leader.lock().clone()
    }

    /// Stops believing that `member` leads.
    pub(crate) fn forget_leader(&self, member: &Arc<Member>, answer: String) {
        *member.last_answer.lock() = answer;
        self.leader.lock().take_if(|leader| Arc::ptr_eq(leader, member));
    }

    /// What each member last said.
    pub(crate) fn answers(&self) -> String {
        let known = self.known.lock();
        let answers = known.iter().map(|member| format!("{}: {}", member.address, member.last_answer.lock()));
        answers.collect::<Vec<_>>().join("; ")
    }

    /// Searches until a leader answers, or it is clear that none will accept this client. Cancel-safe.
    pub(crate) async fn find(&self) -> Result<Arc<Member>> {
        let _searching = self.searching.lock().await;
        if let Some(leader) = self.current() {
            return Ok(leader);
        }
        let ask = |member: Arc<Member>, backoff: Option<Backoff>| async move {
            let backoff = match backoff {
                None => Backoff::new(),
                Some(mut backoff) => {
                    backoff.pause().await;
                    backoff
                }
            };
            (self.probe(&member).await, member, backoff)
        };
        let known = self.known.lock().clone();
        let mut asking: FuturesUnordered<_> = known.into_iter().map(|member| ask(member, None)).collect();
        let mut answers = HashMap::new();
        loop {
            let Some((answer, member, backoff)) = asking.next().await else {
                unreachable!("a given member is always asked again")
            };
            match &answer {
                Probe::Leads => return Ok(self.leader.lock().insert(member).clone()),
                Probe::PointsTo(address) => asking.extend(self.learn(address).map(|member| ask(member, None))),
                Probe::Waits | Probe::Denies(_) | Probe::Nothing => {}
            }
            answers.insert(member.address.clone(), answer);
            let known = self.known.lock();
            answers.retain(|address, _| known.iter().any(|known| known.address == *address));
            if known.iter().all(|known| answers.contains_key(&known.address))
                && let Some(denial) = denial(&answers)
            {
                return Err(denial);
            }
            if known.iter().any(|known| Arc::ptr_eq(known, &member)) {
                asking.push(ask(member, Some(backoff)));
            }
        }
    }

    /// Listing the nodes is cheap, and only a leader that is ready to serve does it.
    async fn probe(&self, member: &Member) -> Probe {
        let mut service = ClusterServiceClient::new(member.channel(&self.connector));
        let Ok(answer) = tokio::time::timeout(PROBE_TIMEOUT, service.list_nodes(ListNodesRequest::default())).await
        else {
            *member.last_answer.lock() = "no answer".to_owned();
            return Probe::Nothing;
        };
        self.contacted.fetch_or(answer.as_ref().err().is_none_or(is_not_leader), Ordering::Relaxed);
        let Err(status) = answer else { return Probe::Leads };
        *member.last_answer.lock() = describe(&status);
        match leader_address(&status) {
            Some(address) => Probe::PointsTo(address.to_owned()),
            None if is_not_leader(&status) => Probe::Waits,
            None if is_denial(&status) => Probe::Denies(status),
            None => Probe::Nothing,
        }
    }

    /// Returns the member if it is new.
    fn learn(&self, address: &str) -> Option<Arc<Member>> {
        let (address, mut known) = (normalize(address), self.known.lock());
        if known.iter().any(|member| member.address == address) {
            return None;
        }
        let member = Member::new(address).ok()?;
        if known.len() == self.given + MAX_LEARNED_MEMBERS {
            known.remove(self.given);
        }
        known.push(member.clone());
        Some(member)
    }
}
