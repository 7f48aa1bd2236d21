//! Calls to the two datanodes of a move.

use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::Route;
use metasrv_catalog::job::Job;
use metasrv_catalog::region::{
    Fence, MoveAction, MoveCall, MoveProgress, MoveSource, RegionAction, RegionError, RegionErrorKind,
};
use metasrv_procedure::{Context, StepError};
use metasrv_types::{NodeId, RegionId};

use super::Move;
use crate::datanodes::{Refusal, Work, fences, within};
use crate::jobs::needs_restart;
use crate::state::{TermState, node_resource};

/// What each region of a group adds to a call's time-out.
const TIME_PER_REGION: Duration = Duration::from_millis(20);
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);

/// The outer error makes the step run again, or ends the term.
pub(crate) type Answer<T> = Result<Result<T, Refusal>, StepError>;

impl Move {
    /// The node that an action is for, and what it is asked to do.
    fn addressee(&self, action: &MoveAction) -> (NodeId, &'static str) {
        match action {
            MoveAction::Check | MoveAction::Capture => (self.from, "hand over"),
            MoveAction::Seal => (self.from, "seal"),
            MoveAction::Release => (self.from, "take back"),
            MoveAction::Copy(_) | MoveAction::Finish => (self.to, "copy"),
            MoveAction::Activate => (self.to, "activate"),
        }
    }
}

fn removed() -> RegionError {
    RegionError::new(RegionErrorKind::Failed, "the node was removed")
}

/// Sorts a call's failure. `what` says which node failed at what.
fn judge<T>(node: NodeId, what: &str, answer: Result<T, RegionError>) -> Answer<T> {
    let error = match answer {
        Ok(answer) => return Ok(Ok(answer)),
        Err(error) => error,
    };
    let message = format!("{what}: {error}");
    match error.kind {
        RegionErrorKind::StaleTerm => Err(StepError::superseded(error)),
        RegionErrorKind::Unavailable | RegionErrorKind::WrongNode => {
            Err(StepError::unreachable(node_resource(node), message))
        }
        RegionErrorKind::Busy | RegionErrorKind::StaleFence => Err(StepError::retry(message)),
        RegionErrorKind::BadData | RegionErrorKind::Failed => Ok(Err(Refusal(message))),
    }
}

impl TermState {
    /// The region, and then those that it hosts.
    pub(crate) fn moving_regions(&self, region: RegionId) -> Vec<RegionId> {
        self.catalog.read().catalog.region_group(region).iter().map(|(_, route)| route.region).collect()
    }

    /// Where the group's regions lie on `node`, or would.
    pub(crate) fn routes_on(&self, region: RegionId, node: NodeId) -> Vec<Route> {
        self.moving_regions(region).into_iter().map(|region| Route { region, node }).collect()
    }

    pub(crate) fn move_call_timeout(&self, regions: usize) -> Duration {
        self.options.procedures.step_timeout / 2 + TIME_PER_REGION * regions as u32
    }

    /// Refuses if the node lacks the calls of a move, which are optional. It changes nothing, and takes no fence.
    pub(crate) async fn check_can_move(&self, node: NodeId) -> Answer<()> {
        let (fence, floor) = (Fence::default(), Fence::default());
        let (cluster_id, action) = (self.cluster_id.clone(), MoveAction::Check);
        let call = MoveCall { cluster_id, node, fence, floor, move_id: String::new(), regions: Vec::new(), action };
        let answer = self.send_move(call, self.options.node_timeout).await;
        judge(node, &format!("node {node} cannot take part in a move"), answer.map(drop))
    }

    /// Sends one action, under a new fence, to the node that it concerns.
    pub(crate) async fn move_call(
        &self,
        context: &mut Context,
        moving: &Move,
        action: MoveAction,
    ) -> Answer<MoveProgress> {
        let (node, verb) = moving.addressee(&action);
        let (fence, floor) = fences(context).await?;
        let regions = self.moving_regions(moving.region);
        let (limit, holds_up_writers) = (self.move_call_timeout(regions.len()), action == MoveAction::Finish);
        let (cluster_id, move_id) = (self.cluster_id.clone(), moving.id.clone());
        let call = MoveCall { cluster_id, node, fence, floor, move_id, regions, action };
        let answer = tokio::select! {
            biased;
            answer = self.send_move(call, limit) => answer,
            silent = self.until_silent(node), if holds_up_writers => Err(silent),
        };
        judge(node, &format!("node {node} did not {verb} region {} of table {}", moving.region, moving.table), answer)
    }

