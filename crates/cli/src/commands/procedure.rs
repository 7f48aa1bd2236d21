//! `procedure`, `lock` and `poison`.

use clap::ValueEnum;
use metasrv_client::v1::{
    CancelOutcome, ClearPoisonRequest, ListProceduresRequest, Procedure, ProcedureState, SubmitProcedureRequest,
};
use serde::Serialize;

use super::Context;
use super::follow::{Wait, start_and_follow};
use super::procedure_view::{self as view, Brief, Full};
use crate::args::{ProcedureCommand, State, SubmitArgs};
use crate::error::{Error, Result};
use crate::limits::DEFAULT_LISTED_PROCEDURES;
use crate::output::{Listed, note};

pub(super) async fn run(context: &Context, command: ProcedureCommand) -> Result {
    let client = &context.client;
    match command {
        ProcedureCommand::List { state, table, limit } => list(context, state, table, limit).await,
        ProcedureCommand::Submit { type_name: r#type, input: input_json, submit } => {
            let request = |options| SubmitProcedureRequest { r#type, input_json, options: Some(options) };
            start_and_follow(context, submit, async |options| client.submit_procedure(request(options)).await).await
        }
        ProcedureCommand::Show { id } => show(context, &id).await,
        ProcedureCommand::Wait { id } => Wait::start(context)?.attach(&id).await,
        ProcedureCommand::Watch => watch(context).await,
        ProcedureCommand::Cancel { id } => cancel(context, &id).await,
        ProcedureCommand::Pause { id } => control(context, &id, "pause", client.pause(&id)).await,
        ProcedureCommand::Resume { id } => control(context, &id, "resume", client.resume(&id)).await,
        ProcedureCommand::Retry { id } => control(context, &id, "retry", client.retry(&id)).await,
        ProcedureCommand::Abandon { id, reason } => {
            control(context, &id, "abandon", client.abandon(&id, &reason)).await
        }
    }
}

async fn list(context: &Context, state: Option<State>, table: Option<String>, limit: Option<u32>) -> Result {
    let state = state.and_then(|state| ProcedureState::from_name(state.to_possible_value()?.get_name()));
    let mut request = ListProceduresRequest { state: state.unwrap_or_default().into(), ..Default::default() };
    if let Some(table) = table {
        request.table = context.table_name(&table)?.to_string();
    }
    let wanted = limit.unwrap_or(if context.output.is_json() { u32::MAX } else { DEFAULT_LISTED_PROCEDURES });
    let (mut procedures, mut left) = (Vec::new(), wanted);
    loop {
        request.page_size = left;
        let page = context.read(context.client.procedures(request.clone())).await?;
        left = left.saturating_sub(page.procedures.len() as u32);
        // A table needs every row before it can be aligned; JSON need not hold a long history in memory.
        match context.output.is_json() {
            true => context.output.json_lines(page.procedures.iter().map(Brief::new))?,
            false => procedures.extend(page.procedures),
        }
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || left == 0 || context.output.is_closed() {
            break;
        }
    }
    context.output.list(&procedures.iter().map(Brief::new).collect::<Vec<_>>(), "no procedures")?;
    if limit.is_none() && left == 0 && !request.page_token.is_empty() {
        note(format_args!("These are the newest {wanted}. See more with --limit, or narrow with --state and --table."));
    }
    Ok(())
}

async fn show(context: &Context, id: &str) -> Result {
    let procedure = context.read(context.client.procedure(id)).await?;
    if context.output.is_json() {
        return context.output.json_lines([Full::new(&procedure)]);
    }
    let active = match procedure.state().is_final() {
        true => None,
        false => context.read(view::live_descendant(&context.client, &procedure)).await?,
    };
    context.output.line(view::screen(&procedure, active.as_ref(), &context.program))
}

async fn watch(context: &Context) -> Result {
    let wait = Wait::start(context)?;
    let watching = async {
        let mut watch = context.client.watch_procedures(None).await?;
        note("Watching procedures. Ctrl-C stops.");
        while !context.output.is_closed() {
            let procedure = watch.next().await?;
            context.output.item(&Brief::new(&procedure), view::change_line(&procedure))?;
        }
        Ok(())
    };
    // A watch that never began is a failure, so the leader is found before `--timeout` may end it quietly.
    let Some(found) = wait.unless_interrupted(context.read(context.client.nodes())).await else { return Ok(()) };
    found?;
    tokio::select! {
        result = watching => result,
        _ = wait.over() => Ok(()),
    }
}

async fn cancel(context: &Context, id: &str) -> Result {
    #[derive(Serialize)]
    struct Cancelled<'a> {
        #[serde(flatten)]
        procedure: Brief<'a>,
        outcome: &'a str,
    }

    let response = context.change(context.client.cancel(id)).await.map_err(|error| check_hint(context, id, error))?;
    let (outcome, procedure) = (response.outcome(), response.procedure.unwrap_or_default());
    let (outcome, text) = match (outcome, procedure.state()) {
        (_, ProcedureState::RolledBack | ProcedureState::Failed) => {
            ("will_undo", "has ended, and left nothing behind".to_owned())
        }
        (CancelOutcome::WillUndo, _) => ("will_undo", "is cancelled, and will end wholly undone".to_owned()),
        (CancelOutcome::StopsPartway, _) => ("stops_partway", "will stop, but what is done stays done".to_owned()),
        (_, state) if state.is_final() => {
            ("too_late", format!("cannot be cancelled: it has ended as {}", state.name()))
        }
        _ => ("too_late", "cannot be cancelled: it is past its point of no return, and only goes forward".to_owned()),
    };
    let (item, text) = (Cancelled { procedure: Brief::new(&procedure), outcome }, format!("procedure {id} {text}"));
    if outcome == "will_undo" {
        return context.output.item(&item, text);
    }
    if context.output.is_json() {
        context.output.json_lines([item])?;
    }
    Err(Error::failed(text).and(format!("See: {} procedure show {id}", context.program)))
}

