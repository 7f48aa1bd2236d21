//! The cluster under test, and shorthands for the calls that most tests make.

use std::time::Duration;

use metasrv_kv::Store;
use metasrv_proto::v1::catalog_service_client::CatalogServiceClient;
use metasrv_proto::v1::cluster_service_client::ClusterServiceClient;
use metasrv_proto::v1::ddl_service_client::DdlServiceClient;
use metasrv_proto::v1::procedure_service_client::ProcedureServiceClient;
use metasrv_proto::v1::{self, ProcedureState};
use metasrv_types::NodeId;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status, Streaming};

const DEADLINE: Duration = Duration::from_secs(60);
/// Longer than any test, so that a new leader proves a handover and not an expiry.
pub const LEASE_TTL: Duration = Duration::from_secs(600);

/// The first `Some` that `probe` gives.
pub async fn until<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    within(what, async {
        loop {
            match probe().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    })
    .await
}

pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("never happened: {what}"))
}

/// Every message of a stream that ends.
pub async fn drain<T>(opened: Result<Response<Streaming<T>>, Status>) -> Result<Vec<T>, Status> {
    let (mut stream, mut messages) = (opened?.into_inner(), Vec::new());
    while let Some(message) = within("the stream ends", stream.message()).await? {
        messages.push(message);
    }
    Ok(messages)
}

pub async fn next<T>(stream: &mut Streaming<T>) -> T {
    within("the next message", stream.message()).await.unwrap().unwrap()
}

pub fn name(name: &str) -> Option<v1::Name> {
    Some(v1::Name { name: name.to_owned(), ..Default::default() })
}

pub fn waiting() -> Option<v1::SubmitOptions> {
    Some(v1::SubmitOptions { wait: true, wait_timeout: DEADLINE.try_into().ok(), ..Default::default() })
}

pub fn sql(text: &str) -> v1::ExecuteSqlRequest {
    v1::ExecuteSqlRequest { sql: text.to_owned(), options: waiting(), ..Default::default() }
}

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

struct Running {
    shutdown: CancellationToken,
    task: Option<JoinHandle<()>>,
}

impl Running {
    fn spawn<F: Future<Output = ()> + Send + 'static>(run: impl FnOnce(CancellationToken) -> F) -> Self {
        let shutdown = CancellationToken::new();
        Self { task: Some(tokio::spawn(run(shutdown.clone()))), shutdown }
    }

    async fn stop(&mut self) {
        self.shutdown.cancel();
        within("a clean stop", self.task.take().unwrap()).await.unwrap();
    }
}

pub struct Server {
    pub address: String,
    pub http: String,
    pub channel: Channel,
    running: Running,
}

impl Server {
    pub async fn start(store: &Store) -> Self {
        Self::start_on(store, listen().await.0, LEASE_TTL).await
    }

    pub async fn start_on(store: &Store, grpc: TcpListener, lease_ttl: Duration) -> Self {
        Self::start_with(store, grpc, |options| options.lease_ttl = lease_ttl).await
    }

    pub async fn start_with(
        store: &Store,
        grpc: TcpListener,
        adjust: impl FnOnce(&mut metasrv_server::Options),
    ) -> Self {
        let address = grpc.local_addr().unwrap().to_string();
        let (http_listener, http) = listen().await;
        let mut options = metasrv_server::Options { lease_ttl: LEASE_TTL, ..metasrv_server::Options::new(&address) };
        options.ddl.keep_dropped = Duration::ZERO;
        adjust(&mut options);
        let store = store.clone();
        let running = Running::spawn(|shutdown| async {
            metasrv_server::run(store, options, grpc, Some(http_listener), shutdown).await.unwrap();
        });
        let channel = Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy();
        Self { address, http, channel, running }
    }

    pub async fn stop(&mut self) {
        self.running.stop().await;
    }

    pub fn ddl(&self) -> DdlServiceClient<Channel> {
        DdlServiceClient::new(self.channel.clone())
    }

    pub fn procedures(&self) -> ProcedureServiceClient<Channel> {
        ProcedureServiceClient::new(self.channel.clone())
    }

    pub fn catalog(&self) -> CatalogServiceClient<Channel> {
        CatalogServiceClient::new(self.channel.clone())
    }

