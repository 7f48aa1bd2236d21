//! `migrate` and `migration list`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use metasrv_client::v1::migration::Direction;
use metasrv_client::v1::{
    ExecuteSqlRequest, ListMigrationsRequest, Migration, ProcedureState, Rehearsal, SqlFile, SubmitOptions,
};
use serde::Serialize;
use serde_json::Value;

use super::fleet::{self, FleetArgs};
use super::follow::{Wait, warn};
use super::procedure_view::rfc3339;
use super::{Context, sql};
use crate::args::SubmitArgs;
use crate::error::{Error, Result};
use crate::limits::{MAX_SHOWN_ITEMS, PROGRESS_INTERVAL};
use crate::migrations::{Folder, Goal, Plan, Step};
use crate::output::{Listed, count, join, note, one_line};

#[derive(Args)]
pub(crate) struct MigrateArgs {
    /// A folder as Flyway, golang-migrate, goose, dbmate, sqlx, Diesel or Prisma keeps it, or of numbered files
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Stop after this version
    #[arg(long, value_name = "VERSION", group = "goal")]
    to: Option<String>,
    /// Record the files up to this version as applied, and run nothing
    #[arg(long, value_name = "VERSION", group = "goal", conflicts_with_all = ["rehearse", "rolling"])]
    baseline: Option<String>,
    /// Run the down files of all later versions, newest first; 0 undoes every one
    #[arg(long, value_name = "VERSION", group = "goal")]
    down_to: Option<String>,
    /// List the files that would run; change nothing
    #[arg(long, conflicts_with = "no_wait")]
    dry_run: bool,
    #[command(flatten)]
    fleet: FleetArgs,
    #[command(flatten)]
    submit: SubmitArgs,
}

#[derive(Subcommand)]
pub(crate) enum MigrationCommand {
    /// List the migrations of --db, in the order in which they were applied
    List,
}

#[derive(Serialize)]
struct FileLine<'a> {
    version: &'a str,
    file: &'a str,
    state: &'a str,
    procedure_id: Option<&'a str>,
    error: Option<&'a str>,
}

pub(super) async fn run(context: &Context, args: MigrateArgs) -> Result {
    let folder = Folder::read(&args.folder)?;
    let goal = match (&args.baseline, &args.down_to) {
        (Some(version), _) => Goal::Baseline(version),
        (_, Some(version)) => Goal::DownTo(version),
        _ => Goal::Up(args.to.as_deref()),
    };
    let request = ListMigrationsRequest { database: context.database().to_owned() };
    let Plan { steps, absent } = folder.plan(&context.read(context.client.migrations(request)).await?, goal)?;
    mention("these are no migrations, and are left out", &folder.strays);
    mention("these are applied, and are not in the folder", &absent);
    if steps.is_empty() {
        return up_to_date(context, &args).await;
    }
    if args.dry_run {
        return steps.iter().try_for_each(|step| print(context, step, "pending", None, None));
    }
    if args.fleet.rehearse {
        let later = |step: &Step| SqlFile { file_name: step.sql.file.clone(), sql: step.sql.text.clone() };
        let rehearsal = Some(Rehearsal { later_files: steps[1..].iter().map(later).collect() });
        let request = ExecuteSqlRequest { rehearsal, migration: None, ..request_for(context, &args, &steps[0]) };
        return sql::send(context, request, &args.submit).await;
    }
    let (wait, bar) = (Wait::start(context)?, ProgressBar::new(steps.len() as u64));
    bar.set_style(
        ProgressStyle::with_template("{bar:40} {pos} of {len} files, {elapsed} {wide_msg}").map_err(Error::failed)?,
    );
    let outcome = async {
        for (index, step) in steps.iter().enumerate() {
            bar.set_message(one_line(&step.sql.file));
            let request =
                ExecuteSqlRequest { more_follow: index + 1 < steps.len(), ..request_for(context, &args, step) };
            apply(context, &wait, &args.submit, step, request, &bar).await.map_err(|error| {
                match steps.len() - index - 1 {
                    0 => error,
                    rest => error.and(format!("Not run: the {} after it.", count(rest, "file"))),
                }
            })?;
            bar.inc(1);
        }
        Ok(())
    };
    let outcome = outcome.await;
    bar.finish_and_clear();
    outcome
}

fn mention(sentence: &str, files: &[String]) {
    if !files.is_empty() {
        let more = if files.len() > MAX_SHOWN_ITEMS { ", ..." } else { "" };
        note(one_line(&format!("note: {sentence}: {}{more}", join(files.iter().take(MAX_SHOWN_ITEMS)))));
    }
}

