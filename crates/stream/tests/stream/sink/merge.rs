use metasrv_catalog::job::*;
use metasrv_types::*;

use super::rig::{Rig, add_column, total_over};

const TRUNCATE: &str = "truncate public.orders";

#[tokio::test]
async fn a_truncate_waits_for_every_region() {
    let rig = Rig::new();
    rig.create(&rig.file_job("audit.jsonl", false)).await;
    rig.truncate(&[0, 1], 1).await;
    rig.put("0|1").await;
    rig.reports(ActorState::Running, "to reach region 2").await;
    rig.put("2|1").await;
    rig.truncate(&[2], 1).await;
    assert_eq!(rig.has_lines(3).await, ["insert 2|1", TRUNCATE, "insert 0|1"]);
}

#[tokio::test]
async fn rows_copied_in_the_middle_of_a_truncate_are_void() {
    let rig = Rig::new();
    rig.put("1|1").await;
    rig.truncate(&[0, 2], 1).await;
    rig.put("0|2").await;
    let job = rig.file_job("audit.jsonl", false);
    rig.create(&job).await;
    rig.has_lines(1).await;
    rig.put("4|1").await;
    rig.start(&job).await;
    rig.truncate(&[1], 1).await;
    rig.put("7|2").await;
    rig.drained().await;
    assert_eq!(rig.lines(), ["insert 0|2 (snapshot)", "insert 7|2"]);
}

#[tokio::test]
async fn a_truncate_that_a_barrier_divides_goes_first() {
    let mut rig = Rig::new();
    let mut job = rig.file_job("audit.jsonl", true);
    rig.prepare(&job).await;
    rig.truncate(&[0], 1).await;
    rig.put("0|1").await;
    rig.alter(&mut job, |table| add_column(table, "note", DataType::Text));
    rig.put("1|1|doomed").await;
    rig.truncate(&[1, 2], 1).await;
    rig.put("2|1|new").await;
    rig.start(&job).await;
    rig.drained().await;
    assert_eq!(rig.lines(), ["insert 1|1", TRUNCATE, "insert 0|1", "relation id|total|note", "insert 2|1|new"]);
}

#[tokio::test]
async fn a_merge_waits_at_a_barrier_until_it_is_repointed() {
    let mut rig = Rig::new();
    let mut job = rig.file_job("audit.jsonl", true);
    rig.create(&job).await;
    rig.put("1|1").await;
    rig.alter(&mut job, |table| add_column(table, "note", DataType::Text));
    rig.put("2|1|new").await;
    rig.reports(ActorState::Running, "waits at a change of the schema").await;
    assert_eq!(rig.lines(), ["insert 1|1"]);

    rig.start(&job).await;
    assert_eq!(rig.has_lines(3).await, ["insert 1|1", "relation id|total|note", "insert 2|1|new"]);
    assert_eq!(rig.status().version, 2);
}

/// Leaves three barriers in the outboxes, with a row before and after each.
pub async fn alter_three_times(rig: &mut Rig, job: &mut Job) {
    rig.put("0|1").await;
    rig.alter(job, |table| add_column(table, "note", DataType::Text));
    rig.put("1|2|first").await;
    rig.alter(job, |table| {
        table.columns.pop();
        table.columns[1].name = "amount".into();
    });
    rig.put("2|3").await;
    rig.alter(job, |table| {
        add_column(table, "note", DataType::Boolean);
        table.columns[1].data_type = DataType::BigInt;
    });
    rig.put("3|5000000000|true").await;
}

#[tokio::test]
async fn a_sink_that_lags_by_several_barriers_refreshes_at_each() {
    let mut rig = Rig::new();
    let mut job = rig.file_job("audit.jsonl", true);
    rig.prepare(&job).await;
    alter_three_times(&mut rig, &mut job).await;
    for count in 1..=7 {
        rig.start(&job).await;
        rig.has_lines(count).await;
    }
    rig.drained().await;
    let expected = "insert 0|1, relation id|total|note, insert 1|2|first, relation id|amount, insert 2|3, \
        relation id|amount|note, insert 3|5000000000|t";
    assert_eq!(rig.lines().join(", "), expected);
}

#[tokio::test]
async fn a_query_that_lags_by_several_barriers_finds_its_columns_by_id() {
    let mut rig = Rig::new();
    let project =
        ProjectFragment { filter: Some(total_over(1)), outputs: vec![Expr::column("id"), Expr::column("total")] };
    let mut job = rig.job(Some(project), SinkFragment::Jsonl { path: "audit.jsonl".into(), schema: rig.schema(false) });
    rig.prepare(&job).await;
    alter_three_times(&mut rig, &mut job).await;
    let FragmentKind::Project(project) = &mut job.fragments[1].kind else { unreachable!() };
    project.outputs.iter_mut().chain(&mut project.filter).for_each(|expr| expr.rename_column("total", "amount"));
    rig.start(&job).await;
    rig.drained().await;
    assert_eq!(rig.lines(), ["insert 1|2", "insert 2|3", "insert 3|5000000000"]);
    assert!(std::fs::read_to_string(rig.path()).unwrap().contains(r#"{"id":3,"total":5000000000}"#));
}
