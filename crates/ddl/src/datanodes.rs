//! Calls to datanodes: fencing them, sending them to the right nodes, and telling what their failures mean.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use metasrv_catalog::job::{ActorStatus, InputState, SourceDescription, SourceQuery, StreamCall};
use metasrv_catalog::region::{
    Fence, MoveCall, MoveProgress, RegionAction, RegionCall, RegionDone, RegionError, RegionErrorKind, RegionOutcome,
    RegionReport, RegionTarget,
};
use metasrv_catalog::{RegionWork, Route};
use metasrv_procedure::{Context, ProcedureId, StepError};
use metasrv_types::{NodeId, QualifiedName, RegionId};

use crate::limits::CONCURRENT_CALLS;
use crate::state::{TermState, node_resource};

/// PostgreSQL's text form of each value of a row.
pub type TextRow = Vec<Option<String>>;

/// The transport to datanodes. Every transport failure is [`RegionErrorKind::Unavailable`].
#[async_trait]
pub trait Datanodes: Send + Sync {
    /// An outcome for each region of the call, or one error for them all.
    async fn execute(&self, address: &str, call: RegionCall) -> Result<Vec<RegionOutcome>, RegionError>;

    /// What the node holds of these regions, or of all. With an empty list it is a probe, and must reach the engine.
    async fn inspect(
        &self,
        address: &str,
        cluster_id: &str,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>, RegionError>;

    /// Shows `visit` a region's rows until it returns false, and says whether it saw them all. Only a leader that was
    /// restored from a backup reads rows.
    async fn scan(
        &self,
        _address: &str,
        _cluster_id: &str,
        _route: Route,
        _schema_version: u64,
        _visit: &mut (dyn FnMut(TextRow) -> bool + Send),
    ) -> Result<bool, RegionError> {
        Err(RegionError::new(RegionErrorKind::Failed, "the datanode does not show its rows"))
    }

    /// Only a seal answers with states. Stream jobs are optional, so this and the next two refuse by default.
    async fn stream(&self, _address: &str, _call: StreamCall) -> Result<Vec<InputState>, RegionError> {
        Err(runs_no_jobs())
    }

    async fn actors(&self, _address: &str, _cluster_id: &str, _node: NodeId) -> Result<Vec<ActorStatus>, RegionError> {
        Err(runs_no_jobs())
    }

    async fn describe(
        &self,
        _address: &str,
        _cluster_id: &str,
        _node: NodeId,
        _query: &SourceQuery,
    ) -> Result<SourceDescription, RegionError> {
        Err(runs_no_jobs())
    }

    /// Moving regions is optional too.
    async fn move_regions(&self, _address: &str, _call: MoveCall) -> Result<MoveProgress, RegionError> {
        Err(RegionError::new(RegionErrorKind::Failed, "the datanode cannot move regions"))
    }
}

fn runs_no_jobs() -> RegionError {
    RegionError::new(RegionErrorKind::Failed, "the datanode does not run stream jobs")
}

/// The first value of each serial fill, for each region that has rows to number.
pub(crate) type FirstValues = Vec<(RegionId, Vec<i64>)>;

/// One action on some regions of a table.
pub(crate) struct Work<'a> {
    pub(crate) table: &'a QualifiedName,
    pub(crate) routes: &'a [Route],
    /// The physical region of each route, where a logical table's regions are created or mended. Otherwise empty.
    pub(crate) hosts: &'a [RegionId],
    pub(crate) action: RegionAction,
}

impl<'a> Work<'a> {
    pub(crate) fn of(work: &'a RegionWork, action: RegionAction) -> Self {
        Self { table: &work.table, routes: &work.routes, hosts: &[], action }
    }
}

/// A region that did not do its part.
struct Failure {
    table: QualifiedName,
    route: Route,
    error: RegionError,
}

/// What became of every region of one dispatch.
#[derive(Default)]
pub(crate) struct Outcomes {
    pub(crate) done: BTreeMap<RegionId, RegionDone>,
    failures: Vec<Failure>,
}

/// A failure that retrying will not mend.
pub(crate) struct Refusal(pub(crate) String);

impl From<Refusal> for StepError {
    fn from(refusal: Refusal) -> Self {
        Self::fatal(refusal.0)
    }
}

