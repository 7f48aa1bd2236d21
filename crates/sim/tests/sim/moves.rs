//! MigrateRegion: its refusals, and what becomes of it when an operator or a node gets in its way.

use std::time::Duration;

use metasrv_catalog::region::{EngineKind, RegionErrorKind};
use metasrv_kv::testing::Fault;
use metasrv_procedure::{Cancellation, ProcedureId, State};
use metasrv_sim::{Ask, Cluster, Effect, Mishap, Refusal};
use metasrv_types::{NodeId, RegionId};

use crate::jobs::JOBS;
use crate::{ADD_COLUMN, NODE_1, NODE_2, NODE_3, assert_error_names};

/// Its one region is on node 1.
const CREATE_T: &str = "
    CREATE TABLE t (id int PRIMARY KEY CONSTRAINT positive CHECK (id > 0));
    INSERT INTO t VALUES (1), (2), (3);";
const CREATE_LOGICAL: &str = "CREATE TABLE l (id int PRIMARY KEY) WITH (on_physical_table = 't')";

pub async fn first_region(cluster: &Cluster, table: &str) -> RegionId {
    cluster.table(table).await.unwrap().routes[0].region
}

async fn node_of(cluster: &Cluster, table: &str) -> NodeId {
    cluster.table(table).await.unwrap().routes[0].node
}

async fn with_table() -> (Cluster, RegionId) {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    let region = first_region(&cluster, "t").await;
    (cluster, region)
}

/// Submits the move, and holds its call or commit of this number for a moment. `None` if it has fewer.
async fn held_at(cluster: &Cluster, on: Option<Effect>, number: usize, ask: Ask) -> Option<ProcedureId> {
    cluster.set_trap(on, number, Mishap::Network(Fault::DelayRequest(Duration::from_millis(500))));
    let id = cluster.submit(ask).await;
    let is_due = async || cluster.trap_has_sprung() || cluster.get(id).await.state.is_finished();
    cluster.until("the effect", async || is_due().await.then_some(())).await;
    (!cluster.get(id).await.state.is_finished()).then_some(id)
}

/// The calls of an undisturbed move of some rows, by number.
const SECOND_COPY: usize = 2;
const FINISH: usize = 4;
const ACTIVATE: usize = 5;

