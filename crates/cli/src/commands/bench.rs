//! `bench`: closed-loop clients that send typed tasks, each awaited to `done` in one round trip.

use std::cell::Cell;
use std::time::{Duration, Instant};

use metasrv_client::v1::alter_action::{Action, AddColumn, DropColumn};
use metasrv_client::v1::{
    AlterAction, AlterTable, ColumnDefinition, ConstraintDefinition, CreateTable, ExecuteRequest, Key, Name,
    Partitioning, ProcedureState, SubmitOptions, Task, constraint_definition, partitioning, task,
};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{Context, reach};
use crate::args::{BenchArgs, Workload};
use crate::error::{Error, Result};
use crate::limits::BENCH_ALTERS_PER_TABLE;
use crate::output::count;

const COLUMNS: [(&str, &str); 8] = [
    ("id", "bigint"),
    ("a", "text"),
    ("b", "text"),
    ("c", "text"),
    ("x", "double precision"),
    ("y", "double precision"),
    ("ts", "timestamptz"),
    ("ok", "boolean"),
];
const EXTRA_COLUMN: &str = "extra";

#[derive(Serialize)]
struct Report {
    operations: usize,
    per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    clients: u64,
    regions: u32,
    seconds: f64,
}

struct Bench<'a> {
    context: &'a Context,
    args: BenchArgs,
    /// Keeps this run's tables apart from those of other runs.
    prefix: String,
    stop: CancellationToken,
    begun: Cell<u64>,
}

pub(super) async fn run(context: &Context, args: BenchArgs) -> Result {
    let prefix = format!("bench_{}", &uuid::Uuid::new_v4().simple().to_string()[..8]);
    let bench = Bench { context, args, prefix, stop: crate::signals::stop_requests()?, begun: Cell::new(0) };
    let interrupted = async {
        bench.stop.cancelled().await;
        tokio::time::sleep(crate::limits::GRACE).await;
    };
    let overdue = reach(context.deadline().map(|deadline| deadline + bench.args.seconds));
    let unfinished = |reason| {
        Error::unfinished(format!("{reason}; operations are still running. See: {} procedure list", context.program))
    };
    let report = tokio::select! {
        report = bench.measure() => report?,
        () = interrupted => return Err(unfinished("interrupted")),
        () = overdue => return Err(unfinished("--timeout has passed")),
    };
    let Report { operations, per_second, p50_ms, p99_ms, seconds, .. } = report;
    let (operations, clients) = (count(operations, "operation"), count(report.clients, "client"));
    let text = format!(
        "{operations} in {seconds:.1} s from {clients}: {per_second:.1} a second, p50 {p50_ms:.2} ms, p99 {p99_ms:.2} ms"
    );
    context.output.item(&report, text)
}

impl Bench<'_> {
    async fn measure(&self) -> Result<Report> {
        let clients = 0..self.args.clients;
        self.context.read(self.context.client.nodes()).await?;
        if let Workload::AlterTable = self.args.workload {
            futures::future::try_join_all(clients.clone().map(|client| self.execute(self.create(client, 0)))).await?;
        }
        let started = Instant::now();
        let mut latencies =
            futures::future::try_join_all(clients.map(|client| self.drive(client, started))).await?.concat();
        let seconds = started.elapsed().as_secs_f64();
        latencies.sort_unstable();
        Ok(Report {
            operations: latencies.len(),
            per_second: (latencies.len() as f64 / seconds * 10.0).round() / 10.0,
            p50_ms: percentile_ms(&latencies, 50),
            p99_ms: percentile_ms(&latencies, 99),
            clients: self.args.clients,
            regions: self.args.regions,
            seconds: (seconds * 1e3).round() / 1e3,
        })
    }

    async fn drive(&self, client: u64, started: Instant) -> Result<Vec<Duration>> {
        let mut latencies = Vec::new();
        while self.may_begin(started) {
            let number = latencies.len() as u64;
            let task = match self.args.workload {
                Workload::CreateTable => self.create(client, number),
                Workload::AlterTable => {
                    let table = number / BENCH_ALTERS_PER_TABLE;
                    if number > 0 && number.is_multiple_of(BENCH_ALTERS_PER_TABLE) {
                        self.execute(self.create(client, table)).await?;
                    }
                    alter(self.name(client, table), number.is_multiple_of(2))
                }
            };
            let sent = Instant::now();
            self.execute(task).await?;
            latencies.push(sent.elapsed());
        }
        Ok(latencies)
    }

    fn may_begin(&self, started: Instant) -> bool {
        let begun = self.begun.replace(self.begun.get() + 1);
        self.args.operations.is_none_or(|limit| begun < limit)
            && started.elapsed() < self.args.seconds
            && !self.stop.is_cancelled()
    }

    async fn execute(&self, task: task::Task) -> Result {
        let request = ExecuteRequest {
            tasks: vec![Task { task: Some(task) }],
            options: Some(SubmitOptions { wait: true, ..Default::default() }),
            ..Default::default()
        };
        let procedure = self.context.client.execute(request).await?.procedure.unwrap_or_default();
        if procedure.state() == ProcedureState::Done {
            return Ok(());
        }
        let cause = procedure.error.as_deref().unwrap_or_default();
        Err(Error::failed(format!("procedure {} ended as {}: {cause}", procedure.id, procedure.state().name())))
    }

    fn name(&self, client: u64, number: u64) -> Name {
        let name = format!("{}_{client}_{number}", self.prefix);
        Name { database: self.context.database().to_owned(), name, ..Default::default() }
    }

    fn create(&self, client: u64, number: u64) -> task::Task {
        let key = || vec![COLUMNS[0].0.to_owned()];
        let primary_key = constraint_definition::Kind::PrimaryKey(Key { columns: key(), ..Default::default() });
        let hash = || partitioning::Rule::Hash(partitioning::Hash { columns: key(), partitions: self.args.regions });
        task::Task::CreateTable(CreateTable {
            name: Some(self.name(client, number)),
            columns: COLUMNS.iter().map(|(name, data_type)| column(name, data_type)).collect(),
            constraints: vec![ConstraintDefinition { kind: Some(primary_key), ..Default::default() }],
            partition: (self.args.regions > 1).then(|| Partitioning { rule: Some(hash()) }),
            ..Default::default()
        })
    }
}

fn column(name: &str, data_type: &str) -> ColumnDefinition {
    ColumnDefinition { name: name.to_owned(), r#type: data_type.to_owned(), ..Default::default() }
}

fn alter(table: Name, add: bool) -> task::Task {
    let action = match add {
        true => Action::AddColumn(AddColumn { column: Some(column(EXTRA_COLUMN, "text")), ..Default::default() }),
        false => Action::DropColumn(DropColumn { name: EXTRA_COLUMN.to_owned(), ..Default::default() }),
    };
    task::Task::AlterTable(AlterTable {
        name: Some(table),
        actions: vec![AlterAction { action: Some(action) }],
        if_exists: false,
    })
}

/// By nearest rank.
fn percentile_ms(sorted: &[Duration], percent: usize) -> f64 {
    let rank = (sorted.len() * percent).div_ceil(100).saturating_sub(1);
    sorted.get(rank).map_or(0.0, |latency| latency.as_micros() as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let latencies: Vec<_> = (1..=200).map(Duration::from_millis).collect();
        assert_eq!([50, 99].map(|percent| percentile_ms(&latencies, percent)), [100.0, 198.0]);
        assert_eq!(percentile_ms(&latencies[..1], 99), 1.0);
    }
}
