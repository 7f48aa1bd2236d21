//! A suspended parent: starts its children, hears of their ends, and passes commands down.

use std::collections::BTreeMap;

use super::{Command, Flow, Runner};
use crate::limits::clip;
use crate::manager::{Ending, Staged};
use crate::record::{Child, Family, Record, check_dump_size, storable_sql};
use crate::{Cancellation, Error, Procedure, ProcedureId, ProcedureInfo, Result, State, StepError};

/// The children of the current suspension, by their index in the record.
#[derive(Default)]
pub(super) struct ChildTracker {
    /// Last to start first.
    unstarted: Vec<usize>,
    running: BTreeMap<ProcedureId, usize>,
    any_failed: bool,
}

impl ChildTracker {
    /// The position in `unstarted` of the next child that can start. A child that waits for an earlier one counts
    /// towards `concurrency`, which bounds how many children a recovery must look up.
    fn next_to_start(&self, children: &[Child], concurrency: usize) -> Option<usize> {
        let has_ended = |earlier: &usize| children.get(*earlier).is_none_or(|child| child.ended.is_some());
        let mut places = (0..self.unstarted.len()).rev().take(concurrency.saturating_sub(self.running.len()));
        // Backwards, since the latest is the likeliest to be live still.
        places.find(|place| children[self.unstarted[*place]].after.iter().rev().all(has_ended))
    }
}

impl Runner {
    pub(super) fn describe_children(
        &mut self,
        children: Vec<Box<dyn Procedure>>,
        order: Vec<Vec<usize>>,
    ) -> Result<Vec<Child>, StepError> {
        let first = self.read(|record| record.body.children.len());
        let (mut bytes, mut order) = (0, order.into_iter());
        let describe = |(position, child): (usize, Box<dyn Procedure>)| {
            let after = order.next().unwrap_or_default();
            if after.iter().any(|earlier| *earlier >= position) {
                return Err(StepError::fatal(format!("its child {position} can follow only earlier ones")));
            }
            let after: Vec<_> = after.into_iter().map(|earlier| first + earlier).collect();
            let (type_name, dump) = (child.type_name().to_owned(), child.dump()?);
            if !self.shared.registry.knows(&type_name) {
                return Err(StepError::fatal(format!("no loader is registered for its child's type {type_name:?}")));
            }
            let (summary, sql) = (clip(child.summary()), storable_sql(child.sql()));
            bytes += dump.json().len() + type_name.len() + summary.len() + sql.len() + 8 * after.len() + 128;
            check_dump_size(bytes)?;
            Ok(Child { id: self.shared.new_id(), type_name, summary, sql, dump: Some(dump), ended: None, after })
        };
        let children = children.into_iter().enumerate().map(describe).collect::<Result<Vec<_>, _>>()?;
        self.tracker = Some(ChildTracker {
            unstarted: (first..first + children.len()).rev().collect(),
            ..ChildTracker::default()
        });
        Ok(children)
    }

    pub(super) async fn supervise(&mut self, concurrency: usize) -> Result<Flow> {
        let (cancelled, outlasts) = self.read(|record| match record.body.compensating {
            Some(_) => (false, false),
            None => (record.body.cancelled, record.body.outlasts_failed_children),
        });
        if self.find_children().await? && cancelled {
            self.cancel_children("its parent").await?;
        }
        while let Some(tracker) = &self.tracker
            && !(cancelled || (tracker.any_failed && !outlasts))
            && let Some(place) = self.read(|record| tracker.next_to_start(&record.body.children, concurrency))
        {
            let index = tracker.unstarted[place];
            let id = self.start_child(index)?;
            let tracker = self.tracker.get_or_insert_default();
            tracker.unstarted.remove(place);
            tracker.running.insert(id, index);
        }
        if self.tracker.as_ref().is_some_and(|tracker| !tracker.running.is_empty()) {
            return self.next_signal().await;
        }
        self.end_suspension().await
    }

    /// After a failover, learns where each child stands. Returns whether it had to.
    async fn find_children(&mut self) -> Result<bool> {
        let (Some(concurrency), None) = (self.read(|record| record.body.suspended), &self.tracker) else {
            return Ok(false);
        };
        let children: Vec<_> = self.read(|record| record.body.children.iter().map(|c| (c.id, c.ended)).collect());
        let mut tracker = ChildTracker::default();
        let mut ended = Vec::new();
        let first = self.read(|record| record.body.compensating.unwrap_or(0));
        for (index, (id, state)) in children.into_iter().enumerate().skip(first) {
            if let Some(state) = state {
                tracker.any_failed |= state != State::Done;
            } else if self.shared.state.lock().live.contains_key(&id) {
                tracker.running.insert(id, index);
            } else if tracker.unstarted.len() >= concurrency {
                // Each child that waited, or started but was never stored, took up one place.
                tracker.unstarted.push(index);
            } else if let Some(child) = self.shared.finished(id).await? {
                tracker.running.insert(id, index);
                ended.push(child);
            } else {
                tracker.unstarted.push(index);
            }
        }
        tracker.unstarted.reverse();
        self.tracker = Some(tracker);
        ended.iter().for_each(|child| self.note_child_ended(child));
        Ok(true)
    }

