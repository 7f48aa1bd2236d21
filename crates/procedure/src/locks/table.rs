//! Who holds and who waits. Pure: every change returns the procedures that it granted.
//!
//! A request is granted when none of its names has a conflicting holder or a conflicting earlier waiter. A waiter
//! holds nothing, so there is no deadlock. A release looks only at the head of each queue that it touches.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::{LockKey, Mode};
use crate::ProcedureId;
use crate::limits::MAX_BLOCKERS;

/// A procedure's place in submission order.
pub(crate) type Ticket = u64;

/// Children of a lock-holding parent lock in that parent's scope, and so only against each other.
type Name = (Option<ProcedureId>, Arc<str>);

struct Request {
    id: ProcedureId,
    /// In order.
    names: Vec<(Name, Mode)>,
    held: bool,
    /// How many of this procedure and its descendants are paused.
    stuck: usize,
}

#[derive(Default)]
struct Queue {
    holders: BTreeSet<Ticket>,
    held_exclusively: bool,
    shared_waiters: BTreeSet<Ticket>,
    exclusive_waiters: BTreeSet<Ticket>,
}

impl Queue {
    fn waiters(&mut self, mode: Mode) -> &mut BTreeSet<Ticket> {
        if mode.is_exclusive() { &mut self.exclusive_waiters } else { &mut self.shared_waiters }
    }

