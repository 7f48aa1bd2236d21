//! One attempt of a step or of the rollback, and what follows from its outcome.

use std::time::Duration;

use tokio::time::Instant;

use super::{Flow, Runner};
use crate::error::StepErrorKind;
use crate::limits::{MAX_RELOCKS, clip};
use crate::manager::{Ending, Staged};
use crate::record::{Child, Effects, Record, Snapshot};
use crate::{Context, Error, LockKey, Procedure, Result, State, Status, StepError};

/// A step that succeeded but whose outcome cannot be stored has failed after all.
type Outcome = Result<Result<Flow, StepError>>;

/// What a procedure does after a step's checkpoint.
enum Next {
    Step,
    Children(Vec<Child>, usize),
    Pause(String),
}

impl Runner {
    pub(super) async fn attempt(&mut self) -> Result<Flow> {
        let Some(mut procedure) = self.procedure.take() else { return Ok(Flow::Continue) };
        if !procedure.starts_in_memory() && self.read(|record| record.body.effects == Effects::Untouched) {
            self.live.advance(Effects::Begun);
            self.shared.store_if_changed(&self.live).await?;
        }
        let undoing = {
            let body = &mut self.live.lock().record.body;
            body.attempts = body.attempts.saturating_add(1);
            body.undoing.is_some()
        };
        let limit = procedure.step_timeout().unwrap_or(self.shared.options.step_timeout);
        let mut context = Context::new(self.shared.clone(), self.live.clone());
        let work = async {
            match undoing {
                true => procedure.rollback(&mut context).await.map(|()| None),
                false => procedure.execute(&mut context).await.map(Some),
            }
        };
        let result = self.interruptible(tokio::time::timeout(limit, work)).await;
        let staged = context.into_staged();
        let outcome = match result {
            Err(request) => return self.carry_out(request).await,
            Ok(Err(_elapsed)) => Err(StepError::retry(format!("the step did not finish within {limit:?}"))),
            Ok(Ok(Err(error))) => Err(error),
            Ok(Ok(Ok(Some(status)))) => self.succeed(procedure, status, staged).await?,
            Ok(Ok(Ok(None))) if staged.compensations.is_empty() => self.end_undone(staged).await?,
            Ok(Ok(Ok(None))) => self.compensate(procedure, staged).await?,
        };
        match outcome {
            Ok(flow) => Ok(flow),
            Err(error) => Box::pin(self.fail(error)).await,
        }
    }

    async fn succeed(&mut self, procedure: Box<dyn Procedure>, status: Status, mut staged: Staged) -> Outcome {
        self.relocks = if matches!(status, Status::Relock(_)) { self.relocks + 1 } else { 0 };
        let ending = match status {
            Status::Executing { persist } => return self.go_on(procedure, staged, persist, Next::Step).await,
            Status::Paused { reason } => return self.go_on(procedure, staged, true, Next::Pause(reason)).await,
            Status::Become(successor) if self.shared.registry.knows(successor.type_name()) => {
                return self.go_on(successor, staged, true, Next::Step).await;
            }
            Status::Become(successor) => {
                return Ok(Err(StepError::fatal(format!("no loader is registered for {:?}", successor.type_name()))));
            }
            Status::Suspended { children, concurrency } => {
                return match self.describe_children(children, std::mem::take(&mut staged.child_order)) {
                    Ok(children) => self.go_on(procedure, staged, true, Next::Children(children, concurrency)).await,
                    Err(error) => Ok(Err(error)),
                };
            }
            Status::Relock(_) if self.relocks > MAX_RELOCKS => {
                self.relocks = 0;
                return Ok(Err(StepError::fatal(format!("it still needs other locks after {MAX_RELOCKS} tries"))));
            }
            Status::Relock(locks) => return Ok(Ok(self.relock(procedure, locks).await?)),
            Status::Poisoned { cause } => {
                self.live.lock().record.header.poison_keys = procedure.poison_keys_in_full();
                staged.poison.set = Some(clip(&cause));
                Ending::stopped(State::Poisoned, cause)
            }
            Status::Partial { cause } => Ending::stopped(State::Partial, cause),
            Status::Done { output } => {
                // The last step may have taken out of the dump what history must not keep.
                if self.read(|record| record.body.forgets_dump)
                    && procedure.keeps_dump()
                    && let Ok(dump) = procedure.dump()
                {
                    let body = &mut self.live.lock().record.body;
                    (body.dump, body.forgets_dump) = (dump, false);
                }
                Ending { state: State::Done, error: None, output }
            }
        };
        staged.poison.clear_own = ending.state != State::Poisoned;
        as_outcome(self.finish(staged, ending).await)
    }

    async fn compensate(&mut self, procedure: Box<dyn Procedure>, mut staged: Staged) -> Outcome {
        match self.describe_children(std::mem::take(&mut staged.compensations), Vec::new()) {
            Ok(children) => self.go_on(procedure, staged, true, Next::Children(children, 1)).await,
            Err(error) => Ok(Err(error)),
        }
    }

