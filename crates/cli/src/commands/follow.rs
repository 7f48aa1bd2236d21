//! Submits a procedure and follows it to its end: progress, trouble, Ctrl-C, `--timeout` and the exit code.

use std::collections::HashSet;
use std::time::Duration;

use metasrv_client::v1::{Procedure, ProcedureState, SubmitOptions};
use metasrv_explain::awaits_canary;
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::fleet::ActivityLine;
use super::procedure_view::{self as view, Brief};
use super::reporter::Reporter;
use super::{Context, reach};
use crate::args::SubmitArgs;
use crate::error::{Error, Result};
use crate::limits::{GRACE, MAX_SHOWN_ITEMS};
use crate::output::{count, indent, note, one_line, shell_word};
use crate::signals::stop_requests;

/// The last JSON line of every command that starts a procedure.
#[derive(Default, Serialize)]
pub(super) struct Summary<'a> {
    pub(super) procedure_id: Option<&'a str>,
    pub(super) state: &'a str,
    pub(super) warnings: &'a [String],
    pub(super) error: Option<&'a str>,
    pub(super) request_id: Option<&'a str>,
    /// For a parent: how many of its children are done, of how many.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) done: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) total: Option<u64>,
}

/// One command's wait, which Ctrl-C or `--timeout` may cut short.
pub(super) struct Wait<'a> {
    context: &'a Context,
    stop: CancellationToken,
    deadline: Option<Instant>,
}

/// A procedure as last seen, and why the wait ended early if it did.
pub(super) struct Seen {
    pub(super) procedure: Procedure,
    cut_short: Option<String>,
}

impl<'a> Wait<'a> {
    pub(super) fn start(context: &'a Context) -> Result<Self> {
        Ok(Self { context, stop: stop_requests()?, deadline: context.deadline() })
    }

