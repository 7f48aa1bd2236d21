//! One datanode, and just enough of a leader and a client to drive it. Most tests have one table, `t`.

use std::path::PathBuf;
use std::sync::Arc;

use futures::TryStreamExt;
use metasrv_catalog::region::*;
use metasrv_catalog::*;
use metasrv_datanode::{Datanode, Error};
use metasrv_plan::*;
use metasrv_proto::v1;
use metasrv_proto::v1::region_service_client::RegionServiceClient;
use metasrv_testing::Postgres;
use metasrv_types::*;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::transport::Channel;

pub const CLUSTER: &str = "test";
pub const NODE: NodeId = NodeId(1);

pub enum Storage {
    Sqlite(TempDir),
    Postgres { server: Arc<Postgres>, database: String, url: String },
}

pub struct Rig {
    pub client: RegionServiceClient<Channel>,
    pub node: Datanode,
    pub address: String,
    running: Option<(CancellationToken, JoinHandle<Result<(), Error>>)>,
    pub storage: Storage,
    pub leader: Leader,
}

#[derive(Clone)]
pub struct Leader {
    catalog: Catalog,
    environment: ScratchEnvironment,
    pub fence: Fence,
    pub floor: Fence,
}

/// A statement that has been planned.
#[derive(Clone)]
pub struct Planned {
    pub id: String,
    change: Change,
}

impl Planned {
    pub fn regions(&self) -> Vec<RegionId> {
        self.change.regions.iter().flat_map(|work| &work.routes).map(|route| route.region).collect()
    }
}

impl Storage {
    pub fn engine(&self) -> String {
        match self {
            Self::Sqlite(folder) => format!("sqlite:{}", folder.path().display()),
            Self::Postgres { url, .. } => url.clone(),
        }
    }
}

impl Rig {
    pub async fn sqlite() -> Self {
        Self::on(Storage::Sqlite(TempDir::new().unwrap())).await
    }

    pub async fn postgres() -> Self {
        let server = Postgres::shared();
        let database = server.create_database();
        Self::on(Storage::Postgres { url: server.url(&database), server, database }).await
    }

    pub async fn on(storage: Storage) -> Self {
        let kind = if matches!(storage, Storage::Sqlite(_)) { EngineKind::Sqlite } else { EngineKind::Postgres };
        let mut environment = ScratchEnvironment::new(1, vec![(NODE, kind)]);
        let mut catalog = Catalog::default();
        bootstrap(&mut environment).iter().for_each(|edit| catalog.apply(edit));
        let leader = Leader { catalog, environment, fence: Fence { term: 1, sequence: 0 }, floor: Fence::default() };
        let (client, node, address, running) = start(&storage).await;
        Self { client, node, address, running: Some(running), storage, leader }
    }

    pub async fn stop(&mut self) {
        if let Some((shutdown, task)) = self.running.take() {
            shutdown.cancel();
            task.await.unwrap().unwrap();
        }
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        let (client, node, address, running) = start(&self.storage).await;
        (self.client, self.node, self.address, self.running) = (client, node, address, Some(running));
    }

    pub fn is_sqlite(&self) -> bool {
        matches!(self.storage, Storage::Sqlite(_))
    }

    pub fn table(&self) -> Arc<Table> {
        self.leader.catalog.table(&"default.public.t".parse().unwrap()).unwrap().clone()
    }

    pub fn region(&self) -> RegionId {
        self.table().routes[0].region
    }

    pub fn folder(&self) -> PathBuf {
        let Storage::Sqlite(folder) = &self.storage else { panic!("not a SQLite node") };
        folder.path().to_owned()
    }

    pub fn file(&self) -> PathBuf {
        self.folder().join(format!("regions/{}.db", self.table().hosts().first().unwrap_or(&self.region())))
    }

    /// Runs SQL in the engine, behind the node's back. `{t}` is the region's table and `{id}` the region's id.
    #[track_caller]
    pub fn behind_its_back(&self, sql: &str) -> String {
        let in_file = || match self.table() {
            table if table.physical.is_some() => format!("logical_{}", table.id),
            _ => "data".to_owned(),
        };
        let sql = match self.is_sqlite() && sql.contains("{t}") {
            true => sql.replace("{t}", &in_file()),
            false => sql.replace("{t}", "metasrv_1.r{id}"),
        };
        let sql = if sql.contains("{id}") { sql.replace("{id}", &self.region().to_string()) } else { sql };
        match &self.storage {
            Storage::Postgres { server, database, .. } => {
                server.sql(database, &format!("{} {sql}", Postgres::AS_DATANODE)).trim().to_owned()
            }
            Storage::Sqlite(_) => {
                let connection = rusqlite::Connection::open(self.file()).unwrap();
                if sql.starts_with("SELECT") {
                    return connection.query_row(&format!("SELECT '' || ({sql})"), [], |row| row.get(0)).unwrap();
                }
                connection.execute_batch(&sql).map(|()| String::new()).unwrap()
            }
        }
    }

