//! Stream jobs' procedures and their supervisor.

use std::time::Duration;

use metasrv_catalog::job::Job;
use metasrv_kv::WriteBatch;
use metasrv_kv::testing::Fault;
use metasrv_procedure::State;
use metasrv_sim::{Ask, Cluster, Effect, Mishap, Refusal};
use metasrv_types::NodeId;
use serde_json::{Value, json};
use tokio::time::sleep;

pub const SOURCE: &str = "CREATE SOURCE feed WITH (connector = 'postgres', url = 'postgres://source/app')";
pub const CREATE_FED: &str =
    "CREATE TABLE fed (id int PRIMARY KEY) FROM feed TABLE 'public.s' PARTITION BY HASH (id) PARTITIONS 2";
pub const JOBS: &str = "
    CREATE SOURCE feed WITH (connector = 'postgres', url = 'postgres://source/app');
    CREATE TABLE fed (id int PRIMARY KEY) FROM feed TABLE 'public.s' PARTITION BY HASH (id) PARTITIONS 2;
    CREATE TABLE target (id int PRIMARY KEY);
    CREATE SINK audit FROM fed WITH (connector = 'jsonl', path = 'audit.jsonl', auto_refresh_schema = true);
    CREATE SINK copy INTO target AS SELECT id FROM fed;";
const ADD: &str = "ALTER TABLE fed ADD a int";

/// Its reader has taken some changes, so a replacement has something to hand over.
async fn flowing() -> Cluster {
    let cluster = Cluster::start().await;
    cluster.done(JOBS).await;
    sleep(Duration::from_secs(3)).await;
    cluster
}

async fn job(cluster: &Cluster, name: &str) -> Job {
    Job::clone(cluster.catalog().await.job(&name.parse().unwrap()).unwrap())
}

#[tokio::test(start_paused = true)]
async fn statements_on_jobs_run_as_the_procedures_of_jobs() {
    let cluster = Cluster::start().await;
    for (sql, kind) in [
        (SOURCE, "CreateSource"),
        (CREATE_FED, "CreateStreamJob"),
        (ADD, "ReplaceStreamJob"),
        ("ALTER SOURCE feed SET (url = 'postgres://elsewhere/app')", "ReplaceStreamJob"),
        ("DROP TABLE fed", "DropTable"),
    ] {
        assert_eq!(cluster.done(sql).await.type_name, format!("metasrv-procedure::{kind}"));
        assert_eq!(cluster.job_faults().await, Vec::<String>::new(), "after {sql}");
    }
    assert_eq!(cluster.slots(), Vec::<String>::new());
}

/// Runs `sql` with one field of its stored plan emptied, and returns what is wrong as soon as it ends.
async fn faults_without(field: &str, sql: &str, empty: impl Fn(&mut Value)) -> Vec<String> {
    let cluster = flowing().await;
    let first_call = if sql.ends_with("DROP CONNECTOR") { Effect::Job } else { Effect::Prepare };
    cluster.set_trap(Some(first_call), 0, Mishap::Network(Fault::HangBefore));
    let id = cluster.submit(sql).await;
    cluster.until_trap_springs().await;
    let leader = cluster.leader().await;
    leader.procedures().pause(id, "test").await.unwrap();

    let key = format!("procedure/live/{id}");
    let record = String::from_utf8(leader.term().get(&key).await.unwrap().unwrap().to_vec()).unwrap();
    let (header, body) = record.split_once('\n').unwrap();
    let mut body: Value = serde_json::from_str(body).unwrap();
    let state = &mut body["dump"]["state"];
    let jobs = if state.get("Stage").is_some() { "/Stage/1/change/jobs" } else { "/Commit/change/jobs" };
    let jobs = state.pointer_mut(jobs).unwrap().as_array_mut().unwrap();
    let plan = jobs.iter_mut().find_map(|work| work.get_mut("replace")).unwrap();
    empty(plan.get_mut(field).unwrap());
    let mut batch = WriteBatch::new();
    batch.put(key, format!("{header}\n{body}"));
    leader.term().commit(batch).await.unwrap();

    cluster.fail_over().await.procedures().resume(id, "test").await.unwrap();
    let info = cluster.wait(id).await;
    let mut faults = cluster.job_faults().await;
    faults.extend(cluster.violations().into_iter().chain(info.error.clone()));
    faults
}