async fn control(
    context: &Context,
    id: &str,
    verb: &str,
    call: impl Future<Output = metasrv_client::Result<Procedure>>,
) -> Result {
    let procedure = context.change(call).await.map_err(|error| check_hint(context, id, error))?;
    let state = procedure.state();
    context
        .output
        .item(&Brief::new(&procedure), format_args!("{verb} accepted; procedure {id} is {}", state.name()))?;
    if state == ProcedureState::Abandoned {
        view::next_moves(&procedure, &context.program).into_iter().for_each(note);
    }
    Ok(())
}

fn check_hint(context: &Context, id: &str, error: Error) -> Error {
    match error {
        Error::Unfinished { .. } => error.and(format!("Check with: {} procedure show {id}", context.program)),
        _ => error,
    }
}

#[derive(Serialize)]
struct LockLine {
    key: String,
    procedure_id: String,
    exclusive: bool,
    held: bool,
}

impl Listed for LockLine {
    const HEADER: &'static [&'static str] = &["KEY", "MODE", "STATUS", "PROCEDURE"];

    fn cells(&self) -> Vec<String> {
        let mode = if self.exclusive { "exclusive" } else { "shared" };
        let status = if self.held { "held" } else { "waiting" };
        vec![self.key.clone(), mode.into(), status.into(), self.procedure_id.clone()]
    }
}

pub(super) async fn locks(context: &Context) -> Result {
    context.output.list(&lock_lines(context).await?, "no locks")
}

pub(super) async fn lock_lines(context: &Context) -> Result<Vec<impl Listed>> {
    let locks = context.read(context.client.locks()).await?.into_iter().map(|lock| LockLine {
        key: lock.key,
        procedure_id: lock.procedure_id,
        exclusive: lock.exclusive,
        held: lock.held,
    });
    Ok(locks.collect())
}

#[derive(Serialize)]
struct PoisonLine {
    key: String,
    procedure_id: String,
    cause: String,
    remedy: String,
}

impl Listed for PoisonLine {
    const HEADER: &'static [&'static str] = &["KEY", "PROCEDURE", "CAUSE", "REMEDY"];

    fn cells(&self) -> Vec<String> {
        vec![self.key.clone(), self.procedure_id.clone(), self.cause.clone(), self.remedy.clone()]
    }
}

pub(super) async fn poisons(context: &Context) -> Result {
    context.output.list(&poison_lines(context).await?, "nothing is poisoned")
}

pub(super) async fn poison_lines(context: &Context) -> Result<Vec<impl Listed>> {
    let poisons = context.read(context.client.poisons()).await?.into_iter();
    let lines = poisons.map(|poison| PoisonLine {
        key: poison.key,
        procedure_id: poison.procedure_id,
        cause: poison.cause,
        remedy: poison.remedy,
    });
    Ok(lines.collect())
}

pub(super) async fn clear_poison(context: &Context, key: String, force: bool, args: SubmitArgs) -> Result {
    let send =
        async |options| context.client.clear_poison(ClearPoisonRequest { key, force, options: Some(options) }).await;
    start_and_follow(context, args, send).await
}
