//! What needs an operator: each thing with its cause and its commands, and causes before their consequences.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use metasrv_ddl::{Finding, FindingKind, Freeze, JobInfo, NodeInfo};
use metasrv_explain::{Hindrance, Move, hindrance, next_moves, shell_word};
use metasrv_procedure::{Poison, ProcedureInfo, State};
use metasrv_proto::v1::Server;
use metasrv_types::{NodeId, QualifiedName};
use serde::Serialize;
use serde_json::{Value, json};

use super::procedures::live_counts;
use super::waits::Waits;
use super::{Visit, fleets, hosts, jobs};
use crate::console::limits::{EXAMINED_PER_STATE, MAX_CONCERNS};
use crate::grpc::refusal::Result;
use crate::grpc::view;

#[derive(Default, Serialize)]
pub(super) struct Concern {
    /// One word for what is wrong.
    pub label: &'static str,
    pub subject: String,
    /// Continues the subject to a sentence.
    pub predicate: String,
    pub cause: Option<String>,
    pub since: Option<u64>,
    pub procedure: Option<String>,
    /// How many procedures wait behind it.
    pub waiters: usize,
    /// The page about its subject, and that page's parameters.
    pub link: Value,
    pub moves: Value,
}

/// The concerns of one kind.
#[derive(Serialize)]
pub(super) struct Group {
    kind: &'static str,
    shown: Vec<Concern>,
    total: usize,
}

impl Group {
    fn of<T>(kind: &'static str, items: impl IntoIterator<Item = T>, concern: impl FnMut(T) -> Concern) -> Self {
        let mut items = items.into_iter();
        let shown: Vec<_> = items.by_ref().take(MAX_CONCERNS).map(concern).collect();
        Self { kind, total: shown.len() + items.count(), shown }
    }
}

/// `jobs` and `unreachable` are absent if a datanode was too slow to answer.
pub(super) fn all(
    visit: &Visit,
    oldest: &[ProcedureInfo],
    servers: &[Server],
    nodes: &[NodeInfo],
    jobs: Option<&[JobInfo]>,
    unreachable: Option<&[(NodeId, String)]>,
) -> Result<Vec<Group>> {
    let procedures = visit.leader.procedures();
    // A live procedure's poison is part of its work, and goes when it ends.
    let poisons = procedures.poisons()?.into_iter().filter(|poison| !procedures.is_live(poison.procedure_id));
    let troubled = jobs.unwrap_or_default().iter().filter_map(|info| job(visit, info));
    let (mut of_regions, of_nodes): (Vec<_>, Vec<_>) =
        visit.leader.known_findings()?.into_iter().partition(|finding| finding.region.is_some());
    let kept_out = of_nodes.iter().filter(|finding| finding.kind == FindingKind::NodeBehind);
    let kept_out: BTreeSet<_> = kept_out.map(|finding| finding.node).collect();
    let silent = nodes.iter().filter(|node| !node.alive && !kept_out.contains(&node.id));
    let listed: BTreeSet<_> = nodes.iter().map(|node| node.id).collect();
    let mut named = BTreeSet::new();
    of_regions.retain(|finding| listed.contains(&finding.node) && named.insert(finding.table.clone()));
    Ok(vec![
        Group::of("storage", of_nodes, |finding| storage(visit, finding)),
        Group::of("cluster", cluster(visit, nodes, jobs.is_some() && unreachable.is_some()), |concern| concern),
        Group::of("freezes", visit.leader.freeze()?, |freeze| frozen(visit, freeze)),
        Group::of("servers", servers.iter().filter(|server| !server.alive), |server| Concern {
            label: "down",
            subject: format!("Server {}", server.address),
            predicate: "does not reach the leader, and may be unable to take over".into(),
            moves: visit.moves([Move::remark("Start it again. One that is gone for good is forgotten after an hour.")]),
            ..Concern::default()
        }),
        Group::of("nodes", silent, |node| hosts::silent(visit, node)),
        Group::of("unreachable nodes", unreachable.unwrap_or_default(), |(node, cause)| {
            hosts::unreachable(visit, *node, cause)
        }),
        Group::of("removed nodes", visit.leader.removed_hosts()?, |(node, regions)| {
            hosts::removed(visit, node, regions)
        }),
        Group::of("tables", of_regions, |finding| storage(visit, finding)),
        stuck_procedures(visit, oldest)?,
        Group::of("poisons", poisons, |found| poison(visit, &found)),
        Group::of("shards", fleets::concerns(visit)?, |concern| concern),
        Group::of("jobs", troubled, |concern| concern),
    ])
}