    async fn send_move(&self, call: MoveCall, limit: Duration) -> Result<MoveProgress, RegionError> {
        match self.nodes.address(call.node) {
            Some(address) => within(limit, self.datanodes.move_regions(&address, call)).await,
            None if call.action == MoveAction::Release => Ok(MoveProgress::default()),
            None => Err(removed()),
        }
    }

    async fn until_silent(&self, node: NodeId) -> RegionError {
        while self.nodes.alive().contains(&node) {
            tokio::time::sleep(LIVENESS_INTERVAL).await;
        }
        RegionError::new(RegionErrorKind::Unavailable, "its heartbeats have stopped")
    }

    /// Has the target copy for a moment.
    pub(crate) async fn copy(&self, context: &mut Context, moving: &Move) -> Answer<MoveProgress> {
        let Some(address) = self.nodes.address(moving.from) else {
            return Ok(Err(Refusal(format!("node {}, which held region {}, was removed", moving.from, moving.region))));
        };
        let schemas = {
            let cached = self.catalog.read();
            cached
                .catalog
                .region_group(moving.region)
                .iter()
                .map(|(table, _)| Arc::new(table.region_schema()))
                .collect()
        };
        self.move_call(context, moving, MoveAction::Copy(MoveSource { node: moving.from, address, schemas })).await
    }

    /// Undoes a move whose route has not changed. Neither node waits for the other, and writers are let in first.
    pub(crate) async fn undo_move(&self, context: &mut Context, moving: &Move, copies: Vec<Route>) -> Answer<()> {
        let released = self.move_call(context, moving, MoveAction::Release).await;
        let dropped = self.drop_copies(context, moving, copies).await;
        Ok(released?.and(dropped?))
    }

    /// Drops what the move has left at these places. A region that serves there is not its to drop: after a restore,
    /// it may hold the only rows.
    pub(super) async fn drop_copies(&self, context: &mut Context, moving: &Move, mut copies: Vec<Route>) -> Answer<()> {
        let reports = self.inspect(&copies).await?;
        copies.retain(|Route { region, node }| {
            let held = reports.get(region).filter(|report| report.schema.is_some());
            let is_own = held.is_none_or(|report| report.moving.as_ref().is_some_and(|it| it.id == moving.id));
            if !is_own {
                context.warn(format!("node {node} has a region {region} of its own, which stays. See: metasrv verify"));
            }
            is_own
        });
        self.drop_moved(context, moving, &copies).await
    }

    pub(crate) async fn drop_moved(&self, context: &mut Context, moving: &Move, routes: &[Route]) -> Answer<()> {
        self.dispatch(context, &[Work { table: &moving.table, routes, hosts: &[], action: RegionAction::Drop }])
            .await?
            .verdict()
    }

    /// The jobs whose actors read or write the region.
    pub(crate) fn jobs_on(&self, region: RegionId) -> Vec<Arc<Job>> {
        let catalog = &self.catalog.read().catalog;
        let jobs = catalog.table_by_region(region).into_iter().flat_map(|table| catalog.jobs_using(table.id.into()));
        jobs.filter(|job| job.actor().is_some()).cloned().collect()
    }

    /// Starts those of them that their nodes have lost. The supervisor cannot, while a long copy holds their locks.
    pub(crate) async fn revive_jobs_on(&self, context: &mut Context, region: RegionId) -> Result<(), StepError> {
        let (alive, mut missing) = (self.nodes.alive(), Vec::new());
        for job in self.jobs_on(region).into_iter().filter(|job| alive.contains(&job.node)) {
            if needs_restart(&job, Some(&self.actors_on(job.node).await), &alive) {
                missing.push(job);
            }
        }
        self.start_actors(context, missing).await
    }
}
