//! The trait that a durable procedure implements, and what its steps return.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

use crate::{Context, Dump, LockKey, PoisonKey, RestorePolicy, StepError};

/// A state machine whose state is stored between steps.
///
/// Every step runs at least once, so it must be idempotent. After a crash, an error, a time-out or a panic, the
/// procedure is rebuilt from the dump taken before the step: what a failed step changed in `self` is forgotten.
#[async_trait]
pub trait Procedure: Send + 'static {
    /// The name under which its loader is registered.
    fn type_name(&self) -> &str;

    /// The name of the step that [`execute`](Self::execute) would run next.
    fn step(&self) -> &str;

    /// Runs one step.
    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError>;

    /// The state that its loader rebuilds it from.
    fn dump(&self) -> Result<Dump, StepError>;

    /// Runs after the loader, to rebuild what the dump leaves out. An error pauses the procedure.
    fn recover(&mut self) -> Result<(), StepError> {
        Ok(())
    }

    /// The locks to hold from the first step to the end. It is asked again once they are granted, and the procedure
    /// queues again if it then wants more.
    fn lock_key(&self) -> LockKey;

    /// Undoes every step up to and including the current one, which may or may not have had its effect. That includes
    /// the children that are done, for which there is [`Context::compensate`].
    async fn rollback(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Err(StepError::fatal(format!("{} has no rollback", self.type_name())))
    }

    /// Whether [`rollback`](Self::rollback) works. Without it, a started procedure cannot be cancelled, and a fatal
    /// error pauses it.
    fn rollback_supported(&self) -> bool {
        false
    }

    /// What it may leave in doubt. It is refused if one of these is poisoned when it gets its locks; they are
    /// poisoned by [`Context::set_poison`], by [`Status::Poisoned`], and if it is abandoned.
    fn poison_keys(&self) -> Vec<PoisonKey> {
        Vec::new()
    }

    /// Its poison keys with all that a repair needs. [`poison_keys`](Self::poison_keys) is stored after every step, while
    /// this is asked only when it ends `poisoned` or is abandoned, and so may be large.
    fn poison_keys_in_full(&self) -> Vec<PoisonKey> {
        self.poison_keys()
    }

    /// Runs when an operator pauses it, perhaps in the middle of a step, to let go of whatever keeps others waiting.
    /// The pause waits for it, and ignores its error and its staged writes.
    async fn before_pause(&mut self, _context: &mut Context) -> Result<(), StepError> {
        Ok(())
    }

    /// Whether history may keep its dump if it ends at this step. Say no if the dump holds users' data, or is large.
    fn keeps_dump(&self) -> bool {
        true
    }

    /// Anything that its events should carry.
    fn user_metadata(&self) -> Option<Value> {
        None
    }

    /// One line that tells an operator what it does.
    fn summary(&self) -> String {
        String::new()
    }

    /// The SQL that it runs, for history. It is asked once, when the procedure is submitted or returned as a child, so
    /// the dump need not hold it.
    fn sql(&self) -> String {
        String::new()
    }

    /// One line on how far it has come, asked after each step. While it gives one, a step that is followed by a step of
    /// the same name counts as going on: it logs no event, and keeps its start time.
    fn activity(&self) -> Option<String> {
        None
    }

    /// Whether every child runs, and then its next step, even if some child ends other than `done`.
    fn outlasts_failed_children(&self) -> bool {
        false
    }

    /// Whether its rollback leaves the work of its finished children in place. It then ends `partial`, and cannot be
    /// cancelled once they are all done.
    fn keeps_finished_children(&self) -> bool {
        false
    }

    /// The names that lists can be filtered by.
    fn subjects(&self) -> Vec<String> {
        Vec::new()
    }

    /// Saves a commit: when its locks are free, the first step runs before anything is stored. That step must then
    /// call [`Context::fence`] before it reaches outside this process.
    fn starts_in_memory(&self) -> bool {
        false
    }

    /// How long one attempt of the next step, or of the rollback, may take. By default,
    /// [`Options::step_timeout`](crate::Options::step_timeout).
    fn step_timeout(&self) -> Option<Duration> {
        None
    }
}