pub(super) fn poisons_page(visit: &Visit) -> Result<Value> {
    let mut poisons = visit.leader.procedures().poisons()?;
    poisons.sort_by_cached_key(|found| visit.leader.procedures().is_live(found.procedure_id));
    visit.slice("offset", &poisons, |found| json!(poison(visit, found)))
}

fn cluster(visit: &Visit, nodes: &[NodeInfo], all_answered: bool) -> Vec<Concern> {
    let concern = |label, subject: &str, predicate: &str, cause, next| Concern {
        label,
        subject: subject.into(),
        predicate: predicate.into(),
        cause,
        moves: visit.moves([next]),
        ..Concern::default()
    };
    let stalled = visit.leader.term().trouble().map(|cause| {
        let next = Move::remark("Mend the store. Every change waits, and then goes on by itself.");
        concern("stalled", "The leader", "cannot store any change", Some(cause), next)
    });
    let empty = nodes.is_empty().then(|| {
        let next = Move::new("Start one", "datanode --id 1 --engine sqlite:node1");
        concern("empty", "The cluster", "has no datanode to hold a table", None, next)
    });
    let slow = (!all_answered).then(|| {
        concern("slow", "A datanode", "is slow to answer the leader", None, Move::new("Find out which", "verify"))
    });
    [stalled, empty, slow].into_iter().flatten().collect()
}

fn frozen(visit: &Visit, Freeze { reason, by, since_ms }: Freeze) -> Concern {
    Concern {
        label: "frozen",
        subject: "New DDL".into(),
        predicate: format!("is refused, as {by} asked"),
        cause: Some(reason),
        since: Some(since_ms),
        moves: visit.moves([Move::new("Take DDL again", "unfreeze")]),
        ..Concern::default()
    }
}

pub(super) fn storage(visit: &Visit, finding: Finding) -> Concern {
    let (node, table) = (finding.node, finding.table.as_ref().map(ToString::to_string));
    let accept = |purpose| Some(Move::new(purpose, format!("node accept {node}")));
    let repair = table.as_ref().map(|name| Move::new("Keep what is left", format!("repair {}", shell_word(name))));
    let (predicate, next) = match finding.kind {
        FindingKind::StoreBehind => ("went back in time", Some(Move::new("Once that is settled", "store accept"))),
        FindingKind::Foreign => ("belongs to another cluster", None),
        FindingKind::NodeBehind => ("went back in time, and is kept out", accept("If no newer storage is left")),
        FindingKind::Twin => ("had a twin that took writes", accept("Once its rows are put again")),
        FindingKind::Damaged => ("has a damaged region", repair),
        FindingKind::Outdated => ("has a region that missed changes", repair),
        FindingKind::Missing => ("has lost a region", repair),
        FindingKind::Orphan | FindingKind::Drifted | FindingKind::Unreachable => ("differs from the catalog", repair),
    };
    let subject = if finding.kind == FindingKind::StoreBehind { "The store".into() } else { format!("Node {node}") };
    Concern {
        label: finding.kind.into(),
        predicate: predicate.into(),
        cause: Some(finding.to_string()),
        link: json!(table.as_ref().map(|name| json!(["table", { "name": name }]))),
        subject: table.unwrap_or(subject),
        moves: visit.moves([Move::new("See all that differs", "verify")].into_iter().chain(next)),
        ..Concern::default()
    }
}

