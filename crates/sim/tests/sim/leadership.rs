//! Failovers, resends, cancels and queues.

use std::time::Duration;

use futures::future::join_all;
use metasrv_ddl::{Error, Leader};
use metasrv_kv::WriteBatch;
use metasrv_kv::testing::Fault;
use metasrv_procedure::{self as procedure, Cancellation, Filter, ProcedureId, State};
use metasrv_sim::{Ask, Cluster, Effect, Followers, Mishap, Refusal, Setup};

use crate::{ADD_COLUMN, CREATE_T, NODE_1, NODE_2, NODE_3, assert_error_names};

async fn read(leader: &Leader, key: &str) -> String {
    String::from_utf8(leader.term().get(key).await.unwrap().unwrap().to_vec()).unwrap()
}

async fn write(leader: &Leader, key: &str, value: String) {
    let mut batch = WriteBatch::new();
    batch.put(key, value);
    leader.term().commit(batch).await.unwrap();
}

/// Starts an ALTER of `t` that waits for node 2, which is down.
async fn stuck_alter(cluster: &Cluster) -> ProcedureId {
    cluster.set_up(NODE_2, false);
    let id = cluster.submit(ADD_COLUMN).await;
    cluster.until_state(id, State::Paused).await;
    id
}

#[tokio::test(start_paused = true)]
async fn a_record_that_cannot_be_loaded_keeps_its_locks_and_resumes_once_it_can() {
    let damages = [
        ("\"progress\":", "\"garbled", "cannot be loaded"),
        ("::AlterTable", "::FromTheFuture", "no procedure type"),
        ("\"format\":1", "\"format\":99", "run a newer build"),
        ("\"dump\":{\"version\":2", "\"dump\":{\"version\":99", "run a newer build"),
    ];
    for (sound, damaged, cause) in damages {
        let cluster = Cluster::start().await;
        cluster.done(CREATE_T).await;
        let id = stuck_alter(&cluster).await;
        let (leader, key) = (cluster.leader().await, format!("procedure/live/{id}"));
        let record = read(&leader, &key).await;
        write(&leader, &key, record.replace(sound, damaged)).await;
        let leader = cluster.fail_over().await;
        cluster.set_up(NODE_2, true);

        assert!(leader.procedures().resume(id, "test").await.unwrap_err().to_string().contains(cause));
        let listed = leader.procedures().list(&Filter::default()).await.unwrap();
        assert_eq!((listed[0].id, listed[0].state), (id, State::Paused));
        assert_error_names(&listed[0], &[cause]);
        let waiter = cluster.submit("TRUNCATE t").await;
        cluster.done("CREATE TABLE other (id int)").await;
        assert_eq!(cluster.get(waiter).await.blocked_by, [id]);

        write(&leader, &key, record).await;
        cluster.fail_over().await;
        assert_eq!(cluster.wait(id).await.state, State::Done);
        assert_eq!(cluster.wait(waiter).await.state, State::Done);
        cluster.assert_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_catalog_of_a_newer_format_is_refused_and_left_alone() {
    let cluster = Cluster::start().await;
    let leader = cluster.leader().await;
    write(&leader, "ddl/cluster", r#"{"format":99}"#.into()).await;
    leader.term().end();

    let refusals =
        cluster.until("three refusals", async || Some(cluster.violations()).filter(|it| it.len() >= 3)).await;
    for refusal in refusals {
        assert!(refusal.contains("format 99") && refusal.contains("run a newer build"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_resend_after_a_lost_reply_and_a_failover_gets_the_first_result() {
    for sql in ["INSERT INTO t VALUES (1)", "DROP TABLE t", "CREATE TABLE u (id int); INSERT INTO u VALUES (1)"] {
        let (cluster, ask) = (Cluster::start().await, Ask::from(sql));
        cluster.done(CREATE_T).await;
        let first = cluster.wait(ask.send(&cluster.leader().await, "once").await.unwrap()).await;
        let contents = cluster.contents().await;

        let leader = cluster.fail_over().await;
        let again = cluster.wait(ask.send(&leader, "once").await.unwrap()).await;
        assert_eq!((again.id, again.state, &again.output), (first.id, State::Done, &first.output));
        assert_eq!(cluster.contents().await, contents);
        let reused = Ask::from("TRUNCATE t").send(&leader, "once").await;
        assert!(matches!(reused, Err(Error::Procedure { source: procedure::Error::RequestIdReused { .. } })));
    }
}

#[tokio::test(start_paused = true)]
async fn a_create_call_released_after_its_undo_makes_no_region() {
    let cluster = Cluster::start().await;
    cluster.set_trap(Some(Effect::Create), 0, Mishap::Network(Fault::DelayRequest(Duration::from_secs(2))));
    let id = cluster.submit(CREATE_T).await;
    cluster.until_trap_springs().await;

    assert_eq!(cluster.leader().await.procedures().cancel(id, "test").await.unwrap(), Cancellation::WillUndo);
    assert_eq!(cluster.wait(id).await.state, State::RolledBack);
    assert_eq!(cluster.count("datanode StaleFence"), 0);
    cluster.assert_clean().await;
    assert_eq!((cluster.count("datanode StaleFence"), cluster.regions_on(NODE_1)), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_during_back_off_is_undone_or_too_late_and_done() {
    let cases = [
        ("CREATE TABLE u (id int) PARTITION BY HASH (id) PARTITIONS 3", Effect::Create, Cancellation::WillUndo),
        (ADD_COLUMN, Effect::Prepare, Cancellation::WillUndo),
        (ADD_COLUMN, Effect::Apply, Cancellation::TooLate),
        ("DROP TABLE t", Effect::Drop, Cancellation::TooLate),
    ];
    for (sql, effect, answer) in cases {
        let cluster = Cluster::start().await;
        cluster.done(CREATE_T).await;
        let before = cluster.contents().await;
        cluster.set_trap(Some(effect), 1, Mishap::Network(Fault::LoseReply));
        let id = cluster.submit(sql).await;
        cluster.until_state(id, State::Retrying).await;

        assert_eq!(cluster.leader().await.procedures().cancel(id, "test").await.unwrap(), answer);
        let undone = answer == Cancellation::WillUndo;
        assert_eq!(cluster.wait(id).await.state, if undone { State::RolledBack } else { State::Done });
        assert_eq!(cluster.contents().await == before, undone);
        cluster.assert_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn every_pair_of_procedures_on_one_table_ends_in_submission_order_across_a_failover() {
    let statements = [
        CREATE_T,
        "DROP TABLE t",
        "ALTER TABLE t ADD n serial",
        "ALTER TABLE t RENAME TO u",
        "CREATE INDEX ON t (a)",
        "INSERT INTO t VALUES (1), (2)",
        "TRUNCATE t",
        "COMMENT ON TABLE t IS 'note'",
        "DROP SCHEMA public CASCADE",
    ];
    let asks: Vec<_> = statements.map(Ask::from).into_iter().chain([Ask::repair("t")]).collect();
    for (first, second) in asks.iter().flat_map(|first| asks.iter().map(move |second| (first, second))) {
        println!("{first:?}, then {second:?}");
        let (overlapped, serial) = (Cluster::start().await, Cluster::start().await);
        serial.done(CREATE_T).await;
        let mut expected = Vec::new();
        for ask in [&ADD_COLUMN.into(), first, second] {
            expected.push(serial.run(ask.clone()).await.state);
        }

        overlapped.done(CREATE_T).await;
        overlapped.set_trap(Some(Effect::Apply), 0, Mishap::Network(Fault::HangAfter));
        let mut ids = Vec::new();
        for ask in [&ADD_COLUMN.into(), first, second] {
            ids.push(overlapped.submit(ask.clone()).await);
        }
        assert_eq!(overlapped.get(ids[2]).await.state, State::Queued);
        let leader = overlapped.fail_over().await;
        overlapped.wait(ids[2]).await;

        let (mut watch, mut ended) = (leader.procedures().watch(Some(0)).await.unwrap(), Vec::new());
        while ended.len() < ids.len() {
            let info = watch.next().await.unwrap().procedure;
            ended.extend(ids.contains(&info.id).then_some((info.id, info.state)));
        }
        assert_eq!(ended, ids.into_iter().zip(expected).collect::<Vec<_>>());
        assert_eq!(overlapped.contents().await, serial.contents().await);
        overlapped.assert_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_on_a_stuck_table_is_bounded_and_holds_up_nothing_else() {
    const QUEUE: usize = 20;
    let mut setup = Setup::default();
    setup.options.procedures.max_queued_per_key = QUEUE;
    let cluster = Cluster::start_with(setup).await;
    cluster.done(CREATE_T).await;
    cluster.done("CREATE TABLE other (id int)").await;
    let stuck = stuck_alter(&cluster).await;

    let mut waiters = Vec::new();
    for _ in 0..10 * QUEUE {
        match cluster.try_submit("TRUNCATE t").await {
            Ok(id) => waiters.push(id),
            Err(refusal) => {
                let text = refusal.to_string();
                assert!(text.contains("default.public.t") && text.contains(&stuck.to_string()), "{text}");
            }
        }
    }
    assert_eq!(waiters.len(), QUEUE);
    for waiter in &waiters {
        assert_eq!(cluster.get(*waiter).await.blocked_by, [stuck]);
    }
    cluster.done("ALTER TABLE other ADD b int").await;
    cluster.done(Ask::repair("other")).await;

    cluster.set_up(NODE_2, true);
    assert_eq!(cluster.wait(waiters[QUEUE - 1]).await.state, State::Done);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_waiter_for_a_whole_schema_lets_others_pass_a_stuck_table() {
    let cluster = Cluster::start().await;
    cluster.done(CREATE_T).await;
    cluster.done("CREATE TABLE other (id int)").await;
    stuck_alter(&cluster).await;
    let drop = cluster.submit("DROP SCHEMA public CASCADE").await;

    cluster.done("ALTER TABLE other ADD b int").await;
    assert_eq!(cluster.get(drop).await.state, State::Queued);
    cluster.set_up(NODE_2, true);
    assert_eq!(cluster.wait(drop).await.state, State::Done);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_takeover_reads_no_more_keys_for_a_long_history() {
    const BATCH: usize = 500;
    let cluster = Cluster::start().await;
    let first = cluster.done(CREATE_T).await;
    cluster.fail_over().await;
    let without_history = cluster.takeover_keys();

    for _ in 0..if crate::long() { 100_000 / BATCH } else { 2 } {
        join_all((0..BATCH).map(|table| cluster.done(Ask::from(&*format!("DROP TABLE IF EXISTS t{table}"))))).await;
    }
    cluster.fail_over().await;
    assert_eq!(cluster.takeover_keys(), without_history);
    assert!(cluster.done(ADD_COLUMN).await.sequence > first.sequence + 2 * BATCH as u64);
}

#[tokio::test(start_paused = true)]
async fn an_uncontended_create_costs_two_commits_and_no_read() {
    let cluster = Cluster::start().await;
    for sql in [CREATE_T, "CREATE TABLE u (id serial PRIMARY KEY)"] {
        let leader = cluster.leader().await;
        let before = leader.term().stats();
        cluster.done(sql).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        let after = leader.term().stats();
        assert_eq!((after.transactions - before.transactions, after.reads - before.reads), (2, 0), "{sql}");

        // The next term first loads its index of request ids, which a list waits for.
        cluster.fail_over().await.procedures().list(&Filter::default()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_script_resumes_after_a_failover() {
    let cluster = Cluster::start().await;
    cluster.set_trap(Some(Effect::Apply), 0, Mishap::CrashAfter);
    let script = cluster.done(&*format!("{CREATE_T}; COMMIT; {ADD_COLUMN}; COMMIT; CREATE TABLE u (id int)")).await;

    assert_eq!((script.children_done, script.children_total), (3, 3));
    assert!(script.detail.as_ref().unwrap().events.iter().any(|event| event.kind == "recovered"));
    assert!(cluster.table("t").await.unwrap().column("b").is_some() && cluster.table("u").await.is_some());
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_script_stops_at_a_failure_and_says_what_is_done() {
    let cluster = Cluster::start().await;
    cluster.set_refusal(NODE_3, Some(Refusal::of(Effect::Prepare)));
    let script = cluster.run(&*format!("{CREATE_T}; COMMIT;\n{ADD_COLUMN}; COMMIT;\nCREATE TABLE u (id int)")).await;

    assert_eq!(script.state, State::Partial);
    assert_error_names(&script, &["line 2", "node 3"]);
    let children: Vec<_> = script.detail.as_ref().unwrap().children.iter().map(|child| child.state).collect();
    assert_eq!(children, [Some(State::Done), Some(State::RolledBack), None]);
    assert!(cluster.table("t").await.unwrap().column("b").is_none() && cluster.table("u").await.is_none());
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_keeps_the_catalog_reads_only_the_tail_of_the_log() {
    let cluster = Cluster::start().await;
    cluster.set_followers(Followers { keep_catalog: true, suspicions: 0 });
    join_all((0..300).map(|table| cluster.done(Ask::from(&*format!("CREATE TABLE t{table} (id int)"))))).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    cluster.done("ALTER TABLE t1 RENAME TO last").await;
    let before = cluster.catalog().await;
    cluster.fail_over().await;
    assert!(cluster.takeover_keys() < 30, "{}", cluster.takeover_keys());
    assert!(cluster.catalog().await == before);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn followers_that_always_suspect_the_leader_cause_at_most_an_election_a_lease() {
    let cluster = Cluster::start().await;
    cluster.set_followers(Followers { keep_catalog: true, suspicions: 1_000 });
    let started = tokio::time::Instant::now();
    for table in 0..100 {
        cluster.done(&*format!("CREATE TABLE t{table} (id int)")).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let terms = cluster.leader().await.term().number();
    assert!((10..=started.elapsed().as_secs() + 1).contains(&terms), "{terms} terms");
    cluster.set_followers(Followers::default());
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn the_change_log_keeps_few_copies_of_a_wide_table() {
    let cluster = Cluster::start().await;
    cluster.done("CREATE TABLE t (id int) PARTITION BY HASH (id) PARTITIONS 4096").await;
    for round in 0..24 {
        cluster.done(&*format!("COMMENT ON TABLE t IS '{round}'")).await;
        if round % 8 == 0 {
            cluster.fail_over().await;
        }
    }
    let leader = cluster.leader().await;
    let kept: usize = leader.term().scan("ddl/change/").await.unwrap().iter().map(|(_, entry)| entry.len()).sum();
    assert!(kept < 1_100_000, "{kept}");
    let update = leader.watch_catalog(Some(2)).unwrap().next().await.unwrap();
    assert!(matches!(update, metasrv_ddl::CatalogUpdate::Snapshot { .. }));
}
