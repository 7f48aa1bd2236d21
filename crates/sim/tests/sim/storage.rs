//! Storage that goes back in time or is doubled, where the timing matters. Each seed also ends with one such fault.

use std::time::Duration;

use metasrv_ddl::FindingKind;
use metasrv_procedure::State;
use metasrv_sim::{Ask, Cluster, Setup};
use tokio::time::sleep;

use crate::{ADD_COLUMN, CREATE_T, NODE_1, NODE_2, NODE_3, assert_error_names};

const INSERT: &str = "INSERT INTO t (id) VALUES (1), (2), (3), (4), (5), (6), (7), (8), (9)";
const MARKS_STORED: Duration = Duration::from_secs(3);

async fn kinds(cluster: &Cluster) -> Vec<FindingKind> {
    let mut kinds: Vec<_> = cluster.verify().await.iter().map(|finding| finding.kind).collect();
    kinds.dedup();
    kinds
}

async fn next_value(cluster: &Cluster) -> Result<i64, metasrv_ddl::Error> {
    cluster.ask(async |leader| leader.reserve_values(&"s".parse().unwrap(), 1).await).await.map(|values| values[0])
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_has_heard_no_node_serves_no_value_and_then_none_twice() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE SEQUENCE s").await;
    let copy = cluster.copy_store().await;
    assert_eq!(next_value(&cluster).await.unwrap(), 1);
    let nodes = [NODE_1, NODE_2, NODE_3];
    nodes.iter().for_each(|node| cluster.kill(*node));
    cluster.put_back_store(copy).await;

    assert!(next_value(&cluster).await.unwrap_err().to_string().contains("whether its store is current"));
    let create = cluster.submit("CREATE SCHEMA waits").await;
    assert_error_names(&*cluster.until_state(create, State::Paused).await, &["whether its store is current"]);
    nodes.iter().for_each(|node| cluster.set_up(*node, true));
    assert_eq!(next_value(&cluster).await.unwrap(), 2);
    cluster.fail_over().await;
    assert_eq!(kinds(&cluster).await, [FindingKind::StoreBehind]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_goes_back_twice_to_one_copy_serves_no_value_twice() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE SEQUENCE s").await;
    let copies = [cluster.copy_store().await, cluster.copy_store().await];
    let mut values = vec![next_value(&cluster).await.unwrap()];
    for copy in copies {
        cluster.put_back_store(copy).await;
        values.push(next_value(&cluster).await.unwrap());
    }
    assert_eq!(values, [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_lacks_nothing_raises_no_alarm() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.done(INSERT).await;
    sleep(MARKS_STORED).await;
    cluster.put_back_node(&cluster.copy_node(NODE_1));
    cluster.put_back_store(cluster.copy_store().await).await;
    cluster.done(ADD_COLUMN).await;
    assert_eq!(kinds(&cluster).await, []);
}

#[tokio::test(start_paused = true)]
async fn an_idle_cluster_writes_nothing_to_its_store() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.done(INSERT).await;
    sleep(MARKS_STORED).await;
    let leader = cluster.leader().await;
    let before = leader.term().stats().transactions;
    cluster.done("CREATE TABLE u (id int)").await;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(kinds(&cluster).await, []);
    assert_eq!(leader.term().stats().transactions - before, 2);
}

#[tokio::test(start_paused = true)]
async fn a_node_is_kept_out_however_often_it_starts_until_its_newer_storage_is_back() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    let older = cluster.copy_node(NODE_1);
    cluster.done(INSERT).await;
    sleep(MARKS_STORED).await;
    let newer = cluster.copy_node(NODE_1);
    cluster.put_back_node(&older);
    cluster.until_kept_out(NODE_1).await;
    cluster.fail_over().await;
    (0..100).for_each(|_| cluster.kill(NODE_1));
    cluster.set_up(NODE_1, true);
    cluster.until_kept_out(NODE_1).await;
    assert_eq!(kinds(&cluster).await, [FindingKind::NodeBehind]);

    cluster.put_back_node(&newer);
    cluster.restart_node(NODE_1).await;
    assert_eq!((kinds(&cluster).await, cluster.keys("t").await.len()), (vec![], 9));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_twin_that_took_writes_while_it_was_cut_off_is_reported_until_it_is_accepted() {
    let cluster = Cluster::start().await;
    let cut_off = cluster.copy_node(NODE_1);
    cluster.restart_node(NODE_1).await;
    assert!(cluster.wake_twin(&cut_off).await.unwrap_err().to_string().contains("twin"));
    cluster.fail_over().await;
    cluster.restart_node(NODE_1).await;
    assert_eq!(kinds(&cluster).await, [FindingKind::Twin]);
    cluster.done(Ask::Accept(Some(NODE_1))).await;
    assert_eq!(kinds(&cluster).await, []);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_region_comes_level_by_its_columns_once_history_has_lost_the_changes() {
    let mut setup = Setup::default();
    setup.options.procedures.history_age = Duration::from_secs(1);
    let cluster = Cluster::start_with(setup).await;
    cluster.done(CREATE_T).await;
    cluster.done(INSERT).await;
    let route = cluster.table("t").await.unwrap().routes[0];
    let copy = cluster.copy_node(route.node);
    cluster.done("ALTER TABLE t DROP a").await;
    cluster.done(ADD_COLUMN).await;
    sleep(Duration::from_secs(300)).await;
    cluster.put_back_region(&copy, route.region);

    let repair = cluster.done(Ask::repair("t")).await;
    assert!(repair.warnings[0].contains("history no longer has"), "{:?}", repair.warnings);
    assert_eq!((kinds(&cluster).await, cluster.keys("t").await.len()), (vec![], 9));
}

#[tokio::test(start_paused = true)]
async fn a_removed_node_can_be_taken_back_with_its_rows() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.done(INSERT).await;
    cluster.kill(NODE_2);
    cluster.done(Ask::RemoveNodeLosingData(NODE_2)).await;
    assert_eq!(kinds(&cluster).await, [FindingKind::Missing]);
    cluster.done(Ask::Accept(Some(NODE_2))).await;
    cluster.restart_node(NODE_2).await;
    sleep(MARKS_STORED).await;
    assert_eq!(cluster.leader().await.known_findings().unwrap(), []);
    assert_eq!(cluster.keys("t").await.len(), 9);
    cluster.assert_clean().await;
}
