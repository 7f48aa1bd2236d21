//! A datanode's metrics. Every series names its node, so that one page can hold several nodes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::future::join_all;
use metasrv_catalog::region::{RegionAction, RegionError, RegionErrorKind, RegionOutcome};
use metasrv_stream::regions::{Request, WriteOp};
use parking_lot::Mutex;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;
use tokio::time::{Instant, timeout};

use crate::Datanode;
use crate::limits::{PROBE_TIMEOUT, RECOUNT_PERIOD, REGIONS_COUNTED_AT_EACH_SCRAPE};

const CALL_SECONDS: [f64; 13] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1., 5., 30., 600.];

type ActionAndOutcome = (&'static str, &'static str);

/// What a node has done since it started.
#[derive(Default)]
pub(crate) struct Activity {
    /// How many there were, and how long they took.
    calls: Mutex<BTreeMap<ActionAndOutcome, (u64, Histogram)>>,
    pub rows_put: Rows,
    pub rows_streamed: Rows,
    pub rows_scanned: Rows,
    last_count: Mutex<Option<(Instant, usize)>>,
}

#[derive(Default)]
pub(crate) struct Rows(AtomicU64);

impl Rows {
    pub fn add(&self, rows: usize) {
        self.0.fetch_add(rows as u64, Relaxed);
    }
}

impl Activity {
    /// Runs a call, and records it under the first error of any of its regions.
    pub async fn record_call(
        &self,
        action: &'static str,
        call: impl Future<Output = Result<Vec<RegionOutcome>, RegionError>>,
    ) -> Result<Vec<RegionOutcome>, RegionError> {
        let started = Instant::now();
        let result = call.await;
        let error = match &result {
            Ok(outcomes) => outcomes.iter().find_map(|outcome| outcome.result.as_ref().err()),
            Err(error) => Some(error),
        };
        let key = (action, error.map_or("ok", |error| error_name(error.kind)));
        let mut calls = self.calls.lock();
        let (count, seconds) = calls.entry(key).or_insert_with(|| (0, Histogram::new(CALL_SECONDS)));
        *count += 1;
        seconds.observe(started.elapsed().as_secs_f64());
        result
    }
}

pub(crate) fn action_name(action: &RegionAction) -> &'static str {
    match action {
        RegionAction::Create(_) => "create",
        RegionAction::Drop => "drop",
        RegionAction::Prepare(_) => "prepare",
        RegionAction::Apply(_) => "apply",
        RegionAction::Undo => "undo",
        RegionAction::Mend(_) => "mend",
        RegionAction::Move(_) => "move",
    }
}

fn error_name(kind: RegionErrorKind) -> &'static str {
    match kind {
        RegionErrorKind::Unavailable => "unavailable",
        RegionErrorKind::Busy => "busy",
        RegionErrorKind::WrongNode => "wrong_node",
        RegionErrorKind::StaleTerm | RegionErrorKind::StaleFence => "stale",
        RegionErrorKind::BadData => "bad_data",
        RegionErrorKind::Failed => "failed",
    }
}

/// The rows that an actor's request writes or deletes.
pub(crate) fn rows_in(request: &Request) -> usize {
    let Request::Write(batch) = request else { return 0 };
    let is_row = |op: &WriteOp| matches!(op, WriteOp::Upsert(_) | WriteOp::Rekey { .. } | WriteOp::Delete(_));
    batch.writes.iter().filter(|write| is_row(&write.op)).count()
}

/// The metrics of these nodes, in Prometheus's text format.
pub async fn scrape(nodes: &[Datanode]) -> String {
    let looks = join_all(nodes.iter().map(|node| async move { tokio::join!(node.readiness(), count_regions(node)) }));
    let (mut ready, mut regions) = (Series::new(), Series::new());
    let (mut calls, mut seconds, mut written, mut scanned) =
        (Series::new(), Series::new(), Series::new(), Series::new());
    for (node, (readiness, count)) in nodes.iter().zip(looks.await) {
        ready.add(node, &[], ConstGauge::new(i64::from(readiness.is_ok())));
        if let Some(count) = count {
            regions.add(node, &[], ConstGauge::new(count));
        }
        let activity = node.activity();
        for (&(action, outcome), (count, histogram)) in &*activity.calls.lock() {
            let labels = [("action", action), ("outcome", outcome)];
            calls.add(node, &labels, ConstCounter::new(*count));
            seconds.add(node, &labels, histogram.clone());
        }
        let total = |rows: &Rows| ConstCounter::new(rows.0.load(Relaxed));
        written.add(node, &[("by", "client")], total(&activity.rows_put));
        written.add(node, &[("by", "job")], total(&activity.rows_streamed));
        scanned.add(node, &[], total(&activity.rows_scanned));
    }
    let mut registry = Registry::with_prefix("metasrv_datanode");
    registry.register("ready", "1 if the node has joined a cluster and its engine answers, else 0", ready);
    registry.register("regions", "Regions that the engine holds", regions);
    registry.register("calls", "The leader's calls about regions", calls);
    registry.register("call_duration_seconds", "How long a call about regions took", seconds);
    registry.register("rows_written", "Rows written or deleted", written);
    registry.register("rows_scanned", "Rows sent to scans", scanned);
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    text
}

/// Counting lists every region, so a large node does it seldom. `None` if the engine does not answer.
async fn count_regions(node: &Datanode) -> Option<usize> {
    let last_count = &node.activity().last_count;
    let reusable =
        |(at, count): &(Instant, _)| *count > REGIONS_COUNTED_AT_EACH_SCRAPE && at.elapsed() < RECOUNT_PERIOD;
    if let Some((_, count)) = last_count.lock().filter(reusable) {
        return Some(count);
    }
    let count = timeout(PROBE_TIMEOUT, node.regions_to_inspect(None)).await.ok()?.ok()?.len();
    *last_count.lock() = Some((Instant::now(), count));
    Some(count)
}

/// Metrics of one name, each with its labels.
#[derive(Debug)]
struct Series<M>(Vec<(Vec<(&'static str, String)>, M)>);

impl<M> Series<M> {
    fn new() -> Self {
        Self(Vec::new())
    }

    fn add(&mut self, node: &Datanode, labels: &[(&'static str, &str)], metric: M) {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned()));
        self.0.push(([("node", node.id().to_string())].into_iter().chain(labels).collect(), metric));
    }
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for Series<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}
