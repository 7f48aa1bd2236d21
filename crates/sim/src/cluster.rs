//! A simulated cluster, as clients, operators and scripts see it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use metasrv_catalog::job::Connection;
use metasrv_catalog::region::EngineKind;
use metasrv_catalog::{Catalog, Table};
use metasrv_ddl::{Error, FleetRequest, Leader, Manner, NodeInfo, Options, Origin, Request, Statement, Transaction};
use metasrv_kv::{Backend, Store};
use metasrv_procedure::{Clock, ProcedureId, ProcedureInfo, State};
use metasrv_types::{DEFAULT_DATABASE, NodeId, QualifiedName, RegionId};
use tokio::time::{Instant, sleep, timeout};

use crate::fleet::FLEET;
use crate::world::{self, Trap, Weather, World};
use crate::{Effect, Followers, Mishap, Model, Refusal, Sabotage};

/// Virtual time after which what has not happened never will.
pub(crate) const PATIENCE: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const SERVERS: usize = 3;

pub struct Setup {
    pub seed: u64,
    pub nodes: u64,
    pub options: Options,
    pub sabotage: Option<Sabotage>,
    pub traced: bool,
}

impl Default for Setup {
    /// Short time-outs and few attempts, so that procedures pause within a short run.
    fn default() -> Self {
        let mut options =
            Options { rewrite_timeout: Duration::from_secs(3), keep_dropped: Duration::ZERO, ..Options::default() };
        options.procedures.max_attempts = 4;
        options.procedures.step_timeout = Duration::from_secs(6);
        Self { seed: 0, nodes: 3, options, sabotage: None, traced: false }
    }
}

/// A request that starts a procedure.
#[derive(Clone, Debug)]
pub enum Ask {
    Sql {
        database: String,
        text: String,
    },
    Repair(QualifiedName),
    ClearPoison {
        key: String,
        force: bool,
    },
    RemoveNode(NodeId),
    RemoveNodeLosingData(NodeId),
    /// `None` is the store.
    Accept(Option<NodeId>),
    Adopt(QualifiedName),
    DropRegions(Vec<RegionId>),
    ResumeJob(QualifiedName),
    Migrate(RegionId, NodeId),
    Drain(NodeId),
    Undrain(NodeId),
    Rebalance,
    /// These three are about the fleet `app`.
    AddShard {
        name: String,
        url: String,
        schema: Option<String>,
    },
    OnFleet(String, Manner),
    RepairFleet,
}

impl From<&str> for Ask {
    fn from(text: &str) -> Self {
        Self::Sql { database: DEFAULT_DATABASE.into(), text: text.into() }
    }
}

impl Ask {
    pub fn repair(table: &str) -> Self {
        Self::Repair(table.parse().expect("the table's name is valid"))
    }

    pub fn clear_poison(key: &str, force: bool) -> Self {
        Self::ClearPoison { key: key.into(), force }
    }

