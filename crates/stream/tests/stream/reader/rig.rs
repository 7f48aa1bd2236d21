//! A source table `t`, a streamed table of three regions, and the job between them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use metasrv_catalog::job::*;
use metasrv_catalog::region::*;
use metasrv_catalog::*;
use metasrv_stream::reader::Reader;
use metasrv_stream::regions::{OutboxRecord, Regions, TextRow};
use metasrv_stream::{Error, postgres, source};
use metasrv_testing::{PATIENCE, Postgres};
use metasrv_types::*;
use tokio::task::JoinHandle;
use tokio_postgres::SimpleQueryMessage;
use tokio_util::sync::CancellationToken;

use crate::memory::MemoryRegions;

pub const SLOT: &str = "metasrv_test";
pub const INPUT: StateTableId = StateTableId(1);
const CURSOR: StateTableId = StateTableId(2);
pub const REGIONS: [RegionId; 3] = [RegionId(1), RegionId(2), RegionId(3)];
pub const COUNTERS: &str = "CREATE TABLE t (id int PRIMARY KEY, n int)";

pub struct Rig {
    pub server: Postgres,
    pub database: String,
    pub client: postgres::Session,
    pub regions: MemoryRegions,
    pub source: SourceFragment,
    pub table: Table,
    reader: FragmentId,
    starts: AtomicU64,
}

/// A reader that tries again after each error, as on a datanode. Dropping it is a crash.
pub struct Running {
    pub reader: Arc<Reader>,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Rig {
    /// A server on which nothing has been made yet. Each test has its own, since slots span databases.
    pub async fn empty() -> Self {
        let server = Postgres::start();
        let database = server.create_database();
        let connection = Connection { url: server.url(&database), password_secret: None };
        let client = source::connect(&connection, None).await.unwrap();
        let source = SourceFragment {
            source: SourceId(1),
            connection,
            table: ExternalName { schema: "public".into(), name: "t".into() },
            relation: false,
            split: Some(SplitAssignment { slot: SLOT.into(), boundary: Position::default() }),
            snapshot_requests: 1,
            operator_request: 0,
            snapshot: SnapshotAssignment::default(),
        };
        let table = Table::new(TableId(1), QualifiedName::new("default", "public", "t"));
        let (regions, reader, starts) = (MemoryRegions::new(), FragmentId(1), AtomicU64::new(0));
        Self { server, database, client, regions, source, table, reader, starts }
    }

    /// Runs a script that makes `t`, and creates the job without starting it.
    pub async fn new(script: &str) -> Self {
        let mut rig = Self::empty().await;
        rig.define(script).await;
        rig.provision().await.unwrap();
        rig
    }

    pub async fn three_rows() -> Self {
        Self::new(&format!("{COUNTERS}; INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")).await
    }

    pub async fn define(&mut self, script: &str) {
        self.sql(&format!("{script}; ALTER TABLE t REPLICA IDENTITY FULL")).await;
        let described = self.describe().await.unwrap();
        for column in described.columns {
            self.add_column(&column.name, column.data_type.builtin().unwrap().unwrap());
        }
        let key = Key { columns: described.primary_key, ..Key::default() };
        self.table.partition = PartitionRule::Hash { columns: key.columns[..1].to_vec(), partitions: 3 };
        self.table.routes = REGIONS.map(|region| Route { region, node: NodeId(1) }).to_vec();
        let kind = ConstraintKind::PrimaryKey(key);
        self.table.constraints = vec![Constraint::new(1, "key", kind)];
        for region in REGIONS {
            self.regions.create(region, Arc::new(self.table.region_schema()));
            self.regions.attach(region, INPUT, StateTableKind::Feed);
        }
    }

    pub fn add_column(&mut self, name: &str, data_type: DataType) {
        self.table.last_column_id += 1;
        self.table.columns.push(Column::new(ColumnId(self.table.last_column_id), name, data_type));
    }

    pub fn query(&self) -> SourceQuery {
        SourceQuery { connection: self.source.connection.clone(), table: Some(self.source.table.clone()), slot: None }
    }

    pub async fn describe(&self) -> Result<SourceTable, Error> {
        Ok(source::describe(&self.query(), None).await?.table.unwrap())
    }

    pub async fn provision(&self) -> Result<(), Error> {
        source::provision(&self.job(), None).await
    }

    pub fn job(&self) -> Job {
        let materialize = MaterializeFragment { table: Arc::new(self.table.clone()), input: Some(INPUT) };
        let fragments = vec![
            Fragment { id: self.reader, kind: FragmentKind::Source(self.source.clone()) },
            Fragment { id: FragmentId(self.reader.0 + 1), kind: FragmentKind::Materialize(materialize) },
        ];
        Job { id: JobId(1), name: self.table.name.clone(), version: 1, node: NodeId(1), fragments, replaces: None }
    }

    pub fn fence(&self) -> Fence {
        Fence { term: 1, sequence: self.starts.fetch_add(1, Ordering::Relaxed) + 1 }
    }

    pub fn start(&self) -> Running {
        self.start_on(Arc::new(self.regions.clone()))
    }

    pub fn start_on(&self, regions: Arc<dyn Regions>) -> Running {
        let (reader, stop) = (Arc::new(Reader::new(Arc::new(self.job()), regions, None)), CancellationToken::new());
        let mut epoch = Epoch { fence: self.fence(), attempt: 0 };
        let task = tokio::spawn({
            let (reader, stop) = (reader.clone(), stop.clone());
            async move {
                while let Err(error) = reader.run(epoch, &stop).await {
                    eprintln!("attempt {} failed: {error}", epoch.attempt);
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    epoch.attempt += 1;
                }
            }
        });
        Running { reader, stop, task }
    }

    /// Starts the reader, and waits until the table is ready and equal.
    pub async fn run(&self) -> Running {
        let running = self.start();
        self.until_equal(&running).await;
        running
    }

    /// What `job snapshot` does to the job.
    pub fn order_snapshot(&mut self) {
        self.source.snapshot_requests += 1;
        self.source.operator_request = self.source.snapshot_requests;
    }

    /// After a restart of the server.
    pub async fn reconnect(&mut self) {
        self.client = source::connect(&self.source.connection, None).await.unwrap();
    }

    /// Seals the regions and gives a new reader what a replacement would.
    pub fn reassign(&mut self) {
        let fence = self.fence();
        let sealed = REGIONS.map(|region| self.regions.seal(region, INPUT, fence));
        let lowest = sealed.iter().min_by_key(|input| input.position).unwrap();
        self.source.split.as_mut().unwrap().boundary = lowest.position;
        if let Ok(progress) = serde_json::from_str::<ReaderProgress>(&lowest.progress) {
            self.source.snapshot = progress.snapshot;
        }
        self.reader.0 += 2;
    }

    /// A replacement that alters the table.
    pub fn replace(&mut self, edit: impl FnOnce(&mut Self)) {
        self.reassign();
        edit(self);
        self.table.region_version += 1;
        for region in REGIONS {
            self.regions.alter(region, Arc::new(self.table.region_schema()));
        }
    }

    pub async fn sql(&self, script: &str) -> Vec<TextRow> {
        let messages = self.client.simple_query(script).await.unwrap();
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => Some((0..row.len()).map(|at| row.get(at).map(str::to_owned)).collect()),
            _ => None,
        };
        messages.into_iter().filter_map(row).collect()
    }