impl Outcomes {
    /// The outer error makes the step run again or ends the term. A refusal outranks a retry, since waiting for
    /// another node cannot save a change that one region refuses.
    pub(crate) fn verdict(&self) -> Result<Result<(), Refusal>, StepError> {
        use RegionErrorKind::*;
        let of_kinds = |kinds: &[_]| self.failures.iter().filter(|f| kinds.contains(&f.error.kind)).collect::<Vec<_>>();
        if let Some(failure) = of_kinds(&[StaleTerm]).first() {
            return Err(StepError::superseded(&failure.error));
        }
        let refused = of_kinds(&[BadData, Failed]);
        if !refused.is_empty() {
            return Ok(Err(Refusal(describe(&refused, "refused the change"))));
        }
        let unreachable = of_kinds(&[Unavailable, WrongNode]);
        if let Some(first) = unreachable.first() {
            return Err(StepError::unreachable(
                node_resource(first.route.node),
                describe(&unreachable, "did not answer"),
            ));
        }
        match of_kinds(&[Busy, StaleFence]).as_slice() {
            [] => Ok(Ok(())),
            busy => Err(StepError::retry(describe(busy, "is busy"))),
        }
    }

    /// Fails the step unless every region did its part.
    pub(crate) fn require_all(self) -> Result<Self, StepError> {
        self.verdict()??;
        Ok(self)
    }
}

fn describe(failures: &[&Failure], verb: &str) -> String {
    const NAMED: usize = 8;
    let Some((Failure { table, route, error }, others)) = failures.split_first() else { return String::new() };
    let cause = without_region(&error.message, route.region);
    let mut text = format!("region {} of table {table} on node {} {verb}: {cause}", route.region, route.node);
    if !others.is_empty() {
        let named: Vec<_> = others.iter().take(NAMED).map(|failure| failure.route.region.to_string()).collect();
        let more = if others.len() > NAMED { format!(" and {} more", others.len() - NAMED) } else { String::new() };
        text += &format!(" (likewise region {}{more})", named.join(", "));
    }
    text
}

/// A datanode's message, for a sentence that has named the region already.
fn without_region(message: &str, region: RegionId) -> String {
    match message.strip_prefix(&format!("region {region}")) {
        Some(rest) if rest.starts_with(' ') => format!("it{rest}"),
        rest => rest.and_then(|rest| rest.strip_prefix(": ")).unwrap_or(message).to_owned(),
    }
}

pub(crate) fn by_node(routes: &[Route]) -> BTreeMap<NodeId, Vec<RegionId>> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for route in routes {
        nodes.entry(route.node).or_default().push(route.region);
    }
    nodes
}

pub(crate) fn gone(node: NodeId) -> RegionError {
    let message = format!("node {node} was removed. Drop the table, or start an empty node {node} and repair it");
    RegionError::new(RegionErrorKind::Failed, message)
}

pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, RegionError>>,
) -> Result<T, RegionError> {
    let late = |_| RegionError::new(RegionErrorKind::Unavailable, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, call).await.map_err(late)?
}

/// A new fence, and the floor that goes with it.
pub(crate) async fn fences(context: &mut Context) -> Result<(Fence, Fence), StepError> {
    let permit = context.fence().await?;
    Ok((Fence { term: permit.term, sequence: permit.sequence }, Fence { term: permit.term, sequence: permit.floor }))
}