    /// Sends it once.
    pub async fn send(&self, leader: &Leader, request_id: &str) -> Result<ProcedureId, Error> {
        let origin = Origin { request_id: Some(request_id.into()), requester: "sim".into() };
        match self {
            Self::Sql { database, text } => {
                let script = metasrv_sql::parse(text, database);
                assert!(script.problems.is_empty(), "{text}: {:?}", script.problems);
                let transaction = |part: &metasrv_sql::Transaction| {
                    let statements = script.statements[part.statements.clone()].iter();
                    let statements = statements
                        .map(|it| Statement { task: it.task.clone(), line: it.line, settings: it.settings.clone() })
                        .collect();
                    Transaction { statements, sql: part.sql.clone() }
                };
                let transactions = script.transactions.iter().map(transaction).collect();
                leader.submit(Request { transactions, origin, ..Request::default() }).await
            }
            Self::Repair(table) => leader.repair(table.clone(), false, origin).await,
            Self::ClearPoison { key, force } => leader.clear_poison(key, *force, origin).await,
            Self::RemoveNode(node) => leader.remove_node(*node, false, origin).await,
            Self::RemoveNodeLosingData(node) => leader.remove_node(*node, true, origin).await,
            Self::Accept(node) => leader.accept_storage(*node, origin).await,
            Self::Adopt(table) => leader.adopt_table(table.clone(), None, origin).await,
            Self::DropRegions(regions) => leader.drop_regions(regions.clone(), origin).await,
            Self::ResumeJob(job) => leader.resume_job(job.clone(), origin).await,
            Self::Migrate(region, node) => leader.migrate_region(*region, *node, origin).await,
            Self::Drain(node) => leader.drain_node(*node, origin).await,
            Self::Undrain(node) => leader.undrain_node(*node, origin).await,
            Self::Rebalance => leader.rebalance(origin).await,
            Self::AddShard { name, url, schema } => {
                let connection = Connection { url: url.clone(), password_secret: None };
                leader.add_shard(FLEET.into(), name.clone(), connection, schema.clone(), origin).await
            }
            Self::OnFleet(text, manner) => {
                let (script, sql) = metasrv_sql::split_for_shards(text, "").expect("the text is valid");
                let (database, scripts, manner) = (FLEET.into(), vec![script], manner.clone());
                leader.change_fleet(FleetRequest { database, scripts, manner, ..Default::default() }, sql, origin).await
            }
            Self::RepairFleet => leader.repair_fleet(FLEET.into(), false, origin).await,
        }
    }
}

/// Three servers on one store, and their datanodes. Each wait panics if it outlasts ten virtual minutes.
pub struct Cluster {
    pub(crate) world: World,
    requests: Cell<u64>,
    options: Options,
    tasks: RefCell<Vec<tokio::task::JoinHandle<()>>>,
}

impl Drop for Cluster {
    /// Leaders refer to the world, so it would never be freed while it held them.
    fn drop(&mut self) {
        self.stop_servers();
    }
}

impl Cluster {
    pub async fn start() -> Self {
        Self::start_with(Setup::default()).await
    }

    /// Returns once every node has joined.
    pub async fn start_with(Setup { seed, nodes, mut options, sabotage, traced }: Setup) -> Self {
        options.procedures.seed = seed;
        options.procedures.clock = Clock::following_tokio(UNIX_EPOCH + Duration::from_secs(1_800_000_000));
        let world = World::new(seed, SERVERS, nodes, sabotage, traced);
        let cluster = Self { world, requests: Cell::new(0), options, tasks: RefCell::default() };
        cluster.start_servers(&Store::memory().backend());
        cluster.until_nodes_join().await;
        cluster
    }

    pub(crate) fn start_servers(&self, store: &Arc<dyn Backend>) {
        let serve =
            |server| tokio::spawn(world::serve(self.world.clone(), server, store.clone(), self.options.clone()));
        let mut tasks = self.tasks.borrow_mut();
        tasks.extend((0..SERVERS).map(serve));
        tasks.push(tokio::spawn(world::send_heartbeats(self.world.clone())));
    }

    pub(crate) fn stop_servers(&self) {
        self.tasks.take().iter().for_each(|task| task.abort());
        let mut state = self.world.lock();
        for server in 0..SERVERS {
            state.crash(server);
            state.servers[server] = world::Server::default();
        }
    }

