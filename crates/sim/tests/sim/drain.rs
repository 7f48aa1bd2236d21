//! DrainNode and UndrainNode.

use std::time::Duration;

use metasrv_kv::testing::Fault;
use metasrv_procedure::{Filter, State};
use metasrv_sim::{Ask, Cluster, Effect, Mishap, Refusal};
use metasrv_types::NodeId;

use crate::jobs::JOBS;
use crate::{ADD_COLUMN, CREATE_T, NODE_1, NODE_2, NODE_3, assert_error_names};

fn create(table: &str, regions: usize) -> String {
    format!("CREATE TABLE {table} (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS {regions};")
}

fn loads(cluster: &Cluster) -> [usize; 3] {
    [NODE_1, NODE_2, NODE_3].map(|node| cluster.regions_on(node))
}

fn hold_next(cluster: &Cluster, effect: Effect) {
    cluster.set_trap(Some(effect), 0, Mishap::Network(Fault::DelayRequest(Duration::from_secs(2))));
}

#[tokio::test(start_paused = true)]
async fn a_drain_spreads_many_regions_a_few_at_a_time_across_a_failover() {
    let (cluster, each) = (Cluster::start().await, if crate::long() { 400 } else { 8 });
    cluster.done((0..10).map(|table| create(&format!("t{table}"), 3 * each)).collect::<String>().as_str()).await;
    cluster.set_latency(5);
    let (id, mut live) = (cluster.submit(Ask::Drain(NODE_1)).await, Filter::default());
    live.live_only = true;
    let mut most_children = 0;
    let halfway = async || {
        let listed = cluster.leader().await.procedures().list(&live).await.unwrap();
        most_children = most_children.max(listed.len() - 1);
        Some(cluster.get(id).await).filter(|info| info.children_done >= 5 * each)
    };
    assert_eq!(cluster.until("half of the moves", halfway).await.children_total, 10 * each);
    assert_eq!(most_children, 4);
    cluster.fail_over().await;
    assert_eq!(cluster.wait(id).await.children_done, 10 * each);
    let [drained, second, third] = loads(&cluster);
    assert!(drained == 0 && second + third == 30 * each && second.abs_diff(third) <= 2, "{second} and {third}");
    cluster.set_latency(0);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_drained_node_gets_nothing_new_until_it_is_undrained() {
    let cluster = Cluster::start().await;
    cluster.done(Ask::Drain(NODE_1)).await;
    cluster.fail_over().await;
    cluster.done(JOBS).await;
    assert_eq!((cluster.drained().await, loads(&cluster)[0]), (vec![NODE_1], 0));
    assert!(cluster.catalog().await.jobs().all(|job| job.node != NODE_1));
    cluster.done(Ask::Undrain(NODE_1)).await;
    cluster.done("CREATE TABLE u (id int)").await;
    assert_eq!((cluster.drained().await, loads(&cluster)[0]), (vec![], 1));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_takes_in_tables_that_are_being_created_and_lets_go_of_dropped_ones() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    hold_next(&cluster, Effect::Prepare);
    cluster.submit(ADD_COLUMN).await;
    cluster.until_trap_springs().await;
    cluster.submit("DROP TABLE t").await;
    hold_next(&cluster, Effect::Create);
    cluster.submit(create("u", 3).as_str()).await;
    let drain = cluster.done(Ask::Drain(NODE_1)).await;
    assert_eq!((drain.children_done, loads(&cluster)), (2, [0, 2, 1]));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_poisoned_table_stays_and_holds_up_no_other() {
    let cluster = Cluster::start().await;
    cluster.done(format!("{CREATE_T}; {}", create("u", 24)).as_str()).await;
    cluster.set_refusal(NODE_2, Some(Refusal::of(Effect::Apply)));
    cluster.run(ADD_COLUMN).await;
    cluster.set_refusal(NODE_2, None);
    let drain = cluster.run(Ask::Drain(NODE_1)).await;
    assert_eq!((drain.state, drain.children_done, loads(&cluster)[0]), (State::Partial, 8, 1));
    assert_error_names(&drain, &["1 region is still on node 1", "repair default.public.t", "node drain 1"]);
    assert_error_names(&*cluster.run(Ask::RemoveNode(NODE_1)).await, &["is alive"]);
    cluster.done(Ask::repair("t")).await;
    cluster.done(Ask::Drain(NODE_1)).await;
    assert_eq!(loads(&cluster)[0], 0);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_cannot_work_leaves_no_mark() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int)").await;
    assert_error_names(&*cluster.run(Ask::Drain(NodeId(9))).await, &["no node 9"]);
    cluster.set_can_move(NODE_1, false);
    assert_error_names(&*cluster.run(Ask::Drain(NODE_1)).await, &["cannot move regions"]);
    cluster.set_can_move(NODE_1, true);
    for spare in [NODE_2, NODE_3] {
        cluster.done(Ask::Drain(spare)).await;
    }
    assert_error_names(&*cluster.run(Ask::Drain(NODE_1)).await, &["no other node can take"]);
    cluster.set_up(NODE_1, false);
    cluster.until_silent(NODE_1).await;
    assert_error_names(&*cluster.run(Ask::Drain(NODE_1)).await, &["not alive", "node remove 1"]);
    assert_error_names(&*cluster.run("CREATE TABLE u (id int)").await, &["is drained", "node undrain 2"]);
    assert_eq!(cluster.drained().await, [NODE_2, NODE_3]);
}

#[tokio::test(start_paused = true)]
async fn a_drain_passes_over_a_node_that_cannot_take_regions() {
    let cluster = Cluster::start().await;
    cluster.done(create("t", 6).as_str()).await;
    cluster.set_can_move(NODE_2, false);
    cluster.done(Ask::Drain(NODE_1)).await;
    assert_eq!(loads(&cluster), [0, 2, 4]);
}

#[tokio::test(start_paused = true)]
async fn an_undrain_stops_the_drain() {
    let cluster = Cluster::start().await;
    cluster.done(create("t", 6).as_str()).await;
    hold_next(&cluster, Effect::Move);
    let drain = cluster.submit(Ask::Drain(NODE_1)).await;
    cluster.until_trap_springs().await;
    assert_eq!(cluster.get(drain).await.blocked_by, [], "a child that waits for its sibling blocks nothing");
    cluster.done(Ask::Undrain(NODE_1)).await;
    assert_eq!(cluster.wait(drain).await.state, State::RolledBack);
    assert_eq!((cluster.drained().await, loads(&cluster)), (vec![], [2, 2, 2]));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn actors_leave_a_drained_node_but_a_file_sink_stays_and_keeps_it_in_the_cluster() {
    let cluster = Cluster::start().await;
    cluster.done(JOBS).await;
    let drain = cluster.done(Ask::Drain(NODE_1)).await;
    assert_eq!(drain.warnings, ["job default.public.audit stays on node 1, because its file is there"]);
    let catalog = cluster.catalog().await;
    let staying = catalog.jobs().filter(|job| job.actor().is_some() && job.node == NODE_1);
    assert_eq!(staying.map(|job| job.name.name.as_str()).collect::<Vec<_>>(), ["audit"]);
    cluster.assert_clean().await;
    assert_error_names(&*cluster.run(Ask::RemoveNode(NODE_1)).await, &["stops job default.public.audit"]);
    cluster.done("DROP SINK audit").await;
    assert_eq!(cluster.done(Ask::RemoveNode(NODE_1)).await.output["lost_regions"], 0);
}
