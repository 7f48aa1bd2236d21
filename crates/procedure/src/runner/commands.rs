//! How a runner takes operators' commands.
//!
//! They pass through its mailbox, so a cancel and the point of no return can never cross.

use tokio::sync::oneshot;

use super::{Flow, Runner, Signal, Unloadable};
use crate::limits::{PAUSE_WAIT, clip};
use crate::manager::{Ending, Staged};
use crate::record::{Effects, Record};
use crate::{Cancellation, Context, Direction, Error, Procedure, ProcedureInfo, Result, State, stored};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    Cancel,
    Pause,
    Resume,
    Retry,
    Abandon { reason: String },
}

pub(crate) struct Request {
    pub(crate) command: Command,
    pub(crate) by: String,
    pub(crate) reply: Option<oneshot::Sender<Result<Cancellation>>>,
}

impl Request {
    fn answer(self, answer: Result<Cancellation>) {
        if let Some(reply) = self.reply {
            let _ = reply.send(answer);
        }
    }

    fn attribution(&self) -> String {
        match &self.reply {
            None => self.by.clone(),
            Some(_) if self.by.is_empty() => "by an operator".into(),
            Some(_) => format!("by {}", self.by),
        }
    }
}

/// The answer to any command but a cancel, whose caller ignores it.
const ACCEPTED: Result<Cancellation> = Ok(Cancellation::TooLate);

impl Runner {
    /// Handles a signal at once if it changes nothing durable. Any other signal is returned, to be carried out.
    pub(super) fn triage(&mut self, signal: Signal) -> Option<Request> {
        let request = match signal {
            Signal::Granted => return None,
            Signal::ChildEnded(child) => {
                self.note_child_ended(&child);
                return None;
            }
            Signal::Wake(resource) if self.read(|record| record.body.waiting_for.as_ref() == Some(&resource)) => {
                Request { command: Command::Retry, by: format!("{resource} is back"), reply: None }
            }
            Signal::Wake(_) => return None,
            Signal::Command(request) => request,
        };
        match self.read(|record| self.quick_answer(record, &request.command)) {
            Some(answer) => {
                request.answer(answer);
                None
            }
            None => Some(request),
        }
    }

    fn quick_answer(&self, record: &Record, command: &Command) -> Option<Result<Cancellation>> {
        let body = &record.body;
        match command {
            Command::Cancel if self.unloadable.is_some() && body.effects > Effects::Untouched => {
                Some(Err(self.cannot_load(record)))
            }
            Command::Cancel if body.undoing.is_some() && !body.paused => Some(Ok(undo_outcome(record))),
            Command::Cancel if !record.is_cancellable() => Some(Ok(Cancellation::TooLate)),
            Command::Pause if body.paused && body.waiting_for.is_none() => Some(ACCEPTED),
            Command::Resume if !body.paused => Some(ACCEPTED),
            Command::Retry if !body.paused && self.backoff_until.is_none() => Some(ACCEPTED),
            _ => None,
        }
    }

    fn cannot_load(&self, record: &Record) -> Error {
        let error = record.body.error.as_deref().unwrap_or_default();
        Error::WrongState {
            message: format!("procedure {}: {error}. Mend that and resume it, or abandon it", self.live.id),
        }
    }