async fn held_at_call(cluster: &Cluster, call: usize, region: RegionId) -> ProcedureId {
    held_at(cluster, Some(Effect::Move), call, Ask::Migrate(region, NODE_2)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_region_moves_with_its_rows_and_no_timer_lies_between_seal_and_activation() {
    let (cluster, region) = with_table().await;
    let before = cluster.contents().await;
    for node in [NODE_2, NODE_1] {
        let done = cluster.done(Ask::Migrate(region, node)).await;
        assert_eq!((&done.output["to"], &done.output["rows_copied"]), (&node.0.into(), &3.into()));
        assert_eq!((node_of(&cluster, "t").await, cluster.owners(region)), (node, vec![node]));
    }
    assert_eq!(cluster.count("writers waited"), 0);
    assert_eq!(cluster.contents().await, before);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_move_that_cannot_work_is_refused_before_any_effect() {
    let (cluster, region) = with_table().await;
    let refused = async |region, node, why: &[&str]| {
        let info = cluster.run(Ask::Migrate(region, node)).await;
        assert_eq!(info.state, State::Failed, "{why:?}");
        assert_error_names(&info, why);
    };
    refused(RegionId(999), NODE_2, &["no region 999", "region list"]).await;
    refused(region, NodeId(9), &["no node 9", "node list"]).await;
    refused(region, NODE_1, &["already on node 1"]).await;
    cluster.done(Ask::Drain(NODE_3)).await;
    refused(region, NODE_3, &["node 3 is drained", "node undrain 3"]).await;
    for node in [NODE_1, NODE_2] {
        cluster.set_can_move(node, false);
        refused(region, NODE_2, &[&format!("node {node}"), "cannot move regions"]).await;
        cluster.set_can_move(node, true);
    }
    cluster.done(CREATE_LOGICAL).await;
    refused(first_region(&cluster, "l").await, NODE_2, &[&format!("lives in region {region}")]).await;
    for table in ["t", "l"] {
        cluster.set_refusal(NODE_1, Some(Refusal::of(Effect::Apply)));
        cluster.run(format!("ALTER TABLE {table} ADD b int").as_str()).await;
        refused(region, NODE_2, &["poisoned", &format!("repair default.public.{table}")]).await;
        cluster.set_refusal(NODE_1, None);
        cluster.done(Ask::repair(table)).await;
    }
    for node in [NODE_1, NODE_2] {
        cluster.set_up(node, false);
        cluster.until_silent(node).await;
        refused(region, NODE_2, &[&format!("node {node}"), "is not alive"]).await;
        cluster.set_up(node, true);
    }
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_region_that_jobs_use_stays_off_a_node_that_runs_none() {
    let cluster = Cluster::start().await;
    cluster.done(Ask::Drain(NODE_3)).await;
    cluster.done(JOBS).await;
    cluster.deny_jobs(NODE_3).await;
    cluster.done(Ask::Undrain(NODE_3)).await;
    let refused = cluster.run(Ask::Migrate(first_region(&cluster, "fed").await, NODE_3)).await;
    assert_error_names(&refused, &["node 3 runs no stream jobs", "job default.public.fed"]);
}

#[tokio::test(start_paused = true)]
async fn a_copy_shows_its_progress_and_can_be_cancelled() {
    let (cluster, region) = with_table().await;
    let id = held_at_call(&cluster, SECOND_COPY, region).await;
    assert_eq!(cluster.get(id).await.activity.as_deref(), Some("3 rows copied from node 1 to node 2"));
    let leader = cluster.leader().await;
    assert_eq!(leader.verify().await.unwrap(), []);
    assert_eq!(leader.procedures().cancel(id, "test").await.unwrap(), Cancellation::WillUndo);
    assert_eq!(cluster.wait(id).await.state, State::RolledBack);
    assert_eq!(cluster.owners(region), [NODE_1]);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_row_that_the_target_refuses_undoes_the_move_and_poisons_nothing() {
    let (cluster, region) = with_table().await;
    cluster.set_refusal(NODE_2, Some(Refusal { kind: RegionErrorKind::BadData, ..Refusal::of(Effect::Move) }));
    let info = cluster.run(Ask::Migrate(region, NODE_2)).await;
    assert_eq!(info.state, State::RolledBack);
    assert_error_names(&info, &["node 2", &format!("region {region}")]);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_region_is_kept_off_a_node_that_cannot_enforce_its_check() {
    let (cluster, region) = with_table().await;
    cluster.set_engine(NODE_2, EngineKind::Sqlite).await;
    cluster.done("ALTER TABLE t ADD CONSTRAINT odd CHECK (my_function(1))").await;
    let info = cluster.run(Ask::Migrate(region, NODE_2)).await;
    assert_error_names(&info, &["node 2 cannot enforce check constraint odd", "my_function()", "NOT ENFORCED"]);
    // A third of these regions would otherwise go to node 2.
    cluster.done("CREATE TABLE placed (a int CHECK (my_function(a))) PARTITION BY HASH (a) PARTITIONS 9").await;
    cluster.done("ALTER TABLE t DROP CONSTRAINT odd").await;
    assert_eq!(cluster.done(Ask::Migrate(region, NODE_2)).await.warnings, Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn logical_regions_move_with_their_host_and_their_ddl_waits_for_it() {
    let (cluster, region) = with_table().await;
    cluster.done(format!("{CREATE_LOGICAL}; INSERT INTO l VALUES (7)").as_str()).await;
    let id = held_at_call(&cluster, SECOND_COPY, region).await;
    let mut waiters = Vec::new();
    for sql in [CREATE_LOGICAL.replace(" l ", " m ").as_str(), "ALTER TABLE l ADD b int", ADD_COLUMN] {
        waiters.push(cluster.submit(sql).await);
        assert_eq!(cluster.get(waiters[waiters.len() - 1]).await.blocked_by, [id], "{sql}");
    }
    assert_eq!(cluster.wait(id).await.output["rows_copied"], 4);
    for waiter in waiters {
        assert_eq!(cluster.wait(waiter).await.state, State::Done);
    }
    assert_eq!((cluster.regions_on(NODE_1), cluster.regions_on(NODE_2)), (0, 3));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_target_that_dies_while_the_source_is_sealed_lets_writers_back_in() {
    let (cluster, region) = with_table().await;
    let id = held_at_call(&cluster, FINISH, region).await;
    assert_eq!(cluster.owners(region), []);
    cluster.kill(NODE_2);
    assert_eq!(cluster.until_state(id, State::Paused).await.waiting_for.as_deref(), Some("node 2"));
    assert_eq!(cluster.owners(region), [NODE_1]);
    cluster.set_up(NODE_2, true);
    assert_eq!(cluster.wait(id).await.state, State::Done);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_move_outlasts_a_restart_of_either_node_at_any_step() {
    for node in [NODE_1, NODE_2] {
        for effect in 1.. {
            let (cluster, region) = with_table().await;
            let Some(id) = held_at(&cluster, None, effect, Ask::Migrate(region, NODE_2)).await else { break };
            cluster.kill(node);
            cluster.set_up(node, true);
            assert_eq!(cluster.wait(id).await.state, State::Done, "node {node} at effect {effect}");
            cluster.assert_clean().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_abandoned_at_any_step_is_repaired_or_dropped_without_a_trace() {
    let mut ends = Vec::new();
    for drops in [false, true] {
        for effect in 2.. {
            let cluster = Cluster::start().await;
            cluster.done(JOBS).await;
            let ask = Ask::Migrate(first_region(&cluster, "fed").await, NODE_3);
            let Some(id) = held_at(&cluster, None, effect, ask).await else { break };
            let leader = cluster.leader().await;
            // It may have been the last commit that was held.
            if leader.procedures().abandon(id, "test", "it is stuck").await.is_err() {
                break;
            }
            assert_eq!(cluster.run("ALTER TABLE fed ADD a int").await.state, State::Failed);
            if drops {
                cluster.done("DROP TABLE fed CASCADE").await;
            } else {
                cluster.done(Ask::repair("fed")).await;
                let end = if cluster.get(id).await.past_point_of_no_return { NODE_3 } else { NODE_1 };
                assert_eq!(node_of(&cluster, "fed").await, end);
                ends.push(end);
            }
            cluster.assert_clean().await;
        }
    }
    assert!(ends.contains(&NODE_1) && ends.contains(&NODE_3));
}

#[tokio::test(start_paused = true)]
async fn a_region_left_sealed_is_reported_and_serves_again_after_a_forced_clear_and_a_repair() {
    let (cluster, region) = with_table().await;
    cluster.abandon(held_at_call(&cluster, FINISH, region).await).await;
    let findings = cluster.leader().await.verify().await.unwrap();
    assert!(findings.len() == 2 && findings[0].detail.contains("sealed"), "{findings:?}");
    assert_eq!(cluster.run(Ask::clear_poison("t", false)).await.state, State::Failed);
    cluster.done(Ask::clear_poison("t", true)).await;
    cluster.done(Ask::repair("t")).await;
    assert_eq!(cluster.owners(region), [NODE_1]);
    assert_error_names(&*cluster.run(Ask::Migrate(region, NODE_2)).await, &["node 2 already has a stray region"]);
}

/// Loses a node for good while the move is held, and does what the runbook says. Returns how the move ended.
async fn lose_and_recover(cluster: &Cluster, id: ProcedureId, node: NodeId) -> State {
    cluster.lose(node);
    cluster.done(Ask::RemoveNodeLosingData(node)).await;
    let state = cluster.wait(id).await.state;
    if node_of(cluster, "t").await == node && state != State::Poisoned {
        cluster.replace_node(node).await;
    }
    cluster.done(Ask::repair("t")).await;
    cluster.assert_clean().await;
    state
}

#[tokio::test(start_paused = true)]
async fn removing_either_node_at_any_step_ends_the_move() {
    use State::*;
    for (node, expected) in [(NODE_1, &[Done, RolledBack][..]), (NODE_2, &[Done, RolledBack, Poisoned])] {
        let mut ends = std::collections::BTreeSet::new();
        for effect in 2.. {
            let (cluster, region) = with_table().await;
            let Some(id) = held_at(&cluster, None, effect, Ask::Migrate(region, NODE_2)).await else { break };
            ends.insert(lose_and_recover(&cluster, id, node).await);
        }
        assert_eq!(Vec::from_iter(ends), expected, "node {node}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_target_lost_after_the_point_of_no_return_gives_the_region_back_with_its_rows() {
    let (cluster, region) = with_table().await;
    let before = cluster.contents().await;
    let id = held_at_call(&cluster, ACTIVATE, region).await;
    cluster.lose(NODE_2);
    cluster.done(Ask::RemoveNodeLosingData(NODE_2)).await;
    assert_eq!(cluster.wait(id).await.state, State::Poisoned);
    assert!(cluster.done(Ask::repair("t")).await.warnings[0].contains("is back on node 1"));
    cluster.replace_node(NODE_2).await;
    assert_eq!((cluster.owners(region), cluster.contents().await), (vec![NODE_1], before));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_repartition_whose_new_node_is_removed_ends_and_keeps_the_rows_of_the_old_regions() {
    let mut poisoned = 0;
    for call in 1.. {
        let (cluster, _) = with_table().await;
        let split = "ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 3";
        let Some(id) = held_at(&cluster, Some(Effect::Move), call, split.into()).await else { break };
        cluster.lose(NODE_2);
        cluster.done(Ask::RemoveNodeLosingData(NODE_2)).await;
        let info = cluster.wait(id).await;
        cluster.replace_node(NODE_2).await;
        let repair = cluster.done(Ask::repair("t")).await;
        cluster.assert_clean().await;
        if info.state == State::Poisoned {
            assert_error_names(&info, &["node 2 was removed", "Start an empty node 2"]);
            assert!(repair.warnings.iter().any(|it| it.contains("filled again from the old regions")), "{repair:?}");
            poisoned += 1;
        }
    }
    assert_ne!(poisoned, 0);
}

#[tokio::test(start_paused = true)]
async fn a_pause_between_the_seal_and_the_activation_leaves_the_region_taking_writes() {
    for (call, owner) in [(FINISH, NODE_1), (ACTIVATE, NODE_2)] {
        let (cluster, region) = with_table().await;
        let id = held_at_call(&cluster, call, region).await;
        cluster.leader().await.procedures().pause(id, "test").await.unwrap();
        assert_eq!(cluster.owners(region), [owner]);
        cluster.leader().await.procedures().resume(id, "test").await.unwrap();
        assert_eq!(cluster.wait(id).await.state, State::Done);
        cluster.assert_clean().await;
    }
}