    pub async fn value(&self, query: &str) -> String {
        self.sql(query).await.remove(0).remove(0).unwrap_or_default()
    }

    pub fn rows(&self) -> Vec<TextRow> {
        let mut rows = REGIONS.map(|region| self.regions.rows(region)).concat();
        rows.sort();
        rows
    }

    pub async fn source_rows(&self) -> Vec<TextRow> {
        let columns: Vec<_> = self.table.columns.iter().map(|column| quote_identifier(&column.name)).collect();
        let mut rows = self.sql(&format!("SELECT {} FROM t", columns.join(", "))).await;
        rows.sort();
        rows
    }

    pub async fn until_equal(&self, running: &Running) {
        let expected = self.source_rows().await;
        running.until(|it| it.state == ActorState::Running && it.error.is_none() && self.rows() == expected).await;
    }

    /// Runs `statement` over and over, with `{i}` counting up, until the result is awaited.
    pub async fn load(&self, statement: &'static str) -> impl Future<Output = u64> + use<> {
        let client = source::connect(&self.source.connection, None).await.unwrap();
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut count = 0;
            while !stop.is_cancelled() {
                count += 1;
                client.batch_execute(&statement.replace("{i}", &count.to_string())).await.unwrap();
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            count
        });
        async move {
            drop(guard);
            task.await.unwrap()
        }
    }

    /// From now on the regions record their changes, as for a sink.
    pub fn record(&self) {
        REGIONS.into_iter().for_each(|region| self.regions.attach(region, CURSOR, StateTableKind::Cursor));
    }

    /// What each region has recorded, without its copy of the rows that it had before.
    pub async fn recorded(&self) -> BTreeMap<RegionId, Vec<OutboxRecord>> {
        let mut recorded = BTreeMap::new();
        for route in &self.table.routes {
            let (epoch, mut records) = (Epoch { fence: self.fence(), attempt: 0 }, Vec::new());
            let copied = self.regions.open_cursor(*route, CURSOR, epoch).await.unwrap().copied_rows;
            loop {
                let page =
                    self.regions.read(*route, CURSOR, epoch, records.len() as u64, Duration::ZERO).await.unwrap();
                if page.records.is_empty() {
                    break;
                }
                records.extend(page.records);
            }
            recorded.insert(route.region, records.split_off(copied as usize));
        }
        recorded
    }
}

impl Running {
    pub async fn stop(mut self) {
        self.stop.cancel();
        // As the host does, it drops a reader that does not come to a commit.
        if let Ok(ended) = tokio::time::timeout(Duration::from_millis(150), &mut self.task).await {
            return ended.unwrap();
        }
        self.task.abort();
        let _ = (&mut self.task).await;
    }

    pub async fn until(&self, condition: impl Fn(&ActorStatus) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !condition(&self.reader.status()) {
            assert!(Instant::now() < deadline, "it stays at {:?}", self.reader.status());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn until_stopped_by(&self, cause: &str) -> JobError {
        let has_cause = |status: &ActorStatus| status.error.as_ref().is_some_and(|error| error.cause.contains(cause));
        self.until(|status| status.state == ActorState::Stopped && has_cause(status)).await;
        self.reader.status().error.unwrap()
    }

    pub fn rows_copied(&self) -> u64 {
        self.reader.status().snapshot.map_or(0, |snapshot| snapshot.rows_copied)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}
