//! Calls to datanodes about jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use metasrv_catalog::Route;
use metasrv_catalog::job::{
    ActorStatus, InputState, Job, SourceDescription, SourceQuery, StateTable, StreamAction, StreamCall,
};
use metasrv_catalog::region::{RegionError, RegionErrorKind};
use metasrv_plan::{PlanError, PlanErrorKind};
use metasrv_procedure::{Context, StepError};
use metasrv_types::{NodeId, RegionId};

use crate::datanodes::{by_node, fences, gone, within};
use crate::limits::CONCURRENT_CALLS;
use crate::state::{TermState, node_resource};

/// A source that these many nodes cannot describe is taken to be at fault.
const DESCRIBE_ATTEMPTS: usize = 3;

pub(crate) type Descriptions = BTreeMap<SourceQuery, SourceDescription>;
pub(super) type Call = (NodeId, StreamAction);

/// One call to each node that holds some of `routes`.
pub(super) fn on_regions(routes: &[Route], action: impl Fn(Vec<RegionId>) -> StreamAction) -> Vec<Call> {
    by_node(routes).into_iter().map(|(node, regions)| (node, action(regions))).collect()
}

fn step_error(node: NodeId, error: &RegionError) -> StepError {
    match error.kind {
        RegionErrorKind::StaleTerm => StepError::superseded(error),
        RegionErrorKind::Unavailable | RegionErrorKind::WrongNode => {
            StepError::unreachable(node_resource(node), format!("node {node}: {error}"))
        }
        RegionErrorKind::Busy | RegionErrorKind::StaleFence => StepError::retry(format!("node {node}: {error}")),
        RegionErrorKind::BadData | RegionErrorKind::Failed => StepError::fatal(format!("node {node} refused: {error}")),
    }
}

impl TermState {
    /// Sends the calls at once under one new fence, so none may concern what another does.
    async fn send(
        &self,
        context: &mut Context,
        calls: Vec<Call>,
    ) -> Result<Vec<(NodeId, Result<Vec<InputState>, RegionError>)>, StepError> {
        if calls.is_empty() {
            return Ok(Vec::new());
        }
        let (fence, floor) = fences(context).await?;
        let send = |(node, action): Call| async move {
            let limit = match action {
                // Making a slot waits for the source's open transactions.
                StreamAction::Provision(_) | StreamAction::Release { .. } => self.options.rewrite_timeout,
                StreamAction::Start(_) | StreamAction::Stop { .. } => self.options.node_timeout,
                _ => self.options.procedures.step_timeout / 2,
            };
            let answer = match (self.nodes.address(node), action) {
                (None, StreamAction::Detach { .. } | StreamAction::Stop { .. }) => Ok(Vec::new()),
                (None, _) => Err(gone(node)),
                // It holds nothing of any job, so an undo has nothing to ask of it.
                (_, StreamAction::Detach { .. }) if self.nodes.lacks_jobs(node) => Ok(Vec::new()),
                (Some(address), action) => {
                    let call = StreamCall { cluster_id: self.cluster_id.clone(), node, fence, floor, action };
                    within(limit, self.datanodes.stream(&address, call)).await
                }
            };
            (node, answer)
        };
        let answers: Vec<_> = futures::stream::iter(calls).map(send).buffered(CONCURRENT_CALLS).collect().await;
        match answers
            .iter()
            .filter_map(|(_, answer)| answer.as_ref().err())
            .find(|e| e.kind == RegionErrorKind::StaleTerm)
        {
            Some(error) => Err(StepError::superseded(error)),
            None => Ok(answers),
        }
    }

    /// Fails the step unless every call succeeds. A refusal outranks a retry.
    pub(crate) async fn send_all(&self, context: &mut Context, calls: Vec<Call>) -> Result<Vec<InputState>, StepError> {
        let answers = self.send(context, calls).await?;
        let failures = answers.iter().filter_map(|(node, answer)| Some((*node, answer.as_ref().err()?)));
        let is_refusal = |error: &RegionError| matches!(error.kind, RegionErrorKind::BadData | RegionErrorKind::Failed);
        match failures.min_by_key(|(_, error)| !is_refusal(error)) {
            Some((node, error)) => Err(step_error(node, error)),
            None => Ok(answers.into_iter().filter_map(|(_, answer)| answer.ok()).flatten().collect()),
        }
    }

    /// Returns each call's failure, if any, for calls that the step can do without.
    pub(super) async fn try_all(
        &self,
        context: &mut Context,
        calls: Vec<Call>,
    ) -> Result<Vec<Option<StepError>>, StepError> {
        let answers = self.send(context, calls).await?;
        Ok(answers.into_iter().map(|(node, answer)| answer.err().map(|error| step_error(node, &error))).collect())
    }

    pub(crate) async fn attach(&self, context: &mut Context, states: Vec<StateTable<'_>>) -> Result<(), StepError> {
        for state in states {
            let attach = |regions| StreamAction::Attach { state: state.id, kind: state.kind, regions };
            self.send_all(context, on_regions(&state.table.routes, attach)).await?;
        }
        Ok(())
    }

