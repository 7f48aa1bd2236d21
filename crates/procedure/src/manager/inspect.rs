//! Reading procedures, locks and poisons.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::oneshot;

use super::{Manager, ManagerState, Shared};
use crate::info::Detail;
use crate::live::Live;
use crate::locks::Ticket;
use crate::record::Record;
use crate::{Error, LockInfo, Poison, PoisonKey, ProcedureId, ProcedureInfo, Result, State, stored};

const CONCURRENT_READS: usize = 16;

/// Which procedures to list. Start from `Filter::default()` and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Filter {
    /// Only those in this state.
    pub state: Option<State>,
    /// Only those that have not ended.
    pub live_only: bool,
    /// Only those that ended in any state but `done`.
    pub unsuccessful: bool,
    /// Only those with this among their subjects.
    pub subject: Option<String>,
    /// Only those with a subject that contains this, whatever the case of its ASCII letters.
    pub subject_part: Option<String>,
    /// Names that the subject had before. Each matches those submitted by its time, in milliseconds since the Unix epoch.
    pub former_subjects: BTreeMap<String, u64>,
    /// Only those submitted before this [`ProcedureInfo::sequence`], for the next page.
    pub before: Option<u64>,
    /// At most this many.
    pub limit: usize,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            state: None,
            live_only: false,
            unsuccessful: false,
            subject: None,
            subject_part: None,
            former_subjects: BTreeMap::new(),
            before: None,
            limit: 100,
        }
    }
}

impl Filter {
    fn matches(&self, id: ProcedureId, state: State, subjects: &[String]) -> bool {
        let has_part = |part: &String| {
            let is_part = |window: &[u8]| window.eq_ignore_ascii_case(part.as_bytes());
            part.is_empty() || subjects.iter().any(|subject| subject.as_bytes().windows(part.len()).any(is_part))
        };
        let is_named = self.subject.as_ref().is_none_or(|name| subjects.contains(name))
            && self.subject_part.as_ref().is_none_or(has_part);
        let was_named = |subject| self.former_subjects.get(subject).is_some_and(|until| id.made_ms() <= *until);
        self.state.is_none_or(|wanted| wanted == state)
            && !(self.unsuccessful && (state == State::Done || !state.is_finished()))
            && (is_named || subjects.iter().any(was_named))
    }

    fn needs_history(&self) -> bool {
        !self.live_only && self.state.is_none_or(State::is_finished)
    }
}

enum Listed {
    Live(Arc<ProcedureInfo>),
    Finished(ProcedureId),
}

fn without_detail(info: Arc<ProcedureInfo>) -> Arc<ProcedureInfo> {
    Arc::new(ProcedureInfo { detail: None, ..Arc::unwrap_or_clone(info) })
}

impl Manager {
    /// One procedure, live or finished, with its detail.
    pub async fn get(&self, id: ProcedureId) -> Result<Arc<ProcedureInfo>> {
        self.shared.get(id).await
    }

    /// Waits for a procedure to end, and returns it with its detail. A paused procedure has not ended.
    pub async fn wait(&self, id: ProcedureId) -> Result<Arc<ProcedureInfo>> {
        let ended = self.shared.state.lock().live.get(&id).map(|live| {
            let (sender, receiver) = oneshot::channel();
            let waiters = &mut live.lock().on_end;
            waiters.retain(|waiter| !waiter.is_closed());
            waiters.push(sender);
            receiver
        });
        match ended {
            Some(ended) => self.shared.within_term(ended).await?.map_err(|_| Error::TermEnded),
            None => self.shared.get(id).await,
        }
    }

    /// Live and finished procedures, newest first.
    pub async fn list(&self, filter: &Filter) -> Result<Vec<Arc<ProcedureInfo>>> {
        let shared = &self.shared;
        if filter.needs_history() {
            shared.within_term(shared.history_ready.cancelled()).await?;
        }
        let listed = shared.state.lock().select(filter);
        let reads = futures::stream::iter(listed).map(|(_, listed)| async move {
            match listed {
                Listed::Live(info) => Ok::<_, Error>(Some(info)),
                Listed::Finished(id) => Ok(shared.finished(id).await?.map(without_detail)),
            }
        });
        let found: Vec<_> = reads.buffered(CONCURRENT_READS).try_collect().await?;
        shared.if_current(found.into_iter().flatten().collect())
    }

    /// Whether the procedure has been submitted and has not ended.
    pub fn is_live(&self, id: ProcedureId) -> bool {
        self.shared.state.lock().live.contains_key(&id)
    }

    /// Every lock that is held or waited for, in submission order.
    pub fn locks(&self) -> Result<Vec<LockInfo>> {
        let state = self.shared.state.lock();
        let info = |(key, procedure_id, exclusive, held): (&str, _, _, _)| LockInfo {
            key: key.into(),
            procedure_id,
            exclusive,
            held,
        };
        self.shared.if_current(state.locks.list().map(info).collect())
    }

    /// The poison keys of the procedures that hold their locks: all that may be changing just now.
    pub fn in_flux(&self) -> Result<Vec<PoisonKey>> {
        let keys = self.shared.state.lock().in_flux();
        self.shared.if_current(keys)
    }

