//! Calls about regions.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use futures::StreamExt;
use metasrv_catalog::region::{
    EngineKind, NodeMarks, RegionAction, RegionCall, RegionDone, RegionError, RegionErrorKind, RegionOutcome,
    RegionReport, RegionTarget, StoreMark,
};
use metasrv_catalog::{RegionWork, Route};
use metasrv_procedure::{Context, ProcedureId, StepError};
use metasrv_types::{NodeId, QualifiedName, RegionId};
use parking_lot::Mutex;

use super::errors::{Answer, CallError, Gravity, place};
use super::{address, by_node, fences, within};
use crate::TextRow;
use crate::limits::{CONCURRENT_CALLS, DROP_CHECK_REGIONS, MARK_TIMEOUT};
use crate::state::{TermState, node_resource};

/// One action on some regions of a table.
pub(crate) struct Work<'a> {
    pub table: &'a QualifiedName,
    pub routes: &'a [Route],
    pub action: RegionAction,
    /// The physical region of each route, where a logical table's regions are created or mended.
    pub hosts: &'a [RegionId],
    pub first_values: &'a [(RegionId, Vec<i64>)],
    /// As in [`RegionWork::lines`], where a refusal is a statement's fault.
    pub lines: &'a [u32],
}

impl<'a> Work<'a> {
    pub fn new(table: &'a QualifiedName, routes: &'a [Route], action: RegionAction) -> Self {
        Self { table, routes, action, hosts: &[], first_values: &[], lines: &[] }
    }

    pub fn of(work: &'a RegionWork, action: RegionAction) -> Self {
        Self::new(&work.table, &work.routes, action)
    }
}

/// A region that did not do its part.
struct Failure<'a> {
    work: &'a Work<'a>,
    route: Route,
    error: RegionError,
}

impl Failure<'_> {
    fn lines(&self) -> &[u32] {
        let of_step = self.error.step.and_then(|step| self.work.lines.get(step as usize));
        of_step.map_or(self.work.lines, std::slice::from_ref)
    }
}

/// The id by which regions know the change that a procedure planned.
pub(crate) fn change_id(planner: ProcedureId) -> String {
    planner.to_string()
}

