//! Who waits for whom.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use metasrv_procedure::{ProcedureId, ProcedureInfo, State};
use serde_json::{Value, json};

use super::Visit;
use super::procedures::{brief, live_counts};
use crate::console::limits::{EXAMINED_PER_STATE, MAX_DRAWN_PROCEDURES, MAX_DRAWN_WAITERS};
use crate::grpc::refusal::Result;

/// The waiters of each blocker, in submission order.
pub(super) struct Waits(BTreeMap<ProcedureId, Vec<ProcedureId>>);

impl Waits {
    pub fn among(procedures: &[ProcedureInfo]) -> Self {
        let mut waiters = BTreeMap::<_, Vec<_>>::new();
        for info in procedures {
            info.blocked_by.iter().for_each(|blocker| waiters.entry(*blocker).or_default().push(info.id));
        }
        Self(waiters)
    }

    fn of(&self, blocker: ProcedureId) -> &[ProcedureId] {
        self.0.get(&blocker).map_or(&[], Vec::as_slice)
    }

    /// How many wait for it, directly or not.
    pub fn behind(&self, blocker: ProcedureId) -> usize {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![blocker]);
        while let Some(id) = pending.pop() {
            pending.extend(self.of(id).iter().filter(|waiter| seen.insert(**waiter)));
        }
        seen.len()
    }
}

pub(super) async fn page(visit: &Visit) -> Result<Value> {
    let procedures = visit.leader.procedures();
    let oldest = procedures.oldest(EXAMINED_PER_STATE)?;
    let waits = Waits::among(&oldest);
    let blocked: BTreeSet<_> = waits.0.values().flatten().copied().collect();
    let unreachable = oldest.iter().filter(|info| info.waiting_for.is_some()).map(|info| info.id);
    // Each blocker is followed by its waiters, so that a graph which is cut short still has both.
    let mut pending: VecDeque<_> =
        waits.0.keys().copied().filter(|id| !blocked.contains(id)).chain(unreachable).collect();
    let mut drawn = BTreeMap::new();
    while drawn.len() < MAX_DRAWN_PROCEDURES
        && let Some(id) = pending.pop_front()
    {
        if !drawn.contains_key(&id)
            && let Ok(info) = procedures.get(id).await
        {
            drawn.insert(id, info);
            waits.of(id).iter().take(MAX_DRAWN_WAITERS).rev().for_each(|waiter| pending.push_front(*waiter));
        }
    }
    let mut shown: Vec<_> = drawn.values().collect();
    shown.sort_by_key(|info| info.sequence);
    let rows = shown.into_iter().map(|info| {
        let blockers = info.blocked_by.iter().filter_map(|id| drawn.get(id));
        json!({
            "procedure": brief(info),
            "edges": blockers.map(|blocker| json!({ "blocker": blocker.id, "over": reason(info, blocker) })).collect::<Value>(),
            "undrawn": waits.of(info.id).iter().filter(|waiter| !drawn.contains_key(*waiter)).count(),
        })
    });
    Ok(json!({ "rows": rows.collect::<Value>(), "queued": live_counts(visit)?.get(&State::Queued).unwrap_or(&0) }))
}

/// The lock that both want, or else the child through which a parent waits.
fn reason(waiter: &ProcedureInfo, blocker: &ProcedureInfo) -> String {
    fn locks(info: &ProcedureInfo) -> impl Iterator<Item = (&str, bool)> {
        info.detail.iter().flat_map(|detail| detail.locks.iter())
    }

    if waiter.state != State::Queued {
        return if blocker.parent == Some(waiter.id) { "its child" } else { "a lock that its child needs" }.into();
    }
    let held: BTreeMap<_, _> = locks(blocker).collect();
    let contended = locks(waiter).find(|(key, exclusive)| held.get(key).is_some_and(|theirs| *theirs || *exclusive));
    contended.map_or("a lock", |(key, _)| key).to_owned()
}
