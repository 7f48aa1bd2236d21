//! The task that drives one procedure, and the only writer of its record.
//!
//! Each turn looks at the record and does the one thing that it calls for. So a procedure recovered from the store
//! takes the same path as one that never stopped.

mod children;
mod commands;
mod large;
mod log;
mod steps;

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

pub(crate) use commands::{Command, Request};
use futures::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;
use tracing::Instrument;

use crate::limits::clip;
use crate::live::Live;
use crate::manager::{Ending, Shared, Staged};
use crate::record::{Effects, Record};
use crate::{Error, Procedure, ProcedureInfo, Result, State};

pub(crate) enum Signal {
    Granted,
    ChildEnded(Arc<ProcedureInfo>),
    Wake(String),
    Command(Request),
}

#[derive(PartialEq)]
enum Flow {
    Continue,
    Ended,
}

/// Why the runner has no procedure to run. The stored record is left as it is, for a build that can load it.
#[derive(Clone, Copy, PartialEq)]
enum Unloadable {
    Record,
    Dump,
}

pub(crate) struct Runner {
    shared: Arc<Shared>,
    live: Arc<Live>,
    mailbox: UnboundedReceiver<Signal>,
    /// `None` when it has to be rebuilt from the record's dump.
    procedure: Option<Box<dyn Procedure>>,
    unloadable: Option<Unloadable>,
    backoff_until: Option<Instant>,
    tracker: Option<children::ChildTracker>,
    /// What the manager was last told: whether it is paused, and what it waits for.
    announced: (bool, Option<String>),
    /// The state under which the live index lists it.
    counted: Option<State>,
    queued_since: Option<Instant>,
    /// How often the current step has asked for more locks.
    relocks: u32,
}

impl Runner {
    pub(crate) fn new(shared: Arc<Shared>, live: Arc<Live>, mailbox: UnboundedReceiver<Signal>) -> Self {
        Self {
            shared,
            live,
            mailbox,
            procedure: None,
            unloadable: None,
            backoff_until: None,
            tracker: None,
            announced: (false, None),
            counted: None,
            queued_since: None,
            relocks: 0,
        }
    }

    pub(crate) fn with(self, procedure: Box<dyn Procedure>) -> Self {
        Self { procedure: Some(procedure), ..self }
    }

    pub(crate) fn unreadable(mut self, error: &Error) -> Self {
        self.mark_unloadable(Unloadable::Record, error);
        self
    }

    pub(crate) fn spawn(self) {
        let id = self.live.id;
        // At the highest level, so that a filter which lets only warnings through still gives them their id.
        let span = tracing::error_span!(parent: None, "procedure", procedure_id = %id);
        self.shared.clone().spawn(Box::pin(id.make_current(self.run()).instrument(span)));
    }

    async fn run(mut self) {
        // A paused procedure is loaded only when it is resumed, but an operator should learn now that it cannot be.
        let is_unknown = self.read(|record| !self.shared.registry.has(&record.header.type_name));
        if is_unknown && self.procedure.is_none() && self.unloadable.is_none() {
            self.load();
        }
        loop {
            let failure = match AssertUnwindSafe(self.nonblocking_turn()).catch_unwind().await {
                Ok(Ok(Flow::Continue)) => continue,
                Ok(Ok(Flow::Ended) | Err(Error::TermEnded)) => return,
                Ok(Err(error)) => error.to_string(),
                Err(panic) => format!("it panicked: {}", panic_message(&*panic)),
            };
            self.procedure = None;
            if let Err(Error::TermEnded) = self.pause(failure, None).await {
                return;
            }
        }
    }

    async fn turn(&mut self) -> Result<Flow> {
        tokio::task::consume_budget().await;
        if self.procedure.is_none() && !self.read(|record| record.body.paused) {
            self.load();
        }
        self.announce();
        if let Ok(signal) = self.mailbox.try_recv() {
            return self.handle(signal).await;
        }
        let (paused, holds_locks, suspended) =
            self.read(|record| (record.body.paused, record.header.holds_locks, record.body.suspended));
        if paused {
            self.next_signal().await
        } else if !holds_locks {
            self.acquire_locks().await
        } else if let Some(until) = self.backoff_until {
            self.back_off(until).await
        } else if let Some(concurrency) = suspended {
            Box::pin(self.supervise(concurrency)).await
        } else {
            self.attempt().await
        }
    }

    fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        read(&self.live.lock().record)
    }

    fn load(&mut self) {
        let (type_name, dump) = self.read(|record| (record.header.type_name.clone(), record.body.dump.clone()));
        self.unloadable = None;
        match self.shared.registry.load(&type_name, &dump) {
            Ok(procedure) => self.procedure = Some(procedure),
            Err(error) => self.mark_unloadable(Unloadable::Dump, &error),
        }
    }

    fn mark_unloadable(&mut self, what: Unloadable, error: &dyn std::error::Error) {
        tracing::warn!(procedure_id = %self.live.id, %error, "cannot load a procedure; it keeps its locks");
        self.unloadable = Some(what);
        let body = &mut self.live.lock().record.body;
        body.paused = true;
        body.waiting_for = None;
        body.error = Some(clip(format!("it cannot be loaded: {error}")));
    }

    fn announce(&mut self) {
        let now = self.read(|record| (record.body.paused, record.body.waiting_for.clone()));
        self.announce_as(now);
        let (state, submitted_ms) = {
            let live = self.live.lock();
            (live.state(), live.record.body.submitted_ms)
        };
        if self.counted.replace(state) != Some(state) {
            self.shared.live_index.lock().enter(&self.live, state, submitted_ms);
        }
    }

    /// Tells the manager which resource the procedure waits for, and the lock table whether it is stuck. A stuck
    /// procedure makes each of its ancestors stuck too.
    fn announce_as(&mut self, now: (bool, Option<String>)) {
        if now == self.announced {
            return;
        }
        let mut state = self.shared.state.lock();
        match &now.1 {
            Some(resource) => state.awaited.insert(self.live.ticket, resource.clone()),
            None => state.awaited.remove(&self.live.ticket),
        };
        let mut relative = (now.0 != self.announced.0).then(|| self.live.clone());
        while let Some(live) = relative {
            let granted = state.locks.mark_stuck(live.ticket, now.0);
            state.notify_granted(granted);
            relative = live.parent.and_then(|parent| state.live.get(&parent).cloned());
        }
        self.announced = now;
    }

    async fn acquire_locks(&mut self) -> Result<Flow> {
        if !self.shared.state.lock().locks.is_held(self.live.ticket) {
            self.queued_since.get_or_insert_with(Instant::now);
            self.shared.store_if_changed(&self.live).await?;
            return self.next_signal().await;
        }
        if let Some(since) = self.queued_since.take() {
            self.shared.options.observer.waited_for_locks(since.elapsed());
        }
        let Some(procedure) = &self.procedure else { return Ok(Flow::Continue) };
        let wanted = procedure.lock_key();
        if !self.read(|record| record.header.locks.covers(&wanted)) {
            self.live.change(|record| record.header.locks = record.header.locks.clone().union(wanted));
            self.request_locks();
            return Ok(Flow::Continue);
        }
        if self.read(|record| record.body.effects == Effects::Untouched) {
            let keys = procedure.poison_keys();
            let poison = keys.iter().find_map(|key| self.shared.state.lock().poisons.get(&key.key).cloned());
            if let Some(poison) = poison {
                return self.finish(Staged::default(), Ending::stopped(State::Failed, poison.to_string())).await;
            }
        }
        let now_ms = self.shared.now_ms();
        self.live.change(|record| {
            record.header.holds_locks = true;
            record.body.step_since_ms = now_ms;
        });
        Ok(Flow::Continue)
    }

    fn request_locks(&self) {
        let (scope, locks) = self.read(|record| (record.lock_scope(), record.header.locks.clone()));
        let mut state = self.shared.state.lock();
        let granted = state.locks.request(self.live.ticket, self.live.id, scope, &locks);
        state.notify_granted(granted);
    }

    async fn back_off(&mut self, until: Instant) -> Result<Flow> {
        match self.interruptible(tokio::time::sleep_until(until)).await {
            Ok(()) => {
                self.end_backoff();
                Ok(Flow::Continue)
            }
            Err(request) => self.carry_out(request).await,
        }
    }

    fn end_backoff(&mut self) {
        self.backoff_until = None;
        self.live.lock().next_attempt_ms = None;
    }

    async fn next_signal(&mut self) -> Result<Flow> {
        let signal = self.mailbox.recv().await.ok_or(Error::TermEnded)?;
        self.handle(signal).await
    }

    async fn handle(&mut self, signal: Signal) -> Result<Flow> {
        match self.triage(signal) {
            Some(request) => self.carry_out(request).await,
            None => Ok(Flow::Continue),
        }
    }

    /// Runs `work`, and drops it if a command arrives that needs the runner.
    async fn interruptible<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Request> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                output = &mut work => return Ok(output),
                Some(signal) = self.mailbox.recv() => {
                    if let Some(request) = self.triage(signal) {
                        return Err(request);
                    }
                }
            }
        }
    }

    /// Changes the record, logs an event and waits until both are stored.
    async fn store(&mut self, kind: &str, detail: &str, change: impl FnOnce(&mut Record)) -> Result<Flow> {
        self.log(kind, detail);
        let now_ms = self.shared.now_ms();
        self.live.change(|record| {
            record.log(now_ms, kind, detail);
            change(record);
        });
        self.announce();
        self.shared.store_if_changed(&self.live).await?;
        Ok(Flow::Continue)
    }

    async fn pause(&mut self, error: String, waiting_for: Option<String>) -> Result<Flow> {
        self.end_backoff();
        if self.unloadable == Some(Unloadable::Record) {
            self.live.lock().record.body.paused = true;
            return Ok(Flow::Continue);
        }
        self.store("paused", &error, |record| {
            record.body.paused = true;
            record.body.waiting_for = waiting_for;
            record.body.error = Some(clip(&error));
        })
        .await
    }

    async fn finish(&mut self, staged: Staged, ending: Ending) -> Result<Flow> {
        self.log(ending.state.as_str(), ending.error.as_deref().unwrap_or_default());
        let pending = self.shared.finish(&self.live, staged, ending)?;
        self.announce_as((false, None));
        pending.await?;
        Ok(Flow::Ended)
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let message = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    message.unwrap_or("no message")
}
