//! MigrateRegion's first step, which changes nothing: every reason to refuse, and the choice of a target.

use std::sync::Arc;

use metasrv_catalog::region::enforces_foreign_keys;
use metasrv_catalog::{CheckSupport, MAX_CHANGE_BYTES, Route, Table};
use metasrv_plan::{PlanError, PlanErrorKind, check_size, needs_postgres};
use metasrv_procedure::{Context, StepError};
use metasrv_types::{NodeId, RegionId};

use super::{Goal, Request, jobs_on, routes};
use crate::common::{lock_key, refusal, refuse};
use crate::datanodes::{self, Answer, CallError, Move, change_id};
use crate::operations::PlannedMove;
use crate::poison;
use crate::state::{Placement, TermState, node_resource};

/// The moves, and the room that each takes on its target. A rebalance leaves out a region that has moved or gone.
pub(super) async fn plan(
    state: &Arc<TermState>,
    context: &mut Context,
    Request { region, goal }: &Request,
) -> Result<Vec<(Move, Placement)>, StepError> {
    let Goal::Planned(planned) = goal else {
        return Ok(Vec::from_iter(plan_one(state, context, *region, goal).await?));
    };
    let mut moves = Vec::new();
    for PlannedMove { region, from, to, .. } in planned {
        if routes::owner(&state.catalog.read().catalog, *region) == Some(*from) {
            moves.extend(plan_one(state, context, *region, &Goal::To(*to)).await?);
        }
    }
    Ok(moves)
}

/// `None` if a drain has nothing left to do for the region.
async fn plan_one(
    state: &Arc<TermState>,
    context: &mut Context,
    region: RegionId,
    goal: &Goal,
) -> Result<Option<(Move, Placement)>, StepError> {
    let found = {
        let catalog = &state.catalog.read().catalog;
        catalog.table_by_region(region).cloned().zip(routes::owner(catalog, region))
    };
    let (table, from) = match (found, goal) {
        (Some((table, from)), Goal::Off { node, .. }) if from == *node && table.physical.is_none() => (table, from),
        (_, Goal::Off { .. }) => return Ok(None),
        (Some(found), _) => found,
        (None, _) => return Err(no_region(region)),
    };
    if let Some((host, physical)) = table.host_of(region).zip(table.physical.as_ref()) {
        let message = format!(
            "region {region} of logical table {} lives in region {host} of table {}, and moves with it. Migrate that",
            table.name, physical.name
        );
        return Err(refuse(PlanErrorKind::Invalid, message));
    }
    // A region that was made after the locks were derived is not under them.
    if !context.holds(&lock_key(state.table_locks(&table.name))) {
        return Err(no_region(region));
    }
    check_poisons(state, context, &table, region).map_err(refusal)?;
    let (to, placement) = match goal {
        Goal::To(to) => named_target(state, context, region, from, *to).await?,
        _ => lightest_target(state, context, region, from).await?,
    };
    check_group(state, region, from, to).await?;
    let id = change_id(context.procedure_id());
    Ok(Some((Move { id, table: table.name.clone(), region, from, to }, placement)))
}

fn no_region(region: RegionId) -> StepError {
    refuse(PlanErrorKind::NotFound, format!("there is no region {region}. See: metasrv region list"))
}

/// Refuses a group whose new routes would not fit one commit, or that would leave rows behind.
async fn check_group(state: &TermState, region: RegionId, from: NodeId, to: NodeId) -> Result<(), StepError> {
    check_size(&routes::reroute(&state.catalog.snapshot(), &[Route { region, node: to }])).map_err(|_| {
        let limit = MAX_CHANGE_BYTES >> 20;
        let message = format!("the logical tables in region {region} take more than {limit} MiB to reroute");
        refuse(PlanErrorKind::TooLarge, message + ". Drop some first")
    })?;
    state.restore_hook.review_move(state, Route { region, node: from }).await
}

/// A repair looks for regions where their poison says that they are, so a poisoned region must not move.
fn check_poisons(state: &TermState, context: &Context, table: &Table, region: RegionId) -> Result<(), PlanError> {
    let poisons = context.poisons();
    if poisons.is_empty() {
        return Ok(());
    }
    let catalog = &state.catalog.read().catalog;
    let group = catalog.region_group(region).into_iter().map(|(table, _)| &table.name);
    let (refusals, jobs) = (poison::refusals(&poisons), catalog.jobs_using(table.id.into()).map(|job| &job.name));
    if let Some(message) = group.chain(jobs).find_map(|name| refusals.get(name)) {
        return Err(PlanError::new(PlanErrorKind::InUse, message));
    }
    poison::require_no_leftovers(&poisons, region)
}