    fn is_unused(&self) -> bool {
        self.holders.is_empty() && self.shared_waiters.is_empty() && self.exclusive_waiters.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct LockTable {
    requests: BTreeMap<Ticket, Request>,
    queues: HashMap<Name, Queue>,
    waiting: usize,
    stuck: BTreeSet<Ticket>,
    /// False only if no waiter lets others pass.
    any_passed: bool,
    /// Waiters with a yielding key, and whether each lets others pass just now.
    yielders: BTreeMap<Ticket, bool>,
}

impl LockTable {
    /// Queues a request, or replaces the one with the same ticket.
    pub(crate) fn request(
        &mut self,
        ticket: Ticket,
        id: ProcedureId,
        scope: Option<ProcedureId>,
        key: &LockKey,
    ) -> Vec<ProcedureId> {
        let previous = self.remove(ticket);
        self.insert(ticket, id, scope, key, previous.as_ref().map_or(0, |request| request.stuck));
        let mut candidates = previous.as_ref().map(|request| self.heads(&request.names)).unwrap_or_default();
        candidates.insert(ticket);
        if previous.is_some() {
            return self.grant(candidates, true);
        }
        // A newcomer is last in every queue, so it changes nothing for the others.
        if self.is_grantable(ticket) {
            self.hold(ticket);
            return vec![id];
        }
        if self.yielders.contains_key(&ticket) {
            let passable = !self.stuck.is_empty() && self.waits_for_stuck(ticket);
            self.yielders.insert(ticket, passable);
            self.any_passed |= passable;
        }
        Vec::new()
    }

    /// Gives a holder its locks back after a failover. All holders must be restored before any request.
    pub(crate) fn restore(&mut self, ticket: Ticket, id: ProcedureId, scope: Option<ProcedureId>, key: &LockKey) {
        self.insert(ticket, id, scope, key, 0);
        self.hold(ticket);
    }

    pub(crate) fn release(&mut self, ticket: Ticket) -> Vec<ProcedureId> {
        let Some(request) = self.remove(ticket) else { return Vec::new() };
        self.grant(self.heads(&request.names), !request.held || request.stuck > 0)
    }

    /// Counts a pause, or the end of one, in this procedure or below it.
    pub(crate) fn mark_stuck(&mut self, ticket: Ticket, stuck: bool) -> Vec<ProcedureId> {
        if let Some(request) = self.requests.get_mut(&ticket) {
            request.stuck = if stuck { request.stuck + 1 } else { request.stuck.saturating_sub(1) };
            if request.stuck > 0 {
                self.stuck.insert(ticket)
            } else {
                self.stuck.remove(&ticket)
            };
        }
        self.grant(BTreeSet::new(), true)
    }

    pub(crate) fn is_held(&self, ticket: Ticket) -> bool {
        self.requests.get(&ticket).is_some_and(|request| request.held)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting
    }

    pub(crate) fn running(&self) -> usize {
        self.requests.len() - self.waiting
    }

    /// How many waiters let others pass, if this is one of them.
    pub(crate) fn passed_waiters(&self, ticket: Ticket) -> usize {
        if self.lets_pass(ticket) { self.yielders.values().filter(|passed| **passed).count() } else { 0 }
    }

    /// The exclusive name of a waiter that has the most waiters, with their number.
    pub(crate) fn longest_queue(&self, ticket: Ticket) -> Option<(&str, usize)> {
        let exclusive = self.requests.get(&ticket)?.names.iter().filter(|(_, mode)| mode.is_exclusive());
        exclusive.map(|(name, _)| (&*name.1, self.queues[name].exclusive_waiters.len())).max_by_key(|queue| queue.1)
    }

    pub(crate) fn blockers(&self, ticket: Ticket) -> Vec<ProcedureId> {
        let mut tickets = BTreeSet::new();
        for (name, mode) in self.requests.get(&ticket).filter(|request| !request.held).iter().flat_map(|r| &r.names) {
            // The holders are what an operator must deal with; the queue matters only where there are none.
            let mut holders = self.conflicting_holders(name, *mode).take(MAX_BLOCKERS).peekable();
            match holders.peek() {
                Some(_) => tickets.extend(holders),
                None => tickets.extend(self.earlier_waiter(ticket, name, *mode)),
            }
        }
        tickets.iter().take(MAX_BLOCKERS).map(|ticket| self.requests[ticket].id).collect()
    }

    /// Every name with its procedure, whether it is exclusive and whether it is held, in submission order.
    pub(crate) fn list(&self) -> impl Iterator<Item = (&str, ProcedureId, bool, bool)> {
        self.requests.values().flat_map(|request| {
            request.names.iter().map(|(name, mode)| (&*name.1, request.id, mode.is_exclusive(), request.held))
        })
    }

    fn insert(&mut self, ticket: Ticket, id: ProcedureId, scope: Option<ProcedureId>, key: &LockKey, stuck: usize) {
        let names: Vec<(Name, Mode)> =
            key.0.iter().map(|(name, mode)| ((scope, name.as_str().into()), *mode)).collect();
        for (name, mode) in &names {
            self.queues.entry(name.clone()).or_default().waiters(*mode).insert(ticket);
            if *mode == Mode::Yielding {
                self.yielders.insert(ticket, false);
            }
        }
        self.waiting += 1;
        self.stuck.extend((stuck > 0).then_some(ticket));
        self.requests.insert(ticket, Request { id, names, held: false, stuck });
    }

    fn hold(&mut self, ticket: Ticket) {
        let Some(request) = self.requests.get_mut(&ticket) else { return };
        request.held = true;
        self.waiting -= 1;
        self.yielders.remove(&ticket);
        for (name, mode) in &request.names {
            let queue = self.queues.get_mut(name).expect("a request's names have queues");
            queue.waiters(*mode).remove(&ticket);
            queue.holders.insert(ticket);
            queue.held_exclusively = mode.is_exclusive();
        }
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Request> {
        let request = self.requests.remove(&ticket)?;
        self.waiting -= usize::from(!request.held);
        self.stuck.remove(&ticket);
        self.yielders.remove(&ticket);
        for (name, mode) in &request.names {
            let queue = self.queues.get_mut(name).expect("a request's names have queues");
            queue.waiters(*mode).remove(&ticket);
            queue.holders.remove(&ticket);
            queue.held_exclusively &= !queue.holders.is_empty();
            if queue.is_unused() {
                self.queues.remove(name);
            }
        }
        Some(request)
    }

    /// The waiters that may have become grantable now that `names` are no longer in their way.
    fn heads(&self, names: &[(Name, Mode)]) -> BTreeSet<Ticket> {
        let mut heads = BTreeSet::new();
        for (name, mode) in names {
            let Some(queue) = self.queues.get(name).filter(|queue| !queue.held_exclusively) else { continue };
            let barrier = queue.exclusive_waiters.iter().copied().find(|waiter| !self.yields(*waiter, name));
            let end = barrier.unwrap_or(Ticket::MAX);
            heads.extend(queue.exclusive_waiters.range(..=end));
            if mode.is_exclusive() {
                heads.extend(queue.shared_waiters.range(..end));
            }
        }
        heads
    }

    /// `review` says that who waits for a stuck procedure may have changed. A grant may change that too.
    fn grant(&mut self, mut candidates: BTreeSet<Ticket>, mut review: bool) -> Vec<ProcedureId> {
        let mut granted = Vec::new();
        loop {
            if std::mem::take(&mut review) {
                candidates.extend(self.review_yielders());
            }
            if candidates.is_empty() {
                return granted;
            }
            for ticket in std::mem::take(&mut candidates) {
                if self.is_grantable(ticket) {
                    self.hold(ticket);
                    review = true;
                    granted.push(self.requests[&ticket].id);
                }
            }
        }
    }

    /// Decides afresh which yielding waiters let others pass, and returns those that may now pass.
    fn review_yielders(&mut self) -> BTreeSet<Ticket> {
        if self.stuck.is_empty() && !self.any_passed {
            return BTreeSet::new();
        }
        let mut opened = BTreeSet::new();
        for ticket in self.yielders.keys().copied().collect::<Vec<_>>() {
            let passable = self.waits_for_stuck(ticket);
            if self.yielders.insert(ticket, passable) == Some(false) && passable {
                opened.extend(self.requests[&ticket].names.iter().cloned());
            }
        }
        self.any_passed = self.yielders.values().any(|passed| *passed);
        self.heads(&Vec::from_iter(opened))
    }

    fn waits_for_stuck(&self, ticket: Ticket) -> bool {
        let mut seen = BTreeSet::from([ticket]);
        let mut frontier = vec![ticket];
        while let Some(ticket) = frontier.pop() {
            let request = &self.requests[&ticket];
            let awaited = request.names.iter().filter(|_| !request.held);
            let mut holders = awaited.clone().flat_map(|(name, mode)| self.conflicting_holders(name, *mode));
            if request.stuck > 0 || holders.any(|holder| self.stuck.contains(&holder)) {
                return true;
            }
            for (name, mode) in awaited {
                let blockers = self.conflicting_holders(name, *mode).chain(self.earlier_waiter(ticket, name, *mode));
                frontier.extend(blockers.filter(|blocker| seen.insert(*blocker)));
            }
        }
        false
    }

    fn is_grantable(&self, ticket: Ticket) -> bool {
        let request = &self.requests[&ticket];
        let is_free = |(name, mode): &(Name, Mode)| {
            self.conflicting_holders(name, *mode).next().is_none() && self.earlier_waiter(ticket, name, *mode).is_none()
        };
        !request.held && request.names.iter().all(is_free)
    }

    fn conflicting_holders(&self, name: &Name, mode: Mode) -> impl Iterator<Item = Ticket> {
        let queue = &self.queues[name];
        (mode.is_exclusive() || queue.held_exclusively).then(|| queue.holders.iter().copied()).into_iter().flatten()
    }

    fn earlier_waiter(&self, ticket: Ticket, name: &Name, mode: Mode) -> Option<Ticket> {
        let queue = &self.queues[name];
        let first = |waiters: &BTreeSet<Ticket>| waiters.range(..ticket).copied().find(|w| !self.yields(*w, name));
        first(&queue.exclusive_waiters).or_else(|| mode.is_exclusive().then(|| first(&queue.shared_waiters))?)
    }

    /// A waiter that lets others pass does so only on its yielding names. On the rest it keeps its place.
    fn yields(&self, ticket: Ticket, name: &Name) -> bool {
        let names = &self.requests[&ticket].names;
        self.lets_pass(ticket)
            && names.binary_search_by(|(own, _)| own.cmp(name)).is_ok_and(|at| names[at].1 == Mode::Yielding)
    }

    fn lets_pass(&self, ticket: Ticket) -> bool {
        self.yielders.get(&ticket) == Some(&true)
    }
}
