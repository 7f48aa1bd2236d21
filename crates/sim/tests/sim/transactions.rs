//! A request is one transaction.

use std::time::Duration;

use metasrv_ddl::{Error, Options};
use metasrv_kv::testing::Fault;
use metasrv_procedure::{Cancellation, State};
use metasrv_sim::{Cluster, Effect, Mishap, Setup};

use crate::jobs::{CREATE_FED, SOURCE};
use crate::{ADD_COLUMN, CREATE_T, NODE_1, NODE_2, NODE_3, assert_error_names};

async fn with_rows() -> Cluster {
    let cluster = Cluster::start().await;
    cluster.done(&*format!("{CREATE_T}; INSERT INTO t (id) VALUES (1), (2), (3), (4), (5), (6)")).await;
    cluster
}

async fn problem(cluster: &Cluster, sql: &str) -> String {
    match cluster.try_submit(sql).await {
        Err(Error::Problems { mut problems }) => problems.remove(0).message,
        other => panic!("{sql}: {other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_a_row_refuses_changes_nothing_and_names_its_line() {
    let cluster = with_rows().await;
    let before = cluster.contents().await;
    let file = "CREATE TABLE u (id int);\nALTER TABLE t DROP a;\nALTER TABLE t ADD b int NOT NULL;\nDROP TABLE t";
    let ended = cluster.run(file).await;
    assert_eq!((ended.state, ended.sql.as_str()), (State::RolledBack, file));
    assert_error_names(&ended, &["line 3: "]);
    assert_eq!(cluster.contents().await, before);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_file_may_drop_a_table_to_which_it_has_added_sequences() {
    let options = Options { keep_dropped: Duration::from_secs(3600), ..Setup::default().options };
    let cluster = Cluster::start_with(Setup { options, ..Setup::default() }).await;
    let long = "a".repeat(60);
    cluster.done(CREATE_T).await;
    cluster.done(&*format!("ALTER TABLE t ADD {long}1 serial, ADD {long}2 serial; DROP TABLE t")).await;
    assert!(cluster.table("t").await.is_none());
    cluster.done("UNDROP TABLE t; INSERT INTO t (id) VALUES (1)").await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_commit_divides_a_file() {
    let cluster = with_rows().await;
    let ended = cluster.run("CREATE TABLE u (id int); COMMIT; DROP TABLE u; ALTER TABLE t ADD b int NOT NULL").await;
    assert_eq!((ended.state, ended.children_done), (State::Partial, 1));
    assert!(cluster.table("u").await.is_some());
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_long_stage_shows_its_rows_and_can_be_cancelled() {
    let cluster = with_rows().await;
    cluster.set_trap(Some(Effect::Prepare), 3, Mishap::Network(Fault::HangBefore));
    let id = cluster.submit(ADD_COLUMN).await;
    let progress = cluster.until("progress", async || cluster.get(id).await.progress).await;
    assert!(progress.done > 0 && progress.done < 6 && progress.total == 6, "{progress:?}");
    assert_eq!(cluster.leader().await.procedures().cancel(id, "test").await.unwrap(), Cancellation::WillUndo);
    assert_eq!(cluster.wait(id).await.state, State::RolledBack);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_file_whose_forecast_of_locks_falls_behind_queues_again_and_leaves_no_gap() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE t (id int, n serial)").await;
    cluster.set_trap(Some(Effect::Create), 0, Mishap::Network(Fault::DelayRequest(Duration::from_secs(1))));
    cluster.submit("CREATE TABLE late (m mood)").await;
    let file = cluster.done("INSERT INTO t (id) VALUES (1); ALTER TYPE mood ADD VALUE 'glad'").await;
    assert!(file.detail.as_ref().unwrap().locks.iter().any(|lock| lock == ("table/default.public.late", true)));
    assert_eq!(cluster.leader().await.reserve_values(&"t_n_seq".parse().unwrap(), 1).await.unwrap(), [2]);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_knows_only_single_steps_runs_those_and_a_file_that_needs_more_is_refused() {
    let cluster = with_rows().await;
    cluster.deny_steps(NODE_2).await;
    cluster.done("ALTER TABLE t ADD n serial").await;
    cluster.done("INSERT INTO t (id) VALUES (7), (8), (9); INSERT INTO t (id) VALUES (10), (11), (12)").await;
    assert!(problem(&cluster, "ALTER TABLE t ADD b int; ALTER TABLE t DROP a").await.contains("Put a COMMIT"));
    assert_error_names(&*cluster.run("UPDATE t SET a = 1").await, &["node 2", "UPDATE"]);
    cluster.done("ALTER TABLE t ADD b int; COMMIT; ALTER TABLE t DROP a").await;
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_transaction_past_its_size_is_refused_before_any_effect() {
    let cluster = Cluster::start().await;
    let labels = Vec::from_iter((0..9_999).map(|n| format!("'{n:063}'"))).join(",");
    cluster.done(&*format!("CREATE TYPE e AS ENUM ({labels})")).await;
    let columns = Vec::from_iter((0..50).map(|n| format!("c{n} e"))).join(",");
    let file = format!("CREATE TABLE a ({columns}); CREATE TABLE b ({columns}); CREATE TABLE c ({columns})");
    assert!(problem(&cluster, &file).await.contains("Divide it with COMMIT"));
    assert_eq!(cluster.catalog().await.table_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn history_keeps_no_inserted_value() {
    let cluster = Cluster::start().await;
    for sql in
        ["CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'secret')", "INSERT INTO t VALUES (2, 'secret')"]
    {
        cluster.done(sql).await;
    }
    assert_eq!(cluster.run("INSERT INTO t VALUES (3, 'secret', 0)").await.state, State::Failed);
    let stored = cluster.leader().await.term().scan("").await.unwrap();
    assert!(stored.iter().all(|(_, value)| !str::from_utf8(value).unwrap().contains("secret")));
}

#[tokio::test(start_paused = true)]
async fn a_pause_after_the_commit_first_lets_the_table_be_used_again() {
    let cluster = with_rows().await;
    cluster.set_trap(Some(Effect::Apply), 0, Mishap::Network(Fault::HangBefore));
    let id = cluster.submit(ADD_COLUMN).await;
    cluster.until_trap_springs().await;
    cluster.leader().await.procedures().pause(id, "test").await.unwrap();
    cluster.abandon(id).await;
    assert_eq!(cluster.leader().await.verify().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn a_statement_waits_for_a_restarting_node_to_describe_its_source() {
    let cluster = Cluster::start().await;
    cluster.done(&*format!("{SOURCE}; {CREATE_FED}")).await;
    [NODE_1, NODE_2, NODE_3].into_iter().for_each(|node| cluster.kill(node));
    let id = cluster.submit("ALTER TABLE fed ADD a int").await;
    cluster.until_silent(NODE_1).await;
    [NODE_1, NODE_2, NODE_3].into_iter().for_each(|node| cluster.set_up(node, true));
    assert_eq!(cluster.wait(id).await.state, State::Done);
    cluster.assert_clean().await;
}
