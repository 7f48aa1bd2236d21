//! The cluster under chaos, and what is done to it.

use std::time::Duration;

use fastrand::Rng;
use metasrv_testing::{Etcd, EtcdOptions, PATIENCE, Postgres, Proxy, until};

use crate::harness::Cluster;

/// Longer than the lease of 2 seconds, so that a server loses its term.
const LONG_FAULT_MILLIS: std::ops::Range<u64> = 2_400..3_000;
const SHORT_FAULT_MILLIS: std::ops::Range<u64> = 200..1_500;
const QUOTA_BYTES: u64 = 16 << 20;
/// Room for the history that a longer run keeps.
const QUOTA_BYTES_PER_SECOND: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillLeader,
    FreezeLeader,
    /// The leader's transactions reach the store late or never, or apply without an answer.
    CutLeaderFromStore,
    /// The same for what clients and datanodes send to the leader.
    CutLeaderFromClients,
    KillNode,
    FreezeNode,
    CutNode,
    KillEtcdLeader,
    FreezeEtcdLeader,
    LoseQuorum,
    FillQuota,
}

impl Fault {
    pub const ALL: [Self; 11] = [
        Self::KillLeader,
        Self::FreezeLeader,
        Self::CutLeaderFromStore,
        Self::CutLeaderFromClients,
        Self::KillNode,
        Self::FreezeNode,
        Self::CutNode,
        Self::KillEtcdLeader,
        Self::FreezeEtcdLeader,
        Self::LoseQuorum,
        Self::FillQuota,
    ];

    /// Up to three faults at once. Filling the quota needs a sound etcd, so it comes first.
    pub fn draw(random: &mut Rng) -> Vec<Self> {
        let count = random.usize(1..=3);
        let mut faults = random.choose_multiple(Self::ALL, count);
        faults.sort_by_key(|fault| *fault != Self::FillQuota);
        faults
    }

    fn ends_a_term(self) -> bool {
        matches!(self, Self::KillLeader | Self::FreezeLeader | Self::CutLeaderFromStore | Self::LoseQuorum)
    }
}

pub struct Rig {
    pub cluster: Cluster,
    /// For each server, its own way to each member of the store.
    links: Vec<Vec<Proxy>>,
    store: Store,
}

/// PostgreSQL has one member and no quota, so it is killed for each fault of etcd's.
enum Store {
    Etcd(Etcd),
    Postgres(Box<Postgres>),
}

impl Rig {
    pub fn on_etcd(length: Duration) -> Self {
        let quota_bytes = Some(QUOTA_BYTES + length.as_secs() * QUOTA_BYTES_PER_SECOND);
        let etcd = Etcd::with(&EtcdOptions { members: 3, quota_bytes, ..EtcdOptions::default() });
        let links: Vec<Vec<Proxy>> =
            (0..3).map(|_| etcd.addresses().iter().map(|address| Proxy::start(address)).collect()).collect();
        let url = |links: &Vec<Proxy>| format!("etcd://{}", Vec::from_iter(links.iter().map(Proxy::address)).join(","));
        Self::start(links.iter().map(url).collect(), links, Store::Etcd(etcd))
    }

    pub fn on_postgres(_length: Duration) -> Self {
        let postgres = Postgres::start();
        let url = postgres.url(&postgres.create_database());
        let links: Vec<_> = (0..3).map(|_| vec![Proxy::start(postgres.address())]).collect();
        let urls = links.iter().map(|links| url.replace(postgres.address(), links[0].address())).collect();
        Self::start(urls, links, Store::Postgres(postgres.into()))
    }

    fn start(urls: Vec<String>, links: Vec<Vec<Proxy>>, store: Store) -> Self {
        let builder = Cluster::builder().stores(urls).proxied();
        Self { cluster: builder.server_flags(&["--history-count", "1000000"]).start(), links, store }
    }

    /// Brings the faults about, leaves them for a while, and heals them.
    pub fn suffer(&mut self, faults: &[Fault], random: &mut Rng) {
        let address = self.cluster.leader().address.clone();
        let leader = self.cluster.servers.iter().position(|server| server.address == address).unwrap();
        let etcd_leader = if let Store::Etcd(etcd) = &mut self.store { etcd.leader() } else { 0 };
        for fault in faults {
            self.inject(*fault, leader, etcd_leader, random);
        }
        let lasts_long = faults.iter().any(|fault| fault.ends_a_term()) || random.u8(..4) == 0;
        let millis = random.u64(if lasts_long { LONG_FAULT_MILLIS } else { SHORT_FAULT_MILLIS });
        std::thread::sleep(Duration::from_millis(millis));
        self.heal(faults, random.bool());
    }

    fn inject(&mut self, fault: Fault, leader: usize, etcd_leader: usize, random: &mut Rng) {
        let node = random.u64(1..=3);
        let cut = [Proxy::black_hole, Proxy::hold_replies, Proxy::refuse][random.usize(..3)];
        match fault {
            Fault::KillLeader => self.cluster.servers[leader].kill(),
            Fault::FreezeLeader => self.cluster.servers[leader].freeze(),
            Fault::CutLeaderFromStore => self.links[leader].iter().for_each(cut),
            Fault::CutLeaderFromClients => cut(self.cluster.servers[leader].proxy()),
            Fault::KillNode => self.cluster.node(node).kill(),
            Fault::FreezeNode => self.cluster.node(node).freeze(),
            Fault::CutNode => cut(self.cluster.node(node).proxy()),
            _ => match &mut self.store {
                Store::Postgres(postgres) => postgres.stop(),
                Store::Etcd(etcd) if fault == Fault::KillEtcdLeader => etcd.member(etcd_leader).kill(),
                Store::Etcd(etcd) if fault == Fault::FreezeEtcdLeader => etcd.member(etcd_leader).freeze(),
                Store::Etcd(etcd) if fault == Fault::LoseQuorum => {
                    let survivor = random.usize(..3);
                    (0..3).filter(|member| *member != survivor).for_each(|member| etcd.member(member).kill());
                }
                Store::Etcd(etcd) => {
                    etcd.fill_quota();
                    let servers = &self.cluster.servers;
                    until(PATIENCE, || servers.iter().any(|server| server.http_get("/ready").contains("NOSPACE")));
                }
            },
        }
    }

    /// What a proxy holds is lost, or else arrives late.
    fn heal(&mut self, faults: &[Fault], lose_held: bool) {
        let members = self.cluster.servers.iter().chain(&self.cluster.nodes);
        for proxy in self.links.iter().flatten().chain(members.map(|member| member.proxy())) {
            if lose_held {
                proxy.cut();
            }
            proxy.heal();
        }
        match &mut self.store {
            Store::Postgres(postgres) if postgres.try_sql("postgres", "SELECT").is_err() => postgres.restart(),
            Store::Postgres(_) => {}
            Store::Etcd(etcd) => {
                for index in 0..3 {
                    let member = etcd.member(index);
                    member.thaw();
                    if !member.is_running() {
                        member.restart();
                    }
                }
                etcd.wait_until_ready();
                if faults.contains(&Fault::FillQuota) {
                    etcd.free_space();
                }
            }
        }
        let killed = |fault| usize::from(faults.contains(&fault));
        for (members, killed) in
            [(&mut self.cluster.servers, killed(Fault::KillLeader)), (&mut self.cluster.nodes, killed(Fault::KillNode))]
        {
            let ended: Vec<_> = members.iter_mut().filter_map(|member| member.exit_status()).collect();
            assert_eq!(ended.len(), killed, "a server or a datanode ended by itself: {ended:?}");
        }
        self.cluster.heal();
    }
}
