//! A host, an upstream table of three regions, and the definitions of sinks that read it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use metasrv_catalog::job::*;
use metasrv_catalog::region::*;
use metasrv_catalog::*;
use metasrv_stream::regions::{Batch, Regions, TextRow, Write, WriteOp};
use metasrv_stream::{Folders, Host};
use metasrv_testing::{PATIENCE, until_async};
use metasrv_types::*;
use serde_json::Value as Json;
use tempfile::TempDir;

use crate::memory::MemoryRegions;

pub const FEED: StateTableId = StateTableId(1);
pub const CURSOR: StateTableId = StateTableId(2);

/// Its first column is its primary key.
pub fn table(name: &str, columns: &[(&str, DataType)], regions: std::ops::Range<u64>) -> Table {
    let mut table = Table::new(TableId(100 + regions.start), QualifiedName::new("default", "public", name));
    for (name, data_type) in columns {
        add_column(&mut table, name, data_type.clone());
    }
    let key = vec![table.columns[0].name.clone()];
    table.columns[0].not_null = true;
    table.routes = regions.map(|region| Route { region: RegionId(region), node: NodeId(1) }).collect();
    table.partition = PartitionRule::Hash { columns: key.clone(), partitions: table.routes.len() as u32 };
    let kind = ConstraintKind::PrimaryKey(Key { columns: key, ..Key::default() });
    table.constraints.push(Constraint::new(1, "key", kind));
    table
}

pub fn add_column(table: &mut Table, name: &str, data_type: DataType) {
    table.last_column_id += 1;
    table.columns.push(Column::new(ColumnId(table.last_column_id), name, data_type));
}

/// `1|ten`, where an empty cell is null.
pub fn row(text: &str) -> TextRow {
    text.split('|').map(|cell| (!cell.is_empty()).then(|| cell.to_owned())).collect()
}

pub fn total_over(limit: i64) -> Expr {
    Expr::binary(Expr::column("total"), ">", Expr::integer(limit))
}

pub fn call(sequence: u64, action: StreamAction) -> StreamCall {
    let fence = Fence { term: 1, sequence };
    StreamCall { cluster_id: "test".into(), node: NodeId(1), fence, floor: Fence::default(), action }
}

pub struct Rig {
    pub regions: MemoryRegions,
    pub host: Host,
    pub folder: TempDir,
    /// `orders (id bigint, total integer)`. Row `id` is written to region `id % 3`.
    pub orders: Table,
    sequence: AtomicU64,
}

impl Rig {
    pub fn new() -> Self {
        Self::over(table("orders", &[("id", DataType::BigInt), ("total", DataType::Integer)], 0..3))
    }

    pub fn over(orders: Table) -> Self {
        let (regions, folder) = (MemoryRegions::new(), TempDir::new().unwrap());
        let host = Host::new(Arc::new(regions.clone()), Folders { sinks: Some(folder.path().into()), secrets: None });
        let rig = Self { regions, host, folder, orders, sequence: AtomicU64::new(1) };
        rig.create_regions(&rig.orders);
        (0..3).for_each(|region| rig.regions.attach(RegionId(region), FEED, StateTableKind::Input));
        rig
    }

    pub fn create_regions(&self, table: &Table) {
        table.routes.iter().for_each(|route| self.regions.create(route.region, Arc::new(table.region_schema())));
    }

    pub fn schema(&self, refreshes: bool) -> SinkSchema {
        let columns = self.orders.columns.iter().map(|column| column.id).collect();
        SinkSchema { columns, refresh_through: refreshes.then_some(self.orders.region_version) }
    }

