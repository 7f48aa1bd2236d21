//! Both engines give the same frames.

use metasrv_query::{Bound, ClickHouse, Delivery, Pool, Sqlite, Terminal, Worker};
use metasrv_testing::PATIENCE;
use serde_json::json;

use crate::{failure, finish, rows, start, tables};

async fn answers_as_specified(engine: &dyn Delivery) {
    let everything = json!(tables()[0].rows);
    let joined = "SELECT t.id AS z, n.id AS a, 1.0 * t.id AS float, (SELECT count(*) FROM vacant) AS n, \
        (SELECT sum(id) FROM vacant) AS total FROM things t LEFT JOIN vacant n ON n.id = t.id WHERE t.id = 2";
    let cases = [
        ("SELECT * FROM things ORDER BY id; -- all", 4, "id table alive at tags", everything, Terminal::Complete),
        ("SELECT alive, id FROM vacant", 9, "alive id", json!([]), Terminal::Complete),
        (joined, 9, "z a float n total", json!([[2, null, 2.0, 0, null]]), Terminal::Complete),
        (
            "SELECT id FROM things UNION SELECT id FROM things WHERE id < 0",
            0,
            "id",
            json!([]),
            Terminal::Truncated(Bound::Rows),
        ),
        (
            "SELECT id FROM (SELECT id FROM things) ORDER BY id DESC",
            2,
            "id",
            json!([[i64::MAX], [3]]),
            Terminal::Truncated(Bound::Rows),
        ),
    ];
    let runs = cases.each_ref().map(|(sql, max_rows, ..)| start(engine, sql, *max_rows));
    for (run, (sql, _, columns, expected, ending)) in runs.into_iter().zip(cases) {
        let (frames, terminal) = finish(run).await;
        assert_eq!((frames.len(), terminal), (1, ending), "{sql}");
        assert_eq!((frames[0].columns.join(" "), &frames[0].rows), (columns.to_owned(), &rows(expected)), "{sql}");
    }
    assert!(failure(start(engine, "SELECT \"misspelt\" FROM things", 9)).await.contains("misspelt"));
}

#[tokio::test]
async fn on_sqlite() {
    answers_as_specified(&Sqlite::default()).await;
}

#[tokio::test]
#[ignore = "needs chdb: run scripts/test"]
async fn on_clickhouse() {
    let folder = tempfile::tempdir().unwrap();
    let pool = Pool::new(folder.path().into(), Pool::DEFAULT_NAME, 2).unwrap();
    let engine = ClickHouse::new(Worker::Chdb(metasrv_testing::chdb()), pool, 4 * PATIENCE);
    answers_as_specified(&engine).await;
    let reason = failure(start(&engine, "SELECT * FROM file('things.jsonl')", 9)).await;
    assert!(reason.contains("readonly") && !reason.contains("Traceback"), "{reason}");
}
