//! Whole random files go to metasrv and to `psql -1`. Some have a statement that fails, and some are divided by COMMIT.
//!
//! Most random statements fail, so a file of them would never get far. A file is therefore composed by trial: each
//! candidate runs on the reference after the statements so far, in a transaction that is rolled back.

use std::process::Command;

use fastrand::Rng;
use metasrv_testing::Postgres;
use tokio_postgres::error::DbError;

use super::generate::{Generator, Step};
use super::pair::{Pair, numbers_rows};
use super::reference::Table;
use super::{Tally, excuses};
use crate::harness::Running;

pub const ACCEPTED: &str = "file accepted";
pub const UPDATED: &str = "file with UPDATE accepted";
pub const REFUSED: &str = "file refused";
pub const STOPPED: &str = "file stopped after a COMMIT";

const FILES_PER_SEED: usize = 25;
const MAX_STATEMENTS: usize = 8;
const MAX_TRIALS: usize = 60;
/// After a bare COMMIT, psql would commit each statement by itself.
const DIVIDER: &str = "COMMIT; BEGIN;";

/// A line for each step, and `None` for a [`DIVIDER`].
#[derive(Default)]
struct File(Vec<Option<Step>>);

impl File {
    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.0.iter().flatten()
    }

    fn text(&self, lines: usize, sql: impl Fn(&Step) -> String) -> String {
        let line = |step: &Option<Step>| step.as_ref().map_or(format!("{DIVIDER}\n"), |step| sql(step) + ";\n");
        self.0.iter().take(lines).map(line).collect()
    }

    fn for_metasrv(&self) -> String {
        self.text(usize::MAX, Step::to_string)
    }

    /// The transactions that end before this line.
    fn committed_before(&self, line: usize) -> String {
        self.text(self.0.iter().take(line).rposition(Option::is_none).unwrap_or(0), Step::to_string)
    }
}

/// Stops at the first difference, since what follows may be only its consequence.
pub async fn play(pair: &Pair<'_>, seed: u64, tally: &mut Tally, history: &mut Vec<String>) -> Result<(), String> {
    let (mut generator, mut rng) = (Generator::new(seed), Rng::with_seed(seed));
    for _ in 0..FILES_PER_SEED {
        let file = compose(pair, &mut generator, &mut rng, tally).await;
        history.push(format!("\n{}", file.for_metasrv()));
        let outcome = run(pair, &file).await?;
        *history.last_mut().unwrap() += &format!("-- {outcome}");
        *tally.entry(outcome).or_default() += 1;
        pair.compare_everything().await?;
    }
    pair.compare_reloaded_dump().await
}

async fn compose(pair: &Pair<'_>, generator: &mut Generator, rng: &mut Rng, tally: &mut Tally) -> File {
    let length = rng.usize(2..=MAX_STATEMENTS);
    let mut fails_at = (rng.usize(..5) < 2).then(|| rng.usize(..length));
    // A mistake in a name is the commonest failure by far, and the least telling.
    let must_fail_on_rows = rng.usize(..3) > 0;
    let (mut file, mut passing, mut has_failed) = (File::default(), String::new(), false);
    let (mut tables, _) = try_out(pair, "").await.unwrap();
    for trial in 0..MAX_TRIALS {
        let count = file.steps().count();
        if count == length {
            break;
        }
        let step = generator.statement_of_file(&tables);
        let is_due = fails_at.is_some_and(|place| place <= count);
        let outcome = try_out(pair, &format!("{passing}{};", step.sql)).await;
        let excuse = match &outcome {
            Ok(_) if is_due && trial < MAX_TRIALS / 2 => continue,
            Ok(_) if has_failed => None,
            Ok(_) => {
                let refusal = pair.check(&format!("{}{step};", file.for_metasrv())).await;
                refusal.and_then(|refusal| excuses::for_refusing(&refusal))
            }
            Err(error) if !is_due || (must_fail_on_rows && !is_about_rows(error)) => continue,
            Err(error) => excuses::for_accepting(error, &step),
        };
        let excuse = match excuse {
            None if step.converts_rows() && !has_failed => {
                pair.unevaluable(&format!("{}{step};", file.for_metasrv())).await
            }
            known => known,
        };
        if let Some(excuse) = excuse {
            *tally.entry(excuse).or_default() += 1;
            continue;
        }
        let mut is_last = false;
        match outcome {
            Ok((after, most_rows)) => {
                // The two sides may number rows in different orders, and a later statement could tell.
                is_last = numbers_rows(&step) && most_rows > 1;
                (tables, passing) = (after, format!("{passing}{};", step.sql));
            }
            Err(_) => (fails_at, has_failed) = (None, true),
        }
        file.0.push(Some(step));
        if is_last {
            break;
        }
        if count + 1 < length && rng.usize(..6) == 0 {
            file.0.push(None);
        }
    }
    file
}

