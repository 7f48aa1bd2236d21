//! Each procedure, disturbed at each of its store commits and datanode calls, those of its undo included. It must
//! leave what it leaves when it is not disturbed.

use std::iter::StepBy;
use std::ops::RangeFrom;
use std::time::Duration;

use metasrv_kv::testing::Fault;
use metasrv_procedure::{Cancellation, State};
use metasrv_sim::{Ask, Cluster, Effect, Mishap, Model, Refusal};
use metasrv_types::NodeId;

use crate::jobs::{CREATE_FED, JOBS, SOURCE};
use crate::moves::first_region;
use crate::{ADD_COLUMN, NODE_1, NODE_2, NODE_3};

const FIXTURE: &str = "
    CREATE TYPE mood AS ENUM ('calm');
    CREATE TABLE t (id int PRIMARY KEY, a mood) PARTITION BY HASH (id) PARTITIONS 2;
    INSERT INTO t (id) VALUES (1), (2), (3);";
const CREATE_U: &str = "CREATE TABLE u (id serial PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 3";

/// It numbers old and new rows, and gives a new table the name of an old one.
const MIGRATION: &str = "
    INSERT INTO t (id) VALUES (4); ALTER TABLE t ADD n serial; UPDATE t SET a = 'calm'; ALTER TABLE t RENAME TO u;
    CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t (id) VALUES (9); ALTER TABLE t ADD b int";
const JOB_MIGRATION: &str = "
    ALTER TABLE fed ADD a int; DROP SINK audit; ALTER TABLE fed ADD b int; INSERT INTO t (id) VALUES (4);
    CREATE SINK of_t FROM t WITH (connector = 'jsonl', path = 't.jsonl')";

const HOSTED: &str = "CREATE TABLE hosted (id int PRIMARY KEY) WITH (on_physical_table = 't')";
const FED_ON_NODE_3: &str = "
    CREATE SOURCE feed WITH (connector = 'postgres', url = 'postgres://source/app');
    CREATE TABLE fed (id int PRIMARY KEY) FROM feed TABLE 'public.s';";

