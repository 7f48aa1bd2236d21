//! A step's way to the outside world and to the store.

use std::sync::Arc;

use metasrv_kv::{Term, WriteBatch};
use parking_lot::Mutex;
use serde_json::Value;

use crate::live::Live;
use crate::manager::{Shared, Staged};
use crate::record::Effects;
use crate::{
    Fence, Filter, LockKey, Manager, Poison, PoisonKey, Procedure, ProcedureId, ProcedureInfo, Progress, State,
    StepError,
};

/// Lives for one attempt of one step.
///
/// What a step stages commits in one transaction with its checkpoint, and is discarded if the step fails.
pub struct Context {
    shared: Arc<Shared>,
    live: Arc<Live>,
    /// Never locked: the mutex lets a context be `Sync` although staged writes are not.
    staged: Mutex<Staged>,
    fences: Vec<u64>,
}

impl Context {
    pub(crate) fn new(shared: Arc<Shared>, live: Arc<Live>) -> Self {
        Self { shared, live, staged: Mutex::default(), fences: Vec::new() }
    }

    pub(crate) fn into_staged(mut self) -> Staged {
        std::mem::take(self.staged.get_mut())
    }

    /// The id of this procedure.
    pub fn procedure_id(&self) -> ProcedureId {
        self.live.id
    }

    /// The id of its furthest ancestor, or its own.
    pub fn root_id(&self) -> ProcedureId {
        self.live.lock().record.header.family.map_or(self.live.id, |family| family.root)
    }

    /// The term that it runs in, for reads. Writes that belong to the step go through [`stage`](Self::stage).
    pub fn term(&self) -> &Term {
        &self.shared.term
    }

    /// Waits until the state from before this step is stored. That is enough for a call that changes nothing.
    pub async fn checkpoint(&self) -> Result<(), StepError> {
        Ok(self.shared.store_if_changed(&self.live).await?)
    }

    /// Waits for the [`checkpoint`](Self::checkpoint), then gives a fence for calls that change the outside world.
    pub async fn fence(&mut self) -> Result<Fence, StepError> {
        self.live.advance(Effects::Acted);
        self.checkpoint().await?;
        let fence = self.shared.fences.lock().issue(self.shared.term.number());
        self.fences.push(fence.sequence);
        Ok(fence)
    }

    /// Adds writes to this step's commit. Their `on_applied` callbacks run before any lock is freed.
    pub fn stage(&mut self, writes: WriteBatch) {
        self.stage_in_order(move |batch| {
            batch.append(writes);
        });
    }

    /// Like [`stage`](Self::stage), but `write` runs when the commit takes its place in the store's order, one at a
    /// time across all procedures. Use it to write a counter that several procedures raise.
    pub fn stage_in_order(&mut self, write: impl FnOnce(&mut WriteBatch) + Send + 'static) {
        self.staged.get_mut().writes.push(Box::new(write));
    }

    /// From this step's commit on, the procedure only goes forward and a cancel is refused.
    pub fn pass_point_of_no_return(&mut self) {
        self.staged.get_mut().point_of_no_return = true;
    }

    /// Says, from this step's commit on, whether a rollback leaves some of the work in place. If so it ends `partial`.
    pub fn keep_work(&mut self, keeps: bool) {
        self.staged.get_mut().keeps_work = Some(keeps);
    }

    /// Poisons all the procedure's poison keys in this step's commit. They clear when it is done or rolled back.
    pub fn set_poison(&mut self, cause: impl Into<String>) {
        self.staged.get_mut().poison.set = Some(cause.into());
    }

    /// Clears a poison, whoever set it, in this step's commit.
    pub fn lift_poison(&mut self, key: impl Into<String>) {
        self.staged.get_mut().poison.lift.insert(key.into());
    }

    /// Adds a warning to the procedure's result.
    pub fn warn(&mut self, warning: impl Into<String>) {
        self.staged.get_mut().warnings.push(warning.into());
    }

    /// Shows how far this step has come, as [`ProcedureInfo::progress`], until the step ends. Nothing is stored, but
    /// each change goes to every watcher, so report a few times a second at most.
    pub fn report_progress(&self, done: u64, total: u64) {
        self.set_progress(Some(Progress { done, total }));
    }

    /// Like [`report_progress`](Self::report_progress), for anything else that the step is doing, as
    /// [`ProcedureInfo::report`].
    pub fn report(&self, report: Value) {
        self.live.lock().report = Some(Arc::new(report));
        self.shared.publish(&self.live);
    }

    fn set_progress(&self, progress: Option<Progress>) {
        let previous = std::mem::replace(&mut self.live.lock().progress, progress);
        if previous != progress {
            self.shared.publish(&self.live);
        }
    }

    /// For a step that returns [`Status::Suspended`](crate::Status::Suspended): the child at each position starts only
    /// once the earlier ones that `after` lists for it have ended. It counts towards `concurrency` while it waits.
    pub fn order_children(&mut self, after: Vec<Vec<usize>>) {
        self.staged.get_mut().child_order = after;
    }

    /// For a rollback: runs `child` once the rollback has returned, after those given before. The procedure ends when all
    /// are done. If one is not, it pauses, and a resume runs the rollback again.
    pub fn compensate(&mut self, child: Box<dyn Procedure>) {
        self.staged.get_mut().compensations.push(child);
    }

    /// Whether the procedure has turned back.
    pub fn is_undoing(&self) -> bool {
        self.live.lock().record.body.undoing.is_some()
    }

    /// Whether the procedure holds all of `locks`.
    pub fn holds(&self, locks: &LockKey) -> bool {
        self.live.lock().record.header.locks.covers(locks)
    }

    /// The locks that the procedure holds.
    pub fn locks(&self) -> LockKey {
        self.live.lock().record.header.locks.clone()
    }

    /// The locks of the nearest ancestor that holds any. Only those keep other procedures away from this one.
    pub fn enclosing_locks(&self) -> Option<LockKey> {
        let scope = self.live.lock().record.lock_scope()?;
        let ancestor = self.shared.state.lock().live.get(&scope)?.clone();
        Some(ancestor.lock().record.header.locks.clone())
    }

    /// Every poison that is set.
    pub fn poisons(&self) -> Vec<Poison> {
        self.shared.state.lock().poisons.all()
    }

    /// As [`Manager::in_flux`](crate::Manager::in_flux).
    pub fn in_flux(&self) -> Vec<PoisonKey> {
        self.shared.state.lock().in_flux()
    }

    /// The ids of this procedure's children so far.
    pub fn children(&self) -> Vec<ProcedureId> {
        self.live.lock().record.body.children.iter().map(|child| child.id).collect()
    }

    /// How each of those children ended. `None` for one that never started.
    pub fn child_states(&self) -> Vec<Option<State>> {
        self.live.lock().record.body.children.iter().map(|child| child.ended).collect()
    }

    /// Another procedure, with its detail: a child, say, for its output.
    pub async fn procedure(&self, id: ProcedureId) -> Result<Arc<ProcedureInfo>, StepError> {
        Ok(self.shared.get(id).await?)
    }

    /// Other procedures, as [`Manager::list`] gives them.
    pub async fn procedures(&self, filter: &Filter) -> Result<Vec<Arc<ProcedureInfo>>, StepError> {
        Ok(Manager { shared: self.shared.clone() }.list(filter).await?)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.live.lock().report = None;
        self.set_progress(None);
        for sequence in &self.fences {
            self.shared.fences.lock().retire(*sequence);
        }
    }
}