/// What comes after a step.
#[non_exhaustive]
pub enum Status {
    /// There is another step.
    Executing {
        /// Whether to store a checkpoint first. Staged writes, and the next step's [`Context::fence`], force one.
        /// Without one, the next step must take a fence before it acts, or a rollback after a crash may miss it.
        persist: bool,
    },
    /// The next step runs once all these are done. If one is not, no more start and the procedure rolls back,
    /// unless it [outlasts failed children](Procedure::outlasts_failed_children). If it cannot, it ends `partial`.
    Suspended {
        /// Started in this order, but for [`Context::order_children`]. If the parent holds locks, they lock only against
        /// each other.
        children: Vec<Box<dyn Procedure>>,
        /// How many may be live at once.
        concurrency: usize,
    },
    /// It goes on as a procedure of another type, with the same id and locks, after a checkpoint. This serves a
    /// procedure that learns only under its locks what kind of work it has.
    Become(Box<dyn Procedure>),
    /// The step changed nothing, and found that it needs locks which the procedure does not [hold](Context::holds). The
    /// procedure lets go of its locks, queues for those and these together, and then runs the step again.
    Relock(LockKey),
    /// There is another step, which runs once an operator resumes the procedure. It keeps its locks meanwhile.
    Paused {
        /// What the operator is to decide.
        reason: String,
    },
    /// It cannot go on. It frees its locks and keeps its poison keys.
    Poisoned {
        /// What went wrong, and where.
        cause: String,
    },
    /// It did a part of its work, which stays done, and left nothing in doubt.
    Partial {
        /// What was left undone, and why.
        cause: String,
    },
    /// It ended well. Its poison keys are cleared.
    Done {
        /// Stored as its result.
        output: Value,
    },
}

impl Status {
    /// Store a checkpoint, then run the next step.
    pub fn next() -> Self {
        Self::Executing { persist: true }
    }

    /// End with `output`.
    pub fn done(output: impl Into<Value>) -> Self {
        Self::Done { output: output.into() }
    }
}

type Loader = Arc<dyn Fn(&Dump) -> Result<Box<dyn Procedure>, StepError> + Send + Sync>;

/// The loader of each procedure type.
#[derive(Clone, Default)]
pub struct Registry {
    loaders: HashMap<String, Loader>,
    pub(crate) restore_policy: Option<Arc<dyn RestorePolicy>>,
}

impl Registry {
    /// A registry with no types.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the loader of `type_name`, usually a `from_json` function.
    pub fn register<P: Procedure>(
        mut self,
        type_name: impl Into<String>,
        from_json: impl Fn(&Dump) -> Result<P, StepError> + Send + Sync + 'static,
    ) -> Self {
        self.loaders.insert(type_name.into(), Arc::new(move |dump| Ok(Box::new(from_json(dump)?))));
        self
    }

    /// Sets the policy that decides what may run after a restore. Without one, everything may.
    pub fn restore_policy(self, restore_policy: Arc<dyn RestorePolicy>) -> Self {
        Self { restore_policy: Some(restore_policy), ..self }
    }

    pub(crate) fn knows(&self, type_name: &str) -> bool {
        self.loaders.contains_key(type_name)
    }

    pub(crate) fn has(&self, type_name: &str) -> bool {
        self.loaders.contains_key(type_name)
    }

    pub(crate) fn load(&self, type_name: &str, dump: &Dump) -> Result<Box<dyn Procedure>, StepError> {
        let unknown = || StepError::fatal(format!("this build has no procedure type {type_name:?}"));
        let mut procedure = self.loaders.get(type_name).ok_or_else(unknown)?(dump)?;
        procedure.recover()?;
        Ok(procedure)
    }
}