/// Sends `works` under one new fence, one call for each work and node. A region may appear only once.
pub(crate) async fn dispatch(
    state: &TermState,
    context: &mut Context,
    works: &[Work<'_>],
) -> Answer<BTreeMap<RegionId, RegionDone>> {
    dispatch_for(state, context, &change_id(context.procedure_id()), works).await
}

/// Like [`dispatch`], on behalf of the procedure that planned the change.
pub(crate) async fn dispatch_for(
    state: &TermState,
    context: &mut Context,
    change_id: &str,
    works: &[Work<'_>],
) -> Answer<BTreeMap<RegionId, RegionDone>> {
    if works.is_empty() {
        return Ok(BTreeMap::new());
    }
    let (fence, floor) = fences(context).await?;
    // Thousands of calls to a silent node would each wait out their time, so its first failure stands for the rest.
    let silent = &Mutex::new(BTreeMap::<NodeId, RegionError>::new());
    let mut calls = Vec::new();
    for work in works {
        let hosts: BTreeMap<_, _> = work.routes.iter().map(|route| route.region).zip(work.hosts).collect();
        let mut first_values: BTreeMap<_, _> = work.first_values.iter().cloned().collect();
        for (node, regions) in by_node(work.routes) {
            let target = |&region| RegionTarget {
                region,
                host: hosts.get(&region).map(|host| **host),
                first_values: first_values.remove(&region).unwrap_or_default(),
            };
            let call = RegionCall {
                cluster_id: state.cluster_id.clone(),
                node,
                fence,
                floor,
                change_id: change_id.to_owned(),
                action: work.action.clone(),
                regions: regions.iter().map(target).collect(),
                in_slices: matches!(work.action, RegionAction::Prepare(_)),
            };
            calls.push(async move { (work, node, regions, send(state, call, silent).await) });
        }
    }
    let mut answers = futures::stream::iter(calls).buffered(CONCURRENT_CALLS);
    let (mut done, mut failures) = (BTreeMap::new(), Vec::new());
    while let Some((work, node, regions, answer)) = answers.next().await {
        let unanswered = RegionError::new(RegionErrorKind::Unavailable, "the node's answer left the region out");
        let (mut results, otherwise): (BTreeMap<_, _>, _) = match answer {
            Ok(list) => (list.into_iter().map(|outcome| (outcome.region, outcome.result)).collect(), unanswered),
            Err(error) => (BTreeMap::new(), error),
        };
        for region in regions {
            match results.remove(&region).unwrap_or_else(|| Err(otherwise.clone())) {
                Ok(outcome) => drop(done.insert(region, outcome)),
                Err(error) => failures.push(Failure { work, route: Route { region, node }, error }),
            }
        }
    }
    gravest(failures).map_or(Ok(done), Err)
}

async fn send(
    state: &TermState,
    call: RegionCall,
    silent: &Mutex<BTreeMap<NodeId, RegionError>>,
) -> Result<Vec<RegionOutcome>, RegionError> {
    let (node, address) = match address(state, call.node) {
        Ok(address) => (call.node, address),
        // What lay on a node that will never return counts as dropped.
        Err(_) if matches!(call.action, RegionAction::Drop | RegionAction::Undo) => {
            let done =
                |target: &RegionTarget| RegionOutcome { region: target.region, result: Ok(RegionDone::default()) };
            return Ok(call.regions.iter().map(done).collect());
        }
        Err(removed) => return Err(removed),
    };
    if let Some(error) = silent.lock().get(&node) {
        return Err(error.clone());
    }
    // A call ends before its step does, so that the error names the node and the node's return resumes it.
    let limit = match call.action {
        RegionAction::Create(_) | RegionAction::Drop => state.options.procedures.step_timeout / 2,
        _ => state.options.rewrite_timeout,
    };
    let answer = within(limit, state.datanodes.execute(&address, call)).await;
    let unreachable = answer.as_ref().err().filter(|error| Gravity::of(error) == Gravity::Unreachable);
    silent.lock().extend(unreachable.map(|error| (node, error.clone())));
    answer
}

/// Of equal failures, it tells of the earliest statement's, which is the one that PostgreSQL would have stopped at.
fn gravest(mut failures: Vec<Failure<'_>>) -> Option<CallError> {
    const NAMED: usize = 8;
    failures.sort_by_key(|failure| (Reverse(Gravity::of(&failure.error)), failure.lines().first().copied()));
    let (first @ Failure { work, route: Route { region, node }, error }, rest) = failures.split_first()?;
    let (place, verb) = match Gravity::of(error) {
        Gravity::Busy => (String::new(), "is busy"),
        Gravity::Unreachable => (String::new(), "did not answer"),
        Gravity::Refused | Gravity::Superseded => (place(first.lines()), "refused the change"),
    };
    let cause = without_region(&error.message, *region);
    let mut text = format!("{place}region {region} of table {} on node {node} {verb}: {cause}", work.table);
    let is_alike = |other: &&Failure| Gravity::of(&other.error) == Gravity::of(error) && other.lines() == first.lines();
    let others: Vec<_> = rest.iter().filter(is_alike).map(|other| other.route.region.to_string()).collect();
    if !others.is_empty() {
        let more = if others.len() > NAMED { format!(" and {} more", others.len() - NAMED) } else { String::new() };
        text += &format!(" (likewise region {}{more})", others[..others.len().min(NAMED)].join(", "));
    }
    Some(CallError::new(*node, error, text))
}

/// A datanode's message, for a sentence that has named the region already.
fn without_region(message: &str, region: RegionId) -> String {
    match message.strip_prefix(&format!("region {region}")) {
        Some(rest) if rest.starts_with(' ') => format!("it{rest}"),
        rest => rest.and_then(|rest| rest.strip_prefix(": ")).unwrap_or(message).to_owned(),
    }
}

/// Drops every region of `works`, whatever they planned: the logical ones, and then the others.
pub(crate) async fn drop_regions(state: &TermState, context: &mut Context, works: Vec<&RegionWork>) -> Answer {
    for is_logical in [true, false] {
        let round = works.iter().filter(|work| work.is_logical == is_logical);
        let drops: Vec<_> = round.map(|work| Work::of(work, RegionAction::Drop)).collect();
        dispatch(state, context, &drops).await?;
    }
    Ok(())
}

/// Refuses to drop a region on which someone has built a view or the like. A DROP must stay possible while a node is
/// down, so a node that does not answer soon is passed over.
pub(crate) async fn require_droppable(state: &TermState, works: &[RegionWork]) -> Result<(), StepError> {
    let drops = || works.iter().filter(|work| work.drops() || work.hides);
    let on_postgres = |route: &&Route| state.nodes.engine(route.node) == EngineKind::Postgres;
    let routes: Vec<_> = drops().flat_map(|work| &work.routes).filter(on_postgres).copied().collect();
    let ask = |(node, regions): (NodeId, Vec<RegionId>)| async move {
        if !state.nodes.alive().contains(&node) {
            return Ok(());
        }
        for page in regions.chunks(DROP_CHECK_REGIONS) {
            let Ok(reports) = within(state.options.node_timeout, inspect_node(state, node, Some(page))).await else {
                break;
            };
            for report in reports {
                let route = Route { region: report.region, node };
                if let Err(cause) = report.check_droppable()
                    && let Some(RegionWork { table, lines, .. }) = drops().find(|work| work.routes.contains(&route))
                {
                    let (place, region) = (place(lines), route.region);
                    return Err(StepError::refused(format!(
                        "{place}region {region} of table {table} on node {node} cannot be dropped: {cause}"
                    )));
                }
            }
        }
        Ok(())
    };
    futures::future::try_join_all(by_node(&routes).into_iter().map(ask)).await.map(drop)
}

/// Raises the regions' fences and changes nothing else. A call of an abandoned procedure may still be on its way, so a
/// look at the regions counts only after this. The caller must not have prepared a change of its own.
pub(crate) async fn shut_out_late_calls(
    state: &TermState,
    context: &mut Context,
    table: &QualifiedName,
    routes: &[Route],
) -> Answer {
    dispatch(state, context, &[Work::new(table, routes, RegionAction::Undo)]).await.map(drop)
}

pub(crate) async fn inspect_node(
    state: &TermState,
    node: NodeId,
    regions: Option<&[RegionId]>,
) -> Result<Vec<RegionReport>, RegionError> {
    let step_timeout = state.options.procedures.step_timeout;
    let limit = if regions.is_some() { step_timeout / 2 } else { step_timeout * 10 };
    within(limit, state.datanodes.inspect(&address(state, node)?, &state.cluster_id, node, regions)).await
}

/// Like [`inspect_node`], and the node reads the regions' data through, which takes as long as they are large.
pub(crate) async fn inspect_data(
    state: &TermState,
    node: NodeId,
    regions: Option<&[RegionId]>,
) -> Result<Vec<RegionReport>, RegionError> {
    let limit = state.options.rewrite_timeout.max(state.options.procedures.step_timeout);
    within(limit, state.datanodes.inspect_data(&address(state, node)?, &state.cluster_id, node, regions)).await
}

pub(crate) async fn exchange_marks(
    state: &TermState,
    node: NodeId,
    store: Option<StoreMark>,
) -> Result<NodeMarks, RegionError> {
    within(MARK_TIMEOUT, state.datanodes.exchange_marks(&address(state, node)?, &state.cluster_id, node, store)).await
}

/// Whether the node and its engine answer just now.
pub(crate) async fn answers_probe(state: &TermState, node: NodeId) -> bool {
    within(state.options.node_timeout, inspect_node(state, node, Some(&[]))).await.is_ok()
}

/// What the nodes hold of these regions. A region that is missing, or whose node was removed, has no report.
pub(crate) async fn inspect(
    state: &TermState,
    routes: &[Route],
) -> Result<BTreeMap<RegionId, RegionReport>, StepError> {
    inspect_routes(state, routes, false).await
}

pub(crate) async fn inspect_routes(
    state: &TermState,
    routes: &[Route],
    read_data: bool,
) -> Result<BTreeMap<RegionId, RegionReport>, StepError> {
    let mut reports = BTreeMap::new();
    for (node, regions) in by_node(routes).into_iter().filter(|(node, _)| state.nodes.address(*node).is_some()) {
        let unreachable =
            |error| StepError::unreachable(node_resource(node), format!("node {node} did not answer: {error}"));
        let answer = match read_data {
            true => inspect_data(state, node, Some(&regions)).await,
            false => inspect_node(state, node, Some(&regions)).await,
        };
        reports.extend(answer.map_err(unreachable)?.into_iter().map(|report| (report.region, report)));
    }
    Ok(reports)
}

/// Shows `visit` a region's rows until it returns false. Returns whether it saw them all.
pub(crate) async fn scan(
    state: &TermState,
    route: Route,
    version: u64,
    mut visit: impl FnMut(TextRow) -> bool + Send,
) -> Result<bool, StepError> {
    let address = address(state, route.node).map_err(StepError::fatal)?;
    let scan = state.datanodes.scan(&address, &state.cluster_id, route, version, &mut visit);
    within(state.options.rewrite_timeout, scan).await.map_err(|error| {
        let message = format!("cannot read region {} on node {}: {error}", route.region, route.node);
        StepError::unreachable(node_resource(route.node), message)
    })
}
