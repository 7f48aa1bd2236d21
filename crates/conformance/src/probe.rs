//! What a rule works with: new regions and rising fences on one node, and demands on its answers.
//!
//! Each demand takes the words for what is being tried, which become the report if the node answers wrongly.

use std::cell::Cell;
use std::ops::Range;

use metasrv_proto::v1::region_call::Action;
use metasrv_proto::v1::{self, Fence, RegionCall, RegionErrorKind};
use snafu::ensure;
use tokio::time::{Instant, sleep};

use crate::limits::{FIRST_SEQUENCE, RETRY_PATIENCE, RETRY_PAUSE};
use crate::samples::{Row, messages, scores, show};
use crate::wire::{Wire, sorted, succeeded};
use crate::{BrokenSnafu, Result, SkippedSnafu, Suite};

pub(crate) const DROP: Action = Action::Drop(v1::RegionDrop {});
pub(crate) const UNDO: Action = Action::Undo(v1::RegionUndo {});
/// The `change_id` of a call, unless a rule gives it another.
pub(crate) const CHANGE: &str = "conformance";

/// Fails the rule with a formatted message unless the condition holds.
macro_rules! demand {
    ($condition:expr, $($message:tt)+) => {
        snafu::ensure!($condition, $crate::BrokenSnafu { what: format!($($message)+) })
    };
}
pub(crate) use demand;

pub(crate) struct Probe<'a> {
    suite: &'a Suite,
    pub(crate) cluster_id: String,
    pub(crate) node_id: u64,
    /// The node's present term, or the first that any cluster has.
    pub(crate) term: u64,
    runs_steps: bool,
    sequence: Cell<u64>,
}

impl<'a> Probe<'a> {
    pub(crate) async fn new(suite: &'a Suite) -> Result<Self> {
        let identity = suite.wire.identify().await?;
        let floor = identity.floor.unwrap_or_default();
        let (term, sequence) = (floor.term.max(1), Cell::new(floor.sequence.max(FIRST_SEQUENCE)));
        let v1::IdentifyResponse { cluster_id, node_id, runs_steps, .. } = identity;
        Ok(Self { suite, cluster_id, node_id, term, runs_steps, sequence })
    }

    pub(crate) fn wire(&self) -> &Wire {
        &self.suite.wire
    }

    pub(crate) fn has_joined(&self) -> bool {
        !self.cluster_id.is_empty()
    }

    pub(crate) fn skip_if_joined(&self) -> Result {
        let needs = "a node that has not joined a cluster, since it would disturb the leader";
        ensure!(!self.has_joined(), SkippedSnafu { needs });
        Ok(())
    }

    pub(crate) fn skip_without_steps(&self) -> Result {
        ensure!(self.runs_steps, SkippedSnafu { needs: "a node whose Identify sets runs_steps" });
        Ok(())
    }

    /// Whether the node has joined a cluster, or heard from a new leader, since `earlier`.
    pub(crate) fn supersedes(&self, earlier: &Self) -> bool {
        self.cluster_id != earlier.cluster_id || (self.has_joined() && self.term > earlier.term)
    }

    /// An id that the node has never seen.
    pub(crate) fn region(&self) -> u64 {
        self.suite.next_region.replace(self.suite.next_region.get() + 1)
    }

    pub(crate) fn regions_so_far(&self) -> Range<u64> {
        self.suite.first_region..self.suite.next_region.get()
    }

    /// A fence above all that were drawn before.
    pub(crate) fn fence(&self) -> Fence {
        self.sequence.set(self.sequence.get().saturating_add(1));
        Fence { term: self.term, sequence: self.sequence.get() }
    }

    /// A call under a new fence. One that is made early and sent later is a late call.
    pub(crate) fn call(&self, action: Action, regions: &[u64]) -> RegionCall {
        RegionCall {
            cluster_id: self.cluster_id.clone(),
            node_id: self.node_id,
            fence: Some(self.fence()),
            floor: Some(Fence { term: self.term, sequence: 1 }),
            change_id: CHANGE.to_owned(),
            regions: regions.iter().map(|&region_id| v1::RegionTarget { region_id, ..Default::default() }).collect(),
            action: Some(action),
            in_slices: false,
        }
    }

    pub(crate) fn create(&self, region: u64) -> RegionCall {
        self.call(Action::Create(scores()), &[region])
    }