    /// The store must not show it as a holder once others can have its locks, or a failover would give them to both.
    async fn relock(&mut self, procedure: Box<dyn Procedure>, locks: LockKey) -> Result<Flow> {
        self.live.change(|record| {
            record.header.locks = std::mem::take(&mut record.header.locks).union(locks);
            record.header.holds_locks = false;
            record.restart_attempts();
        });
        if self.live.lock().written {
            self.shared.store_if_changed(&self.live).await?;
        }
        self.request_locks();
        self.procedure = Some(procedure);
        Ok(Flow::Continue)
    }

    async fn go_on(&mut self, procedure: Box<dyn Procedure>, mut staged: Staged, persist: bool, next: Next) -> Outcome {
        let snapshot = match Snapshot::of(&*procedure) {
            Ok(snapshot) => snapshot,
            Err(error) => return Ok(Err(error)),
        };
        let before = staged.needs_commit().then(|| self.read(Record::clone));
        let was_first = self.read(|record| record.body.effects < Effects::Acted);
        let now_ms = self.shared.now_ms();
        self.live.change(|record| {
            record.complete_step(now_ms, snapshot, staged.point_of_no_return);
            record.warn(std::mem::take(&mut staged.warnings));
            record.body.keeps_work = staged.keeps_work.unwrap_or(record.body.keeps_work);
            match next {
                Next::Step => {}
                Next::Children(children, concurrency) => {
                    record.body.undoes_children = !procedure.keeps_finished_children();
                    record.body.compensating = record.body.undoing.is_some().then_some(record.body.children.len());
                    record.body.children.extend(children);
                    record.body.suspended = Some(concurrency.max(1));
                }
                Next::Pause(reason) => {
                    record.log(now_ms, "paused", &reason);
                    (record.body.paused, record.body.error) = (true, Some(clip(reason)));
                }
            }
        });
        // Until a checkpoint says that a step is done, a recovery may end the procedure with no rollback.
        if persist || was_first || before.is_some() {
            match self.shared.checkpoint(&self.live, staged) {
                Ok(pending) => pending.await?,
                Err(error) => {
                    self.tracker = None;
                    if let Some(before) = before {
                        self.live.change(|record| *record = before);
                    }
                    return as_outcome(Err(error));
                }
            }
        }
        self.procedure = Some(procedure);
        Ok(Ok(Flow::Continue))
    }

    pub(super) async fn end_undone(&mut self, mut staged: Staged) -> Outcome {
        staged.poison.clear_own = true;
        let ending = self.live.change(|record| {
            record.body.keeps_work = staged.keeps_work.unwrap_or(record.body.keeps_work);
            let state = if record.ends_wholly_undone() { State::RolledBack } else { State::Partial };
            Ending::stopped(state, record.body.undoing.clone().unwrap_or_default())
        });
        as_outcome(self.finish(staged, ending).await)
    }

    async fn fail(&mut self, error: StepError) -> Result<Flow> {
        let StepError { kind, message, output } = error;
        let (effects, attempts, undoing, can_turn_back) = self.read(|record| {
            // A restored procedure turns back only on a cancel, which its restore policy reviews.
            let can_turn_back = record.can_turn_back() && !record.body.restored;
            (record.body.effects, record.body.attempts, record.body.undoing.is_some(), can_turn_back)
        });
        let had_no_effect =
            effects == Effects::Untouched || (effects == Effects::Begun && kind == StepErrorKind::Refused);
        match kind {
            StepErrorKind::TermEnded => {
                tracing::debug!(message, "ending the term");
                self.shared.term.end();
                Err(Error::TermEnded)
            }
            StepErrorKind::Retry { waiting_for } if attempts < self.shared.options.max_attempts => {
                let delay = self.shared.options.backoff(attempts, self.shared.jitter_seed());
                self.schedule_retry(message, waiting_for, delay).await
            }
            StepErrorKind::Retry { waiting_for } => {
                self.pause(format!("{message} (tried {attempts} times)"), waiting_for).await
            }
            _ if undoing => self.pause(format!("the rollback failed: {message}"), None).await,
            _ if had_no_effect => {
                let ending = Ending { output: *output.unwrap_or_default(), ..Ending::stopped(State::Failed, message) };
                self.finish(Staged::default(), ending).await
            }
            _ if can_turn_back => self.turn_back("rolling_back", &message).await,
            _ => self.pause(message, None).await,
        }
    }

    async fn schedule_retry(&mut self, message: String, waiting_for: Option<String>, delay: Duration) -> Result<Flow> {
        self.backoff_until = Some(Instant::now() + delay);
        self.live.lock().next_attempt_ms = Some(self.shared.now_ms() + delay.as_millis() as u64);
        self.store("retry", &message, |record| {
            record.body.error = Some(clip(&message));
            record.body.waiting_for = waiting_for;
        })
        .await
    }

    /// Stores the decision to undo before any undoing, so that a recovery never goes forward over a half-done one.
    pub(super) async fn turn_back(&mut self, event: &str, reason: &str) -> Result<Flow> {
        let now_ms = self.shared.now_ms();
        self.end_backoff();
        self.store(event, reason, |record| {
            record.restart_attempts();
            record.body.undoing = Some(clip(reason));
            record.body.error = None;
            record.body.step_since_ms = now_ms;
        })
        .await
    }
}

fn as_outcome(result: Result<Flow>) -> Outcome {
    match result {
        Err(Error::Store { source }) => Ok(Err(StepError::fatal(source))),
        result => result.map(Ok),
    }
}
