//! The engines, through their roles.

mod agreement;
mod clickhouse;
mod sqlite;

use metasrv_query::{Body, Column, Data, Delivery, Dialect, Kind, Query, Row, Run, Table, Terminal};
use serde_json::{Value, json};

const ENDLESS: &str = "WITH RECURSIVE counter AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM counter)";

fn rows(rows: Value) -> Vec<Row> {
    serde_json::from_value(rows).unwrap()
}

/// `things`, with every kind of column, and `vacant`, which is like it and empty.
fn tables() -> Vec<Table> {
    let columns = [
        ("id", Kind::Integer),
        ("table", Kind::Text),
        ("alive", Kind::Boolean),
        ("at", Kind::Time),
        ("tags", Kind::List),
    ];
    let columns = columns.map(|(name, kind)| Column { name, kind }).to_vec();
    let rows = rows(json!([
        [1, "it's \"odd\";\n\t\\N \0 \u{2028} 注文 😀", true, "2026-01-02T03:04:05.060Z", ["a", "'\"\\"]],
        [2, "", false, "2026-01-02T03:04:06.000Z", []],
        [3, "007", null, null, ["[]"]],
        [i64::MAX, null, true, null, []],
    ]));
    vec![Table { name: "things", columns: columns.clone(), rows }, Table { name: "vacant", columns, rows: Vec::new() }]
}

fn start(engine: &dyn Delivery, sql: &str, max_rows: u64) -> Run {
    engine.deliver(Query::new(sql, Dialect::Sqlite).unwrap(), tables(), max_rows)
}

/// Reads a run to its end, and demands that its frames are numbered and that only the last is a terminal.
async fn finish(mut run: Run) -> (Vec<Data>, Terminal) {
    let mut frames = Vec::new();
    loop {
        let frame = run.next().await.expect("a run ends with a terminal");
        assert_eq!(frame.number, frames.len() as u64);
        match frame.body {
            Body::Data(data) => frames.push(data),
            Body::Terminal(terminal) => {
                assert_eq!(run.next().await, None);
                return (frames, terminal);
            }
        }
    }
}

async fn failure(run: Run) -> String {
    match finish(run).await {
        (_, Terminal::Failed(reason)) => reason,
        other => panic!("it did not fail: {other:?}"),
    }
}
