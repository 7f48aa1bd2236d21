//! `query`: fetches the tables that a query reads, runs it here, and prints its frames.

mod print;
mod tables;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use futures::future::try_join_all;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use metasrv_query::{
    Body, Bound, ClickHouse, Dialect, Engine, MAX_QUERY_BYTES, MAX_RESULT_BYTES, Pool, Progress, Query, Run, Sqlite,
    Terminal, Worker,
};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use self::print::Printer;
use self::tables::TABLES;
use super::Context;
use super::follow::Wait;
use crate::error::{Error, Result};
use crate::input::Source;
use crate::limits::{
    DEFAULT_POOL_SIZE, DEFAULT_QUERY_ROWS, DEFAULT_SHOWN_QUERY_ROWS, DEFAULT_WORKER_TIMEOUT, MAX_POOL_SIZE,
    MAX_QUERY_ROWS, PROGRESS_INTERVAL,
};
use crate::output::{count, join, note, one_line};

#[derive(Args)]
pub(crate) struct QueryArgs {
    /// One SELECT over the tables that --schema lists; - is standard input
    #[arg(required_unless_present_any = ["file", "schema"], conflicts_with_all = ["file", "schema"])]
    sql: Option<String>,
    /// Read the query from a file
    #[arg(short, long, value_name = "FILE", conflicts_with = "schema")]
    file: Option<PathBuf>,
    /// List the tables and their columns
    #[arg(long)]
    schema: bool,
    /// What runs the query, and so its dialect
    #[arg(long, default_value = "sqlite", ignore_case = true)]
    engine: EngineName,
    /// Cut the result short after this many rows [default: 10000 for people, 1000000 with --json]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_QUERY_ROWS))]
    limit: Option<u64>,
    /// The pool of ClickHouse workers, which a user's queries on this machine share
    #[arg(long, value_name = "NAME", default_value = Pool::DEFAULT_NAME)]
    pool: String,
    /// How many of the pool's workers may run at once
    #[arg(long, value_name = "N", default_value_t = DEFAULT_POOL_SIZE)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_POOL_SIZE))]
    pool_size: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    /// Built in
    Sqlite,
    /// Needs `clickhouse` or `chdb` in PATH
    Clickhouse,
}

pub(super) async fn run(context: &Context, args: QueryArgs) -> Result {
    if args.schema {
        return print::schema(&context.output);
    }
    let query = read_query(&args)?;
    let wait = Wait::start(context)?;
    let screen = ProgressBar::new_spinner().with_style(ProgressStyle::default_spinner());
    let preparing = async {
        let deadline = context.deadline();
        let worker = find_worker(&args).await?;
        let read = TABLES.iter().filter(|table| query.reads_table(table.name));
        let tables = try_join_all(read.map(|table| table.fetch(context, &query))).await?;
        let timeout = deadline.map_or(DEFAULT_WORKER_TIMEOUT, |deadline| deadline - Instant::now());
        Ok::<_, Error>((engine(worker, timeout), tables))
    };
    let (engine, tables) = tokio::select! {
        biased;
        prepared = preparing => prepared?,
        never = spin(&screen, "fetching") => match never {},
        reason = wait.over() => return Err(Error::failed(format!("{reason} before the query's tables were fetched"))),
    };

    let default_rows = if context.output.is_json() { DEFAULT_QUERY_ROWS } else { DEFAULT_SHOWN_QUERY_ROWS };
    let run = engine.delivery.deliver(query, tables, args.limit.unwrap_or(default_rows));
    let mut printer = Printer::new(&context.output);
    let ended = follow(&engine, run, &wait, &screen, &mut printer).await;
    screen.finish_and_clear();
    conclude(ended?, printer, args.limit.is_some())
}

async fn spin(screen: &ProgressBar, message: &'static str) -> Infallible {
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        screen.set_message(message);
        screen.tick();
    }
}

fn read_query(args: &QueryArgs) -> Result<Query> {
    let sql = match (&args.sql, &args.file) {
        (Some(sql), _) if sql != "-" => sql.clone(),
        (_, file) => Source::new(file.as_deref().unwrap_or(Path::new("-"))).read_text(MAX_QUERY_BYTES as u64)?,
    };
    let dialect = match args.engine {
        EngineName::Sqlite => Dialect::Sqlite,
        EngineName::Clickhouse => Dialect::ClickHouse,
    };
    Query::new(&sql, dialect).map_err(Error::failed)
}

