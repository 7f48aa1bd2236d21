//! A server's life: it campaigns, leads until its term ends, and campaigns again.

use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::region::Admission;
use metasrv_ddl::{Error, Heartbeat, Leader, Options, Replica};
use metasrv_kv::testing::{Fault, FaultyBackend};
use metasrv_kv::{Backend, Candidate, Store, Term};
use tokio::time::{Instant, sleep};

use super::datanode::Network;
use super::store::Observed;
use super::{State, World, follower};

pub(crate) const LEASE_TTL: Duration = Duration::from_secs(1);
const RESTART_DELAY: Duration = Duration::from_millis(100);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A lie outlasts its freeze, so that the thawed leader acts on it.
const LIE_AFTER_THAW: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Server {
    term: Option<Term>,
    pub(super) leader: Option<Leader>,
    freeze: Option<Freeze>,
    /// The keys that it read between its last election and serving.
    pub(crate) takeover_keys: u64,
}

#[derive(Clone, Copy)]
struct Freeze {
    until: Instant,
    /// Its renewals seem to succeed, as if its clock stood still. Then only the fences protect.
    lies: bool,
}

impl Server {
    pub(super) fn lies(&self) -> bool {
        self.freeze.is_some_and(|freeze| freeze.lies && Instant::now() < freeze.until + LIE_AFTER_THAW)
    }

    /// What becomes of its calls, if it is frozen.
    pub(super) fn held(&self) -> Option<Fault> {
        let freeze = self.freeze.filter(|freeze| Instant::now() < freeze.until)?;
        let left = freeze.until - Instant::now();
        Some(if freeze.lies { Fault::DelayRequest(left) } else { Fault::Late(left) })
    }
}

impl State {
    pub(crate) fn crash(&mut self, server: usize) {
        self.journal.count("crash");
        self.servers[server].term.iter().for_each(Term::end);
    }

    pub(crate) fn freeze(&mut self, server: usize, duration: Duration, lies: bool) {
        self.journal.count("freeze");
        self.servers[server].freeze = Some(Freeze { until: Instant::now() + duration, lies });
    }
}

pub(crate) async fn serve(world: World, server: usize, memory: Arc<dyn Backend>, options: Options) {
    let observed = Arc::new(Observed { world: world.clone(), server, memory });
    let script = world.clone();
    let store = Store::new(Arc::new(FaultyBackend::new(observed, move |call| script.lock().store_fault(server, call))));
    let candidate = Candidate::new(format!("server-{server}")).lease_ttl(LEASE_TTL);
    let network = Arc::new(Network { world: world.clone(), server });
    loop {
        let mut replica = Replica::default();
        let term = tokio::select! {
            biased;
            term = store.campaign(&candidate) => term.expect("the memory store is usable"),
            never = follower::copy_catalog(&world, &mut replica) => match never {},
            never = follower::suspect_wrongly(&world, &store) => match never {},
        };
        if !world.lock().followers.keep_catalog {
            replica = Replica::default();
        }
        world.lock().servers[server].term = Some(term.clone());
        match Leader::start(term.clone(), network.clone(), options.clone(), replica).await {
            Ok(leader) => {
                world.lock().servers[server].leader = Some(leader);
                world.lock().servers[server].takeover_keys = term.stats().keys_read;
                term.ended().await;
            }
            Err(Error::TermEnded) => {}
            Err(error) => {
                world.lock().journal.violation(format!("server {server} cannot lead: {error}"));
                term.resign().await;
            }
        }
        world.lock().servers[server].leader = None;
        sleep(RESTART_DELAY).await;
    }
}

pub(crate) async fn send_heartbeats(world: World) {
    loop {
        let leader = world.lock().leader().map(|(_, leader)| leader.clone());
        let Some(leader) = leader else {
            sleep(RESTART_DELAY).await;
            continue;
        };
        for node in world.lock().nodes.iter().filter(|node| node.up) {
            tokio::spawn(send_heartbeat(world.clone(), leader.clone(), node.heartbeat()));
        }
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

async fn send_heartbeat(world: World, leader: Leader, heartbeat: Heartbeat) {
    let (id, run) = (heartbeat.node, heartbeat.marks.runs.last().map(|run| (heartbeat.instance.clone(), run.nonce)));
    let answer = leader.heartbeat(heartbeat).await;
    let mut state = world.lock();
    let node = state.node(id);
    let is_sender_gone = !node.up || node.marks.runs.last().map(|run| (node.instance.to_string(), run.nonce)) != run;
    match answer {
        Ok((store, _)) => {
            node.admission.get_or_insert_with(|| Admission::new(leader.cluster_id(), id));
            node.marks.witness(store);
        }
        Err(Error::TermEnded) => {}
        Err(_) if is_sender_gone => {}
        Err(_) if node.is_put_back => node.up = false,
        Err(error) => state.journal.violation(format!("node {id} was turned away: {error}")),
    }
}