    fn start_child(&self, index: usize) -> Result<ProcedureId> {
        let (child, requester, family) = self.read(|record| {
            let header = &record.header;
            let lock_scope = if header.locks.is_empty() { record.lock_scope() } else { Some(header.id) };
            let root = header.family.map_or(header.id, |family| family.root);
            (
                record.body.children[index].clone(),
                record.body.requester.clone(),
                Family { parent: header.id, root, lock_scope },
            )
        });
        let unloadable =
            |error| Error::Invalid { message: format!("cannot load its child {}: {error}", child.summary) };
        let dump = child.dump.as_ref().ok_or_else(|| unloadable(StepError::fatal("it has no dump")))?;
        let procedure = self.shared.registry.load(&child.type_name, dump).map_err(unloadable)?;
        let mut record = Record::new(child.id, &*procedure, child.sql.clone(), &requester, self.shared.now_ms())
            .map_err(unloadable)?;
        record.header.family = Some(family);
        self.shared.admit(&mut self.shared.state.lock(), record, procedure)?;
        Ok(child.id)
    }

    pub(super) fn note_child_ended(&mut self, child: &ProcedureInfo) {
        let Some(tracker) = &mut self.tracker else { return };
        let Some(index) = tracker.running.remove(&child.id) else { return };
        let is_first_failure = child.state != State::Done && !std::mem::replace(&mut tracker.any_failed, true);
        self.live.change(|record| {
            let entry = &mut record.body.children[index];
            entry.ended = Some(child.state);
            entry.release();
            record.warn(child.warnings.iter().cloned());
            let is_overlooked = record.body.cancelled || record.body.outlasts_failed_children;
            if is_first_failure && (!is_overlooked || record.body.compensating.is_some()) {
                let error = child.error.as_deref().unwrap_or_default();
                record.body.stopped_by =
                    Some(clip(format!("{} ({}, {}): {error}", child.summary, child.id, child.state)));
            }
        });
        self.shared.publish(&self.live);
    }

    async fn end_suspension(&mut self) -> Result<Flow> {
        let any_failed = self.tracker.take().is_some_and(|tracker| tracker.any_failed);
        if self.read(|record| record.body.compensating.is_some()) {
            return self.end_compensation(any_failed).await;
        }
        let (goes_on, stopped_by, can_turn_back) = self.live.change(|record| {
            record.end_suspension();
            let all_done = record.children_done() == record.body.children.len();
            record.body.cancelled &= !all_done || record.body.undoes_children;
            let goes_on = (all_done || record.body.outlasts_failed_children) && !record.body.cancelled;
            (goes_on, record.body.stopped_by.take().unwrap_or_default(), record.can_turn_back())
        });
        match (goes_on, can_turn_back) {
            (true, _) => Ok(Flow::Continue),
            (false, true) => self.turn_back("rolling_back", &stopped_by).await,
            (false, false) => self.finish(Staged::default(), Ending::stopped(State::Partial, stopped_by)).await,
        }
    }

    async fn end_compensation(&mut self, any_failed: bool) -> Result<Flow> {
        let cause = self.live.change(|record| {
            record.end_suspension();
            record.body.stopped_by.take().unwrap_or_default()
        });
        let ended = if any_failed { Err(StepError::fatal(cause)) } else { self.end_undone(Staged::default()).await? };
        match ended {
            Ok(flow) => Ok(flow),
            Err(error) => self.pause(format!("the rollback failed: {error}"), None).await,
        }
    }

    /// The parent's mark is stored first, so that a new leader finishes cancelling the children.
    pub(super) async fn cancel_with_children(&mut self, reason: &str) -> Result<Cancellation> {
        self.find_children().await?;
        self.store("cancelled", reason, |record| {
            record.restart_attempts();
            record.body.error = None;
            record.body.cancelled |= record.body.stopped_by.is_none();
            record.body.stopped_by.get_or_insert_with(|| clip(reason));
        })
        .await?;
        let answers = self.cancel_children("its parent").await?;
        let going_on = answers.iter().filter(|answer| **answer == Cancellation::TooLate).count();
        Ok(self.read(|record| {
            let undoes = record.body.undoes_children;
            let is_undone = |answer: &Cancellation| match answer {
                Cancellation::TooLate => undoes,
                answer => *answer == Cancellation::WillUndo,
            };
            if !undoes && record.children_done() + going_on == record.body.children.len() {
                Cancellation::TooLate
            } else if record.ends_wholly_undone() && answers.iter().all(is_undone) {
                Cancellation::WillUndo
            } else {
                Cancellation::StopsPartway
            }
        }))
    }

    async fn cancel_children(&mut self, by: &str) -> Result<Vec<Cancellation>> {
        let running: Vec<_> = self.tracker.iter().flat_map(|tracker| tracker.running.keys().copied()).collect();
        let mut answers = Vec::new();
        for id in running {
            answers.push(match self.shared.command(id, Command::Cancel, by).await {
                Err(Error::WrongState { .. }) => Cancellation::StopsPartway,
                answer => answer?,
            });
        }
        Ok(answers)
    }

    /// Children go first: they may be acting under the parent's locks.
    pub(super) async fn abandon_children(&mut self, by: &str, reason: &str) -> Result<()> {
        let children = self.shared.state.lock().live_children(self.live.id);
        for id in children {
            match self.shared.command(id, Command::Abandon { reason: reason.to_owned() }, by).await {
                Ok(_) | Err(Error::WrongState { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.tracker = None;
        match self.find_children().await {
            // An unreadable child must not close the last way out.
            Ok(_) | Err(Error::Unreadable { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
