//! `sql`.

use std::collections::BTreeSet;
use std::path::Path;

use metasrv_client::v1::planned_work::Action;
use metasrv_client::v1::{
    ExecuteResponse, ExecuteSqlRequest, JobSummary, PlannedJob, PlannedStatement, PlannedWork, Problem,
};
use serde_json::{Value, json};

use super::follow::{Summary, Wait, warn};
use super::{Context, qualified};
use crate::args::{SqlArgs, SubmitArgs};
use crate::error::{Error, Result};
use crate::input::Source;
use crate::limits::{MAX_SHOWN_ITEMS, MAX_SQL_BYTES};
use crate::output::{count, join, note, one_line};

pub(super) async fn run(context: &Context, args: SqlArgs) -> Result {
    let (sql, file_name) = read(&args)?;
    let request = ExecuteSqlRequest {
        sql,
        database: context.database().to_owned(),
        file_name,
        dry_run: args.dry_run,
        skip_unsupported: args.skip_unsupported,
        list_problems: true,
        rollout: args.fleet.rollout(),
        rehearsal: args.fleet.rehearsal(),
        ..ExecuteSqlRequest::default()
    };
    send(context, request, &args.submit).await
}

pub(super) async fn send(context: &Context, request: ExecuteSqlRequest, submit: &SubmitArgs) -> Result {
    let (sql, file_name) = (request.sql.clone(), request.file_name.clone());
    let origin = if file_name.is_empty() { "<sql>" } else { &file_name };
    if request.dry_run {
        let response = context.read(context.client.execute_sql(request)).await?;
        return if response.problems.is_empty() {
            dry_run(context, &response)
        } else {
            refuse(context, origin, &sql, &response)
        };
    }
    let wait = Wait::start(context)?;
    let send =
        async |options| context.client.execute_sql(ExecuteSqlRequest { options: Some(options), ..request }).await;
    let response = wait.submit(submit, send).await?;
    if !response.problems.is_empty() {
        return refuse(context, origin, &sql, &response);
    }
    match response.procedure {
        Some(procedure) => wait.conclude(procedure, submit, response.warnings).await,
        None => {
            warn(&response.warnings);
            let summary = Summary { state: "done", warnings: &response.warnings, ..Summary::default() };
            context.output.item(&summary, "done: there was no statement to run")
        }
    }
}

/// The text, and the name of its file if it has one.
fn read(args: &SqlArgs) -> Result<(String, String)> {
    let path = match (&args.file, args.sql.as_deref().unwrap_or("-")) {
        (Some(path), _) => path,
        (None, "-") => Path::new("-"),
        (None, text) if Path::new(text).is_file() => {
            return Err(Error::usage(format!("{text} is a file: pass it with -f")));
        }
        (None, text) => return Ok((text.to_owned(), String::new())),
    };
    let source = Source::new(path);
    Ok((source.read_text(MAX_SQL_BYTES)?, source.name()))
}

/// `file:line:column: message`, which editors can follow.
pub(crate) fn locate(origin: &str, problem: &Problem) -> String {
    one_line(&format!("{origin}:{}:{}: {}", problem.line, problem.column, problem.message))
}

fn refuse(context: &Context, origin: &str, sql: &str, response: &ExecuteResponse) -> Result {
    let problems = &response.problems;
    let first = locate(origin, &problems[0]);
    if context.output.is_json() {
        let line = |problem: &Problem| json!({ "file": origin, "line": problem.line, "column": problem.column, "problem": problem.message, "skippable": problem.skippable });
        context.output.json_lines(problems.iter().map(line))?;
        context.output.json_lines([Summary {
            procedure_id: response.procedure.as_ref().map(|procedure| procedure.id.as_str()),
            state: "failed",
            warnings: &response.warnings,
            error: Some(&first),
            ..Summary::default()
        }])?;
    }
    let error = if problems.len() == 1 {
        Error::failed(first).and("Nothing was changed.")
    } else {
        problems.iter().for_each(|problem| note(locate(origin, problem)));
        Error::failed(format!("{origin} has {}. Nothing was changed.", count(problems.len(), "problem")))
    };
    let error = invisible_character(sql, problems).into_iter().fold(error, Error::and);
    Err(match problems.iter().filter(|problem| problem.skippable).count() {
        0 => error,
        skippable => error.and(format!(
            "To run the rest without {}, add --skip-unsupported.",
            count(skippable, "unsupported statement")
        )),
    })
}

