//! Reads a JSON Lines sink of `orders`. It only appends, so it shows the doubles that upserts would hide.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

/// A version of a row that came or went. An update is two of them.
struct Half {
    id: u64,
    n: Value,
    added: bool,
}

/// The events on whole lines, since the sink may be writing.
pub fn read(path: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap();
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn halves(event: &Value) -> Vec<Half> {
    let half = |(field, added): (&str, bool)| {
        let row = event.get(field)?;
        Some(Half { id: row["id"].as_u64().unwrap(), n: row["n"].clone(), added })
    };
    [("old_data", false), ("new_data", true), ("data", true)].into_iter().filter_map(half).collect()
}

/// The `id` and `n` of the rows that the events leave. Each event must fit the rows that those before it left.
pub fn replay(events: &[Value]) -> Vec<Value> {
    let mut rows = BTreeMap::new();
    for event in events {
        if event["event_type"] == "truncate" {
            rows.clear();
        }
        for Half { id, n, added } in halves(event) {
            let before = if added { rows.insert(id, n.clone()) } else { rows.remove(&id) };
            assert_eq!(before, (!added).then_some(n), "the row before {event}");
        }
    }
    let mut rows: Vec<_> = rows.into_iter().map(|(id, n)| json!({ "id": id, "n": n })).collect();
    rows.sort_by_cached_key(Value::to_string);
    rows
}

/// Each key's changes in order, as psql prints the source's `history`. A backfill changes neither `id` nor `n`.
pub fn history(events: &[Value]) -> Vec<String> {
    let is_backfill = |event: &Value| {
        event["metadata"]["snapshot"] == true
            && event["event_type"] == "update"
            && event["old_data"]["n"] == event["new_data"]["n"]
    };
    let mut changes: Vec<_> = events.iter().filter(|event| !is_backfill(event)).flat_map(halves).collect();
    changes.sort_by_key(|half| half.id);
    changes.iter().map(|Half { id, n, added }| format!("{id}|{n}|{}", if *added { 't' } else { 'f' })).collect()
}
