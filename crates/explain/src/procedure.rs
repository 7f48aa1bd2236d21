//! Where a procedure stands, and what an operator can do about it.

use std::time::{Duration, SystemTime};

use metasrv_proto::v1::{Procedure, ProcedureState as State};

use crate::{join, shell_word};

/// How long a step may run without an error before it is worth a mention.
const SLOW_STEP: Duration = Duration::from_secs(5);

/// Something to do, or to know before doing anything.
#[derive(Debug)]
pub struct Move {
    pub purpose: String,
    /// What follows `metasrv` on the command line, quoted for a shell. A remark has none.
    pub arguments: Option<String>,
}

impl Move {
    pub fn new(purpose: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { purpose: purpose.into(), arguments: Some(arguments.into()) }
    }

    pub fn remark(sentence: impl Into<String>) -> Self {
        Self { purpose: sentence.into(), arguments: None }
    }
}

/// Why a live procedure is not advancing.
#[derive(Debug)]
pub struct Hindrance<'a> {
    /// Follows the procedure's name, such as "is paused at step Prepare".
    pub predicate: String,
    pub cause: Option<&'a str>,
}

pub fn meaning(state: State) -> &'static str {
    match state {
        State::Queued => "waiting for its locks",
        State::Running => "under way",
        State::Retrying => "backing off after a failed attempt",
        State::RollingBack => "undoing its work",
        State::Paused => "stopped, and holding its locks",
        State::Done => "finished",
        State::Failed => "refused before any effect",
        State::RolledBack => "wholly undone",
        State::Partial => "stopped partway; what was done stays done",
        State::Poisoned => "unable to finish, so it needs a repair",
        State::Abandoned => "ended by an operator",
        _ => "in a state that this version does not know",
    }
}

/// The [`meaning`] of its state, told apart further.
pub fn standing(procedure: &Procedure) -> &'static str {
    match procedure.state() {
        State::Paused if procedure.undoing => "stopped while undoing its work, and holding its locks",
        state => meaning(state),
    }
}

fn keeps_work(procedure: &Procedure) -> bool {
    procedure.keeps_work || (procedure.progress.is_some() && !procedure.undoes_children)
}

/// Whether it is a rollout that waits for an operator's word on its canary.
pub fn awaits_canary(procedure: &Procedure) -> bool {
    procedure.state() == State::Paused && procedure.step == "CanaryDone" && !procedure.undoing
}

/// Whether a live procedure can be cancelled, and with what result.
pub fn cancel_outlook(procedure: &Procedure) -> &'static str {
    match (procedure.cancellable, keeps_work(procedure)) {
        _ if procedure.undoing => "no need: it is being undone",
        (true, false) => "yes: it would be wholly undone",
        (true, true) => "yes: what is done would stay done",
        (false, _) if procedure.past_point_of_no_return => "no: it is past its point of no return",
        (false, _) => "no",
    }
}

/// What holds up a live procedure, if anything does.
pub fn hindrance(procedure: &Procedure) -> Option<Hindrance<'_>> {
    let (step, cause) = (&procedure.step, procedure.error.as_deref());
    if let Some(shard) = procedure.shards.iter().find(|shard| shard.blocker.is_some()) {
        let predicate = format!("waits for a lock on shard {}", shard.shard);
        return Some(Hindrance { predicate, cause: shard.blocker.as_deref() });
    }
    let (predicate, cause) = match procedure.state() {
        State::Paused if procedure.undoing => ("is paused while undoing its work".to_owned(), cause),
        State::Paused => (format!("is paused at step {step}"), cause),
        _ if !procedure.blocked_by.is_empty() => (format!("is blocked by {}", join(&procedure.blocked_by)), None),
        State::RollingBack if cause.is_some() => ("is rolling back".to_owned(), cause),
        _ if cause.is_some() => (format!("is retrying step {step}"), cause),
        State::Running if procedure.progress.or(procedure.step_progress).is_none() && is_slow(procedure) => {
            (format!("is still at step {step}"), None)
        }
        _ => return None,
    };
    Some(Hindrance { predicate, cause })
}

fn is_slow(procedure: &Procedure) -> bool {
    let since = procedure.step_since.and_then(|since| SystemTime::try_from(since).ok());
    since.and_then(|since| since.elapsed().ok()).is_some_and(|spent| spent >= SLOW_STEP)
}

/// The commands that make sense now, each with what it does.
pub fn next_moves(procedure: &Procedure) -> Vec<Move> {
    let (id, state) = (&procedure.id, procedure.state());
    let mut moves = Vec::new();
    if state == State::Paused && !procedure.waiting_for.is_empty() {
        moves.push(Move::remark(format!("It resumes by itself; it is waiting for {}.", procedure.waiting_for)));
    }
    let mut offer = |purpose: &str, arguments: String| moves.push(Move::new(purpose, arguments));
    if let Some(blocker) = procedure.blocked_by.first() {
        offer("See what blocks it", format!("procedure show {blocker}"));
    }
    match state {
        State::Paused if procedure.undoing => offer("Continue the undo", format!("procedure resume {id}")),
        State::Paused => offer("Continue it", format!("procedure resume {id}")),
        State::Retrying => offer("Try again now", format!("procedure retry {id}")),
        State::Running | State::RollingBack
            if procedure.step.starts_with("Datanode") && procedure.step_progress.is_none() =>
        {
            offer("Check the datanodes", "node list".to_owned())
        }
        // It has no parts to list, and a region that it could not mend may have no poison to show for it.
        State::Partial if procedure.progress.is_none() => offer("See what is left to mend", "verify".to_owned()),
        State::Partial => offer("See what is done", format!("procedure show {id} --json")),
        State::Abandoned => offer("See what it left poisoned", "poison list".to_owned()),
        // One repair lifts all of a procedure's poisons, but not every table that it names has one.
        State::Poisoned => match &procedure.tables[..] {
            [table] => offer("Once the cause is mended", format!("repair {}", shell_word(table))),
            [] => offer("Once the cause is mended, run the remedy in", "poison list".to_owned()),
            _ => offer("Once the cause is mended, repair any one of its tables in", "poison list".to_owned()),
        },
        _ => {}
    }
    if procedure.cancellable && !procedure.undoing {
        offer(if keeps_work(procedure) { "Stop it" } else { "Undo it" }, format!("procedure cancel {id}"));
    }
    if state == State::Paused {
        let reason = shell_word(&format!("given up while paused at {}", procedure.step)).to_string();
        offer("As a last resort", format!("procedure abandon {id} --reason {reason}"));
    }
    moves
}