    /// Sends calls in one request, and again while the node asks for that, as a leader would.
    pub(crate) async fn execute(&self, calls: &[RegionCall]) -> Result<Vec<v1::RegionCallResult>> {
        let deadline = Instant::now() + RETRY_PATIENCE;
        let passes =
            |error: &v1::RegionError| matches!(error.kind(), RegionErrorKind::Busy | RegionErrorKind::Unavailable);
        loop {
            let results = self.wire().execute(calls).await?;
            if !results.iter().flat_map(errors).any(passes) || Instant::now() >= deadline {
                return Ok(results);
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    pub(crate) async fn admits(&self, what: &str, call: &RegionCall) -> Result {
        expect(what, &self.execute(std::slice::from_ref(call)).await?[0], None)
    }

    pub(crate) async fn refuses(&self, what: &str, call: &RegionCall, kind: RegionErrorKind) -> Result {
        expect(what, &self.execute(std::slice::from_ref(call)).await?[0], Some(kind))
    }

    /// A new region of [`scores`] with these rows.
    pub(crate) async fn region_with(&self, rows: &[Row<'_>]) -> Result<u64> {
        let region = self.region();
        self.admits("a create", &self.create(region)).await?;
        if !rows.is_empty() {
            self.stores("PutRows", region, 1, rows).await?;
        }
        Ok(region)
    }

    pub(crate) fn inspect_request(&self, regions: &[u64]) -> v1::InspectRequest {
        let (cluster_id, node_id) = (self.cluster_id.clone(), self.node_id);
        v1::InspectRequest { cluster_id, node_id, all: false, region_ids: regions.to_vec(), read_data: false }
    }

    pub(crate) fn put_request(&self, region_id: u64, schema_version: u64, rows: &[Row]) -> v1::PutRowsRequest {
        let (cluster_id, node_id) = (self.cluster_id.clone(), self.node_id);
        v1::PutRowsRequest { cluster_id, node_id, region_id, schema_version, rows: messages(rows) }
    }

    pub(crate) fn scan_request(&self, region_id: u64, schema_version: u64) -> v1::ScanRowsRequest {
        v1::ScanRowsRequest { cluster_id: self.cluster_id.clone(), node_id: self.node_id, region_id, schema_version }
    }

    pub(crate) async fn reports(&self, regions: &[u64]) -> Result<Vec<v1::RegionReport>> {
        succeeded("Inspect", self.wire().inspect(self.inspect_request(regions)).await?)
    }

    pub(crate) async fn all_regions(&self) -> Result<Vec<u64>> {
        let request = v1::InspectRequest { all: true, ..self.inspect_request(&[]) };
        let reports = succeeded("Inspect of all regions", self.wire().inspect(request).await?)?;
        Ok(reports.iter().map(|report| report.region_id).collect())
    }

    pub(crate) async fn lacks(&self, when: &str, regions: &[u64]) -> Result {
        demand!(self.reports(regions).await?.is_empty(), "{when}, Inspect reports a region that must not be there");
        Ok(())
    }

    /// Demands that Inspect reports the region with this schema and this prepared change.
    pub(crate) async fn is_at(
        &self,
        when: &str,
        region: u64,
        schema: &v1::RegionSchema,
        prepared: Option<&str>,
    ) -> Result {
        let reports = self.reports(&[region]).await?;
        let [report] = reports.as_slice() else {
            return BrokenSnafu { what: format!("{when}, Inspect has {} reports of the region", reports.len()) }.fail();
        };
        demand!(
            report.schema.as_ref() == Some(schema),
            "{when}, Inspect reports another schema than version {} as it was sent",
            schema.version
        );
        demand!(report.drift.is_empty(), "{when}, Inspect reports drift: {}", report.drift.join("; "));
        let found = report.prepared_change_id.as_deref();
        let (found_text, expected_text) = (found.unwrap_or("none"), prepared.unwrap_or("none"));
        demand!(found == prepared, "{when}, the prepared change is {found_text}, and must be {expected_text}");
        Ok(())
    }

    pub(crate) async fn stores(&self, what: &str, region: u64, version: u64, rows: &[Row<'_>]) -> Result {
        match succeeded(what, self.wire().put(self.put_request(region, version, rows)).await?)? {
            Some(refusal) => BrokenSnafu { what: format!("{what} was refused: {}", refusal.reason) }.fail(),
            None => Ok(()),
        }
    }

    /// Demands that PutRows refuses the last of `rows`.
    pub(crate) async fn refuses_last(&self, what: &str, region: u64, version: u64, rows: &[Row<'_>]) -> Result {
        let refusal = succeeded(what, self.wire().put(self.put_request(region, version, rows)).await?)?;
        let Some(v1::RowRefusal { row, .. }) = refusal else {
            return BrokenSnafu { what: format!("{what} was stored, and must be refused") }.fail();
        };
        demand!(row as usize + 1 == rows.len(), "{what} is row {}, and the refusal names row {row}", rows.len() - 1);
        Ok(())
    }

    pub(crate) async fn holds(&self, when: &str, region: u64, version: u64, rows: &[Row<'_>]) -> Result {
        let found =
            succeeded(&format!("{when}, ScanRows"), self.wire().scan(self.scan_request(region, version)).await?)?;
        let [found, expected] = [found, messages(rows)].map(|rows| sorted(rows.iter().map(show)).join(" "));
        demand!(found == expected, "{when}, the region holds [{found}], and must hold [{expected}]");
        Ok(())
    }
}

/// A refusal may be of the whole call, or of each of its regions.
pub(crate) fn errors(result: &v1::RegionCallResult) -> impl Iterator<Item = &v1::RegionError> {
    result.error.iter().chain(result.regions.iter().filter_map(|outcome| outcome.error.as_ref()))
}

/// Demands that a call succeeded, or that it was refused with `expected`.
pub(crate) fn expect(what: &str, result: &v1::RegionCallResult, expected: Option<RegionErrorKind>) -> Result {
    let name = |kind: RegionErrorKind| kind.as_str_name().trim_start_matches("REGION_ERROR_KIND_");
    let error = errors(result).next();
    let kind = error.map(|error| match error.kind() {
        RegionErrorKind::Unspecified => RegionErrorKind::Failed,
        kind => kind,
    });
    let got = error.map_or("succeeded".to_owned(), |error| format!("got {} ({})", name(error.kind()), error.message));
    let must = expected.map_or("succeed".to_owned(), |kind| format!("get {}", name(kind)));
    demand!(kind == expected, "{what} {got}, and must {must}");
    Ok(())
}
