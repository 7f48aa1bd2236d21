//! Operator commands. Each is stored, with who gave it, before it is answered, and each is safe to send twice.

use std::collections::BTreeSet;

use tokio::sync::oneshot;

use super::{Manager, Shared};
use crate::runner::{Command, Request, Signal};
use crate::{Error, ProcedureId, ProcedureInfo, Result, State};

/// What a cancel achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cancellation {
    /// The procedure will end with nothing left of it, or has.
    WillUndo,
    /// It starts no more children, but those that finished stay done.
    StopsPartway,
    /// It can no longer turn back.
    TooLate,
}

impl Manager {
    /// Turns a procedure back, if it has not passed its point of no return. `by` says who asks.
    pub async fn cancel(&self, id: ProcedureId, by: &str) -> Result<Cancellation> {
        self.shared.command(id, Command::Cancel, by).await
    }

    /// Stops a procedure where it is, with its locks kept. A parent starts no more children.
    pub async fn pause(&self, id: ProcedureId, by: &str) -> Result<()> {
        self.shared.command(id, Command::Pause, by).await.map(drop)
    }

    /// Continues a paused procedure, with a fresh set of attempts.
    pub async fn resume(&self, id: ProcedureId, by: &str) -> Result<()> {
        self.shared.command(id, Command::Resume, by).await.map(drop)
    }

    /// Skips a procedure's back-off, or continues it if it is paused.
    pub async fn retry(&self, id: ProcedureId, by: &str) -> Result<()> {
        self.shared.command(id, Command::Retry, by).await.map(drop)
    }

    /// Ends a procedure and its live children where they are, frees their locks, and poisons what they may have
    /// touched.
    pub async fn abandon(&self, id: ProcedureId, by: &str, reason: &str) -> Result<()> {
        if reason.trim().is_empty() {
            return Err(Error::Invalid { message: "give a reason for abandoning the procedure".into() });
        }
        self.shared.command(id, Command::Abandon { reason: reason.to_owned() }, by).await.map(drop)
    }

    /// The resources that paused procedures wait for; see [`StepError::unreachable`](crate::StepError::unreachable).
    pub fn awaited(&self) -> BTreeSet<String> {
        let state = self.shared.state.lock();
        let is_paused = |ticket| state.by_ticket.get(ticket).is_some_and(|live| live.lock().record.body.paused);
        state.awaited.iter().filter(|(ticket, _)| is_paused(*ticket)).map(|(_, resource)| resource.clone()).collect()
    }

    /// Makes every procedure that waits for `resource` try again now.
    pub fn wake(&self, resource: &str) {
        let state = self.shared.state.lock();
        let waiting = state.awaited.iter().filter(|(_, awaited)| *awaited == resource);
        for live in waiting.filter_map(|(ticket, _)| state.by_ticket.get(ticket)) {
            live.signal(Signal::Wake(resource.to_owned()));
        }
    }
}

impl Shared {
    /// Only a cancel's answer has a meaning beyond success.
    pub(crate) async fn command(&self, id: ProcedureId, command: Command, by: &str) -> Result<Cancellation> {
        let live = self.state.lock().live.get(&id).cloned();
        if let Some(live) = live {
            let (reply, answer) = oneshot::channel();
            live.signal(Signal::Command(Request { command: command.clone(), by: by.to_owned(), reply: Some(reply) }));
            // A command that crossed the runner's exit is dropped only with the last handle on its mailbox.
            drop(live);
            if let Ok(answer) = self.within_term(answer).await? {
                return self.if_current(answer)?;
            }
        }
        answer_when_ended(&*self.get(id).await?, &command)
    }
}

fn answer_when_ended(info: &ProcedureInfo, command: &Command) -> Result<Cancellation> {
    let wrong_state = |message| Err(Error::WrongState { message });
    match (command, info.state) {
        (_, state) if !state.is_finished() => wrong_state(format!("procedure {} is {state}: try again", info.id)),
        (Command::Cancel, state) if state.is_undone() => Ok(Cancellation::WillUndo),
        (Command::Cancel, State::Partial) => Ok(Cancellation::StopsPartway),
        (Command::Cancel, _) | (Command::Abandon { .. }, State::Abandoned) => Ok(Cancellation::TooLate),
        (_, state) => wrong_state(format!("procedure {} has already ended as {state}", info.id)),
    }
}
