//! The list of procedures, and a procedure in brief for the other pages.

use std::collections::BTreeMap;

use metasrv_catalog::Catalog;
use metasrv_explain::sql_line;
use metasrv_procedure::{Filter, ProcedureInfo, State};
use metasrv_types::QualifiedName;
use serde_json::{Value, json};

use super::{Visit, tables};
use crate::console::limits::{MAX_LISTED_SQL_CHARS, PAGE_ROWS};
use crate::grpc::procedure::include_former_names;
use crate::grpc::refusal::Result;

pub(super) async fn page(visit: &Visit) -> Result<Value> {
    let mut filter = match visit.optional::<String>("table")? {
        Some(text) => {
            tables::in_background(visit.leader.read(|catalog, _| catalog.clone())?, |it| about(&it, text)).await?
        }
        None => Filter::default(),
    };
    match visit.parameters.get("state").map(String::as_str) {
        Some("live") => filter.live_only = true,
        Some("unsuccessful") => filter.unsuccessful = true,
        _ => filter.state = visit.optional("state")?,
    }
    filter.before = visit.optional("before")?;
    filter.limit = PAGE_ROWS + 1;
    let found = visit.leader.procedures().list(&filter).await?;
    let stats = visit.leader.procedures().stats()?;
    Ok(json!({
        "rows": found.iter().take(PAGE_ROWS).map(|info| brief(info)).collect::<Value>(),
        "next": (found.len() > PAGE_ROWS).then(|| found[PAGE_ROWS - 1].sequence),
        "live": stats.live.iter().map(|live| live.count).sum::<usize>(),
        "kept": stats.history,
    }))
}

/// A table's whole name, with its database and schema, finds that table alone. Any other text is a part of a name.
fn about(catalog: &Catalog, text: String) -> Filter {
    let mut filter = Filter::default();
    match text
        .parse::<QualifiedName>()
        .ok()
        .and_then(|name| catalog.table(&name))
        .filter(|it| it.name.to_string() == text)
    {
        Some(table) => {
            include_former_names(&mut filter, table);
            filter.subject = Some(text);
        }
        None => {
            let (part, renamed) =
                (text.to_ascii_lowercase(), catalog.tables().filter(|it| !it.former_names.is_empty()));
            for table in renamed.filter(|table| table.name.to_string().to_ascii_lowercase().contains(&part)) {
                include_former_names(&mut filter, table);
            }
            filter.subject_part = Some(part);
        }
    }
    filter
}

/// How many procedures are in each live state that has any.
pub(super) fn live_counts(visit: &Visit) -> Result<BTreeMap<State, usize>> {
    let counts = visit.leader.procedures().stats()?.live.into_iter();
    Ok(counts.filter(|live| live.count > 0).map(|live| (live.state, live.count)).collect())
}

pub(super) fn brief(info: &ProcedureInfo) -> Value {
    json!({
        "id": info.id,
        "summary": info.summary,
        "sql": sql_line(&info.sql, MAX_LISTED_SQL_CHARS),
        "state": info.state,
        "step": info.step,
        "activity": info.activity,
        "rows": info.progress.map(|rows| json!({ "done": rows.done, "total": rows.total })),
        "attempts": info.attempts,
        "error": info.error,
        "blockedBy": info.blocked_by,
        "waitingFor": info.waiting_for,
        "requester": info.requester,
        "submitted": info.submitted_ms,
        "since": info.step_since_ms,
        "finished": info.finished_ms,
        "childrenDone": info.children_done,
        "childrenTotal": info.children_total,
    })
}