    pub fn job(&self, project: Option<ProjectFragment>, sink: SinkFragment) -> Job {
        let merge = MergeFragment {
            upstream: FragmentId(1),
            table: Arc::new(self.orders.clone()),
            cursor: CURSOR,
            snapshots: 0,
        };
        let kinds =
            [Some(FragmentKind::Merge(merge)), project.map(FragmentKind::Project), Some(FragmentKind::Sink(sink))];
        let fragments = kinds.into_iter().flatten().zip(10..).map(|(kind, id)| Fragment { id: FragmentId(id), kind });
        let name = QualifiedName::new("default", "public", "audit");
        Job { id: JobId(7), name, version: 1, node: NodeId(1), fragments: fragments.collect(), replaces: None }
    }

    pub fn file_job(&self, path: &str, refreshes: bool) -> Job {
        self.job(None, SinkFragment::Jsonl { path: path.into(), schema: self.schema(refreshes) })
    }

    pub fn next_call(&self, action: StreamAction) -> StreamCall {
        call(self.sequence.fetch_add(1, Ordering::Relaxed), action)
    }

    pub async fn run(&self, action: fn(Arc<Job>) -> StreamAction, job: &Job) -> Result<(), RegionError> {
        self.host.execute(&self.next_call(action(Arc::new(job.clone())))).await
    }

    /// The message of a refusal that rolls a procedure back.
    pub async fn refusal(&self, action: fn(Arc<Job>) -> StreamAction, job: &Job) -> String {
        let error = self.run(action, job).await.unwrap_err();
        assert_eq!(error.kind, RegionErrorKind::BadData, "{}", error.message);
        error.message
    }

    /// All of creating a job but its start.
    pub async fn prepare(&self, job: &Job) {
        for state in job.state_tables() {
            state.table.routes.iter().for_each(|route| self.regions.attach(route.region, state.id, state.kind));
        }
        for action in [StreamAction::Provision, StreamAction::Provision, StreamAction::Build] {
            self.run(action, job).await.unwrap();
        }
    }

    pub async fn create(&self, job: &Job) {
        self.prepare(job).await;
        self.start(job).await;
    }

    pub async fn start(&self, job: &Job) {
        self.run(StreamAction::Start, job).await.unwrap();
    }

    pub async fn stop(&self, job: &Job) {
        self.run(|job| StreamAction::Stop { job: job.id, actor: job.actor().unwrap() }, job).await.unwrap();
    }

    /// What `job snapshot` does to a sink.
    pub async fn snapshot(&self, job: &mut Job) {
        let FragmentKind::Merge(merge) = &mut job.fragments[0].kind else { panic!("a sink starts with a merge") };
        let old = std::mem::replace(&mut merge.cursor, StateTableId(100 + merge.snapshots));
        merge.snapshots += 1;
        for route in &self.orders.routes {
            self.regions.detach(route.region, old);
            self.regions.attach(route.region, merge.cursor, StateTableKind::Cursor);
        }
        self.start(job).await;
    }

    pub async fn undo(&self, job: &Job) {
        self.run(|job| StreamAction::Release { job, undo: true }, job).await.unwrap();
    }

    pub async fn release(&self, job: &Job) {
        self.run(|job| StreamAction::Release { job, undo: false }, job).await.unwrap();
    }

    pub async fn write(&self, region: u64, op: WriteOp, snapshot: bool) {
        let (route, epoch) = (self.orders.routes[region as usize], Epoch::default());
        let follows = self.regions.open_input(route, FEED, epoch).await.unwrap().position;
        let (position, version) = (Position { change: follows.change + 1, ..follows }, self.orders.region_version);
        let writes = vec![Write { op, lsn: Lsn(5), snapshot }];
        let batch = Batch { follows, position, version, progress: String::new(), writes };
        self.regions.write(route, FEED, epoch, &batch).await.unwrap();
    }

    pub async fn put(&self, text: &str) {
        let id: u64 = text.split('|').next().unwrap().parse().unwrap();
        self.write(id % 3, WriteOp::Upsert(row(text)), false).await;
    }

    pub async fn delete(&self, id: u64) {
        self.write(id % 3, WriteOp::Delete(row(&id.to_string())), false).await;
    }