/// A procedure that only waits for another is not listed, but counted among the waiters of that other.
fn stuck_procedures(visit: &Visit, oldest: &[ProcedureInfo]) -> Result<Group> {
    let waits = Waits::among(oldest);
    let is_stuck = |info: &&ProcedureInfo| match info.state {
        State::Paused => true,
        // An undo that has not failed is going as it should.
        State::RollingBack if info.attempts <= 1 && info.next_attempt_ms.is_none() => false,
        // So is a long step that reports its progress.
        State::Running if info.activity.is_some() && info.error.is_none() => false,
        _ => info.blocked_by.is_empty() && hindrance(&view::procedure(info)).is_some(),
    };
    let mut stuck: Vec<_> = oldest.iter().filter(is_stuck).map(|info| (info, waits.behind(info.id))).collect();
    stuck.sort_by_key(|(info, waiters)| (info.state != State::Paused, Reverse(*waiters)));
    let counts = live_counts(visit)?;
    let unseen = |state: &State| counts.get(state).map_or(0, |count| count.saturating_sub(EXAMINED_PER_STATE));
    let mut group = Group::of("procedures", stuck, |(info, waiters)| Concern { waiters, ..procedure(visit, info) });
    group.total += [State::Paused, State::Retrying].iter().map(unseen).sum::<usize>();
    Ok(group)
}

fn procedure(visit: &Visit, info: &ProcedureInfo) -> Concern {
    let message = view::procedure(info);
    Concern {
        label: if info.state == State::Running && info.error.is_none() { "slow" } else { info.state.as_str() },
        subject: info.summary.clone(),
        predicate: hindrance(&message).map(|Hindrance { predicate, .. }| predicate).unwrap_or_default(),
        cause: info.error.clone(),
        since: Some(info.step_since_ms),
        procedure: Some(info.id.to_string()),
        waiters: 0,
        link: json!(["procedure", { "id": info.id }]),
        moves: visit.moves(next_moves(&message)),
    }
}

pub(super) fn poison(visit: &Visit, poison: &Poison) -> Concern {
    let table = poison.key.strip_prefix("table/");
    // A CREATE that was abandoned has poisoned a name, and made no table.
    let exists = |name: QualifiedName| visit.leader.read(|catalog, _| catalog.table(&name).is_some()).unwrap_or(false);
    let id = poison.procedure_id;
    let (label, predicate, next) = match visit.leader.procedures().is_live(id) {
        true => {
            let next = Move::new("This ends with its procedure", format!("procedure show {id}"));
            ("changing", "is in the middle of a change", next)
        }
        false => ("poisoned", "takes no change until it is repaired", remedy(poison)),
    };
    Concern {
        label,
        subject: table.unwrap_or(&poison.key).to_owned(),
        predicate: predicate.into(),
        cause: Some(poison.cause.clone()),
        since: Some(poison.since_ms),
        procedure: Some(id.to_string()),
        waiters: 0,
        link: json!(table.filter(|name| name.parse().is_ok_and(exists)).map(|name| json!(["table", { "name": name }]))),
        moves: visit.moves([next]),
    }
}

pub(super) fn remedy(poison: &Poison) -> Move {
    match poison.remedy.strip_prefix("Run: metasrv ") {
        Some(arguments) => Move::new("Once the cause is mended", arguments),
        None => Move::remark(&poison.remedy),
    }
}

pub(super) fn job(visit: &Visit, info: &JobInfo) -> Option<Concern> {
    let error = info.status.as_ref().map_or_else(Some, |actor| actor.error.as_ref())?;
    let (name, stopped) = (info.job.name.to_string(), jobs::state(info) == "stopped");
    let fix = (!error.fix.is_empty()).then(|| Move::remark(&error.fix));
    let show = Move::new("See how it is doing", format!("job show {}", shell_word(&name)));
    Some(Concern {
        label: if stopped { "stopped" } else { "held_up" },
        subject: format!("Job {name}"),
        predicate: if stopped { "moves no rows" } else { "is held up" }.into(),
        cause: Some(error.cause.clone()),
        link: json!(["job", { "name": name }]),
        moves: visit.moves(fix.into_iter().chain([show])),
        ..Concern::default()
    })
}
