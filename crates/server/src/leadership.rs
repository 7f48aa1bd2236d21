//! This server's part in the cluster, as the election loop sets it and as requests see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metasrv_kv::{Store, Term};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::console::Chart;
use crate::limits::{LEADER_LOOKUP_INTERVAL, StreamLimits, TAKEOVER_WAIT};

/// All that belongs to one term. Whoever holds it must let go when the term ends.
pub(crate) struct LeaderServices {
    pub term: Term,
    pub leader: metasrv_ddl::Leader,
    pub chart: Arc<Chart>,
    /// Tells the election loop that the term was given up, not lost.
    pub resigned: CancellationToken,
    pub streams: StreamLimits,
    /// A permit for each watch that may yet be opened.
    pub watchers: Arc<Semaphore>,
}

impl LeaderServices {
    pub fn new(
        leader: metasrv_ddl::Leader,
        chart: Arc<Chart>,
        resigned: CancellationToken,
        streams: StreamLimits,
    ) -> Self {
        let watchers = Arc::new(Semaphore::new(streams.max_watchers));
        Self { term: leader.term().clone(), leader, chart, resigned, streams, watchers }
    }
}

#[derive(Clone)]
pub(crate) enum Role {
    Candidate,
    /// Elected, and loading the catalog.
    TakingOver,
    Leader(Arc<LeaderServices>),
    Stopped,
}

/// Where requests should go.
pub(crate) enum Location {
    Here(Arc<LeaderServices>),
    Elsewhere(metasrv_kv::Leader),
    Unknown,
}

pub(crate) struct Leadership {
    store: Store,
    address: String,
    role: watch::Sender<Role>,
    /// The last term that this server won.
    own_term: AtomicU64,
    last_lookup: Mutex<Option<(Instant, Option<metasrv_kv::Leader>)>>,
}

impl Leadership {
    pub fn new(store: Store, address: String) -> Self {
        Self {
            store,
            address,
            role: watch::Sender::new(Role::Candidate),
            own_term: AtomicU64::new(0),
            last_lookup: Mutex::default(),
        }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Why this server's campaign fails, if it does.
    pub fn trouble(&self) -> Option<String> {
        self.store.trouble()
    }

    pub fn role(&self) -> Role {
        self.role.borrow().clone()
    }

    pub fn set_role(&self, role: Role) {
        self.role.send_replace(role);
    }

    pub fn take_over(&self, term: &Term) {
        self.own_term.store(term.number(), Relaxed);
        self.set_role(Role::TakingOver);
    }

    pub fn watch_role(&self) -> watch::Receiver<Role> {
        self.role.subscribe()
    }

    /// The current term, if this server leads. The lease is checked, since a process that was frozen has not yet
    /// heard that its term ended.
    pub fn services(&self) -> Option<Arc<LeaderServices>> {
        match self.role() {
            Role::Leader(services) if services.term.is_current() => Some(services),
            _ => None,
        }
    }

    /// Finds the leader, waiting briefly if there is none or if this server is taking over.
    pub async fn locate(&self) -> Location {
        if let Some(services) = self.services() {
            return Location::Here(services);
        }
        timeout(TAKEOVER_WAIT, self.await_leader()).await.unwrap_or(Location::Unknown)
    }

    async fn await_leader(&self) -> Location {
        let mut roles = self.watch_role();
        loop {
            let role = roles.borrow_and_update().clone();
            let may_be_elsewhere = match role {
                Role::Leader(services) if services.term.is_current() => return Location::Here(services),
                Role::Stopped => return Location::Unknown,
                Role::TakingOver => false,
                Role::Leader(_) | Role::Candidate => true,
            };
            tokio::select! {
                _ = roles.changed() => {}
                leader = self.await_other_leader(), if may_be_elsewhere => return Location::Elsewhere(leader),
            }
        }
    }

    /// Waits until another server leads, in a term later than any of this one's.
    pub async fn await_other_leader(&self) -> metasrv_kv::Leader {
        loop {
            // If the store names this server, that is an ended term or an earlier process whose lease is running out.
            match self.look_up_leader().await {
                Some(leader) if leader.address != self.address && leader.term > self.own_term.load(Relaxed) => {
                    return leader;
                }
                _ => tokio::time::sleep(LEADER_LOOKUP_INTERVAL).await,
            }
        }
    }

    async fn look_up_leader(&self) -> Option<metasrv_kv::Leader> {
        let mut last = self.last_lookup.lock().await;
        match &*last {
            Some((at, leader)) if at.elapsed() < LEADER_LOOKUP_INTERVAL => leader.clone(),
            _ => {
                let leader = self.store.leader().await.ok().flatten();
                *last = Some((Instant::now(), leader.clone()));
                leader
            }
        }
    }
}
