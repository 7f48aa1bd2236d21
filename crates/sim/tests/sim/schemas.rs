//! Placement, addresses, and verifying while DDL runs.

use std::cell::Cell;

use futures::future::{join, join_all};
use metasrv_procedure::State;
use metasrv_sim::{Ask, Cluster, Setup};

use crate::{ADD_COLUMN, CREATE_T, NODE_1, NODE_2, NODE_3};

fn load(cluster: &Cluster) -> [usize; 3] {
    [NODE_1, NODE_2, NODE_3].map(|node| cluster.regions_on(node))
}

#[tokio::test(start_paused = true)]
async fn regions_go_to_the_least_loaded_live_nodes() {
    let cluster = Cluster::start().await;
    let is_alive = async || cluster.leader().await.nodes().unwrap()[0].alive;
    let commits = cluster.leader().await.term().stats().transactions;
    cluster.set_up(NODE_1, false);
    cluster.until("node 1 to count as dead", async || (!is_alive().await).then_some(())).await;
    let is_stored = async || cluster.leader().await.term().stats().transactions > commits;
    cluster.until("that to be stored", async || is_stored().await.then_some(())).await;
    cluster.fail_over().await;
    cluster.done("CREATE TABLE a (id int) PARTITION BY HASH (id) PARTITIONS 6").await;
    assert_eq!(load(&cluster), [0, 3, 3]);

    cluster.set_up(NODE_1, true);
    cluster.until("node 1 to return", async || is_alive().await.then_some(())).await;
    cluster.done(CREATE_T).await;
    assert_eq!(load(&cluster), [3, 3, 3]);

    join_all((0..9).map(|table| cluster.done(Ask::from(&*format!("CREATE TABLE t{table} (id int)"))))).await;
    assert_eq!(load(&cluster), [6, 6, 6]);
}

#[tokio::test(start_paused = true)]
async fn when_two_nodes_swap_addresses_the_wrong_one_refuses_and_the_ddl_completes() {
    let cluster = Cluster::start().await;
    for sql in [CREATE_T, ADD_COLUMN, "DROP TABLE t"] {
        let refusals = cluster.count("datanode WrongNode");
        cluster.swap_addresses(NODE_1, NODE_2);
        cluster.done(sql).await;
        assert!(cluster.count("datanode WrongNode") > refusals, "{sql}");
        cluster.assert_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_procedure_paused_for_a_node_resumes_when_it_returns() {
    let cluster = Cluster::start().await;
    cluster.set_up(NODE_2, false);
    let id = cluster.submit(CREATE_T).await;
    assert_eq!(cluster.until_state(id, State::Paused).await.waiting_for.as_deref(), Some("node 2"));
    cluster.fail_over().await;
    cluster.set_up(NODE_2, true);
    assert_eq!(cluster.wait(id).await.state, State::Done);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn verify_reports_nothing_while_ddl_runs() {
    for seed in 0..12 {
        let cluster = Cluster::start_with(Setup { seed, ..Setup::default() }).await;
        cluster.set_latency(200);
        let finished = Cell::new(false);
        let churn = async {
            for sql in [CREATE_T, "DROP TABLE t", CREATE_T, ADD_COLUMN, "TRUNCATE t", "DROP TABLE t"].repeat(2) {
                cluster.done(sql).await;
            }
            finished.set(true);
        };
        let verify = async || {
            while !finished.get() {
                assert_eq!(cluster.ask(async |leader| leader.verify().await).await.unwrap(), [], "seed {seed}");
            }
        };
        join(churn, join_all((0..8).map(|_| verify()))).await;
    }
}