/// Text pasted from a web page or a chat may hold characters that look like spaces or quotes, and are not.
fn invisible_character(sql: &str, problems: &[Problem]) -> Option<String> {
    let deceives = |c: char| {
        (c.is_whitespace() || c.is_control()) && !c.is_ascii_whitespace()
            || "\u{200b}\u{feff}\u{2018}\u{2019}\u{201c}\u{201d}".contains(c)
    };
    let faulty: BTreeSet<u32> = problems.iter().map(|problem| problem.line).collect();
    (1..).zip(sql.lines()).filter(|(number, _)| faulty.contains(number)).find_map(|(number, line)| {
        let (column, character) = (1..).zip(line.chars()).find(|&(_, character)| deceives(character))?;
        let code = u32::from(character);
        Some(format!(
            "Line {number} has U+{code:04X} at column {column}, which is not a plain space or quote. Retype it."
        ))
    })
}

fn dry_run(context: &Context, response: &ExecuteResponse) -> Result {
    warn(&response.warnings);
    for statement in &response.plan {
        context.output.item(&statement_json(statement), statement_text(statement))?;
    }
    let losing = response.plan.iter().filter(|statement| !statement.data_loss.is_empty()).count();
    let losing = if losing == 0 { "none".to_owned() } else { losing.to_string() };
    let text = format!(
        "Dry run: {} would run, and {losing} would lose data. Nothing was changed.",
        count(response.plan.len(), "statement")
    );
    context.output.item(&Summary { state: "dry_run", warnings: &response.warnings, ..Summary::default() }, text)
}

fn action(work: &PlannedWork) -> &'static str {
    match work.action() {
        Action::Create => "create",
        Action::Drop => "drop",
        _ => "alter",
    }
}

fn job_change(planned: &PlannedJob) -> (&'static str, JobSummary) {
    let action = match planned.action() {
        Action::Create => "start",
        Action::Drop => "drop",
        _ => "replace",
    };
    (action, planned.job.clone().unwrap_or_default())
}

fn statement_json(statement: &PlannedStatement) -> Value {
    let regions = statement.work.iter().flat_map(|work| {
        let table = qualified(work.table.as_ref());
        work.routes.iter().map(move |route| json!({ "id": route.region_id, "node": route.node_id, "table": table, "action": action(work) }))
    });
    let jobs =
        statement.jobs.iter().map(job_change).map(
            |(action, job)| json!({ "name": qualified(job.name.as_ref()), "action": action, "node": job.node_id }),
        );
    json!({
        "line": statement.line,
        "kind": statement.kind,
        "summary": statement.summary,
        "regions": regions.collect::<Vec<_>>(),
        "jobs": jobs.collect::<Vec<_>>(),
        "data_loss": statement.data_loss,
        "warnings": statement.warnings,
    })
}

fn statement_text(statement: &PlannedStatement) -> String {
    let mut lines = vec![format!("line {}: {}", statement.line, statement.summary)];
    for work in &statement.work {
        let places = work.routes.iter().take(MAX_SHOWN_ITEMS).map(|route| match work.action() {
            Action::Create => format!("node {}", route.node_id),
            _ => format!("region {} on node {}", route.region_id, route.node_id),
        });
        let more = if work.routes.len() > MAX_SHOWN_ITEMS { ", ..." } else { "" };
        let (regions, table) = (count(work.routes.len(), "region"), qualified(work.table.as_ref()));
        lines.push(format!("  {} {regions} of {table}: {}{more}", action(work), join(places)));
    }
    for (action, JobSummary { name, from, to, .. }) in statement.jobs.iter().map(job_change) {
        lines.push(format!("  {action} job {}: from {from} to {to}", qualified(name.as_ref())));
    }
    lines.extend(statement.data_loss.iter().map(|loss| format!("  LOSES DATA: {loss}")));
    lines.iter().map(|line| one_line(line)).collect::<Vec<_>>().join("\n")
}