    pub async fn truncate(&self, regions: &[u64], number: u64) {
        for region in regions {
            self.write(*region, WriteOp::Truncate(Position { lsn: Lsn(number), change: 0 }), false).await;
        }
    }

    /// Makes one change that leaves no row as it was, and returns it as [`Self::lines`] shows it.
    pub async fn change_at_random(
        &self,
        model: &mut BTreeMap<u64, u64>,
        random: &mut fastrand::Rng,
        total: u64,
    ) -> String {
        let id = random.u64(0..20);
        if let Some(old) = model.get(&id).copied().filter(|_| random.u8(0..4) == 0) {
            model.remove(&id);
            self.delete(id).await;
            return format!("delete {id}|{old}");
        }
        self.put(&format!("{id}|{total}")).await;
        match model.insert(id, total) {
            Some(old) => format!("update {id}|{old} {id}|{total}"),
            None => format!("insert {id}|{total}"),
        }
    }

    /// Alters the regions, and repoints the job as a replace does.
    pub fn alter(&mut self, job: &mut Job, change: impl FnOnce(&mut Table)) {
        change(&mut self.orders);
        self.orders.region_version += 1;
        let schema = Arc::new(self.orders.region_schema());
        self.orders.routes.iter().for_each(|route| self.regions.alter(route.region, schema.clone()));
        job.version += 1;
        for fragment in &mut job.fragments {
            match &mut fragment.kind {
                FragmentKind::Merge(merge) => merge.table = Arc::new(self.orders.clone()),
                FragmentKind::Sink(SinkFragment::Jsonl { schema, .. } | SinkFragment::Postgres { schema, .. }) => {
                    schema.refresh_through = schema.refresh_through.and(Some(self.orders.region_version));
                }
                _ => {}
            }
        }
    }

    /// Waits until the sink has stored and acknowledged all that the outboxes hold.
    pub async fn drained(&self) {
        until_async(PATIENCE, async || {
            let status = self.status();
            assert_ne!(status.state, ActorState::Stopped, "{:?}", status.error);
            (0..3).all(|region| self.regions.outbox_bytes(RegionId(region)) == 0)
        })
        .await;
    }

    pub fn status(&self) -> ActorStatus {
        self.host.actors().pop().expect("there is an actor")
    }

    pub async fn reports(&self, state: ActorState, cause: &str) {
        until_async(PATIENCE, async || {
            let status = self.status();
            status.state == state && status.error.is_some_and(|error| error.cause.contains(cause))
        })
        .await;
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("audit.jsonl")
    }

    pub fn events(&self) -> Vec<ChangeEvent> {
        let text = std::fs::read_to_string(self.path()).unwrap();
        let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Each event of the file in short, as in `update 1|10 1|11`.
    pub fn lines(&self) -> Vec<String> {
        let show = |row: &EventRow| {
            row.values.iter().map(|value| value.to_text().unwrap_or_default()).collect::<Vec<_>>().join("|")
        };
        let line = |event: &ChangeEvent| {
            let detail = match &event.event_type {
                EventType::Insert { data, .. } | EventType::Delete { old_data: data, .. } => show(data),
                EventType::Update { old_data, new_data, .. } => {
                    format!("{} {}", show(old_data.as_ref().unwrap()), show(new_data))
                }
                EventType::Relation { columns, .. } => {
                    columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join("|")
                }
                EventType::Truncate { tables } => tables.join("|"),
                other => panic!("{other:?}"),
            };
            let is_snapshot = event.metadata.get("snapshot") == Some(&Json::Bool(true));
            format!("{} {detail}{}", event.event_type_str(), if is_snapshot { " (snapshot)" } else { "" })
        };
        self.events().iter().map(line).collect()
    }

    pub async fn has_lines(&self, count: usize) -> Vec<String> {
        until_async(PATIENCE, async || self.lines().len() >= count).await;
        self.lines()
    }

    pub fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.folder.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}