    /// Lets the planner put here what it now keeps on PostgreSQL, as an earlier release did.
    pub fn plan_as_for_postgres(&mut self) {
        self.leader.environment = ScratchEnvironment::after(&self.leader.catalog, vec![(NODE, EngineKind::Postgres)]);
    }

    pub fn plan(&mut self, sql: &str) -> Planned {
        self.try_plan(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    pub fn try_plan(&mut self, sql: &str) -> Result<Planned, PlanError> {
        let mut script = metasrv_sql::parse(sql, "default");
        assert!(script.problems.is_empty() && script.statements.len() == 1, "{sql}: {:?}", script.problems);
        let Leader { catalog, environment, fence, .. } = &mut self.leader;
        let change = plan(catalog, &script.statements.remove(0).task, environment);
        fence.sequence += 1;
        Ok(Planned { id: format!("change {fence}"), change: change? })
    }

    pub fn commit(&mut self, planned: &Planned) {
        self.leader.environment.apply(&mut self.leader.catalog, &planned.change);
    }

    /// A call under the next fence. Serial fills start at 1.
    pub fn call(&mut self, change_id: &str, action: RegionAction, regions: &[RegionId]) -> RegionCall {
        self.leader.fence.sequence += 1;
        let fills = if let RegionAction::Apply(change) = &action { change.serial_fills().count() } else { 0 };
        let catalog = &self.leader.catalog;
        let target = |&region: &RegionId| {
            let host = catalog.table_by_region(region).and_then(|table| table.host_of(region));
            let host = host.filter(|_| matches!(action, RegionAction::Mend(_)));
            RegionTarget { region, first_values: vec![1; fills], host }
        };
        let regions = regions.iter().map(target).collect();
        RegionCall {
            cluster_id: CLUSTER.to_owned(),
            node: NODE,
            fence: self.leader.fence,
            floor: self.leader.floor,
            change_id: change_id.to_owned(),
            action,
            regions,
            in_slices: false,
        }
    }

    /// The calls of a statement, with `alter` choosing between `Prepare` and `Apply`.
    pub fn calls(&mut self, planned: &Planned, alter: fn(Arc<RegionChange>) -> RegionAction) -> Vec<RegionCall> {
        let call = |work: &RegionWork| {
            let action = match &work.action {
                WorkAction::Create(id) => {
                    RegionAction::Create(planned.change.table(*id).unwrap().region_schema().into())
                }
                WorkAction::CreateAs(table) => RegionAction::Create(table.region_schema().into()),
                WorkAction::Drop => RegionAction::Drop,
                WorkAction::Alter(change) => alter(change.clone()),
            };
            let regions: Vec<_> = work.routes.iter().map(|route| route.region).collect();
            let mut call = self.call(&planned.id, action, &regions);
            if let WorkAction::Create(id) = work.action {
                let hosts = planned.change.table(id).unwrap().hosts();
                call.regions.iter_mut().zip(hosts).for_each(|(target, host)| target.host = Some(*host));
            }
            call
        };
        planned.change.regions.iter().map(call).collect()
    }

    /// The first error, or else the sum of the rows reported.
    pub async fn send(&self, calls: &[RegionCall]) -> Result<u64, RegionError> {
        let request = v1::ExecuteCallsRequest { calls: calls.iter().map(Into::into).collect() };
        let responses = self.client.clone().execute(request).await.unwrap().into_inner();
        let responses: Vec<_> = responses.try_collect().await.unwrap();
        let results: Vec<_> = responses.into_iter().flat_map(|response| response.results).collect();
        assert_eq!(results.len(), calls.len());
        let mut rows = 0;
        for result in results {
            let regions = calls[result.call as usize].regions.len();
            let outcomes = result.into_outcomes()?;
            assert_eq!(outcomes.len(), regions);
            rows += outcomes.into_iter().map(|outcome| Ok(outcome.result?.rows)).sum::<Result<u64, RegionError>>()?;
        }
        Ok(rows)
    }

    pub async fn prepare(&mut self, planned: &Planned) -> Result<u64, RegionError> {
        let calls = self.calls(planned, RegionAction::Prepare);
        self.send(&calls).await
    }

    pub async fn apply(&mut self, planned: &Planned) -> Result<(), RegionError> {
        let calls = self.calls(planned, RegionAction::Apply);
        self.send(&calls).await?;
        self.commit(planned);
        Ok(())
    }

    pub async fn undo(&mut self, planned: &Planned) {
        let call = self.call(&planned.id, RegionAction::Undo, &planned.regions());
        self.send(&[call]).await.unwrap();
    }

    pub async fn mend(&mut self) -> Result<(), RegionError> {
        let call = self.call("repair", RegionAction::Mend(self.table().region_schema().into()), &[self.region()]);
        self.send(&[call]).await.map(drop)
    }

    /// Runs statements separated by `;`, and checks after each that the engine holds what the catalog says.
    pub async fn sql(&mut self, script: &str) {
        for sql in script.split(';') {
            let planned = self.plan(sql);
            self.prepare(&planned).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
            self.apply(&planned).await.unwrap_or_else(|error| panic!("applying {sql}: {error}"));
            self.verify(sql).await;
        }
    }

    /// The message with which `Prepare` refuses a statement for the rows' sake, leaving everything as it was.
    pub async fn refusal(&mut self, sql: &str) -> String {
        let (planned, before) = (self.plan(sql), self.rows().await);
        let error = self.prepare(&planned).await.expect_err(sql);
        assert_eq!(error.kind, RegionErrorKind::BadData, "{sql}: {error}");
        self.verify(sql).await;
        assert_eq!(self.rows().await, before);
        error.message.strip_prefix(&format!("region {}: ", self.region())).unwrap().to_owned()
    }

    pub async fn verify(&self, after: &str) {
        let expected = self.leader.catalog.tables().flat_map(|table| {
            let state = RegionState::new(table.region_schema().into());
            table.routes.iter().map(move |route| state.report(route.region, Vec::new()))
        });
        let mut expected: Vec<_> = expected.collect();
        expected.sort_by_key(|report| report.region);
        // The rig's catalog knows of no jobs, and only SQLite lists what a region hosts.
        let schema_only =
            |report| RegionReport { state_tables: Vec::new(), hosted: Vec::new(), dependents: Vec::new(), ..report };
        let found: Vec<_> = self.inspect().await.into_iter().map(schema_only).collect();
        assert!(found.iter().all(|report| report.drift.is_empty()), "after {after}: {:?}", self.drift().await);
        assert_eq!(found, expected, "after {after}");
    }

    pub async fn inspect(&self) -> Vec<RegionReport> {
        let request =
            v1::InspectRequest { cluster_id: CLUSTER.into(), node_id: NODE.0, all: true, ..Default::default() };
        let pages: Vec<_> =
            self.client.clone().inspect(request).await.unwrap().into_inner().try_collect().await.unwrap();
        pages.into_iter().flat_map(|page| page.reports).map(|report| report.try_into().unwrap()).collect()
    }

    pub async fn drift(&self) -> Vec<String> {
        self.inspect().await.into_iter().flat_map(|report| report.drift).collect()
    }

    /// Rows are written as cells between `|`, with `~` for null.
    pub fn put_request(&self, rows: &[impl AsRef<str>]) -> v1::PutRowsRequest {
        let cell = |text: &str| (text != "~").then(|| text.to_owned());
        v1::PutRowsRequest {
            cluster_id: CLUSTER.into(),
            node_id: NODE.0,
            region_id: self.region().0,
            schema_version: self.table().region_schema().version,
            rows: rows.iter().map(|row| row.as_ref().split_terminator('|').map(cell).collect()).collect(),
        }
    }

    /// A refusal, as `ROW COLUMN: REASON`.
    pub async fn try_put(&self, rows: &[impl AsRef<str>]) -> Result<Option<String>, Status> {
        let refusal = self.client.clone().put_rows(self.put_request(rows)).await?.into_inner().refusal;
        Ok(refusal.map(|refusal| format!("{} {}: {}", refusal.row, refusal.column(), refusal.reason)))
    }

    pub async fn put(&self, rows: &[impl AsRef<str>]) {
        assert_eq!(self.try_put(rows).await.unwrap(), None);
    }

    pub async fn refused(&self, rows: &[impl AsRef<str>]) -> String {
        let before = self.rows().await;
        let refusal = self.try_put(rows).await.unwrap().expect("the rows were accepted");
        assert_eq!(self.rows().await, before);
        refusal
    }

    pub fn scan_request(&self) -> v1::ScanRowsRequest {
        let v1::PutRowsRequest { cluster_id, node_id, region_id, schema_version, .. } = self.put_request(&[""; 0]);
        v1::ScanRowsRequest { cluster_id, node_id, region_id, schema_version }
    }

    pub async fn pages(&self) -> Result<Vec<v1::ScanRowsResponse>, Status> {
        self.client.clone().scan_rows(self.scan_request()).await?.into_inner().try_collect().await
    }

    /// Sorted as text.
    pub async fn rows(&self) -> Vec<String> {
        let line = |row: v1::RegionRow| {
            row.into_texts().into_iter().map(|text| text.unwrap_or("~".into())).collect::<Vec<_>>().join("|")
        };
        let mut rows: Vec<_> = self.pages().await.unwrap().into_iter().flat_map(|page| page.rows).map(line).collect();
        rows.sort();
        rows
    }
}

async fn start(
    storage: &Storage,
) -> (RegionServiceClient<Channel>, Datanode, String, (CancellationToken, JoinHandle<Result<(), Error>>)) {
    let node = Datanode::open(NODE, &storage.engine()).await.unwrap();
    node.join(CLUSTER).await.unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, shutdown) = (listener.local_addr().unwrap(), CancellationToken::new());
    let task =
        tokio::spawn(node.clone().run(Vec::new(), address.to_string(), Default::default(), listener, shutdown.clone()));
    (
        RegionServiceClient::connect(format!("http://{address}")).await.unwrap(),
        node,
        address.to_string(),
        (shutdown, task),
    )
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