    /// Boxed, because commands are rare and every runner's future would carry the space.
    pub(super) fn carry_out(&mut self, request: Request) -> futures::future::BoxFuture<'_, Result<Flow>> {
        Box::pin(async move {
            if let Err(message) = self.review(&request.command).await {
                request.answer(Err(Error::WrongState { message: format!("procedure {}: {message}", self.live.id) }));
                return Ok(Flow::Continue);
            }
            let by = request.attribution();
            let (flow, answer) = match &request.command {
                Command::Cancel => {
                    let (flow, outcome) = self.cancel(&by).await?;
                    (flow, Ok(outcome))
                }
                Command::Pause => {
                    self.before_pause().await;
                    (self.pause(format!("paused {by}"), None).await?, ACCEPTED)
                }
                Command::Resume | Command::Retry => (Flow::Continue, self.resume(&by).await?),
                Command::Abandon { reason } => (self.abandon(&request.by, &by, reason).await?, ACCEPTED),
            };
            request.answer(answer);
            Ok(flow)
        })
    }

    /// Asks the restore policy before a restored procedure moves. A procedure that has done nothing yet can always be
    /// cancelled.
    async fn review(&mut self, command: &Command) -> Result<(), String> {
        let (restored, effects, undoing) =
            self.read(|record| (record.body.restored, record.body.effects, record.body.undoing.is_some()));
        let Some(restore_policy) = self.shared.registry.restore_policy.clone().filter(|_| restored) else {
            return Ok(());
        };
        let direction = match command {
            Command::Pause | Command::Abandon { .. } => return Ok(()),
            Command::Cancel if effects == Effects::Untouched => return Ok(()),
            Command::Resume | Command::Retry if effects == Effects::Untouched => Direction::Start,
            Command::Resume | Command::Retry if !undoing => Direction::Forward,
            Command::Cancel | Command::Resume | Command::Retry => Direction::Back,
        };
        let info = self.read(|record| ProcedureInfo::detailed(record, State::Paused));
        let poisons = self.shared.state.lock().poisons.all();
        restore_policy.review(&info, direction, &poisons).await
    }

    async fn cancel(&mut self, by: &str) -> Result<(Flow, Cancellation)> {
        let reason = format!("cancelled {by}");
        let (effects, suspended, undoing) =
            self.read(|record| (record.body.effects, record.body.suspended.is_some(), record.body.undoing.is_some()));
        if effects == Effects::Untouched {
            self.live.lock().record.log(self.shared.now_ms(), "cancelled", &reason);
            let flow = self.finish(Staged::default(), Ending::stopped(State::RolledBack, reason)).await?;
            return Ok((flow, Cancellation::WillUndo));
        }
        if suspended && !undoing {
            return Ok((Flow::Continue, self.cancel_with_children(&reason).await?));
        }
        if undoing {
            self.store("cancelled", &reason, Record::restart_attempts).await?;
        } else {
            self.live.change(|record| record.body.cancelled = true);
            self.turn_back("cancelled", &reason).await?;
        }
        Ok((Flow::Continue, self.read(undo_outcome)))
    }

    /// The procedure as its record has it, unless that cannot be loaded.
    fn rebuilt(&self) -> Option<Box<dyn Procedure>> {
        let (type_name, dump) = self.read(|record| (record.header.type_name.clone(), record.body.dump.clone()));
        self.shared.registry.load(&type_name, &dump).ok()
    }

    async fn before_pause(&mut self) {
        let is_at_work = self.read(|record| record.body.effects == Effects::Acted && !record.body.paused);
        if let Some(mut procedure) = is_at_work.then(|| self.rebuilt()).flatten() {
            self.procedure = None;
            let mut context = Context::new(self.shared.clone(), self.live.clone());
            let _ = tokio::time::timeout(PAUSE_WAIT, procedure.before_pause(&mut context)).await;
        }
    }

    async fn resume(&mut self, by: &str) -> Result<Result<Cancellation>> {
        if self.unloadable.is_some() {
            self.read_again().await?;
        }
        if self.procedure.is_none() && self.unloadable != Some(Unloadable::Record) {
            self.load();
        }
        if self.unloadable.is_some() {
            return Ok(Err(self.read(|record| self.cannot_load(record))));
        }
        self.end_backoff();
        if self.read(|record| record.body.paused) {
            self.store("resumed", by, |record| {
                record.restart_attempts();
                record.body.error = None;
            })
            .await?;
        } else {
            self.store("retry_requested", by, |_| {}).await?;
        }
        Ok(ACCEPTED)
    }

    /// An operator may have mended the stored record since the term began.
    async fn read_again(&mut self) -> Result<()> {
        let key = stored::live_key(self.live.id);
        let bytes = self.shared.term.get(&key).await?.unwrap_or_default();
        match Record::decode(&key, &bytes) {
            Err(error) => self.mark_unloadable(Unloadable::Record, &error),
            Ok(mut record) => {
                let locks_were_known = self.read(|known| known.header.locks == record.header.locks);
                record.header.ticket = self.live.ticket;
                record.header.holds_locks &= locks_were_known;
                record.body.paused = true;
                self.live.change(|known| *known = record);
                (self.unloadable, self.tracker) = (None, None);
                if !locks_were_known {
                    self.request_locks();
                }
            }
        }
        Ok(())
    }

    async fn abandon(&mut self, who: &str, by: &str, reason: &str) -> Result<Flow> {
        self.abandon_children(who, reason).await?;
        let cause = self.read(|record| format!("abandoned at step {} {by}: {reason}", record.body.step));
        let mut staged = Staged::default();
        if self.read(|record| record.body.effects > Effects::Untouched) {
            staged.poison.set = Some(clip(&cause));
            if let Some(keys) = self.rebuilt().map(|procedure| procedure.poison_keys_in_full()) {
                self.live.lock().record.header.poison_keys = keys;
            }
        }
        self.finish(staged, Ending::stopped(State::Abandoned, cause)).await
    }
}

/// How a procedure that has turned back will end.
fn undo_outcome(record: &Record) -> Cancellation {
    if record.ends_wholly_undone() { Cancellation::WillUndo } else { Cancellation::StopsPartway }
}