    /// Gives new jobs their state tables, and what they need outside the cluster.
    pub(crate) async fn provision(&self, context: &mut Context, jobs: &[&Arc<Job>]) -> Result<(), StepError> {
        self.attach(context, jobs.iter().flat_map(|job| job.state_tables()).collect()).await?;
        let calls = jobs.iter().map(|job| (job.node, StreamAction::Provision(Arc::clone(job)))).collect();
        self.send_all(context, calls).await.map(drop)
    }

    pub(crate) async fn build_actors(&self, context: &mut Context, jobs: Vec<Arc<Job>>) -> Result<(), StepError> {
        let calls =
            jobs.into_iter().filter(|job| job.actor().is_some()).map(|job| (job.node, StreamAction::Build(job)));
        self.send_all(context, calls.collect()).await.map(drop)
    }

    /// Why the job's node cannot run it, if it cannot.
    pub(crate) async fn try_build(
        &self,
        context: &mut Context,
        job: &Arc<Job>,
    ) -> Result<Option<StepError>, StepError> {
        Ok(self.try_all(context, vec![(job.node, StreamAction::Build(job.clone()))]).await?.pop().flatten())
    }

    /// An actor that cannot be started now is left to the supervisor, which may move it. Waiting here would hold the
    /// very lock that the move needs.
    pub(crate) async fn start_actors(&self, context: &mut Context, mut jobs: Vec<Arc<Job>>) -> Result<(), StepError> {
        jobs.retain(|job| job.actor().is_some());
        self.stage_jobs_resumed(context, &jobs);
        let calls = jobs.iter().map(|job| (job.node, StreamAction::Start(job.clone()))).collect();
        for (job, failure) in jobs.iter().zip(self.try_all(context, calls).await?) {
            if let Some(error) = failure {
                context.warn(format!("job {} has not started yet, and will once it can: {error}", job.name));
            }
        }
        Ok(())
    }

    /// Stops a table's reader at a commit boundary if it can be reached, and then seals each region where it stands.
    pub(crate) async fn seal(&self, context: &mut Context, job: &Job) -> Result<Vec<InputState>, StepError> {
        self.stop_actors(context, &[job]).await?;
        let Some(state) = job.state_tables().next() else { return Ok(Vec::new()) };
        self.send_all(
            context,
            on_regions(&state.table.routes, |regions| StreamAction::Seal { state: state.id, regions }),
        )
        .await
    }

    /// An actor that is not reached ends by itself, once its regions refuse it.
    pub(crate) async fn stop_actors(&self, context: &mut Context, jobs: &[&Job]) -> Result<(), StepError> {
        let alive = self.nodes.alive_for_jobs();
        let reachable = jobs.iter().filter(|job| alive.contains(&job.node));
        let calls =
            reachable.filter_map(|job| Some((job.node, StreamAction::Stop { job: job.id, actor: job.actor()? })));
        self.try_all(context, calls.collect()).await.map(drop)
    }

    pub(crate) async fn actors_on(&self, node: NodeId) -> Result<Vec<ActorStatus>, RegionError> {
        let address = self.nodes.address(node).ok_or_else(|| gone(node))?;
        within(self.options.node_timeout, self.datanodes.actors(&address, &self.cluster_id, node)).await
    }

    /// The answers to all that planning a task must know of sources.
    pub(crate) async fn describe_all(&self, queries: Vec<SourceQuery>) -> Result<Descriptions, PlanError> {
        let mut descriptions = Descriptions::new();
        for query in queries {
            let description = self.describe(&query).await?;
            descriptions.insert(query, description);
        }
        Ok(descriptions)
    }

    /// Asks live datanodes about a source, since only they connect to one.
    async fn describe(&self, query: &SourceQuery) -> Result<SourceDescription, PlanError> {
        let mut failure = PlanError::new(
            PlanErrorKind::NoDatanode,
            "no datanode that runs stream jobs is alive to reach the source. Start one with: metasrv datanode",
        );
        for node in self.nodes.alive_for_jobs().into_iter().take(DESCRIBE_ATTEMPTS) {
            let Some(address) = self.nodes.address(node) else { continue };
            let limit = self.options.procedures.step_timeout / (DESCRIBE_ATTEMPTS as u32 + 1);
            match within(limit, self.datanodes.describe(&address, &self.cluster_id, node, query)).await {
                Ok(description) => return Ok(description),
                // Another node may hold the secret, but a refusal says more than a later node's silence.
                Err(error) if failure.kind() == PlanErrorKind::NoDatanode || error.kind == RegionErrorKind::BadData => {
                    failure = PlanError::new(PlanErrorKind::Invalid, format!("{error} (asked from node {node})"));
                }
                Err(_) => {}
            }
        }
        Err(failure)
    }
}