#[tokio::test(start_paused = true)]
async fn every_field_of_a_replace_plan_does_its_work() {
    assert_eq!(faults_without("tmp_id", ADD, |_| {}).await, Vec::<String>::new());
    let no_fragments = json!({ "node": 1, "fragments": [] });
    let cases = [
        ("old_fragments", ADD, no_fragments.clone(), "was handed"),
        ("new_fragments", ADD, no_fragments, "job default.public.audit is miswired"),
        ("tmp_id", ADD, json!(0), "the temporary"),
        ("replace_upstream", ADD, json!([]), "job default.public.copy is miswired"),
        ("auto_refresh_schema_sinks", ADD, json!([]), "job default.public.audit is miswired"),
        ("init_split_assignment", ADD, json!(null), "was handed (None"),
        (
            "upstream_fragment_downstreams",
            "ALTER TABLE target ADD a int",
            json!([]),
            "job default.public.copy is miswired",
        ),
        ("to_drop_state_table_ids", "ALTER TABLE fed DROP CONNECTOR", json!([]), "state table"),
    ];
    for (field, sql, empty, fault) in cases {
        let faults = faults_without(field, sql, |value| *value = empty.clone()).await;
        assert!(faults.iter().any(|found| found.contains(fault)), "without {field}: {faults:?}");
    }
    let faults =
        faults_without("streaming_job", ADD, |job| job["table"]["columns"] = json!([job["table"]["columns"][0]])).await;
    assert!(faults.iter().any(|found| found.contains("fed is miswired")), "without the new table: {faults:?}");
}

/// `cdc_table_snapshot_split_assignment` is filled in at the barrier, so it is checked where it ends up.
#[tokio::test(start_paused = true)]
async fn a_replacement_is_handed_the_boundary_and_the_unfinished_snapshot() {
    let cluster = flowing().await;
    cluster.done(ADD).await;
    let replaced = job(&cluster, "fed").await;
    let reader = replaced.source().unwrap();
    let boundary = reader.split.as_ref().unwrap().boundary.change;
    assert!(boundary > 0);
    assert_eq!((reader.snapshot.rows_copied, reader.snapshot_requests), (boundary, 2));
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_whose_node_dies_moves_and_a_file_sink_waits_for_its_node() {
    let cluster = flowing().await;
    let (reader, audit) = (job(&cluster, "fed").await.node, job(&cluster, "audit").await.node);
    [reader, audit].into_iter().for_each(|node| cluster.kill(node));
    cluster.until("the move", async || (job(&cluster, "fed").await.node != reader).then_some(())).await;
    let jobs = cluster.leader().await.jobs().await.unwrap();
    assert!(jobs[0].status.as_ref().unwrap_err().cause.contains("which has its file"), "{jobs:?}");
    [reader, audit].into_iter().for_each(|node| cluster.set_up(node, true));
    cluster.assert_clean().await;
    assert_eq!(job(&cluster, "audit").await.node, audit);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_cannot_be_built_leaves_no_slot_and_the_old_job_runs_on() {
    let cluster = flowing().await;
    let before = (cluster.slots(), job(&cluster, "fed").await);
    (1..=3).for_each(|node| cluster.set_refusal(NodeId(node), Some(Refusal::of(Effect::Job))));
    for sql in ["CREATE TABLE other (*) FROM feed TABLE 'public.s'", ADD] {
        assert_eq!(cluster.run(sql).await.state, State::RolledBack);
    }
    assert_eq!((cluster.slots(), job(&cluster, "fed").await), before);
    cluster.assert_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_replace_abandoned_at_any_call_is_repaired_to_wholly_old_or_wholly_new() {
    let mut outcomes = Vec::new();
    for call in 0.. {
        let cluster = flowing().await;
        cluster.set_trap(None, call + 1, Mishap::Network(Fault::DelayReply(Duration::from_secs(1))));
        let id = cluster.submit(ADD).await;
        let is_due = async || cluster.trap_has_sprung() || cluster.get(id).await.state.is_finished();
        cluster.until("the call", async || is_due().await.then_some(())).await;
        if cluster.leader().await.procedures().abandon(id, "test", "it is stuck").await.is_err() {
            break;
        }
        cluster.done(Ask::repair("fed")).await;
        cluster.assert_clean().await;
        let is_new = cluster.table("fed").await.unwrap().column("a").is_some();
        assert_eq!(is_new, cluster.get(id).await.past_point_of_no_return);
        outcomes.push(is_new);
    }
    assert!(outcomes.contains(&false) && outcomes.contains(&true));
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_can_be_asked_of_a_reader_or_a_sink() {
    let cluster = flowing().await;
    for (name, state) in [("fed", State::Done), ("audit", State::Done), ("target", State::Failed)] {
        let id = cluster.leader().await.snapshot_job(name.parse().unwrap(), Default::default()).await.unwrap();
        assert_eq!(cluster.wait(id).await.state, state);
    }
    assert_eq!(job(&cluster, "fed").await.source().unwrap().snapshot_requests, 2);
    assert_eq!(cluster.job_faults().await, Vec::<String>::new());
}