    /// Resolves, with the reason, when the wait should end.
    pub(super) async fn over(&self) -> &'static str {
        tokio::select! {
            () = self.stop.cancelled() => "interrupted",
            () = reach(self.deadline) => "--timeout has passed",
        }
    }

    pub(super) async fn unless_interrupted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stop.run_until_cancelled(work).await
    }

    /// Sends a request that starts a procedure. If no answer comes, the error gives the request id to ask again with.
    pub(super) async fn submit<T>(
        &self,
        args: &SubmitArgs,
        send: impl AsyncFnOnce(SubmitOptions) -> metasrv_client::Result<T>,
    ) -> Result<T> {
        // Until a leader has answered, nothing has been sent, so giving up is safe.
        let found = self.unless_interrupted(self.context.read(self.context.client.nodes())).await;
        found.ok_or_else(|| Error::failed("interrupted; nothing was submitted"))??;

        let request_id = args.request_id.clone().unwrap_or_else(|| uuid::Uuid::now_v7().to_string());
        let giving_up = async {
            let reason = self.over().await;
            tokio::time::sleep(GRACE).await;
            Error::unfinished(format!("{reason} before the leader answered; the outcome is unknown"))
        };
        let error = tokio::select! {
            result = send(SubmitOptions { request_id: request_id.clone(), ..Default::default() }) => match result {
                Ok(response) => return Ok(response),
                Err(error) => Error::from(error),
            },
            error = giving_up => error,
        };
        let Error::Unfinished { .. } = error else { return Err(error) };
        if self.context.output.is_json() {
            self.context.output.json_lines([Summary {
                state: "unknown",
                request_id: Some(&request_id),
                ..Summary::default()
            }])?;
        }
        let key = shell_word(&request_id);
        Err(error.and(format!("To find out, repeat the command with --request-id {key}: nothing will run twice.")))
    }

    /// Follows a procedure that this command started, and prints how it ended. `warnings` are the request's own.
    pub(super) async fn conclude(&self, procedure: Procedure, args: &SubmitArgs, mut warnings: Vec<String>) -> Result {
        warn(&warnings);
        let seen = self.follow_own(procedure, args).await;
        let procedure = &seen.procedure;
        if procedure.shards.iter().any(|shard| shard.state == "rehearsed") {
            self.context.output.list(&ActivityLine::all(&procedure.shards), "")?;
        }
        let known: HashSet<_> = warnings.iter().collect();
        let later: Vec<_> = procedure.warnings.iter().filter(|warning| !known.contains(warning)).cloned().collect();
        warn(&later);
        warnings.extend(later);
        let summary = Summary {
            procedure_id: Some(&procedure.id),
            state: procedure.state().name(),
            warnings: &warnings,
            error: procedure.error.as_deref(),
            request_id: Some(&procedure.request_id),
            done: procedure.progress.map(|progress| progress.done),
            total: procedure.progress.map(|progress| progress.total),
        };
        self.context.output.item(&summary, view::headline(procedure))?;
        self.verdict(seen).await
    }

    /// `procedure wait`.
    pub(super) async fn attach(&self, id: &str) -> Result {
        let first = self.context.read(self.context.client.wait_for(id, Duration::ZERO));
        let interrupted = || Error::unfinished(format!("interrupted before the state of procedure {id} was known"));
        let seen = self.follow(self.unless_interrupted(first).await.ok_or_else(interrupted)??, |_| false).await;
        warn(&seen.procedure.warnings);
        self.context.output.item(&Brief::new(&seen.procedure), view::headline(&seen.procedure))?;
        self.verdict(seen).await
    }

    /// Follows a procedure that this command started. A rollout's canary is as far as the command goes.
    pub(super) async fn follow_own(&self, procedure: Procedure, args: &SubmitArgs) -> Seen {
        if args.no_wait { Seen { procedure, cut_short: None } } else { self.follow(procedure, awaits_canary).await }
    }

    async fn follow(&self, mut procedure: Procedure, enough: fn(&Procedure) -> bool) -> Seen {
        let mut reporter = Reporter::new(self.context);
        let cut_short = tokio::select! {
            biased;
            ended = reporter.follow(&mut procedure, enough) => ended.err().map(|error| error.to_string()),
            reason = self.over() => Some(reason.to_owned()),
        };
        Seen { procedure, cut_short }
    }

    pub(super) async fn verdict(&self, Seen { procedure, cut_short }: Seen) -> Result {
        let (program, id, state) = (&self.context.program, &procedure.id, procedure.state());
        if let Some(reason) = cut_short {
            let detail = if state == ProcedureState::Running { String::new() } else { format!(" ({})", state.name()) };
            let error = Error::unfinished(format!("{reason}; procedure {id} is still running{detail}."));
            let error = error.and(format!("Follow it: {program} procedure wait {id}"));
            return Err(if procedure.cancellable {
                error.and(format!("Cancel it: {program} procedure cancel {id}"))
            } else {
                error
            });
        }
        if awaits_canary(&procedure) {
            let paused = Error::unfinished(procedure.error.as_deref().unwrap_or_default());
            return Err(paused
                .and(format!("Go on: {program} procedure resume {id}"))
                .and(format!("Stop it: {program} procedure cancel {id}")));
        }
        if state == ProcedureState::Done || !state.is_final() {
            return Ok(());
        }
        let mut error = Error::failed(procedure.error.as_deref().unwrap_or(view::meaning(state)));
        if procedure.progress.is_some() && !procedure.undoes_children {
            let children = self.context.read(self.context.client.procedure(id)).await.map(|full| full.children);
            let children = children.unwrap_or_default();
            let cause = self.only_failure(&procedure, &children).await.map_or(error, Error::failed);
            error = cause.and(self.done_and_not(&procedure, children));
        } else if procedure.error.is_some() {
            error = error.and(format!("Procedure {id} is {}: {}.", state.name(), view::meaning(state)));
        }
        Err(view::next_moves(&procedure, program).into_iter().fold(error, Error::and))
    }

    /// The error of the one child that failed. The parent's error wraps it in the child's summary, id and state.
    async fn only_failure(&self, parent: &Procedure, children: &[Procedure]) -> Option<String> {
        let mut stopped = children.iter().filter(|it| view::has_started(it) && it.state() != ProcedureState::Done);
        let child = stopped.next().filter(|_| stopped.next().is_none())?;
        let child = self.context.read(self.context.client.wait_for(&child.id, Duration::ZERO)).await.ok()?;
        child.error.filter(|cause| parent.error.as_ref().is_some_and(|error| error.ends_with(cause)))
    }

    /// What a parent that stopped has done, and what it has not.
    fn done_and_not(&self, parent: &Procedure, children: Vec<Procedure>) -> String {
        let (progress, noun) = (parent.progress.unwrap_or_default(), view::child_noun(parent));
        let done_in_a_row = children.iter().take_while(|child| child.state() == ProcedureState::Done).count();
        let (children, unstarted): (Vec<_>, Vec<_>) = children.into_iter().partition(view::has_started);
        let (done, stopped): (Vec<_>, Vec<_>) =
            children.iter().partition(|child| child.state() == ProcedureState::Done);
        let mut lines = vec![format!("Done, and kept: {} of {}", progress.done, count(progress.total, noun))];
        let hidden = done.len().saturating_sub(MAX_SHOWN_ITEMS);
        if hidden > done_in_a_row {
            let (others, show) = (hidden - done_in_a_row, format!("{} procedure show", self.context.program));
            lines.push(format!("  the first {done_in_a_row}, {others} more (see: {show} --json {}), and:", parent.id));
        } else if hidden > 0 {
            lines.push(format!("  the first {hidden}, and then:"));
        }
        lines.extend(done[hidden..].iter().map(|child| indent(&one_line(&child.summary))));
        for child in stopped.iter().take(MAX_SHOWN_ITEMS) {
            lines.push(format!("Stopped, {}: {}", view::meaning(child.state()), one_line(&child.summary)));
        }
        if stopped.len() > MAX_SHOWN_ITEMS {
            lines.push(format!("Stopped too: {} more", stopped.len() - MAX_SHOWN_ITEMS));
        }
        let rest = progress.total.saturating_sub(progress.done + stopped.len() as u64);
        if rest > 0 {
            lines.push(format!("Not run: the remaining {}", count(rest, noun)));
        }
        lines.extend(unstarted.iter().take(MAX_SHOWN_ITEMS).map(|child| indent(&one_line(&child.summary))));
        if unstarted.len() > MAX_SHOWN_ITEMS {
            lines.push(format!("  and the {} after those", unstarted.len() - MAX_SHOWN_ITEMS));
        }
        if stopped.iter().any(|child| matches!(child.state(), ProcedureState::Poisoned | ProcedureState::Abandoned)) {
            lines.push(format!("See what needs a repair: {} poison list", self.context.program));
        }
        lines.join("\n")
    }
}

/// Runs a command that only starts a procedure.
pub(super) async fn start_and_follow(
    context: &Context,
    args: SubmitArgs,
    send: impl AsyncFnOnce(SubmitOptions) -> metasrv_client::Result<Procedure>,
) -> Result {
    let wait = Wait::start(context)?;
    let procedure = wait.submit(&args, send).await?;
    wait.conclude(procedure, &args, Vec::new()).await
}

pub(super) fn warn<'a>(warnings: impl IntoIterator<Item = &'a String>) {
    for warning in warnings {
        note(format_args!("warning: {}", one_line(warning)));
    }
}