/// The log has every file, but a shard that was restored may not.
async fn up_to_date(context: &Context, args: &MigrateArgs) -> Result {
    if fleet::is_fleet(context).await? {
        let shards = fleet::shard_lines(context).await?;
        let is_trial = args.dry_run || args.fleet.rehearse || args.to.is_some() || args.down_to.is_some();
        if shards.iter().any(|shard| shard.state == "behind") && !is_trial {
            // An empty change waits its turn, and brings forward whatever then lags.
            let request = ExecuteSqlRequest { database: context.database().into(), ..Default::default() };
            return sql::send(context, request, &args.submit).await;
        }
        let troubled =
            shards.iter().filter_map(|shard| Some(format!("shard {}: {}", shard.name, shard.detail.as_ref()?)));
        warn(&Vec::from_iter(troubled.take(MAX_SHOWN_ITEMS)));
    }
    note("nothing to do: there is no file to run");
    Ok(())
}

fn request_for(context: &Context, args: &MigrateArgs, step: &Step) -> ExecuteSqlRequest {
    let Step { version, file, checksum, direction, after, sql } = step;
    let (version, file, checksum) = (version.clone(), file.clone(), checksum.clone());
    ExecuteSqlRequest {
        sql: if *direction == Direction::Baseline { String::new() } else { sql.text.clone() },
        database: context.database().to_owned(),
        file_name: sql.file.clone(),
        list_problems: true,
        migration: Some(Migration { version, file, checksum, direction: (*direction).into(), after: after.clone() }),
        no_transaction: sql.no_transaction,
        rollout: args.fleet.rollout(),
        ..ExecuteSqlRequest::default()
    }
}

async fn apply(
    context: &Context,
    wait: &Wait<'_>,
    args: &SubmitArgs,
    step: &Step<'_>,
    request: ExecuteSqlRequest,
    bar: &ProgressBar,
) -> Result {
    let request_id = args.request_id.as_ref().map(|key| format!("{key}/{}", step.version));
    // Most files end within the call.
    let (waits, wait_timeout) = (!args.no_wait, PROGRESS_INTERVAL.try_into().ok());
    let send = async |options| {
        let options = Some(SubmitOptions { wait: waits, wait_timeout, ..options });
        context.client.execute_sql(ExecuteSqlRequest { options, ..request }).await
    };
    let response = wait.submit(&SubmitArgs { no_wait: args.no_wait, request_id }, send).await?;
    let problems: Vec<_> = response.problems.iter().map(|problem| sql::locate(&step.sql.file, problem)).collect();
    let Some(procedure) = response.procedure.filter(|_| problems.is_empty()) else {
        bar.suspend(|| print(context, step, "failed", None, problems.first().map(String::as_str)))?;
        return Err(Error::failed(problems.join("\n")).and(format!("Nothing of {} was run.", one_line(&step.sql.file))));
    };
    let seen = wait.follow_own(procedure, args).await;
    let procedure = &seen.procedure;
    let was_applied =
        serde_json::from_str(&procedure.output_json).is_ok_and(|output: Value| output["already_applied"] == true);
    let state = match procedure.state() {
        ProcedureState::Done if was_applied => "already_applied",
        state => state.name(),
    };
    bar.suspend(|| {
        warn(&procedure.warnings);
        print(context, step, state, Some(&procedure.id), procedure.error.as_deref())
    })?;
    wait.verdict(seen).await
}

fn print(context: &Context, step: &Step, state: &str, procedure_id: Option<&str>, error: Option<&str>) -> Result {
    let line = FileLine { version: &step.version, file: &step.sql.file, state, procedure_id, error };
    let verb = match step.direction {
        Direction::Baseline => "baseline ",
        Direction::Down => "undo with ",
        _ => "",
    };
    context.output.item(&line, one_line(&format!("{}: {verb}{}", state.replace('_', " "), step.sql.file)))
}

#[derive(Serialize)]
pub(super) struct MigrationLine {
    database: String,
    version: String,
    file: String,
    checksum: String,
    state: String,
    applied_at: Option<String>,
    by: String,
    procedure_id: String,
}

impl Listed for MigrationLine {
    const HEADER: &'static [&'static str] = &["VERSION", "FILE", "STATE", "APPLIED", "BY", "PROCEDURE"];

    fn cells(&self) -> Vec<String> {
        let applied_at = self.applied_at.clone().unwrap_or_default();
        [&self.version, &self.file, &self.state, &applied_at, &self.by, &self.procedure_id].map(String::clone).into()
    }
}

pub(super) async fn list(context: &Context) -> Result {
    context.output.list(&migration_lines(context, Some(context.database())).await?, "no migrations")
}

/// Of one database, or of all.
pub(super) async fn migration_lines(context: &Context, database: Option<&str>) -> Result<Vec<MigrationLine>> {
    let request = ListMigrationsRequest { database: database.unwrap_or_default().to_owned() };
    let lines = context.read(context.client.migrations(request)).await?.into_iter().map(|applied| MigrationLine {
        database: applied.database,
        version: applied.version,
        file: applied.file,
        checksum: applied.checksum,
        state: applied.state,
        applied_at: rfc3339(applied.applied_at),
        by: applied.by,
        procedure_id: applied.procedure_id,
    });
    Ok(lines.collect())
}
