//! One procedure in full.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::Route;
use metasrv_explain::{Move, cancel_outlook, hindrance, next_moves, standing};
use metasrv_plan::table_key;
use metasrv_procedure::{Detail, Poison, ProcedureInfo, State};
use metasrv_types::QualifiedName;
use serde::Deserialize;
use serde_json::{Value, json};

use super::procedures::brief;
use super::{Visit, concerns, tables};
use crate::console::limits::{MAX_SHOWN_BYTES, PAGE_ROWS};
use crate::grpc::refusal::Result;
use crate::grpc::view;

type Regions = BTreeMap<QualifiedName, Vec<Route>>;

pub(super) async fn page(visit: &Visit) -> Result<Value> {
    let info = visit.leader.procedures().get(visit.required("id")?).await?;
    let (message, detail) = (view::procedure(&info), info.detail.as_ref());
    let mut blockers = Vec::new();
    for id in &info.blocked_by {
        blockers.extend(visit.leader.procedures().get(*id).await.ok().map(|blocker| brief(&blocker)));
    }
    let held_up_by = hindered_descendant(visit, &info).await;
    let locks = detail.into_iter().flat_map(|detail| detail.locks.iter()).take(PAGE_ROWS);
    let events = detail.into_iter().flat_map(|detail| &detail.events);
    let events = events
        .map(|event| json!({ "at": event.at_ms, "kind": event.kind, "step": event.step, "detail": event.detail }));
    let children = visit.slice(
        "children",
        detail.into_iter().flat_map(|detail| &detail.children),
        |child| json!({ "id": child.id, "summary": child.summary, "state": child.state }),
    )?;
    Ok(json!({
        "procedure": brief(&info),
        "type": info.type_name,
        "meaning": standing(&message),
        "cancellable": cancel_outlook(&message),
        "parent": info.parent,
        "requestId": info.request_id,
        "nextAttempt": info.next_attempt_ms,
        "blockers": blockers,
        "heldUpBy": held_up_by.as_deref().map(brief),
        "moves": visit.moves(moves(visit, held_up_by.as_deref().unwrap_or(&info))?),
        "warnings": info.warnings.iter().take(PAGE_ROWS).collect::<Vec<_>>(),
        "locks": locks.map(|(key, exclusive)| json!({ "key": key, "exclusive": exclusive })).collect::<Value>(),
        "events": events.collect::<Value>(),
        "droppedEvents": detail.map_or(0, |detail| detail.dropped_events),
        "children": children,
        "regions": regions(visit, &info, detail)?,
        "sql": detail.filter(|detail| !detail.sql.is_empty()).map(|detail| shown_text(&detail.sql)),
        "dump": detail.map(|_| shown_json(&metasrv_ddl::shown_dump(&info))),
        "shards": metasrv_ddl::shard_activity(&info),
        "output": (!info.output.is_null()).then(|| shown_json(&message.output_json)),
        "inFull": format!("{} procedure show {} --json", visit.program, info.id),
    }))
}

/// A poisoned or abandoned procedure needs a repair only for as long as its tables are poisoned. The poison need not be
/// its own: a repair that fails leaves the earlier one in place.
fn moves(visit: &Visit, info: &ProcedureInfo) -> Result<Vec<Move>> {
    if !matches!(info.state, State::Poisoned | State::Abandoned) {
        return Ok(next_moves(&view::procedure(info)));
    }
    let poisons = visit.leader.procedures().poisons()?;
    let tables: BTreeSet<_> = info.subjects.iter().filter_map(|name| Some(table_key(&name.parse().ok()?))).collect();
    let is_left =
        |poison: &Poison| tables.contains(&poison.key) && !visit.leader.procedures().is_live(poison.procedure_id);
    let own = poisons.iter().filter(|poison| poison.procedure_id == info.id || is_left(poison));
    let remedies: Vec<_> = own.take(PAGE_ROWS).map(concerns::remedy).collect();
    Ok(if remedies.is_empty() {
        vec![Move::remark("Nothing of it is poisoned any more, so there is nothing to do.")]
    } else {
        remedies
    })
}

/// The child or grandchild that holds a parent up, if it needs an operator.
async fn hindered_descendant(visit: &Visit, parent: &Arc<ProcedureInfo>) -> Option<Arc<ProcedureInfo>> {
    let mut current = parent.clone();
    while current.state != State::Paused {
        let children = current.detail.iter().flat_map(|detail| &detail.children);
        let live = children.filter(|child| child.state.is_some_and(|state| !state.is_finished()));
        let Some(id) = live.min_by_key(|child| child.state != Some(State::Paused)).map(|child| child.id) else { break };
        current = visit.leader.procedures().get(id).await.ok()?;
    }
    (current.id != parent.id && hindrance(&view::procedure(&current)).is_some()).then_some(current)
}

/// The regions in its plan, which the catalog may not know yet or any more. Without a plan, those of its tables.
fn regions(visit: &Visit, info: &ProcedureInfo, detail: Option<&Detail>) -> Result<Value> {
    let mut regions = Regions::new();
    if let Some(dump) = detail.and_then(|detail| parsed(detail.dump.json())) {
        gather_planned(&dump, &mut regions);
    }
    if regions.is_empty() && info.children_total == 0 {
        let names: Vec<QualifiedName> = info.subjects.iter().filter_map(|name| name.parse().ok()).collect();
        visit.leader.read(|catalog, _| {
            let tables = names.iter().filter_map(|name| catalog.table(name));
            regions.extend(tables.map(|table| (table.name.clone(), table.routes.clone())));
        })?;
    }
    let nodes = tables::nodes(&visit.leader)?;
    let routes = regions.iter().flat_map(|(table, routes)| routes.iter().map(move |route| (table, route)));
    visit.slice("regions", routes, |(table, route)| {
        json!({ "id": route.region.to_string(), "table": table.to_string(), "node": tables::host(route.node, &nodes) })
    })
}

/// Each type of procedure has a dump of its own shape, but all hold their work on regions alike.
fn gather_planned(dump: &Value, regions: &mut Regions) {
    #[derive(Deserialize)]
    struct Work {
        table: QualifiedName,
        routes: Vec<Route>,
    }

    match dump {
        Value::Array(items) => items.iter().for_each(|item| gather_planned(item, regions)),
        Value::Object(fields) => match Work::deserialize(dump) {
            Ok(work) => drop(regions.insert(work.table, work.routes)),
            Err(_) => fields.values().for_each(|field| gather_planned(field, regions)),
        },
        _ => {}
    }
}

fn parsed(json: &str) -> Option<Value> {
    (json.len() <= MAX_SHOWN_BYTES).then(|| serde_json::from_str(json).ok()).flatten()
}

fn shown_json(json: &str) -> Value {
    let indented = |value| json!({ "text": format!("{value:#}"), "bytes": json.len(), "cut": false });
    parsed(json).map_or_else(|| shown_text(json), indented)
}

fn shown_text(text: &str) -> Value {
    let end = (0..=text.len().min(MAX_SHOWN_BYTES)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    json!({ "text": text[..end], "bytes": text.len(), "cut": end < text.len() })
}