impl TermState {
    /// Sends `works` under one new fence, one call for each work and node. A region may appear only once.
    pub(crate) async fn dispatch(&self, context: &mut Context, works: &[Work<'_>]) -> Result<Outcomes, StepError> {
        self.dispatch_for(context, &change_id(context.procedure_id()), works, &Vec::new()).await
    }

    /// Like [`Self::dispatch`], on behalf of the procedure that planned the change.
    pub(crate) async fn dispatch_for(
        &self,
        context: &mut Context,
        change_id: &str,
        works: &[Work<'_>],
        first_values: &FirstValues,
    ) -> Result<Outcomes, StepError> {
        let (fence, floor) = fences(context).await?;
        let first_values: BTreeMap<_, _> = first_values.iter().map(|(region, values)| (*region, values)).collect();
        let hosts = works.iter().flat_map(|work| work.routes.iter().zip(work.hosts));
        let hosts: BTreeMap<_, _> = hosts.map(|(route, host)| (route.region, *host)).collect();
        let target = |region| RegionTarget {
            region,
            host: hosts.get(&region).copied(),
            first_values: first_values.get(&region).map_or_else(Vec::new, |v| v.to_vec()),
        };
        let mut calls = Vec::new();
        for work in works {
            for (node, regions) in by_node(work.routes) {
                let call = RegionCall {
                    cluster_id: self.cluster_id.clone(),
                    node,
                    fence,
                    floor,
                    change_id: change_id.to_owned(),
                    action: work.action.clone(),
                    regions: regions.iter().copied().map(target).collect(),
                    in_slices: false,
                };
                calls.push(async move { (work.table, node, regions, self.call(call).await) });
            }
        }
        let mut answers = futures::stream::iter(calls).buffered(CONCURRENT_CALLS);
        let mut outcomes = Outcomes::default();
        while let Some((table, node, regions, answer)) = answers.next().await {
            let unanswered = RegionError::new(RegionErrorKind::Unavailable, "the node's answer left the region out");
            let (mut results, otherwise): (BTreeMap<_, _>, _) = match answer {
                Ok(list) => (list.into_iter().map(|outcome| (outcome.region, outcome.result)).collect(), unanswered),
                Err(error) => (BTreeMap::new(), error),
            };
            for region in regions {
                match results.remove(&region).unwrap_or_else(|| Err(otherwise.clone())) {
                    Ok(done) => drop(outcomes.done.insert(region, done)),
                    Err(error) => {
                        outcomes.failures.push(Failure { table: table.clone(), route: Route { region, node }, error })
                    }
                }
            }
        }
        Ok(outcomes)
    }

    /// Drops every region of `works`, whatever they planned. A refusal is fatal.
    pub(crate) async fn drop_regions(&self, context: &mut Context, works: &[RegionWork]) -> Result<(), StepError> {
        let drops: Vec<_> = works.iter().map(|work| Work::of(work, RegionAction::Drop)).collect();
        self.dispatch(context, &drops).await?.require_all().map(drop)
    }

    /// Raises the regions' fences and changes nothing else. A look at them counts only after this, since a call of an
    /// abandoned procedure may still be on its way. The caller must not have prepared a change of its own.
    pub(crate) async fn shut_out_late_calls(
        &self,
        context: &mut Context,
        table: &QualifiedName,
        routes: &[Route],
    ) -> Result<Outcomes, StepError> {
        self.dispatch(context, &[Work { table, routes, hosts: &[], action: RegionAction::Undo }]).await
    }

    async fn call(&self, call: RegionCall) -> Result<Vec<RegionOutcome>, RegionError> {
        let Some(address) = self.nodes.address(call.node) else {
            // What lay on a node that will never return counts as dropped.
            let done =
                |target: &RegionTarget| RegionOutcome { region: target.region, result: Ok(RegionDone::default()) };
            return match call.action {
                RegionAction::Drop | RegionAction::Undo => Ok(call.regions.iter().map(done).collect()),
                _ => Err(gone(call.node)),
            };
        };
        // A call ends before its step does, so that the error names the node and the node's return resumes it.
        let limit = match call.action {
            RegionAction::Create(_) | RegionAction::Drop => self.options.procedures.step_timeout / 2,
            _ => self.options.rewrite_timeout,
        };
        within(limit, self.datanodes.execute(&address, call)).await
    }

    pub(crate) async fn inspect_node(
        &self,
        node: NodeId,
        regions: Option<&[RegionId]>,
    ) -> Result<Vec<RegionReport>, RegionError> {
        let address = self.nodes.address(node).ok_or_else(|| gone(node))?;
        let step_timeout = self.options.procedures.step_timeout;
        let limit = if regions.is_some() { step_timeout / 2 } else { step_timeout * 10 };
        within(limit, self.datanodes.inspect(&address, &self.cluster_id, node, regions)).await
    }

    /// Whether the node and its engine answer just now.
    pub(crate) async fn answers_probe(&self, node: NodeId) -> bool {
        within(self.options.node_timeout, self.inspect_node(node, Some(&[]))).await.is_ok()
    }

    /// What the nodes hold of these regions. A region that is missing, or whose node was removed, has no report.
    pub(crate) async fn inspect(&self, routes: &[Route]) -> Result<BTreeMap<RegionId, RegionReport>, StepError> {
        let mut reports = BTreeMap::new();
        for (node, regions) in by_node(routes).into_iter().filter(|(node, _)| self.nodes.address(*node).is_some()) {
            let unreachable =
                |error| StepError::unreachable(node_resource(node), format!("node {node} did not answer: {error}"));
            let answer = self.inspect_node(node, Some(&regions)).await.map_err(unreachable)?;
            reports.extend(answer.into_iter().map(|report| (report.region, report)));
        }
        Ok(reports)
    }
}

/// The id by which regions know the change that a procedure planned.
pub(crate) fn change_id(planner: ProcedureId) -> String {
    planner.to_string()
}
