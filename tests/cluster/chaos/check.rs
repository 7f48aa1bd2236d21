//! Compares what the clients were told with what the healed cluster holds.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::workload::{LEDGER, Table, Told, Worker};
use crate::harness::{Cli, text, texts};

/// Procedures by request id.
type History = BTreeMap<String, Value>;

pub fn everything(cli: &Cli, workers: &[Worker]) {
    let history = read_history(cli);
    let requests: BTreeMap<&String, &Told> = workers.iter().flat_map(|worker| &worker.requests).collect();
    answers_match_history(&requests, &history);
    ledger_matches_history(cli, workers, &requests, &history);

    let tables: BTreeMap<&String, &Table> = workers.iter().flat_map(|worker| &worker.tables).collect();
    let names = tables.keys().map(ToString::to_string).chain([LEDGER.to_owned()]);
    assert_eq!(BTreeSet::from_iter(texts(&cli.ok(&["table", "list"]), "name")), names.collect());
    tables.iter().for_each(|(name, table)| table_matches(cli, name, table));

    let unknown = requests.values().filter(|told| told.was_unknown).count();
    let term = &cli.one(&["leader", "show"])["term"];
    println!("checked {} requests, {unknown} of them unknown at first, over {term} terms", requests.len());
}

fn read_history(cli: &Cli) -> History {
    let mut history = History::new();
    for procedure in cli.ok(&["procedure", "list"]) {
        let twin = history.insert(text(&procedure, "request_id"), procedure.clone());
        assert_eq!(twin, None, "a request ran twice: {procedure}");
    }
    history
}

fn answers_match_history(requests: &BTreeMap<&String, &Told>, history: &History) {
    for (request, told) in requests {
        let procedure = history.get(*request).unwrap_or(&Value::Null);
        assert!(told.procedure.as_ref().is_none_or(|id| procedure["id"] == *id), "{request}: {told:?}, {procedure}");
        assert!(told.state.as_ref().is_none_or(|state| procedure["state"] == *state), "{told:?}, {procedure}");
        let never_sent = told.procedure.is_none() && !told.was_unknown;
        assert!(!never_sent || procedure.is_null(), "{request} ran although it was reported as not sent: {procedure}");
    }
    let stranger = history.iter().find(|(request, _)| *request != LEDGER && !requests.contains_key(request));
    assert_eq!(stranger, None, "nobody asked for this procedure");
}

/// An entry is there once if its procedure is done, and else not at all, whether or not its client found out.
fn ledger_matches_history(cli: &Cli, workers: &[Worker], requests: &BTreeMap<&String, &Told>, history: &History) {
    let is_done = |request: &String| history.get(request).is_some_and(|procedure| procedure["state"] == "done");
    let entries = requests.iter().filter(|(request, told)| told.is_ledger_entry && is_done(request));
    let mut found = texts(&cli.scan(LEDGER), "request");
    found.sort();
    assert_eq!(found, Vec::from_iter(entries.map(|(request, _)| request.to_string())));

    let added = workers.iter().filter(|worker| worker.has_ledger_column).map(|worker| worker.name.clone());
    assert_eq!(columns(cli, LEDGER), added.chain(["request".to_owned()]).collect());
}

fn table_matches(cli: &Cli, name: &str, table: &Table) {
    let added = table.columns.iter().map(|number| format!("c{number}"));
    assert_eq!(columns(cli, name), added.chain(["id".to_owned()]).collect(), "{name}");
    let row = |id| {
        let mut row = json!({ "id": id });
        table.columns.iter().for_each(|number| row[format!("c{number}")] = json!(number));
        row
    };
    let mut rows = cli.scan(name);
    rows.sort_by_key(|row| row["id"].as_u64());
    assert_eq!(rows, Vec::from_iter(table.ids.iter().map(row)), "{name}");
}

fn columns(cli: &Cli, table: &str) -> BTreeSet<String> {
    texts(cli.one(&["table", "show", table])["columns"].as_array().unwrap(), "name").into_iter().collect()
}