#[derive(Clone, Copy, Debug)]
enum Given {
    Nothing,
    Sql(&'static str),
    /// So that the procedure rolls back, or poisons its table.
    RefusalOf(Effect),
    HalfAppliedAlter,
    /// Its poison marks a doubt that turns out to be unfounded.
    AbandonedCreate,
    SpareNodeDown,
}

/// What a cluster holds, how many regions of that are on node 1, and which nodes are drained.
type Outcome = (Model, usize, Vec<NodeId>);

async fn cases() -> Vec<(Given, Ask, State)> {
    // Each cluster that is arranged alike gives the same ids.
    let arranged = arrange(Given::Sql(JOBS)).await;
    let (plain, fed) = (first_region(&arranged, "t").await, first_region(&arranged, "fed").await);
    let done = |sql: &str| (Given::Nothing, sql.into(), State::Done);
    let done_after = |given, sql: &str| (Given::Sql(given), sql.into(), State::Done);
    vec![
        done(CREATE_U),
        done("DROP TABLE t"),
        done("ALTER TABLE t ADD n serial"),
        done("ALTER TABLE t RENAME TO renamed"),
        done("CREATE INDEX ON t (a)"),
        done("INSERT INTO t (id) VALUES (4), (5), (6)"),
        done("TRUNCATE t"),
        done("ALTER TYPE mood ADD VALUE 'glad'"),
        done("CREATE SEQUENCE counter"),
        done("DROP SCHEMA public CASCADE"),
        done(MIGRATION),
        (Given::Nothing, format!("{MIGRATION}; ALTER TABLE u ADD x int NOT NULL").as_str().into(), State::RolledBack),
        done("INSERT INTO t (id) VALUES (4); COMMIT; ALTER TABLE t DROP a"),
        done_after(JOBS, JOB_MIGRATION),
        done_after("CREATE DATABASE d; CREATE TABLE d.public.u (id int)", "DROP DATABASE d CASCADE"),
        done_after(SOURCE, CREATE_FED),
        done_after(JOBS, "ALTER TABLE fed ADD a int"),
        done_after(JOBS, "ALTER TABLE fed DROP CONNECTOR"),
        done_after(JOBS, "CREATE SINK again INTO target AS SELECT id FROM fed"),
        done_after(JOBS, "DROP TABLE fed CASCADE"),
        (Given::RefusalOf(Effect::Create), CREATE_U.into(), State::RolledBack),
        (Given::RefusalOf(Effect::Prepare), ADD_COLUMN.into(), State::RolledBack),
        (Given::RefusalOf(Effect::Apply), ADD_COLUMN.into(), State::Poisoned),
        (Given::Sql(HOSTED), Ask::Migrate(plain, NODE_3), State::Done),
        (Given::Sql(JOBS), Ask::Migrate(fed, NODE_2), State::Done),
        (Given::RefusalOf(Effect::Move), Ask::Migrate(plain, NODE_2), State::RolledBack),
        (Given::Sql(FED_ON_NODE_3), Ask::Drain(NODE_3), State::Done),
        (Given::HalfAppliedAlter, Ask::repair("t"), State::Done),
        (Given::AbandonedCreate, Ask::clear_poison("u", false), State::Done),
        (Given::SpareNodeDown, Ask::RemoveNode(NODE_3), State::Done),
    ]
}

async fn arrange(given: Given) -> Cluster {
    let cluster = Cluster::start().await;
    cluster.done(FIXTURE).await;
    match given {
        Given::Nothing => {}
        Given::Sql(sql) => drop(cluster.done(sql).await),
        Given::RefusalOf(effect) => cluster.set_refusal(NODE_2, Some(Refusal::of(effect))),
        Given::HalfAppliedAlter => {
            cluster.set_refusal(NODE_2, Some(Refusal::of(Effect::Apply)));
            assert_eq!(cluster.run(ADD_COLUMN).await.state, State::Poisoned);
            cluster.set_refusal(NODE_2, None);
        }
        Given::AbandonedCreate => {
            cluster.set_trap(Some(Effect::Create), 0, Mishap::Network(Fault::HangBefore));
            cluster.abandon(cluster.submit("CREATE TABLE u (id int)").await).await;
        }
        Given::SpareNodeDown => cluster.set_up(NODE_3, false),
    }
    cluster
}

/// Checks that nothing is left over, after the repair that a poison asks for.
async fn settle(cluster: &Cluster) -> Outcome {
    cluster.set_refusal(NODE_2, None);
    for poison in cluster.leader().await.procedures().poisons().unwrap() {
        cluster.done(Ask::repair(poison.key.trim_start_matches("table/"))).await;
    }
    cluster.assert_clean().await;
    (cluster.contents().await, cluster.regions_on(NODE_1), cluster.drained().await)
}

async fn outcome_undisturbed(given: Given, ask: &Ask) -> Outcome {
    let cluster = arrange(given).await;
    cluster.run(ask.clone()).await;
    settle(&cluster).await
}

/// Three mishaps make a call late. Unless the run is long, each takes its own `third` of the effects.
fn share(third: usize) -> StepBy<RangeFrom<usize>> {
    if crate::long() { (0..).step_by(1) } else { (third..).step_by(3) }
}

/// Returns how many late calls the store or a datanode turned away.
async fn disturb(effects: impl Iterator<Item = usize> + Clone, mishap: Mishap) -> u64 {
    let mut turned_away = 0;
    for (given, ask, state) in cases().await {
        let expected = outcome_undisturbed(given, &ask).await;
        for effect in effects.clone() {
            println!("{mishap:?} at effect {effect} of {ask:?}, given {given:?}");
            let cluster = arrange(given).await;
            cluster.set_trap(None, effect, mishap);
            let info = cluster.run(ask.clone()).await;
            assert_eq!(info.state, state, "{:?}", info.error);
            if !cluster.trap_has_sprung() {
                assert!(effect > 0);
                break;
            }
            assert_eq!(settle(&cluster).await, expected);
            let refusals = ["commit fenced", "datanode StaleTerm", "datanode StaleFence"];
            turned_away += refusals.iter().map(|what| cluster.count(what)).sum::<u64>();
        }
    }
    turned_away
}

#[tokio::test(start_paused = true)]
async fn a_leader_frozen_at_any_step_changes_nothing_when_it_thaws() {
    assert!(disturb(share(1), Mishap::Freeze(Duration::from_secs(5))).await > 0);
}

#[tokio::test(start_paused = true)]
async fn a_crash_after_any_effect_succeeds_once() {
    disturb(0.., Mishap::CrashAfter).await;
}

#[tokio::test(start_paused = true)]
async fn a_first_attempt_that_arrives_last_is_applied_once() {
    assert!(disturb(share(2), Mishap::Network(Fault::Late(Duration::from_secs(2)))).await > 0);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_comes_too_late_is_applied_once() {
    disturb(share(0), Mishap::Network(Fault::DelayReply(Duration::from_secs(11)))).await;
}

#[tokio::test(start_paused = true)]
async fn a_cancel_at_any_step_is_undone_or_too_late_and_done() {
    let mut answers = Vec::new();
    for (given, ask, state) in cases().await {
        let finished = outcome_undisturbed(given, &ask).await;
        let untouched = settle(&arrange(given).await).await;
        for effect in 0.. {
            println!("a cancel at effect {effect} of {ask:?}, given {given:?}");
            let cluster = arrange(given).await;
            cluster.set_trap(None, effect, Mishap::Network(Fault::DelayRequest(Duration::from_millis(500))));
            let id = cluster.submit(ask.clone()).await;
            let is_due = async || cluster.trap_has_sprung() || cluster.get(id).await.state.is_finished();
            cluster.until("the effect", async || is_due().await.then_some(())).await;
            if !cluster.trap_has_sprung() {
                break;
            }
            let answer = cluster.leader().await.procedures().cancel(id, "test").await.unwrap();
            let (ended, contents) = (cluster.wait(id).await.state, settle(&cluster).await);
            match answer {
                Cancellation::WillUndo => assert_eq!((ended, &contents), (State::RolledBack, &untouched)),
                Cancellation::TooLate => assert_eq!((ended, &contents), (state, &finished)),
                _ => assert_eq!(ended, State::Partial),
            }
            answers.push(answer);
        }
    }
    assert!(answers.contains(&Cancellation::WillUndo) && answers.contains(&Cancellation::TooLate));
}