fn is_about_rows(error: &DbError) -> bool {
    // The classes "data exception" and "integrity constraint violation".
    ["22", "23"].iter().any(|class| error.code().code().starts_with(class))
}

/// Runs SQL on the reference and takes it back. Returns the tables that it left, and the most rows in any of them.
async fn try_out(pair: &Pair<'_>, sql: &str) -> Result<(Vec<Table>, usize), Box<DbError>> {
    let (reference, positions) = (&pair.reference, pair.sequence_positions().await);
    let outcome = match reference.try_run(&format!("BEGIN; {sql} SET CONSTRAINTS ALL IMMEDIATE")).await {
        Ok(()) => {
            let (tables, mut most_rows) = (reference.tables().await, 0);
            for table in &tables {
                most_rows = most_rows.max(pair.expected_rows(table).await.len());
            }
            Ok((tables, most_rows))
        }
        Err(error) => Err(Box::new(error.as_db_error().expect("PostgreSQL answers").clone())),
    };
    // A rollback does not give back what was drawn from a sequence.
    reference.query(&format!("ROLLBACK; {}", positions.join(";"))).await;
    outcome
}

async fn run(pair: &Pair<'_>, file: &File) -> Result<&'static str, String> {
    let text = file.for_metasrv();
    let is_refused_whole = pair.check(&text).await.is_some();
    let verdict = pair.execute(&pair.database, &text).await?;
    if is_refused_whole && file.0.iter().any(Option::is_none) {
        pair.compare_everything().await.map_err(|difference| format!("after a refusal by the check, {difference}"))?;
    }
    let (refusal, (line, error)) = match (verdict, psql(pair, file)) {
        (Ok(()), Ok(())) => {
            if let Some(step) = file.steps().last().filter(|step| numbers_rows(step)) {
                pair.adopt_numbering_of(step).await?;
                pair.level_sequences().await?;
            }
            return Ok(if file.steps().any(Step::is_update) { UPDATED } else { ACCEPTED });
        }
        (Ok(()), Err((_, error))) => return Err(format!("only PostgreSQL refuses: {error}")),
        (Err(refusal), Ok(())) => return Err(format!("only metasrv refuses: {refusal}")),
        (Err(refusal), Err(failure)) => (refusal, failure),
    };
    // Were there later lines, the check could refuse one of them before any row is looked at.
    if line == file.0.len() && line > 1 && !refusal.contains(&format!("line {line}")) {
        return Err(format!("the refusal does not name line {line}\nPostgreSQL: {error}\nmetasrv:    {refusal}"));
    }
    let committed = file.committed_before(line);
    if is_refused_whole && !committed.is_empty() {
        pair.must(&pair.database, &committed).await?;
    }
    pair.level_sequences().await?;
    Ok(if is_refused_whole || committed.is_empty() { REFUSED } else { STOPPED })
}

/// An error comes with its line.
fn psql(pair: &Pair<'_>, file: &File) -> Result<(), (usize, String)> {
    let mut psql = Command::new(Postgres::program("psql"));
    psql.args(["-Xq", "-1", "-v", "ON_ERROR_STOP=1", "-f", "-", "-d", &pair.reference_url]).env("PGTZ", "UTC");
    let outcome = Running::start(psql, file.text(usize::MAX, |step| step.sql.clone()).as_bytes()).finish();
    if outcome.code == Some(0) {
        return Ok(());
    }
    let line = |message: &str| message.strip_prefix("psql:<stdin>:")?.split_once(": ERROR:")?.0.parse().ok();
    // A deferred foreign key fails at the commit, which has no line.
    let at_commit = outcome.stderr.starts_with("ERROR:").then_some(file.0.len() + 1);
    Err((outcome.stderr.lines().find_map(line).or(at_commit).unwrap_or_else(|| panic!("{outcome}")), outcome.stderr))
}