/// `None` for the engine that needs none.
async fn find_worker(args: &QueryArgs) -> Result<Option<(Worker, Pool)>> {
    let EngineName::Clickhouse = args.engine else { return Ok(None) };
    let folder = std::env::temp_dir().join(format!("metasrv-pools-{}", rustix::process::getuid().as_raw()));
    let pool = Pool::new(folder, &args.pool, args.pool_size).map_err(Error::usage)?;
    let worker = Worker::find(&std::env::var_os("PATH").unwrap_or_default()).await.map_err(Error::failed)?;
    Ok(Some((worker, pool)))
}

fn engine(worker: Option<(Worker, Pool)>, timeout: Duration) -> Engine {
    match worker {
        Some((worker, pool)) => ClickHouse::new(worker, pool, timeout).into(),
        None => Sqlite::default().into(),
    }
}

/// Prints the run's rows and its progress until its terminal.
async fn follow(
    engine: &Engine,
    mut run: Run,
    wait: &Wait<'_>,
    screen: &ProgressBar,
    printer: &mut Printer<'_>,
) -> Result<Terminal> {
    // An engine that cannot be killed keeps the time-out itself, and gives up a run that is dropped.
    let stop = async {
        match engine.control {
            Some(_) => wait.over().await,
            None => wait.unless_interrupted(std::future::pending()).await.unwrap_or("interrupted"),
        }
    };
    let mut stop = std::pin::pin!(stop);
    let mut ticks = interval_at(Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            reason = &mut stop => {
                if engine.control.as_ref().is_some_and(|control| control.kill(run.id())) {
                    while run.next().await.is_some() {}
                }
                return Err(Error::failed(format!("{reason}, so the query was killed")));
            }
            _ = ticks.tick() => {
                if let Some(progress) = engine.observation.as_ref().and_then(|engine| engine.progress(run.id())) {
                    screen.set_message(describe(progress));
                    screen.tick();
                }
            }
            frame = run.next() => match frame.map(|frame| frame.body) {
                Some(Body::Data(data)) if !printer.is_closed() => screen.suspend(|| printer.add(data))?,
                Some(Body::Terminal(terminal)) => return Ok(terminal),
                _ => return Ok(Terminal::Complete),
            },
        }
    }
}

fn describe(Progress { rows_loaded, rows_to_load, steps, rows_found }: Progress) -> String {
    match rows_loaded < rows_to_load {
        true => format!("loading: {} of {} rows", HumanCount(rows_loaded), HumanCount(rows_to_load)),
        false => format!("running: {} steps, {} so far", HumanCount(steps), count(HumanCount(rows_found), "row")),
    }
}

/// A result that was cut short is a success only where `--limit` asked for that.
fn conclude(terminal: Terminal, printer: Printer<'_>, has_limit: bool) -> Result {
    let rows = count(printer.rows(), "row");
    let was_asked_for = has_limit && matches!(terminal, Terminal::Truncated(Bound::Rows));
    let remedy = match terminal {
        Terminal::Complete => return printer.finish(),
        Terminal::Truncated(Bound::Rows) => "Raise --limit, or narrow the query".to_owned(),
        Terminal::Truncated(Bound::Bytes) => {
            format!("A result may take {} MiB: narrow the query", MAX_RESULT_BYTES >> 20)
        }
        Terminal::Failed(reason) => return Err(failure(&reason)),
    };
    printer.finish()?;
    let message = format!("the result is truncated: it was cut short after {rows}. {remedy}");
    if !was_asked_for {
        return Err(Error::failed(message));
    }
    note(format_args!("warning: {message}"));
    Ok(())
}

fn failure(reason: &str) -> Error {
    const UNKNOWN_NAME: [&str; 4] = ["no such table", "no such column", "UNKNOWN_TABLE", "UNKNOWN_IDENTIFIER"];
    let error = Error::failed(format!("the query failed: {}", one_line(reason)));
    if !UNKNOWN_NAME.iter().any(|sign| reason.contains(sign)) {
        return error;
    }
    let names = join(TABLES.iter().map(|table| table.name));
    error.and(format!("The tables are {names}. For their columns, run: metasrv query --schema"))
}