    pub async fn until<T>(&self, what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match look().await {
                Some(found) => return found,
                None => assert!(Instant::now() < deadline, "waited in vain for {what}: {:?}", self.violations()),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn until_nodes_join(&self) {
        let joined = || self.world.lock().nodes.iter().all(|node| !node.up || node.admission.is_some());
        self.until("the nodes to join", async || joined().then_some(())).await;
    }

    /// Waits until every job's actor runs, and regions accept it.
    pub async fn until_jobs_run(&self) {
        let run = async || {
            let jobs = self.leader().await.jobs().await.ok()?;
            jobs.iter().all(|job| job.status.is_ok()).then_some(())
        };
        self.until("the jobs to run", run).await;
    }

    pub async fn leader(&self) -> Leader {
        self.until("a leader", async || self.world.lock().leader().map(|(_, leader)| leader.clone())).await
    }

    /// Asks one leader after another, until one answers within its term.
    pub async fn ask<T, E: Into<Error>>(&self, ask: impl AsyncFn(&Leader) -> Result<T, E>) -> Result<T, Error> {
        let answer = async || match timeout(PATIENCE, ask(&self.leader().await)).await.ok()?.map_err(Into::into) {
            Err(Error::TermEnded) => None,
            answer => Some(answer),
        };
        self.until("an answer", answer).await
    }

    pub(crate) fn new_request_id(&self) -> String {
        format!("request-{}", self.requests.replace(self.requests.get() + 1))
    }

    /// Resends under one request id until it is answered.
    pub async fn try_submit(&self, ask: impl Into<Ask>) -> Result<ProcedureId, Error> {
        let (ask, request_id) = (ask.into(), self.new_request_id());
        self.ask(async |leader| ask.send(leader, &request_id).await).await
    }

    pub async fn submit(&self, ask: impl Into<Ask>) -> ProcedureId {
        self.try_submit(ask).await.expect("the request is accepted")
    }

    pub async fn get(&self, id: ProcedureId) -> Arc<ProcedureInfo> {
        self.ask(async |leader| leader.procedures().get(id).await).await.expect("the procedure exists")
    }

    pub async fn wait(&self, id: ProcedureId) -> Arc<ProcedureInfo> {
        self.ask(async |leader| leader.procedures().wait(id).await).await.expect("the procedure exists")
    }

    pub async fn until_state(&self, id: ProcedureId, state: State) -> Arc<ProcedureInfo> {
        self.until(state.as_str(), async || Some(self.get(id).await).filter(|info| info.state == state)).await
    }

    /// Submits and waits for the end, whichever it is.
    pub async fn run(&self, ask: impl Into<Ask>) -> Arc<ProcedureInfo> {
        self.wait(self.submit(ask).await).await
    }

    /// Like [`Self::run`], and the procedure must end `done`.
    pub async fn done(&self, ask: impl Into<Ask>) -> Arc<ProcedureInfo> {
        let info = self.run(ask).await;
        assert_eq!(info.state, State::Done, "{}: {:?}", info.summary, info.error);
        info
    }

    pub fn set_followers(&self, followers: Followers) {
        self.world.lock().followers = followers;
    }

    pub async fn abandon(&self, id: ProcedureId) {
        let abandon = async |leader: &Leader| leader.procedures().abandon(id, "sim", "it is stuck").await;
        self.ask(abandon).await.expect("the procedure is live");
    }

    pub async fn catalog(&self) -> Catalog {
        self.ask(async |leader| leader.read(|catalog, _| catalog.clone())).await.expect("a read needs only a term")
    }

    pub async fn table(&self, name: &str) -> Option<Arc<Table>> {
        self.catalog().await.table(&name.parse().expect("the table's name is valid")).cloned()
    }

    /// The catalog with the rows on the datanodes, without ids or placement.
    pub async fn contents(&self) -> Model {
        let catalog = self.catalog().await;
        Model::observe(&catalog, &self.world.lock().nodes)
    }

    /// Kills the leader, and returns its successor.
    pub async fn fail_over(&self) -> Leader {
        self.leader().await.term().end();
        self.leader().await
    }

    /// The keys that the leader read before it began to serve.
    pub fn takeover_keys(&self) -> u64 {
        let state = self.world.lock();
        state.servers[state.leader().expect("there is a leader").0].takeover_keys
    }

    /// Lets `skip` effects pass, of the kind `on` or of any, and has `mishap` befall the next.
    pub fn set_trap(&self, on: Option<Effect>, skip: usize, mishap: Mishap) {
        self.world.lock().trap = Some(Trap { on, skip, mishap });
    }

    pub fn trap_has_sprung(&self) -> bool {
        self.world.lock().trap.is_none()
    }

    pub async fn until_trap_springs(&self) {
        self.until("the trap to spring", async || self.trap_has_sprung().then_some(())).await;
    }

    /// Makes each call take up to this long.
    pub fn set_latency(&self, max_latency_ms: u64) {
        self.world.lock().weather = Weather { max_latency_ms, ..Weather::default() };
    }

    pub fn set_up(&self, node: NodeId, up: bool) {
        self.world.lock().node(node).up = up;
    }

    /// Takes the node down, and its actors with it.
    pub fn kill(&self, node: NodeId) {
        self.set_up(node, false);
        self.world.lock().node(node).lose_memory();
    }

    /// Takes the node down for good.
    pub fn lose(&self, node: NodeId) {
        self.kill(node);
        self.world.lock().node(node).lost = true;
    }

    pub(crate) async fn nodes(&self) -> Vec<NodeInfo> {
        self.ask(async |leader| leader.nodes()).await.expect("a read needs only a term")
    }

    async fn until_node(&self, node: NodeId, what: &str, holds: impl Fn(&NodeInfo) -> bool) {
        self.until(what, async || self.nodes().await.into_iter().find(|it| it.id == node && holds(it))).await;
    }

    pub async fn until_silent(&self, node: NodeId) {
        self.until_node(node, "a node's silence", |node| !node.alive).await;
    }

    /// Changes the engine that the node claims to have.
    pub async fn set_engine(&self, node: NodeId, engine: EngineKind) {
        self.world.lock().node(node).engine = engine;
        self.until_node(node, "a heartbeat", |node| node.engine == engine).await;
    }

    /// Has the node say that it runs no stream jobs.
    pub async fn deny_jobs(&self, node: NodeId) {
        self.world.lock().node(node).runs_jobs = false;
        // Both travel in one heartbeat, and only the engine is listed.
        self.set_engine(node, EngineKind::Sqlite).await;
    }

    /// Has the node say that it takes only one step in a change.
    pub async fn deny_steps(&self, node: NodeId) {
        self.world.lock().node(node).runs_steps = false;
        self.set_engine(node, EngineKind::Sqlite).await;
    }

    pub fn set_can_move(&self, node: NodeId, can: bool) {
        self.world.lock().node(node).moves.unsupported = !can;
    }

    pub async fn drained(&self) -> Vec<NodeId> {
        self.nodes().await.iter().filter(|node| node.drained).map(|node| node.id).collect()
    }

    /// The nodes that would take a write to the region.
    pub fn owners(&self, region: RegionId) -> Vec<NodeId> {
        self.world.lock().nodes.iter().filter(|node| node.serves(region)).map(|node| node.id).collect()
    }

    /// The replication slots at the source.
    pub fn slots(&self) -> Vec<String> {
        self.world.lock().slots.iter().cloned().collect()
    }

    /// What is wrong with the jobs just now.
    pub async fn job_faults(&self) -> Vec<String> {
        let catalog = self.catalog().await;
        crate::check::job_faults(&catalog, &mut self.world.lock(), &[])
    }

    pub fn set_refusal(&self, node: NodeId, refusal: Option<Refusal>) {
        self.world.lock().node(node).refusal = refusal;
    }

    pub fn swap_addresses(&self, one: NodeId, other: NodeId) {
        let mut state = self.world.lock();
        let address = state.node(one).address.clone();
        state.node(one).address = std::mem::replace(&mut state.node(other).address, address);
    }

    /// Starts the node on empty storage, and returns the rows that are lost.
    pub async fn replace_node(&self, node: NodeId) -> Vec<i64> {
        let lost = self.world.lock().node(node).replace();
        self.until_nodes_join().await;
        lost
    }

    /// How many regions the node holds, whether or not the catalog knows them.
    pub fn regions_on(&self, node: NodeId) -> usize {
        self.world.lock().node(node).entries.values().filter(|entry| entry.state.is_some()).count()
    }

    /// How often something, such as `datanode WrongNode` or `commit fenced`, has happened.
    pub fn count(&self, what: &str) -> u64 {
        self.world.lock().journal.coverage.get(what).copied().unwrap_or(0)
    }

    /// What has gone wrong so far.
    pub fn violations(&self) -> Vec<String> {
        self.world.lock().journal.violations.clone()
    }

    /// Lets every late call arrive. Then the catalog must equal the datanodes, with nothing live and nothing leaked.
    pub async fn assert_clean(&self) {
        sleep(crate::simulation::LONGEST_DELAY).await;
        self.until_jobs_run().await;
        crate::check::at_rest(self).await;
        assert_eq!(self.violations(), Vec::<String>::new());
    }
}