async fn named_target(
    state: &Arc<TermState>,
    context: &Context,
    region: RegionId,
    from: NodeId,
    to: NodeId,
) -> Result<(NodeId, Placement), StepError> {
    let placement = Placement::new(state, vec![to; datanodes::moving_regions(state, region).len()]);
    let (nodes, alive) = (&state.nodes, state.nodes.alive());
    let unfit = |message| Err(refuse(PlanErrorKind::NoDatanode, message));
    if to == from {
        return Err(refuse(PlanErrorKind::AlreadyExists, format!("region {region} is already on node {to}")));
    } else if nodes.address(to).is_none() {
        return Err(refuse(PlanErrorKind::NotFound, format!("there is no node {to}. See: metasrv node list")));
    } else if nodes.is_drained(to) {
        return unfit(format!("node {to} is drained. Choose another, or run: metasrv node undrain {to}"));
    } else if !alive.contains(&to) {
        return unfit(format!("node {to} is not alive. Start it, or choose another from: metasrv node list"));
    } else if nodes.address(from).is_none() {
        return unfit(format!("node {from} was removed, and region {region} with it. See: metasrv verify"));
    } else if !alive.contains(&from) {
        return unfit(format!("node {from}, which has the only copy of region {region}, is not alive. Start it first"));
    }
    check_source(state, context, from).await?;
    check_target(state, region, to).await.map_err(unsupported)?;
    Ok((to, placement))
}

/// Tries the nodes from the least loaded up. It waits for one that is down only if no other will do.
async fn lightest_target(
    state: &Arc<TermState>,
    context: &Context,
    region: RegionId,
    from: NodeId,
) -> Result<(NodeId, Placement), StepError> {
    if !state.nodes.is_drained(from) {
        return Err(refuse(PlanErrorKind::Invalid, format!("node {from} is no longer drained")));
    }
    check_source(state, context, from).await?;
    let regions = datanodes::moving_regions(state, region).len();
    let (mut candidates, mut refused, mut silent) = (state.nodes.open(), None, None);
    while let Some((to, placement)) = Placement::on_lightest(state, &candidates, regions) {
        match check_target(state, region, to).await {
            Ok(()) => return Ok((to, placement)),
            Err(CallError::Interrupted(error)) => silent = Some(error),
            Err(refusal) => refused = Some(unsupported(refusal)),
        }
        candidates.retain(|node| *node != to);
    }
    let down = state.nodes.list(&Default::default()).into_iter().find(|node| !node.alive && !node.drained);
    let down = down.map(|node| {
        let message = format!("no live node can take region {region}. Start node {}, or cancel the drain", node.id);
        StepError::unreachable(node_resource(node.id), message)
    });
    let none = || refuse(PlanErrorKind::NoDatanode, format!("no other node is left to take region {region}"));
    Err(silent.or(down).or(refused).unwrap_or_else(none))
}

fn unsupported(error: CallError) -> StepError {
    match error {
        CallError::Refused(cause) => refuse(PlanErrorKind::Unsupported, cause),
        CallError::Interrupted(error) => error,
    }
}

async fn check_source(state: &TermState, context: &Context, node: NodeId) -> Result<(), StepError> {
    context.checkpoint().await?;
    datanodes::check_can_move(state, node).await.map_err(unsupported)
}

async fn check_target(state: &TermState, region: RegionId, node: NodeId) -> Answer {
    datanodes::check_can_move(state, node).await?;
    check_fit(state, region, node)?;
    match datanodes::inspect(state, &datanodes::routes_on(state, region, node)).await?.into_keys().next() {
        Some(held) => {
            Err(CallError::Refused(format!("node {node} already has a stray region {held}. See: metasrv verify")))
        }
        None => Ok(()),
    }
}

/// Refuses a node that lacks what the region's tables or jobs need.
pub(crate) fn check_fit(state: &TermState, region: RegionId, node: NodeId) -> Answer {
    check_enforcement(state, region, node)?;
    match jobs_on(state, region).first().filter(|_| state.nodes.lacks_jobs(node)) {
        Some(job) => Err(CallError::Refused(format!(
            "node {node} runs no stream jobs, and job {} uses region {region}",
            job.name
        ))),
        None => Ok(()),
    }
}

/// Refuses a move after which a constraint or a unique index would no longer be enforced.
fn check_enforcement(state: &TermState, region: RegionId, to: NodeId) -> Answer {
    let catalog = state.catalog.read().catalog.clone();
    for (table, route) in catalog.region_group(region) {
        let takes_part = |node| enforces_foreign_keys(state.nodes.engine(node), state.nodes.runs_steps(node));
        let mut keys = catalog.referrers(&table.name).chain([table]).flat_map(|end| {
            end.enforced_foreign_keys().filter(|(_, key)| end.id == table.id || key.referenced_table == table.name)
        });
        if let Some((key, _)) = keys.next().filter(|_| takes_part(route.node) && !takes_part(to)) {
            return Err(CallError::Refused(format!(
                "table {}: node {to} cannot enforce foreign key {}",
                table.name, key.name
            )));
        }
        let before = table.unenforceable(state.nodes.check_support(route.node));
        let mut after = table.unenforceable(state.nodes.check_support(to)).into_iter();
        if let Some(lost) = after.find(|lost| before.iter().all(|it| it.id != lost.id)) {
            return Err(CallError::Refused(format!("table {}: {}", table.name, lost.refusal(to))));
        }
        let [is_exact, stays_exact] = [route.node, to].map(|it| state.nodes.check_support(it) == CheckSupport::Full);
        if let Some(what) = needs_postgres(table).filter(|_| is_exact && !stays_exact) {
            return Err(CallError::Refused(format!(
                "table {}: {what} needs PostgreSQL regions, and node {to} has another engine",
                table.name
            )));
        }
    }
    Ok(())
}