    pub fn cluster(&self) -> ClusterServiceClient<Channel> {
        ClusterServiceClient::new(self.channel.clone())
    }

    pub async fn execute(&self, request: v1::ExecuteSqlRequest) -> Result<v1::ExecuteResponse, Status> {
        self.ddl().execute_sql(request).await.map(Response::into_inner)
    }

    /// Runs SQL that must succeed.
    pub async fn run(&self, text: &str) -> v1::Procedure {
        let procedure = self.execute(sql(text)).await.unwrap().procedure.unwrap();
        assert_eq!(procedure.state(), ProcedureState::Done, "{procedure:?}");
        procedure
    }

    /// Submits SQL, and returns its procedure's id without waiting.
    pub async fn submit(&self, text: &str) -> String {
        self.execute(v1::ExecuteSqlRequest { options: None, ..sql(text) }).await.unwrap().procedure.unwrap().id
    }

    pub async fn procedure(&self, id: &str) -> v1::Procedure {
        let request = v1::GetProcedureRequest { id: id.to_owned() };
        self.procedures().get_procedure(request).await.unwrap().into_inner().procedure.unwrap()
    }

    pub async fn await_state(&self, id: &str, state: ProcedureState) -> v1::Procedure {
        until(state.name(), async || Some(self.procedure(id).await).filter(|procedure| procedure.state() == state))
            .await
    }

    pub async fn table(&self, table: &str) -> Result<v1::GetTableResponse, Status> {
        self.catalog().get_table(v1::GetTableRequest { name: name(table) }).await.map(Response::into_inner)
    }

    pub async fn table_names(&self) -> Vec<String> {
        let pages = drain(self.catalog().list_tables(v1::ListTablesRequest::default()).await).await.unwrap();
        pages.into_iter().flat_map(|page| page.tables).map(|table| table.name.unwrap().name).collect()
    }

    pub async fn nodes(&self) -> Result<Vec<v1::Node>, Status> {
        Ok(self.cluster().list_nodes(v1::ListNodesRequest::default()).await?.into_inner().nodes)
    }

    pub async fn await_leading(&self) {
        until("the server leads", async || self.nodes().await.ok()).await;
    }

    pub async fn leader(&self) -> v1::Leader {
        until("a leader", async || self.cluster().get_leader(v1::GetLeaderRequest {}).await.ok()?.into_inner().leader)
            .await
    }
}

/// Servers on one store, of which the first leads at the start, and datanode 1.
pub struct Cluster {
    pub servers: Vec<Server>,
    pub folder: TempDir,
    node: Option<Running>,
}

impl Cluster {
    pub async fn start(servers: usize) -> Self {
        let store = Store::memory();
        let mut cluster = Self { servers: Vec::new(), folder: tempfile::tempdir().unwrap(), node: None };
        for _ in 0..servers {
            cluster.servers.push(Server::start(&store).await);
            cluster.servers[0].await_leading().await;
        }
        cluster.start_node().await;
        cluster
    }

    /// Starts the datanode on its old data and a new port.
    pub async fn start_node(&mut self) {
        let (listener, address) = listen().await;
        let options = metasrv_datanode::Options {
            node: NodeId(1),
            engine: format!("sqlite:{}", self.folder.path().display()),
            servers: self.servers.iter().map(|server| server.address.clone()).collect(),
            advertise: address.clone(),
            folders: Default::default(),
        };
        self.node =
            Some(Running::spawn(|stop| async { metasrv_datanode::run(options, listener, stop).await.unwrap() }));
        until("the datanode registers", async || {
            for server in &self.servers {
                if server
                    .nodes()
                    .await
                    .is_ok_and(|nodes| nodes.iter().any(|node| node.alive && node.address == address))
                {
                    return Some(());
                }
            }
            None
        })
        .await;
    }

    pub async fn stop_node(&mut self) {
        self.node.take().unwrap().stop().await;
    }

    /// Leaves an ALTER of table `t` retrying, until the datanode is started again.
    pub async fn stall(&mut self) -> String {
        self.servers[0].run("CREATE TABLE t (id int PRIMARY KEY)").await;
        self.stop_node().await;
        let id = self.servers[0].submit("ALTER TABLE t ADD note text").await;
        until("the first attempt fails", async || self.servers[0].procedure(&id).await.error).await;
        id
    }
}