    /// Every poison that is set.
    pub fn poisons(&self) -> Result<Vec<Poison>> {
        self.shared.if_current(self.shared.state.lock().poisons.all())
    }
}

impl ManagerState {
    pub(crate) fn in_flux(&self) -> Vec<PoisonKey> {
        let mut keys = Vec::new();
        for live in self.by_ticket.values() {
            let header = &live.lock().record.header;
            keys.extend(header.poison_keys.iter().filter(|_| header.holds_locks).cloned());
        }
        keys
    }

    /// What the record says, with what only the live procedures together know.
    pub(super) fn describe(&self, live: &Live, with_detail: bool) -> ProcedureInfo {
        let locked = live.lock();
        let mut info = ProcedureInfo::brief(&locked.record, locked.state());
        info.next_attempt_ms = locked.next_attempt_ms;
        (info.progress, info.report) = (locked.progress, locked.report.clone());
        info.detail = with_detail.then(|| Detail::of(&locked.record));
        let unended = locked.record.body.children.iter().enumerate().filter(|(_, child)| child.ended.is_none());
        let children: Vec<_> = unended.filter_map(|(index, child)| Some((index, self.live.get(&child.id)?))).collect();
        drop(locked);

        info.blocked_by = self.locks.blockers(live.ticket);
        for (index, child) in children {
            let state = child.lock().state();
            match state {
                State::Paused => info.blocked_by.push(child.id),
                State::Queued => {
                    let is_sibling = |id: &ProcedureId| self.live.get(id).is_some_and(|it| it.parent == Some(live.id));
                    info.blocked_by.extend(self.locks.blockers(child.ticket).into_iter().filter(|id| !is_sibling(id)));
                }
                _ => {}
            }
            if let Some(detail) = &mut info.detail {
                detail.children[index].state = Some(state);
            }
        }
        info.blocked_by.sort_unstable();
        info.blocked_by.dedup();
        info
    }

    fn select(&self, filter: &Filter) -> Vec<(Ticket, Listed)> {
        let before = filter.before.unwrap_or(Ticket::MAX);
        let live = self.by_ticket.range(..before).rev().map(|(_, live)| live).filter(|live| {
            let (id, live) = (live.id, live.lock());
            live.is_stored() && filter.matches(id, live.state(), &live.record.body.subjects)
        });
        let describe = |live: &Arc<Live>| (live.ticket, Listed::Live(Arc::new(self.describe(live, false))));
        let mut listed: Vec<_> = live.take(filter.limit).map(describe).collect();
        if filter.needs_history() {
            let finished = self
                .history
                .newest_first(before)
                .filter(|entry| filter.matches(entry.id, entry.state, &entry.subjects));
            listed.extend(finished.take(filter.limit).map(|entry| (entry.ticket, Listed::Finished(entry.id))));
        }
        listed.sort_by_key(|(ticket, _)| Reverse(*ticket));
        listed.truncate(filter.limit);
        listed
    }
}

impl Shared {
    pub(crate) async fn get(&self, id: ProcedureId) -> Result<Arc<ProcedureInfo>> {
        let live = {
            let state = self.state.lock();
            state.live.get(&id).map(|live| state.describe(live, true))
        };
        match live {
            Some(info) => self.if_current(Arc::new(info)),
            None => match self.finished(id).await? {
                Some(info) => Ok(info),
                None => self.if_current(()).and(Err(Error::NotFound { id })),
            },
        }
    }

    /// A result never changes, so even a deposed leader may give it.
    pub(crate) async fn finished(&self, id: ProcedureId) -> Result<Option<Arc<ProcedureInfo>>> {
        if let Some(info) = self.state.lock().history.recent_result(id) {
            return Ok(Some(info));
        }
        let key = stored::finished_key(id);
        let Some(bytes) = self.term.get(&key).await? else { return Ok(None) };
        self.read_finished(id, key, &bytes).map(Some)
    }

    pub(super) fn read_finished(&self, id: ProcedureId, key: String, bytes: &[u8]) -> Result<Arc<ProcedureInfo>> {
        let record = match Record::decode(&key, bytes) {
            Ok(record) => record,
            Err(error) => return self.stand_in(id, bytes, error),
        };
        let state = record.body.end.as_ref().map(|end| end.state);
        let state = state.ok_or_else(|| Error::Unreadable { key, reason: "it records no end".into() })?;
        Ok(Arc::new(ProcedureInfo::detailed(&record, state)))
    }

    /// What the index knows of a finished procedure whose record is unreadable, so that lists and watches get past it.
    fn stand_in(&self, id: ProcedureId, bytes: &[u8], error: Error) -> Result<Arc<ProcedureInfo>> {
        let entry = self.state.lock().history.finished_after(0).find(|entry| entry.id == id).cloned();
        let Some(entry) = entry else { return Err(error) };
        let record = Record::of_unreadable(id, bytes, entry.finished_ms);
        Ok(Arc::new(ProcedureInfo {
            sequence: entry.ticket,
            finished_ms: Some(entry.finished_ms),
            error: Some(error.to_string()),
            ..ProcedureInfo::detailed(&record, entry.state)
        }))
    }
}
