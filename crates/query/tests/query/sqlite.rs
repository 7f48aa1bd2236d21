use metasrv_query::{Bound, Control, Observation, Sqlite, Terminal};
use metasrv_testing::{PATIENCE, until};
use serde_json::json;

use crate::{ENDLESS, failure, finish, rows, start};

#[tokio::test]
async fn a_run_reports_progress_and_is_killed_alone() {
    let engine = Sqlite::default();
    let [victim, other] = [(); 2].map(|()| start(&engine, &format!("{ENDLESS} SELECT count(*) FROM counter"), 1));
    let (victim_id, other_id) = (victim.id(), other.id());
    until(PATIENCE, || engine.progress(victim_id).unwrap().steps > 0);
    let progress = engine.progress(victim_id).unwrap();
    assert_eq!((progress.rows_loaded, progress.rows_to_load, progress.rows_found), (4, 4, 0));

    assert!(engine.kill(victim_id));
    assert_eq!(failure(victim).await, "it was killed");
    assert!(engine.progress(victim_id).is_none() && !engine.kill(victim_id));

    let steps = engine.progress(other_id).unwrap().steps;
    until(PATIENCE, || engine.progress(other_id).unwrap().steps > steps);
    drop(other);
    until(PATIENCE, || engine.progress(other_id).is_none());
}

#[tokio::test]
async fn an_endless_result_comes_in_frames_up_to_its_bound() {
    let (frames, terminal) =
        finish(start(&Sqlite::default(), &format!("{ENDLESS} SELECT n FROM counter"), 20_000)).await;
    assert!(frames.len() > 1);
    assert!(frames.iter().flat_map(|data| &data.rows).map(|row| row[0].as_u64().unwrap()).eq(1..=20_000));
    assert_eq!(terminal, Terminal::Truncated(Bound::Rows));
}

#[tokio::test]
async fn lists_can_be_unnested_and_every_value_has_a_json_form() {
    let sql = "SELECT t.id, t.id, value, x'00ff', 1e999 FROM things t, json_each(t.tags) WHERE value = 'a'";
    let (frames, _) = finish(start(&Sqlite::default(), sql, 9)).await;
    assert_eq!(frames[0].columns[..2], ["id", "id_2"]);
    assert_eq!(frames[0].rows, rows(json!([[1, 1, "a", "\\x00ff", null]])));
}

#[tokio::test]
async fn it_only_reads_and_says_what_is_wrong() {
    for (sql, expected) in [
        ("WITH t AS (SELECT 1) DELETE FROM things", "may only read"),
        ("EXPLAIN ATTACH ':memory:' AS other", "may only read"),
        ("EXPLAIN PRAGMA query_only = 0", "may only read"),
        ("SELECT load_extension('missing')", "not authorized"),
        ("SELECT zeroblob(1e9)", "more than 64 MiB"),
        ("SELECT id,\n  table FROM things", "line 2, column 3"),
        ("SELECT table FROM things", "write \"table\" in double quotes"),
    ] {
        let reason = failure(start(&Sqlite::default(), sql, 9)).await;
        assert!(reason.contains(expected), "{sql}: {reason}");
    }
}
