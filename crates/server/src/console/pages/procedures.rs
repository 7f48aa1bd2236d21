//! The list of procedures, and a procedure in brief for the other pages.

use std::collections::BTreeMap;

use metasrv_explain::sql_line;
use metasrv_procedure::{Filter, ProcedureInfo, State};
use metasrv_types::QualifiedName;
use serde_json::{Value, json};

use super::Visit;
use crate::console::limits::{MAX_LISTED_SQL_CHARS, PAGE_ROWS};
use crate::grpc::refusal::Result;

pub(super) async fn page(visit: &Visit) -> Result<Value> {
    let mut filter = Filter::default();
    filter.live_only = visit.parameters.get("state").is_some_and(|state| state == "live");
    filter.state = if filter.live_only { None } else { visit.optional("state")? };
    filter.subject = visit.optional::<QualifiedName>("table")?.map(|name| name.to_string());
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
